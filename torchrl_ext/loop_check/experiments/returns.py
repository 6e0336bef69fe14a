"""A plain loop gives the same value targets and advantages as those that the loss gets.

Within an episode, GAE, TD(lambda), TD(0) and Monte Carlo returns all obey

    target = reward + gamma * next_value + gamma * lambda * (next_target - next_value)

The rows of a rollout's minibatches are put back in time order. A least-squares fit then gives
gamma and lambda, and the rows at an episode's end can be held against them.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator

from torchrl_ext.common.rollouts import MASK, TRAJ_IDS, key_name, path_of
from torchrl_ext.loop_check.critics import Baseline, exact_fit, find_critic, fit_baseline
from torchrl_ext.loop_check.experiments.minibatches import PAST_TERMINATION
from torchrl_ext.loop_check.record import ROLLOUTS, Record, note
from torchrl_ext.loop_check.rows import (
    MASKS,
    Key,
    Rows,
    before_step,
    count_of,
    leaves,
    named,
    same,
)
from torchrl_ext.loop_check.stages import VALUE_TARGETS, Findings, applies_if
from torchrl_ext.loop_check.step_log import cosine
from torchrl_ext.rules.discounts import DEFAULT_GAMMA
from torchrl_ext.rules.parts import discount_of

DISCOUNT = VALUE_TARGETS.fault(
    "wrong discount",
    meaning="The value targets apply another discount than a gamma that you have set.",
    so="the agent plans for another horizon than you meant.",
    fix="Give one gamma to the trainer or its estimator, to loss.make_value_estimator(gamma=...), "
    "and to any n-step or reward transform. A target that spans n steps needs gamma ** n.",
)
TRUNCATION = VALUE_TARGETS.fault(
    "truncation taken for termination",
    meaning="At a truncation or a rollout's end, the value target does not bootstrap from the "
    "row's next observation.",
    so="states near a time limit, or near a rollout's end, seem to be worth less than they are.",
    fix="Mask the next value with 'terminated', not with 'done'. At a truncation, bootstrap from "
    "the value of the row's own next observation.",
)
NOT_RETURNS = VALUE_TARGETS.fault(
    "targets are not returns",
    meaning="The value targets are no discounted sum of their episode's rewards and values.",
    so="the critic learns something other than the return.",
    fix="A target is the reward plus the discounted future of its own episode. Estimate along each "
    "environment's steps, in time order, before rows are flattened or shuffled. Add the value to "
    "the advantage before normalising that.",
)
MISALIGNED = VALUE_TARGETS.fault(
    "advantages of other rows",
    meaning="A row reaches the loss with the advantage or the value target of another.",
    so="each action is judged by what followed another.",
    fix="Shuffle or flatten the whole TensorDict at once, after the estimator has written to it.",
)
NOT_ADVANTAGES = VALUE_TARGETS.fault(
    "advantage is not return less value",
    meaning="The advantage is not the value target minus the critic's value, however it is "
    "normalised.",
    so="the critic is no baseline for the actor, or a misleading one.",
    fix="Use advantage = value_target - value, on one scale. If the critic learns normalised "
    "returns, denormalise its values before you estimate.",
)
STALE_CRITIC = VALUE_TARGETS.fault(
    "estimator has a stale critic",
    meaning="The advantage estimator's critic keeps its first weights while the loss's is trained.",
    so="the advantages never improve.",
    fix="Give the estimator the same critic as the loss.",
)

_EXACT = (GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator)
_LOSS_ESTIMATOR = "the loss's value estimator"
_SAMPLERS_SET = ("done", "truncated", "is_init", "traj_ids", "line", "step", "place")


@dataclass
class Returns:
    """One rollout's value targets, and what they are made of. Each tensor is ``[rows, agents]``."""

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
    def core(self) -> Tensor:
        """Of those, the ones that are not next to an episode's end."""
        return self.inner & ~(self.done | self.terminated)[self.successor]

    @property
    def tolerance(self) -> float:
        return 1e-4 * float(self.target[self.valid].abs().max()) + 1e-6

    @property
    def usual(self) -> list[Tensor]:
        """What a target is a weighted sum of, also if it is scaled or normalised."""
        later = self.target[self.successor]
        return [self.reward, self.next_value, later, torch.ones_like(later)]

    def fit(
        self, rows: Tensor, *causes: Tensor, less: Tensor | float = 0, slack: int = 1
    ) -> Tensor | None:
        """The factors that give the targets of ``rows``, within ``slack`` times the tolerance."""
        inputs = torch.stack([cause[rows] for cause in causes], 1)
        return exact_fit(inputs, (self.target - less)[rows], slack * self.tolerance)

    def discounts(self, rows: Tensor) -> tuple[float, float] | None:
        """Gamma, and gamma times lambda, if ``rows`` obey the equation and show both."""
        ahead = self.target[self.successor] - self.next_value
        factors = self.fit(rows, self.next_value, ahead, less=self.reward)
        if factors is None:
            return None
        if not self.has_critic:
            return float(factors[1]), float(factors[1])
        # Gamma shows only in the part of the next value that is no multiple of the other cause.
        value, other = self.next_value[rows], ahead[rows]
        own = value - other * (value @ other) / (other @ other).clamp_min(1e-30)
        is_shown = own.abs().max() > 100 * self.tolerance
        return (float(factors[0]), float(factors[1])) if is_shown else None


