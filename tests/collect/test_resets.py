"""No environment gets ahead where that can be avoided, and elsewhere nothing is lost unasked."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from tensordict.nn import TensorDictModule

from tests import gyms, off_policy, tiny
from tests.collect.test_collector import IDS, ROLLOUTS, ROWS, assert_same, ours, ppo, steady, stock
from tests.collect.test_hook import without_updates
from tests.off_policy import add
from torchrl_ext import (
    EpisodeStatsHook,
    EpochValueHook,
    FastGAE,
    InLossValueHook,
    LogProbCheckHook,
    ThrottledOptimizerHook,
    VectorCollector,
    check_log_probs,
)
from torchrl_ext.collect import collector as collector_module

pytestmark = [pytest.mark.filterwarnings("error:.*(runs eagerly|spends a step)"), pytest.mark.slow]


def plain_loop(env, choose, length):
    """Each environment's first transitions under next-step autoreset, as rows of numbers."""
    env.reset(seed=7)
    seen, over = env.reset()[0].copy(), np.zeros(env.num_envs, bool)
    rows = [[] for _ in over]
    while min(map(len, rows)) < length:
        after, *rest, _ = env.step(choose(torch.from_numpy(seen)).numpy())
        for n in np.flatnonzero(~over):
            rows[n].append(
                np.hstack([seen[n].ravel(), after[n].ravel(), *(signal[n] for signal in rest)])
            )
        seen, over = after.copy(), rest[1] | rest[2]
    return torch.tensor(np.array([row[:length] for row in rows])).float()


def as_rows(rollout):
    names = ["observation", "reward", "terminated", "truncated"]
    keys = ["observation", *(("next", name) for name in names)]
    return torch.cat([rollout[key].flatten(2).float() for key in keys], -1)


def atari():
    ale = pytest.importorskip("ale_py", "0.12.1")
    small = {"img_height": 8, "img_width": 8, "stack_num": 1, "num_threads": 1}
    return ale.AtariVectorEnv("breakout", 2, episodic_life=True, **small)


@pytest.mark.parametrize("make", [partial(gym.make_vec, "CartPole-v1", 1), atari])
def test_a_native_environment_s_own_resets_are_made_without_a_step(make):
    def choose(observation):
        return torch.ones(len(observation), dtype=torch.long)

    env, policy = make(), TensorDictModule(choose, ["observation"], ["action"])
    steps, step = [], env.step
    env.step = lambda action: steps.append(action) or step(action)
    collector = VectorCollector(env, policy, frames_per_batch=60 * env.num_envs)
    collector.set_seed(7)
    rollout = torch.cat([collector.next(), collector.next()], 1)
    assert rollout["next", "done"].sum(1).min() > 1
    assert as_rows(rollout).equal(plain_loop(make(), choose, 120))
    assert len(steps) == 120


def test_gymnasium_s_native_cartpole_follows_its_own_dynamics_and_keeps_in_step():
    env = gym.make_vec("CartPole-v1", 4, max_episode_steps=12)
    collector = VectorCollector(env, frames_per_batch=256)
    collector.set_seed(7)
    rollout, single = collector.next(), gym.make("CartPole-v1").unwrapped
    ends = rollout["next"]
    assert ends["terminated"].any() and ends["truncated"].any() and ends["reward"].eq(1).all()
    assert ends["truncated"].equal(ends["episode_reward"] == 12)
    for row in rollout.reshape(-1):
        single.reset()
        single.state = row["observation"].numpy()
        expected = single.step(int(row["action"]))[0]
        np.testing.assert_allclose(row["next", "observation"], expected, atol=1e-5)
    assert collector.stats()["stepped_frames"] == 256


def test_whatever_watches_the_native_cartpole_sees_each_of_those_resets():
    collector = VectorCollector(gym.make_vec("CartPole-v1", 3), frames_per_batch=300)
    collector.set_seed(0)
    stats, rollouts = EpisodeStatsHook(), []
    collector.post_collect_hook = rollouts.append
    add(without_updates(collector), stats).train()
    [ends] = (rollout["next"] for rollout in rollouts)
    lengths = ends["episode_reward"][ends["done"]].tolist()
    assert sorted(stats.lengths) == sorted(lengths) and len(lengths) > 6


