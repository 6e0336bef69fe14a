"""Find all the Python state that a call of a module can read, or refuse what cannot be watched.

This walks the object graph from the module, through attributes, containers, classes, closures and
the globals that code names. It has to account for everything, so a value of an unknown kind makes
the call untraceable: ``kinds`` lists the known ones. ``names`` tells which of a user's attributes
the call can read, and ``state`` watches what is found.
"""

import operator
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torchrl.envs import Transform, VecNorm

from torchrl_ext.common.origins import is_library_code, package_of
from torchrl_ext.host.attributes import ENVIRONMENT, interpolation_in, unread_attributes
from torchrl_ext.host.modules import is_compiled, members_of
from torchrl_ext.host.steps import only_computes
from torchrl_ext.host.tensordicts import entries_of
from torchrl_ext.trace import kinds
from torchrl_ext.trace.names import Mentions, names_in
from torchrl_ext.trace.record import Untraceable

Member = TypeVar("Member")

# Beyond this many values, looking would cost more than a tape saves. So many elements of an array
# count as one value.
MAX_VALUES, ELEMENTS_PER_VALUE = 100_000, 16

_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
_NOT_IN_A_CALL = _CONSTRUCTORS | {"__repr__", "__del__", "__init_subclass__", "_abc_impl"}
_NOT_IN_A_CALL |= {"__annotate__", "__annotate_func__"}  # lazy annotations, from Python 3.14 on
_ADVICE = {VecNorm: "Use VecNormV2 in its place"}
_USUAL_ADVICE = "Keep such state in tensors or plain attributes, and draw random numbers with torch"


class _Namespace(NamedTuple):
    """The entries of a user's object, class or Python module, which are followed by name."""

    path: str
    entries: Mapping[str, object]
    done: set[str]
    """The names that have been followed, or are never to be."""
    cls: type | None = None


