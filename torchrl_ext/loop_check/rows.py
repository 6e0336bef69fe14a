"""A compact table of transitions, which knows which row follows which.

The record keeps rollouts and minibatches in this form, so that experiments need not care about
batch dimensions, devices, padding or the size of an image. A key is always a tuple of strings.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, reduce

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.common.rollouts import DONE, TRAJ_IDS, Key, path_of, real_rows
from torchrl_ext.ratio.rows import fingerprint_rows, spread_features

TERMINATED = ("next", "terminated")
N_STEPS = ("steps_to_next_obs",)
"""Where TorchRL's n-step transforms write how many steps a row spans."""
MASKS = (
    "mask",
    "alive",
    "valid",
    "active",
    "agent_mask",
    "alive_mask",
    "active_mask",
    "valid_mask",
)
"""The usual names of a mask that marks padding or absent agents."""
MISSING, AMBIGUOUS = -1, -2
"""What stands for the index of a row that has no match, or several."""

# The table's own columns: a row's environment (its index in all but the last batch dimension), its
# step in the rollout, and the fraction of the rollout's rows that stand before it.
_ENV, _STEP, _POSITION = ("", "env"), ("", "step"), ("", "position")
_PART_OFFSET = 2**32  # more than any rollout's environments or steps


def as_matrix(tensor: Tensor, rows: int) -> Tensor:
    """Copy to the CPU as ``[rows, features]``. Of many features, evenly spread ones are kept."""
    return spread_features(tensor, rows).to("cpu", copy=True)


def tensors_by_key(data: TensorDictBase) -> dict[Key, Tensor]:
    """Return the plain, non-empty tensors of ``data``, at any depth."""
    return {
        path_of(key): value
        for key, value in data.items(True, True)
        if isinstance(value, Tensor) and value.numel() and not value.is_nested
    }


def named(tensors: Mapping[Key, Tensor], *names: str) -> dict[Key, Tensor]:
    """Select the tensors whose key ends in one of ``names``, in any group of agents."""
    return {key: tensor for key, tensor in tensors.items() if key[-1] in names}


