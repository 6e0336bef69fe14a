"""The ``OptimizationStepper`` that ``FastUpdateHook`` puts into a trainer.

TorchRL has three plain ways to make an update: an ``OptimizerHook`` among the trainer's ops, the
``DefaultOptimizationStepper``, and TD3's stepper. This file does the same from tapes. Any update
that would be different is left to the trainer's own code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.trainers import OptimizationStepper, OptimizerHook, Trainer
from torchrl.trainers.algorithms.td3 import TD3OptimizationStepper

from torchrl_ext.attach.hook import Previewer
from torchrl_ext.common.assumptions import Assumptions
from torchrl_ext.host import trainers
from torchrl_ext.host.modules import chosen_estimator
from torchrl_ext.host.tensordicts import assemble
from torchrl_ext.loop.estimators import InLossEstimator
from torchrl_ext.update.fallbacks import attributes_read, why_not_plain
from torchrl_ext.update.metrics import MetricStacker
from torchrl_ext.update.objective import trainer_objective
from torchrl_ext.update.traced_update import Clipping, TracedUpdate

NAME = "FastUpdateHook: the loss"
_NORM_OF_OPS = "grad_norm_0"  # the trainer numbers the metrics of its optimizer ops
Accept = Callable[[TensorDictBase], bool]


class FastStepper(Previewer, OptimizationStepper):
    """Takes the place of a trainer's stepper, and makes its updates from tapes.

    Ops may read and set the stepper's settings through the trainer, so all other attributes are
    forwarded to ``stock``.

    Args:
        stock: The trainer's own stepper, or None if its ops make the update.
        captures: Whether it may make CUDA graphs.
        stacker: What stacks the metrics, if anything. It serves only a trainer without a stepper
            of its own, since other code may call a stepper and read what that returns.
    """

    stock: OptimizationStepper | None
    updates: "_Updates"
    stacker: MetricStacker | None

    def __init__(
        self, stock: OptimizationStepper | None, captures: bool, stacker: MetricStacker | None
    ) -> None:
        kind = _TD3Updates if type(stock) is TD3OptimizationStepper else _SingleUpdates
        stacker = stacker if stock is None else None
        self.__dict__.update(stock=stock, updates=kind(stock, captures), stacker=stacker)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("stock"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.stock, name, value)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.stock is None else self.stock.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.stock is not None:
            self.stock.load_state_dict(state_dict)

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        """Make one update on a minibatch, and return its metrics, detached."""
        metrics = self.updates.step(trainer, sub_batch)
        if self.stacker is None:
            return metrics
        if self.updates.reason is None:
            self.stacker.stack(metrics, like=_NORM_OF_OPS)
        else:
            self.stacker.pass_on(metrics)
        return metrics

    def preview(self, trainer: Trainer, batch: TensorDictBase, accept: Accept) -> bool:
        return self.updates.preview(trainer, batch, accept)


class _Updates:
    """Decides before each update whether a tape may make it.

    Attributes:
        reason: Why the latest update was eager, or None.
    """

    _update: TracedUpdate

    def __init__(self, stock: OptimizationStepper | None, captures: bool) -> None:
        self.reason: str | None = None
        self._stock = stock
        self._captures = captures
        self._loss: nn.Module | None = None
        self._replaced: OptimizationStepper | OptimizerHook = stock
        """What would make the update without the hook."""
        of_trainer, of_replaced = attributes_read(stock)
        self._plain_trainer = Assumptions(*of_trainer)
        self._plain_replaced = Assumptions(*of_replaced)

    def step(self, trainer: Trainer, batch: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError

    def preview(self, trainer: Trainer, batch: TensorDictBase, accept: Accept) -> bool:
        return False

    def _trace(self, loss: nn.Module) -> None:
        """Start afresh with another loss."""
        norm_key = _NORM_OF_OPS if self._stock is None else "grad_norm"
        self._update = TracedUpdate(loss, NAME, self._captures, norm_key)

    def _fallback_reason(self, trainer: Trainer) -> str | None:
        """Say why the next update is the trainer's, whatever its minibatch is."""
        if trainer.loss_module is not self._loss:
            self._loss = trainer.loss_module
            self._trace(trainer.loss_module)
        if not (self._plain_trainer.hold(trainer) and self._plain_replaced.hold(self._replaced)):
            if reason := why_not_plain(trainer, self._stock):
                return reason
            self._replaced = self._stock or trainers.ops_at(trainer, "optimizer")[0].function
            self._plain_trainer.note(trainer)
            self._plain_replaced.note(self._replaced)
        return self._update.traced.reason

    def _leave_to_trainer(self, trainer: Trainer, batch: TensorDictBase) -> TensorDictBase:
        self._update.traced.pass_over(str(self.reason))
        if self._stock is None:
            return trainers.update_with_ops(trainer, batch)
        return self._stock.step(trainer, batch)


class _Previewed(NamedTuple):
    """An update whose gradients are ready."""

    batch: TensorDictBase
    metrics: TensorDictBase


