"""Keep account of the time spent in updates. It knows nothing of trainers."""

import time
from collections.abc import Callable


class TimeBudget:
    """Time outside updates earns credit, so that updates take at most ``fraction`` of the whole.

    A second of anything else earns ``fraction``, and a second of updates costs ``1 - fraction``.
    An update may start while there is credit, and its overdraft is carried. Credit that is left
    after a rollout's updates is not, or a quiet spell would pay for a long stall later.

    Args:
        fraction: The largest share. With 1 there is no limit, and the share is only measured.
        clock: Gives the time in seconds.
    """

    def __init__(self, fraction: float = 1, clock: Callable[[], float] = time.perf_counter) -> None:
        self._fraction, self._clock = fraction, clock
        self.is_limited = fraction < 1

    def start(self) -> None:
        """Start the clock, with no credit."""
        self._started = self._last_call = self._clock()
        self._updating = self._credit = 0.0

    def waited(self) -> None:
        """Book the time since the last call as spent on something other than updates."""
        now = self._clock()
        self._credit += self._fraction * (now - self._last_call)
        self._last_call = now

    def updated(self) -> None:
        """Book the time since the last call as spent on updates."""
        now = self._clock()
        seconds = now - self._last_call
        self._updating += seconds
        self._credit -= (1 - self._fraction) * seconds
        self._last_call = now

    def forfeit(self) -> None:
        """Give up any credit, but keep an overdraft."""
        self._credit = min(self._credit, 0.0)

    @property
    def is_spent(self) -> bool:
        """Whether no credit is left."""
        return self._credit <= 0

    @property
    def share(self) -> float:
        """The share of the time since :meth:`start` that updates have taken."""
        elapsed = self._clock() - self._started
        return self._updating / elapsed if elapsed else 0.0
