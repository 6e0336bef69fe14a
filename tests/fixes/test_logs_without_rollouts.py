import pytest
from torchrl.trainers import CountFramesLog, LogScalar, ReplayBufferTrainer

from tests.off_policy import Logs, add, bare_trainer
from torchrl_ext import ThrottledOptimizerHook


def trainer_with(log):
    """Its collector fills the buffer."""
    trainer = bare_trainer(logger=Logs(), log_interval=0)
    trainer.collector.replay_buffer, trainer.collector.extend_buffer = trainer.buffer, True
    trainer.target_net_updater = trainer.updater
    replay = ReplayBufferTrainer(trainer.buffer, flatten_tensordicts=True)
    trainer.register_op("process_optim_batch", replay.sample)
    trainer.register_op("pre_steps_log", log)
    return trainer


@pytest.mark.parametrize("log", [LogScalar(("next", "reward"), "reward"), CountFramesLog(1)])
def test_torchrl_s_logs_still_crash_without_a_rollout(log):
    with pytest.raises((AttributeError, TypeError), match="NoneType"):
        trainer_with(log).train()


def test_with_the_fix_a_scalar_is_logged_from_minibatches():
    trainer = trainer_with(LogScalar(("next", "reward"), "reward"))
    trainer.register_op("pre_steps_log", CountFramesLog(1))
    add(trainer, ThrottledOptimizerHook(train_freq=12)).train()
    assert len(trainer.logger.values["reward"]) == 2
