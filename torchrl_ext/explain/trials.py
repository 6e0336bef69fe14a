"""Plan a hook that is not registered, to learn whether it would accept the trainer.

A finding's fix is often to register a hook. That is bad advice if the hook would then refuse.
"""

from collections.abc import Callable

from torchrl_ext.common.findings import Finding, Refusal
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Interval, Plan
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.table import broken_rules
from torchrl_ext.throttle.budget import TimeBudget
from torchrl_ext.throttle.distributed.workers import workers_of
from torchrl_ext.throttle.plan import plan_pacing
from torchrl_ext.throttle.schedule import UpdateSchedule
from torchrl_ext.throttle.throttle import Rate
from torchrl_ext.throttle.timeline import Timeline
from torchrl_ext.value.plan import Timing, plan_values


def refusal_of(loop: Forecast, hook: str) -> Finding | None:
    """Return why the class named ``hook`` would refuse the trainer of ``loop``, or None."""
    try:
        plan = _PLANNERS[hook](loop)
    except Refusal as refusal:
        return refusal.finding
    for rule, cause in broken_rules(Forecast(loop.facts, [plan, *loop.plans])):
        if rule.severity == "wrong":
            return rule.finding(cause)
    return None


def _rate(facts: Facts) -> Rate:
    schedule = UpdateSchedule(train_freq=1, learning_starts=facts.warm_up)
    return Rate(schedule, False, TimeBudget(1, lambda: 0))


def _throttle(loop: Forecast) -> Plan:
    if loop.trainer.async_collection:
        workers_of(loop.facts)
    return plan_pacing(loop.facts, Timeline(), _rate(loop.facts), loop.pacing.interval)


def _target_sync(loop: Forecast) -> Plan:
    rate = None if loop.schedule is None else _rate(loop.facts)
    return plan_pacing(loop.facts, Timeline(), rate, Interval(1, "updates"))


_PLANNERS: dict[str, Callable[[Forecast], Plan]] = {
    "EpochValueHook": lambda loop: plan_values(loop.facts, [Timing(None, "epoch")]),
    "RolloutValueHook": lambda loop: plan_values(loop.facts, [Timing(None, "rollout", True)]),
    "ThrottledOptimizerHook": _throttle,
    "TargetSyncHook": _target_sync,
}
