"""Notice the calls of a hand-written loop's loss, without replacing anything of the user's.

A module's own call has a hook. A plain function has none, nor has a part such as
``TD3Loss.value_loss``. But each calls a network, and is then on the stack with its arguments.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType
from typing import NamedTuple

from tensordict import TensorDictBase
from torch import nn

from torchrl_ext.host.modules import undecorated
from torchrl_ext.loop_check.record import Loss
from torchrl_ext.loop_check.rows import tensors_by_key


class LossCall(NamedTuple):
    """One call of the loss or of a part of it.

    Attributes:
        part: The same for all calls of one part.
        loss: Makes the call again, on any minibatch. None if only an optimizer's step was seen.
        minibatch: A shallow copy of what it was given, if that is a TensorDict with rows.
    """

    part: object
    loss: Loss | None
    minibatch: TensorDictBase | None

    def has_the_minibatch_of(self, other: "LossCall | None") -> bool:
        """Whether both calls were given the very same tensors."""
        if other is None or self.minibatch is None or other.minibatch is None:
            return False
        ours, theirs = tensors_by_key(self.minibatch), tensors_by_key(other.minibatch)
        return any(tensor is theirs.get(key) for key, tensor in ours.items())


class CallFinder:
    """Tells from each call of a module whether a new call of the loss has begun.

    Args:
        loss: A module, or any other callable. Each method of an object is a possible part of it.
    """

    def __init__(self, loss: object) -> None:
        self._called = loss
        self._loss = loss = undecorated(loss)
        # The frame of the latest call, within which other modules may yet be called.
        self._frame: FrameType | None = None
        # Whether the loss's own hook has just fired, so that its forward is no further call.
        self._is_called_whole = False
        self._parts: dict[CodeType, Callable[..., object]] = {}
        function = getattr(loss, "func", loss)
        if inspect.isroutine(function):
            self._parts[inspect.unwrap(function).__code__] = function
            return
        for name, method in inspect.getmembers(type(loss), inspect.isfunction):
            # Not nn.Module's own, which lie between a call of the module and its forward.
            if method is not getattr(nn.Module, name, None):
                self._parts[inspect.unwrap(method).__code__] = partial(call_method, loss, name)

    def find(self, module: nn.Module, args: tuple[object, ...]) -> LossCall | None:
        """Return the call of the loss within which ``module`` is called, if it is a new one."""
        frames = self._frames()
        if module is self._called and not frames and len(args) == 1:
            self._is_called_whole = True
            return LossCall(module, partial(call_method, self._loss, "forward"), rows_of(args[0]))
        if not frames or frames[-1] is self._frame:
            return None
        self._frame = frames[-1]
        if self._is_called_whole:
            self._is_called_whole = False
            return None
        return self._call_in(self._frame)

    def see_step(self) -> list[CodeType]:
        """An optimizer steps. Return the running parts: they are updates, and no longer sought."""
        self._is_called_whole = False
        self._frame = None
        updates = [frame.f_code for frame in self._frames()]
        for code in updates:
            self._parts.pop(code, None)
        return updates

    def _frames(self) -> list[FrameType]:
        """The running parts of the loss, the outermost last."""
        owner = getattr(self._loss, "__self__", self._loss)
        return [
            frame
            for frame in callers()
            if frame.f_code in self._parts and frame.f_locals.get("self", owner) is owner
        ]

    def _call_in(self, frame: FrameType) -> LossCall | None:
        """Read a call off its frame. Its minibatch is the first argument that is a TensorDict."""
        given = inspect.getargvalues(frame)
        arguments = {name: given.locals.get(name) for name in given.args if name != "self"}
        for name, value in arguments.items():
            if isinstance(value, TensorDictBase):
                del arguments[name]
                loss = partial(call_with, self._parts[frame.f_code], name, arguments)
                return LossCall(frame.f_code, loss, rows_of(value))
        return None


def call_method(owner: object, name: str, *args: object, **kwargs: object) -> object:
    """Call a method of ``owner`` by its name.

    Unlike a bound method, this lets a ``PrivateCopy`` of ``owner`` use its own copy of the
    function.
    """
    return getattr(owner, name)(*args, **kwargs)


def call_with(
    function: Callable[..., object], name: str, others: dict[str, object], batch: TensorDictBase
) -> object:
    """Call a part of the loss as the loop did, but with ``batch`` as its argument ``name``."""
    return function(**others, **{name: batch})


def callers() -> Iterator[FrameType]:
    """Yield the frames on the stack, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def rows_of(minibatch: object) -> TensorDictBase | None:
    """Return a shallow copy, since the loss may write to it, or None if it has no rows."""
    if isinstance(minibatch, TensorDictBase) and minibatch.batch_dims:
        return minibatch.copy()
    return None
