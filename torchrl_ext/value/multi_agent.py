"""Decide what the agents of a team share, so that nothing else is spread over them.

A rollout may hold rewards and done flags twice: the team's, such as ``("next", "done")``, and each
agent's, such as ``("next", "agents", "done")``. ``PPOTrainer`` overwrites the keys that were set on
its estimator, so an estimator easily ends up reading the team's where the agents' were meant.
"""

from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_ext.common.findings import warn
from torchrl_ext.common.rollouts import next_key, path_of
from torchrl_ext.loop.estimators import Keys


def with_agents_flags(
    data: TensorDictBase, flag: Tensor, flag_key: NestedKey, reward_key: NestedKey
) -> Tensor:
    """Add to a team's flag those of the agents whose own rewards are read.

    Args:
        data: A rollout.
        flag: Its done or terminated flag, such as ``[..., 1]``.
        flag_key: Where that is, under ``"next"``.
        reward_key: Where the rewards are, under ``"next"``.

    Returns:
        ``flag``, or a flag of shape ``[..., n_agents, 1]`` if some agent ends before its team.
    """
    group = path_of(reward_key)[:-1]
    *flags_group, name = path_of(flag_key)
    if len(flags_group) >= len(group):
        return flag
    of_agents = data.get(("next", *group, name), None)
    if of_agents is None or of_agents.numel() <= flag.numel():
        return flag
    of_agents = of_agents.bool()
    of_team = flag.reshape(*flag.shape, *[1] * (of_agents.ndim - flag.ndim))
    return of_agents | of_team if (of_agents & ~of_team).any() else flag


def check_reward_is_shared(data: TensorDictBase, keys: Keys, value: Tensor) -> None:
    """Raise unless the several values for each reward belong to several agents.

    Otherwise the critic simply has too many outputs. Agents show as a nested TensorDict with their
    dimension in its batch size, or as a tensor that has features after that dimension.
    """
    reward = data.get(next_key(keys.reward))
    reward_shape = (*reward.shape, *[1] * (value.ndim - reward.ndim))
    last_repeated = max(dim for dim, size in enumerate(value.shape) if size > reward_shape[dim])
    agents_shape = value.shape[: last_repeated + 1]

    has_group = has_features = False
    inputs = data.exclude("next", keys.value, keys.advantage, keys.value_target)
    for key, candidate in inputs.items(include_nested=True):
        if getattr(candidate, "shape", ())[: len(agents_shape)] != agents_shape:
            continue
        has_features |= len(agents_shape) < min(candidate.ndim, value.ndim)
        if isinstance(candidate, TensorDictBase):
            has_group = True
            _warn_if_agents_differ(data, path_of(key), keys.reward)
    if not (has_group or has_features):
        raise ValueError(
            f"the critic gives values of shape {list(value.shape)}, but {next_key(keys.reward)!r} "
            f"has shape {list(reward.shape)}, and the rollout has no group of agents to share it. "
            "The critic must give one value for each reward: give it one output, or expand the "
            "reward."
        )


def _warn_if_agents_differ(
    data: TensorDictBase, group: tuple[str, ...], reward_key: NestedKey
) -> None:
    after = data.get("next")
    for name, key in (("reward", reward_key), ("terminated", "terminated"), ("done", "done")):
        of_agents, of_team = after.get((*group, name), None), after.get(key, None)
        if of_agents is None or of_team is None or of_team.numel() != data.batch_size.numel():
            continue
        if (of_agents.reshape(*data.batch_size, -1) != of_team.reshape(*data.batch_size, 1)).any():
            warn(
                f"the estimator gives every agent the team's {key!r}, though each has its own, "
                f"which differs. If those are meant, pass {name}_key={(*group, name)!r} to the "
                "trainer, which overwrites the keys that were set on its estimator."
            )
            return
