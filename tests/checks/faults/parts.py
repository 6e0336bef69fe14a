"""Environments, networks and trainers that the faults are built from."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules, objectives
from torchrl.collectors import Collector
from torchrl.data import Bounded
from torchrl.objectives.value import GAE
from torchrl.objectives.value.functional import generalized_advantage_estimate
from torchrl.trainers import (
    ReplayBufferTrainer,
    TargetNetUpdaterHook,
    Trainer,
    algorithms,
)
from torchrl.trainers.algorithms import PPOTrainer, SACTrainer

from tests import off_policy, tiny
from torchrl_ext import EpochValueHook, ThrottledOptimizerHook, VectorCollector

ROWS, FRAMES, BATCH, GAMMA, LMBDA = 24, 144, 12, 0.99, 0.95
UPDATES = 4


class Slide(gym.Env):
    """Pays for staying near the origin. Terminates by chance, and is truncated after five steps."""

    def __init__(self, dims=0, bound=1.0):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
        box = partial(gym.spaces.Box, -bound, bound)
        self.action_space = box((dims,)) if dims else gym.spaces.Discrete(2)
        self.np_random = np.random.default_rng(torch.randint(2**31, ()).item())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.age = self.np_random.normal(size=3).astype(np.float32), 0
        return self.place, {}

    def step(self, action):
        push = np.mean(action) if self.action_space.shape else action - 0.5
        self.place, self.age = self.place + np.float32([push / 2, 0.1, -0.1]), self.age + 1
        terminated = bool(self.np_random.random() < 0.08)
        return self.place, 2 - abs(float(self.place[0])), terminated, self.age >= 5, {}


def wrap(env=None):
    return envs.GymWrapper(Slide() if env is None else env, categorical_action_encoding=True)


def mlp(inputs, outputs, head=nn.Linear):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), head(8, outputs))


def q_actor(head=nn.Linear):
    return modules.QValueActor(mlp(3, 2, head), spec=wrap().action_spec)


def q_critic(dims):
    return modules.ValueOperator(modules.MLP(3 + dims, 1, num_cells=[8]), ["observation", "action"])


def categorical(body, logits="logits", action="action"):
    return modules.ProbabilisticActor(
        body,
        in_keys={"logits": logits},
        out_keys=[action],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


def common(env, policy, loss, rows=ROWS, frames=FRAMES, **collecting):
    collecting |= {"frames_per_batch": rows, "auto_register_policy_transforms": False}
    return {
        "collector": Collector(env, policy, total_frames=frames, **collecting),
        "loss_module": loss,
        "optimizer": torch.optim.Adam(loss.parameters(), lr=0.01),
        "total_frames": frames,
        "frame_skip": 1,
        "progress_bar": False,
    }


def flatten(rollout):
    return rollout.reshape(-1)


def gae_for(loss):
    return GAE(gamma=GAMMA, lmbda=LMBDA, value_network=loss.critic_network)


def ppo(env, loss=None, *, gae=None, buffer=None, keys=None, **collecting):
    """A PPOTrainer with an EpochValueHook."""
    loss = tiny.ppo_loss(normalize_advantage=True) if loss is None else loss
    trainer = algorithms.PPOTrainer(
        **common(env, loss.actor_network, loss, **collecting),
        replay_buffer=tiny.make_buffer(ROWS, BATCH) if buffer is None else buffer,
        optim_steps_per_batch=None,
        num_epochs=2,
        add_gae=False,
        enable_logging=False,
        **keys or {},
    )
    EpochValueHook(gae_for(loss) if gae is None else gae).register(trainer)
    return trainer


def plain(parts, buffer, *ops, updates):
    """A Trainer that passes each rollout through ``ops``, and stores it."""
    trainer = Trainer(**parts, optim_steps_per_batch=updates)
    for op in (*ops, flatten):
        trainer.register_op("batch_process", op)
    ReplayBufferTrainer(buffer, flatten_tensordicts=False).register(trainer)
    return trainer


def plain_ppo(env, ops=lambda loss: [gae_for(loss)]):
    loss = tiny.ppo_loss(normalize_advantage=True)
    parts = common(env, loss.actor_network, loss)
    return plain(parts, tiny.make_buffer(ROWS, BATCH), *ops(loss), updates=2 * ROWS // BATCH)


def replaying(cls, env, policy, loss, *, buffer=None, updater=None, **kwargs):
    """A plain Trainer, or a stock one with a ThrottledOptimizerHook."""
    loss.make_value_estimator(gamma=GAMMA)
    parts = common(env, policy, loss)
    buffer = off_policy.make_buffer(batch_size=BATCH) if buffer is None else buffer
    updater = updater or objectives.SoftUpdate(loss, tau=0.2)
    if cls is Trainer:
        trainer = plain(parts, buffer, updates=3)
        trainer.register_op("post_optim", TargetNetUpdaterHook(updater))
        if "greedy_module" in kwargs:
            trainer.register_op("post_steps", lambda: kwargs["greedy_module"].step(ROWS))
        return trainer
    parts |= {"replay_buffer": buffer, "target_net_updater": updater, "enable_logging": False}
    trainer = cls(**parts, optim_steps_per_batch=1, **kwargs)
    ThrottledOptimizerHook(train_freq=8).register(trainer)
    return trainer


def dqn(cls, env, acting=lambda actor: actor, **kwargs):
    actor, greedy = q_actor(), modules.EGreedyModule(env.action_spec, 1.0, 0.1, FRAMES // 2)
    loss = objectives.DQNLoss(actor, action_space="categorical")
    policy = TensorDictSequential(acting(actor), greedy)
    return replaying(cls, env, policy, loss, greedy_module=greedy, **kwargs)


def ddpg(env, **kwargs):
    actor = modules.Actor(nn.Sequential(mlp(3, 1), nn.Tanh()))
    noise = modules.AdditiveGaussianModule(env.action_spec, sigma_init=0.2, sigma_end=0.2)
    loss = objectives.DDPGLoss(actor, q_critic(1), delay_actor=True)
    policy = TensorDictSequential(actor, noise)
    return replaying(Trainer, env, policy, loss, **kwargs)


def sac_loss(dims, spec_dims):
    keys = ["loc", "scale"]
    network = nn.Sequential(mlp(3, 2 * dims), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(network, ["observation"], keys),
        in_keys=keys,
        distribution_class=modules.TanhNormal,
    )
    return objectives.SACLoss(actor, q_critic(dims), action_spec=Bounded(-1, 1, (spec_dims,)))


class PolicyGradient(nn.Module):
    def __init__(self, unsqueeze):
        super().__init__()
        self.actor_network, self.critic_network = tiny.make_actor(), tiny.make_critic()
        self.unsqueeze = unsqueeze

    def forward(self, batch):
        log_prob = self.actor_network.get_dist(batch.select("observation")).log_prob(
            batch["action"]
        )
        log_prob = log_prob.unsqueeze(-1) if self.unsqueeze else log_prob
        value = self.critic_network(batch.select("observation"))["state_value"]
        return TensorDict(
            loss_actor=-(log_prob * batch["advantage"]).mean(),
            loss_critic=(value - batch["value_target"]).square().mean(),
        )


def q_learning(env, actor, loss=None, *, mask=None, cls=Trainer, **kwargs):
    greedy = modules.EGreedyModule(env.action_spec, 1.0, 0.1, FRAMES // 2, action_mask_key=mask)
    loss = objectives.DQNLoss(actor, action_space="categorical") if loss is None else loss
    policy = TensorDictSequential(actor, greedy)
    return replaying(cls, env, policy, loss, greedy_module=greedy, **kwargs)


def gaussian(distribution=modules.TanhNormal, **kwargs):
    keys = ["loc", "scale"]
    body = TensorDictModule(nn.Sequential(mlp(3, 2), NormalParamExtractor()), ["observation"], keys)
    return modules.ProbabilisticActor(body, keys, distribution_class=distribution, **kwargs)


def sac(cls=objectives.SACLoss, env=None, **kwargs):
    loss = cls(gaussian(**kwargs), q_critic(1), action_spec=Bounded(-1, 1, (1,)))
    return replaying(SACTrainer, wrap(Slide(1) if env is None else env), loss.actor_network, loss)


def td3(cls, idle=torch.detach):
    """Updates the actor and the targets at every second step. ``idle`` mutes the actor's loss."""

    class Delayed(cls):
        due = False

        def forward(self, batch):
            losses = super().forward(batch)
            return losses if self.due else losses.set("loss_actor", idle(losses["loss_actor"]))

    env, actor = wrap(Slide(1)), modules.Actor(nn.Sequential(mlp(3, 1), nn.Tanh()))
    loss = Delayed(actor, q_critic(1), action_spec=env.action_spec)
    loss.make_value_estimator(gamma=GAMMA)
    noise = modules.AdditiveGaussianModule(env.action_spec, sigma_init=0.2, sigma_end=0.2)
    parts = common(env, TensorDictSequential(actor, noise), loss)
    trainer = plain(parts, off_policy.make_buffer(batch_size=BATCH), updates=4)
    updater = objectives.SoftUpdate(loss, tau=0.2)

    def alternate():
        if loss.due:
            updater.step()
        loss.due = not loss.due

    trainer.register_op("post_optim", alternate)
    return trainer


