"""Within an episode each transition leads to the next, and nothing crosses a reset.

These experiments read the rollouts as the collector gave them. They cannot follow rows that an
n-step transform has already summed.
"""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import StepCounter

from torchrl_ext.common.rollouts import DONE, MASK, key_name
from torchrl_ext.host.environments import step_limit
from torchrl_ext.loop_check.notes import note
from torchrl_ext.loop_check.policy_copy import PolicyCopy
from torchrl_ext.loop_check.preconditions import applies_if
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import (
    TERMINATED,
    RowTable,
    count_of,
    fraction,
    named,
    next_keys,
    same,
    tensors_by_key,
)
from torchrl_ext.loop_check.stages import TRANSITIONS, Findings
from torchrl_ext.rules.collection import shared_instance, shared_slots
from torchrl_ext.rules.objects import objects_in

BROKEN_CHAIN = TRANSITIONS.fault(
    "rows do not follow each other",
    meaning="Within an episode, a row's next observation is not the following row's observation.",
    so="the loss bootstraps from a state that the action did not lead to.",
    fix="Treat an observation and its ('next', ...) entry alike, best with a transform of the "
    "environment, and mark every reset with 'done'.",
)
ALIASED = TRANSITIONS.fault(
    "observation equals the next",
    meaning="Every row's observation is identical to its next observation, though the state "
    "changes.",
    so="the learner sees no effect of any action.",
    fix="Have the environment return a new array at each step, with copy() or clone(), and not "
    "one that it changes in place.",
)
CROSSES_RESET = TRANSITIONS.fault(
    "row crosses a reset",
    meaning="A row starts in one episode and ends in another.",
    so="the learner takes a reset for an effect of the action, and bootstraps across it.",
    fix="Let the collector reset the environment. One that resets itself (autoreset) must give "
    "its final observation as the last row's next one, and no row for the reset.",
)
STATE_MISHANDLED = TRANSITIONS.fault(
    "recurrent state mishandled",
    meaning="The policy's hidden state is lost between steps, or kept across a reset.",
    so="the policy does not act on the memory of its own episode.",
    fix="Append InitTracker() and the module's make_tensordict_primer() to the environment, and "
    "clear the hidden state wherever 'is_init' is set.",
)
KEEPS_MEMORY = TRANSITIONS.fault(
    "memory outlives the episode",
    meaning="The environment, a frame stack or the policy remembers the previous episode.",
    so="an episode's start depends on the previous episode.",
    fix="Clear counters, frame stacks and any other history at each reset. In a policy, clear the "
    "state wherever 'is_init' is set, which InitTracker() provides.",
)
VALUES_NOT_FINITE = TRANSITIONS.fault(
    "values not finite",
    meaning="An observation, action, reward, advantage or value target that is read is NaN or "
    "infinite.",
    so="one update on such a row spoils the weights.",
    fix="Find where the environment, a normaliser or an op divides by zero or overflows.",
)
FLAGS_DISAGREE = TRANSITIONS.fault(
    "done flags disagree",
    meaning="A terminated row is not done, or a done row is neither terminated nor truncated.",
    so="an episode runs on after its end, or the loss bootstraps from a terminal state.",
    fix="Set done = terminated | truncated, and terminated wherever nothing more can be earned.",
)
TIME_LIMIT = TRANSITIONS.fault(
    "time limit as termination",
    meaning="Episodes are terminated at a fixed length that the observation does not show.",
    so="the value of a state that happens to be last is taken to be 0.",
    fix="Report the time limit as truncated, with terminated=False, as StepCounter(max_steps) "
    "does. If the task really ends then, add the time to the observation.",
)
ONE_INSTANCE = TRANSITIONS.fault_of(
    shared_instance,
    meaning="Several slots of a batched environment hold the same instance.",
    fix="Have the function that makes an environment build a new one on every call.",
)

_HISTORY_ROWS = 64  # in which features are compared pair by pair
_MAX_DRIFT = 0.05  # of an output's size; a running normaliser drifts by far less in a few steps
_MOSTLY = 0.7  # of suspect rows must jump; by chance, only a few lie outside the usual range


