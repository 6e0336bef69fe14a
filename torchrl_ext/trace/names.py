"""Tell which attributes some code can read, from the names that it mentions.

A user's object may hold much that a call never reads, such as a data set or an environment.
``reachable`` leaves an attribute out only if no code that it has found could name it.
"""

import dis
import types
from collections.abc import Iterator
from typing import NamedTuple

from torchrl_ext.host.steps import NOT_IN_A_STEP

# Code that uses one of these may read any attribute.
_BY_COMPUTED_NAME = frozenset(
    {"getattr", "setattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller"}
    | {"asdict", "astuple", "getmembers"}
)


class Names(NamedTuple):
    """What a piece of code can look up: global variables, modules, and attributes of anything."""

    variables: set[str]
    imports: set[str]
    attributes: frozenset[str]


def names_in(code: types.CodeType) -> Names:
    """The names that ``code`` uses, with those of the functions that it defines."""
    names = Names(set(), set(), _strings_in(code))
    for instruction in _instructions_in(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            names.variables.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            names.imports.add(instruction.argval)
    return names


class Mentions:
    """The attributes that the code found so far mentions.

    The user's code may be handed any object. A library's code counts only for objects that it can
    be handed, since between them the libraries mention almost any name.

    Attributes:
        by_user: The attributes that the user's code mentions.
    """

    def __init__(self) -> None:
        self.by_user: set[str] = set()
        self._by_libraries: set[str] = set()
        self._exposed: set[type] = set()
        self._unread_classes: list[type] = []

    def add_library_function(self, function: types.FunctionType) -> None:
        """Count what a library's function mentions."""
        self._by_libraries |= _attributes_of(function)

    def add_library_class(self, cls: type) -> None:
        """Count what a library's class defines and mentions. That is slow, so it is put off."""
        self._unread_classes.append(cls)

    def expose(self, cls: type) -> None:
        """Note that a library's code may look into the instances of ``cls``."""
        self._exposed.update(cls.__mro__)

    def is_exposed(self, cls: type | None) -> bool:
        return cls in self._exposed

    def can_read(self, name: str, entry: object, cls: type | None) -> bool:
        """Whether the code can read ``entry``, which a user's object holds under ``name``.

        ``cls`` is that object's class, the object itself if it is a class, or None for a module.
        """
        if name.startswith("__"):  # Python calls special methods without their being named
            return isinstance(entry, types.FunctionType) or name == "__wrapped__"
        if name in self.by_user or not self.by_user.isdisjoint(_BY_COMPUTED_NAME):
            return True
        return self.is_exposed(cls) and self._is_named_by_a_library(name)

    def _is_named_by_a_library(self, name: str) -> bool:
        while self._unread_classes:
            for defined, entry in vars(self._unread_classes.pop()).items():
                self._by_libraries |= {defined, *_attributes_of(entry)}
        return name in self._by_libraries and name not in NOT_IN_A_STEP


def _instructions_in(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions_in(constant)


def _strings_in(part: object) -> frozenset[str]:
    """The names in some code. Its strings count, since ``getattr`` and ``match`` take them."""
    if isinstance(part, types.CodeType):
        return _strings_in(part.co_consts).union(part.co_names)
    if isinstance(part, tuple):
        return frozenset().union(*map(_strings_in, part))
    return frozenset([part] if isinstance(part, str) else [])


def _attributes_of(method: object) -> frozenset[str]:
    """The attributes that a method or a property names, also beneath its decorators."""
    method = getattr(method, "fget", method)
    if not isinstance(method, types.FunctionType):
        return frozenset()
    return _strings_in(method.__code__) | _attributes_of(vars(method).get("__wrapped__"))
