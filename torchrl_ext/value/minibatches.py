"""Decide how a trainer with value hooks draws its minibatches."""

import math
from contextlib import ExitStack

from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.data import TensorStorage
from torchrl.trainers import BatchSubSampler, Trainer
from torchrl.trainers.algorithms import OnPolicyTrainer

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.rollouts import DONE, flat_rows, next_key
from torchrl_ext.host.trainers import Op
from torchrl_ext.loop.edits import Add, Call, Edit, in_place_of
from torchrl_ext.loop.estimators import EstimatorSource
from torchrl_ext.loop.facts import Facts
from torchrl_ext.sampling.sampler import TrajectorySampler
from torchrl_ext.value.signals import with_ids
from torchrl_ext.value.store import WholePasses


def in_loss_sampler(hooks: list[tuple[EstimatorSource, int | None]]) -> TrajectorySampler:
    """Build the one sampler that serves a trainer's in-loss hooks, given their slice lengths."""
    sources, slice_lens = zip(*hooks, strict=True)
    if len(set(slice_lens)) > 1:
        raise Refusal(
            "the trainer's InLossValueHooks share its minibatches, but have slice_len of "
            f"{' and '.join(map(str, slice_lens))}",
            fix="Give them the same.",
        )
    for source in sources:
        if getattr(source.estimator, "auto_reset_env", False):
            raise Refusal(
                "with auto_reset_env=True the estimator ignores the next observation at every "
                "truncation, and so at the end of every piece",
                fix="Use EpochValueHook.",
            )
    # The sampler marks every entry called "done" by itself.
    keys = {next_key(source.keys.done) for source in sources}
    renamed: list[NestedKey] = sorted(key for key in keys if key[-1] != "done")
    if len(renamed) > 1:
        raise Refusal(
            f"the sampler can mark the ends of pieces in one renamed done flag, not in {renamed}",
            fix="Use EpochValueHook for one of the estimators.",
        )
    return TrajectorySampler(slice_lens[0], end_key=renamed[0] if renamed else DONE)


def find_drawer(
    facts: Facts, wanted: TrajectorySampler | None, buffered: bool, time_dim: int | None
) -> "PieceDrawer | None":
    """Return what draws pieces for a trainer whose buffer does not, if anything should."""
    trainer, ops = facts.trainer, facts.at("process_optim_batch")
    windows = [op for op in ops if type(op.function) is BatchSubSampler and not buffered]
    if len(windows) == 1 and (wanted is not None or _is_from_env(facts, windows[0].function)):
        stock, sampler = windows[0].function, wanted or TrajectorySampler()
        if sampler.slice_len is None and stock.sub_traj_len > 0:
            sampler = TrajectorySampler(stock.sub_traj_len, end_key=sampler.end_key)
        drawer = PieceDrawer(trainer, sampler, windows[0], time_dim)
    elif wanted is not None and wanted.slice_len is not None:
        drawer = PieceDrawer(trainer, wanted, None, time_dim)
    else:
        return None
    dims = getattr(facts.loss, "normalize_advantage_exclude_dims", ())
    if any(dim >= 0 for dim in dims):
        raise Refusal(
            f"the loss's normalize_advantage_exclude_dims={dims} counts from the front of a "
            "minibatch, which the hook makes flat",
            fix="Count from the end, as in (-2,).",
        )
    return drawer


def _is_from_env(facts: Facts, stock: BatchSubSampler) -> bool:
    """Whether an epoch of windows is meant as one pass, as in ``from_env(sub_traj_len=k)``."""
    steps = math.ceil(facts.requested_rows / stock.batch_size)
    on_policy = isinstance(facts.trainer, OnPolicyTrainer)
    return on_policy and stock.sub_traj_len > 0 and facts.trainer.optim_steps_per_batch == steps


class PieceDrawer:
    """Runs a ``TrajectorySampler`` on the batch itself, with no replay buffer.

    In place of a ``BatchSubSampler`` it makes one pass per epoch. Otherwise it slices each
    minibatch that it is given, and hands on all the slices.
    """

    def __init__(
        self,
        trainer: Trainer,
        sampler: TrajectorySampler,
        replaces: Op | None,
        time_dim: int | None,
    ) -> None:
        self.sampler, self.replaces, self.passes = sampler, replaces, WholePasses(trainer)
        self._time_dim = time_dim
        self._window = replaces and replaces.function.sub_traj_len
        self._storage: TensorStorage = None

    @property
    def batch_size(self) -> int | None:
        """Read anew each time, since an op may change it."""
        return None if self.replaces is None else self.replaces.function.batch_size

    def edits(self) -> list[Edit]:
        if self.replaces is None:
            return [Add("process_optim_batch", self)]
        passes = self.passes.lifted()
        return [*in_place_of(self.replaces, self), Add("pre_epoch", self._new_epoch), *passes]

    def _new_epoch(self, batch: TensorDictBase) -> TensorDictBase:
        self._storage = None
        assert self.replaces is not None
        window = self.replaces.function.sub_traj_len
        if window != self._window:  # an op has changed it
            slice_len = window if window > 0 else None
            self._window = window
            self.sampler = TrajectorySampler(slice_len, end_key=self.sampler.end_key)
        return batch

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        if self._storage is None or self.replaces is None:
            self._storage = TensorStorage(flat_rows(with_ids(batch, self._time_dim)))
            self.sampler.restart()
        elif self.sampler.ran_out:
            raise StopIteration
        index, _ = self.sampler.sample(self._storage, self.batch_size or len(self._storage))
        return self.sampler.finish(self._storage.get(index))

    def check_pass(self, rows: int) -> None:
        if self.batch_size is not None:
            self.passes.check(rows, self.batch_size, capped=False)


def scalar_metrics(loss: object) -> list[Edit]:
    """Reduce a loss's per-row metrics, such as ``KLPENPPOLoss``'s ``"kl"``, to their means.

    The trainer averages them over an epoch's minibatches, and crashes if those differ in size.
    """
    if not isinstance(loss, nn.Module):
        return []
    held = ExitStack()
    return [Call(lambda: held.push(loss.register_forward_hook(_reduce_metrics)), held.close)]


def _reduce_metrics(loss: nn.Module, inputs: object, outputs: object) -> None:
    if isinstance(outputs, TensorDictBase) and not outputs.batch_dims:
        for key in list(map(str, outputs.keys())):
            entry = outputs.get(key)
            if entry.ndim and not entry.requires_grad and not key.startswith("loss"):
                nested = isinstance(entry, TensorDictBase)
                mean = entry.apply(_mean, batch_size=[]) if nested else _mean(entry)
                outputs.set(key, mean)


def _mean(entry: Tensor) -> Tensor:
    return entry.float().mean()
