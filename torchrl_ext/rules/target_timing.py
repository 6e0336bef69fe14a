"""Work out how often a trainer's target network moves. This is one part of the ``Forecast``.

A user sets the interval in updates, in transitions or, by an op's stage, in epochs or rollouts.
This converts it to both updates and transitions.
"""

import math
from fractions import Fraction
from typing import NamedTuple, cast

from torchrl.objectives import HardUpdate, TargetNetUpdater

from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import PacingPlan
from torchrl_ext.loop.recognise import updater_of

Count = Fraction | int | None
"""A mean number of rows, transitions or updates. None if it is not known or not fixed."""


def product(left: Count, right: Count) -> Fraction | None:
    """Return the exact product, or None if either count is unknown."""
    return None if left is None or right is None else Fraction(left * right)


def quotient(total: Count, parts: Count) -> Fraction | None:
    """Return the exact quotient, or None if either count is unknown or ``parts`` is 0."""
    return None if total is None or not parts else Fraction(total) / parts


class Period(NamedTuple):
    """One stretch of a run in both units. Each is None if it is not fixed."""

    updates: Fraction | None = None
    transitions: Fraction | None = None


class TargetTiming:
    """When the target network moves.

    Args:
        facts: The trainer.
        pacing: The plan of its throttle and target sync, or None if it has neither.
        rate: The updates per transition.
        rows: The transitions in a rollout.

    Attributes:
        updaters: The target updaters that something steps.
        stages: The stage of the trainer's loop at which each of them steps.
    """

    def __init__(self, facts: Facts, pacing: PacingPlan | None, rate: Count, rows: Count) -> None:
        self._epochs, self._rate, self._rows = facts.trainer.num_epochs, rate, rows
        self._sync = self._schedule = None
        self.updaters: list[TargetNetUpdater] = [updater_of(op) for op in facts.target_ops]
        self.stages = [op.stage for op in facts.target_ops]
        if pacing is not None:
            self._sync, self._schedule = pacing.interval, pacing.schedule
            self._step_after_updates(pacing.updaters)
        elif facts.remote_learner and facts.trainer.target_net_updater is not None:
            self._step_after_updates([facts.trainer.target_net_updater])

    def _step_after_updates(self, updaters: list[TargetNetUpdater]) -> None:
        self.updaters, self.stages = updaters, ["post_optim"] * len(updaters)

    @property
    def interval(self) -> Period:
        """The time from one move of the first updater's target to the next."""
        if not self.updaters:
            return Period()
        every, unit = self._interval_as_set()
        if unit == "updates":
            return Period(every, quotient(every, self._rate))
        return Period(product(every, self._rate), every)

    def _interval_as_set(self) -> tuple[Fraction | None, str]:
        """The interval, and its unit. Without a target sync, the updater and its stage set it."""
        if self._sync is not None:
            return Fraction(self._sync.every), self._sync.unit
        updater, stage = self.updaters[0], self.stages[0]
        is_hard = isinstance(updater, HardUpdate)
        calls = Fraction(math.ceil(updater.value_network_update_interval) if is_hard else 1)
        if stage == "post_optim":
            return calls, "updates"
        calls_per_rollout = self._epochs if stage == "post_epoch" else 1
        return product(quotient(calls, calls_per_rollout), self._rows), "transitions"

    @property
    def seen_by_loss(self) -> Period:
        """How long the loss sees the same target.

        Updates come in groups, and a sync that counts transitions never falls within one. So this
        is longer than ``interval`` if a group is.
        """
        updates = self.interval.updates
        if not updates or self._sync is None or self._sync.unit != "transitions":
            return self.interval
        # The interval is known in updates, so the rate is known.
        if self._schedule is None:
            group = cast(Fraction, product(self._rate, self._rows))
        else:
            group = Fraction(self._schedule.updates_due(self._schedule.transition_of(1)))
        held = max(updates, group)
        return Period(held, quotient(held, self._rate))