@pytest.mark.parametrize(
    ("kind", "rows"), [("native", 3), ("native", 6), ("native", 24), ("async, no shared memory", 6)]
)
def test_where_resets_take_a_step_every_transition_comes_once_and_no_reset_does(kind, rows):
    if kind == "native":
        env = gyms.native(gyms.vector())
    else:
        env = gyms.vector(cls=AsyncVectorEnv, options={"shared_memory": False})
    expected, got = stock(steady()), ours(env, steady(), rows, ROWS * ROLLOUTS // rows)
    assert_same(got.exclude(IDS), expected.exclude(IDS))
    assert torch.equal(got[IDS].diff() != 0, got["next", "done"][:, :-1, 0])
    assert len(got[IDS].unique()) == len(expected[IDS].unique())


def uneven():
    """The first environment ends an episode at every step, and the second at every fifth."""
    parts = SyncVectorEnv([partial(gyms.Drift, chance=1), partial(gyms.Drift, chance=0)])
    return gyms.native(parts)


def steps_made(env):
    return sum(int(part.place[2]) for part in env.unwrapped.envs)


@pytest.mark.parametrize("rows", [2, 14])
def test_off_policy_nothing_is_dropped_however_the_weights_change_or_the_backlog_grows(
    rows, monkeypatch
):
    monkeypatch.setattr(collector_module, "LONG_BACKLOG", 30)
    env, policy, rollouts = uneven(), gyms.policy(), []
    collector = VectorCollector(env, policy, frames_per_batch=rows, on_policy=False)
    with pytest.warns(UserWarning, match="over 30 steps ahead"):
        for _ in range(140 // rows):
            rollouts.append(collector.next())
            next(policy.parameters()).data.neg_()
    assert torch.cat(rollouts, 1)["observation"][..., 2].tolist() == [list(range(70))] * 2
    stats = collector.stats()
    assert stats["stepped_frames"] == steps_made(env) == 140 + stats["waiting_frames"]
    assert stats["dropped_frames"] == 0


def test_a_run_that_has_not_said_what_it_is_keeps_its_backlog_and_is_told_of_old_log_probs():
    collector = VectorCollector(uneven(), gyms.policy(), frames_per_batch=14)
    collector.next()
    with pytest.warns(UserWarning, match="on_policy=True. Otherwise say on_policy=False"):
        assert collector.next()["observation"][:, 0, 2].tolist() == [7, 7]


@pytest.mark.parametrize("told", [True, False])
def test_on_policy_every_row_is_the_current_policy_s_and_the_rest_are_counted(told):
    env, policy, rollouts = uneven(), gyms.policy(), []
    collector = VectorCollector(env, policy, frames_per_batch=14, on_policy=told or None)
    estimator = FastGAE(gamma=0.9, lmbda=0.9, value_network=tiny.make_critic())
    for _ in range(4):
        rollouts.append(rollout := collector.next())
        assert check_log_probs(policy, rollout)
        if not told:
            estimator(rollout)
        next(policy.parameters()).data.neg_()
    joined, stats = torch.cat(rollouts, 1), collector.stats()
    jumps = joined["observation"][..., 2].diff() - 1
    assert (joined[IDS].diff() != 0)[jumps > 0].all()
    assert stats["dropped_frames"] == jumps.sum() > 0
    assert steps_made(env) == 56 + stats["dropped_frames"] + stats["waiting_frames"]


@pytest.mark.parametrize("hooks", [[], [EpochValueHook], [InLossValueHook]])
def test_a_ppo_trainer_need_not_be_named_on_policy(hooks):
    trainer = ppo(gyms.native(gyms.vector()), seed=0)
    add(trainer, *(hook() for hook in hooks), LogProbCheckHook()).train()
    assert trainer.collector.stats()["dropped_frames"] > 0


def test_the_throttle_says_that_a_run_is_off_policy():
    def collector(policy, **settings):
        return VectorCollector(uneven(), policy, **settings)

    trainer, seen = off_policy.make_trainer(collector=collector), []
    trainer.register_op("post_steps", lambda: seen.append(trainer.collector.on_policy))
    add(trainer, ThrottledOptimizerHook(train_freq=4)).train()
    assert seen == [False] * 4 and trainer.collector.stats()["dropped_frames"] == 0


def test_a_backlog_outlives_a_new_policy_unless_that_writes_other_entries():
    collector = VectorCollector(uneven(), gyms.policy(), frames_per_batch=14, on_policy=False)
    collector.next()
    collector.policy = gyms.policy()
    collector.next()
    before = collector.stats()
    collector.policy = steady()
    assert "logits" not in collector.next()
    assert before["dropped_frames"] == 0
    assert collector.stats()["dropped_frames"] == before["waiting_frames"] > 0
