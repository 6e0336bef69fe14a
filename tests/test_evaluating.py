"""TorchRL's own evaluation, checkpoints, early stopping and schedules, beside our hooks."""

import sys
import time

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Evaluator
from torchrl.envs import ExplorationType, exploration_type
from torchrl.trainers import EarlyStopping, EvaluatorHook, LRSchedulerHook

import torchrl_ext as ext
from tests import background, manual, off_policy, tiny
from tests.off_policy import Logs, add, make_trainer


@pytest.mark.slow
def test_the_page_plays_the_best_policy_of_the_newest_run(tmp_path, monkeypatch):
    agent, train, play = manual.snippets("docs/evaluating.md")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "agent", raising=False)
    manual.run(agent, {})
    build = manual.shortened(train.code, 2048).removesuffix("trainer.train()\n")
    # An earlier run, with a score that the next one cannot beat.
    exec(build, earlier := {})
    earlier["save"]({"eval/reward": torch.tensor(501.0), "eval/step": 1024})

    exec(build, names := {})
    trainer, snapshots = names["trainer"], {}
    trainer.logger = Logs()

    def take_snapshot():
        actor = names["make_actor"]()
        actor.load_state_dict(names["actor"].state_dict())
        snapshots[trainer.collected_frames] = actor, names["normalizer"].frozen_copy()

    trainer.register_op("post_steps", take_snapshot)
    trainer.train()
    assert trainer.optimizer.param_groups[0]["lr"] == 0
    _, frames = max(zip(trainer.logger.values["evaluation/reward"], [1024, 2048], strict=True))
    actor, frozen = snapshots[frames]
    evaluator = Evaluator(names["make_env"](frozen), actor, num_trajectories=5, max_steps=500)
    expected = evaluator.evaluate_episodes(seed=0)["episode_reward"]

    manual.run(play, played := {})  # it shares only the files with the training
    assert torch.equal(played["returns"], expected) and played["best"].name.endswith(str(frames))
    assert torch.equal(played["normalizer"].loc["observation"], frozen.loc["observation"])
    assert earlier["rotation"].best().name.endswith("1024")


def evaluating(trainer, actor, every, env=None, **settings):
    env = background.Slow(0.002) if env is None else env
    evaluator = Evaluator(env, actor, num_trajectories=2, max_steps=5)
    return add(trainer, EvaluatorHook(evaluator, every_frames=every, **settings))


def test_the_collector_explores_although_an_evaluation_is_due():
    modes = set()

    class Noting(tiny.Walk):
        def _step(self, tensordict):
            time.sleep(0.003)  # so that an evaluation in a thread would start during a rollout
            modes.add(exploration_type())
            return super()._step(tensordict)

    trainer = tiny.ppo_trainer(env=Noting(), rollouts=4, logger=Logs())
    evaluating(trainer, tiny.make_actor(), tiny.ROWS, run_at_start=True)
    modes.clear()
    add(trainer, ext.EpochValueHook(), ext.FastCollectHook(), ext.FastUpdateHook()).train()
    assert modes == {ExplorationType.RANDOM}
    assert trainer.logger.values["evaluation/step"] == [0, 48, 96, 144, 192]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_evaluation_that_fails_ends_the_run():
    env = background.Slow(fault=background.explode, after=3)
    trainer = evaluating(tiny.ppo_trainer(), tiny.make_actor(), tiny.ROWS, env, wait_at_end=False)
    with pytest.raises(RuntimeError, match="the evaluation failed"):
        add(trainer, ext.EpochValueHook()).train()


@pytest.mark.parametrize("monitor", ["evaluation/reward", "episode/mean_length"])
def test_early_stopping_waits_for_its_first_value_also_after_a_resume(monitor, tmp_path):
    def build(frames):
        saving = {"checkpoint": Checkpoint(), "save_trainer_file": tmp_path / "run"}
        trainer = make_trainer(frames=frames, rollout=1, envs=1, **saving)
        actor = off_policy.make_loss("DQN")[1]
        evaluating(trainer, actor, 10, policy="loss_module.value_network", run_at_end=False)
        stopping = EarlyStopping(monitor=monitor, min_delta=1e9, patience=20, wait_for=0)
        hooks = ext.ThrottledOptimizerHook(train_freq=4), ext.EpisodeStatsHook()
        return add(trainer, stopping, *hooks), hooks[1]

    build(15)[0].train()
    trainer, stats = build(100)
    trainer.load_from_file(tmp_path / "run").train()
    first = 10 if monitor.startswith("evaluation") else stats.transitions[0]
    assert trainer.collected_frames == first + 20


def test_a_misspelt_value_is_still_an_error():
    trainer = add(
        tiny.ppo_trainer(), ext.EpisodeStatsHook(), EarlyStopping(monitor="episode/retrn")
    )
    with pytest.raises(RuntimeError, match="could not find"):
        trainer.train()


@pytest.mark.parametrize(("interval", "rates"), [("batch", [0, 0, 1, 1]), ("optim", [0, 1, 2, 3])])
def test_a_schedule_skips_the_throttle_s_warm_up(interval, rates):
    trainer, seen = make_trainer(frames=24, rollout=6), []
    schedule = LambdaLR(trainer.optimizer, lambda done: 0.5**done)
    trainer.register_op("post_loss", lambda batch: seen.append(schedule.get_last_lr()[0]))
    throttle = ext.ThrottledOptimizerHook(train_freq=3, learning_starts=12)
    add(trainer, LRSchedulerHook(schedule, interval), throttle, ext.FastUpdateHook()).train()
    assert seen == [0.02 * 0.5**done for done in rates]
