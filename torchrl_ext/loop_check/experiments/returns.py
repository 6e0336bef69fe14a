"""A plain loop gives the same value targets and advantages as those that the loss gets.

This is for targets that are computed before the loss. ``bootstrap.py`` is for a loss that builds
its own. Within an episode, GAE, TD(lambda), TD(0) and Monte Carlo returns all obey

    target = reward + gamma * next_value + gamma * lambda * (next_target - next_value)

So a least-squares fit gives gamma and lambda, whoever computed the targets, and the rows at an
episode's end can be held against them.
"""

import math

from torch import Tensor, nn
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator

from torchrl_ext.common.rollouts import key_name
from torchrl_ext.loop_check.discounts import compare_discounts
from torchrl_ext.loop_check.experiments.minibatches import PAST_TERMINATION
from torchrl_ext.loop_check.preconditions import applies_if
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import RowTable, count_of, named, same
from torchrl_ext.loop_check.stages import VALUE_TARGETS, Findings
from torchrl_ext.loop_check.stored_returns import Returns, estimates, in_time_order, returns_of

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

_OBEY_THE_EQUATION = (GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator)
_ENOUGH_TO_FIT, _ENOUGH_TO_BLAME = 6, 10  # targets whose episode goes on


@VALUE_TARGETS.experiment("a plain loop gives the same returns")
def targets_are_returns(record: Record) -> Findings:
    """Fit the equation above to each rollout's targets, in time order.

    It should fit exactly, with the user's gamma, and each sum should stop where its episode does.
    If it does not fit, other terms are tried, and one that fits names the mistake. Targets that
    nothing explains may be of another kind, such as V-trace's, and give no finding.
    """
    has_fitted = False
    for estimate in record.notes(estimates):
        rows, found = in_time_order(record, estimate)
        yield from _check_alignment(record, estimate.rollout, rows, found)
        returns = returns_of(record, rows, found)
        count = int(returns.inner.sum())
        if count >= _ENOUGH_TO_FIT and (discounts := returns.discounts(returns.inner)):
            has_fitted = True
            yield from _check_discounts(record, *discounts)
            yield from _check_ends(returns, gamma=discounts[0])
        elif count >= _ENOUGH_TO_BLAME and (why := _why_no_fit(record, returns)):
            yield NOT_RETURNS(f"in a rollout, {count} value targets {why}")
    applies_if(has_fitted)


def _check_alignment(record: Record, rollout: RowTable, rows: RowTable, found: Tensor) -> Findings:
    """An estimator may have written to the rollout itself, which then shows each row's own."""
    names = record.key("advantage")[-1], record.key("value_target")[-1]
    for key in named(rollout.shared_with(rows), *names):
        moved = ~same(rows[key], rollout[key])[found]
        are_the_rollouts = rollout.contains(rows, [key])[found].all()
        if moved.sum() > 2 and are_the_rollouts and len(rollout[key].unique()) > 3:
            yield MISALIGNED(
                f"in {count_of(moved, 'rows')}, {key_name(key)!r} is not aligned: it was computed "
                "for another row"
            )


def _check_discounts(record: Record, gamma: float, trace: float) -> Findings:
    """``trace`` is gamma times lambda."""
    yield from compare_discounts(record, [gamma])
    if not -1e-3 < trace < gamma + 1e-3 < 1 + 2e-3:
        yield NOT_RETURNS(
            f"they follow from gamma = {gamma:.4g} and gamma * lambda = {trace:.4g}, where gamma "
            "and lambda should lie between 0 and 1"
        )


