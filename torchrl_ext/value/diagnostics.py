"""What to report about an estimate: where a NaN came from, and the statistics for the logger."""

import math

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from torchrl_ext.common.rollouts import key_name, next_key
from torchrl_ext.loop.estimators import Keys
from torchrl_ext.loop.finite import check_finite, is_finite
from torchrl_ext.value.signals import Ends

Outputs = dict[NestedKey, Tensor]
"""What an estimator has written, by key."""


def check_estimate(outputs: Outputs, keys: Keys, batch_size: torch.Size, what: str) -> None:
    """Raise if an advantage or a value target is not finite, and name the critic if it is at fault.

    A value that reaches neither, such as the one after a termination, may be anything.
    ``batch_size`` is that of the estimator's input, and ``what`` is the error's word for it.
    """
    advantage = outputs[keys.advantage]
    if not (is_finite(advantage) and is_finite(outputs.get(keys.value_target, advantage))):
        causes_first = [keys.value, next_key(keys.value), keys.advantage, keys.value_target]
        check_finite(TensorDict(outputs, batch_size), causes_first, f"the {what}")


def check_next_observations(data: TensorDictBase, critic: TensorDictModuleBase, ends: Ends) -> None:
    """Raise for a next observation that is NaN, unless its step is terminated.

    TorchRL's estimators would silently swap it for the current one.
    """
    terminated = ends.terminated.reshape(*data.batch_size, -1).all(-1)
    keys = map(next_key, getattr(critic, "in_keys", ()))
    check_finite(data, keys, "the rollout", lambda key: terminated)


def without_padding(tensor: Tensor, valid: Tensor | None) -> Tensor:
    """Return the ``valid`` numbers, flat, and in float32 at least."""
    tensor = tensor.flatten() if valid is None else tensor[valid]
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def statistics(outputs: Outputs, keys: Keys, valid: Tensor | None) -> dict[str, float]:
    """Return the logs of an estimate, whose advantages in ``outputs`` are not yet normalised.

    They are the advantages' mean and standard deviation, and the critic's explained variance,
    ``1 - Var(target - value) / Var(target)``. That is left out if the targets are constant.
    """
    has_critic = keys.value in outputs and keys.value_target in outputs
    wanted = [keys.advantage, keys.value, keys.value_target] if has_critic else [keys.advantage]
    parts = [without_padding(outputs[key], valid) for key in wanted]
    # One copy, so that a GPU is waited for once.
    numbers = torch.cat(parts).numpy(force=True).astype(np.float64)
    advantage, of_critic = numbers[: len(parts[0])], numbers[len(parts[0]) :]

    prefix = key_name(keys.advantage)
    mean, variance = _mean_and_variance(advantage)
    logs = {f"{prefix}/mean": float(mean), f"{prefix}/std": math.sqrt(variance)}
    value, target = of_critic.reshape(2, len(of_critic) // 2)
    if (target != target[:1]).any():
        _, unexplained = _mean_and_variance(target - value)
        _, total = _mean_and_variance(target)
        logs[f"{prefix}/explained_variance"] = float(1 - unexplained / total)
    return logs


def _mean_and_variance(numbers: np.ndarray) -> tuple[np.float64, np.float64]:
    """NumPy's own ``mean`` and ``var`` spend most of a small rollout's time in Python."""
    mean = numbers.sum() / len(numbers)
    deviations = numbers - mean
    return mean, np.square(deviations).sum() / len(numbers)
