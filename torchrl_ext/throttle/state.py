"""What the throttle and the target sync share: their counts, which are their saved state."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchrl_ext.common.findings import Refusal
from torchrl_ext.loop.checkpoints import check_settings
from torchrl_ext.loop.edits import Call
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Interval, Plan
from torchrl_ext.loop.priority import Priority
from torchrl_ext.rules.hook import RuleHook
from torchrl_ext.throttle.plan import plan_pacing
from torchrl_ext.throttle.tally import Tally
from torchrl_ext.throttle.throttle import Rate
from torchrl_ext.throttle.timeline import Timeline


class PacingHook(RuleHook):
    """Each hook saves the counts, so either can be added to a checkpoint of the other."""

    _priority = Priority.THROTTLE
    _may_join_late = False
    _is_saved = _needs_finite_data = True
    subject = "off-policy"

    def __init__(self, ignore: str | Iterable[str]) -> None:
        super().__init__(ignore)
        self._tally: Tally | None = None
        self._timeline = Timeline()
        self._saved_settings: dict[str, object] | None = None
        self._saved_counters: list[int] = []

    def state_dict(self) -> dict[str, Any]:
        """The hook's settings and counts, as plain numbers and strings."""
        counters = self._saved_counters if self._tally is None else self._tally.targets.counters()
        return {
            **super().state_dict(),
            "settings": dict(self._saved_settings or self._settings()),
            "transitions": self._timeline.transitions,
            "updates": self._timeline.updates,
            "surplus": self._timeline.surplus,
            "skipped": self._timeline.skipped,
            "hard_update_counters": list(counters),
        }

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        name = type(self).__name__
        super()._check_state(state_dict)
        for key, is_valid in _ENTRIES.items():
            if not is_valid(state_dict.get(key)):
                raise ValueError(
                    f"{name}'s saved state has no valid {key!r}, so it is damaged or is another "
                    "hook's. Use another checkpoint, or load this one before you register the hook."
                )
        self._check_settings(state_dict["settings"] if state_dict["transitions"] else None)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` saved, or raise and change nothing."""
        self._check_state(state_dict)
        self._saved_settings = dict(state_dict["settings"]) if state_dict["transitions"] else None
        self._timeline.skipped = state_dict.get("skipped", 0)
        self._saved_counters = list(state_dict["hard_update_counters"])
        for count in ("transitions", "updates", "surplus"):
            setattr(self._timeline, count, state_dict[count])
        if self._tally is not None:
            self._tally.targets.restore(self._saved_counters)
            self._tally.skip_past_syncs()

    @abstractmethod
    def _settings(self) -> dict[str, object]: ...

    @abstractmethod
    def _wanted(self, facts: Facts) -> Rate | Interval: ...

    def _check_settings(self, saved: Mapping[str, object] | None) -> None:
        if saved is not None:
            on_purpose = "load the checkpoint before you register the hook"
            check_settings(saved, self._settings(), on_purpose)

    # ruff: disable[SLF001]
    def _plan(self, family: Sequence["PacingHook"], facts: Facts) -> Plan:
        """Go on from the counts of whichever hook is further."""
        rate, interval, new_schedule = None, None, False
        for hook in family:
            hook._check_settings(hook._saved_settings)
            if isinstance(wanted := hook._wanted(facts), Rate):
                rate, new_schedule = wanted, not hook._timeline.transitions
            else:
                interval = wanted
        if facts.trainer.async_collection and (rate is not None or facts.remote_learner):
            raise Refusal(
                "nothing limits this trainer's asynchronous collection",
                fix="Register a ThrottledOptimizerHook, after async_collection and the collector "
                "are set.",
            )
        leader = max(family, key=lambda hook: hook._timeline.transitions)
        plan = plan_pacing(facts, replace(leader._timeline), rate, interval)
        tally = plan.tally
        if rate is None and self._tally is not None:  # after a run, a sync follows direct calls too
            plan.needs_train = ""

        def start() -> None:
            tally.targets.restore(leader._saved_counters)
            for hook in family:
                hook._tally, hook._timeline, hook._saved_counters = tally, tally.timeline, []
            tally.start(new_schedule)

        plan.edits.append(Call(start))
        return plan

    # ruff: enable[SLF001]


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


_ENTRIES = {
    "settings": lambda value: isinstance(value, Mapping),
    "transitions": _is_count,
    "updates": _is_count,
    "skipped": lambda value: value is None or _is_count(value),
    "surplus": lambda value: type(value) is int,
    "hard_update_counters": lambda value: isinstance(value, list) and all(map(_is_count, value)),
}
