"""Turn a Gymnasium environment's observations into the arrays that a policy reads."""

import copy
from collections.abc import Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from tensordict import NestedKey

from torchrl_ext.collect.arrays import Arrays
from torchrl_ext.collect.spaces import parts_by_key

Encoding = tuple[NestedKey, ...]
"""The keys of the observations that the policy takes one-hot, and not as indices."""


class Observations:
    """Reads the values of an observation space into one array for each key.

    It always copies them, since an environment may write its next observation to the same array.

    Attributes:
        parts: The parts of the space, by their keys.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.parts = parts_by_key(space, "observation")

    def read_batch(self, batch: Any) -> Arrays:
        """Read the observation of a vector environment, as arrays of the shape ``[envs, ...]``."""
        arrays = {}
        for key, (path, space, is_stacked) in self.parts.items():
            array = np.array(reduce(getitem, path, batch), space.dtype)
            arrays[key] = array.swapaxes(0, 1) if is_stacked else array  # a tuple of batches
        return arrays

    def read_rows(self, rows: Sequence[Any]) -> Arrays:
        """Read the observations of single environments, as arrays of the shape ``[rows, ...]``."""
        arrays = {}
        for key, (path, space, _) in self.parts.items():
            values = rows
            for name in path:
                values = [value[name] for value in values]
            arrays[key] = np.array(values, space.dtype)
        return arrays

    def encode(self, observation: Arrays, encoding: Encoding) -> Arrays:
        """Return the observation with the keys in ``encoding`` one-hot."""
        encoded = dict(observation)
        for key in encoding:
            part = self.parts[key]
            encoded[key] = part.to_one_hot(observation[key] - part.space.start)
        return encoded

    def possible_encodings(self, one_hot: bool | None) -> list[Encoding]:
        """Return the encodings that agree with the user's ``one_hot_observations``.

        First is that of a ``GymWrapper`` on a vector environment: only ``Discrete`` is one-hot.
        """
        with_choices = tuple(key for key, part in self.parts.items() if part.sizes)
        with_one_choice = tuple(key for key in with_choices if not self.parts[key].space.shape)
        encodings = dict.fromkeys([with_one_choice, (), with_choices])
        return [encoding for encoding in encodings if one_hot in (None, bool(encoding))] or [()]

    def holds_flags(self, key: NestedKey) -> bool:
        """Whether the values under ``key`` lie between 0 and 1, as those of a mask do."""
        space = self.parts[key].space
        if isinstance(space, spaces.Box):
            return bool(np.all((space.low == 0) & (space.high == 1)))
        return isinstance(space, spaces.MultiBinary)

    def made_up(self, rows: int) -> Arrays:
        """Return a batch of seeded samples from the space, in which any mask allows everything."""
        arrays = {}
        for seed, (key, part) in enumerate(self.parts.items()):
            space = batch_space(copy.deepcopy(part.space), rows)
            space.seed(seed)
            sample = space.sample()
            arrays[key] = np.ones_like(sample) if self.holds_flags(key) else sample
        return arrays
