"""Compile the steps of a tape, compare each with torch, and join neighbours into one call.

``operators`` writes one LLVM function for each form of step. A step then runs from a *record*: the
address of its function, followed by those of its memory. One call from Python runs a whole table of
records. A function that meets data it cannot handle stops the run, and torch does the rest.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, cast

from llvmlite import binding, ir
from torch import Tensor, UntypedStorage, empty, float32

from torchrl_ext.host.operators import Operator, written_arguments
from torchrl_ext.trace.binding import Bound, Step, bind
from torchrl_ext.trace.native import operators, products
from torchrl_ext.trace.native.loops import WHOLE, Code, Unsupported
from torchrl_ext.trace.nested import map_nested, tensors_in
from torchrl_ext.trace.record import draws
from torchrl_ext.trace.trial import (
    Calls,
    calls_of,
    fault_against,
    is_close,
    is_repeated,
    is_same,
    run,
)

# It takes a table of records, and calls the function that each record starts with. It returns how
# many are left if one fails a check, and otherwise 0.
_RUN = """
define i64 @run(ptr %table, i64 %count) {
start:
  br label %call
call:
  %done = phi i64 [0, %start], [%more, %next]
  %entry = getelementptr ptr, ptr %table, i64 %done
  %record = load ptr, ptr %entry
  %function = load ptr, ptr %record
  %held = call i64 %function(ptr %record)
  %failed = icmp eq i64 %held, 0
  br i1 %failed, label %stop, label %next
next:
  %more = add i64 %done, 1
  %ended = icmp eq i64 %more, %count
  br i1 %ended, label %stop, label %call
stop:
  %reached = phi i64 [%done, %call], [%more, %next]
  %left = sub i64 %count, %reached
  ret i64 %left
}
"""


class _Part(NamedTuple):
    """A step, or a part of one."""

    calls: Calls
    """How torch does it."""
    function: str | None = None
    """The name of the compiled function that does the same, if there is one."""
    operands: Sequence[UntypedStorage] = ()


class Program:
    """The same work as the steps of a tape, with as much as possible in machine code.

    It holds raw addresses, so check ``is_valid`` before each run.

    Args:
        steps: Those of the tape.
        exact: Whether to compile only what then gives torch's results bit for bit.
        private: The memory that no other code can reach, and so none can move.

    Attributes:
        is_tried: Whether ``compare_with_torch`` has run.
        calls: What does the work from then on.
    """

    def __init__(
        self, steps: Sequence[Step], exact: bool, private: Iterable[UntypedStorage]
    ) -> None:
        self.is_exact = exact
        self.is_tried = False
        self.calls: Calls = []
        self._engine = _new_engine()
        self._module = ir.Module()
        self._scratch = empty(products.SCRATCH_SIZE, dtype=float32, device="cpu")
        self._functions: dict[str, str | None] = {}
        """By the form of a step, which is all of it but the addresses."""
        self._operands: set[UntypedStorage] = set()
        self._kept_alive: list[object] = []
        self._steps = [(step, calls, list(self._parts(step, calls))) for step, calls, _ in steps]
        # LLVM would make relu in place a masked store, which is several times slower on AMD's CPUs.
        text = str(self._module).replace("  store ", "  store volatile ")
        self._engine.add_module(binding.parse_assembly(text + _RUN))
        self._engine.finalize_object()
        del self._module, self._functions
        signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
        self._run = signature(self._engine.get_function_address("run"))
        self._movable = list(self._operands.difference(private))
        self._addresses = list(map(UntypedStorage.data_ptr, self._movable))

    def is_valid(self) -> bool:
        """Whether all memory is where it was. ``share_memory_`` and ``resize_`` move it."""
        return list(map(UntypedStorage.data_ptr, self._movable)) == self._addresses

    def compare_with_torch(self) -> str | None:
        """Do all the work with torch. Say how the code of a step differs from it, if one does.

        Both start each step from the same numbers, so differences in rounding do not add up.
        """
        faults: list[str] = []
        trusted: list[_Part] = []
        for step, calls, parts in self._steps:
            fault = self._fault_of(step, calls, parts)
            trusted += [_Part(calls)] if fault else parts
            # Another thread may spoil a draw, and a product that cancels may be all rounding.
            # Such a step alone stays with torch.
            if fault and not (draws(step.op) or operators.is_product(step)):
                faults.append(f"for {step.op}, {fault}")
        self.calls, self.is_tried = self._joined(trusted), True
        return next(iter(faults), None)

    def _fault_of(self, step: Bound, calls: Calls, parts: list[_Part]) -> str | None:
        if parts == [_Part(calls)]:  # nothing of it is compiled
            run(calls)
            return None
        if self.is_exact:
            agree = is_same
        elif operators.is_product(step):
            agree = is_repeated
        else:
            # Copies, since the result may take their place.
            agree = partial(is_close, terms=map_nested(Tensor, Tensor.clone, tensors_in(step.args)))
        changed = written_arguments(cast(Operator, step.op), step.args, step.kwargs)
        written = tensors_in([changed, step.results])
        return fault_against(self._joined(parts), calls, written, draws(step.op), agree)

    def _parts(self, step: Bound, calls: Calls) -> Iterator[_Part]:
        if self.is_exact and (parts := operators.exact_parts(step)):
            for part in parts:
                yield self._compiled(part, bind(part))
        elif (noise := operators.noise_for(step)) is not None:
            yield _Part([noise.exponential_])
            yield self._compiled(step._replace(kwargs={"noise": noise}), calls)
        else:
            yield self._compiled(step, calls)

    def _compiled(self, step: Bound, calls: Calls) -> _Part:
        """Write a function for the step, unless an earlier step of the same form has one."""
        slots: dict[UntypedStorage, int] = {}

        def form_of(tensor: Tensor) -> tuple[object, ...]:
            slot = slots.setdefault(tensor.untyped_storage(), len(slots))
            return slot, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype

        form = repr(map_nested(Tensor, form_of, step))
        if form not in self._functions:
            self._functions[form] = self._write(step, list(slots))
        if self._functions[form] is None:
            return _Part(calls)
        self._operands.update(slots)
        return _Part(calls, self._functions[form], list(slots))

    def _write(self, step: Bound, operands: list[UntypedStorage]) -> str | None:
        name = self._module.get_unique_name("step")
        code = Code(self._module, name, operands, self._scratch)
        try:
            operators.write(code, step, self.is_exact)
        except Unsupported:
            del self._module.globals[name]
            return None
        code.build.ret(WHOLE(1))
        self._kept_alive += code.fixed
        return name

    def _joined(self, parts: list[_Part]) -> Calls:
        """One call for each run of compiled parts, and torch's calls between them."""
        calls: Calls = []
        for is_compiled, neighbours in groupby(parts, lambda part: part.function is not None):
            group = list(neighbours)
            calls += [self._caller(group)] if is_compiled else calls_of(group)
        return calls

    def _caller(self, parts: list[_Part]) -> Callable[[], None]:
        records = [self._record(part) for part in parts]
        table = _pointers(list(map(ctypes.addressof, records)))
        function = partial(self._run, table, len(parts))
        self._kept_alive.append(records)

        def call() -> None:
            if left := function():  # a check has failed: torch does the rest, or raises its error
                run(calls_of(parts[-left:]))

        return call

    def _record(self, part: _Part) -> "ctypes.Array[ctypes.c_void_p]":
        function = self._engine.get_function_address(part.function)
        return _pointers([function, *map(UntypedStorage.data_ptr, part.operands)])


def _pointers(addresses: list[int]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(addresses))(*addresses)


def _new_engine() -> binding.ExecutionEngine:
    binding.check_jit_execution()  # or a system that forbids it would end the process
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # on some systems LLVM cannot tell, and then uses no wide vectors
        features = ""
    target = binding.Target.from_default_triple()
    machine = target.create_target_machine(features=features, opt=1, jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
