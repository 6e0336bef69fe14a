"""How many updates are due, as exact arithmetic that needs no trainer.

Pickles hold ``UpdateSchedule`` under this module's name, with its attributes.
"""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from typing import TypedDict, cast

from torchrl_ext.common.numbers import amount, positive_ratio, whole_number
from torchrl_ext.throttle.units import TRANSITIONS, UNITS


class ScheduleArguments(TypedDict, total=False):
    """The arguments of :class:`UpdateSchedule`, checked, and as exact numbers."""

    train_freq: int
    gradient_steps: int
    updates_per_transition: Fraction
    samples_per_insert: Fraction
    unit: str
    batch_size: int
    learning_starts: int


def read_rate(
    train_freq: object,
    gradient_steps: object,
    updates_per_transition: object,
    samples_per_insert: object,
    unit: object,
) -> ScheduleArguments:
    """Check the arguments of :class:`UpdateSchedule` that give the rate.

    Returns:
        Those that apply. The default unit is left out, so that saved settings do not have it.
    """
    if unit not in (TRANSITIONS, *UNITS):
        raise ValueError(f"unit must be one of {[TRANSITIONS, *UNITS]}, got {unit!r}.")
    arguments: dict[str, object] = {}
    if unit != TRANSITIONS:
        arguments["unit"] = unit
        if (updates_per_transition, samples_per_insert) != (None, None):
            # The ratio is then the rate, and train_freq only says when its updates are made.
            group_size = 1 if train_freq is None else train_freq
            arguments["train_freq"], train_freq = whole_number("train_freq", group_size), None

    rates = {
        "train_freq": train_freq,
        "updates_per_transition": updates_per_transition,
        "samples_per_insert": samples_per_insert,
    }
    given = {name: value for name, value in rates.items() if value is not None}
    if len(given) != 1:
        raise ValueError(
            "give exactly one of train_freq, updates_per_transition and samples_per_insert, got "
            f"{' and '.join(f'{name}={value!r}' for name, value in given.items()) or 'none'}."
        )
    [(name, value)] = given.items()
    steps = whole_number("gradient_steps", gradient_steps)
    if name == "train_freq":
        arguments.update(train_freq=whole_number(name, value), gradient_steps=steps)
    elif steps == 1:
        arguments[name] = positive_ratio(name, value)
    else:
        raise ValueError(
            f"gradient_steps={steps} cannot go with {name}. Drop it, and multiply {name}."
        )
    return cast(ScheduleArguments, arguments)


