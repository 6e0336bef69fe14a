"""Put a trainer's asynchronous collection under a limiter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torchrl.trainers import Trainer

from torchrl_ext.throttle.limiter import Limiter
from torchrl_ext.throttle.schedule import UpdateSchedule
from torchrl_ext.throttle.workers import workers_of


class Background:
    """Stands in for the collector of an asynchronous trainer, and passes all else on to it.

    TorchRL's asynchronous loop starts collecting before any hook can run, never sleeps, ends with
    updates due, and cannot save a multi-process collector. Its synchronous loop has none of these
    faults and accepts a collector that fills the buffer itself, so the trainer runs that one.
    """

    _own = ("inner", "limiter", "pacer", "_trainer", "_tolerance")

    def __init__(
        self, trainer: Trainer, tolerance: int | None, stall_timeout: float | None
    ) -> None:
        self.inner, self._trainer, self._tolerance = trainer.collector, trainer, tolerance
        self.limiter = Limiter(workers_of(self.inner), stall_timeout)
        self.pacer: Any = None

    def tolerance(self, schedule: UpdateSchedule) -> int:
        """By default, every worker can have a rollout under way while another waits to be used."""
        workers = self.limiter.workers
        least = schedule.most_updates_in(workers.rollout)
        if self._tolerance is None:
            return 2 * workers.count * least
        if self._tolerance < least:
            raise ValueError(
                f"tolerance={self._tolerance} would deadlock: one rollout of {workers.rollout} "
                f"transitions can owe {least} updates. Make it at least {least}, or leave it out."
            )
        return self._tolerance

    def __iter__(self) -> Iterator[None]:
        collector, timeline = self.inner, self.pacer.timeline
        if self.limiter.workers.stopping.is_set():
            raise RuntimeError(
                "the collector has been shut down, as it is whenever train() ends. To go on, build "
                "a new trainer and load a checkpoint."
            )
        self.limiter.workers.prepare()
        writes = collector.replay_buffer.write_count
        room = self._trainer.total_frames - writes
        if collector.total_frames > 0:
            room = min(room, collector.total_frames - timeline.transitions)
        tolerance = self.tolerance(timeline.schedule)
        random = self.pacer.warm_up - writes
        before, checked = timeline.transitions, False
        for _ in self.limiter.run(timeline, self.pacer.count, tolerance, room, random):
            if not checked and timeline.transitions > before:
                checked = True
                if collector.replay_buffer[0].batch_size.numel() > 1:
                    raise ValueError(
                        "the collector writes several transitions as one row, so the trainer would "
                        "miscount them. Give it postproc=lambda rollout: rollout.reshape(-1), and "
                        "the storage ndim=1."
                    )
            yield

    def settle(self) -> None:
        self.limiter.settle()

    def state_dict(self) -> Any:
        self.settle()
        return self.inner.state_dict()

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        self.limiter.stop()
        self.inner.shutdown(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in self._own:
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._own:
            super().__setattr__(name, value)
        else:
            setattr(self.inner, name, value)


def background_of(trainer: Trainer) -> Background | None:
    return trainer.collector if isinstance(trainer.collector, Background) else None


def is_asynchronous(trainer: Trainer) -> bool:
    return trainer.async_collection or background_of(trainer) is not None


def real_collector(trainer: Trainer) -> Any:
    background = background_of(trainer)
    return trainer.collector if background is None else background.inner
