"""Call a policy or a transform on arrays, by replaying a trace of it.

This is the one place where the collectors meet ``trace/``.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import cast

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_ext.collect.arrays import (
    Arrays,
    Flat,
    Tensors,
    fits_an_array,
    flatten,
    to_arrays,
    to_tensordict,
)
from torchrl_ext.trace.state import unwatchable
from torchrl_ext.trace.tape import Tensors as Results
from torchrl_ext.trace.tape import as_tensor
from torchrl_ext.trace.traced import Inputs, Traced

Routing = tuple[tuple[tuple[NestedKey, int], ...], ...]
"""For each output, its keys, each with a position among the inputs and then the new tensors."""


@dataclass
class StepMonitor:
    """What the traced functions of one collector know of the code that runs between their calls.

    Attributes:
        name: The collector's, for warnings.
        eager_calls: How often code has run that might have changed Python state. While this stays
            the same, a trace need not look at that state again.
        only_tensors: Whether all steps so far have held only tensors that fit arrays.
    """

    name: str
    eager_calls: int = 0
    only_tensors: bool = True

    def flatten(self, data: TensorDictBase) -> Flat:
        """Return the leaves of what TorchRL's or a user's code has just made."""
        leaves = flatten(data)
        self.eager_calls += 1
        self.only_tensors &= all(map(fits_an_array, leaves.values()))
        return leaves

    def to_arrays(self, data: TensorDictBase) -> Arrays:
        """Like :meth:`flatten`, with the tensors as arrays."""
        return to_arrays(self.flatten(data))


class TracedFunction:
    """A function from TensorDicts to TensorDicts, which is called with flat arrays in their place.

    Where the function makes a tensor, the call returns a new array. Where it hands one on, the call
    returns the very array that it was given, so a later change in place has the same effect.

    Args:
        function: Takes some TensorDicts, and returns a sequence of them.
        module: What the function calls. Its Python state is watched for changes.
        name: What messages call the module, such as ``"policy"``.
        batch_size: That of the function's arguments.
        device: That of the function's arguments.
        monitor: The collector's.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[TensorDictBase]],
        module: object,
        name: str,
        batch_size: Sequence[int],
        device: torch.device | None,
        monitor: StepMonitor,
    ) -> None:
        self._function = function
        self._roots = {name: module}
        self._batch_size = batch_size
        self._device = device
        self._monitor = monitor
        self._traced = Traced(module, f"{monitor.name}: the {name}", name, "steps")
        self._eager_calls_seen = -1
        self._bound_results: Results | None = None

    def __call__(self, *arguments: Arrays) -> list[Arrays]:
        monitor = self._monitor
        if not (monitor.only_tensors and self._traced.active):
            return list(map(to_arrays, self._call_eagerly(arguments)))

        self._argument_count = len(arguments)
        inputs = {
            (number, key): array
            for number, argument in enumerate(arguments)
            for key, array in argument.items()
        }
        undisturbed = self._eager_calls_seen == monitor.eager_calls
        results = self._traced(self._call_on_tensors, inputs, (), undisturbed)
        self._eager_calls_seen = monitor.eager_calls
        if not monitor.only_tensors:
            return list(map(to_arrays, self._latest_outputs))

        if results is not self._bound_results:
            self._bind(results)
        arrays = [*inputs.values(), *map(np.ndarray.copy, self._new_arrays)]
        return [{key: arrays[position] for key, position in output} for output in self._routing]

    def fallback_reason(self) -> str | None:
        """Say why the function runs eagerly, or return None if it is traced."""
        with torch.no_grad():
            return self._traced.reason or unwatchable(self._roots)

    def _bind(self, results: Results) -> None:
        """A tape writes to the same tensors at every replay, so their arrays are made once."""
        self._bound_results = results
        *names, routing = results
        self._routing = cast(Routing, routing)
        self._new_arrays = [results[name].numpy(force=True) for name in names]

    def _call_eagerly(self, arguments: Sequence[Flat]) -> list[Flat]:
        given = [to_tensordict(leaves, self._batch_size, self._device) for leaves in arguments]
        self._latest_outputs = list(map(self._monitor.flatten, self._function(*given)))
        return self._latest_outputs

    def _call_on_tensors(self, inputs: Inputs) -> Results:
        """Return the tensors that the function makes, and last an empty one named by the routing.

        As a name, the routing is kept with the tape, and compared whenever the tape is checked.
        """
        arguments = [Tensors() for _ in range(self._argument_count)]
        positions: dict[int, int] = {}
        next_position = count()
        for (number, key), value in inputs.items():
            tensor = arguments[number][key] = as_tensor(value)
            positions[id(tensor)] = next(next_position)

        outputs = self._call_eagerly(arguments)
        results = Results()
        if not self._monitor.only_tensors:
            return results

        routing = []
        for number, output in enumerate(outputs):
            places = []
            for key, leaf in output.items():
                if id(leaf) not in positions:
                    positions[id(leaf)] = next(next_position)
                    results[number, key] = cast(Tensor, leaf).detach()
                places.append((key, positions[id(leaf)]))
            routing.append(tuple(places))
        results[tuple(routing)] = torch.empty(0, device="cpu")
        return results
