"""The ops that run in the loop: store, count, make the due updates, and move the target."""

from __future__ import annotations

import time
import warnings
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torchrl.trainers import Trainer

from torchrl_ext import _host
from torchrl_ext.throttle.counter import TransitionCounter
from torchrl_ext.throttle.store import TransitionStore
from torchrl_ext.throttle.targets import Targets
from torchrl_ext.throttle.timeline import Timeline

LOG_HISTORY = 1000


class Interval(NamedTuple):
    every: int
    unit: str


class Throttle:
    """Tells the trainer's own loop how many updates to make after each rollout."""

    def __init__(
        self, trainer: Trainer, timeline: Timeline, store: TransitionStore, counts_samples: bool
    ) -> None:
        self._trainer, self._timeline, self.store = trainer, timeline, store
        self._rows_unchecked = counts_samples

    def start(self) -> None:
        self._stock = self._trainer.optim_steps_per_batch, self._trainer.num_epochs
        self._started = self._mark = time.perf_counter()
        self._updating = 0.0
        if self._timeline.transitions:
            self.store.warn_if_lost()

    def plan(self) -> None:
        owed = self._timeline.updates_owed()
        steps = owed if owed > 0 and self.store.can_sample() else 0
        if steps and self._rows_unchecked:
            self.store.check_rows_are_transitions()
            self._rows_unchecked = False
        self._trainer.optim_steps_per_batch, self._trainer.num_epochs = steps, 1
        self._mark = time.perf_counter()

    def time_update(self) -> None:
        began, self._mark = self._mark, time.perf_counter()
        self._updating += self._mark - began

    def logs(self, batch: TensorDictBase | None) -> dict[str, float]:
        timeline: Any = self._timeline
        learning = timeline.transitions - timeline.schedule.learning_starts
        made = timeline.updates - timeline.surplus
        return {
            "throttle/transitions": timeline.transitions,
            "throttle/updates": timeline.updates,
            "throttle/updates_per_transition": made / learning if learning > 0 else 0.0,
            "throttle/update_time_fraction": self._updating / (time.perf_counter() - self._started),
        }

    def shutdown(self) -> None:
        self._trainer.optim_steps_per_batch, self._trainer.num_epochs = self._stock
        owed = self._timeline.updates_owed()
        if owed > 0 and not self.store.can_sample():
            warnings.warn(
                f"training ended with {owed} updates due, because the replay buffer could not "
                "yet give a minibatch. Check its size and its sampler against the batch size.",
                stacklevel=1,
            )


class Pacer:
    """Advances a trainer's timeline, and moves the target when that is due."""

    def __init__(
        self,
        trainer: Trainer,
        timeline: Timeline,
        targets: Targets,
        throttle: Throttle | None,
        interval: Interval | None,
    ) -> None:
        self._trainer, self.timeline, self.targets = trainer, timeline, targets
        self.throttle, self.interval = throttle, interval
        self._rollouts = 0

    def start(self, new_schedule: bool) -> None:
        """Take up the run where the trainer stands, with nothing owed for a past without hooks."""
        trainer, timeline = self._trainer, self.timeline
        self._counter = TransitionCounter(trainer)
        if not timeline.transitions:
            timeline.transitions = self._counter.past()
            timeline.updates = _host.past_updates(trainer)
        if new_schedule:
            timeline.take_over()
        self.skip_past_syncs()
        self.targets.watch()
        _resume_exploration(trainer)
        if self.throttle is not None:
            self.throttle.start()

    def skip_past_syncs(self) -> None:
        self._syncs = self._syncs_due()

    def rollout(self, batch: TensorDictBase | None) -> None:
        if self.throttle is not None and batch is not None:
            self.timeline.transitions += self.throttle.store.extend(batch)
        else:
            self.timeline.transitions += self._counter.new(batch)
        self.timeline.rollout_open = True
        self._sync()
        self._rollouts += 1
        if self._rollouts % LOG_HISTORY == 0:
            # Short rollouts log often, and the trainer would keep every value.
            _host.trim_log_history(self._trainer, LOG_HISTORY)

    def updated(self) -> None:
        self.timeline.updates += 1
        if self.interval is None:
            self.targets.step()
        else:
            self._sync()
        if self.throttle is not None:
            self.throttle.time_update()

    def close_rollout(self) -> None:
        self.timeline.rollout_open = False
        self._sync()

    def _syncs_due(self) -> int:
        if self.interval is None:
            return 0
        return self.timeline.settled(self.interval.unit) // self.interval.every

    def _sync(self) -> None:
        if self.interval is None:
            return
        every, unit = self.interval
        if getattr(self.timeline, unit) < (self._syncs + 1) * every:  # the usual case, cheaply
            return
        for _ in range(self._syncs_due() - self._syncs):
            self.targets.sync()
            self._syncs += 1


def _resume_exploration(trainer: Trainer) -> None:
    """Stop ``DQNTrainer`` from annealing epsilon a second time for the frames of a checkpoint."""
    frames = _host.take_unannealed_frames(trainer)
    if frames and trainer.greedy_module.eps == trainer.greedy_module.eps_init:
        # Only the workers' copies were restored, and the next weight copy would reset them.
        trainer.greedy_module.step(frames)
