"""Sampled transitions are collected ones, and all of them get their turn.

A row of a minibatch is looked up among the collected rows by its observation. What else it carries
can then be compared with what was collected.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torchrl.data import PrioritizedSampler, TensorStorage

from torchrl_ext.common.rollouts import TRAJ_IDS, Key, key_name
from torchrl_ext.loop.replay import transitions_in_a_row
from torchrl_ext.loop_check.experiments.transitions import CROSSES_RESET
from torchrl_ext.loop_check.preconditions import applies_if, required
from torchrl_ext.loop_check.probe import probe_of
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import (
    MASKS,
    MISSING,
    N_STEPS,
    TERMINATED,
    RowTable,
    count_of,
    fraction,
    named,
    next_keys,
    same,
)
from torchrl_ext.loop_check.stages import MINIBATCHES, VALUE_TARGETS, Findings
from torchrl_ext.rules.storing import frozen_priorities

CHANGED = MINIBATCHES.fault(
    "rows changed on the way",
    meaning="A row reaches the loss with another action, reward, flag or next observation than was "
    "collected.",
    so="the loss learns from transitions that never happened.",
    fix="Look at the code and the buffer's transforms between the collector and the loss. Move or "
    "shuffle whole rows, store the action that was taken, and leave 'terminated' as it is. Code "
    "that relabels goals must work out the reward and 'terminated' anew.",
)
STARTS_CHANGED = MINIBATCHES.fault(
    "episode starts rebuilt wrongly",
    meaning="The first rows of episodes, and no others, reach the loss with other observations.",
    so="the network is trained on frames of the previous episode.",
    fix="Stack frames with CatFrames, which starts anew where 'done' or 'is_init' is set.",
)
RESCALED = MINIBATCHES.fault(
    "loss sees other observations",
    meaning="Observations reach the loss on another scale than they were collected on, or rounded.",
    so="the network is trained on inputs unlike those that it acts or bootstraps on.",
    fix="Scale or normalise in the environment, with a transform. In the buffer, give a transform "
    "both the key and its ('next', ...) entry, and keep the dtype.",
)
LOST = MINIBATCHES.fault(
    "rows lost",
    meaning="Many collected rows are never stored, or part of each rollout is never sampled.",
    so="transitions that were paid for are never trained on.",
    fix="Give the storage room for a whole rollout, store every rollout whole, and draw from all "
    "of its rows. On a trainer, ThrottledOptimizerHook does the storing.",
)
DUPLICATES = MINIBATCHES.fault(
    "repeated rows",
    meaning="The replay buffer holds some transitions more than once.",
    so="they are drawn more often than the others, and crowd them out.",
    fix="Store each transition once, as it is collected, and not in each epoch or again at an "
    "episode's end.",
)
REPEATED = MINIBATCHES.fault(
    "same minibatch every time",
    meaning="Updates reuse one minibatch, or sample only from the oldest rows.",
    so="the learner overfits a few rows, and never sees the others.",
    fix="Do not seed a generator in the loop, and sample anew for each gradient step, from the "
    "whole buffer.",
)
NO_ENDS = MINIBATCHES.fault(
    "terminations never sampled",
    meaning="Terminated rows are collected, and are in no minibatch.",
    so="the learner never sees an episode end, or its final reward.",
    fix="Draw slices with TrajectorySampler, which gives every step its turn.",
)
SAME_PRIORITY = MINIBATCHES.fault_of(
    frozen_priorities,
    meaning="Every row that a prioritized buffer gives has the same priority.",
    fix="Call the buffer's update_tensordict_priority(minibatch) after the loss (on a trainer, at "
    "'post_loss'), and have the loss write the TD error under the buffer's priority_key.",
)
UNWEIGHTED = MINIBATCHES.fault(
    "importance weights ignored",
    meaning="The gradient does not depend on a prioritized buffer's importance weights.",
    so="rows with a high priority count for too much, and the values are biased.",
    fix="Multiply each row's loss by 'priority_weight'. For no correction, set beta=0.",
)
PAST_TERMINATION = VALUE_TARGETS.fault(
    "bootstraps past terminations",
    meaning="At a termination, the value target is something other than the reward.",
    so="a terminal state seems to be worth something, or its reward is lost.",
    fix="Use reward + gamma * (1 - terminated) * next_value, with the flags under 'next', and "
    "any entropy bonus inside next_value. Stop every sum over steps where 'done' is set.",
)

_PRIORITY_WEIGHT = ("priority_weight",)
_ENOUGH_ROWS = 48  # that a share of them, or the lack of a third, is no accident
_LONGEST_SPAN = 20  # steps in an n-step return
_EXPECTED_ENDS = 15  # where so many terminations should be drawn, none is once in 3 million runs


class Origins(NamedTuple):
    """Where some rows lie among the collected ones. Each is ``[rows]``, and negative if unknown.

    Attributes:
        starts: The index of the collected row with the same observation.
        ends: That of the row of the same episode with the same next observation.
        spans: The number of collected rows from the one to the other: n for an n-step row.
    """

    starts: Tensor
    ends: Tensor
    spans: Tensor


def origins_of(record: Record, rows: RowTable) -> Origins:
    """Find ``rows`` among those collected, or end the experiment if they cannot be told apart."""
    collected = record.collected
    keys = _lookup_keys(record, rows)
    starts = collected.find(rows, keys)
    arrivals = collected.columns(next_keys(keys))
    wanted = rows.columns(next_keys(keys))
    ends, spans = torch.full_like(starts, MISSING), torch.full_like(starts, MISSING)
    # Walk along each row's episode until its next observation comes up.
    current = starts
    for span in range(1, _LONGEST_SPAN + 1):
        arrives = (ends < 0) & (current >= 0) & same(arrivals[current], wanted)
        ends[arrives] = current[arrives]
        spans[arrives] = span
        current = torch.where(current >= 0, collected.successor[current], MISSING)
    return Origins(starts, ends, spans)


def _lookup_keys(record: Record, rows: RowTable) -> list[Key]:
    keys = record.observation_keys(rows.shared_with(record.collected))
    # Where observations recur, an equal one may belong to a row that the record does not have.
    applies_if(record.has_all_rows or record.collected.are_distinct(keys))
    return keys


@MINIBATCHES.experiment("their rows are collected ones")
def rows_are_intact(record: Record) -> Findings:
    """Look up each row of the minibatches, and compare it with the collected one.

    It should have the action, reward, termination and next observation that it had, or those of an
    n-step window within its episode. If not, something between collector and loss mixes up rows.
    """
    collected, drawn = record.collected, record.drawn
    starts, ends, spans = origins_of(record, drawn)
    yield from _explain_unmatched(record, starts, ends)
    applies_if((ends >= 0).sum() >= 8)

    is_one_step = (spans == 1) & (N_STEPS not in drawn)
    shared = drawn.shared_with(collected)

    def changed(key: Key) -> Tensor:
        if key not in shared:
            return torch.zeros_like(is_one_step)
        return ~same(drawn[key], collected[key][starts]) & is_one_step

    for key in named(shared, "action"):
        yield from CHANGED.in_rows(
            changed(key), f"rows have another {key_name(key)!r} than was collected"
        )
    # Hindsight replay changes the flag together with the reward.
    flipped = changed(TERMINATED) & ~changed(("next", *record.key("reward")))
    yield from CHANGED.in_rows(flipped, "rows have another 'next.terminated' than was collected")
    for key in named(shared, "reward"):
        if changed(key).any():
            yield from _explain_reward(drawn[key][is_one_step], collected[key], starts[is_one_step])

    # The collector may have summed several steps itself, and then ends a window further on.
    steps = collected.get(N_STEPS, torch.ones(collected.count, 1, dtype=torch.long))[:, 0]
    last = (ends + steps[ends] - 1).clamp(0, collected.count - 1)
    is_a_window = (ends >= 0) & (last != starts)
    is_terminal = is_a_window & collected.terminated[last] & (steps[last] == 1)
    yield from PAST_TERMINATION.in_rows(
        ~drawn.terminated[is_terminal], "n-step rows that end in a termination are not terminated"
    )


def _explain_unmatched(record: Record, starts: Tensor, ends: Tensor) -> Findings:
    """Name the cause of rows whose observation, or next observation, is not a collected one's."""
    collected, drawn = record.collected, record.drawn
    keys = _lookup_keys(record, drawn)
    arrivals = collected.find(drawn, next_keys(keys))

    # Both observations were collected, but the one does not lead to the other.
    astray = (starts >= 0) & (ends < 0) & ~drawn.terminated
    if astray.any() and record.is_complete and (arrivals != MISSING)[astray].all():
        ahead = (arrivals - starts)[astray]
        if ((ahead > 0) & (ahead < _LONGEST_SPAN)).all():
            finding = CROSSES_RESET(count_of(astray, "rows of minibatches end in a later episode"))
            yield replace(finding, fix="Stop each n-step window at the row where 'done' is set.")
        else:
            yield CHANGED(count_of(astray, "rows have the next observation of another row"))

    # Padding is zeros too, but comes with a mask.
    if (starts != MISSING).any() and not named(drawn, *MASKS):
        blank = (starts == MISSING) & ~drawn.columns([*keys, *next_keys(keys)]).any(-1)
        yield from CHANGED.in_rows(
            blank, "rows were never collected: they are zeros, as empty slots are"
        )

    # A row whose observation alone was rebuilt can be found by its next one.
    found = arrivals >= 0
    rebuilt = ~same(drawn.columns(keys), collected.columns(keys)[arrivals])[found]
    first = collected.episode_step[arrivals[found]] == 1
    if first.sum() >= 4 and fraction(rebuilt[first]) > 0.5 and fraction(rebuilt[~first]) < 0.05:
        yield STARTS_CHANGED(
            f"{count_of(rebuilt[first], 'first rows of episodes')} have another observation, or "
            "frame stack, than was collected"
        )


