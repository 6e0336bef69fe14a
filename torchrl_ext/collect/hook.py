"""The hook that takes the Python overhead out of a stock collector."""

from collections.abc import Sequence
from functools import partial

from torchrl.collectors import Collector
from torchrl.trainers import Trainer
from torchrl.trainers.algorithms.offline_to_online import OfflinePretrainingCollector

from torchrl_ext.collect.collector import VectorCollector
from torchrl_ext.collect.engine import FastCollector
from torchrl_ext.common.findings import warn
from torchrl_ext.loop.attachment import attached
from torchrl_ext.loop.edits import Call
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.hook import Hook
from torchrl_ext.loop.plans import Plan
from torchrl_ext.loop.priority import Priority

NAME = "FastCollectHook"


class FastCollectHook(Hook):
    """Make the trainer's own ``Collector`` faster, with the same rollouts and the same saved state.

    The policy and the transforms are recorded once and then replayed, and Gymnasium environments
    are stepped directly. A part that cannot be replayed safely runs as before, and
    :func:`explain` says why.

    Examples:
        >>> FastCollectHook().register(trainer)
        >>> trainer.train()
    """

    _priority = Priority.FAST_COLLECT
    _name = "fast_collect"

    def register(self, trainer: Trainer, name: str | None = None) -> None:
        super().register(trainer, name)
        # train() takes hold of its collector before the setup stage, so this cannot wait.
        holder = _holder(trainer)
        if type(holder.collector) is Collector:
            holder.collector = FastCollector.of(holder.collector, NAME)

    def _plan(self, family: Sequence[Hook], facts: Facts) -> Plan:
        reason = _obstacle(facts)
        tell = partial(warn, f"{NAME}: the collector runs eagerly, because {reason}.")
        return Plan(edits=[Call(tell)] if reason else [])


def reasons(facts: Facts) -> dict[str, str | None]:
    """For each part of the collection that is meant to be fast, why it is not, if it is not."""
    view = _holder(facts.trainer).collector
    if isinstance(facts.collector, VectorCollector):
        return facts.collector._reasons()  # noqa: SLF001
    if not any(isinstance(x, (FastCollectHook, FastCollector)) for x in (view, *attached(facts))):
        return {}
    return {"the collector": reason} if (reason := _obstacle(facts)) else view.engine.reasons()


def _obstacle(facts: Facts) -> str | None:
    if isinstance(facts.collector, VectorCollector):
        return None
    if facts.in_background:
        return "it collects in the background"
    if isinstance(_holder(facts.trainer).collector, FastCollector):
        return None
    if type(facts.collector) is Collector:
        return "the trainer was given it after the hook was registered"
    return f"it is a {type(facts.collector).__name__}, and not a plain Collector"


def _holder(trainer: Trainer) -> Trainer | OfflinePretrainingCollector:
    offline = isinstance(trainer.collector, OfflinePretrainingCollector)
    return trainer.collector if offline else trainer
