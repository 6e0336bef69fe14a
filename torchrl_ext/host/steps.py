"""The parts of one step of a TorchRL environment, so that ``collect/`` can make them one by one.

A step is ``bare_step``, ``finish`` and then ``maybe_reset``. The functions that return a truth
value or None say whether a given environment really is no more than that.
"""

from collections.abc import Container, Iterator
from itertools import product
from types import SimpleNamespace

import gymnasium
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl import envs
from torchrl.data import NonTensor
from torchrl.envs import Compose, EnvBase, GymEnv, GymWrapper, SerialEnv, Transform, TransformedEnv

from torchrl_ext.common.origins import is_library_code, overridden
from torchrl_ext.host.fingerprints import can_bypass
from torchrl_ext.host.modules import shallow_copy

_STEP_METHODS = ("step", "step_and_maybe_reset", "_step_and_maybe_reset")
_GYM_READERS = ("read_action", "read_obs", "read_done", "read_reward")

NOT_IN_A_STEP = frozenset(
    {name for name in vars(Transform) if name.startswith(("_reset", "transform_"))}
    | {"set_container", "reset_parent"}
)
"""The methods of a transform that TorchRL calls only on other occasions."""

_MODULES_THAT_ONLY_COMPUTE = {
    f"torchrl.envs.transforms.{name}"
    for name in (
        *("_action", "_base", "_clip", "_device", "_env", "_keys", "_misc", "_normalization"),
        *("_observation", "_reward", "_tensor", "module", "vecnorm"),
    )
}
_USE_THEIR_ENVIRONMENT = (
    *(envs.ActionMask, envs.FrameSkipTransform, envs.MultiAction),
    *(envs.ConditionalPolicySwitch, envs.ConditionalSkip),
)


def only_computes(transform: Transform) -> bool:
    """Whether TorchRL's code for its step reads no more of the environment than the specs."""
    bases = [base for base in type(transform).__mro__ if issubclass(base, Transform)]
    modules = {base.__module__ for base in bases if is_library_code(base)}
    return modules <= _MODULES_THAT_ONLY_COMPUTE and not isinstance(
        transform, _USE_THEIR_ENVIRONMENT
    )


def steps_plainly(env: EnvBase) -> bool:
    """Whether ``step_and_maybe_reset`` is ``bare_step``, ``finish`` and ``maybe_reset``."""
    special = ("_torchrl_native_autoreset", "_compiled_step_and_maybe_reset")
    is_special = any(map(vars(env).get, special)) or overridden(env, "_step_proc_data")
    if is_special or not can_bypass(env, *_STEP_METHODS):
        return False
    while type(env) is TransformedEnv:
        if _any_replaces(env.transform, "_post_step_mdp_hooks"):
            return False
        env = env.base_env
    return env._post_step_mdp_hooks is None


def bare_step(env: EnvBase, data: TensorDictBase) -> TensorDictBase:
    """Return what the environment gives for ``"next"``, before TorchRL completes it."""
    return env._step(data)


def finish(
    env: EnvBase, data: TensorDictBase, following: TensorDictBase
) -> tuple[TensorDictBase, TensorDictBase]:
    """Complete a step from ``data`` to ``following``, which ``bare_step`` has given.

    Returns:
        The whole step, and what the next would start from if no episode had ended.
    """
    following = _with_presets(env._step_proc_data(following), data)
    return data.set("next", following), env._step_mdp(data)


def has_plain_transform(env: EnvBase) -> bool:
    """Whether ``env`` is a ``TransformedEnv`` whose steps keep their batch size and device."""
    if type(env) is not TransformedEnv or not can_bypass(env, "_step"):
        return False
    base = env.base_env
    return env.batch_size == base.batch_size and base.device in (env.device, torch.device("cpu"))


def has_inverse(transform: Transform) -> bool:
    """Whether ``transform`` does anything to an action on its way into the environment."""
    has_keys = any(part.in_keys_inv for part in members(transform) if type(part) is not Compose)
    return has_keys or _any_replaces(transform, "inv", "_inv_call")


def transformed(
    env: TransformedEnv, data: TensorDictBase, inner: TensorDictBase, following: TensorDictBase
) -> TensorDictBase:
    """What is left of a step once the base environment has gone from ``inner`` to ``following``."""
    following = _with_presets(following, inner, data)
    base = env.base_env
    base._complete_done(base.full_done_spec, following)
    return env.transform._step(inner, following)


def is_partial(keys: Container[NestedKey]) -> bool:
    """Whether data with these keys may ask only some of the environments to step."""
    return "_step" in keys


def partial_step(
    env: TransformedEnv, data: TensorDictBase, inner: TensorDictBase
) -> TensorDictBase:
    """TorchRL's own step, with the inverse transforms already applied."""
    rest = SimpleNamespace(inv=lambda _: inner, _step=env.transform._step)
    copy = shallow_copy(env)
    vars(copy)["_transform"] = rest
    return copy._step(data)


def serial_members(env: EnvBase) -> list[EnvBase]:
    """Return the members of a ``SerialEnv`` whose step only stacks theirs, or else none."""
    if type(env) is not SerialEnv or env.is_closed or not can_bypass(env, "_step"):
        return []
    is_dense = env._use_buffers and env._single_task and not env._non_tensor_keys
    return env._envs if is_dense and env.batch_dims == 1 else []


def simulator_of(env: EnvBase) -> gymnasium.Env | None:
    """The environment in a ``GymWrapper`` that only translates to and from it."""
    if type(env) not in (GymEnv, GymWrapper) or not can_bypass(env, "_step", *_GYM_READERS):
        return None
    is_single = isinstance(env._env, gymnasium.Env) and not env.batch_dims
    has_plain_action = env._convert_actions_to_numpy and len(env.action_keys) == 1
    has_plain_output = is_library_code(env._output_transform) and not env.info_dict_reader
    if not (is_single and has_plain_action and has_plain_output):
        return None
    specs = env.observation_spec.values(True)
    return None if any(isinstance(spec, NonTensor) for spec in specs) else env._env


def _with_presets(following: TensorDictBase, *sources: TensorDictBase) -> TensorDictBase:
    """Add what a policy wrote under "next", such as a recurrent state."""
    for source in sources:
        preset = source.get("next", None)
        if preset is not None:
            following.update(preset.exclude(*following.keys(True, True)))
    return following


def members(transform: Transform) -> Iterator[Transform]:
    """Yield ``transform``, and all that it is composed of at any depth."""
    yield transform
    if isinstance(transform, Compose):
        for member in transform.transforms:
            yield from members(member)


def _any_replaces(transform: Transform, *names: str) -> bool:
    """Whether any member of ``transform`` has its own version of one of these methods."""
    for member, name in product(members(transform), names):
        inherited = getattr(Transform, name), getattr(Compose, name)
        if name in vars(member) or getattr(type(member), name) not in inherited:
            return True
    return False
