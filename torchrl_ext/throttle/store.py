"""Store every transition of an off-policy run once, as it was collected, and no padding.

The stock ``extend`` op runs once per epoch. So it stores nothing during warm-up, stores each row
several times if there are several epochs, and also marks every row as truncated. The throttle and
the target sync use a ``TransitionStore`` in its place. A rollout can take three ways to the buffer:

- The trainer gets it, and :meth:`TransitionStore.extend` stores it after the user's
  ``batch_process`` ops.
- A ``Collector`` owns the buffer and writes whole rollouts. A wrapper around its ``postproc`` then
  hands it the rows that ``extend`` would store.
- Any other collector owns the buffer. Its writes cannot be reshaped, and are only validated.
"""

import math
from collections.abc import Sequence
from functools import partial

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl import data
from torchrl.collectors import BaseCollector, Collector, MultiCollector

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.rollouts import MASK, flat_rows, real_rows
from torchrl_ext.fixes.n_step_termination import has_n_step_returns
from torchrl_ext.fixes.priority_updates import priority_edits
from torchrl_ext.host.buffers import held_back_rows
from torchrl_ext.host.trainers import Op
from torchrl_ext.loop.edits import Add, Call, Edit, Remove
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.n_step import NStep, n_steps_in, n_steps_of
from torchrl_ext.loop.replay import Replay, check_keeps_rows, check_kept
from torchrl_ext.rules.discounts import cut_short, short_rollouts
from torchrl_ext.rules.late_edits import watch_late_ops
from torchrl_ext.rules.storing import frozen_priorities, no_priority
from torchrl_ext.throttle.validation import (
    Postproc,
    RemoteValidator,
    RolloutValidator,
    sums_across_trajectories,
)


