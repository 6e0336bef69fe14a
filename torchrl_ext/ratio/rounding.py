"""How far from 0 a log-ratio can be through rounding alone.

No fixed tolerance will do. A narrow Gaussian magnifies the network's rounding, autocast and TF32
have few digits, and an action near a bound of ``TanhNormal`` has lost the sample that it came from.
So the network's noise is measured, and the error through tanh is worked out for each row.
"""

import dataclasses
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution
from torch import Tensor
from torchrl.modules import TanhNormal

from torchrl_ext.common.devices import uses_tf32
from torchrl_ext.common.restore_state import same_random_state
from torchrl_ext.ratio.scoring import Score, Scorer, per_row, tensors_at

NEGLIGIBLE = 1e-3
"""An error below this is never reported: a clip range is a hundred times as wide."""

_FLOAT32_EPS = 16 * torch.finfo(torch.float32).eps  # sums of many terms round more than once
_MARGIN = 4  # the noise is measured only once, and may be larger another time
_MAX_TANH_ERROR = 5e-3  # in float32, an error above this means that tanh has lost the action
_SATURATED_SHARE = 0.25  # in half precision a few actions always round to a bound


class Tolerance(NamedTuple):
    """Bounds on the size of each row's log-ratio, as ``[real rows]``."""

    allowed: Tensor
    """A row within this passes."""
    through_tanh: Tensor
    """A row within this can be put down to a squashed action's lost digits, even if it fails."""


def tolerance(scorer: Scorer, data: TensorDictBase, score: Score) -> Tolerance:
    """Return the bounds for each real row of ``data``, which ``scorer`` has given ``score``."""
    eps = _precision(scorer, data, score)
    magnitude = score.stored.abs().nan_to_num(nan=0, posinf=0).amax(-1)
    base = NEGLIGIBLE + _MARGIN * (_network_noise(scorer, data, eps) + eps * magnitude)
    is_half_precision = eps > _FLOAT32_EPS
    action_eps = eps if is_half_precision else torch.finfo(torch.float32).eps

    dists = {scorer.action_keys[0]: score.dist}
    if isinstance(score.dist, CompositeDistribution):
        dists = score.dist.dists
    tanh_error = torch.zeros_like(base)
    for key, dist in dists.items():
        if isinstance(dist, TanhNormal):
            error = _tanh_error(dist, data.get(key).detach(), action_eps)
            tanh_error = tanh_error + per_row(error, data).sum(-1)

    share_on_bound = tanh_error.isinf().float().mean()
    if is_half_precision and share_on_bound < _SATURATED_SHARE:
        return Tolerance(base + tanh_error, base + tanh_error)
    return Tolerance(base + tanh_error.clamp_max(_MAX_TANH_ERROR), base + tanh_error)


def _precision(scorer: Scorer, data: TensorDictBase, score: Score) -> float:
    """The relative error of the coarsest arithmetic that either side is seen to use."""
    keys = [*scorer.parameter_keys(), *scorer.log_prob_keys]
    dtypes = [
        _narrowest(tensor) for tensor in tensors_at(data, keys) + tensors_at(score.data, keys)
    ]
    if scorer.autocast is not None:
        dtypes.append(scorer.autocast[1])
    if uses_tf32(score.stored.device, scorer.policy):
        dtypes.append(torch.float16)  # it has as many digits
    return max(_FLOAT32_EPS, *(torch.finfo(dtype).eps for dtype in dtypes))


def _narrowest(tensor: Tensor) -> torch.dtype:
    """The narrowest type that holds these numbers, which a collector may have stored in a wider.

    A constant, such as a scale of 1, fits any type by chance, and so says nothing.
    """
    if tensor.is_floating_point() and (tensor != tensor.flatten()[0]).any():
        for dtype in (torch.bfloat16, torch.float16):
            if torch.equal(tensor, tensor.to(dtype).to(tensor.dtype)):
                return dtype
    return torch.float32


def _network_noise(scorer: Scorer, data: TensorDictBase, eps: float) -> float:
    """Rounding acts like a small relative change of each weight, so make one and measure."""
    params = TensorDict.from_module(scorer.policy) if scorer.params is None else scorer.params
    generator = torch.Generator().manual_seed(0)

    def nudge(weight: Tensor) -> Tensor:
        if not weight.is_floating_point():
            return weight
        noise = 2 * torch.rand(weight.shape, generator=generator) - 1
        return (weight * (1 + eps * noise.to(weight.device))).to(weight.dtype)

    def nudged_log_ratio() -> Tensor:
        nudged = dataclasses.replace(scorer, params=params.detach().apply(nudge))
        with same_random_state(scorer.policy):  # or dropout would pass for rounding
            return nudged.score(data).log_ratio

    change = nudged_log_ratio() - nudged_log_ratio()  # each call draws another nudge
    return change.abs().nan_to_num(nan=0, posinf=0).max().item()


def _tanh_error(dist: TanhNormal, action: Tensor, eps: float) -> Tensor:
    """Bound the error in each action's log-probability. It is infinite on a bound of the range.

    The collector scores a sample before tanh, and the loss recovers it from the rounded action.
    """
    low, high = dist.low.float(), dist.high.float()
    unit = (2 * action.float() - high - low) / (high - low)  # the action, in [-1, 1]
    step = eps * 2 * torch.maximum(low.abs(), high.abs()) / (high - low)  # its rounding error
    shift = step / (1 - unit.square())  # the error in the sample, by the slope of atanh
    # The slope of the Gaussian's log-density there, and at most 2 for tanh's log-Jacobian.
    distance = (unit.atanh() - dist.loc.float()).abs() + shift
    error = shift * (distance / dist.scale.float().square() + 2)
    edge = 2 * step.clamp_min(torch.finfo(torch.float32).resolution)  # where TanhNormal clamps
    return error.where(1 - unit.abs() > edge, torch.inf)
