"""One gradient step, with the loss, its backward pass and the clipping replayed from a tape.

This is the core that ``FastUpdateHook`` and ``FastUpdate`` share. It knows nothing of trainers.

A tape returns tensors and does nothing else. So the recorded call hands back all its effects as
named results: metrics, gradients, and what the loss wrote to the minibatch. A replay overwrites
them, so whatever user code could keep is cloned first. Gradients usually go straight from the tape
to Adam's kernel, and are put in ``param.grad`` only if other code will look there.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from torchrl_ext.common.observers import OBSERVERS
from torchrl_ext.host.tensordicts import assemble, entries_of, leaves_of
from torchrl_ext.trace.calls import drop_gradients
from torchrl_ext.trace.traced import Tensors, Traced
from torchrl_ext.update.objective import Objective
from torchrl_ext.update.optimizer import FusedStep, GradientsById, StepGraphs


class Clipping(NamedTuple):
    """How gradients are clipped: by their total norm or else by value, and to what, if at all."""

    by_norm: bool
    limit: float | None


class _Effects:
    """The results of one call, sorted by kind. Those of a tape serve for all its replays."""

    def __init__(self, results: Tensors, params: list[Tensor], untrained: list[Tensor]) -> None:
        self.results = results
        by_kind: dict[str, Tensors] = defaultdict(dict)
        for (kind, key), tensor in results.items():
            by_kind[kind][key] = tensor
        self.metrics = by_kind["metric"]
        self.written = by_kind["set"]
        self.removed = by_kind["removed"]
        self.gradients = {id(params[index]): grad for index, grad in by_kind["gradient"].items()}
        self.untrained = [(untrained[index], grad) for index, grad in by_kind["other"].items()]


class TracedUpdate:
    """Computes the clipped gradients of a loss, and has some optimizers step on them.

    An update is :meth:`prepare`, :meth:`compute`, and then :meth:`step` or :meth:`take_back`.

    Args:
        loss: The module or function whose Python state decides whether a tape is still valid.
        name: What warnings call it.
        captures: Whether it may make CUDA graphs.
        norm_key: The metric that gets the norm of the gradients before clipping.

    Attributes:
        reason: Why the latest update was eager, or None.
    """

    def __init__(
        self,
        loss: Callable[..., object],
        name: str,
        captures: bool = True,
        norm_key: str = "grad_norm",
    ) -> None:
        self.reason: str | None = None
        self._norm_key = norm_key
        self._params: list[Tensor] = []
        """Those of the optimizers. ``traced`` holds this very list."""
        self._untrained: list[Tensor] = []
        """The parameters that the loss may reach, and that the optimizers do not hold."""
        self._effects = _Effects({}, [], [])
        self.traced = Traced(loss, name, "loss", "updates", self._params)
        graphs = StepGraphs(name)
        self.traced.captures = graphs.captures = captures
        self._fused_steps: dict[int, FusedStep] = defaultdict(partial(FusedStep, graphs))
        """By the optimizer's place among those of an update."""

    def prepare(self, batch: TensorDictBase, optimizers: Sequence[Optimizer]) -> str | None:
        """Take up a minibatch and the optimizers' parameters.

        Returns:
            Why no tape can take this minibatch, or None.
        """
        self._optimizers = optimizers
        self._params[:] = _params_of(optimizers)
        self._inputs = leaves_of(batch)
        if self._inputs is None:
            return "the minibatch is not a plain TensorDict of tensors. Exclude its other entries"
        return None

    def has_old_gradients(self) -> bool:
        """Whether ``grad`` is set on one of the prepared parameters."""
        return any([param.grad is not None for param in self._params])

    def clear_old_gradients(self) -> None:
        drop_gradients(self._params)

    @property
    def trains_something(self) -> bool:
        """Whether the computed update has a gradient for any of the optimizers' parameters."""
        return bool(self._effects.gradients)

    def compute(
        self,
        objective: Objective,
        batch: TensorDictBase,
        clipping: Clipping,
        settings: Hashable = (),
    ) -> TensorDictBase:
        """Compute the gradients from a tape. No parameter may have an old gradient.

        Args:
            objective: Calls the loss on a minibatch.
            batch: The prepared minibatch. It gets what the loss writes to it, such as priorities.
            clipping: How to clip the gradients.
            settings: All that ``objective`` depends on, apart from the loss and the minibatch.

        Returns:
            The metrics, detached, with the gradient norm. No later update overwrites them.
        """
        call = partial(self._recordable_call, objective, batch, clipping)
        settings = clipping, settings, batch.batch_dims, *map(id, self._params)
        results = self.traced(call, cast(Tensors, self._inputs), settings)
        self.reason = self.traced.reason or self.traced.setback
        if results is not self._effects.results:
            self._effects = _Effects(results, self._params, self._untrained)
        _write_back(self._effects, batch)
        return assemble({key: metric.clone() for key, metric in self._effects.metrics.items()}, ())

    def compute_eagerly(
        self, objective: Objective, batch: TensorDictBase, clipping: Clipping, reason: str
    ) -> TensorDictBase:
        """Do as :meth:`compute` without a tape, and warn once for each ``reason``."""
        self.reason = reason
        self.traced.pass_over(reason)
        metrics = self._backward(objective, batch, clipping)
        self._effects = _Effects(_take_gradients("gradient", self._params), self._params, [])
        return metrics

    def step(self) -> None:
        """Step each optimizer on the computed gradients, and leave no ``grad`` on its params."""
        for param, gradient in self._effects.untrained:
            param.grad = gradient.clone() if param.grad is None else param.grad.add_(gradient)

        gradients, optimizers = self._effects.gradients, self._optimizers
        is_unobserved = len(optimizers) == 1 and not OBSERVERS
        if is_unobserved and self._fused_steps[0](optimizers[0], gradients):
            return

        for param in self._params:
            param.grad = gradients.get(id(param))
        for place, optimizer in enumerate(optimizers):
            self._step_in_view(optimizer, self._fused_steps[place])
        # Two optimizers may share a parameter, so none is cleared before all have stepped.
        for optimizer in optimizers:
            optimizer.zero_grad()

    def take_back(self) -> None:
        """Leave the computed update unmade, and uncounted."""
        self.traced.calls -= 1

    def _step_in_view(self, optimizer: Optimizer, fused_step: FusedStep) -> None:
        """Step on ``param.grad``, where observers and other optimizers can see the gradients."""
        for observer in OBSERVERS:
            observer.before_step(optimizer)
        params = [param for param in _params_of([optimizer]) if param.grad is not None]
        gradients = cast(GradientsById, {id(param): param.grad for param in params})
        if not fused_step(optimizer, gradients):
            for param in params:  # the optimizer may keep them, and a tape reuses its memory
                param.grad = gradients[id(param)].clone()
            optimizer.step()
        for observer in OBSERVERS:
            observer.after_step(optimizer)

    def _backward(
        self, objective: Objective, batch: TensorDictBase, clipping: Clipping
    ) -> TensorDictBase:
        """Run the loss, its backward pass and the clipping, and return the metrics."""
        total, metrics = objective(batch)
        # From an edge, a recorder sees into custom backward functions on any release of torch.
        torch.autograd.backward(get_gradient_edge(total))
        gradients = [_dense_values(param.grad) for param in self._params if param.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        if clipping.limit is not None:
            if clipping.by_norm:
                nn.utils.clip_grads_with_norm_(self._params, clipping.limit, norm)
            else:
                nn.utils.clip_grad_value_(self._params, clipping.limit)
        return metrics.detach().set(self._norm_key, norm)

    def _recordable_call(
        self, objective: Objective, like: TensorDictBase, clipping: Clipping, inputs: Tensors
    ) -> Tensors:
        """Run ``_backward`` on ``inputs``, and return all its effects, named ``(kind, key)``."""
        batch = like.copy().update(inputs)
        # A tape cannot add to gradients that come and go. So those of the untrained parameters are
        # set aside during the call, and ``step`` adds the new ones to them.
        self._untrained = untrained = self.traced.untrained
        set_aside = [param.grad for param in untrained]
        drop_gradients(untrained)
        try:
            metrics = self._backward(objective, batch, clipping)
            gradients = _take_gradients("gradient", self._params)
            gradients |= _take_gradients("other", untrained)
        finally:
            for param, gradient in zip(untrained, set_aside, strict=True):
                param.grad = gradient

        results: Tensors = {("metric", key): metric for key, metric in _leaves(metrics).items()}
        after = _leaves(batch)
        for key, tensor in after.items():
            if tensor is not inputs.get(key):
                results["set", key] = tensor.detach()
        results |= {("removed", key): inputs[key] for key in inputs if key not in after}
        return results | gradients


def _write_back(effects: _Effects, batch: TensorDictBase) -> None:
    """Do to the minibatch what the loss did to the recorded call's copy of it."""
    entries = None if batch.is_locked else entries_of(batch)
    for key, tensor in effects.written.items():
        if entries is not None and type(key) is str:
            entries[key] = tensor.clone()  # the recorded call has shown that it fits
        else:
            batch.set(key, tensor.clone())
    for key in effects.removed:
        batch.pop(key, None)


def _params_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """List their parameters. One that two of them share counts once towards the norm."""
    params: list[Tensor] = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            params += group["params"]
    return params if len(optimizers) == 1 else list(dict.fromkeys(params))


def _take_gradients(kind: str, params: Sequence[Tensor]) -> Tensors:
    """Move the gradients out of ``param.grad``, and name each ``(kind, index of its param)``."""
    gradients = {
        (kind, index): param.grad for index, param in enumerate(params) if param.grad is not None
    }
    drop_gradients(params)
    return gradients


def _leaves(data: TensorDictBase) -> Tensors:
    return cast(Tensors, dict(data.items(include_nested=True, leaves_only=True)))


def _dense_values(gradient: Tensor) -> Tensor:
    """The numbers in a gradient. A sparse one may hold several for one place, which add up."""
    return gradient.coalesce().values() if gradient.is_sparse else gradient
