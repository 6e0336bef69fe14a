"""The plain update of a trainer, from a tape."""

from __future__ import annotations

from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.trainers import OptimizationStepper, Trainer

from torchrl_ext import _host
from torchrl_ext.speed.optimizer import step
from torchrl_ext.speed.traced import Tensors, Traced


class FastStepper(OptimizationStepper):
    """Does what the trainer's ``OptimizerHook`` or ``DefaultOptimizationStepper`` would."""

    def __init__(self, trainer: Trainer) -> None:
        stepper = trainer.optimization_stepper
        self._stock = stepper or _host.ops(trainer, "optimizer")[0].function
        self._replaces_ops = stepper is None
        self._weights: list[Tensor] = []
        self._loss: Any = None

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        if trainer.loss_module is not self._loss:
            self._loss = trainer.loss_module
            self._traced = Traced(self._loss, "FastUpdateHook: the loss", self._weights)
        optimizer = self._stock.optimizer if self._replaces_ops else trainer.optimizer
        weights, traced = self._weights, self._traced
        weights[:] = [weight for group in optimizer.param_groups for weight in group["params"]]
        inputs: Any = _host.leaves_of(sub_batch)
        if inputs is None:
            traced.give_up("the minibatch is not a plain TensorDict of tensors")
        if traced.active:
            parts = self._stock.loss_components
            clipping = trainer.clip_grad_norm, trainer.clip_norm
            traced.refresh(
                (*clipping, parts and set(parts), sub_batch.batch_dims, *map(id, weights))
            )
        if not traced.active or any(weight.grad is not None for weight in weights):
            losses = self._backward(trainer, sub_batch)
        else:
            results = traced(partial(self._results, trainer, sub_batch), inputs)
            losses = self._apply(results, sub_batch)
        if self._replaces_ops:
            _host.run_post_loss(trainer, sub_batch)
        step(optimizer)
        for weight in weights:
            weight.grad = None
        return losses

    def _backward(self, trainer: Trainer, batch: TensorDictBase) -> TensorDictBase:
        losses, chosen = trainer.loss_module(batch), self._stock.loss_components
        first, *rest = (
            loss
            for key, loss in losses.items()
            if (key.startswith("loss") if chosen is None else key in chosen)
        )
        sum(rest, first).backward()
        gradients = [each.grad for each in self._weights if each.grad is not None]
        norm, limit = nn.utils.get_total_norm(gradients), trainer.clip_norm
        if limit is not None and trainer.clip_grad_norm:
            nn.utils.clip_grads_with_norm_(self._weights, limit, norm)
        elif limit is not None:
            nn.utils.clip_grad_value_(self._weights, limit)
        return losses.detach().set("grad_norm_0" if self._replaces_ops else "grad_norm", norm)

    def _results(self, trainer: Trainer, like: TensorDictBase, inputs: Tensors) -> Tensors:
        """The metrics, the gradients, and what the loss writes to the batch, such as priorities."""
        batch = like.copy().update(inputs)
        losses = self._backward(trainer, batch)
        results: Tensors = {("loss", key): each for key, each in losses.items(True, True)}
        for key, each in batch.items(True, True):
            if inputs.get(key) is not each:
                results["batch", key] = each.detach()
        for index, weight in enumerate(self._weights):
            if weight.grad is not None:
                results["gradient", index] = weight.grad
        return results

    def _apply(self, results: Tensors, batch: TensorDictBase) -> TensorDictBase:
        losses = {}
        for (kind, key), value in results.items():
            if kind == "gradient":
                self._weights[key].grad = value
            elif kind == "batch":
                batch.set(key, value.clone())
            else:
                losses[key] = value.clone()
        return _host.assemble(losses, ())
