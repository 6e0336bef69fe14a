"""Compute the log-ratio of a batch's stored actions under a policy, the way a loss would.

A ``Scorer`` holds all that the result depends on, so that the search for a cause can change one
thing at a time. It leaves the batch and the policy as they were.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    InteractionType,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
    set_composite_lp_aggregate,
)
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import LossModule
from torchrl.trainers import Trainer

from torchrl_ext.common.devices import ambient_autocast
from torchrl_ext.common.networks import heads
from torchrl_ext.common.restore_state import SameState
from torchrl_ext.common.rollouts import declared_keys, key_list, real_rows
from torchrl_ext.common.tensors import shapes


class Score(NamedTuple):
    """What a policy makes of a batch's stored actions.

    Attributes:
        log_ratio: ``log pi(a | s) - log pi_old(a | s)``, as ``[real rows, ratios]``. A row has
            several ratios if it has several agents.
        stored: The stored log-probabilities, in the same shape.
        dist: The policy's distribution. None if the stored one was scored.
        data: A copy of the batch, as the policy left it.
    """

    log_ratio: Tensor
    stored: Tensor
    dist: Distribution | None
    data: TensorDictBase


@dataclass
class Scorer:
    """A policy, its keys, and the modes to run it in.

    Make one where and when it is to score, since it takes the autocast that is in force.

    Attributes:
        policy: A module with ``get_dist``.
        action_keys: Where the batch has the actions.
        log_prob_keys: Where it has their stored log-probabilities.
        params: The parameters to swap in, as a functional loss does. None uses the policy's own.
        recurrent: The recurrent mode to set. None leaves it as it is.
        exploration: How any probabilistic module before the last one picks its output.
        autocast: The device type and dtype to autocast to, if any.
        per_ratio_keys: Tensors with one value for each ratio. Their shape tells how far the
            log-probabilities of a composite distribution's heads are summed.
    """

    policy: Any
    action_keys: list[NestedKey]
    log_prob_keys: list[NestedKey]
    params: TensorDictBase | None = None
    recurrent: bool | None = True
    exploration: InteractionType = ExplorationType.DETERMINISTIC
    autocast: tuple[str, torch.dtype] | None = field(default_factory=ambient_autocast)
    per_ratio_keys: tuple[NestedKey, ...] = ("advantage",)

    def missing(self, data: TensorDictBase) -> list[NestedKey]:
        """Return the keys of the log-probabilities that ``data`` should have, and does not."""
        return _absent(data, self.log_prob_keys)

    @torch.no_grad()
    def score(self, data: TensorDictBase, passes: int = 1) -> Score:
        """Run the policy ``passes`` times on ``data``, and return the score of the last.

        It changes neither ``data`` nor the policy, but may draw random numbers.
        """
        with self._modes():
            for _ in range(passes):
                scratch = self._scratch(data)
                dist = self.policy.get_dist(scratch)
            parts = _log_probs(dist, data, self.action_keys)
        return self._compare(parts, data, dist, scratch)

    @torch.no_grad()
    def score_stored_parameters(self, data: TensorDictBase) -> Score | None:
        """Score under the distribution that ``data`` stores. None if it has no valid one."""
        parts, keys = [], self.parameter_keys()
        if not keys or _absent(data, keys):
            return None
        for head in heads(self.policy):
            try:
                parts += _log_probs(head.get_dist(data), data, head.dist_sample_keys)
            except ValueError:
                return None
        return self._compare(parts, data, None, data)

    def parameter_keys(self) -> list[NestedKey]:
        """Return the keys of what the distribution is built from, such as ``loc`` and ``scale``."""
        return [key for head in heads(self.policy) for key in head.in_keys]

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.params is not None:
                stack.enter_context(_swapped_in(self.params, self.policy))
            stack.enter_context(SameState(self.policy))
            stack.enter_context(set_exploration_type(self.exploration))
            if self.recurrent is not None:
                stack.enter_context(set_recurrent_mode(self.recurrent))
            if self.autocast is not None:
                # In older torch, weights that were cached here reach the loss without gradients.
                stack.enter_context(torch.autocast(*self.autocast, cache_enabled=False))
            yield

    def _scratch(self, data: TensorDictBase) -> TensorDictBase:
        """A copy of ``data`` whose inputs the policy may change in place."""
        inputs = data.select(*self.policy.in_keys, strict=False)
        return data.copy().update(inputs.clone())

    def _compare(
        self,
        now: list[Tensor],
        data: TensorDictBase,
        dist: Distribution | None,
        scratch: TensorDictBase,
    ) -> Score:
        """Sum the heads' log-probabilities, new and stored, to one for each ratio, and subtract."""
        stored = tensors_at(data, self.log_prob_keys)
        ndim = _shared_dims(now + stored)
        if len(now) > 1 and (per_ratio := tensors_at(data, self.per_ratio_keys)):
            ndim = min(ndim, per_ratio[0].ndim - 1)
        new, old = per_row(_total(now, ndim), data), per_row(_total(stored, ndim), data)
        return Score(new - old, old, dist, scratch)


