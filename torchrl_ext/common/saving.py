"""What features share to save their state: an interface, and TensorDicts as plain data."""

from collections.abc import Mapping
from typing import Generic, TypedDict, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

Progress = TypeVar("Progress")


class Resumable(Generic[Progress]):
    """Follows episodes, and can go on with them after a restart.

    ``ResumeHook`` finds these among a collector's parts and the interceptors on their ``step``, and
    saves each one's progress under the name of its class, which therefore cannot change.
    """

    def progress(self) -> Progress:
        """Return where the episodes stand, as numbers, arrays, tensors and containers of those."""
        raise NotImplementedError

    def go_on(self, progress: Progress) -> None:
        """Take up what :meth:`progress` gave, once the collector's own state is loaded."""
        raise NotImplementedError


class Rows(TypedDict):
    """A TensorDict in a form that loads with ``weights_only=True``."""

    source: dict
    batch_size: list[int]
    device: torch.device | None
    names: list[str]


def rows_state(rows: TensorDictBase) -> Rows:
    """Return a copy of ``rows`` to save. A view would be saved with all of its base."""
    source = rows.contiguous().clone().to_dict()
    return Rows(source=source, batch_size=[*rows.batch_size], device=rows.device, names=rows.names)


def rows_from(state: Rows) -> TensorDict:
    """Return the TensorDict that :func:`rows_state` was given."""
    return TensorDict(**state)


@torch.no_grad()
def fill(live: Mapping[str, object], saved: Mapping[str, object]) -> dict[str, object]:
    """Copy the tensors of a saved state into the live ones, so that shared memory stays shared.

    Returns:
        ``saved``, with the live tensor in place of each one that fitted into it.
    """
    filled = dict(saved)
    for key in saved.keys() & live.keys():
        old, new = live[key], saved[key]
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            filled[key] = fill(old, new)
        elif isinstance(old, Tensor) and isinstance(new, Tensor) and old.size() == new.size():
            filled[key] = old.copy_(new)
    return filled
