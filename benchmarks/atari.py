"""The Atari example on Pong, with and without the fast path, beside Stable-Baselines3.

Each run has a process of its own, with one thread. Only its training is timed.
"""

import argparse
import importlib
import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from gymnasium import wrappers
from harness import print_header, print_row
from stable_baselines3 import DQN
from torchrl.trainers import Trainer
from training import spread

from torchrl_ext import EpisodeStatsHook

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
example = importlib.import_module("dqn_atari")
TRANSITIONS, WARM_UP, BUFFER = 3_000, 200, 10_000


def with_baselines() -> float:
    env = wrappers.ReshapeObservation(example.make_gym("ALE/Pong-v5"), (84, 84))
    env = wrappers.ClipReward(wrappers.FrameStackObservation(env, example.STACK), -1, 1)
    settings = {"buffer_size": BUFFER, "learning_starts": WARM_UP, "target_update_interval": 1000}
    model = DQN("CnnPolicy", env, exploration_final_eps=0.01, device="cpu", **settings)
    began = time.process_time()
    model.learn(TRANSITIONS)
    return time.process_time() - began


def with_the_example(*flags: str) -> float:
    seconds = []

    def only_train(trainer: Trainer, *args: object, **settings: object) -> None:
        trainer.save_trainer_file = None
        EpisodeStatsHook().register(trainer)
        began = time.process_time()
        trainer.train()
        seconds.append(time.process_time() - began)

    sizes = f"--total-frames {TRANSITIONS} --learning-starts {WARM_UP} --buffer-size {BUFFER}"
    with tempfile.TemporaryDirectory() as folder:
        sys.argv[1:], example.run = [*sizes.split(), "--log-dir", folder, *flags], only_train
        example.main()
    return seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    warnings.filterwarnings("error", ".*runs eagerly")
    runs = {
        "Stable-Baselines3": with_baselines,
        "stock TorchRL": partial(with_the_example, "--stock"),
        "torchrl_ext": with_the_example,
    }
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for number in range(rounds):
            for name, run in runs.items():
                if number == 0 or name != "stock TorchRL":  # which is far behind
                    seconds[name].append(pool.apply(run))

    print_header("task", "library", "transitions/s", "speed / SB3")
    for name, times in seconds.items():
        pairs = zip(seconds["Stable-Baselines3"], times, strict=False)
        ratios = [theirs / own for theirs, own in pairs]
        print_row("Atari", name, f"{TRANSITIONS / statistics.median(times):.0f}", spread(ratios))


if __name__ == "__main__":
    main()
