"""Make minibatches of segments of trajectories, for a trainer whose replay buffer does not.

An estimator in the loss needs consecutive steps, and so does a recurrent network. A
``TrajectorySampler`` provides them. Usually the replay buffer gets one (see ``store``). This file
serves trainers that have no such buffer, and those that draw random windows with a
``BatchSubSampler``, which repeats some steps and misses others.
"""

import math

from tensordict import NestedKey, TensorDictBase
from torchrl.data import TensorStorage
from torchrl.trainers import BatchSubSampler, Trainer
from torchrl.trainers.algorithms import OnPolicyTrainer

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.rollouts import DONE, flat_rows, next_key
from torchrl_ext.host.trainers import Op
from torchrl_ext.loop.edits import Add, Edit, in_place_of
from torchrl_ext.loop.estimators import EstimatorSource
from torchrl_ext.loop.facts import Facts
from torchrl_ext.sampling.sampler import TrajectorySampler
from torchrl_ext.value.signals import with_unique_ids
from torchrl_ext.value.store import WholePasses


def in_loss_sampler(hooks: list[tuple[EstimatorSource, int | None]]) -> TrajectorySampler:
    """Build the one sampler that serves all of a trainer's in-loss hooks.

    Args:
        hooks: The estimator and the ``slice_len`` of each. There is at least one.
    """
    sources, slice_lens = zip(*hooks, strict=True)
    if len(set(slice_lens)) > 1:
        raise Refusal(
            "the trainer's InLossValueHooks share its minibatches, but have slice_len of "
            f"{' and '.join(map(str, slice_lens))}",
            fix="Give them the same.",
        )
    renamed: set[NestedKey] = set()
    for source in sources:
        if getattr(source.estimator, "auto_reset_env", False):
            raise Refusal(
                "with auto_reset_env=True the estimator ignores the next observation at every "
                "truncation, and so at the end of every piece",
                fix="Use EpochValueHook.",
            )
        done_key = next_key(source.keys.done)
        if done_key[-1] != "done":  # the sampler marks every flag of that name by itself
            renamed.add(done_key)
    if len(renamed) > 1:
        raise Refusal(
            "the sampler can mark the ends of pieces in one renamed done flag, not in "
            f"{sorted(renamed)}",
            fix="Use EpochValueHook for one of the estimators.",
        )
    return TrajectorySampler(slice_lens[0], end_key=renamed.pop() if renamed else DONE)


class Slicer:
    """An op that cuts each minibatch into slices, and hands all of them on as flat rows."""

    def __init__(self, sampler: TrajectorySampler, time_dim: int | None) -> None:
        self.sampler = sampler
        self._time_dim = time_dim

    def edits(self) -> list[Edit]:
        return [Add("process_optim_batch", self)]

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        storage = self._start_pass(batch)
        return self._sample(storage, len(storage))

    def _start_pass(self, batch: TensorDictBase) -> TensorStorage:
        self.sampler.restart()
        return TensorStorage(flat_rows(with_unique_ids(batch, self._time_dim)))

    def _sample(self, storage: TensorStorage, size: int) -> TensorDictBase:
        index, _ = self.sampler.sample(storage, size)
        return self.sampler.finish(storage.get(index))


class SubSamplerReplacement(Slicer):
    """Takes the place of a ``BatchSubSampler``, and makes one pass over the rollout per epoch.

    It reads the sub-sampler's settings anew, since an op may change them.
    """

    def __init__(
        self, sampler: TrajectorySampler, time_dim: int | None, trainer: Trainer, replaced: Op
    ) -> None:
        super().__init__(sampler, time_dim)
        self._replaced = replaced
        self._stock: BatchSubSampler = replaced.function
        self._window = self._stock.sub_traj_len
        self._passes = WholePasses(trainer)
        self._storage: TensorStorage | None = None

    def edits(self) -> list[Edit]:
        new_epoch = Add("pre_epoch", self._new_epoch)
        return [*in_place_of(self._replaced, self), new_epoch, *self._passes.unlimited()]

    def check_pass(self, rows: int) -> None:
        """Refuse an ``optim_steps_per_batch`` that is not one pass over so many rows."""
        self._passes.check(rows, self._stock.batch_size, capped=False)

    def _new_epoch(self, rollout: TensorDictBase) -> TensorDictBase:
        self._storage = None
        if self._stock.sub_traj_len != self._window:
            self._window = self._stock.sub_traj_len
            self.sampler = _with_window(self.sampler, self._stock)
        return rollout

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        if self._storage is None:
            self._storage = self._start_pass(batch)
        elif self.sampler.ran_out:
            raise StopIteration
        return self._sample(self._storage, self._stock.batch_size)


def choose_slicer(
    facts: Facts, wanted: TrajectorySampler | None, has_buffer: bool, time_dim: int | None
) -> Slicer | None:
    """Return the op that makes segments for a trainer whose buffer does not, if one should.

    Args:
        facts: The trainer.
        wanted: The sampler of its in-loss hooks, or None if it has none.
        has_buffer: Whether its minibatches come from a replay buffer.
        time_dim: The estimator's setting.
    """
    ops = facts.at("process_optim_batch")
    windows = [op for op in ops if type(op.function) is BatchSubSampler and not has_buffer]
    slicer: Slicer
    if len(windows) == 1 and (wanted is not None or _is_one_pass(facts, windows[0].function)):
        sampler = wanted or TrajectorySampler()
        if sampler.slice_len is None:
            sampler = _with_window(sampler, windows[0].function)
        slicer = SubSamplerReplacement(sampler, time_dim, facts.trainer, windows[0])
    elif wanted is not None and wanted.slice_len is not None:
        slicer = Slicer(wanted, time_dim)
    else:
        return None

    excluded = getattr(facts.loss, "normalize_advantage_exclude_dims", ())
    if any(dim >= 0 for dim in excluded):
        raise Refusal(
            f"the loss's normalize_advantage_exclude_dims={excluded} counts from the front of a "
            "minibatch, which the hook makes flat",
            fix="Count from the end, as in (-2,).",
        )
    return slicer


def _with_window(sampler: TrajectorySampler, stock: BatchSubSampler) -> TrajectorySampler:
    """Return a sampler like this one, whose slices are as long as the sub-sampler's windows."""
    slice_len = stock.sub_traj_len if stock.sub_traj_len > 0 else None
    return TrajectorySampler(slice_len, end_key=sampler.end_key)


def _is_one_pass(facts: Facts, stock: BatchSubSampler) -> bool:
    """Whether an epoch of windows is meant as one pass, as in ``from_env(sub_traj_len=k)``."""
    trainer = facts.trainer
    has_windows = isinstance(trainer, OnPolicyTrainer) and stock.sub_traj_len > 0
    steps_in_a_pass = math.ceil(facts.requested_rows / stock.batch_size)
    return has_windows and trainer.optim_steps_per_batch == steps_in_a_pass
