"""Sum the rewards of one simulator as it steps, beneath whatever changes them.

An episode ends when the simulator says so, or when it is reset, since a limit further out shows
in no other way. Whoever resets it for another reason calls ``abandon`` first.

There is a recorder for a single Gymnasium environment, one for a vector environment without parts,
and one for TorchRL's own. The first two are ``Resumable``, so their names and the form of their
``progress`` are in users' saves.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import ArrayLike
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.common.findings import Refusal, warn
from torchrl_ext.common.interceptors import Interceptors
from torchrl_ext.common.origins import derives_from
from torchrl_ext.common.rollouts import key_name, path_of
from torchrl_ext.common.saving import Resumable
from torchrl_ext.episodes.mailbox import WHOLE_TEAM, Episode
from torchrl_ext.host.environments import RESETS, STEP

GymStep = tuple[object, np.ndarray, ArrayLike, ArrayLike, Mapping[str, np.ndarray]]
"""Observation, reward, terminated, truncated and info."""


class RecorderSettings(NamedTuple):
    """What a recorder needs to know of the layers above its simulator."""

    put: Callable[[Episode], None]
    """Takes each finished episode."""
    repeats: int
    """The steps that TorchRL's frame skipping makes for one transition."""
    midway: bool
    """Whether the episodes under way have made steps already, and so do not count."""


