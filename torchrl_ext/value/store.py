"""Put a rollout into an on-policy trainer's replay buffer, so that an epoch sees each row once.

The stock ``extend`` and ``sample`` ops mark every row as truncated, keep rows of older rollouts if
the buffer is larger, lose rows if it is smaller, and let a pass run from one epoch into the next.
The value hooks put a ``RolloutStore`` in their place.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from tensordict import TensorDictBase, pad
from torchrl.data import PrioritizedSampler, SamplerWithoutReplacement, SliceSampler
from torchrl.data.replay_buffers import Sampler
from torchrl.objectives.value import ValueEstimatorBase
from torchrl.trainers import Trainer

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.override import Override
from torchrl_ext.common.rollouts import DONE, flat_rows
from torchrl_ext.host.buffers import pass_is_over, restart_pass, swap_sampler
from torchrl_ext.loop.edits import Add, Call, Edit, Remove, in_place_of
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.replay import Replay, check_keeps_rows, check_kept
from torchrl_ext.rules.late_edits import ops_after_storing, watch_late_ops
from torchrl_ext.sampling.sampler import TrajectorySampler
from torchrl_ext.value.advantages import Advantages
from torchrl_ext.value.signals import with_unique_ids

_EDIT_EARLIER = (
    "Edit the rollout at 'batch_process' or each minibatch at 'process_optim_batch', or give the "
    "value hook a function that calls the estimator and then edits its result."
)


class WholePasses:
    """Holds the trainer's ``optim_steps_per_batch`` to one pass over the rollout."""

    def __init__(self, trainer: Trainer) -> None:
        self._steps = Override(trainer, "optim_steps_per_batch")

    def check(self, rows: int, size: int, capped: bool) -> int:
        """Return how many minibatches of ``size`` make a pass over ``rows``.

        Refuses a trainer that asks for another number. With ``capped`` it may ask for more, since
        its epoch would end with the pass anyway.
        """
        needed = math.ceil(rows / size)
        steps = self._steps.original
        if steps is not None and (steps < needed or (steps > needed and not capped)):
            raise Refusal(
                f"optim_steps_per_batch is {steps}, but one pass over {rows} rows in minibatches "
                f"of {size} takes {needed} steps",
                so="an epoch would not see each row once",
                fix="Set optim_steps_per_batch=None, and the number of passes with num_epochs.",
            )
        return needed

    def unlimited(self) -> list[Edit]:
        """Return the edits that lift the limit: segments seldom fill a minibatch, so take more."""
        return [Add("pre_optim_steps", partial(self._steps.set, None)), self._steps]


