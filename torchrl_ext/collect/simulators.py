"""Step the Gymnasium environments inside TorchRL's ``GymWrapper`` directly.

This follows ``GymLikeEnv._step``, and does its translation on arrays.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from gymnasium import Env
from numpy.typing import ArrayLike
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Categorical, OneHot, Unbounded
from torchrl.envs import EnvBase, GymWrapper

from torchrl_ext.collect.arrays import Arrays, flatten, to_arrays
from torchrl_ext.collect.traced_function import StepMonitor
from torchrl_ext.collect.wrappers import runs_only_library_code

_SPECS_WITHOUT_ENCODING = (Bounded, Unbounded, Categorical, Binary)


class SimulatorLayer:
    """The innermost layer: one ``GymWrapper``, or a ``SerialEnv`` of nothing but such wrappers.

    Args:
        env: The wrapper or the ``SerialEnv``.
        wrappers: The wrappers, which are ``[env]`` in the first case.
        simulators: The Gymnasium environment in each wrapper.
        monitor: The collector's.
    """

    def __init__(
        self,
        env: EnvBase,
        wrappers: Sequence[GymWrapper],
        simulators: Sequence[Env],
        monitor: StepMonitor,
    ) -> None:
        self._env = env
        self._wrappers = wrappers
        self._monitor = monitor
        self._simulators = simulators
        self._frame_skips = [wrapper.wrapper_frame_skip for wrapper in wrappers]
        self.identity = [env.output_spec, env.input_spec, *self._simulators, *self._frame_skips]
        # A layer is built before each rollout, and most are only compared with the one in use.
        self._has_read_specs = False

    def step(self, data: Arrays) -> Arrays:
        if not self._has_read_specs:
            self._read_specs()
        actions = self._decode(data[self._action_key])
        if self._batch_size:
            rows = [self._step_one(index, actions[index, ...]) for index in range(len(actions))]
        else:
            rows = [self._step_one(0, actions)]
        if self._runs_user_code:
            self._monitor.eager_calls += 1

        observations, rewards, terminated, truncated = zip(*rows, strict=True)
        following = self._encode_observations(observations)
        following[self._reward_key] = _like(self._zero_reward, rewards)
        following["terminated"] = np.array(terminated, bool).reshape(*self._batch_size, 1)
        following["truncated"] = np.array(truncated, bool).reshape(*self._batch_size, 1)
        following["done"] = following["terminated"] | following["truncated"]
        return following

    def fallback_reasons(self) -> Iterator[tuple[str, str | None]]:
        return iter(())

    def _step_one(self, index: int, action: np.ndarray) -> tuple[ArrayLike, float, bool, bool]:
        """Repeat an action for the wrapper's frame skip, and sum the rewards."""
        given = int(action.item()) if self._acts_by_index and action.size == 1 else action
        total = 0.0
        for _ in range(self._frame_skips[index]):
            observation, reward, terminated, truncated, _ = self._simulators[index].step(given)
            if reward is not None:
                total = total + cast(float, reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated

    def _read_specs(self) -> None:
        env, wrapper = self._env, self._wrappers[0]
        self._batch_size = tuple(env.batch_size)
        self._runs_user_code = not all(map(runs_only_library_code, self._simulators))
        self._action_key = wrapper.action_key
        self._action_spec = wrapper.action_spec
        self._acts_by_index = isinstance(self._action_spec, (OneHot, Categorical))
        self._reward_key = wrapper.reward_key
        self._zero_reward = env.reward_spec.zero().numpy()
        self._observation_key, spec = next(iter(env.observation_spec.items(True, True)))
        is_plain = isinstance(spec, _SPECS_WITHOUT_ENCODING)
        self._zero_observation = spec.zero().numpy() if is_plain else None
        self._has_read_specs = True

    def _decode(self, actions: np.ndarray) -> np.ndarray:
        """Do ``spec.to_numpy``, without torch for the usual specs."""
        spec = self._action_spec
        if type(spec) is OneHot and not spec.use_register:
            return actions.astype(np.int64).argmax(-1)
        if type(spec).to_numpy in (Bounded.to_numpy, Categorical.to_numpy):
            return actions
        return spec.to_numpy(torch.from_numpy(actions), safe=False)

    def _encode_observations(self, observations: Sequence[ArrayLike]) -> Arrays:
        if self._zero_observation is not None and not isinstance(observations[0], Mapping):
            return {self._observation_key: _like(self._zero_observation, observations)}
        pairs = zip(self._wrappers, observations, strict=True)
        rows = [TensorDict(wrapper.read_obs(observation)) for wrapper, observation in pairs]
        return to_arrays(flatten(TensorDict.stack(rows) if self._batch_size else rows[0].clone()))


def _like(zeros: np.ndarray, values: Sequence[ArrayLike]) -> np.ndarray:
    """Return the simulators' ``values`` in the shape and the dtype of ``zeros``."""
    try:
        return np.array(values, zeros.dtype).reshape(zeros.shape)
    except ValueError:  # numbers among arrays of one number
        return np.array(list(map(np.ravel, values)), zeros.dtype).reshape(zeros.shape)