def _single_steps(record: Record) -> RowTable:
    applies_if(not record.collected.is_n_step)
    return record.collected


def _links(record: Record, rows: RowTable) -> tuple[Tensor, Tensor]:
    """The indices of the rows that have a successor, and of those successors."""
    linked = rows.successor >= 0
    if getattr(record.collector, "reset_at_each_iter", False):  # no link to the next rollout
        linked &= rows.has_neighbour & (rows.successor == torch.arange(rows.count) + 1)
    applies_if(linked.any())
    return linked.nonzero()[:, 0], rows.successor[linked]


@TRANSITIONS.experiment("rows chain")
def rows_chain(record: Record) -> Findings:
    """Compare each row's next observation with its own, and with the following row's.

    It should equal the following row's, or else something has changed one side alone. It should
    differ from its own, or else the two share memory, in the rollout or on the way to the loss.
    """
    for cause in shared_slots(record):
        yield ONE_INSTANCE(cause.evidence)
    rows = _single_steps(record)
    earlier, later = _links(record, rows)
    for key in record.observation_keys(rows):
        broken = ~same(rows[("next", *key)][earlier], rows[key][later])
        applies_if(record.postproc is None or fraction(broken) < 0.5)  # it may sum several steps
        yield from BROKEN_CHAIN.in_rows(
            broken,
            f"rows end in one {key_name(key)!r}, and the following row starts from another, or "
            "repeats a stale observation",
        )
    observations, _ = record.observations(rows)
    if same(observations[earlier], observations[later]).all():
        return  # the observation really is constant within an episode
    for table in (rows, record.drawn):
        equal = same(*record.observations(table))[~table.done]
        if len(equal) >= 8 and equal.all():
            yield ALIASED(
                f"they are identical in all {len(equal):,} rows, as if they shared memory"
            )


@TRANSITIONS.experiment("none crosses a reset")
def none_crosses_a_reset(record: Record) -> Findings:
    """Measure how far the observation jumps in the rows beside a reset.

    It should change about as much as in other rows. A larger jump means that the row starts in one
    episode and ends in another, as happens with an environment that resets itself.
    """
    rows = _single_steps(record)
    before, after = record.observations(rows)
    ends = rows.before_reset
    firsts = ends.roll(1)
    applies_if(ends.sum() >= 2)

    def check(suspects: Tensor, what: str, min_suspects: int = 2, min_usual: int = 4) -> Findings:
        usual = ~rows.done & ~firsts & ~suspects & rows.has_neighbour.roll(1)
        if usual.sum() >= min_usual and suspects.sum() >= min_suspects:
            jumped = _outliers(after - before, usual)[suspects]
            if fraction(jumped) > _MOSTLY:
                yield CROSSES_RESET(count_of(jumped, what))

    starts_blank = not before[firsts].any() and before.shape[1] > 1
    if same(after[ends], before[firsts]).all():
        # The reset lies in the last row or in the first. After a termination, the last row's next
        # observation is never used.
        yield from check(
            ends & ~rows.terminated,
            "truncated rows end in the first observation of the next episode, not the final one",
        )
        yield from check(
            firsts, "episodes start with a step across the reset, from the last one's end"
        )
    elif starts_blank and _is_a_state(before[~firsts], after[~firsts]):
        yield from check(
            firsts, "episodes have a first observation of zeros, far from their second"
        )
    else:  # Nothing points to these rows, so it takes more of them.
        yield from check(
            rows.after_any_end & ~firsts & ~rows.done,
            "environments jump right after another's end, as if reset without a done flag",
            min_suspects=8,
            min_usual=24,
        )


def _is_a_state(before: Tensor, after: Tensor) -> bool:
    """Whether a feature is correlated with its next value, as a state's is and noise is not."""
    correlation = torch.cosine_similarity(before - before.mean(0), after - after.mean(0), 0)
    beyond_chance = max(0.5, 4 / len(before) ** 0.5)
    return bool(correlation.abs().max() > beyond_chance)


