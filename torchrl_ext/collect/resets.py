"""Reset finished environments at once, so that they do not spend a step on it and fall behind."""

import re
import sys
from typing import cast

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper

ALE_WITH_RESET_MASK = [0, 12, 1]  # the first release that is known to answer for every environment


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """Return the mode in which ``env`` starts new episodes, or raise if it does not say."""
    # Vector environments of one task share their metadata, so the attribute is the safer source.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(
            f"{type(env.unwrapped).__name__} does not say when it resets, so its final "
            "observations cannot be told from first ones. Set its metadata['autoreset_mode']."
        )
    return AutoresetMode(mode)


def with_reset_mask(env: VectorEnv) -> VectorEnv | None:
    """Return what obeys ``reset_mask`` in place of a next-step reset, or None if nothing does.

    No wrapped environment does. A user's wrapper is owed the reset step that its environment's
    metadata promise. Gymnasium's ``NormalizeObservation`` refuses a mask, and ``NormalizeReward``
    would forget every return.
    """
    if type(env) is CartPoleVectorEnv:
        return MaskedCartPole(env)
    if type(env) is AsyncVectorEnv:
        # Without shared memory, a worker would reset a second time.
        return env if env.shared_memory else None
    return env if _is_recent_ale(env) else None


class MaskedCartPole(VectorWrapper):
    """Gymnasium's native CartPole resets every cart, so this puts back those outside the mask."""

    env: CartPoleVectorEnv

    def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[np.ndarray, dict]:
        env, options = self.env, cast(dict, options)
        mask = options["reset_mask"]
        old_state, old_steps = cast(np.ndarray, env.state), env.steps
        _, info = env.reset(seed=seed, options=options | {"low": env.low, "high": env.high})
        state = cast(np.ndarray, env.state)
        state[:, ~mask] = old_state[:, ~mask]
        env.steps = np.where(mask, env.steps, old_steps)
        return state.T.astype(np.float32), info


def _is_recent_ale(env: VectorEnv) -> bool:
    ale = sys.modules.get("ale_py")
    if type(env) is not getattr(ale, "AtariVectorEnv", None):
        return False
    version = re.findall(r"\d+", vars(ale)["__version__"])
    return list(map(int, version)) >= ALE_WITH_RESET_MASK
