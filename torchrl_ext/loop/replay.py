"""A trainer's replay buffer, as the hooks that store and sample in its place see it.

The value hooks and the throttle replace the two ops of a ``ReplayBufferTrainer``, and both go
through a ``Replay``. ``FastUpdateHook`` gives that a shortcut, so neither has to know of the other.
"""

from typing import Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ImmutableDatasetWriter, ReplayBuffer, TensorDictMaxValueWriter
from torchrl.trainers import ReplayBufferTrainer, Trainer

from torchrl_ext.common.devices import CPU, moved
from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.origins import is_library_code


class Shortcut(Protocol):
    """A quicker way to a buffer. Each method returns None if the buffer must be asked itself."""

    def extend(self, buffer: ReplayBuffer, rollout: TensorDictBase) -> int | None: ...

    def sample(self, buffer: ReplayBuffer, size: int) -> TensorDictBase | None: ...


class Replay:
    """Reads a ``ReplayBufferTrainer``'s settings afresh each time, since an op may change them.

    Attributes:
        stock: The ``ReplayBufferTrainer``.
        shortcut: What is tried before the buffer's own code, if anything.
    """

    def __init__(self, trainer: Trainer, stock: ReplayBufferTrainer) -> None:
        self.stock = stock
        self.shortcut: Shortcut | None = None
        self._trainer = trainer

    @property
    def buffer(self) -> ReplayBuffer:
        return self.stock.replay_buffer

    @property
    def batch_size(self) -> int:
        """The rows in a minibatch. With ``iterate=True`` the stock op ignores its own setting."""
        of_op = None if self.stock.iterate else self.stock.batch_size
        return of_op or self.stock.replay_buffer.batch_size or self._trainer.batch_size

    def for_storing(self, rows: TensorDictBase) -> TensorDictBase:
        """Move rows to the CPU, as the stock op does, unless they would go straight to a GPU."""
        device = getattr(self.buffer.storage, "device", None)
        is_direct = isinstance(device, torch.device) and not len(self.buffer.transform)
        return moved(rows, device if is_direct else CPU)

    def extend_directly(self, rollout: TensorDictBase) -> int | None:
        """Store a rollout as flat rows by the shortcut. Return their number, or None if not."""
        return None if self.shortcut is None else self.shortcut.extend(self.buffer, rollout)

    def sample(self, rollout: TensorDictBase | None = None) -> TensorDictBase:
        """Return a minibatch. Unlike the stock op, this starts a new pass when one has ended.

        It ignores ``rollout``, which it takes so that it can be an op.
        """
        buffer, size, device = self.buffer, self.batch_size, self.stock.device
        minibatch = None if self.shortcut is None else self.shortcut.sample(buffer, size)
        if minibatch is None:
            minibatch = buffer.sample(size)
        return minibatch if device in (None, minibatch.device) else minibatch.to(device)


def is_remote(buffer: ReplayBuffer | None) -> bool:
    """Whether the buffer lives in a Ray actor."""
    return getattr(buffer, "service_backend", None) == "ray"


def transitions_in_a_row(buffer: ReplayBuffer) -> int:
    """How many transitions each row holds, going by the first. The buffer must not be empty."""
    rows = buffer if is_remote(buffer) else buffer.storage
    return rows[0].batch_size.numel()


def check_keeps_rows(buffer: ReplayBuffer) -> None:
    """Refuse a buffer whose writer is known to drop rows."""
    if isinstance(buffer.writer, (TensorDictMaxValueWriter, ImmutableDatasetWriter)):
        raise Refusal(
            f"the replay buffer's {type(buffer.writer).__name__} does not keep every row of a "
            "rollout",
            so="some would never be trained on",
            fix="Use the buffer's default writer.",
        )


def check_kept(buffer: ReplayBuffer, index: object, count: int) -> None:
    """Raise if a write has lost rows, as one by a user's writer or transform may.

    Args:
        buffer: One that holds nothing but what was just written.
        index: What its ``extend`` returned. A negative position is a row that was dropped.
        count: The rows that it was given.
    """
    kept = len(buffer)
    if isinstance(index, Tensor) and not is_library_code(buffer.writer):
        positions = index.reshape(-1, buffer.storage.ndim)
        written = positions[(positions >= 0).all(-1)]
        kept = min(kept, len(written.unique(dim=0)))
    if kept < count:
        raise ValueError(
            f"the replay buffer kept {kept} of a rollout's {count} rows, so the others would never "
            "be trained on. Use its default writer, and no transform that holds rows back."
        )
