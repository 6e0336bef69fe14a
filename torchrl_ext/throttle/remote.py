"""Pace a trainer whose replay buffer or learner is a Ray actor."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torchrl.trainers import Trainer

from torchrl_ext import _host
from torchrl_ext.replay import StockReplay
from torchrl_ext.throttle.store import sequences_error
from torchrl_ext.throttle.targets import step_now
from torchrl_ext.value.signals import flat_rows


def is_remote(buffer: Any) -> bool:
    return getattr(buffer, "service_backend", None) == "ray"


def shape_writes(collector: Any) -> None:
    """Have Ray workers that fill the buffer write flat, dense rows.

    As a lazy stack, a rollout is refused if it has entries that the warm-up's lacked.
    """
    if getattr(collector, "replay_buffer", None) is not None:
        postprocs = collector.get_distant_attr("postproc")
        collector.map_fn("__setattr__", [("postproc", partial(_flat, each)) for each in postprocs])


def _flat(postproc: Any, rollout: TensorDictBase) -> TensorDictBase:
    return flat_rows((rollout if postproc is None else postproc(rollout)).contiguous())


class RemoteStore:
    """Stands in for a ``TransitionStore``. Without ``replay`` the Ray learner's loop stores."""

    def __init__(self, trainer: Trainer, replay: StockReplay | None) -> None:
        self._trainer, self.replay = trainer, replay
        self._buffer = trainer.replay_buffer if replay is None else replay.buffer
        self._enough = False

    def place(self) -> None:
        if self.replay is not None:
            shape_writes(self._trainer.collector)
            for op in self.replay.extend_ops:
                _host.remove_op(self._trainer, op)
            _host.replace_op(self._trainer, self.replay.sample_op, self.replay.sample)

    def extend(self, batch: TensorDictBase) -> int:
        rows = flat_rows(batch)
        if self.replay is not None:
            self._buffer.extend(rows.cpu())
        return len(rows)

    def can_sample(self) -> bool:
        """The Ray learner's own rule."""
        self._enough = self._enough or len(self._buffer) >= batch_size_of(
            self._trainer, self.replay
        )
        return self._enough

    def check_rows_are_transitions(self) -> None:
        if (size := self._buffer[0].batch_size.numel()) > 1:
            raise sequences_error(size)

    def is_empty(self) -> bool:
        return not len(self._buffer)


def batch_size_of(trainer: Trainer, replay: StockReplay | None) -> int:
    return replay.batch_size if replay else trainer.batch_size or trainer.replay_buffer.batch_size


class RemoteTargets:
    """Stands in for ``Targets``. The updater lives in the learner, which steps it itself."""

    ops: tuple[()] = ()

    def __init__(self, trainer: Trainer, synced: bool) -> None:
        self._trainer, self._synced = trainer, synced
        self.updaters = [each for each in [trainer.target_net_updater] if each is not None]

    def watch(self) -> None:
        if self._synced:
            _host.call_in_learners(self._trainer, _take_updater)

    def sync(self) -> None:
        _host.call_in_learners(self._trainer, _sync)

    def step(self) -> None:
        pass

    def counters(self) -> list[int]:
        return []

    def restore(self, counters: list[int]) -> None:
        pass


def _take_updater(worker: Any) -> None:
    worker.learner.target_net_updater = None


def _sync(worker: Any) -> None:
    step_now(worker.objects.target_net_updater)


class RemoteLearner:
    """Makes the due updates at ``post_steps``, the one stage that the Ray loop always runs.

    That loop would fix their number before it knows the new transitions, so it is held in warm-up.
    """

    def __init__(self, trainer: Trainer, pacer: Any) -> None:
        self._trainer, self._pacer = trainer, pacer
        self._owned = getattr(trainer.collector, "replay_buffer", None) is not None

    def place(self) -> None:
        trainer = self._trainer
        shape_writes(trainer.collector)
        trainer.collector.init_random_frames = math.inf
        trainer.register_op("shutdown", self._release)
        _host.insert_op(trainer, "pre_steps_log", 0, self._pacer.rollout)
        _host.insert_op(trainer, "post_steps", 0, self._update)

    def _release(self) -> None:
        self._trainer.collector.init_random_frames = self._pacer.warm_up

    def _update(self) -> None:
        trainer, pacer, throttle = self._trainer, self._pacer, self._pacer.throttle
        if self._owned:
            pacer.rollout(None)
        learning = trainer.collected_frames >= pacer.warm_up
        if throttle is not None:
            steps = throttle.steps_due()
        else:
            ready = learning and len(trainer.replay_buffer) >= batch_size_of(trainer, None)
            steps = trainer.optim_steps_per_batch * trainer.num_epochs if ready else 0
        while steps:
            chunk = 1 if throttle and throttle.budget.is_limited else pacer.updates_to_sync(steps)
            _host.step_learner(trainer, chunk)
            pacer.updated(chunk)
            steps = min(steps - chunk, pacer.timeline.updates_owed() if throttle else steps)
        if throttle is None:
            pacer.close_rollout()
        else:
            _host.log(trainer, throttle.logs(None))
        # Epsilon is annealed as it is sent.
        _host.publish_weights(
            trainer, force=learning and getattr(trainer, "greedy_module", None) is not None
        )
