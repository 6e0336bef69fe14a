"""Read the settings of a trainer's collector, of whichever kind it is."""

from __future__ import annotations

from typing import Any

from torchrl.envs import EnvBase


def env_of(collector: Any) -> Any:
    """Its TorchRL environment, if it runs one in this process."""
    env = getattr(collector, "env", None)
    return env if isinstance(env, EnvBase) else None


def owned_buffer(collector: Any) -> Any:
    """The replay buffer that it fills itself, or None."""
    return getattr(collector, "replay_buffer", None)


def random_frames(collector: Any) -> int:
    return max(0, collector.init_random_frames)


def requested_rows(collector: Any) -> int:
    """The ``frames_per_batch`` that it was built with, or 0."""
    if hasattr(collector, "remote_collectors"):
        return collector.frames_per_batch
    return getattr(collector, "requested_frames_per_batch", 0)


def rollout_size(collector: Any) -> int | None:
    """The transitions in each rollout that it yields, if that is fixed."""
    fixed = not getattr(collector, "trajs_per_batch", None)
    return (requested_rows(collector) or None) if fixed else None
