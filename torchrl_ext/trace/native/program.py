"""Compile the steps of a tape that have formulas, and join neighbours into one call."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import cast

import torch
from llvmlite import binding, ir
from torch import Tensor, UntypedStorage

from torchrl_ext.host.operators import Operator, written_arguments
from torchrl_ext.trace.kernels import Bound, bind, draws
from torchrl_ext.trace.leaves import map_leaves
from torchrl_ext.trace.native import operators
from torchrl_ext.trace.native.loops import WHOLE, Code, Unsupported
from torchrl_ext.trace.recorder import aten
from torchrl_ext.trace.relayout import relaid
from torchrl_ext.trace.trial import Calls, fault_against, is_close, is_repeated, is_same, run

Piece = tuple[str | None, Calls]
"""The name of a step's compiled function, if it has one, and the calls with which torch does it."""

# It calls the functions in a table, and returns how many are left if one fails a check.
_RUN = """
define i64 @run(i64 ()** %table, i64 %count) {
start:
  br label %call
call:
  %done = phi i64 [0, %start], [%more, %next]
  %entry = getelementptr i64 ()*, i64 ()** %table, i64 %done
  %function = load i64 ()*, i64 ()** %entry
  %held = call i64 %function()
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


class Program:
    """The same work as ``steps``. It holds raw addresses, so check ``is_valid`` before each run.

    ``private`` is the memory that no other code can reach, and so none can move.
    """

    def __init__(
        self, steps: Sequence[tuple[Bound, Calls]], exact: bool, private: Iterable[UntypedStorage]
    ) -> None:
        binding.check_jit_execution()  # or a system that forbids it would end the process
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(
            features=_cpu_features(), opt=1, jit=True
        )
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._module, self.is_exact = ir.Module(), exact
        self._storages: dict[int, UntypedStorage] = {}
        self._steps = [(step, calls, list(self._pieces(step, calls))) for step, calls in steps]
        self._engine.add_module(binding.parse_assembly(str(self._module) + _RUN))
        self._engine.finalize_object()
        signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
        self._run = signature(self._engine.get_function_address("run"))
        self.calls: Calls | None = None
        """What does the work, once ``compare_with_torch`` has run."""
        movable = self._storages.keys() - map(id, private)
        self._movable = list(map(self._storages.__getitem__, movable))
        self._addresses = self._read_addresses()
        del self._module

    def compare_with_torch(self) -> str | None:
        """Do all the work with torch. Say how the code of a step differs from it, if one does.

        Both start each step from the same numbers, so differences in rounding do not add up.
        """
        faults, trusted = [], list[Piece]()
        for step, calls, pieces in self._steps:
            fault = self._fault_of(step, calls, pieces)
            trusted += [(None, calls)] if fault else pieces
            # Another thread may spoil a draw, and a sum that cancels may be all rounding.
            if fault and not (draws(step.op) or relaid(step)):
                faults.append(f"for {step.op}, {fault}")
        self.calls = self._joined(trusted)
        return next(iter(faults), None)

    def _fault_of(self, step: Bound, calls: Calls, pieces: list[Piece]) -> str | None:
        if pieces == [(None, calls)]:
            run(calls)
            return None
        op, terms = cast(Operator, step.op), list[Tensor]()
        written: list[Tensor] = []
        map_leaves(Tensor, written.append, [written_arguments(op, *step[1:3]), step.results])
        # Copies, since the result may take their place.
        map_leaves(Tensor, lambda tensor: terms.append(tensor.clone()), step.args)
        is_near = is_repeated if relaid(step) else partial(is_close, terms=terms)
        agree = is_same if self.is_exact else is_near
        return fault_against(self._joined(pieces), calls, written, draws(op), agree)

    def is_valid(self) -> bool:
        return self._read_addresses() == self._addresses

    def _read_addresses(self) -> list[int]:
        return list(map(UntypedStorage.data_ptr, self._movable))

    def _pieces(self, step: Bound, calls: Calls) -> Iterator[Piece]:
        if parts := _exact_parts(step) if self.is_exact else relaid(step):
            for part in parts:
                yield from self._pieces(part, bind(part))
        elif step.op is aten.multinomial.default and step.args[1] == 1 and _is_small(step.args[0]):
            chances, out = step.args[0], cast(Tensor, step.results[0])
            noise = torch.empty_like(chances)
            choose = partial(operators.choose, out=out, chances=chances, noise=noise)
            yield None, [noise.exponential_]
            yield self._written(choose, [step, noise]), calls
        else:
            yield (
                self._written(partial(operators.write, step=step, exact=self.is_exact), step),
                calls,
            )

    def _written(self, write: Callable[[Code], None], uses: object) -> str | None:
        code = Code(self._module, name := self._module.get_unique_name("step"))
        try:
            write(code)
        except Unsupported:
            del self._module.globals[name]
            return None
        code.build.ret(WHOLE(1))
        map_leaves(Tensor, self._hold, uses)
        return name

    def _hold(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storages[id(storage)] = storage

    def _joined(self, pieces: list[Piece]) -> Calls:
        """One call for each run of compiled pieces, and torch's calls between them."""
        calls: Calls = []
        for is_torch_s, group in groupby(pieces, lambda piece: piece[0] is None):
            names, plain = zip(*group, strict=True)
            calls += chain(*plain) if is_torch_s else [self._caller(names, plain)]
        return calls

    def _caller(self, names: Sequence[str], plain: Sequence[Calls]) -> Callable[[], None]:
        table = (ctypes.c_void_p * len(names))(*map(self._engine.get_function_address, names))
        function = partial(self._run, table, len(names))

        def call() -> None:
            if left := function():  # torch does the rest, or raises its own error
                run(list(chain(*plain[-left:])))

        return call


def _cpu_features() -> str:
    """Such as wider vectors. On some systems LLVM cannot tell."""
    try:
        return binding.get_host_cpu_features().flatten()
    except RuntimeError:
        return ""


def _is_small(x: Tensor) -> bool:
    return (
        x.dtype in (torch.float32, torch.float64) and x.ndim > 0 and 0 < x.numel() <= operators.MOST
    )


def _exact_parts(step: Bound) -> list[Bound]:
    """The steps into which torch takes this one apart, if that is known."""
    if step.op is aten.logsumexp.default and _is_small(step.args[0]):
        return _log_sum_exp(cast(Tensor, step.results[0]), *step.args)
    return []


def _log_sum_exp(out: Tensor, x: Tensor, dim: list[int], keepdim: bool = False) -> list[Bound]:
    """Torch's own steps for it, most of which have exact formulas."""
    largest, size, top = (x.amax(dim, True) for _ in range(3))
    infinite, shifted, out = size.bool(), x - top, out.view(top.shape)
    steps: list[tuple[Operator, list[object], Tensor | None]] = [
        (aten.amax.default, [x, dim, True], largest),
        (aten.abs.default, [largest], size),
        (aten.eq.Scalar, [size, torch.inf], infinite),
        (aten.masked_fill.Scalar, [largest, infinite, 0], top),
        (aten.sub.Tensor, [x, top], shifted),
        (aten.exp_.default, [shifted], None),
        (aten.sum.dim_IntList, [shifted, dim, True], size),
        (aten.log_.default, [size], None),
        (aten.add.Tensor, [size, top], out),
    ]
    return [Bound(op, args, {}, [result]) for op, args, result in steps]
