"""For each rule, trainers that break it.

A new rule gets a line in ``WRONG`` or ``UNUSUAL``, with the fields of ``Broken`` but the severity.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import torch
from gymnasium.wrappers import NormalizeReward
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector, MultiAsyncCollector
from torchrl.data import (
    Categorical,
    MultiStep,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
)
from torchrl.envs import GymWrapper, InitTracker
from torchrl.envs.transforms import NextStateReconstructor
from torchrl.modules import EGreedyModule, GRUModule, TransformerModule
from torchrl.objectives import ClipPPOLoss, SoftUpdate
from torchrl.objectives.value import GAE, VTrace
from torchrl.trainers import (
    BatchSubSampler,
    LogValidationReward,
    ReplayBufferTrainer,
    RewardNormalizer,
    ValueEstimatorHook,
)

from tests import off_policy, policies, tiny
from tests.checks.faults import planted
from tests.off_policy import add, make_trainer
from tests.policies import categorical, gaussian
from tests.tiny import MINIBATCH, ROWS, ppo_loss, ppo_trainer
from torchrl_ext import EpochValueHook, FastGAE, TargetSyncHook, ThrottledOptimizerHook

throttle, sync = (
    partial(ThrottledOptimizerHook, train_freq=3),
    partial(TargetSyncHook, 1, "updates"),
)


class Broken(NamedTuple):
    name: str
    severity: str
    make: Callable
    hook: Callable | None
    """A hook that enforces the rule. With None, only the stock trainer is explained."""
    runs: bool = True
    """Whether the trainer can train to its end if the rule is ignored."""


def changed(trainer, **attributes):
    for name, value in attributes.items():
        setattr(trainer, name, value)
    return trainer


def with_op(trainer, stage, op):
    trainer.register_op(stage, op)
    return trainer


def with_estimator(cls=GAE, critic=None, **kwargs):
    loss = ClipPPOLoss(tiny.make_actor(), critic or tiny.make_critic())
    kwargs = {"gamma": 0.9, "value_network": loss.critic_network, **kwargs}
    kwargs |= {"actor_network": loss.actor_network} if cls is VTrace else {"lmbda": 0.7} | kwargs
    return ppo_trainer(loss, gae=cls(**kwargs))


def without_gae(trainer=None):
    trainer = trainer or ppo_trainer(add_gae=False)
    trainer.loss_module.make_value_estimator(gamma=0.9)
    return trainer


def late_estimator():
    trainer = without_gae()
    return add(trainer, ValueEstimatorHook(tiny.gae_for(trainer.loss_module)))


def renamed():
    trainer = ppo_trainer()
    trainer.loss_module.set_keys(advantage="mine")
    return trainer


def leftover():
    module = TensorDictModule(nn.Linear(3, 1), ["observation"], ["advantage"])
    return without_gae(policies.trainer(categorical(before=[module]), add_gae=False))


def stored_values(**kwargs):
    def store(rollout):
        rollout["state_value"], rollout["next", "state_value"] = torch.zeros(2, *rollout.shape, 1)

    return with_op(with_estimator(FastGAE, **kwargs), "batch_process", store)


def recurrent_critic(sub_traj_len=4, memory=None):
    critic = tiny.recurrent_critic("gru")
    if memory is not None:
        critic = TensorDictSequential(memory, critic[1])
    env = tiny.Walk().append_transform(InitTracker())
    return tiny.from_env_trainer(env, critic=critic, sub_traj_len=sub_traj_len)


def transformer():
    keys = {"in_key": "observation", "out_key": "memory"}
    return TransformerModule(3, 5, num_heads=1, max_seq_len=8, **keys)


def windows():
    trainer = without_gae(tiny.plain_trainer())
    return add(trainer, BatchSubSampler(batch_size=MINIBATCH, sub_traj_len=4))


def lagging():
    trainer = without_gae(tiny.plain_trainer())
    actor = trainer.loss_module.actor_network
    return changed(
        trainer, collector=MultiAsyncCollector([tiny.Walk], actor, frames_per_batch=ROWS)
    )


def noisy():
    actor = categorical()
    noise = EGreedyModule(Categorical(2), eps_init=0.5, eps_end=0.5)
    return policies.trainer(actor, acting=TensorDictSequential(actor, noise))


def own_loss_with_dropout():
    loss = tiny.Regression()
    loss.actor_network = categorical(nn.Dropout(0.1))
    return add(tiny.plain_trainer(loss), ValueEstimatorHook(tiny.gae_for(loss)))


def per_dimension():
    network = nn.Sequential(nn.Linear(3, 4), policies.NormalParamExtractor())
    actor = gaussian(torch.distributions.Normal)
    actor.module[0].module = network
    env = off_policy.Steer(tiny.ENVS)
    env.action_spec = policies.Unbounded((tiny.ENVS, 2))
    return policies.trainer(actor, env)


def optimizing(choose):
    trainer = ppo_trainer()
    trainer.optimizer.param_groups[0]["params"] = choose(trainer.loss_module)
    return trainer


def idle_scheduler():
    trainer = ppo_trainer()
    other = torch.optim.SGD(trainer.loss_module.parameters(), 0.1)
    return with_op(trainer, "post_steps", torch.optim.lr_scheduler.StepLR(other, 1).step)


def storing_its_own_way(**kwargs):
    """The hooks cannot take over the storing from a subclass."""

    class Own(ReplayBufferTrainer):
        def sample(self, batch):
            return super().sample(batch)

    trainer = off_policy.bare_trainer(**kwargs)
    trainer.target_net_updater = trainer.updater
    replay = Own(trainer.buffer, flatten_tensordicts=True)
    with_op(trainer, "pre_epoch", replay.extend)
    return with_op(trainer, "process_optim_batch", replay.sample)


def without_updater():
    trainer = off_policy.bare_trainer()
    return add(trainer, ReplayBufferTrainer(trainer.buffer, flatten_tensordicts=True))


def reassigned():
    trainer = make_trainer()
    return changed(trainer, target_net_updater=SoftUpdate(trainer.loss_module, tau=0.5))


def with_loss_gamma():
    trainer = ppo_trainer()
    trainer.loss_module.make_value_estimator(gamma=0.5)
    return trainer


def on_cart_pole(env):
    critic = TensorDictModule(nn.Linear(4, 1), ["observation"], ["state_value"])
    loss = ClipPPOLoss(categorical(width=4), critic)
    return ppo_trainer(loss, env=GymWrapper(env, categorical_action_encoding=True))


def scaled_for_another_horizon():
    return on_cart_pole(NormalizeReward(gym.make("CartPole-v1"), gamma=0.5))


def n_step(kind="DQN", gamma=0.99, steps=24):
    postproc = {"postproc": MultiStep(gamma, 3)}
    return make_trainer(kind, envs=0, rollout=steps, collector=postproc)


def reconstructing():
    postproc = NextStateReconstructor(["observation"])
    return make_trainer(envs=0, collector={"postproc": postproc})


def greedy_left_out():
    return make_trainer(collector=lambda policy, **kw: Collector(tiny.Walk(3), policy[0], **kw))


def one_instance():
    env = gym.make("CartPole-v1")
    return on_cart_pole(gym.vector.SyncVectorEnv([lambda: env] * 2, autoreset_mode="SameStep"))


def borrowed_environment():
    trainer = make_trainer()
    env, policy = trainer.collector.env, trainer.collector.policy
    settings = {"record_interval": 1, "record_frames": 2, "frame_skip": 1}
    return add(trainer, LogValidationReward(environment=env, policy_exploration=policy, **settings))


def own_evaluation():
    trainer = make_trainer()
    env, policy = trainer.collector.env, trainer.collector.policy
    return with_op(trainer, "post_steps", lambda: env.rollout(2, policy))


def in_a_thread(share):
    def collector(policy, **settings):
        acting = TensorDictSequential(*policy[0], policy[1])  # another container, the same layers
        return Collector(tiny.Walk(0), acting if share else copy.deepcopy(acting), **settings)

    return make_trainer(collector=collector, owned=True, async_collection=True)


DOUBLING = TensorDictModule(lambda seen: 2 * seen, "observation", "observation")
RATIO, SHUFFLED = "ratio does not start at 1", "recurrent network on shuffled rows"
WRONG = [
    ("advantages on shuffled rows", without_gae, None),
    ("advantages on shuffled rows", late_estimator, None),
    ("advantages on shuffled rows", renamed, None),
    ("leftover advantage", leftover, None),
    ("discarded gamma and lmbda", partial(ppo_trainer, add_gae=False), EpochValueHook),
    ("value clipping without an anchor", lambda: ppo_trainer(ppo_loss(clip_value=0.2)), None),
    ("shifted estimator", partial(with_estimator, shifted=True), None),
    ("critic under vmap", lambda: with_estimator(critic=tiny.make_critic(nn.BatchNorm1d(8))), None),
    ("lmbda of 0", partial(with_estimator, lmbda=0.0, vectorized=True), None),
    ("shared done flag", policies.multi_agent, None),
    ("VTrace's action", partial(with_estimator, VTrace), None),
    ("values never refreshed", partial(stored_values, value_network=None), EpochValueHook),
    (
        "estimator has a stale critic",
        lambda: with_estimator(value_network=tiny.make_critic()),
        EpochValueHook,
    ),
    ("rewards normalised too late", lambda: add(ppo_trainer(), RewardNormalizer()), EpochValueHook),
    ("next observations missing", reconstructing, throttle, False),
    (
        "padding in the normalisation",
        partial(ppo_trainer, collector_kwargs={"split_trajs": True}),
        None,
    ),
    ("normalising one row", partial(policies.multi_agent, minibatch_size=47), None),
    (
        "normalising one row",
        partial(policies.multi_agent, minibatch_size=47),
        EpochValueHook,
        False,
    ),
    ("empty epochs", partial(ppo_trainer, optim_steps_per_batch=ROWS // MINIBATCH), None),
    ("partial epochs", partial(ppo_trainer, optim_steps_per_batch=2), None),
    ("stale rows", lambda: ppo_trainer(replay_buffer=tiny.make_buffer(2 * ROWS)), None),
    ("rows lost", lambda: ppo_trainer(replay_buffer=tiny.make_buffer(ROWS // 2)), None),
    (RATIO, lambda: policies.trainer(categorical(nn.Dropout(0.1))), EpochValueHook),
    (RATIO, lambda: policies.trainer(categorical(nn.BatchNorm1d(3))), EpochValueHook),
    (RATIO, partial(policies.trainer, collector={"init_random_frames": 1}), EpochValueHook),
    (RATIO, lambda: policies.trainer(categorical(before=[DOUBLING])), EpochValueHook),
    (RATIO, lambda: policies.steered(gaussian(spec=policies.UNIT, safe=True)), EpochValueHook),
    (RATIO, noisy, EpochValueHook),
    (RATIO, policies.unprimed, EpochValueHook),
    (RATIO, lambda: policies.trainer(categorical(return_log_prob=False)), EpochValueHook, False),
    ("ratio for each action dimension", per_dimension, EpochValueHook, False),
    (SHUFFLED, lambda: policies.trainer(*policies.recurrent()[::-1]), EpochValueHook),
    (SHUFFLED, partial(recurrent_critic, None), EpochValueHook),
    (SHUFFLED, planted.gru_on_single_steps, throttle),
    ("memory lost in slices", recurrent_critic, None),
    ("memory lost in slices", lambda: recurrent_critic(4, transformer()), EpochValueHook, False),
    (
        "weights in no optimizer",
        partial(optimizing, lambda loss: [*loss.actor_network.parameters()]),
        EpochValueHook,
    ),
    (
        "weights stepped twice",
        partial(optimizing, lambda loss: 2 * [*loss.parameters()]),
        EpochValueHook,
    ),
    ("scheduler of another optimizer", idle_scheduler, EpochValueHook),
    ("target never updated", without_updater, throttle),
    ("unused target updater", reassigned, None),
    (
        "target too slow",
        partial(make_trainer, updater=partial(SoftUpdate, tau=0.001)),
        partial(TargetSyncHook, 4, "updates"),
    ),
    ("no updates", partial(make_trainer, optim_steps_per_batch=0), sync),
    ("no updates", partial(make_trainer, optim_steps_per_batch=-1), sync),
    ("endless epoch", partial(make_trainer, optim_steps_per_batch=None), sync, False),
    ("wrong discount", with_loss_gamma, EpochValueHook),
    ("wrong discount", partial(n_step, gamma=0.5), throttle),
    ("wrong discount", partial(n_step, "IQL"), sync, False),
    ("bootstraps past terminations", n_step, None),
    ("n-step returns cut short", partial(n_step, steps=4), throttle),
    ("the collector's buffer", partial(make_trainer, owned=True), None),
    ("lost warm-up", partial(make_trainer, warm_up=12), None),
    ("repeated rows", partial(make_trainer, "TD3", num_epochs=3), None),
    ("repeated rows", partial(storing_its_own_way, num_epochs=2), sync),
    (
        "priorities never updated",
        lambda: make_trainer("stepper", buffer=off_policy.prioritized_buffer()),
        None,
    ),
    (
        "priorities never updated",
        lambda: make_trainer(buffer=off_policy.prioritized_buffer(priority_key="surprise")),
        throttle,
    ),
    ("unused ops", lambda: with_op(make_trainer(owned=True), "batch_process", copy.copy), throttle),
    (
        "frames miscounted",
        lambda: make_trainer(owned=True, buffer=off_policy.make_buffer(ndim=2)),
        throttle,
    ),
    ("missing episode returns", partial(make_trainer, enable_logging=True), throttle, False),
    ("epsilon on resuming", lambda: make_trainer(checkpoint=Checkpoint()), None),
    ("no exploration", greedy_left_out, throttle, False),
    ("exploration not annealed", planted.nothing_steps_epsilon, throttle),
    ("masked actions taken", planted.exploration_has_no_mask, throttle),
    ("one environment in every slot", one_instance, EpochValueHook, False),
    ("evaluation in the training environment", borrowed_environment, throttle, False),
    ("evaluation in the training environment", own_evaluation, throttle, False),
    ("policy shared between threads", partial(in_a_thread, share=True), throttle, False),
]
UNUSUAL = [
    ("advantages on shuffled rows", lambda: with_op(without_gae(), "pre_epoch", copy.copy), None),
    (
        "recurrent critic",
        lambda: with_estimator(critic=tiny.recurrent_critic("gru"), deactivate_vmap=True),
        None,
    ),
    ("values never refreshed", partial(stored_values, skip_existing=True), EpochValueHook),
    ("uneven sampling", partial(policies.windowed, GRUModule), None),
    ("uneven sampling", windows, EpochValueHook),
    (
        "uneven sampling",
        lambda: ppo_trainer(
            replay_buffer=tiny.make_buffer(sampler=RandomSampler()), optim_steps_per_batch=5
        ),
        None,
    ),
    (
        "uneven sampling",
        lambda: ppo_trainer(replay_buffer=tiny.make_buffer(sampler=SliceSampler(slice_len=2))),
        None,
    ),
    (RATIO, own_loss_with_dropout, EpochValueHook),
    ("lag", lagging, EpochValueHook),
    (
        "weights in no optimizer",
        partial(optimizing, lambda loss: [*loss.parameters()][1:]),
        EpochValueHook,
    ),
    ("targets move too often", partial(make_trainer, "TD3"), None),
    ("targets move too often", partial(make_trainer, "TD3"), throttle),
    ("no update in the run", make_trainer, partial(throttle, learning_starts=99)),
    ("no target sync in the run", make_trainer, partial(TargetSyncHook, 99, "updates")),
    ("no rate limit", partial(in_a_thread, share=False), None),
    (
        "sampler runs out",
        lambda: make_trainer(buffer=off_policy.make_buffer(sampler=SamplerWithoutReplacement())),
        sync,
    ),
    ("warm-up in two units", partial(make_trainer, warm_up=6, frame_skip=2), sync),
    ("wrong discount", scaled_for_another_horizon, EpochValueHook),
    ("truncated on every row", ppo_trainer, None),
    ("truncated on every row", make_trainer, None),
    ("truncated on every row", storing_its_own_way, sync),
    ("growing logs", partial(make_trainer, frames=10**6), None),
    ("incomplete checkpoints", partial(make_trainer, save_trainer_file="unused"), None),
    ("resumed with an empty buffer", lambda: changed(make_trainer(), collected_frames=6), throttle),
]
BROKEN = [Broken(name, "wrong", *rest) for name, *rest in WRONG]
BROKEN += [Broken(name, "unusual", *rest) for name, *rest in UNUSUAL]
