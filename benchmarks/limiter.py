"""DQN with collection in other processes: throughput, the limiter's cost, and memory."""

import argparse
import logging
import statistics
import time
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import torch
from harness import print_header, print_row
from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import MultiSyncCollector
from torchrl.data import Categorical, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import EnvBase, GymWrapper
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate
from torchrl.trainers.algorithms import DQNTrainer

from torchrl_ext import ThrottledOptimizerHook

TRANSITIONS, TRAIN_FREQ, ROLLOUT = 4096, 16, 64
MODES = {
    "in turns, throttled": (False, True),
    "in the background, unlimited": (True, False),
    "in the background, throttled": (True, True),
}


def make_env(envs: int) -> EnvBase:
    mode = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
    env = gym.make("CartPole-v1") if envs == 1 else gym.make_vec("CartPole-v1", envs, "sync", mode)
    return GymWrapper(env, categorical_action_encoding=True)


def flatten(rollout: TensorDictBase) -> TensorDictBase:
    return rollout.reshape(-1)


def build(workers: int, background: bool, transitions: int, envs: int = 1) -> DQNTrainer:
    network = MLP(4, 2, num_cells=[64, 64], activation_class=nn.ReLU)
    actor = QValueActor(network, in_keys=["observation"], spec=Categorical(2))
    loss = DQNLoss(actor, action_space="categorical")
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(20_000, shared_init=True), batch_size=128
    )
    collector = MultiSyncCollector(
        [partial(make_env, envs)] * workers,
        actor,
        frames_per_batch=ROLLOUT * envs * workers,
        replay_buffer=buffer,
        postproc=flatten,
    )
    torch.set_num_threads(1)
    return DQNTrainer(
        collector=collector,
        total_frames=transitions,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=1e-4),
        replay_buffer=buffer,
        target_net_updater=HardUpdate(loss),
        async_collection=background,
        progress_bar=False,
        enable_logging=False,
    )


def speed(workers: int, background: bool, throttled: bool) -> tuple[float, float, float]:
    """Return the transitions per second, the updates, and the learner's busy share of the time."""
    trainer, marks = build(workers, background, TRANSITIONS), []
    if throttled:
        ThrottledOptimizerHook(train_freq=TRAIN_FREQ).register(trainer)

    def mark() -> None:
        marks.append((trainer.replay_buffer.write_count, time.perf_counter(), time.process_time()))

    trainer.register_op("post_steps", mark)
    trainer.train()
    rows, seconds, busy = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    [updates] = {int(state["step"]) for state in trainer.optimizer.state.values()}
    return rows / seconds, updates, busy / seconds


def resident_megabytes(pid: int | str) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 2**20


def memory() -> None:
    trainer, marks = build(2, True, 1_000_000, envs=32), {}
    throttle = ThrottledOptimizerHook(train_freq=256)
    throttle.register(trainer)

    def mark() -> None:
        pids = ["self", *(worker.pid for worker in trainer.collector.procs)]
        marks.setdefault(throttle.transitions // 100_000, list(map(resident_megabytes, pids)))

    trainer.register_op("post_steps", mark)
    trainer.train()
    print_header("transitions", "learner", "worker 0", "worker 1")
    for tenth in (1, 5, 10):
        print_row(f"{tenth * 100_000:,}", *(f"{size:.0f} MB" for size in marks[tenth]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="only that, on Linux")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    if args.memory:
        return memory()
    print_header(
        "workers", "collection", "transitions/s", "speed / in turns", "updates", "learner busy"
    )
    for workers in (1, 2):
        turns = [[speed(workers, *mode) for mode in MODES.values()] for _ in range(args.rounds)]
        for index, name in enumerate(MODES):
            rates, updates, busy = zip(*(turn[index] for turn in turns), strict=True)
            ratio = statistics.median(turn[index][0] / turn[0][0] for turn in turns)
            made = " to ".join(f"{count:,}" for count in sorted({min(updates), max(updates)}))
            cells = f"{statistics.median(rates):,.0f}", f"{ratio:.2f}", made
            print_row(str(workers), name, *cells, f"{statistics.median(busy):.0%}")


if __name__ == "__main__":
    main()
