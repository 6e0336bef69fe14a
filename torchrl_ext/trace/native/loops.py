"""Write plain loops over tensors whose addresses and shapes are fixed, in LLVM's terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partialmethod

import torch
from llvmlite import binding, ir
from torch import Tensor

REAL, WHOLE, FLAG = ir.DoubleType(), ir.IntType(64), ir.IntType(1)
STORED = {
    torch.float32: ir.FloatType(),
    torch.float64: REAL,
    torch.int64: WHOLE,
    torch.bool: ir.IntType(8),
}


class Unsupported(Exception):
    """The operation is left to torch."""


def need(condition: object) -> None:
    if not condition:
        raise Unsupported


class Value:
    """A flag, a whole number or a double.

    One float32 operation that is done on doubles, and then rounded, has float32's own result.
    """

    def __init__(self, code: Code, held: ir.Value) -> None:
        self.code, self.held = code, held

    def to(self, kind: ir.Type) -> Value:
        build, own = self.code.build, self.held.type
        if own == kind:
            return self
        if kind == FLAG:
            return self.differs(0)
        if own == REAL:
            raise Unsupported
        widen = build.sitofp if own == WHOLE else build.uitofp if kind == REAL else build.zext
        return Value(self.code, widen(self.held, kind))

    def bits(self) -> Value:
        return Value(self.code, self.code.build.bitcast(self.to(REAL).held, WHOLE))

    def where(self, then: Number, otherwise: Number) -> Value:
        choices = self.code.alike(then, otherwise)
        return Value(self.code, self.code.build.select(self.to(FLAG).held, *choices))

    def call(self, name: str) -> Value:
        """Apply a function of the C library."""
        module = self.code.build.module
        if not binding.address_of_symbol(name):
            raise Unsupported
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(REAL, [REAL]), name
        )
        return Value(self.code, self.code.build.call(function, [self.to(REAL).held]))

    def _arithmetic(self, real: str, whole: str, swap: bool, other: Number) -> Value:
        left, right = self.code.alike(*((other, self) if swap else (self, other)))
        name = {REAL: real, WHOLE: whole}.get(left.type)
        if not name:
            raise Unsupported
        return Value(self.code, getattr(self.code.build, name)(left, right))

    def _compare(self, sign: str, other: Number) -> Value:
        (left, right), build = self.code.alike(self, other), self.code.build
        real = build.fcmp_unordered if sign == "!=" else build.fcmp_ordered
        compare = {REAL: real, WHOLE: build.icmp_signed, FLAG: build.icmp_unsigned}[left.type]
        return Value(self.code, compare(sign, left, right))

    __add__ = __radd__ = partialmethod(_arithmetic, "fadd", "add", False)
    __mul__ = __rmul__ = partialmethod(_arithmetic, "fmul", "mul", False)
    __sub__ = partialmethod(_arithmetic, "fsub", "sub", False)
    __rsub__ = partialmethod(_arithmetic, "fsub", "sub", True)
    __truediv__ = partialmethod(_arithmetic, "fdiv", "", False)
    __rtruediv__ = partialmethod(_arithmetic, "fdiv", "", True)
    __lt__, __le__ = partialmethod(_compare, "<"), partialmethod(_compare, "<=")
    __gt__, __ge__ = partialmethod(_compare, ">"), partialmethod(_compare, ">=")
    equals, differs = partialmethod(_compare, "=="), partialmethod(_compare, "!=")

    def __and__(self, other: Value) -> Value:
        return Value(self.code, self.code.build.and_(*self.code.alike(self, other)))

    def __or__(self, other: Value) -> Value:
        return Value(self.code, self.code.build.or_(*self.code.alike(self, other)))

    def __invert__(self) -> Value:
        return Value(self.code, self.code.build.not_(self.held))


Number = Value | float
Index = list[Value | None]
"""A position in each dimension. None is 0."""


class Code:
    """One function, which returns whether all its checks held."""

    def __init__(self, module: ir.Module, name: str) -> None:
        function = ir.Function(module, ir.FunctionType(WHOLE, []), name)
        self.build = ir.IRBuilder(function.append_basic_block())

    def value(self, number: Number) -> Value:
        if isinstance(number, Value):
            return number
        return Value(self, {bool: FLAG, int: WHOLE, float: REAL}[type(number)](number))

    def alike(self, *numbers: Number) -> list[ir.Value]:
        values = list(map(self.value, numbers))
        widest = max((each.held.type for each in values), key=[FLAG, WHOLE, REAL].index)
        return [each.to(widest).held for each in values]

    def load(self, tensor: Tensor, index: Index) -> Value:
        """As torch does, it repeats a tensor along the dimensions that it lacks."""
        held = self.build.load(self.address(tensor, index))
        if tensor.dtype is torch.bool:
            return Value(self, self.build.icmp_unsigned("!=", held, held.type(0)))
        return Value(self, self.build.fpext(held, REAL) if tensor.is_floating_point() else held)

    def store(self, tensor: Tensor, index: Index, number: Number) -> None:
        value, kind = self.value(number), STORED[tensor.dtype]
        if tensor.is_floating_point() and value.held.type == WHOLE:
            held = self.build.sitofp(value.held, kind)  # by way of a double it would round twice
        elif tensor.is_floating_point():
            held = self.build.fptrunc(value.to(REAL).held, kind)
        else:
            held = self.build.zext(value.to(WHOLE if kind == WHOLE else FLAG).held, kind)
        self.build.store(held, self.address(tensor, index))

    def rounded(self, value: Value, dtype: torch.dtype) -> Value:
        return Value(self, self.build.fpext(self.build.fptrunc(value.held, STORED[dtype]), REAL))

    def require(self, flag: Value) -> None:
        with self.build.if_then((~flag).held, likely=False):
            self.build.ret(WHOLE(0))

    def each(self, shape: Sequence[int], body: Callable[[Index], object]) -> None:
        def step(index: Index) -> list[Value]:
            body(index)
            return []

        self.fold(shape, [], step)

    def fold(
        self, shape: Sequence[int], first: Sequence[Number], step: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        """Loop over a shape. ``step`` takes the index and the running values, and renews them."""
        start, build = list(map(self.value, first)), self.build
        if not shape:
            return step([], *start)

        def inner(at: Value | None, running: Sequence[Value]) -> Sequence[Value]:
            return self.fold(shape[1:], running, lambda rest, *now: step([at, *rest], *now))

        if shape[0] == 1:
            return inner(None, start)
        before, loop = build.block, build.append_basic_block()
        build.branch(loop)
        build.position_at_end(loop)
        start.insert(0, self.value(0))
        at, *running = carried = [Value(self, build.phi(each.held.type)) for each in start]
        after = [at + 1, *inner(at, running)]
        for node, old, new in zip(carried, start, after, strict=True):
            node.held.add_incoming(old.held, before)
            node.held.add_incoming(new.held, build.block)
        build.cbranch((after[0] < shape[0]).held, loop, end := build.append_basic_block())
        build.position_at_end(end)
        return after[1:]

    def address(self, tensor: Tensor, index: Index) -> ir.Value:
        place = self.value(tensor.data_ptr())
        for at, size, stride in zip(
            *map(reversed, (index, tensor.shape, tensor.stride())), strict=False
        ):
            if at is not None and size > 1 and stride:
                place = place + at * (stride * tensor.element_size())
        return self.build.inttoptr(place.held, STORED[tensor.dtype].as_pointer())
