"""Train DQN on an Atari game, with a replay buffer that stores single frames and not stacks."""

import math
from functools import partial

import ale_py
import gymnasium as gym
import torch
from common.environments import SEEDS_PER_RUN, batched
from common.evaluation import Best
from common.flags import RunParser, whole
from common.training import log_settings, run, start
from gymnasium import wrappers
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.data import Categorical, LazyTensorStorage, ReplayBuffer, Sequence
from torchrl.envs import CatFrames, Compose, EnvBase, ExcludeTransform, GymWrapper
from torchrl.modules import MLP, ConvNet, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate
from torchrl.trainers.algorithms import DQNTrainer

from torchrl_ext import FastCollectHook, FastUpdateHook, TargetSyncHook, ThrottledOptimizerHook

STACK = 4  # screens in an observation
TRAIN_FREQ = 4
BATCH_SIZE = 32
gym.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def make_gym(name: str) -> gym.Env:
    """No-op starts, four frames a step, and grey frames of 1 x 84 x 84."""
    if gym.spec(name).entry_point != "ale_py.env:AtariEnv":
        raise ValueError("it is no Atari game. Try ALE/Pong-v5")
    env = wrappers.AtariPreprocessing(gym.make(name, frameskip=1))
    return wrappers.ReshapeObservation(env, (1, 84, 84))


def stacked(env: EnvBase) -> EnvBase:
    return env.append_transform(CatFrames(STACK, -3, ["observation"], ["stack"]))


def restack(rows: TensorDictBase) -> TensorDictBase:
    """Make each sampled row, and the three before it, one transition between two stacks.

    It takes ``[batch * STACK]`` rows of single screens, and returns ``[batch]`` rows.
    """
    rows = rows.reshape(-1, STACK)
    last = rows[:, -1]
    frames = torch.cat([rows["observation"].squeeze(2), last["next", "observation"]], 1)
    return last.set("stack", frames[:, :-1]).set(("next", "stack"), frames[:, 1:])


def make_buffer(size: int) -> ReplayBuffer:
    """A buffer that drops the stacks as rows come in, and rebuilds them for each minibatch.

    A row then takes 14 kB and not 56 kB. The stacks are the ones that the policy saw, except for
    the three oldest rows of a full buffer, whose earlier screens have been overwritten.
    """
    return ReplayBuffer(
        storage=LazyTensorStorage(size),
        batch_size=BATCH_SIZE,
        # At the start of an episode it repeats the first frame, as CatFrames does.
        sample_unit=Sequence(length=1, burn_in=STACK - 1),
        transform=Compose(restack, ExcludeTransform("stack", ("next", "stack"), inverse=True)),
    )


class Network(nn.Sequential):
    """The network of the DQN paper, on stacks of uint8 screens."""

    def __init__(self, actions: int) -> None:
        layers = {"kernel_sizes": [8, 4, 3], "strides": [4, 2, 1], "activation_class": nn.ReLU}
        head = MLP(64 * 7 * 7, actions, num_cells=[512], activation_class=nn.ReLU)
        super().__init__(ConvNet(STACK, num_cells=[32, 64, 64], **layers), head)

    def forward(self, stack: Tensor) -> Tensor:
        return super().forward(stack / 255)


def main() -> None:
    parser = RunParser(
        __doc__, total_frames=10_000_000, validate_every=250_000, lr=1e-4, gamma=0.99
    )
    add = parser.add
    rows, warm_up = whole("transitions", least=STACK), whole("transitions", least=0)
    add("--env", "An Atari game", default="ALE/Pong-v5")
    add("--buffer-size", "Transitions in the buffer, of 14 kB each", type=rows, default=100_000)
    add("--learning-starts", "Transitions of random warm-up", type=warm_up, default=100_000)
    args = parser.parse_args()
    task = start(args, "{env}_dqn", lambda: make_gym(args.env))
    make = partial(make_gym, args.env)
    spec = Categorical(int(task.action_space.n))

    # The learner sees clipped rewards. The logs and the curve still show the game's score.
    env = stacked(GymWrapper(wrappers.ClipReward(make(), -1, 1), categorical_action_encoding=True))
    env.set_seed(args.seed * SEEDS_PER_RUN)
    actor = QValueActor(Network(spec.space.n), in_keys=["stack"], spec=spec).to(args.device)
    annealing = max(1, args.total_frames // 10)
    greedy = EGreedyModule(
        spec, eps_init=1.0, eps_end=0.01, annealing_num_steps=annealing, device=args.device
    )
    loss = DQNLoss(actor, loss_function="smooth_l1", action_space=spec)
    loss.make_value_estimator(gamma=args.gamma)
    trainer = DQNTrainer(
        collector=Collector(
            env,
            TensorDictSequential(actor, greedy),
            frames_per_batch=TRAIN_FREQ,
            init_random_frames=args.learning_starts,
            policy_device=args.device,
            env_device="cpu",
            auto_register_policy_transforms=False,
        ),
        total_frames=math.ceil(args.total_frames / TRAIN_FREQ) * TRAIN_FREQ,
        frame_skip=1,
        optim_steps_per_batch=1,  # the throttle overrides it
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=args.lr),
        clip_norm=10.0,
        replay_buffer=make_buffer(args.buffer_size),
        target_net_updater=HardUpdate(loss),
        greedy_module=greedy,
        **log_settings(args),
    )

    throttle = ThrottledOptimizerHook(train_freq=TRAIN_FREQ, learning_starts=args.learning_starts)
    throttle.register(trainer)
    TargetSyncHook(every=1_000, unit="transitions").register(trainer)
    if not args.stock:
        FastCollectHook().register(trainer)
        FastUpdateHook().register(trainer)

    best = Best(args, lambda count: stacked(batched(make, count)), policy=actor)
    run(trainer, args, best)


if __name__ == "__main__":
    main()
