"""Run a policy and leave no trace: not in its statistics, and not in the random state.

Checks and collectors call a user's networks to see what they do. With these two context managers
around such a call, a seeded run is the same with them as without.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import ReplayBuffer, TensorSpec

from torchrl_ext.common.devices import CPU, random_state
from torchrl_ext.common.origins import TORCH, TORCHRL, is_library_code

# What every module has: its hooks, submodules and parameters. Its buffers are looked at.
_MACHINERY = frozenset(vars(nn.Module())) - {"_buffers"}
_PLAIN = frozenset({bool, int, float, str, tuple, type(None)})
_NOT_HELPERS = (nn.Module, type, TensorSpec, ReplayBuffer)
# Python's other classes, such as SimpleNamespace, may well hold a policy's state.
_LIBRARIES = (TORCH - TORCHRL) | {"builtins", "functools"}
# Enough for a list in a helper object, and it keeps the walk short and free of cycles.
_MAX_DEPTH = 2


@contextlib.contextmanager
def same_random_state(module: nn.Module) -> Iterator[None]:
    """Put back the generators of Python, NumPy, torch and the module's accelerators."""
    devices = {CPU, *(param.device for param in module.parameters() if not param.is_meta)}
    python, numpy, put_back = random.getstate(), np.random.get_state(), random_state(devices)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        put_back()


class SameState:
    """Puts back what a forward pass can change in a module.

    That is its buffers, frozen parameters and attributes, and those of the helper objects that it
    holds. A deep copy would cover more, but costs as much as several updates.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []

    def __enter__(self) -> None:
        for part in self._module.modules():
            attributes = vars(part)
            self._containers.append((attributes, attributes.copy()))
            for name, value in attributes.items():
                if type(value) not in _PLAIN and name not in _MACHINERY:
                    self._note(value, _MAX_DEPTH)
        for param in self._module.parameters():
            self._note(param, depth=0)

    def __exit__(self, *error: object) -> None:
        for container, saved in self._containers:
            # Never emptied on the way, since a collector's thread may be running the module.
            if isinstance(container, dict):
                container.update(saved)
                for added in container.keys() - saved.keys():
                    del container[added]
            else:
                container[:] = saved
        for array, saved in self._arrays:
            if not (array == saved).all():
                (array.data if isinstance(array, Tensor) else array)[...] = saved
        for generator, state in self._generators:
            generator.set_state(state)

    def _note(self, value: object, depth: int) -> None:
        """Save ``value`` if it can change in place. Look ``depth`` containers deep into it."""
        if isinstance(value, Tensor):
            if not (value.requires_grad or value.is_meta or nn.parameter.is_lazy(value)):
                self._arrays.append((value, value.clone()))
        elif isinstance(value, np.ndarray):
            self._arrays.append((value, value.copy()))
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif isinstance(value, TensorDictBase):
            for leaf in value.values(True, True):
                self._note(leaf, 0)
        elif depth:
            self._note_container(vars(value) if _is_helper(value) else value, depth)

    def _note_container(self, container: Any, depth: int) -> None:
        if type(container) in (dict, list):
            self._containers.append((container, container.copy()))
            for item in container.values() if isinstance(container, dict) else container:
                if type(item) not in _PLAIN:
                    self._note(item, depth - 1)


def _is_helper(value: object) -> bool:
    """Whether it is a plain object that may hold a policy's state, such as a running mean."""
    is_plain = not isinstance(value, _NOT_HELPERS) and hasattr(value, "__dict__")
    return is_plain and not is_library_code(type(value), _LIBRARIES)
