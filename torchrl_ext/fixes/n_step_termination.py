"""Stop n-step returns from bootstrapping past a termination.

TorchRL's fault: ``MultiStep`` moves a row's next observation to the end of its window of n steps,
but leaves ``terminated`` where it was. The n - 1 rows before a termination then have the terminal
state as their next one, are not marked as terminated, and so bootstrap from it.

The throttle passes each rollout of n-step returns through :func:`with_window_ends` before it is
stored. For a ``MultiStepTransform`` on the buffer, it changes the transform's ``done_keys``.
"""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_ext.common.rollouts import DONE, TRAJ_IDS, next_key, one_per_row, real_rows

FIX = "An n-step return that ends in a termination is marked as terminated."

STEPS = "steps_to_next_obs"
"""The key under which ``MultiStep`` writes the length of each row's window."""


def has_n_step_returns(rollout: TensorDictBase) -> bool:
    """Return whether ``MultiStep`` has been applied to ``rollout``."""
    return rollout.get(STEPS, None) is not None and "nonterminal" in rollout


def trajectory_ids(rollout: TensorDictBase) -> Tensor:
    """Return each row's trajectory id, with the rollout's batch size. All are 0 if it has none."""
    ids = rollout.get(TRAJ_IDS, None)
    if ids is None:
        return torch.zeros(rollout.batch_size, dtype=torch.long, device=rollout.get(DONE).device)
    return one_per_row(ids, rollout)


def with_window_ends(rollout: TensorDictBase, flags: list[NestedKey]) -> TensorDictBase:
    """Give each row the termination flags of the step at which its window ends.

    Args:
        rollout: The output of ``MultiStep``, of batch size [..., time].
        flags: The keys, under ``"next"``, at which the loss reads ``terminated``.

    Returns:
        A shallow copy of ``rollout`` with those flags.

    Raises:
        ValueError: If a window ends in padding or in another trajectory.
    """
    steps = one_per_row(rollout.get(STEPS), rollout)
    ends = torch.arange(steps.shape[-1], device=steps.device) + steps - 1
    _check_windows(rollout, ends)
    fixed = rollout.copy()
    for key in map(next_key, flags):
        flag = rollout.get(key, rollout.get(DONE))
        per_agent = flag.reshape(*steps.shape, -1)
        # Only a window of one step is sure to hold its own flag. An episode's last step is one.
        unshifted = per_agent & (steps == 1).unsqueeze(-1)
        at_end = unshifted.gather(-2, ends.unsqueeze(-1).expand_as(unshifted))
        fixed.set(key, (per_agent | at_end).reshape(flag.shape))
    return fixed


def _check_windows(rollout: TensorDictBase, ends: Tensor) -> None:
    if (ends >= ends.shape[-1]).any():
        raise _crossing()
    real = real_rows(rollout)
    if real is None:
        real = torch.ones_like(ends, dtype=torch.bool)
    if (real & ~real.gather(-1, ends)).any():
        raise ValueError(
            "MultiStep ran on padded trajectories, so some n-step returns end in padding and "
            "would bootstrap from it. Build the collector with split_trajs=False."
        )
    ids = trajectory_ids(rollout)
    if (real & (ids != ids.gather(-1, ends))).any():
        raise _crossing()


def _crossing() -> ValueError:
    return ValueError(
        "some n-step returns of MultiStep run from one trajectory into another. It needs each "
        "environment's steps in time order along the last dimension: give a collector of "
        "several workers cat_results='stack', and apply MultiStep before rows are flattened, "
        "dropped or shuffled."
    )
