"""Plan the ops of a throttle and a target sync: which run, and at which stage.

A rollout is stored and counted by the first op of ``pre_steps_log``. That stage follows all of
``batch_process``, and is the only one that also runs during warm-up and when the collector fills
the buffer itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

from torchrl.data import PrioritizedSampler
from torchrl.trainers import UpdateWeights

from torchrl_ext.attach.hook import tell_collector
from torchrl_ext.common.findings import Finding, Refusal
from torchrl_ext.common.numbers import amount
from torchrl_ext.common.rollouts import count_rows
from torchrl_ext.fixes import (
    abandoned_locks,
    epsilon_on_resume,
    log_history,
    logs_without_rollouts,
    n_step_breaks,
    n_step_termination,
    priority_updates,
)
from torchrl_ext.loop.edits import Add, Call, Edit, Remove, in_place_of
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.n_step import n_steps_in, n_steps_of
from torchrl_ext.loop.plans import Interval, PacingPlan
from torchrl_ext.loop.replay import is_remote
from torchrl_ext.throttle.counters import Counters
from torchrl_ext.throttle.counting import CountRollout, EndCounter, WriteCounter
from torchrl_ext.throttle.distributed.background import background_of
from torchrl_ext.throttle.distributed.ray_actors import RemoteStore, RemoteTargets
from torchrl_ext.throttle.distributed.ray_learner import (
    sync_remote_learner,
    throttle_remote_learner,
)
from torchrl_ext.throttle.distributed.workers import InProcesses, workers_of
from torchrl_ext.throttle.guards import Upkeep, check_logged_returns, checking_row_size
from torchrl_ext.throttle.pacer import Pacer
from torchrl_ext.throttle.refusals import (
    check_can_store,
    check_can_sync,
    check_can_throttle,
    require_replay,
)
from torchrl_ext.throttle.schedule import UpdateSchedule
from torchrl_ext.throttle.store import TransitionStore
from torchrl_ext.throttle.targets import Targets
from torchrl_ext.throttle.throttle import Rate, Throttle
from torchrl_ext.throttle.weights import WeightCopy

Store = TransitionStore | RemoteStore

_NEEDS_TRAIN = (
    "ThrottledOptimizerHook and TargetSyncHook count the rollouts that the trainer collects, so "
    "they cannot work when optim_steps is called directly. Call trainer.train()."
)


@dataclass(kw_only=True)
class PacerPlan(PacingPlan):
    """The plan of the two hooks, with the object whose methods are its ops."""

    pacer: Pacer


def plan_pacing(
    facts: Facts, counters: Counters, rate: Rate | None, interval: Interval | None
) -> PacerPlan:
    """Plan a trainer's throttle, its target sync, or both. Nothing is changed yet.

    Args:
        facts: The trainer.
        counters: The totals to go on from, which the run will advance.
        rate: What the throttle asks for, if there is one.
        interval: What the target sync asks for, if there is one.

    Raises:
        Refusal: If the hooks cannot serve this trainer.
    """
    targets = RemoteTargets(facts, interval) if facts.remote_learner else Targets(facts)
    if rate is None:
        plan = _plan_sync_alone(facts, counters, targets, interval)
    else:
        plan = _plan_throttle(facts, counters, targets, interval, rate)
    if interval is not None:
        check_can_sync(facts, interval, targets)
    return plan


def plan_trial(facts: Facts, *, throttled: bool, interval: Interval | None) -> PacingPlan:
    """Plan hooks that are not registered, so that ``explain`` can tell if they would be refused.

    Args:
        facts: The trainer.
        throttled: Whether to include a throttle, with one update per transition.
        interval: That of a target sync, if one is to be included.
    """
    rate = None
    if throttled:
        rate = Rate(UpdateSchedule(train_freq=1, learning_starts=facts.warm_up))
        if facts.trainer.async_collection:
            workers_of(facts)
    return plan_pacing(facts, Counters(), rate, interval)


def _plan_throttle(
    facts: Facts, counters: Counters, targets: Targets, interval: Interval | None, rate: Rate
) -> PacerPlan:
    check_can_throttle(facts)
    store, background = _store(facts), background_of(facts)
    count_rollout = _rollout_counter(facts, store)
    edits: list[Edit] = []
    more_logs: Callable[[], dict[str, float]] = dict
    if background is not None:
        count_rollout, more_logs = background.count_rollout, background.logs
    elif rate.groups is not None:
        ends = EndCounter(facts, rate.schedule, rate.groups, counters, count_rollout)
        count_rollout, more_logs, edits = ends, ends.logs, ends.edits()
    can_sample = store.can_sample
    if rate.counts_samples:
        can_sample = checking_row_size(facts, can_sample)
    throttle = Throttle(
        facts, counters, count_rollout, targets, interval, rate, can_sample, more_logs
    )

    plan = _common_plan(facts, throttle, store, interval)
    plan.schedule, plan.description = _as_forecast(rate.schedule), _describe(facts, rate)
    plan.edits += [*edits, Call(rate.budget.start, throttle.warn_if_starved)]
    if facts.remote_learner:
        plan.edits += throttle_remote_learner(facts, throttle)
    else:
        plan.edits += _setting_steps(facts, throttle) + _weight_copies(facts, counters)
    if background is not None:
        plan.edits += background.edits(facts, throttle, rate.schedule)
        plan.tolerance = background.tolerance(rate.schedule)
        if isinstance(background.dispatcher.workers, InProcesses):
            plan.fixes.append(abandoned_locks.FIX)
    return plan


def _plan_sync_alone(
    facts: Facts, counters: Counters, targets: Targets, interval: Interval | None
) -> PacerPlan:
    store, why_not_stored = _store_if_possible(facts)
    pacer = Pacer(facts, counters, _rollout_counter(facts, store), targets, interval)
    plan = _common_plan(facts, pacer, store, interval)
    plan.why_not_stored = why_not_stored
    if facts.remote_learner:
        plan.edits += sync_remote_learner(facts, pacer)
        return plan
    plan.edits.append(Add("post_steps", pacer.after_updates, first=True))
    if facts.owned is not None:  # the stock extend would crash on no rollout
        plan.edits += [Remove(op) for op in facts.extends if op.stage == "pre_epoch"]
    return plan


def _common_plan(
    facts: Facts, pacer: Pacer, store: Store | None, interval: Interval | None
) -> PacerPlan:
    """What either hook brings: the counting, the target's steps and, if possible, the storing."""
    plan = PacerPlan(
        edits=[
            Add("pre_steps_log", pacer.after_rollout, first=True),
            Call(pacer.start),
        ],
        fixes=[log_history.FIX],
        needs_train=_NEEDS_TRAIN,
        schedule=None,
        interval=interval,
        updaters=pacer.targets.updaters,
        stores=store is not None,
        pacer=pacer,
    )
    if store is not None:
        plan.edits += store.edits() + tell_collector(facts, on_policy=False)
        plan.fixes += _fixes_in_storing(facts)
        plan.remote_n_steps = list(store.remote_n_steps)
    if not facts.remote_learner:
        plan.edits += _following_updates(facts, pacer) + check_logged_returns(facts)
        plan.edits.append(Add("post_steps_log", Upkeep(facts.trainer, pacer.logs), first=True))
        plan.edits.append(Call(partial(epsilon_on_resume.resume_exploration, facts.trainer)))
        if facts.anneals_epsilon:
            plan.fixes.append(epsilon_on_resume.FIX)
        if log_edits := logs_without_rollouts.log_edits(facts):
            plan.edits += log_edits
            plan.fixes.append(logs_without_rollouts.FIX)
    return plan