class DoubleQ(objectives.DQNLoss):
    """Double DQN written out. It leaves the network in evaluation mode, for acting."""

    def __init__(self, actor, chooses_at=("next", "observation"), target_trains=False):
        super().__init__(actor, action_space="categorical")
        self.chooses_at, self.target_trains = chooses_at, target_trains

    def values(self, params, observation, training=False):
        with params.to_module(self.value_network):
            out = self.value_network.train(training)(TensorDict(observation=observation))
        self.value_network.eval()
        return out["action_value"]

    def forward(self, batch):
        online, delayed = self.value_network_params, self.target_value_network_params
        after = batch["next"]
        with torch.no_grad():
            best = self.values(online, batch[self.chooses_at]).argmax(-1, keepdim=True)
            value = self.values(delayed, after["observation"], self.target_trains).gather(-1, best)
            target = after["reward"] + GAMMA * ~after["terminated"] * value
        taken = self.values(online, batch["observation"], True).gather(-1, batch["action"][:, None])
        return TensorDict(loss=(taken - target).square().mean())


class OneWay(gym.ObservationWrapper):
    """Allows one action or both, by the place."""

    def __init__(self, env):
        super().__init__(env)
        mask = gym.spaces.Box(0, 1, (2,), bool)
        self.observation_space = gym.spaces.Dict(observation=env.observation_space, mask=mask)

    def observation(self, place):
        return {"observation": place, "mask": np.array([place[1] > -0.3, place[1] < 0.3])}