class GymRecorder(Resumable[dict[str, tuple]]):
    """Records one Gymnasium environment: rewards beneath its wrappers, and steps above them.

    So a wrapper that repeats actions makes no episode longer. One that reports a termination while
    the simulator plays on, as for a lost life, ends none.
    """

    num_envs = 1
    _return: np.float64 | np.ndarray
    _is_terminated: ArrayLike

    def __init__(
        self, outermost: Env, settings: RecorderSettings, interceptors: Interceptors
    ) -> None:
        self._outermost, self._settings, self._interceptors = outermost, settings, interceptors
        self._clock = 0  # the transitions of all finished episodes
        self._has_stepped = False  # whether any step has reached the simulator
        self._begin()
        self._counts = not settings.midway
        self._intercept_simulator()
        interceptors.add(outermost, "step", self._step)
        interceptors.add(outermost, "reset", self._reset)

    def abandon(self) -> None:
        """Leave out the episode, if it is under way."""
        self._counts &= self._steps == 0

    def progress(self) -> dict[str, tuple]:
        return {
            "sums": (self._steps, self._return),
            "flags": (self._counts, self._is_over, self._is_terminated, self._has_stepped),
        }

    def go_on(self, progress: dict[str, tuple]) -> None:
        self._steps, self._return = progress["sums"]
        self._counts, self._is_over, self._is_terminated, self._has_stepped = progress["flags"]
        # The clock starts now, and will be given the episode's whole length.
        self._clock = 0 if self._is_over else -math.ceil(self._steps / self._settings.repeats)

    def _intercept_simulator(self) -> None:
        self._simulator = self._outermost.unwrapped
        self._interceptors.add(self._simulator, "step", self._step_simulator)
        self._interceptors.add(self._simulator, "reset", self._reset_simulator)

    def _step(self, step: Callable[..., GymStep], *args: object, **kwargs: object) -> GymStep:
        self._steps += 1
        results = step(*args, **kwargs)
        terminated, truncated = results[-3], results[-2]
        # A vector environment may wait a step with the reset, and a run may end before that.
        if truncated or (terminated and self._is_terminated):
            self._finish()
        return results

    def _reset(self, reset: Callable[..., object], *args: object, **kwargs: object) -> object:
        results = reset(*args, **kwargs)
        if self._outermost.unwrapped is not self._simulator:  # a wrapper has built another
            self._finish()
            self._intercept_simulator()
        if self._is_over:
            self._begin()
        return results

    def _step_simulator(
        self, step: Callable[..., GymStep], *args: object, **kwargs: object
    ) -> GymStep:
        results = step(*args, **kwargs)
        reward, self._is_terminated = results[1], results[-3]
        if reward is not None:
            self._return = self._return + reward  # not in place, since it may become an array
        self._has_stepped = True
        return results

    def _reset_simulator(
        self, reset: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        self._finish()
        self._begin()
        return reset(*args, **kwargs)

    def _begin(self) -> None:
        self._steps = 0
        self._return = np.float64(0)
        self._counts = True  # whether it will be reported
        self._is_terminated = False  # what the simulator itself last said
        self._is_over = False  # whether it has been finished, and waits for a reset

    def _finish(self) -> None:
        if self._is_over or not self._steps:
            return
        if not self._has_stepped:
            self._counts = False
            warn(
                "EpisodeStatsHook leaves out an episode, because no wrapper has called the step "
                f"method of {type(self._simulator).__name__}. Step it with self.env.step(action)."
            )
        length = math.ceil(self._steps / self._settings.repeats)
        self._clock += length
        self._is_over = True
        if self._counts:
            returns = {WHOLE_TEAM: float(self._return.mean())}
            self._settings.put(Episode(self._clock, length, returns))


class _BatchRecorder:
    """The sums of environments that step together, by environment and group of agents.

    Its attributes are those of a ``GymRecorder``, as arrays with a row for each environment.
    """

    def __init__(self, num_envs: int, groups: list[str], settings: RecorderSettings) -> None:
        self.num_envs, self._groups, self._settings = num_envs, groups, settings
        self._returns = np.zeros((num_envs, len(groups)))
        self._steps = np.zeros(num_envs, int)
        self._clocks = np.zeros(num_envs, int)
        self._counts = np.full(num_envs, not settings.midway)

    def abandon(self) -> None:
        """Leave out the episodes that are under way."""
        self._counts &= self._steps == 0

    def _finish(self, envs: np.ndarray) -> None:
        """End the episodes where the mask ``envs`` is true, and begin new ones."""
        lengths = np.ceil(self._steps / self._settings.repeats).astype(int)
        self._clocks[envs] += lengths[envs]
        for env in np.flatnonzero(envs & self._counts & (lengths > 0)):
            returns = dict(zip(self._groups, self._returns[env].tolist(), strict=True))
            self._settings.put(Episode(int(self._clocks[env]), int(lengths[env]), returns))
        self._returns[envs] = 0
        self._steps[envs] = 0
        self._counts[envs] = True


class VectorRecorder(_BatchRecorder, Resumable[dict[str, tuple]]):
    """Records a Gymnasium vector environment that has no parts, such as ALE's or EnvPool's."""

    def __init__(
        self, env: VectorEnv, settings: RecorderSettings, interceptors: Interceptors
    ) -> None:
        super().__init__(env.num_envs, [WHOLE_TEAM], settings)
        # Environments of one class share their metadata, so the attribute is the safer source.
        mode = getattr(env, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        next_step = AutoresetMode.NEXT_STEP
        self._spends_steps_on_resets = AutoresetMode(mode or next_step) is next_step
        self._has_score = derives_from(env, "envpool") and "reward_clip" in getattr(
            env, "config", {}
        )
        self._is_done = np.zeros(env.num_envs, bool)
        interceptors.add(env, "step", self._step)
        interceptors.add(env, "reset", self._reset)

    def progress(self) -> dict[str, tuple]:
        return {"sums": (self._steps, self._returns), "flags": (self._counts, self._is_done)}

    def go_on(self, progress: dict[str, tuple]) -> None:
        self._steps, self._returns = progress["sums"]
        self._counts, self._is_done = progress["flags"]
        self._clocks = -np.ceil(self._steps / self._settings.repeats).astype(int)

    def _step(self, step: Callable[..., GymStep], *args: object, **kwargs: object) -> GymStep:
        results = step(*args, **kwargs)
        _, reward, terminated, truncated, info = results
        stepped = ~(self._is_done & self._spends_steps_on_resets)
        self._is_done = ended = np.logical_or(terminated, truncated)
        if self._has_score:  # from before EnvPool clips rewards, or ends an episode with a life
            reward, ended = info["reward"], np.logical_or(info["terminated"], truncated)
        self._returns[:, 0] += np.ravel(reward) * stepped
        self._steps += stepped
        if ended.any():
            self._finish(ended)
        return results

    def _reset(self, reset: Callable[..., object], *args: ArrayLike, **kwargs: object) -> object:
        options = cast(Mapping[str, ArrayLike], kwargs.get("options") or {})
        chosen = options.get("reset_mask", args[0] if args else ...)  # EnvPool takes indices
        envs = np.zeros(self.num_envs, bool)
        envs[cast(np.ndarray, chosen)] = True
        self._finish(envs & ~self._is_done)  # after a lost life, EnvPool's game goes on
        self._is_done = self._is_done & ~envs
        return reset(*args, **kwargs)


class TorchRLRecorder(_BatchRecorder):
    """Records any other environment: rewards beneath its transforms, and resets above them.

    TorchRL resets an episode in the step that ends it, so the done flags need no reading.
    """

    def __init__(
        self,
        outermost: EnvBase,
        simulator: EnvBase,
        settings: RecorderSettings,
        interceptors: Interceptors,
    ) -> None:
        self._outermost, self._name = outermost, type(simulator).__name__
        self._reward_keys = sorted(map(path_of, simulator.reward_keys))
        groups = [key_name(key[:-1] if key[-1] == "reward" else key) for key in self._reward_keys]
        super().__init__(outermost.batch_size.numel(), groups, settings)
        interceptors.add(simulator, STEP, self._step)
        for name in RESETS:
            interceptors.add(outermost, name, self._reset)

    def _step(
        self, step: Callable[[TensorDictBase], TensorDictBase], tensordict: TensorDictBase
    ) -> TensorDictBase:
        mask = tensordict.get("_step", None)  # some environments may be told to wait
        stepped = True if mask is None else self._by_env(mask).any(1)
        following = step(tensordict)
        for group, key in enumerate(self._reward_keys):
            self._returns[:, group] += self._reward(following, key) * stepped
        self._steps += stepped
        return following

    def _reset(
        self,
        reset: Callable[..., TensorDictBase],
        tensordict: TensorDictBase | None = None,
        *args: object,
        **kwargs: object,
    ) -> TensorDictBase:
        envs = self._to_be_reset(tensordict)
        self._finish(envs)
        started = reset(tensordict, *args, **kwargs)
        self._steps[envs] = 0  # a transform may have made some, as NoopResetEnv does
        return started

    def _to_be_reset(self, tensordict: TensorDictBase | None) -> np.ndarray:
        """Go by the flag of the whole environment or, as a collector does, of any of its agents."""
        given = {} if tensordict is None else dict(tensordict.items(True, True))
        keys = [key for key in self._outermost.reset_keys if key in given]
        if not keys:
            return np.ones(self.num_envs, bool)
        if "_reset" in keys:
            keys = ["_reset"]
        flags = np.hstack([self._by_env(cast(Tensor, given[key])) for key in keys])
        return np.asarray(flags.any(1))

    def _reward(self, following: TensorDictBase, key: NestedKey) -> np.ndarray:
        """The mean over the agents, for each environment."""
        reward = following.get(key, None)
        if reward is None:
            raise Refusal(
                f"a step of {self._name} gives no {key_name(key)!r} of its own",
                so="EpisodeStatsHook has no return to count",
                fix="Compute the reward in the environment's _step, or remove the hook.",
            )
        return np.asarray(self._by_env(reward).mean(1))

    def _by_env(self, tensor: Tensor) -> np.ndarray:
        """As an array of shape ``[num_envs, -1]``."""
        return tensor.detach().cpu().double().numpy().reshape(self.num_envs, -1)
