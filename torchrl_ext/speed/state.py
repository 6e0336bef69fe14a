"""Notice when anything changes that a tape has frozen: all that is not a tensor's contents."""

from __future__ import annotations

import functools
import itertools
import operator
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext import _host
from torchrl_ext.speed.recorder import Untraceable

_LIBRARIES = {"torch", "torchrl", "tensordict", "torchrl_ext", "numpy", *sys.stdlib_module_names}
_PLAIN = (bool, int, float, str, bytes, type(None))
_LIMIT = 100_000  # values; beyond that, looking would cost more than a tape saves


class PythonState:
    """The attributes of a module and its parts, and all that the user's code in it can name."""

    def __init__(self, module: nn.Module) -> None:
        self._views: list[Any] = []
        self._cells: list[Any] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._seen: dict[int, Any] = {}
        self._tensors: list[Tensor] = []
        self._empty: list[Any] = []
        self._walk(module)
        if any(_is_own(hook) for hook in _host.hooks_in(self._seen.values())):
            raise Untraceable("a hook on a module or a weight has to see every call")
        self._saved = list(self._values())
        self._layout = self._tensor_layout()

    def unchanged(self) -> bool:
        now = list(self._values())
        if (
            any(self._empty)
            or len(now) != len(self._saved)
            or self._tensor_layout() != self._layout
        ):
            return False
        if not all(map(operator.is_, now, self._saved)):
            if not all(map(_is_same, now, self._saved)):
                return False
            self._saved = now
        return all(np.array_equal(*pair) for pair in self._arrays)

    def _values(self) -> Iterator[Any]:
        cells = (cell.cell_contents for cell in self._cells)
        return itertools.chain(itertools.chain.from_iterable(self._views), cells)

    def _tensor_layout(self) -> list[tuple[int, bool]]:
        return [(each.data_ptr(), each.requires_grad) for each in self._tensors]

    def _walk(self, value: Any) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self._seen) > _LIMIT:
            raise Untraceable("its code can reach too much data to watch for changes")
        for part in self._parts(value):
            self._walk(part)

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, Tensor):
            if value.layout is torch.strided and not nn.parameter.is_lazy(value):
                self._tensors.append(value)
        elif isinstance(value, np.ndarray):
            self._arrays.append((value, value.copy()))
        elif isinstance(value, (np.random.Generator, np.random.RandomState, random.Random)):
            raise Untraceable("it holds a random generator that is not torch's")
        elif isinstance(value, (dict, list, set)) and not value:
            self._empty.append(value)
        elif isinstance(value, (dict, list, set)):
            self._views.append(view := value.values() if isinstance(value, dict) else value)
            return list(view)
        elif isinstance(value, tuple):
            return list(value)
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            return [value.__func__, getattr(value, "__self__", None)]
        elif isinstance(value, property):
            return [value.fget]
        elif isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        elif isinstance(value, types.FunctionType):
            return self._named_by(value) if _is_own(value) else []
        elif isinstance(value, type):
            own = [vars(cls).values() for cls in value.__mro__ if _is_own(cls)]
            self._views += own
            return list(itertools.chain.from_iterable(own))
        elif isinstance(value, TensorDictBase):
            return [_host.entries_of(value)]
        elif hasattr(value, "__dict__") and not isinstance(value, types.ModuleType):
            return [vars(value), type(value)]
        return []

    def _named_by(self, function: Any) -> list[Any]:
        """The function's closure and globals, and the attributes it names of the user's modules."""
        names = _names_in(function.__code__)
        spaces = [function.__globals__]
        found = [getattr(function, "__wrapped__", None), function.__defaults__]
        for space in spaces:
            used = _Entries(space, [name for name in names if name in space])
            self._views += [used] if list(used) else []
            found += used
            modules = [each for each in used if isinstance(each, types.ModuleType)]
            own = [vars(each) for each in modules if each.__name__.split(".")[0] not in _LIBRARIES]
            spaces += [each for each in own if all(each is not known for known in spaces)]
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        self._cells += cells
        return found + [cell.cell_contents for cell in cells]


class _Entries:
    """A live view of some of a dictionary's values."""

    def __init__(self, space: dict[str, Any], names: list[str]) -> None:
        self._space, self._names = space, names

    def __iter__(self) -> Iterator[Any]:
        return map(self._space.get, self._names)


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*inner)


def _is_own(code: Any) -> bool:
    code = getattr(code, "func", getattr(code, "hook", code))
    return str(getattr(code, "__module__", "")).split(".")[0] not in _LIBRARIES


def _is_same(now: Any, saved: Any) -> bool:
    return now is saved or (type(now) is type(saved) and isinstance(now, _PLAIN) and now == saved)
