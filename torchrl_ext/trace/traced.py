"""Run a call from a tape whenever that is known to give what the call would, and is quicker."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import attrgetter
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.common.devices import CPU, ambient_autocast, random_state, warn_of_no_graph
from torchrl_ext.common.findings import warn
from torchrl_ext.trace.plan import Uses, memory_of
from torchrl_ext.trace.recorder import MAX_BYTES, Recorder, Untraceable, View
from torchrl_ext.trace.recording import Recording, Tensors, comparable, other_generators
from torchrl_ext.trace.recurrent import recorded_whole
from torchrl_ext.trace.state import PythonState, global_modes
from torchrl_ext.trace.tape import Tape, Values, as_tensor
from torchrl_ext.trace.trial import Snapshot, is_same

Inputs = Mapping[Any, Tensor | np.ndarray]
Call = Callable[[Any], Tensors]
_TENSOR_FORM, _ARRAY_FORM = (
    attrgetter("shape", "dtype", "requires_grad"),
    attrgetter("shape", "dtype"),
)

MAX_BRANCHES = 4
# The first few shapes are recorded when they come again, and later ones when they come often.
FEW_SHAPES, OFTEN = 4, 6
# Compiling costs what some 300 replays then save.
COMPILE_AT = 128
# Tracing stops if it has cost this much more than it has saved. Recording a call and trying its
# tape takes about as long as 30 replays save.
RETRACE_BUDGET, COST_OF_RECORDING, GAIN_OF_A_REPLAY = 100, 10, 1 / 3
# A replay saves several microseconds on each operation, in which this much memory can be read.
# It saves some more on the Python around them, even if there is hardly any operation.
BYTES_SAVED_PER_STEP, BYTES_SAVED_PER_CALL = 2**16, 2**20
# The best of this many calls of each kind counts. A replay loses only by more than the noise.
TIMED_CALLS, NOISE = 6, 1.1
_ENTANGLED = (
    "it changes an input in place that is not contiguous, or shares its memory with another. "
    "Clone that input first"
)


@dataclass
class _Race:
    """The seconds that calls took, first from the tape and then eagerly."""

    reason: str
    """What to say if the tape loses."""
    replayed: list[float] = field(default_factory=list)
    eager: list[float] = field(default_factory=list)


class Traced:
    """Stands in for calls of one module or function, such as a loss with its backward pass.

    A tape reads weights, buffers and inputs afresh, and draws new random numbers. All else is
    frozen in it, so there is one only if all of that can be watched, and it is dropped when any of
    it changes. As a last defence, it is compared with the eager call from time to time.

    Messages call the whole ``name``, the module ``root`` and the calls ``unit``. ``trained`` are
    the parameters whose gradients the call returns.

    Attributes:
        reason: Why it has given up, if it has.
        setback: Why the latest call was eager although it has not given up, if that is known.
        calls: How many it has been asked for.
    """

    def __init__(
        self, module: object, name: str, root: str, unit: str, trained: Sequence[Tensor] = ()
    ) -> None:
        self._module, self._trained = module, trained
        self._name, self._root, self._unit = name, root, unit
        self.active = self.captures = True
        self.reason: str | None = None
        self.setback: str | None = None
        self.calls = 0
        self._state: PythonState | None = None
        self._settings: object = None
        self._recordings: dict[Hashable, list[Recording]] = {}
        """By the shape of the input, one for each way through the call, the latest used first."""
        self._sightings: Counter[Hashable] = Counter()
        self._unconfirmed: dict[Recording, int] = {}
        """The first call that each has made since it last agreed with the eager call."""
        self._first_replayed = 0
        self._told: set[str] = set()
        self._credit, self._only_replayed = float(RETRACE_BUDGET), False
        self._race: _Race | None = None
        self._is_exact = True
        self._last_change: Callable[[], str] = lambda: "a setting or a global mode"

    def __call__(
        self,
        call: Call,
        inputs: Inputs,
        settings: object = (),
        undisturbed: bool = False,
    ) -> Tensors:
        """Return ``call(inputs)``. The next call may overwrite the result.

        The inputs are all tensors or all arrays, and ``call`` may be given either for arrays.
        ``settings`` is all that ``call`` reads apart from the module and the inputs.
        ``undisturbed`` says that no code of the user's has run since the last call.
        A result named ``("set", key)`` takes the place of the input of that key.

        Raises:
            RuntimeError: If a tape whose results have been used turns out to be wrong.
        """
        self.calls += 1
        race = self._race
        if race is None:
            return self._run(call, inputs, settings, undisturbed)
        started = perf_counter()
        if len(race.replayed) < TIMED_CALLS:
            results = self._run(call, inputs, settings, undisturbed)
            race.replayed += [perf_counter() - started] if self._only_replayed else []
            return results
        results, self._only_replayed = call(inputs), False
        race.eager.append(perf_counter() - started)
        if len(race.eager) == TIMED_CALLS:
            self._race = None
            if min(race.replayed) > NOISE * min(race.eager):
                self._give_up(race.reason)
        return results

    @property
    def changes_nothing(self) -> bool:
        """Whether the call is known to leave all as it was, but for the random state."""
        return {bool(tape.changed) for tape in self._tapes()} == {False}

    @property
    def untrained(self) -> list[Tensor]:
        """The other watched parameters. A call has to return their gradients, and not set them."""
        known = set(map(id, self._trained))
        trainable = self._state.trainable if self._state else []
        return [param for param in trainable if id(param) not in known]

    def random_states(self) -> Callable[[], None]:
        """Note the generators that the call may draw from, and return what puts them back."""
        return random_state({device for tape in self._tapes() for device in tape.devices})

    def pass_over(self, reason: str) -> None:
        """Count a call that the caller makes eagerly, and warn once for each reason."""
        self.calls += 1
        self._tell(reason)

    def _tell(self, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            warn(f"{self._name} runs eagerly, because {reason}.")

    def _tapes(self) -> list[Tape]:
        return [recording.tape for recording in chain(*self._recordings.values())]

    def _run(self, call: Call, inputs: Inputs, settings: object, undisturbed: bool) -> Tensors:
        self.setback = None
        if self.active and not (undisturbed and self._only_replayed):
            self._drop_stale_tapes((settings, global_modes()))
        self._only_replayed = False
        if not self.active:
            return call(inputs)
        values = list(inputs.values())
        form = _ARRAY_FORM if values and type(values[0]) is np.ndarray else _TENSOR_FORM
        shape = (*inputs, *map(form, values))
        if recordings := self._recordings.get(shape):
            latest = recordings[0]
            if latest.replays + 1 == COMPILE_AT:
                latest.tape.compile(self._is_exact)
            if latest.tape.path or latest.written_inputs or latest.is_due(values):
                return self._replay_with_care(shape, call, inputs)
            latest.tape.replay(values)
            return self._accept(latest, values)
        # A first call is left alone: it may fill caches, and its shape may never come again.
        seen = self._sightings[shape] = self._sightings[shape] + 1
        if len(self._sightings) <= FEW_SHAPES:
            return call(inputs) if seen == 1 else self._record(shape, call, inputs)
        if seen >= OFTEN and self._can_afford_a_tape():
            return self._record(shape, call, inputs)
        if seen == 1:
            self._spend(0.25, "the shape of its input keeps changing. Pad it to a few sizes")
        return call(inputs)

    def _can_afford_a_tape(self) -> bool:
        held = sum(tape.bytes for tape in self._tapes())
        return held < MAX_BYTES and self._credit > 2 * COST_OF_RECORDING

    def _drop_stale_tapes(self, settings: object) -> None:
        state = self._state
        if ambient_autocast():
            self._give_up("autocast is on")
        elif torch.is_anomaly_enabled():
            self._give_up("anomaly detection is on")
        elif settings != self._settings or (state and not state.unchanged()):
            if state and settings == self._settings:
                self._last_change = state.what_changed
            self._settings = settings
            self._forget()
            self._spend(1)

    def _forget(self) -> None:
        self._state = self._race = None
        self._recordings.clear()
        self._sightings.clear()
        self._unconfirmed.clear()

    def _give_up(self, reason: str) -> None:
        self.active, self.reason = False, reason
        self._forget()
        self._tell(reason)

    def _spend(self, cost: float, reason: str | None = None) -> None:
        self._credit, self.setback = self._credit - cost, reason
        if self._credit < 0:
            self._give_up(
                reason or f"{self._last_change()} keeps changing. Keep such numbers in buffers"
            )

    def _record(self, shape: Hashable, call: Call, inputs: Inputs) -> Tensors:
        tensors = list(map(as_tensor, inputs.values()))
        try:
            if any(tensor.requires_grad for tensor in tensors):
                raise Untraceable("its input carries a gradient. Detach it")
            list(map(View, tensors))  # which refuses those that a tape cannot hold
            roots = {self._root: self._module, "the optimizer's weights": tuple(self._trained)}
            state = self._state = self._state or PythonState(roots)
        except Untraceable as problem:
            self._give_up(str(problem))
            return call(inputs)
        generators = other_generators()
        recorder, views, outputs = self._recorded(call, inputs, state)
        try:
            self._refuse_side_effects(recorder, state)
            if generators != other_generators():
                # It may have been another thread, so the call gets a few more tries.
                reason = "it draws random numbers outside torch. Use torch.rand and its like"
                self._spend(RETRACE_BUDGET / 4, reason)
            else:
                self._adopt(shape, Recording(recorder, views, outputs, state), state, tensors)
        except Untraceable as problem:
            self._give_up(str(problem))
        return outputs

    def _recorded(
        self, call: Call, inputs: Inputs, state: PythonState
    ) -> tuple[Recorder, list[View], Tensors]:
        """Make the call, and return its record, the inputs as that knows them, and its results."""
        given = list(map(as_tensor, inputs.values()))
        # The tape tells inputs by their memory, so each needs its own.
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in given]
        views, watched = list(map(View, copies)), comparable(state).values()
        before = Snapshot(watched, {CPU, *map(attrgetter("device"), [*watched, *given])})
        with Recorder() as recorder, recorded_whole(state.objects, recorder):
            outputs = call(dict(zip(inputs, copies, strict=True)))
        written = memory_of(Uses(recorder.steps).changes)
        changed = [
            index
            for index, (new, old) in enumerate(zip(copies, given, strict=True))
            # A write may be undone within the call, or be made where the recorder cannot see it.
            if new.shape == old.shape and (views[index].memory in written or not is_same(new, old))
        ]
        if any(map(partial(_is_entangled, given), changed)):  # the copies made it another call
            before.restore()
            self._drop_gradients()
            recorder.problem = _ENTANGLED
            return recorder, views, call(inputs)
        for index in changed:
            given[index].copy_(copies[index])
        return recorder, views, outputs

    def _drop_gradients(self) -> None:
        for param in self._trained:
            param.grad = None

    def _refuse_side_effects(self, recorder: Recorder, state: PythonState) -> None:
        if recorder.problem is not None:
            raise Untraceable(recorder.problem)
        if not state.unchanged():
            raise Untraceable(
                f"each call changes its Python attributes, such as {state.what_changed()}. "
                "Change a buffer in place instead"
            )
        known = {id(param.untyped_storage()) for param in (*self._trained, *state.trainable)}
        others = [x for memory, x in recorder.differentiated.items() if memory not in known]
        if self._trained and any(not x.is_leaf or x.grad is not None for x in others):
            raise Untraceable(
                "gradients reach a tensor that the optimizer does not hold. Detach that tensor"
            )

    def _adopt(
        self, shape: Hashable, recording: Recording, state: PythonState, inputs: list[Tensor]
    ) -> None:
        if not self._recordings:
            self._plan_race(recording, state)
        if not self._trained:  # a minibatch is not in step with the episodes
            recording.watch_flags(inputs)
        self._recordings.setdefault(shape, []).insert(0, recording)
        try:
            if self.captures:
                recording.tape.capture()
        except RuntimeError as error:
            self.captures = False
            warn_of_no_graph(self._name, error)
        self._spend(COST_OF_RECORDING)

    def _plan_race(self, recording: Recording, state: PythonState) -> None:
        """Time the tape if so much memory is involved that it could lose.

        Such a tape is compiled only as far as it keeps the eager call's bits, so the clock never
        decides a result.
        """
        saved = BYTES_SAVED_PER_CALL + BYTES_SAVED_PER_STEP * recording.steps
        gains = bool(self._trained) and recording.tape.saves_arithmetic
        could_lose = state.cost + (0 if gains else recording.tape.bytes) > saved
        self._is_exact = could_lose or not self._trained
        reason = "a replay takes longer than the call itself, "
        if state.cost > recording.tape.bytes:
            reason += f"with {state.largest()} to watch for changes. Keep large data in tensors"
        else:
            reason += "whose time goes into arithmetic"
        self._race = _Race(reason) if could_lose else None
        if gains:  # a few replays repay the compiling
            recording.tape.compile(self._is_exact)

    def _accept(self, recording: Recording, values: Values) -> Tensors:
        self._first_replayed = self._first_replayed or self.calls
        self._unconfirmed.setdefault(recording, self.calls)
        recording.replays += 1
        self._only_replayed = True
        recording.tape.commit(values)
        self._credit = min(self._credit + GAIN_OF_A_REPLAY, 10 * RETRACE_BUDGET)
        return recording.tape.outputs

    def _replay_with_care(self, shape: Hashable, call: Call, inputs: Inputs) -> Tensors:
        values, recordings = list(inputs.values()), self._recordings[shape]
        known: list[object] = []
        for recording in recordings:
            tape = recording.tape
            if tape.path[: len(known)] != known:
                continue
            if any(map(partial(_is_entangled, values), recording.written_inputs)):
                self._spend(2, _ENTANGLED)
                return call(inputs)
            undo, is_due = recording.undoer(), recording.is_due(values)
            try:
                path = tape.replay(values, is_due)
            except (RuntimeError, IndexError):  # the eager call says what is wrong with the data
                path = [None]
            if path == tape.path:
                recordings.sort(key=lambda other: other is not recording)
                if is_due:
                    return self._compare(recording, undo, call, inputs)
                return self._accept(recording, values)
            undo()
            known = path  # up to the one that failed, the guards are what the call would find
            place = "".join(recording.places[len(known) - 1 : len(known)])
        if type(known[-1]) is bool and len(recordings) < MAX_BRANCHES and self._can_afford_a_tape():
            return self._record(shape, call, inputs)
        self._spend(
            2,
            f"it takes numbers out of tensors, or branches on the data{place}. Keep them in "
            "tensors, and choose with torch.where",
        )
        return call(inputs)

    def _compare(
        self, recording: Recording, undo: Callable[[], None], call: Call, inputs: Inputs
    ) -> Tensors:
        """Follows a replay. Take that back, and return the results of the eager call."""
        assert self._state is not None
        # To put an equal tensor in an input's place, as recurrent modules may, is to leave it.
        given = {("set", key): as_tensor(value) for key, value in inputs.items()}
        left, replayed = _cloned(given), _cloned(recording.surroundings())
        recording.tape.commit(list(left.values()))
        replayed |= left | recording.tape.outputs
        undo()
        again = recording.is_recorded_again
        recorded = self._recorded(call, inputs, self._state) if again else None
        results = recorded[2] if recorded else call(inputs)
        recording.replays += 1
        eager = given | results | recording.surroundings()
        difference = recording.judge(replayed, eager, list(inputs.values()), recorded)
        if difference is not None:
            self._fail(difference)
        elif not recording.is_in_doubt:
            self._unconfirmed.pop(recording, None)
        if recording.rounds_otherwise:  # or the clock would decide how the run rounds
            self._race = None
        return results

    def _fail(self, difference: Hashable) -> None:
        """Give up, and raise if results of a tape have been used."""
        reason = (
            f"its trace disagreed with the eager call on {difference}, so it reads or changes "
            "something that cannot be watched"
        )
        if not self._first_replayed:
            self._give_up(reason)
            return
        unit, last = self._unit, self.calls - 1
        first = min(self._unconfirmed.values(), default=self._first_replayed)
        self._told.add(reason)
        self._give_up(reason)
        self._drop_gradients()
        raise RuntimeError(
            f"{self._name} was traced wrongly: {reason}. Its {unit} {first} to {last} may be "
            f"wrong, and if the difference is rare, any from {self._first_replayed} on. Go back to "
            "a checkpoint from before them. Then keep that state in a tensor or an attribute of "
            f"the {self._root}, or do without the fast path. Any further {unit} run eagerly."
        )


def _is_entangled(inputs: Values, index: int) -> bool:
    """Whether a write to this input may do otherwise than a write to a contiguous copy of it."""
    tensors = list(map(as_tensor, inputs))
    written = tensors.pop(index)
    start, end = written.data_ptr(), written.data_ptr() + written.nbytes
    storages = map(Tensor.untyped_storage, tensors)
    is_shared = any(start - other.nbytes() < other.data_ptr() < end for other in storages)
    return is_shared or not written.is_contiguous()


def _cloned(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}
