"""The cost of a TrajectorySampler's minibatch, and how planning a pass grows with the buffer."""

import logging
import statistics
import time
from functools import partial

import torch
from harness import make_rollout, median_seconds, print_header, print_row, start
from tensordict import TensorDict
from torchrl.data import (
    LazyTensorStorage,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
    TensorStorage,
)

from torchrl_ext import TrajectorySampler

BATCH_SIZE, SLICE_LEN, ENVS = 256, 32, 100
SHAPES = [(8, 128), (16, 256), (64, 256), (256, 2048)]
IDS = ("collector", "traj_ids")


def ppo_rows(envs: int, steps: int) -> TensorDict:
    """The entries that a PPO trainer stores for CartPole."""
    rollout = make_rollout(envs, steps, truncations=True)
    after = rollout["next"]
    after["truncated"] = after["done"] & ~after["terminated"]
    for name in ("done", "terminated", "truncated"):
        rollout[name] = torch.zeros_like(after["done"])
    rollout["is_init"] = after["done"].roll(1, 1)
    for name in ("action", "action_log_prob", "logits", "advantage", "value_target", "state_value"):
        rollout[name] = torch.randn(envs, steps, 1)
    return rollout.reshape(-1)


def minibatches(rounds: int) -> None:
    print_header(
        "envs, steps",
        "`SamplerWithoutReplacement`",
        "slices / that",
        "whole / that",
        "`SliceSampler` / slices",
    )
    for envs, steps in SHAPES:
        rows = ppo_rows(envs, steps)
        samplers = {
            "stock": SamplerWithoutReplacement(),
            "slices": TrajectorySampler(SLICE_LEN),
            "whole": TrajectorySampler(),
            "stock slices": SliceSampler(slice_len=SLICE_LEN, traj_key=IDS),
        }
        contenders, counts = {}, {}
        for name, sampler in samplers.items():
            storage = LazyTensorStorage(len(rows))
            buffer = TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=BATCH_SIZE)
            buffer.extend(rows)
            counts[name] = []
            contenders[name] = partial(draw, buffer, counts[name], name != "stock slices")
        seconds = median_seconds(contenders, rounds)
        stock, slices, whole, stock_slices = (
            seconds[name] / statistics.mean(counts[name]) for name in samplers
        )
        ratios = (slices / stock, whole / stock, stock_slices / slices)
        print_row(f"[{envs}, {steps}]", f"{stock * 1e6:.0f} µs", *(f"{r:.2f}" for r in ratios))


def draw(buffer: TensorDictReplayBuffer, counts: list[int], whole_pass: bool) -> None:
    """Draw a whole pass, so that its planning is shared among its minibatches."""
    counts.append(sum(1 for _ in (buffer if whole_pass else [buffer.sample()])))


def planning() -> None:
    print_header("rows", "environment after environment", "interleaved", "`randperm`")
    for rows in (10**4, 10**5, 10**6, 10**7):
        done = torch.rand(ENVS, rows // ENVS) < 0.01
        starts = done.roll(1, 1)
        starts[:, 0] = True
        # Numbered in the order in which they begin, as by a collector.
        ids = starts.T.flatten().cumsum(0).view(-1, ENVS).T.where(starts, 0).cummax(1).values
        data = TensorDict({IDS: ids, ("next", "done"): done.unsqueeze(-1)}, done.shape)
        plans = [
            partial(plan, TensorStorage(layout.reshape(-1)))
            for layout in (data, data.transpose(0, 1))
        ]
        cells = []
        for run in (*plans, partial(torch.randperm, rows)):
            times = []
            for _ in range(5):
                began = time.perf_counter()
                run()
                times.append(time.perf_counter() - began)
            cells.append(f"{statistics.median(times) / rows * 1e9:.0f} ns")
        print_row(f"{rows:,}", *cells)


def plan(storage: TensorStorage) -> None:
    TrajectorySampler(SLICE_LEN).sample(storage, BATCH_SIZE)


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    minibatches(start(__doc__, ["torch", "torchrl"], threads=1))
    print()
    planning()
