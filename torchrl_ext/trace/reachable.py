"""Find all the Python state that a call of a module can read, or refuse what cannot be watched."""

import operator
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torchrl.envs import Transform, VecNorm

from torchrl_ext.common.origins import is_library_code, package_of
from torchrl_ext.host.attributes import ENVIRONMENT, interpolation_in, unread_attributes
from torchrl_ext.host.modules import is_compiled, members_of
from torchrl_ext.host.steps import NOT_IN_A_STEP, only_computes
from torchrl_ext.host.tensordicts import entries_of
from torchrl_ext.trace import kinds
from torchrl_ext.trace.recorder import Untraceable

Parts = Iterator[tuple[str, object]]
"""Values, each with the path by which a user would find it."""

Kept = TypeVar("Kept")

_LIMIT = 100_000  # values; beyond that, looking would cost more than a tape saves
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
_NOT_IN_A_CALL = _CONSTRUCTORS | {"__repr__", "__del__", "__init_subclass__", "_abc_impl"}
_NOT_IN_A_CALL |= {"__annotate__", "__annotate_func__"}  # lazy annotations, from Python 3.14 on
_BY_COMPUTED_NAME = frozenset(
    {"getattr", "setattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller"}
    | {"asdict", "astuple", "getmembers"}
)
_ADVICE = {VecNorm: "Use VecNormV2 in its place"}
_USUAL_ADVICE = "Keep such state in tensors or plain attributes, and draw random numbers with torch"


class _Space(NamedTuple):
    """The entries of a user's object, class or Python module, which are followed by name."""

    path: str
    entries: Mapping[str, object]
    done: set[str]
    cls: type | None = None


