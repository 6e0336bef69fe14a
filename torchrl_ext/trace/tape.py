"""Turn recorded steps into calls on fixed memory, so that a replay makes no view and no tensor.

A tape knows nothing of Python state, or of when it is valid: ``traced`` decides that.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.common.devices import CPU, Graph, has_graphs
from torchrl_ext.common.findings import warn
from torchrl_ext.common.trials import fault_of
from torchrl_ext.host.operators import READ_SCALAR, InferenceMode, aten
from torchrl_ext.trace.binding import Bound, Step, bind, bind_plainly, simplified
from torchrl_ext.trace.garbage import without_gc
from torchrl_ext.trace.nested import map_nested
from torchrl_ext.trace.plan import allocate, without_constants, without_dead_steps
from torchrl_ext.trace.record import (
    GUARDS,
    Operation,
    PythonFallback,
    Record,
    TensorRef,
    Untraceable,
    Uses,
    draws,
    memory_of,
)
from torchrl_ext.trace.trial import (
    Calls,
    Snapshot,
    calls_of,
    fault_against,
    is_repeated,
    is_same,
    run,
)

Tensors = dict[Any, Tensor]
"""By names of any hashable kind."""
Values = Sequence[Tensor | np.ndarray]
"""The inputs of a replay: all tensors, or all arrays, which are quicker to copy."""

MIN_CALLS_IN_A_GRAPH = 3  # fewer kernels launch as quickly by themselves


class MachineCode(Protocol):
    """What a tape uses of ``native.program.Program``. To import that is to load LLVM."""

    is_exact: bool
    is_tried: bool
    calls: Calls

    def is_valid(self) -> bool: ...

    def compare_with_torch(self) -> str | None: ...


class _Diverged(Exception):
    """A guard does not hold. Its arguments are what the guards were, up to that one."""


class Tape:
    """Repeats a recorded call. Memory that the call did not make, such as weights, is read anew.

    Build it straight after the recording, which it has to repeat. Each step is then the quickest
    call that has given the operator's own result.

    Args:
        record: That of the call.
        inputs: The tensors that it was given, each on memory of its own.
        outputs: What it returned, by name.

    Attributes:
        outputs: By name. It is the same dict with the same tensors after each replay.
        path: What its guards have to be.
        written_inputs: The tape's copy of each input that the call changes in place, by position.
        changed: The tensors that it writes to, other than its inputs and its own.
        draws: Whether it draws random numbers.
        devices: Where its tensors are.
        bytes: The size of its own memory.

    Raises:
        Untraceable: If it cannot repeat the recording.
    """

    def __init__(self, record: Record, inputs: list[TensorRef], outputs: Tensors) -> None:
        returned = map_nested(Tensor, TensorRef, outputs)
        results = list(returned.values())
        recorded = Uses(record.steps)
        handed_out, given, made = memory_of(results), memory_of(inputs), memory_of(recorded.made)

        # Choose the steps to repeat.
        steps = without_dead_steps(record.steps, handed_out)
        steps, self._constants = without_constants(steps, handed_out | memory_of(recorded.changes))
        uses = Uses(steps)
        if fault_of(lambda: all(map(_has_memory, results + uses.reads + recorded.changes))):
            raise Untraceable(
                "it uses a tensor that is not plain memory, such as a quantized one or the "
                "gradient of sgn"
            )
        self.path = record.guards
        self.devices = _devices_of(uses.reads + uses.made)
        self.changed, self.draws = _side_effects(steps, made | given)

        # Give them memory. An input that nothing reads gets none, and is never copied.
        read, overwritten = memory_of(results + uses.reads), memory_of(uses.changes)
        needed = {index: ref for index, ref in enumerate(inputs) if ref.memory in read}
        self._storages = allocate(steps, needed.values(), handed_out | given)
        self._inputs: dict[int, Tensor] = map_nested(TensorRef, self._tensor, needed)
        self.outputs: Tensors = map_nested(TensorRef, self._tensor, returned)
        self.written_inputs = {
            index: self._inputs[index] for index, ref in needed.items() if ref.memory in overwritten
        }
        self.bytes = sum(storage.nbytes() for storage in set(self._storages.values()))

        # Bind them to that memory.
        self._steps: list[Step] = []
        effects = [ref for ref in uses.changes if ref.memory not in made]
        self._rehearse(record.steps, steps, inputs, results + effects)
        self._calls = calls_of(self._steps)
        self._program: MachineCode | None = None
        self._may_compile = self.devices == {CPU}

        # Only the steps before the last guard can have run when one fails.
        guards = [index for index, step in enumerate(steps) if step.op in GUARDS]
        at_risk = _side_effects(steps[: max(guards, default=0)], made | given)
        with InferenceMode(True):
            self._at_risk = self._snapshot(*at_risk)

    @property
    def trains_a_convolution(self) -> bool:
        """Whether it has the backward pass of a convolution, which is quicker once compiled."""
        return any(step.bound.op is aten.convolution_backward.default for step in self._steps)

    def capture(self) -> None:
        """Make each run of steps on one GPU a CUDA graph. Raises ``RuntimeError`` if that fails.

        A guard, a Python fallback, and a copy to or from the CPU each end a graph.

        The rehearsal has warmed the kernels up in this thread. The recording would not do: its
        backward pass ran in another thread, and cuDNN keeps its plans for each thread apart.
        """
        captured: Calls = []
        for device, steps in groupby(self._steps, lambda step: step.graph_device):
            calls = calls_of(steps)
            if device is not None and len(calls) >= MIN_CALLS_IN_A_GRAPH:
                calls = [Graph(device, calls)]
            captured += calls
        self._calls = captured

    @without_gc()
    def compile(self, exact: bool) -> None:
        """Run what it can as machine code from now on, if it is on the CPU.

        With ``exact``, only the steps that then have the same results bit for bit. The first
        replay that could use the code compares it with torch instead, step by step.
        """

        def build() -> bool:
            from torchrl_ext.trace.native.program import Program  # only long runs pay for LLVM

            handed_out = {output.untyped_storage() for output in self.outputs.values()}
            private = set(self._storages.values()) - handed_out
            self._program = Program(self._steps, exact, private)
            return True

        if self._may_compile:
            self._may_compile = False
            self._keep_machine_code_unless(fault_of(build))

    def replay(self, inputs: Values, exact: bool = False) -> list[object]:
        """Run the steps on ``inputs``. Those that the call changes in place wait for ``commit``.

        It stops at the first guard that does not hold, and undoes what it has done. The steps after
        that guard were never meant for this data, and on a GPU their errors could not be caught.

        Args:
            inputs: In the recorded order, with the recorded shapes and dtypes.
            exact: Whether to round as the recorded call does.

        Returns:
            What the guards were. The outputs are valid if that is ``path``.
        """
        with InferenceMode(True):  # the cheapest way through the dispatcher
            if inputs and type(inputs[0]) is np.ndarray:
                for index, array in self._input_arrays:
                    array[...] = inputs[index]
            else:
                for index, held in self._inputs.items():
                    held.copy_(inputs[index])  # type: ignore[arg-type]
            calls, program = self._calls, self._program
            if program is not None and (program.is_exact or not exact) and program.is_valid():
                calls = program.calls if program.is_tried else [self._try_machine_code]
            if self.path:
                self._at_risk.renew()
            try:
                for call in calls:
                    call()
            except _Diverged as diverged:
                self._at_risk.restore()
                return list(diverged.args)
        return self.path

    def commit(self, inputs: Values) -> None:
        """After a replay, give ``inputs`` the changes that the call makes to them in place."""
        for index, held in self.written_inputs.items():
            as_tensor(inputs[index]).copy_(held)

    def snapshot(self) -> Snapshot:
        """Note all that a replay would change outside the tape, so that it can be undone."""
        return self._snapshot(self.changed, self.draws)

    def _snapshot(self, tensors: Iterable[Tensor], with_generators: bool) -> Snapshot:
        return Snapshot(tensors, self.devices if with_generators else ())

    @cached_property
    def _input_arrays(self) -> list[tuple[int, np.ndarray]]:
        return [(index, held.numpy()) for index, held in self._inputs.items()]

    def _try_machine_code(self) -> None:
        """Make one replay with torch, and take up the machine code if it does the same."""
        assert self._program is not None
        self._keep_machine_code_unless(self._program.compare_with_torch())

    def _keep_machine_code_unless(self, fault: str | None) -> None:
        if fault:
            self._program = None
            warn(f"A trace is replayed by torch, and so more slowly, since LLVM fails: {fault}.")

    def _rehearse(
        self,
        recorded: list[Operation],
        steps: list[Operation],
        inputs: list[TensorRef],
        effects: list[TensorRef],
    ) -> None:
        """Go back to the start of the recorded call, and bind each of ``steps`` as it comes.

        Its ``effects`` have to come out as they did. All memory is left as it was found.
        """
        expected = _recorded_values(effects)
        now = self._snapshot(map(TensorRef.as_recorded, Uses(recorded).changes), self.draws)

        def repeat() -> bool:
            drawn, guards_passed = _rewind(recorded), 0
            self._fill(inputs, _recorded_values(inputs))
            for step in steps:
                if step.op in GUARDS:
                    self._steps.append(self._guard(step, guards_passed))
                    guards_passed += 1
                else:
                    self._steps += self._tried(step)
                # The generator is not where it was: other threads may draw from it too.
                self._fill(step.writes, drawn.get(id(step), []))
            return all(map(is_repeated, map(self._tensor, effects), expected))

        try:
            fault = fault_of(repeat)
        finally:
            now.restore()
        if fault:
            raise Untraceable(f"its recording cannot be repeated: {fault}")

    def _tried(self, step: Operation) -> list[Step]:
        """Run a step, and return the quick way to do it, or the plain way if that differs."""
        device = self._graph_device(step)
        quick: list[Step] = []

        def bind_quickly() -> bool:
            quick.extend(Step(part, bind(part), device) for part in simplified(self._bound(step)))
            return True

        # Each way has tensors of its own on the same memory, since a faulty one may resize them.
        bound = self._bound(step)
        plain = Step(bound, bind_plainly(bound, step.is_grad_enabled), device)
        if fault_of(bind_quickly):
            run(plain.calls)
            return [plain]
        if not quick:  # there is nothing to do, as for torch.empty
            return []
        written = map_nested(TensorRef, self._tensor, step.writes)
        fault = fault_against(calls_of(quick), plain.calls, written, draws(step.op), is_same)
        return [plain] if fault else quick

    def _guard(self, step: Operation, number: int) -> Step:
        """Check a guard, and return the step that does so in a replay."""
        bound = self._bound(step)
        earlier, expected = self.path[:number], self.path[number]
        read: Callable[..., object] = Tensor.item if step.op is READ_SCALAR else torch.equal
        tensors = bound.args

        def check() -> None:
            found = read(*tensors)
            if found != expected and repr(found) != repr(expected):  # a NaN is unequal to itself
                raise _Diverged(*earlier, found)

        run([check])
        return Step(bound._replace(kwargs={"expected": expected}), [check])

    def _graph_device(self, step: Operation) -> torch.device | None:
        """The GPU whose graph can hold the step, if there is one."""
        devices = _devices_of(ref for ref in step.reads + step.made if not self._is_a_number(ref))
        if len(devices) != 1 or isinstance(step.op, PythonFallback):
            return None
        [device] = devices
        return device if has_graphs(device) else None

    def _is_a_number(self, ref: TensorRef) -> bool:
        """Whether it is a constant such as ``torch.tensor(0.5)``, which a graph may freeze."""
        _, shape, _ = ref.window
        return ref.storage.device == CPU and not shape and ref.memory in self._constants

    def _fill(self, refs: list[TensorRef], values: list[Tensor]) -> None:
        for ref, value in zip(refs, values, strict=False):
            run([partial(self._tensor(ref).copy_, value)])

    def _bound(self, step: Operation) -> Bound:
        operands = map_nested(TensorRef, self._tensor, [step.args, step.kwargs, step.results])
        return Bound(step.op, *operands)

    def _tensor(self, ref: TensorRef) -> Tensor:
        """The tensor that stands for a recorded one: on the tape's memory, or on outside memory."""
        return ref.on(self._storages.get(ref.memory, ref.storage))


