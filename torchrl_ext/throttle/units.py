"""The units that ``train_freq`` can have beside transitions.

To add one, give :data:`UNITS` an entry. The schedule, the counting, the saved state and ``explain``
need only know at which transitions one of the unit ends.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import BaseCollector

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.rollouts import DONE, path_of
from torchrl_ext.fixes.n_step_termination import STEPS
from torchrl_ext.host.processes import worker_attributes

TRANSITIONS = "transitions"


class Unit(NamedTuple):
    """Something that ends at certain transitions, which only the collected data can show."""

    words: str
    """What messages call it, in the plural."""
    mark_ends: Callable[[TensorDictBase], Tensor]
    """Takes a rollout, and returns a mask of its batch size: the rows at which one ends."""
    check: Callable[[BaseCollector], None]
    """Raises a ``Refusal`` for a collector whose rollouts would be miscounted."""


def _mark_episode_ends(rollout: TensorDictBase) -> Tensor:
    """Go by the flag of the whole environment or, as a collector does, of any of its agents."""
    keys = [DONE] if rollout.get(DONE, None) is not None else _agents_done_keys(rollout)
    flags = [rollout.get(key).reshape(*rollout.batch_size, -1) for key in keys]
    ends = torch.cat(flags, -1).any(-1)
    steps = rollout.get(STEPS, None)
    if steps is None:
        return ends
    # MultiStep can copy a flag to the rows whose windows end there. The last step's window is 1.
    return ends & (steps.reshape(*rollout.batch_size, -1) == 1).any(-1)


def _agents_done_keys(rollout: TensorDictBase) -> list[tuple[str, ...]]:
    paths = map(path_of, rollout.keys(True, True))
    keys = [path for path in paths if (path[0], path[-1]) == DONE]
    if not keys:
        raise Refusal(
            f"the rollout has no {DONE}, and no such flag in a group of agents",
            so="unit='episodes' cannot see where episodes end",
            fix="Have the collector's postproc keep that flag.",
        )
    return keys


def _check_done_ends_episodes(collector: BaseCollector) -> None:
    marks_rollouts = any(worker_attributes(collector, "set_truncated", False))
    if marks_rollouts and not all(worker_attributes(collector, "reset_at_each_iter", False)):
        raise Refusal(
            "with set_truncated=True the collector marks each rollout's last step as done, "
            "although its episode goes on",
            so="unit='episodes' would count rollouts as episodes",
            fix="Build the collector with set_truncated=False.",
        )


UNITS = {"episodes": Unit("finished episodes", _mark_episode_ends, _check_done_ends_episodes)}
