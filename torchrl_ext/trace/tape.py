"""Turn recorded steps into calls on fixed memory, so that a replay makes no view and no tensor."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.common.devices import CPU, Graph, has_graphs
from torchrl_ext.common.findings import warn
from torchrl_ext.common.trials import fault_of
from torchrl_ext.host.operators import READ_SCALAR, InferenceMode
from torchrl_ext.trace.callouts import Callout
from torchrl_ext.trace.kernels import Bound, bind, bind_plainly, draws, simplified
from torchrl_ext.trace.leaves import map_leaves
from torchrl_ext.trace.plan import Uses, memory_of, needed, places_for, without_constants
from torchrl_ext.trace.recorder import GUARDS, Operation, Recorder, Untraceable, View
from torchrl_ext.trace.relayout import is_narrow_convolution
from torchrl_ext.trace.trial import Calls, Snapshot, fault_against, is_repeated, is_same, run

if TYPE_CHECKING:
    from torchrl_ext.trace.native.program import Program

Values = Sequence[Tensor | np.ndarray]
"""All tensors, or all arrays, which are quicker to copy."""


class Step(NamedTuple):
    """An operation, and the calls with which torch does it."""

    bound: Bound
    calls: Calls
    graph_device: torch.device | None = None


class _Diverged(Exception):
    """A guard does not hold. Its arguments are what the guards were, up to that one."""


class Tape:
    """Repeats a recorded call. Memory that the call did not make, such as weights, is read anew.

    Build it straight after the recording, which it has to repeat, or else it raises
    ``Untraceable``. Each step is then the quickest call that has given the operator's own result.

    Attributes:
        outputs: By name. Each replay overwrites them.
        changed: The memory outside the call that it writes to.
        path: What its guards have to be.
    """

    def __init__(self, recorder: Recorder, inputs: list[View], outputs: dict[Any, Tensor]) -> None:
        returned = {name: View(tensor) for name, tensor in outputs.items()}
        results, recorded = list(returned.values()), Uses(recorder.steps)
        kept, made, given = memory_of(results), memory_of(recorded.made), memory_of(inputs)
        varying = kept | memory_of(recorded.changes)
        steps, self._constants = without_constants(needed(recorder.steps, kept, made), varying)
        uses = Uses(steps)
        if fault_of(lambda: all(map(_has_memory, results + uses.reads + recorded.changes))):
            raise Untraceable(
                "it uses a tensor that is not plain memory, such as a quantized one or the "
                "gradient of sgn"
            )
        used = memory_of(results + uses.reads)
        inputs_used = {n: view for n, view in enumerate(inputs) if view.memory in used}
        self._places = places_for(steps, inputs_used.values(), kept | given)
        self._inputs = [(n, self._on(view)) for n, view in inputs_used.items()]
        effects = [view for view in uses.changes if view.memory not in made]
        changed = {view.memory: view.storage for view in effects}
        self._written = [(n, held) for n, held in self._inputs if inputs[n].memory in changed]
        self.changed = [storage for memory, storage in changed.items() if memory not in given]
        self.draws = any(draws(step.op) for step in steps)
        self.path = recorder.guards
        self.outputs = {name: self._on(view) for name, view in returned.items()}
        self.devices = _devices_of(uses.reads + uses.made)
        self._steps: list[Step] = []
        self._guards = 0
        self._rehearse(recorder.steps, steps, inputs, results + effects)
        self._calls = _calls_of(self._steps)
        self._program: Program | None = None
        self._may_compile = self.devices == {CPU}
        self.bytes = sum(place.nbytes() for place in set(self._places.values()))

    @property
    def saves_arithmetic(self) -> bool:
        """Whether it has a large step that is quicker once compiled, if that need not be exact."""
        return any(map(is_narrow_convolution, map(attrgetter("bound"), self._steps)))

    def capture(self) -> None:
        """Make each run of steps on one GPU a graph.

        The rehearsal has warmed their kernels up in this thread. The recording would not do: its
        backward pass ran in another thread, and cuDNN keeps its plans for each thread apart.
        """
        captured: Calls = []
        for device, steps in groupby(self._steps, attrgetter("graph_device")):
            calls = _calls_of(steps)
            captured += [Graph(device, calls)] if device and len(calls) > 2 else calls
        self._calls = captured

    def compile(self, exact: bool) -> None:
        """Run its small operations as machine code, if it is on the CPU.

        With ``exact``, only those that then have the same results bit for bit. The first replay
        that could use the code compares it with torch instead, step by step.
        """

        def build() -> bool:
            from torchrl_ext.trace.native.program import Program  # only long runs pay for LLVM

            handed_out = map(Tensor.untyped_storage, self.outputs.values())
            private = set(self._places.values()).difference(handed_out)
            self._program = Program([step[:2] for step in self._steps], exact, private)
            return True

        if self._may_compile:
            self._may_compile = False
            self._keep_machine_code_unless(fault_of(build))

    def replay(self, inputs: Values, exact: bool = False) -> list[object]:
        """Return what the guards were. Inputs that the call changes wait for ``commit``.

        It stops at the first guard that does not hold. The steps after it were never meant for
        this data, and on a GPU their errors could not be caught. With ``exact`` it rounds as the
        recorded call does.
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
                calls = program.calls or [partial(self._try, program)]
            try:
                for call in calls:
                    call()
            except _Diverged as diverged:
                return list(diverged.args)
        return self.path

    def commit(self, inputs: Values) -> None:
        for index, held in self._written:
            as_tensor(inputs[index]).copy_(held)

    @cached_property
    def _input_arrays(self) -> list[tuple[int, np.ndarray]]:
        return [(index, held.numpy()) for index, held in self._inputs]

    def _try(self, program: "Program") -> None:
        """Make one replay with torch, and take up the machine code if it does the same."""
        self._keep_machine_code_unless(program.compare_with_torch())

    def _keep_machine_code_unless(self, fault: str | None) -> None:
        if fault:
            self._program = None
            warn(f"A trace is replayed by torch, and so more slowly, since LLVM fails: {fault}.")

    def _rehearse(
        self,
        recorded: list[Operation],
        steps: list[Operation],
        inputs: list[View],
        effects: list[View],
    ) -> None:
        """Go back to the start of the recorded call, and bind each of ``steps`` as it comes.

        Its ``effects`` have to come out as they did. All memory is left as it was found.
        """
        expected = _values(effects)
        now = Snapshot(
            map(_as_recorded, Uses(recorded).changes), self.devices if self.draws else ()
        )

        def repeat() -> bool:
            drawn = _rewind(recorded)
            self._fill(inputs, _values(inputs))
            for step in steps:
                self._steps += self._guard(step) if step.op in GUARDS else self._tried(step)
                # The generator is not where it was: other threads may draw from it too.
                self._fill(step.changes + step.made, drawn.get(id(step), []))
            return all(map(is_repeated, map(self._on, effects), expected))

        try:
            fault = fault_of(repeat)
        finally:
            now.restore()
        if fault:
            raise Untraceable(f"its recording cannot be repeated: {fault}")

    def _tried(self, step: Operation) -> list[Step]:
        """Run a step, and return the quick way to do it, or the plain way if that differs."""
        device, quick = _graph_device(step, self._constants), list[Step]()

        def bind_quickly() -> bool:
            quick.extend(Step(part, bind(part), device) for part in simplified(self._bound(step)))
            return True

        # Each way has tensors of its own on the same memory, since a faulty one may resize them.
        bound, unbound = self._bound(step), fault_of(bind_quickly)
        plain = bind_plainly(bound, step.before.is_grad_enabled)
        if not (quick or unbound):
            return []
        written = list(map(self._on, step.changes + step.made))
        differs = fault_against(_calls_of(quick), plain, written, draws(step.op), is_same)
        return [Step(bound, plain, device)] if unbound or differs else quick

    def _guard(self, step: Operation) -> list[Step]:
        """Check the next guard, and return the step that does so in a replay."""
        bound, earlier = self._bound(step), self.path[: self._guards]
        expected, self._guards = self.path[self._guards], self._guards + 1
        read: Callable[..., object] = Tensor.item if step.op is READ_SCALAR else torch.equal
        tensors = bound.args

        def check() -> None:
            found = read(*tensors)
            if found != expected and repr(found) != repr(expected):  # a NaN is unequal to itself
                raise _Diverged(*earlier, found)

        run([check])
        return [Step(bound, [check])]

    def _fill(self, views: list[View], values: list[Tensor]) -> None:
        for view, value in zip(views, values, strict=False):
            run([partial(self._on(view).copy_, value)])

    def _bound(self, step: Operation) -> Bound:
        return Bound(step.op, *map_leaves(View, self._on, [step.args, step.kwargs, step.results]))

    def _on(self, view: View) -> Tensor:
        return view.on(self._places.get(view.memory, view.storage))


