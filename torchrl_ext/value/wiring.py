"""Put the value hooks' ops in their places, once everything else has been registered.

An epoch then runs: estimators, storing, and for each update sampling and a check of the minibatch.
The user's ops keep their places around these.
"""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torchrl.trainers import RewardNormalizer, Trainer

from torchrl_ext import _host
from torchrl_ext.hook import check_local
from torchrl_ext.replay import find_replay
from torchrl_ext.value.adopt import Source, choose_sources, loss_key
from torchrl_ext.value.critic import is_recurrent
from torchrl_ext.value.stage import AdvantageStage, check_minibatch, key_name
from torchrl_ext.value.store import RolloutStore


class Request(NamedTuple):
    """What one value hook asks for."""

    estimator: Any
    every_epoch: bool
    normalize_once: bool


def check_trainer(trainer: Trainer) -> None:
    """Refuse a trainer whose epochs never see the rollout."""
    check_local(trainer)
    if trainer.async_collection or getattr(trainer.collector, "replay_buffer", None) is not None:
        raise ValueError(
            "the collector writes straight into a replay buffer, so the trainer never sees a "
            "rollout in time order. Use async_collection=False, and give the buffer to the "
            "trainer alone."
        )


def wire(trainer: Trainer, requests: list[Request]) -> None:
    """Check the whole setup, and only then change the trainer."""
    check_trainer(trainer)
    loss = trainer.loss_module
    replay = find_replay(trainer, "a value hook")
    store = None if replay is None else RolloutStore(trainer, replay)
    sources = choose_sources(trainer, [request.estimator for request in requests])
    flat = store is not None and store.flat
    stages = [
        AdvantageStage(source, loss, every_epoch=every_epoch, normalize_once=once, flat=flat)
        for source, (_, every_epoch, once) in zip(sources, requests, strict=True)
    ]
    stages.sort(key=lambda stage: key_name(stage.source.keys.advantage))
    if store is not None:
        _check_expected_rollout(trainer, store, sources)
    _warn(trainer, stages, flat)

    for stage in reversed(stages):
        _place_stage(trainer, stage, store)
    if store is None:
        trainer.register_op("pre_epoch", _copy)
    else:
        _place_store(trainer, store)
    written = [key for each in sources for key in (each.keys.advantage, *each.aliases)]
    trainer.register_op("process_optim_batch", check_minibatch, loss=loss, written=written)


def _copy(batch: TensorDictBase) -> TensorDictBase:
    """A loss that runs the actor again then overwrites the actions of a copy, for one epoch."""
    return batch.copy()


def _epoch_places(trainer: Trainer, ops: list[_host.Op]) -> list[int]:
    return [_host.position(trainer, op) for op in ops if op.stage == "pre_epoch"]


def _place_stage(trainer: Trainer, stage: AdvantageStage, store: RolloutStore | None) -> None:
    """Take the place of the stock estimator, or else the first, but always precede storing."""
    replaced = stage.source.replaces
    places = _epoch_places(trainer, replaced) or [0]
    if store is not None:
        places += _epoch_places(trainer, store.extend_ops)
    _host.insert_op(trainer, "pre_epoch", min(places), stage)
    for op in replaced:
        _host.remove_op(trainer, op)
    trainer.register_op("pre_optim_steps", stage.new_rollout)
    trainer.register_op("post_epoch_log", stage.logs)
    trainer.register_op("shutdown", stage.shutdown)


def _place_store(trainer: Trainer, store: RolloutStore) -> None:
    """Take the place of the stock ``extend`` if it is at ``pre_epoch``, or else the last."""
    epoch_ops = _host.ops(trainer, "pre_epoch")
    place = min(_epoch_places(trainer, store.extend_ops), default=len(epoch_ops))
    store.rewrite_each_epoch = not all(
        isinstance(op.function, AdvantageStage) and not op.function.every_epoch
        for op in epoch_ops[:place]
    )
    _host.insert_op(trainer, "pre_epoch", place, store.extend)
    for op in store.extend_ops:
        _host.remove_op(trainer, op)
    _host.replace_op(trainer, store.sample_op, store.sample)
    trainer.register_op("pre_optim_steps", store.new_rollout)


def _check_expected_rollout(trainer: Trainer, store: RolloutStore, sources: list[Source]) -> None:
    """Check the buffer before collecting, unless something may yet change the number of rows."""
    collector = trainer.collector
    known = len(store.extend_ops) + sum(len(source.replaces) for source in sources)
    env = getattr(collector, "env", None)
    if (
        store.flat
        and env is not None
        and getattr(collector, "postproc", None) is None
        and getattr(collector, "trajs_per_batch", None) is None
        and len(_host.ops(trainer, "batch_process", "pre_epoch")) == known
    ):
        rows, envs = getattr(collector, "requested_frames_per_batch", 0), env.batch_size.numel()
        if rows and rows % envs == 0:
            store.check_pass(rows)


def _warn(trainer: Trainer, stages: list[AdvantageStage], flat: bool) -> None:
    """Point out what works as asked, but is seldom what was meant."""
    loss, messages = trainer.loss_module, []
    for stage in stages:
        estimator = stage.source.estimator
        reads_values = getattr(estimator, "value_network", True) is None
        if stage.every_epoch and (reads_values or getattr(estimator, "skip_existing", None)):
            messages.append(
                "the estimator takes the values that the rollout holds (value_network=None or "
                "skip_existing=True), so EpochValueHook cannot refresh them. Give it the critic, "
                "or use RolloutValueHook."
            )
        if stage.source.writes(loss_key(loss, "advantage")) and _are_unrelated(
            stage.source.critic, getattr(loss, "critic_network", None)
        ):
            messages.append(
                "the estimator's value_network shares no weights with the critic that the loss "
                "trains. Unless something else trains it, pass the loss's critic_network."
            )
        if flat and is_recurrent(stage.source.critic):
            messages.append(
                "the critic is recurrent, but the replay buffer shuffles single steps: advantages "
                "will be right, but the loss will run the RNN across unrelated rows. Use "
                "PPOTrainer.from_env(sub_traj_len=...), or a BatchSubSampler and no buffer."
            )
    for op in _host.ops(trainer, "process_optim_batch"):
        if isinstance(getattr(op.function, "__self__", None), RewardNormalizer):
            messages.append(
                "RewardNormalizer rescales minibatches, after the advantages are computed, so it "
                "does not affect them. Register its update_reward_stats and normalize_reward at "
                "'batch_process' instead."
            )
    for message in messages:
        warnings.warn(message, stacklevel=1)


def _are_unrelated(first: Any, second: Any) -> bool:
    if first is None or second is None or first is second:
        return False
    return set(first.parameters()).isdisjoint(second.parameters())
