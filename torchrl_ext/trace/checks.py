"""A tape, and the checks against the eager call that show that it is still right.

In case something escapes the watch on Python state, some replays are undone and compared with the
eager call. A check covers the results, the inputs, the watched tensors of up to 16 MB, any memory
that the tape writes, and the random state.

Checks start with the first two replays, and grow rarer until they are 150 to 250 replays apart.
Their times are irregular, so they cannot fall into step with episodes, and they are the same in
every run. A policy or a transform is also checked the first three times that each flag among its
inputs is set, such as ``"done"`` or ``"is_init"``.

Another thread may draw random numbers meanwhile, as a replay buffer with ``prefetch`` does. That
fails no check: see ``CheckedTape.judge``. So while any other thread is alive, a check misses a draw
from Python's or NumPy's generator that has no effect on the call's operations.
"""

import random
import threading
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.common.devices import CPU, generator_state
from torchrl_ext.trace.calls import RecordedCall, comparable, other_generators
from torchrl_ext.trace.nested import map_nested
from torchrl_ext.trace.record import TensorRef, Uses
from torchrl_ext.trace.state import PythonState
from torchrl_ext.trace.tape import Tape, Tensors, Values
from torchrl_ext.trace.trial import is_close, is_same

# The gap to the next check is as long as the run so far, up to this many replays, times a random
# factor from this range.
USUAL_GAP, GAP_FACTORS = 200, (0.75, 1.25)
# A flag that is seldom set, such as "done", may open a way through the code that no other does.
CHECKS_FOR_A_FLAG = 3
# A factor on the tolerances of a single operation, since a call makes many.
SLACK_OF_A_CALL = 10
# A mean may cancel to pure rounding, as PPO's KL does on a rollout's first minibatch.
ROUNDING_OF_A_MEAN = 1e-6


