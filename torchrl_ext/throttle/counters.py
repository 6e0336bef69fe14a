"""Where a run stands. All that is due follows from these numbers, so they are all that is saved."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field

from torchrl_ext.throttle.schedule import UpdateSchedule


@dataclass
class Counters:
    """The totals of a run, which its throttle and its target sync share."""

    transitions: int = 0
    updates: int = 0
    surplus: int = 0
    """The updates made before the schedule took over, less those that it would have made."""
    skipped: int = 0
    """The updates that fell due and that a time budget cancelled."""

    @property
    def served(self) -> int:
        """How many of the schedule's updates are no longer owed."""
        return self.updates + self.skipped - self.surplus


@dataclass
class Groups:
    """What has fallen due under a schedule that waits for groups of episodes, or of another unit.

    It answers the two questions that an ``UpdateSchedule`` in transitions answers by itself. Of the
    past it keeps only the groups that are still owed updates, and the latest one.
    """

    count: int = 0
    """The episodes that have ended."""
    transitions: list[int] = field(default_factory=lambda: [0])
    """The transition at which each of those groups ended."""
    totals: list[int] = field(default_factory=lambda: [0])
    """The running total of updates that were due after each."""

    def start_at(self, schedule: UpdateSchedule, transition: int) -> None:
        """Count from ``transition`` on, as if a group had ended there."""
        self.count = 0
        self.transitions, self.totals = [transition], [schedule.total_after(0, 0, transition)]

    def add(self, schedule: UpdateSchedule, ends: Iterable[int], served: int) -> None:
        """Note the episodes that have ended in a rollout.

        Args:
            schedule: What they earn.
            ends: The transition of the run at which each ended, in rising order.
            served: The schedule's updates that are no longer owed.
        """
        done_with = min(bisect_right(self.totals, served), len(self.totals) - 1)
        del self.transitions[:done_with], self.totals[:done_with]
        for transition in ends:
            self.count += 1
            total = schedule.total_after(self.totals[-1], self.count, transition)
            if total > self.totals[-1]:
                self.transitions.append(transition)
                self.totals.append(total)

    def updates_due(self, transitions: int) -> int:
        """Return the total that is due now. Transitions that are yet to come add nothing known."""
        return self.totals[-1]

    def transition_of(self, update: int) -> float:
        """Return the transition at which an owed update fell due, or infinity if it has not."""
        group = bisect_left(self.totals, update)
        return self.transitions[group] if group < len(self.totals) else math.inf
