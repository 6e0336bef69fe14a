"""Sampled transitions are collected ones, and all of them get their turn."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torchrl.data import PrioritizedSampler, TensorStorage

from torchrl_ext.common.rollouts import TRAJ_IDS, key_name
from torchrl_ext.loop.replay import transitions_in_a_row
from torchrl_ext.loop_check.experiments.transitions import CROSSES_RESET
from torchrl_ext.loop_check.probe import Probe
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import (
    MASKS,
    STEPS,
    TERMINATED,
    Key,
    Rows,
    count_of,
    following,
    named,
    same,
)
from torchrl_ext.loop_check.stages import MINIBATCHES, VALUE_TARGETS, Findings, applies_if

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
SAME_PRIORITY = MINIBATCHES.fault(
    "priorities never updated",
    meaning="Every row that a prioritized buffer gives has the same priority.",
    so="prioritized replay draws uniformly.",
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

_WEIGHT = ("priority_weight",)
_LEAST_NEW = 48  # rows, of which a share can be told
_LONGEST_SPAN = 20  # steps in an n-step return


def _shared_observations(record: Record, rows: Rows) -> list[Key]:
    """The keys of the observations by which ``rows`` can be found among those collected."""
    collected = record.collected
    keys = record.observed(rows.alike(collected))
    if not record.is_complete or record.had_rows:  # an equal one may be a row that was not kept
        applies_if(_are_distinct(collected, keys))
    return keys


def origins(record: Record, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Find ``rows`` among those collected. Each result is negative where it cannot be told.

    Returns:
        The place at which each row starts, the place whose next observation it has, and the number
        of collected rows from the one to the other.
    """
    collected, keys = record.collected, _shared_observations(record, rows)
    starts = collected.find(rows, keys)
    arrivals, wanted = collected.side_by_side(following(keys)), rows.side_by_side(following(keys))
    ends, spans, place = torch.full_like(starts, -1), torch.full_like(starts, -1), starts
    for span in range(1, _LONGEST_SPAN + 1):
        arrives = (ends < 0) & (place >= 0) & same(arrivals[place], wanted)
        ends[arrives], spans[arrives] = place[arrives], span
        place = torch.where(place >= 0, collected.successor[place], -1)
    return starts, ends, spans


@MINIBATCHES.experiment("their rows are collected ones")
def intact(record: Record) -> Findings:
    """A row reaches the loss with the action, reward, flag and next observation that it had."""
    collected, drawn = record.collected, record.drawn
    starts, ends, spans = origins(record, drawn)
    yield from _why_not_found(record, starts, ends)
    applies_if((ends >= 0).sum() >= 8)
    single = (spans == 1) & (STEPS not in drawn)
    reward = ("next", *record.key("reward"))
    changed = {
        key: ~same(tensor, collected[key][starts]) & single
        for key, tensor in drawn.alike(collected).items()
    }
    if TERMINATED in changed:  # hindsight replay changes the flag together with the reward
        changed[TERMINATED] &= ~changed.get(reward, torch.tensor(False))
    for key, rows in changed.items():
        if rows.any() and (key[-1] == "action" or key == TERMINATED):
            yield CHANGED(f"{key_name(key)!r} is not the collected one in {count_of(rows, 'rows')}")
    for key, rows in named(changed, "reward").items():
        if rows.any() and (how := _misread(drawn[key][single], collected[key], starts[single])):
            yield CHANGED(f"in {count_of(rows[single], 'rows')}, the reward is {how}")
    # The collector may have summed several steps itself, and then ends a window further on.
    steps = collected.get(STEPS, torch.ones(collected.count, 1, dtype=torch.long))[:, 0]
    last = (ends + steps[ends] - 1).clamp(0, collected.count - 1)
    terminal = (ends >= 0) & (last != starts) & collected.terminated[last] & (steps[last] == 1)
    if (unmarked := ~drawn.terminated[terminal]).any():
        yield PAST_TERMINATION(
            f"{count_of(unmarked, 'n-step rows')} that end in a termination are not terminated"
        )


