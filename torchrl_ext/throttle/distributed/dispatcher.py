"""Collect in the background, but never more than a tolerance ahead of the updates.

Three kinds of thread meet here. The trainer's iterates over :meth:`Dispatcher.run`, and alone
changes the throttle's counters. One for each worker asks it for rollouts. A watchdog notices a
worker that has died or stalled. All of them sleep on one condition, which guards every attribute.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from torchrl_ext.throttle.distributed.workers import POLL_SECONDS, Workers
from torchrl_ext.throttle.throttle import Throttle

# By default a rollout has stalled once it takes this long, and this many times the longest so far.
MIN_STALL_SECONDS, STALL_FACTOR = 60, 10
JOIN_SECONDS = 4 * POLL_SECONDS  # Python cannot end a thread that an environment blocks
WEIGHT_COPY = -1  # the slot of a weight copy among the calls under way; workers have 0, 1, ...


class Dispatcher:
    """Has each worker collect a rollout whenever the updates that it would owe allow that.

    Attributes:
        learner_wait: The seconds that the trainer has waited for transitions.
        workers_wait: The seconds that the workers have waited for updates, summed over them.
    """

    def __init__(self, workers: Workers, stall_timeout: float | None) -> None:
        self.workers, self._stall_timeout = workers, stall_timeout
        self.learner_wait = self.workers_wait = 0.0
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._watchdog = _thread(self._watch)
        self._under_way: dict[int, float] = {}  # when each slot's call began
        self._longest_call = 0.0
        self._error: BaseException | None = None
        self._is_paused = self._is_starved = False

    def run(self, throttle: Throttle, tolerance: int, total: int, random: int) -> Iterator[None]:
        """Start the threads, and yield whenever new transitions have been counted.

        Args:
            throttle: It is told of the transitions, and says how many updates they would owe.
            tolerance: The most updates that may be owed once the rollouts under way have ended.
            total: The transitions to collect.
            random: How many of the first of those have random actions.
        """
        self._throttle, self._tolerance = throttle, tolerance
        counters = throttle.counters
        # All of these are totals of the run's transitions.
        self._launched = self._delivered = seen = counters.transitions
        self._end, self._random_until = seen + total, seen + random
        self._watchdog.start()
        if throttle.updates_owed(seen) > 0:  # the run was saved with updates due
            yield
        for slot in range(self.workers.count):
            self._threads.append(_thread(partial(self._work, slot)))
            self._threads[-1].start()
        while seen < max(self._end, self._launched):
            began = time.perf_counter()
            with self._changed:
                self._is_paused, self._is_starved = False, self._delivered == seen
                self._changed.notify_all()
                while self._delivered == seen:
                    self._sleep()
                seen = self._delivered
            self.learner_wait += time.perf_counter() - began
            throttle.add_transitions(seen - counters.transitions)
            yield

    def after_update(self) -> None:
        """Wake the workers that were waiting for an update, or raise if one has failed."""
        with self._changed:
            self._raise_if_failed()
            self._changed.notify_all()

    def call_watched(self, function: Callable[[], None]) -> None:
        """Call what waits for the workers, as a weight copy does, and raise if one of them dies."""
        with self._changed:
            self._under_way[WEIGHT_COPY] = time.perf_counter()
            self._copier = _thread(partial(self._call, WEIGHT_COPY, function, transitions=0))
            self._copier.start()
            while WEIGHT_COPY in self._under_way:
                self._sleep()

    def settle(self) -> None:
        """Wait for the rollouts under way, count them, and start no more until the next turn."""
        if self._threads:
            with self._changed:
                self._is_paused = True
                while self._under_way:
                    self._sleep()
            self._count_delivered()

    def stop(self) -> None:
        """Give the rollouts under way a moment to end, and then end the threads."""
        with self._changed:
            self._is_paused = True
            timeout = 0 if self._error else max(1.0, 2 * self._longest_call)
            self._changed.wait_for(lambda: not self._under_way, timeout)
            self.workers.stopping.set()
            self._changed.notify_all()
        if self._watchdog.is_alive():
            self._watchdog.join()
        if WEIGHT_COPY in self._under_way:
            self.workers.release()
            self._copier.join(JOIN_SECONDS)
        for thread in self._threads:
            thread.join(JOIN_SECONDS)
        if self._threads:
            self._threads = []
            self._count_delivered()

    def _count_delivered(self) -> None:
        self._throttle.add_transitions(self._delivered - self._throttle.counters.transitions)

    def _sleep(self) -> None:
        self._raise_if_failed()
        self._changed.wait(POLL_SECONDS)  # on Windows, Ctrl-C does not end a wait

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            error = self._error
            raise RuntimeError(f"the collector failed: {type(error).__name__}: {error}") from error

    # The workers' threads

    def _work(self, slot: int) -> None:
        workers = self.workers
        while True:
            began = time.perf_counter()
            with self._changed:
                self._changed.wait_for(lambda: self._is_finished() or self._may_launch())
                if self._is_finished():
                    return
                collect = partial(workers.collect, slot, self._launched < self._random_until)
                self._launched += workers.rollout_size
                self._under_way[slot] = time.perf_counter()
                self.workers_wait += self._under_way[slot] - began
            self._call(slot, collect, workers.rollout_size)

    def _is_finished(self) -> bool:
        return self.workers.stopping.is_set() or self._launched >= self._end

    def _may_launch(self) -> bool:
        if self._is_paused or self._error is not None:
            return False
        # A learner that waits while nothing is under way has a buffer too small to sample.
        if self._is_starved and not self._under_way:
            return True
        owed = self._throttle.updates_owed(self._launched + self.workers.rollout_size)
        return owed <= self._tolerance

    def _call(self, slot: int, function: Callable[[], None], transitions: int) -> None:
        """Run a slot's call, which stores so many transitions, and report how it ended."""
        try:
            function()
        except BaseException as error:
            self._fail(error)
            return
        with self._changed:
            seconds = time.perf_counter() - self._under_way.pop(slot)
            self._longest_call = max(self._longest_call, seconds)
            if transitions:
                self._delivered += transitions
                self._is_starved = False
            self._changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    # The watchdog

    def _watch(self) -> None:
        """Notice a lost worker. The learner cannot, if it waits for a lock that the worker held."""
        is_stopping = False
        while not is_stopping:
            is_stopping = self.workers.stopping.wait(POLL_SECONDS)
            try:
                self.workers.check_alive()
                self._check_not_stalled()
            except Exception as error:
                self._fail(error)
                self.workers.unlock()

    def _check_not_stalled(self) -> None:
        with self._changed:
            oldest = min(self._under_way.values(), default=math.inf)
        limit = self._stall_timeout or max(MIN_STALL_SECONDS, STALL_FACTOR * self._longest_call)
        if time.perf_counter() - oldest > limit:
            raise TimeoutError(
                f"a worker has stalled: it gave no answer in {limit:.3g} s. If its rollouts take "
                "that long, raise the throttle's stall_timeout"
            )


def _thread(target: Callable[[], None]) -> threading.Thread:
    return threading.Thread(target=target, name="throttle", daemon=True)
