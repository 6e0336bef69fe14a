"""Remember a rollout as it was collected, and tell what has become of its rows in a minibatch.

Some faults leave the ratio itself right, or leave no clue in the minibatch: overwritten actions,
changed observations and rows of an older rollout. Fingerprints of the rows show them.
"""

from typing import NamedTuple

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_ext.common.rollouts import TRAJ_IDS, next_key, real_rows
from torchrl_ext.ratio.rows import fingerprint_rows
from torchrl_ext.ratio.scoring import Scorer, tensors_at

NO_CHOICES = np.empty(0, dtype=np.uint64)


class Fingerprints(NamedTuple):
    """Fingerprints of the parts of each row, as ``[real rows]``. A sum covers both its parts."""

    inputs: np.ndarray
    context: np.ndarray
    """The next inputs and the trajectory's id, which tell rows with equal inputs apart."""
    action: np.ndarray
    log_prob: np.ndarray

    @property
    def step(self) -> np.ndarray:
        """What the environment gave."""
        return self.inputs + self.context

    @property
    def choice(self) -> np.ndarray:
        """What the policy gave."""
        return self.action + self.log_prob


def _fingerprints(scorer: Scorer, data: TensorDictBase) -> Fingerprints:
    inputs = [key for key in scorer.policy.in_keys if key != "is_init"]  # samplers set that
    context = [*map(next_key, inputs), TRAJ_IDS]
    real = real_rows(data)
    rows = slice(None) if real is None else real.flatten().cpu().numpy()
    parts = [
        fingerprint_rows(tensors_at(data, keys), data.batch_size.numel(), salt)[rows]
        for salt, keys in enumerate((inputs, context, scorer.action_keys, scorer.log_prob_keys))
    ]
    return Fingerprints(*parts)


class Collected:
    """What is kept of a rollout, from before any op could change it.

    The methods that take a minibatch return masks of shape ``[real rows]``, on the CPU.

    Args:
        scorer: The policy and its keys.
        rollout: The collector's latest.
        earlier: The ``choices`` of the rollout before, or ``NO_CHOICES``.

    Attributes:
        choices: A fingerprint of each row's action and log-probability.
    """

    def __init__(self, scorer: Scorer, rollout: TensorDictBase, earlier: np.ndarray) -> None:
        self._scorer, self._rollout, self._earlier = scorer, rollout, earlier
        self._collected = _fingerprints(scorer, rollout)
        self.choices = self._collected.choice
        self._action_shapes = _row_shapes(rollout, scorer.action_keys)
        buffers = scorer.policy.named_buffers()
        self._buffers = {name: buffer.clone() for name, buffer in buffers if not buffer.is_meta}

    def overwritten(self, minibatch: TensorDictBase) -> Tensor:
        """Mark the rows that were collected with another action."""
        then, now = self._collected, _fingerprints(self._scorer, minibatch)
        unchanged = np.isin(now.step + now.action, then.step + then.action)
        is_reshaped = _row_shapes(minibatch, self._scorer.action_keys) != self._action_shapes
        if unchanged.all() or is_reshaped:
            return torch.zeros(len(unchanged), dtype=torch.bool)
        # A row is recognised by its whole step, or else by its inputs alone.
        suspect = np.isin(now.step, then.step)
        has_known_inputs = np.isin(now.inputs, then.inputs)
        suspect |= has_known_inputs & ~np.isin(now.inputs + now.action, then.inputs + then.action)
        # If the rollout's own actions were written over, a row with new inputs counts too.
        if not np.array_equal(_fingerprints(self._scorer, self._rollout).action, then.action):
            suspect |= ~has_known_inputs & ~np.isin(now.choice, then.choice)
        return torch.from_numpy(suspect & ~unchanged & ~self._from_earlier(now))

    def stale(self, minibatch: TensorDictBase) -> Tensor:
        """Mark the rows that belong to the rollout before this one."""
        return torch.from_numpy(self._from_earlier(_fingerprints(self._scorer, minibatch)))

    def changed(self, minibatch: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Mark the rows whose inputs are new, and those whose action or log-probability is."""
        then, now = self._collected, _fingerprints(self._scorer, minibatch)
        new_inputs = ~np.isin(now.inputs, then.inputs)
        new_choices = ~np.isin(now.choice, then.choice)
        return torch.from_numpy(new_inputs), torch.from_numpy(new_choices)

    def changed_buffers(self) -> list[str]:
        """Return the names of the policy's buffers that have changed since the rollout came."""
        now = dict(self._scorer.policy.named_buffers())
        return [name for name, old in self._buffers.items() if not torch.equal(old, now[name])]

    def _from_earlier(self, now: Fingerprints) -> np.ndarray:
        return np.isin(now.choice, self._earlier) & ~np.isin(now.choice, self.choices)


def _row_shapes(data: TensorDictBase, keys: list[NestedKey]) -> list[torch.Size]:
    return [tensor.shape[data.batch_dims :] for tensor in tensors_at(data, keys)]
