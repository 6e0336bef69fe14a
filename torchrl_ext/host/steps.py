"""The parts of one step of a TorchRL environment."""

from collections.abc import Iterator
from types import SimpleNamespace

import gymnasium
import torch
from tensordict import TensorDictBase
from torchrl import envs
from torchrl.data import NonTensor
from torchrl.envs import Compose, EnvBase, GymEnv, GymWrapper, SerialEnv, Transform, TransformedEnv

from torchrl_ext.common.origins import is_library_code, overridden
from torchrl_ext.host.fingerprints import can_bypass
from torchrl_ext.host.modules import shallow_copy

_AROUND = ("step", "step_and_maybe_reset", "_step_and_maybe_reset")
_READERS = ("read_action", "read_obs", "read_done", "read_reward")

NOT_IN_A_STEP = frozenset(
    {name for name in vars(Transform) if name.startswith(("_reset", "transform_"))}
    | {"set_container", "reset_parent"}
)
"""The methods of a transform that TorchRL calls only on other occasions."""

_COMPUTING = {
    f"torchrl.envs.transforms.{name}"
    for name in (
        *("_action", "_base", "_clip", "_device", "_env", "_keys", "_misc", "_normalization"),
        *("_observation", "_reward", "_tensor", "module", "vecnorm"),
    )
}
_ON_THEIR_ENVIRONMENT = (
    *(envs.ActionMask, envs.FrameSkipTransform, envs.MultiAction),
    *(envs.ConditionalPolicySwitch, envs.ConditionalSkip),
)


def only_computes(transform: Transform) -> bool:
    """Whether TorchRL's code for its step reads no more of the environment than the specs."""
    bases = [base for base in type(transform).__mro__ if issubclass(base, Transform)]
    known = all(base.__module__ in _COMPUTING for base in bases if is_library_code(base))
    return known and not isinstance(transform, _ON_THEIR_ENVIRONMENT)


def steps_plainly(env: EnvBase) -> bool:
    """Whether ``step_and_maybe_reset`` is ``bare_step``, ``finish`` and ``maybe_reset``."""
    special = ("_torchrl_native_autoreset", "_compiled_step_and_maybe_reset")
    is_special = any(map(vars(env).get, special)) or overridden(env, "_step_proc_data")
    if is_special or not can_bypass(env, *_AROUND):
        return False
    while type(env) is TransformedEnv:
        if _any_replaces(env.transform, "_post_step_mdp_hooks"):
            return False
        env = env.base_env
    return env._post_step_mdp_hooks is None


def bare_step(env: EnvBase, data: TensorDictBase) -> TensorDictBase:
    return env._step(data)


def finish(
    env: EnvBase, data: TensorDictBase, following: TensorDictBase
) -> tuple[TensorDictBase, TensorDictBase]:
    """The whole step, and what the next would start from if no episode had ended."""
    following = _with_presets(env._step_proc_data(following), data)
    return data.set("next", following), env._step_mdp(data)


def transform_of(env: EnvBase) -> Transform | None:
    """That of a ``TransformedEnv`` whose steps keep their batch size and their device."""
    if type(env) is not TransformedEnv or not can_bypass(env, "_step"):
        return None
    base = env.base_env
    alike = env.batch_size == base.batch_size and base.device in (env.device, torch.device("cpu"))
    return env.transform if alike else None


def has_inverse(transform: Transform) -> bool:
    keyed = any(each.in_keys_inv for each in members(transform) if type(each) is not Compose)
    return keyed or _any_replaces(transform, "inv", "_inv_call")


def transformed(
    env: TransformedEnv, data: TensorDictBase, inner: TensorDictBase, following: TensorDictBase
) -> TensorDictBase:
    """What is left of a step once the base environment has gone from ``inner`` to ``following``."""
    following, base = _with_presets(following, inner, data), env.base_env
    base._complete_done(base.full_done_spec, following)
    return env.transform._step(inner, following)


def is_partial(entries: object) -> bool:
    """Whether only some of the environments may be asked to step."""
    return isinstance(entries, dict) and "_step" in entries


def partial_step(
    env: TransformedEnv, data: TensorDictBase, inner: TensorDictBase
) -> TensorDictBase:
    """TorchRL's own step, with the inverse transforms already applied."""
    rest = SimpleNamespace(inv=lambda _: inner, _step=env.transform._step)
    view = shallow_copy(env)
    vars(view)["_transform"] = rest
    return view._step(data)


def parts_of(env: EnvBase) -> list[EnvBase]:
    """Those of a ``SerialEnv`` whose step only stacks theirs, or else none."""
    if type(env) is not SerialEnv or env.is_closed or not can_bypass(env, "_step"):
        return []
    dense = env._use_buffers and env._single_task and not env._non_tensor_keys
    return env._envs if dense and env.batch_dims == 1 else []


def simulator_of(env: EnvBase) -> gymnasium.Env | None:
    """The environment in a ``GymWrapper`` that only translates to and from it."""
    if type(env) not in (GymEnv, GymWrapper) or not can_bypass(env, "_step", *_READERS):
        return None
    plain = env._convert_actions_to_numpy and not env.info_dict_reader and not env.batch_dims
    plain = plain and len(env.action_keys) == 1 and isinstance(env._env, gymnasium.Env)
    plain = plain and not any(isinstance(x, NonTensor) for x in env.observation_spec.values(True))
    return env._env if plain and is_library_code(env._output_transform) else None


def _with_presets(following: TensorDictBase, *sources: TensorDictBase) -> TensorDictBase:
    """Add what a policy wrote under "next", such as a recurrent state."""
    for preset in (each.get("next", None) for each in sources):
        if preset is not None:
            following.update(preset.exclude(*following.keys(True, True)))
    return following


def members(transform: Transform) -> Iterator[Transform]:
    yield transform
    for each in transform.transforms if isinstance(transform, Compose) else ():
        yield from members(each)


def _any_replaces(transform: Transform, *names: str) -> bool:
    return any(
        name in vars(each)
        or getattr(type(each), name) not in (getattr(Transform, name), getattr(Compose, name))
        for each in members(transform)
        for name in names
    )
