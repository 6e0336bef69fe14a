"""Step a Gymnasium vector environment, and get whole transitions out of any autoreset mode.

The last step of an episode always has its true final observation. The modes differ in where the
first observation of the next episode comes from:

- ``DISABLED``: from a reset of just the environments that have finished, which is made here.
- ``SAME_STEP``: from that last step itself, which has the final one in ``info["final_obs"]``.
- ``NEXT_STEP``: from one more step, which is no transition. Where ``resets`` knows a way around
  that step, this mode is treated like ``DISABLED``.
"""

from collections.abc import Iterable
from itertools import compress
from typing import Any, TypedDict

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate
from numpy.typing import ArrayLike

from torchrl_ext.collect.actions import EnvAction
from torchrl_ext.collect.arrays import Arrays, any_set
from torchrl_ext.collect.observations import Observations
from torchrl_ext.collect.resets import autoreset_mode, with_reset_mask
from torchrl_ext.collect.spaces import unsupported
from torchrl_ext.collect.wrappers import runs_only_library_code
from torchrl_ext.common.rollouts import TRAJ_IDS

RETURN = "episode_reward"
REWARD = ("next", "reward")
TERMINATED = ("next", "terminated")
TRUNCATED = ("next", "truncated")
ONLY_RESET = "_only_reset"
"""Set where an environment spent the step on a reset. Only ``NEXT_STEP`` mode has this key."""


class EpisodesProgress(TypedDict):
    """The running episodes as a checkpoint holds them, so these keys cannot change."""

    observation: list[np.ndarray]
    returns: np.ndarray
    ids: np.ndarray
    real: np.ndarray


