"""Put the value targets that the loss got back in time order, for ``experiments/returns.py``.

A loop may compute its targets in any way, and then shuffles them. What reaches the loss in the
first pass over a rollout is matched to that rollout's rows, so that a target can be held against
its neighbours in time.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.common.rollouts import MASK, TRAJ_IDS, Key, path_of
from torchrl_ext.loop_check.critics import Baseline, exact_fit, find_critic, fit_baseline
from torchrl_ext.loop_check.gradients import cosine
from torchrl_ext.loop_check.notes import note
from torchrl_ext.loop_check.preconditions import applies_if, required
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import MASKS, RowTable, before_step, named, tensors_by_key
from torchrl_ext.loop_check.settings import ROLLOUTS

# A sampler sets these for its slices, and a table for itself, so the rollout's own are kept.
_NOT_FROM_MINIBATCHES = ("done", "truncated", "is_init", "traj_ids", "env", "step", "position")


class EstimatedRollout(NamedTuple):
    """A rollout whose value targets were computed before the loss.

    Attributes:
        number: That of the rollout, from 1.
        rollout: Its rows as the first update began, with their values if the critic is known.
        baseline: How its advantages are made of targets and values, if that could be fitted.
    """

    number: int
    rollout: RowTable
    baseline: Baseline | None


@dataclass
class Returns:
    """One rollout's value targets in time order, and what they should be made of.

    Each tensor is ``[rows, agents]``, but for ``successor``, which is the rollout's ``[rows]``.

    Attributes:
        valid: Marks the entries that the loss got, and whose next value is known.
        has_critic: Whether the values are known. Otherwise they are zeros.
    """

    target: Tensor
    reward: Tensor
    value: Tensor
    next_value: Tensor
    successor: Tensor
    done: Tensor
    terminated: Tensor
    valid: Tensor
    has_critic: bool

    @property
    def inner(self) -> Tensor:
        """Mark the entries whose episode goes on within the rollout."""
        goes_on = (self.successor >= 0)[:, None] & ~self.done & ~self.terminated
        return goes_on & self.valid & self.valid[self.successor]

    @property
    def next_target(self) -> Tensor:
        """The target of each entry's successor. It means something only where ``inner`` is set."""
        return self.target[self.successor]

    @property
    def tolerance(self) -> float:
        """The error that float32 may leave in a target."""
        return 1e-4 * float(self.target[self.valid].abs().max()) + 1e-6

    def fit(self, marked: Tensor, *others: Tensor, slack: int = 1) -> Tensor | None:
        """Fit the ``marked`` targets as any weighted sum of their usual terms and ``others``.

        Returns:
            The factors of the reward, the next value, the next target, a constant and ``others``.
            None if a target misses by more than ``slack`` times the tolerance.
        """
        terms = [self.reward, self.next_value, self.next_target, torch.ones_like(self.reward)]
        inputs = torch.stack([*terms, *others], -1)[marked]
        return exact_fit(inputs, self.target[marked], slack * self.tolerance)

    def discounts(self, marked: Tensor) -> tuple[float, float] | None:
        """Return gamma and gamma * lambda, if the ``marked`` targets obey the recursion.

        That is ``target = reward + gamma * next_value + gamma * lambda * next_advantage``.
        """
        next_value = self.next_value[marked]
        next_advantage = (self.next_target - self.next_value)[marked]
        inputs = torch.stack([next_value, next_advantage], 1)
        factors = exact_fit(inputs, (self.target - self.reward)[marked], self.tolerance)
        if factors is None:
            return None
        gamma, trace = factors.tolist()
        if not self.has_critic:  # Monte Carlo returns
            return trace, trace
        # Gamma shows only in the part of the next value that is no multiple of the other term.
        overlap = (next_value @ next_advantage) / next_advantage.square().sum().clamp_min(1e-30)
        is_shown = (next_value - overlap * next_advantage).abs().max() > 100 * self.tolerance
        return (gamma, trace) if is_shown else None


def target_key(record: Record, keys: Collection[Key]) -> Key | None:
    """Return where the value target is among ``keys``, if it is computed before the loss."""
    for key in (record.key("value_target"), ("returns",), ("return",), ("target",)):
        if key in keys:
            return key
    return None


def _estimator_key(record: Record, name: str) -> Key:
    """What the estimator calls a tensor, or else the loss."""
    return path_of(getattr(getattr(record.estimator, "tensor_keys", None), name, record.key(name)))


