"""Put a rollout into the trainer's replay buffer, so that an epoch sees each transition once."""

from __future__ import annotations

import math

from tensordict import TensorDictBase, pad
from torchrl.data import SamplerWithoutReplacement, SliceSampler
from torchrl.objectives.value import ValueEstimatorBase
from torchrl.trainers import Trainer

from torchrl_ext import _host
from torchrl_ext.replay import StockReplay
from torchrl_ext.value.signals import real_rows


class RolloutStore:
    """Takes the place of a ``ReplayBufferTrainer``'s ``extend`` and ``sample``.

    The stock ones mark every row as truncated, keep rows of older rollouts, and let a pass run
    from one epoch into the next.
    """

    def __init__(self, trainer: Trainer, replay: StockReplay) -> None:
        self.extend_ops, self.sample_op = replay.extend_ops, replay.sample_op
        self._trainer, self._replay = trainer, replay
        self._stock, self._buffer = replay.hook, replay.buffer
        self.flat: bool = self._stock.flatten_tensordicts
        self.rewrite_each_epoch = True
        self._stored = False
        self._minibatches_left = 0
        self._check_buffer()

    def new_rollout(self) -> None:
        self._stored = False

    def extend(self, batch: TensorDictBase) -> TensorDictBase:
        rows = self._rows(batch)
        count = rows.batch_size[: self._buffer.storage.ndim].numel()
        minibatches = self.check_pass(count)
        _host.restart_pass(self._buffer)
        if self.rewrite_each_epoch or not self._stored:
            if len(self._buffer) and count != self._buffer.storage.max_size:
                self._buffer.empty(empty_write_count=False)
            self._buffer.extend(rows)
            self._stored = True
        self._minibatches_left = minibatches
        return rows

    def sample(self, batch: TensorDictBase) -> TensorDictBase:
        if not self._minibatches_left:
            raise StopIteration
        self._minibatches_left -= 1
        return self._replay.sample()

    def check_pass(self, rows: int) -> int:
        """Return the minibatches in one pass over ``rows``, or say why there cannot be one."""
        capacity, size = self._buffer.storage.max_size, self._replay.batch_size
        if capacity < rows:
            raise ValueError(
                f"the replay buffer holds {capacity} rows but a rollout has {rows}, so some would "
                f"never be trained on. Build its storage with max_size={rows}."
            )
        if self._buffer.sampler.drop_last and rows % size:
            raise ValueError(
                f"the sampler's drop_last=True would skip {rows % size} of a rollout's {rows} rows "
                f"in every epoch. Set drop_last=False, or choose a batch size that divides {rows}."
            )
        needed, steps = math.ceil(rows / size), self._trainer.optim_steps_per_batch
        # With iterate=True a larger number is only a cap: the stock epoch ends with the pass too.
        if steps is not None and (steps < needed or (steps > needed and not self._stock.iterate)):
            raise ValueError(
                f"optim_steps_per_batch is {steps}, but one pass over {rows} rows in minibatches "
                f"of {size} takes {needed} steps, so an epoch would not see each row once. Set "
                "optim_steps_per_batch=None, and the number of passes with num_epochs."
            )
        return needed

    def _rows(self, batch: TensorDictBase) -> TensorDictBase:
        if self.flat:
            real = real_rows(batch)
            batch = batch.reshape(-1) if real is None else batch[real]
        elif self._stock.max_dims is not None:
            sizes = zip(self._stock.max_dims, batch.batch_size, strict=False)
            batch = pad(batch, [n for to, size in sizes for n in (0, 0 if to == -1 else to - size)])
        # A copy, since the buffer adds an "index" entry to what it is given.
        return batch.cpu().copy()

    def _check_buffer(self) -> None:
        sampler = self._buffer.sampler
        if not isinstance(sampler, SamplerWithoutReplacement) or isinstance(sampler, SliceSampler):
            raise ValueError(
                f"the replay buffer's {type(sampler).__name__} does not give each transition once "
                "per epoch. Build the buffer with sampler=SamplerWithoutReplacement(). An "
                "off-policy trainer takes no value hook."
            )
        if self.flat and self._buffer.storage.ndim > 1:
            raise ValueError(
                f"the trainer flattens rollouts, but the buffer's storage has "
                f"ndim={self._buffer.storage.ndim}. Build the storage with ndim=1."
            )
        if any(isinstance(part, ValueEstimatorBase) for part in self._buffer.transform.modules()):
            raise ValueError(
                "the replay buffer has a value estimator among its transforms, which would "
                "overwrite the hook's advantages. Remove it there and pass it as estimator=..."
            )
