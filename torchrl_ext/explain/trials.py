"""Plan a hook that is not registered, to learn whether it would accept the trainer.

A finding's fix is often to register a hook. That is bad advice if the hook would then refuse.
"""

from collections.abc import Callable

from torchrl_ext.common.findings import Finding, Refusal
from torchrl_ext.loop.plans import Interval, Plan
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.table import broken_rules
from torchrl_ext.throttle.plan import plan_trial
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


def _throttle(loop: Forecast) -> Plan:
    return plan_trial(loop.facts, throttled=True, interval=loop.pacing.interval)


def _target_sync(loop: Forecast) -> Plan:
    throttled = loop.schedule is not None
    return plan_trial(loop.facts, throttled=throttled, interval=Interval(1, "updates"))


_PLANNERS: dict[str, Callable[[Forecast], Plan]] = {
    "EpochValueHook": lambda loop: plan_values(loop.facts, [Timing(None, "epoch")]),
    "RolloutValueHook": lambda loop: plan_values(loop.facts, [Timing(None, "rollout", True)]),
    "ThrottledOptimizerHook": _throttle,
    "TargetSyncHook": _target_sync,
}
