"""Whatever runs along a minibatch gets its rows in time order."""

from contextlib import ExitStack

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import GRUModule, LSTMModule
from torchrl.objectives.value import GAE, TD1Estimator, TDLambdaEstimator, VTrace

from torchrl_ext.common.rollouts import DONE, MASK, TRAJ_IDS, real_rows
from torchrl_ext.loop.recognise import estimator_in
from torchrl_ext.loop_check.probe import Probe
from torchrl_ext.loop_check.record import Record, note
from torchrl_ext.loop_check.rows import Key, Rows, count_of, same
from torchrl_ext.loop_check.stages import MINIBATCHES, Findings, applies_if
from torchrl_ext.rules.objects import objects_in

SHUFFLED_MEMORY = MINIBATCHES.fault(
    "recurrent network on shuffled rows",
    meaning="A recurrent layer runs along rows that are not consecutive steps.",
    so="each step takes its memory from an unrelated one.",
    fix="Give the buffer sampler=TrajectorySampler(slice_len=...). Build a bare LSTM or GRU with "
    "batch_first=True if time comes second, and clear its state where 'is_init' is set.",
)
SHUFFLED_ADVANTAGES = MINIBATCHES.fault(
    "advantages on shuffled rows",
    meaning="An estimator that sums over time runs on rows that are not consecutive steps.",
    so="each advantage sums the rewards of unrelated transitions.",
    fix="Estimate on the whole rollout, before its rows are shuffled. On a trainer, register "
    "EpochValueHook().",
)

RECURRENT: tuple[type[nn.Module], ...] = (nn.RNNBase, GRUModule, LSTMModule)
_SUMMING = (GAE, TD1Estimator, TDLambdaEstimator, VTrace)


def _breaks(record: Record, batch: TensorDictBase, dim: int, flag: Key) -> Tensor:
    """Along ``dim``, mark each row that neither continues the one before nor has the flag."""
    real, batch = real_rows(batch), batch.exclude(MASK).transpose(dim, -1)
    batch.names = None
    rows = Rows.of(batch)
    before, after = record.observations(rows)
    follows = same(after[:-1], before[1:])
    # Summed or augmented observations do not chain even in order, so their trajectories must do.
    if TRAJ_IDS in rows and (rows.spans_steps or not _are_as_collected(record, rows)):
        follows = same(rows[TRAJ_IDS][:-1], rows[TRAJ_IDS][1:])
    marks = rows.get(flag, torch.zeros(rows.count, 1)).bool().any(-1)
    counted = rows.has_neighbour[:-1]
    if real is not None:
        counted = counted & real.transpose(dim, -1).flatten().cpu()[1:]
    return (~follows & ~(marks[:-1] if flag == DONE else marks[1:]))[counted]


def _are_as_collected(record: Record, rows: Rows) -> bool:
    keys = record.observed(rows)
    seen = record.seen
    return rows.alike(seen).keys() >= set(keys) and bool((seen.find(rows, keys) != -1).any())


@MINIBATCHES.experiment("recurrent networks get them in order")
def in_time_order(record: Record) -> Findings:
    """See along which dimension a recurrent layer runs, and follow the rows along that."""
    applies_if(objects_in(record.networks, *RECURRENT))
    batch, probe, lengths = record.minibatch, record.once(Probe), dict[int, nn.Module]()

    def look(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if isinstance(module, nn.RNNBase) and isinstance(inputs[0], Tensor):
            lengths[inputs[0].shape[module.batch_first and inputs[0].ndim == 3]] = module
        elif getattr(module, "recurrent_mode", False):
            lengths[batch.shape[-1]] = module

    with ExitStack() as hooks:
        for module in objects_in(probe.modules, *RECURRENT):
            hooks.enter_context(module.register_forward_pre_hook(look))
        probe.terms(batch)
    dims = [dim for dim, length in enumerate(batch.shape) if length in lengths.keys() - {1}]
    applies_if(dims)
    breaks = _breaks(record, batch, dims[-1], ("is_init",))
    if breaks.any():
        yield SHUFFLED_MEMORY(
            f"the {type(lengths[batch.shape[dims[-1]]]).__name__} runs along a sequence in which "
            f"{count_of(breaks, 'rows')} do not follow the one before, with no 'is_init'"
        )


@note("estimate", 1)
def _estimated(
    record: Record, estimator: object, batch: TensorDictBase
) -> tuple[object, TensorDictBase] | None:
    """An estimator that runs outside the loss on fewer rows than a rollout has, and those rows."""
    is_a_part = batch.batch_dims == 1 and batch.numel() < record.rollout_size
    return (estimator, batch.detach().clone()) if is_a_part else None


@MINIBATCHES.experiment("the estimator gets them in order")
def estimated_in_order(record: Record) -> Findings:
    """An estimator that sums along a minibatch finds each row's successor next to it."""
    estimator, batch = estimator_in(record.loss_estimator), record.minibatch
    if record.key("advantage") in batch:
        applies_if(record.notes(_estimated))
        estimator, batch = record.notes(_estimated)[0]
    applies_if(isinstance(estimator, _SUMMING))
    breaks = _breaks(record, batch, -1, DONE)
    if breaks.any():
        yield SHUFFLED_ADVANTAGES(
            f"{type(estimator).__name__} runs on a minibatch in which {count_of(breaks, 'rows')} "
            "do not follow the one before"
        )