def _why_not_found(record: Record, starts: Tensor, ends: Tensor) -> Findings:
    """Name the cause of rows whose observation, or next observation, is not a collected one's."""
    collected, drawn = record.collected, record.drawn
    keys = _shared_observations(record, drawn)
    arrivals = collected.find(drawn, following(keys))
    astray = (starts >= 0) & (ends < 0) & ~drawn.terminated
    if astray.any() and record.is_complete and (arrivals != -1)[astray].all():
        ahead = (arrivals - starts)[astray]
        if ((ahead > 0) & (ahead < _LONGEST_SPAN)).all():
            finding = CROSSES_RESET(
                f"{count_of(astray, 'rows')} of minibatches end in a later episode"
            )
            yield replace(finding, fix="Stop each n-step window at the row where 'done' is set.")
        else:
            yield CHANGED(
                f"in {count_of(astray, 'rows')}, the next observation is that of another row"
            )
    blank = (starts == -1) & ~drawn.side_by_side([*keys, *following(keys)]).any(-1)
    if blank.any() and (starts != -1).any() and not named(drawn, *MASKS):
        yield CHANGED(
            f"{count_of(blank, 'rows')} were never collected: they are zeros, as empty slots are"
        )
    found = arrivals >= 0
    rebuilt = ~same(drawn.side_by_side(keys), collected.side_by_side(keys)[arrivals])[found]
    first = collected.episode_step[arrivals[found]] == 1
    at_starts, later = rebuilt[first].double().mean(), rebuilt[~first].double().mean()
    if first.sum() >= 4 and at_starts > 0.5 and later < 0.05:
        yield STARTS_CHANGED(
            f"{count_of(rebuilt[first], 'first rows of episodes')} have another observation, or "
            "frame stack, than was collected"
        )


def _misread(now: Tensor, collected: Tensor, places: Tensor) -> str | None:
    """Rewards may be scaled, clipped or added to. These changes are none of those."""
    then = collected[places]
    if same(now, then.trunc()).all() and now.abs().max() != 1:
        return "rounded to an integer, as by a dtype"
    changed, keeps_order = ~same(now, then), (now[then[:, 0].argsort(), 0].diff() >= 0).all()
    for shift in () if keeps_order else (-1, 1):
        if same(now, collected.roll(shift, 0)[places])[changed].double().mean() > 0.7:
            return "shifted: it is the neighbouring step's, off by one"
    return None


@MINIBATCHES.experiment("observations keep their scale")
def same_scale(record: Record) -> Findings:
    """Observations that reach the loss changed, as by augmentation, are spread as they were."""
    collected, drawn = record.collected, record.drawn
    applies_if(record.is_complete and not record.had_rows and drawn.count >= 16)
    shared = drawn.alike(collected)
    keys = sorted(record.inputs(shared.keys() & record.keys("in_keys")))
    if record.key("advantage") not in drawn:
        keys += sorted(shared.keys() & following(keys))
    applies_if(keys)
    for key in keys:
        then, now = collected[key].double().nan_to_num(), drawn[key].double().nan_to_num()
        if (collected.find(drawn, [key]) != -1).double().mean() > 0.1:
            continue
        is_rounded = now.equal(now.round()) and not then.equal(then.round())
        least, most = sorted([then.std(0).norm(), now.std(0).norm()])
        if is_rounded or most > 1.7 * least or (then.mean(0) - now.mean(0)).norm() > most > 0:
            applies_if(not record.is_offline)
            yield RESCALED(
                f"{key_name(key)!r} was collected between {then.min():.3g} and {then.max():.3g}, "
                f"and reaches the loss {'rounded, ' if is_rounded else ''}between {now.min():.3g} "
                f"and {now.max():.3g}"
            )


