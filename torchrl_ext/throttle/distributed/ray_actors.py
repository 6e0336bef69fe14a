"""Reach a replay buffer, a target updater and a learner that live in Ray actors."""

from functools import partial
from typing import Any

from tensordict import TensorDictBase

from torchrl_ext.common.rollouts import flat_rows
from torchrl_ext.host.processes import ask_ray_buffer, call_in_learners
from torchrl_ext.loop.edits import Add, Call, Edit, Remove
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.n_step import n_steps_in, n_steps_of
from torchrl_ext.loop.replay import Replay, is_remote
from torchrl_ext.throttle.targets import step_now
from torchrl_ext.throttle.validation import Postproc, RemoteValidator, sums_across_trajectories


def shape_writes(facts: Facts, validator: RemoteValidator | None) -> None:
    """Have Ray workers that fill the buffer write flat, dense rows.

    As a lazy stack, a rollout is refused if it has entries that the warm-up's lacked.
    """
    collector = facts.collector
    if facts.owned is not None:
        shaped = [
            partial(_flat, validator, each) for each in collector.get_distant_attr("postproc")
        ]
        collector.map_fn("__setattr__", [("postproc", each) for each in shaped])


def _flat(
    validator: RemoteValidator | None, postproc: Postproc | None, rollout: TensorDictBase
) -> TensorDictBase:
    rollout = (rollout if postproc is None else postproc(rollout)).contiguous()
    if validator is None:
        return flat_rows(rollout)
    return validator.check_order(flat_rows(validator.validate(rollout)))


class RemoteStore:
    """Stands in for a ``TransitionStore``. Without ``replay`` the Ray learner's loop stores."""

    def __init__(self, facts: Facts, replay: Replay | None) -> None:
        self._facts, self._replay, self._enough = facts, replay, False
        self._buffer = facts.buffer
        later = ask_ray_buffer(self._buffer, n_steps_of) if is_remote(self._buffer) else []
        self.remote_n_steps = later
        self._validator = RemoteValidator(facts, later)
        self._validator.check_settings(n_steps_in(facts.postproc))
        if later and getattr(facts.collector, "num_collectors", 1) > 1:
            raise sums_across_trajectories()

    def edits(self) -> list[Edit]:
        facts, shaping = self._facts, Call(partial(shape_writes, self._facts, self._validator))
        if self._replay is None:
            return [shaping, Add("batch_process", self._checked)]
        return [shaping, *map(Remove, facts.extends)]

    def extend(self, batch: TensorDictBase) -> int:
        if self._replay is None:
            return len(flat_rows(batch))
        rows = flat_rows(self._checked(batch))
        self._buffer.extend(rows.cpu())
        return len(rows)

    def _checked(self, batch: TensorDictBase) -> TensorDictBase:
        batch = self._validator.validate(batch)
        self._validator.check_order(flat_rows(batch))
        return batch

    def can_sample(self) -> bool:
        """The Ray learner's own rule."""
        self._enough = self._enough or len(self._buffer) >= self._facts.batch_size
        return self._enough


class RemoteTargets:
    """Stands in for ``Targets``. The updater lives in the learner, which steps it itself."""

    def __init__(self, facts: Facts, synced: bool) -> None:
        self._trainer, self._synced = facts.trainer, synced
        self.updaters = [each for each in [self._trainer.target_net_updater] if each is not None]

    def watch(self) -> None:
        if self._synced:
            call_in_learners(self._trainer, _take_updater)

    def sync(self) -> None:
        call_in_learners(self._trainer, _sync)

    def step(self) -> None: ...

    def counters(self) -> list[int]:
        return []

    def restore(self, counters: list[int]) -> None: ...


def _take_updater(worker: Any) -> None:
    worker.learner.target_net_updater = None


def _sync(worker: Any) -> None:
    step_now(worker.objects.target_net_updater)
