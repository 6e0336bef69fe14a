"""Record the tensor operations of one call, by the memory that each reads and writes.

Unlike ``make_fx``, this accepts code that branches on a tensor. The value that decided the branch
becomes a guard, and a replay counts only if all its guards come out the same. Views make no steps:
each tensor is noted as a window on its memory. ``tape`` turns the record into something to replay.
"""

from collections.abc import Callable, Iterable, Sequence
from inspect import currentframe
from numbers import Number
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrl_ext.common.origins import PYTHON, TORCH, package_of
from torchrl_ext.host.operators import (
    READ_SCALAR,
    READ_THE_FORM,
    DispatchMode,
    Named,
    NoFunctionMode,
    Operator,
    aten,
    composite_kernel,
    loop_kernel,
    written_arguments,
)
from torchrl_ext.trace.escapes import Escapes
from torchrl_ext.trace.fallbacks import Bridge, Differentiable, OptionalTensors, PythonFallback
from torchrl_ext.trace.nested import map_nested
from torchrl_ext.trace.trial import Snapshot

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


class Operation(NamedTuple):
    """One recorded step. Its arguments have a ``TensorRef`` in place of each tensor."""

    op: Operator | PythonFallback
    args: list[object]
    kwargs: Named
    reads: list[TensorRef]
    changes: list[TensorRef]
    """The tensors that it writes in place."""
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


class Recorder(DispatchMode):
    """Notes what runs inside its ``with`` block, and never disturbs it.

    Attributes:
        problem: The first reason why the call cannot be repeated, if there is one.
        guards: What each guard gave.
        places: For each guard, where the code is that it comes from.
        differentiated: The tensors that need gradients and that the call did not make, by memory.
        paused: While this is set, operations run off the record.
        only_checking: While this is set, a read of a tensor only validates it, and is no guard.
    """

    supports_higher_order_operators = True  # or torch raises at the first, such as torch.cond

    def __init__(self) -> None:
        super().__init__()
        self.problem: str | None = None
        self.steps: list[Operation] = []
        self.guards: list[object] = []
        self.places: list[str] = []
        self.differentiated: dict[int, Tensor] = {}
        self.paused = self.only_checking = False
        self._caller: FrameType | None = None
        self._made: set[int] = set()
        self._bytes = 0
        self._escapes = Escapes(self)

    def __enter__(self) -> "Recorder":
        self._caller = getattr(currentframe(), "f_back", None)
        self._escapes.__enter__()
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._escapes.__exit__(*error)
        self._caller = None

    def refuse(self, problem: str, advice: str = "") -> None:
        """Note the first reason why the call cannot be repeated, and where in the code it is."""
        self.problem = self.problem or f"{problem}{self._place()}. {advice}".rstrip(". ")
        self.steps = []

    def as_one_step(self, function: Callable[..., list[Tensor]], *inputs: Tensor) -> list[Tensor]:
        """Return ``function(*inputs)``. A replay calls it again, and its backward pass too."""
        requires_grad = [tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs]
        part = Differentiable(function, requires_grad)
        return list(Bridge.apply(self._run_fallback, part, *inputs))

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Sequence[object] = (), kwargs: Named | None = None
    ) -> object:
        with NoFunctionMode():  # which a backward pass leaves on
            kernel, kwargs = composite_kernel(op) or loop_kernel(op, args), kwargs or {}
            if self.paused or (self.problem and isinstance(op, Operator)):
                return op(*args, **kwargs)
            if kernel is None:
                return self._run(op, args, kwargs)
            # Its parts may be a guard, write to memory that it does not declare, or be compiled.
            super().__enter__()
            try:
                return kernel(*args, **kwargs)
            finally:
                super().__exit__(None, None, None)

    def _run(self, op: Operator, args: Sequence[object], kwargs: Named) -> object:
        overwritten = written_arguments(op, args, kwargs)
        before = Snapshot(tensor for tensor in overwritten if _is_dense(tensor))
        result = op(*args, **kwargs)
        try:
            if not isinstance(op, Operator):
                # Torch 2.11 could not compile it under this mode, and would fail on it from now on.
                torch.compiler.reset()
                raise Untraceable(f"it calls torch's control flow operator {op.name()}")
            if op is aten.lift_fresh.default:  # torch.tensor(...), which later steps may write to
                self._add(aten.clone.default, [result.clone()], kwargs, result, before)
            elif self._is_a_step(op, args, kwargs, result):
                self._add(op, args, kwargs, result, before)
        except Untraceable as problem:
            self.refuse(*problem.args)
        return result

    def _run_fallback(
        self, function: Callable[..., OptionalTensors], args: OptionalTensors
    ) -> OptionalTensors:
        self.paused = True
        results = map_nested(Tensor, Tensor.clone, function(*args))
        self.paused = False
        try:
            self._add(PythonFallback(function), args, {}, results, Snapshot([]))
        except Untraceable as problem:
            self.refuse(*problem.args)
        return results

    def _is_a_step(self, op: Operator, args: Sequence[object], kwargs: Named, result: Any) -> bool:
        """Whether a replay has to repeat it. Notes a guard, and raises if it cannot be repeated."""
        if torch.Tag.inplace_view in op.tags or (op in GUARDS and self.only_checking):
            return False
        if op in GUARDS:
            self.guards.append(result)
            self.places.append(self._place())
        elif torch.Tag.dynamic_output_shape in op.tags and not _indexes_by_position(op, args):
            raise Untraceable(
                f"the shape that {op} gives depends on the data",
                "Keep all rows, and mask them with torch.where",
            )
        elif isinstance(result, Number) and op not in READ_THE_FORM:
            raise Untraceable(f"{op} takes a number out of a tensor")
        if any(isinstance(argument, torch.Generator) for argument in (*args, *kwargs.values())):
            raise Untraceable("it draws from a generator of its own", "Use torch's global one")
        return True

    def _add(
        self,
        op: Operator | PythonFallback,
        args: Sequence[object],
        kwargs: Named,
        result: object,
        before: Snapshot,
    ) -> None:
        reads: list[TensorRef] = []

        def read(tensor: Tensor) -> TensorRef:
            ref = TensorRef(tensor)
            reads.append(ref)
            if tensor.requires_grad and ref.memory not in self._made:
                self.differentiated.setdefault(ref.memory, tensor)
            return ref

        changes = [TensorRef(tensor) for tensor in written_arguments(op, args, kwargs)]
        arg_refs, kwarg_refs = map_nested(Tensor, read, [args, kwargs])
        values = result if isinstance(result, (list, tuple)) else [result]
        returned = [TensorRef(value) if isinstance(value, Tensor) else None for value in values]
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
            raise Untraceable("it is too large to gain from a trace")

    def _place(self) -> str:
        """Say which function of the user's, or which torch module, is running within the call."""
        for frame, _ in walk_stack(currentframe()):
            if frame is self._caller:
                break
            owner, name = frame.f_locals.get("self"), frame.f_code.co_name
            package = package_of(frame.f_globals.get("__name__"))
            if isinstance(owner, nn.Module) or package not in _LIBRARIES:
                return f" in {name}" if owner is None else f" in {type(owner).__name__}.{name}"
        return ""


def _is_dense(tensor: Tensor) -> bool:
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (tensor.is_nested or wraps_others)


def _indexes_by_position(op: Operator, args: Any) -> bool:
    """Indexing has a shape that depends on the data only if an index is a mask."""
    if op is not aten.index.Tensor:
        return False
    dtypes = {getattr(index, "dtype", None) for index in args[1]}
    return dtypes.isdisjoint((torch.bool, torch.uint8))
