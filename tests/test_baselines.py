"""Whole training runs in step with Stable-Baselines3's."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.data import (
    Categorical,
    LazyTensorStorage,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, QValueActor
from torchrl.objectives import ClipPPOLoss, DQNLoss, HardUpdate
from torchrl.objectives.value import GAE
from torchrl.trainers.algorithms import DQNTrainer, PPOTrainer

from torchrl_ext import (
    FastUpdateHook,
    RolloutValueHook,
    TargetSyncHook,
    ThrottledOptimizerHook,
    VectorCollector,
)

ENVS, STEPS, MINIBATCH, EPOCHS, ROLLOUTS = 4, 32, 32, 4, 5
ROWS, GAMMA, LMBDA, RATE = ENVS * STEPS, 0.98, 0.9, 3e-3


def cartpole(limit=20):
    return gym.make("CartPole-v1", max_episode_steps=limit)  # so that episodes end in both ways


def continuous_cartpole():
    pushes = gym.spaces.Box(-100, 100, (2,))
    return gym.wrappers.TransformAction(cartpole(), lambda push: int(push.sum() > 0), pushes)


def flat(*networks):
    return nn.utils.parameters_to_vector(nn.ModuleList(networks).parameters()).detach()


def weights(policy):
    hidden = policy.mlp_extractor
    scale = nn.ParameterList([policy.log_std] if hasattr(policy, "log_std") else [])
    return flat(hidden.policy_net, policy.action_net, scale, hidden.value_net, policy.value_net)


def train(trainer, fast):
    if fast:
        FastUpdateHook().register(trainer)
    ends = []
    trainer.register_op("pre_steps_log", lambda rollout: ends.append(rollout["next"].clone()))
    trainer.collector.set_seed(0)
    trainer.train()
    ends = torch.cat(ends)
    assert ends["terminated"].any() and (ends["truncated"] & ~ends["terminated"]).any()


def train_ppo(task, first_weights, fast):
    networks = nn.ModuleList(MLP(4, outputs, num_cells=[64, 64]) for outputs in (2, 1))
    keys, distribution = ["logits"], torch.distributions.Categorical
    if task is continuous_cartpole:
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
    envs = gym.vector.SyncVectorEnv([task] * ENVS)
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
        num_epochs=EPOCHS,
        optim_steps_per_batch=None,
        enable_logging=False,
        progress_bar=False,
    )
    RolloutValueHook(normalize_once=False).register(trainer)
    train(trainer, fast)
    return flat(networks)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("task", [cartpole, continuous_cartpole])
def test_ppo_ends_with_the_weights_of_stable_baselines3(task, fast, monkeypatch):
    theirs = PPO(
        "MlpPolicy",
        DummyVecEnv([task] * ENVS),
        learning_rate=RATE,
        n_steps=STEPS,
        batch_size=MINIBATCH,
        n_epochs=EPOCHS,
        gamma=GAMMA,
        gae_lambda=LMBDA,
        ent_coef=0.01,
        seed=0,
        device="cpu",
    )
    first = weights(theirs.policy)
    ours = train_ppo(task, first, fast)

    # The same random numbers for its actions, its episodes and the order of its rows.
    order = torch.Generator().manual_seed(1)
    monkeypatch.setattr(
        np.random, "permutation", lambda rows: torch.randperm(rows, generator=order).numpy()
    )
    torch.manual_seed(0)
    theirs.env.reset()  # TorchRL spends one reset on seeding
    theirs.learn(ROLLOUTS * ROWS)

    assert (ours - first).abs().max() > 0.1
    torch.testing.assert_close(ours, weights(theirs.policy), rtol=0, atol=1e-5)


@pytest.mark.parametrize("fast", [False, True])
def test_dqn_ends_with_the_weights_of_stable_baselines3(fast, monkeypatch):
    # No sync falls on an update, where the two libraries break the tie differently.
    transitions, sync_every, schedule = 144, 37, {"train_freq": 4, "gradient_steps": 2}
    theirs = DQN(
        "MlpPolicy",
        cartpole(9),
        learning_rate=RATE,
        learning_starts=0,
        batch_size=MINIBATCH,
        target_update_interval=sync_every,
        exploration_initial_eps=0,
        exploration_final_eps=0,
        seed=0,
        device="cpu",
        **schedule,
    )
    first, network = flat(theirs.q_net), MLP(4, 2, num_cells=[64, 64], activation_class=nn.ReLU)
    nn.utils.vector_to_parameters(first.clone(), network.parameters())
    actor = QValueActor(network, in_keys=["observation"], spec=Categorical(2))
    loss = DQNLoss(actor, loss_function="smooth_l1", action_space=Categorical(2))
    envs = gym.vector.SyncVectorEnv([lambda: cartpole(9)])
    trainer = DQNTrainer(
        collector=VectorCollector(envs, actor, frames_per_batch=4),
        total_frames=transitions,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=RATE),
        clip_norm=10.0,
        replay_buffer=TensorDictReplayBuffer(
            storage=LazyTensorStorage(transitions),
            batch_size=MINIBATCH,
            generator=torch.Generator().manual_seed(1),
        ),
        target_net_updater=HardUpdate(loss),
        enable_logging=False,
        progress_bar=False,
    )
    ThrottledOptimizerHook(**schedule).register(trainer)
    TargetSyncHook(sync_every, "transitions").register(trainer)
    train(trainer, fast)

    rows = torch.Generator().manual_seed(1)

    def randint(low, high, size):  # it also draws each row's environment, from a choice of one
        if high == 1:
            return np.zeros(size, int)
        return torch.randint(high, (size,), generator=rows).numpy()

    monkeypatch.setattr(np.random, "randint", randint)
    theirs.env.reset()
    theirs.learn(transitions)

    assert (flat(network) - first).abs().max() > 0.1
    torch.testing.assert_close(flat(network), flat(theirs.q_net), rtol=0, atol=1e-5)
