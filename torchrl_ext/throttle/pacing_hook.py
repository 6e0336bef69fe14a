"""What the throttle and the target sync share: their counters, which are their saved state."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

from torchrl_ext.attach.priority import Priority
from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.numbers import check_format
from torchrl_ext.loop.checkpoints import check_settings
from torchrl_ext.loop.edits import Call
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Interval, Plan
from torchrl_ext.rules.hook import RuleHook
from torchrl_ext.throttle.counters import Counters
from torchrl_ext.throttle.pacer import Pacer
from torchrl_ext.throttle.plan import plan_pacing
from torchrl_ext.throttle.throttle import Rate
from torchrl_ext.throttle.units import TRANSITIONS

FORMAT_WITH_GROUPS = 2
"""The format of a throttle whose unit is not transitions, which earlier releases must refuse."""


class PacingHook(RuleHook):
    """The base of the two hooks, which plan together and then share one ``Counters``.

    Each saves the counters, so that either can be added to a checkpoint of the other.
    """

    _priority = Priority.THROTTLE
    _may_join_late = False
    _is_saved = _needs_finite_data = True
    _newest_format: ClassVar[int] = 1
    subject = "off-policy"

    def __init__(self, ignore: str | Iterable[str]) -> None:
        super().__init__(ignore)
        self._counters = Counters()
        self._pacer: Pacer | None = None
        # What was loaded, until training starts and it can be checked or applied.
        self._saved_settings: dict[str, object] = {}
        self._saved_hard_counters: list[int] = []

    def state_dict(self) -> dict[str, Any]:
        """Return the hook's state, as plain numbers and strings.

        Returns:
            These entries, beside ``format_version``:

            * ``settings``: its arguments. A hook with other ones refuses the state.
            * ``transitions``, ``updates``: the totals so far.
            * ``surplus``: the updates made before the throttle took over, less those that it would
              have made by then.
            * ``skipped``: the updates that a time budget cancelled.
            * ``hard_update_counters``: each ``HardUpdate``'s own count.
            * ``groups``, only with ``unit="episodes"``, which is format 2: the ``count`` of
              episodes and, for the latest groups of them, the ``transitions`` at which they ended
              and the ``totals`` of updates that were then due.
        """
        pacer = self._pacer
        hard_counters = pacer.targets.hard_counters() if pacer else self._saved_hard_counters
        return {
            **super().state_dict(),
            "settings": dict(self._saved_settings or self._settings()),
            **asdict(self._counters),
            "hard_update_counters": list(hard_counters),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` saved, or raise and change nothing."""
        self._check_state(state_dict)
        self._load(state_dict)
        if self._pacer is not None:  # the run is wound back, or goes on in another train()
            self._pacer.targets.load_hard_counters(self._saved_hard_counters)
            self._pacer.skip_past_syncs()

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a state that has been checked. In place, since a running pacer shares it."""
        self._saved_settings = dict(_binding_settings(state_dict))
        self._saved_hard_counters = list(state_dict["hard_update_counters"])
        counters = self._counters
        counters.transitions, counters.updates = state_dict["transitions"], state_dict["updates"]
        counters.surplus, counters.skipped = state_dict["surplus"], state_dict.get("skipped", 0)

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        name = type(self).__name__
        check_format(state_dict, name, self._newest_format)
        entries = dict(_ENTRIES)
        if state_dict["format_version"] == FORMAT_WITH_GROUPS:
            entries["groups"] = _are_groups
        for key, is_valid in entries.items():
            if not is_valid(state_dict.get(key)):
                raise ValueError(
                    f"{name}'s saved state has no valid {key!r}, so it is damaged or is another "
                    "hook's. Use another checkpoint, or load this one before you register the hook."
                )
        self._check_settings(_binding_settings(state_dict))

    def _check_settings(self, saved: Mapping[str, object]) -> None:
        if saved:
            default = {"unit": TRANSITIONS}  # which a throttle does not save
            on_purpose = "load the checkpoint before you register the hook"
            check_settings({**default, **saved}, {**default, **self._settings()}, on_purpose)

    @abstractmethod
    def _settings(self) -> dict[str, object]:
        """Return the arguments that a resumed run has to share with the saved one."""

    @abstractmethod
    def _request(self, facts: Facts) -> Rate | Interval:
        """Return what this hook asks of the plan."""

    # ruff: disable[SLF001]
    def _plan(self, hooks: Sequence["PacingHook"], facts: Facts) -> Plan:
        """Plan both hooks, to go on from the counters of whichever is further."""
        rate = interval = None
        for hook in hooks:
            hook._check_settings(hook._saved_settings)
            request = hook._request(facts)
            if isinstance(request, Rate):
                rate = request
            else:
                interval = request
        if facts.trainer.async_collection and (rate is not None or facts.remote_learner):
            raise Refusal(
                "nothing limits this trainer's asynchronous collection",
                fix="Register a ThrottledOptimizerHook, after async_collection and the collector "
                "are set.",
            )
        leader = max(hooks, key=lambda hook: hook._counters.transitions)
        plan = plan_pacing(facts, leader._counters, rate, interval)
        pacer = plan.pacer
        if rate is None and self._pacer is not None:  # after a run, a sync follows direct calls too
            plan.needs_train = ""

        def share_state() -> None:
            pacer.targets.load_hard_counters(leader._saved_hard_counters)
            for hook in hooks:
                hook._pacer, hook._counters, hook._saved_hard_counters = pacer, pacer.counters, []

        plan.edits.insert(0, Call(share_state))
        return plan

    # ruff: enable[SLF001]


def _binding_settings(state_dict: Mapping[str, Any]) -> Mapping[str, object]:
    """The saved settings, or none for a state from before the first rollout."""
    return state_dict["settings"] if state_dict["transitions"] else {}


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _are_counts(value: object) -> bool:
    return isinstance(value, list) and all(map(_is_count, value))


def _are_groups(value: object) -> bool:
    match value:
        case {"count": count, "transitions": list(transitions), "totals": list(totals)}:
            return (
                _are_counts([count, *transitions, *totals]) and len(transitions) == len(totals) > 0
            )
    return False


_ENTRIES: dict[str, Callable[[object], bool]] = {
    "settings": lambda value: isinstance(value, Mapping),
    "transitions": _is_count,
    "updates": _is_count,
    "skipped": lambda value: value is None or _is_count(value),  # the first checkpoints lack it
    "surplus": lambda value: type(value) is int,
    "hard_update_counters": _are_counts,
}
