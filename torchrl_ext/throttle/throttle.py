"""Decide how many updates follow each rollout."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from torchrl.trainers import Trainer

from torchrl_ext.throttle.background import background_of
from torchrl_ext.throttle.budget import TimeBudget
from torchrl_ext.throttle.remote import RemoteStore
from torchrl_ext.throttle.store import TransitionStore
from torchrl_ext.throttle.timeline import Timeline


class Throttle:
    """Tells the trainer's own loop how many updates to make after each rollout."""

    def __init__(
        self,
        trainer: Trainer,
        timeline: Timeline,
        store: TransitionStore | RemoteStore,
        counts_samples: bool,
        budget: TimeBudget,
    ) -> None:
        self._trainer, self._timeline, self.store, self.budget = trainer, timeline, store, budget
        self._rows_unchecked = counts_samples
        background = background_of(trainer)
        self._limiter = None if background is None else background.limiter

    def start(self, on_skip: Callable[[], None]) -> None:
        self._stock = self._trainer.optim_steps_per_batch, self._trainer.num_epochs
        self._on_skip = on_skip
        self.budget.start()
        if self._timeline.transitions and self.store.is_empty():
            warnings.warn(
                "the run was resumed with an empty replay buffer, so its first updates will draw "
                "on very few rows. Resume from a checkpoint that holds the buffer.",
                stacklevel=1,
            )

    def plan(self) -> None:
        self._trainer.optim_steps_per_batch, self._trainer.num_epochs = self.steps_due(), 1

    def steps_due(self) -> int:
        timeline: Any = self._timeline
        self.budget.waited()
        if timeline.transitions <= timeline.schedule.learning_starts:
            self.budget.forfeit()
        if timeline.updates_owed() <= 0 or not self.store.can_sample():
            return 0
        if self._rows_unchecked:
            self.store.check_rows_are_transitions()
            self._rows_unchecked = False
        self._keep_to_budget()
        return timeline.updates_owed()

    def updated(self) -> None:
        self.budget.updated()
        if self.budget.is_limited:
            self._keep_to_budget()
        if self._limiter is not None:
            self._limiter.updated()

    def end_skipped_burst(self, batch: TensorDictBase | None) -> None:
        if not self._timeline.updates_owed():
            raise StopIteration

    def _keep_to_budget(self) -> None:
        owed = self._timeline.updates_owed()
        if not owed:
            self.budget.forfeit()
        elif self.budget.is_spent:
            self._timeline.skipped += owed
            self._on_skip()

    def logs(self, batch: TensorDictBase | None) -> dict[str, float]:
        timeline: Any = self._timeline
        learning = timeline.transitions - timeline.schedule.learning_starts
        made = timeline.updates - timeline.surplus
        logs = {
            "throttle/transitions": timeline.transitions,
            "throttle/updates": timeline.updates,
            "throttle/updates_per_transition": made / learning if learning > 0 else 0.0,
            "throttle/update_time_fraction": self.budget.share,
        }
        if self.budget.is_limited:
            logs["throttle/skipped_updates"] = timeline.skipped
        if self._limiter is not None:
            logs["throttle/learner_wait_seconds"] = self._limiter.learner_wait
            logs["throttle/collector_wait_seconds"] = self._limiter.collector_wait
        return logs

    def shutdown(self) -> None:
        if self._limiter is not None:
            self._limiter.stop()
        self._trainer.optim_steps_per_batch, self._trainer.num_epochs = self._stock
        owed = self._timeline.updates_owed()
        if owed > 0 and not self._limiter and not self.store.can_sample():
            warnings.warn(
                f"training ended with {owed} updates due, because the replay buffer could not "
                "yet give a minibatch. Check its size and its sampler against the batch size.",
                stacklevel=1,
            )
