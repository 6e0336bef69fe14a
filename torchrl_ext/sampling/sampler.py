"""A sampler that shows every transition once per pass, and keeps trajectories in time order.

A pass is planned at once, as shuffled segments of trajectories (``pieces``), and each minibatch is
the next few of them. Pickles hold the class under this module's name, with its attributes.
"""

import math
import threading
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from torch import Tensor
from torchrl.data import Storage, TensorStorage

from torchrl_ext.common.numbers import check_format, whole_number
from torchrl_ext.common.rollouts import DONE, TRAJ_IDS
from torchrl_ext.host.buffers import PassSampler, write_position
from torchrl_ext.sampling.flags import Marks, find_marks, read_boundaries, set_flags
from torchrl_ext.sampling.pieces import Pieces, reordered, sliced, trajectories

FORMAT_VERSION = 1

Index = Tensor | tuple[Tensor, ...]


class TrajectorySampler(PassSampler):
    """Draw flat minibatches of whole trajectories, or of slices, without replacement.

    One pass yields every stored transition once, and a write to the buffer starts a new pass. The
    segments are shuffled, and packed until the next would exceed the batch size. So minibatches
    have no padding and differ in size, and a longer segment is a minibatch of its own.

    **What it marks.** In the minibatch, before the buffer's transforms run, a segment's last step
    is ``done`` and ``truncated``, also in each group of agents. ``terminated`` stays as it was, so
    an estimator bootstraps there. Its first step is ``is_init``, wherever that is stored, and keeps
    its stored recurrent state. The storage is never changed.

    **How it finds trajectories.** Rows belong together if they have the same id and, with
    ``ndim=2``, the same column. A trajectory ends at a done flag that holds for all agents, before
    ``is_init``, and before padding. Without ids it also ends where ``("next", "observation")``
    differs from the following row's observation, which cannot sort interleaved rows. After a
    restore, rows that this process writes are never joined to older ones.

    **What it needs.** Each row must be one step, in a tensor, memory-mapped or list storage on any
    device. The writer must not reorder rows, and no ``sample_unit`` or ``collate_fn`` may change
    those that are drawn. A ``ReplayBufferEnsemble`` bypasses the marking, and does not work.

    Args:
        slice_len: The most steps in a segment. A trajectory is cut at that interval from its first
            stored step, and the remainder is kept. None keeps trajectories whole.
        traj_key: The trajectory ids. If the default is not stored, done flags and jumps in the
            observations take its place. None means the done flags alone.
        end_key: The done flag.
        seed: Seeds a generator of the sampler's own.
        generator: Shuffles the segments. By default the buffer's does, or else torch's global one.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
        >>> steps = TensorDict({"step": torch.arange(4)}, [4])
        >>> steps["collector", "traj_ids"] = torch.tensor([0, 1, 0, 1])
        >>> buffer = TensorDictReplayBuffer(
        ...     storage=LazyTensorStorage(4), sampler=TrajectorySampler(), batch_size=2
        ... )
        >>> _ = buffer.extend(steps)
        >>> sorted(minibatch["step"].tolist() for minibatch in buffer)
        [[0, 2], [1, 3]]
    """

    _pass: Pieces | None
    """The segments of the pass under way, in the order in which they are drawn."""
    _next: int
    """The first of them that is not yet drawn."""
    _longest: int
    """The rows in the longest of them."""
    _marks: Marks | None
    _stamp: list[int]
    """The storage's length and write count when the pass was planned."""
    _seams: list[int]
    """The rows written since each time that the sampler was built or restored. Collection may have
    started afresh then, with trajectory ids that were used before."""

    def __init__(
        self,
        slice_len: int | None = None,
        *,
        traj_key: NestedKey | None = TRAJ_IDS,
        end_key: NestedKey = DONE,
        seed: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self._slice_len = None if slice_len is None else whole_number("slice_len", slice_len)
        self._traj_key = None if traj_key is None else _key("traj_key", traj_key)
        self._end_key = _key("end_key", end_key)
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(f"generator must be a torch.Generator, got {generator!r}.")
        if seed is not None:
            if generator is not None:
                raise ValueError("give seed or generator, not both.")
            generator = torch.Generator().manual_seed(whole_number("seed", seed, minimum=0))
        self._generator = generator
        # What sample() leaves for finish(). By thread, as a prefetching buffer draws in several.
        self._drawn: dict[int, tuple[np.ndarray, np.ndarray, bool]] = {}
        self.clear()

    @property
    def slice_len(self) -> int | None:
        """The most steps in a segment, or None."""
        return self._slice_len

    @property
    def end_key(self) -> NestedKey:
        """The key of the done flag."""
        return self._end_key

    def sample(self, storage: Storage, batch_size: int) -> tuple[Index, dict[str, object]]:
        """Choose the next minibatch, and start a new pass first if the storage was written to.

        Returns:
            Its indices, as one tensor for each dimension of the storage, and an empty dict.
        """
        if type(batch_size) is not int or batch_size < 1:  # a cheap test first: this runs often
            batch_size = whole_number("batch_size", batch_size)
        writes, cursor = write_position(storage)
        stamp = [len(storage), writes]
        if self._pass is None or stamp != self._stamp:
            self._begin(self._plan(storage, cursor), stamp)
        assert self._pass is not None
        rows, stops = self._pass

        # Take as many whole segments as fit, and at least one.
        first = self._next
        start = int(stops[first - 1]) if first else 0
        self._next = max(first + 1, int(stops.searchsorted(start + batch_size, "right")))
        local_stops = stops[first : self._next] - start
        stop = start + int(local_stops[-1])

        # A lower bound keeps a prefetching buffer from drawing into the next pass.
        self.set_minibatches_left(math.ceil((len(rows) - stop) / max(batch_size, self._longest)))
        if self.ran_out:
            self._pass = None
        lasts, firsts = local_stops - 1, local_stops % local_stops[-1]
        gives_copies = isinstance(storage, TensorStorage)
        self._drawn[threading.get_ident()] = lasts, firsts, gives_copies
        if storage.ndim == 1:
            return torch.from_numpy(rows[start:stop]), {}
        return tuple(map(torch.from_numpy, np.unravel_index(rows[start:stop], storage.shape))), {}

    def finish(self, sample: TensorDictBase) -> TensorDictBase:
        """Mark the segments in the rows that the buffer has read for this thread's latest draw."""
        lasts, firsts, is_copy = self._drawn.pop(threading.get_ident())
        if not isinstance(sample, TensorDictBase) or sample.batch_size != (lasts.item(-1) + 1,):
            raise ValueError(
                "the buffer changed the rows that TrajectorySampler chose, so their ends cannot be "
                "marked. Build it without a sample_unit, and with a collate_fn that only stacks."
            )
        if not is_copy or type(sample) is not TensorDict:
            sample = sample.to_tensordict()
        marks = self._marks
        if marks is None or not marks.complete:
            marks = self._marks = find_marks(sample, self._end_key)
        set_flags(sample, marks.firsts, firsts)
        set_flags(sample, marks.lasts, lasts)
        return sample

    def add(self, index: Tensor) -> None:
        """Note that the buffer has written one row."""
        self.extend(index)

    def extend(self, index: Tensor) -> None:
        """Note that the buffer has written the rows at ``index``."""
        rows = len(index) if getattr(index, "ndim", 0) else 1
        self._seams = [since + rows for since in self._seams]

    def restart(self) -> None:
        """Drop what is left of the pass."""
        self._begin(None, [0, 0])
        self.ran_out = False

    def clear(self) -> None:
        """Forget all rows, as the buffer was emptied."""
        self.restart()
        self._seams = [0]

    def state_dict(self) -> dict[str, Any]:
        """Return the rest of the pass, as tensors and numbers.

        Returns:
            These entries, beside ``format_version`` and those of ``SamplerWithoutReplacement``,
            which can load this state as a new pass:

            * ``slice_len``: the setting, with 0 for None. A sampler with another refuses the state.
            * ``rows``, ``stops``, ``next``: the rows of the pass in order, where its segments stop,
              and the next segment.
            * ``stamp``: the storage's length and write count when the pass was planned.
            * ``seams``: the rows written since each restart.
            * ``generator``: the state of the sampler's own generator, if it has one.
        """
        rows, stops = self._pass or (np.zeros(0, np.int64),) * 2
        state = {
            **self.stock_state(),
            "format_version": FORMAT_VERSION,
            "slice_len": self._slice_len or 0,
            "rows": torch.tensor(rows),
            "stops": torch.tensor(stops),
            "next": self._next if self._pass else 0,
            "stamp": torch.tensor(self._stamp),
            "seams": torch.tensor(self._seams, dtype=torch.long),
        }
        if self._generator is not None:
            state["generator"] = self._generator.get_state()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` saved. Another sampler's state starts a new pass."""
        if "format_version" not in state_dict and "rows" not in state_dict:
            self.clear()
            return
        # A buffer's dumps() turns numbers into tensors.
        state: dict[str, Any] = {
            key: entry.item() if isinstance(entry, Tensor) and not entry.ndim else entry
            for key, entry in state_dict.items()
        }
        check_format(state, "TrajectorySampler", FORMAT_VERSION)
        try:
            rows, stops, stamp, seams = (
                state[key].numpy(force=True).copy() for key in ("rows", "stops", "stamp", "seams")
            )
            following, slice_len = state["next"], state["slice_len"] or None
            if len(rows) and not (stops[-1] == len(rows) and 0 <= following < len(stops)):
                raise IndexError("its segments do not fit its rows")
        except (KeyError, AttributeError, IndexError) as error:
            raise ValueError(f"TrajectorySampler's saved state is damaged: {error}.") from None
        if slice_len != self._slice_len:
            raise ValueError(
                f"TrajectorySampler was saved with slice_len={slice_len}, but now has "
                f"slice_len={self._slice_len}. Build it as it was, and replace it after loading "
                "with the buffer's set_sampler."
            )
        if "generator" in state:
            self._generator = self._generator or torch.Generator()
            self._generator.set_state(state["generator"].cpu().clone())
        self._begin(Pieces(rows, stops) if len(rows) else None, stamp.tolist())
        self._next, self._seams = following, _with_restart(seams.tolist())
        self.load_stock_state(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _seams=_with_restart(state["_seams"]), _drawn={})

    def __repr__(self) -> str:
        return f"{type(self).__name__}(slice_len={self._slice_len})"

    def _begin(self, segments: Pieces | None, stamp: list[int]) -> None:
        if segments is None or stamp != self._stamp:  # a write may have added entries
            self._marks = None
        self._pass, self._stamp, self._next = segments, stamp, 0
        self._longest = 0 if segments is None else int(segments.lengths.max())

    def _plan(self, storage: Storage, cursor: int) -> Pieces:
        """Cut the storage into segments, and shuffle them."""
        if not len(storage):
            raise RuntimeError("the replay buffer is empty. Extend it before you sample.")
        flags = read_boundaries(storage, self._traj_key, self._end_key)
        slots, columns = flags.ends.shape
        self._seams = [since for since in self._seams if since < slots * columns]
        segments = trajectories(flags, cursor % slots, [since // columns for since in self._seams])
        if not len(segments.rows):
            raise RuntimeError("the replay buffer holds only padding. Extend it with real steps.")
        if self._slice_len is not None:
            segments = sliced(segments, self._slice_len)
        generator = self._generator or self.buffer_generator
        device = "cpu" if generator is None else generator.device
        order = torch.randperm(len(segments.stops), generator=generator, device=device)
        return reordered(segments, order.numpy(force=True))


def _with_restart(seams: list[int]) -> list[int]:
    """Add a restart at this moment, unless nothing was written since the last one."""
    return [since for since in seams if since] + [0]


def _key(name: str, key: object) -> NestedKey:
    parts = key if isinstance(key, tuple) else (key,)
    if not parts or not all(isinstance(part, (str, tuple)) for part in parts):
        raise TypeError(f"{name} must be a string or a tuple of strings, got {key!r}.")
    return unravel_key(cast(NestedKey, key))
