"""Reach a replay buffer, a target updater and a learner that live in Ray actors.

These take the place of ``store.TransitionStore`` and ``targets.Targets``, whose objects would be
only the driver's copies.
"""

from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torchrl.objectives import HardUpdate

from torchrl_ext.common.rollouts import flat_rows
from torchrl_ext.host.processes import ask_ray_buffer, call_in_learners
from torchrl_ext.loop.edits import Add, Call, Edit, Remove
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.n_step import n_steps_in, n_steps_of
from torchrl_ext.loop.plans import Interval
from torchrl_ext.loop.replay import Replay, is_remote
from torchrl_ext.throttle.targets import Targets, step_now
from torchrl_ext.throttle.validation import Postproc, RemoteValidator, sums_across_trajectories


def shape_writes(facts: Facts, validator: RemoteValidator | None) -> None:
    """Have Ray workers that fill the buffer write flat, dense rows.

    As a lazy stack, a rollout is refused if it has entries that the warm-up's lacked.

    Args:
        facts: The trainer. Nothing is done unless its collector fills the buffer.
        validator: The checks that each worker is to make before it stores, if any.
    """
    collector = facts.collector
    if facts.owned is not None:
        postprocs = collector.get_distant_attr("postproc")
        assignments = [("postproc", partial(_flat, validator, postproc)) for postproc in postprocs]
        collector.map_fn("__setattr__", assignments)


def _flat(
    validator: RemoteValidator | None, postproc: Postproc | None, rollout: TensorDictBase
) -> TensorDictBase:
    rollout = (rollout if postproc is None else postproc(rollout)).contiguous()
    if validator is None:
        return flat_rows(rollout)
    return validator.check_order(flat_rows(validator.validate(rollout)))


class RemoteStore:
    """Stores in a buffer on Ray, or checks the rollouts that the Ray learner's loop stores.

    Args:
        facts: The trainer.
        replay: Its replay ops. None on the Ray learner.
    """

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
        """Return all edits but the call of :meth:`extend`."""
        facts, shaping = self._facts, Call(partial(shape_writes, self._facts, self._validator))
        if self._replay is None:
            return [shaping, Add("batch_process", self._checked)]
        return [shaping, *map(Remove, facts.extends)]

    def extend(self, batch: TensorDictBase) -> int:
        """Store a rollout, unless the trainer's loop has, and return its transitions."""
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
        """Return whether the buffer holds a minibatch, which is the Ray learner's own rule."""
        self._enough = self._enough or len(self._buffer) >= self._facts.batch_size
        return self._enough


class RemoteTargets(Targets):
    """The Ray learner's updater. The learner steps it after each update, unless it is synced."""

    def __init__(self, facts: Facts, interval: Interval | None) -> None:
        super().__init__(facts)
        self._is_synced = interval is not None

    def start(self) -> None:
        """With a target sync, stop the learner's own steps."""
        if self._is_synced:
            call_in_learners(self._trainer, _stop_stepping)

    def step(self) -> None:
        """Do nothing, since the learner has stepped it."""

    def sync(self) -> None:
        """Have the learner step its updater, and wait for that."""
        call_in_learners(self._trainer, _sync)

    def _hard_updaters(self) -> list[HardUpdate]:
        return []  # the driver's copy does not count


def _stop_stepping(worker: Any) -> None:
    worker.learner.target_net_updater = None


def _sync(worker: Any) -> None:
    step_now(worker.objects.target_net_updater)
