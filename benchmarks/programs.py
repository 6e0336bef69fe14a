"""What the fast path gains on programs that were written for stock TorchRL.

Each run has a process of its own, with one thread. All but the imports is timed, by the wall clock,
since a ``ParallelEnv`` works in further processes.
"""

import argparse
import multiprocessing
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
import torchrl.trainers.algorithms.configs  # noqa: F401  (imported once, before the timing)
from contenders.users import PROGRAMS
from harness import print_header, print_row


def seconds(name: str, fast: bool) -> float:
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", ".*runs eagerly")
    torch.manual_seed(0)
    began = time.perf_counter()
    PROGRAMS[name](fast)
    return time.perf_counter() - began


def measure(name: str, fast: bool) -> float:
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(seconds, name, fast).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the programs with this in their name")
    args = parser.parse_args()
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # so that no worker imports torch again
    print_header("program", "stock TorchRL, s", "fast path, s", "gain", "range")
    for name in PROGRAMS:
        if args.only not in name:
            continue
        turns = [(measure(name, False), measure(name, True)) for _ in range(args.rounds)]
        times = [f"{statistics.median(column):.1f}" for column in zip(*turns, strict=True)]
        gains = sorted(stock / fast for stock, fast in turns)
        gain, spread = f"{statistics.median(gains):.1f}", f"{gains[0]:.1f} to {gains[-1]:.1f}"
        print_row(name, *times, gain, spread)


if __name__ == "__main__":
    main()
