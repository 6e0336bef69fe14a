"""Find the critic of an on-policy loop, as the network whose outputs explain its advantages.

A hand-written loop need not store its values, or name its critic. But however an advantage is
normalised, it is a linear function of the value target and the value, and a fit shows that.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from torchrl_ext.common.networks import is_recurrent
from torchrl_ext.common.restore_state import same_random_state
from torchrl_ext.common.rollouts import flat_rows
from torchrl_ext.loop_check.policy_copy import PolicyCopy
from torchrl_ext.loop_check.private_copy import PrivateCopy
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import as_matrix, near, tensors_by_key
from torchrl_ext.loop_check.target_networks import networks_of

Critic = Callable[[TensorDictBase], Tensor]
"""From some states to their values, as ``[rows, agents]``."""

_SPARE_ROWS = 4  # beyond the number of unknowns, so that an exact fit is no accident


class Baseline(NamedTuple):
    """The fit ``advantage = by_target * value_target + by_value * value + constant``."""

    by_target: float
    by_value: float


def exact_fit(inputs: Tensor, wanted: Tensor, tolerance: float) -> Tensor | None:
    """Solve ``inputs @ factors = wanted`` for ``[rows, columns]`` inputs and ``[rows]`` values.

    Returns:
        The factors, or None if there are too few rows, or any row misses by ``tolerance``.
    """
    if len(wanted) < inputs.shape[1] + _SPARE_ROWS:
        return None
    factors: Tensor = torch.linalg.lstsq(inputs, wanted[:, None], driver="gelsd").solution[:, 0]
    return factors if (inputs @ factors - wanted).abs().max() < tolerance else None


def fit_baseline(advantage: Tensor, target: Tensor, value: Tensor) -> Baseline | None:
    """Fit the first agent's advantages, if that can be done in exactly one way.

    All three arguments are ``[rows, agents]``.
    """
    columns = [target[:, 0], value[:, 0], torch.ones(len(target))]
    inputs = torch.stack(columns, 1).double()
    if not inputs.isfinite().all() or torch.linalg.matrix_rank(inputs, rtol=1e-3) < len(columns):
        return None
    wanted = advantage[:, 0].double()
    factors = exact_fit(inputs, wanted, 1e-4 * float(wanted.abs().max()))
    return None if factors is None else Baseline(*factors[:2].tolist())


def find_critic(
    record: Record, minibatch: TensorDictBase, advantage: Tensor, target: Tensor
) -> Critic | None:
    """Return the output of one of the loss's networks that ``advantage`` was computed with.

    ``advantage`` and ``target`` are those of ``minibatch``, as ``[rows, agents]``.
    """
    declared = getattr(record.loss, "critic_network", None)
    for network in networks_of(record).values():
        is_declared = network is declared and not is_recurrent(network)
        with contextlib.suppress(Exception):  # an inner network does not take observations
            for index, output in enumerate(_outputs(record, network, minibatch)):
                critic = partial(_output, record, network, index)
                is_meant = is_declared or _explains(output, advantage, target)
                if is_meant and output.shape == target.shape and _is_row_wise(critic, minibatch):
                    return critic
    return None


def _explains(value: Tensor, advantage: Tensor, target: Tensor) -> bool:
    """Whether the advantages are made of the targets and ``value``, which has a real part in it."""
    baseline = fit_baseline(advantage, target, value)
    return baseline is not None and abs(baseline.by_value) > 1e-2 * abs(baseline.by_target)


def _is_row_wise(critic: Critic, minibatch: TensorDictBase) -> bool:
    """Values that depend on the rest of their batch cannot be computed again."""
    alone = critic(minibatch[-1:])
    together = critic(minibatch)[-len(alone) :]
    return bool(near(alone, together).all())


def _output(record: Record, network: nn.Module, index: int, states: TensorDictBase) -> Tensor:
    return _outputs(record, network, states)[index]


def _outputs(record: Record, network: nn.Module, states: TensorDictBase) -> list[Tensor]:
    """All that a copy of the network gives for ``states``. A bare one gets the observations."""
    states = flat_rows(states)
    if isinstance(network, TensorDictModuleBase):
        written = PolicyCopy(network).act(states).select(*network.out_keys)
        outputs = list(tensors_by_key(written).values())
    else:
        inputs = [states.get(key).clone() for key in record.inputs(tensors_by_key(states))]
        with torch.no_grad(), same_random_state(network):
            result = PrivateCopy(network).value(*inputs)
        outputs = list(result) if isinstance(result, tuple) else [result]
    return [as_matrix(output, len(states)) for output in outputs if isinstance(output, Tensor)]
