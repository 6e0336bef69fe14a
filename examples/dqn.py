"""Train DQN on a Gymnasium task, with updates and target syncs at intervals in named units."""

import math
from functools import partial

import gymnasium as gym
import torch
from common.environments import batched, make_collector, make_flat_gym
from common.evaluation import Best
from common.flags import Args, RunParser, whole
from common.training import log_settings, run, start
from tensordict.nn import TensorDictSequential
from torchrl.data import Categorical, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate
from torchrl.trainers.algorithms import DQNTrainer

from torchrl_ext import FastUpdateHook, TargetSyncHook, ThrottledOptimizerHook

# With the flags' defaults, these are RL Zoo's settings for CartPole-v1.
SETTINGS = {
    "lr": 2.3e-3,
    "gamma": 0.99,
    "batch": 64,
    "buffer": 100_000,
    "epsilon": 0.04,  # where it ends, after "annealing" transitions
    "annealing": 8_000,
}
ACROBOT = {"lr": 6.3e-4, "batch": 128, "buffer": 50_000, "epsilon": 0.1, "annealing": 12_000}
CELLS = [256, 256]
ZOO_TRAIN_FREQ = 256
STEPS_PER_TARGET = 128  # the gradient steps that RL Zoo makes against one target network


def parse_args() -> Args:
    # It validates often, as a few gradient steps can take DQN from the top score to the lowest.
    parser = RunParser(__doc__, total_frames=50_000, validate_every=2_500)
    add = parser.add
    transitions, warm_up = whole("transitions"), whole("transitions", least=0)
    add("--env", "A Gymnasium task with discrete actions", default="CartPole-v1")
    add("--train-freq", "Transitions between updates", type=transitions, default=ZOO_TRAIN_FREQ)
    add(
        "--gradient-steps",
        "Gradient steps each time (default: 128). With a --train-freq other than 256, 1",
        type=whole("updates"),
    )
    add("--learning-starts", "Transitions of random warm-up", type=warm_up, default=1_000)
    add(
        "--target-sync-every",
        "Transitions between copies to the target network (default: 10). With a --train-freq "
        "other than 256, or the unit updates, there is one copy in 128 gradient steps",
        type=whole("transitions or updates"),
    )
    units = ["transitions", "updates"]
    add("--target-sync-unit", "The unit of --target-sync-every", choices=units, default=units[0])
    add("--num-envs", "Environments that step together", type=whole("environments"), default=1)
    args = parser.parse_args()
    fill_in_schedule(args)
    args.task = start(args, "{env}_dqn", partial(make_env, args), task_settings=task_settings)
    return args


def fill_in_schedule(args: Args) -> None:
    """Set the defaults that depend on ``--train-freq``.

    RL Zoo copies to the target network every 10 transitions, but makes all its 128 gradient steps
    between two copies. At another frequency, that interval would hardly hold the target still. So
    the default keeps the 128 steps for each target, and not the 10 transitions.
    """
    is_zoo = args.train_freq == ZOO_TRAIN_FREQ
    if args.gradient_steps is None:
        args.gradient_steps = STEPS_PER_TARGET if is_zoo else 1
    if args.target_sync_every is not None:
        return
    if args.target_sync_unit == "updates":
        args.target_sync_every = STEPS_PER_TARGET
    elif is_zoo:
        args.target_sync_every = 10
    else:
        args.target_sync_every = math.ceil(STEPS_PER_TARGET * args.train_freq / args.gradient_steps)


def task_settings(env_id: str) -> dict[str, float]:
    return SETTINGS | ACROBOT if env_id == "Acrobot-v1" else SETTINGS


def make_env(args: Args) -> gym.Env:
    env = make_flat_gym(args.env)
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise ValueError(f"DQN needs Discrete actions, not {env.action_space}")
    return env


def main() -> None:
    args = parse_args()
    settings = args.settings
    make = partial(make_env, args)
    [observations] = args.task.observation_space.shape
    actions = int(args.task.action_space.n)
    network = MLP(observations, actions, num_cells=CELLS, activation_class=torch.nn.ReLU)
    spec = Categorical(actions)
    actor = QValueActor(network, in_keys=["observation"], spec=spec).to(args.device)
    greedy = EGreedyModule(
        spec,
        eps_init=1.0,
        eps_end=settings["epsilon"],
        annealing_num_steps=settings["annealing"],
        device=args.device,
    )
    loss = DQNLoss(actor, loss_function="smooth_l1", action_space=spec)
    loss.make_value_estimator(gamma=args.gamma)

    # Updates run between rollouts, so a rollout is no longer than the interval between them.
    rollout = max(1, args.train_freq // args.num_envs) * args.num_envs
    collecting = {"frames_per_batch": rollout, "init_random_frames": args.learning_starts}
    policy = TensorDictSequential(actor, greedy)
    storage = LazyTensorStorage(max(settings["buffer"], rollout), device=args.device)
    trainer = DQNTrainer(
        collector=make_collector(args, make, args.num_envs, policy, **collecting),
        total_frames=math.ceil(args.total_frames / rollout) * rollout,
        frame_skip=1,
        optim_steps_per_batch=1,  # the throttle overrides it
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=args.lr),
        clip_norm=10.0,
        replay_buffer=TensorDictReplayBuffer(storage=storage, batch_size=settings["batch"]),
        target_net_updater=HardUpdate(loss),
        greedy_module=greedy,
        **log_settings(args),
    )

    throttle = ThrottledOptimizerHook(
        train_freq=args.train_freq,
        gradient_steps=args.gradient_steps,
        learning_starts=args.learning_starts,
    )
    throttle.register(trainer)
    TargetSyncHook(every=args.target_sync_every, unit=args.target_sync_unit).register(trainer)
    if not args.stock:
        FastUpdateHook().register(trainer)

    best = Best(args, partial(batched, make), policy=actor)
    run(trainer, args, best)
    if not args.evaluate:
        print(f"{throttle.transitions:,} transitions, {throttle.updates:,} updates")


if __name__ == "__main__":
    main()