def _explain_reward(drawn: Tensor, collected: Tensor, indices: Tensor) -> Findings:
    """Rewards may be scaled, clipped or added to. Look for two changes that are none of those."""
    original = collected[indices]
    changed = ~same(drawn, original)
    rewards = count_of(changed, "rewards")
    is_a_sign = drawn.abs().max() == 1  # as on Atari
    if same(drawn, original.trunc()).all() and not is_a_sign:
        yield CHANGED(f"{rewards} are rounded to an integer, as by a dtype")
    keeps_order = (drawn[original[:, 0].argsort(), 0].diff() >= 0).all()
    for shift in (-1, 1):
        is_the_neighbours = same(drawn, collected.roll(shift, 0)[indices])
        if not keeps_order and fraction(is_the_neighbours[changed]) > 0.7:
            yield CHANGED(f"{rewards} are shifted: each is the neighbouring step's, off by one")


@MINIBATCHES.experiment("observations keep their scale")
def observations_keep_their_scale(record: Record) -> Findings:
    """Where observations reach the loss changed, compare their spread with the collected ones'.

    Augmentation changes them and keeps their spread. Another mean or spread, or rounding, means
    that the network is trained on other inputs than it acts on.
    """
    collected, drawn = record.collected, record.drawn
    applies_if(record.has_all_rows and drawn.count >= 16)
    shared = drawn.shared_with(collected).keys()
    keys = sorted(record.inputs(shared & record.keys("in_keys")))
    if not record.has_advantages:  # the loss reads the next observation too
        keys += sorted(shared & next_keys(keys))
    applies_if(keys)
    for key in keys:
        then, now = collected[key].double().nan_to_num(), drawn[key].double().nan_to_num()
        is_changed = fraction(collected.contains(drawn, [key])) <= 0.1
        if is_changed and _are_spread_differently(then, now):
            applies_if(not record.is_offline)
            yield RESCALED(
                f"{key_name(key)!r} was collected between {then.min():.3g} and {then.max():.3g}, "
                f"and reaches the loss scaled or rounded, between {now.min():.3g} and "
                f"{now.max():.3g}"
            )


