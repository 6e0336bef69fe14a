"""Within an episode each transition leads to the next, and nothing crosses a reset."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from torch import Tensor
from torchrl.envs import StepCounter

from torchrl_ext.common.rollouts import DONE, MASK, key_name
from torchrl_ext.host.environments import step_limit
from torchrl_ext.loop_check.acting import acting
from torchrl_ext.loop_check.private_copy import PrivateCopy
from torchrl_ext.loop_check.record import Record, note
from torchrl_ext.loop_check.rows import TERMINATED, Rows, count_of, following, leaves, named, same
from torchrl_ext.loop_check.stages import TRANSITIONS, Findings, applies_if
from torchrl_ext.rules.collection import shared_slots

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
STATE = TRANSITIONS.fault(
    "recurrent state mishandled",
    meaning="The policy's hidden state is lost between steps, or kept across a reset.",
    so="the policy does not act on the memory of its own episode.",
    fix="Append InitTracker() and the module's make_tensordict_primer() to the environment, and "
    "clear the hidden state wherever 'is_init' is set.",
)
REMEMBERS = TRANSITIONS.fault(
    "memory outlives the episode",
    meaning="The environment, a frame stack or the policy remembers the previous episode.",
    so="an episode's start depends on the previous episode.",
    fix="Clear counters, frame stacks and any other history at each reset. In a policy, clear the "
    "state wherever 'is_init' is set, which InitTracker() provides.",
)
NOT_FINITE = TRANSITIONS.fault(
    "values not finite",
    meaning="An observation, action, reward, advantage or value target that is read is NaN or "
    "infinite.",
    so="one update on such a row spoils the weights.",
    fix="Find where the environment, a normaliser or an op divides by zero or overflows.",
)
FLAGS = TRANSITIONS.fault(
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
ONE_INSTANCE = TRANSITIONS.fault(
    "one environment in every slot",
    meaning="Several slots of a batched environment hold the same instance.",
    so="each slot's step continues from another slot's.",
    fix="Have the function that makes an environment build a new one on every call.",
)

_HISTORY_ROWS = 64  # in which features are compared pair by pair
_MEMORY = 0.05  # of an output's size; a running normaliser drifts by far less in a few steps


def _single_steps(record: Record) -> Rows:
    applies_if(not record.collected.spans_steps)
    return record.collected


def _links(record: Record, rows: Rows) -> tuple[Tensor, Tensor]:
    """The places of the rows that have a successor, and of those successors."""
    linked = rows.successor >= 0
    if getattr(record.collector, "reset_at_each_iter", False):
        linked &= rows.has_neighbour & (rows.successor == torch.arange(rows.count) + 1)
    applies_if(linked.any())
    return linked.nonzero()[:, 0], rows.successor[linked]


@TRANSITIONS.experiment("rows chain")
def chain(record: Record) -> Findings:
    """Each row ends where the following one starts, and goes somewhere."""
    for cause in shared_slots(record):
        yield ONE_INSTANCE(cause.evidence)
    rows = _single_steps(record)
    earlier, later = _links(record, rows)
    for key in record.observed(rows):
        start, arrival, restart = (
            rows[key][earlier],
            rows[("next", *key)][earlier],
            rows[key][later],
        )
        broken = ~same(arrival, restart)
        applies_if(
            record.postproc is None or broken.double().mean() < 0.5
        )  # it may sum several steps
        if broken.any():
            is_stale = same(start, restart)[broken].all()
            how = "repeats a stale observation" if is_stale else "starts from another"
            yield BROKEN_CHAIN(
                f"in {count_of(broken, 'steps')}, a row ends in one {key_name(key)!r} and the "
                f"following row {how}"
            )
    seen = record.observations(rows)[0]
    for part in () if same(seen[earlier], seen[later]).all() else (rows, record.drawn):
        before, after = record.observations(part)
        equal = same(before, after)[~part.done]
        if len(equal) >= 8 and equal.all():
            yield ALIASED(
                f"they are identical in all {len(equal):,} rows, as if they shared memory"
            )


@TRANSITIONS.experiment("none crosses a reset")
def within_episodes(record: Record) -> Findings:
    """The rows beside a reset change the observation about as much as the others do."""
    rows = _single_steps(record)
    before, after = record.observations(rows)
    ends = rows.before_reset.nonzero()[:, 0]
    applies_if(len(ends) >= 2)
    firsts = torch.zeros_like(rows.done).index_fill(0, ends + 1, True)
    suspects = {}
    if same(after[ends], before[ends + 1]).all():
        # After a termination, the last row's next observation is never used.
        final = "truncated rows end in the first observation of the next episode, not the final one"
        suspects[final] = rows.before_reset & ~rows.terminated
        suspects["episodes start with a step across the reset, from the last one's end"] = firsts
    elif not before[firsts].any() and _is_a_state(before[~firsts], after[~firsts], features=2):
        suspects["episodes have a first observation of zeros, far from their second"] = firsts
    least_usual, least_suspect = 4, 2
    if not suspects:
        others = "environments jump right after another's end, as if reset without a done flag"
        suspects[others] = rows.after_any_end & ~firsts & ~rows.done
        least_usual, least_suspect = 24, 8
    for what, places in suspects.items():
        usual = ~rows.done & ~firsts & ~places & rows.has_neighbour.roll(1)
        if usual.sum() >= least_usual and places.sum() >= least_suspect:
            strange = _outliers(after - before, usual)[places]
            if strange.double().mean() > 0.7:
                yield CROSSES_RESET(count_of(strange, what))


def _is_a_state(before: Tensor, after: Tensor, features: int = 1) -> bool:
    """Whether an observation says something of the next, as a state does and noise does not."""
    likeness = torch.cosine_similarity(before - before.mean(0), after - after.mean(0), 0)
    beyond_chance = max(0.5, 4 / len(before) ** 0.5)
    return bool(len(likeness) >= features and likeness.abs().max() > beyond_chance)


def _outliers(jumps: Tensor, usual: Tensor) -> Tensor:
    low, high = jumps[usual].amin(0), jumps[usual].amax(0)
    slack = 0.1 * (high - low) + 1e-6
    return ((jumps < low - slack) | (jumps > high + slack)).any(-1)


@TRANSITIONS.experiment("recurrent states are carried")
def carries_state(record: Record) -> Findings:
    """A recurrent state goes from each row to the next, and no further than the episode."""
    rows = _single_steps(record)
    keys = [key for key in record.states if ("next", *key) in rows]
    applies_if(keys)
    earlier, later = _links(record, rows)
    ends = rows.before_reset.nonzero()[:, 0]
    for key in keys:
        after, name = rows[("next", *key)], key_name(key)
        before = rows.get(key, torch.zeros_like(after))
        lost = ~same(after[earlier], before[later]) & ~before[later].any(-1)
        if lost.double().mean() > 0.5:
            yield STATE(
                f"the hidden state {name!r} is back at zero after {count_of(lost, 'steps')}"
            )
        kept = same(after[ends], before[ends + 1]) & after[ends].any(-1)
        if ("is_init",) in rows.keys() & record.keys("in_keys"):  # the network then clears it
            kept &= ~rows["is_init",][ends + 1].any(-1)
        if kept.any():
            yield STATE(
                f"the hidden state {name!r} is not reset at {count_of(kept, 'episode ends')}"
            )


@note("rollout", 1)
def _first_steps(record: Record, rollout: TensorDictBase) -> list[TensorDictBase]:
    """A few steps in the shape in which the policy gets them."""
    is_as_collected = record.policy is not None and MASK not in rollout
    return list(rollout[..., :4].clone().unbind(-1)) if is_as_collected else []


@TRANSITIONS.experiment("episodes start afresh")
def starts_afresh(record: Record) -> Findings:
    """Neither the first observation nor the first action shows what came before the reset."""
    rows = _single_steps(record)
    before, after = record.observations(rows)
    ends = rows.before_reset.nonzero()[:_HISTORY_ROWS, 0]
    lengths = rows.episode_step[rows.done]
    if len(lengths) >= 16 and 0 < (lengths > 1).sum() <= rows.first_step.sum():
        yield REMEMBERS(
            f"after the first episode, all {int((lengths == 1).sum())} others end at their first "
            "step: the environment's reset leaves some state, such as its step counter"
        )
    # A history has features that take, at every step, the value that another had before.
    takes_from = (after[:_HISTORY_ROWS, :, None] == before[:_HISTORY_ROWS, None]).all(0)
    last, first = after[ends], before[ends + 1]
    takes_from &= ~torch.eye(len(takes_from), dtype=torch.bool) & (last != last[:1]).any(0)
    takes_from &= ~(before[:_HISTORY_ROWS, :, None] == before[:_HISTORY_ROWS, None]).all(0)
    if (
        len(ends) >= 4
        and takes_from.any()
        and (first[:, :, None] == last[:, None])[:, takes_from].all()
    ):
        yield REMEMBERS(
            f"after all {len(ends)} resets, the first observation holds frames of the previous "
            "episode's last: the frame stack is not cleared"
        )
    for steps in filter(None, record.notes(_first_steps)):
        assert record.policy is not None
        start = steps[0].copy()
        for key, flag in named(leaves(start), "is_init").items():
            start.set(key, torch.ones_like(flag))
        with acting(PrivateCopy(record.policy).value, InteractionType.DETERMINISTIC) as act:
            once, *_, again = [leaves(act(step)) for step in (start, *steps[1:], start)]
        for key, output in once.items():
            gap = (output.double() - again[key].double()).abs().max()
            if output.is_floating_point() and gap > _MEMORY * output.abs().max():
                yield REMEMBERS(
                    f"at an episode's first step, the policy's {key_name(key)!r} changes by "
                    f"{gap:.2g} with the steps before the reset: it keeps a memory of its own"
                )


@TRANSITIONS.experiment("values are finite")
def finite(record: Record) -> Findings:
    """Observations, actions, rewards and advantages are finite wherever they are read."""
    for rows in (record.seen, record.drawn):
        keys = record.inputs(rows)
        next_keys = rows.keys() & following(keys)
        for key in [
            *keys,
            *next_keys,
            *named(rows, "reward", "action", "advantage", "value_target"),
        ]:
            spoilt = ~rows[key].isfinite().all(-1)
            if key in next_keys:
                spoilt &= _bootstraps(record, rows)
            if spoilt.any():
                yield NOT_FINITE(
                    f"{key_name(key)!r} is NaN or infinite in {count_of(spoilt, 'rows')}"
                )


def _bootstraps(record: Record, rows: Rows) -> Tensor:
    """Mark the rows whose next observation may go into a value target."""
    if getattr(record.estimator, "auto_reset_env", False):
        return ~rows.done
    if record.key("advantage") in record.drawn:  # it was estimated beforehand
        return ~rows.terminated
    return torch.ones_like(rows.done)


@TRANSITIONS.experiment("flags agree")
def flags_agree(record: Record) -> Findings:
    """A row is done exactly if it is terminated or truncated, and a time limit is a truncation."""
    rows = _single_steps(record)
    applies_if({DONE, TERMINATED} <= rows.keys())
    if (open_ended := ~rows.done[rows.terminated]).any():
        yield FLAGS(count_of(open_ended, "terminated rows are not done"))
    # Without a truncated flag, done alone is how an environment reports a time limit.
    reasons = rows[TERMINATED].bool() | rows.get(("next", "truncated"), torch.tensor(True)).bool()
    if (bare := ~reasons.any(-1)[rows.done]).any():
        yield FLAGS(count_of(bare, "done rows are neither terminated nor truncated"))
    longest = int(rows.episode_step.max())
    last = rows.episode_step == longest
    is_a_limit = longest > 1 and last.sum() >= max(3, int(rows.done.sum()) / 4)
    if is_a_limit and rows.terminated[last].all() and _hides_the_time(record, rows, last, longest):
        yield TIME_LIMIT(
            f"{count_of(last[rows.done], 'episodes')} are terminated, not truncated, at exactly "
            f"step {longest}, and the observation does not show that their time is up"
        )


def _hides_the_time(record: Record, rows: Rows, last: Tensor, limit: int) -> bool:
    before, after = record.observations(rows)
    if _stands_out(after[last], after[~rows.done]) or _stands_out(before[last], before[~last]):
        return False
    return _is_a_state(before, after) or time_limit(record) == limit


def _stands_out(some: Tensor, others: Tensor) -> bool:
    return bool(((some.amin(0) > others.amax(0)) | (some.amax(0) < others.amin(0))).any())


def time_limit(record: Record) -> int | None:
    """The most steps that a transform or a wrapper allows an episode."""
    limits = [part.max_steps for part in record.transforms if isinstance(part, StepCounter)]
    limits += map(step_limit, record.simulators)
    return min(filter(None, limits), default=None)
