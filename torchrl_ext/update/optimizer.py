"""Run Adam and AdamW as one fused kernel, at each step that allows it."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from torchrl_ext.common.devices import Graph, has_fused_adam, warn_of_no_graph
from torchrl_ext.common.origins import overridden
from torchrl_ext.host.operators import AdamTensors, Layouts, fused_adam, step_hooks

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
Group = dict[str, Any]
_FROZEN = "eps", "weight_decay", "decoupled_weight_decay", "maximize"
MAX_GRAPHS = 32
# Read through map(), since these checks come before every step.
_form = attrgetter("shape", "dtype", "device")
_kind = attrgetter("dtype", "device")
_MOMENTS = itemgetter("exp_avg", "exp_avg_sq", "step")
_gradient, _is_sparse = attrgetter("grad"), attrgetter("is_sparse")


class Fusion:
    """Turns ``fused`` on for the length of each ``step()``, unless the user has chosen otherwise.

    The kernel reads memory without looking at its layout, so no earlier decision will do.
    """

    def __init__(self, optimizers: Iterable[object]) -> None:
        self._lent: list[tuple[Group, list[Tensor]]] = []
        self._handles = []
        for each in {id(x): x for x in optimizers if type(x) in _ADAMS}.values():
            assert isinstance(each, Optimizer)
            self._handles.append(each.register_step_pre_hook(self._lend))
            self._handles.append(each.register_step_post_hook(self._take_back))

    def remove(self) -> None:
        self._take_back()
        for handle in self._handles:
            handle.remove()

    def _lend(self, optimizer: Optimizer, *arguments: object) -> None:
        for group in optimizer.param_groups:
            weights, states = _due(optimizer, group)
            if not group["fused"] and _allows_fusing(group) and _can_fuse(weights, states):
                _move_counts(weights, states)
                group["fused"] = True
                self._lent.append((group, weights))

    def _take_back(self, *arguments: object) -> None:
        while self._lent:
            group, weights = self._lent.pop()
            group["fused"] = None
            increment_version(weights)


class StepGraphs:
    """Captures the fused step on a GPU, once the same memory and settings have come twice.

    It is a graph of its own, since the loss's guards must be seen to hold before a weight moves.
    """

    def __init__(self, name: str) -> None:
        self._name, self.captures = name, True
        self._seen: deque[Hashable] = deque(maxlen=MAX_GRAPHS)
        self._graphs: dict[Hashable, tuple[Graph, Tensor] | None] = {}

    def step(self, tensors: AdamTensors, group: Group) -> None:
        weights = tensors.params
        settings = *map(float, group["betas"]), *map(group.get, _FROZEN), weights[0].dtype
        key = *settings, *map(Tensor.data_ptr, chain(*tensors)), *map(Tensor.numel, weights)
        if key not in self._graphs and len(self._graphs) < MAX_GRAPHS:
            if key in self._seen:
                self._graphs[key] = self._capture(tensors, group)
            self._seen.append(key)
        if captured := self._graphs.get(key):
            graph, rate = captured
            rate.fill_(group["lr"])  # so a schedule needs no new graph
            graph()
        else:
            fused_adam(tensors, group)

    def _capture(self, tensors: AdamTensors, group: Group) -> tuple[Graph, Tensor] | None:
        rate = tensors.params[0].new_zeros((), dtype=torch.float32)
        step = partial(fused_adam, tensors, group | {"lr": rate})
        try:
            return Graph(rate.device, [step]), rate
        except RuntimeError as error:
            self.captures = False
            warn_of_no_graph(f"{self._name}'s optimizer", error)
            return None


class QuickStep:
    """Does what an optimizer's ``step()`` would, if that and its ``zero_grad()`` are known.

    On a small network, most of their time is spent around the kernel. So the tensors are examined
    once, and after that only their layouts are compared with those that passed.
    """

    def __init__(self, graphs: StepGraphs) -> None:
        self._graphs, self._passed = graphs, Layouts()

    def __call__(self, optimizer: Optimizer) -> bool:
        """Return whether the step was made."""
        groups = optimizer.param_groups
        if type(optimizer) not in _ADAMS or len(groups) != 1 or not _is_plain(optimizer):
            return False
        [group] = groups
        weights, states = _due(optimizer, group)
        if group["amsgrad"] or not (weights and all(states) and _allows_fusing(group)):
            return False
        tensors = _tensors_of(weights, states)
        if not self._passed.match(list(chain(*tensors))):
            if len(set(map(_kind, weights))) != 1 or not _can_fuse(weights, states):
                return False
            _move_counts(weights, states)
            tensors = _tensors_of(weights, states)
            self._passed = Layouts(list(chain(*tensors)))
        # Any device but the CPU that can fuse has graphs.
        if not weights[0].is_cpu and self._graphs.captures:
            self._graphs.step(tensors, group)
        else:
            fused_adam(tensors, group)
        increment_version(weights)  # the kernel does not, and caches go by it
        return True


def _due(optimizer: Optimizer, group: Group) -> tuple[list[Tensor], list[Group]]:
    """The weights of a group that its next step moves, and their states."""
    weights = [weight for weight in group["params"] if weight.grad is not None]
    return weights, list(map(optimizer.state.get, weights, repeat({})))


def _tensors_of(weights: list[Tensor], states: list[Group]) -> AdamTensors:
    means, squares, steps = map(list, zip(*map(_MOMENTS, states), strict=True))
    return AdamTensors(weights, list(map(_gradient, weights)), means, squares, steps)


def _move_counts(weights: Sequence[Tensor], states: Sequence[Group]) -> None:
    """Unfused, Adam counts its steps on the CPU."""
    for weight, state in zip(weights, states, strict=True):
        if state:
            state["step"] = state["step"].to(weight.device, torch.float32)


def _is_plain(optimizer: Optimizer) -> bool:
    if overridden(optimizer, "zero_grad") or overridden(type(optimizer), "step"):
        return False
    hooks = step_hooks(optimizer)
    return all(isinstance(getattr(hook, "__self__", None), Fusion) for hook in hooks)


def _allows_fusing(group: Group) -> bool:
    left_to_torch = group["fused"] is None and group["foreach"] is None
    return (group["fused"] or left_to_torch) and not group["differentiable"]


def _can_fuse(weights: Sequence[Tensor], states: Sequence[Group]) -> bool:
    # A weight that is listed twice takes two steps, one after the other.
    if len(set(map(id, weights))) < len(weights):
        return False
    gradients = list(map(_gradient, weights))
    means = [state.get("exp_avg", weight) for weight, state in zip(weights, states, strict=True)]
    forms = list(map(_form, weights))
    kinds = {each[1:] for each in forms}
    return (
        forms == list(map(_form, means))
        and all(dtype.is_floating_point and has_fused_adam(device) for dtype, device in kinds)
        and not any(map(_is_sparse, gradients))
        and all(map(Tensor.is_contiguous, chain(weights, gradients, *map(dict.values, states))))
    )
