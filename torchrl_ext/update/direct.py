"""Store and sample through NumPy arrays, where a replay buffer's own code would do no more.

A ``TensorDictReplayBuffer`` spends far longer in TensorDict's indexing than in copying a small
batch. ``FastUpdateHook`` gives the trainer's ``Replay`` a ``DirectAccess``, which the value hooks
and the throttle try before they ask the buffer itself.
"""

from operator import attrgetter

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl import data

from torchrl_ext.common.assumptions import Assumptions
from torchrl_ext.common.rollouts import MASK, path_of
from torchrl_ext.host import buffers
from torchrl_ext.host.fingerprints import can_bypass
from torchrl_ext.host.tensordicts import GROUP, assemble, leaves_of

_PLAIN_TYPES = data.TensorDictReplayBuffer, data.LazyTensorStorage, data.TensorDictRoundRobinWriter
_PLAIN_SAMPLERS = data.RandomSampler, data.SamplerWithoutReplacement
_shape = attrgetter("shape")


class DirectAccess:
    """Leaves a buffer, its counters and the random state as its ``extend`` and ``sample`` would.

    Before each call it checks that the buffer is still a plain one, and that its rows have not
    moved in memory. A method returns None if it cannot do its job, and has then changed nothing.
    """

    def __init__(self) -> None:
        self._plain_buffer = Assumptions(*buffers.PLAIN_BUFFER_ATTRIBUTES)
        self._tensors: dict[NestedKey, Tensor] = {}
        """The storage's tensors. They are held, so that no other can be given their addresses."""
        self._addresses: list[object] = []
        self._arrays: dict[NestedKey, np.ndarray] = {}
        """Views of those tensors, but for ``"index"``. Empty if they cannot be used."""
        self._row_numbers = np.empty(0)
        """The view of ``"index"``, under which the buffer stores each row's own position."""
        self._groups: dict[NestedKey, torch.Size] = {}
        """For each group with batch dimensions of its own, such as agents, their sizes."""
        self._fitting_form: list[object] = []
        """The batch size, keys and shapes of the latest rollout that fitted the arrays."""

    def extend(self, buffer: data.ReplayBuffer, rollout: TensorDictBase) -> int | None:
        """Store a rollout with any batch dimensions as flat rows, and return their number."""
        tensors = leaves_of(rollout)
        if tensors is None or not self._bind(buffer):
            return None
        batch_size = rollout.batch_size
        form = [batch_size, *tensors, *map(_shape, tensors.values())]
        if form != self._fitting_form and not self._fits(buffer, tensors, batch_size):
            return None
        self._fitting_form = form

        start = buffers.write_cursor(buffer)
        stop = start + batch_size.numel()
        sources = _as_arrays(tensors)
        if not sources or stop > len(self._row_numbers):  # the buffer knows how to wrap around
            return None
        rows = slice(start, stop)
        for key, source in sources.items():
            self._arrays[key][rows].reshape(source.shape)[...] = source
        self._row_numbers[rows] = np.arange(start, stop)
        buffers.note_written(buffer, rows)
        return stop - start

    def sample(self, buffer: data.ReplayBuffer, size: int) -> TensorDictBase | None:
        """Return a minibatch of up to ``size`` rows, in memory of its own."""
        if not self._bind(buffer):
            return None
        index = buffers.draw_index(buffer, size)
        rows = index.numpy()
        tensors = {
            key: torch.from_numpy(array.take(rows, 0)) for key, array in self._arrays.items()
        }
        tensors["index"] = index
        for key, sizes in self._groups.items():
            tensors[key] = index.new_empty(len(rows), *sizes, 0)
        buffers.note_sampled(buffer, len(rows))
        return assemble(tensors, rows.shape, device=self._device)

    def _bind(self, buffer: data.ReplayBuffer) -> bool:
        """Point the arrays at the buffer's rows, and return whether they can be used."""
        if not self._plain_buffer.hold(buffer):
            if not _is_plain(buffer):
                return False
            self._plain_buffer.note(buffer)
            self._storage, self._addresses = buffer.storage, []

        contents = buffers.contents_of(self._storage)
        tensors = leaves_of(contents)
        if contents is None or tensors is None:
            return False
        # An array does not follow its tensor, as when a queue moves that to shared memory.
        addresses: list[object] = [*tensors, *map(Tensor.data_ptr, tensors.values())]
        if addresses != self._addresses:
            self._tensors, self._addresses, self._fitting_form = tensors, addresses, []
            self._arrays = _as_arrays(tensors) if _has_flat_rows(contents, tensors) else {}
            self._row_numbers = self._arrays.pop("index", self._row_numbers)
            self._device, self._groups = contents.device, _groups_of(contents)
        return bool(self._arrays)

    def _fits(
        self, buffer: data.ReplayBuffer, tensors: dict[NestedKey, Tensor], batch_size: torch.Size
    ) -> bool:
        """Whether a rollout has just the storage's keys and shapes, and only needs copying."""
        if MASK in tensors or buffer.priority_key in tensors:
            return False
        expected = {key: (*batch_size, *array.shape[1:]) for key, array in self._arrays.items()}
        return {key: tensor.shape for key, tensor in tensors.items()} == expected


def _is_plain(buffer: data.ReplayBuffer) -> bool:
    """Whether all the buffer's parts are known to do nothing but copy rows.

    All that this reads has to be among ``buffers.PLAIN_BUFFER_ATTRIBUTES``.
    """
    storage, writer, sampler = buffers.parts_of(buffer)
    if (type(buffer), type(storage), type(writer)) != _PLAIN_TYPES:
        return False
    return (
        type(sampler) in _PLAIN_SAMPLERS
        and storage.ndim == 1
        and buffers.does_nothing_more(buffer)
        and can_bypass(buffer, "extend", "sample")
        and can_bypass(storage, "set", "get")
        and can_bypass(writer, "extend")
        and can_bypass(sampler, "sample")
    )


def _has_flat_rows(contents: TensorDictBase, tensors: dict[NestedKey, Tensor]) -> bool:
    """Whether each row is one step, and the rows are numbered and contiguous."""
    is_numbered = contents.batch_dims == 1 and "index" in tensors and tensors["index"].ndim == 1
    # Only then is the reshape in ``extend`` a view, which can be written through.
    return is_numbered and all(tensor.is_contiguous() for tensor in tensors.values())


def _groups_of(contents: TensorDictBase) -> dict[NestedKey, torch.Size]:
    """By the key under which ``assemble`` takes a group's batch size."""
    return {
        (*path_of(key), GROUP): value.batch_size[1:]
        for key, value in contents.items(True)
        if isinstance(value, TensorDictBase) and value.batch_dims > 1
    }


def _as_arrays(tensors: dict[NestedKey, Tensor]) -> dict[NestedKey, np.ndarray]:
    """Return NumPy views of all the tensors, or else of none."""
    try:
        return {key: tensor.numpy() for key, tensor in tensors.items()}
    except (TypeError, RuntimeError):  # on a GPU, in a graph, or of a dtype that NumPy lacks
        return {}
