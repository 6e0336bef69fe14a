"""Build LLVM functions that loop over tensors whose addresses and shapes are fixed.

``Value`` overloads Python's operators to emit instructions, so a formula reads like arithmetic.
``Code`` emits the loops, loads and stores around it. Vectors are written out here, since LLVM's
optimiser would take longer to find them than a short run saves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partialmethod

import torch
from llvmlite import binding, ir
from torch import Tensor, UntypedStorage

FLAG, WHOLE, FLOAT, DOUBLE = ir.IntType(1), ir.IntType(64), ir.FloatType(), ir.DoubleType()
_BY_WIDTH = [FLAG, WHOLE, FLOAT, DOUBLE]
STORED = {
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
    torch.int64: WHOLE,
    torch.int32: ir.IntType(32),
    torch.uint8: ir.IntType(8),
    torch.bool: ir.IntType(8),
}
"""The dtypes that machine code can read and write, and their types in memory."""


class Unsupported(Exception):
    """The operation is left to torch."""


def only_if(condition: object) -> None:
    """Leave the operation that is being written to torch, unless ``condition`` holds."""
    if not condition:
        raise Unsupported


def _vector(kind: ir.Type, width: int) -> ir.Type:
    return ir.VectorType(kind, width) if width > 1 else kind


class Value:
    """A flag, a whole number or a float in a register, or a vector of those.

    Attributes:
        held: The LLVM value.
        kind: The type of one element.
        width: How many elements it has.
    """

    def __init__(self, code: Code, held: ir.Value) -> None:
        self.code, self.held = code, held
        self.kind = getattr(held.type, "element", held.type)
        self.width = getattr(held.type, "count", 1)

    def to(self, kind: ir.Type) -> Value:
        """Convert it as torch does. Floats do not become whole numbers: that may be undefined."""
        build = self.code.build
        if self.kind == kind:
            return self
        if kind == FLAG:
            return self.differs(0)
        if self.kind == FLAG:
            convert = build.zext if kind == WHOLE else build.uitofp
        elif self.kind == WHOLE:
            convert = build.sitofp
        else:
            only_if(kind != WHOLE)
            convert = build.fpext if kind == DOUBLE else build.fptrunc
        return Value(self.code, convert(self.held, _vector(kind, self.width)))

    def bits(self) -> Value:
        """The bits of a single number, as a double. They tell 0.0 from -0.0."""
        return Value(self.code, self.code.build.bitcast(self.to(DOUBLE).held, WHOLE))

    def where(self, then: Number, otherwise: Number) -> Value:
        """``then`` where this flag is set, and ``otherwise`` elsewhere."""
        flag = self.to(FLAG)
        _, *choices = flag.promoted_with(then, otherwise)
        return Value(self.code, self.code.build.select(flag.held, *choices))

    def call(self, name: str) -> Value:
        """Apply a function of the C library to a single number, in double precision."""
        only_if(self.width == 1 and binding.address_of_symbol(name))
        module, signature = self.code.build.module, ir.FunctionType(DOUBLE, [DOUBLE])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self.code, self.code.build.call(function, [self.to(DOUBLE).held]))

    def multiply_add(self, factor: Number, term: Number) -> Value:
        """``self * factor + term`` for floats, in one instruction where the CPU has it."""
        left, right, addend = self.promoted_with(factor, term)
        product = self.code.build.fmul(left, right, flags=["contract"])
        return Value(self.code, self.code.build.fadd(product, addend, flags=["contract"]))

    def promoted_with(self, *others: Number) -> list[ir.Value]:
        """This value and ``others``, in the widest of their types.

        As in torch, a Python float takes the precision of the floats that it meets.
        """
        numbers = [self, *others]
        kinds = [number.kind for number in numbers if isinstance(number, Value)]
        real = FLOAT if FLOAT in kinds else DOUBLE
        kinds += [
            {bool: FLAG, int: WHOLE, float: real}.get(type(number), FLAG) for number in others
        ]
        widest = max(kinds, key=_BY_WIDTH.index)
        return [
            self.code.constant(number, self.width, widest).to(widest).held for number in numbers
        ]

    def _arithmetic(self, on_floats: str, on_wholes: str, swap: bool, other: Number) -> Value:
        operands = self.promoted_with(other)
        kind = Value(self.code, operands[0]).kind
        instruction = on_wholes if kind == WHOLE else on_floats
        only_if(instruction and kind != FLAG)
        if swap:
            operands.reverse()
        return Value(self.code, getattr(self.code.build, instruction)(*operands))

    def _compare(self, sign: str, other: Number) -> Value:
        left, right = self.promoted_with(other)
        build, kind = self.code.build, Value(self.code, left).kind
        on_floats = build.fcmp_unordered if sign == "!=" else build.fcmp_ordered  # NaN != NaN
        compare = {WHOLE: build.icmp_signed, FLAG: build.icmp_unsigned}.get(kind, on_floats)
        return Value(self.code, compare(sign, left, right))

    __add__ = __radd__ = partialmethod(_arithmetic, "fadd", "add", False)
    __mul__ = __rmul__ = partialmethod(_arithmetic, "fmul", "mul", False)
    __sub__ = partialmethod(_arithmetic, "fsub", "sub", False)
    __rsub__ = partialmethod(_arithmetic, "fsub", "sub", True)
    __truediv__ = partialmethod(_arithmetic, "fdiv", "", False)
    __rtruediv__ = partialmethod(_arithmetic, "fdiv", "", True)
    __lt__ = partialmethod(_compare, "<")
    __le__ = partialmethod(_compare, "<=")
    __gt__ = partialmethod(_compare, ">")
    __ge__ = partialmethod(_compare, ">=")
    equals = partialmethod(_compare, "==")
    differs = partialmethod(_compare, "!=")

    def __and__(self, other: Value) -> Value:
        return Value(self.code, self.code.build.and_(*self.promoted_with(other)))

    def __or__(self, other: Value) -> Value:
        return Value(self.code, self.code.build.or_(*self.promoted_with(other)))

    def __invert__(self) -> Value:
        return Value(self.code, self.code.build.not_(self.held))


Number = Value | float
Index = Sequence[Value | int]
"""A position in each dimension of a tensor."""


class Code:
    """One LLVM function. It returns 1, or 0 as soon as a ``require`` fails.

    Its argument points to a record: its own address, and then those of ``operands``. So steps that
    differ only in their memory can share a function. Any other address is fixed in the code.

    Args:
        module: The module to which the function is added.
        name: Its name there.
        operands: The memory that the step reads and writes.
        scratch: Flat float32 memory that it may overwrite. A program's functions all share it, so
            that it stays in the cache.

    Attributes:
        fixed: The other memory that it uses, which has to be kept for as long as the function.
    """

    def __init__(
        self, module: ir.Module, name: str, operands: Sequence[UntypedStorage], scratch: Tensor
    ) -> None:
        function = ir.Function(module, ir.FunctionType(WHOLE, [WHOLE.as_pointer()]), name)
        # Optimising a loop that takes one element at a time saves far less than it costs.
        function.attributes.add("noinline")
        function.attributes.add("optnone")
        self.build = build = ir.IRBuilder(function.append_basic_block())
        self.scratch = scratch
        self.fixed: list[UntypedStorage] = []
        self._addresses = {
            id(storage): build.load(build.gep(function.args[0], [WHOLE(slot)]))
            for slot, storage in enumerate(operands, 1)
        }

    def constant(self, number: Number, width: int = 1, kind: ir.Type | None = None) -> Value:
        """A Python number as ``width`` elements of type ``kind``. A value is returned as it is."""
        if isinstance(number, Value):
            return number
        kind = kind or {bool: FLAG, int: WHOLE, float: DOUBLE}[type(number)]
        number = int(number) if kind in (FLAG, WHOLE) else float(number)
        return Value(self, _vector(kind, width)([number] * width if width > 1 else number))

    def require(self, flag: Value) -> None:
        """Stop unless ``flag`` is set. Torch then does the step, or raises its own error."""
        with self.build.if_then((~flag).held, likely=False):
            self.build.ret(WHOLE(0))

    def call(self, address: int, arguments: Sequence[Tensor | int]) -> None:
        """Call a C function that returns nothing. A tensor is passed as its address."""
        values = [
            self.cursor(value, [0] * value.ndim).pointer
            if isinstance(value, Tensor)
            else WHOLE(value)
            for value in arguments
        ]
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        self.build.call(self.build.inttoptr(WHOLE(address), signature.as_pointer()), values)

    def loop(self, shape: Sequence[int], body: Callable[[Index], object]) -> None:
        """Run ``body`` for each index of ``shape``, the last dimension innermost."""

        def step(index: Index) -> list[Value]:
            body(index)
            return []

        self.fold(shape, [], step)

    def tiles(self, size: int, tile: int, body: Callable[[Value | int, int], object]) -> None:
        """Run ``body(start, length)`` on each part of ``range(size)``, ``tile`` at a time."""
        if tile > 1:
            self.build.function.attributes.discard("optnone")
        count, rest = divmod(size, tile)
        if count:
            self.loop([count], lambda index: body(index[0] * tile, tile))
        if rest:
            body(count * tile, rest)

    def fold(
        self, shape: Sequence[int], first: Sequence[Number], step: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        """Loop over ``shape``, and return the last of some running values.

        They start as ``first``, and ``step(index, *values)`` gives their next ones.
        """
        start, build = [self.constant(number) for number in first], self.build
        if not shape:
            return step([], *start)

        def inner(at: Value | int, running: Sequence[Value]) -> Sequence[Value]:
            return self.fold(shape[1:], running, lambda rest, *now: step([at, *rest], *now))

        if shape[0] == 1:
            return inner(0, start)
        before, loop = build.block, build.append_basic_block()
        build.branch(loop)
        build.position_at_end(loop)
        start.insert(0, self.constant(0))
        nodes = [Value(self, build.phi(value.held.type)) for value in start]
        counter, *running = nodes
        after = [counter + 1, *inner(counter, running)]
        for node, old, new in zip(nodes, start, after, strict=True):
            node.held.add_incoming(old.held, before)
            node.held.add_incoming(new.held, build.block)
        end = build.append_basic_block()
        build.cbranch((after[0] < shape[0]).held, loop, end)
        build.position_at_end(end)
        return after[1:]

    def load(self, tensor: Tensor, index: Index) -> Value:
        """Read one element. A float comes as a double, in which sums lose no digits."""
        value = self.cursor(tensor, index).load()
        return value.to(DOUBLE) if tensor.is_floating_point() else value

    def store(self, tensor: Tensor, index: Index, number: Number) -> None:
        """Write one element, converted to the tensor's dtype."""
        self.cursor(tensor, index).store(self.constant(number))

    def copy(self, out: Tensor, source: Tensor) -> None:
        """Write each element of ``out`` from ``source``, which may repeat."""
        self.loop(out.shape, lambda at: self.store(out, at, self.load(source, at)))

    def cursor(self, tensor: Tensor, index: Index) -> Cursor:
        """Point at an element. As in torch, a tensor repeats along the dimensions that it lacks."""
        storage, build = tensor.untyped_storage(), self.build
        if id(storage) not in self._addresses:
            self.fixed.append(storage)
            self._addresses[id(storage)] = WHOLE(storage.data_ptr())
        pointer = build.inttoptr(self._addresses[id(storage)], STORED[tensor.dtype].as_pointer())
        missing = len(index) - tensor.ndim
        strides = [0] * missing + broadcast_strides(tensor)
        for at, stride in [(int(tensor.storage_offset()), 1), *zip(index, strides, strict=True)]:
            if stride and at != 0:
                pointer = build.gep(pointer, [self.constant(at * stride).held])
        return Cursor(self, pointer, tensor.dtype, strides[-1] if strides else 0)


