"""The arrays to which both collectors write the steps of a rollout."""

from collections.abc import Sequence

import numpy as np
from tensordict import NestedKey

from torchrl_ext.collect.arrays import Arrays


class RolloutBuffer:
    """One array for each key, allocated at the first step and filled in as the steps come.

    A buffer serves one rollout, whose tensors then share its arrays. So nothing is stacked or
    copied at the end, and a rollout that user code has kept is never overwritten.

    Args:
        batch_size: That of one step.
        capacity: The number of steps.

    Attributes:
        columns: The arrays, each of the shape ``[*batch_size, capacity, ...]``.
        length: The number of steps that have been written.
    """

    def __init__(self, batch_size: Sequence[int], capacity: int) -> None:
        self.columns: Arrays = {}
        self.capacity = capacity
        self.length = 0
        self._shape = (*batch_size, capacity)
        self._whole_batch = (slice(None),) * len(batch_size)
        self._step_shapes: dict[NestedKey, tuple[int, ...]] = {}

    def fits(self, step: Arrays) -> bool:
        """Whether ``step`` has the keys and the shapes of the steps before it."""
        return not self.length or _shapes_of(step) == self._step_shapes

    def append(self, step: Arrays) -> None:
        """Copy in a step, whose arrays have the shape ``[*batch_size, ...]``."""
        if not self.length:
            self._allocate(step)
        index: tuple[slice | int, ...] = (*self._whole_batch, self.length)
        for key, column in self.columns.items():
            array = step[key]
            if array.dtype != column.dtype:
                # Such as a recurrent state that starts as integer zeros. Casting would round it.
                dtype = np.result_type(array, column)
                column = self.columns[key] = column.astype(dtype, copy=False)
            column[index] = array
        self.length += 1

    def _allocate(self, step: Arrays) -> None:
        self._step_shapes = _shapes_of(step)
        batch_dims = len(self._whole_batch)
        for key, array in step.items():
            self.columns[key] = np.zeros(self._shape + array.shape[batch_dims:], array.dtype)


def _shapes_of(step: Arrays) -> dict[NestedKey, tuple[int, ...]]:
    return {key: array.shape for key, array in step.items()}
