"""Measure how a loss that builds its own targets uses the reward and the next state's value.

A copy of the loss runs on some real rows, then with other rewards, and then with other next
observations. Its target is the last thing computed that moves in proportion to the reward.
"""

import math
import re
from functools import cached_property
from itertools import cycle, islice

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.common.numbers import some
from torchrl_ext.common.rollouts import MASK
from torchrl_ext.loop.estimators import ON_POLICY_LOSSES
from torchrl_ext.loop.recognise import is_known
from torchrl_ext.loop_check.experiments.minibatches import PAST_TERMINATION, origins
from torchrl_ext.loop_check.experiments.returns import (
    DISCOUNT,
    NOT_RETURNS,
    TRUNCATION,
    compare_discounts,
    gammas,
    target_key,
)
from torchrl_ext.loop_check.experiments.transitions import time_limit
from torchrl_ext.loop_check.probe import Probe, derivatives, reached
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import STEPS, Rows, after_step, count_of, following, leaves, named
from torchrl_ext.loop_check.stages import VALUE_TARGETS, Findings, applies_if
from torchrl_ext.loop_check.target_networks import target_pairs
from torchrl_ext.rules.policy_faults import batch_statistics

TRAINED_TARGET = VALUE_TARGETS.fault(
    "gradient through the target",
    meaning="Trained weights get a gradient from the next state's value.",
    so="the loss pulls the target towards the prediction, as well as the other way.",
    fix="Compute the target under torch.no_grad(), or detach() it, and keep the target network "
    "out of the optimizer.",
)
LOOKS_BACK = VALUE_TARGETS.fault(
    "target reads the current observation",
    meaning="The value target changes with the row's own observation.",
    so="part of the next state's value is taken a step early.",
    fix="Take the next value, the next action, its entropy bonus and double DQN's argmax at "
    "('next', ...), not at the current observation.",
)
NOISE = VALUE_TARGETS.fault(
    "wrong noise in the target",
    meaning="The value target has dropout in it, or one draw of noise for all rows.",
    so="the targets are noisier than they need be.",
    fix="Run the target network in eval() mode, and draw noise with randn_like(action).",
)


class Bootstrap:
    """How the results of a loss move with each input. A result is known by its place in the call.

    Attributes:
        terminated: Marks the terminated rows of the batch, as ``cut`` does the truncated ones and
            ``going`` all others.
        by_reward: The change of each result, as ``[rows, features]``, for higher rewards.
            ``by_next`` is that for other next observations, and ``by_now`` for other observations.
        moving: The results that move in proportion to the reward, and with the next observation.
        target: The value target, or else a TD error if the target is not seen by itself.
    """

    def __init__(self, record: Record) -> None:
        applies_if(not isinstance(record.loss, ON_POLICY_LOSSES))
        applies_if(target_key(record, leaves(record.minibatch)) is None)
        self.probe = probe = record.once(Probe)
        rows = self._pick_rows(record)
        size, keys = len(rows), record.observed(leaves(rows))
        self.push = 0.1 + 0.3 * torch.rand(size, 1, generator=probe.generator).double()
        self.batch = batch = _paying(record, rows, 0 * self.push)
        elsewhere = probe.moved(batch, following(keys))
        self.first = first = probe.recorded(batch)
        self.by_reward = first.changes(probe.recorded(_paying(record, batch, self.push)), size)
        self.by_next = first.changes(probe.recorded(elsewhere), size)
        self.by_now = first.changes(probe.recorded(probe.moved(batch, keys, 4)), size)
        changed = [(elsewhere[key] != batch[key]).reshape(size, -1) for key in following(keys)]
        self.has_other_next = torch.cat(changed, 1).any(-1).cpu()
        self._find_target()

    def _pick_rows(self, record: Record) -> TensorDictBase:
        """Return a minibatch of real rows of each kind, and mark their kinds."""
        examples = record.samples.examples
        applies_if(examples["on"])
        terminated, cut = examples["terminated"][:4], examples["cut"][:4]
        if not cut and time_limit(record):
            cut = [_truncated(row) for row in examples["on"][:4]]
        picked = terminated + cut
        picked += islice(cycle(examples["on"]), len(self.probe.odd_batch) - len(picked))
        shared = set.intersection(*(set(leaves(row)) for row in picked))
        rows = TensorDictBase.stack([row.select(*shared) for row in picked])
        places = torch.arange(len(picked))
        self.terminated, self.going = places < len(terminated), places >= len(terminated + cut)
        self.cut = ~self.terminated & ~self.going
        return rows.reshape(-1, *[1] * (record.minibatch.batch_dims - 1))

    def _find_target(self) -> None:
        results = self.first.results
        linear = [place for place in self.by_reward if self.reward_factor(place)]
        applies_if(linear)
        self.moving = [place for place in linear if self.by_next[place].any()]
        # A TD error moves with the reward too, and with the observation as the prediction does.
        predictions = [
            change for place, change in self.by_now.items() if results[place].tensor.requires_grad
        ]
        errors = [
            place
            for place in linear
            if any(_contains(self.by_now[place], prediction) for prediction in predictions)
        ]
        plain = [place for place in linear if place < min(errors, default=math.inf)]
        both = sorted(set(plain) & set(self.moving))
        self.target = (both or self.moving or plain or linear)[-1]
        self.is_seen_alone = self.target in plain and not results[self.target].tensor.requires_grad

    def reward_factor(self, place: int) -> float:
        """How far a result moves with the reward, if it moves in proportion. Otherwise 0."""
        return _factor(self.by_reward[place][self.going], self.push[self.going])

    @cached_property
    def moves_with_next(self) -> Tensor:
        """Mark the rows whose target moves with their next observation."""
        size = self.first.results[self.target].value.abs().max()
        return self.by_next[self.target].abs().amax(-1) > 1e-6 * size

    def discounts(self, rows: Tensor) -> list[float]:
        """The factors by which, on ``rows``, a target moves with a result that came before it."""
        factors = []
        for target in self.moving:
            sign = math.copysign(1, self.reward_factor(target))
            for place in range(target):
                if place in self.by_next:
                    change = self.by_next[place][rows]
                    factors.append(sign * _factor(self.by_next[target][rows], change))
        return list(filter(None, factors))


