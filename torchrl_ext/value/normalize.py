"""Standardising advantages, as a function of tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_ext.common.devices import sum_type


def standardize(
    advantage: Tensor,
    *,
    eps: float,
    valid: Tensor | None = None,
    keep_dims: Sequence[int] = (),
    groups: Tensor | None = None,
) -> Tensor:
    """Return ``(advantage - mean) / max(std, eps)``, with the unbiased standard deviation.

    A number that is alone in its group has no spread, and stays as it is, as in TorchRL's PPO
    losses.

    Args:
        advantage: Of any shape. The result has its shape and dtype.
        eps: The floor under the standard deviation.
        valid: A mask of that shape. What it leaves out counts for nothing, and comes out as 0.
        keep_dims: Dimensions along which each index has statistics of its own, such as the agents'.
        groups: Ids of that shape. Each id has statistics of its own.
    """
    numbers = advantage.to(torch.promote_types(advantage.dtype, torch.float32))
    if valid is None and groups is None and not keep_dims and numbers.numel() > 1:
        return ((numbers - numbers.mean()) / numbers.std().clamp_min(eps)).to(advantage.dtype)

    group = _group_numbers(advantage, keep_dims, groups)
    padding = torch.zeros_like(advantage, dtype=torch.bool) if valid is None else ~valid

    def group_sum(terms: Tensor) -> Tensor:
        """Give each place the sum over its group."""
        # Sums by index are sequential, so float32 would drift on large rollouts.
        terms = terms.masked_fill(padding, 0).flatten().to(sum_type(advantage.device))
        sums = terms.new_zeros(int(group.max()) + 1).index_add(0, group.flatten(), terms)
        return sums.to(numbers.dtype)[group]

    count = group_sum(torch.ones_like(numbers))
    centred = numbers - group_sum(numbers) / count.clamp_min(1)
    variance = group_sum(centred.square()) / (count - 1).clamp_min(1)
    standardized = torch.where(count > 1, centred / variance.clamp_min(eps**2).sqrt(), numbers)
    return standardized.masked_fill(padding, 0).to(advantage.dtype)


def _group_numbers(like: Tensor, keep_dims: Sequence[int], ids: Tensor | None) -> Tensor:
    """Number from 0 each combination of an id and of positions along ``keep_dims``."""
    if ids is None:
        group = torch.zeros_like(like, dtype=torch.long)
    else:
        group = ids.unique(return_inverse=True)[1]
    for dim in keep_dims:
        position = torch.arange(like.shape[dim], device=like.device)
        group = (group.movedim(dim, -1) * like.shape[dim] + position).movedim(-1, dim)
    return group
