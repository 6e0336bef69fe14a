"""Run Adam and AdamW as one fused kernel, at each step that allows it.

There are two ways. ``FusedStep`` calls the kernel itself, and so saves the Python of
``optimizer.step()`` too. ``Fusion`` serves the steps that other code makes: it turns the
optimizer's own ``fused`` option on for their length.

The kernel reads raw memory, and checks no shape or stride. User code may change those between any
two steps, so both ways check them at every step.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from torchrl_ext.common.devices import Graph, has_fused_adam, warn_of_no_graph
from torchrl_ext.common.origins import overridden
from torchrl_ext.host.operators import AdamTensors, Layouts, fused_adam, step_hooks

Group: TypeAlias = dict[str, Any]
"""One of an optimizer's ``param_groups``."""
State: TypeAlias = dict[str, Tensor]
"""What an optimizer keeps for one parameter. It is empty before that parameter's first step."""
GradientsById: TypeAlias = Mapping[int, Tensor]
"""Gradients by the ``id`` of their parameter. Hashing a tensor would be a call into Python."""

# A run that needs more graphs than this keeps changing its memory or settings, and gains nothing.
MAX_GRAPHS = 32

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_SETTINGS_IN_A_GRAPH = "eps", "weight_decay", "decoupled_weight_decay", "maximize"
_moments_and_count = itemgetter("exp_avg", "exp_avg_sq", "step")
_form = attrgetter("shape", "dtype", "device")


class Fusion:
    """Turns ``fused`` on for the length of each ``step()``, unless the user has chosen otherwise.

    Args:
        candidates: Any objects. Those that are exactly an ``Adam`` or an ``AdamW`` get step hooks.
    """

    def __init__(self, candidates: Iterable[object]) -> None:
        self._fused: list[tuple[Group, list[Tensor]]] = []
        """The groups that are fused just now, each with the parameters that are being stepped."""
        self._handles = []
        adams = {id(adam): adam for adam in candidates if type(adam) in _ADAMS}
        for adam in adams.values():
            assert isinstance(adam, Optimizer)
            self._handles.append(adam.register_step_pre_hook(self._turn_on))
            self._handles.append(adam.register_step_post_hook(self._turn_off))

    def remove(self) -> None:
        """Leave the optimizers as they were, also after a step that raised."""
        self._turn_off()
        for handle in self._handles:
            handle.remove()

    def _turn_on(self, optimizer: Optimizer, *arguments: object) -> None:
        for group in optimizer.param_groups:
            if group["fused"] or not _allows_fusing(group):
                continue
            params = [param for param in group["params"] if param.grad is not None]
            states = [optimizer.state.get(param, {}) for param in params]
            if _can_fuse(params, [param.grad for param in params], states):
                _move_step_counts(params, states)
                group["fused"] = True
                self._fused.append((group, params))

    def _turn_off(self, *arguments: object) -> None:
        while self._fused:
            group, params = self._fused.pop()
            group["fused"] = None
            increment_version(params)  # the kernel does not


class StepGraphs:
    """Captures the fused step on a GPU, once the same memory and settings have come twice.

    It is a graph apart from the loss's, whose guards must be seen to hold before a parameter moves.

    Attributes:
        captures: Whether to use graphs. It turns False if a capture fails.
    """

    def __init__(self, name: str) -> None:
        self.captures = True
        self._name = name
        self._seen: deque[Hashable] = deque(maxlen=MAX_GRAPHS)
        self._graphs: dict[Hashable, tuple[Graph, Tensor] | None] = {}
        """Each with the tensor from which it reads the learning rate."""

    def step(self, tensors: AdamTensors, group: Group) -> None:
        """Make one step, from a graph if there is one."""
        key = (
            *map(float, group["betas"]),
            *map(group.get, _SETTINGS_IN_A_GRAPH),
            tensors.params[0].dtype,
            *map(Tensor.data_ptr, chain(*tensors)),
            *map(Tensor.numel, tensors.params),
        )
        if key not in self._graphs and len(self._graphs) < MAX_GRAPHS:
            if key in self._seen:
                self._graphs[key] = self._capture(tensors, group)
            self._seen.append(key)
        if captured := self._graphs.get(key):
            graph, learning_rate = captured
            learning_rate.fill_(group["lr"])  # so a schedule needs no new graph
            graph()
        else:
            fused_adam(tensors, group)

    def _capture(self, tensors: AdamTensors, group: Group) -> tuple[Graph, Tensor] | None:
        learning_rate = tensors.params[0].new_zeros((), dtype=torch.float32)
        step = partial(fused_adam, tensors, group | {"lr": learning_rate})
        try:
            return Graph(learning_rate.device, [step]), learning_rate
        except RuntimeError as error:
            self.captures = False
            warn_of_no_graph(f"{self._name}'s optimizer", error)
            return None