def target_key(record: Record, keys: Collection[Key]) -> Key | None:
    """Where the value target is among ``keys``, if it is computed before the loss."""
    usual = record.key("value_target"), ("returns",), ("return",), ("target",)
    return next((key for key in usual if key in keys), None)


def _estimators_key(record: Record, name: str) -> Key:
    return path_of(getattr(getattr(record.estimator, "tensor_keys", None), name, record.key(name)))


class Estimate(NamedTuple):
    """A rollout whose value targets were computed before the loss, and how its advantages were."""

    number: int
    rollout: Rows
    baseline: Baseline | None


@note("first minibatch", ROLLOUTS)
def _estimates(record: Record, minibatch: TensorDictBase) -> Estimate:
    """Values that the loop has not stored are computed now, before the critic learns."""
    rollout, value = record.samples.latest, _estimators_key(record, "value")
    key = target_key(record, leaves(minibatch))
    applies_if(rollout is not None and key)
    assert rollout is not None and key
    rows, drawn = Rows.of(rollout), Rows.of(minibatch)
    if (advantage := drawn.get(record.key("advantage"))) is None:
        return Estimate(record.rollouts, rows, None)
    is_stored = ("next", *value) in drawn.keys() | rows.keys()
    if not is_stored and (critic := find_critic(record, minibatch, advantage, drawn[key])):
        padding = rollout.select(MASK, strict=False)
        rows[value], drawn[value] = critic(rollout), critic(minibatch)
        rows[("next", *value)] = critic(rollout.get("next").copy().update(padding))
    if value in drawn:
        return Estimate(record.rollouts, rows, fit_baseline(advantage, drawn[key], drawn[value]))
    # Unless the advantages are the returns themselves, there is a critic that was not found.
    centred = (column[:, 0] - column[:, 0].mean() for column in (advantage, drawn[key]))
    applies_if(value in rows or cosine(*centred) > 1 - 1e-9)
    return Estimate(record.rollouts, rows, None)


def _in_time_order(record: Record, number: int, rollout: Rows) -> tuple[Rows, Tensor]:
    """Give a rollout's rows what the loss got in its first pass, and mark those that it got."""
    minibatches = [batch for batch in record.samples.minibatches if batch.rollout == number]
    drawn = Rows.joined(
        [batch.rows for batch in minibatches if batch.epoch == minibatches[0].epoch]
    )
    shared = drawn.alike(rollout)
    keys = [*record.inputs(shared), *named(shared, "action"), *(shared.keys() & {TRAJ_IDS})]
    applies_if(record.inputs(shared))
    places = rollout.find(drawn, keys)
    order = torch.arange(drawn.count)[places >= 0]
    firsts = torch.full((rollout.count,), drawn.count).scatter_reduce(
        0, places[order], order, "amin"
    )
    found = firsts < drawn.count
    rows = Rows(rollout)
    for key, tensor in drawn.items():
        if key[-1] not in _SAMPLERS_SET:
            rows[key] = tensor[firsts * found]
    # The end of a slice is a cut to an estimator that runs on it, and none to one that ran before.
    return rows, found & (drawn.done[firsts * found] == rollout.done)


