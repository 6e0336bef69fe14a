"""Train SAC on a Gymnasium task, at a rate of updates that holds for any number of environments."""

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
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import (
    EnvBase,
    ExplorationType,
    GymWrapper,
    RewardSum,
    SerialEnv,
    set_exploration_type,
)
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from torchrl.record import TensorboardLogger
from torchrl.trainers.algorithms import SACTrainer

from torchrl_ext import ThrottledOptimizerHook, explain

# With the flags' defaults, these are RL Zoo's settings for Pendulum-v1.
LEARNING_RATE, BATCH_SIZE, BUFFER_SIZE, TAU = 1e-3, 256, 1_000_000, 0.005
EVALUATION_EPISODES = 20
MAX_EPISODE_STEPS = 1000  # for tasks without a time limit of their own


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.split())}\n")


def parse_args() -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--env", default="Pendulum-v1", help="a Gymnasium task with bounded continuous actions")
    add("--train-freq", type=int, default=1, help="transitions between groups of updates")
    add("--gradient-steps", type=int, default=1, help="updates in a group")
    add("--learning-starts", type=int, default=100, help="transitions of random warm-up")
    add("--num-envs", type=int, default=1, help="environments that step together")
    add("--seed", type=int, default=0, help="for the networks and the environments")
    add("--total-frames", type=int, default=20_000, help="rounded up to whole rollouts")
    add("--device", default="cpu", help="where the networks run")
    add("--log-dir", type=Path, default="runs", help="gets a folder with logs and the curve")
    args = parser.parse_args()

    for name in ("train_freq", "gradient_steps", "num_envs", "total_frames"):
        if vars(args)[name] < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1, got {vars(args)[name]}")
    if args.learning_starts < 0:
        parser.error(f"--learning-starts must be at least 0, got {args.learning_starts}")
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
    args.run_dir = args.log_dir / f"{args.env.replace('/', '-')}_sac_{args.seed}"
    try:
        args.run_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--log-dir {args.log_dir} cannot be written to: {error.strerror}")
    return args


def make_gym(name: str) -> gym.Env:
    env = gym.make(name)
    if env.spec.max_episode_steps is None:
        env = wrappers.TimeLimit(env, MAX_EPISODE_STEPS)
    actions = env.action_space
    if not (isinstance(actions, spaces.Box) and len(actions.shape) == 1 and actions.is_bounded()):
        raise ValueError(f"actions must be a flat, bounded Box, not {actions}")
    return wrappers.DtypeObservation(wrappers.FlattenObservation(env), np.float32)


def make_env(name: str) -> EnvBase:
    return GymWrapper(make_gym(name))


class EpisodeReturns:
    """Keeps the mean return of the episodes that end in each rollout, and logs it."""

    def __init__(self, trainer: SACTrainer) -> None:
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
    title = f"SAC on {args.env}, updates per transition: {args.gradient_steps}/{args.train_freq}"
    axes.set(title=title, xlabel="transitions", ylabel="mean return")
    axes.legend()
    path = args.run_dir / "learning_curve.png"
    figure.savefig(path, dpi=120)
    return path


def make_trainer(args: argparse.Namespace) -> tuple[SACTrainer, ProbabilisticActor]:
    make = partial(make_env, args.env)
    env = make() if args.num_envs == 1 else SerialEnv(args.num_envs, make)
    env = env.append_transform(RewardSum())
    env.set_seed(args.seed)

    observations, spec = env.observation_spec["observation"].shape[-1], env.action_spec_unbatched
    actions, spec = spec.shape[-1], spec.to(args.device)
    mlp = partial(MLP, num_cells=[256, 256], activation_class=nn.ReLU, device=args.device)
    network = nn.Sequential(mlp(observations, 2 * actions), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.low, "high": spec.high},
    )
    critic = ValueOperator(mlp(observations + actions, 1), in_keys=["observation", "action"])
    loss = SACLoss(actor, critic, loss_function="l2")
    loss.make_value_estimator(gamma=0.99)

    # Updates run between rollouts, so a rollout is no longer than the interval between them.
    rollout = max(1, args.train_freq // args.num_envs) * args.num_envs
    total_frames = math.ceil(args.total_frames / rollout) * rollout
    collector = Collector(
        env,
        actor,
        frames_per_batch=rollout,
        total_frames=total_frames,
        init_random_frames=args.learning_starts,
        policy_device=args.device,
        auto_register_policy_transforms=False,
    )
    storage = LazyTensorStorage(max(BUFFER_SIZE, rollout), device=args.device)
    trainer = SACTrainer(
        collector=collector,
        total_frames=total_frames,
        frame_skip=1,
        optim_steps_per_batch=1,  # the throttle overrides it
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=LEARNING_RATE),
        replay_buffer=TensorDictReplayBuffer(storage=storage, batch_size=BATCH_SIZE),
        target_net_updater=SoftUpdate(loss, tau=TAU),
        logger=TensorboardLogger(args.run_dir.name, log_dir=str(args.log_dir)),
        log_interval=100,
        enable_logging=False,
    )
    return trainer, actor


def main() -> None:
    args = parse_args()
    warnings.filterwarnings("ignore", "SACTrainer is an exp|The '.*' hook stage|init_random_frames")
    torch.set_num_threads(1)  # networks this small lose more to threads than they gain
    torch.manual_seed(args.seed)
    trainer, actor = make_trainer(args)
    curve = EpisodeReturns(trainer)
    trainer.register_op("pre_steps_log", curve)

    throttle = ThrottledOptimizerHook(
        train_freq=args.train_freq,
        gradient_steps=args.gradient_steps,
        learning_starts=args.learning_starts,
    )
    throttle.register(trainer)
    print(explain(trainer))

    trainer.train()

    returns = evaluate(actor, args)
    trainer.logger.experiment.close()
    print(f"\n{throttle.transitions:,} transitions, {throttle.updates:,} updates")
    print(
        f"Evaluation return: {returns.mean():.1f} ± {returns.std():.1f} ({len(returns)} episodes)"
    )
    print(f"Learning curve: {plot(curve, returns.mean(), args)}")


if __name__ == "__main__":
    main()
