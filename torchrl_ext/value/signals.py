"""Read from a rollout what an estimator needs, checked and in the shape of the values.

A rollout has the batch size ``[..., T, ...]``. Values have that and then ``[1]``, or
``[n_agents, 1]`` for a group of agents. Rewards and flags may be smaller, if agents share them.
"""

import math
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor

from torchrl_ext.common.rollouts import MASK, TRAJ_IDS, next_key, one_per_row, real_rows
from torchrl_ext.loop.estimators import Keys
from torchrl_ext.sampling.boundaries import id_changes, precedes, resumed_trajectory
from torchrl_ext.value.multi_agent import check_reward_is_shared, with_agents_flags


class Ends(NamedTuple):
    """Where trajectories end. The flags have the shape in which the rollout stores them."""

    done: Tensor
    """Also set before a step of another trajectory, and before padding."""
    terminated: Tensor
    time_dim: int


class Signals(NamedTuple):
    """The inputs of an advantage recursion, all of one shape. Padding holds zeros and is done."""

    reward: Tensor
    value: Tensor
    next_value: Tensor
    done: Tensor
    terminated: Tensor
    valid: Tensor | None
    """What is not padding. None if the rollout marks none."""


def require(data: TensorDictBase, key: NestedKey, name: str) -> Tensor:
    """Return ``data[key]``, or raise an error that names the estimator's setting ``name``."""
    tensor = data.get(key, None)
    if tensor is None:
        raise KeyError(
            f"the rollout has no {unravel_key(key)!r}. Store it, or name the right entry with the "
            f"estimator's set_keys({name}=...). The rollout has {list(data.keys(True, True))}."
        )
    return tensor


def expand_like(tensor: Tensor, like: Tensor, key: NestedKey) -> Tensor:
    """Repeat a shared tensor, such as one done flag for all agents, to the shape of ``like``.

    Unlike broadcasting, this aligns the leading dimensions. ``key`` names ``tensor`` in the error.
    """
    if tensor.shape == like.shape:
        return tensor
    shape = (*tensor.shape, *[1] * (like.ndim - tensor.ndim))
    fits = all(size in (1, full) for size, full in zip(shape, like.shape, strict=False))
    if not fits or tensor.ndim > like.ndim:
        raise ValueError(
            f"{key!r} has shape {list(tensor.shape)}, which does not fit values of shape "
            f"{list(like.shape)}. The critic must give one value for each reward: [..., 1] for "
            "one agent, [..., n_agents, 1] for per-agent rewards."
        )
    tensor = tensor.view(*shape)
    return tensor if shape == like.shape else tensor.expand_as(like)


def find_time_dim(data: TensorDictBase, requested: int | None) -> int:
    """Return the requested batch dimension, else the one named "time", else the last, from 0."""
    ndim = data.batch_dims
    if not ndim or not data.batch_size.numel():
        raise ValueError(
            f"the rollout's batch size is {list(data.batch_size)}, so it has no time steps. Give "
            "the TensorDict a batch size such as [time] or [envs, time]."
        )
    if requested is None:
        names = data.names
        return names.index("time") if "time" in names else ndim - 1
    if not -ndim <= requested < ndim:
        raise ValueError(
            f"time_dim={requested} is not a dimension of a rollout with batch size "
            f"{list(data.batch_size)}. Count batch dimensions only: the last one is -1."
        )
    return requested % ndim


def with_unique_ids(data: TensorDictBase, time_dim: int | None) -> TensorDictBase:
    """Return a rollout in which no two environments share a trajectory id.

    So they stay apart when it is flattened. It is ``data`` itself if its ids are so already, and
    otherwise a shallow copy.
    """
    env_shape = list(data.batch_size)
    env_shape[0 if data.batch_dims == 1 else find_time_dim(data, time_dim)] = 1
    n_envs = math.prod(env_shape)
    env_numbers = torch.arange(n_envs).view(env_shape).expand(data.batch_size)
    ids = data.get(TRAJ_IDS, None)
    if ids is None:
        return data.copy().set(TRAJ_IDS, env_numbers.contiguous())

    ranks = one_per_row(ids, data).unique(return_inverse=True)[1]
    unique_ids = ranks * n_envs + env_numbers.to(ids.device)
    real = real_rows(data)
    counted = ... if real is None else real
    if len(ranks[counted].unique()) == len(unique_ids[counted].unique()):
        return data
    return data.copy().set(TRAJ_IDS, unique_ids)


