"""The hook that takes the Python overhead out of an update."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn
from torchrl.modules import EGreedyModule
from torchrl.trainers import (
    DefaultOptimizationStepper,
    OptimizerHook,
    Trainer,
)

from torchrl_ext import _host
from torchrl_ext.hook import Hook, check_local
from torchrl_ext.speed.direct import DirectAccess
from torchrl_ext.speed.optimizer import fuse
from torchrl_ext.speed.stepper import FastStepper
from torchrl_ext.throttle import base as pacing
from torchrl_ext.throttle.background import is_asynchronous
from torchrl_ext.throttle.remote import is_remote
from torchrl_ext.value import hooks as value_hooks


class FastUpdateHook(Hook):
    """Make the trainer's updates with less overhead, and the same results to float tolerance.

    The loss, its backward pass and the gradient clipping are recorded once and then replayed, and
    Adam and AdamW run fused. A loss that cannot be replayed safely runs eagerly, with one warning.

    Examples:
        >>> FastUpdateHook().register(trainer)
        >>> trainer.train()
    """

    def __init__(self) -> None:
        super().__init__()
        self._started = False
        self._stock: Any = None

    def register(self, trainer: Trainer, name: str = "fast_update") -> None:
        """Add the hook to ``trainer``. It takes over at the first update.

        Args:
            trainer: A trainer that makes its updates in this process.
            name: Its name in checkpoints.
        """
        check_local(trainer)
        self._check_new(trainer, FastUpdateHook)
        self._attach(trainer, name)
        # After the setup stage, so that every other hook finds the trainer as it was built.
        trainer.register_op("pre_optim_steps", self._start)
        trainer.register_op("shutdown", self._stop)
        if type(getattr(trainer, "greedy_module", None)) is EGreedyModule:
            _host.insert_op(trainer, "post_steps", 0, self._skip_finished_annealing)

    def _start(self) -> None:
        if self._started:
            return
        trainer = self._trainer
        self._started, self._stock = True, trainer.optimization_stepper
        held = [trainer.optimizer, *getattr(self._stock, "__dict__", {}).values()]
        held += [getattr(op.function, "optimizer", None) for op in _host.ops(trainer, "optimizer")]
        for optimizer in held:
            fuse(optimizer)
        for replay in _replays(trainer):
            replay.direct = DirectAccess(replay.buffer)
        reason = _obstacle(trainer)
        if reason is None:
            trainer.optimization_stepper = FastStepper(trainer)
        else:
            warnings.warn(f"FastUpdateHook: the loss runs eagerly, because {reason}.", stacklevel=1)

    def _stop(self) -> None:
        if self._started:
            self._trainer.optimization_stepper, self._started = self._stock, False

    def _skip_finished_annealing(self) -> None:
        """``EGreedyModule.step`` makes five tensor operations per frame, even at its last value."""
        greedy = self._trainer.greedy_module
        if greedy.eps.item() == greedy.eps_end.item():
            _host.take_unannealed_frames(self._trainer)


def _replays(trainer: Trainer) -> list[Any]:
    """The buffers that this package's hooks store to and sample from, alone and locally."""
    plan, pacer = value_hooks.planned(trainer), pacing.planned(trainer)
    stores = [plan and plan.store, pacer and pacer.throttle and pacer.throttle.store]
    replays = [] if is_asynchronous(trainer) else [store.replay for store in stores if store]
    return [replay for replay in replays if replay and not is_remote(replay.buffer)]


def _obstacle(trainer: Trainer) -> str | None:
    """Say why the update is not the plain one that ``FastStepper`` makes."""
    stepper, ops = trainer.optimization_stepper, _host.ops(trainer, "optimizer")
    if not isinstance(trainer.loss_module, nn.Module):
        return "it is not a torch module"
    if stepper is not None:
        plain = type(stepper) is DefaultOptimizationStepper and trainer.optimizer
        return None if plain else f"{type(stepper).__name__} makes the update in its own way"
    if _host.ops(trainer, "process_loss"):
        return "an op at 'process_loss' needs its graph"
    if [type(op.function) for op in ops] != [OptimizerHook]:
        return "the 'optimizer' stage is not one plain OptimizerHook"
    return None