class FusedStep:
    """Does what ``step()`` would, for an Adam or AdamW with one group and no code of the user's.

    On a small network, most of a step's time is spent around the kernel. So the tensors are
    examined once, and after that their layouts are only compared with those that passed.
    """

    def __init__(self, graphs: StepGraphs) -> None:
        self._graphs = graphs
        self._passed = Layouts()

    def __call__(self, optimizer: Optimizer, gradients: GradientsById) -> bool:
        """Step the parameters that have ``gradients``. Return False, unchanged, if it cannot."""
        if not _is_plain_adam(optimizer):
            return False
        [group] = optimizer.param_groups
        params = [param for param in group["params"] if id(param) in gradients]
        states: list[Any] = list(map(optimizer.state.get, params))
        if not (params and all(states)):  # the first step, which makes the states, is torch's
            return False

        grads = [gradients[id(param)] for param in params]
        tensors = _adam_tensors(params, grads, states)
        if not self._passed.match(list(chain(*tensors))):
            kinds = {(param.dtype, param.device) for param in params}
            if len(kinds) > 1 or not _can_fuse(params, grads, states):
                return False
            _move_step_counts(params, states)
            tensors = _adam_tensors(params, grads, states)
            self._passed = Layouts(list(chain(*tensors)))

        # Any device but the CPU that can fuse has graphs.
        if not params[0].is_cpu and self._graphs.captures:
            self._graphs.step(tensors, group)
        else:
            fused_adam(tensors, group)
        increment_version(params)  # the kernel does not, and autograd and caches go by it
        return True


def _adam_tensors(params: list[Tensor], grads: list[Tensor], states: list[State]) -> AdamTensors:
    means, squares, steps = map(list, zip(*map(_moments_and_count, states), strict=True))
    return AdamTensors(params, grads, means, squares, steps)


def _move_step_counts(params: Sequence[Tensor], states: Sequence[State]) -> None:
    """Unfused, Adam counts its steps on the CPU. The kernel wants them beside the parameters."""
    for param, state in zip(params, states, strict=True):
        if state:
            state["step"] = state["step"].to(param.device, torch.float32)


def _is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether ``step()`` and ``zero_grad()`` would only run Adam on one group, and clear it."""
    if type(optimizer) not in _ADAMS or len(optimizer.param_groups) != 1:
        return False
    [group] = optimizer.param_groups
    if group["amsgrad"] or not _allows_fusing(group):
        return False
    if overridden(optimizer, "zero_grad") or overridden(type(optimizer), "step"):
        return False
    return {type(getattr(hook, "__self__", None)) for hook in step_hooks(optimizer)} <= {Fusion}


def _allows_fusing(group: Group) -> bool:
    """Whether the user has asked for the fused kernel, or has left the choice to torch."""
    is_left_to_torch = group["fused"] is None and group["foreach"] is None
    return (group["fused"] or is_left_to_torch) and not group["differentiable"]


def _can_fuse(params: Sequence[Tensor], grads: Sequence[Tensor], states: Sequence[State]) -> bool:
    """Whether the kernel would read and write these tensors as Adam's plain code does."""
    if len(set(map(id, params))) < len(params):
        return False  # a parameter that is listed twice takes two steps, one after the other
    return all(map(_fits_the_kernel, params, grads, states))


def _fits_the_kernel(param: Tensor, grad: Tensor, state: State) -> bool:
    if grad.is_sparse or not (param.is_floating_point() and has_fused_adam(param.device)):
        return False
    is_contiguous = all(tensor.is_contiguous() for tensor in (param, grad, *state.values()))
    return is_contiguous and _form(state.get("exp_avg", param)) == _form(param)
