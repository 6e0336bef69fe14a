"""Bring a Gymnasium simulator back to the middle of its episode, by playing that episode again.

The record is made at the innermost environment, so a replay runs none of its wrappers.
Simulators have no common way to save their state, but one that starts from the same state and gets
the same actions repeats itself. The last observation shows whether it did.
"""

from collections import deque
from collections.abc import Callable
from copy import deepcopy
from typing import TypedDict

import numpy as np
from gymnasium import Env
from gymnasium.utils.env_checker import data_equivalence
from torchrl.checkpoint import GlobalRNGState

from torchrl_ext.common.interceptors import Interceptors
from torchrl_ext.common.origins import is_library_code
from torchrl_ext.common.saving import Resumable
from torchrl_ext.host.environments import GENERATOR
from torchrl_ext.resume.attributes import LIBRARIES, Attributes, attributes_of, restore_attributes

MAX_STEPS = 110_000  # an Atari game lasts at most 108,000 frames
_NUMBERS = (np.number, int)


# What a reset started from. "global" holds the process's random generators, and is kept for a
# user's simulator. "emulator" is kept for Atari.
_Start = TypedDict(
    "_Start",
    {"args": tuple, "kwargs": dict, "attributes": Attributes, "global": dict, "emulator": object},
    total=False,
)


class _Progress(TypedDict):
    start: _Start
    actions: list[object] | None
    """None if there were too many to keep."""
    observation: object


class Replay(Resumable[_Progress]):
    """Keeps a simulator's state from before its last reset, and the actions since.

    Its name, and the keys of its progress, are in users' saves.
    """

    def __init__(self, simulator: Env, interceptors: Interceptors) -> None:
        self._simulator, self._name = simulator, type(simulator).__name__
        self._is_users = not is_library_code(type(simulator), LIBRARIES)
        self._emulator = getattr(simulator, "ale", None)
        self._step, self._reset = simulator.step, simulator.reset  # which a replay does not record
        # A collector makes its first reset when it is built, so that one is not seen here. A
        # resumed program has made the same reset, if it seeds its environments.
        self._start: _Start = {}
        self._actions: deque[object] = deque(maxlen=MAX_STEPS + 1)
        self._observation: object = None
        interceptors.add(simulator, "step", self._record_step)
        interceptors.add(simulator, "reset", self._record_reset)

    def progress(self) -> _Progress:
        return {
            "start": self._start,
            "actions": list(self._actions) if len(self._actions) <= MAX_STEPS else None,
            "observation": self._observation,
        }

    def go_on(self, progress: _Progress) -> None:
        """Replay the episode, and raise unless it leads to the saved observation."""
        start, actions = progress["start"], progress["actions"]
        if actions is None:
            raise ValueError(f"an episode of {self._name} was over {MAX_STEPS:,} steps long")
        if start:
            self._rewind(deepcopy(start))
        for action in actions:
            self._observation = self._step(deepcopy(action))[0]
        if not data_equivalence(self._observation, progress["observation"], exact=True):
            hint = "" if start else ", in a first episode that was not seeded"
            raise ValueError(f"a replay of {self._name} led to another observation{hint}")
        self._start = start
        self._actions.extend(actions)

    def _record_step(self, step: Callable[[object], tuple], action: object) -> tuple:
        # The collector may write its next action into the same array.
        self._actions.append(action if isinstance(action, _NUMBERS) else deepcopy(action))
        results = step(action)
        self._observation = results[0]
        return results

    def _record_reset(self, reset: Callable[..., tuple], *args: object, **kwargs: object) -> tuple:
        simulator = self._simulator
        start: _Start = {"args": args, "kwargs": kwargs}
        if self._is_users:  # it may carry anything from one episode into the next
            start["attributes"] = attributes_of(simulator)
            start = deepcopy(start)
            start["global"] = GlobalRNGState().state_dict()
        else:
            simulator.np_random  # noqa: B018  (this makes one, if it has none yet)
            start["attributes"] = attributes_of(simulator, [GENERATOR])
        if self._emulator is not None:
            start["emulator"] = self._emulator.cloneState(include_rng=True)
        results = reset(*args, **kwargs)
        self._start, self._observation = start, results[0]
        self._actions.clear()
        return results

    def _rewind(self, start: _Start) -> None:
        restore_attributes(self._simulator, start["attributes"])
        if self._is_users:
            GlobalRNGState().load_state_dict(start["global"])
        if self._emulator is not None:
            self._emulator.restoreState(start["emulator"])
        self._observation = self._reset(*start["args"], **start["kwargs"])[0]