def scorer_of_policy(policy: object) -> Scorer:
    """Return a scorer for the actor in ``policy``. Raises ``TypeError`` if it has none."""
    actor = _actor_in(policy)
    actions = key_list(getattr(actor, "dist_sample_keys", None)) or ["action"]
    log_probs = key_list(getattr(actor, "log_prob_keys", None)) or ["action_log_prob"]
    return Scorer(actor, actions, log_probs)


def scorer_of_trainer(trainer: Trainer) -> Scorer:
    """Return a scorer with the actor, weights, keys and modes that the loss would use now."""
    return scorer_of_loss(trainer.loss_module, trainer.collector, trainer.optimization_stepper)


def scorer_of_loss(loss: object, collector: object, stepper: object) -> Scorer:
    """Return a scorer that does as ``loss`` would now.

    Args:
        loss: Any module or function. Its ``actor_network`` is scored, if it has one.
        collector: Its ``policy`` is scored if the loss has no actor.
        stepper: The optimization stepper, which may turn autocast on, or None.
    """
    actor = getattr(loss, "actor_network", None)
    scorer = scorer_of_policy(getattr(collector, "policy", None) if actor is None else actor)
    if log_prob_keys := declared_keys(loss, "sample_log_prob"):
        scorer.log_prob_keys = log_prob_keys
        scorer.action_keys = declared_keys(loss, "action") or scorer.action_keys
    keys = getattr(loss, "tensor_keys", None)
    scorer.per_ratio_keys = (getattr(keys, "advantage", "advantage"), getattr(keys, "value", "_"))
    if isinstance(loss, LossModule):
        scorer.exploration = loss.deterministic_sampling_mode
        if scorer.policy is actor:
            scorer.params = getattr(loss, "actor_network_params", None)
    else:
        scorer.recurrent = None  # only TorchRL's losses are known to turn it on
    if getattr(stepper, "mixed_precision", False):
        scorer.autocast = attrgetter("device_type", "autocast_dtype")(stepper)
    return scorer


def _actor_in(policy: object) -> Any:
    """The part of a policy that ends in its distribution, without any exploration after it."""
    if hasattr(policy, "get_dist"):
        return policy
    parts: list[Any] = list(policy.module) if isinstance(policy, TensorDictSequential) else []
    while parts and not hasattr(parts[-1], "get_dist"):
        parts.pop()
    if not parts:
        raise TypeError(
            f"the policy ({type(policy).__name__}) has no distribution to score actions with. "
            "Pass a ProbabilisticActor, or a TensorDictSequential that holds one."
        )
    return parts[0] if len(parts) == 1 else ProbabilisticTensorDictSequential(*parts)


def tensors_at(data: TensorDictBase, keys: Iterable[NestedKey]) -> list[Tensor]:
    """Return the tensors at or under those of ``keys`` that ``data`` has, in the keys' order."""
    tensors = []
    for key in keys:
        value = data.get(key, None)
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, TensorDictBase):
            tensors += tensors_at(value, value.keys())
    return tensors


def per_row(tensor: Tensor, data: TensorDictBase) -> Tensor:
    """Reshape ``[*data.batch_size, ...]`` to ``[real rows, features]``, without the padding."""
    rows, real = tensor.reshape(data.batch_size.numel(), -1), real_rows(data)
    return rows if real is None else rows[real.flatten()]


@contextlib.contextmanager
def _swapped_in(params: TensorDictBase, module: nn.Module) -> Iterator[None]:
    """Unlike ``with params.to_module(module)``, this swaps back after an error too."""
    swap = params.to_module(module, preserve_module_state=False).__enter__()
    try:
        yield
    finally:
        swap.__exit__(None, None, None)


def _absent(data: TensorDictBase, keys: list[NestedKey]) -> list[NestedKey]:
    return [key for key in keys if data.get(key, None) is None]


def _log_probs(dist: Distribution, data: TensorDictBase, keys: list[NestedKey]) -> list[Tensor]:
    """The log-probability of the stored action, for each head of ``dist``."""
    if absent := _absent(data, keys):
        raise KeyError(
            f"the batch has no {absent[0]!r}, the action to score. Keep it in the batch."
        )
    if not isinstance(dist, CompositeDistribution):
        return [dist.log_prob(data.get(keys[0]))]
    with set_composite_lp_aggregate(False):
        by_head = cast(TensorDictBase, dist.log_prob(data.select(*keys)))
    return tensors_at(by_head, by_head.keys())


def _shared_dims(parts: list[Tensor]) -> int:
    """The number of leading dimensions in which all the parts have the same size."""
    agree = [len(set(sizes)) == 1 for sizes in zip(*shapes(parts), strict=False)]
    return [*agree, False].index(False)


def _total(parts: list[Tensor], ndim: int) -> Tensor:
    """Add up log-probabilities over all but their first ``ndim`` dimensions, in full precision."""
    sums = []
    for part in parts:
        wide = part.detach().to(torch.promote_types(part.dtype, torch.float32))
        sums.append(wide.reshape(*wide.shape[:ndim], -1).sum(-1))
    return sum(sums[1:], sums[0])
