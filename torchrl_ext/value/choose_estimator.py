"""Decide which estimator each value hook runs, and which of the trainer's ops it replaces.

A hook that is given no estimator adopts the trainer's, or else the loss's. A trainer may have
several hooks and several estimators, as for a reward and a cost, if no two write the same key.
Nothing here changes the trainer.
"""

import dataclasses
import itertools
from functools import partial

from tensordict import NestedKey
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_ext.common.findings import Refusal
from torchrl_ext.host.modules import undecorated
from torchrl_ext.loop.estimators import (
    EstimatorSource,
    estimator_of_loss,
    keys_of,
    loss_key,
    loss_source,
    stock_sources,
)
from torchrl_ext.loop.facts import Facts
from torchrl_ext.value.estimate import check_estimator, is_stock


def choose_sources(facts: Facts, estimators: list[object]) -> list[EstimatorSource]:
    """Return a source for each hook's ``estimator`` argument, in order. One of those may be None.

    Raises:
        Refusal: If there is none to adopt, or two estimators would write the same key.
    """
    _refuse_op_arguments(facts)
    loss = facts.loss
    read_by_loss = loss_key(loss, "advantage")
    remaining = stock_sources(facts)  # the trainer's estimators that no hook has replaced

    # Given estimators go first, so the hook that adopts one gets what they leave.
    sources: dict[int, EstimatorSource] = {}
    for index in sorted(range(len(estimators)), key=lambda index: estimators[index] is None):
        adopts = estimators[index] is None
        source = _adopt(facts, remaining) if adopts else _given(estimators[index], loss)
        remaining = _take_over_ops(source, remaining, read_by_loss)
        others = [*sources.values(), *remaining]
        if adopts and not any(other.writes(read_by_loss) for other in others):
            _follow_renamed_keys(source, loss)
        check_estimator(source.estimator)
        sources[index] = source

    chosen = [sources[index] for index in sorted(sources)]
    for pair in [*itertools.combinations(chosen, 2), *itertools.product(chosen, remaining)]:
        _refuse_shared_keys(*pair)
    return chosen


def follow_replacement(source: EstimatorSource) -> None:
    """Take up an estimator that the user has put in place of ``source``'s, as TorchRL does."""
    current = source.current()
    if current is not None and current is not source.estimator:
        check_estimator(current)
        source.estimator = current


def _refuse_op_arguments(facts: Facts) -> None:
    for op in facts.estimator_ops:
        if op.kwargs:
            raise Refusal(
                f"an estimator is registered at {op.stage!r} with arguments {list(op.kwargs)}, "
                "which a value hook would not pass on",
                fix="Give them to its constructor.",
            )


def _given(argument: object, loss: LossModule) -> EstimatorSource:
    estimator = undecorated(argument)
    source = EstimatorSource(estimator, keys_of(estimator, loss))
    if source.writes(loss_key(loss, "advantage")):
        source.current = partial(_refuse_replacement, loss, estimator_of_loss(loss), estimator)
    return source


def _refuse_replacement(
    loss: LossModule, at_start: ValueEstimatorBase | None, given: ValueEstimatorBase
) -> None:
    """The hook was told which estimator to run, so it cannot also follow the loss's."""
    if estimator_of_loss(loss) not in (at_start, given, None):
        raise ValueError(
            "the loss got a new value estimator during the run, but the value hook runs the one "
            "that it was given. Change that one's settings instead, as in "
            "estimator.gamma.fill_(0.9), or build the hook without an estimator."
        )


def _adopt(facts: Facts, of_trainer: list[EstimatorSource]) -> EstimatorSource:
    """Return the trainer's estimator that serves the loss, or its only one, or the loss's own."""
    wanted = loss_key(facts.loss, "advantage") or "advantage"
    candidates = [source for source in of_trainer if source.writes(wanted)] or of_trainer
    if not candidates:
        return loss_source(facts)
    if len({source.keys.advantage for source in candidates}) > 1:
        raise Refusal(
            f"the trainer has several estimators, and none writes {wanted!r}",
            fix="Say which one the hook should run, with estimator=...",
        )
    # Of several that write one key, the last had the final word.
    return dataclasses.replace(candidates[-1], replaces=[], aliases={})


def _take_over_ops(
    source: EstimatorSource, of_trainer: list[EstimatorSource], read_by_loss: NestedKey | None
) -> list[EstimatorSource]:
    """Have ``source`` replace the trainer's estimators that do its job, and return the others."""
    others = []
    for other in of_trainer:
        has_same_key = other.keys.advantage == source.keys.advantage
        # A trainer's estimator keeps its default advantage key if only the loss's was renamed.
        has_same_target = source.writes(read_by_loss) and source.writes(other.keys.value_target)
        if has_same_key or has_same_target:
            source.replaces += other.replaces
        else:
            others.append(other)
    return others


def _follow_renamed_keys(source: EstimatorSource, loss: LossModule) -> None:
    """Keep up with keys that were renamed on the loss alone, which ``PPOTrainer`` does not."""
    critic = source.critic
    if getattr(loss, "critic_network", None) is not critic or critic is None:
        return
    value_key = loss_key(loss, "value")
    if is_stock(source.estimator) and value_key in critic.out_keys:
        source.keys = dataclasses.replace(source.keys, value=value_key)
    for name in ("advantage", "value_target"):
        of_loss, of_estimator = loss_key(loss, name), getattr(source.keys, name)
        if of_loss not in (None, of_estimator):
            source.aliases[of_loss] = of_estimator


def _refuse_shared_keys(first: EstimatorSource, second: EstimatorSource) -> None:
    """Refuse two estimators that would overwrite each other's results."""
    written = first.keys.advantage, first.keys.value_target, *first.aliases
    shared = [key for key in written if second.writes(key)]
    has_two_critics = len({first.critic, second.critic} - {None}) == 2
    if has_two_critics and first.keys.value == second.keys.value:
        shared.append(first.keys.value)
    if shared:
        raise Refusal(
            f"two estimators of this trainer would both write {shared[0]!r}",
            fix="A trainer takes one value hook per advantage key: remove one, or give the second "
            "estimator keys of its own with set_keys(advantage=..., value_target=..., "
            "value=...).",
        )
