"""The hooks that say how often a trainer updates, and how often its target network follows.

They check their arguments and hold their state. ``plan`` turns them into ops when training starts.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from fractions import Fraction
from typing import Any

from torchrl.trainers import ReplayBufferTrainer, Trainer

from torchrl_ext.attach.hook import SyncingHook
from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.numbers import amount, positive_ratio, whole_number
from torchrl_ext.loop.facts import Facts, read_facts
from torchrl_ext.loop.plans import Interval
from torchrl_ext.throttle.budget import TimeBudget
from torchrl_ext.throttle.counters import Groups
from torchrl_ext.throttle.distributed.background import Background, BackgroundCollector
from torchrl_ext.throttle.pacing_hook import FORMAT_WITH_GROUPS, PacingHook
from torchrl_ext.throttle.refusals import check_can_throttle, require_replay
from torchrl_ext.throttle.schedule import ScheduleArguments, UpdateSchedule, read_rate
from torchrl_ext.throttle.throttle import Rate
from torchrl_ext.throttle.units import TRANSITIONS

SYNC_UNITS = ("transitions", "updates")


class ThrottledOptimizerHook(PacingHook):
    """Make the updates that are due after each rollout, and store every transition once.

    The rate is ``train_freq`` with ``gradient_steps``, or ``updates_per_transition``, or
    ``samples_per_insert``: :class:`UpdateSchedule` gives the equations. It overrides the trainer's
    ``optim_steps_per_batch`` and ``num_epochs``. A transition is one step of one environment,
    whatever the ``frame_skip``. If the buffer cannot give a minibatch yet, the updates wait.

    **By episode.** With ``unit="episodes"``, updates wait for every ``train_freq``-th episode to
    end, counted over all environments and from the start of warm-up. An episode ends where the
    collector's rollout has ``("next", "done")`` or, without that entry, any agent's done flag. One
    that a reset cuts off is not counted, and an unfinished group earns nothing. The hook refuses
    ``async_collection=True``, a collector with ``set_truncated=True``, and a buffer that is filled
    out of its sight and cannot be read back: on Ray, by a ``MultiAsyncCollector``, or with a
    transform or ``ndim=2`` by worker processes or step by step.

    **What it needs.** One ``ReplayBufferTrainer`` must both store and sample, with TorchRL's own
    methods. The buffer must hold a rollout, keep every row, and not limit sampling, as
    ``RateLimitedReplayBuffer`` and ``ConsumingSampler`` do. Padded rollouts must be flattened. An
    op that changes the stored rows belongs at ``batch_process``. A stepper must not accumulate
    gradients, and training must run through ``trainer.train()``.

    **A collector that fills the buffer** yields no rollout. Ops at ``batch_process`` are then
    refused, ``LogScalar`` ops read minibatches, and ``CountFramesLog`` is dropped.

    **Weights** are not sent to the collector after a rollout with no update, unless it has its own
    copy of the policy and something in that, such as epsilon, has changed. An ``UpdateWeights`` op
    with a ``sender`` or a ``weight_update_map`` always sends them.

    **With** ``async_collection=True``, registering makes ``trainer.collector`` a proxy that passes
    everything on to your collector, and ``trainer.async_collection`` then reads False. Each side
    waits for the other, so the totals are fixed, though not the data that each update sees.

    Args:
        train_freq: The transitions, or episodes, from one group of updates to the next.
        unit: The unit of ``train_freq``: ``"transitions"`` or ``"episodes"``. In episodes it may go
            with either ratio, and is then 1 by default.
        gradient_steps: The updates in such a group.
        updates_per_transition: Read as an exact fraction: 0.1 is 1/10. With ``unit="episodes"``, 1
            is Stable-Baselines3's ``gradient_steps=-1``, except that warm-up earns no update.
        samples_per_insert: The rows sampled for each one stored. A row must be one transition.
        learning_starts: The transitions that earn no update. By default, and at least, the
            collector's ``init_random_frames``. It does not make actions random.
        tolerance: With ``async_collection=True``, the most updates that collection may run ahead.
            By default, those of two rollouts from each worker.
        stall_timeout: With ``async_collection=True``, the seconds after which an unfinished rollout
            is an error. By default 60, or ten times the longest one so far.
        max_update_time_fraction: The largest share of wall time for updates. Other time earns
            credit, except in warm-up, and what is left after a rollout's updates is lost. When it
            runs out, the rest of those updates are skipped, so such a run is not reproducible.
        clock: What gives the time in seconds for that share.
        ignore: The name of a finding that you mean, or several. It is then no error or warning.

    Examples:
        >>> ThrottledOptimizerHook(train_freq=4, learning_starts=1_000).register(trainer)
        >>> trainer.train()
    """

    _name = "throttle"
    _newest_format = FORMAT_WITH_GROUPS

    def __init__(
        self,
        *,
        train_freq: int | None = None,
        unit: str = TRANSITIONS,
        gradient_steps: int = 1,
        updates_per_transition: float | Fraction | None = None,
        samples_per_insert: float | Fraction | None = None,
        learning_starts: int | None = None,
        tolerance: int | None = None,
        stall_timeout: float | None = None,
        max_update_time_fraction: float = 1.0,
        clock: Callable[[], float] = time.perf_counter,
        ignore: str | Iterable[str] = (),
    ) -> None:
        super().__init__(ignore)
        fraction = positive_ratio("max_update_time_fraction", max_update_time_fraction)
        if fraction > 1:
            raise ValueError(f"max_update_time_fraction must be at most 1, got {float(fraction)}.")
        if not callable(clock):
            raise TypeError(f"clock must be a function that gives seconds, got {clock!r}.")
        self._budget = TimeBudget(float(fraction), clock)
        self._tolerance = None if tolerance is None else whole_number("tolerance", tolerance)
        self._stall_timeout = None
        if stall_timeout is not None:
            self._stall_timeout = float(positive_ratio("stall_timeout", stall_timeout))

        self._given = read_rate(
            train_freq, gradient_steps, updates_per_transition, samples_per_insert, unit
        )
        if learning_starts is not None:
            self._given["learning_starts"] = whole_number("learning_starts", learning_starts, 0)
        self._arguments = self._given  # with what the trainer adds, once there is one
        self._unit = unit
        self._groups = None if unit == TRANSITIONS else Groups()
        self._background: Background | None = None

    def register(self, trainer: Trainer, name: str | None = None) -> None:
        """Add the hook to ``trainer``. It takes its place in the loop when training starts.

        Args:
            trainer: An off-policy trainer.
            name: Its name in checkpoints, if that is not to be ``"throttle"``.
        """
        super().register(trainer, name)
        facts = read_facts(trainer)
        # The stock trainers leave the buffer out of their state_dict(). A Checkpoint knows this
        # name, and does not save the buffer a second time under it.
        if facts.replay and "replay_buffer" not in facts.modules:
            stock = facts.replay.stock
            if stock not in facts.hooks_of(ReplayBufferTrainer):
                trainer.register_module("replay_buffer", stock)
        if self._background is not None:  # now, since train() reads both before any op runs
            trainer.collector = BackgroundCollector(facts.collector, self._background)
            trainer.async_collection = False

    @property
    def transitions(self) -> int:
        """The transitions collected so far."""
        return self._counters.transitions

    @property
    def episodes(self) -> int | None:
        """The episodes finished so far. None unless ``unit="episodes"``, which counts them."""
        return self._groups.count if self._groups and self._unit == "episodes" else None

    @property
    def updates(self) -> int:
        """The updates made so far."""
        return self._counters.updates

    @property
    def skipped_updates(self) -> int:
        """The updates that ``max_update_time_fraction`` has cancelled so far."""
        return self._counters.skipped

    @property
    def schedule(self) -> UpdateSchedule:
        """The schedule, with the trainer's warm-up and batch size filled in."""
        if self._trainer is None:
            raise ValueError("the schedule depends on the trainer. Register the hook first.")
        return UpdateSchedule(**self._current_arguments())

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._groups is not None:
            state.update(format_version=FORMAT_WITH_GROUPS, groups=asdict(self._groups))
        return state

    def _load(self, state_dict: Mapping[str, Any]) -> None:
        super()._load(state_dict)
        if self._groups is not None:
            # A state from before the first rollout may be of another unit.
            saved = state_dict.get("groups", asdict(Groups()))
            self._groups.count = saved["count"]
            self._groups.transitions = list(saved["transitions"])
            self._groups.totals = list(saved["totals"])

    def _admit(self, facts: Facts) -> str:
        name = super()._admit(facts)
        check_can_throttle(facts)
        self._learning_starts(facts)
        self._background = None
        if facts.trainer.async_collection:
            schedule = UpdateSchedule(**self._arguments_for(facts))
            self._background = Background(facts, schedule, self._tolerance, self._stall_timeout)
        return name

    def _request(self, facts: Facts) -> Rate:
        return Rate(
            self.schedule,
            self._budget,
            self._groups,
            counts_samples="samples_per_insert" in self._given,
            is_new=not self._counters.transitions,
        )

    def _settings(self) -> dict[str, object]:
        return {
            name: str(value) if isinstance(value, Fraction) else value
            for name, value in self._current_arguments().items()
        }

    def _current_arguments(self) -> ScheduleArguments:
        """They follow the trainer's settings until training starts, and are then fixed."""
        if self._trainer is not None and self._pacer is None:
            self._arguments = self._arguments_for(read_facts(self._trainer))
        return self._arguments

    def _arguments_for(self, facts: Facts) -> ScheduleArguments:
        arguments = self._given.copy()
        arguments["learning_starts"] = self._learning_starts(facts)
        if "samples_per_insert" in arguments:
            require_replay(facts)
            arguments["batch_size"] = facts.batch_size
        return arguments

    def _learning_starts(self, facts: Facts) -> int:
        warm_up = facts.warm_up
        starts = self._given.get("learning_starts", warm_up)
        if starts < warm_up:
            raise Refusal(
                f"learning_starts={starts} is below the collector's init_random_frames={warm_up}, "
                "before which the trainer makes no update",
                fix="Raise it, or leave it out.",
            )
        return starts