def as_tensor(value: Tensor | np.ndarray) -> Tensor:
    """Unlike ``torch.as_tensor``, this does not move it to torch's default device."""
    return value if isinstance(value, Tensor) else torch.from_numpy(value)


def _calls_of(steps: Iterable[Step]) -> Calls:
    return [call for step in steps for call in step.calls]


def _devices_of(views: Iterable[View]) -> set[torch.device]:
    return {view.storage.device for view in views}


def _as_recorded(view: View) -> Tensor:
    """On the recorded call's own memory."""
    return view.on(view.storage)


def _has_memory(view: View) -> bool:
    """Autograd's zeros and tensors that wrap others have none. To read it would end the process."""
    tensor = _as_recorded(view)
    return not tensor.is_quantized and bool(view.storage.data_ptr() or not tensor.numel())


def _values(views: list[View]) -> list[Tensor]:
    """Copies of what the recorded call's own memory holds now."""
    return [_as_recorded(view).clone() for view in views]


def _rewind(steps: list[Operation]) -> dict[int, list[Tensor]]:
    """Undo the steps' changes. Return what those that draw had written, by their ``id``."""
    drawn = {}
    for step in reversed(steps):
        if draws(step.op):
            drawn[id(step)] = _values(step.changes + step.made)
        step.before.restore()
    return drawn


def _graph_device(step: Operation, constants: set[int]) -> torch.device | None:
    """Where a graph can hold it. It may freeze a constant of the CPU's, such as ``tensor(0.5)``."""

    def counts(view: View) -> bool:
        is_number = view.storage.device == CPU and not view.window[1]
        return not (is_number and view.memory in constants)

    places = _devices_of(filter(counts, step.reads + step.made))
    alone = len(places) == 1 and not isinstance(step.op, Callout)
    return next(filter(has_graphs, places), None) if alone else None