def _outliers(jumps: Tensor, usual: Tensor) -> Tensor:
    """Mark the rows in which any feature lies clearly outside its range in the ``usual`` rows."""
    low, high = jumps[usual].amin(0), jumps[usual].amax(0)
    slack = 0.1 * (high - low) + 1e-6
    return ((jumps < low - slack) | (jumps > high + slack)).any(-1)


@TRANSITIONS.experiment("recurrent states are carried")
def states_are_carried(record: Record) -> Findings:
    """Compare the recurrent state that each row wrote with the one that the following row read.

    It should be passed on within an episode, and not across a reset. If it is back at zero, the
    environment lacks its primer. If it outlives the episode, nothing clears it.
    """
    rows = _single_steps(record)
    keys = [key for key in record.state_keys if ("next", *key) in rows]
    applies_if(keys)
    earlier, later = _links(record, rows)
    ends = rows.before_reset
    firsts = ends.roll(1)
    for key in keys:
        written = rows[("next", *key)]
        read = rows.get(key, torch.zeros_like(written))
        state = f"the hidden state {key_name(key)!r}"
        lost = ~same(written[earlier], read[later]) & ~read[later].any(-1)
        if fraction(lost) > 0.5:
            yield STATE_MISHANDLED(f"{state} is back at zero after {count_of(lost, 'steps')}")
        kept = same(written[ends], read[firsts]) & written[ends].any(-1)
        if ("is_init",) in rows.keys() & record.keys("in_keys"):  # the network then clears it
            kept &= ~rows["is_init",][firsts].any(-1)
        yield from STATE_MISHANDLED.in_rows(kept, f"episode ends do not reset {state}")


@TRANSITIONS.experiment("episodes start afresh")
def episodes_start_afresh(record: Record) -> Findings:
    """Look for a trace of the previous episode in an episode's length, observation and action.

    There should be none. If there is, the environment's reset, a frame stack or the policy keeps
    some state that it should clear.
    """
    rows = _single_steps(record)
    yield from _uncleared_frames(record, rows)
    lengths = rows.episode_step[rows.done]
    environments = rows.first_step.sum()
    if len(lengths) >= 16 and 0 < (lengths > 1).sum() <= environments:
        yield KEEPS_MEMORY(
            f"after the first episode, all {int((lengths == 1).sum())} others end at their first "
            "step: the environment's reset leaves some state, such as its step counter"
        )
    if record.policy is not None:
        for steps in record.notes(_first_steps):
            yield from _memory_in_policy(PolicyCopy(record.policy), steps)


def _uncleared_frames(record: Record, rows: RowTable) -> Findings:
    """In a frame stack, some features take at every step the value that others had before."""
    before, after = record.observations(rows)
    ends = rows.before_reset.nonzero()[:_HISTORY_ROWS, 0]
    last, first = after[ends], before[ends + 1]
    before, after = before[:_HISTORY_ROWS], after[:_HISTORY_ROWS]
    # Each of these is [features, features]. A constant or a duplicate feature is no history.
    is_a_duplicate = _always_equal(before, before)
    varies = (last != last[:1]).any(0)
    takes_from = _always_equal(after, before) & varies & ~is_a_duplicate
    if len(ends) >= 4 and takes_from.any() and _always_equal(first, last)[takes_from].all():
        yield KEEPS_MEMORY(
            f"after all {len(ends)} resets, the first observation holds frames of the previous "
            "episode's last: the frame stack is not cleared"
        )


def _always_equal(first: Tensor, second: Tensor) -> Tensor:
    """Mark at ``[i, j]`` whether feature i of ``first`` is feature j of ``second`` in all rows."""
    return (first[:, :, None] == second[:, None]).all(0)


@note("rollout", keep=1)
def _first_steps(record: Record, rollout: TensorDictBase) -> list[TensorDictBase] | None:
    """A few steps in the shape in which the policy gets them, which a padded rollout has lost."""
    return None if MASK in rollout else list(rollout[..., :4].clone().unbind(-1))


