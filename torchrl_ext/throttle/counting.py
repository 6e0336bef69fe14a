"""Count what each rollout brings: its transitions, and for some schedules its episode ends.

Transitions are numbered step by step, and within a step by environment. That order does not depend
on the size of a rollout, so neither does the transition at which an update falls due.
"""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.collectors import BaseCollector, Collector, MultiSyncCollector
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import RoundRobinWriter

from torchrl_ext.common.findings import Refusal, warn
from torchrl_ext.common.numbers import amount
from torchrl_ext.common.rollouts import real_rows
from torchrl_ext.host.buffers import write_position
from torchrl_ext.host.processes import worker_attributes
from torchrl_ext.host.rollouts import after_each_rollout
from torchrl_ext.loop.edits import Add, Call, Edit
from torchrl_ext.loop.facts import Facts, runs_ahead
from torchrl_ext.loop.replay import is_remote, transitions_in_a_row
from torchrl_ext.rules.storing import miscounted, several_in_a_row
from torchrl_ext.throttle.counters import Counters, Groups
from torchrl_ext.throttle.schedule import UpdateSchedule
from torchrl_ext.throttle.units import UNITS

CountRollout = Callable[[TensorDictBase | None], int]
"""Takes what the collector yielded, stores it if need be, and returns its transitions."""


class WriteCounter:
    """Counts transitions by the writes to a buffer that the collector fills itself.

    With ``return_same_td=True`` such a collector yields its rollouts after all, and stores none.
    They go to ``count_rollout``.
    """

    def __init__(self, facts: Facts, buffer: ReplayBuffer, count_rollout: CountRollout) -> None:
        self._facts, self._buffer, self._count_rollout = facts, buffer, count_rollout
        self._writes = buffer.write_count
        if facts.trainer.async_collection:  # collection may have started before any hook ran
            self._writes = min(self._writes, facts.trainer.collected_frames)
        self._row_size = 0

    def __call__(self, rollout: TensorDictBase | None) -> int:
        """Return the transitions that were written since the last call."""
        if rollout is not None:
            return self._count_rollout(rollout)
        before, self._writes = self._writes, self._buffer.write_count
        return (self._writes - before) * self._transitions_per_write()

    def _transitions_per_write(self) -> int:
        if not self._row_size and len(self._buffer):
            self._row_size = transitions_in_a_row(self._buffer)
            for cause in several_in_a_row(self._facts, self._row_size):
                miscounted.broken_by(cause, self._facts)
        return self._row_size


def past_transitions(facts: Facts) -> int:
    """Work out from the trainer's frames how many transitions it collected without the hooks."""
    frames, buffer = facts.trainer.collected_frames, facts.owned
    if buffer is None:
        return frames // facts.trainer.frame_skip
    return frames * transitions_in_a_row(buffer) if frames and len(buffer) else frames


