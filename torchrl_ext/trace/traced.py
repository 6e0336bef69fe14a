"""Run a call from a tape whenever that is known to give what the call would, and is quicker.

This is the package's entry point. ``Traced`` decides for each call whether to replay a tape, to
record a new one, to check one against the eager call, or to run eagerly.

Recordings, changes of state and replays that fail are paid from a *retrace budget*, to which each
good replay adds. Once it is spent, all calls run eagerly.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.common.devices import ambient_autocast, random_state, warn_of_no_graph
from torchrl_ext.common.findings import warn
from torchrl_ext.trace.calls import (
    ENTANGLED,
    Call,
    Inputs,
    as_tensors,
    drop_gradients,
    is_entangled,
    other_generators,
    record_call,
    refuse_inputs,
    refuse_side_effects,
)
from torchrl_ext.trace.checks import CheckedTape
from torchrl_ext.trace.garbage import without_gc
from torchrl_ext.trace.nested import map_nested
from torchrl_ext.trace.race import Race, race_for
from torchrl_ext.trace.record import MAX_BYTES, Untraceable
from torchrl_ext.trace.state import PythonState, global_modes
from torchrl_ext.trace.tape import Tape, Tensors, Values, as_tensor
from torchrl_ext.trace.trial import Snapshot

# How many paths through a call get a tape, for one shape of its inputs.
MAX_BRANCHES = 4
# The first few shapes are recorded when they come again, and later ones when they come often.
FEW_SHAPES, OFTEN = 4, 6
# Compiling costs what some 300 replays then save. A run that gets this far usually goes on.
COMPILE_AT = 128
# A tape with this much memory saves some ten times as much a replay, so it is compiled sooner.
LARGE_TAPE_BYTES, COMPILE_LARGE_AT = 2**21, 16

# Tracing stops once it has cost this much more than it has saved. A long run saves up to the cap.
RETRACE_BUDGET, MAX_BUDGET = 100, 1000
# Recording a call and trying its tape takes about as long as 30 replays save.
COST_OF_RECORDING, GAIN_OF_A_REPLAY = 10, 1 / 3
# A miss is a call that none of the tapes for its shapes can make.
COST_OF_A_NEW_SHAPE, COST_OF_A_CHANGE, COST_OF_A_MISS = 0.25, 1, 2
# A further shape or path gets a tape only while this much is left.
BUDGET_FOR_A_TAPE = 2 * COST_OF_RECORDING
# A draw outside torch may have been another thread's, so the call gets a few tries.
COST_OF_A_FOREIGN_DRAW = RETRACE_BUDGET / 4

_TENSOR_FORM = attrgetter("shape", "dtype", "requires_grad")
_ARRAY_FORM = attrgetter("shape", "dtype")


class Traced:
    """Stands in for calls of one module or function, such as a loss with its backward pass.

    A tape reads weights, buffers and inputs afresh, and draws new random numbers. All else is
    frozen in it, so there is one only if all of that can be watched, and it is dropped when any of
    it changes. As a last defence, it is checked against the eager call from time to time.

    Args:
        module: What the calls read, apart from their inputs and settings.
        name: What messages call the whole, such as ``"FastUpdateHook: the update"``.
        root: What they call the module, such as ``"loss"``.
        unit: What they call the calls, such as ``"updates"``.
        trained: The parameters whose gradients the call returns. The caller may change the list.
            A call without any keeps torch's bits when it is compiled.

    Attributes:
        active: False once it has given up.
        reason: Why it has given up, if it has.
        setback: Why the latest call was eager although it has not given up, if that is known.
        calls: How many it has been asked for.
        captures: Whether it may make CUDA graphs. None can be made while a collector runs in
            another thread, since that waits for the whole GPU at each step.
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
        self._by_shape: dict[Hashable, list[CheckedTape]] = {}
        """By the inputs' shapes, one for each path through the call, the latest used first."""
        self._sightings: Counter[Hashable] = Counter()
        self._budget = float(RETRACE_BUDGET)
        self._first_replayed = 0
        """The first call whose results came from a tape, counting from 1."""
        self._was_replayed = False
        """Whether the latest call ran none of the module's Python."""
        self._race: Race | None = None
        self._is_exact = True
        """Whether machine code has to give torch's bits."""
        self._warned: set[str] = set()
        self._last_change: Callable[[], str] = lambda: "a setting or a global mode"

    def __call__(
        self, call: Call, inputs: Inputs, settings: object = (), undisturbed: bool = False
    ) -> Tensors:
        """Return ``call(inputs)``, from a tape if possible.

        Args:
            call: It takes a dict like ``inputs``, and returns a dict of tensors. A result named
                ``("set", key)`` takes the place of the input of that key.
            inputs: All tensors or all arrays. For arrays, ``call`` may be given tensors.
            settings: All that ``call`` reads apart from the module and the inputs.
            undisturbed: Says that no code of the user's has run since the last call, so that the
                Python state need not be looked at.

        Returns:
            The results, which the next call may overwrite. Each replay of one tape returns the same
            dict, with the same tensors.

        Raises:
            RuntimeError: If a tape whose results have been used turns out to be wrong.
        """
        self.calls += 1
        if self._race is None:
            return self._run(call, inputs, settings, undisturbed)
        if self._race.needs_replays:
            replay = partial(self._run, call, inputs, settings, undisturbed)
            return self._time_a_replay(self._race, replay)
        return self._time_an_eager_call(self._race, partial(call, inputs))

    @property
    def changes_nothing(self) -> bool:
        """Whether the call is known to leave all as it was, but for the random state."""
        return {bool(tape.changed) for tape in self._tapes()} == {False}

    @property
    def untrained(self) -> list[Tensor]:
        """The other watched parameters. A call has to return their gradients, and not set them."""
        trained = set(self._trained)
        trainable = self._state.trainable if self._state else []
        return [param for param in trainable if param not in trained]

    def random_states(self) -> Callable[[], None]:
        """Note the generators that the call may draw from, and return what puts them back."""
        return random_state({device for tape in self._tapes() for device in tape.devices})

    def pass_over(self, reason: str) -> None:
        """Count a call that the caller makes eagerly, and warn once for each reason."""
        self.calls += 1
        self._warn_once(reason)

    def _time_a_replay(self, race: Race, run: Callable[[], Tensors]) -> Tensors:
        started = perf_counter()
        results = run()
        if self._was_replayed:  # and not checked, or recorded
            race.replayed.append(perf_counter() - started)
        return results

    def _time_an_eager_call(self, race: Race, run: Callable[[], Tensors]) -> Tensors:
        started = perf_counter()
        results = run()
        race.eager.append(perf_counter() - started)
        self._was_replayed = False
        if race.is_over:
            self._race = None
            if race.is_lost:
                self._give_up(race.reason)
        return results

    def _run(self, call: Call, inputs: Inputs, settings: object, undisturbed: bool) -> Tensors:
        """Replay the tape that fits the inputs, if there is one. This runs at every step."""
        self.setback = None
        if self.active and not (undisturbed and self._was_replayed):
            self._drop_stale_tapes((settings, global_modes()))
        self._was_replayed = False
        if not self.active:
            return call(inputs)
        values = list(inputs.values())
        form = _ARRAY_FORM if values and type(values[0]) is np.ndarray else _TENSOR_FORM
        shape = (*inputs, *map(form, values))
        candidates = self._by_shape.get(shape)
        if candidates is None:
            return self._call_new_shape(shape, call, inputs)
        # Each replay that fails shows more of what the guards are on these inputs.
        path: list[object] = []
        for checked in candidates:
            tape = checked.tape
            if tape.path[: len(path)] != path:
                continue
            if tape.written_inputs and is_entangled(values, tape.written_inputs):
                self._spend(COST_OF_A_MISS, ENTANGLED)
                return call(inputs)
            if checked.replays + 1 == checked.compile_at:
                tape.compile(self._is_exact)
            if checked.is_due(values):
                before = tape.snapshot()
                path = _replay_exactly(tape, values, before)
            else:
                before, path = None, tape.replay(values)
            if path is tape.path:
                if checked is not candidates[0]:
                    candidates.remove(checked)
                    candidates.insert(0, checked)
                checked.replays += 1
                if before is None:
                    return self._accept(checked, values)
                return self._check(checked, before, call, inputs)
            place = checked.place_of_last_guard(path)
        return self._call_new_path(shape, call, inputs, path[-1], place)

    def _call_new_path(
        self, shape: Hashable, call: Call, inputs: Inputs, guard: object, place: str
    ) -> Tensors:
        """Make a call whose guard at ``place`` fits no tape, and record it if that is an ``if``."""
        is_branch = type(guard) is bool
        if is_branch and len(self._by_shape[shape]) < MAX_BRANCHES and self._can_afford_a_tape():
            return self._record(shape, call, inputs)
        self._spend(
            COST_OF_A_MISS,
            f"it takes numbers out of tensors, or branches on the data{place}. Keep them in "
            "tensors, and choose with torch.where",
        )
        return call(inputs)

    def _accept(self, checked: CheckedTape, values: Values) -> Tensors:
        """Hand out the results of a replay."""
        if checked.first_unchecked is None:
            checked.first_unchecked = self.calls
            self._first_replayed = self._first_replayed or self.calls
        self._was_replayed = True
        self._budget += GAIN_OF_A_REPLAY
        checked.tape.commit(values)
        return checked.tape.outputs

    def _call_new_shape(self, shape: Hashable, call: Call, inputs: Inputs) -> Tensors:
        """Make a call whose shapes have no tape, and record it if they seem to recur."""
        self._sightings[shape] += 1
        seen = self._sightings[shape]
        if len(self._sightings) <= FEW_SHAPES:
            # A first call is left alone: it may fill caches, and its shape may never come again.
            return call(inputs) if seen == 1 else self._record(shape, call, inputs)
        if seen >= OFTEN and self._can_afford_a_tape():
            return self._record(shape, call, inputs)
        if seen == 1:
            reason = "the shape of its input keeps changing. Pad it to a few sizes"
            self._spend(COST_OF_A_NEW_SHAPE, reason)
        return call(inputs)

    def _drop_stale_tapes(self, settings: object) -> None:
        """Forget all tapes if anything has changed that they have frozen."""
        if ambient_autocast():
            self._give_up("autocast is on")
        elif torch.is_anomaly_enabled():
            self._give_up("anomaly detection is on")
        elif settings != self._settings:
            self._settings = settings
            self._forget()
            self._spend(COST_OF_A_CHANGE)
        elif self._state is not None and not self._state.unchanged():
            self._last_change = self._state.what_changed
            self._forget()
            self._spend(COST_OF_A_CHANGE)

    @without_gc()
    def _record(self, shape: Hashable, call: Call, inputs: Inputs) -> Tensors:
        """Make the call eagerly, and keep a tape of it if it can be repeated."""
        try:
            refuse_inputs(inputs)
            roots = {self._root: self._module, "the optimizer's weights": tuple(self._trained)}
            state = self._state = self._state or PythonState(roots)
        except Untraceable as problem:
            self._give_up(str(problem))
            return call(inputs)
        generators = other_generators()
        recorded = record_call(call, inputs, state, self._trained)
        try:
            refuse_side_effects(recorded.record, state, self._trained)
            if generators == other_generators():
                self._adopt(shape, CheckedTape(recorded, state), state, inputs)
            else:
                reason = "it draws random numbers outside torch. Use torch.rand and its like"
                self._spend(COST_OF_A_FOREIGN_DRAW, reason)
        except Untraceable as problem:
            self._give_up(str(problem))
        return recorded.outputs

    def _adopt(
        self, shape: Hashable, checked: CheckedTape, state: PythonState, inputs: Inputs
    ) -> None:
        """Use a new tape from the next call on."""
        is_update = bool(self._trained)
        if not self._by_shape:  # the first tape decides for all, so that they round alike
            saves_arithmetic = is_update and checked.tape.trains_a_convolution
            self._race = race_for(checked, state, saves_arithmetic)
            self._is_exact = self._race is not None or not is_update
            if saves_arithmetic:  # a few replays repay the compiling
                checked.tape.compile(self._is_exact)
        is_large = is_update and checked.tape.bytes >= LARGE_TAPE_BYTES
        checked.compile_at = COMPILE_LARGE_AT if is_large else COMPILE_AT
        if not is_update:  # a minibatch is not in step with the episodes
            checked.watch_flags(as_tensors(inputs.values()))
        self._by_shape.setdefault(shape, []).insert(0, checked)
        try:
            if self.captures:
                checked.tape.capture()
        except RuntimeError as error:
            self.captures = False
            warn_of_no_graph(self._name, error)
        self._spend(COST_OF_RECORDING)

    @without_gc()
    def _check(self, checked: CheckedTape, before: Snapshot, call: Call, inputs: Inputs) -> Tensors:
        """Undo a replay, compare it with the eager call, and return the results of that."""
        assert self._state is not None
        # To put an equal tensor in an input's place, as recurrent modules may, is to leave it.
        given = {("set", key): as_tensor(value) for key, value in inputs.items()}
        # What the replay has left behind: copies of the inputs with its changes, and all else.
        left, replayed = map_nested(Tensor, Tensor.clone, [given, checked.surroundings()])
        checked.tape.commit(list(left.values()))
        replayed |= left | checked.tape.outputs
        before.restore()
        if checked.is_recorded_again:
            again = record_call(call, inputs, self._state, self._trained)
            results = again.outputs
        else:
            again, results = None, call(inputs)
        eager = given | results | checked.surroundings()
        difference = checked.judge(replayed, eager, list(inputs.values()), again)
        if difference is not None:
            self._fail(difference)
        if checked.rounds_otherwise:  # or the clock would decide how the run rounds
            self._race = None
        return results

    def _fail(self, difference: Hashable) -> None:
        """Give up after a failed check, and raise if results of a tape have been used."""
        reason = (
            f"its trace disagreed with the eager call on {difference}, so it reads or changes "
            "something that cannot be watched"
        )
        if not self._first_replayed:
            self._give_up(reason)
            return
        starts = {checked.first_unchecked for checked in chain(*self._by_shape.values())}
        first = min(filter(None, starts), default=self._first_replayed)
        unit, last = self._unit, self.calls - 1
        self._warned.add(reason)  # the error says it
        self._give_up(reason)
        drop_gradients(self._trained)
        raise RuntimeError(
            f"{self._name} was traced wrongly: {reason}. Its {unit} {first} to {last} may be "
            f"wrong, and if the difference is rare, any from {self._first_replayed} on. Go back to "
            "a checkpoint from before them. Then keep that state in a tensor or an attribute of "
            f"the {self._root}, or do without the fast path. Any further {unit} run eagerly."
        )

    def _tapes(self) -> list[Tape]:
        return [checked.tape for checked in chain(*self._by_shape.values())]

    def _can_afford_a_tape(self) -> bool:
        held = sum(tape.bytes for tape in self._tapes())
        return held < MAX_BYTES and self._budget > BUDGET_FOR_A_TAPE

    def _spend(self, cost: float, reason: str | None = None) -> None:
        """Take ``cost`` from the retrace budget, and give up for ``reason`` if none is left."""
        self._budget, self.setback = min(self._budget, MAX_BUDGET) - cost, reason
        if self._budget < 0:
            self._give_up(
                reason or f"{self._last_change()} keeps changing. Keep such numbers in buffers"
            )

    def _forget(self) -> None:
        self._state = self._race = None
        self._by_shape.clear()
        self._sightings.clear()

    def _give_up(self, reason: str) -> None:
        self.active, self.reason = False, reason
        self._forget()
        self._warn_once(reason)

    def _warn_once(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warn(f"{self._name} runs eagerly, because {reason}.")


def _replay_exactly(tape: Tape, values: Values, before: Snapshot) -> list[object]:
    """Replay for a check. An error counts as a failed guard: the eager call says what is wrong."""
    try:
        return tape.replay(values, True)
    except (RuntimeError, IndexError):
        before.restore()
        return [None]