def _memory_in_policy(policy: PolicyCopy, steps: list[TensorDictBase]) -> Findings:
    """Give the copy an episode's first step, some more steps, and then the first step again."""
    start = steps[0].copy()
    for key, flag in named(tensors_by_key(start), "is_init").items():
        start.set(key, torch.ones_like(flag))
    once, *_, again = [policy.act(step) for step in (start, *steps[1:], start)]
    for key, output in tensors_by_key(once).items():
        gap = (output.double() - again.get(key).double()).abs().max()
        if output.is_floating_point() and gap > _MAX_DRIFT * output.abs().max():
            yield KEEPS_MEMORY(
                f"at an episode's first step, the policy's {key_name(key)!r} changes by "
                f"{gap:.2g} with the steps before the reset: it keeps a memory of its own"
            )


@TRANSITIONS.experiment("values are finite")
def values_are_finite(record: Record) -> Findings:
    """Look for NaN and infinity in the rollouts and in the minibatches.

    Whatever the loss reads should be finite. A next observation that nothing bootstraps from may
    be anything. This finds the cause in the data, where "weights not finite" finds the effect.
    """
    for rows in (record.seen, record.drawn):
        inputs = record.inputs(rows)
        next_inputs = rows.keys() & next_keys(inputs)
        signals = named(rows, "reward", "action", "advantage", "value_target")
        for key in [*inputs, *next_inputs, *signals]:
            spoilt = ~rows[key].isfinite().all(-1)
            if key in next_inputs:
                spoilt &= _bootstraps(record, rows)
            yield from VALUES_NOT_FINITE.in_rows(
                spoilt, f"rows have NaN or infinity in {key_name(key)!r}"
            )


def _bootstraps(record: Record, rows: RowTable) -> Tensor:
    """Mark the rows whose next observation may go into a value target."""
    if getattr(record.estimator, "auto_reset_env", False):
        return ~rows.done
    if record.has_advantages:
        return ~rows.terminated
    return torch.ones_like(rows.done)  # a loss multiplies by the flag, and 0 * NaN is NaN


@TRANSITIONS.experiment("flags agree")
def flags_agree(record: Record) -> Findings:
    """Compare the done, terminated and truncated flags, and look at the episodes' lengths.

    A row should be done exactly if it is terminated or truncated. Many episodes that terminate at
    the longest length, with nothing in the observation to show why, have met a time limit.
    """
    rows = _single_steps(record)
    applies_if({DONE, TERMINATED} <= rows.keys())
    yield from FLAGS_DISAGREE.in_rows(~rows.done[rows.terminated], "terminated rows are not done")
    # Without a truncated flag, done alone is how an environment reports a time limit.
    truncated = rows.get(("next", "truncated"), torch.tensor(True))
    has_a_reason = (rows[TERMINATED].bool() | truncated.bool()).any(-1)
    yield from FLAGS_DISAGREE.in_rows(
        ~has_a_reason[rows.done], "done rows are neither terminated nor truncated"
    )

    longest = int(rows.episode_step.max())
    last = rows.episode_step == longest
    is_a_limit = longest > 1 and last.sum() >= max(3, int(rows.done.sum()) / 4)
    if is_a_limit and rows.terminated[last].all() and _hides_the_time(record, rows, last, longest):
        yield TIME_LIMIT(
            f"{count_of(last[rows.done], 'episodes')} are terminated, not truncated, at exactly "
            f"step {longest}, and the observation does not show that their time is up"
        )


def _hides_the_time(record: Record, rows: RowTable, last: Tensor, limit: int) -> bool:
    """Whether the observations of the ``last`` rows look like any others."""
    before, after = record.observations(rows)
    if _stands_out(after[last], after[~rows.done]) or _stands_out(before[last], before[~last]):
        return False
    # A toy task whose observation is noise may well be meant to end after so many steps.
    return _is_a_state(before, after) or time_limit(record) == limit


def _stands_out(chosen: Tensor, others: Tensor) -> bool:
    """Whether a threshold on some feature parts the ``chosen`` rows from the ``others``."""
    return bool(((chosen.amin(0) > others.amax(0)) | (chosen.amax(0) < others.amin(0))).any())


def time_limit(record: Record) -> int | None:
    """Return the most steps that a transform or a wrapper allows an episode, if any does."""
    limits = [part.max_steps for part in objects_in(record.transforms, StepCounter)]
    limits += map(step_limit, record.simulators)
    return min(filter(None, limits), default=None)
