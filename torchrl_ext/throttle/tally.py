"""The ops that store and count each rollout, count each update, and move the target."""

from dataclasses import replace

from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from torchrl_ext.common.rollouts import real_rows
from torchrl_ext.fixes.epsilon_on_resume import resume_exploration
from torchrl_ext.host.trainers import past_updates, trim_log_history
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.finite import check_weights
from torchrl_ext.loop.plans import Interval
from torchrl_ext.loop.replay import transitions_in_a_row
from torchrl_ext.rules.storing import miscounted, several_in_a_row
from torchrl_ext.throttle.distributed.background import background_of
from torchrl_ext.throttle.distributed.ray_actors import RemoteTargets
from torchrl_ext.throttle.targets import Targets
from torchrl_ext.throttle.throttle import Store, Throttle
from torchrl_ext.throttle.timeline import Timeline

LOG_HISTORY = 1000


class TransitionCounter:
    """Counts a rollout's real rows, or the writes to a buffer that the collector owns."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        trainer = self._trainer = facts.trainer
        self._owned: ReplayBuffer = facts.owned
        self._writes = 0 if self._owned is None else self._owned.write_count
        if trainer.async_collection:  # collection may have started before any hook ran
            self._writes = min(self._writes, trainer.collected_frames)
        self._per_write = 0

    def past(self) -> int:
        """Work out from the trainer's frames how many transitions were collected before now."""
        frames = self._trainer.collected_frames
        if self._owned is None:
            return frames // self._trainer.frame_skip
        return frames * self._transitions_per_write()

    def new(self, batch: TensorDictBase | None) -> int:
        if batch is not None:
            real = real_rows(batch)
            return batch.batch_size.numel() if real is None else int(real.sum())
        before, self._writes = self._writes, self._owned.write_count
        return (self._writes - before) * self._transitions_per_write()

    def _transitions_per_write(self) -> int:
        if not self._per_write and len(self._owned):
            self._per_write = transitions_in_a_row(self._owned)
            for cause in several_in_a_row(self._facts, self._per_write):
                miscounted.broken_by(cause, self._facts)
        return self._per_write or 1


class Tally:
    """Advances a trainer's timeline, and moves the target when that is due."""

    def __init__(
        self,
        facts: Facts,
        timeline: Timeline,
        store: Store | None,
        throttle: Throttle | None,
        interval: Interval | None,
    ) -> None:
        self._facts, self._trainer = facts, facts.trainer
        self.timeline, self.throttle, self.interval = timeline, throttle, interval
        self.targets = (
            RemoteTargets(facts, bool(interval)) if facts.remote_learner else Targets(facts)
        )
        self._background = background_of(facts)
        self._store, self._rollouts = store, 0

    def start(self, new_schedule: bool) -> None:
        """Take up the run where the trainer stands, with nothing owed for a past without hooks."""
        trainer, timeline = self._trainer, self.timeline
        self._counter = TransitionCounter(self._facts)
        if not timeline.transitions:
            timeline.transitions = self._counter.past()
            timeline.updates = past_updates(trainer)
        if new_schedule:
            timeline.take_over()
        self.skip_past_syncs()
        self.targets.watch()
        if not self._facts.remote_learner:
            resume_exploration(trainer)
        if self._background is not None:
            self._background.report_to(self.timeline, self.count, self._facts.warm_up)
            # A checkpoint waits for the rollouts under way, after the trainer has counted.
            # Of the trainer's loops, only the Ray learner's multiplies writes by frame_skip.
            skip = trainer.frame_skip if self._facts.remote_learner else 1
            trainer.collected_frames = trainer.collector.replay_buffer.write_count * skip
        if self.throttle is not None:
            self.throttle.start(self._sync)

    def skip_past_syncs(self) -> None:
        self._syncs = self._syncs_due()

    def rollout(self, batch: TensorDictBase | None) -> None:
        if self._background is not None:
            # It does the counting. The trainer ends on the buffer's count, which may be ahead.
            if self._trainer.collected_frames >= self._trainer.total_frames:
                self._background.settle()
        elif self._store is not None and batch is not None:
            self.count(self._store.extend(batch))
        else:
            self.count(self._counter.new(batch))
        self._rollouts += 1
        if self._rollouts % LOG_HISTORY == 0:
            # Short rollouts log often, and the trainer would keep every value.
            trim_log_history(self._trainer, LOG_HISTORY)

    def check_weights(self) -> None:
        """Look ever more seldom up to ``LOG_HISTORY`` rollouts, and before the last checkpoint."""
        trainer, rollouts = self._trainer, self._rollouts
        is_last = trainer.collected_frames >= trainer.total_frames
        if is_last or rollouts.bit_count() == 1 or rollouts % LOG_HISTORY == 0:
            check_weights(trainer.loss_module)

    def count(self, transitions: int) -> None:
        self.timeline.transitions += transitions
        self.timeline.rollout_open = True
        self._sync()

    def updates_to_sync(self, most: int) -> int:
        """How many of the next ``most`` updates can be made in one go."""
        for count in range(1, most if self.interval else 0):
            later = replace(self.timeline, updates=self.timeline.updates + count)
            if self._syncs_due(later) > self._syncs:
                return count
        return most

    def updated(self, count: int = 1, follow: bool = True) -> None:
        self.timeline.updates += count
        if follow:
            self.follow_update()

    def follow_update(self) -> None:
        if self.interval is None:
            self.targets.step()
        else:
            self._sync()
        if self.throttle is not None:
            self.throttle.updated()

    def close_rollout(self) -> None:
        self.timeline.rollout_open = False
        self._sync()

    def _syncs_due(self, timeline: Timeline | None = None) -> int:
        if self.interval is None:
            return 0
        return (timeline or self.timeline).settled(self.interval.unit) // self.interval.every

    def _sync(self) -> None:
        if self.interval is None:
            return
        every, unit = self.interval
        if getattr(self.timeline, unit) < (self._syncs + 1) * every:  # the usual case, cheaply
            return
        for _ in range(self._syncs_due() - self._syncs):
            self.targets.sync()
            self._syncs += 1