class ReachableState:
    """Every place from which the code of ``roots`` can read.

    The attributes of a library's object are all followed. Of a user's object, class or Python
    module, only those are that some code names. So the loss may be a method of an agent that also
    holds a data set, an environment or a step counter, and has a method that saves to a file.

    Args:
        roots: Where to start, each under the name that its paths begin with.

    Attributes:
        attributes: Mappings, such as an object's ``__dict__``, whose values it can read.
        containers: Collections whose items it can read.
        variables: For each single variable that it can read, a function that reads it.
        objects: The instances that have a ``__dict__``.
        tensors: The dense tensors.
        arrays: The NumPy arrays.
        mentions: The attributes that its code names.

    Raises:
        Untraceable: If it finds something that cannot be watched.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.attributes: list[Mapping[str, object]] = []
        self.containers: list[Collection[object]] = []
        self.variables: list[Callable[[], object]] = []
        self.objects: list[object] = []
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.mentions = Mentions()
        self._paths: dict[int, str] = {}
        self._queue: deque[tuple[str, object]] = deque()
        self._seen: dict[int, object] = {}
        self._size = 0
        self._slots: dict[type, list[str]] = {}
        """For each class that has been visited, the slots that it adds."""
        self._namespaces: list[_Namespace] = []
        for path, root in roots.items():  # in turn, so a value is named after the first that has it
            self._follow(path, root)
            self._walk()
        has_a_transform = any(isinstance(value, Transform) for value in self.objects)
        if has_a_transform and self.mentions.by_user & ENVIRONMENT:
            raise Untraceable("your code uses a transform's environment, which is not watched")

    def path_of(self, member: object) -> str:
        """Where a user finds a member of one of the lists, such as ``loss.critic.weight``."""
        return self._paths[id(member)]

    def describe(self, path: str) -> str:
        """Add the class of the object that holds it, since a path may have only numbers."""
        owner = self._owner(path)
        return f"{path} (in {owner.__name__})" if owner else path

    def _owner(self, path: str) -> type | None:
        """The class of the innermost torch module or object of the user's on the way to it."""
        for value in reversed(self.objects):
            is_familiar = isinstance(value, nn.Module) or _is_user_class(type(value))
            if is_familiar and path.startswith(f"{self.path_of(value)}."):
                return type(value)
        return None

    def _unwatchable(self, path: str, what: str) -> Untraceable:
        owner = self._owner(path)
        whose = f". It belongs to a {owner.__name__}" if owner else ""
        advice = _ADVICE.get(owner, _USUAL_ADVICE)
        return Untraceable(
            f"{path} is {what}, which cannot be watched for changes{whose}. {advice}"
        )

    def _walk(self) -> None:
        """Visit breadth first, so that each value gets its shortest path."""
        while self._queue:
            path, value = self._queue.popleft()
            if type(value) not in kinds.PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(path, value)
            if not self._queue:
                self._follow_named_entries()

    def _follow(self, path: str, value: object, size: int = 1) -> None:
        """Visit ``value`` later. It counts as ``size`` values."""
        self._queue.append((path, value))
        self._size += size
        if self._size > MAX_VALUES:
            raise self._unwatchable(path, "part of too much data")

    def _watch(self, group: list[Member], path: str, member: Member) -> None:
        """Add ``member`` to ``group``, which is one of the public lists."""
        group.append(member)
        self._paths.setdefault(id(member), path)

    def _watch_variable(self, path: str, read: Callable[[], object]) -> None:
        """Watch which value ``read`` gives, and follow that."""
        self._watch(self.variables, path, read)
        self._follow(path, read())

    def _watch_attributes(self, path: str, space: Mapping[str, object]) -> None:
        """Watch and follow all values of ``space``."""
        if id(space) not in self._seen:
            self._seen[id(space)] = space
            self._watch(self.attributes, path, space)
            for name, entry in space.items():
                self._follow(f"{path}.{name}", entry)

    def _visit(self, path: str, value: object) -> None:
        """Watch what may change in ``value``, and follow what it refers to."""
        if is_compiled(value):
            raise Untraceable(f"{path} is compiled with torch.compile")
        if isinstance(value, type):
            self._visit_class_as_value(path, value)
        elif isinstance(value, types.ModuleType):
            self._visit_module(path, value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(path, value)
        elif isinstance(value, types.BuiltinFunctionType):
            self._visit_builtin(path, value)
        elif type(value) in (np.ndarray, np.memmap):
            self._visit_array(path, cast(np.ndarray, value))
        elif isinstance(value, Tensor):
            self._visit_tensor(path, value)
        elif type(value) is kinds.LIST_ITERATOR:  # TorchRL's MLP and ConvNet keep some
            self._watch_variable(path, partial(operator.length_hint, value))
            self._follow(path, value.__reduce__()[1])
        elif (entries := entries_of(value)) is not None:
            self._watch_attributes(path, entries)
        elif isinstance(value, operator.attrgetter):
            self.mentions.by_user.add("attrgetter")
        elif not isinstance(value, kinds.UNCHANGING):
            self._visit_instance(path, value)

    def _visit_array(self, path: str, array: np.ndarray) -> None:
        if array.dtype.hasobject:
            raise self._unwatchable(path, "an array of objects")
        self._watch(self.arrays, path, array)
        self._follow(path, None, size=array.size // ELEMENTS_PER_VALUE)

    def _visit_tensor(self, path: str, tensor: Tensor) -> None:
        if _is_user_class(type(tensor)):
            raise self._unwatchable(path, f"a {type(tensor).__name__}")
        if tensor.layout is torch.strided and not nn.parameter.is_lazy(tensor):
            self._watch(self.tensors, path, tensor)
        self._watch_attributes(path, vars(tensor))

    def _visit_instance(self, path: str, value: object) -> None:
        cls: type = type(value)
        if isinstance(value, Transform) and not only_computes(value):
            raise Untraceable(f"{path}, a {cls.__name__}, does more than compute")
        if kinds.hides_state(cls):
            what = "cache" if cls is kinds.CACHE else f"{cls.__module__}.{cls.__name__}"
            raise self._unwatchable(path, f"a {what}")
        self._visit_class(cls)
        for base in cls.__mro__:
            for name in self._slots[base]:
                self._watch_variable(f"{path}.{name}", partial(getattr, value, name, None))
            for name in kinds.FIELDS.get(base, ()):
                self._follow(f"{path}.{name}", getattr(value, name))
        self._visit_items(path, value)
        # A module has a dozen OrderedDicts of hooks, and nothing gives those attributes.
        if cls.__dictoffset__ and cls is not OrderedDict:
            self._watch(self.objects, path, value)
            for members in members_of(value):
                self._watch_attributes(path, members)
            self._visit_instance_dict(path, value)

    def _visit_items(self, path: str, value: object) -> None:
        if isinstance(value, weakref.ref):
            self._follow(path, value())
        elif isinstance(value, (dict, types.MappingProxyType)):
            self._watch(self.containers, path, value)
            if value:  # an empty one is watched for that alone, which is quicker
                self._watch(self.containers, path, value.values())
            for key, entry in value.items():
                self._follow(f"a key of {path}", key)
                self._follow(f"{path}[{key!r}]", entry)
        elif isinstance(value, kinds.SEQUENCES):
            if not isinstance(value, (tuple, frozenset)):
                self._watch(self.containers, path, value)
            for index, entry in enumerate(value):
                self._follow(f"{path}[{index}]", entry)

    def _visit_instance_dict(self, path: str, value: object) -> None:
        cls, space, unread = type(value), vars(value), unread_attributes(value)
        if self.mentions.is_exposed(cls):  # and so is what it holds
            for entry in space.values():
                self.mentions.expose(type(entry))
        if _is_user_class(cls):
            self._watch(self.containers, path, space)  # for its keys
            self._namespaces.append(_Namespace(path, space, set(unread), cls))
        elif unread:
            self._watch(self.containers, path, space)
            for name in sorted(space.keys() - unread):
                self._watch_variable(f"{path}.{name}", partial(space.get, name))
            self._visit_interpolation(path, value)
        else:
            self._watch_attributes(path, space)

    def _visit_interpolation(self, path: str, value: object) -> None:
        """A part of a Hydra config such as ``${gamma}`` may read any other part."""
        if found := interpolation_in(value):
            text, config = found
            if ":" in text:  # a resolver, which may read anything
                raise self._unwatchable(path, f"the result of {text}")
            self._follow(f"the config of {path}", config)

    def _visit_class_as_value(self, path: str, cls: type) -> None:
        """Code that holds a class may make instances, and those may go anywhere."""
        if issubclass(cls, kinds.GENERATORS):
            raise self._unwatchable(path, "a class of random generators")
        self.mentions.expose(cls)
        self._visit_class(cls)
        for base in cls.__mro__:
            if _is_user_class(base):
                for name in sorted(_CONSTRUCTORS & vars(base).keys()):
                    self._follow(f"{base.__name__}.{name}", vars(base)[name])

    def _visit_class(self, cls: type) -> None:
        if cls in self._slots:
            return
        self._slots[cls] = kinds.slots_of(cls)
        for base in cls.__mro__[1:]:
            self._visit_class(base)
        is_decorated = any(map(_is_library_function, vars(cls).values()))
        is_all_the_user_s = all(map(_is_user_class, cls.__mro__[:-1]))  # the last is object
        if is_decorated or not is_all_the_user_s:
            self.mentions.expose(cls)
        if _is_user_class(cls):
            self._watch(self.attributes, cls.__name__, vars(cls))
            self._namespaces.append(_Namespace(cls.__name__, vars(cls), set(_NOT_IN_A_CALL), cls))
        else:
            self._visit_library_class(cls)

    def _visit_library_class(self, cls: type) -> None:
        """Its methods may have been patched, and its ``forward`` may be later."""
        self.mentions.add_library_class(cls)
        for name, entry in vars(cls).items():
            path = f"{cls.__name__}.{name}"
            read: Callable[[], object] = partial(getattr, cls, name)
            if _is_user_function(entry) and name not in _NOT_IN_A_CALL:
                self._watch_variable(path, read)
            elif name == "forward":
                self._watch(self.variables, path, read)

    def _visit_module(self, path: str, module: types.ModuleType) -> None:
        if kinds.is_system(module.__name__):
            raise self._unwatchable(path, f"the module {module.__name__}")
        if not kinds.is_library(module.__name__):
            self._namespaces.append(_Namespace(module.__name__, vars(module), set()))

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__")
        if kinds.is_system(module):
            raise self._unwatchable(path, f"{module}.{function.__qualname__}")
        is_user_s = _is_user_function(function)
        name = function.__qualname__.rpartition("<locals>.")[2]
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells.pop("__class__", None)  # which only super() needs
        for variable, cell in cells.items():
            where = f"{name}'s {variable}" if is_user_s else path
            self._watch_variable(where, partial(_contents, cell))
        if is_user_s:
            self._visit_user_code(name, function)
        else:  # it may be a method that a decorator has given a user's class
            self.mentions.add_library_function(function)

    def _visit_user_code(self, name: str, function: types.FunctionType) -> None:
        """Follow its defaults, and the globals and modules that it names."""
        for field in ("__code__", "__defaults__", "__kwdefaults__"):
            self._watch_variable(f"{name}.{field}", partial(getattr, function, field))
        self._watch_attributes(name, vars(function))
        names = names_in(function.__code__)
        self.mentions.by_user |= names.attributes
        if outside := (kinds.OUTSIDE & names.attributes) | ({"eval", "exec"} & names.variables):
            raise Untraceable(
                f"{name} uses {min(outside)}, and what that reads cannot be watched. "
                f"{_USUAL_ADVICE}"
            )
        for variable in sorted(names.variables):
            self._watch_variable(
                f"{name}'s {variable}", partial(function.__globals__.get, variable)
            )
        for module in sorted(names.imports):
            path = f"{name}'s {module}"
            if module not in sys.modules:
                raise self._unwatchable(path, "a module that is yet to be imported")
            self._follow(path, sys.modules[package_of(module)])
            self._follow(path, sys.modules[module])

    def _visit_builtin(self, path: str, function: types.BuiltinFunctionType) -> None:
        self.mentions.by_user.add(function.__name__)  # it may be getattr, under another name
        if function.__module__ is None and function.__self__ is not None:  # a bound method
            self._follow(path, function.__self__)
        elif not kinds.is_library(function.__module__) or function.__name__ in kinds.OUTSIDE:
            raise self._unwatchable(path, f"{function.__module__}.{function.__name__}")

    def _follow_named_entries(self) -> None:
        """Follow the entries of the user's namespaces that the code found so far can use."""
        for path, entries, done, cls in self._namespaces:
            for name in sorted(entries.keys() - done):
                if self.mentions.can_read(name, entries[name], cls):
                    done.add(name)
                    self._watch_variable(f"{path}.{name}", partial(entries.get, name))


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _is_user_class(cls: type) -> bool:
    return not is_library_code(cls, kinds.LIBRARIES)


def _is_user_function(value: object) -> bool:
    """By its globals, since ``functools.wraps`` copies ``__module__``."""
    if not isinstance(value, types.FunctionType):
        return False
    return not kinds.is_library(value.__globals__.get("__name__"))


def _is_library_function(value: object) -> bool:
    """Python's own, such as the ``__repr__`` of a dataclass, are left out."""
    return isinstance(value, types.FunctionType) and is_library_code(value)
