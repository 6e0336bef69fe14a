"""Measure how a loss that builds its own targets uses the reward and the next state's value.

A copy of the loss runs on some real rows, then with other rewards, then with other next
observations, and then with other observations. Its value target is the last thing computed that
moves in proportion to the reward, before the prediction is subtracted.
"""

import math
from functools import cached_property
from itertools import cycle, islice

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.common.rollouts import MASK
from torchrl_ext.loop.estimators import ON_POLICY_LOSSES
from torchrl_ext.loop.recognise import is_built_in
from torchrl_ext.loop_check.discounts import DISCOUNT, compare_discounts, gammas
from torchrl_ext.loop_check.experiments.minibatches import PAST_TERMINATION, origins_of
from torchrl_ext.loop_check.experiments.returns import NOT_RETURNS, TRUNCATION
from torchrl_ext.loop_check.experiments.transitions import time_limit
from torchrl_ext.loop_check.gradients import gradients_of, reached
from torchrl_ext.loop_check.preconditions import applies_if
from torchrl_ext.loop_check.probe import probe_of
from torchrl_ext.loop_check.record import Record, once_per_record
from torchrl_ext.loop_check.rows import (
    N_STEPS,
    RowTable,
    after_step,
    fraction,
    named,
    next_keys,
    tensors_by_key,
)
from torchrl_ext.loop_check.stages import VALUE_TARGETS, Findings
from torchrl_ext.loop_check.stored_returns import target_key
from torchrl_ext.loop_check.target_networks import target_pairs
from torchrl_ext.rules.policy_faults import batch_statistics

TRAINED_TARGET = VALUE_TARGETS.fault(
    "gradient through the target",
    meaning="Trained weights get a gradient from the next state's value.",
    so="the loss pulls the target towards the prediction, as well as the other way.",
    fix="Compute the target under torch.no_grad(), or detach() it, and keep the target network "
    "out of the optimizer.",
)
READS_CURRENT = VALUE_TARGETS.fault(
    "target reads the current observation",
    meaning="The value target changes with the row's own observation.",
    so="part of the next state's value is taken a step early.",
    fix="Take the next value, the next action, its entropy bonus and double DQN's argmax at "
    "('next', ...), not at the current observation.",
)
WRONG_NOISE = VALUE_TARGETS.fault(
    "wrong noise in the target",
    meaning="The value target has dropout in it, or one draw of noise for all rows.",
    so="the targets are noisier than they need be.",
    fix="Run the target network in eval() mode, and draw noise with randn_like(action).",
)

_ENDS = 4  # terminated rows in the batch, and as many truncated ones
_BASE_REWARD = 0.25  # with its raise it stays below 1, and so passes any clipping