def as_tensor(value: Tensor | np.ndarray) -> Tensor:
    """A tensor on the same memory. ``torch.as_tensor`` would move it to the default device."""
    return value if isinstance(value, Tensor) else torch.from_numpy(value)


def _devices_of(refs: Iterable[TensorRef]) -> set[torch.device]:
    return {ref.storage.device for ref in refs}


def _side_effects(steps: list[Operation], own: set[int]) -> tuple[list[Tensor], bool]:
    """The tensors outside the memory ``own`` that the steps write to, and whether they draw."""
    outside = {
        (ref.memory, ref.window): ref.as_recorded()
        for ref in Uses(steps).changes
        if ref.memory not in own
    }
    return list(outside.values()), any(draws(step.op) for step in steps)


def _has_memory(ref: TensorRef) -> bool:
    """Autograd's zeros and tensors that wrap others have none. To read it would end the process."""
    tensor = ref.as_recorded()
    return not tensor.is_quantized and bool(ref.storage.data_ptr() or not tensor.numel())


def _recorded_values(refs: list[TensorRef]) -> list[Tensor]:
    """Copies of what the recorded call's own memory holds now."""
    return [ref.as_recorded().clone() for ref in refs]


def _rewind(steps: list[Operation]) -> dict[int, list[Tensor]]:
    """Undo the steps' changes. Return what those that draw had written, by their ``id``."""
    drawn = {}
    for step in reversed(steps):
        if draws(step.op):
            drawn[id(step)] = _recorded_values(step.writes)
        step.before.restore()
    return drawn
