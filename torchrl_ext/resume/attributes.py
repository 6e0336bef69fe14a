"""Save and restore the attributes in which a wrapper, a transform or a module keeps its state.

Pickling the objects themselves would not do: MuJoCo's and Atari's environments come back new.
So the program builds its objects as always, and this file puts their plain data back into them.
The form of ``Attributes`` and the names of the kinds of generator are in users' saves.
"""

import inspect
import random
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import is_dataclass
from functools import cache
from typing import NamedTuple, TypedDict, cast

import numpy as np
import torch
from torch import Tensor, nn

from torchrl_ext.common.origins import GYMNASIUM, TORCH, is_library_code, package_of
from torchrl_ext.common.saving import fill

LIBRARIES = TORCH | GYMNASIUM | {"ale_py"}
"""The packages whose simulators are harmless to replay, and whose arguments are no state."""
MAX_BYTES = 2**24  # a larger array is taken for a data set, and not for a state

_SCALARS = frozenset({bool, int, float, str, type(None)})
_CONTAINERS = frozenset({list, tuple, deque, set, dict})
_MODULE_MACHINERY = frozenset(vars(nn.Module()))  # its hooks, submodules and parameters


class _GeneratorKind(NamedTuple):
    """How to make a kind of random generator, and how to get and set its state."""

    make: Callable
    get: Callable
    set: Callable


_GENERATORS = {
    "numpy.Generator": _GeneratorKind(
        np.random.default_rng,
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
    "numpy.RandomState": _GeneratorKind(
        np.random.RandomState, np.random.RandomState.get_state, np.random.RandomState.set_state
    ),
    "random.Random": _GeneratorKind(random.Random, random.Random.getstate, random.Random.setstate),
    "torch.Generator": _GeneratorKind(
        torch.Generator, torch.Generator.get_state, torch.Generator.set_state
    ),
}
_KIND_OF = {type(kind.make()): name for name, kind in _GENERATORS.items()}


class Attributes(TypedDict):
    """An object's state, by attribute. It shares memory with the object until it is copied."""

    data: dict[str, object]
    generators: dict[str, tuple[str, object]]
    """The kind and the state of each random generator."""
    helpers: dict[str, "Attributes"]
    """The plain objects of the user's that it holds."""
    buffers: dict[str, Tensor]
    """Those of a torch module."""


def attributes_of(owner: object, names: Collection[str] = (), depth: int = 2) -> Attributes:
    """Take the numbers, arrays, containers of those and generators among ``names``, or among all.

    Strings are left out, since they name files and devices, which may differ in the resumed run.
    Objects whose class comes from the same package as a user's ``owner`` are followed, ``depth``
    levels down.
    """
    state = Attributes(data={}, generators={}, helpers={}, buffers={})
    live = vars(owner)
    for name in names or sorted(live.keys() - _MODULE_MACHINERY - argument_names(owner).keys()):
        value = live.get(name)
        if kind := _KIND_OF.get(type(value)):
            state["generators"][name] = kind, _GENERATORS[kind].get(value)
        elif _is_data(value) and not isinstance(value, str):
            state["data"][name] = value
        elif depth and _is_helper(value, owner):
            state["helpers"][name] = attributes_of(value, depth=depth - 1)
    if isinstance(owner, nn.Module):
        buffers = owner.named_buffers(recurse=False)
        state["buffers"] = {name: buffer for name, buffer in buffers if _is_data(buffer)}
    return state


def restore_attributes(owner: object, state: Attributes) -> None:
    """Give ``owner`` what :func:`attributes_of` took. What others may share is set in place."""
    live = vars(owner)
    viewed = {id(array.base) for array in live.values() if isinstance(array, np.ndarray)}
    for name, value in state["data"].items():
        old = live.get(name)
        if isinstance(old, np.ndarray) and (old.base is not None or id(old) in viewed):
            value = _written_into(old, value)
        elif isinstance(old, Tensor) and isinstance(value, Tensor):
            value = value.to(old.device)
        live[name] = value
    for name, (kind, saved) in state["generators"].items():
        live[name] = live.get(name) or _GENERATORS[kind].make()
        _GENERATORS[kind].set(live[name], saved)
    for name in state["helpers"].keys() & live.keys():
        restore_attributes(live[name], state["helpers"][name])
    if isinstance(owner, nn.Module):
        fill(dict(owner.named_buffers(recurse=False)), state["buffers"])


def argument_names(owner: object) -> dict[str, str]:
    """Map the attributes in which a library's object would keep its arguments to their names.

    They are settings. In a user's class such an attribute may as well be a state, so it has none.
    """
    cls: type = type(owner)
    return _argument_names(cls)


@cache
def _argument_names(cls: type) -> dict[str, str]:
    if not is_library_code(cls, LIBRARIES):
        return {}
    names = {}
    for base in cls.__mro__:
        for name in inspect.signature(vars(base).get("__init__", object.__init__)).parameters:
            names[name] = names[f"_{name}"] = name
    return names


def _written_into(old: np.ndarray, value: object) -> object:
    """Keep an array that shares its memory, as with a simulator's, if ``value`` fits into it."""
    if old.flags.writeable and old.shape == getattr(value, "shape", None):
        old[...] = value
        return old
    return value


def _is_data(value: object) -> bool:
    """Whether it is a number, a small array, or a built-in container of only such."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject and value.nbytes <= MAX_BYTES
    if type(value) is Tensor:  # and so no parameter, and no lazy buffer
        return not value.requires_grad and value.numel() * value.element_size() <= MAX_BYTES
    if type(value) in _CONTAINERS:
        items = value.items() if isinstance(value, dict) else cast(Collection[object], value)
        return all(map(_is_data, items))
    return type(value) in _SCALARS or isinstance(value, np.generic)


def _is_helper(value: object, owner: object) -> bool:
    """Whether it is a plain object of the user's, such as their own running mean.

    A dataclass is taken for settings. One with a base class may be anything, even their trainer.
    """
    cls = type(value)
    same_author = package_of(cls.__module__) == package_of(type(owner).__module__)
    is_plain = cls.__bases__ == (object,) and hasattr(value, "__dict__") and not is_dataclass(cls)
    return same_author and is_plain and not is_library_code(cls, LIBRARIES)
