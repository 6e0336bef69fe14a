"""Train SAC on a Gymnasium task, at a rate of updates that holds for any number of environments."""

import math
from functools import partial

import gymnasium as gym
import torch
from common.environments import batched, make_collector, make_flat_gym
from common.evaluation import Best
from common.flags import Args, RunParser, whole
from common.training import log_settings, run, start
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Bounded, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from torchrl.trainers.algorithms import SACTrainer

from torchrl_ext import FastUpdateHook, ThrottledOptimizerHook

# With the flags' defaults, these are RL Zoo's settings for Pendulum-v1.
BATCH_SIZE = 256
BUFFER_SIZE = 1_000_000
TAU = 0.005
CELLS = [256, 256]


def parse_args() -> Args:
    parser = RunParser(__doc__, total_frames=20_000, validate_every=2_500, lr=1e-3, gamma=0.99)
    add = parser.add
    transitions, warm_up = whole("transitions"), whole("transitions", least=0)
    add("--env", "A Gymnasium task with bounded continuous actions", default="Pendulum-v1")
    add("--train-freq", "Transitions between updates", type=transitions, default=1)
    add("--gradient-steps", "Gradient steps each time", type=whole("updates"), default=1)
    add("--learning-starts", "Transitions of random warm-up", type=warm_up, default=100)
    add("--num-envs", "Environments that step together", type=whole("environments"), default=1)
    args = parser.parse_args()
    args.task = start(args, "{env}_sac", partial(make_env, args))
    return args


def make_env(args: Args) -> gym.Env:
    env = make_flat_gym(args.env)
    space = env.action_space
    if not (isinstance(space, gym.spaces.Box) and len(space.shape) == 1 and space.is_bounded()):
        raise ValueError(f"actions must be a flat, bounded Box, not {space}")
    return env


def make_networks(env: gym.Env, device: str) -> tuple[ProbabilisticActor, ValueOperator]:
    [observations], [actions] = env.observation_space.shape, env.action_space.shape
    spec = Bounded(env.action_space.low, env.action_space.high, (actions,), device=device)
    mlp = partial(MLP, num_cells=CELLS, activation_class=nn.ReLU, device=device)
    network = nn.Sequential(mlp(observations, 2 * actions), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.low, "high": spec.high},
    )
    critic = ValueOperator(mlp(observations + actions, 1), in_keys=["observation", "action"])
    return actor, critic


def main() -> None:
    args = parse_args()
    make = partial(make_env, args)
    actor, critic = make_networks(args.task, args.device)
    loss = SACLoss(actor, critic, loss_function="l2")
    loss.make_value_estimator(gamma=args.gamma)

    # Updates run between rollouts, so a rollout is no longer than the interval between them.
    rollout = max(1, args.train_freq // args.num_envs) * args.num_envs
    collecting = {"frames_per_batch": rollout, "init_random_frames": args.learning_starts}
    storage = LazyTensorStorage(max(BUFFER_SIZE, rollout), device=args.device)
    trainer = SACTrainer(
        collector=make_collector(args, make, args.num_envs, actor, **collecting),
        total_frames=math.ceil(args.total_frames / rollout) * rollout,
        frame_skip=1,
        optim_steps_per_batch=1,  # the throttle overrides it
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=args.lr),
        replay_buffer=TensorDictReplayBuffer(storage=storage, batch_size=BATCH_SIZE),
        target_net_updater=SoftUpdate(loss, tau=TAU),
        **log_settings(args),
    )

    throttle = ThrottledOptimizerHook(
        train_freq=args.train_freq,
        gradient_steps=args.gradient_steps,
        learning_starts=args.learning_starts,
    )
    throttle.register(trainer)
    if not args.stock:
        FastUpdateHook().register(trainer)

    best = Best(args, partial(batched, make), policy=actor)
    run(trainer, args, best)
    if not args.evaluate:
        print(f"{throttle.transitions:,} transitions, {throttle.updates:,} updates")


if __name__ == "__main__":
    main()
