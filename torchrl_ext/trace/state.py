"""Notice when anything changes that a tape has frozen: all that is not a tensor's contents.

A replay skips the call's Python, so it would be wrong if that code would now do something else.
``reachable`` finds the places from which the code can read. ``PythonState`` notes what they hold,
and compares that before each replay: attributes and slots, lists, dicts, sets, deques, arrays,
Hydra configs, global and closure variables, and the address and layout of each tensor.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, starmap, zip_longest
from typing import Any

import numpy as np
import torch
from tensordict.nn import composite_lp_aggregate, skip_existing
from torch import Tensor
from torchrl.envs import exploration_type
from torchrl.modules import recurrent_mode

from torchrl_ext.common.devices import graph_settings
from torchrl_ext.common.origins import is_stock_function
from torchrl_ext.host.modules import has_global_hooks, has_gradient_hooks, module_hooks
from torchrl_ext.host.operators import Layouts, default_device
from torchrl_ext.host.tensordicts import entries_of
from torchrl_ext.trace.kinds import PLAIN
from torchrl_ext.trace.reachable import ReachableState
from torchrl_ext.trace.record import Untraceable

BYTES_PER_VALUE = 256  # looking at one value takes about as long as comparing this many bytes
PASSES_OVER_AN_ARRAY = 3  # it is copied twice, and then compared


def global_modes() -> tuple[object, ...]:
    """The switches of the libraries that change which operations a call makes."""
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        default_device(),
        exploration_type(),
        recurrent_mode(),
        composite_lp_aggregate(nowarn=True),
        skip_existing(),
        graph_settings(),
    )


class PythonState:
    """All that a call can read, as it is now.

    Args:
        roots: What the call runs, each under the name by which messages call it.

    Attributes:
        tensors: Those that it can read. ``path_of`` says where a user finds one.
        objects: The instances that it can read, such as modules.
        trainable: The parameters among the tensors. If its code may read ``grad``, this is empty.
        cost: The work of one ``unchanged``, in bytes compared.

    Raises:
        Untraceable: If some of it cannot be watched.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._found = found = ReachableState(roots)
        self.tensors, self.objects, self.path_of = found.tensors, found.objects, found.path_of
        self._differentiated = [
            tensor for tensor in self.tensors if tensor.requires_grad and torch.is_grad_enabled()
        ]
        params = [tensor for tensor in self._differentiated if tensor.is_leaf]
        self.trainable = [] if "grad" in found.mentions.by_user else params
        self._refuse_hooks()
        # Most are a module's tables of hooks. That they stay empty is the quickest thing to see.
        self._empty = [held for held in (*found.attributes, *found.containers) if not held]
        self._sized = [container for container in found.containers if container]
        self._collections = [space.values() for space in found.attributes if space] + self._sized
        """All else whose items are watched."""
        self._values = self._read_values()
        self._identities = self._values.tobytes()
        self._forms = self._read_forms()
        self._layouts = Layouts(self.tensors)
        self._copies: dict[int, tuple[object, object]] = {}
        """TensorDicts that have taken the place of watched ones, each with the watched one."""
        self._by_path = list(self._read_by_path())
        """The same again, in a form that is slow to compare but names what has changed."""
        array_bytes = sum(array.nbytes for array in found.arrays)
        self.cost = BYTES_PER_VALUE * len(self._values) + PASSES_OVER_AN_ARRAY * array_bytes

    def unchanged(self) -> bool:
        """Whether the call would still do what it did. This runs before each replay."""
        if any(self._empty) or self._read_forms() != self._forms:
            return False
        values = self._read_values()
        if values.tobytes() != self._identities and not self._accept_equal(values):
            return False
        return (
            self._layouts.match(self.tensors)
            and all(starmap(_is_same, self._copies.values()))
            and not has_global_hooks()
            and not has_gradient_hooks(self._differentiated)
        )

    def what_changed(self) -> str:
        """Name the first thing that has changed. This is slow, and only for messages."""
        return self._found.describe(self._changed_path())

    def largest(self) -> str:
        """Name the array or the container that costs the most to watch."""
        found = self._found
        costs = [(array.nbytes, self.path_of(array)) for array in found.arrays]
        costs += [(BYTES_PER_VALUE * len(items), self.path_of(items)) for items in found.containers]
        return found.describe(max(costs, default=(0, "its attributes"))[1])

    def _refuse_hooks(self) -> None:
        """A library's hook on a module only computes. Any other may have to see every call."""
        for tensor in self._differentiated:
            if has_gradient_hooks([tensor]):
                path = self.path_of(tensor)
                raise Untraceable(f"a hook on the gradient of {path} has to see every call")
        if has_global_hooks():
            raise Untraceable("a hook on all modules has to see every call")
        for module in self.objects:
            for hook in module_hooks(module):
                if not (is_stock_function(hook) or is_stock_function(type(hook).__call__)):
                    path = self.path_of(module)
                    raise Untraceable(f"a hook on a module, {path}, has to see every call")

    def _read_values(self) -> np.ndarray:
        """An array of objects. Its bytes are their addresses, so one comparison covers them all."""
        objects = self.objects
        variables = [read() for read in self._found.variables]
        values = chain(*self._collections, map(type, objects), map(vars, objects), variables)
        return np.fromiter(values, object)

    def _accept_equal(self, values: np.ndarray) -> bool:
        """Watch ``values`` from now on, if those that are other objects stand for the same."""
        if len(values) != len(self._values) or not all(map(_is_same, values, self._values)):
            return False
        for index, (new, old) in enumerate(zip(values, self._values, strict=True)):
            if new is not old and type(new) not in PLAIN:
                _, original = self._copies.get(index, (None, old))
                self._copies[index] = new, original
        self._values, self._identities = values, values.tobytes()
        return True

    def _read_forms(self) -> tuple[list[int], list[int], list[bytes]]:
        """The addresses of the tensors, the lengths of the containers, and the arrays' contents."""
        addresses = list(map(Tensor.data_ptr, self.tensors))
        return addresses, list(map(len, self._sized)), list(map(_contents, self._found.arrays))

    def _changed_path(self) -> str:
        missing = object()
        for (path, then), (other, now) in zip(self._by_path, self._read_by_path(), strict=False):
            if path != other:  # an attribute was added or removed
                return path if other in dict(self._by_path) else other
            if not all(starmap(_is_same, zip_longest(then, now, fillvalue=missing))):
                return path
        return "the hooks of a tensor, or of all modules"

    def _read_by_path(self) -> Iterator[tuple[str, Iterable[object]]]:
        """All that is watched, each with its path."""
        found = self._found
        for space in found.attributes:
            for name, entry in space.items():
                yield f"{self.path_of(space)}.{name}", [entry]
        readers: list[tuple[Iterable[Any], Callable[[Any], Iterable[object]]]] = [
            (found.containers, list),
            (found.variables, lambda read: [read()]),
            (found.objects, lambda value: [type(value), vars(value)]),
            (found.tensors, lambda tensor: [_layout(tensor)]),
            (found.arrays, lambda array: [_contents(array)]),
        ]
        for group, reader in readers:
            for member in group:
                yield self.path_of(member), reader(member)


def unwatchable(roots: Mapping[str, object]) -> str | None:
    """Say why a call of ``roots`` cannot be traced, as far as that shows without making it."""
    try:
        PythonState(roots)
    except Untraceable as problem:
        return str(problem)
    return None


def _layout(tensor: Tensor) -> str:
    """The same for as long as the tensor reads the same memory in the same way."""
    form = tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
    return f"{tensor.data_ptr()} {form}"


def _contents(array: np.ndarray) -> bytes:
    return f"{array.shape}{array.dtype.str}".encode() + array.tobytes()


def _is_same(now: object, saved: object) -> bool:
    """Whether they are one object, equal plain values, or TensorDicts of the same entries.

    Swapping parameters into a module and out again can leave a copy of their TensorDict.
    """
    if now is saved or type(now) is not type(saved):
        return now is saved
    new, old = entries_of(now), entries_of(saved)
    if new is None or old is None:
        return type(now) in PLAIN and bool(now == saved)
    return list(new) == list(old) and all(map(_is_same, new.values(), old.values()))
