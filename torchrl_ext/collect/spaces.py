"""Split a Gymnasium space into the parts that TorchRL's ``GymWrapper`` would give a tensor each.

``observations`` and ``actions`` translate values with these parts.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from tensordict import NestedKey, unravel_key

Path = tuple[str | int, ...]
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class SpacePart(NamedTuple):
    """A part of a space whose values are one array."""

    path: Path
    """The names and indices that lead to it through ``Dict`` and ``Tuple`` spaces."""
    space: Any
    is_stacked: bool = False
    """Whether it stands for a whole ``Tuple`` of like spaces."""

    @property
    def sizes(self) -> list[int]:
        """How many values each of its discrete choices has. Empty if it has none."""
        if isinstance(self.space, spaces.MultiDiscrete):
            return self.space.nvec.ravel().tolist()
        return [int(self.space.n)] if isinstance(self.space, spaces.Discrete) else []

    @property
    def one_hot_shapes(self) -> list[tuple[int, ...]]:
        """The shapes that one value can have when it is one-hot, with ``GymWrapper``'s first.

        Choices of one size can be stacked, and any can be joined end to end.
        """
        sizes = self.sizes
        if not sizes:
            return []
        joined = (sum(sizes),)
        if len(set(sizes)) > 1:
            return [joined]
        return [(*self.space.shape, sizes[0]), joined]

    def to_one_hot(self, indices: np.ndarray) -> np.ndarray:
        """Encode a batch of indices, which count from 0, in the first of the one-hot shapes."""
        if not self.space.shape:  # one choice, which is usual and need not be joined
            return (indices[:, None] == np.arange(self.space.n)).astype(np.int64)
        choices = zip(indices.reshape(len(indices), -1).T, self.sizes, strict=True)
        joined = np.hstack([chosen[:, None] == np.arange(size) for chosen, size in choices])
        return joined.reshape(-1, *self.one_hot_shapes[0]).astype(np.int64)

    def to_indices(self, one_hot: np.ndarray) -> np.ndarray:
        """Decode a batch of one-hot values, in any of the one-hot shapes."""
        if not self.space.shape:
            return one_hot.argmax(-1)
        indices = np.stack([choice.argmax(-1) for choice in self.split(one_hot)], -1)
        return indices.reshape(-1, *self.space.shape)

    def split(self, one_hot: np.ndarray) -> list[np.ndarray]:
        """Cut a batch of one-hot values or masks into ``[batch, size]`` for each choice."""
        return np.split(one_hot.reshape(len(one_hot), -1), np.cumsum(self.sizes)[:-1], -1)


def parts_by_key(space: spaces.Space, role: str) -> dict[NestedKey, SpacePart]:
    """Return the parts of a space, by their keys in a rollout.

    Args:
        space: One environment's.
        role: ``"observation"`` or ``"action"``. It is the key of what no ``Dict`` names.
    """
    parts = {}
    for part in _parts(space, role, ()):
        path = part.path if isinstance(space, spaces.Dict) else (role, *part.path)
        parts[unravel_key(tuple(map(str, path)))] = part
    return parts


def unsupported(what: str) -> ValueError:
    """Return the error for something that only the stock collector can do."""
    return ValueError(
        f"VectorCollector does not support {what}. Use torchrl.collectors.Collector, which does."
    )


def _parts(space: spaces.Space, role: str, path: Path) -> Iterator[SpacePart]:
    if isinstance(space, ARRAY_SPACES):
        yield SpacePart(path, space)
    elif isinstance(space, spaces.Tuple) and (stacked := _stack(space.spaces)) is not None:
        yield SpacePart(path, stacked, is_stacked=True)
    elif isinstance(space, (spaces.Dict, spaces.Tuple)):
        members = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for name, member in members:
            yield from _parts(member, role, (*path, name))
    else:
        raise unsupported(f"a {type(space).__name__} {role} space")


def _stack(members: Sequence[Any]) -> spaces.Space | None:
    """Return one space for the members of a ``Tuple``, or None if they are not alike."""
    kinds = {(type(member), member.shape, member.dtype) for member in members}
    if len(kinds) != 1 or not isinstance(members[0], ARRAY_SPACES):
        return None
    first = members[0]
    if isinstance(first, spaces.Discrete):
        sizes, starts = np.array([(member.n, member.start) for member in members]).T
        return spaces.MultiDiscrete(sizes, start=starts)
    if isinstance(first, spaces.Box):
        low, high = np.stack([(member.low, member.high) for member in members], 1)
        return spaces.Box(low, high, dtype=low.dtype.type)
    return batch_space(first, len(members)) if members.count(first) == len(members) else None