def _rollout_counter(facts: Facts, store: Store | None) -> CountRollout:
    # Only a collector that fills the buffer yields None.
    count_rollout = cast(CountRollout, count_rows if store is None else store.extend)
    return count_rollout if facts.owned is None else WriteCounter(facts, facts.owned, count_rollout)


def _following_updates(facts: Facts, pacer: Pacer) -> list[Edit]:
    """The count comes first. The target moves where it did, or else after all the user's ops."""
    ops = facts.at("post_optim")
    stock = next((op for op in ops if op in facts.target_ops), None)
    removals: list[Edit] = list(map(Remove, facts.target_ops))
    if not ops or stock == ops[0]:  # one op can then do both, which is quicker
        return [Add("post_optim", pacer.after_update, before=stock), *removals]
    return [
        Add("post_optim", pacer.count_update, first=True),
        Add("post_optim", pacer.follow_update, before=stock),
        *removals,
    ]


def _setting_steps(facts: Facts, throttle: Throttle) -> list[Edit]:
    """The ops by which the trainer's own loop makes just the updates that are due."""
    assert facts.replay is not None
    edits: list[Edit] = [
        throttle.steps_override,
        throttle.epochs_override,
        Add("pre_optim_steps", throttle.set_steps, first=True),
        # The stock op would end the updates when its sampler runs out.
        *in_place_of(facts.samples[0], facts.replay.sample),
    ]
    if facts.user_ops("pre_optim_steps"):
        edits.append(Add("pre_optim_steps", throttle.set_steps_again))
    if throttle.budget.is_limited:
        edits.append(Add("process_optim_batch", throttle.stop_if_skipped, first=True))
    return edits