def _truncated(row: TensorDictBase) -> TensorDictBase:
    flags = named(after_step(leaves(row)), "done", "truncated")
    return row.copy().update({key: torch.ones_like(flag) for key, flag in flags.items()})


def _paying(record: Record, batch: TensorDictBase, push: Tensor) -> TensorDictBase:
    """Give the rows rewards that are small enough to pass any clipping."""
    batch = batch.copy()
    rewards = named(after_step(leaves(batch)), "reward", record.key("reward")[-1])
    applies_if(rewards)
    for key, reward in rewards.items():
        paid = (0.25 + push).to(reward.device, torch.result_type(reward, 1.0))
        batch.set(key, paid.reshape(-1, *[1] * (reward.ndim - 1)).expand_as(reward))
    return batch


def _factor(change: Tensor, cause: Tensor) -> float:
    """The number by which ``change`` is a multiple of ``cause``, or 0."""
    if cause.shape[1] not in (1, change.shape[1]) or not cause.any():
        return 0
    cause = cause.expand_as(change)
    factor = (change * cause).sum() / cause.square().sum()
    return float(factor) if (change - factor * cause).norm() < 2e-3 * change.norm() else 0


def _contains(change: Tensor, prediction: Tensor) -> bool:
    """Whether ``change`` has that of the prediction in it, on some row."""
    if prediction.shape != change.shape:
        return False
    return bool((torch.isclose(prediction.abs(), change.abs(), 1e-3, 0) & (change != 0)).any())


@VALUE_TARGETS.experiment("they bootstrap until a termination")
def bootstraps(record: Record) -> Findings:
    """The target moves with the next observation, except at a termination."""
    found = record.once(Bootstrap)
    # Otherwise it uses the next state in a way of its own, as a distributional loss does.
    applies_if(found.moving or not torch.cat(list(found.by_next.values()), 1).any())
    moves = found.moves_with_next
    going, terminated, cut = (
        moves[rows & found.has_other_next] for rows in (found.going, found.terminated, found.cut)
    )
    discounts = gammas(record).values()
    should_bootstrap = any(discounts) if discounts else record.once(target_pairs)
    if len(going) >= 4 and not going.any() and should_bootstrap:
        yield NOT_RETURNS(
            f"the target does not bootstrap: it ignores the next observation in all {len(going)} "
            "rows that end no episode"
        )
    if terminated.any():
        yield PAST_TERMINATION(
            "the target moves with the next observation in "
            f"{count_of(terminated, 'terminated rows')}"
        )
    paid = found.by_reward[found.target].abs().amax(-1)
    if found.terminated.any() and (paid[found.terminated] < 1e-3 * paid.max()).all():
        yield PAST_TERMINATION("the target ignores the reward in terminated rows")
    if len(cut) and not cut.any() and going.double().mean() > 0.8:
        yield TRUNCATION(
            f"the target ignores the next observation in all {len(cut)} truncated rows (time "
            "limit, done)"
        )


