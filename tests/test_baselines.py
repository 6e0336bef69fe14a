"""Whole training runs in step with Stable-Baselines3's.

The two libraries differ in five details of timing. Each is pinned by a test of its own, in which
both run unchanged, and only those five are given to Stable-Baselines3 before weights are compared.
"""

import math
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import (
    Categorical,
    LazyTensorStorage,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.modules import MLP, EGreedyModule, IndependentNormal, ProbabilisticActor, QValueActor
from torchrl.objectives import ClipPPOLoss, DQNLoss, HardUpdate
from torchrl.objectives.value import GAE
from torchrl.trainers import LRSchedulerHook
from torchrl.trainers.algorithms import DQNTrainer, PPOTrainer

from torchrl_ext import (
    FastUpdateHook,
    RolloutValueHook,
    TargetSyncHook,
    ThrottledOptimizerHook,
    VectorCollector,
)

pytestmark = pytest.mark.slow

ENVS, STEPS, MINIBATCH, EPOCHS, ROLLOUTS = 4, 32, 32, 4, 5
ROWS, GAMMA, LMBDA, RATE = ENVS * STEPS, 0.98, 0.9, 5e-3
REWARD_SCALE, LAST_EPSILON = 0.5, 0.04


def cartpole(limit=20):
    return gym.make("CartPole-v1", max_episode_steps=limit)  # so that episodes end in both ways


def continuous_cartpole():
    pushes = gym.spaces.Box(-100, 100, (2,))
    return gym.wrappers.TransformAction(cartpole(), lambda push: int(push.sum() > 0), pushes)


def normalised(statistics):
    env = gym.wrappers.NormalizeObservation(continuous_cartpole())
    env.obs_rms = statistics
    return gym.wrappers.NormalizeReward(env, GAMMA)


class Stepped(gym.Wrapper):
    """Gives the result of a step that was made ahead of time."""

    def step(self, action):
        return self.result


class ResettingLast(DummyVecEnv):
    """Steps every environment before it resets any."""

    def __init__(self, makers):
        super().__init__([lambda make=make: Stepped(make()) for make in makers])

    def step_wait(self):
        for env, action in zip(self.envs, self.actions, strict=True):
            env.result = env.env.step(action)
        return super().step_wait()


def flat(*networks):
    return nn.utils.parameters_to_vector(nn.ModuleList(networks).parameters()).detach()


def weights(policy):
    hidden = policy.mlp_extractor
    scale = nn.ParameterList([policy.log_std] if hasattr(policy, "log_std") else [])
    return flat(hidden.policy_net, policy.action_net, scale, hidden.value_net, policy.value_net)


def train(trainer, fast=False):
    if fast:
        FastUpdateHook().register(trainer)
    rollouts = []
    trainer.register_op("pre_steps_log", lambda rollout: rollouts.append(rollout.clone()))
    trainer.collector.set_seed(0)
    trainer.train()
    return torch.cat(rollouts, dim=1)


def assert_episodes_end_in_both_ways(rollouts):
    ends = rollouts["next"]
    assert ends["terminated"].any() and (ends["truncated"] & ~ends["terminated"]).any()


def their_ppo(task, vector_env=DummyVecEnv, rate=lambda left: left * RATE, epochs=EPOCHS):
    def scaled():
        return gym.wrappers.TransformReward(task(), lambda reward: reward * REWARD_SCALE)

    return PPO(
        "MlpPolicy",
        vector_env([scaled] * ENVS),
        learning_rate=rate,
        n_steps=STEPS,
        batch_size=MINIBATCH,
        n_epochs=epochs,
        gamma=GAMMA,
        gae_lambda=LMBDA,
        ent_coef=0.01,
        seed=0,
        device="cpu",
    )


def our_ppo(task, first_weights, epochs=EPOCHS):
    envs = gym.vector.SyncVectorEnv([task] * ENVS)
    networks = nn.ModuleList(MLP(4, outputs, num_cells=[64, 64]) for outputs in (2, 1))
    keys, distribution = ["logits"], torch.distributions.Categorical
    if isinstance(envs.single_action_space, gym.spaces.Box):
        networks[0] = nn.Sequential(networks[0], AddStateIndependentNormalScale(2))
        keys, distribution = ["loc", "scale"], IndependentNormal
    nn.utils.vector_to_parameters(first_weights.clone(), networks.parameters())
    actor = ProbabilisticActor(
        TensorDictModule(networks[0], ["observation"], keys),
        in_keys=keys,
        distribution_class=distribution,
        return_log_prob=True,
    )
    critic = TensorDictModule(networks[1], ["observation"], ["state_value"])
    loss = ClipPPOLoss(
        actor,
        critic,
        loss_critic_type="l2",
        critic_coeff=0.5,
        entropy_coeff=0.01,
        normalize_advantage=True,
    )
    trainer = PPOTrainer(
        collector=VectorCollector(envs, actor, frames_per_batch=ROWS),
        total_frames=ROLLOUTS * ROWS,
        frame_skip=1,
        loss_module=loss,
        gae=GAE(gamma=GAMMA, lmbda=LMBDA, value_network=critic),
        optimizer=torch.optim.Adam(loss.parameters(), lr=RATE, eps=1e-5),
        clip_norm=0.5,
        replay_buffer=TensorDictReplayBuffer(
            storage=LazyTensorStorage(ROWS),
            sampler=SamplerWithoutReplacement(),
            batch_size=MINIBATCH,
            generator=torch.Generator().manual_seed(1),
        ),
        num_epochs=epochs,
        optim_steps_per_batch=None,
        enable_logging=False,
        progress_bar=False,
    )

    def scale(rollout):
        rollout["next", "reward"] *= REWARD_SCALE
        return rollout

    trainer.register_op("batch_process", scale)
    decay = torch.optim.lr_scheduler.LinearLR(trainer.optimizer, 1.0, 0.0, total_iters=ROLLOUTS)
    LRSchedulerHook(decay).register(trainer)
    RolloutValueHook(normalize_once=False).register(trainer)
    return trainer, networks


@pytest.mark.parametrize("kind", ["discrete", "continuous and normalised"])
def test_ppo_ends_with_the_weights_of_stable_baselines3(kind, monkeypatch):
    def task():  # each library's environments share one set of statistics
        return cartpole if kind == "discrete" else partial(normalised, RunningMeanStd(shape=(4,)))

    theirs = their_ppo(task(), ResettingLast, lambda left: (left + 1 / ROLLOUTS) * RATE)
    first = weights(theirs.policy)
    ours = []
    for fast in (False, True):
        trainer, networks = our_ppo(task(), first)
        assert_episodes_end_in_both_ways(train(trainer, fast))
        ours.append(flat(networks))

    # The same random numbers for its actions, its episodes and the order of its rows.
    order = torch.Generator().manual_seed(1)
    monkeypatch.setattr(
        np.random, "permutation", lambda rows: torch.randperm(rows, generator=order).numpy()
    )
    torch.manual_seed(0)
    theirs.env.reset()  # TorchRL spends one reset on seeding
    theirs.learn(ROLLOUTS * ROWS)

    assert (ours[0] - first).abs().max() > 0.1
    torch.testing.assert_close(ours, [weights(theirs.policy)] * 2, rtol=0, atol=1e-5)


def test_ppo_anneals_its_rate_a_rollout_later_than_stable_baselines3():
    theirs, their_rates, our_rates = their_ppo(cartpole, epochs=1), [], []
    trainer, _ = our_ppo(cartpole, weights(theirs.policy), epochs=1)
    for optimizer, rates in (theirs.policy.optimizer, their_rates), (trainer.optimizer, our_rates):
        optimizer.register_step_pre_hook(
            lambda adam, *_, rates=rates: rates.append(adam.param_groups[0]["lr"] / RATE)
        )
    train(trainer)
    theirs.learn(ROLLOUTS * ROWS)

    assert our_rates == pytest.approx(np.repeat([1.0, 0.8, 0.6, 0.4, 0.2], 4))
    assert their_rates == pytest.approx(np.repeat([0.8, 0.6, 0.4, 0.2, 0.0], 4))


def test_shared_statistics_see_a_reset_later_than_in_stable_baselines3():
    seen = []

    def noting(name, limit):
        return gym.wrappers.TransformObservation(
            cartpole(limit), lambda observation: seen.append(name) or observation, None
        )

    def order(step):
        step()
        return "".join(seen[-3:])

    makers = [partial(noting, "a", 1), partial(noting, "b", 9)]  # only a's episode ends
    actor = QValueActor(nn.Linear(4, 2), in_keys=["observation"], spec=Categorical(2))
    ours = VectorCollector(gym.vector.SyncVectorEnv(makers), actor, frames_per_batch=2)
    theirs = DummyVecEnv(makers)
    theirs.reset()

    assert order(ours.next) == "aba"
    assert order(partial(theirs.step, [0, 0])) == "aab"


class Schedule(NamedTuple):
    """All but ``gradient_steps`` are in transitions."""

    total: int
    train_freq: int
    gradient_steps: int
    warm_up: int
    sync_every: int
    annealing: int
    buffer_size: int


def their_dqn(schedule):
    return DQN(
        "MlpPolicy",
        cartpole(12),
        learning_rate=RATE,
        buffer_size=schedule.buffer_size,
        learning_starts=schedule.warm_up,
        batch_size=MINIBATCH,
        train_freq=schedule.train_freq,
        gradient_steps=schedule.gradient_steps,
        target_update_interval=schedule.sync_every,
        exploration_fraction=schedule.annealing / schedule.total,
        exploration_final_eps=LAST_EPSILON,
        max_grad_norm=1.0,  # so that some updates are clipped
        seed=0,
        device="cpu",
    )


def our_dqn(schedule):
    """Its first weights come from the same seed as theirs, and are not copied."""
    torch.manual_seed(0)
    network, spec = MLP(4, 2, num_cells=[64, 64], activation_class=nn.ReLU), Categorical(2)
    actor = QValueActor(network, in_keys=["observation"], spec=spec)
    greedy = EGreedyModule(spec, 1.0, LAST_EPSILON, schedule.annealing)
    loss = DQNLoss(actor, loss_function="smooth_l1", action_space=spec)
    trainer = DQNTrainer(
        collector=VectorCollector(
            gym.vector.SyncVectorEnv([partial(cartpole, 12)]),
            TensorDictSequential(actor, greedy),
            frames_per_batch=schedule.train_freq,
            init_random_frames=schedule.warm_up,
        ),
        total_frames=schedule.total,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=RATE),
        clip_norm=1.0,
        replay_buffer=TensorDictReplayBuffer(
            storage=LazyTensorStorage(schedule.buffer_size),
            batch_size=MINIBATCH,
            generator=torch.Generator().manual_seed(1),
        ),
        target_net_updater=HardUpdate(loss),
        greedy_module=greedy,
        enable_logging=False,
        progress_bar=False,
    )
    ThrottledOptimizerHook(
        train_freq=schedule.train_freq,
        gradient_steps=schedule.gradient_steps,
        learning_starts=schedule.warm_up,
    ).register(trainer)
    TargetSyncHook(schedule.sync_every, "transitions").register(trainer)
    return trainer, network


