"""The share of a run that the ratio check, the target KL and the loop check take."""

import logging
import statistics
import time
import warnings
from functools import partial
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
from contenders import TASKS
from contenders.with_torchrl import build
from harness import print_header, print_row, start

from torchrl_ext import LogProbCheckHook, LoopCheckHook, TargetKLHook
from torchrl_ext.host.trainers import STAGES, insert_op, ops_at
from torchrl_ext.loop.edits import apply, in_place_of
from torchrl_ext.update.traced_update import TracedUpdate

ROLLOUTS = 16


def share(hook: Any, fast: bool) -> tuple[float, float]:
    """Return the milliseconds per rollout in a hook's ops, and their share of the run."""
    task = TASKS["ppo"]._replace(transitions=ROLLOUTS * 1024)
    trainer, own, in_updates = build("ppo", task, fast), 0.0, [0.0]
    hook.register(trainer)

    def timed(function: Any, owner: object, *args: Any) -> Any:
        nonlocal own
        began, before = time.perf_counter(), in_updates[0]
        try:
            return function(*args)
        finally:
            own += time.perf_counter() - began - (in_updates[0] - before)

    def compute(*args: Any, stock: Any = TracedUpdate.compute) -> Any:
        """The target KL has an update's gradients computed early, which is no further work."""
        began = time.perf_counter()
        try:
            return stock(*args)
        finally:
            in_updates[0] += time.perf_counter() - began

    def time_its_ops() -> None:
        trainer.collector.pre_collect_hook = None
        for op in ops_at(trainer, *STAGES):
            if getattr(getattr(op.function, "func", op.function), "__self__", None) is hook:
                undo = apply(
                    trainer, in_place_of(op, MethodType(partial(timed, op.function), hook))
                )
                insert_op(trainer, "shutdown", 0, undo.close)

    trainer.collector.pre_collect_hook = time_its_ops  # the hook is in place by then
    began = time.perf_counter()
    with patch.object(TracedUpdate, "compute", compute):
        trainer.train()
    return 1000 * own / ROLLOUTS, own / (time.perf_counter() - began)


def loop_check(name: str) -> tuple[int, float, float]:
    """Return the transitions until the verdict, the seconds that it adds, and its share after."""
    trainer, hook = build(name, TASKS[name], fast=True), LoopCheckHook("raise")
    hook.register(trainer)
    starts, ends, frames = [], [], []

    def before(batch: object) -> None:
        starts.append(time.perf_counter())

    def after(batch: object) -> None:
        ends.append(time.perf_counter())
        if not frames and "watched" in str(hook):
            frames.extend([trainer.collected_frames, len(ends)])

    def enclose_its_op() -> None:
        trainer.collector.pre_collect_hook = None
        insert_op(trainer, "post_steps_log", len(ops_at(trainer, "post_steps_log")) - 1, before)
        insert_op(trainer, "post_steps_log", None, after)

    trainer.collector.pre_collect_hook = enclose_its_op
    began = time.perf_counter()
    trainer.train()
    transitions, rollouts = frames
    later = sum(ends[rollouts:]) - sum(starts[rollouts:]) + time.perf_counter() - ends[-1]
    plain = build(name, TASKS[name]._replace(transitions=transitions), fast=True)
    judged, began = ends[rollouts - 1] - began, time.perf_counter()
    plain.train()
    return transitions, judged - (time.perf_counter() - began), later / (ends[-1] - ends[rollouts])


def main() -> None:
    rounds = start(__doc__, ["torch", "torchrl"], threads=1, rounds=3)
    torch.set_grad_enabled(True)
    warnings.simplefilter("ignore")
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    print_header("hook", "trainer", "per rollout", "share of the run")
    for make in (LogProbCheckHook, partial(TargetKLHook, 1e6)):
        for name, fast in (("stock", False), ("fast path", True)):
            turns = [share(make(), fast) for _ in range(rounds)]
            time_, part = map(statistics.median, zip(*turns, strict=True))
            print_row(f"`{type(make()).__name__}`", name, f"{time_:.1f} ms", f"{part:.1%}")
    print_header("task", "transitions until it has judged", "time added", "share from then on")
    for name in ("ppo", "dqn", "sac"):
        turns = [loop_check(name) for _ in range(rounds)]
        transitions, added, part = map(statistics.median, zip(*turns, strict=True))
        print_row(name.upper(), f"{transitions:,.0f}", f"{added:.1f} s", f"{part:.2%}")


if __name__ == "__main__":
    main()
