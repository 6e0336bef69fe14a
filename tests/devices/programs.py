"""Tiny trainers whose networks, environment and buffer can each be put on a device."""

from typing import NamedTuple

import torch
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import objectives
from torchrl.collectors import Collector
from torchrl.data import (
    Categorical,
    LazyTensorStorage,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.envs import GymWrapper, InitTracker, SerialEnv
from torchrl.modules import EGreedyModule, ProbabilisticActor, QValueActor
from torchrl.trainers import algorithms
from torchrl.trainers.algorithms.td3 import TD3OptimizationStepper

from tests import gyms, off_policy, tiny, watch
from torchrl_ext import VectorCollector

CPU = torch.device("cpu")
ROWS, MINIBATCH = 24, 8


class Placement(NamedTuple):
    networks: torch.device = CPU
    env: torch.device = CPU
    buffer: torch.device = CPU


class Likeliest(torch.distributions.Categorical):
    """Draws nothing, since no two devices draw alike."""

    def sample(self, sample_shape=()):
        return self.mode.expand(*sample_shape, *self.batch_shape)


def make_actor(distribution=Likeliest, *layers):
    network = nn.Sequential(nn.Linear(3, 8), *layers, nn.Tanh(), nn.Linear(8, 2))
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=distribution,
        distribution_kwargs={"validate_args": False},
        return_log_prob=True,
    )


class Steered(gyms.Drift):
    def __init__(self):
        super().__init__()
        self.action_space = Box(-1, 1, (1,))


def make_env(where, task=gyms.Drift, envs=3):
    def one():
        return GymWrapper(task(), categorical_action_encoding=True, device=where.env)

    env = SerialEnv(envs, one).append_transform(InitTracker())
    env.set_seed(0)
    return env


def vector(policy, where, task=gyms.Drift, **settings):
    return VectorCollector(SyncVectorEnv([task] * 3), policy, **settings)


def stock(policy, where, task=gyms.Drift, envs=3, **settings):
    places = {"policy_device": where.networks, "env_device": where.env, "storing_device": where.env}
    return Collector(make_env(where, task, envs), policy, **places, **settings)


def make_buffer(where, size, **kwargs):
    kwargs.setdefault("sampler", SamplerWithoutReplacement(shuffle=False))
    storage = LazyTensorStorage(size, device=where.buffer)
    return TensorDictReplayBuffer(storage=storage, batch_size=MINIBATCH, **kwargs)


def _parts(collector, loss, rollouts):
    collector.set_seed(0)
    return {
        "collector": collector,
        "loss_module": loss,
        "optimizer": torch.optim.Adam(loss.parameters(), lr=0.01, eps=1e-4),
        "total_frames": rollouts * collector.requested_frames_per_batch,
        "frame_skip": 1,
        "progress_bar": False,
        "enable_logging": False,
    }


def ppo(where, collect=vector, *, actor=None, critic=None, rollouts=2, rows=ROWS, **kwargs):
    actor = (make_actor() if actor is None else actor).to(where.networks)
    critic = (tiny.make_critic() if critic is None else critic).to(where.networks)
    loss = objectives.ClipPPOLoss(actor, critic, normalize_advantage=True)
    parts = _parts(collect(actor, where, frames_per_batch=rows), loss, rollouts)
    parts |= {"optim_steps_per_batch": None, "replay_buffer": make_buffer(where, rows)}
    return algorithms.PPOTrainer(**parts | {"num_epochs": 2} | kwargs)


def dqn(where, collect=vector, *, explores=False, rollouts=4, rows=12, buffer=None, **kwargs):
    spec = Categorical(2, device=where.networks)
    policy = actor = QValueActor(nn.Linear(3, 2), in_keys=["observation"], spec=spec)
    loss = objectives.DQNLoss(actor.to(where.networks), action_space="categorical")
    if explores:
        greedy = kwargs["greedy_module"] = EGreedyModule(spec, 1.0, 0.5, 24, device=where.networks)
        policy = TensorDictSequential(actor, greedy)
    kwargs.setdefault("replay_buffer", make_buffer(where, 100, **buffer or {}))
    return algorithms.DQNTrainer(
        **_parts(collect(policy, where, frames_per_batch=rows), loss, rollouts),
        optim_steps_per_batch=1,
        target_net_updater=objectives.SoftUpdate(loss, tau=0.25),
        **kwargs,
    )


def continuous(kind, where, collect=vector, *, rollouts=3, buffer=None):
    loss, actor = off_policy.make_loss(kind)
    loss.to(where.networks)
    collector = collect(actor, where, Steered, frames_per_batch=12, init_random_frames=12)
    parts = _parts(collector, loss, rollouts)
    if kind == "TD3":
        groups = loss.actor_network_params, loss.qvalue_network_params
        optimizers = [torch.optim.Adam(params.values(True, True), lr=0.01) for params in groups]
        parts["optimization_stepper"] = TD3OptimizationStepper(*optimizers)
    return getattr(algorithms, f"{kind}Trainer")(
        **parts,
        optim_steps_per_batch=1,
        replay_buffer=make_buffer(where, 100, **buffer or {}),
        target_net_updater=objectives.SoftUpdate(loss, tau=0.25),
    )


def trained(trainer):
    """Train, and return the weights, which must have moved."""
    before = watch.weights(trainer)
    trainer.train()
    after = watch.weights(trainer)
    assert (after - before).abs().max() > 0.01
    return after.cpu()


def same(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=0, check_device=False)
