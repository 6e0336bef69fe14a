"""Hold the transitions of environments that have got ahead of the others.

In Gymnasium's next-step mode an environment spends a step on each reset, and so falls behind. A
rollout has equally many transitions from each, and ``VectorCollector`` keeps the rest here.
"""

from typing import TypedDict

import numpy as np

from torchrl_ext.collect.arrays import Arrays


class BacklogState(TypedDict):
    """A backlog as a checkpoint holds it, so these keys cannot change."""

    counts: np.ndarray
    _rings: Arrays
    _start: int
    _capacity: int


class Backlog:
    """A queue of transitions for each environment, as the rows of one ring buffer.

    Attributes:
        counts: How many transitions wait in each queue.
    """

    def __init__(self, num_envs: int) -> None:
        self.counts = np.zeros(num_envs, np.int64)
        self._rings: Arrays = {}
        self._start = 0
        self._capacity = 0

    def add(self, columns: Arrays, is_transition: np.ndarray) -> None:
        """Queue some steps.

        Args:
            columns: Arrays of the shape ``[envs, time, ...]``.
            is_transition: Of the shape ``[envs, time]``. False where an environment only reset.
        """
        if not self._rings:
            self._rings = {key: np.zeros_like(column) for key, column in columns.items()}
            self._capacity = is_transition.shape[1]
        counts_so_far = self.counts[:, None] + is_transition.cumsum(1)
        self.counts = counts_so_far[:, -1]
        while self.counts.max() > self._capacity:
            # With two copies in a row, every transition is still found at its index modulo size.
            self._rings = {key: np.hstack([ring, ring]) for key, ring in self._rings.items()}
            self._capacity *= 2

        envs, times = is_transition.nonzero()
        slots = (self._start + counts_so_far[envs, times] - 1) % self._capacity
        for key, ring in self._rings.items():
            ring[envs, slots] = columns[key][envs, times]

    def take(self, length: int) -> Arrays:
        """Remove each environment's oldest transitions, and return them as ``[envs, length]``."""
        slots = np.arange(self._start, self._start + length) % self._capacity
        self._start += length
        self.counts = self.counts - length
        return {key: ring.take(slots, 1) for key, ring in self._rings.items()}

    def state(self) -> BacklogState:
        """Return what :meth:`load` restores."""
        return BacklogState(
            counts=self.counts, _rings=self._rings, _start=self._start, _capacity=self._capacity
        )

    def load(self, state: BacklogState) -> None:
        """Hold the transitions of ``state`` in place of its own."""
        vars(self).update(state)
