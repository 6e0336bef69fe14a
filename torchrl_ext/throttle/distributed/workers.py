"""Have one of a collector's workers put one rollout into the replay buffer.

TorchRL's collectors run all their workers freely once they are started. These classes give the
``dispatcher`` one rollout at a time from a thread, from processes or from Ray actors.
"""

import contextlib
import importlib
import queue
import threading

from tensordict.nn import (
    composite_lp_aggregate,
    set_composite_lp_aggregate,
    set_skip_existing,
    skip_existing,
)
from torchrl.collectors import BaseCollector, Collector, MultiCollector
from torchrl.envs import set_exploration_type

from torchrl_ext.common.findings import Refusal
from torchrl_ext.fixes.abandoned_locks import free_locks
from torchrl_ext.host.processes import is_unsynchronised, request_rollout, weight_answers
from torchrl_ext.loop.facts import Facts

POLL_SECONDS = 0.25  # how soon a blocked wait notices a dead worker, or the end of the run


class Workers:
    """A collector's workers. :meth:`collect` is called from as many threads as there are."""

    count = 1
    are_remote = True
    """Whether they run in other processes."""
    rollout_size: int
    """The transitions that one call stores."""

    def __init__(self, collector: BaseCollector) -> None:
        self._collector = collector
        self.stopping = threading.Event()

    def collect(self, slot: int, random: bool) -> None:
        """Have a worker store one rollout, and wait for that.

        Args:
            slot: The calling thread's number, from 0 to ``count - 1``.
            random: Whether the actions are to be random, for workers that do not know that.
        """
        raise NotImplementedError

    def prepare(self) -> None:
        """Get ready. It is called once, from the trainer's thread, before any collection."""
        # A worker rounds its share up to a multiple of its environments.
        self.rollout_size = max(self._collector.get_distant_attr("requested_frames_per_batch"))

    def check_alive(self) -> None:
        """Raise if a worker has died and ``collect`` may not notice."""

    def release(self) -> None:
        """End any wait for a worker's answer."""

    def unlock(self) -> None:
        """End any wait for a lock that a lost worker holds."""


class InThread(Workers):
    """A ``Collector``, which runs in the dispatcher's thread."""

    are_remote = False

    def __init__(self, collector: Collector) -> None:
        super().__init__(collector)
        self.rollout_size = collector.requested_frames_per_batch
        self._rollouts = collector.iterator()

    def prepare(self) -> None:
        """Note the user's modes while no loss runs."""
        self._aggregates, self._skips = composite_lp_aggregate(), skip_existing()

    def collect(self, slot: int, random: bool) -> None:
        # Each mode is otherwise one for all threads, and losses change them while they run.
        with (
            set_exploration_type(self._collector.exploration_type, thread_local=True),
            set_composite_lp_aggregate(self._aggregates, thread_local=True),
            set_skip_existing(self._skips, thread_local=True),
        ):
            next(self._rollouts)


class InProcesses(Workers):
    """The processes of a ``MultiSyncCollector`` or a ``MultiAsyncCollector``."""

    def __init__(self, collector: MultiCollector) -> None:
        super().__init__(collector)
        self.count = collector.num_workers
        sizes = {collector.frames_per_batch_worker(worker_idx=index) for index in range(self.count)}
        if len(sizes) > 1:
            raise Refusal(
                f"the workers' rollouts have different sizes, {sorted(sizes)}",
                fix="Give the collector one number as frames_per_batch.",
            )
        [self.rollout_size] = sizes
        self._idle = list(range(self.count))

    def collect(self, slot: int, random: bool) -> None:
        collector = self._collector
        try:
            request_rollout(collector, self._idle.pop(), random)
        except OSError:  # a dead worker's pipe is closed, and its exit code says more
            self.check_alive()
            raise
        while not self.stopping.is_set():
            with contextlib.suppress(queue.Empty):
                # All workers answer on one queue, so this may be another thread's.
                self._idle.append(collector.queue_out.get(timeout=POLL_SECONDS)[0])
                return
        raise InterruptedError

    def release(self) -> None:
        for answers in weight_answers(self._collector):
            answers.put("updated")

    def unlock(self) -> None:
        buffer = self._collector.replay_buffer
        # A buffer on Ray keeps its locks to itself.
        parts = [buffer, buffer.writer, buffer.storage] if getattr(buffer, "shared", False) else []
        free_locks([*parts, *weight_answers(self._collector)])

    def check_alive(self) -> None:
        for index, process in enumerate(self._collector.procs):
            if not process.is_alive():
                raise RuntimeError(
                    f"worker {index} ended with exit code {process.exitcode}. If it raised an "
                    "error, that is printed above"
                )


class OnRay(Workers):
    """The actors of a ``RayCollector``."""

    def __init__(self, collector: BaseCollector) -> None:
        super().__init__(collector)
        self.count, self.rollout_size = collector.num_collectors, collector.frames_per_batch
        if not is_unsynchronised(collector):  # its workers then share one batch
            self.rollout_size //= self.count

    def collect(self, slot: int, random: bool) -> None:
        ray = importlib.import_module("ray")
        future = self._collector.remote_collectors[slot].next.remote()
        while not ray.wait([future], timeout=POLL_SECONDS)[0]:
            if self.stopping.is_set():
                raise InterruptedError
        ray.get(future)


def workers_of(facts: Facts) -> Workers:
    """Return the workers of the trainer's collector, or refuse one that cannot be made to wait."""
    collector = facts.collector
    if facts.owned is None:
        raise Refusal(
            "with async_collection=True the collector must fill the replay buffer itself",
            fix="Build it with replay_buffer=...",
        )
    if collector.trajs_per_batch or collector.replay_write_mode == "trajectory":
        raise Refusal(
            "the collector writes whole trajectories, whose length the throttle cannot know before "
            "it lets them be collected",
            fix="Have it write rollouts, or use async_collection=False.",
        )
    if isinstance(collector, Collector):
        return InThread(collector)
    if isinstance(collector, MultiCollector):
        return InProcesses(collector)
    if hasattr(collector, "remote_collectors"):
        return OnRay(collector)
    raise Refusal(
        f"the throttle cannot make a {type(collector).__name__} wait",
        fix="Use a Collector, a MultiCollector or a RayCollector, or async_collection=False.",
    )