class Bootstrap:
    """How the results of a loss move with each input. A result is known by its index in ``log``.

    Attributes:
        batch: Real rows of each kind, with a made-up reward.
        terminated: Marks its terminated rows. ``truncated`` and ``ongoing`` mark the others.
        has_other_next: Marks the rows whose next observation could be changed.
        log: That of the call on ``batch``.
        by_reward: The change of each result, as ``[rows, features]``, for higher rewards.
        by_next: The same for other next observations.
        by_current: The same for other observations.
        reward_factors: For the results that move in proportion to the reward, by how much.
        bootstrapped: Those of them that move with the next observation too.
        target: The value target, or else a TD error if the target is not seen by itself.
        is_target_alone: Whether it is seen by itself, and has no gradient.
    """

    def __init__(self, record: Record) -> None:
        applies_if(not isinstance(record.loss, ON_POLICY_LOSSES))
        applies_if(target_key(record, tensors_by_key(record.minibatch)) is None)
        probe = probe_of(record)
        size = len(probe.odd_batch)
        rows = self._pick_rows(record, size)
        keys = record.observation_keys(tensors_by_key(rows))
        raises = 0.1 + 0.3 * torch.rand(size, 1, generator=probe.generator).double()
        self.batch = batch = _with_rewards(record, rows, torch.full_like(raises, _BASE_REWARD))
        rewarded = _with_rewards(record, rows, _BASE_REWARD + raises)
        other_next = probe.perturbed(batch, next_keys(keys))
        other_current = probe.perturbed(batch, keys, scale=4)

        self.log = probe.logged(batch)
        self.by_reward = self.log.changes(probe.logged(rewarded), size)
        self.by_next = self.log.changes(probe.logged(other_next), size)
        self.by_current = self.log.changes(probe.logged(other_current), size)
        changed = [(other_next[key] != batch[key]).reshape(size, -1) for key in next_keys(keys)]
        self.has_other_next = torch.cat(changed, 1).any(-1).cpu()

        self.reward_factors = {
            index: factor
            for index, change in self.by_reward.items()
            if (factor := _factor(change[self.ongoing], raises[self.ongoing]))
        }
        applies_if(self.reward_factors)
        self.bootstrapped = [index for index in self.reward_factors if self.by_next[index].any()]
        self._find_target()

    def _pick_rows(self, record: Record, size: int) -> TensorDictBase:
        """Return a minibatch of real rows of each kind, and mark their kinds."""
        examples = record.samples.examples
        applies_if(examples["ongoing"])
        terminated, truncated = examples["terminated"][:_ENDS], examples["truncated"][:_ENDS]
        if not truncated and time_limit(record):  # no episode has lasted so long yet
            truncated = [_as_truncated(row) for row in examples["ongoing"][:_ENDS]]
        ends = terminated + truncated
        picked = [*ends, *islice(cycle(examples["ongoing"]), size - len(ends))]
        self.terminated = torch.arange(size) < len(terminated)
        self.ongoing = torch.arange(size) >= len(ends)
        self.truncated = ~self.terminated & ~self.ongoing
        shared = set.intersection(*(set(tensors_by_key(row)) for row in picked))
        rows = TensorDictBase.stack([row.select(*shared) for row in picked])
        # A loss on slices gets slices of one step.
        return rows.reshape(-1, *[1] * (record.minibatch.batch_dims - 1))

    def _find_target(self) -> None:
        """The target comes before the TD error, which moves with the reward too."""
        results = self.log.results
        predictions = [
            change
            for index, change in self.by_current.items()
            if results[index].tensor.requires_grad
        ]
        before_error = []
        for index in self.reward_factors:
            if any(_contains(self.by_current[index], change) for change in predictions):
                break
            before_error.append(index)
        both = set(before_error) & set(self.bootstrapped)
        self.target = max(both or self.bootstrapped or before_error or self.reward_factors)
        has_gradient = results[self.target].tensor.requires_grad
        self.is_target_alone = self.target in before_error and not has_gradient

    @cached_property
    def moves_with_next(self) -> Tensor:
        """Mark the rows whose target moves with their next observation."""
        size = self.log.results[self.target].value.abs().max()
        return self.by_next[self.target].abs().amax(-1) > 1e-6 * size

    def discounts(self, marked: Tensor) -> list[float]:
        """Return each factor by which a target moves with an earlier result, on ``marked`` rows.

        It is positive if that result enters with the same sign as the reward.
        """
        factors = []
        for target in self.bootstrapped:
            sign = math.copysign(1, self.reward_factors[target])
            effect = self.by_next[target][marked]
            for index, cause in self.by_next.items():
                if index < target and (factor := _factor(effect, cause[marked])):
                    factors.append(sign * factor)
        return factors


@once_per_record
def _bootstrap_of(record: Record) -> Bootstrap:
    return Bootstrap(record)


def _as_truncated(row: TensorDictBase) -> TensorDictBase:
    flags = named(after_step(tensors_by_key(row)), "done", "truncated")
    return row.copy().update({key: torch.ones_like(flag) for key, flag in flags.items()})


def _with_rewards(record: Record, batch: TensorDictBase, values: Tensor) -> TensorDictBase:
    """Return a shallow copy in which every agent of a row gets that row's one of ``values``."""
    batch = batch.copy()
    rewards = named(after_step(tensors_by_key(batch)), "reward", record.key("reward")[-1])
    applies_if(rewards)
    for key, reward in rewards.items():
        column = values.to(reward.device, torch.result_type(reward, 1.0))
        batch.set(key, column.reshape(-1, *[1] * (reward.ndim - 1)).expand_as(reward))
    return batch


def _factor(change: Tensor, cause: Tensor) -> float:
    """The number by which ``change`` is a multiple of ``cause``, or 0 if it is none."""
    if cause.shape[1] not in (1, change.shape[1]) or not cause.any():
        return 0
    cause = cause.expand_as(change)
    factor = (change * cause).sum() / cause.square().sum()
    return float(factor) if (change - factor * cause).norm() < 2e-3 * change.norm() else 0


def _contains(change: Tensor, prediction: Tensor) -> bool:
    """Whether, on some row, ``change`` is plus or minus the change of a prediction."""
    if prediction.shape != change.shape:
        return False
    return bool((torch.isclose(prediction.abs(), change.abs(), 1e-3, 0) & (change != 0)).any())


