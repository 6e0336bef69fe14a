"""Have a run that has reached its ``total_frames`` do nothing when it is started again.

TorchRL's fault: the trainer compares its count with the total only after a rollout. So each
restart of a finished run trains on one more, and overwrites the final checkpoint.
"""

from torchrl_ext.host.collectors import LocalCollector
from torchrl_ext.loop.edits import Override
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan, workaround

FIX = "The run has reached total_frames and collects nothing, where it would train on one rollout."


def plan(facts: Facts) -> Plan:
    """Lower the collector's own total, so that it yields no rollout."""
    trainer, collector = facts.trainer, facts.collector
    # A total of 0 is that of an offline run, whose updates are still to come.
    is_finished = trainer.collected_frames >= max(trainer.total_frames, 1)
    # A VectorCollector takes no total below 1, and a RayCollector does not load its count.
    total = 1 if isinstance(collector, LocalCollector) else 0
    needed = is_finished and hasattr(collector, "total_frames")
    return workaround(FIX, [Override(collector, "total_frames", total)], needed=needed)