class TransitionStore:
    """Takes the place of a ``ReplayBufferTrainer``'s ``extend``, for a buffer in this process.

    Raises:
        Refusal: If the trainer could not store every transition once.
    """

    remote_n_steps: Sequence[NStep] = ()
    """Only a store for a buffer on Ray has any."""

    def __init__(self, facts: Facts, replay: Replay) -> None:
        self._facts = facts
        self._replay = replay
        self._is_flat = replay.stock.flatten_tensordicts and replay.buffer.storage.ndim == 1
        self._shapes_writes = facts.owned is not None and _writes_whole_rollouts(facts.collector)
        self._collectors_n_steps = n_steps_in(facts.postproc)
        self._enough_rows = math.inf
        """The fewest rows with which the buffer has been able to give a minibatch."""
        self._collected_mask: Tensor | None = None
        self._is_fixed = False
        """Whether the rollout's n-step returns were fixed before the user's ops got it."""

        self._check_buffer()
        self._check_rollouts()
        self._validator = RolloutValidator(facts)
        self._validator.check_settings(self._collectors_n_steps + n_steps_of(replay.buffer))

    def edits(self) -> list[Edit]:
        """Return the edits that storing needs, all but the call of :meth:`extend`."""
        facts = self._facts
        edits: list[Edit] = [*map(Remove, facts.extends)]
        edits += priority_edits(facts, self._replay, self._report_no_priority)
        if self._shapes_writes:
            return edits + _after_postproc(facts.collector, self._rows_for_collector)
        if facts.owned is not None:
            validator = RemoteValidator(facts, n_steps_of(self._replay.buffer))
            return edits + _validate_writes(facts.collector, validator)

        if self._other_ops("batch_process"):
            edits.append(Add("batch_process", self._see_collected, first=True))
        if self._is_flat and self._other_ops("pre_epoch"):
            # The user's ops are used to the flat rows that the stock extend returns.
            edits.append(Add("pre_epoch", flat_rows, first=True))
        fix = "Register the op at 'batch_process', or at 'process_optim_batch'."
        return edits + watch_late_ops(facts, facts.user_ops("pre_epoch"), fix)

    def extend(self, rollout: TensorDictBase) -> int:
        """Store a rollout, and return the number of its transitions."""
        mask, buffer = self._collected_mask, self._replay.buffer
        if mask is not None and mask.shape == rollout.batch_size and real_rows(rollout) is None:
            rollout = rollout.copy().set(MASK, mask)  # an op of the user's has dropped it
        if not self._is_fixed:
            rollout = self._validator.fix_n_step_returns(rollout)
        if self._is_flat and (count := self._replay.extend_directly(rollout)):
            return count

        rows = self._replay.for_storing(self._checked_rows(rollout))
        count = rows.batch_size.numel()
        if not count:
            return 0
        if _cannot_number_rows(buffer, rows):
            data.ReplayBuffer.extend(buffer, rows.copy())
            return count
        was_empty = not len(buffer.storage)
        index = buffer.extend(rows)
        # Only the first write can be judged: what a full buffer gives up is its writer's choice.
        if was_empty and not len(buffer.transform):
            check_kept(buffer, index, rows.batch_size[: buffer.storage.ndim].numel())
        return count

    def can_sample(self) -> bool:
        """Whether the buffer can give a minibatch. Raises if it is full and never could."""
        buffer = self._replay.buffer
        size = len(buffer.storage)
        # Asking can cost as much as sampling, so a size that was once enough is taken to be so.
        if size >= self._enough_rows:
            return True
        if buffer.can_sample(self._replay.batch_size):
            self._enough_rows = size
            return True
        if size >= buffer.storage.max_size and self._enough_rows == math.inf:
            raise ValueError(
                f"the replay buffer is full with {size} rows and cannot give a minibatch of "
                f"{self._replay.batch_size}, so no update would ever be made. Enlarge it, or check "
                "its sampler against the batch size."
            )
        return False

    def _other_ops(self, stage: str) -> list[Op]:
        return [op for op in self._facts.at(stage) if op not in self._facts.extends]

    def _report_no_priority(self, key: NestedKey) -> None:
        frozen_priorities.broken_by(no_priority(key), self._facts)

    def _see_collected(self, rollout: TensorDictBase) -> TensorDictBase:
        """See a rollout before the user's ops, which may drop rows or entries."""
        self._collected_mask = real_rows(rollout)
        self._is_fixed = has_n_step_returns(rollout)
        return self._validator.fix_n_step_returns(rollout)

    def _rows_for_collector(self, rollout: TensorDictBase) -> TensorDictBase:
        """Return the rows that :meth:`extend` would store, for a collector that owns the buffer."""
        buffer = self._replay.buffer
        if isinstance(buffer.storage, data.TensorStorage):
            # As a lazy stack, a rollout is refused if it has entries that the warm-up's lacked.
            rollout = rollout.contiguous()
        self._validator.check_finite(rollout, f"the rollout after {buffer.write_count:,} frames")
        return self._checked_rows(self._validator.fix_n_step_returns(rollout))

    def _checked_rows(self, rollout: TensorDictBase) -> TensorDictBase:
        """Return the rollout in the buffer's layout, or raise if the buffer cannot take it."""
        facts, buffer = self._facts, self._replay.buffer
        if facts.rows:
            for n_step in self._collectors_n_steps:
                for cause in cut_short(n_step.n_steps, rollout.batch_size[-1]):
                    short_rollouts.broken_by(cause, facts)

        rows = flat_rows(rollout) if self._is_flat else _refuse_padding(rollout)
        count = rows.batch_size[: buffer.storage.ndim].numel()
        envs = getattr(facts.collector, "num_workers", 1) * rollout.batch_size[:-1].numel()
        self._check_fits(envs, count)
        n_steps = n_steps_of(buffer)
        return self._validator.fit_to_buffer(rows, n_steps) if n_steps and count else rows

    def _check_fits(self, envs: int, rows: int) -> None:
        """Refuse a rollout of so many environments and rows, if the buffer cannot take it."""
        buffer = self._replay.buffer
        if envs > 1 and self._is_flat and n_steps_of(buffer):
            raise sums_across_trajectories()
        if rows > buffer.storage.max_size:
            raise Refusal(
                f"the replay buffer holds {buffer.storage.max_size} rows but a rollout has {rows}",
                so="some would never be stored",
                fix="Build its storage with a larger max_size.",
            )

    def _check_buffer(self) -> None:
        """Refuse a buffer that is not filled, or that would hold back or lose rows."""
        facts, buffer = self._facts, self._replay.buffer
        if facts.owned is not None:
            self._check_collectors_buffer()
        elif not facts.extends:
            raise Refusal(
                "the ReplayBufferTrainer samples but does not store",
                fix="Register it whole, with its register(trainer), in place of any op of your "
                "own that fills its buffer.",
            )
        is_rate_limited = isinstance(buffer, data.RateLimitedReplayBuffer)
        if is_rate_limited or isinstance(buffer.sampler, data.ConsumingSampler):
            raise Refusal(
                "the replay buffer limits how often its rows are sampled, which would hold back "
                "updates that are due",
                fix="Use a plain buffer, and the throttle's samples_per_insert.",
            )
        check_keeps_rows(buffer)

    def _check_collectors_buffer(self) -> None:
        facts, buffer = self._facts, self._replay.buffer
        if facts.owned is not buffer:
            raise Refusal(
                "the collector fills one replay buffer and the trainer samples another",
                fix="Give both the same.",
            )
        if facts.pads and not self._shapes_writes:
            raise Refusal(
                "with split_trajs=True the collector would write padding into its replay buffer",
                fix="Set split_trajs=False, or give the buffer to the trainer alone.",
            )
        holds_rows = any(held_back_rows(n_step) is not None for n_step in n_steps_of(buffer))
        if holds_rows and isinstance(facts.collector, MultiCollector):
            raise Refusal(
                "the MultiCollector laid out the buffer with made-up rows, which its "
                "MultiStepTransform would sum into n-step returns",
                fix="Give the buffer to the trainer alone.",
            )

    def _check_rollouts(self) -> None:
        """Refuse before collecting, if the rollouts are known not to reach the buffer whole."""
        facts = self._facts
        if not self._is_flat:
            if facts.pads or self._replay.stock.max_dims is not None:
                raise _padding_would_be_stored()
        elif facts.env is not None and not (facts.postproc or self._other_ops("batch_process")):
            self._check_fits(facts.env.batch_size.numel(), facts.requested_rows)

        stores_at_pre_epoch = any(op.stage == "pre_epoch" for op in facts.extends)
        if stores_at_pre_epoch and facts.at("pre_epoch")[0] != facts.extends[0]:
            raise Refusal(
                "an op at 'pre_epoch' runs before the rollout is stored, but the throttle stores "
                "it before that stage, and during warm-up too",
                fix="Register the op at 'batch_process'.",
            )