class _SingleUpdates(_Updates):
    """One loss and one optimizer, as with an ``OptimizerHook`` or the default stepper."""

    _previewed: _Previewed | None = None

    def step(self, trainer: Trainer, batch: TensorDictBase) -> TensorDictBase:
        previewed, self._previewed = self._previewed, None
        if previewed is not None and previewed.batch is batch:
            metrics = previewed.metrics
        else:
            if previewed is not None:
                self._update.take_back()
            if not self._can_trace(trainer, batch):
                return self._leave_to_trainer(trainer, batch)
            metrics = self._compute(trainer, batch)
        if self._stock is None:
            trainers.run_post_loss(trainer, batch)
        self._update.step()
        return metrics

    def preview(self, trainer: Trainer, batch: TensorDictBase, accept: Accept) -> bool:
        if not self._can_trace(trainer, batch):
            return False
        # Only an update that changes nothing can be taken back, and an estimator may.
        traced = self._update.traced
        if _in_loss_estimator(trainer) or not traced.changes_nothing:
            return False
        restore_random_state = traced.random_states()
        metrics = self._compute(trainer, batch)
        if accept(metrics):
            self._previewed = _Previewed(batch, metrics)
            return True
        self._update.take_back()
        restore_random_state()
        return False

    def _can_trace(self, trainer: Trainer, batch: TensorDictBase) -> bool:
        self.reason = self._fallback_reason(trainer) or _prepare(
            self._update, batch, self._optimizer(trainer)
        )
        return self.reason is None

    def _optimizer(self, trainer: Trainer) -> Optimizer:
        return self._replaced.optimizer if self._stock is None else trainer.optimizer

    def _compute(self, trainer: Trainer, batch: TensorDictBase) -> TensorDictBase:
        loss, update = trainer.loss_module, self._update
        if estimator := _in_loss_estimator(trainer):
            # The shapes within an estimator depend on the data, so it runs outside the tape.
            batch = estimator.ahead_of(loss, batch)
            update.prepare(batch, [self._optimizer(trainer)])
        components = self._replaced.loss_components
        components = None if components is None else frozenset(components)
        objective = partial(trainer_objective, loss, components)
        metrics = update.compute(objective, batch, _clipping(trainer), components)
        self.reason = update.traced.reason
        return metrics


class _TD3Updates(_Updates):
    """An update of the critic, and one of the actor after every ``policy_update_delay``."""

    _stock: TD3OptimizationStepper

    def _trace(self, loss: nn.Module) -> None:
        self._update = TracedUpdate(loss, NAME, self._captures)
        self._actor_update = TracedUpdate(loss, NAME, self._captures)

    def step(self, trainer: Trainer, batch: TensorDictBase) -> TensorDictBase:
        stock = self._stock
        self.reason = (
            self._fallback_reason(trainer)
            or _prepare(self._update, batch, stock.optimizer_critic)
            or _prepare(self._actor_update, batch, stock.optimizer_actor)
        )
        if self.reason is not None:
            return self._leave_to_trainer(trainer, batch)

        actor_is_due = trainers.count_td3_update(stock) % stock.policy_update_delay == 0
        critic = self._make(trainer, batch, self._update, stock.optimizer_critic, "value_loss")
        actor_loss = critic["loss"].new_zeros(())
        if actor_is_due:
            update, optimizer = self._actor_update, stock.optimizer_actor
            actor_loss = self._make(trainer, batch, update, optimizer, "actor_loss")["loss"]

        buffer = getattr(trainer, "replay_buffer", None)
        if hasattr(buffer, "update_tensordict_priority"):
            key = getattr(trainer.loss_module.tensor_keys, "priority", "td_error")
            trainer.replay_buffer.update_tensordict_priority(batch.set(key, critic["priority"]))
        losses = {stock.critic_loss_key: critic["loss"], stock.actor_loss_key: actor_loss}
        return assemble(losses, ())

    def _make(
        self,
        trainer: Trainer,
        batch: TensorDictBase,
        update: TracedUpdate,
        optimizer: Optimizer,
        method: str,
    ) -> TensorDictBase:
        """Step ``optimizer`` on one of the loss's methods, and return the metrics."""
        loss = trainer.loss_module
        update.prepare(batch, [optimizer])  # the update before may have written to the batch
        objective = partial(_td3_objective, loss, method)
        metrics = update.compute(objective, batch, _clipping(trainer), getattr(type(loss), method))
        update.step()
        self.reason = self.reason or update.reason
        return metrics


def _prepare(update: TracedUpdate, batch: TensorDictBase, optimizer: Optimizer) -> str | None:
    """Prepare an update, or say why it cannot be traced."""
    if reason := update.prepare(batch, [optimizer]):
        return reason
    # A trainer adds to the gradients that it finds, which a tape cannot do.
    return "gradients are left from earlier" if update.has_old_gradients() else None


def _clipping(trainer: Trainer) -> Clipping:
    return Clipping(trainer.clip_grad_norm, trainer.clip_norm)


def _in_loss_estimator(trainer: Trainer) -> InLossEstimator | None:
    estimator = chosen_estimator(trainer.loss_module)
    return estimator if isinstance(estimator, InLossEstimator) else None


def _td3_objective(
    loss: nn.Module, method: str, batch: TensorDictBase
) -> tuple[Tensor, TensorDictBase]:
    total, *more = getattr(loss, method)(batch)
    metrics = TensorDict(loss=total)
    if method == "value_loss" and "td_error" in more[0]:
        metrics["priority"] = more[0]["td_error"].detach().max(0)[0]
    return total, metrics