def give_our_timing(theirs, schedule):
    """Hold its epsilon for a rollout, keep it at 1 to the end of warm-up's last, and sync later."""
    annealed, rollout = theirs.exploration_schedule, schedule.train_freq

    def epsilon(left):
        start = theirs.num_timesteps // rollout * rollout
        return 1.0 if start < schedule.warm_up else annealed(1 - start / schedule.total)

    theirs.exploration_schedule = epsilon
    # Each sync then comes one transition later, and so after the updates of a tie.
    theirs._n_calls = -1  # noqa: SLF001


def give_our_random_numbers(theirs, schedule, monkeypatch):
    """In warm-up we only draw an action. After it we toss a coin, and draw one either way."""
    random = math.ceil(schedule.warm_up / schedule.train_freq) * schedule.train_freq
    steps, rows = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    coins, actions = [], []
    for step in range(schedule.total):
        coins.append(0.999 if step < random else torch.rand(1, generator=steps).item())
        actions.append(torch.randint(2, (1,), generator=steps).item())

    def randint(low, high, size):  # it also draws each row's environment, from a choice of one
        if high == 1:
            return np.zeros(size, int)
        return torch.randint(high, (size,), generator=rows).numpy()

    monkeypatch.setattr(np.random, "rand", lambda: coins[theirs.num_timesteps])
    monkeypatch.setattr(theirs.action_space, "sample", lambda: actions[theirs.num_timesteps])
    monkeypatch.setattr(np.random, "randint", randint)
    theirs.env.reset()  # TorchRL spends one reset on seeding


