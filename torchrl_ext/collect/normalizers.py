"""Save and restore the running statistics of Gymnasium's normalising wrappers.

A policy is useless without the statistics that it was trained on, so ``VectorCollector`` has them
in its ``state_dict``.
"""

from collections.abc import Mapping
from itertools import cycle, product
from typing import cast

import numpy as np
import torch
from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor

from torchrl_ext.common.findings import warn
from torchrl_ext.host.environments import wrappers

_FIELDS = ("mean", "var", "count")
_NAMES_IN_WORKERS = ("obs_rms", "return_rms")  # of NormalizeObservation and NormalizeReward

State = Mapping[str, Mapping[str, Tensor]]
"""By normaliser and field. A tensor has a row for each single environment, or one for all."""


class Normalizers:
    """All the ``RunningMeanStd`` of a vector environment, in this process or in its workers."""

    def __init__(self, env: VectorEnv) -> None:
        self._env = env
        self._workers = cast(AsyncVectorEnv, env.unwrapped)
        self._remote: dict[str, list[RunningMeanStd]] = {}
        if not isinstance(env.unwrapped, AsyncVectorEnv):
            return
        for name in _NAMES_IN_WORKERS:
            has_it = self._workers.call("has_wrapper_attr", name)
            if all(has_it):
                self._remote[name] = []
            elif any(has_it):
                raise ValueError(
                    f"only some of the environment's workers have a normaliser's {name}, so it "
                    "could not be saved. Wrap them all, or the vector environment."
                )
        self.fetch()

    def fetch(self) -> None:
        """Copy the statistics that workers keep, which would be gone once those have ended."""
        for name in self._remote:
            self._remote[name] = list(self._workers.get_attr(name))

    def state(self) -> State:
        """Return a copy of the statistics, as tensors."""
        state: dict[str, dict[str, Tensor]] = {}
        for (name, rows), field in product(self._by_name().items(), _FIELDS):
            values = np.stack([getattr(statistics, field) for statistics in rows])
            state.setdefault(name, {})[field] = torch.from_numpy(values)
        return state

    def check(self, state: State | None) -> None:
        """Raise unless ``state`` fits the environment. It is None in a checkpoint of format 1."""
        normalizers = self._by_name()
        if state is None:
            if normalizers:
                warn(
                    "the checkpoint has no statistics for the environment's normalisers "
                    f"{sorted(normalizers)}, so the policy will see another scale than it was "
                    "trained on until they adapt. Restore them yourself, if you have them."
                )
            return
        if state.keys() != normalizers.keys():
            raise ValueError(
                f"the checkpoint has the normalisers {sorted(state)} and the environment has "
                f"{sorted(normalizers)}, so the policy would see another scale than it was trained "
                "on. Wrap the environment as it was when saved, or load only the policy's weights."
            )
        for name, field in product(normalizers, _FIELDS):
            saved = state[name].get(field)
            shape = np.shape(getattr(normalizers[name][0], field))
            if not isinstance(saved, Tensor) or not saved.ndim or saved.shape[1:] != shape:
                raise ValueError(
                    f"the saved statistics of the normaliser {name!r} do not fit this "
                    "environment's. Build the environment as it was when saved."
                )

    def load(self, state: State) -> None:
        """Deal the saved rows out in turn, since there may now be more environments."""
        normalizers = self._by_name()
        for name, field in product(state, _FIELDS):
            saved_rows = cycle(state[name][field].numpy(force=True))
            for statistics, row in zip(normalizers[name], saved_rows, strict=False):
                # A count of NumPy's own type would turn float32 statistics into float64.
                setattr(statistics, field, row.item() if field == "count" else row.copy())
        for name, rows in self._remote.items():
            self._workers.set_attr(name, rows)

    def _by_name(self) -> dict[str, list[RunningMeanStd]]:
        """Checkpoints hold these names, so they cannot change."""
        found = {f"vector_{name}": [kept] for name, kept in _kept_by(self._env).items()}
        inner = self._env.unwrapped
        for single_env in inner.envs if isinstance(inner, SyncVectorEnv) else ():
            for name, kept in _kept_by(single_env).items():
                found.setdefault(f"parts_{name}", []).append(kept)
        return found | {f"parts_{name}": rows for name, rows in self._remote.items()}


def _kept_by(env: Env | VectorEnv) -> dict[str, RunningMeanStd]:
    """The statistics in the attributes of ``env`` and its wrappers. A second name gets a number."""
    found: dict[str, RunningMeanStd] = {}
    for wrapper in wrappers(env):
        for name, value in vars(wrapper).items():
            if isinstance(value, RunningMeanStd):
                found[f"{name}_{len(found)}" if name in found else name] = value
    return found
