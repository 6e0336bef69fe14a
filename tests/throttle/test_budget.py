"""Updates under a time budget, on a clock that the tests move."""

import pytest
from torchrl.checkpoint import Checkpoint

from tests.off_policy import Logs, Run, add, make_trainer
from torchrl_ext import TargetSyncHook as Sync
from torchrl_ext import ThrottledOptimizerHook as Throttle


def timed(fraction, rollout_seconds, *hooks, rate=None, **kwargs):
    """A trainer on a clock of its own, on which an update takes one second."""
    now, seconds = [0.0], iter(rollout_seconds)
    kwargs = {"frames": 6 * len(rollout_seconds), "logger": Logs(), "log_interval": 0, **kwargs}
    trainer = make_trainer(**kwargs)
    trainer.collector.pre_collect_hook = lambda: now.append(now[-1] + next(seconds))
    trainer.optimizer.register_step_post_hook(lambda *_: now.append(now[-1] + 1))
    rate = rate or {"train_freq": 1}
    throttle = Throttle(**rate, max_update_time_fraction=fraction, clock=lambda: now[-1])
    return add(trainer, throttle, *hooks), throttle


@pytest.mark.parametrize(
    ("fraction", "rollout_seconds", "totals"),
    [
        (0.5, [2, 2, 2], [2, 4, 6]),
        (0.75, [1, 1, 1], [3, 6, 9]),
        (0.5, [0.5] * 4, [1, 1, 2, 2]),  # an overdraft is carried
        (0.5, [100, 2, 2], [6, 8, 10]),  # unused time is not
        (0.5, [1, 1, 100], [1, 2, 8]),  # and skipped updates are not owed
        (1, [0, 0, 0], [6, 12, 18]),
    ],
)
def test_updates_take_their_share_of_the_time_and_no_more(fraction, rollout_seconds, totals):
    trainer, throttle = timed(fraction, rollout_seconds)
    run = Run(trainer)
    assert run.updates_after_rollout == totals
    assert throttle.skipped_updates == 6 * len(totals) - totals[-1]
    run.check_stored(6 * len(totals))
    logs = trainer.logger.values
    assert logs.get("throttle/skipped_updates", [0])[-1] == throttle.skipped_updates
    share = totals[-1] / (totals[-1] + sum(rollout_seconds))
    assert logs["throttle/update_time_fraction"][-1] == pytest.approx(share)


def test_rollouts_between_updates_earn_time_and_warm_up_does_not():
    rate = {"train_freq": 12, "gradient_steps": 10, "learning_starts": 12}
    trainer, _ = timed(0.5, [50, 50, 1, 2], rate=rate)
    assert Run(trainer).updates_after_rollout == [0, 0, 0, 3]


def test_syncs_in_transitions_go_on_when_updates_are_skipped():
    trainer, _ = timed(0.5, [2, 2], Sync(3, "transitions"))
    assert Run(trainer).events == ["update", "update", "sync", "sync"] * 2


def test_skipped_updates_are_not_owed_after_a_resume(tmp_path):
    saving = {"save_trainer_file": tmp_path / "saved"}
    timed(0.5, [2, 2], checkpoint=Checkpoint(), **saving)[0].train()
    trainer, throttle = timed(1, [1], frames=18, checkpoint=Checkpoint(), **saving)
    assert Run(trainer.load_from_file(tmp_path / "saved")).updates == 6
    assert throttle.skipped_updates == 8


def test_a_share_above_one_is_refused():
    with pytest.raises(ValueError, match="max_update_time_fraction must be at most 1"):
        Throttle(train_freq=1, max_update_time_fraction=50)
