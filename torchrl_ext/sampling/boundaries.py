"""Trajectory boundaries in a rollout, as functions of tensors, for the value estimators.

A mask marks step ``t`` by what holds between it and step ``t + 1`` along ``time_dim``. The last
step has no successor and is never marked.
"""

import torch
from torch import Tensor


def precedes(flag: Tensor, time_dim: int) -> Tensor:
    """Return a mask of the shape of ``flag``: the steps whose successor has it set."""
    mask = flag.roll(-1, time_dim)
    mask.select(time_dim, -1).fill_(False)
    return mask


def id_changes(ids: Tensor, time_dim: int) -> Tensor:
    """Return a mask of the shape of ``ids``: the steps whose successor has another id."""
    mask = ids != ids.roll(-1, time_dim)
    mask.select(time_dim, -1).fill_(False)
    return mask


def resumed_trajectory(ids: Tensor, cut: Tensor, valid: Tensor | None, time_dim: int) -> int | None:
    """Find a trajectory that is cut, and then turns up again in the same row of the batch.

    That is the sign of shuffled or interleaved steps.

    Args:
        ids: Each step's trajectory id.
        cut: The steps after which a trajectory breaks off, of the same shape.
        valid: The steps that are not padding, of the same shape, or None for all.
        time_dim: The dimension of time.

    Returns:
        The id of one such trajectory, or None.
    """

    def as_rows(tensor: Tensor) -> Tensor:
        return tensor.movedim(time_dim, -1).reshape(-1, ids.shape[time_dim])

    # Sorting puts a trajectory's steps side by side, still in time order.
    sorted_ids, order = as_rows(ids).sort(dim=-1, stable=True)
    goes_on = sorted_ids[:, :-1] == sorted_ids[:, 1:]
    resumed = as_rows(cut).gather(-1, order)[:, :-1] & goes_on
    if valid is not None:
        valid = as_rows(valid).gather(-1, order)
        resumed &= valid[:, :-1] & valid[:, 1:]
    return int(sorted_ids[:, 1:][resumed][0]) if resumed.any() else None


def segments(last: Tensor) -> tuple[Tensor, Tensor]:
    """Return the starts and lengths of a flat batch's segments, from a mask of their last steps."""
    stops = last.nonzero().squeeze(-1) + 1
    lengths = torch.diff(stops, prepend=stops.new_zeros(1))
    return stops - lengths, lengths
