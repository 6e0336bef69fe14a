"""Log every small result of a call of the loss, with the parameters that it was computed from.

This lets experiments look inside a loss that they know nothing of. Two calls that take the same
path make the same operations, so a result is known by its index in the log. An experiment changes
one input, and :meth:`ForwardLog.changes` shows which results have moved, and by how much.
"""

import contextlib
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from torchrl_ext.common.tensors import shapes, storage_address
from torchrl_ext.host.operators import DispatchMode, Operator
from torchrl_ext.loop_check.preconditions import applies_if

_MAX_ELEMENTS = 2**16  # of a result that is kept; larger ones are a network's activations
_LAYER_OPERATORS = re.compile(r"mm\b|convolution")


class OpResult(NamedTuple):
    """What one operation gave.

    Attributes:
        tensor: The result itself, with its place in the autograd graph.
        value: Its numbers, in float64 on the CPU, before anything could change them in place.
        sources: The run's parameters and buffers whose copies it was computed from.
        layer: The innermost module that was running, if the operation was a network's.
    """

    op: Operator
    input_shapes: list[torch.Size]
    tensor: Tensor
    value: Tensor
    sources: frozenset[Tensor]
    layer: nn.Module | None


class ForwardLog(DispatchMode):
    """Logs the operations that are made within :meth:`logging`.

    A network here is a module that takes tensors and uses weights. A ``TensorDictModule`` is only
    the wrapper of one.

    Args:
        copies: The copy that the call uses of each of the run's parameters and buffers.

    Attributes:
        results: Those in floating point, in the order in which they were computed.
        outputs: The indices in ``results`` of what the outermost networks returned.
        first_input: What the first linear or convolutional layer was given.
        objective: What the loop would minimise. The probe sets it.
    """

    supports_higher_order_operators = True

    def __init__(self, copies: Mapping[Tensor, Tensor]) -> None:
        super().__init__()
        self.results: list[OpResult] = []
        self.outputs: list[int] = []
        self.first_input: Tensor | None = None
        self.objective = torch.zeros(())
        self._thread = threading.get_ident()
        self._running: list[nn.Module] = []
        self._has_used_weights = False
        self._latest_result = 0
        # By the address of a tensor's memory, so that its views have the same sources.
        self._sources: dict[int, frozenset[Tensor]] = defaultdict(frozenset)
        for tensor, copied in copies.items():
            self._sources[storage_address(copied)] |= {tensor}
        self._weight_addresses = set(self._sources)

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Log what this thread computes within the block."""
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave),
            self,
        ):
            yield

    def changes(self, other: "ForwardLog", rows: int) -> dict[int, Tensor]:
        """Return how the results of ``other`` differ from these.

        Args:
            other: The log of another call, which must have taken the same path.
            rows: The length of the batch. Results without one such dimension are left out.

        Returns:
            By each result's index, its change as ``[rows, features]``.
        """
        applies_if(len(self.results) == len(other.results))
        changes = {}
        for index, (old, new) in enumerate(zip(self.results, other.results, strict=True)):
            shape = old.value.shape
            if shape.count(rows) == 1 and shape.numel() and shape == new.value.shape:
                change = (new.value - old.value).nan_to_num(0, 0, 0)
                changes[index] = change.movedim(shape.index(rows), 0).reshape(rows, -1)
        return changes

    def sources_of(self, indices: Iterable[int]) -> set[Tensor]:
        """Return the run's tensors that any of these results was computed from."""
        return set[Tensor]().union(*(self.results[index].sources for index in indices))

    @property
    def sources(self) -> set[Tensor]:
        """The run's tensors that anything was computed from."""
        return self.sources_of(range(len(self.results)))

    def results_of(self, pattern: str) -> list[OpResult]:
        """Return the results of the operators whose name matches a regular expression."""
        return [result for result in self.results if re.search(pattern, str(result.op))]

    def _enter(self, module: nn.Module, args: tuple[object, ...]) -> None:
        takes_tensors = not any(isinstance(argument, TensorDictBase) for argument in args)
        if takes_tensors and threading.get_ident() == self._thread:
            self._has_used_weights &= bool(self._running)  # an outermost network starts afresh
            self._running.append(module)

    def _leave(self, module: nn.Module, args: tuple[object, ...], output: object) -> None:
        if self._running[-1:] == [module] and threading.get_ident() == self._thread:
            self._running.pop()
            if self._has_used_weights and not self._running:
                self.outputs.append(self._latest_result)

    def __torch_dispatch__(
        self,
        op: Operator,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = op(*args, **(kwargs or {}))
        name = str(op)
        inputs = _dense_tensors(args)
        sources = frozenset[Tensor]()
        data = []  # the inputs that no weight has touched
        for tensor in inputs:
            address = storage_address(tensor)
            sources |= self._sources[address]
            self._has_used_weights |= address in self._weight_addresses
            if not self._sources[address]:
                data.append(tensor)
        if self.first_input is None and sources and _LAYER_OPERATORS.search(name):
            self.first_input = next(iter(data), torch.empty(0))

        layer = self._running[-1] if self._running else None
        for output in _dense_tensors(result):
            self._sources[storage_address(output)] = sources
            if "empty" in name:  # or else two equal calls would differ, by what was in its memory
                output.zero_()
            if output.is_floating_point() and output.numel() <= _MAX_ELEMENTS:
                if "detach" not in name:  # autograd makes such a view of a result that it keeps
                    self._latest_result = len(self.results)
                value = output.detach().to("cpu", torch.float64, copy=True)
                self.results.append(OpResult(op, shapes(inputs), output, value, sources, layer))
        return result


def _dense_tensors(value: object) -> list[Tensor]:
    """The tensors among an operator's arguments or results, also those in a list."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _dense_tensors(item)]
    if isinstance(value, Tensor) and value.layout is torch.strided:
        return [value]
    return []