class RolloutStore:
    """Takes the place of a ``ReplayBufferTrainer``'s ``extend`` and ``sample``.

    Args:
        facts: The trainer.
        replay: Its buffer.
        wanted: A sampler for the buffer, or None. The buffer gets it unless it has one of that
            kind, or its rows are whole sequences.
        time_dim: The estimator's setting.

    Attributes:
        sampler: The one that the buffer will have.
        is_flat: Whether a rollout is stored as flat rows.
        samples_segments: Whether the sampler is a ``TrajectorySampler``.
    """

    def __init__(
        self, facts: Facts, replay: Replay, wanted: TrajectorySampler | None, time_dim: int | None
    ) -> None:
        self._facts = facts
        self._replay = replay
        self._buffer = replay.buffer
        self._time_dim = time_dim
        self._passes = WholePasses(facts.trainer)
        self._is_stored = False
        self._changes_each_epoch = False
        self._minibatches_left = 0
        self.is_flat: bool = replay.stock.flatten_tensordicts
        self.sampler = self._choose_sampler(wanted)
        self.samples_segments = isinstance(self.sampler, TrajectorySampler)
        self._check_buffer()

    def edits(self, advantages: Sequence[Advantages]) -> list[Edit]:
        """Take the place of the stock ``extend`` if it is at ``pre_epoch``, or else the last."""
        facts = self._facts
        ops = facts.at("pre_epoch")
        stock_extend = next((op for op in ops if op in facts.extends), None)
        earlier = ops if stock_extend is None else ops[: ops.index(stock_extend)]
        replaced = [op for estimation in advantages for op in estimation.source.replaces]
        may_edit = any(op not in replaced for op in earlier)
        estimates_again = any(estimation.per == "epoch" for estimation in advantages)
        self._changes_each_epoch = may_edit or estimates_again

        late = [op for op in ops_after_storing(facts) if op not in replaced]
        edits: list[Edit] = [
            Add("pre_epoch", self.extend, before=stock_extend),
            *map(Remove, facts.extends),
            *in_place_of(facts.samples[0], self.sample),
            Add("pre_optim_steps", self._new_rollout),
            *watch_late_ops(facts, late, _EDIT_EARLIER),
        ]
        if self.sampler is not self._buffer.sampler:
            edits.append(Call(partial(swap_sampler, self._buffer, self.sampler)))
        if self.samples_segments:
            edits += self._passes.unlimited()
        return edits

    def extend(self, rollout: TensorDictBase) -> TensorDictBase:
        """Have the buffer hold just this rollout, start a pass, and return the rows as stored."""
        rows = self._rows(rollout)
        count = rows.batch_size[: self._buffer.storage.ndim].numel()
        self._minibatches_left = self.check_pass(count)
        restart_pass(self._buffer)
        if self._changes_each_epoch or not self._is_stored:
            self._replace_contents(rows, count)
            self._is_stored = True
        return rows

    def sample(self, rollout: TensorDictBase | None) -> TensorDictBase:
        """Return the next minibatch, or end the epoch with ``StopIteration``."""
        if pass_is_over(self._buffer) if self.samples_segments else not self._minibatches_left:
            raise StopIteration
        self._minibatches_left -= 1
        return self._replay.sample()

    def check_pass(self, rows: int) -> int:
        """Return the minibatches in one pass over ``rows``, or say why there cannot be one."""
        capacity, size = self._buffer.storage.max_size, self._replay.batch_size
        if capacity < rows:
            raise Refusal(
                f"the replay buffer holds {capacity} rows but a rollout has {rows}",
                so="some would never be trained on",
                fix=f"Build its storage with max_size={rows}.",
            )
        if self.sampler.drop_last and rows % size:
            raise Refusal(
                f"the sampler's drop_last=True would skip {rows % size} of a rollout's {rows} rows "
                "in every epoch",
                fix=f"Set drop_last=False, or choose a batch size that divides {rows}.",
            )
        return self._passes.check(rows, size, capped=self._replay.stock.iterate)

    def _new_rollout(self) -> None:
        self._is_stored = False

    def _replace_contents(self, rows: TensorDictBase, count: int) -> None:
        buffer = self._buffer
        if len(buffer) and count != buffer.storage.max_size:  # else every row is overwritten
            buffer.empty(empty_write_count=False)
        if self.is_flat and self._replay.extend_directly(rows):
            rows.set("index", torch.arange(count))  # as the buffer's own extend does
        else:
            check_kept(buffer, buffer.extend(rows), count)

    def _rows(self, rollout: TensorDictBase) -> TensorDictBase:
        """Lay the rollout out as the stock op would, but without padding if it is flat."""
        max_dims = self._replay.stock.max_dims
        if self.is_flat:
            if self.samples_segments:
                rollout = with_unique_ids(rollout, self._time_dim)
            rollout = flat_rows(rollout)
        elif max_dims is not None:
            widths = []
            for wanted, size in zip(max_dims, rollout.batch_size, strict=False):
                widths += [0, 0 if wanted == -1 else wanted - size]
            rollout = pad(rollout, widths)
        # A copy, since the buffer adds an "index" entry to what it is given.
        return self._replay.for_storing(rollout).copy()

    def _choose_sampler(self, wanted: TrajectorySampler | None) -> Sampler:
        given, facts = self._buffer.sampler, self._facts
        if wanted is None or isinstance(given, PrioritizedSampler):  # which is refused below
            return given
        if isinstance(given, TrajectorySampler):
            for name, default in (("slice_len", None), ("end_key", DONE)):
                if getattr(wanted, name) not in (default, getattr(given, name)):
                    raise Refusal(
                        f"InLossValueHook needs {name}={getattr(wanted, name)!r}, but the buffer's "
                        f"TrajectorySampler has {getattr(given, name)!r}",
                        fix="Make the two agree.",
                    )
            return given
        is_collected_flat = facts.env is not None and not facts.env.batch_size and not facts.pads
        rows_are_steps = self.is_flat or is_collected_flat or self._buffer.storage.ndim > 1
        return wanted if rows_are_steps else given

    def _check_buffer(self) -> None:
        sampler, buffer = self.sampler, self._buffer
        if not isinstance(sampler, SamplerWithoutReplacement) or isinstance(sampler, SliceSampler):
            raise Refusal(
                f"the replay buffer's {type(sampler).__name__} does not give each transition once "
                "per epoch",
                fix="Build the buffer with sampler=SamplerWithoutReplacement(). An off-policy "
                "trainer takes no value hook.",
            )
        check_keeps_rows(buffer)
        if self.is_flat and buffer.storage.ndim > 1:
            raise Refusal(
                "the trainer flattens rollouts, but the buffer's storage has "
                f"ndim={buffer.storage.ndim}",
                fix="Build the storage with ndim=1.",
            )
        if any(isinstance(module, ValueEstimatorBase) for module in buffer.transform.modules()):
            raise Refusal(
                "the replay buffer has a value estimator among its transforms, which would "
                "overwrite the hook's advantages",
                fix="Remove it there and pass it as estimator=...",
            )
