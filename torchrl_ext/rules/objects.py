"""Walk the objects that a loss, a policy or an op refers to.

A user's loss may be any callable, and may keep its networks in attributes, closures or globals.
The rules and the loop check find them all with this one walk. It is a search that may miss things,
unlike ``trace.reachable``, which has to account for all that a call can read or else give up.
"""

import functools
import io
import threading
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TypeGuard, cast

from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase
from torchrl.record.loggers import Logger
from torchrl.trainers import Trainer

from torchrl_ext.attach.hook import Hook
from torchrl_ext.common.networks import Kind
from torchrl_ext.common.origins import GYMNASIUM, PYTHON, TORCH, is_library_code, package_of
from torchrl_ext.common.tensors import tensors_of
from torchrl_ext.host.modules import members_of, module_hooks

_RUN_PARTS = (Trainer, BaseCollector, ReplayBuffer, EnvBase, Logger, Optimizer, LRScheduler, Hook)
_HANDLES = (types.ModuleType, io.IOBase, type(threading.Lock()), type(threading.RLock()))
# The objects of these packages are simulators, configs, loggers or handles, which have no copy.
_SERVICES = GYMNASIUM | {"hydra", "omegaconf", "ray", "tqdm", "mlflow", "tensorboardX", "wandb"}
_LIBRARIES = TORCH | PYTHON | _SERVICES | {"numpy"}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_ATOMS = (Tensor, type, int, float, str)

_MAX_OBJECTS = 20_000  # keeps a walk short. Networks are near the root, and so are found first.
_MAX_ITEMS = 2_000  # a longer list is a data set or a history, and holds no part of the trainer


def reachable(root: object) -> Iterator[tuple[str, object]]:
    """Yield ``(path, object)`` for ``root`` and all that it refers to, breadth first.

    An object comes once for each reference to it. The walk yields what :func:`is_shared`, such as
    a trainer, and does not go into it.
    """
    queue = deque([("", root)])
    visited: dict[int, object] = {}  # holds on to the objects, so that no id is used again
    while queue and len(visited) < _MAX_OBJECTS:
        path, value = queue.popleft()
        yield path.lstrip("."), value
        if id(value) in visited or isinstance(value, _ATOMS) or is_shared(value):
            continue
        visited[id(value)] = value
        queue.extend((f"{path}.{name}", child) for name, child in _references(value))


def objects_in(root: object, *kinds: type[Kind]) -> list[Kind]:
    """Return each object of these ``kinds`` that ``root`` refers to, once, the nearest first."""
    found = {id(value): value for _, value in reachable(root) if issubclass(type(value), kinds)}
    return cast("list[Kind]", list(found.values()))


def _references(value: object) -> Iterator[tuple[object, object]]:
    """Yield what ``value`` refers to directly, each with its attribute name, key or index."""
    if isinstance(value, TensorDictBase):
        yield from tensors_of(value).items()
    elif isinstance(value, nn.Module):
        for members in members_of(value):
            yield from members.items()
        yield from (item for item in vars(value).items() if item[0] not in _MODULE_INTERNALS)
        yield "hooks", module_hooks(value)
    elif is_user_function(value):
        yield from variables_of(value).items()
    elif isinstance(value, types.MethodType):
        yield from {"self": value.__self__, "method": value.__func__}.items()
    elif isinstance(value, functools.partial):
        yield from {"function": value.func, "args": value.args, **value.keywords}.items()
    elif isinstance(value, dict):
        yield from islice(value.items(), _MAX_ITEMS)
    elif isinstance(value, (list, tuple)):
        yield from islice(enumerate(value), _MAX_ITEMS)
    elif not isinstance(value, types.FunctionType):
        yield from getattr(value, "__dict__", {}).items()
    # The methods of a user's class may use globals.
    yield from (item for item in vars(type(value)).items() if is_user_function(item[1]))


def is_user_function(value: object) -> TypeGuard[types.FunctionType]:
    """Return whether ``value`` is a Python function that no library defines."""
    return (
        isinstance(value, types.FunctionType)
        and package_of(value.__globals__.get("__name__")) not in _LIBRARIES
    )


def is_shared(value: object) -> bool:
    """Return whether ``value`` belongs to the whole run, and not to whatever refers to it."""
    cls = type(value)  # isinstance would ask a closed environment for an attribute
    return issubclass(cls, _RUN_PARTS + _HANDLES) or is_library_code(cls, _SERVICES)


def names_looked_up(root: object) -> set[str]:
    """Return the globals and attributes that the user's code in ``root`` can look up.

    Code cannot use an attribute that it does not name, short of ``getattr``. That it names one
    does not show what it does with it.
    """
    functions = filter(is_user_function, objects_in(root, types.FunctionType))
    return {name for function in functions for name in _names_in_code(function.__code__)}


def _names_in_code(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # an inner function or a comprehension
            names |= _names_in_code(constant)
    return names


def variables_of(function: types.FunctionType) -> dict[str, object]:
    """Return the globals and closure variables of ``function`` by name, and its ``__defaults__``.

    ``inspect.getclosurevars`` misses the globals of inner functions, and raises on an unset cell.
    """
    global_names = sorted(_names_in_code(function.__code__) & function.__globals__.keys())
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    variables = {name: function.__globals__[name] for name in global_names}
    variables |= {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    return variables | {"__defaults__": function.__defaults__}
