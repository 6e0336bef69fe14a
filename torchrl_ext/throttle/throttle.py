"""Decide how many updates follow each rollout."""

from collections.abc import Callable
from typing import NamedTuple

from tensordict import TensorDictBase

from torchrl_ext.common.findings import warn
from torchrl_ext.loop.edits import Add, Call, Edit, Override, in_place_of
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.replay import is_remote, transitions_in_a_row
from torchrl_ext.throttle.budget import TimeBudget
from torchrl_ext.throttle.distributed.background import background_of
from torchrl_ext.throttle.distributed.ray_actors import RemoteStore
from torchrl_ext.throttle.schedule import UpdateSchedule
from torchrl_ext.throttle.store import TransitionStore
from torchrl_ext.throttle.timeline import Timeline

Store = TransitionStore | RemoteStore


class Rate(NamedTuple):
    """What a ``ThrottledOptimizerHook`` asks for."""

    schedule: UpdateSchedule
    counts_samples: bool
    budget: TimeBudget


class Throttle:
    """Tells the trainer's own loop how many updates to make after each rollout."""

    def __init__(self, facts: Facts, timeline: Timeline, store: Store, rate: Rate) -> None:
        self._facts, self._timeline, self.store, self.budget = facts, timeline, store, rate.budget
        self._rows_unchecked, self._due = rate.counts_samples, 0
        self._is_starved = False
        self._steps = Override(facts.trainer, "optim_steps_per_batch")
        self._epochs = Override(facts.trainer, "num_epochs")
        background = background_of(facts)
        self._dispatcher = None if background is None else background.dispatcher

    def edits(self) -> list[Edit]:
        edits: list[Edit] = [self._steps, self._epochs, Call(end=self._end)]
        if self._facts.remote_learner:
            return edits
        # The stock sample ends the updates when its sampler runs out.
        assert self._facts.replay is not None
        edits += in_place_of(self._facts.samples[0], self._facts.replay.sample)
        edits.append(Add("pre_optim_steps", self._plan_burst, first=True))
        if self._facts.own_ops("pre_optim_steps"):  # they may read the numbers, but not change them
            edits += [Add("pre_optim_steps", x) for x in (self._impose_burst, self.budget.waited)]
        if self.budget.is_limited:
            edits.append(Add("process_optim_batch", self._end_skipped_burst, first=True))
        return [*edits, Add("post_steps_log", self.logs, first=True)]

    def start(self, on_skip: Callable[[], None]) -> None:
        self._on_skip = on_skip
        self.budget.start()

    def _plan_burst(self) -> None:
        self._due = self.steps_due()
        self._impose_burst()

    def _impose_burst(self) -> None:
        self._steps.set(self._due)
        self._epochs.set(1)

    def steps_due(self) -> int:
        timeline = self._timeline
        self.budget.waited()
        if timeline.transitions <= timeline.learning_starts:
            self.budget.forfeit()
        is_due = timeline.updates_owed() > 0
        self._is_starved = is_due and not self.store.can_sample()
        if not is_due or self._is_starved:
            return 0
        if self._rows_unchecked:
            self._check_rows_are_transitions()
        self._keep_to_budget()
        return timeline.updates_owed()

    def _check_rows_are_transitions(self) -> None:
        self._rows_unchecked, size = False, transitions_in_a_row(self._facts.buffer)
        if size > 1 and (is_remote(self._facts.buffer) or self._facts.buffer.storage.ndim == 1):
            raise ValueError(
                f"each row of the replay buffer holds {size} transitions, so samples_per_insert "
                f"would be {size} times too high. Flatten rollouts before they are stored, or use "
                "updates_per_transition."
            )

    def updated(self) -> None:
        self.budget.updated()
        if self.budget.is_limited:
            self._keep_to_budget()
        if self._dispatcher is not None:
            self._dispatcher.updated()

    def _end_skipped_burst(self, batch: TensorDictBase | None) -> None:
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
        timeline = self._timeline
        learning = timeline.transitions - timeline.learning_starts
        made = timeline.updates - timeline.surplus
        logs = {
            "throttle/transitions": timeline.transitions,
            "throttle/updates": timeline.updates,
            "throttle/updates_per_transition": made / learning if learning > 0 else 0.0,
            "throttle/update_time_fraction": self.budget.share,
        }
        if self.budget.is_limited:
            logs["throttle/skipped_updates"] = timeline.skipped
        if self._dispatcher is not None:
            logs["throttle/learner_wait_seconds"] = self._dispatcher.learner_wait
            logs["throttle/collector_wait_seconds"] = self._dispatcher.collector_wait
        return logs

    def _end(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.stop()
        owed = self._timeline.updates_owed()
        if owed > 0 and self._is_starved:
            warn(
                f"training ended with {owed} updates due, because the replay buffer could not "
                "yet give a minibatch. Check its size and its sampler against the batch size."
            )
