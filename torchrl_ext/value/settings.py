"""Apply the settings that TorchRL's estimators have in common.

They are ``skip_existing``, ``auto_reset_env``, ``group_key``, the chunk sizes, and weights that are
passed in place of the critic's own. ``FastGAE`` and the estimators that a hook feeds with values
both follow them through this file.
"""

import contextlib
import math

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, skip_existing
from torch import Tensor
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_ext.common.rollouts import next_key
from torchrl_ext.value.critic import critic_values
from torchrl_ext.value.signals import Ends, expand_like, require

_TRUNCATED = ("next", "truncated")


def estimator_values(
    estimator: ValueEstimatorBase,
    data: TensorDictBase,
    ends: Ends,
    params: TensorDictBase | None = None,
    target_params: TensorDictBase | None = None,
) -> tuple[Tensor, Tensor]:
    """Return values and next values, from the critic or the rollout as the estimator asks.

    Args:
        estimator: One of TorchRL's.
        data: A rollout. It is not changed.
        ends: The rollout's.
        params: Weights for the critic, in place of its own.
        target_params: Weights for the next values.

    Returns:
        Two tensors of shape ``[*data.batch_size, ..., 1]``.
    """
    key = estimator.tensor_keys.value
    skips = skip_existing() if estimator.skip_existing is None else estimator.skip_existing
    if estimator.value_network is None or (skips is True and key in data and next_key(key) in data):
        value, next_value = require(data, key, "value"), require(data, next_key(key), "value")
        if not torch.is_grad_enabled():
            value, next_value = value.detach(), next_value.detach()
    else:
        value, next_value = _run_critic(estimator, data, ends, params, target_params)

    if getattr(estimator, "auto_reset_env", False):
        # The next observation of a truncated step already belongs to the next episode.
        truncated = expand_like(data[_TRUNCATED], value, _TRUNCATED)
        next_value = torch.where(truncated, value, next_value)
    if value.ndim == data.batch_dims:
        raise ValueError(
            f"{key!r} has shape {list(value.shape)}, the rollout's batch size. TorchRL's losses "
            "need a last dimension of size 1: do not squeeze the critic's output."
        )
    return value, next_value


def chunk_rows(estimator: ValueEstimatorBase, data: TensorDictBase) -> int | None:
    """How many rows of ``data`` the critic is to get at a time, if the estimator says."""
    rows = data.batch_size.numel()
    if estimator.num_chunks is not None:
        return math.ceil(rows / estimator.num_chunks)
    if estimator.value_chunk_size is not None:
        return estimator.value_chunk_size * rows // data.batch_size[estimator.value_chunk_dim]
    return None


def group_ids(estimator: ValueEstimatorBase, data: TensorDictBase, like: Tensor) -> Tensor | None:
    """The ids of the groups that are normalised apart, in the shape of ``like``, if it has any."""
    key = estimator.group_key
    if key is None:
        return None
    if data.get(key, None) is None:
        raise KeyError(f"the rollout has no {key!r}, the estimator's group_key. Store it.")
    return expand_like(data.get(key), like, key)


def _run_critic(
    estimator: ValueEstimatorBase,
    data: TensorDictBase,
    ends: Ends,
    params: TensorDictBase | None,
    target_params: TensorDictBase | None,
) -> tuple[Tensor, Tensor]:
    """As in TorchRL, no gradient reaches the critic's weights, or passes through a next value."""
    critic = estimator.value_network
    arguments = critic, data, estimator.tensor_keys.value, ends, chunk_rows(estimator, data)
    if params is None and torch.is_grad_enabled():
        params = TensorDict.from_module(critic)
    with _detached_weights(critic, params):
        value, next_value = critic_values(*arguments)
    if target_params is not None and not _share_memory(params, target_params):
        with _detached_weights(critic, target_params), torch.no_grad():
            _, next_value = critic_values(*arguments)
    return value, next_value.detach()


def _detached_weights(
    critic: TensorDictModuleBase, params: TensorDictBase | None
) -> contextlib.AbstractContextManager[object]:
    if params is None:
        return contextlib.nullcontext()
    return params.detach().to_module(critic, preserve_module_state=False)


def _share_memory(params: TensorDictBase | None, others: TensorDictBase) -> bool:
    # A loss without a target network passes its own weights as the target's.
    return params is not None and all(
        param.data_ptr() == others.get(key).data_ptr() for key, param in params.items(True, True)
    )
