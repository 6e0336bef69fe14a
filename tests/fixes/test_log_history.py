import pytest

from tests.off_policy import add, make_trainer
from torchrl_ext import ThrottledOptimizerHook
from torchrl_ext.fixes import log_history


@pytest.mark.parametrize("fixed", [False, True], ids=["TorchRL still has the fault", "fixed"])
def test_logged_values_pile_up_except_with_the_fix(fixed, monkeypatch):
    monkeypatch.setattr(log_history, "KEPT_VALUES", 5)
    trainer = make_trainer(frames=20, rollout=1, envs=0)
    trainer.register_op("pre_steps_log", lambda _: {"frame": trainer.collected_frames})
    add(trainer, *[ThrottledOptimizerHook(train_freq=10)] * fixed).train()
    history = trainer._log_dict["frame"]  # noqa: SLF001
    assert history == list(range(16 if fixed else 1, 21))
