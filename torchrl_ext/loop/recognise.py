"""Tell what an op is: an advantage estimator, a target update, a library's or a user's.

An op is any callable, so these look through the decorators and partials that users put around it.
"""

import inspect

from torchrl.objectives import TargetNetUpdater
from torchrl.objectives.value import ValueEstimatorBase
from torchrl.trainers import TargetNetUpdaterHook, ValueEstimatorHook

from torchrl_ext.common.origins import TORCHRL, is_library_code
from torchrl_ext.host.modules import undecorated
from torchrl_ext.host.trainers import Op


def estimator_in(function: object) -> ValueEstimatorBase | None:
    """Return the TorchRL estimator that ``function`` is or runs, if any."""
    inner = inspect.unwrap(undecorated(function))
    if isinstance(inner, ValueEstimatorHook):
        inner = inner.value_estimator
    return inner if isinstance(inner, ValueEstimatorBase) else None


def updater_of(op: Op) -> TargetNetUpdater | None:
    """Return the target updater that ``op`` steps, if that is all that it does."""
    if type(op.function).__call__ is TargetNetUpdaterHook.__call__:
        return op.function.target_params_updater
    is_step = isinstance(op.owner, TargetNetUpdater) and op.function == op.owner.step
    return op.owner if is_step else None


def is_built_in(function: object) -> bool:
    """Whether a callable is TorchRL's or this package's. A method goes by its object's class."""
    function = _unwrapped(function)
    owner = getattr(function, "__self__", None)
    code = function if owner is None else type(owner)
    return is_library_code(code, TORCHRL)


def display_name(function: object) -> str:
    """Return what a message calls a callable: ``clip_rewards``, or ``MyHook.step``."""
    function = _unwrapped(function)
    return getattr(function, "__qualname__", type(function).__name__).split("<locals>.")[-1]


def _unwrapped(function: object) -> object:
    function = undecorated(function)
    return getattr(function, "func", function)  # of a partial
