"""Put a trainer's asynchronous collection under the throttle.

TorchRL's asynchronous loop starts collecting before any op can run, never sleeps, ends with updates
due, and cannot save a multi-process collector. Its synchronous loop has none of these faults, and
accepts a collector that fills the buffer itself. So the trainer runs that loop, over a proxy that
yields whenever the ``dispatcher``'s threads have stored new transitions.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torchrl.collectors import BaseCollector

from torchrl_ext.common.findings import Refusal
from torchrl_ext.loop.edits import Add, Call, Edit
from torchrl_ext.loop.facts import BackgroundProxy, Facts
from torchrl_ext.loop.replay import transitions_in_a_row
from torchrl_ext.throttle.distributed.dispatcher import Dispatcher
from torchrl_ext.throttle.distributed.workers import workers_of
from torchrl_ext.throttle.schedule import UpdateSchedule
from torchrl_ext.throttle.throttle import Throttle
from torchrl_ext.throttle.units import TRANSITIONS

ROLLOUTS_AHEAD = 2  # so that each worker can have one under way while another waits to be used


class Background:
    """The collection of one asynchronous trainer, from its registration to the end of its run.

    Args:
        facts: The trainer.
        schedule: The throttle's schedule.
        tolerance: The most updates that collection may run ahead, or None for the default.
        stall_timeout: The seconds after which a rollout is an error, or None for the default.

    Raises:
        Refusal: If the collector cannot be held back, or would wait for ever.
    """

    def __init__(
        self,
        facts: Facts,
        schedule: UpdateSchedule,
        tolerance: int | None,
        stall_timeout: float | None,
    ) -> None:
        if schedule.unit != TRANSITIONS:
            raise Refusal(
                f"with unit={schedule.unit!r} the updates that a rollout will earn are not known "
                "before it is collected",
                so="the throttle could not keep asynchronous collection within a tolerance",
                fix="Set async_collection=False, or use unit='transitions'.",
            )
        self._facts, self._given_tolerance = facts, tolerance
        self.dispatcher = Dispatcher(workers_of(facts), stall_timeout)
        self.tolerance(schedule)

    def tolerance(self, schedule: UpdateSchedule) -> int:
        """Return the most updates that may be owed, or refuse a number that would deadlock."""
        workers = self.dispatcher.workers
        least = schedule.most_updates_in(workers.rollout_size)
        if self._given_tolerance is None:
            return ROLLOUTS_AHEAD * workers.count * least
        if self._given_tolerance < least:
            raise Refusal(
                f"tolerance={self._given_tolerance} would deadlock: one rollout of "
                f"{workers.rollout_size} transitions can owe {least} updates",
                fix=f"Make it at least {least}, or leave it out.",
            )
        return self._given_tolerance

    def edits(self, facts: Facts, throttle: Throttle, schedule: UpdateSchedule) -> list[Edit]:
        """Return the edits that tie collection to ``throttle``. They must follow its own."""
        edits: list[Edit] = [
            Call(partial(self._start, facts, throttle, schedule), self.dispatcher.stop)
        ]
        if not facts.remote_learner:  # which has no such stage, and calls this itself
            edits.append(Add("post_optim", self.dispatcher.after_update))
        return edits

    def _start(self, facts: Facts, throttle: Throttle, schedule: UpdateSchedule) -> None:
        self._throttle, self._schedule, self._warm_up = throttle, schedule, facts.warm_up
        # A checkpoint waits for the rollouts under way, after the trainer has counted its frames.
        facts.trainer.collected_frames = facts.buffer.write_count * facts.frames_per_transition

    def rollouts(self) -> Iterator[None]:
        """Collect, and yield whenever the buffer has new transitions that the throttle knows of."""
        collector, workers = self._facts.collector, self.dispatcher.workers
        if workers.stopping.is_set():
            raise RuntimeError(
                "the collector has been shut down, as it is whenever train() ends. To go on, build "
                "a new trainer and load a checkpoint."
            )
        workers.prepare()
        writes, counters = collector.replay_buffer.write_count, self._throttle.counters
        remaining = self._facts.trainer.total_frames - writes
        if collector.total_frames > 0:
            remaining = min(remaining, collector.total_frames - counters.transitions)
        tolerance, random = self.tolerance(self._schedule), self._warm_up - writes

        at_start, is_checked = counters.transitions, False
        for _ in self.dispatcher.run(self._throttle, tolerance, remaining, random):
            if not is_checked and counters.transitions > at_start:
                is_checked = True
                _check_rows_are_transitions(collector)
            yield

    def count_rollout(self, rollout: TensorDictBase | None) -> int:
        """Return 0, as the dispatcher counts. Before the last updates, wait for its rollouts."""
        trainer = self._facts.trainer
        # The trainer ends on the buffer's count, which may be ahead of the dispatcher's.
        if trainer.collected_frames >= trainer.total_frames:
            self.dispatcher.settle()
        return 0

    def logs(self) -> dict[str, float]:
        """Return how long the learner, and each worker on average, has waited for the other."""
        dispatcher = self.dispatcher
        return {
            "throttle/learner_wait_seconds": dispatcher.learner_wait,
            "throttle/collector_wait_seconds": dispatcher.workers_wait / dispatcher.workers.count,
        }


def _check_rows_are_transitions(collector: BaseCollector) -> None:
    if transitions_in_a_row(collector.replay_buffer) > 1:
        raise ValueError(
            "the collector writes several transitions as one row, so the trainer would miscount "
            "them. Give it postproc=torch.flatten and the storage ndim=1, and for a MultiCollector "
            "also shared_init=True."
        )


class BackgroundCollector(BackgroundProxy):
    """Takes the place of ``trainer.collector``, and passes on all that it does not define.

    It has to be a proxy: ``train()`` iterates over the collector, and no op can change how.
    """

    background: Background

    def __init__(self, collector: BaseCollector, background: Background) -> None:
        vars(self).update(inner=collector, background=background)

    def __iter__(self) -> Iterator[None]:
        return self.background.rollouts()

    def settle(self) -> None:
        """Wait for the rollouts under way, so that the buffer and the counters agree."""
        self.background.dispatcher.settle()

    def state_dict(self) -> Mapping[str, object]:
        """Return the collector's state, once its workers stand still."""
        self.settle()
        return self.inner.state_dict()

    def shutdown(self, *args: object, **kwargs: object) -> None:
        """End the threads, and then the collector."""
        self.background.dispatcher.stop()
        self.inner.shutdown(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "inner":  # copying and unpickling look up attributes before there are any
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.inner, name, value)


def background_of(facts: Facts) -> Background | None:
    """Return the trainer's background collection, if a throttle has taken that over."""
    proxy = facts.background_proxy
    return proxy.background if isinstance(proxy, BackgroundCollector) else None