def _check_ends(returns: Returns, gamma: float) -> Findings:
    """Where a sum must stop, the target is the reward and any next value, and no more."""
    future = returns.target - returns.reward
    tolerance = 10 * returns.tolerance
    runs_on = (future.abs() > tolerance)[returns.terminated & returns.valid]
    yield from PAST_TERMINATION.in_rows(
        runs_on,
        "terminated steps have another value target than the reward: the return runs on across "
        "the episode's end",
    )
    if runs_on.any() or not returns.has_critic:
        return
    is_wrong = (future - gamma * returns.next_value).abs() > tolerance
    bootstraps = ~returns.terminated & returns.valid
    how = (
        "have a value target that does not bootstrap from their own next observation. It is the "
        "bare reward, or a sum over flattened rows that runs on into another environment or episode"
    )
    is_last = ~returns.done & (returns.successor < 0)[:, None]
    yield from TRUNCATION.in_rows(is_wrong[bootstraps & returns.done], f"truncated steps {how}")
    yield from TRUNCATION.in_rows(is_wrong[bootstraps & is_last], f"last steps of a rollout {how}")


def _why_no_fit(record: Record, returns: Returns) -> str | None:
    """Say what else the targets are made of. None if they may be of a kind that is not known."""
    inner, reward, target = returns.inner, returns.reward, returns.target
    if (factors := returns.fit(inner, slack=10)) is not None:  # they are scaled, or rounded
        is_reversed = factors[0] < -1e-3 and reward[inner].std()
        return "fall as the reward rises" if is_reversed else None

    before_an_end = (returns.done | returns.terminated)[returns.successor]
    if returns.discounts(inner & ~before_an_end):
        return (
            "are right until the step before an episode's end, as if the done flags were shifted, "
            "off by one"
        )

    last_advantage = (target - returns.value).roll(1, 0)
    wrong_terms = {
        "depend on their own state's value, as an advantage does, normalised or not": returns.value,
        "use the reward of the step before, off by one": reward.roll(1, 0),
        "use the reward of the step after, off by one": reward.roll(-1, 0),
        "follow from the step before, as if summed forwards": last_advantage,
    }
    for why, term in wrong_terms.items():
        if returns.fit(inner & inner.roll(1, 0), term) is not None:
            return why

    # At a termination the target is the reward, so that number must be somewhere.
    ends = returns.terminated & returns.valid
    are_somewhere = ((reward[ends][:, None] - target.flatten()).abs() < 1e-6).any(1).all()
    are_in_place = ((reward - target)[ends].abs() < returns.tolerance).all()
    if are_somewhere and not are_in_place:
        return "belong to other rows, as after a reshape in place of a transpose"

    if record.estimator is None:
        # The user's code means plain returns if it has plain rewards at the terminations, unless
        # it has a lag to correct for.
        should_fit = ends.any() and are_in_place and not record.settings.lags
    else:
        should_fit = isinstance(record.estimator, _OBEY_THE_EQUATION)
    if should_fit and returns.has_critic:
        return (
            "fit no discounted sum of their own episode's rewards in time order, as if it ran "
            "along another dimension"
        )
    return None


@VALUE_TARGETS.experiment("advantages are returns less values")
def advantages_have_a_baseline(record: Record) -> Findings:
    """Fit the advantages to the value targets and the critic's values.

    However it is normalised, an advantage should rise with the target just as it falls with the
    value. If not, there is no baseline, or it is on another scale. Nor may the values come from a
    copy of the critic that is never trained.
    """
    critic = getattr(record.estimator, "value_network", None)
    is_stale = isinstance(critic, nn.Module) and record.has_first_weights(critic)
    if is_stale and record.learning_rollouts > 1:
        yield STALE_CRITIC(f"after {record.age}, its critic still has the first weights")
    baselines = [estimate.baseline for estimate in record.notes(estimates) if estimate.baseline]
    applies_if(baselines)
    by_target, by_value = baselines[0]
    if by_target <= 0 or not math.isclose(by_target, -by_value, rel_tol=2e-3):
        yield NOT_ADVANTAGES(
            f"the advantage is {by_target:.4g} times the value target, plus {by_value:.4g} times "
            "the critic's value: the two are not subtracted, or are on two scales"
        )