def _are_spread_differently(then: Tensor, now: Tensor) -> bool:
    is_rounded = now.equal(now.round()) and not then.equal(then.round())
    smaller, larger = sorted([then.std(0).norm(), now.std(0).norm()])
    shift = (then.mean(0) - now.mean(0)).norm()
    return bool(is_rounded or larger > 1.7 * smaller or shift > larger > 0)


@MINIBATCHES.experiment("the buffer holds each new row once")
def rows_are_stored_once(record: Record) -> Findings:
    """Look up the replay buffer's rows among the collected ones.

    It should have room for a rollout, and hold each of the latest rows once. If not, the code that
    stores them skips some, or runs more than once.
    """
    buffer, collected = required(record.buffer), record.collected
    applies_if(len(buffer) and buffer.storage.ndim == 1)
    capacity = buffer.storage.max_size * transitions_in_a_row(buffer)
    smallest = min(rollout.count for rollout in record.samples.rollouts)
    if capacity < smallest:
        yield LOST(f"the replay buffer holds {capacity:,} rows, and a rollout has {smallest:,}")

    # An on-policy buffer is emptied for each rollout.
    applies_if(not (record.has_advantages or record.estimator))
    applies_if(record.has_all_rows and TRAJ_IDS in collected)
    applies_if(isinstance(buffer.storage, TensorStorage))  # another kind may be slow to read whole
    stored = RowTable.of(buffer.storage[: len(buffer)])
    keys = record.shared_inputs(stored)
    applies_if(keys and collected.are_distinct(keys))
    indices = collected.find(stored, keys)
    applies_if(fraction(indices != MISSING) > 0.4)  # or else they are stored in another form
    counts = torch.bincount(indices[indices >= 0], minlength=collected.count)

    # A stock trainer does not store its warm-up, which a static rule reports.
    overwritten = collected.count - stored.count if stored.count == capacity else 0
    is_new = torch.arange(collected.count) >= max(record.transitions_at_first_update, overwritten)
    # A loop may store whole episodes, and an n-step transform holds the latest rows back.
    episodes = collected[TRAJ_IDS][:, 0]
    has_ended = torch.isin(episodes, episodes[collected.done])
    is_unique = collected.find(collected, keys) >= 0
    missing = (counts == 0)[is_new & has_ended & is_unique]
    if len(missing) >= _ENOUGH_ROWS and fraction(missing) > 0.3:
        yield LOST(f"the replay buffer lacks {count_of(missing, 'newest rows')}")
    if (counts > 1).sum() >= 3:
        yield DUPLICATES(f"{count_of(counts > 1, 'collected rows')} are stored twice or more")


