"""Rollouts, timing and tables, shared by the benchmarks."""

import argparse
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version

import torch
from tensordict import TensorDict

SHAPES = [(1, 2048), (8, 128), (64, 256), (4096, 32), (256, 2048)]
GAMMA, LMBDA = 0.99, 0.95
OBSERVATION_SIZE = 8


def start(description: str, packages: Sequence[str], threads: int = 0, rounds: int = 15) -> int:
    """Read the command line, print what the figures depend on, and return the number of rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=threads or torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=rounds)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"\n{platform.machine()}, {args.threads} thread(s), {versions}\n")
    return args.rounds


def make_rollout(envs: int, steps: int, *, truncations: bool) -> TensorDict:
    """A rollout as a collector yields it, in which one step in 100 ends an episode."""
    path = torch.randn(envs, steps + 1, OBSERVATION_SIZE)
    done = torch.rand(envs, steps, 1) < 0.01
    terminated = done & (torch.rand(envs, steps, 1) < 0.5) if truncations else done.clone()
    after = {
        "observation": torch.where(done, torch.randn_like(path[:, 1:]), path[:, 1:]),
        "reward": torch.randn(envs, steps, 1),
        "done": done,
        "terminated": terminated,
    }
    ids = (done.cumsum(1) - done.long()).squeeze(-1) + steps * torch.arange(envs)[:, None]
    rollout = {"observation": path[:, :-1].clone(), "next": after, "collector": {"traj_ids": ids}}
    return TensorDict(rollout, [envs, steps], names=[None, "time"])


def median_seconds(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Time the contenders in turns, so that a slow moment of the machine hits them all."""
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            run()  # warms the caches that the previous contender emptied
            calls, began = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - began) < 0.03 or not calls:
                run()
                calls += 1
            turns[name].append(elapsed / calls)
    return {name: statistics.median(times) for name, times in turns.items()}


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
