"""Train DQN on CartPole with Ray actors that collect in the background, at a fixed update rate."""

import os
from functools import partial

import ray
import torch
from common.console import hide_routine_warnings
from common.flags import Parser, whole
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors.distributed import RayCollector
from torchrl.data import Categorical, LazyTensorStorage, RayReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import EnvBase, GymEnv, RewardSum
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate
from torchrl.trainers.algorithms import DQNTrainer

from torchrl_ext import TargetSyncHook, ThrottledOptimizerHook, explain

ROLLOUT = 64
WARM_UP = 1_024
BUFFER_SIZE = 100_000
ACTOR = {"num_cpus": 0.5, "num_gpus": 0}
# With these, the Ray that this example is tested on keeps a local instance to loopback.
LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


def make_env() -> EnvBase:
    return GymEnv("CartPole-v1", categorical_action_encoding=True).append_transform(RewardSum())


def main() -> None:
    parser = Parser(__doc__)
    add, transitions = parser.add, whole("transitions")
    add("--address", "The address of your Ray cluster. Without it, a local instance is started")
    add("--workers", "Actors that collect", type=whole("actors"), default=2)
    add("--train-freq", "Transitions between updates", type=transitions, default=4)
    add("--total-frames", "Transitions, rounded up to rollouts", type=transitions, default=30_000)
    args = parser.parse_args()
    hide_routine_warnings()

    options = {"resources_per_rank": ACTOR}
    if args.address is None:
        os.environ.update(LOCAL)
        options["store_host"] = "127.0.0.1"
        cpus = max(4, args.workers + 2)
        ray.init(
            address="local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=cpus
        )
    else:
        ray.init(address=args.address)

    torch.manual_seed(args.seed)  # timing still makes each run differ
    network = MLP(4, 2, num_cells=[128, 128], activation_class=nn.ReLU)
    spec = Categorical(2)
    actor = QValueActor(network, in_keys=["observation"], spec=spec)
    greedy = EGreedyModule(spec, eps_init=1.0, eps_end=0.04, annealing_num_steps=8_000)
    loss = DQNLoss(actor, loss_function="smooth_l1", action_space=spec)
    buffer = RayReplayBuffer(
        replay_buffer_cls=TensorDictReplayBuffer,
        storage=partial(LazyTensorStorage, BUFFER_SIZE),
        batch_size=128,
        remote_config=ACTOR,
    )
    collector = RayCollector(
        [make_env] * args.workers,
        TensorDictSequential(actor, greedy),
        frames_per_batch=ROLLOUT,
        init_random_frames=WARM_UP,
        replay_buffer=buffer,
        remote_configs=ACTOR,
    )
    trainer = DQNTrainer(
        collector=collector,
        total_frames=args.total_frames,
        frame_skip=1,
        optim_steps_per_batch=1,  # the throttle overrides it
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=2e-3),
        clip_norm=10.0,
        replay_buffer=buffer,
        target_net_updater=HardUpdate(loss),
        greedy_module=greedy,
        async_collection=True,
        learner_backend="ray",
        learner_backend_options=options,
        seed=args.seed,
        enable_logging=False,
    )

    throttle = ThrottledOptimizerHook(train_freq=args.train_freq)
    throttle.register(trainer)
    TargetSyncHook(every=128, unit="updates").register(trainer)
    print(explain(trainer))
    try:
        trainer.train()
        recent = buffer[:]["next"][-5_000:]
    finally:
        ray.shutdown()

    print(f"\n{throttle.transitions:,} transitions, {throttle.updates:,} updates")
    returns = recent["episode_reward"][recent["done"]]
    print(f"Return of the last training episodes: {returns.mean():.1f}")


if __name__ == "__main__":
    main()