def _cannot_number_rows(buffer: data.ReplayBuffer, rows: TensorDictBase) -> bool:
    """Whether the buffer's own ``extend`` would crash as it labels the rows with their index.

    In a storage with a time dimension it does so on a single step, and an n-step transform may
    release just one.
    """
    numbering = data.TensorDictReplayBuffer.extend, data.TensorDictPrioritizedReplayBuffer.extend
    if buffer.storage.ndim == 1 or type(buffer).extend not in numbering:
        return False
    return rows.batch_size[-1] == 1 or bool(n_steps_of(buffer))


def _writes_whole_rollouts(collector: BaseCollector) -> bool:
    """Whether it writes each rollout in one piece, after a ``postproc`` in this process."""
    if not isinstance(collector, Collector):
        return False
    writes_episodes = collector.trajs_per_batch or collector.replay_write_mode == "trajectory"
    return collector.extend_buffer and not writes_episodes


def _validate_writes(collector: BaseCollector, validator: RemoteValidator) -> list[Edit]:
    """Have a collector whose writes cannot be shaped validate each rollout before it stores it."""
    if isinstance(collector, MultiCollector):
        # This is never taken back, since the workers may be lost by the end.
        hook = partial(validator.post_collect_hook, collector.post_collect_hook)
        return [Call(partial(collector.set_post_collect_hook, hook))]
    if isinstance(collector, Collector):
        return _after_postproc(collector, validator.validate)
    return []


class _ThenApply:
    """A ``postproc`` that runs the user's own, if there is one, and then a step of ours."""

    def __init__(self, users: Postproc | None, step: Postproc) -> None:
        self.users = users
        self._step = step

    def __call__(self, rollout: TensorDictBase) -> TensorDictBase:
        return self._step(rollout if self.users is None else self.users(rollout))


def _after_postproc(collector: Collector, step: Postproc) -> list[Edit]:
    """Run ``step`` after the collector's ``postproc``, also after one that an op assigns later."""

    def wrap(rollout: None = None) -> None:
        if not isinstance(collector.postproc, _ThenApply):
            collector.postproc = _ThenApply(collector.postproc, step)

    def unwrap() -> None:
        if isinstance(collector.postproc, _ThenApply):
            collector.postproc = collector.postproc.users

    return [Call(wrap, unwrap), Add("post_steps_log", wrap)]


def _refuse_padding(rollout: TensorDictBase) -> TensorDictBase:
    real = real_rows(rollout)
    if real is not None and not real.all():
        raise _padding_would_be_stored()
    return rollout


def _padding_would_be_stored() -> Refusal:
    return Refusal(
        "the rollout is padded and is not flattened",
        so="padding would reach the replay buffer",
        fix="Use flatten_tensordicts=True and a storage with ndim=1, or split_trajs=False and no "
        "max_dims.",
    )