def valid_mask(data: TensorDictBase, keys: Keys, like: Tensor) -> Tensor | None:
    """Mark, in the shape of ``like``, what neither the collector nor the ``valid`` key rules out.

    Returns None if there is neither mask.
    """
    valid = real_rows(data)
    if valid is not None:
        valid = expand_like(valid, like, MASK)
    if getattr(keys, "valid", None) is not None:
        chosen = expand_like(require(data, keys.valid, "valid").bool(), like, keys.valid)
        valid = chosen if valid is None else valid & chosen
    return valid


def read_ends(data: TensorDictBase, keys: Keys, time_dim: int | None) -> Ends:
    """Read the done flags, and add the ends that only ids, ``is_init`` or padding show.

    Args:
        data: A rollout.
        keys: The estimator's.
        time_dim: The estimator's setting, which may be negative or None.

    Raises:
        ValueError: If the ids show that the rows are not in time order.
    """
    time_dim = find_time_dim(data, time_dim)
    done = require(data, next_key(keys.done), "done").bool()
    done = with_agents_flags(data, done, keys.done, keys.reward)
    real = real_rows(data)

    ids = data.get(TRAJ_IDS, None)
    if ids is not None:
        ids = one_per_row(ids, data)
        changes = expand_like(id_changes(ids, time_dim), done, TRAJ_IDS)
        unmarked = changes > done  # changes & ~done, in one operation
        if unmarked.any():
            _check_time_order(ids, unmarked.reshape(*ids.shape, -1).all(-1), real, time_dim)
            done = done | changes
    is_init = data.get("is_init", None)
    if is_init is not None:
        starts = is_init.reshape(*data.batch_size, -1).all(-1)
        done = done | expand_like(precedes(starts, time_dim), done, "is_init")
    if real is not None:
        done = done | expand_like(precedes(~real, time_dim), done, MASK)
    return Ends(done, _read_terminated(data, keys), time_dim)


def read_signals(
    data: TensorDictBase,
    keys: Keys,
    ends: Ends,
    values: tuple[Tensor, Tensor],
    reward_is_shared: bool = False,
) -> Signals:
    """Bring rewards and flags to the shape of the values, and blank out the padding.

    Args:
        data: A rollout.
        keys: The estimator's.
        ends: From :func:`read_ends`.
        values: V of the observations, and of the next observations.
        reward_is_shared: Whether several values are known to be meant for each reward. If not, the
            rollout has to show agents that share it.
    """
    value, next_value = values
    reward_key = next_key(keys.reward)
    stored_reward = require(data, reward_key, "reward")
    reward = expand_like(stored_reward, value, reward_key)
    if stored_reward.numel() < value.numel() and not reward_is_shared:
        check_reward_is_shared(data, keys, value)
    done = expand_like(ends.done, value, next_key(keys.done))
    terminated = expand_like(ends.terminated, value, next_key(keys.terminated))
    next_value = expand_like(next_value, value, next_key(keys.value))

    valid = valid_mask(data, keys, value)
    if valid is not None:
        padding = ~valid
        reward = reward.masked_fill(padding, 0)
        value = value.masked_fill(padding, 0)
        next_value = next_value.masked_fill(padding, 0)
        done = done | padding | precedes(padding, ends.time_dim)
    return Signals(reward, value, next_value, done, terminated, valid)


def _read_terminated(data: TensorDictBase, keys: Keys) -> Tensor:
    """Without a flag of its own, a done step is terminated unless it is truncated."""
    terminated = data.get(next_key(keys.terminated), None)
    if terminated is None:
        done_key = next_key(keys.done)
        done = data.get(done_key).bool()
        truncated = data.get((*done_key[:-1], "truncated"), None)
        terminated = done if truncated is None else done & ~truncated.bool()
    return with_agents_flags(data, terminated.bool(), keys.terminated, keys.reward)


def _check_time_order(ids: Tensor, cut: Tensor, real: Tensor | None, time_dim: int) -> None:
    resumed = resumed_trajectory(ids, cut, real, time_dim)
    if resumed is not None:
        raise ValueError(
            f"the steps of trajectory {resumed} are scattered along dimension {time_dim}, so the "
            "rows are shuffled or interleaved, or that dimension is not time. Estimate advantages "
            "before shuffling, or set time_dim. If these are separate pieces in time order, set "
            "the done flag on the last step of each."
        )
