"""Decorators by which an experiment measures more than the record holds by itself.

A function under :func:`note` is called while the run is watched, for things that will have
changed by the time that it is judged. The record keeps its results until then, as it does those of
a function under ``@once_per_record``. With :func:`lasting` it keeps either for the whole run.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., object])
Moment = Literal["collection", "rollout", "first minibatch", "minibatch", "estimate", "evaluation"]


class Note(NamedTuple):
    """A function that is called during the run, until it has given ``keep`` results."""

    take: Callable[..., object]
    keep: int


NOTES: dict[Moment, list[Note]] = defaultdict(list)
LASTING: set[object] = set()


def note(moment: Moment, keep: int) -> Callable[[Function], Function]:
    """Call the decorated function at each such moment. ``record.notes`` returns its results.

    A result of None is not kept. If the function raises, as ``applies_if`` does, it is not called
    again, and the error reaches each experiment that asks for its notes.

    Args:
        moment: When to call it, and so what it gets after the record:

            - "collection": nothing. The collector is about to collect a rollout.
            - "rollout": the rollout, which the record's counters do not include yet.
            - "minibatch": the minibatch of an update that is about to begin.
            - "first minibatch": the same, but only for the first update after each rollout.
            - "estimate": a value estimator outside the loss, and the batch that it will get.
            - "evaluation": the environment and the policy, at each step of ``env.rollout``.
        keep: The number of results after which it is no longer called.
    """

    def add(take: Function) -> Function:
        NOTES[moment].append(Note(take, keep))
        return take

    return add


def lasting(function: Function) -> Function:
    """Keep the results of a note or a measurement for experiments that have been put off."""
    LASTING.add(function)
    return function
