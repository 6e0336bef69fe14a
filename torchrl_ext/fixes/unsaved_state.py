"""Save the state that outlasts an episode, and that TorchRL leaves out of a checkpoint.

TorchRL's fault: a collector saves only the outermost transforms of its environment, and a buffer
only the rows that it has stored. So a resumed run loses the statistics of Gymnasium's running
normalisers and of inner transforms, and the transitions that an n-step transform is holding back.

:mod:`~torchrl_ext.fixes.checkpoint_guard` puts this state into each checkpoint.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias, TypedDict, TypeVar

import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torchrl.collectors import Collector
from torchrl.data import ReplayBuffer
from torchrl.envs import TransformedEnv

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.numbers import check_format
from torchrl_ext.common.saving import Rows, fill, rows_from, rows_state
from torchrl_ext.fixes.n_step_breaks import truncate_held_back
from torchrl_ext.host.buffers import held_back_rows, hold_back
from torchrl_ext.host.collectors import LocalCollector
from torchrl_ext.host.processes import ask_ray_buffer
from torchrl_ext.host.workers import deal_to_processes, in_each_process
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.n_step import n_steps_of
from torchrl_ext.loop.replay import is_remote

FIX = "Checkpoints also hold running normalisers, and what n-step transforms hold back."

FORMAT_VERSION = 3  # checkpoints of formats 1 and 2 have none of this

Result = TypeVar("Result")
Normalizer: TypeAlias = RunningMeanStd | TransformedEnv
Statistics = list[tuple[str, Mapping[str, object]]]
"""The name and the state of each normaliser in one process."""


class UnsavedState(TypedDict):
    """Plain data and tensors, which load with ``weights_only=True``."""

    format_version: int
    normalizers: list[Statistics]
    """For each process of the collector."""
    held_back: list[Rows | None]
    """For each n-step transform of the buffer."""


def gather(facts: Facts) -> UnsavedState:
    """Read the state from the buffer, and from the environments in every process."""
    return UnsavedState(
        format_version=FORMAT_VERSION,
        normalizers=in_each_process(_collector_to_save(facts), _statistics),
        held_back=_on_the_buffer(facts, _held_back),
    )


def check(facts: Facts, state: UnsavedState) -> None:
    """Raise unless the environments have the normalisers that ``state`` was gathered from."""
    check_format(state, "the trainer", FORMAT_VERSION)
    was = _names(state["normalizers"])
    now = _names(in_each_process(_collector_to_save(facts), _statistics))
    if was != now:
        raise Refusal(
            f"the run was saved with the normalisers {was}, and its environments now have {now}",
            so="the policy would see another scale than it was trained on",
            fix="Set the environments back as they were, or start a new run in another folder.",
        )


def restore(facts: Facts, state: UnsavedState) -> None:
    """Restore what :func:`gather` gave, once the collector and the buffer are loaded."""
    if any(state["normalizers"]):  # without any, the number of workers may have changed
        deal_to_processes(_collector_to_save(facts), _load_statistics, state["normalizers"])
    _on_the_buffer(facts, partial(_load_held_back, state["held_back"]))


def start_new_episodes(facts: Facts) -> None:
    """End the episodes of a checkpoint as a truncation does, and reset the environments.

    Without the reset, the first observation would be from before the statistics were loaded, and
    a stack of frames would hold some of the old episode's.
    """
    _on_the_buffer(facts, _truncate_held_back)
    in_each_process(_idle_collector(facts), _reset_collector)


def _idle_collector(facts: Facts) -> object:
    """Without a throttle, asynchronous collection never stands still, and is left alone."""
    return None if facts.trainer.async_collection else facts.collector


def _collector_to_save(facts: Facts) -> object:
    """A ``VectorCollector`` saves its normalisers itself."""
    return None if isinstance(facts.collector, LocalCollector) else _idle_collector(facts)


def _reset_collector(parts: Sequence[object]) -> None:
    if isinstance(parts[0], (Collector, LocalCollector)):  # and not the worker of an environment
        parts[0].reset()


def _normalizers(parts: Sequence[object]) -> list[tuple[str, Normalizer]]:
    """Gymnasium's running statistics, and the transforms beneath those that a collector saves."""
    outermost = vars(parts[0]).get("env")
    found: list[tuple[str, Normalizer]] = []
    for part in parts:
        for name, value in vars(part).items():
            if isinstance(value, RunningMeanStd):
                found.append((name, value))
        if isinstance(part, TransformedEnv) and part is not outermost and part.state_dict():
            found.append(("transform", part))
    return found


def _names(by_process: list[Statistics]) -> list[str]:
    return [name for statistics in by_process for name, _ in statistics]


def _statistics(parts: Sequence[object]) -> Statistics:
    return [(name, _state_of(normalizer)) for name, normalizer in _normalizers(parts)]


def _state_of(normalizer: Normalizer) -> Mapping[str, object]:
    if not isinstance(normalizer, RunningMeanStd):
        return normalizer.state_dict()
    return {
        "mean": torch.tensor(normalizer.mean),
        "var": torch.tensor(normalizer.var),
        "count": float(normalizer.count),
    }


def _load_statistics(parts: Sequence[object], saved: Statistics) -> None:
    for (_, normalizer), (_, state) in zip(_normalizers(parts), saved, strict=True):
        if isinstance(normalizer, RunningMeanStd):
            vars(normalizer).update(
                mean=torch.as_tensor(state["mean"]).numpy().copy(),
                var=torch.as_tensor(state["var"]).numpy().copy(),
                count=state["count"],
            )
        else:  # in place, since workers may share one set of statistics
            normalizer.load_state_dict(fill(normalizer.state_dict(), state))


def _on_the_buffer(facts: Facts, function: Callable[[ReplayBuffer], list[Result]]) -> list[Result]:
    """Call ``function`` on the buffer, in the process that holds it."""
    if is_remote(facts.buffer):
        return ask_ray_buffer(facts.buffer, function)
    return function(facts.buffer) if isinstance(facts.buffer, ReplayBuffer) else []


def _held_back(buffer: ReplayBuffer) -> list[Rows | None]:
    held = map(held_back_rows, n_steps_of(buffer))
    return [None if rows is None else rows_state(rows) for rows in held]


def _load_held_back(saved: list[Rows | None], buffer: ReplayBuffer) -> list[None]:
    for n_step, state in zip(n_steps_of(buffer), saved, strict=False):
        hold_back(n_step, None if state is None else rows_from(state))
    return []


def _truncate_held_back(buffer: ReplayBuffer) -> list[None]:
    truncate_held_back(n_steps_of(buffer), torch.tensor(True))
    return []
