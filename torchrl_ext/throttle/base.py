"""What the throttle and the target sync share: registering, starting, and saved state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchrl.trainers import Trainer

from torchrl_ext import _host
from torchrl_ext.hook import Hook, check_is_trainer, hooks_of
from torchrl_ext.throttle import wiring
from torchrl_ext.throttle.pacer import Pacer
from torchrl_ext.throttle.timeline import Timeline


class PacingHook(Hook):
    """Each hook saves the counts, so either can be added to a checkpoint of the other."""

    def __init__(self) -> None:
        super().__init__()
        self._pacer: Pacer | None = None
        self._timeline = Timeline()
        self._saved_settings: dict[str, Any] | None = None
        self._saved_counters: list[int] = []

    def state_dict(self) -> dict[str, Any]:
        """The hook's settings and counts, as plain numbers and strings."""
        counters = self._saved_counters if self._pacer is None else self._pacer.targets.counters()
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
        if self._pacer is not None:
            self._pacer.targets.restore(self._saved_counters)
            self._pacer.skip_past_syncs()

    def _settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def _request(self) -> wiring.Request:
        raise NotImplementedError

    def _check_settings(self, saved: Mapping[str, Any] | None) -> None:
        own = self._settings()
        if saved is not None and any(saved.get(key) != value for key, value in own.items()):
            was, now = (", ".join(f"{k}={v}" for k, v in each.items()) for each in (saved, own))
            raise ValueError(
                f"{type(self).__name__} was saved with {was}, but now has {now}. Build it as it "
                "was. To change it on purpose, load the checkpoint before you register the hook."
            )

    def _check_unregistered(self, trainer: Trainer, cls: type[PacingHook]) -> None:
        check_is_trainer(trainer)
        self._check_new(trainer, cls)
        if any(hook._pacer for hook in hooks_of(trainer, PacingHook)):  # noqa: SLF001
            raise ValueError(f"training has started. Register {cls.__name__} before train().")

    def _register(self, trainer: Trainer, name: str) -> None:
        self._attach(trainer, name)
        if len(hooks_of(trainer, PacingHook)) == 1:
            trainer.register_op("setup", self._setup)
            if trainer.learner_backend == "local":
                trainer.register_op("pre_optim_steps", _refuse_direct_call)

    # ruff: disable[SLF001]
    def _setup(self) -> None:
        """Wire all of the trainer's pacing hooks, if that is not done yet, and take up the run."""
        hooks = hooks_of(self._trainer, PacingHook)
        for hook in hooks:
            hook._check_settings(hook._saved_settings)
        requests = [hook._request() for hook in hooks]
        new_schedule = any(
            request.schedule and not hook._timeline.transitions
            for hook, request in zip(hooks, requests, strict=True)
        )
        leader = max(hooks, key=lambda hook: hook._timeline.transitions)
        pacer, timeline = leader._pacer, leader._timeline
        if pacer is None:
            timeline = replace(timeline)  # so that a refusal changes nothing
            pacer = wiring.plan(self._trainer, timeline, requests)
            wiring.place(self._trainer, pacer)
            pacer.targets.restore(leader._saved_counters)
            for op in _host.ops(self._trainer, "pre_optim_steps"):
                if op.function is _refuse_direct_call:
                    _host.remove_op(self._trainer, op)
        for hook in hooks:
            hook._pacer, hook._timeline = pacer, timeline
        pacer.start(new_schedule)

    # ruff: enable[SLF001]


def planned(trainer: Trainer) -> Pacer | None:
    """What the trainer's pacing hooks have set up, or would. Raises what ``train()`` would."""
    hooks = hooks_of(trainer, PacingHook)
    if not hooks:
        return None
    return hooks[0]._pacer or wiring.plan(trainer, Timeline(), [h._request() for h in hooks])  # noqa: SLF001


def _refuse_direct_call() -> None:
    raise RuntimeError(
        "ThrottledOptimizerHook and TargetSyncHook count the rollouts that the trainer collects, "
        "so they cannot work when optim_steps is called directly. Call trainer.train()."
    )


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


_ENTRIES = {
    "settings": lambda value: isinstance(value, Mapping),
    "transitions": _is_count,
    "updates": _is_count,
    "skipped": lambda value: value is None or _is_count(value),
    "surplus": lambda value: type(value) is int,
    "hard_update_counters": lambda value: isinstance(value, list) and all(map(_is_count, value)),
}