def chooser(network, *keys):
    return categorical(TensorDictModule(network, ["observation", *keys], ["logits"]))


def from_env(env, actor):
    sizes = {"total_frames": 4 * ROWS, "frames_per_batch": ROWS, "minibatch_size": BATCH}
    quiet = {"progress_bar": False, "enable_logging": False}
    trainer = PPOTrainer.from_env(
        env, actor=actor, critic=tiny.make_critic(), num_epochs=2, **sizes, **quiet
    )
    return off_policy.add(trainer, EpochValueHook())


def vector_ppo(makers, actor):
    loss = objectives.ClipPPOLoss(actor, tiny.make_critic(), normalize_advantage=True)
    env = gym.vector.SyncVectorEnv(makers)
    trainer = PPOTrainer(
        collector=VectorCollector(env, actor, frames_per_batch=ROWS, total_frames=FRAMES),
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=0.01),
        replay_buffer=tiny.make_buffer(ROWS, BATCH),
        total_frames=FRAMES,
        frame_skip=1,
        optim_steps_per_batch=None,
        num_epochs=2,
        progress_bar=False,
        enable_logging=False,
    )
    return off_policy.add(trainer, EpochValueHook())


def recurrent(env):
    """Return the environment with a GRU's transforms, and a PPO loss whose actor has that GRU."""
    gru = modules.GRUModule(3, 8, in_key="observation", out_key="memory")
    head = TensorDictModule(nn.Linear(8, 2), ["memory"], ["logits"])
    env = envs.TransformedEnv(env, envs.Compose(envs.InitTracker(), gru.make_tensordict_primer()))
    actor = categorical(TensorDictSequential(gru, head))
    return env, objectives.ClipPPOLoss(actor, tiny.make_critic(), normalize_advantage=True)


def on_policy(env, loss, **kwargs):
    parts = common(env, loss.actor_network, loss) | kwargs
    return plain(parts, tiny.make_buffer(ROWS, BATCH), gae_for(loss), updates=UPDATES)


def with_replay(env, policy, loss, *ops, replay=None, updater=None):
    """A plain Trainer that passes each rollout through ``ops``, and updates a target network."""
    loss.make_value_estimator(gamma=GAMMA)
    trainer = Trainer(**common(env, policy, loss), optim_steps_per_batch=UPDATES)
    for op in (*ops, flatten):
        trainer.register_op("batch_process", op)
    (replay or ReplayBufferTrainer(off_policy.make_buffer(batch_size=BATCH))).register(trainer)
    updater = updater or objectives.SoftUpdate(loss, tau=0.2)
    trainer.register_op("post_optim", TargetNetUpdaterHook(updater))
    return trainer


def epsilon_greedy(env, actor, loss, *ops, **kwargs):
    greedy = modules.EGreedyModule(
        env.action_spec, 1.0, 0.1, FRAMES // 2, action_key=env.action_key
    )
    trainer = with_replay(env, TensorDictSequential(actor, greedy), loss, *ops, **kwargs)
    trainer.register_op("post_steps", lambda: greedy.step(ROWS))
    return trainer


