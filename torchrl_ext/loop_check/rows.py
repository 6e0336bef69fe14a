"""A compact record of transitions, and of which one follows which."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, reduce

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.common.rollouts import DONE, TRAJ_IDS, Key, path_of, real_rows

TERMINATED = ("next", "terminated")
STEPS = ("steps_to_next_obs",)
_MAX_FEATURES = 256
MASKS = (
    *("mask", "alive", "valid", "active"),
    *("agent_mask", "alive_mask", "active_mask", "valid_mask"),
)
"""The usual names of a mask that marks padding or absent agents."""
_LINE, _STEP, _PLACE = ("", "line"), ("", "step"), ("", "place")


def flat(entry: Tensor, rows: int) -> Tensor:
    """As ``[rows, features]`` on the CPU. Of a large entry, evenly spread features are kept."""
    entry = entry.detach().reshape(rows, -1)
    return entry[:, :: entry.shape[1] // (_MAX_FEATURES + 1) + 1].to("cpu", copy=True)


def leaves(data: TensorDictBase) -> dict[Key, Tensor]:
    found = data.items(True, True)
    return {
        path_of(k): x for k, x in found if isinstance(x, Tensor) and x.numel() and not x.is_nested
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


def same(first: Tensor, second: Tensor) -> Tensor:
    """Mark the rows that are equal, to within rounding."""
    return torch.isclose(first.double(), second.double(), 1e-5, 1e-6, equal_nan=True).all(-1)


class Rows(dict[Key, Tensor]):
    """Entries by their key, without padding. An environment's rows stand in time order."""

    @classmethod
    def of(cls, data: TensorDictBase) -> "Rows":
        if "time" in data.names[:-1]:
            data = data.transpose(data.names.index("time"), -1)
        count, real = data.batch_size.numel(), real_rows(data)
        rows = {key: flat(entry, count) for key, entry in leaves(data).items()}
        rows[_LINE] = torch.arange(count)[:, None] // data.batch_size[-1]
        rows[_STEP] = torch.arange(count)[:, None] % data.batch_size[-1]
        if real is not None:
            rows = {key: tensor[real.flatten().cpu()] for key, tensor in rows.items()}
        rows[_PLACE] = torch.arange(len(rows[_LINE]))[:, None] / len(rows[_LINE])
        return cls(rows)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """Put one or more parts end to end, with the entries that all of them have."""
        shared = reduce(cls.alike, parts)
        rows = cls({key: torch.cat([part[key] for part in parts]) for key in shared})
        for key in (_LINE, _STEP):  # numbered apart, so that none goes on into the next part
            rows[key] = torch.cat([part[key] + 2**32 * n for n, part in enumerate(parts)])
        return rows

    def alike(self, other: "Rows") -> "Rows":
        """Select the entries that ``other`` has too, with as many features."""
        shared = {
            key: tensor
            for key, tensor in self.items()
            if key in other and other[key].shape[1] == tensor.shape[1]
        }
        return Rows(shared)

    @property
    def count(self) -> int:
        return len(self[_LINE])

    @property
    def spans_steps(self) -> bool:
        """Whether an n-step transform has summed them."""
        return STEPS in self or ("nonterminal",) in self

    @property
    def place_in_rollout(self) -> Tensor:
        """For each row, the share of its rollout's rows that stand before it."""
        return self[_PLACE][:, 0]

    @cached_property
    def episode_step(self) -> Tensor:
        """The number of each row within its episode, from 1."""
        steps = [1] * self.count
        for place, successor in enumerate(self.successor.tolist()):
            if successor >= 0:
                steps[successor] = steps[place] + 1
        return torch.tensor(steps)

    @cached_property
    def done(self) -> Tensor:
        return self.get(DONE, torch.zeros(self.count, 1)).bool().all(-1)

    @cached_property
    def terminated(self) -> Tensor:
        return self[TERMINATED].bool().all(-1) if TERMINATED in self else self.done

    @cached_property
    def has_neighbour(self) -> Tensor:
        """Mark the rows after which the same line of the same rollout goes on."""
        line = self[_LINE][:, 0]
        return torch.cat([line[1:] == line[:-1], torch.tensor([False])])

    @property
    def before_reset(self) -> Tensor:
        """Mark the rows that end an episode, and are followed by the next one's first row."""
        return self.done & self.has_neighbour

    @property
    def first_step(self) -> Tensor:
        """Mark each environment's first row in the first rollout."""
        return self[_STEP][:, 0] == 0

    @cached_property
    def successor(self) -> Tensor:
        """The place of the next row of each row's episode, or -1."""
        ids = self.get(TRAJ_IDS, self[_LINE])[:, 0]
        order, places = ids.argsort(stable=True), torch.full((self.count,), -1)
        goes_on = ids[order[1:]] == ids[order[:-1]]
        places[order[:-1][goes_on]] = order[1:][goes_on]
        return places.masked_fill(self.done, -1)

    @cached_property
    def after_any_end(self) -> Tensor:
        """Mark the rows of the step after one at which any environment's episode ended."""
        return torch.isin(self[_STEP][:, 0] - 1, self[_STEP][self.done, 0])

    def side_by_side(self, keys: Iterable[Key]) -> Tensor:
        return torch.cat([self[key].double() for key in keys], 1)

    def find(self, other: "Rows", keys: Sequence[Key]) -> Tensor:
        """The place here of each row of ``other``: -1 if there is none, -2 if there are several."""
        known: dict[bytes, int] = {}
        for place, row in enumerate(self.side_by_side(keys).float().numpy()):
            known[row.tobytes()] = -2 if row.tobytes() in known else place
        wanted = other.side_by_side(keys).float().numpy()
        return torch.tensor([known.get(row.tobytes(), -1) for row in wanted])


def following(keys: Iterable[Key]) -> list[Key]:
    return [("next", *key) for key in keys]


def count_of(marked: Tensor, of: str) -> str:
    return f"{int(marked.sum()):,} of {marked.numel():,} {of}"
