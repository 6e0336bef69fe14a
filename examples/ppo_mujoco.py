"""Train PPO on a MuJoCo task, with normalised observations and rewards and an annealed rate."""

import math
from functools import partial

import gymnasium as gym
import torch
from common.environments import SEEDS_PER_RUN, batched, make_flat_gym
from common.evaluation import Best
from common.first_release import saved_module
from common.flags import RunParser
from common.networks import orthogonal_mlp
from common.training import log_settings, run, start
from gymnasium import wrappers
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torchrl.envs import ClipTransform, EnvBase, GymWrapper, VecNormV2
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.trainers import LRSchedulerHook
from torchrl.trainers.algorithms import PPOTrainer

from torchrl_ext import EpochValueHook, FastCollectHook, FastUpdateHook, LogProbCheckHook

# With the flags' defaults, these are the settings of the PPO paper.
FRAMES_PER_BATCH = 2048
MINIBATCH_SIZE = 64
EPOCHS = 10


def make_gym(name: str) -> gym.Env:
    env = make_flat_gym(name)
    if not isinstance(env.action_space, gym.spaces.Box):
        raise ValueError(f"actions must be a Box, not {env.action_space}")
    # Clip in the environment: the rollout must keep the action whose probability it stores.
    return wrappers.ClipAction(env)


def normalised(env: EnvBase, normalizer: VecNormV2) -> EnvBase:
    env = env.append_transform(normalizer)
    return env.append_transform(ClipTransform(["observation"], low=-10, high=10))


def main() -> None:
    parser = RunParser(__doc__, total_frames=1_000_000, validate_every=50_000, lr=3e-4, gamma=0.99)
    parser.add("--env", "A Gymnasium task with continuous actions", default="Hopper-v5")
    args = parser.parse_args()
    task = start(args, "{env}_ppo", lambda: make_gym(args.env))
    make = partial(make_gym, args.env)

    # The learner sees scaled rewards. The logs and the curve still show the task's own returns.
    scaled = wrappers.ClipReward(wrappers.NormalizeReward(make(), args.gamma), -10, 10)
    normalizer = VecNormV2(["observation"], decay=1.0, reduce_batch_dims=True)
    env = normalised(GymWrapper(scaled), normalizer)
    env.set_seed(args.seed * SEEDS_PER_RUN)

    mlp = partial(orthogonal_mlp, *task.observation_space.shape)
    [actions] = task.action_space.shape
    network = torch.nn.Sequential(mlp(actions), AddStateIndependentNormalScale(actions))
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    rollouts = math.ceil(args.total_frames / FRAMES_PER_BATCH)
    trainer = PPOTrainer.from_env(
        env,
        actor=actor.to(args.device),
        critic=ValueOperator(mlp(1, last_gain=1)).to(args.device),
        total_frames=rollouts * FRAMES_PER_BATCH,
        frames_per_batch=FRAMES_PER_BATCH,
        minibatch_size=MINIBATCH_SIZE,
        num_epochs=EPOCHS,
        learning_rate=args.lr,
        gamma=args.gamma,
        lmbda=0.95,
        clip_norm=0.5,
        loss_kwargs={"loss_critic_type": "l2", "critic_coeff": 0.25, "entropy_bonus": False},
        collector_kwargs={"policy_device": args.device, "env_device": "cpu"},
        **log_settings(args),
    )
    decay = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda done: 1 - done / rollouts)
    LRSchedulerHook(decay).register(trainer)
    # Folders of the first release hold the reward's statistics in a part of their own.
    for name, value in saved_module(args.run_dir, "reward_statistics", {}).items():
        setattr(scaled.env.return_rms, name, value)

    EpochValueHook().register(trainer)
    LogProbCheckHook().register(trainer)
    if not args.stock:
        FastCollectHook().register(trainer)
        FastUpdateHook().register(trainer)

    def make_envs(count: int) -> EnvBase:
        return normalised(batched(make, count), normalizer.frozen_copy())

    best = Best(args, make_envs, policy=actor, normalizer=normalizer)
    run(trainer, args, best)


if __name__ == "__main__":
    main()