class Reach:
    """Every place from which the code of ``roots`` can read, by its path.

    The attributes of a library's object are all followed. Of a user's object, class or Python
    module, only those are that some code names. So neither a data set beside the networks nor a
    method that saves to a file counts against a call.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.attributes: list[Mapping[str, object]] = []
        self.containers: list[Collection[object]] = []
        self.variables: list[Callable[[], object]] = []
        self.objects: list[object] = []
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.named: set[str] = set()
        """The attributes that the user's code names."""
        self._paths: dict[int, str] = {}
        self._seen: dict[int, object] = {}
        self._classes: dict[type, list[str]] = {}
        self._spaces: list[_Space] = []
        self._known_to_libraries: set[type] = set()
        """The classes whose instances a library's code may look into."""
        self._named_by_libraries: set[str] = set()
        self._unread: list[type] = []
        self._size, self._has_a_transform = 0, False
        for root in roots.items():  # in turn, so that a value is named after the first that has it
            self._walk(deque([root]))
        if self._has_a_transform and self.named & ENVIRONMENT:
            raise Untraceable("your code uses a transform's environment, which is not watched")

    def path_of(self, kept: object) -> str:
        """Where a user finds a member of one of the lists above."""
        return self._paths[id(kept)]

    def _keep(self, group: list[Kept], path: str, value: Kept) -> None:
        group.append(value)
        self._paths.setdefault(id(value), path)

    def describe(self, path: str) -> str:
        """Add the class of the object that holds it, since a path may have only numbers."""
        owner = self._owner(path)
        return f"{path} (in {owner.__name__})" if owner else path

    def _owner(self, path: str) -> type | None:
        """The class of the innermost torch module or object of the user's on the way to it."""
        for value in reversed(self.objects):
            is_familiar = isinstance(value, nn.Module) or _is_own(type(value))
            if path.startswith(f"{self.path_of(value)}.") and is_familiar:
                return type(value)
        return None

    def _unwatchable(self, path: str, what: str) -> Untraceable:
        owner = self._owner(path)
        whose = f". It belongs to a {owner.__name__}" if owner else ""
        advice = _ADVICE.get(owner, _USUAL_ADVICE)
        return Untraceable(
            f"{path} is {what}, which cannot be watched for changes{whose}. {advice}"
        )

    def _walk(self, queue: deque[tuple[str, object]]) -> None:
        while queue:
            path, value = queue.popleft()
            if type(value) not in kinds.PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                queue.extend(self._parts(path, value))
            self._size += 1
            if self._size + len(queue) > _LIMIT:
                raise self._unwatchable(path, "part of too much data")
            if not queue:
                queue.extend(self._named_entries())

    def _parts(self, path: str, value: object) -> Parts:
        if is_compiled(value):
            raise Untraceable(f"{path} is compiled with torch.compile")
        if isinstance(value, type):
            if issubclass(value, kinds.GENERATORS):
                raise self._unwatchable(path, "a class of random generators")
            self._known_to_libraries.update(value.__mro__)  # its instances may go anywhere
            yield from self._class(value)
            for base in (each for each in value.__mro__ if _is_own(each)):
                yield from _some(base.__name__, vars(base), _CONSTRUCTORS)
        elif isinstance(value, types.ModuleType):
            self._module(path, value)
        elif isinstance(value, types.FunctionType):
            yield from self._function(path, value)
        elif isinstance(value, types.BuiltinFunctionType):
            yield from self._builtin(path, value)
        elif type(value) in (np.ndarray, np.memmap) and isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                raise self._unwatchable(path, "an array of objects")
            self._keep(self.arrays, path, value)
            self._size += value.size // 16
        elif isinstance(value, Tensor):
            if _is_own(type(value)):
                raise self._unwatchable(path, f"a {type(value).__name__}")
            if value.layout is torch.strided and not nn.parameter.is_lazy(value):
                self._keep(self.tensors, path, value)
            yield from self._attributes(path, vars(value))
        elif type(value) is kinds.LIST_ITERATOR:  # TorchRL's MLP and ConvNet keep some
            yield self._variable(path, partial(operator.length_hint, value))
            yield path, value.__reduce__()[1]
        elif (entries := entries_of(value)) is not None:
            yield from self._attributes(path, entries)
        elif isinstance(value, operator.attrgetter):
            self.named.add("attrgetter")
        elif not isinstance(value, kinds.UNCHANGING):
            yield from self._object(path, value)

    def _object(self, path: str, value: object) -> Parts:
        cls = type(value)
        if isinstance(value, Transform):
            self._has_a_transform = True
            if not only_computes(value):
                raise Untraceable(f"{path}, a {cls.__name__}, does more than compute")
        if cls not in self._classes:
            if kinds.hides_state(cls):
                what = "cache" if cls is kinds.CACHE else f"{cls.__module__}.{cls.__name__}"
                raise self._unwatchable(path, f"a {what}")
            yield from self._class(cls)
        for name in self._classes[cls]:
            yield self._variable(f"{path}.{name}", partial(getattr, value, name, None))
        for name in (name for base in cls.__mro__ for name in kinds.FIELDS.get(base, ())):
            yield f"{path}.{name}", getattr(value, name)
        if isinstance(value, weakref.ref):
            yield path, value()
        elif isinstance(value, (dict, types.MappingProxyType)):
            self._keep(self.containers, path, value)
            if value:  # an empty one is watched for that alone, which is quicker
                self._keep(self.containers, path, value.values())
            for key, entry in value.items():
                yield from ((f"a key of {path}", key), (f"{path}[{key!r}]", entry))
        elif isinstance(value, kinds.SEQUENCES):
            if not isinstance(value, (tuple, frozenset)):
                self._keep(self.containers, path, value)
            yield from ((f"{path}[{index}]", entry) for index, entry in enumerate(value))
        if cls.__dictoffset__ and cls is not OrderedDict:
            self._keep(self.objects, path, value)
            for members in members_of(value):
                yield from self._attributes(path, members)
            yield from self._own_attributes(path, value)

    def _own_attributes(self, path: str, value: object) -> Parts:
        cls, space, unread = type(value), vars(value), unread_attributes(value)
        if cls in self._known_to_libraries:
            self._known_to_libraries.update(*map(_bases_of, space.values()))
        if not (unread or _is_own(cls)):
            yield from self._attributes(path, space)
            return
        self._keep(self.containers, path, space)  # for its keys
        if _is_own(cls):
            self._spaces.append(_Space(path, space, set(unread), cls))
            return
        for name in sorted(space.keys() - unread):
            yield self._variable(f"{path}.{name}", partial(space.get, name))
        if found := interpolation_in(value):
            if ":" in found[0]:
                raise self._unwatchable(path, f"the result of {found[0]}")
            yield f"the config of {path}", found[1]

    def _attributes(self, path: str, space: Mapping[str, object]) -> Parts:
        if id(space) not in self._seen:
            self._seen[id(space)] = space
            self._keep(self.attributes, path, space)
            yield from ((f"{path}.{name}", entry) for name, entry in space.items())

    def _variable(self, path: str, read: Callable[[], object]) -> tuple[str, object]:
        self._keep(self.variables, path, read)
        return path, read()

    def _class(self, cls: type) -> Parts:
        if cls in self._classes:
            return
        self._classes[cls] = [
            name
            for base in cls.__mro__
            if "__slots__" in vars(base) or base is defaultdict
            for name, entry in vars(base).items()
            if isinstance(entry, types.MemberDescriptorType)
        ]
        for base in cls.__mro__[1:]:
            yield from self._class(base)
        is_decorated = any(map(_is_library_function, vars(cls).values()))
        if is_decorated or not all(map(_is_own, cls.__mro__[:-1])):
            self._known_to_libraries.update(cls.__mro__)
        if _is_own(cls):
            self._keep(self.attributes, cls.__name__, vars(cls))
            self._spaces.append(_Space(cls.__name__, vars(cls), set(_NOT_IN_A_CALL), cls))
            return
        self._unread.append(cls)
        for name, entry in vars(cls).items():  # a library's method may have been patched
            patched = isinstance(entry, types.FunctionType) and not _is_from_library(entry)
            if name == "forward" or (patched and name not in _NOT_IN_A_CALL):
                found = self._variable(f"{cls.__name__}.{name}", partial(getattr, cls, name))
                yield from [found] if patched else []

    def _module(self, path: str, module: types.ModuleType) -> None:
        if kinds.is_system(module.__name__):
            raise self._unwatchable(path, f"the module {module.__name__}")
        if not kinds.is_library(module.__name__):
            self._spaces.append(_Space(module.__name__, vars(module), set()))

    def _function(self, path: str, function: types.FunctionType) -> Parts:
        home, code, name = function.__globals__, function.__code__, function.__qualname__
        if kinds.is_system(home.get("__name__")):
            raise self._unwatchable(path, f"{home['__name__']}.{name}")
        own, name = not _is_from_library(function), name.rpartition("<locals>.")[2]
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if variable != "__class__":  # which super() needs
                where = f"{name}'s {variable}" if own else path
                yield self._variable(where, partial(_contents, cell))
        if not own:  # it may be a method that a decorator has given a user's class
            self._named_by_libraries |= _attributes_of(function) - NOT_IN_A_STEP
            return
        for field in ("__code__", "__defaults__", "__kwdefaults__"):
            yield self._variable(f"{name}.{field}", partial(getattr, function, field))
        yield from self._attributes(name, vars(function))
        names = kinds.names_in(code)
        self.named |= names.attributes
        for outside in kinds.OUTSIDE & names.attributes | {"eval", "exec"} & names.variables:
            raise Untraceable(
                f"{name} uses {outside}, and what that reads cannot be watched. {_USUAL_ADVICE}"
            )
        for variable in sorted(names.variables):
            yield self._variable(f"{name}'s {variable}", partial(home.get, variable))
        for module in sorted(names.imports):
            if module not in sys.modules:
                raise self._unwatchable(f"{name}'s {module}", "a module that is yet to be imported")
            yield f"{name}'s {module}", sys.modules[package_of(module)]
            yield f"{name}'s {module}", sys.modules[module]

    def _builtin(self, path: str, function: types.BuiltinFunctionType) -> Parts:
        owner = function.__self__
        self.named.add(function.__name__)  # it may be getattr, under another name
        if function.__module__ is None and owner is not None:
            yield path, owner
        elif not kinds.is_library(function.__module__) or function.__name__ in kinds.OUTSIDE:
            raise self._unwatchable(path, f"{function.__module__}.{function.__name__}")

    def _named_entries(self) -> Parts:
        """The entries of the user's objects, classes and modules that the code so far can use."""
        while self._spaces and self._unread:
            for name, entry in vars(self._unread.pop()).items():
                self._named_by_libraries |= {name, *_attributes_of(entry)} - NOT_IN_A_STEP
        any_name = not self.named.isdisjoint(_BY_COMPUTED_NAME)
        for path, space, done, cls in self._spaces:
            for name in sorted(space.keys() - done):
                if name.startswith("__"):
                    used = isinstance(space[name], types.FunctionType) or name == "__wrapped__"
                else:
                    used = any_name or name in self.named
                    used |= cls in self._known_to_libraries and name in self._named_by_libraries
                if used:
                    done.add(name)
                    yield self._variable(f"{path}.{name}", partial(space.get, name))


def _attributes_of(method: object) -> frozenset[str]:
    method = getattr(method, "fget", method)
    if not isinstance(method, types.FunctionType):
        return frozenset()
    return kinds.attributes_in(method.__code__) | _attributes_of(vars(method).get("__wrapped__"))


def _bases_of(value: object) -> tuple[type, ...]:
    return type(value).__mro__


def _some(path: str, space: Mapping[str, object], names: Iterable[str]) -> Parts:
    return ((f"{path}.{name}", space[name]) for name in sorted(names) if name in space)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _is_own(cls: type) -> bool:
    return not is_library_code(cls, kinds.LIBRARIES)


def _is_library_function(value: object) -> bool:
    """Python's own, such as the ``__repr__`` of a dataclass, are left out."""
    return isinstance(value, types.FunctionType) and is_library_code(value)


def _is_from_library(function: types.FunctionType) -> bool:
    return kinds.is_library(function.__globals__.get("__name__"))
