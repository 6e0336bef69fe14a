"""Store every transition once, and keep priorities current."""

from __future__ import annotations

import warnings
from typing import Any

from tensordict import TensorDictBase
from torchrl.data import ConsumingSampler, PrioritizedSampler, RateLimitedReplayBuffer
from torchrl.envs.transforms import MultiStepTransform
from torchrl.trainers import Trainer

from torchrl_ext import _host
from torchrl_ext.replay import StockReplay, replay_ops
from torchrl_ext.value.signals import MASK, real_rows


class TransitionStore:
    """Takes the place of a ``ReplayBufferTrainer``'s ops.

    The stock ``extend`` runs once per epoch, so never during warm-up, and marks every row as
    truncated. The stock ``sample`` ends the updates when its sampler runs out.
    """

    def __init__(self, trainer: Trainer, replay: StockReplay) -> None:
        self._trainer, self._replay, self._buffer = trainer, replay, replay.buffer
        self._flat = replay.hook.flatten_tensordicts and self._buffer.storage.ndim == 1
        self._multi_step = any(
            isinstance(part, MultiStepTransform) for part in self._buffer.transform.modules()
        )
        self._owned = getattr(trainer.collector, "replay_buffer", None)
        self._collected_mask: Any = None
        self._check()

    def place(self) -> None:
        """Remove the stock ops, and put in all of these but :meth:`extend`."""
        trainer, replay = self._trainer, self._replay
        for op in replay.extend_ops:
            _host.remove_op(trainer, op)
        if self._owned is not None and _host.ops(trainer, "batch_process"):
            warnings.warn(
                "the collector owns the replay buffer, so ops at 'batch_process' never run. "
                "Make them the collector's postproc, or give the buffer to the trainer alone.",
                stacklevel=1,
            )
        elif _host.ops(trainer, "batch_process"):
            _host.insert_op(trainer, "batch_process", 0, self._note_mask)
        if self._flat and self._owned is None and _host.ops(trainer, "pre_epoch"):
            # The user's ops are used to the flat rows that the stock extend returns.
            _host.insert_op(trainer, "pre_epoch", 0, self._rows)
        _host.replace_op(trainer, replay.sample_op, replay.sample)
        self._place_priorities()

    def extend(self, batch: TensorDictBase) -> None:
        if self._multi_step and self._flat and batch.batch_size[:-1].numel() > 1:
            raise ValueError(
                "the buffer's MultiStepTransform would sum rewards from one environment into the "
                "next, since their rows are stored end to end. Build the storage with ndim=2, or "
                "give the collector postproc=MultiStep(...) instead."
            )
        rows = self._rows(batch)
        count = rows.batch_size[: self._buffer.storage.ndim].numel()
        if count > self._buffer.storage.max_size:
            raise ValueError(
                f"the replay buffer holds {self._buffer.storage.max_size} rows but a rollout has "
                f"{count}, so some would never be stored. Build its storage with a larger max_size."
            )
        if count:
            # The buffer adds an "index" entry to what it is given.
            self._buffer.extend((rows.copy() if rows is batch else rows).cpu())

    def with_mask(self, batch: TensorDictBase) -> TensorDictBase:
        """Put the collector's padding mask back, if an op of the user's has dropped it."""
        mask = self._collected_mask
        if mask is None or mask.shape != batch.batch_size or batch.get(MASK, None) is not None:
            return batch
        return batch.copy().set(MASK, mask)

    def can_sample(self) -> bool:
        return self._buffer.can_sample(self._replay.batch_size)

    def check_rows_are_transitions(self) -> None:
        storage = self._buffer.storage
        if storage.ndim == 1 and (size := storage[0].batch_size.numel()) > 1:
            raise ValueError(
                f"each row of the replay buffer holds {size} transitions, so samples_per_insert "
                f"would be {size} times too high. Flatten rollouts before they are stored, or use "
                "updates_per_transition."
            )

    def warn_if_lost(self) -> None:
        if not len(self._buffer):
            warnings.warn(
                "the run was resumed with an empty replay buffer, so its first updates will draw "
                "on very few rows. Resume from a checkpoint that holds the buffer.",
                stacklevel=1,
            )

    def _note_mask(self, batch: TensorDictBase) -> None:
        self._collected_mask = real_rows(batch)

    def _rows(self, batch: TensorDictBase) -> TensorDictBase:
        real = real_rows(batch)
        if self._flat:
            if real is not None:
                return batch[real]
            return batch if batch.batch_dims == 1 else batch.reshape(-1)
        if real is not None and not real.all():
            raise ValueError(_PADDING)
        return batch

    def _place_priorities(self) -> None:
        trainer, stepper = self._trainer, self._trainer.optimization_stepper
        stock = replay_ops(trainer, "update_priority", "post_loss")
        if not isinstance(self._buffer.sampler, PrioritizedSampler):
            return
        if stepper is None and stock:
            _host.replace_op(trainer, stock[0], self._update_priority)
        elif stepper is None:
            _host.insert_op(trainer, "post_loss", 0, self._update_priority)
        elif not (
            getattr(stepper, "updates_replay_priority", False)
            and trainer.replay_buffer is self._buffer
        ):
            # Of the stages that follow a stepper, only this one is given the minibatch.
            _host.insert_op(trainer, "post_optim_log", 0, self._update_priority)

    def _update_priority(self, minibatch: TensorDictBase) -> None:
        key = self._buffer.priority_key
        if minibatch.get(key, None) is not None:
            self._replay.hook.update_priority(minibatch)
        else:
            warnings.warn(
                f"the update left no {key!r} in the minibatch, so priorities do not follow it. "
                "Make the buffer's priority_key the loss's. A stepper that sets priorities itself "
                "needs updates_replay_priority = True, and the trainer replay_buffer=...",
                stacklevel=1,
            )

    def _check(self) -> None:
        trainer, replay, buffer, owned = self._trainer, self._replay, self._buffer, self._owned
        if owned is not None and owned is not buffer:
            raise ValueError(
                "the collector fills one replay buffer and the trainer samples another. Give both "
                "the same."
            )
        if owned is None and not replay.extend_ops:
            raise ValueError(
                "the ReplayBufferTrainer samples but does not store. Register it whole, with its "
                "register(trainer), in place of any op of your own that fills its buffer."
            )
        if isinstance(buffer, RateLimitedReplayBuffer) or isinstance(
            buffer.sampler, ConsumingSampler
        ):
            raise ValueError(
                "the replay buffer limits how often its rows are sampled, which would hold back "
                "updates that are due. Use a plain buffer, and the throttle's samples_per_insert."
            )
        splits = getattr(trainer.collector, "split_trajs", False)
        if owned is not None and splits:
            raise ValueError(
                "with split_trajs=True the collector would write padding into its replay buffer. "
                "Set split_trajs=False, or give the buffer to the trainer alone."
            )
        if owned is None and not self._flat and (splits or replay.hook.max_dims is not None):
            raise ValueError(_PADDING)
        if _host.ops(trainer, "pre_epoch")[:1] != replay.extend_ops[:1] and any(
            op.stage == "pre_epoch" for op in replay.extend_ops
        ):
            raise ValueError(
                "an op at 'pre_epoch' runs before the rollout is stored, but the throttle stores "
                "it before that stage, and during warm-up too. Register the op at 'batch_process'."
            )


_PADDING = (
    "the rollout is padded and is not flattened, so padding would reach the replay buffer. Use "
    "flatten_tensordicts=True and a storage with ndim=1, or split_trajs=False and no max_dims."
)