class EndCounter:
    """Wraps the counting of a rollout, and also tells ``groups`` where its episodes end.

    It looks at a rollout as the collector gives it, before the user's ops can drop or reorder rows.
    If the collector stores the rollout out of sight, it reads the rows back from the buffer.

    Args:
        facts: The trainer.
        schedule: One whose unit is not transitions.
        groups: Where the ends are noted.
        counters: The run's totals before each rollout. They are only read.
        count_rollout: What stores and counts the rollout.
    """

    def __init__(
        self,
        facts: Facts,
        schedule: UpdateSchedule,
        groups: Groups,
        counters: Counters,
        count_rollout: CountRollout,
    ) -> None:
        self._facts, self._schedule, self._unit = facts, schedule, UNITS[schedule.unit]
        self._groups, self._counters, self._count_rollout = groups, counters, count_rollout
        self._unit.check(facts.collector)
        self._reads_buffer = facts.owned is not None and not _shows_rollouts(facts.collector)
        if self._reads_buffer:
            _check_can_read_back(facts, schedule.unit)
        self._envs = _envs_in_a_rollout(facts)
        self._marks = np.zeros(0, bool)

    def edits(self) -> list[Edit]:
        """Return the edits by which it gets to see each rollout."""
        edits: list[Edit] = [Call(end=self._warn_if_nothing_fell_due)]
        if self._facts.owned is None:
            edits.append(Add("batch_process", self._look, first=True))
        elif not self._reads_buffer:
            undo = ExitStack()
            looking = after_each_rollout(self._facts.collector, self._look)
            edits.append(Call(lambda: undo.enter_context(looking), undo.close))
        return edits

    def __call__(self, rollout: TensorDictBase | None) -> int:
        """Store and count a rollout, note its ends, and return its transitions."""
        transitions = self._count_rollout(rollout)
        if self._reads_buffer and transitions:
            self._look(_latest_rows(self._facts.buffer, transitions))
        marks, self._marks = self._marks, self._marks[:0]
        if rollout is None:  # the writes lag by what an n-step transform holds back
            transitions = len(marks)
        # If an op has dropped or added rows, each end keeps its share of the way through them.
        places = np.ceil((marks.nonzero()[0] + 1) * transitions / len(marks)).astype(int)
        ends = (self._counters.transitions + places).tolist()
        self._groups.add(self._schedule, ends, self._counters.served)
        return transitions

    def logs(self) -> dict[str, float]:
        """Return what the throttle logs beside its own totals."""
        return {f"throttle/{self._schedule.unit}": self._groups.count}

    def _look(self, rollout: TensorDictBase) -> None:
        """Note which of the rollout's transitions are ends, in the order of their numbers."""
        marks, real = self._unit.mark_ends(rollout), real_rows(rollout)
        flat = (marks if real is None else marks[real]).numpy(force=True).ravel()
        # Stacked, flattened or padded, a rollout has one environment's steps after another's.
        # If they do not divide evenly, a postproc has changed the rows, and their order stands.
        envs = 1 if len(flat) % self._envs else self._envs
        self._marks = flat.reshape(envs, len(flat) // envs).T.flatten()

    def _warn_if_nothing_fell_due(self) -> None:
        trainer, schedule = self._facts.trainer, self._schedule
        if trainer.collected_frames >= trainer.total_frames and not self._groups.totals[-1]:
            warn(
                f"training ended with no update. The schedule is {schedule.describe()}, after the "
                f"first {amount(schedule.learning_starts, 'transitions')}, and the run had "
                f"{amount(self._groups.count, self._unit.words)}. Lower train_freq, give the "
                "environment a step limit, or use unit='transitions'."
            )


def _gives_trajectories(collector: BaseCollector) -> bool:
    mode = getattr(collector, "replay_write_mode", None)
    return bool(getattr(collector, "trajs_per_batch", None)) or mode == "trajectory"


def _shows_rollouts(collector: BaseCollector) -> bool:
    """Whether a collector that fills the buffer hands each rollout to a hook in this process."""
    whole = isinstance(collector, Collector) and collector.extend_buffer
    return whole and not _gives_trajectories(collector)


def _envs_in_a_rollout(facts: Facts) -> int:
    """The environments whose steps lie end to end in a rollout. 1 if its rows are in order."""
    collector = facts.collector
    writes_steps = facts.owned is not None and not collector.extend_buffer
    if writes_steps or _gives_trajectories(collector):
        return 1
    envs = worker_attributes(collector, "n_env", 1)
    return envs[0] if runs_ahead(collector) else sum(envs)  # it then yields one worker's at a time


def _check_can_read_back(facts: Facts, unit: str) -> None:
    buffer = facts.buffer
    if is_remote(buffer):
        reason = "is on Ray"
    elif not isinstance(facts.collector, (Collector, MultiSyncCollector)):
        reason = "may be written to at any moment"
    elif len(buffer.transform) or buffer.storage.ndim > 1:
        reason = "has a transform or ndim=2"
    elif not isinstance(buffer.writer, RoundRobinWriter):
        reason = "has a writer that may reorder rows"
    else:
        return
    raise Refusal(
        f"the {type(facts.collector).__name__} fills the replay buffer out of the trainer's sight, "
        f"and that buffer {reason}",
        so=f"the throttle cannot see where {unit} end",
        fix="Give the buffer to the trainer alone, or use unit='transitions'.",
    )


def _latest_rows(buffer: ReplayBuffer, transitions: int) -> TensorDictBase:
    """Read back the rows that hold the latest so many transitions, oldest first."""
    rows, size = transitions // transitions_in_a_row(buffer), buffer.storage.max_size
    if rows > size:
        raise Refusal(
            f"the replay buffer holds {size} rows but the collector wrote {rows} at once",
            so="some were lost before they could be counted",
            fix="Build its storage with a larger max_size.",
        )
    _, cursor = write_position(buffer.storage)
    return buffer[torch.arange(cursor - rows, cursor) % size]
