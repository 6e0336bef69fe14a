"""Whatever runs along a minibatch, a recurrent layer or an estimator, gets its rows in order."""

from contextlib import ExitStack

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import GRUModule, LSTMModule
from torchrl.objectives.value import GAE, TD1Estimator, TDLambdaEstimator, VTrace

from torchrl_ext.common.rollouts import DONE, MASK, TRAJ_IDS, real_rows
from torchrl_ext.loop.recognise import estimator_in
from torchrl_ext.loop_check.notes import note
from torchrl_ext.loop_check.preconditions import applies_if
from torchrl_ext.loop_check.probe import probe_of
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import RowTable, same
from torchrl_ext.loop_check.stages import MINIBATCHES, Findings
from torchrl_ext.rules.advantages import shuffled
from torchrl_ext.rules.memory import memory_on_shuffled_rows
from torchrl_ext.rules.objects import objects_in

SHUFFLED_MEMORY = MINIBATCHES.fault_of(
    memory_on_shuffled_rows,
    meaning="A recurrent layer runs along rows that are not consecutive steps.",
    fix="Give the buffer sampler=TrajectorySampler(slice_len=...). Build a bare LSTM or GRU with "
    "batch_first=True if time comes second, and clear its state where 'is_init' is set.",
)
SHUFFLED_ADVANTAGES = MINIBATCHES.fault_of(
    shuffled,
    meaning="An estimator that sums over time runs on rows that are not consecutive steps.",
    fix="Estimate on the whole rollout, before its rows are shuffled. On a trainer, register "
    "EpochValueHook().",
)

RECURRENT: tuple[type[nn.Module], ...] = (nn.RNNBase, GRUModule, LSTMModule)
_SUMMING_ESTIMATORS = (GAE, TD1Estimator, TDLambdaEstimator, VTrace)


@MINIBATCHES.experiment("recurrent networks get them in order")
def recurrent_layers_get_sequences(record: Record) -> Findings:
    """Call the copy, and see along which dimension of the minibatch a recurrent layer runs.

    Along that, each row should continue the one before, or be marked ``is_init``. If not, the rows
    are shuffled, or the layer takes the batch's dimension for time.
    """
    applies_if(objects_in(record.networks, *RECURRENT))
    batch, probe = record.minibatch, probe_of(record)
    layers_by_length: dict[int, nn.Module] = {}

    def see_call(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if isinstance(module, nn.RNNBase) and isinstance(inputs[0], Tensor):
            shape = inputs[0].shape  # without a batch dimension, time comes first
            layers_by_length[shape[-2] if module.batch_first else shape[0]] = module
        elif getattr(module, "recurrent_mode", False):
            layers_by_length[batch.shape[-1]] = module

    with ExitStack() as hooks:
        for module in objects_in(probe.modules, *RECURRENT):
            hooks.enter_context(module.register_forward_pre_hook(see_call))
        probe.terms(batch)
    layers_by_length.pop(1, None)  # a single step has no order
    dims = [dim for dim, length in enumerate(batch.shape) if length in layers_by_length]
    applies_if(dims)
    layer = type(layers_by_length[batch.shape[dims[-1]]]).__name__
    yield from SHUFFLED_MEMORY.in_rows(
        _breaks(record, batch, dims[-1], at_done=False),
        f"rows of the sequence that the {layer} runs along do not follow the one before, with no "
        "'is_init'",
    )


@MINIBATCHES.experiment("the estimator gets them in order")
def estimator_gets_sequences(record: Record) -> Findings:
    """Look at a minibatch on which an estimator sums over time, within the loss or just before it.

    Each row should continue the one before, unless that is done. If not, the estimator runs after
    the rows have been shuffled.
    """
    if record.has_advantages:
        estimator, batch = record.required_notes(_estimate_on_a_minibatch)[0]
    else:
        estimator, batch = estimator_in(record.loss_estimator), record.minibatch
    applies_if(isinstance(estimator, _SUMMING_ESTIMATORS))
    yield from SHUFFLED_ADVANTAGES.in_rows(
        _breaks(record, batch, -1, at_done=True),
        f"rows of a minibatch that {type(estimator).__name__} runs on do not follow the one before",
    )


@note("estimate", keep=1)
def _estimate_on_a_minibatch(
    record: Record, estimator: object, batch: TensorDictBase
) -> tuple[object, TensorDictBase] | None:
    """An estimator that runs outside the loss on fewer rows than a rollout has, and those rows."""
    is_a_minibatch = batch.batch_dims == 1 and batch.numel() < record.rollout_size
    return (estimator, batch.detach().clone()) if is_a_minibatch else None


def _breaks(record: Record, batch: TensorDictBase, dim: int, at_done: bool) -> Tensor:
    """For each pair of neighbours along ``dim``, mark whether it is an unannounced break.

    An estimator learns of a break from the earlier row's ``done``, and a recurrent layer from the
    later row's ``is_init``.
    """
    real = real_rows(batch)
    batch = batch.exclude(MASK).transpose(dim, -1)
    batch.names = None
    rows = RowTable.of(batch)
    before, after = record.observations(rows)
    follows = same(after[:-1], before[1:])
    # Summed or augmented observations do not chain even in order, so their trajectories must do.
    if TRAJ_IDS in rows and (rows.is_n_step or not _are_as_collected(record, rows)):
        follows = same(rows[TRAJ_IDS][:-1], rows[TRAJ_IDS][1:])
    unset = torch.zeros(rows.count, 1)
    flags = rows.get(DONE, unset)[:-1] if at_done else rows.get(("is_init",), unset)[1:]
    counted = rows.has_neighbour[:-1]
    if real is not None:
        counted = counted & real.transpose(dim, -1).flatten().cpu()[1:]
    return (~follows & ~flags.bool().any(-1))[counted]


def _are_as_collected(record: Record, rows: RowTable) -> bool:
    keys = record.observation_keys(rows)
    has_keys = rows.shared_with(record.seen).keys() >= set(keys)
    return has_keys and bool(record.seen.contains(rows, keys).any())
