"""Whole training runs in Stable-Baselines3, SBX, Tianshou, stock TorchRL and this package.

Each run has a process of its own, with one thread.
"""

import argparse
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from functools import partial

from contenders import TASKS

CONTENDERS = {
    "Stable-Baselines3": "with_baselines",
    "SBX": "with_sbx",
    "SBX, once compiled": "with_sbx",
    "Tianshou": "with_tianshou",
    "stock TorchRL": "with_torchrl",
    "torchrl_ext": "with_torchrl",
}
TORCH_ALONE = ["Stable-Baselines3", "stock TorchRL", "torchrl_ext"]
# The others are far behind, so one round is enough for them.
IN_EVERY_ROUND = ["Stable-Baselines3", "SBX, once compiled", "torchrl_ext"]
STARTED = time.perf_counter()
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
ONE_THREAD["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"


def time_after_kernels(device: str) -> float:
    """By the wall clock, since a process that waits for a GPU may use no CPU time."""
    importlib.import_module("torch").ones(1, device=device).item()
    return time.perf_counter() - STARTED


def run_here(contender: str, name: str, length: int, device: str) -> None:
    """Train on the task ``name``, ``length`` times as long as usual, and print what it took."""
    task = TASKS[name]._replace(transitions=length * TASKS[name].transitions, device=device)
    module = importlib.import_module(f"contenders.{CONTENDERS[contender]}")
    if contender == "SBX, once compiled":
        run = module.once_compiled(name, task)
    else:
        options = {"fast": False} if contender == "stock TorchRL" else {}
        run = partial(module.run, name, task, **options)
    importlib.import_module("torch._dynamo")  # or the first optimizer of each would
    clock = time.process_time if device == "cpu" else partial(time_after_kernels, device)
    began = clock()
    updates = run()
    if updates != length * task.updates:
        raise RuntimeError(f"{contender} made {updates} updates, not {length * task.updates}")
    ended, peak = clock(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    print(json.dumps({"run": ended - began, "process": ended, "memory": megabytes}))


def measure(contender: str, name: str, length: int = 1, device: str = "cpu") -> dict[str, float]:
    """Have a new process do ``run_here``, and return its figures."""
    run = [contender, name, str(length)]
    command = [sys.executable, __file__, "--device", device, "--child", *run]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | ONE_THREAD)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def spread(values: list[float]) -> str:
    median = f"{statistics.median(values):.2f}"
    low, high = min(values), max(values)
    return median if low == high else f"{median} ({low:.2f} to {high:.2f})"


def compare(name: str, rounds: int, contenders: list[str], device: str) -> None:
    """Print a row for each contender. A ratio is to Stable-Baselines3 in the same round."""
    results: dict[str, list[dict[str, float]]] = {contender: [] for contender in contenders}
    for number in range(rounds):
        for contender in contenders:
            if number == 0 or contender in IN_EVERY_ROUND:
                results[contender].append(measure(contender, name, 1, device))

    for contender, runs in results.items():
        pairs = list(zip(results["Stable-Baselines3"], runs, strict=False))
        speed = statistics.median(TASKS[name].transitions / run["run"] for run in runs)
        ratio = spread([theirs["run"] / own["run"] for theirs, own in pairs])
        with_imports = statistics.median(
            theirs["process"] / own["process"] for theirs, own in pairs
        )
        memory = statistics.median(run["memory"] for run in runs)
        of_the_process = f"{with_imports:.2f} | {memory:.0f} MB"
        if contender == "SBX, once compiled":  # its process has compiled as well
            of_the_process = " | "
        row = f"| {name.upper()} | {contender} | {speed:,.0f} | {ratio} | {of_the_process} |"
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, help="3 on the CPU, and 1 on a GPU")
    parser.add_argument("--device", default="cpu", help="where the networks run")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=["ppo", "dqn", "sac"])
    parser.add_argument("--long", action="store_true", help="only memory, over 10 times the run")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        run_here(*args.child[:2], int(args.child[2]), args.device)
    elif args.long:
        for name in args.tasks:
            short, long = (measure("torchrl_ext", name, length)["memory"] for length in (1, 10))
            print(f"{name.upper()}: {short:.0f} MB, and {long:.0f} MB over 10 times the run")
    else:
        print("| task | library | transitions/s | speed / SB3 | with imports | peak memory |")
        print("| --- " * 6 + "|")
        on_cpu = args.device == "cpu"
        for name in args.tasks:
            contenders = list(CONTENDERS) if on_cpu and name != "pixels" else TORCH_ALONE
            compare(name, args.rounds or (3 if on_cpu else 1), contenders, args.device)


if __name__ == "__main__":
    main()
