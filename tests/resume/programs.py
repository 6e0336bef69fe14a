"""Five small programs on real simulators, each with any of the three ways to collect."""

import random
from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import data, envs, modules, objectives
from torchrl.collectors import Collector
from torchrl.envs.transforms import MultiStepTransform
from torchrl.trainers import LRSchedulerHook, algorithms

import torchrl_ext as ext
from tests.off_policy import add
from tests.policies import Apply

gym.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)

ROLLOUT, ROLLOUTS = 12, 10
QUIET = {"frame_skip": 1, "progress_bar": False, "enable_logging": False}
QUIET |= {"total_frames": ROLLOUT * ROLLOUTS}


def wrapped(make):
    return envs.GymWrapper(make(), categorical_action_encoding=True)


def collector(way, make, count, policy, transforms=(), wrap=lambda env: env, **settings):
    """``transforms`` are for a TorchRL environment, and ``wrap`` for a vector environment."""
    settings["frames_per_batch"] = ROLLOUT
    if way == "vector":
        made = ext.VectorCollector(wrap(SyncVectorEnv([make] * count)), policy, **settings)
        made.set_seed(0)
        return made
    env = wrapped(make) if count == 1 else envs.SerialEnv(count, partial(wrapped, make))
    env = envs.TransformedEnv(env, envs.Compose(*transforms))
    env.set_seed(0)
    return Collector(env, policy, auto_register_policy_transforms=False, **settings)


def gaussian(inputs, actions, distribution, **kwargs):
    layers = nn.Sequential(nn.Linear(inputs, 2 * actions), NormalParamExtractor())
    body = TensorDictModule(layers, ["observation"], ["loc", "scale"])
    return modules.ProbabilisticActor(
        body, ["loc", "scale"], distribution_class=distribution, return_log_prob=True, **kwargs
    )


def ppo(source, actor, critic, sampler):
    loss = objectives.ClipPPOLoss(actor, critic, entropy_bonus=False)
    storage = data.LazyTensorStorage(ROLLOUT)
    trainer = algorithms.PPOTrainer(
        collector=source,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 0.01),
        replay_buffer=data.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=6),
        optim_steps_per_batch=None,
        num_epochs=1,
        **QUIET,
    )
    decay = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.9)
    return add(trainer, LRSchedulerHook(decay), ext.EpochValueHook())


def hopper():
    env = wrappers.DtypeObservation(gym.make("Hopper-v5", max_episode_steps=17), np.float32)
    return wrappers.NormalizeReward(wrappers.ClipAction(env))


def stacked_hopper():
    return wrappers.FlattenObservation(wrappers.FrameStackObservation(hopper(), 2))


def mujoco_ppo(way):
    """A vector environment has no transforms, so there Gymnasium stacks and normalises."""
    actor = gaussian(22, 3, modules.IndependentNormal)
    normalizer = envs.VecNormV2(["observation"], reduce_batch_dims=True)
    transforms = normalizer, envs.CatFrames(2, -1, ["observation"])
    make, wrap = stacked_hopper if way == "vector" else hopper, wrappers.vector.NormalizeObservation
    source = collector(way, make, 2, actor, transforms, wrap)
    critic = modules.ValueOperator(nn.Linear(22, 1))
    return ppo(source, actor, critic, data.SamplerWithoutReplacement())


def recurrent_ppo(way):
    memory = modules.GRUModule(4, 5, in_key="observation", out_key="features")
    body = TensorDictSequential(memory, TensorDictModule(nn.Linear(5, 2), ["features"], ["logits"]))
    actor = modules.ProbabilisticActor(
        body, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    transforms = envs.InitTracker(), memory.make_tensordict_primer()
    source = collector(way, partial(gym.make, "CartPole-v1"), 2, actor, transforms)
    critic = modules.ValueOperator(nn.Linear(4, 1))
    return ppo(source, actor, critic, ext.TrajectorySampler(slice_len=3))


def dqn(way, make, network, actions, buffer):
    spec = data.Categorical(actions)
    actor = modules.QValueActor(network, in_keys=["observation"], spec=spec)
    greedy = modules.EGreedyModule(spec, 1.0, 0.3, 100)
    loss = objectives.DQNLoss(actor, action_space=spec)
    loss.make_value_estimator(gamma=0.9)
    policy = TensorDictSequential(actor, greedy)
    trainer = algorithms.DQNTrainer(
        collector=collector(way, make, 1, policy, init_random_frames=2 * ROLLOUT),
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 0.01),
        replay_buffer=buffer,
        target_net_updater=objectives.HardUpdate(loss),
        greedy_module=greedy,
        optim_steps_per_batch=1,
        **QUIET,
    )
    return add(
        trainer, ext.ThrottledOptimizerHook(train_freq=5), ext.TargetSyncHook(16, "transitions")
    )


def n_step_dqn(way):
    buffer = data.TensorDictPrioritizedReplayBuffer(
        alpha=0.7,
        beta=0.5,
        storage=data.LazyTensorStorage(100),
        transform=MultiStepTransform(3, 0.9),
        batch_size=8,
    )
    return dqn(way, partial(gym.make, "CartPole-v1"), nn.Linear(4, 2), 2, buffer)


def breakout():
    """With sticky actions, random starts, and a small stack of small frames."""
    env = gym.make("ALE/Breakout-v5", frameskip=1, max_episode_steps=150)
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env, screen_size=16), 2)


def atari_dqn(way):
    network = nn.Sequential(Apply(lambda frames: frames.flatten(-3) / 255), nn.Linear(512, 4))
    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(100), batch_size=8)
    return dqn(way, breakout, network, 4, buffer)


def sac(way):
    spec = data.Bounded(-2, 2, (1,))
    actor = gaussian(3, 1, modules.TanhNormal, spec=spec)
    critic = modules.ValueOperator(modules.MLP(4, 1, num_cells=[4]), ["observation", "action"])
    loss, make = objectives.SACLoss(actor, critic), partial(gym.make, "Pendulum-v1", 25)
    trainer = algorithms.SACTrainer(
        collector=collector(way, make, 2, actor),
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 0.01),
        replay_buffer=data.TensorDictReplayBuffer(
            storage=data.LazyTensorStorage(100), batch_size=8
        ),
        target_net_updater=objectives.SoftUpdate(loss, tau=0.1),
        optim_steps_per_batch=1,
        **QUIET,
    )
    return add(trainer, ext.ThrottledOptimizerHook(train_freq=16))


def build(program, way):
    """A seeded trainer with its ``stats``. ``way`` is "stock", "fast" or "vector"."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    trainer = program(way)
    trainer.stats = ext.EpisodeStatsHook()
    return add(trainer, trainer.stats, *[ext.FastCollectHook()] * (way == "fast"))


def outcome(trainer):
    """The weights, the buffer and the episodes, as lists that compare bit for bit."""
    weights, stats = trainer.loss_module.state_dict(), trainer.stats
    tensors = {key: value for key, value in weights.items() if torch.is_tensor(value)}
    tensors |= dict(trainer.replay_buffer.storage[:].items(True, True))
    episodes = {"returns": stats.returns, "lengths": stats.lengths, "ends": stats.transitions}
    return {key: value.tolist() for key, value in tensors.items()} | episodes
