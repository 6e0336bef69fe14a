"""One update of a loss's parameters, from a tape."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import chain, starmap
from operator import attrgetter, is_not, itemgetter
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from torchrl_ext.common.observers import OBSERVERS
from torchrl_ext.host.tensordicts import assemble, entries_of, leaves_of
from torchrl_ext.trace.traced import Tensors, Traced
from torchrl_ext.update.objective import Objective
from torchrl_ext.update.optimizer import QuickStep, StepGraphs

Clipping = tuple[bool, float | None]
"""Whether gradients are clipped by norm or by value, and to what."""

_gradient, _params = attrgetter("grad"), itemgetter("params")


class Gradients:
    """Gives the parameters of some optimizers their clipped gradients, and has them step.

    An update is ``prepare``, ``compute`` and ``step``. ``captures`` is whether it may make CUDA
    graphs.
    """

    def __init__(self, loss: Callable[..., Any], name: str, captures: bool = True) -> None:
        self.loss, self._params = loss, list[Tensor]()
        self.traced = Traced(loss, name, "loss", "updates", self._params)
        graphs = StepGraphs(name)
        self.traced.captures = graphs.captures = captures
        self._quick_steps: dict[int, QuickStep] = defaultdict(partial(QuickStep, graphs))
        """By the optimizer's place among those of an update."""
        self.reason: str | None = None
        """Why the latest update was eager."""
        self._others: list[Tensor] = []
        """The parameters that the loss may reach, and that the optimizers do not hold."""
        self._due_to_others: list[tuple[Tensor, Tensor]] = []

    def prepare(self, batch: TensorDictBase, *optimizers: Optimizer) -> None:
        """Take up the minibatch's tensors and the optimizers' parameters."""
        self._optimizers, self._inputs = optimizers, leaves_of(batch)
        params = chain(*map(_params_of, optimizers))
        self._params[:] = params if len(optimizers) == 1 else dict.fromkeys(params)

    def exist(self) -> bool:
        """Whether any of the optimizers' parameters has a gradient."""
        return any(map(partial(is_not, None), map(_gradient, self._params)))

    def obstacle(self) -> str | None:
        """Say why the prepared update cannot be traced, whatever its loss does."""
        if self._inputs is None:
            return "the minibatch is not a plain TensorDict of tensors. Exclude its other entries"
        return "gradients are left from earlier" if self.exist() else None

    def compute(
        self,
        objective: Objective,
        batch: TensorDictBase,
        clipping: Clipping,
        settings: Hashable = (),
    ) -> TensorDictBase:
        """Set the gradients, and return the metrics. ``settings`` is what else decides them."""
        self.reason = self.obstacle() or self.traced.reason
        if self.reason is not None:
            self.traced.pass_over(self.reason)
            return self._backward(objective, batch, clipping)
        settings = *clipping, settings, batch.batch_dims, *map(id, self._params)
        call = partial(self._results, objective, batch, clipping)
        results = self.traced(call, cast(Tensors, self._inputs), settings)
        self.reason = self.traced.reason or self.traced.setback
        return self._apply(results, batch)

    def step(self) -> None:
        """Step each optimizer, and then clear its gradients."""
        while self._due_to_others:
            param, gradient = self._due_to_others.pop()
            param.grad = gradient.clone() if param.grad is None else param.grad.add_(gradient)
        # Two optimizers may share a parameter, so none is cleared before all have stepped.
        for clear in list(starmap(self._step, enumerate(self._optimizers))):
            clear()

    def drop(self) -> None:
        """Clear the optimizers' gradients, and any that ``step`` has yet to hand on."""
        self._due_to_others.clear()
        _clear(self._params)

    def take_back(self) -> None:
        """Leave the computed update unmade."""
        self.drop()
        self.traced.calls -= 1

    def _step(self, place: int, optimizer: Optimizer) -> Callable[[], None]:
        """Step it, and return what clears its gradients."""
        for observer in OBSERVERS:
            observer.before_step(optimizer)
        clear = _quick_or_plain_step(self._quick_steps[place], optimizer)
        for observer in OBSERVERS:
            observer.after_step(optimizer)
        return clear

    def _backward(
        self, objective: Objective, batch: TensorDictBase, clipping: Clipping
    ) -> TensorDictBase:
        (total, metrics), (by_norm, limit) = objective(batch), clipping
        # From an edge, a recorder sees into custom backward functions on any release of torch.
        torch.autograd.backward(get_gradient_edge(total))
        gradients = [_values(param) for param in self._params if param.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        if limit is not None and by_norm:
            nn.utils.clip_grads_with_norm_(self._params, limit, norm)
        elif limit is not None:
            nn.utils.clip_grad_value_(self._params, limit)
        return metrics.detach().set("grad_norm", norm)

    def _results(
        self, objective: Objective, like: TensorDictBase, clipping: Clipping, inputs: Tensors
    ) -> Tensors:
        """The metrics, the gradients, and what the loss does to the batch, such as priorities."""
        batch = like.copy().update(inputs)
        # A tape cannot add to gradients that come and go, so ``step`` adds those of the others.
        self._others = others = self.traced.untrained
        earlier = list(map(_gradient, others))
        _clear(others)
        try:
            metrics = self._backward(objective, batch, clipping)
            gradients = _gradients("gradient", self._params) | _gradients("other", others)
        finally:
            for param, gradient in zip(others, earlier, strict=True):
                param.grad = gradient
        left, values = (cast(Tensors, dict(x.items(True, True))) for x in (batch, metrics))
        return {
            **{("metric", key): value for key, value in values.items()},
            **{("set", key): x.detach() for key, x in left.items() if inputs.get(key) is not x},
            **{("removed", key): value for key, value in inputs.items() if key not in left},
            **gradients,
        }

    def _apply(self, results: Tensors, batch: TensorDictBase) -> TensorDictBase:
        metrics, entries = {}, None if batch.is_locked else entries_of(batch)
        for (kind, key), value in results.items():
            if kind == "gradient":
                self._params[key].grad = value
            elif kind == "metric":
                metrics[key] = value.clone()
            elif kind == "other":
                self._due_to_others.append((self._others[key], value))
            elif kind == "set" and type(key) is str and entries is not None:
                entries[key] = value.clone()  # the recorded call has shown that it fits
            elif kind == "set":
                batch.set(key, value.clone())
            else:
                batch.pop(key, None)
        return assemble(metrics, ())


def _quick_or_plain_step(quick_step: QuickStep, optimizer: Optimizer) -> Callable[[], None]:
    if quick_step(optimizer):
        return partial(_clear, _params_of(optimizer))
    for param in _params_of(optimizer):  # its code may keep them, and a tape reuses its own
        param.grad = None if param.grad is None else param.grad.clone()
    optimizer.step()
    return optimizer.zero_grad


def _params_of(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(map(_params, optimizer.param_groups)))


def _clear(params: Iterable[Tensor]) -> None:
    for param in params:
        param.grad = None


def _gradients(kind: str, params: Iterable[Tensor]) -> Tensors:
    return {(kind, n): param.grad for n, param in enumerate(params) if param.grad is not None}


def _values(param: Tensor) -> Tensor:
    """The numbers in its gradient. A sparse one may hold several for a place, which add up."""
    gradient = cast(Tensor, param.grad)
    return gradient.coalesce().values() if gradient.is_sparse else gradient
