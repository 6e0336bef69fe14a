"""Train PPO on a Gymnasium task, with advantages computed per rollout, per epoch or in the loss."""

import math
from functools import partial

import gymnasium as gym
import torch
from common.environments import Statistics, batched, make_collector, make_flat_gym
from common.evaluation import Best
from common.flags import Args, RunParser, fail, positive
from common.folders import predates
from common.networks import orthogonal_mlp
from common.training import log_settings, run, start
from gymnasium import spaces, wrappers
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.modules import IndependentNormal, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from torchrl.trainers import LRSchedulerHook
from torchrl.trainers.algorithms import PPOTrainer

import torchrl_ext as ext

STAGES = ["rollout", "epoch", "in-loss"]
NUM_ENVS = 8
FRAMES_PER_BATCH = 1024
MINIBATCH_SIZE = 256
EPOCHS = 10
SETTINGS = {"lr": 1e-3, "gamma": 0.98, "lmbda": 0.9, "reward_scale": 1, "normalize": False}
TASK_SETTINGS = {
    # Scaled rewards keep the critic's targets small. Unscaled, Acrobot is learnt far less surely.
    "Acrobot-v1": {"gamma": 0.99, "lmbda": 0.95, "reward_scale": 0.1},
    "Pendulum-v1": {"lr": 3e-3, "gamma": 0.9},
    "Hopper-v5": {"gamma": 0.99, "lmbda": 0.95, "reward_scale": 0.03, "normalize": True},
}


def parse_args() -> Args:
    parser = RunParser(__doc__, total_frames=100_000, validate_every=10_000)
    add = parser.add
    add("--env", "A Gymnasium task with discrete or continuous actions", default="CartPole-v1")
    add("--advantages", "When advantages are computed", choices=STAGES, default="epoch")
    add(
        "--minibatches",
        "What a minibatch holds (default: shuffled). In-loss needs trajectories, and takes them",
        choices=["shuffled", "trajectories"],
    )
    add(
        "--normalize",
        "What advantages are normalised over. Only --advantages rollout takes rollout",
        choices=["minibatch", "rollout"],
        default="minibatch",
    )
    add("--target-kl", "End a rollout's updates early, past this KL", type=positive)
    args = parser.parse_args()

    # GAE runs along time, so in the loss it needs minibatches of consecutive steps.
    needs = {"minibatches": "trajectories"} if args.advantages == "in-loss" else {}
    if needs and args.minibatches == "shuffled":
        fail("--advantages in-loss needs --minibatches trajectories, since GAE runs along time")
    args.minibatches = args.minibatches or needs.get("minibatches", "shuffled")
    if args.normalize == "rollout" and args.advantages != "rollout":
        fail("--normalize rollout needs --advantages rollout")

    make = partial(make_task, args)
    args.task = start(args, "{env}_{advantages}", make, task_settings=task_settings, needs=needs)
    if predates(args.run_dir, "normalize"):  # such a run goes on as it began
        args.normalize = "rollout"
    args.statistics = Statistics()
    return args


def task_settings(env_id: str) -> dict[str, object]:
    return SETTINGS | TASK_SETTINGS.get(env_id, {})


def make_task(args: Args) -> gym.Env:
    """The task of ``--env``, or a ``ValueError`` if PPO cannot act in it."""
    env = make_flat_gym(args.env)
    if isinstance(env.action_space, spaces.Box) and len(env.action_space.shape) == 1:
        # Clip in the environment: the rollout must keep the action whose probability it stores.
        return wrappers.ClipAction(env)
    if not isinstance(env.action_space, spaces.Discrete):
        raise ValueError(f"actions must be Discrete or a flat Box, not {env.action_space}")
    return env


def make_env(args: Args, training: bool = False) -> gym.Env:
    """The task as the policy sees it. Only training updates the statistics and scales rewards."""
    env = make_task(args)
    if args.settings["normalize"]:  # in the environment, so that rollouts hold what the policy saw
        env = wrappers.NormalizeObservation(env)
        env.obs_rms = args.statistics  # all the environments share them
        env.update_running_mean = training
    scale = args.settings["reward_scale"]
    if training and scale != 1:
        env = wrappers.TransformReward(env, lambda reward: scale * reward)
    return env


def make_networks(env: gym.Env) -> tuple[ProbabilisticActor, TensorDictModule]:
    mlp = partial(orthogonal_mlp, *env.observation_space.shape)
    if isinstance(env.action_space, spaces.Box):
        [actions] = env.action_space.shape
        network = nn.Sequential(mlp(actions), AddStateIndependentNormalScale(actions))
        keys, distribution = ["loc", "scale"], IndependentNormal
    else:
        network = mlp(int(env.action_space.n))
        keys, distribution = ["logits"], torch.distributions.Categorical
    module = TensorDictModule(network, ["observation"], keys)
    actor = ProbabilisticActor(module, keys, distribution_class=distribution, return_log_prob=True)
    critic = TensorDictModule(mlp(1, last_gain=1), ["observation"], ["state_value"])
    return actor, critic


def main() -> None:
    args = parse_args()
    rollouts = math.ceil(args.total_frames / FRAMES_PER_BATCH)
    actor, critic = (network.to(args.device) for network in make_networks(args.task))
    loss = ClipPPOLoss(
        actor,
        critic,
        entropy_bonus=False,
        normalize_advantage=True,
        # A squared error fits the mean return. The default, smooth L1, plays down rare failures.
        loss_critic_type="l2",
        critic_coeff=0.5,
    )
    make = partial(make_env, args, training=True)
    is_shuffled = args.minibatches == "shuffled"
    trainer = PPOTrainer(
        collector=make_collector(args, make, NUM_ENVS, actor, frames_per_batch=FRAMES_PER_BATCH),
        total_frames=rollouts * FRAMES_PER_BATCH,
        frame_skip=1,
        loss_module=loss,
        gae=GAE(gamma=args.gamma, lmbda=args.settings["lmbda"], value_network=critic),
        optimizer=torch.optim.Adam(loss.parameters(), lr=args.lr, eps=1e-5),
        clip_norm=1.0,
        replay_buffer=TensorDictReplayBuffer(
            storage=LazyTensorStorage(FRAMES_PER_BATCH, device=args.device),
            sampler=SamplerWithoutReplacement() if is_shuffled else ext.TrajectorySampler(),
            batch_size=MINIBATCH_SIZE,
        ),
        num_epochs=EPOCHS,
        optim_steps_per_batch=None,  # an epoch is one pass over the rollout
        **log_settings(args),
    )
    decay = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda done: 1 - done / rollouts)
    LRSchedulerHook(decay).register(trainer)
    trainer.register_module("statistics", args.statistics)

    value_hooks = {
        "rollout": ext.RolloutValueHook(normalize_once=args.normalize == "rollout"),
        "epoch": ext.EpochValueHook(),
        "in-loss": ext.InLossValueHook(),
    }
    value_hooks[args.advantages].register(trainer)
    ext.LogProbCheckHook().register(trainer)
    if args.target_kl is not None:
        ext.TargetKLHook(args.target_kl).register(trainer)
    if not args.stock:
        ext.FastUpdateHook().register(trainer)

    make_envs = partial(batched, partial(make_env, args))
    best = Best(args, make_envs, policy=actor, statistics=args.statistics)
    run(trainer, args, best)


if __name__ == "__main__":
    main()
