"""Have the trainer average an update's metrics as one vector, and not one by one.

After each update the trainer folds every metric into a running mean, with four tensor operations
and a ``TensorDict.set``. For PPO's nine metrics that takes a third as long as the replayed update.
The same operations on one stacked vector give the same means.
"""

from operator import attrgetter

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.host.tensordicts import entries_of

_STACKED = "stacked metrics"
_form = attrgetter("shape", "dtype", "device")


class MetricStacker:
    """Stacks the scalar metrics of each update, and unstacks their means before anyone reads them.

    The trainer keeps its means in the TensorDict that a rollout's first update returned. Nothing
    sees that, or what the later updates return, before the stage ``post_optim_complete_log``.
    """

    def __init__(self) -> None:
        self._means: TensorDictBase | None = None
        self._keys: list[str] = []
        """The metrics that are stacked in ``_means`` just now."""

    def new_rollout(self) -> None:
        self._means, self._keys = None, []

    def stack(self, metrics: TensorDictBase, like: str) -> None:
        """Stack, in place, the metrics that have the shape, dtype and device of ``like``."""
        entries = entries_of(metrics)
        assert entries is not None
        form = _form(entries[like])
        scalars = {
            key: metric
            for key, metric in entries.items()
            if type(metric) is Tensor and _form(metric) == form
        }
        if self._means is None:
            self._means, self._keys = metrics, list(scalars)
        elif list(scalars) != self._keys:
            self.unstack()
            return
        for key in scalars:
            del entries[key]
        entries[_STACKED] = torch.stack(list(scalars.values()))

    def pass_on(self, metrics: TensorDictBase) -> None:
        """Let an update's metrics be averaged as they are, and so all others of this rollout."""
        self.unstack()
        self._means = metrics  # not None, so no later update counts as the first

    def unstack(self, *arguments: object) -> None:
        """Give each mean its own key again. As an op, it ignores its arguments."""
        if self._keys:
            assert self._means is not None
            self._means.update(dict(zip(self._keys, self._means.pop(_STACKED), strict=True)))
            self._keys = []