def _weight_copies(facts: Facts, counters: Counters) -> list[Edit]:
    """Skip copies that bring nothing new, and notice a worker that dies during one."""
    edits, background = [], background_of(facts)
    for op in facts.of_type(UpdateWeights, "post_optim", "post_steps"):
        copy = op.function
        is_plain = type(copy) is UpdateWeights and copy.interval_unit == "batches"
        if is_plain and op.stage == "post_steps":
            copy = WeightCopy(copy, counters)
        if background is not None and background.dispatcher.workers.are_remote:
            copy = partial(background.dispatcher.call_watched, copy)
        if copy is not op.function:
            edits += in_place_of(op, copy)
    return edits


def _as_forecast(schedule: UpdateSchedule) -> UpdateSchedule:
    """The rules go by transitions. Updates at a ratio only come later by waiting for episodes."""
    ratio = schedule.updates_per_transition
    if schedule.unit == "transitions" or ratio is None:
        return schedule
    return UpdateSchedule(updates_per_transition=ratio, learning_starts=schedule.learning_starts)


def _describe(facts: Facts, rate: Rate) -> str:
    """Say for ``explain`` when the updates are made."""
    schedule = rate.schedule
    text, ratio = schedule.describe(), schedule.updates_per_transition
    if ratio and facts.rows and not (rate.groups or facts.in_background):
        text = f"{amount(ratio * facts.rows, 'updates')} per rollout ({text})"
    text += f", after the first {amount(schedule.learning_starts, 'transitions')}"
    return f"{text}, as far as the time budget allows" if rate.budget.is_limited else text


def _fixes_in_storing(facts: Facts) -> list[str]:
    """Name the workarounds that the store applies to this trainer."""
    if is_remote(facts.buffer):
        on_buffer, sampler = [], None
    else:
        on_buffer, sampler = n_steps_of(facts.buffer), facts.buffer.sampler
    fixes = []
    if on_buffer or n_steps_in(facts.postproc):
        fixes.append(n_step_termination.FIX)
    if on_buffer:
        fixes.append(n_step_breaks.FIX)
    if isinstance(sampler, PrioritizedSampler) and facts.stepper is not None:
        fixes.append(priority_updates.FIX)
    return fixes


def _store(facts: Facts) -> Store:
    replay = require_replay(facts)
    if replay is None or is_remote(replay.buffer):
        return RemoteStore(facts, replay)
    return TransitionStore(facts, replay)


def _store_if_possible(facts: Facts) -> tuple[Store | None, Finding | None]:
    """A target sync alone stores as the throttle does, or else says why it cannot."""
    if facts.remote_learner or facts.in_background:
        return None, None
    try:
        check_can_store(facts)
        return _store(facts), None
    except Refusal as refusal:
        return None, refusal.finding
