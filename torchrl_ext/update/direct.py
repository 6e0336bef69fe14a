"""Store and sample through plain arrays, where a replay buffer's own code would do no more."""

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl import data

from torchrl_ext.common.rollouts import MASK
from torchrl_ext.host import buffers
from torchrl_ext.host.fingerprints import can_bypass
from torchrl_ext.host.tensordicts import assemble, leaves_of

_PLAIN = (data.TensorDictReplayBuffer, data.LazyTensorStorage, data.TensorDictRoundRobinWriter)


class DirectAccess:
    """Leaves a buffer, its counters and the random state as its ``extend`` and ``sample`` would.

    Each method returns None if it cannot, and the buffer must then be asked itself.
    """

    def __init__(self) -> None:
        self._entries: dict[NestedKey, Tensor] = {}
        self._places: list[object] = []
        self._arrays: dict[NestedKey, np.ndarray] = {}
        self._batch: torch.Size | None = None
        self._shapes: dict[NestedKey, tuple[int, ...]] = {}

    def extend(self, buffer: data.ReplayBuffer, rollout: TensorDictBase) -> int | None:
        """Store the rollout flat, and return the number of its rows."""
        entries, (_, writer, sampler) = leaves_of(rollout), buffers.parts_of(buffer)
        if entries is None or type(sampler) is not data.RandomSampler or not self._bind(buffer):
            return None
        if not (can_bypass(buffer, "extend") and can_bypass(writer, "extend")):
            return None
        arrays, batch = self._arrays, rollout.batch_size
        start, count = buffers.write_cursor(buffer), batch.numel()
        if batch != self._batch:
            self._batch = batch
            self._shapes = {key: (*batch, *each.shape[1:]) for key, each in arrays.items()}
            del self._shapes["index"]
        sources = _as_arrays(entries)
        if {key: each.shape for key, each in sources.items()} != self._shapes:
            return None
        if (
            MASK in entries
            or buffer.priority_key in entries
            or start + count > len(arrays["index"])
        ):
            return None
        rows = slice(start, start + count)
        for key, source in sources.items():
            arrays[key][rows].reshape(source.shape)[...] = source
        arrays["index"][rows] = np.arange(start, start + count)
        buffers.note_written(buffer, rows)
        return count

    def sample(self, buffer: data.ReplayBuffer, size: int) -> TensorDictBase | None:
        storage, _, sampler = buffers.parts_of(buffer)
        if not (
            self._bind(buffer) and can_bypass(buffer, "sample") and can_bypass(sampler, "sample")
        ):
            return None
        index = sampler.sample(storage, size)[0]
        rows = index.numpy()
        entries = {key: torch.from_numpy(each.take(rows, 0)) for key, each in self._arrays.items()}
        buffers.note_sampled(buffer, len(rows))
        return assemble(entries | {"index": index}, rows.shape, device=self._device)

    def _bind(self, buffer: data.ReplayBuffer) -> bool:
        """Have the arrays show the buffer's rows as they are now, if it is a plain one.

        An array does not follow its tensor, as when a queue moves that to shared memory.
        """
        contents = _plain_contents(buffer)
        entries = leaves_of(contents)
        if contents is None or entries is None:
            return False
        self._device = contents.device
        now: list[object] = [*entries, *map(Tensor.data_ptr, entries.values())]
        if now != self._places:
            # The entries are held, so that no other tensor can be given their addresses.
            self._entries, self._places, self._arrays = entries, now, _arrays(contents, entries)
            self._batch = None
        return bool(self._arrays)


def _plain_contents(buffer: data.ReplayBuffer) -> TensorDictBase | None:
    """The buffer's rows, if it has any and all its parts are known to only copy them."""
    storage, writer, sampler = buffers.parts_of(buffer)
    is_plain = (
        (type(buffer), type(storage), type(writer)) == _PLAIN
        and type(sampler) in (data.RandomSampler, data.SamplerWithoutReplacement)
        and storage.ndim == 1
        and buffers.does_nothing_more(buffer)
        and can_bypass(storage, "set", "get")
    )
    return buffers.contents_of(storage) if is_plain else None


def _as_arrays(entries: dict[NestedKey, Tensor]) -> dict[NestedKey, np.ndarray]:
    """All of them, or else none."""
    try:
        return {key: entry.numpy() for key, entry in entries.items()}
    except (TypeError, RuntimeError):  # on a device, in a graph, or of a type that NumPy lacks
        return {}


def _arrays(
    contents: TensorDictBase, entries: dict[NestedKey, Tensor]
) -> dict[NestedKey, np.ndarray]:
    arrays = _as_arrays(entries)
    groups = [each for each in contents.values(True) if isinstance(each, TensorDictBase)]
    flat = all(each.batch_dims == 1 for each in (contents, *groups))
    flat = flat and all(each.flags.c_contiguous for each in arrays.values())  # so reshape is a view
    return arrays if flat and "index" in arrays and arrays["index"].ndim == 1 else {}
