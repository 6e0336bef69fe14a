"""Steps of a tape that call Python: for code with fixed shapes outside and changing ones within.

``as_one_step`` records such a function as two steps, its forward and its backward pass.
``recurrent`` uses that for recurrent layers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.trace.nested import map_nested
from torchrl_ext.trace.record import OptionalTensors, PythonFallback, Record
from torchrl_ext.trace.recorder import off_the_record


def as_one_step(
    record: Record, function: Callable[..., list[Tensor]], *inputs: Tensor
) -> list[Tensor]:
    """Return ``function(*inputs)``. A replay of ``record`` calls it and its backward pass again."""
    requires_grad = [tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs]
    part = _Differentiable(function, requires_grad)
    return list(_Bridge.apply(partial(_run_and_note, record), part, *inputs))


def _run_and_note(
    record: Record, function: Callable[..., OptionalTensors], args: OptionalTensors
) -> OptionalTensors:
    with off_the_record():
        results = map_nested(Tensor, Tensor.clone, function(*args))  # a step makes new memory
    record.add(PythonFallback(function), args, {}, results)
    return results


class _Differentiable:
    """Keeps the autograd graph of ``function`` from a tape's forward step to its backward one.

    Args:
        function: It takes tensors, and returns a list of them.
        requires_grad: For each of its inputs, whether a gradient is wanted.
    """

    def __init__(
        self, function: Callable[..., list[Tensor]], requires_grad: Sequence[bool]
    ) -> None:
        self._function, self._requires_grad = function, requires_grad

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        with torch.inference_mode(False), torch.set_grad_enabled(any(self._requires_grad)):
            # Copies, since a tape uses the inputs' memory again before the backward pass.
            self._inputs = [
                tensor.detach().clone().requires_grad_(is_wanted)
                for tensor, is_wanted in zip(inputs, self._requires_grad, strict=True)
            ]
            self._outputs = self._function(*self._inputs)
            return [output.detach() for output in self._outputs]

    def backward(self, *gradients: Tensor | None) -> OptionalTensors:
        with torch.inference_mode(False):
            return self._gradients(self._inputs, self._outputs, gradients, create_graph=False)

    def backward_with_graph(
        self, inputs: Sequence[Tensor], gradients: OptionalTensors
    ) -> OptionalTensors:
        """For gradients that are differentiated in turn. This is recorded operator by operator."""
        # Views, or the paths from one input to another would count too.
        views = [tensor.view_as(tensor) for tensor in inputs]
        return self._gradients(views, self._function(*views), gradients, create_graph=True)

    def _gradients(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        gradients: OptionalTensors,
        create_graph: bool,
    ) -> OptionalTensors:
        pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
        used, given = zip(*pairs, strict=True)
        wanted = [index for index, is_wanted in enumerate(self._requires_grad) if is_wanted]
        found = torch.autograd.grad(
            used,
            [inputs[index] for index in wanted],
            given,
            retain_graph=True,
            create_graph=create_graph,
            materialize_grads=True,
        )
        by_input = dict(zip(wanted, found, strict=True))
        return [by_input.get(index) for index in range(len(inputs))]


class _Bridge(torch.autograd.Function):
    """Joins the two steps of a ``_Differentiable`` to the graph of the call that is recorded.

    ``run(function, arguments)`` calls a function and notes it as one step.
    """

    @staticmethod
    def forward(
        ctx: Any, run: Callable[..., OptionalTensors], part: _Differentiable, *inputs: Tensor
    ) -> OptionalTensors:
        ctx.set_materialize_grads(False)
        ctx.run, ctx.part = run, part
        ctx.save_for_backward(*inputs)
        return tuple(run(part.forward, inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> OptionalTensors:
        if torch.is_grad_enabled():
            return None, None, *ctx.part.backward_with_graph(ctx.saved_tensors, gradients)
        return None, None, *ctx.run(ctx.part.backward, gradients)
