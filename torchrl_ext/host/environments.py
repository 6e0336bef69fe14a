"""Look inside an environment of TorchRL or of Gymnasium.

An environment is a tree. A wrapper holds one environment, a batch such as a ``SerialEnv`` holds
several, and the leaves are the simulators. The walks here stay in this process, and
:mod:`~torchrl_ext.host.workers` goes on into the others.
"""

from collections.abc import Iterator
from typing import TypeAlias

from gymnasium import Env, Wrapper
from gymnasium.vector import VectorEnv, VectorWrapper
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.envs import EnvBase, TransformedEnv
from torchrl.envs.common import _EnvWrapper

AnyEnv: TypeAlias = EnvBase | Env | VectorEnv

STEP = "_step"
"""The method of a TorchRL environment that every step reaches, also from a ``TransformedEnv``."""
RESETS = ("_reset", "_reset_on_native_autoreset")
"""Its methods of which one is given the reset flags whenever an episode has ended."""

GENERATOR = "_np_random"
"""The attribute in which a Gymnasium environment keeps its random generator."""

# The attributes in which wrappers, batches and collectors keep what they hold, the likeliest first.
_INNER = ("base_env", "_env", "env", "_envs", "envs")


def wrapped_by(env: object) -> AnyEnv | None:
    """Return the environment whose steps ``env`` passes on, or None if ``env`` is no wrapper."""
    if isinstance(env, TransformedEnv):
        return env.base_env
    if isinstance(env, (Wrapper, VectorWrapper)):
        return env.env
    if not isinstance(env, _EnvWrapper):
        return None
    # A batched simulator that poses as one Gymnasium environment speaks no common language.
    expected = VectorEnv if env.batch_dims else Env
    return env._env if isinstance(env._env, expected) else None


def wrappers(env: AnyEnv) -> list[AnyEnv]:
    """Return ``env`` and all that it wraps, from the outside in, down to a simulator or a batch."""
    inner = wrapped_by(env)
    return [env] if inner is None else [env, *wrappers(inner)]


def inside(env: object) -> list[object]:
    """Return the one that ``env`` wraps, or those that it runs side by side in this process.

    It asks ``env`` nothing, since a closed ``SerialEnv`` recurses for ever on a missing attribute.
    """
    held = vars(env) | (dict(env.named_children()) if isinstance(env, nn.Module) else {})
    inner: object = next((held[name] for name in _INNER if name in held), [])
    found = inner if isinstance(inner, list) else [inner]
    return [part for part in found if hasattr(part, "__dict__")]


def parts(env: object, members: int | None = None) -> Iterator[object]:
    """Yield an environment or a collector, and then all that it wraps or runs in this process.

    Of each batch it takes the first so many ``members``, or all. An ``env`` of None has no parts.
    """
    if hasattr(env, "__dict__"):
        yield env
        for inner in inside(env)[:members]:
            yield from parts(inner, members)


def layers(env: object) -> Iterator[object]:
    """Yield ``env`` and all within it, from the outside in, through a batch's first member."""
    return parts(env, members=1)


def last_step(env: object) -> dict[str, Tensor]:
    """Return the tensors through which a ``SerialEnv`` or a ``ParallelEnv`` passes its steps.

    When only some parts reset, its transforms are shown the others' rows as they lie there.
    """
    shared = vars(env).get("shared_tensordict_parent", TensorDict())
    return {str(key): tensor for key, tensor in shared.items(True, True)}


def step_limit(layer: object) -> int | None:
    """Return the limit of Gymnasium's ``TimeLimit``, or None for any other layer."""
    return vars(layer).get("_max_episode_steps")


def generator_of(layer: object) -> tuple[object, int | None]:
    """Return a Gymnasium environment's generator and seed. Unlike ``np_random``, it makes none."""
    return vars(layer).get(GENERATOR), vars(layer).get("_np_random_seed")
