"""Train PPO on a Gymnasium task, with advantages computed per rollout, per epoch or in the loss."""

import argparse
import math
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import NoReturn

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces, wrappers
from matplotlib.figure import Figure
from tensordict import TensorDictBase
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl.envs import (
    EnvBase,
    ExplorationType,
    GymWrapper,
    RewardSum,
    SerialEnv,
    set_exploration_type,
)
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor
from torchrl.record import TensorboardLogger
from torchrl.trainers import LRSchedulerHook
from torchrl.trainers.algorithms import PPOTrainer

from torchrl_ext import (
    EpochValueHook,
    InLossValueHook,
    LogProbCheckHook,
    RolloutValueHook,
    TargetKLHook,
    explain,
)

HOOKS = {"rollout": RolloutValueHook, "epoch": EpochValueHook, "in-loss": InLossValueHook}
NUM_ENVS = 8
FRAMES_PER_BATCH = 1024
SETTINGS = {"learning_rate": 1e-3, "gamma": 0.98, "lmbda": 0.9}
TASK_SETTINGS = {
    "Acrobot-v1": {"gamma": 0.99, "lmbda": 0.95},
    "Pendulum-v1": {"learning_rate": 3e-3, "gamma": 0.9},
}
EVALUATION_EPISODES = 20
MAX_EPISODE_STEPS = 1000  # for tasks without a time limit of their own


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.split())}\n")


def parse_args() -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--env", default="CartPole-v1", help="a Gymnasium task, discrete or continuous")
    add("--advantages", choices=list(HOOKS), default="epoch", help="when they are computed")
    add("--target-kl", type=float, help="a rollout's updates end when the KL exceeds this")
    add("--seed", type=int, default=0, help="for the networks and the environments")
    add("--total-frames", type=int, default=100_000, help="rounded up to whole rollouts")
    add("--device", default="cpu", help="where the networks run")
    add("--log-dir", type=Path, default="runs", help="gets a folder with logs and the curve")
    args = parser.parse_args()

    if args.total_frames < 1:
        parser.error(f"--total-frames must be at least 1, got {args.total_frames}")
    if args.target_kl is not None and not 0 < args.target_kl < math.inf:
        parser.error(f"--target-kl must be a number above 0, got {args.target_kl}")
    if not 0 <= args.seed < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}, got {args.seed}")
    try:
        torch.zeros(1, device=args.device).item()
    except (RuntimeError, AssertionError, ImportError):
        parser.error(f"--device {args.device} is not available here. Try --device cpu")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            make_gym(args.env).close()
    except (gym.error.Error, ImportError, ValueError, NotImplementedError) as error:
        parser.error(f"--env {args.env}: {error}")
    args.run_dir = args.log_dir / f"{args.env.replace('/', '-')}_{args.advantages}_{args.seed}"
    try:
        args.run_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--log-dir {args.log_dir} cannot be written to: {error.strerror}")
    return args


def make_gym(name: str) -> gym.Env:
    env = gym.make(name)
    if env.spec.max_episode_steps is None:
        env = wrappers.TimeLimit(env, MAX_EPISODE_STEPS)
    if isinstance(env.action_space, spaces.Box) and len(env.action_space.shape) == 1:
        # Clip in the environment: the rollout must keep the action whose probability it stores.
        env = wrappers.ClipAction(env)
    elif not isinstance(env.action_space, spaces.Discrete):
        raise ValueError(f"actions must be Discrete or a flat Box, not {env.action_space}")
    return wrappers.DtypeObservation(wrappers.FlattenObservation(env), np.float32)


def make_env(name: str) -> EnvBase:
    return GymWrapper(make_gym(name), categorical_action_encoding=True)


def make_networks(env: EnvBase, device: str) -> tuple[ProbabilisticActor, TensorDictModule]:
    observations = env.observation_spec["observation"].shape[-1]
    mlp = partial(MLP, observations, num_cells=[64, 64], activation_class=nn.Tanh)
    if env.action_spec.dtype.is_floating_point:
        actions = env.action_spec.shape[-1]
        network = nn.Sequential(mlp(actions), AddStateIndependentNormalScale(actions))
        keys, distribution = ["loc", "scale"], IndependentNormal
    else:
        network = mlp(env.action_spec.space.n)
        keys, distribution = ["logits"], torch.distributions.Categorical
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], keys),
        in_keys=keys,
        distribution_class=distribution,
        return_log_prob=True,
    )
    critic = TensorDictModule(mlp(1), ["observation"], ["state_value"])
    return actor.to(device), critic.to(device)


