"""Decide how many updates follow each rollout. The trainer's own loop makes them.

Beside the ops of ``pacer.Pacer``, there are these::

    pre_optim_steps    set_steps    optim_steps_per_batch = updates due - updates served
    post_steps_log     logs         the totals

What is owed is always the difference of two running totals, so no batching or restart shifts it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tensordict import TensorDictBase

from torchrl_ext.common.findings import warn
from torchrl_ext.loop.edits import Override
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Interval
from torchrl_ext.throttle.budget import TimeBudget
from torchrl_ext.throttle.counters import Counters, Groups
from torchrl_ext.throttle.counting import CountRollout
from torchrl_ext.throttle.pacer import Pacer
from torchrl_ext.throttle.schedule import UpdateSchedule
from torchrl_ext.throttle.targets import Targets


@dataclass
class Rate:
    """What a ``ThrottledOptimizerHook`` asks for."""

    schedule: UpdateSchedule
    budget: TimeBudget = field(default_factory=TimeBudget)
    groups: Groups | None = None
    """What has fallen due so far, if the schedule's unit is not transitions."""
    counts_samples: bool = False
    """Whether it was given as ``samples_per_insert``."""
    is_new: bool = True
    """Whether the run's past, if it has one, was without this schedule."""


class Throttle(Pacer):
    """A pacer that also tells the trainer how many updates to make.

    Args:
        rate: The schedule, and the time budget.
        can_sample: Says whether the buffer can give a minibatch yet.
        more_logs: Gives values to log beside the totals.
    """

    def __init__(
        self,
        facts: Facts,
        counters: Counters,
        count_rollout: CountRollout,
        targets: Targets,
        interval: Interval | None,
        rate: Rate,
        can_sample: Callable[[], bool],
        more_logs: Callable[[], dict[str, float]],
    ) -> None:
        super().__init__(facts, counters, count_rollout, targets, interval)
        self._rate, self._can_sample, self._more_logs = rate, can_sample, more_logs
        self._due = rate.groups or rate.schedule
        self._learning_starts, self.budget = rate.schedule.learning_starts, rate.budget
        self.steps_override = Override(facts.trainer, "optim_steps_per_batch")
        self.epochs_override = Override(facts.trainer, "num_epochs")
        self._steps, self._is_starved = 0, False

    def updates_owed(self, transitions: int) -> int:
        """Return the updates that are due after so many transitions, and not yet made."""
        return self._due.updates_due(transitions) - self.counters.served

    def steps_due(self) -> int:
        """Return the updates to make now. They wait while the buffer is too small to sample."""
        transitions = self.counters.transitions
        self.budget.waited()
        if transitions <= self._learning_starts:
            self.budget.forfeit()
        owed = self.updates_owed(transitions)
        self._is_starved = owed > 0 and not self._can_sample()
        if owed <= 0 or self._is_starved:
            return 0
        return self._keep_to_budget() if self.budget.is_limited else owed

    def set_steps(self) -> None:
        """Have the trainer make the updates that are due, in one epoch."""
        self._steps = self.steps_due()
        self.steps_override.set(self._steps)
        self.epochs_override.set(1)

    def set_steps_again(self) -> None:
        """Follow the user's ops at that stage, which may read the numbers but not change them."""
        self.steps_override.set(self._steps)
        self.epochs_override.set(1)
        self.budget.waited()

    def follow_update(self) -> None:
        """Move the target, and charge the update to the time budget."""
        super().follow_update()
        self.budget.updated()
        if self.budget.is_limited:
            self._keep_to_budget()

    def stop_if_skipped(self, rollout: TensorDictBase | None) -> None:
        """End the epoch, in the way that a sampler does, once the budget has cancelled the rest."""
        if not self.updates_owed(self.counters.transitions):
            raise StopIteration

    def logs(self) -> dict[str, float]:
        """Return the totals and the rate achieved, for the trainer's logger."""
        counters = self.counters
        learning = counters.transitions - self._learning_starts
        made = counters.updates - counters.surplus
        logs = {
            "throttle/transitions": counters.transitions,
            "throttle/updates": counters.updates,
            "throttle/updates_per_transition": made / learning if learning > 0 else 0.0,
            "throttle/update_time_fraction": self.budget.share,
            **self._more_logs(),
        }
        if self.budget.is_limited:
            logs["throttle/skipped_updates"] = counters.skipped
        return logs

    def warn_if_starved(self) -> None:
        """Say, as training ends, if updates are still waiting for the buffer."""
        if self._is_starved:
            warn(
                f"training ended with {self.updates_owed(self.counters.transitions)} updates due, "
                "because the replay buffer could not yet give a minibatch. Check its size and its "
                "sampler against the batch size."
            )

    def _count_the_past(self) -> None:
        """A new schedule counts from here, and owes nothing for the past."""
        super()._count_the_past()
        if self._rate.is_new:
            if self._rate.groups is not None:
                self._rate.groups.start_at(self._rate.schedule, self.counters.transitions)
            self.counters.surplus -= self.updates_owed(self.counters.transitions)

    def _keep_to_budget(self) -> int:
        """Cancel the updates that are owed if the budget is spent. Return those that remain."""
        owed = self.updates_owed(self.counters.transitions)
        if not owed:
            self.budget.forfeit()
        elif self.budget.is_spent:
            self.counters.skipped += owed
            self._sync_if_due()
            return 0
        return owed

    def _finished_transitions(self, more_updates: int) -> int:
        """The transitions before the one at which the next update falls due."""
        next_update = self._due.transition_of(self.counters.served + more_updates + 1)
        return int(min(self.counters.transitions, next_update - 1))
