"""Note every small result of a call, with the parameters and the network that it comes from."""

import contextlib
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from torchrl_ext.host.operators import DispatchMode, Operator
from torchrl_ext.loop_check.stages import applies_if
from torchrl_ext.rules.objects import shapes, storage_address

_LARGEST = 2**16  # numbers in a result that is kept
_LAYERS = re.compile(r"mm\b|convolution")


class Result(NamedTuple):
    """What one operation gave.

    Attributes:
        tensor: The result itself, with its place in the graph.
        value: Its numbers, before anything could change them in place.
        sources: The run's parameters and buffers whose copies it was computed from.
        layer: The innermost module that was running, if the operation was a network's.
    """

    op: Operator
    input_shapes: list[torch.Size]
    tensor: Tensor
    value: Tensor
    sources: frozenset[Tensor]
    layer: nn.Module | None


class Recording(DispatchMode):
    """Records the calls that are made ``during_call``. A network is a module that takes tensors.

    Args:
        copies: The copy that the call uses of each of the run's parameters and buffers.

    Attributes:
        outputs: The places in ``results`` of what the networks returned.
        first_input: What the first linear or convolutional layer was given.
        objective: What the loop would minimise.
    """

    supports_higher_order_operators = True

    def __init__(self, copies: Mapping[Tensor, Tensor]) -> None:
        super().__init__()
        self.results: list[Result] = []
        self.outputs: list[int] = []
        self.first_input: Tensor | None = None
        self.objective = torch.zeros(())
        self._running: list[nn.Module] = []
        self._thread = threading.get_ident()
        self._sources: dict[int, frozenset[Tensor]] = defaultdict(frozenset)
        for tensor, copied in copies.items():
            self._sources[storage_address(copied)] |= {tensor}
        self._weights = set(self._sources)
        self._has_used_weights, self._latest = False, 0

    @contextlib.contextmanager
    def during_call(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave),
            self,
        ):
            yield

    def changes(self, other: "Recording", size: int) -> dict[int, Tensor]:
        """By their place, how the results with ``size`` rows differ, as ``[size, features]``."""
        applies_if(len(self.results) == len(other.results))  # else the loss has taken another path
        changes = {}
        for place, (old, new) in enumerate(zip(self.results, other.results, strict=True)):
            shape = old.value.shape
            if shape.count(size) == 1 and shape.numel() and shape == new.value.shape:
                change = (new.value - old.value).nan_to_num(0, 0, 0)
                changes[place] = change.movedim(shape.index(size), 0).reshape(size, -1)
        return changes

    def _enter(self, module: nn.Module, args: tuple[object, ...]) -> None:
        takes_tensors = not any(isinstance(argument, TensorDictBase) for argument in args)
        if takes_tensors and threading.get_ident() == self._thread:
            self._has_used_weights &= bool(self._running)
            self._running.append(module)

    def _leave(self, module: nn.Module, args: tuple[object, ...], output: object) -> None:
        if self._running[-1:] == [module] and threading.get_ident() == self._thread:
            self._running.pop()
            if self._has_used_weights and not self._running:
                self.outputs.append(self._latest)

    def __torch_dispatch__(
        self,
        op: Operator,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = op(*args, **(kwargs or {}))
        inputs, name = _dense_tensors(args), str(op)
        addresses = [storage_address(tensor) for tensor in inputs]
        sources = frozenset[Tensor]().union(*map(self._sources.__getitem__, addresses))
        self._has_used_weights |= not self._weights.isdisjoint(addresses)
        if self.first_input is None and sources and _LAYERS.search(name):
            data = (tensor for tensor in inputs if not self._sources[storage_address(tensor)])
            self.first_input = next(data, torch.empty(0))
        layer = self._running[-1] if self._running else None
        for output in _dense_tensors([result]):
            self._sources[storage_address(output)] = sources
            if "empty" in name:  # or else two equal calls would differ, by what was in its memory
                output.zero_()
            if output.is_floating_point() and output.numel() <= _LARGEST:
                if "detach" not in name:  # autograd makes such a view of a result that it keeps
                    self._latest = len(self.results)
                value = output.detach().to("cpu", torch.float64, copy=True)
                self.results.append(Result(op, shapes(inputs), output, value, sources, layer))
        return result


def _dense_tensors(values: Sequence[object]) -> list[Tensor]:
    """The tensors among an operator's arguments or results, also those in a list."""
    tensors = []
    for value in values:
        if isinstance(value, list | tuple):
            tensors += _dense_tensors(value)
        elif isinstance(value, Tensor) and value.layout is torch.strided:
            tensors.append(value)
    return tensors
