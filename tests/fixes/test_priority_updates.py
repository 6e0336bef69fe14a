import pytest

from tests.off_policy import add, make_trainer, prioritized_buffer
from torchrl_ext import ThrottledOptimizerHook


@pytest.mark.parametrize("fixed", [False, True], ids=["TorchRL still has the fault", "fixed"])
def test_priorities_change_under_a_stepper_only_with_the_fix(fixed):
    trainer = make_trainer("stepper", buffer=prioritized_buffer(), frames=6)
    add(trainer, *[ThrottledOptimizerHook(train_freq=6)] * fixed).train()
    tree = trainer.buffer.sampler.state_dict()["_sum_tree"]
    assert (len({tree[row] for row in range(6)}) > 1) == fixed
