"""tests/throttle/test_multi_step.py checks the fixed returns through real trainers."""

import torch
from torchrl.envs.transforms import MultiStepTransform

from tests import tiny
from tests.off_policy import make_buffer
from torchrl_ext.fixes.n_step_breaks import BreakFinder


def stored_returns(prepare):
    """The second trajectory starts at the third step, with no done flag before it."""
    rows = tiny.make_rollout([0] * 5, [0] * 5, reward=[1, 2, 40, 80, 160])
    rows["collector", "traj_ids"] = torch.tensor([0, 0, 1, 1, 1])
    buffer = make_buffer(transform=MultiStepTransform(2, 0.5))
    buffer.extend(prepare(rows))
    return buffer.storage[:]["next", "reward"].flatten().tolist()


def test_torchrl_still_sums_from_one_trajectory_into_the_next():
    assert stored_returns(lambda rows: rows) == [2, 2 + 20, 80]


def test_the_fix_ends_the_sum_at_the_break():
    assert stored_returns(lambda rows: BreakFinder(resets=False).cut(rows, [])) == [2, 2, 80]
