"""Put a rollout into the trainer's replay buffer, so that an epoch sees each transition once."""

import math
from collections.abc import Sequence
from functools import partial

from tensordict import TensorDictBase, pad
from torchrl.data import PrioritizedSampler, SamplerWithoutReplacement, SliceSampler
from torchrl.data.replay_buffers import Sampler
from torchrl.objectives.value import ValueEstimatorBase
from torchrl.trainers import Trainer

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.rollouts import DONE, flat_rows
from torchrl_ext.host.buffers import pass_is_over, restart_pass, swap_sampler
from torchrl_ext.loop.edits import Add, Call, Edit, Override, Remove, in_place_of
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.replay import Replay, check_keeps_rows, check_kept
from torchrl_ext.rules.late_edits import ops_after_storing, watch_late_ops
from torchrl_ext.sampling.sampler import TrajectorySampler
from torchrl_ext.value.in_loss import InLossStage
from torchrl_ext.value.signals import with_ids
from torchrl_ext.value.stage import AdvantageStage

_EDIT_EARLIER = (
    "Edit the rollout at 'batch_process' or each minibatch at 'process_optim_batch', or give the "
    "value hook a function that calls the estimator and then edits its result."
)


class WholePasses:
    """Holds the trainer's ``optim_steps_per_batch`` to one pass over the rollout."""

    def __init__(self, trainer: Trainer) -> None:
        self._steps = Override(trainer, "optim_steps_per_batch")

    def check(self, rows: int, size: int, capped: bool) -> int:
        """Return the full minibatches' worth of steps in a pass, if the trainer's agree."""
        needed = math.ceil(rows / size)
        steps = self._steps.own
        if steps is not None and (steps < needed or (steps > needed and not capped)):
            raise Refusal(
                f"optim_steps_per_batch is {steps}, but one pass over {rows} rows in minibatches "
                f"of {size} takes {needed} steps",
                so="an epoch would not see each row once",
                fix="Set optim_steps_per_batch=None, and the number of passes with num_epochs.",
            )
        return needed

    def lifted(self) -> list[Edit]:
        """Pieces seldom fill a minibatch, so their pass takes as many steps as it takes."""
        return [Add("pre_optim_steps", partial(self._steps.set, None)), self._steps]


class RolloutStore:
    """Takes the place of a ``ReplayBufferTrainer``'s ``extend`` and ``sample``.

    The stock ones mark every row as truncated, keep rows of older rollouts, and let a pass run
    from one epoch into the next. ``wanted`` is a sampler for the buffer, which it gets unless it
    has one of that kind, or its rows are whole sequences.
    """

    def __init__(
        self, facts: Facts, replay: Replay, wanted: TrajectorySampler | None, time_dim: int | None
    ) -> None:
        self.passes, self._replay, self._time_dim = WholePasses(facts.trainer), replay, time_dim
        self._stock, self._buffer = replay.stock, replay.buffer
        self.flat: bool = self._stock.flatten_tensordicts
        self._stored, self._minibatches_left = False, 0
        self.sampler = self._choose_sampler(facts, wanted)
        self.draws_pieces = isinstance(self.sampler, TrajectorySampler)
        self._check_buffer()

    def edits(self, facts: Facts, stages: Sequence[AdvantageStage | InLossStage]) -> list[Edit]:
        """Take the place of the stock ``extend`` if it is at ``pre_epoch``, or else the last."""
        ops = facts.at("pre_epoch")
        replaced = [op for stage in stages for op in stage.source.replaces]
        index = next((index for index, op in enumerate(ops) if op in facts.extends), len(ops))
        others = [op for op in ops[:index] if op not in replaced]
        self._rewrites = bool(others) or any(stage.per == "epoch" for stage in stages)
        edits: list[Edit] = [
            Add("pre_epoch", self.extend, before=ops[index] if ops[index:] else None),
            *map(Remove, facts.extends),
            *in_place_of(facts.samples[0], self.sample),
            Add("pre_optim_steps", self._new_rollout),
        ]
        late = [op for op in ops_after_storing(facts) if op not in replaced]
        edits += watch_late_ops(facts, late, _EDIT_EARLIER)
        if self.sampler is not self._buffer.sampler:
            edits.append(Call(partial(swap_sampler, self._buffer, self.sampler)))
        return edits + (self.passes.lifted() if self.draws_pieces else [])

    def _new_rollout(self) -> None:
        self._stored = False

    def extend(self, batch: TensorDictBase) -> TensorDictBase:
        rows = self._rows(batch)
        count = rows.batch_size[: self._buffer.storage.ndim].numel()
        minibatches = self.check_pass(count)
        restart_pass(self._buffer)
        if self._rewrites or not self._stored:
            if len(self._buffer) and count != self._buffer.storage.max_size:
                self._buffer.empty(empty_write_count=False)
            if not (self.flat and self._replay.extend_directly(rows)):
                check_kept(self._buffer, self._buffer.extend(rows), count)
            self._stored = True
        self._minibatches_left = minibatches
        return rows

    def sample(self, batch: TensorDictBase | None) -> TensorDictBase:
        if pass_is_over(self._buffer) if self.draws_pieces else not self._minibatches_left:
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
        # With iterate=True a larger number is only a cap: the stock epoch ends with the pass too.
        return self.passes.check(rows, size, capped=self._stock.iterate)

    def _rows(self, batch: TensorDictBase) -> TensorDictBase:
        if self.flat:
            batch = flat_rows(with_ids(batch, self._time_dim) if self.draws_pieces else batch)
        elif self._stock.max_dims is not None:
            sizes = zip(self._stock.max_dims, batch.batch_size, strict=False)
            batch = pad(batch, [n for to, size in sizes for n in (0, 0 if to == -1 else to - size)])
        # A copy, since the buffer adds an "index" entry to what it is given.
        return self._replay.for_storing(batch).copy()

    def _choose_sampler(self, facts: Facts, wanted: TrajectorySampler | None) -> Sampler:
        own = self._buffer.sampler
        if wanted is None or isinstance(own, PrioritizedSampler):
            return own
        if isinstance(own, TrajectorySampler):
            for name, default in (("slice_len", None), ("end_key", DONE)):
                if getattr(wanted, name) not in (default, getattr(own, name)):
                    raise Refusal(
                        f"InLossValueHook needs {name}={getattr(wanted, name)!r}, but the buffer's "
                        f"TrajectorySampler has {getattr(own, name)!r}",
                        fix="Make the two agree.",
                    )
            return own
        already_flat = facts.env is not None and not facts.env.batch_size and not facts.pads
        return wanted if self.flat or already_flat or self._buffer.storage.ndim > 1 else own

    def _check_buffer(self) -> None:
        sampler = self.sampler
        if not isinstance(sampler, SamplerWithoutReplacement) or isinstance(sampler, SliceSampler):
            raise Refusal(
                f"the replay buffer's {type(sampler).__name__} does not give each transition once "
                "per epoch",
                fix="Build the buffer with sampler=SamplerWithoutReplacement(). An off-policy "
                "trainer takes no value hook.",
            )
        check_keeps_rows(self._buffer)
        if self.flat and self._buffer.storage.ndim > 1:
            raise Refusal(
                "the trainer flattens rollouts, but the buffer's storage has "
                f"ndim={self._buffer.storage.ndim}",
                fix="Build the storage with ndim=1.",
            )
        if any(isinstance(part, ValueEstimatorBase) for part in self._buffer.transform.modules()):
            raise Refusal(
                "the replay buffer has a value estimator among its transforms, which would "
                "overwrite the hook's advantages",
                fix="Remove it there and pass it as estimator=...",
            )
