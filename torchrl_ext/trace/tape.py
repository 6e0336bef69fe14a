"""Turn recorded steps into calls on fixed memory, so that a replay makes no view and no tensor.

A tape knows nothing of Python state, or of when it is valid: ``traced`` decides that.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.common.devices import CPU, Graph, has_graphs
from torchrl_ext.common.findings import warn
from torchrl_ext.common.trials import fault_of
from torchrl_ext.host.operators import READ_SCALAR, InferenceMode, aten
from torchrl_ext.trace.binding import Bound, bind, bind_plainly, draws, simplified
from torchrl_ext.trace.fallbacks import PythonFallback
from torchrl_ext.trace.nested import map_nested
from torchrl_ext.trace.plan import Uses, allocate, without_constants, without_dead_steps
from torchrl_ext.trace.recorder import (
    GUARDS,
    Operation,
    Recorder,
    TensorRef,
    Untraceable,
    memory_of,
)
from torchrl_ext.trace.trial import Calls, Snapshot, fault_against, is_repeated, is_same, run

if TYPE_CHECKING:
    from torchrl_ext.trace.native.program import Program

Values = Sequence[Tensor | np.ndarray]
"""The inputs of a replay: all tensors, or all arrays, which are quicker to copy."""

MIN_CALLS_IN_A_GRAPH = 3  # fewer kernels launch as quickly by themselves


class Step(NamedTuple):
    """An operation, the calls with which torch does it, and the GPU whose graph can hold it."""

    bound: Bound
    calls: Calls
    graph_device: torch.device | None = None


class _Diverged(Exception):
    """A guard does not hold. Its arguments are what the guards were, up to that one."""


class Tape:
    """Repeats a recorded call. Memory that the call did not make, such as weights, is read anew.

    Build it straight after the recording, which it has to repeat. Each step is then the quickest
    call that has given the operator's own result.

    Args:
        recorder: The record of the call.
        inputs: The tensors that it was given, each on memory of its own.
        outputs: What it returned, by name.

    Attributes:
        outputs: By name. It is the same dict with the same tensors after each replay.
        path: What its guards have to be.
        changed: The tensors that it writes to, other than its inputs and its own.
        draws: Whether it draws random numbers.
        devices: Where its tensors are.
        bytes: The size of its own memory.

    Raises:
        Untraceable: If it cannot repeat the recording.
    """

    def __init__(
        self, recorder: Recorder, inputs: list[TensorRef], outputs: dict[Any, Tensor]
    ) -> None:
        returned = map_nested(Tensor, TensorRef, outputs)
        results, recorded = list(returned.values()), Uses(recorder.steps)
        kept, made, given = memory_of(results), memory_of(recorded.made), memory_of(inputs)
        steps = without_dead_steps(recorder.steps, kept)
        steps, self._constants = without_constants(steps, kept | memory_of(recorded.changes))
        uses = Uses(steps)
        if fault_of(lambda: all(map(_has_memory, results + uses.reads + recorded.changes))):
            raise Untraceable(
                "it uses a tensor that is not plain memory, such as a quantized one or the "
                "gradient of sgn"
            )
        read, overwritten = memory_of(results + uses.reads), memory_of(uses.changes)
        read_inputs = {n: ref for n, ref in enumerate(inputs) if ref.memory in read}
        self._storages = allocate(steps, read_inputs.values(), kept | given)
        self._inputs = [(n, self._tensor(ref)) for n, ref in read_inputs.items()]
        self._written = [(n, held) for n, held in self._inputs if inputs[n].memory in overwritten]
        self.outputs = map_nested(TensorRef, self._tensor, returned)
        self.path = recorder.guards
        self.devices = _devices_of(uses.reads + uses.made)
        self.bytes = sum(storage.nbytes() for storage in set(self._storages.values()))
        self.changed, self.draws = _side_effects(steps, made | given)

        self._steps: list[Step] = []
        effects = [ref for ref in uses.changes if ref.memory not in made]
        self._rehearse(recorder.steps, steps, inputs, results + effects)
        self._calls = _calls_of(self._steps)
        self._program: Program | None = None
        self._may_compile = self.devices == {CPU}

        # Only the steps before the last guard can have run when one fails.
        last_guard = max((n for n, step in enumerate(steps) if step.op in GUARDS), default=0)
        with InferenceMode(True):
            self._at_risk = self._snapshot(*_side_effects(steps[:last_guard], made | given))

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
            calls = _calls_of(steps)
            if device is not None and len(calls) >= MIN_CALLS_IN_A_GRAPH:
                calls = [Graph(device, calls)]
            captured += calls
        self._calls = captured

    def compile(self, exact: bool) -> None:
        """Run what it can as machine code from now on, if it is on the CPU.

        With ``exact``, only the steps that then have the same results bit for bit. The first
        replay that could use the code compares it with torch instead, step by step.
        """

        def build() -> bool:
            from torchrl_ext.trace.native.program import Program  # only long runs pay for LLVM

            handed_out = {output.untyped_storage() for output in self.outputs.values()}
            private = set(self._storages.values()) - handed_out
            self._program = Program([step[:2] for step in self._steps], exact, private)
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
                for index, held in self._inputs:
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
        for index, held in self._written:
            as_tensor(inputs[index]).copy_(held)

    def snapshot(self) -> Snapshot:
        """Note all that a replay would change outside the tape, so that it can be undone."""
        return self._snapshot(self.changed, self.draws)

    def _snapshot(self, tensors: Iterable[Tensor], with_generators: bool) -> Snapshot:
        return Snapshot(tensors, self.devices if with_generators else ())

    @cached_property
    def _input_arrays(self) -> list[tuple[int, np.ndarray]]:
        return [(index, held.numpy()) for index, held in self._inputs]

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
        device, quick = self._graph_device(step), list[Step]()

        def bind_quickly() -> bool:
            quick.extend(Step(part, bind(part), device) for part in simplified(self._bound(step)))
            return True

        # Each way has tensors of its own on the same memory, since a faulty one may resize them.
        bound, binding_fault = self._bound(step), fault_of(bind_quickly)
        plain = bind_plainly(bound, step.is_grad_enabled)
        if not (quick or binding_fault):
            return []
        written = [self._tensor(ref) for ref in step.writes]
        fault = fault_against(_calls_of(quick), plain, written, draws(step.op), is_same)
        return [Step(bound, plain, device)] if binding_fault or fault else quick

    def _guard(self, step: Operation, number: int) -> Step:
        """Check a guard, and return the step that does so in a replay."""
        bound, earlier, expected = self._bound(step), self.path[:number], self.path[number]
        read: Callable[..., object] = Tensor.item if step.op is READ_SCALAR else torch.equal
        tensors = bound.args

        def check() -> None:
            found = read(*tensors)
            if found != expected and repr(found) != repr(expected):  # a NaN is unequal to itself
                raise _Diverged(*earlier, found)

        run([check])
        return Step(bound, [check])

    def _graph_device(self, step: Operation) -> torch.device | None:
        """The GPU whose graph can hold the step, if there is one."""
        # A graph may freeze a constant number of the CPU's, such as ``torch.tensor(0.5)``.
        devices = _devices_of(
            ref
            for ref in step.reads + step.made
            if ref.storage.device != CPU or ref.window[1] or ref.memory not in self._constants
        )
        if len(devices) != 1 or isinstance(step.op, PythonFallback):
            return None
        [device] = devices
        return device if has_graphs(device) else None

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


def _calls_of(steps: Iterable[Step]) -> Calls:
    return [call for step in steps for call in step.calls]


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
