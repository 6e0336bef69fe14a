"""The backward recursion of generalized advantage estimation (GAE), as a function of tensors."""

from collections.abc import Sequence
from types import ModuleType
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray)


def gae_scan(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    *,
    gamma: float | Tensor,
    lmbda: float | Tensor,
    time_dim: int,
) -> tuple[Tensor, Tensor]:
    """Compute truncated generalized advantage estimates, and the lambda-returns.

    ::

        delta[t] = reward[t] + (0 if terminated[t] else gamma * next_value[t]) - value[t]
        advantage[t] = delta[t] + (0 if done[t] else gamma * lmbda * advantage[t + 1])
        value_target[t] = advantage[t] + value[t]

    The sum also ends at the last step. With ``lmbda=0`` the advantage is the TD error, and with
    ``lmbda=1`` the value target is the Monte Carlo return, bootstrapped unless it terminates.

    See Schulman et al. 2015, "High-Dimensional Continuous Control Using Generalized Advantage
    Estimation" (arXiv:1506.02438).

    Args:
        reward: The reward of each step, of shape ``[..., T, ...]``. All five tensors have it.
        value: V of each step's observation.
        next_value: V of each step's next observation. It is not read where ``terminated`` is set,
            and may be NaN there. Any other NaN spreads to all earlier steps of its row.
        done: Whether a trajectory ends with this step, for any reason.
        terminated: Whether it ends in a terminal state, whose value is 0. This implies ``done``.
        gamma: The discount. A tensor that broadcasts to that shape may vary from step to step.
        lmbda: The trace decay, likewise.
        time_dim: The dimension of size T, counted from 0.

    Returns:
        The advantages and the value targets, of that shape and with the dtype of ``value``.
        Half-precision data is summed in float32, and stays float32 unless the rewards are half too.
    """
    sum_dtype = torch.float64 if value.dtype is torch.float64 else torch.float32
    keeps_dtype = reward.dtype is value.dtype and value.is_floating_point()
    dtype = value.dtype if keeps_dtype else sum_dtype
    signals = reward.to(sum_dtype), value.to(sum_dtype), next_value.to(sum_dtype), done, terminated

    has_tensor_rates = isinstance(gamma, Tensor) or isinstance(lmbda, Tensor)
    is_in_graph = reward.requires_grad or value.requires_grad or next_value.requires_grad
    if has_tensor_rates or is_in_graph or not value.is_cpu or torch.compiler.is_compiling():
        advantage, target = _scan(torch, signals, gamma, lmbda, time_dim)
    else:
        # A small rollout's time goes into calls, and NumPy's cost less than torch's.
        with np.errstate(all="ignore"):
            arrays = _scan(np, list(map(Tensor.numpy, signals)), gamma, lmbda, time_dim)
        advantage, target = map(torch.from_numpy, arrays)
    return advantage.to(dtype).contiguous(), target.to(dtype).contiguous()


def _scan(
    library: ModuleType,
    signals: Sequence[Array],
    gamma: float | Tensor,
    lmbda: float | Tensor,
    time_dim: int,
) -> tuple[Array, Array]:
    """Solve the recursion in log2(T) rounds of whole-array operations, with torch or NumPy.

    Before each round, ``sums[t]`` covers the ``span`` steps from t on, and::

        advantage[t] = sums[t] + decay[t] * advantage[t + span]

    Putting that equation into itself gives the same form with twice the span. The last ``span``
    sums are complete, so ``decay`` has no entries for them.
    """
    reward, value, next_value, done, terminated = signals
    delta = reward + gamma * library.where(terminated, 0, next_value) - value
    decay = library.where(done | terminated, 0, library.ones_like(delta)) * gamma * lmbda
    sums = delta.swapaxes(time_dim, 0)
    decay = decay.swapaxes(time_dim, 0)[:-1]
    span = 1
    while span < len(sums):
        sums = library.concatenate([sums[:-span] + decay * sums[span:], sums[-span:]])
        decay = decay[:-span] * decay[span:]
        span *= 2
    advantage = sums.swapaxes(time_dim, 0)
    return advantage, advantage + value