class UpdateSchedule:
    """How many updates are due after so many transitions.

    Let ``T`` be the transitions so far, and ``L`` be ``learning_starts``. Nothing is due while
    ``T <= L``. After that, with ``f = train_freq``, ``g = gradient_steps`` and
    ``r = updates_per_transition``, the total is::

        train_freq, gradient_steps          g * (T // f - L // f)
        updates_per_transition              floor((T - L) * r)
        samples_per_insert                  the same, with r = samples_per_insert / batch_size

    With ``unit="episodes"``, updates wait for the end of a group of ``f`` episodes. Let ``E(t)`` be
    the episodes that end in the first ``t`` transitions, and ``B`` the transition that ended the
    latest group::

        train_freq, gradient_steps          g * (E(T) // f - E(L) // f)
        train_freq, updates_per_transition  floor((B - L) * r), or 0 while B <= L

    These are running totals, so they do not depend on how the transitions are batched. The forms
    with ``gradient_steps`` are those of Stable-Baselines3. DQN (Mnih et al., 2015) has ``f = 4``.
    ``r`` is the replay ratio of Fedus et al. (2020), which REDQ (Chen et al., 2021) sets to 20.

    Args:
        train_freq: The transitions, or episodes, from one group of updates to the next.
        unit: The unit of ``train_freq``: ``"transitions"`` or ``"episodes"``. In transitions, give
            exactly one of the three rates. In episodes, ``train_freq`` may go with either ratio,
            and is then 1 by default.
        gradient_steps: The updates in such a group.
        updates_per_transition: Read as an exact fraction: 0.1 is 1/10.
        samples_per_insert: The rows sampled for each one stored. It needs ``batch_size``.
        batch_size: The rows in a minibatch.
        learning_starts: The transitions that earn no update.

    Examples:
        >>> schedule = UpdateSchedule(train_freq=4, learning_starts=1_000)
        >>> schedule.updates_due(1_003), schedule.updates_due(11_000)
        (0, 2500)
        >>> schedule.transition_of(1)
        1004
        >>> schedule = UpdateSchedule(train_freq=2, unit="episodes", gradient_steps=3)
        >>> schedule.updates_due(100, ends=[20, 45, 90])
        3
    """

    # Defaults for pickles that were written before there were other units.
    _unit = TRANSITIONS
    _train_freq = 1

    def __init__(
        self,
        *,
        train_freq: int | None = None,
        unit: str = TRANSITIONS,
        gradient_steps: int = 1,
        updates_per_transition: float | Fraction | None = None,
        samples_per_insert: float | Fraction | None = None,
        batch_size: int | None = None,
        learning_starts: int = 0,
    ) -> None:
        given = read_rate(
            train_freq, gradient_steps, updates_per_transition, samples_per_insert, unit
        )
        self._starts = whole_number("learning_starts", learning_starts, minimum=0)
        self._unit, self._train_freq = unit, given.get("train_freq", 1)
        # Either way, there are _updates updates for every _every of what the rate counts.
        self._grouped = "gradient_steps" in given
        if self._grouped:
            self._updates, self._every = given["gradient_steps"], given["train_freq"]
        elif samples_per_insert is None:
            self._updates, self._every = given["updates_per_transition"].as_integer_ratio()
        else:
            given["batch_size"] = whole_number("batch_size", batch_size)
            ratio = given["samples_per_insert"] / given["batch_size"]
            self._updates, self._every = ratio.as_integer_ratio()
        self._arguments = {**given, "learning_starts": self._starts}

    @property
    def unit(self) -> str:
        """The unit of ``train_freq``."""
        return self._unit

    @property
    def learning_starts(self) -> int:
        """The transitions that earn no update."""
        return self._starts

    @property
    def updates_per_transition(self) -> Fraction | None:
        """The rate in the long run. None if it depends on how long the episodes are."""
        if self._grouped and self._unit != TRANSITIONS:
            return None
        return Fraction(self._updates, self._every)

    def updates_due(self, transitions: int, ends: Sequence[int] | None = None) -> int:
        """Count the updates that fall due in the first ``transitions`` transitions.

        Args:
            transitions: The transitions collected so far.
            ends: Needed with ``unit="episodes"``: the transition at which each episode so far
                ended, counted from 1, in rising order.
        """
        if type(transitions) is not int or transitions < 0:  # a cheap test first: this runs often
            transitions = whole_number("transitions", transitions, minimum=0)
        if ends is not None and self._unit != TRANSITIONS:
            return self._updates_due_by_ends(transitions, ends)
        self._require_transitions("Pass updates_due the transitions at which they ended, as ends.")
        if transitions <= self._starts:
            return 0
        if self._grouped:
            return self._updates * (transitions // self._every - self._starts // self._every)
        return (transitions - self._starts) * self._updates // self._every

    def transition_of(self, update: int) -> int:
        """Return the transition at which an update falls due. Both are counted from 1."""
        update = whole_number("update", update)
        self._require_transitions()
        if self._grouped:
            return (self._starts // self._every + _ceil(update, self._updates)) * self._every
        return self._starts + _ceil(update * self._every, self._updates)

    def most_updates_in(self, transitions: int) -> int:
        """Return the most updates that can fall due in so many consecutive transitions."""
        self._require_transitions()
        if self._grouped:
            return self._updates * _ceil(transitions, self._every)
        return _ceil(transitions * self._updates, self._every)

    def total_after(self, total: int, number: int, transition: int) -> int:
        """Advance the running total by one episode, for a caller that keeps no list of them.

        Args:
            total: The updates that were due before this episode ended.
            number: Which episode it is, counted from 1.
            transition: The transition at which it ended, counted from 1.
        """
        if number % self._train_freq or transition <= self._starts:
            return total
        if self._grouped:
            return total + self._updates
        return (transition - self._starts) * self._updates // self._every

    def describe(self) -> str:
        """Say in words how many updates there are, leaving out the warm-up."""
        ratio = f"{amount(Fraction(self._updates, self._every), 'updates')} per transition"
        if self._unit == TRANSITIONS:
            return ratio
        group = amount(self._train_freq, UNITS[self._unit].words).removeprefix("1 ")
        updates = amount(self._updates, "updates") if self._grouped else f"{ratio}, made"
        return f"{updates} after every {group}"

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self._arguments.items())
        return f"UpdateSchedule({arguments})"

    def _updates_due_by_ends(self, transitions: int, ends: Sequence[int]) -> int:
        groups = bisect_right(ends, transitions) // self._train_freq
        earning = groups - bisect_right(ends, self._starts) // self._train_freq
        if earning <= 0:
            return 0
        if self._grouped:
            return self._updates * earning
        last = groups * self._train_freq
        return self.total_after(0, last, ends[last - 1])

    def _require_transitions(self, fix: str = "Only updates_due can answer for them.") -> None:
        if self._unit != TRANSITIONS:
            raise ValueError(f"these updates depend on where {self._unit} end. {fix}")


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
