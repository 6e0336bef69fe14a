"""Read the boundaries of trajectories from a storage, and mark those of segments in a minibatch.

These are the two places where ``TrajectorySampler`` touches TensorDicts.
"""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase, lazy_stack
from torch import Tensor
from torchrl.data import Storage

from torchrl_ext.common.rollouts import DONE, MASK, TRAJ_IDS, path_of
from torchrl_ext.sampling.pieces import BoundaryFlags

_FLAGS = {"done", "terminated", "truncated"}

Path = tuple[str, ...]


def read_boundaries(
    storage: Storage, traj_key: NestedKey | None, end_key: NestedKey
) -> BoundaryFlags:
    """Read what the stored rows say about where their trajectories start and end.

    Args:
        storage: One that holds a step in each row.
        traj_key: The trajectory ids. If the default is missing, jumps in the observations take its
            place. None means the flags alone.
        end_key: The done flag. If the default is missing, the flags of agent groups take its place.

    Raises:
        KeyError: If a key other than a default is missing, or nothing shows the boundaries.
    """
    data = _contents(storage)
    shape = (data.batch_size[0], data.batch_size[1:].numel(), -1)

    def per_row(flag: Tensor) -> np.ndarray:
        """A flag holds for a row if it holds for all of the row's agents."""
        per_agent = flag.numpy(force=True).reshape(shape).astype(bool, copy=False)
        return per_agent[..., 0] if per_agent.shape[-1] == 1 else np.asarray(per_agent.all(-1))

    def read(key: NestedKey) -> np.ndarray | None:
        flag = data.get(key, None)
        return None if flag is None else per_row(flag)

    _require(data, "traj_key", traj_key, TRAJ_IDS)
    _require(data, "end_key", end_key, DONE)
    ids = None if traj_key is None else data.get(traj_key, None)
    ends, starts, real = read(end_key), read("is_init"), read(MASK)
    if ends is None:
        groups = [per_row(_done(group)) for _, group in _flag_groups(data)]
        if not groups and ids is None and starts is None:
            raise KeyError(
                f"nothing in the buffer says where trajectories end. Store {TRAJ_IDS} or {DONE}, "
                "or name your own entry with the sampler's traj_key or end_key."
            )
        ends = np.all(np.array(groups), 0) if groups else np.zeros(shape[:2], bool)
    if ids is not None:
        return BoundaryFlags(ends, ids.numpy(force=True).reshape(shape)[..., 0], starts, real)
    if traj_key is not None:
        ends = _with_jumps(data, ends, real)
    return BoundaryFlags(ends, None, starts, real)


def _require(data: TensorDictBase, name: str, key: NestedKey | None, default: NestedKey) -> None:
    if key is not None and key != default and data.get(key, None) is None:
        raise KeyError(f"the buffer has no {key!r}, the sampler's {name}. Store it.")


def _contents(storage: Storage) -> TensorDictBase:
    """All the stored rows, as one TensorDict."""
    data = storage.get(slice(None))
    first, row_dims = (data[0], 0) if isinstance(data, list) else (data, storage.ndim)
    if not isinstance(first, TensorDictBase):
        raise TypeError(f"TrajectorySampler needs stored TensorDicts, not {type(first).__name__}.")
    if first.batch_dims > row_dims:
        raise ValueError(
            "each row of the buffer holds several steps, so TrajectorySampler cannot pick them. "
            "Store rollout.reshape(-1), or give a tensor storage the rollout's ndim."
        )
    return lazy_stack(data) if isinstance(data, list) else data


