"""Notice when anything changes that a tape has frozen: all that is not a tensor's contents."""

import operator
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
from torchrl_ext.trace.reachable import Reach
from torchrl_ext.trace.recorder import Untraceable

_END = object()
BYTES_PER_VALUE = 256  # looking at one value takes about as long as comparing this many bytes
_form = operator.attrgetter("shape", "dtype", "requires_grad")
_is_leaf = operator.attrgetter("is_leaf")


def global_modes() -> tuple[object, ...]:
    """The switches of the libraries that change which operations a call makes."""
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        default_device(),
        exploration_type(),
        recurrent_mode(),
        composite_lp_aggregate(nowarn=True),
        skip_existing(),
        graph_settings(),
    )


class PythonState:
    """All that a call of ``roots`` can read, as it is now. Raises if some cannot be watched.

    Attributes:
        tensors: Those that it can read. ``path_of`` says where a user finds one.
        trainable: Those of them that take gradients. If its code may read ``grad``, this is empty.
        cost: The work of one ``unchanged``, in bytes compared.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._reach = reach = Reach(roots)
        self.tensors, self.objects, self.path_of = reach.tensors, reach.objects, reach.path_of
        self._trained = [x for x in self.tensors if x.requires_grad and torch.is_grad_enabled()]
        self.trainable = [] if "grad" in reach.named else list(filter(_is_leaf, self._trained))
        _refuse_hooks(reach, self._trained)
        self._empty = [held for held in (*reach.attributes, *reach.containers) if not held]
        self._sized = [container for container in reach.containers if container]
        self._views = [space.values() for space in reach.attributes if space] + self._sized
        self._values, self._forms = list(self._read_values()), self._read_forms()
        self._layouts = Layouts(self.tensors)
        self._copies: dict[int, tuple[object, object]] = {}
        """TensorDicts that have taken the place of watched ones, each with the watched one."""
        self._by_path = list(self._read_by_path())
        array_bytes = sum(map(len, self._forms[-1]))  # they are copied twice, and then compared
        self.cost = BYTES_PER_VALUE * len(self._values) + 3 * array_bytes

    def unchanged(self) -> bool:
        if any(self._empty) or self._read_forms() != self._forms:
            return False
        if not self._layouts.match(self.tensors):
            return False
        if not all(map(operator.is_, self._read_values(), self._values)):
            now = list(self._read_values())
            if not all(map(_is_same, now, self._values)):
                return False
            for index, (new, old) in enumerate(zip(now, self._values, strict=True)):
                if new is not old and type(new) not in PLAIN:
                    self._copies[index] = new, self._copies.get(index, (None, old))[1]
            self._values = now
        copies_hold = all(starmap(_is_same, self._copies.values()))
        return copies_hold and not (has_global_hooks() or has_gradient_hooks(self._trained))

    def what_changed(self) -> str:
        """Slow, and only for messages."""
        return self._reach.describe(self._changed_path())

    def largest(self) -> str:
        """Name the array or the container that costs the most to watch."""
        reach = self._reach
        costs = [(array.nbytes, self.path_of(array)) for array in reach.arrays]
        costs += [(BYTES_PER_VALUE * len(items), self.path_of(items)) for items in reach.containers]
        return reach.describe(max(costs, default=(0, "its attributes"))[1])

    def _changed_path(self) -> str:
        for (path, then), (other, now) in zip(self._by_path, self._read_by_path(), strict=False):
            if path != other:  # an attribute was added or removed
                return other if other not in dict(self._by_path) else path
            if not all(_is_same(*pair) for pair in zip_longest(then, now, fillvalue=object())):
                return path
        return "the hooks of a tensor, or of all modules"

    def _read_values(self) -> Iterator[object]:
        """They end with a mark, so that one more or one less is a difference too."""
        variables, objects = [read() for read in self._reach.variables], self.objects
        return chain(*self._views, map(type, objects), map(vars, objects), variables, [_END])

    def _read_forms(self) -> tuple[list[int], list[int], list[bytes]]:
        arrays = list(map(_contents, self._reach.arrays))
        return list(map(Tensor.data_ptr, self.tensors)), list(map(len, self._sized)), arrays

    def _read_by_path(self) -> Iterator[tuple[str, Iterable[object]]]:
        reach = self._reach
        for space in reach.attributes:
            yield from ((f"{self.path_of(space)}.{name}", [entry]) for name, entry in space.items())
        readers: list[tuple[Iterable[Any], Callable[[Any], Iterable[object]]]] = [
            (reach.containers, list),
            (reach.variables, lambda read: [read()]),
            (reach.objects, lambda value: [type(value), vars(value)]),
            (reach.tensors, lambda tensor: [_layout(tensor)]),
            (reach.arrays, lambda array: [_contents(array)]),
        ]
        for group, reader in readers:
            yield from ((self.path_of(kept), reader(kept)) for kept in group)


def unwatchable(roots: Mapping[str, object]) -> str | None:
    """Say why a call of ``roots`` cannot be traced, as far as that shows without making it."""
    try:
        PythonState(roots)
    except Untraceable as problem:
        return str(problem)
    return None


def _refuse_hooks(reach: Reach, trained: list[Tensor]) -> None:
    """A library's hook on a module only computes. Any other may have to see every call."""
    for tensor in trained:
        if has_gradient_hooks([tensor]):
            path = reach.path_of(tensor)
            raise Untraceable(f"a hook on the gradient of {path} has to see every call")
    if has_global_hooks():
        raise Untraceable("a hook on all modules has to see every call")
    for module in reach.objects:
        path = reach.path_of(module)
        for hook in module_hooks(module):
            if not (is_stock_function(hook) or is_stock_function(type(hook).__call__)):
                raise Untraceable(f"a hook on a module, {path}, has to see every call")


def _layout(tensor: Tensor) -> str:
    """The same for as long as the tensor reads the same memory in the same way."""
    return str((tensor.data_ptr(), tensor.stride(), _form(tensor)))


def _contents(array: np.ndarray) -> bytes:
    return f"{array.shape}{array.dtype.str}".encode() + array.tobytes()


def _is_same(now: object, saved: object) -> bool:
    """Swapping weights into a module and out again can leave a copy of their TensorDict."""
    if now is saved or type(now) is not type(saved):
        return now is saved
    new, old = entries_of(now), entries_of(saved)
    if new is None or old is None:
        return type(now) in PLAIN and bool(now == saved)
    return list(new) == list(old) and all(map(_is_same, new.values(), old.values()))