@note("first minibatch", keep=ROLLOUTS)
def estimates(record: Record, minibatch: TensorDictBase) -> EstimatedRollout:
    """Note a rollout. Values that the loop has not stored are computed before the critic learns."""
    rollout = required(record.samples.latest)
    key = required(target_key(record, tensors_by_key(minibatch)))
    rows, drawn = RowTable.of(rollout), RowTable.of(minibatch)
    target, advantage = drawn[key], drawn.get(record.key("advantage"))
    if advantage is None:
        return EstimatedRollout(record.rollouts, rows, None)

    value = _estimator_key(record, "value")
    is_stored = ("next", *value) in drawn.keys() | rows.keys()
    if not is_stored and (critic := find_critic(record, minibatch, advantage, target)):
        padding = rollout.select(MASK, strict=False)
        rows[value] = critic(rollout)
        rows[("next", *value)] = critic(rollout.get("next").copy().update(padding))
        drawn[value] = critic(minibatch)
    if value in drawn:
        return EstimatedRollout(
            record.rollouts, rows, fit_baseline(advantage, target, drawn[value])
        )

    # Unless the advantages are the returns themselves, there is a critic that was not found.
    advantage, target = advantage[:, 0], target[:, 0]
    correlation = cosine(advantage - advantage.mean(), target - target.mean())
    applies_if(value in rows or correlation > 1 - 1e-9)
    return EstimatedRollout(record.rollouts, rows, None)


def in_time_order(record: Record, estimate: EstimatedRollout) -> tuple[RowTable, Tensor]:
    """Give a rollout's rows what the loss got for them in its first epoch.

    Returns:
        Those rows, and a ``[rows]`` mask of the ones that the loss got. The others mean nothing.
    """
    rollout = estimate.rollout
    batches = [batch for batch in record.samples.minibatches if batch.rollout == estimate.number]
    drawn = RowTable.joined([batch.rows for batch in batches if batch.epoch == batches[0].epoch])
    shared = drawn.shared_with(rollout)
    applies_if(record.inputs(shared))
    keys = [*record.inputs(shared), *named(shared, "action"), *(shared.keys() & {TRAJ_IDS})]
    indices = rollout.find(drawn, keys)

    # For each of the rollout's rows, the first drawn row that matches it.
    matched = (indices >= 0).nonzero()[:, 0]
    first_draws = torch.zeros(rollout.count, dtype=torch.long)
    first_draws.scatter_reduce_(0, indices[matched], matched, "amin", include_self=False)
    found = torch.isin(torch.arange(rollout.count), indices)

    rows = RowTable(rollout)
    for key, tensor in drawn.items():
        if key[-1] not in _NOT_FROM_MINIBATCHES:
            rows[key] = tensor[first_draws]
    # The end of a slice is a cut to an estimator that runs on it, and none to one that ran before.
    return rows, found & (drawn.done[first_draws] == rollout.done)


def returns_of(record: Record, rows: RowTable, found: Tensor) -> Returns:
    """Pick the targets and their terms out of the result of :func:`in_time_order`."""
    reward, value = _estimator_key(record, "reward"), _estimator_key(record, "value")
    target = rows[required(target_key(record, rows))].double()
    # What a team shares is repeated for each of its agents.
    columns = {
        key: tensor.double().expand_as(target)
        for key, tensor in rows.items()
        if tensor.shape[1] in (1, target.shape[1])
    }
    zeros = torch.zeros_like(target)

    def flag(name: str, default: Tensor) -> Tensor:
        """Each agent's own flag, or else the team's."""
        team = columns.get(("next", name), default)
        return columns.get(("next", *reward[:-1], name), team).bool()

    done = flag("done", zeros)
    terminated = flag("terminated", done)
    valid = found[:, None] & target.isfinite()
    for mask in named(before_step(columns), *MASKS).values():
        valid &= mask.bool()
    next_value = columns.get(("next", *value), zeros)
    if value in columns and ("next", *value) not in columns:
        # Within an episode it is the following row's. At a cut it is not known.
        next_value = columns[value][rows.successor]
        valid &= terminated | (found[rows.successor] & (rows.successor >= 0))[:, None]
    return Returns(
        target=target,
        reward=required(columns.get(("next", *reward))),
        value=columns.get(value, zeros),
        next_value=torch.where(terminated, next_value.nan_to_num(), next_value),
        successor=rows.successor,
        done=done,
        terminated=terminated,
        valid=valid,
        has_critic=value in columns,
    )
