"""Stop a buffer's n-step returns from running across a reset.

TorchRL's fault: ``MultiStepTransform`` ends a window only at a done flag. A trajectory that breaks
off without one, as with ``reset_at_each_iter=True``, has the next episode's rewards added to it.

The throttle passes rows through :meth:`BreakFinder.cut` before such a buffer gets them.
"""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.common.rollouts import DONE, truncate
from torchrl_ext.fixes.n_step_termination import trajectory_ids
from torchrl_ext.host.buffers import held_back_rows
from torchrl_ext.loop.n_step import NStep

FIX = "The step before a reset is marked as truncated, so that no n-step return runs across it."


class BreakFinder:
    """Follows successive rollouts, and finds where a trajectory breaks off with no done flag.

    Args:
        resets: Whether the collector resets its environments before every rollout.
    """

    def __init__(self, resets: bool) -> None:
        self._resets = resets
        self._last_step: tuple[Tensor, Tensor] | None = None

    def breaks(self, rows: TensorDictBase) -> Tensor:
        """Mark each row that follows a break.

        Args:
            rows: The next rollout, of batch size [..., time].

        Returns:
            A mask of that shape. The first step is compared with the previous call's last.
        """
        done = rows.get(DONE).reshape(*rows.batch_size, -1).all(-1)
        ids = trajectory_ids(rows)
        # The very first step follows nothing, which is as good as a done step.
        last_done, last_ids = self._last_step or (torch.ones_like(done[..., :1]), ids[..., :1])
        self._last_step = done[..., -1:].clone(), ids[..., -1:].clone()

        starts = ids != torch.cat([last_ids, ids[..., :-1]], -1)
        starts[..., 0] |= self._resets
        follows_done = torch.cat([last_done, done[..., :-1]], -1)
        return starts & ~follows_done

    def cut(self, rows: TensorDictBase, n_steps: list[NStep]) -> TensorDictBase:
        """Mark the row before each break as truncated.

        Args:
            rows: The next rollout, of batch size [..., time]. It is not changed.
            n_steps: The buffer's transforms. They hold back the previous rollout's last rows, which
                are marked in place.

        Returns:
            ``rows``, or a shallow copy with the new flags.
        """
        breaks = self.breaks(rows)
        if not breaks.any():
            return rows
        truncate_held_back(n_steps, breaks[..., 0])
        breaks[..., 0] = False
        return truncate(rows.copy(), breaks.roll(-1, -1))


def truncate_held_back(n_steps: list[NStep], where: Tensor) -> None:
    """Mark as truncated, in place, the last step that each transform is holding back.

    ``where`` marks the environments, in the rows' batch shape without time, or is one flag for all.
    """
    for held in map(held_back_rows, n_steps):
        if held is not None:
            last = torch.zeros(held.batch_size, dtype=torch.bool, device=where.device)
            last[..., -1] = where
            truncate(held, last)
