"""Decide which estimator each value hook runs, and which of the trainer's ops it replaces.

Nothing here changes the trainer.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable
from functools import partial

from tensordict import NestedKey, TensorDictBase
from torchrl.envs import set_exploration_type
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import LossModule, ReinforceLoss
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_ext.common.findings import Refusal
from torchrl_ext.host.modules import counted_targets, undecorated
from torchrl_ext.loop.estimators import (
    EstimatorSource,
    InLossEstimator,
    estimator_of_loss,
    keys_of,
    loss_key,
    loss_source,
    stock_sources,
)
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.recognise import estimator_in
from torchrl_ext.value.estimate import check_estimator, is_stock


class LossEstimator(InLossEstimator):
    """What a loss gets as its estimator: it calls ``run``, and shows ``estimator``'s settings."""

    _unread_in_a_trace = ("_run",)

    _run: Callable[[TensorDictBase], TensorDictBase]

    def __init__(
        self, estimator: ValueEstimatorBase, run: Callable[[TensorDictBase], TensorDictBase]
    ) -> None:
        vars(self).update(estimator=estimator, __wrapped__=estimator, _run=run)

    def __call__(self, batch: TensorDictBase, **weights: object) -> TensorDictBase:
        return self._run(batch)

    def ahead_of(self, loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
        if loss.tensor_keys.advantage in batch:
            return batch
        with set_exploration_type(loss.deterministic_sampling_mode), set_recurrent_mode(True):
            # Of the losses that call their estimator, only this one lets it write to the minibatch.
            batch = self._run(batch if isinstance(loss, ReinforceLoss) else batch.copy())
        update_normalizer(loss, batch, loss.tensor_keys.value_target)
        return batch

    def __reduce__(self) -> tuple[object, ...]:
        """A saved or copied loss gets the estimator alone. A function may not be savable."""
        return operator.getitem, ([estimator_in(self.estimator)], 0)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name == "estimator":
            raise AttributeError(name)
        return getattr(self.estimator, name)

    def __setattr__(self, name: str, value: object) -> None:
        """``loss.value_estimator.gamma = ...`` must reach the estimator that runs."""
        setattr(self.estimator, name, value)


def update_normalizer(loss: LossModule, batch: TensorDictBase, key: NestedKey) -> None:
    """A loss does this itself only when it calls its estimator."""
    norm = getattr(loss, "advantage_norm", None)
    if norm is not None and loss.training:
        norm.update(counted_targets(loss, batch, key))


def choose_sources(facts: Facts, estimators: list[object]) -> list[EstimatorSource]:
    """Return a source for each hook's ``estimator`` argument, of which one may be None."""
    loss = facts.loss
    wanted = loss_key(loss, "advantage")
    stock = stock_sources(facts)
    for op in facts.estimator_ops:
        if op.kwargs:
            raise Refusal(
                f"an estimator is registered at {op.stage!r} with arguments {list(op.kwargs)}, "
                "which a value hook would not pass on",
                fix="Give them to its constructor.",
            )
    given = [None if each is None else _given(undecorated(each), loss) for each in estimators]
    # Given estimators go first, so the hook that adopts gets what they leave.
    explicit = [source for source in given if source is not None]
    for each in explicit:
        stock = _take_over(each, stock, wanted)
    sources = []
    for source in given:
        if source is None:
            source = _adopt(facts, stock)
            stock = _take_over(source, stock, wanted)
            if not any(other.writes(wanted) for other in explicit + stock):
                _follow_loss(source, loss)
        check_estimator(source.estimator)
        sources.append(source)
    for first, second in [*itertools.combinations(sources, 2), *itertools.product(sources, stock)]:
        _check_distinct(first, second)
    return sources


def _given(estimator: ValueEstimatorBase, loss: LossModule) -> EstimatorSource:
    source = EstimatorSource(estimator, keys_of(estimator, loss))
    if source.writes(loss_key(loss, "advantage")):
        source.current = partial(_check_not_replaced, loss, estimator_of_loss(loss), estimator)
    return source


def _check_not_replaced(loss: LossModule, before: object, given: object) -> None:
    """The hook was told which estimator to run, so it cannot also follow the loss's."""
    if estimator_of_loss(loss) not in (before, given, None):
        raise ValueError(
            "the loss got a new value estimator during the run, but the value hook runs the one "
            "that it was given. Change that one's settings instead, as in "
            "estimator.gamma.fill_(0.9), or build the hook without an estimator."
        )


def follow_replacement(source: EstimatorSource) -> None:
    """Take up an estimator that the user has put in place of ``source``'s, as TorchRL does."""
    current = source.current()
    if current is not None and current is not source.estimator:
        check_estimator(current)
        source.estimator = current


def _check_distinct(first: EstimatorSource, second: EstimatorSource) -> None:
    """Refuse two estimators that would overwrite each other's results."""
    shared = [key for key in (first.keys.advantage, first.keys.value_target) if second.writes(key)]
    shared += [key for key in first.aliases if second.writes(key)]
    critics = first.critic, second.critic
    if first.keys.value == second.keys.value and None not in critics and len(set(critics)) > 1:
        shared.append(first.keys.value)
    if shared:
        raise Refusal(
            f"two estimators of this trainer would both write {shared[0]!r}",
            fix="A trainer takes one value hook per advantage key: remove one, or give the second "
            "estimator keys of its own with set_keys(advantage=..., value_target=..., "
            "value=...).",
        )


def _take_over(
    source: EstimatorSource, stock: list[EstimatorSource], wanted: NestedKey | None
) -> list[EstimatorSource]:
    """Move to ``source`` the ops that do its job, and return the others."""
    others = []
    for other in stock:
        same_job = other.keys.advantage == source.keys.advantage or (
            source.writes(wanted) and source.writes(other.keys.value_target)
        )
        if same_job:
            source.replaces += other.replaces
        else:
            others.append(other)
    return others


def _adopt(facts: Facts, stock: list[EstimatorSource]) -> EstimatorSource:
    loss = facts.loss
    wanted = loss_key(loss, "advantage") or "advantage"
    candidates = [source for source in stock if source.writes(wanted)] or stock
    if len({source.keys.advantage for source in candidates}) > 1:
        raise Refusal(
            f"the trainer has several estimators, and none writes {wanted!r}",
            fix="Say which one the hook should run, with estimator=...",
        )
    if candidates:
        # Of several that write one key, the last had the final word.
        return dataclasses.replace(candidates[-1], replaces=[], aliases={})
    return loss_source(facts)


def _follow_loss(source: EstimatorSource, loss: LossModule) -> None:
    """Keep up with keys that were renamed on the loss alone: ``PPOTrainer`` does not."""
    critic = source.critic
    if getattr(loss, "critic_network", None) is not critic or critic is None:
        return
    value = loss_key(loss, "value")
    if is_stock(source.estimator) and value in critic.out_keys:
        source.keys = dataclasses.replace(source.keys, value=value)
    for name in ("advantage", "value_target"):
        theirs, ours = loss_key(loss, name), getattr(source.keys, name)
        if theirs not in (None, ours):
            source.aliases[theirs] = ours