class EnvStepper:
    """Steps a vector environment, and keeps each episode's observation, return and trajectory id.

    Attributes:
        has_started: Whether there are episodes to go on with. If not, :meth:`reset` comes next.
        observation: What the policy acts on next, with nothing one-hot.
        next_id: The first trajectory id that has not been used.
        spends_steps_on_resets: Whether some steps are no transitions.
        runs_user_code: Whether a step runs code of the user's, which could change the policy.
    """

    def __init__(self, env: VectorEnv, next_id: int = 0) -> None:
        self.env = env
        self.next_id = next_id
        self.has_started = False
        self._observations = Observations(env.single_observation_space)
        self._stepped_env = env
        self._mode = autoreset_mode(env)
        if self._mode is AutoresetMode.NEXT_STEP and (resettable := with_reset_mask(env)):
            self._stepped_env = resettable
            self._mode = AutoresetMode.DISABLED
        # Stepping these directly saves the vector environment's copies and its merging of infos.
        self._single_envs = []
        if type(env) is SyncVectorEnv:
            self._single_envs = env.envs
            self._mode = AutoresetMode.DISABLED
        self.spends_steps_on_resets = self._mode is AutoresetMode.NEXT_STEP
        self._is_reset_due = np.zeros(env.num_envs, bool)

    def reset(self, **kwargs: Any) -> None:
        """Start new episodes in all environments. ``kwargs`` go to the environment's ``reset``."""
        num_envs = self.env.num_envs
        observation, _ = self.env.reset(**kwargs)
        self.observation = self._observations.read_batch(observation)
        shape = next(iter(self.observation.values())).shape
        if shape[:1] != (num_envs,):
            raise ValueError(
                f"the environment's reset must give an observation for each of its {num_envs} "
                f"environments, and gave the shape {shape}. For EnvPool, leave batch_size unset."
            )
        self._returns = np.zeros(num_envs, np.float32)
        self._ids = np.zeros(num_envs, np.int64)
        self.renumber(np.ones(num_envs, bool))

        # Such workers still make a reset that was due before reset(), in place of the next step.
        inner = self.env.unwrapped
        keeps_due_resets = isinstance(inner, AsyncVectorEnv) and not inner.shared_memory
        if not keeps_due_resets:
            self._is_reset_due = np.zeros(num_envs, bool)
        self._start()

    def step(self, action: EnvAction) -> tuple[Arrays, Arrays]:
        """Step every environment.

        Returns:
            The next observation, and the step's other entries in a rollout, each of the shape
            ``[envs]``: the reward, the two flags, the return before the step and the trajectory id.
        """
        following, reward, terminated, truncated, info = self._step_all(action)
        try:
            reward = np.array(reward, np.float32).reshape(len(terminated))
        except ValueError:  # numbers mixed with arrays, or several for each environment
            reward = _one_reward_each(reward)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        signals: Arrays = {
            TRAJ_IDS: self._ids,
            RETURN: self._returns,
            REWARD: reward,
            TERMINATED: terminated,
            TRUNCATED: truncated,
        }
        previous, self.observation = self.observation, following
        self._returns = self._returns + reward
        done = terminated | truncated
        if self.spends_steps_on_resets:
            signals[ONLY_RESET] = self._is_reset_due
            self._returns[self._is_reset_due] = 0
            self._is_reset_due = done
        if not any_set(done):
            return following, signals

        self._returns[done] = 0
        self.renumber(done)
        if self._mode is AutoresetMode.DISABLED:
            self._reset_some(done)
        elif self._mode is AutoresetMode.SAME_STEP:
            following = _with_rows(following, done, self._final_rows(info, done))
        elif len(following) > 1:
            # The next action is ignored, but a final observation's mask may leave the policy none.
            self.observation = _with_rows(following, done, _rows_of(previous, done))
        return following, signals

    def cut_short(self, envs: np.ndarray) -> None:
        """Start new episodes where the mask ``envs`` is set, though the old ones have not ended."""
        if self._mode is not AutoresetMode.DISABLED:
            raise unsupported(f"resetting only some of this environment, in {self._mode} mode")
        self._returns[envs] = 0
        self.renumber(envs)
        self._reset_some(envs)

    def abandon(self) -> None:
        """Give up the episodes after a step broke off, since it is not known who has made it."""
        self.has_started = False
        self._is_reset_due = np.ones_like(self._is_reset_due)

    def renumber(self, envs: np.ndarray) -> None:
        """Give new trajectory ids to the environments where the mask ``envs`` is set."""
        first_id = self.next_id
        self.next_id += int(np.count_nonzero(envs))
        self._ids = self._ids.copy()  # the last step may still hold it
        self._ids[envs] = np.arange(first_id, self.next_id)

    def progress(self) -> EpisodesProgress:
        """Return where the episodes stand, for :meth:`go_on`."""
        return {
            "observation": list(self.observation.values()),
            "returns": self._returns,
            "ids": self._ids,
            "real": ~self._is_reset_due,
        }

    def go_on(self, progress: EpisodesProgress) -> None:
        """In place of a reset, for environments that have been brought back to where they were."""
        self.observation = dict(zip(self._observations.parts, progress["observation"], strict=True))
        self._returns = progress["returns"]
        self._ids = progress["ids"]
        self._is_reset_due = ~progress["real"]
        self._start()

    def _start(self) -> None:
        self.runs_user_code = not runs_only_library_code(self.env)
        self.has_started = True

    def _step_all(self, action: EnvAction) -> tuple[Arrays, Any, Any, Any, Any]:
        """Return what the vector environment's ``step`` does, with the observation read."""
        if not self._single_envs:
            observation, reward, terminated, truncated, info = self._stepped_env.step(action)
            return self._observations.read_batch(observation), reward, terminated, truncated, info
        actions = action if type(action) is np.ndarray else iterate(self.env.action_space, action)
        steps = [env.step(own) for env, own in zip(self._single_envs, actions, strict=True)]
        observation, reward, terminated, truncated, info = zip(*steps, strict=True)
        return self._observations.read_rows(observation), reward, terminated, truncated, info

    def _final_rows(self, info: dict[str, Any], done: np.ndarray) -> Arrays:
        """The last observations of the episodes that a same-step autoreset has just ended."""
        if "final_obs" not in info:
            raise KeyError(
                "the environment resets in the step that ends an episode, but gives no "
                "info['final_obs'] to bootstrap from. Have it give one, as Gymnasium's own do."
            )
        final = info["final_obs"]
        if isinstance(final, (dict, tuple)):  # of batches
            return _rows_of(self._observations.read_batch(final), done)
        return self._observations.read_rows(list(compress(final, done)))

    def _reset_some(self, envs: np.ndarray) -> None:
        """Reset the environments where the mask ``envs`` is set."""
        if self._single_envs:
            first = [env.reset()[0] for env in compress(self._single_envs, envs)]
            rows = self._observations.read_rows(first)
        else:
            batch, _ = self._stepped_env.reset(options={"reset_mask": envs})
            rows = _rows_of(self._observations.read_batch(batch), envs)
        self.observation = _with_rows(self.observation, envs, rows)


def blank_signals(num_envs: int) -> Arrays:
    """Return zeros in the form of the second result of :meth:`EnvStepper.step`."""
    numbers, flags = np.zeros(num_envs, np.float32), np.zeros(num_envs, bool)
    ids = np.zeros(num_envs, np.int64)
    return {TRAJ_IDS: ids, RETURN: numbers, REWARD: numbers, TERMINATED: flags, TRUNCATED: flags}


def _one_reward_each(rewards: Iterable[ArrayLike]) -> np.ndarray:
    rows = list(map(np.ravel, rewards))
    if other_sizes := set(map(len, rows)) - {1}:
        raise ValueError(
            f"a reward must be one number, and the environment gave {max(other_sizes)}. Combine "
            "them, as with gymnasium.wrappers.TransformReward."
        )
    return np.concatenate(rows).astype(np.float32)


def _rows_of(observation: Arrays, envs: np.ndarray) -> Arrays:
    return {key: array[envs] for key, array in observation.items()}


def _with_rows(observation: Arrays, envs: np.ndarray, rows: Arrays) -> Arrays:
    """Return a copy of ``observation`` with ``rows`` in place of those of ``envs``."""
    changed = {}
    for key, array in observation.items():
        changed[key] = array.copy()
        changed[key][envs] = rows[key]
    return changed
