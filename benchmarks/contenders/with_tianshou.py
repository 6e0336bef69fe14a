"""Tianshou."""

import gymnasium as gym
import torch
from tianshou.algorithm import DQN, PPO, SAC
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from torch.optim.optimizer import register_optimizer_step_post_hook

from contenders import BUFFER_SIZE, PPO_EPOCHS, PPO_STEPS, SYNC_EVERY, TRAIN_FREQ, Task, steps_of

ADAM = AdamOptimizerFactory(lr=3e-4)


def ppo(task: Task, space: gym.Space) -> PPO:
    def body() -> Net:
        return Net(state_shape=4, hidden_sizes=task.cells, activation=torch.nn.Tanh)

    policy = ProbabilisticActorPolicy(
        actor=DiscreteActor(preprocess_net=body(), action_shape=2),
        dist_fn=torch.distributions.Categorical,
        action_space=space,
        action_scaling=False,
    )
    critic = DiscreteCritic(preprocess_net=body())
    return PPO(policy=policy, critic=critic, optim=ADAM, max_grad_norm=0.5, max_batchsize=1024)


def dqn(task: Task, space: gym.Space) -> DQN:
    network = Net(state_shape=4, action_shape=2, hidden_sizes=task.cells)
    policy = DiscreteQLearningPolicy(model=network, action_space=space, eps_training=0.05)
    every = SYNC_EVERY // TRAIN_FREQ
    return DQN(policy=policy, optim=ADAM, target_update_freq=every, is_double=False)


def sac(task: Task, space: gym.Space) -> SAC:
    def critic() -> ContinuousCritic:
        body = Net(state_shape=3, action_shape=1, hidden_sizes=task.cells, concat=True)
        return ContinuousCritic(preprocess_net=body)

    body = Net(state_shape=3, hidden_sizes=task.cells)
    actor = ContinuousActorProbabilistic(
        preprocess_net=body, action_shape=1, unbounded=True, conditioned_sigma=True
    )
    return SAC(
        policy=SACPolicy(actor=actor, action_space=space),
        policy_optim=ADAM,
        critic=critic(),
        critic_optim=ADAM,
        critic2=critic(),
        alpha=AutoAlpha(-1.0, 0.0, ADAM),
    )


def run(name: str, task: Task) -> int:
    envs = DummyVectorEnv([lambda: gym.make(task.env)] * task.envs)
    algorithm = {"ppo": ppo, "dqn": dqn, "sac": sac}[name](task, envs.action_space[0])
    rollout = {"ppo": task.envs * PPO_STEPS, "dqn": TRAIN_FREQ, "sac": 1}[name]
    buffer = VectorReplayBuffer(rollout if name == "ppo" else BUFFER_SIZE, task.envs)
    settings = {
        "training_collector": Collector(algorithm, envs, buffer, exploration_noise=name == "dqn"),
        "max_epochs": 1,
        "epoch_num_steps": task.transitions,
        "collection_step_num_env_steps": rollout,
        "batch_size": task.batch_size,
        "verbose": False,
        "show_progress": False,
    }
    if name == "ppo":
        params = OnPolicyTrainerParams(update_step_num_repetitions=PPO_EPOCHS, **settings)
    else:
        params = OffPolicyTrainerParams(
            update_step_num_gradient_steps_per_sample=1 / rollout, **settings
        )
    optimizers = {}
    with register_optimizer_step_post_hook(lambda each, *_: optimizers.setdefault(id(each), each)):
        algorithm.run_training(params)
    return min(map(steps_of, optimizers.values()))
