"""Whole training runs in step with Stable-Baselines3's."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.modules import MLP, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from torchrl.trainers.algorithms import PPOTrainer

from torchrl_ext import FastUpdateHook, RolloutValueHook, VectorCollector

ENVS, STEPS, MINIBATCH, EPOCHS, ROLLOUTS = 4, 32, 32, 4, 5
ROWS, GAMMA, LMBDA, RATE = ENVS * STEPS, 0.98, 0.9, 3e-3


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=20)  # so that episodes end in both ways


def weights(policy):
    hidden = policy.mlp_extractor
    layers = hidden.policy_net, policy.action_net, hidden.value_net, policy.value_net
    return nn.utils.parameters_to_vector(nn.ModuleList(layers).parameters()).detach()


def train_ours(first_weights, fast):
    networks = nn.ModuleList(MLP(4, outputs, num_cells=[64, 64]) for outputs in (2, 1))
    nn.utils.vector_to_parameters(first_weights.clone(), networks.parameters())
    actor = ProbabilisticActor(
        TensorDictModule(networks[0], ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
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
    envs = gym.vector.SyncVectorEnv([cartpole] * ENVS)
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
    if fast:
        FastUpdateHook().register(trainer)
    ends = []
    trainer.register_op("pre_steps_log", lambda rollout: ends.append(rollout["next"].clone()))
    trainer.collector.set_seed(0)
    trainer.train()
    ends = torch.cat(ends)
    assert ends["terminated"].any() and (ends["truncated"] & ~ends["terminated"]).any()
    return nn.utils.parameters_to_vector(networks.parameters()).detach()


@pytest.mark.parametrize("fast", [False, True])
def test_ppo_ends_with_the_weights_of_stable_baselines3(fast, monkeypatch):
    theirs = PPO(
        "MlpPolicy",
        DummyVecEnv([cartpole] * ENVS),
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
    ours = train_ours(first, fast)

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
