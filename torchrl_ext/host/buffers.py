"""The private names of TorchRL's replay buffers, and of their samplers, storages and writers.

The first half serves the value hooks and ``TrajectorySampler``, which need whole passes over a
buffer. The second serves ``update.direct``, which stores and samples in a buffer's place.
"""

from collections.abc import Mapping

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Generator, Tensor
from torchrl.data import (
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    Storage,
    TensorStorage,
)
from torchrl.data.replay_buffers import RoundRobinWriter, Sampler, TensorDictMaxValueWriter, Writer
from torchrl.data.replay_buffers.storages import _collate_id
from torchrl.envs.transforms import MultiStepTransform

from torchrl_ext.common.devices import CPU


def restart_pass(buffer: ReplayBuffer) -> None:
    """Drop what is left of a pass of a ``SamplerWithoutReplacement``.

    A sampler that finished its pass has drawn the next order already. That one is kept, so that
    the random stream stays the stock trainer's.
    """
    while buffer._prefetch_queue:
        buffer._prefetch_queue.popleft().result()
    sampler = buffer.sampler
    if isinstance(sampler, PassSampler):
        sampler.restart()
    elif sampler._sample_list is not None and len(sampler._sample_list) != sampler.len_storage:
        sampler._empty()
    sampler.ran_out = False


def pass_is_over(buffer: ReplayBuffer) -> bool:
    """Whether the sampler has given every row once, and no prefetched minibatch is waiting."""
    return buffer.sampler.ran_out and not buffer._prefetch_queue


def swap_sampler(buffer: ReplayBuffer, sampler: SamplerWithoutReplacement) -> None:
    """``set_sampler``, which by itself does not hand on the buffer's generator."""
    buffer.set_sampler(sampler)
    buffer.set_rng(buffer._rng)


def held_back_rows(transform: MultiStepTransform) -> TensorDictBase | None:
    """The latest rows of a ``MultiStepTransform``, whose windows are not complete yet."""
    return transform._buffer


def hold_back(transform: MultiStepTransform, rows: TensorDictBase | None) -> None:
    """Give the transform the rows that :func:`held_back_rows` took from another."""
    transform._buffer = rows


def write_position(storage: Storage) -> tuple[int, int]:
    """Return how often a storage was written to, and where its next write goes.

    The writer knows both, also after a checkpoint is loaded or another process has written.
    """
    position = (0, 0)
    for buffer in storage._attached_entities:
        writer = buffer.writer if isinstance(buffer, ReplayBuffer) else None
        if isinstance(writer, RoundRobinWriter):
            position = max(position, (writer._write_count, writer._cursor))
        elif isinstance(writer, TensorDictMaxValueWriter):
            raise ValueError(
                "TensorDictMaxValueWriter does not keep steps in time order, which "
                "TrajectorySampler needs. Use the buffer's default writer."
            )
    return position


class PassSampler(SamplerWithoutReplacement):
    """Gives plain names to the private parts of the sampler interface.

    It is a ``SamplerWithoutReplacement`` because on-policy trainers ask for one.
    """

    def clear(self) -> None:
        """The buffer was emptied."""
        raise NotImplementedError

    def restart(self) -> None:
        """Begin a new pass."""
        raise NotImplementedError

    def finish(self, sample: TensorDictBase) -> TensorDictBase:
        """Edit a minibatch that the storage has given, before the buffer's transforms see it."""
        raise NotImplementedError

    @property
    def buffer_generator(self) -> Generator | None:
        return self._rng

    def set_minibatches_left(self, count: int) -> None:
        self._remaining_batches, self._ran_out = count, not count

    def stock_state(self) -> dict[str, object]:
        """The entries with which the stock sampler can load this one's state, as a new pass."""
        return dict(super().state_dict())

    def load_stock_state(self, state: Mapping[str, object]) -> None:
        self._ran_out = bool(state.get("_ran_out", False))

    def _empty(self) -> None:
        self.clear()

    def _set_sample_names(self, data: TensorDictBase) -> TensorDictBase:
        # The only call that gets the sample before the buffer's transforms do.
        return self.finish(data)


def contents_of(storage: Storage | None) -> TensorDict | None:
    """All the rows that a tensor storage has allocated, or None if there are none."""
    return storage._storage if isinstance(storage, TensorStorage) and storage.initialized else None


def parts_of(buffer: ReplayBuffer) -> tuple[Storage, Writer, Sampler]:
    """Its storage, writer and sampler. The first of its slow properties builds all three."""
    return buffer.storage, buffer._writer, buffer._sampler


PLAIN_BUFFER_ATTRIBUTES = (
    *("__class__", "_storage.__class__", "_writer.__class__", "_sampler.__class__"),
    *("extend", "sample", "_storage.get", "_writer.extend", "_sampler.sample"),
    "_storage.set.func",  # it has a version for each torch, and is a new partial at each look-up
    *("_prefetch", "_pin_memory", "_sample_unit", "shared", "_collate_fn", "priority_key"),
    *("_writer.tracks_generations", "_storage.ndim", "_storage._attached_entities"),
    "_transform.transforms._modules",
)
"""All that decides whether ``update.direct`` can stand in for a buffer."""


def does_nothing_more(buffer: ReplayBuffer) -> bool:
    """Whether a buffer only copies rows in and out, in this process."""
    extras = buffer._prefetch, buffer._pin_memory, buffer._sample_unit, buffer.shared
    tracking = buffer._writer.tracks_generations, len(buffer._storage._attached_entities) > 1
    transforms = len(buffer._transform.transforms)
    return not any((*extras, *tracking, transforms)) and buffer._collate_fn is _collate_id


def draw_index(buffer: ReplayBuffer, size: int) -> Tensor:
    """Choose the rows of a minibatch as the sampler would, from a flat storage on the CPU."""
    storage, sampler = buffer._storage, buffer._sampler
    if type(sampler) is RandomSampler and (length := storage._len):
        return torch.randint(length, (size,), generator=storage._rng, device=CPU)
    return sampler.sample(storage, size)[0]


def write_cursor(buffer: ReplayBuffer) -> int:
    """The row at which the next write starts."""
    return buffer._writer._cursor


def note_written(buffer: ReplayBuffer, rows: slice) -> None:
    """Advance the counters as ``extend`` would, after a write to ``rows`` that does not wrap."""
    writer, storage, count = buffer._writer, buffer._storage, rows.stop - rows.start
    writer._cursor = rows.stop % storage.max_size
    writer._write_count += count
    storage._len = min(storage._len + count, storage.max_size)
    storage._set_last_cursor(rows)
    storage._bump_mutation_revision()


def note_sampled(buffer: ReplayBuffer, count: int) -> None:
    """Advance the counters as ``sample`` would, for a minibatch of ``count`` rows."""
    buffer._increment_counter("_sample_call_count_value", 1)
    buffer._increment_counter("_sampled_item_count_value", count)


def expands_samples(buffer: ReplayBuffer) -> bool:
    """Whether a ``sample_unit`` turns each row that is drawn into a sequence."""
    return getattr(buffer, "_sample_unit", None) is not None
