"""Cut a storage's rows into segments of trajectories, as functions of NumPy arrays.

NumPy, because a small buffer is planned in a few dozen operations, each several times as cheap as
torch's. A storage is seen as [slots, columns]: one column, or with ``ndim=2`` one per environment.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class BoundaryFlags(NamedTuple):
    """What a storage says about its trajectories. Each array is [slots, columns]."""

    ends: np.ndarray
    """The rows after which a trajectory ends."""
    ids: np.ndarray | None = None
    starts: np.ndarray | None = None
    """``is_init``."""
    real: np.ndarray | None = None
    """The rows that are not padding."""


class Pieces(NamedTuple):
    """Segments of trajectories, laid end to end. Pickled samplers hold this name."""

    rows: np.ndarray
    """Flat indices into the storage, segment after segment, each in time order."""
    stops: np.ndarray
    """Where in ``rows`` each segment stops."""

    @property
    def lengths(self) -> np.ndarray:
        """The number of rows in each segment."""
        lengths = self.stops.copy()
        lengths[1:] -= self.stops[:-1]
        return lengths


def trajectories(flags: BoundaryFlags, oldest: int, restarts: Sequence[int]) -> Pieces:
    """Gather the rows that share an id and a column, and split them at every flag.

    Args:
        flags: The storage's.
        oldest: The slot that was written longest ago.
        restarts: The slots written since each time that collection may have started afresh. No
            trajectory reaches across such a point, whatever its id.

    Returns:
        One segment for each stored trajectory, without padding.
    """
    slots, columns = flags.ends.shape

    def in_time_order(array: np.ndarray) -> np.ndarray:
        """Flatten it column by column, each from its oldest slot."""
        return (np.roll(array, -oldest, 0) if oldest else array).T.ravel()

    rows = in_time_order(np.arange(slots * columns).reshape(slots, columns))
    ends = in_time_order(flags.ends)
    order = np.arange(len(rows))
    if flags.real is not None:
        real = in_time_order(flags.real)
        ends, order = ends | ~np.roll(real, -1), real.nonzero()[0]

    # Neighbours that differ in any label belong to different trajectories.
    borders = sorted(slots - since for since in restarts if 0 < since < slots)
    block_sizes = np.diff([0, *borders, slots]).tolist() * columns
    labels = [np.arange(len(block_sizes)).repeat(block_sizes)] if len(block_sizes) > 1 else []
    if flags.ids is not None:
        ids = in_time_order(flags.ids)
        order = order[ids[order].argsort(kind="stable")]
        labels.append(ids)

    ends = ends[order]
    for label in labels:
        ordered = label[order]
        ends[:-1] |= ordered[:-1] != ordered[1:]
    if flags.starts is not None:
        ends[:-1] |= in_time_order(flags.starts)[order[1:]]
    ends[-1:] = True
    return Pieces(rows[order], ends.nonzero()[0] + 1)


def sliced(segments: Pieces, length: int) -> Pieces:
    """Cut each segment every ``length`` steps from its start, and keep the remainder."""
    lengths = segments.lengths
    slices = -(-lengths // length)
    earlier_slices = slices.cumsum() - slices
    # Slice k of them all, counted from 1, would stop at its segment's offset + k * length.
    offsets = (segments.stops - lengths - length * earlier_slices).repeat(slices)
    stops = offsets + length * np.arange(1, len(offsets) + 1)
    return Pieces(segments.rows, np.minimum(stops, segments.stops.repeat(slices)))


def reordered(segments: Pieces, order: np.ndarray) -> Pieces:
    """Return the segments in ``order``, which is a permutation of their numbers."""
    lengths = segments.lengths[order]
    stops = lengths.cumsum()
    # All the rows of a segment move by the same distance.
    sources = (segments.stops[order] - stops).repeat(lengths)
    sources += np.arange(len(sources))
    return Pieces(segments.rows[sources], stops)