@VALUE_TARGETS.experiment("they apply gamma")
def discount(record: Record) -> Findings:
    """The target moves with the next state's value by gamma to the power of the row's steps."""
    if record.drawn.spans_steps and STEPS not in record.drawn and is_known(record.loss):
        yield DISCOUNT(
            "the minibatches hold n-step rewards, and no 'steps_to_next_obs' to say how many steps "
            "each spans. The loss gives all the same discount"
        )
    found = record.once(Bootstrap)
    rows = Rows.of(found.batch.exclude(MASK))
    steps = rows[STEPS][:, 0] if STEPS in rows else _spans(record, rows)
    steps = steps.masked_fill(~(found.going & found.moves_with_next), 0)
    longest = (steps == steps.max()) & (steps > 0)
    applies_if(longest.sum() >= 3)
    factors = found.discounts(longest)
    applies_if(factors)
    if factors[0] < 0:
        yield NOT_RETURNS("the next state's value and the reward enter it with opposite signs")
    yield from compare_discounts(record, list(map(abs, factors)), int(steps.max()))


def _spans(record: Record, rows: Rows) -> Tensor:
    """The steps that each row spans, or a negative number where that cannot be told."""
    if record.samples.rollouts:
        spans = origins(record, rows)[2]
        if (spans > 1).any() or record.postproc is not None:
            return spans
    return torch.ones(rows.count, dtype=torch.long)


@VALUE_TARGETS.experiment("they are constants of the next state")
def constant(record: Record) -> Findings:
    """No gradient flows through the target, and it depends on neither this state nor chance."""
    found = record.once(Bootstrap)
    probe, results = found.probe, found.first.results
    targets = [results[place].tensor for place in found.moving if not found.by_now[place].any()]
    live = [target for target in targets if target.requires_grad]
    pulls = derivatives(found.first.objective, live)
    used = [target.sum() for target, pull in zip(live, pulls, strict=True) if pull is not None]
    names = record.names_of(reached(probe.gradients(used)) & record.groups.keys())
    # TorchRL's losses hand the target the recurrent state that the trained network has computed.
    if names and not (record.states and is_known(record.loss)):
        yield TRAINED_TARGET(
            f"{len(names)} trained tensors get a gradient from the next state's value "
            f"({some(names)})"
        )
    moved = found.by_now[found.target].any(-1)
    if found.is_seen_alone and moved.any() and not any(map(batch_statistics, probe.modules)):
        yield LOOKS_BACK(f"the target changes with it in {count_of(moved, 'rows')}")
    by_chance = found.first.changes(probe.redrawn(found.batch), len(moved))[found.target].any(-1)
    if by_chance.any():
        yield from _why_random(record, found, by_chance)


def _why_random(record: Record, found: Bootstrap, by_chance: Tensor) -> Findings:
    """A sampled action or smoothing noise is meant. Dropout, or one draw for all rows, is not."""
    batch, results = record.minibatch, found.first.results
    action = batch.get(record.key("action"))
    draws = [result.value.shape for result in results if re.search("randn|normal", str(result.op))]
    one_row = {1, action.shape[batch.batch_dims :].numel()}
    if draws and {shape.numel() for shape in draws} <= one_row:
        yield NOISE(
            f"one draw of noise, of shape {list(draws[0])}, is shared by every row's target"
        )
    drops = any(re.search("bernoulli|dropout", str(result.op)) for result in results)
    if drops and not action.is_floating_point():  # DroQ means it
        yield NOISE(
            "dropout in train mode changes the target from call to call in "
            f"{count_of(by_chance, 'rows')}"
        )