@MINIBATCHES.experiment("every row gets its turn")
def rows_get_their_turn(record: Record) -> Findings:
    """Compare the minibatches with each other, and see which collected rows they have.

    They should differ, and have terminations, new rows, and rows from every part of a rollout. If
    not, the sampler is stuck, or draws from too small a range.
    """
    collected, drawn = record.collected, record.drawn
    minibatches = record.samples.minibatches
    keys = record.shared_inputs(drawn)
    applies_if(keys)
    applies_if(len(minibatches) >= 8 and not record.is_offline)

    batches = [minibatch.rows.columns(keys) for minibatch in minibatches]
    repeats = torch.tensor([first.equal(second) for first, second in pairwise(batches)])
    has_a_choice = record.buffer is not None and len(record.buffer) > 2 * len(batches[0])
    if has_a_choice and len(batches[0].unique(dim=0)) > 3 and fraction(repeats) > 0.3:
        yield REPEATED(count_of(repeats, "updates reuse the same minibatch as the one before"))

    applies_if(not record.had_rows)
    early = record.transitions_at_first_update
    chance = min(fraction(collected.terminated), fraction(collected.terminated[:early]))
    is_expected = chance * drawn.count >= _EXPECTED_ENDS
    if is_expected and TERMINATED in drawn and not drawn.terminated.any():
        yield NO_ENDS(
            f"terminated rows are never among {drawn.count:,} drawn, and "
            f"{count_of(collected.terminated, 'collected')}"
        )

    applies_if(collected.are_distinct(keys))
    indices = collected.find(drawn, keys)
    indices = indices[indices >= 0]
    available = sum(rows.count for rows in record.samples.rollouts[: minibatches[-1].rollout])
    if len(indices) >= 64 and record.is_complete and indices.max() < early <= available / 2:
        yield REPEATED(
            f"no minibatch has a row after the first {early:,}, of {available:,} collected"
        )

    thirds = (3 * collected.position_in_rollout).long()
    never_drawn = set(thirds.tolist()) - set(thirds[indices].tolist())
    if never_drawn and len(indices.unique()) >= _ENOUGH_ROWS:
        third = ("first", "middle", "last")[min(never_drawn)]
        yield LOST(f"none of {len(indices):,} drawn rows is from the {third} third of a rollout")


@MINIBATCHES.experiment("priorities count")
def priorities_count(record: Record) -> Findings:
    """Under prioritized replay, look at the importance weights, and give the copy other ones.

    They should come to differ, or else nothing writes priorities back. The gradient should change
    with them, or else the loss does not correct for the sampling.
    """
    sampler = getattr(record.buffer, "sampler", None)
    applies_if(isinstance(sampler, PrioritizedSampler) and sampler.alpha and sampler.beta)
    applies_if(record.updates >= 8)
    weights = required(record.drawn.get(_PRIORITY_WEIGHT))
    batch, probe = record.minibatch, probe_of(record)
    if same(weights, weights[:1]).all():
        yield SAME_PRIORITY(f"all {len(weights):,} rows that were drawn had the same priority")
    weight = batch.get(_PRIORITY_WEIGHT)
    reweighted = batch.copy().set(_PRIORITY_WEIGHT, weight * probe.noise(weight).exp())
    if not probe.tells_apart(batch, reweighted):
        yield UNWEIGHTED(
            f"'priority_weight' goes down to {weights.min():.3g}, and changing it leaves the "
            "gradient as it is"
        )
