"""Store and sample through plain arrays, where a replay buffer's own code would do no more."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import (
    LazyTensorStorage,
    RandomSampler,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
)

from torchrl_ext import _host
from torchrl_ext.rollouts import MASK


class DirectAccess:
    """Leaves a buffer, its counters and the random state as its ``extend`` and ``sample`` would.

    Each method returns None if it cannot, and the buffer must then be asked itself.
    """

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self._contents: Any = None
        self._arrays: dict[Any, np.ndarray] = {}

    def extend(self, rollout: TensorDictBase) -> int | None:
        """Store the rollout flat, and return the number of its rows."""
        buffer, entries = self._buffer, _host.leaves_of(rollout)
        if entries is None or not self._is_plain() or type(buffer.sampler) is not RandomSampler:
            return None
        arrays, count = self._arrays, rollout.batch_size.numel()
        start = _host.write_cursor(buffer)
        if entries.keys() | {"index"} != arrays.keys() or start + count > len(arrays["index"]):
            return None
        if MASK in entries or buffer.priority_key in entries:
            return None
        rows = slice(start, start + count)
        try:
            for key, entry in entries.items():
                target = arrays[key][rows]
                target[...] = entry.numpy().reshape(target.shape)
        except (TypeError, RuntimeError, ValueError):  # on a device, in a graph, or misshapen
            return None
        arrays["index"][rows] = range(start, start + count)
        _host.note_written(buffer, rows)
        return count

    def sample(self, size: int) -> TensorDictBase | None:
        buffer = self._buffer
        if not self._is_plain():
            return None
        index = buffer.sampler.sample(buffer.storage, size)[0]
        rows = index.numpy()
        entries = {key: torch.from_numpy(each.take(rows, 0)) for key, each in self._arrays.items()}
        _host.note_sampled(buffer, len(rows))
        return _host.assemble(entries | {"index": index}, rows.shape, device=self._contents.device)

    def _is_plain(self) -> bool:
        buffer = self._buffer
        if len(buffer.transform) or type(buffer.sampler) not in (
            RandomSampler,
            SamplerWithoutReplacement,
        ):
            return False
        contents = _host.contents_of(buffer.storage)
        if contents is not self._contents:  # at first, and after a checkpoint is loaded
            self._contents, self._arrays = contents, self._find_arrays(contents)
        return bool(self._arrays)

    def _find_arrays(self, contents: Any) -> dict[Any, np.ndarray]:
        buffer = self._buffer
        parts = type(buffer), type(buffer.storage), type(buffer.writer)
        if parts != (TensorDictReplayBuffer, LazyTensorStorage, TensorDictRoundRobinWriter):
            return {}
        if buffer.storage.ndim != 1 or not _host.does_nothing_more(buffer):
            return {}
        if (entries := _host.leaves_of(contents)) is None:
            return {}
        try:
            arrays = {key: entry.numpy() for key, entry in entries.items()}
        except TypeError:  # on a device, or of a type that NumPy lacks
            return {}
        groups = [each for each in contents.values(True) if isinstance(each, TensorDictBase)]
        flat = all(each.batch_dims == 1 for each in (contents, *groups))
        return arrays if flat and "index" in arrays and arrays["index"].ndim == 1 else {}