@MINIBATCHES.experiment("the buffer holds each new row once")
def all_stored(record: Record) -> Findings:
    """The buffer has room for a rollout, and holds the latest rows that were collected."""
    buffer, collected = record.buffer, record.collected
    applies_if(buffer is not None and len(buffer) and buffer.storage.ndim == 1)
    size = buffer.storage.max_size * transitions_in_a_row(buffer)
    if size < (rows := min(rollout.count for rollout in record.samples.rollouts)):
        yield LOST(f"the replay buffer holds {size:,} rows, and a rollout has {rows:,}")
    # An on-policy buffer is emptied for each rollout.
    applies_if(record.key("advantage") not in record.drawn and not record.estimator)
    applies_if(
        record.is_complete and not record.had_rows and isinstance(buffer.storage, TensorStorage)
    )
    stored = Rows.of(buffer.storage[: len(buffer)])
    keys = record.inputs(stored.alike(collected))
    applies_if(keys and TRAJ_IDS in collected and _are_distinct(collected, keys))
    places = collected.find(stored, keys)
    applies_if((places != -1).double().mean() > 0.4)  # or else they are stored in another form
    counts = torch.bincount(places[places >= 0], minlength=collected.count)
    # A stock trainer does not store its warm-up, which is a rule's to say.
    overwritten = collected.count - stored.count if stored.count == size else 0
    newest = torch.arange(collected.count) >= max(record.transitions_at_first_update, overwritten)
    # A loop may store whole episodes, and an n-step transform holds the latest rows back.
    episodes = collected[TRAJ_IDS][:, 0]
    is_due = newest & torch.isin(episodes, episodes[collected.done])
    missing = (counts == 0)[is_due & (collected.find(collected, keys) >= 0)]
    if len(missing) >= _LEAST_NEW and missing.double().mean() > 0.3:
        yield LOST(f"the replay buffer lacks {count_of(missing, 'newest rows')}")
    if (counts > 1).sum() >= 3:
        yield DUPLICATES(f"{count_of(counts > 1, 'collected rows')} are stored twice or more")


def _are_distinct(rows: Rows, keys: list[Key]) -> bool:
    """Whether nearly all rows can be told apart by ``keys``."""
    return len(rows.side_by_side(keys).unique(dim=0)) > 0.95 * rows.count


@MINIBATCHES.experiment("every row gets its turn")
def all_drawn(record: Record) -> Findings:
    """Minibatches differ, and come from every part of a rollout, new ones and last steps too."""
    collected, drawn = record.collected, record.drawn
    keys = record.inputs(drawn.alike(collected))
    applies_if(keys and len(record.samples.minibatches) >= 8 and not record.is_offline)
    batches = [minibatch.rows.side_by_side(keys) for minibatch in record.samples.minibatches]
    repeats = torch.tensor([first.equal(second) for first, second in pairwise(batches)])
    has_a_choice = record.buffer is not None and len(record.buffer) > 2 * len(batches[0])
    if has_a_choice and len(batches[0].unique(dim=0)) > 3 and repeats.double().mean() > 0.3:
        yield REPEATED(count_of(repeats, "updates reuse the same minibatch as the one before"))
    applies_if(not record.had_rows)
    ended, early = collected.terminated.double(), record.transitions_at_first_update
    expected = min(ended.mean(), ended[:early].mean()) * drawn.count
    if expected >= 15 and TERMINATED in drawn and not drawn.terminated.any():
        yield NO_ENDS(
            f"terminated rows are never among {drawn.count:,} drawn, and "
            f"{count_of(collected.terminated, 'collected')}"
        )
    places = collected.find(drawn, keys)
    applies_if(_are_distinct(collected, keys))
    places = places[places >= 0]
    before_last_update = record.samples.rollouts[: record.samples.minibatches[-1].rollout]
    seen = sum(rollout.count for rollout in before_last_update)
    if len(places) >= 64 and record.is_complete and places.max() < early <= seen / 2:
        yield REPEATED(f"no minibatch has a row after the first {early:,}, of {seen:,} collected")
    thirds = (3 * collected.place_in_rollout).long()
    never = set(thirds.tolist()) - set(thirds[places].tolist())
    if never and len(places.unique()) >= 48:
        part = ("first", "middle", "last")[min(never)]
        yield LOST(f"none of {len(places):,} drawn rows is from the {part} third of a rollout")


@MINIBATCHES.experiment("priorities count")
def priorities(record: Record) -> Findings:
    """Priorities come to differ, and the gradient changes with their importance weights."""
    sampler = getattr(record.buffer, "sampler", None)
    applies_if(isinstance(sampler, PrioritizedSampler) and sampler.alpha and sampler.beta)
    applies_if(_WEIGHT in record.drawn and record.updates >= 8)
    weights, batch, probe = record.drawn[_WEIGHT], record.minibatch, record.once(Probe)
    if same(weights, weights[:1]).all():
        yield SAME_PRIORITY(f"all {len(weights):,} rows that were drawn had the same priority")
    old = batch.get(_WEIGHT)
    if not probe.depends_on(batch, batch.copy().set(_WEIGHT, old * probe.noise(old).exp())):
        yield UNWEIGHTED(
            f"'priority_weight' goes down to {weights.min():.3g}, and changing it leaves the "
            "gradient as it is"
        )
