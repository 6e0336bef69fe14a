"""A value hook's estimate, against TorchRL's GAE and against one bare pass of a 64x64 critic.

The hook's figure is for the whole op that a trainer calls on a new rollout: it runs FastGAE on a
copy, checks the results, works out their logs and writes them back. Each rival is the faster of its
variants: GAE with the loop or the vectorised recursion, and the bare network in one call or in
chunks.
"""

import os
import tracemalloc
from collections.abc import Callable
from itertools import accumulate, product

import torch
from harness import (
    GAMMA,
    LMBDA,
    OBSERVATION_SIZE,
    SHAPES,
    make_rollout,
    median_seconds,
    print_header,
    print_row,
    start,
)
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives.value import GAE

from torchrl_ext import FastGAE
from torchrl_ext.loop.estimators import EstimatorSource
from torchrl_ext.value.rollout_advantages import RolloutAdvantages


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that torch holds at once during a call, plus the most that Python and NumPy do."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    tracemalloc.start()
    run()
    outside_torch = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return max(accumulate(event.nbytes() for event in events)) + outside_torch


def in_a_hook(gae: GAE) -> Callable[[TensorDictBase], TensorDictBase]:
    """Return what a ``RolloutValueHook`` that has adopted ``gae`` does with each rollout."""
    source = EstimatorSource(gae, gae.tensor_keys)
    op = RolloutAdvantages(source, nn.Module(), "rollout", normalize_once=False, is_flat=True)

    def run(rollout: TensorDictBase) -> TensorDictBase:
        op.new_rollout()
        return op(rollout)

    return run


def compare(shape: tuple[int, int], rounds: int) -> None:
    network = nn.Sequential(
        nn.Linear(OBSERVATION_SIZE, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )
    critic = TensorDictModule(network, ["observation"], ["state_value"])
    settings = {"gamma": GAMMA, "lmbda": LMBDA, "value_network": critic}
    rollout = make_rollout(*shape, truncations=True)
    rows = rollout["observation"].flatten(0, 1)

    estimators = {"ours": in_a_hook(GAE(**settings)), "alone": FastGAE(**settings)}
    for shifted, vectorized in product((False, True), repeat=2):
        name = f"{'shifted' if shifted else 'stock'} {'vectorised' if vectorized else 'loop'}"
        estimators[name] = GAE(**settings, shifted=shifted, vectorized=vectorized)
    runs = {name: lambda gae=gae: gae(rollout.copy()) for name, gae in estimators.items()}
    ours, stock = (runs[name]()["advantage"] for name in ("ours", "stock loop"))
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
    memory = {name: peak_bytes(run) for name, run in runs.items()}
    runs["bare"] = lambda: network(rows)
    runs["bare in chunks"] = lambda: [network(chunk) for chunk in rows.split(4096)]
    seconds = median_seconds(runs, rounds)

    def best(figures: dict[str, float], *prefixes: str) -> float:
        return min(figure for name, figure in figures.items() if name.startswith(prefixes))

    print_row(
        str(list(shape)),
        f"{seconds['ours'] * 1e3:.2f} ms",
        f"{best(seconds, 'stock') / seconds['ours']:.1f}x",
        f"{best(seconds, 'shifted') / seconds['ours']:.1f}x",
        f"{seconds['ours'] / best(seconds, 'bare'):.2f}",
        f"{seconds['alone'] / best(seconds, 'bare'):.2f}",
        f"{memory['ours'] / best(memory, 'stock', 'shifted'):.2f}",
    )


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces every start
    rounds = start(__doc__, ["torch", "torchrl"], threads=1)
    print_header(
        "envs, steps",
        "in a hook",
        "faster than `GAE`",
        "faster than `shifted=True`",
        "time / bare critic pass",
        "the same for `FastGAE` alone",
        "peak memory / leanest stock",
    )
    for shape in SHAPES:
        compare(shape, rounds)


if __name__ == "__main__":
    main()