class TargetSyncHook(PacingHook, SyncingHook):
    """Step the trainer's target updater every so many transitions or updates, and at no other time.

    A ``HardUpdate`` copies at every sync, whatever its own interval. A ``SoftUpdate`` steps once,
    so at an interval of k updates it lags ``k / tau`` updates behind. If k is 3 or more, a lag is
    refused that is over 500 updates and a third of the run, or over 10,000 updates. For a smaller
    k, one is refused that is over both 10,000 updates and the whole run.

    The size of a rollout does not change the order of updates and syncs. Each update is counted at
    the transition where it fell due, and on a tie the updates run first. So a sync in transitions
    never falls within a group of updates. Without a throttle, a rollout's updates are counted at
    its last transition, and this hook stores rollouts as the throttle would, where it can.

    The hook finds the updater in ``trainer.target_net_updater``, in a ``TargetNetUpdaterHook``, or
    in an op that is the updater's ``step`` method. Remove any function of yours that steps it. With
    ``learner_backend="ray"`` each sync costs a round trip to the learner, so for a soft update
    after every step, leave this hook out.

    Args:
        every: The interval.
        unit: ``"transitions"`` or ``"updates"``. With offline updates it must be the latter.
        ignore: The name of a finding that you mean, or several. It is then no error or warning.

    Examples:
        >>> ThrottledOptimizerHook(train_freq=4).register(trainer)
        >>> sync = TargetSyncHook(every=10_000, unit="transitions")
        >>> sync.register(trainer)
        >>> sync.describe()
        'a target sync every 10,000 transitions, which is every 2,500 updates'
    """

    _name = "target_sync"
    _interval: Interval

    def __init__(self, every: int, unit: str, *, ignore: str | Iterable[str] = ()) -> None:
        super().__init__(ignore)
        self._interval = Interval(whole_number("every", every), _check_sync_unit(unit))

    def interval(self, unit: str) -> Fraction:
        """Return the interval in ``unit``. In the other unit it is a mean, after warm-up."""
        every, own_unit = self._interval
        if _check_sync_unit(unit) == own_unit:
            return Fraction(every)
        rate = self._updates_per_transition()
        return every * rate if unit == "updates" else every / rate

    def describe(self) -> str:
        """Say what the interval is in both units."""
        own_unit = self._interval.unit
        [other_unit] = set(SYNC_UNITS) - {own_unit}
        return (
            f"a target sync every {amount(self.interval(own_unit), own_unit)}, which is every "
            f"{amount(self.interval(other_unit), other_unit)}"
        )

    def _updates_per_transition(self) -> Fraction:
        trainer = self._trainer
        if trainer is None:
            raise ValueError("the other unit depends on the trainer. Register the hook first.")
        facts = read_facts(trainer)
        steps = trainer.optim_steps_per_batch or 0
        rate = None
        if throttles := facts.hooks_of(ThrottledOptimizerHook):
            rate = throttles[0].schedule.updates_per_transition
        elif steps > 0 and facts.rows:
            rate = Fraction(steps * trainer.num_epochs, facts.rows)
        if rate is None:
            raise ValueError(
                "the trainer's updates per transition are not fixed. Give it a "
                "ThrottledOptimizerHook whose rate is in transitions or, without one, set "
                "optim_steps_per_batch and frames_per_batch."
            )
        return rate

    def _request(self, facts: Facts) -> Interval:
        return self._interval

    def _settings(self) -> dict[str, object]:
        return self._interval._asdict()


def _check_sync_unit(unit: str) -> str:
    if unit not in SYNC_UNITS:
        raise ValueError(f"unit must be 'transitions' or 'updates', got {unit!r}.")
    return unit
