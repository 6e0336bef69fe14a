"""Turn a policy's actions into those of a Gymnasium environment, and sample random ones."""

from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from gymnasium import spaces
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, OneHot, TensorSpec, Unbounded

from torchrl_ext.collect.arrays import Arrays
from torchrl_ext.collect.spaces import Path, SpacePart, parts_by_key

EnvAction = np.ndarray | tuple["EnvAction", ...] | dict[str, "EnvAction"]
"""The actions of all environments, as a vector environment's ``step`` takes them."""


class Action:
    """The part of an action that the policy writes under one key. Its indices count from 0.

    Attributes:
        part: Its part of the action space.
        shapes: Those that one environment's action may have. All but the first are one-hot.
        is_discrete: Whether it is a single choice.
        spec: That of all environments' actions.
    """

    def __init__(self, part: SpacePart, num_envs: int) -> None:
        self.part = part
        self.shapes = [part.space.shape, *part.one_hot_shapes]
        self.is_discrete = isinstance(part.space, spaces.Discrete)
        self._batch_shape = (num_envs, *part.space.shape)
        self._is_shifted = bool(np.any(getattr(part.space, "start", 0)))
        self._is_one_hot = False
        self.spec = self._spec_of_indices()

    def learn_encoding(self, action: Tensor) -> None:
        """Tell from the shape of the policy's ``action`` whether it is one-hot."""
        self._is_one_hot = action.shape[1:] in self.shapes[1:]
        if self._is_one_hot and self.is_discrete:
            self.spec = OneHot(self.part.space.n, action.shape, dtype=torch.long)

    def sample(self, mask: np.ndarray | None) -> Tensor:
        """Sample evenly from the actions that ``mask`` allows, in the policy's encoding."""
        if mask is None:
            chosen = self.spec.rand()
            if self.is_discrete:  # its spec has the policy's encoding already
                return chosen
        else:
            indices = list(map(_sample_allowed, self.part.split(mask != 0)))
            chosen = torch.cat(indices, -1).reshape(self._batch_shape)
        if self._is_one_hot:
            return torch.from_numpy(self.part.to_one_hot(chosen.numpy()))
        return chosen

    def to_env(self, action: np.ndarray) -> np.ndarray:
        """Decode a batch of the policy's actions, as a copy that an environment may clip."""
        space = self.part.space
        if self._is_one_hot:
            action = self.part.to_indices(action)
        action = action.astype(space.dtype)
        if not self._is_shifted:
            return action
        if np.any((action < 0) | (action >= np.reshape(self.part.sizes, space.shape))):
            raise ValueError(
                f"the policy chose {action.tolist()} for {space}. Have it count each choice "
                "from 0: the collector adds the space's start."
            )
        return action + space.start

    def _spec_of_indices(self) -> TensorSpec:
        space, shape = self.part.space, self._batch_shape
        if self.is_discrete:
            return Categorical(int(space.n), shape)
        if not isinstance(space, spaces.Box):
            highest = space.nvec - 1 if self.part.sizes else np.ones(space.shape, space.dtype)
            space = spaces.Box(np.zeros_like(highest), highest, dtype=highest.dtype)
        low = torch.from_numpy(space.low).expand(shape)
        high = torch.from_numpy(space.high).expand(shape)
        if not (space.bounded_below | space.bounded_above).any():
            return Unbounded(shape, dtype=low.dtype)
        return Bounded(low, high, shape, dtype=low.dtype)


class Actions(dict[NestedKey, Action]):
    """The parts of an action space, by the keys under which the policy writes them."""

    def __init__(self, space: spaces.Space, num_envs: int) -> None:
        super().__init__()
        self._space = space
        self._keys: dict[Path, NestedKey] = {}
        for key, part in parts_by_key(space, "action").items():
            self[key] = Action(part, num_envs)
            self._keys[part.path] = key

    def spec(self) -> Composite:
        """Return the spec of one environment's action."""
        return Composite({key: action.spec[0] for key, action in self.items()})

    def check(self, outputs: Mapping[NestedKey, Tensor], rows: int) -> None:
        """Raise unless the policy's ``outputs`` hold an action for each of so many rows."""
        for key, action in self.items():
            if key not in outputs:
                raise ValueError(f"it must write {key!r}, and writes only {list(outputs)}")
            shape = tuple(outputs[key].shape)
            allowed = dict.fromkeys((rows, *of_one) for of_one in action.shapes)
            if shape not in allowed:
                raise ValueError(
                    f"its {key!r} has the shape {shape}, and {action.part.space} needs "
                    f"{' or '.join(map(str, allowed))}"
                )

    def to_env(self, outputs: Arrays) -> EnvAction:
        """Pick the actions out of the policy's ``outputs``, and nest them as the space does."""
        return self._nest(self._space, (), outputs)

    def _nest(self, space: spaces.Space, path: Path, outputs: Arrays) -> EnvAction:
        if path in self._keys:
            key = self._keys[path]
            array = self[key].to_env(outputs[key])
            return tuple(array.swapaxes(0, 1)) if self[key].part.is_stacked else array
        if isinstance(space, spaces.Dict):
            return {name: self._nest(space[name], (*path, name), outputs) for name in space}
        members = enumerate(cast("spaces.Tuple", space))
        return tuple(self._nest(member, (*path, index), outputs) for index, member in members)


def _sample_allowed(allowed: np.ndarray) -> Tensor:
    """Sample an index for each row of a mask."""
    # The mask of a final observation may allow nothing, and then any action will do.
    allowed = allowed | ~allowed.any(-1, keepdims=True)
    return torch.multinomial(torch.from_numpy(allowed).float(), 1)
