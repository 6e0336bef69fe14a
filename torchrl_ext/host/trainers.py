"""The private names of TorchRL's trainers: their ops, counts and logs.

A trainer keeps a list of ``(timed wrapper, kwargs)`` for each stage, and has a public way only to
append to it. ``Op`` is one such entry, which the functions here can list, move and remove.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import Evaluator
from torchrl.collectors._evaluator import _ThreadEvalBackend
from torchrl.objectives import TargetNetUpdater
from torchrl.trainers import DefaultOptimizationStepper, EvaluatorHook, LogTiming, Trainer
from torchrl.trainers.algorithms import DQNTrainer
from torchrl.trainers.algorithms.td3 import TD3OptimizationStepper

_IN_ORDER = (
    *("setup", "batch_process", "pre_steps_log", "pre_optim_steps", "pre_epoch_log", "pre_epoch"),
    *("process_optim_batch", "post_loss", "process_loss", "optimizer", "post_optim"),
    *("post_optim_log", "post_epoch_log", "post_epoch", "post_optim_complete_log"),
    *("post_steps", "post_steps_log", "shutdown"),
)
STAGES = {stage: f"_{stage}_ops" for stage in _IN_ORDER} | {"pre_optim_steps": "_pre_optim_ops"}
"""The stages in the order in which they run, each with the attribute that holds its ops."""


@dataclass(slots=True, eq=False)
class Op:
    """A callable as it was given to ``Trainer.register_op``."""

    stage: str
    function: Any
    kwargs: dict[str, object]
    entry: object
    """Its item in the trainer's list, which tells two ops of one function apart."""

    @property
    def owner(self) -> Any:
        """The object whose method it is, or None."""
        return getattr(self.function, "__self__", None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and other.entry is self.entry


def ops_at(trainer: Trainer, *stages: str) -> list[Op]:
    """List the ops of the given stages, in the order in which they run."""
    return [
        Op(stage, entry[0].__wrapped__, entry[1], entry)
        for stage in stages
        for entry in getattr(trainer, STAGES[stage])
    ]


def position(trainer: Trainer, op: Op) -> int:
    """Return the index of ``op`` within its stage."""
    return ops_at(trainer, op.stage).index(op)


def insert_op(
    trainer: Trainer, stage: str, index: int | None, function: Callable[..., object]
) -> Op:
    """Register ``function`` at ``index`` within ``stage``, or last if that is None.

    TorchRL times every op, which costs more than some of this package's ops do. So the timer is
    left off, unless the trainer logs its timings.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The 'post_loss' hook stage", FutureWarning)
        trainer.register_op(stage, function)
    entries = getattr(trainer, STAGES[stage])
    wrapper, kwargs = entries.pop()
    if not any(isinstance(module, LogTiming) for module in trainer._modules.values()):
        wrapper = update_wrapper(partial(function), function, assigned=(), updated=())
    op = Op(stage, function, kwargs, (wrapper, kwargs))
    entries.insert(len(entries) if index is None else index, op.entry)
    return op


def remove_op(trainer: Trainer, op: Op) -> int:
    """Take ``op`` out, and return the index that it had."""
    index = position(trainer, op)
    del getattr(trainer, STAGES[op.stage])[index]
    return index


def restore_op(trainer: Trainer, op: Op, index: int) -> None:
    """Put an op that was taken out at ``index`` within its stage."""
    getattr(trainer, STAGES[op.stage]).insert(index, op.entry)


def sort_ops(trainer: Trainer, stage: str, rank: Callable[[Op], int]) -> None:
    """Order the ops of a stage by ``rank``. Those of equal rank keep their order."""
    ops = sorted(ops_at(trainer, stage), key=rank)
    getattr(trainer, STAGES[stage])[:] = [op.entry for op in ops]


def suspend_ops(trainer: Trainer, *stages: str) -> Callable[[], None]:
    """Empty the given stages, and return what restores them. A running stage still finishes."""
    saved = {STAGES[stage]: getattr(trainer, STAGES[stage]) for stage in stages}
    vars(trainer).update({name: [] for name in saved})
    return lambda: vars(trainer).update(saved)


def run_post_loss(trainer: Trainer, batch: TensorDictBase) -> None:
    """Run the ops at ``post_loss`` on a minibatch."""
    trainer._post_loss_hook(batch)


def update_with_ops(trainer: Trainer, batch: TensorDictBase) -> TensorDictBase:
    """Make the update of a trainer that has no stepper on a minibatch, and return its metrics."""
    losses = trainer.loss_module(batch)
    trainer._post_loss_hook(batch)
    return trainer._optimizer_hook(trainer._process_loss_hook(batch, losses))


# What an update calls, on each of its parts.
UPDATE_METHODS = ("_post_loss_hook", "_process_loss_hook", "_optimizer_hook")
OPTIMIZER_HOOK_METHODS = ("__call__", "_grad_clip")
STEPPER_METHODS = {
    DefaultOptimizationStepper: ("step", "_compute_and_clip_grad_norm"),
    TD3OptimizationStepper: ("step", "_params"),
}


def count_td3_update(stepper: TD3OptimizationStepper) -> int:
    """Count an update as the stepper's own ``step`` would, and return its number, from 1."""
    stepper._update_counter += 1
    return stepper._update_counter


def log_values(trainer: Trainer, values: Mapping[str, object]) -> None:
    """Log values by name, as if an op at a logging stage had returned them."""
    trainer._log(**values)


def bar_values(trainer: Trainer) -> dict[str, object]:
    """Return the very dictionary of the values that the progress bar shows, while it has one."""
    return trainer._pbar_str


def update_progress_bar(trainer: Trainer) -> None:
    """Move the bar to ``collected_frames``, for a load that came after ``train()`` had made it."""
    if trainer.progress_bar:
        bar = trainer._pbar
        bar.n = bar.last_print_n = bar.initial = trainer.collected_frames


def close_progress_bar(trainer: Trainer) -> None:
    """End the bar's line. TorchRL leaves it open, so the next ``print`` would land on it."""
    if hasattr(trainer, "_pbar"):  # only train() makes one
        trainer._pbar.close()


def logged_names(trainer: Trainer) -> list[str]:
    """Return the names under which the trainer has logged a value since it was built."""
    return [name for name, values in trainer._log_dict.items() if values]


def evaluates_in_a_thread(evaluator: object) -> bool:
    """Whether it has a thread, as it does with ``backend="process"`` too, to wait in."""
    return isinstance(evaluator, Evaluator) and isinstance(evaluator._backend, _ThreadEvalBackend)


def awaits_a_result(hook: EvaluatorHook) -> bool:
    """Log the result of an evaluation if one has come, and return whether one is still due."""
    hook._poll()
    # The evaluator's own `pending` is False for a moment as it starts.
    return hook._last_triggered_frame not in (None, hook._last_completed_frame)


def has_crashed(evaluator: Evaluator) -> bool:
    """Whether the evaluator's thread has started and died."""
    thread = evaluator._backend._thread
    return thread is not None and thread.ident is not None and not thread.is_alive()


def registered_modules(trainer: Trainer) -> dict[str, object]:
    """Return what was given to ``register_module``, by name."""
    return dict(trainer._modules)


def past_updates(trainer: Trainer) -> int:
    """Return the updates that a trainer has made, by the best count that it keeps."""
    # TD3's own count sets the phase of its policy delay. The trainer's is one too high for each
    # pass of a sampler that ran out.
    stepper = getattr(trainer.optimization_stepper, "stock", trainer.optimization_stepper)
    is_td3 = isinstance(stepper, TD3OptimizationStepper)
    return stepper._update_counter if is_td3 else trainer._optim_count


def take_unannealed_frames(trainer: Trainer) -> int:
    """Return the frames by which ``DQNTrainer`` would next anneal epsilon, and cancel them."""
    if not isinstance(trainer, DQNTrainer) or trainer.greedy_module is None:
        return 0
    frames = max(trainer.collected_frames - trainer._greedy_last_frames, 0)
    trainer._greedy_last_frames += frames
    return frames


def last_targets(updater: TargetNetUpdater) -> list[Tensor]:
    """Return the last parameter of each target network that ``updater`` moves."""
    return [list(network.values(True, True))[-1] for network in updater._targets.values()]


def trim_log_history(trainer: Trainer, keep: int) -> None:
    """Drop all but the latest values that the trainer keeps of each log."""
    for values in trainer._log_dict.values():
        del values[:-keep]