def _returns(record: Record, rows: Rows, found: Tensor) -> Returns:
    reward, value = _estimators_key(record, "reward"), _estimators_key(record, "value")
    target = rows[cast(Key, target_key(record, rows))].double()
    # What a team shares is repeated for each of its agents.
    columns = {
        key: tensor.double().expand_as(target)
        for key, tensor in rows.items()
        if tensor.shape[1] in (1, target.shape[1])
    }
    zeros = torch.zeros_like(target)
    done = _flag(columns, reward[:-1], "done", zeros)
    terminated = _flag(columns, reward[:-1], "terminated", done)
    applies_if(("next", *reward) in columns)
    next_value, valid = columns.get(("next", *value), zeros), found[:, None] & target.isfinite()
    if value in columns and ("next", *value) not in columns:
        # Within an episode it is the following row's. At a cut it is not known.
        next_value = columns[value][rows.successor]
        valid &= terminated | (found[rows.successor] & (rows.successor >= 0))[:, None]
    for mask in named(before_step(columns), *MASKS).values():
        valid &= mask.bool()
    return Returns(
        target=target,
        reward=columns[("next", *reward)],
        value=columns.get(value, zeros),
        next_value=torch.where(terminated, next_value.nan_to_num(), next_value),
        successor=rows.successor,
        done=done,
        terminated=terminated,
        valid=valid,
        has_critic=value in columns,
    )


def _flag(columns: dict[Key, Tensor], group: Key, name: str, otherwise: Tensor) -> Tensor:
    """Each agent's own flag, or else the team's."""
    team = columns.get(("next", name), otherwise)
    return columns.get(("next", *group, name), team).bool()


@note("rollout", 1)
def gammas(record: Record, rollout: TensorDictBase | None = None) -> dict[str, float]:
    """Each gamma that the user has set, by where."""
    owners = {
        "the advantage estimator": record.intent.estimator,
        _LOSS_ESTIMATOR: record.loss_estimator,
        "the loss": record.loss,
    }
    found = {place: discount_of(owner) for place, owner in owners.items()}
    # Beside another estimator, a loss may have built its default one by itself.
    if record.intent.estimator and math.isclose(
        found[_LOSS_ESTIMATOR] or 0, DEFAULT_GAMMA, abs_tol=1e-6
    ):
        del found[_LOSS_ESTIMATOR]
    return {place: gamma for place, gamma in found.items() if gamma is not None}


def compare_discounts(record: Record, applied: list[float], steps: int = 1) -> Findings:
    """Hold the gammas that are set against the factors of which one is the targets' discount."""
    asked = gammas(record)
    for at_first in record.notes(gammas):
        if not at_first.items() <= asked.items():  # the user anneals it
            return
        asked = at_first
    for place, gamma in (asked | record.reward_discounts).items():
        # The first factor may include a scale of the values. A higher power of gamma is no scale.
        powers = gamma ** torch.arange(steps + 1, steps + 10, dtype=torch.float64)
        is_a_power = gamma < 0.998 and (powers - applied[0]).abs().min() < 1e-4
        candidates = applied[:1] if is_a_power else applied
        if not any(math.isclose(factor, gamma**steps, abs_tol=1e-3) for factor in candidates):
            span = f" to n-step rows that span {steps} steps" if steps > 1 else ""
            yield DISCOUNT(
                f"the targets apply a discount of {applied[0]:.4g}{span}, and {place} has "
                f"gamma={gamma:.6g}"
            )


@VALUE_TARGETS.experiment("a plain loop gives the same returns")
def plain_loop(record: Record) -> Findings:
    """Fit the equation above to each rollout, and hold the ends of its episodes against it."""
    has_fitted = False
    for number, rollout, _ in record.notes(_estimates):
        rows, found = _in_time_order(record, number, rollout)
        yield from _misaligned(record, rollout, rows, found)
        returns = _returns(record, rows, found)
        if returns.inner.sum() < 6:
            continue
        if (discounts := returns.discounts(returns.inner)) is not None:
            has_fitted = True
            yield from _check_discounts(record, *discounts)
            yield from _check_ends(returns, discounts[0])
        elif returns.inner.sum() >= 10 and (why := _why_no_fit(record, returns)):
            yield NOT_RETURNS(f"in a rollout, {int(returns.inner.sum())} value targets {why}")
    applies_if(has_fitted)


def _misaligned(record: Record, rollout: Rows, rows: Rows, found: Tensor) -> Findings:
    """An estimator may have written to the rollout itself, which then shows each row's own."""
    for key in named(
        rollout.alike(rows), record.key("advantage")[-1], record.key("value_target")[-1]
    ):
        moved = ~same(rows[key], rollout[key])[found]
        are_its_own = (rollout.find(rows, [key]) != -1)[found].all()
        if moved.sum() > 2 and are_its_own and len(rollout[key].unique()) > 3:
            yield MISALIGNED(
                f"in {count_of(moved, 'rows')}, {key_name(key)!r} is not aligned: it was computed "
                "for another row"
            )


