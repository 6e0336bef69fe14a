"""The record of one call: its tensor operations, by the memory that each reads and writes.

Views make no steps, since each tensor is noted as a window on its memory. ``recorder`` fills a
record while the call runs, and ``tape`` turns it into something to replay.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from inspect import currentframe
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchrl_ext.common.origins import PYTHON, TORCH, package_of
from torchrl_ext.host.operators import READ_SCALAR, Named, Operator, aten
from torchrl_ext.trace.nested import as_sequence, map_nested
from torchrl_ext.trace.trial import Snapshot

OptionalTensors = Sequence[Tensor | None]

GUARDS = (READ_SCALAR, aten.equal.default)
"""The operators through which Python reads a tensor to branch on it."""

MAX_BYTES = 2**28  # a call this large is all arithmetic, and recording it would only cost memory

_LIBRARIES = TORCH | PYTHON | {"numpy"}


class Untraceable(Exception):
    """The call cannot be repeated from its tensor operations. The message says why."""


class TensorRef:
    """A tensor as it was at one moment: a window on some memory.

    Attributes:
        memory: Identifies its storage, which it keeps alive.
        window: Its offset, shape and strides.

    Raises:
        Untraceable: If the tensor is no such window.
    """

    def __init__(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_complex():
            raise Untraceable("it uses a sparse, nested or complex tensor")
        self.storage, self.dtype = tensor.untyped_storage(), tensor.dtype
        self.memory = id(self.storage)
        self.window = tensor.storage_offset(), tensor.shape, tensor.stride()

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        """A tensor with the same window on ``storage``."""
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, *self.window)

    def as_recorded(self) -> Tensor:
        """A tensor on the recorded call's own memory."""
        return self.on(self.storage)


def memory_of(refs: Iterable[TensorRef]) -> set[int]:
    """The memory beneath some tensors."""
    return {ref.memory for ref in refs}


@dataclass(frozen=True)
class PythonFallback:
    """Takes the place of an operator. It draws no random numbers, and changes no argument."""

    function: Callable[..., OptionalTensors]
    tags: tuple[()] = ()

    def __call__(self, *args: Tensor | None) -> OptionalTensors:
        return self.function(*args)


def draws(op: Operator | PythonFallback) -> bool:
    """Whether it draws random numbers."""
    return torch.Tag.nondeterministic_seeded in op.tags


class Operation(NamedTuple):
    """One recorded step. Its arguments have a ``TensorRef`` in place of each tensor."""

    op: Operator | PythonFallback
    args: list[object]
    kwargs: Named
    reads: list[TensorRef]
    """All tensors among its arguments."""
    changes: list[TensorRef]
    """Those that it writes in place."""
    results: list[TensorRef | None]
    """None for a result that is no new tensor."""
    made: list[TensorRef]
    """The other results."""
    before: Snapshot
    """What it overwrote."""
    is_grad_enabled: bool

    @property
    def writes(self) -> list[TensorRef]:
        return self.changes + self.made


class Uses:
    """The tensors that some steps read, make and change in place."""

    def __init__(self, steps: Iterable[Operation]) -> None:
        self.reads: list[TensorRef] = []
        self.made: list[TensorRef] = []
        self.changes: list[TensorRef] = []
        for step in steps:
            self.reads += step.reads
            self.made += step.made
            self.changes += step.changes


class Record:
    """What a call has done so far, or why it cannot be repeated.

    Args:
        caller: The frame that makes the call. Messages name only code that runs within it.

    Attributes:
        problem: The first reason why the call cannot be repeated, if there is one.
        guards: What each guard gave.
        places: For each guard, where the code is that it comes from.
        differentiated: The tensors that need gradients and that the call did not make, by memory.
        only_validating: While this is set, a read of a tensor is no guard.
    """

    def __init__(self, caller: FrameType | None) -> None:
        self.caller = caller
        self.problem: str | None = None
        self.steps: list[Operation] = []
        self.guards: list[object] = []
        self.places: list[str] = []
        self.differentiated: dict[int, Tensor] = {}
        self.only_validating = False
        self._made: set[int] = set()
        self._bytes = 0

    def refuse(self, problem: str, advice: str = "") -> None:
        """Note the first reason why the call cannot be repeated, and where in the code it is."""
        self.problem = self.problem or f"{problem}{self._place()}. {advice}".rstrip(". ")
        self.steps = []

    def add_guard(self, value: object) -> None:
        """Note what one of ``GUARDS`` has given. The operation itself is added like any other."""
        self.guards.append(value)
        self.places.append(self._place())

    def add(
        self,
        op: Operator | PythonFallback,
        args: Sequence[object],
        kwargs: Named,
        result: object,
        changed: Sequence[Tensor] = (),
        before: Snapshot = Snapshot(()),  # noqa: B008  (it holds nothing)
    ) -> None:
        """Note an operation that has run, unless it only made a view.

        Args:
            op: The operator.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
            result: What it returned.
            changed: The tensors that it wrote in place.
            before: What those held before.
        """
        reads: list[TensorRef] = []

        def read(tensor: Tensor) -> TensorRef:
            ref = TensorRef(tensor)
            reads.append(ref)
            if tensor.requires_grad and ref.memory not in self._made:
                self.differentiated.setdefault(ref.memory, tensor)
            return ref

        try:
            arg_refs, kwarg_refs = map_nested(Tensor, read, [args, kwargs])
            changes = map_nested(Tensor, TensorRef, changed)
            returned = [_ref_if_a_tensor(value) for value in as_sequence(result)]
        except Untraceable as problem:
            self.refuse(str(problem))
            return
        old = memory_of(reads)
        made = [ref for ref in returned if ref and ref.memory not in old]
        is_mere_view = any(returned) and not (made or changes)
        if is_mere_view:
            return
        results = [ref if ref in made else None for ref in returned]
        grad_mode = torch.is_grad_enabled()
        self.steps.append(
            Operation(op, arg_refs, kwarg_refs, reads, changes, results, made, before, grad_mode)
        )
        self._made |= memory_of(made)
        self._bytes += before.bytes + sum(ref.storage.nbytes() for ref in made)
        if self._bytes > MAX_BYTES:
            self.refuse("it is too large to gain from a trace")

    def _place(self) -> str:
        """Say which function of the user's, or which torch module, is running within the call."""
        for frame, _ in walk_stack(currentframe()):
            if frame is self.caller:
                break
            owner, name = frame.f_locals.get("self"), frame.f_code.co_name
            package = package_of(frame.f_globals.get("__name__"))
            if isinstance(owner, nn.Module) or package not in _LIBRARIES:
                return f" in {name}" if owner is None else f" in {type(owner).__name__}.{name}"
        return ""


def _ref_if_a_tensor(value: object) -> TensorRef | None:
    return TensorRef(value) if isinstance(value, Tensor) else None
