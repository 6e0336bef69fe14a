"""End an experiment that does not apply, or put off one that cannot be decided yet.

They raise, so that a helper at any depth, or the record itself, can end the experiment that called
it. The report catches both exceptions.
"""

from typing import TypeVar

Value = TypeVar("Value")


class NotApplicable(Exception):
    """The experiment does not apply to this algorithm, or the run has no data for it."""


class NotYet(Exception):
    """A longer run may decide the experiment, so it runs again. The message says why."""


def applies_if(condition: object) -> None:
    """End the experiment unless ``condition`` is true. What it has yielded so far stands."""
    if not condition:
        raise NotApplicable


def required(value: Value | None) -> Value:
    """Return ``value``, or end the experiment if it is None."""
    if value is None:
        raise NotApplicable
    return value


def wait_until(condition: object, why: str) -> None:
    """Put the experiment off unless ``condition`` is true. The report gives ``why``."""
    if not condition:
        raise NotYet(why)