def broadcast_strides(tensor: Tensor) -> list[int]:
    """Its strides, with 0 for the dimensions of size 1."""
    return [
        stride if size > 1 else 0
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]


class Cursor:
    """Points into a tensor, and reads or writes from there along its last dimension."""

    def __init__(self, code: Code, pointer: ir.Value, dtype: torch.dtype, stride: int) -> None:
        self._code, self.pointer, self._dtype, self._stride = code, pointer, dtype, stride

    def moved(self, offset: int) -> Cursor:
        """A cursor that is ``offset`` elements further on in memory."""
        return Cursor(self._code, self._at(offset), self._dtype, self._stride)

    def load(self, width: int = 1) -> Value:
        """Read ``width`` elements. Floats keep their precision."""
        code, build = self._code, self._code.build
        held = self._read(width)
        if self._dtype is torch.bool:
            return Value(code, build.icmp_unsigned("!=", held, held.type(None)))
        if self._dtype.is_floating_point:
            return Value(code, held)
        extend = build.sext if self._dtype.is_signed else build.zext
        return Value(code, extend(held, _vector(WHOLE, width)))

    def broadcast(self, width: int) -> Value:
        """Read one element into each of ``width`` places."""
        return Cursor(self._code, self.pointer, self._dtype, 0).load(width)

    def store(self, value: Value) -> None:
        """Write all elements of ``value``, converted to the tensor's dtype."""
        build, kind = self._code.build, STORED[self._dtype]
        if self._dtype is torch.bool:
            held = build.zext(value.to(FLAG).held, _vector(kind, value.width))
        elif self._dtype.is_floating_point:
            held = value.to(kind).held
        else:
            held = build.trunc(value.to(WHOLE).held, _vector(kind, value.width))
        if value.width == 1 or self._stride == 1:
            build.store(held, self._as(held.type), align=self._dtype.itemsize)
            return
        for lane in range(value.width):
            build.store(build.extract_element(held, WHOLE(lane)), self._at(lane * self._stride))

    def _read(self, width: int) -> ir.Value:
        build, kind = self._code.build, _vector(STORED[self._dtype], width)
        if width == 1 or self._stride == 1:
            return build.load(self._as(kind), align=self._dtype.itemsize)
        vector = build.insert_element(kind(ir.Undefined), build.load(self.pointer), WHOLE(0))
        if self._stride == 0:
            return build.shuffle_vector(vector, vector, _all_first(width))
        for lane in range(1, width):
            element = build.load(self._at(lane * self._stride))
            vector = build.insert_element(vector, element, WHOLE(lane))
        return vector

    def _at(self, offset: int) -> ir.Value:
        return self._code.build.gep(self.pointer, [WHOLE(offset)]) if offset else self.pointer

    def _as(self, kind: ir.Type) -> ir.Value:
        return self._code.build.bitcast(self.pointer, kind.as_pointer())


def _all_first(width: int) -> ir.Constant:
    """The shuffle that fills a vector with its first element."""
    return ir.VectorType(ir.IntType(32), width)([0] * width)
