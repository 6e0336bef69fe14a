"""Fill a ``Record`` with the operations that reach torch's dispatcher during a call.

Unlike ``make_fx``, this accepts code that branches on a tensor. The value that decided the branch
becomes a guard, and a replay counts only if all its guards come out the same. A call that cannot be
repeated still runs to its end, undisturbed, and its record says why.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Number
from types import FrameType
from typing import cast

import torch
from torch import Tensor

from torchrl_ext.host.operators import (
    READ_THE_FORM,
    DispatchMode,
    Named,
    NoDispatchMode,
    NoFunctionMode,
    Operator,
    aten,
    composite_kernel,
    loop_kernel,
    written_arguments,
)
from torchrl_ext.trace.escapes import Escapes
from torchrl_ext.trace.nested import tensors_in
from torchrl_ext.trace.record import GUARDS, Record
from torchrl_ext.trace.trial import Snapshot


@contextmanager
def recording() -> Iterator[Record]:
    """Yield the record of what runs inside the ``with`` block."""
    entering = cast(FrameType, inspect.currentframe()).f_back  # contextlib's __enter__
    record = Record(caller=cast(FrameType, entering).f_back)
    try:
        with Escapes(record), _Recorder(record):
            yield record
    finally:
        record.caller = None  # which holds the record in turn


@contextmanager
def off_the_record() -> Iterator[None]:
    """Within it, operations run unseen, and as quickly as they do in a replay."""
    with NoFunctionMode(), NoDispatchMode():
        yield


class _Recorder(DispatchMode):
    supports_higher_order_operators = True  # or torch raises at the first, such as torch.cond

    def __init__(self, record: Record) -> None:
        super().__init__()
        self._record = record

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Sequence[object] = (), kwargs: Named | None = None
    ) -> object:
        record, kwargs = self._record, kwargs or {}
        with NoFunctionMode():  # which a backward pass leaves on
            if not isinstance(op, Operator):
                result = op(*args, **kwargs)
                # Torch 2.11 could not compile it under this mode, and would fail on it from now on.
                torch.compiler.reset()
                record.refuse(f"it calls torch's control flow operator {op.name()}")
                return result
            if record.problem:
                return op(*args, **kwargs)
            # Its parts may be a guard, write to memory that it does not declare, or be compiled.
            if kernel := composite_kernel(op) or loop_kernel(op, args):
                with self:
                    return kernel(*args, **kwargs)
            return self._run(op, args, kwargs)

    def _run(self, op: Operator, args: Sequence[object], kwargs: Named) -> object:
        changed = written_arguments(op, args, kwargs)
        before = Snapshot(tensor for tensor in changed if _is_dense(tensor))
        result = op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # torch.tensor(...), which later steps may write to
            self._record.add(aten.clone.default, [result.clone()], kwargs, result)
        elif self._is_a_step(op, args, kwargs, result):
            self._record.add(op, args, kwargs, result, changed, before)
        return result

    def _is_a_step(
        self, op: Operator, args: Sequence[object], kwargs: Named, result: object
    ) -> bool:
        """Whether a replay has to repeat it. This notes a guard, and what cannot be repeated."""
        record = self._record
        if op in GUARDS:
            if not record.only_validating:
                record.add_guard(result)
            return not record.only_validating
        if torch.Tag.dynamic_output_shape in op.tags and not _indexes_by_position(op, args):
            record.refuse(
                f"the shape that {op} gives depends on the data",
                "Keep all rows, and mask them with torch.where",
            )
        elif isinstance(result, Number) and op not in READ_THE_FORM:
            record.refuse(f"{op} takes a number out of a tensor")
        elif any(isinstance(argument, torch.Generator) for argument in (*args, *kwargs.values())):
            record.refuse("it draws from a generator of its own", "Use torch's global one")
        else:
            return torch.Tag.inplace_view not in op.tags
        return False


def _is_dense(tensor: Tensor) -> bool:
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (tensor.is_nested or wraps_others)


def _indexes_by_position(op: Operator, args: Sequence[object]) -> bool:
    """Indexing has a shape that depends on the data only if an index is a mask."""
    index_types = {index.dtype for index in tensors_in(args[1:])}
    return op is aten.index.Tensor and index_types.isdisjoint((torch.bool, torch.uint8))