def _check_discounts(record: Record, gamma: float, trace: float) -> Findings:
    yield from compare_discounts(record, [gamma])
    if not -1e-3 < trace < gamma + 1e-3 < 1 + 2e-3:
        yield NOT_RETURNS(
            f"they follow from gamma = {gamma:.4g} and gamma * lambda = {trace:.4g}, where gamma "
            "and lambda should lie between 0 and 1"
        )


def _check_ends(returns: Returns, gamma: float) -> Findings:
    """Where a sum must stop, the target is the reward and any next value, and no more."""
    future, tolerance = returns.target - returns.reward, 10 * returns.tolerance
    if (wrong := (future.abs() > tolerance)[returns.terminated & returns.valid]).any():
        yield PAST_TERMINATION(
            f"at {count_of(wrong, 'terminated steps')}, the value target is not the reward: the "
            "return runs on across the episode's end"
        )
        return
    borders = ~returns.done & (returns.successor < 0)[:, None]
    cuts = {"truncated steps": returns.done, "last steps of a rollout": borders}
    for where, ends in cuts.items() if returns.has_critic else ():
        ends = ends & ~returns.terminated & returns.valid
        wrong = ((future - gamma * returns.next_value).abs() > tolerance)[ends]
        if wrong.any():
            how = (
                "does not bootstrap from its own next observation. A sum over flattened rows runs "
                "on into another environment or episode"
            )
            if (future[ends][wrong].abs() < tolerance).all():
                how = "is the bare reward"
            yield TRUNCATION(f"at {count_of(wrong, where)}, the value target {how}")


def _why_no_fit(record: Record, returns: Returns) -> str | None:
    """Say what else the targets are made of. None if they may be of a kind that is not known."""
    inner, core, usual, reward = returns.inner, returns.core, returns.usual, returns.reward
    if (factors := returns.fit(inner, *usual, slack=10)) is not None:  # scaled, or rounded
        return "fall as the reward rises" if factors[0] < -1e-3 and reward[inner].std() else None
    if returns.discounts(core) is not None:
        return (
            "are right until the step before an episode's end, as if the done flags were shifted, "
            "off by one"
        )
    hints = {
        "depend on their own state's value, as an advantage does, normalised or not": returns.value,
        "use the reward of the step before, off by one": reward.roll(1, 0),
        "use the reward of the step after, off by one": reward.roll(-1, 0),
        "follow from the step before, as if summed forwards": (returns.target - returns.value).roll(
            1, 0
        ),
    }
    for why, cause in hints.items():
        if returns.fit(inner & inner.roll(1, 0), *usual, cause) is not None:
            return why
    # At a termination the target is the reward, so that number must be somewhere.
    ends = returns.terminated & returns.valid
    is_somewhere = ((reward[ends][:, None] - returns.target.flatten()).abs() < 1e-6).any(1)
    is_in_place = (reward - returns.target)[ends].abs() < returns.tolerance
    if is_somewhere.all() and not is_in_place.all():
        return "belong to other rows, as after a reshape in place of a transpose"
    # Code of the user's that has plain rewards at the terminations means plain returns.
    is_plain = (
        record.estimator is None and ends.any() and is_in_place.all() and not record.intent.lags
    )
    if returns.has_critic and (is_plain or isinstance(record.estimator, _EXACT)):
        return (
            "fit no discounted sum of their own episode's rewards in time order, as if it ran "
            "along another dimension"
        )
    return None


@VALUE_TARGETS.experiment("advantages are returns less values")
def baseline(record: Record) -> Findings:
    """However it is normalised, an advantage rises with the target as it falls with the value."""
    critic = getattr(record.estimator, "value_network", None)
    if (
        isinstance(critic, nn.Module)
        and record.has_first_weights(critic)
        and record.learning_rollouts > 1
    ):
        yield STALE_CRITIC(f"after {record.age}, its critic still has the first weights")
    baselines = [estimate.baseline for estimate in record.notes(_estimates) if estimate.baseline]
    applies_if(baselines)
    by_target, by_value = baselines[0]
    if by_target <= 0 or not math.isclose(by_target, -by_value, rel_tol=2e-3):
        hint = ": they are on two scales" if by_target > 0 > by_value + 1e-3 * by_target else ""
        yield NOT_ADVANTAGES(
            f"the advantage is {by_target:.4g} times the value target, plus {by_value:.4g} times "
            f"the critic's value{hint}"
        )
