"""Run a call from a tape whenever that is known to give what the call would."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchrl_ext.speed.recorder import Recorder, Untraceable, View
from torchrl_ext.speed.state import PythonState
from torchrl_ext.speed.tape import Tape

Tensors = dict[Any, Tensor]

MAX_SHAPES = 4
AUDIT_EVERY = 256
# Tracing stops if it has cost this many eager calls more than it has saved.
PATIENCE, COST_OF_RECORDING = 100, 10


class Traced:
    """Stands in for calls of one module, such as a loss with its backward pass.

    A tape reads weights, buffers and inputs afresh, and draws new random numbers. All else is
    frozen in it, so it is dropped when any of that changes. As a last defence, it is compared with
    the eager call on its 1st, 2nd, 4th, ... replay.
    """

    def __init__(self, module: nn.Module, name: str, trained: Sequence[Tensor] = ()) -> None:
        self._module, self._name, self._trained = module, name, trained
        self.active = True
        self._state: PythonState | None = None
        self._settings: Any = None
        self._tapes: dict[Hashable, Tape | None] = {}
        self._replays: dict[Hashable, int] = {}
        self._credit = PATIENCE

    def refresh(self, settings: Any) -> None:
        """Drop the tapes if the module, or the caller's ``settings``, have changed."""
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            self.give_up("autocast is on")
        elif settings != self._settings or (self._state and not self._state.unchanged()):
            self._settings, self._state = settings, None
            self._tapes.clear()
            self._replays.clear()
            self._spend(1, "its Python attributes keep changing. Keep such numbers in buffers")

    def __call__(self, call: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
        """Return ``call(inputs)``. The next call may overwrite the result."""
        if not self.active:
            return call(inputs)
        tensors = list(inputs.values())
        shape = (*inputs, *[(each.shape, each.dtype, each.requires_grad) for each in tensors])
        tape = self._tapes.get(shape)
        if tape is not None:
            count = self._replays[shape] = self._replays.get(shape, 0) + 1
            audit = not (count & (count - 1) and count % AUDIT_EVERY)
            if audit or tape.has_guards:
                return self._replay_with_care(tape, call, inputs, audit)
            tape.replay(tensors)
            return self._accept(tape, tensors)
        if shape in self._tapes:
            return self._record(shape, call, inputs)
        # A first call is left alone: it may fill caches, and its shape may never come again.
        if len(self._tapes) < MAX_SHAPES:
            self._tapes[shape] = None
        self._spend(1, "the shape of its input keeps changing")
        return call(inputs)

    def give_up(self, reason: str) -> None:
        if self.active:
            warnings.warn(f"{self._name} runs eagerly, because {reason}.", stacklevel=1)
        self.active, self._state = False, None
        self._tapes.clear()

    def _spend(self, cost: int, reason: str) -> None:
        self._credit -= cost
        if self._credit < 0:
            self.give_up(reason)

    def _record(
        self, shape: Hashable, call: Callable[[Tensors], Tensors], inputs: Tensors
    ) -> Tensors:
        try:
            if any(each.requires_grad for each in inputs.values()):
                raise Untraceable("its input carries a gradient")
            state = self._state or PythonState(self._module)
            # The tape tells inputs by their memory, so each needs its own.
            copies = {
                key: each.clone(memory_format=torch.contiguous_format)
                for key, each in inputs.items()
            }
            views = [View(each) for each in copies.values()]
        except Untraceable as problem:
            self.give_up(str(problem))
            return call(inputs)
        generators = _other_generators()
        with Recorder() as recorder:
            outputs = call(copies)
        for key, each in copies.items():
            if each.shape == inputs[key].shape and not torch.equal(each, inputs[key]):
                inputs[key].copy_(each)
        trained = {View(each).memory for each in self._trained}
        others = [each for key, each in recorder.differentiated.items() if key not in trained]
        problems = {
            recorder.problem: recorder.problem is not None,
            "each call changes its Python attributes": not state.unchanged(),
            "it draws random numbers outside torch": generators != _other_generators(),
            "gradients reach a tensor that the optimizer does not hold": trained
            and any(not each.is_leaf or each.grad is not None for each in others),
        }
        if any(problems.values()):
            self.give_up(next(str(problem) for problem, found in problems.items() if found))
        else:
            self._state, self._tapes[shape] = state, Tape(recorder, views, outputs)
            self._spend(COST_OF_RECORDING, "it had to be traced again too often")
        return outputs

    def _accept(self, tape: Tape, tensors: list[Tensor]) -> Tensors:
        tape.commit(tensors)
        self._credit = min(self._credit + 1, 10 * PATIENCE)
        return tape.outputs

    def _replay_with_care(
        self, tape: Tape, call: Callable[[Tensors], Tensors], inputs: Tensors, audit: bool
    ) -> Tensors:
        tensors, undo = list(inputs.values()), _undoer(tape)
        try:
            holds = tape.replay(tensors)
        except (RuntimeError, IndexError):  # it may have run past a guard that does not hold
            holds = False
        if holds and not audit:
            return self._accept(tape, tensors)
        undo()
        replayed, eager = tape.outputs, call(inputs)
        if not holds:
            self._spend(2, "it takes numbers out of tensors, or branches on the data")
        elif replayed.keys() != eager.keys() or not all(
            _agree(replayed[k], eager[k]) for k in eager
        ):
            self.give_up("a trace disagreed with the eager call, so it reads something unseen")
        return eager


def _undoer(tape: Tape) -> Callable[[], None]:
    saved = [(memory, memory.clone()) for memory in tape.changed]
    generators = map(_generator, tape.devices) if tape.draws else ()
    states = [(generator, generator.get_state()) for generator in generators]

    def undo() -> None:
        for memory, values in saved:
            memory.copy_(values)
        for generator, state in states:
            generator.set_state(state)

    return undo


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


def _other_generators() -> Any:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:]


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    if replayed.shape != eager.shape or not eager.is_floating_point() or not eager.numel():
        return torch.equal(replayed, eager)
    scale = eager.detach().nan_to_num(0, 0, 0).abs().max().item()  # some GPU sums vary in order
    return torch.allclose(replayed, eager, rtol=1e-4, atol=1e-5 * scale, equal_nan=True)