@VALUE_TARGETS.experiment("they bootstrap until a termination")
def targets_bootstrap(record: Record) -> Findings:
    """Give the copy other next observations and rewards, on ongoing, terminated and truncated rows.

    The target should move with the next observation except at a termination, and with the reward
    everywhere. If not, the loss masks with the wrong flag, or masks the wrong term.
    """
    bootstrap = _bootstrap_of(record)
    # A distributional loss, for one, uses the next state in a way that cannot be followed.
    applies_if(bootstrap.bootstrapped or not torch.cat([*bootstrap.by_next.values()], 1).any())
    moves, testable = bootstrap.moves_with_next, bootstrap.has_other_next
    ongoing = moves[bootstrap.ongoing & testable]
    truncated = moves[bootstrap.truncated & testable]

    discounts = gammas(record).values()
    should_bootstrap = any(discounts) if discounts else target_pairs(record)  # a bandit need not
    if len(ongoing) >= 4 and not ongoing.any() and should_bootstrap:
        yield NOT_RETURNS(
            "the target does not bootstrap: it ignores the next observation in all "
            f"{len(ongoing)} rows that end no episode"
        )
    yield from PAST_TERMINATION.in_rows(
        moves[bootstrap.terminated & testable],
        "terminated rows have a target that moves with the next observation",
    )
    by_reward = bootstrap.by_reward[bootstrap.target].abs().amax(-1)
    if fraction(by_reward[bootstrap.terminated] < 1e-3 * by_reward.max()) == 1:
        yield PAST_TERMINATION("the target ignores the reward in terminated rows")
    if fraction(truncated) == 0 and fraction(ongoing) > 0.8:
        yield TRUNCATION(
            f"the target ignores the next observation in all {len(truncated)} truncated rows "
            "(time limit, done)"
        )


@VALUE_TARGETS.experiment("they apply gamma")
def targets_apply_gamma(record: Record) -> Findings:
    """Give the copy other next observations, and divide the target's change by earlier results'.

    One of the quotients should be gamma, to the power of the steps that the row spans. If none is,
    the loss has another gamma, applies it twice, or takes an n-step row for a single step.
    """
    if record.drawn.is_n_step and N_STEPS not in record.drawn and is_built_in(record.loss):
        yield DISCOUNT(
            "the minibatches hold n-step rewards, and no 'steps_to_next_obs' to say how many steps "
            "each spans. The loss gives all the same discount"
        )
    bootstrap = _bootstrap_of(record)
    steps = _steps_spanned(record, RowTable.of(bootstrap.batch.exclude(MASK)))
    steps = steps.masked_fill(~(bootstrap.ongoing & bootstrap.moves_with_next), 0)
    longest = (steps == steps.max()) & (steps > 0)
    applies_if(longest.sum() >= 3)
    factors = bootstrap.discounts(longest)
    applies_if(factors)
    if factors[0] < 0:
        yield NOT_RETURNS("the next state's value and the reward enter it with opposite signs")
    yield from compare_discounts(record, list(map(abs, factors)), int(steps.max()))


def _steps_spanned(record: Record, rows: RowTable) -> Tensor:
    """The steps that each row spans, or a negative number where that cannot be told."""
    if N_STEPS in rows:
        return rows[N_STEPS][:, 0]
    if record.samples.rollouts:
        spans = origins_of(record, rows).spans
        if (spans > 1).any() or record.postproc is not None:
            return spans
    return torch.ones(rows.count, dtype=torch.long)


@VALUE_TARGETS.experiment("they are constants of the next state")
def targets_are_constants(record: Record) -> Findings:
    """Differentiate through the copy's target, and give it other observations and random numbers.

    No trained weight should get a gradient through it, or else it is not detached. It should not
    move with the row's own observation, or else part of it is taken a step early. It may be random,
    but not by dropout, nor by one draw for all rows.
    """
    bootstrap, probe = _bootstrap_of(record), probe_of(record)
    log = bootstrap.log
    targets = {
        index: log.results[index].tensor
        for index in bootstrap.bootstrapped
        if not bootstrap.by_current[index].any()
    }
    in_objective = [targets[index] for index in gradients_of(log.objective, targets)]
    trained = reached(probe.gradients(*in_objective)) & record.learning_rates.keys()
    # TorchRL's losses hand the target the recurrent state that the trained network has computed.
    if not (record.state_keys and is_built_in(record.loss)):
        yield from TRAINED_TARGET.in_tensors(
            record.names_of(trained), "trained tensors get a gradient from the next state's value"
        )
    # CrossQ normalises the current and the next observations as one batch.
    if bootstrap.is_target_alone and not any(map(batch_statistics, probe.modules)):
        moved = bootstrap.by_current[bootstrap.target].any(-1)
        yield from READS_CURRENT.in_rows(moved, "rows have a target that changes with it")
    yield from _check_noise(record, bootstrap)


def _check_noise(record: Record, bootstrap: Bootstrap) -> Findings:
    """A sampled action or smoothing noise is meant. Dropout, or one draw for all rows, is not."""
    log, batch = bootstrap.log, bootstrap.batch
    redrawn = probe_of(record).logged_with_other_noise(batch)
    is_random = log.changes(redrawn, len(batch))[bootstrap.target].any(-1)
    if not is_random.any():
        return
    action = batch.get(record.key("action"))
    sizes = {result.value.numel() for result in log.results_of("randn|normal")}
    if sizes and sizes <= {1, action[0].numel()}:
        yield WRONG_NOISE(
            f"one draw of noise, of size {max(sizes)}, is shared by every row's target"
        )
    if log.results_of("bernoulli|dropout") and not action.is_floating_point():  # DroQ means it
        yield from WRONG_NOISE.in_rows(
            is_random, "rows have a target that dropout in train mode changes from call to call"
        )
