"""Trajectory boundaries, as functions of tensors.

Each function marks step ``t`` by what holds between it and step ``t + 1`` along ``time_dim``. The
last step has no successor and is never marked.
"""

import torch
from torch import Tensor


def precedes(flag: Tensor, time_dim: int) -> Tensor:
    """Mark the steps whose successor has ``flag`` set."""
    marks = flag.roll(-1, time_dim)
    marks.select(time_dim, -1).fill_(False)
    return marks


def id_changes(ids: Tensor, time_dim: int) -> Tensor:
    """Mark the steps whose successor belongs to another trajectory."""
    marks = ids != ids.roll(-1, time_dim)
    marks.select(time_dim, -1).fill_(False)
    return marks


def resumed_trajectory(ids: Tensor, cut: Tensor, valid: Tensor | None, time_dim: int) -> int | None:
    """Find a trajectory that is ``cut`` and then turns up again in the same row of the batch.

    That is the sign of shuffled or interleaved steps. Returns its id, or None.
    """
    steps = ids.shape[time_dim]
    ids, cut = (x.movedim(time_dim, -1).reshape(-1, steps) for x in (ids, cut))
    ids, order = ids.sort(dim=-1, stable=True)
    resumed = cut.gather(-1, order)[:, :-1] & (ids[:, :-1] == ids[:, 1:])
    if valid is not None:
        valid = valid.movedim(time_dim, -1).reshape(-1, steps).gather(-1, order)
        resumed &= valid[:, :-1] & valid[:, 1:]
    return int(ids[:, 1:][resumed][0]) if resumed.any() else None


def segments(last: Tensor) -> tuple[Tensor, Tensor]:
    """Return the starts and lengths of the runs of a flat batch, given each run's last step."""
    stops = last.nonzero().squeeze(-1) + 1
    lengths = torch.diff(stops, prepend=stops.new_zeros(1))
    return stops - lengths, lengths