def _with_jumps(data: TensorDictBase, ends: np.ndarray, real: np.ndarray | None) -> np.ndarray:
    """Without ids, only the observations show where one environment's steps follow another's."""
    jumps = np.zeros_like(ends)
    for key in data.keys(True, True):
        path = path_of(key)
        if (path[0], path[-1]) == ("next", "observation") and path[1:] in data.keys(True):
            observed, following = data.get(path[1:]), data.get(path)
            # The storage is a ring, so the first slot follows the last.
            differs = torch.cat([following[:-1] != observed[1:], following[-1:] != observed[:1]])
            jumps |= differs.reshape(*ends.shape, -1).any(-1).numpy(force=True)
    goes_on = ~ends if real is None else ~ends & real
    # One jump in each column is certain: that from its newest step to its oldest.
    columns = ends.shape[1]
    broken_links, links = (jumps & goes_on).sum() - columns, max(goes_on.sum() - columns, 0)
    if broken_links > links / 2:
        raise KeyError(
            "most stored steps are not followed by their next observation, so the rows are "
            f"interleaved or shuffled, and the sampler needs {TRAJ_IDS} to sort them. Store it, or "
            "name your own with traj_key. To go by the done flags alone, pass traj_key=None."
        )
    return ends | jumps


def _groups(data: object, path: Path) -> Iterator[tuple[Path, TensorDictBase]]:
    """Yield ``data`` and every TensorDict within it, each with its key."""
    if isinstance(data, TensorDictBase):
        yield path, data
        for key, entry in data.items():
            if type(entry) is not Tensor:
                yield from _groups(entry, (*path, key))


def _flag_groups(data: TensorDictBase) -> list[tuple[Path, TensorDictBase]]:
    """The TensorDicts under ``"next"`` that have done flags: the root, and groups of agents."""
    groups = _groups(data.get("next", None), ("next",))
    return [(path, group) for path, group in groups if not _FLAGS.isdisjoint(group.keys())]


def _done(group: TensorDictBase) -> Tensor:
    done = group.get("done", None)
    if done is not None:
        return done
    flags = [group.get(name) for name in ("terminated", "truncated") if name in group]
    return flags[0].logical_or(flags[-1])


class Marks(NamedTuple):
    """The keys of a minibatch's flags, kept since looking for them each time would be slow.

    Pickled samplers hold this name.
    """

    firsts: list[NestedKey]
    """Those to set at the first step of a segment."""
    lasts: list[NestedKey]
    """Those to set at its last step."""
    complete: bool
    """Whether the storage has all of them, so that none need be added to a minibatch."""


def find_marks(sample: TensorDictBase, end_key: NestedKey) -> Marks:
    """Return the keys of the flags to set in ``sample``, and add to it those that it lacks."""
    groups = _flag_groups(sample)
    complete = bool(groups) and all(set(group.keys()) >= _FLAGS for _, group in groups)
    if not groups:
        end = sample.get(end_key, torch.zeros(len(sample), 1, dtype=torch.bool))
        groups = [(("next",), sample.set(DONE, end.clone()).get("next"))]
    for _, group in groups:
        done = cast(Tensor, group.setdefault("done", _done(group)))
        truncated = cast(Tensor, group.setdefault("truncated", torch.zeros_like(done)))
        # Without this entry TorchRL takes every done step for terminated, and would not bootstrap.
        group.setdefault("terminated", done.bool() & ~truncated.bool())
    firsts: list[NestedKey] = [
        (*path, "is_init")
        for path, group in _groups(sample, ())
        if group.get("is_init", None) is not None  # also under "next", which a target reads
    ]
    lasts: list[NestedKey] = [(*path, name) for path, _ in groups for name in ("done", "truncated")]
    return Marks(firsts, lasts if end_key == DONE else [*lasts, end_key], complete)


def set_flags(sample: TensorDictBase, keys: list[NestedKey], rows: np.ndarray) -> None:
    """Set the flags under ``keys`` at ``rows``, in place. So ``sample`` must not be a view."""
    for key in keys:
        flag = sample.get(key)
        if flag.is_cpu and flag.dtype is torch.bool:
            flag.numpy()[rows] = True  # several times as quick as torch's indexing
        else:
            flag[torch.from_numpy(rows)] = True
