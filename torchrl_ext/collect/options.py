"""The stock collector's options, as ``VectorCollector`` takes them on a Gymnasium environment.

An option is checked whenever it is assigned, so that none is ever silently ignored.
"""

import inspect
import math
import reprlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torchrl.collectors import Collector

from torchrl_ext.collect.spaces import unsupported
from torchrl_ext.common.numbers import whole_number

Kind = TypeVar("Kind")

STOCK_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(Collector.__init__).parameters.items()
    if parameter.default is not parameter.empty
}
_TAKE_ANY_VALUE = {
    "policy",
    "exploration_type",
    "postproc",
    "split_trajs",
    "pre_collect_hook",
    "post_collect_hook",
}
# The values that, like an option's default, ask for nothing that the collector does not do anyway.
_LIKE_THE_DEFAULT: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        ["device", "env_device", "policy_device", "storing_device"], ("cpu", torch.device("cpu"))
    ),
    **dict.fromkeys(
        ["auto_register_policy_transforms", "no_cuda_sync", "trust_policy", "use_buffers"],
        (True, False),
    ),
    **dict.fromkeys(["compile_policy", "cudagraph_policy"], (False,)),
    "max_frames_per_traj": (0, -1),
}


class Option:
    """An attribute whose value ``check(name, value)`` converts or refuses as it is assigned.

    It has no ``__get__``, so it is read as quickly as any other attribute.
    """

    def __init__(self, name: str, check: Callable[[str, object], object]) -> None:
        self._name = name
        self._check = check

    def __set__(self, collector: object, value: object) -> None:
        vars(collector)[self._name] = self._check(self._name, value)


def with_options(cls: type[Kind]) -> type[Kind]:
    """Have a collector's class refuse every setting that it would not follow."""
    checks: dict[str, Callable[[str, object], object]]
    checks = dict.fromkeys(STOCK_DEFAULTS.keys() - _TAKE_ANY_VALUE, _like_the_default) | {
        "frames_per_batch": whole_number,
        "total_frames": partial(_limit, unset=math.inf, minimum=1),
        "init_random_frames": partial(_limit, unset=0, minimum=0),
        "on_policy": optional_bool,
    }
    for name, check in checks.items():
        setattr(cls, name, Option(name, check))
    return cls


def _like_the_default(name: str, value: object) -> object:
    if value not in (STOCK_DEFAULTS[name], *_LIKE_THE_DEFAULT.get(name, ())):
        raise unsupported(f"{name}={reprlib.repr(value)} on a Gymnasium vector environment")
    return value


def _limit(name: str, value: object, unset: float, minimum: int) -> float:
    """TorchRL takes None and -1 for no limit, which is ``unset`` here."""
    return unset if value in (None, -1, unset) else whole_number(name, value, minimum)


def optional_bool(name: str, value: object) -> bool | None:
    """Return ``value``, or raise if the argument ``name`` is not True, False or None."""
    if not isinstance(value, bool | None):
        raise TypeError(f"{name} must be True, False or None, got {value!r}.")
    return value