def dqn_with_replay(cls=objectives.DQNLoss, actor=None, **kwargs):
    actor = q_actor() if actor is None else actor
    return epsilon_greedy(wrap(), actor, cls(actor, action_space="categorical"), **kwargs)


def ddpg_with_replay(cls=objectives.DDPGLoss, noise=None, **kwargs):
    env = envs.TransformedEnv(wrap(Slide(1)), envs.InitTracker())
    actor = modules.Actor(nn.Sequential(mlp(3, 1), nn.Tanh()))
    if noise is None:
        noise = modules.AdditiveGaussianModule(env.action_spec, sigma_init=0.2, sigma_end=0.2)
    loss = cls(actor, q_critic(1), delay_actor=True)
    return with_replay(env, TensorDictSequential(actor, noise), loss, **kwargs)


def run_on_inputs(network, params, **inputs):
    with params.to_module(network, preserve_module_state=False):
        return network(TensorDict(inputs, len(inputs["observation"])))


class QLearning(objectives.DQNLoss):
    """DQN written out."""

    def values(self, params, observation):
        return run_on_inputs(self.value_network, params, observation=observation)["action_value"]

    def future(self, batch):
        return self.values(self.target_value_network_params, batch["next", "observation"])

    def forward(self, batch):
        with torch.no_grad():
            best = self.future(batch).amax(-1, keepdim=True)
            target = batch["next", "reward"] + GAMMA * ~batch["next", "terminated"] * best
        values = self.values(self.value_network_params, batch["observation"])
        return TensorDict(loss=(values.gather(-1, batch["action"][:, None]) - target).pow(2).mean())


def ppo_with_estimator(env=None, loss=None, estimator=gae_for, buffer=None, updates=UPDATES):
    loss = tiny.ppo_loss(normalize_advantage=True) if loss is None else loss
    buffer = tiny.make_buffer(ROWS, BATCH) if buffer is None else buffer
    parts = common(wrap(env), loss.actor_network, loss)
    return plain(parts, buffer, estimator(loss), updates=updates)


def a2c(loss, *ops):
    """A plain Trainer that makes one update on each whole rollout."""
    parts = common(wrap(), loss.actor_network, loss)
    trainer = Trainer(**parts, optim_steps_per_batch=1)
    for op in ops:
        trainer.register_op("batch_process", op)
    return trainer


def with_targets(env, policy, loss, *, gamma=GAMMA, updater=None, ring=None):
    """A plain Trainer with a replay buffer, or with ``ring`` as one, and a target network."""
    loss.make_value_estimator(gamma=gamma)
    parts = common(env, policy, loss)
    if ring is None:
        trainer = plain(parts, off_policy.make_buffer(batch_size=BATCH), updates=UPDATES)
    else:
        trainer = Trainer(**parts, optim_steps_per_batch=UPDATES)
        trainer.register_op("batch_process", ring.extend)
        trainer.register_op("process_optim_batch", ring.sample)
    updater = (updater or objectives.SoftUpdate)(loss, tau=0.1)
    trainer.register_op("post_optim", TargetNetUpdaterHook(updater))
    return trainer


def dqn_with_targets(
    cls=objectives.DQNLoss, env=None, actor=None, greedy=modules.EGreedyModule, **kwargs
):
    env, actor = wrap() if env is None else env, q_actor() if actor is None else actor
    greedy = greedy(env.action_spec, 1.0, 0.1, FRAMES // 2)
    loss = cls(actor, action_space="categorical")
    trainer = with_targets(env, TensorDictSequential(actor, greedy), loss, **kwargs)
    trainer.register_op("post_steps", lambda: greedy.step(ROWS))
    return trainer


def sac_with_targets(cls=objectives.SACLoss, distribution=modules.TanhNormal):
    env = wrap(Slide(1))
    loss = cls(gaussian(distribution), q_critic(1), action_spec=env.action_spec)
    return with_targets(env, loss.actor_network, loss)


def run_on_rows(network, params, rows):
    with params.to_module(network, preserve_module_state=False):
        return network(rows.select(*network.in_keys))


def state_values(loss, rows):
    return loss.critic_network(rows.select("observation"))["state_value"]


def advantages(rollout, value, next_value):
    """Return GAE's advantage and value target."""
    after = rollout["next"]
    flags = after["done"], after["terminated"]
    return generalized_advantage_estimate(GAMMA, LMBDA, value, next_value, after["reward"], *flags)
