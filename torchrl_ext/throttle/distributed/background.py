"""Put a trainer's asynchronous collection under the throttle."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torchrl_ext.common.findings import Refusal
from torchrl_ext.loop.facts import BackgroundProxy, Facts
from torchrl_ext.loop.plans import Schedule
from torchrl_ext.loop.replay import transitions_in_a_row
from torchrl_ext.throttle.distributed.dispatcher import Dispatcher
from torchrl_ext.throttle.distributed.workers import workers_of
from torchrl_ext.throttle.timeline import Timeline


class Background(BackgroundProxy):
    """Stands in for the collector of an asynchronous trainer, and passes all else on to it.

    TorchRL's asynchronous loop starts collecting before any hook can run, never sleeps, ends with
    updates due, and cannot save a multi-process collector. Its synchronous loop has none of these
    faults and accepts a collector that fills the buffer itself, so the trainer runs that one.
    """

    _own = ("inner", "dispatcher", "_facts", "_tolerance", "_timeline", "_count", "_warm_up")

    def __init__(self, facts: Facts, tolerance: int | None, stall_timeout: float | None) -> None:
        self.inner, self._facts, self._tolerance = facts.collector, facts, tolerance
        self.dispatcher = Dispatcher(workers_of(facts), stall_timeout)

    def report_to(self, timeline: Timeline, count: Callable[[int], None], warm_up: int) -> None:
        self._timeline, self._count, self._warm_up = timeline, count, warm_up

    def tolerance(self, schedule: Schedule) -> int:
        """By default, every worker can have a rollout under way while another waits to be used."""
        workers = self.dispatcher.workers
        least = schedule.most_updates_in(workers.rollout)
        if self._tolerance is None:
            return 2 * workers.count * least
        if self._tolerance < least:
            raise Refusal(
                f"tolerance={self._tolerance} would deadlock: one rollout of {workers.rollout} "
                f"transitions can owe {least} updates",
                fix=f"Make it at least {least}, or leave it out.",
            )
        return self._tolerance

    def __iter__(self) -> Iterator[None]:
        collector, timeline = self.inner, self._timeline
        assert timeline.schedule is not None
        if self.dispatcher.workers.stopping.is_set():
            raise RuntimeError(
                "the collector has been shut down, as it is whenever train() ends. To go on, build "
                "a new trainer and load a checkpoint."
            )
        self.dispatcher.workers.prepare()
        writes = collector.replay_buffer.write_count
        room = self._facts.trainer.total_frames - writes
        if collector.total_frames > 0:
            room = min(room, collector.total_frames - timeline.transitions)
        tolerance = self.tolerance(timeline.schedule)
        random = self._warm_up - writes
        before, checked = timeline.transitions, False
        for _ in self.dispatcher.run(timeline, self._count, tolerance, room, random):
            if not checked and timeline.transitions > before:
                checked = True
                if transitions_in_a_row(collector.replay_buffer) > 1:
                    raise ValueError(
                        "the collector writes several transitions as one row, so the trainer would "
                        "miscount them. Give it postproc=lambda rollout: rollout.reshape(-1), and "
                        "the storage ndim=1."
                    )
            yield

    def settle(self) -> None:
        self.dispatcher.settle()

    def state_dict(self) -> Mapping[str, object]:
        self.settle()
        return self.inner.state_dict()

    def shutdown(self, *args: object, **kwargs: object) -> None:
        self.dispatcher.stop()
        self.inner.shutdown(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in self._own:
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._own:
            super().__setattr__(name, value)
        else:
            setattr(self.inner, name, value)


def background_of(facts: Facts) -> Background | None:
    return facts.stand_in if isinstance(facts.stand_in, Background) else None