class EpisodeReturns:
    """Keeps the mean return of the episodes that end in each rollout, and logs it."""

    def __init__(self, trainer: PPOTrainer) -> None:
        self.trainer, self.frames, self.returns = trainer, [], []

    def __call__(self, rollout: TensorDictBase) -> dict[str, float] | None:
        finished = rollout["next", "episode_reward"][rollout["next", "done"]]
        if not finished.numel():
            return None
        self.frames.append(self.trainer.collected_frames)
        self.returns.append(finished.mean().item())
        return {"mean_return": self.returns[-1], "log_pbar": True}


@torch.no_grad()
def evaluate(actor: ProbabilisticActor, args: argparse.Namespace) -> np.ndarray:
    """Return the returns of fresh episodes, in which the policy takes its most likely action."""
    env = make_env(args.env).to(args.device)
    env.set_seed(args.seed + 1)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        episodes = [env.rollout(sys.maxsize, actor) for _ in range(EVALUATION_EPISODES)]
    env.close()
    return np.array([episode["next", "reward"].sum().item() for episode in episodes])


def plot(curve: EpisodeReturns, evaluation: float, args: argparse.Namespace) -> Path:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(curve.frames, curve.returns, label="training episodes")
    axes.axhline(evaluation, color="black", linestyle="--", label="final evaluation")
    title = f"PPO on {args.env}, {args.advantages} advantages"
    axes.set(title=title, xlabel="transitions", ylabel="mean return")
    axes.legend()
    path = args.run_dir / "learning_curve.png"
    figure.savefig(path, dpi=120)
    return path


def main() -> None:
    args = parse_args()
    warnings.filterwarnings("ignore", "PPOTrainer is an experimental|The '.*' hook stage")
    torch.set_num_threads(1)  # networks this small lose more to threads than they gain
    torch.manual_seed(args.seed)

    env = SerialEnv(NUM_ENVS, partial(make_env, args.env)).append_transform(RewardSum())
    env.set_seed(args.seed)
    actor, critic = make_networks(env, args.device)

    rollouts = math.ceil(args.total_frames / FRAMES_PER_BATCH)
    trainer = PPOTrainer.from_env(
        env,
        actor=actor,
        critic=critic,
        total_frames=rollouts * FRAMES_PER_BATCH,
        frames_per_batch=FRAMES_PER_BATCH,
        minibatch_size=256,
        num_epochs=10,
        # A squared error fits the mean return. The default, smooth L1, plays down rare failures.
        loss_kwargs={"loss_critic_type": "l2", "critic_coeff": 0.5, "entropy_bonus": False},
        collector_kwargs={"policy_device": args.device, "storing_device": args.device},
        logger=TensorboardLogger(args.run_dir.name, log_dir=str(args.log_dir)),
        log_interval=0,
        enable_logging=False,
        **SETTINGS | TASK_SETTINGS.get(args.env, {}),
    )
    decay = torch.optim.lr_scheduler.LinearLR(trainer.optimizer, 1.0, 0.0, total_iters=rollouts)
    LRSchedulerHook(decay).register(trainer)
    curve = EpisodeReturns(trainer)
    trainer.register_op("pre_steps_log", curve)

    HOOKS[args.advantages]().register(trainer)
    LogProbCheckHook().register(trainer)
    if args.target_kl is not None:
        TargetKLHook(args.target_kl).register(trainer)
    print(explain(trainer))

    trainer.train()

    returns = evaluate(actor, args)
    trainer.logger.experiment.close()
    print(
        f"\nEvaluation return: {returns.mean():.1f} ± {returns.std():.1f} ({len(returns)} episodes)"
    )
    print(f"Learning curve: {plot(curve, returns.mean(), args)}")


if __name__ == "__main__":
    main()