def before_step(tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Select the tensors that are not under "next"."""
    return {key: tensor for key, tensor in tensors.items() if key[0] != "next"}


def after_step(tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Select the tensors under "next"."""
    return {key: tensor for key, tensor in tensors.items() if key[0] == "next"}


def next_keys(keys: Iterable[Key]) -> list[Key]:
    """Return each key's counterpart under "next"."""
    return [("next", *key) for key in keys]


def same(first: Tensor, second: Tensor) -> Tensor:
    """Mark the rows of two ``[rows, features]`` tensors that are equal, to within rounding."""
    return torch.isclose(first.double(), second.double(), 1e-5, 1e-6, equal_nan=True).all(-1)


def near(first: Tensor, second: Tensor) -> Tensor:
    """Mark the elements that are equal but for the rounding of a network at another batch size."""
    return torch.isclose(first.cpu().double(), second.cpu().double(), 1e-4, 1e-5)


def fraction(marked: Tensor) -> float:
    """Return the fraction of a mask that is set. For an empty one it is NaN: no test passes."""
    return float(marked.double().mean())


def count_of(marked: Tensor, what: str) -> str:
    """Describe a mask as "3 of 40 <what>"."""
    return f"{int(marked.sum()):,} of {marked.numel():,} {what}"


class RowTable(dict[Key, Tensor]):
    """Transitions without padding, as a ``[rows, features]`` tensor on the CPU for each key.

    An environment's rows stand in time order. Properties that mark rows return ``[rows]`` masks.
    """

    @classmethod
    def of(cls, data: TensorDictBase) -> "RowTable":
        """Copy a batch, whose time dimension is the one named "time", or else the last."""
        if "time" in data.names[:-1]:
            data = data.transpose(data.names.index("time"), -1)
        count, steps = data.batch_size.numel(), data.batch_size[-1]
        rows = cls({key: as_matrix(tensor, count) for key, tensor in tensors_by_key(data).items()})
        rows[_ENV] = torch.arange(count)[:, None] // steps
        rows[_STEP] = torch.arange(count)[:, None] % steps
        if (real := real_rows(data)) is not None:
            rows = rows.take(real.flatten().cpu())
        rows[_POSITION] = torch.arange(rows.count)[:, None] / rows.count
        return rows

    @classmethod
    def joined(cls, parts: Sequence["RowTable"]) -> "RowTable":
        """Put one or more tables end to end, with the keys that all of them have."""
        shared = reduce(cls.shared_with, parts)
        rows = cls({key: torch.cat([part[key] for part in parts]) for key in shared})
        # Number the parts apart, so that no environment seems to go on into the next one.
        counts = torch.tensor([part.count for part in parts])
        offsets = _PART_OFFSET * torch.repeat_interleave(counts)[:, None]
        rows[_ENV] += offsets
        rows[_STEP] += offsets
        return rows

    def take(self, index: Tensor) -> "RowTable":
        """Select rows, by a mask or by their indices."""
        return RowTable({key: tensor[index] for key, tensor in self.items()})

    def shared_with(self, other: "RowTable") -> "RowTable":
        """Select the keys that ``other`` has too, with as many features."""
        shared = {
            key: tensor
            for key, tensor in self.items()
            if key in other and other[key].shape[1] == tensor.shape[1]
        }
        return RowTable(shared)

    def columns(self, keys: Iterable[Key]) -> Tensor:
        """Return the features of ``keys`` side by side, as ``[rows, features]`` in float64."""
        return torch.cat([self[key].double() for key in keys], 1)

    def find(self, other: "RowTable", keys: Sequence[Key]) -> Tensor:
        """Look up each row of ``other`` in this table, by the exact values under ``keys``.

        Returns:
            For each row of ``other``, its index here, or else ``MISSING`` or ``AMBIGUOUS``.
        """
        both = np.concatenate([self.fingerprints(keys), other.fingerprints(keys)])
        _, first_rows, groups = np.unique(both, return_index=True, return_inverse=True)
        ours, theirs = groups[: self.count], groups[self.count :]
        matches = np.bincount(ours, minlength=len(first_rows))[theirs]
        indices = first_rows[theirs]
        indices[matches == 0] = MISSING
        indices[matches > 1] = AMBIGUOUS
        return torch.from_numpy(indices)

    def contains(self, other: "RowTable", keys: Sequence[Key]) -> Tensor:
        """Mark the rows of ``other`` that have at least one match here under ``keys``."""
        return self.find(other, keys) != MISSING

    def are_distinct(self, keys: Sequence[Key]) -> bool:
        """Whether nearly all rows can be told apart by ``keys``, unlike a grid world's."""
        return len(np.unique(self.fingerprints(keys))) > 0.95 * self.count

    def fingerprints(self, keys: Sequence[Key]) -> np.ndarray:
        """Return a hash of each row's values under ``keys``, as ``[rows]``."""
        return fingerprint_rows([self[key] for key in keys], self.count)

    @property
    def count(self) -> int:
        """The number of rows."""
        return len(self[_ENV])

    @property
    def is_n_step(self) -> bool:
        """Whether an n-step transform has summed the rewards."""
        return N_STEPS in self or ("nonterminal",) in self

    @property
    def position_in_rollout(self) -> Tensor:
        """For each row, the fraction of its rollout's rows that stand before it."""
        return self[_POSITION][:, 0]

    @cached_property
    def done(self) -> Tensor:
        """Mark the rows that end an episode, for all agents."""
        return self.get(DONE, torch.zeros(self.count, 1)).bool().all(-1)

    @cached_property
    def terminated(self) -> Tensor:
        """Mark the terminal rows. Without that flag, TorchRL takes every done row for one."""
        return self.get(TERMINATED, self.done[:, None]).bool().all(-1)

    @cached_property
    def has_neighbour(self) -> Tensor:
        """Mark the rows that are followed by one of the same environment and rollout."""
        env = self[_ENV][:, 0]
        return torch.cat([env[1:] == env[:-1], torch.tensor([False])])

    @property
    def before_reset(self) -> Tensor:
        """Mark the rows that end an episode, and are followed by the next one's first row."""
        return self.done & self.has_neighbour

    @property
    def first_step(self) -> Tensor:
        """Mark each environment's first row in the first rollout."""
        return self[_STEP][:, 0] == 0

    @cached_property
    def after_any_end(self) -> Tensor:
        """Mark the rows of the step after one at which any environment's episode ended."""
        steps = self[_STEP][:, 0]
        return torch.isin(steps - 1, steps[self.done])

    @cached_property
    def successor(self) -> Tensor:
        """For each row, the index of the next row of its episode, or ``MISSING``."""
        trajectories = self.get(TRAJ_IDS, self[_ENV])[:, 0]
        order = trajectories.argsort(stable=True)
        earlier, later = order[:-1], order[1:]
        goes_on = trajectories[earlier] == trajectories[later]
        successors = torch.full((self.count,), MISSING)
        successors[earlier[goes_on]] = later[goes_on]
        return successors.masked_fill(self.done, MISSING)

    @cached_property
    def episode_step(self) -> Tensor:
        """For each row, its number within its episode, from 1."""
        steps = [1] * self.count
        for index, successor in enumerate(self.successor.tolist()):
            if successor != MISSING:
                steps[successor] = steps[index] + 1
        return torch.tensor(steps)
