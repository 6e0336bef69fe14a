"""The backward recursion of generalized advantage estimation, as a function of tensors."""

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
    """Return advantages and value targets (Schulman et al. 2015, arXiv:1506.02438).

    ::

        delta[t] = reward[t] + (0 if terminated[t] else gamma * next_value[t]) - value[t]
        advantage[t] = delta[t] + (0 if done[t] else gamma * lmbda * advantage[t + 1])
        value_target[t] = advantage[t] + value[t]

    All five tensors have one shape, and so do the results. ``time_dim`` counts from 0. A
    terminated step is also done, and its next value is never read, so it may be NaN.

    ``gamma`` and ``lmbda`` may be tensors that differ from step to step.
    """
    dtype = work = value.dtype
    if dtype not in (torch.float32, torch.float64):
        work = torch.float32
        if reward.dtype != dtype or not dtype.is_floating_point:
            dtype = work
    signals = reward.to(work), value.to(work), next_value.to(work), done, terminated

    has_tensor_rates = isinstance(gamma, Tensor) or isinstance(lmbda, Tensor)
    is_in_graph = reward.requires_grad or value.requires_grad or next_value.requires_grad
    if has_tensor_rates or is_in_graph or not value.is_cpu or torch.compiler.is_compiling():
        results = _scan(torch, signals, gamma, lmbda, time_dim)
    else:
        # A small rollout's time goes into calls, and NumPy's cost less than torch's.
        with np.errstate(all="ignore"):
            arrays = _scan(np, list(map(Tensor.numpy, signals)), gamma, lmbda, time_dim)
        results = torch.from_numpy(arrays[0]), torch.from_numpy(arrays[1])
    return results[0].to(dtype).contiguous(), results[1].to(dtype).contiguous()


def _scan(
    library: ModuleType,
    signals: Sequence[Array],
    gamma: float | Tensor,
    lmbda: float | Tensor,
    time_dim: int,
) -> tuple[Array, Array]:
    """Solve the recursion in log2(T) rounds: each one doubles the steps that a sum covers.

    ``library`` is torch or NumPy, whichever the signals belong to.
    """
    reward, value, next_value, done, terminated = signals
    delta = reward + gamma * library.where(terminated, 0, next_value) - value
    decay = library.where(done | terminated, 0, library.ones_like(delta)) * gamma * lmbda
    # decay[t] is the weight in sums[t] of sums[t + span], so the last steps have none.
    sums, decay = delta.swapaxes(time_dim, 0), decay.swapaxes(time_dim, 0)[:-1]
    span = 1
    while span < len(sums):
        sums = library.concatenate([sums[:-span] + decay * sums[span:], sums[-span:]])
        decay = decay[:-span] * decay[span:]
        span *= 2
    advantage = sums.swapaxes(time_dim, 0)
    return advantage, advantage + value
