"""The hook that takes the Python overhead out of a stock collector."""

from collections.abc import Sequence
from functools import partial

from torchrl.collectors import Collector
from torchrl.trainers import Trainer
from torchrl.trainers.algorithms.offline_to_online import OfflinePretrainingCollector

from torchrl_ext.attach.hook import Hook
from torchrl_ext.attach.priority import Priority
from torchrl_ext.collect.collector import VectorCollector
from torchrl_ext.collect.engine import FastCollector
from torchrl_ext.common.findings import warn
from torchrl_ext.loop.edits import Call
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan

NAME = "FastCollectHook"


class FastCollectHook(Hook):
    """Make the trainer's own ``Collector`` faster, with the same rollouts and the same saved state.

    It treats the three parts of collection separately. A part that it cannot speed up safely runs
    as before, and :func:`explain` says why.

    - The policy is traced, with its recurrent states, masks and noise. Random warm-up actions are
      not, and neither is ``EGreedyModule`` with an action mask.
    - The transforms are traced, yours too, around a ``SerialEnv`` or a ``ParallelEnv`` and inside
      a ``SerialEnv``. None of a ``TransformedEnv``'s is if one uses its environment during a step,
      as ``FrameSkipTransform``, ``ActionMask`` and code that names ``parent`` or ``container`` do.
      Nor is a ``VecNormV2`` whose statistics are in shared memory, where they need its lock.
    - A ``GymEnv`` or a ``GymWrapper`` is stepped directly, alone or in a ``SerialEnv``, unless it
      is vectorised or has an ``info_dict_reader``. Every reset is TorchRL's own.

    The whole collector runs as before, with one warning, if it is of another class, collects in the
    background, or has its environment on a GPU. The same goes for one with an ``interruptor``,
    ``extend_buffer=False`` or a compiled policy, and for steps that hold anything but tensors.

    ``trainer.collector`` becomes a new object that shares all its attributes with your collector,
    so you can go on using either. A setting that you assign between rollouts, such as ``env`` or
    ``postproc``, takes effect as it does without the hook. A checkpoint loads with it or without.

    Examples:
        >>> FastCollectHook().register(trainer)
        >>> trainer.train()
    """

    _priority = Priority.FAST_COLLECT
    _name = "fast_collect"

    def register(self, trainer: Trainer, name: str | None = None) -> None:
        """Add the hook to ``trainer``, and put the faster collector in the place of its own."""
        super().register(trainer, name)
        # train() takes hold of its collector before the setup stage, so this cannot wait.
        holder = _collector_holder(trainer)
        if type(holder.collector) is Collector:
            holder.collector = FastCollector.of(holder.collector, NAME)

    def _plan(self, hooks: Sequence[Hook], facts: Facts) -> Plan:
        reason = _why_not_replaced(facts)
        if reason is None:
            return Plan(edits=[])
        message = f"{NAME}: the collector runs eagerly, because {reason}."
        return Plan(edits=[Call(partial(warn, message))])


def reasons(facts: Facts) -> dict[str, str | None]:
    """For each part of the collection that is meant to be fast, say why it is not, or give None."""
    if isinstance(facts.collector, VectorCollector):
        return facts.collector._fallback_reasons()  # noqa: SLF001
    collector = _collector_holder(facts.trainer).collector
    if not (isinstance(collector, FastCollector) or facts.hooks_of(FastCollectHook)):
        return {}
    if reason := _why_not_replaced(facts):
        return {"the collector": reason}
    return collector.engine.fallback_reasons()


def _why_not_replaced(facts: Facts) -> str | None:
    """Say why the trainer will not take its rollouts from a fast collector, if it will not."""
    if isinstance(facts.collector, VectorCollector):
        return None
    if facts.in_background:
        return "it collects in the background"
    if isinstance(_collector_holder(facts.trainer).collector, FastCollector):
        return None
    if type(facts.collector) is Collector:
        return "the trainer was given it after the hook was registered"
    return f"it is a {type(facts.collector).__name__}, and not a plain Collector"


def _collector_holder(trainer: Trainer) -> Trainer | OfflinePretrainingCollector:
    """Return the object whose ``collector`` is the one that steps the environment."""
    is_offline_first = isinstance(trainer.collector, OfflinePretrainingCollector)
    return trainer.collector if is_offline_first else trainer