class CheckedTape:
    """One path through a call: its tape, and when and how that is checked against the eager call.

    Args:
        call: The eager call that the tape is made from.
        state: What that call can read.

    Attributes:
        replays: How often the tape has run to its end.
        compile_at: The replay before which it is compiled. Its owner sets that.
        first_unchecked: The first call that it has made since it last passed a check, if any.
        steps: How many operations the eager call makes.
        is_recorded_again: Whether the eager call of a check is to be recorded too.
        rounds_otherwise: Whether the tape has been seen to differ from the eager call in rounding.
    """

    def __init__(self, call: RecordedCall, state: PythonState) -> None:
        self._state = state
        self._watched = comparable(state)
        self._digest = self._digest_of(call)
        self.tape = Tape(*call)
        self.steps = len(call.record.steps)
        self._places = call.record.places
        self.replays = self.compile_at = 0
        self.first_unchecked: int | None = None
        self.is_recorded_again = self.rounds_otherwise = False
        self._next_check = 0
        self._gaps = random.Random(0)  # its own generator, so that a run is the same each time
        self._flags = Counter[int]()
        """How many checks are left for each boolean input."""

    def watch_flags(self, inputs: Sequence[Tensor]) -> None:
        """Have a check the first few times that each boolean one of ``inputs`` is set."""
        for index, tensor in enumerate(inputs):
            if tensor.dtype is torch.bool and tensor.is_cpu:
                self._flags[index] = CHECKS_FOR_A_FLAG

    def is_due(self, inputs: Values) -> bool:
        """Whether the next replay, on ``inputs``, is to be checked."""
        return self.replays >= self._next_check or bool(self._flags and self._set_flags(inputs))

    def place_of_last_guard(self, path: Sequence[object]) -> str:
        """Where the code is at which a replay that took ``path`` has stopped, for a message."""
        # A replay may also stop with an error, in a tape that has no guard.
        return "".join(self._places[len(path) - 1 : len(path)])

    def surroundings(self) -> dict[str, Tensor]:
        """What a call may change besides its inputs and results: memory, and the generators."""
        found = dict(self._watched)
        for number, tensor in enumerate(self.tape.changed):
            found[f"changed tensor {number}"] = tensor
        for device in self.tape.devices | {CPU}:
            found[f"the random state of {device}"] = generator_state(device)
        found["the random state outside torch"] = torch.tensor(hash(other_generators()), device=CPU)
        return found

    def judge(
        self, replayed: Tensors, eager: Tensors, inputs: Values, again: RecordedCall | None
    ) -> Hashable | None:
        """Compare a replay with the eager call, and set the time of the next check.

        Another thread may draw a number or write a weight between the two. No comparison of numbers
        can tell that from a fault. So from then on the eager call is recorded, and the tape stands
        if the call has made the very operations that the tape has.

        Args:
            replayed: The results of the replay, and its ``surroundings``.
            eager: The same for the eager call.
            inputs: What both were given.
            again: The record of the eager call, if ``is_recorded_again``.

        Returns:
            The name of something in which they differ, or None if the tape is not to blame.
        """
        if unlike := _forms(replayed) ^ _forms(eager):
            name, *_ = min(unlike, key=str)
            return name
        unequal = [name for name in eager if not is_same(replayed[name], eager[name])]
        wrong = [name for name in unequal if not _is_rounding(replayed[name], eager[name])]
        # Rounding may tip a comparison or an argmax. A recorded call rounds as the tape does.
        self.is_recorded_again |= bool(unequal)
        if not wrong:
            self.rounds_otherwise |= bool(unequal)
        elif not self._could_be_others(unequal):
            return wrong[0]
        elif again is None:
            self._next_check = 0  # the next call decides
            return None
        elif self._digest_of(again) != self._digest:
            return wrong[0]
        gap = min(self.replays, USUAL_GAP) * self._gaps.uniform(*GAP_FACTORS)
        self._next_check = self.replays + round(gap) - 1  # the checked replay counts too
        self._flags -= Counter(self._set_flags(inputs))
        self.first_unchecked = None
        return None

    def _set_flags(self, inputs: Values) -> list[int]:
        # This comes before every step, and searching bytes takes a tenth of the time of any().
        return [index for index in self._flags if 1 in np.asarray(inputs[index]).tobytes()]

    def _could_be_others(self, unequal: list[Hashable]) -> bool:
        """Whether another thread or process could have caused these differences."""
        is_exposed = self.tape.draws or not self.surroundings().keys().isdisjoint(unequal)
        is_shared = any(tensor.is_cpu and tensor.is_shared() for tensor in self._watched.values())
        return is_exposed and (is_shared or threading.active_count() > 1)

    def _digest_of(self, call: RecordedCall) -> int:
        """A number that two records share if they do the same to the same watched memory."""
        steps = call.record.steps
        watched = [TensorRef(tensor) for tensor in self._state.tensors if not tensor.is_complex()]
        known = watched + call.inputs + Uses(steps).made
        numbers = {ref.memory: number for number, ref in enumerate(known)}

        def name(ref: TensorRef) -> object:
            # Any other memory holds a constant, such as that of torch.tensor(0.5).
            memory = numbers[ref.memory] if ref.memory in numbers else _hash_of_contents(ref)
            return memory, ref.window, ref.dtype

        operations = [(getattr(step.op, "__name__", ""), step.args, step.kwargs) for step in steps]
        results = None if call.record.problem else map_nested(Tensor, TensorRef, call.outputs)
        return hash(repr(map_nested(TensorRef, name, [operations, results])))


def _hash_of_contents(ref: TensorRef) -> int:
    if not ref.storage.data_ptr():  # autograd's tensors of zeros have no memory
        return 0
    whole = torch.empty(0, dtype=torch.uint8, device=ref.storage.device).set_(ref.storage)
    return hash(whole.numpy(force=True).tobytes())


def _forms(tensors: Tensors) -> set[tuple[Hashable, ...]]:
    return {
        (name, tensor.shape, tensor.dtype, tensor.device, tensor.layout)
        for name, tensor in tensors.items()
    }


def _is_rounding(replayed: Tensor, eager: Tensor) -> bool:
    """Some sums on a GPU vary in their order."""
    floor = 0 if eager.ndim else ROUNDING_OF_A_MEAN
    return is_close(replayed, eager, slack=SLACK_OF_A_CALL, floor=floor)
