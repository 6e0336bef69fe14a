"""Train PPO or DQN on CartPole in a loop of your own, with no trainer."""

from collections.abc import Iterator
from statistics import fmean

import torch
from common.flags import Parser
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import EnvBase, GymEnv, RewardSum
from torchrl.modules import (
    MLP,
    EGreedyModule,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    ValueOperator,
)
from torchrl.objectives import ClipPPOLoss, DQNLoss, SoftUpdate

from torchrl_ext import (
    FastGAE,
    FastUpdate,
    TrajectorySampler,
    UpdateSchedule,
    VectorCollector,
    check_log_probs,
)


def ppo(env: EnvBase, frames: int) -> Iterator[TensorDictBase]:
    """Train for ``frames`` transitions, and yield each rollout after its updates."""
    logits = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]))
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True)
    update = FastUpdate(loss, torch.optim.Adam(loss.parameters(), 2e-3), clip_norm=0.5)
    estimator = FastGAE(gamma=0.99, lmbda=0.95, value_network=critic)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(1024), sampler=TrajectorySampler(slice_len=8), batch_size=256
    )
    for rollout in VectorCollector(env, actor, frames_per_batch=1024, total_frames=frames):
        report = check_log_probs(actor, rollout)  # before any update, the ratio must be 1
        assert report.ok, report
        for _ in range(4):
            with torch.no_grad():
                buffer.extend(estimator(rollout))  # fresh advantages, over the last epoch's
            for minibatch in buffer:  # every step once
                update(minibatch)
        yield rollout


def dqn(env: EnvBase, frames: int) -> Iterator[TensorDictBase]:
    """The same for DQN, with one gradient step for every four transitions."""
    network = MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU)
    actor = QValueActor(network, spec=env.action_spec)
    noise = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=frames // 2)
    loss = DQNLoss(actor, action_space=env.action_spec, double_dqn=True)
    update = FastUpdate(loss, torch.optim.Adam(loss.parameters(), 1e-3))
    target = SoftUpdate(loss, tau=0.05)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(frames + 64), batch_size=128)
    schedule = UpdateSchedule(train_freq=4, learning_starts=512)
    updates = 0
    policy = TensorDictSequential(actor, noise)
    for rollout in VectorCollector(env, policy, frames_per_batch=64, total_frames=frames):
        buffer.extend(rollout)
        noise.step(rollout.numel())
        while updates < schedule.updates_due(buffer.write_count):  # a total, so nothing drifts
            update(buffer.sample())
            target.step()
            updates += 1
        yield rollout


def main() -> None:
    parser = Parser(__doc__)
    parser.add("algorithm", "The loop to run", nargs="?", choices=["ppo", "dqn"], default="ppo")
    args = parser.parse_args()
    torch.set_num_threads(1)  # networks this small lose more to threads than they gain
    torch.manual_seed(args.seed)
    env = GymEnv("CartPole-v1").append_transform(RewardSum())
    env.set_seed(args.seed)
    train = ppo if args.algorithm == "ppo" else dqn
    returns = []
    for rollout in train(env, frames=8192):
        returns += rollout["next", "episode_reward"][rollout["next", "done"]].tolist()
    first, last = fmean(returns[:10]), fmean(returns[-10:])
    print(f"Mean return of the first ten episodes: {first:.1f}, and of the last ten: {last:.1f}")


if __name__ == "__main__":
    main()
