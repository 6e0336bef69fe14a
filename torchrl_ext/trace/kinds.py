"""The kinds of values and code whose state can be watched. All others cannot.

``reachable`` consults these tables as it walks. They list what is known to be safe, so a type or a
module that nobody has thought of makes a call run eagerly, and never gives a wrong result.
"""

import collections
import decimal
import functools
import operator
import pathlib
import random
import re
import types
import weakref
from typing import Any

import numpy as np
import torch

from torchrl_ext.common.origins import PYTHON, TORCH, package_of

PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None), np.float32, np.float64})
"""Equal values of these types behave alike."""

# The recorder refuses a draw from a torch.Generator, and OUTSIDE a read through a path.
UNCHANGING = (
    *(type(...), type(NotImplemented), range, re.Pattern, decimal.Decimal, pathlib.PurePath),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(torch.Generator, np.dtype, np.number, np.bool_, np.ufunc, type(np.sum), types.CodeType),
    *(types.GenericAlias, types.UnionType, operator.itemgetter),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, type(vars(collections.namedtuple("Pair", "x y"))["x"])),
)
"""Values that never change, and refer to nothing that does."""

LIST_ITERATOR: type = type(iter([]))
SEQUENCES = (list, set, collections.deque, tuple, frozenset)
FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
    functools.partial: ("func", "args", "keywords"),
}
"""Where types that are written in C keep what they refer to, for good."""

# The types that are written in C, and whose whole state their items or FIELDS show.
_TRANSPARENT = {
    *(object, bool, int, float, complex, str, bytes, *SEQUENCES, *FIELDS),
    *(dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType),
    *(types.SimpleNamespace, torch.Size, weakref.ref),
}
CACHE: type = type(functools.cache(len))
GENERATORS: tuple[Any, ...] = (
    *(random.Random, np.random.RandomState, np.random.Generator),
    *(np.random.SeedSequence, np.random.BitGenerator, *np.random.BitGenerator.__subclasses__()),
)
"""A new one takes its seed from the system, and its draws leave no mark on the global ones."""

# These compute from their arguments. A draw from the global generators of NumPy and of `random`
# is noticed while a call is recorded.
LIBRARIES = TORCH | (
    {"numpy", "random", "builtins", "__future__", "annotationlib", "_py_warnings"}
    | {"abc", "argparse", "bisect", "cmath", "collections", "contextlib", "copy", "dataclasses"}
    | {"enum", "fractions", "functools", "heapq", "inspect", "itertools", "math", "numbers"}
    | {"operator", "re", "reprlib", "statistics", "string", "types", "typing", "warnings"}
    | {"weakref", "_weakrefset", "_collections_abc", "typing_extensions", "hydra", "omegaconf"}
)
LIBRARIES |= {f"_{name}" for name in LIBRARIES}  # the parts that are written in C
OUTSIDE = frozenset(
    {"open", "input", "globals", "__import__", "load", "loadtxt", "genfromtxt", "fromfile"}
    | {"read_text", "read_bytes", "exists", "is_file", "stat"}
    | {"default_rng", "SystemRandom", "manual_seed", "set_rng_state", "fork_rng"}
    | {generator.__name__ for generator in GENERATORS}
)
"""The names under which those same modules read the outside world, or make or seed a generator."""


def is_library(module: str | None) -> bool:
    """Whether the module's own code needs no watching."""
    return package_of(module) in LIBRARIES


def is_system(module: str | None) -> bool:
    """Whether it is one of Python's that keep state elsewhere, such as ``time`` and ``os``."""
    return package_of(module) in PYTHON and not is_library(module)


@functools.cache
def hides_state(cls: type) -> bool:
    """Whether an instance may hold more than its items, attributes and slots show."""
    return any(
        base not in _TRANSPARENT and (is_system(base.__module__) or _is_written_in_c(base))
        for base in cls.__mro__
    )


def slots_of(cls: type) -> list[str]:
    """The slots that ``cls`` adds to its bases'. A ``defaultdict`` keeps its factory in one."""
    if "__slots__" not in vars(cls) and cls is not collections.defaultdict:
        return []
    entries = vars(cls).items()
    return [name for name, entry in entries if isinstance(entry, types.MemberDescriptorType)]


def _is_written_in_c(cls: type) -> bool:
    c_methods = (types.WrapperDescriptorType, types.MethodDescriptorType)
    owners = {entry.__objclass__ for entry in vars(cls).values() if isinstance(entry, c_methods)}
    return cls in owners and cls.__module__ != "typing"