SCHEDULES = {
    # Warm-up ends with a rollout, every other sync falls on an update, and the buffer wraps round.
    "short rollouts": Schedule(
        156, train_freq=4, gradient_steps=2, warm_up=12, sync_every=10, annealing=99, buffer_size=90
    ),
    # RL Zoo's shape: warm-up ends within a rollout, and the target's interval is shorter than one.
    "long rollouts": Schedule(
        256, 32, gradient_steps=12, warm_up=75, sync_every=5, annealing=200, buffer_size=1000
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_dqn_ends_with_the_weights_of_stable_baselines3(schedule, monkeypatch):
    theirs, ours = their_dqn(schedule), []
    first = flat(theirs.q_net)
    for fast in (False, True):
        trainer, network = our_dqn(schedule)
        assert torch.equal(flat(network), first)
        assert_episodes_end_in_both_ways(train(trainer, fast))
        ours.append(flat(network))

    give_our_timing(theirs, schedule)
    give_our_random_numbers(theirs, schedule, monkeypatch)
    theirs.learn(schedule.total)

    assert (ours[0] - first).abs().max() > 0.1
    torch.testing.assert_close(ours, [flat(theirs.q_net)] * 2, rtol=0, atol=1e-5)


def test_dqn_ends_warm_up_anneals_epsilon_and_syncs_later_than_stable_baselines3():
    zoo = Schedule(1280, 256, 1, warm_up=1000, sync_every=10, annealing=8000, buffer_size=1280)
    theirs, their_epsilons, our_epsilons = their_dqn(zoo), {}, []
    predict = theirs.predict

    def noting(*args, **kwargs):
        their_epsilons[theirs.num_timesteps] = theirs.exploration_rate
        return predict(*args, **kwargs)

    theirs.predict = noting
    theirs.learn(zoo.total)
    trainer, network = our_dqn(zoo)
    greedy = trainer.greedy_module
    trainer.register_op("pre_steps_log", lambda rollout: our_epsilons.append(greedy.eps.item()))
    by_policy = train(trainer)["action_value"][0].any(-1)

    # Our warm-up lasts to the end of a rollout.
    assert list(their_epsilons) == list(range(1000, 1280))
    assert by_policy.tolist() == [False] * 1024 + [True] * 256
    # Both follow 1 - 0.96 t / 8000, but ours keeps the value of the rollout's first step.
    assert (their_epsilons[1024], their_epsilons[1279]) == pytest.approx((0.87712, 0.84652))
    assert our_epsilons == pytest.approx([1, 0.96928, 0.93856, 0.90784, 0.87712], abs=1e-4)
    # An update and a sync both fall on the last transition, and only we make the update first.
    target = trainer.loss_module.target_value_network_params.values(True, True)
    assert all(map(torch.equal, target, network.parameters()))
    assert not torch.equal(flat(theirs.q_net_target), flat(theirs.q_net))
