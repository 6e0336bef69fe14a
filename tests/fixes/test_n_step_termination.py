"""tests/throttle/test_multi_step.py checks the fixed returns through real trainers."""

from torchrl.data import MultiStep

from tests import tiny
from torchrl_ext.fixes.n_step_termination import with_window_ends


def summed():
    """Four steps, of which the third ends its episode, in windows of two."""
    return MultiStep(0.5, 2)(tiny.make_rollout([1, 2, 3, 9], [2, 3, 4, 10], terminated=[2]))


def test_torchrl_still_leaves_a_window_that_ends_in_a_termination_unmarked():
    after = summed()["next"]
    assert after["observation"].flatten().tolist() == [3, 4, 4, 10]
    assert after["terminated"].flatten().tolist() == [False, False, True, False]


def test_the_fix_marks_it():
    fixed = with_window_ends(summed(), ["terminated"])
    assert fixed["next", "terminated"].flatten().tolist() == [False, True, True, False]
