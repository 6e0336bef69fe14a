"""Give each worker of a ``RayCollector`` trajectory ids of its own.

TorchRL's fault: every worker counts from 0, so whatever goes by ``("collector", "traj_ids")``
joins the episodes of different workers.
"""

from functools import partial

from torchrl_ext.host.processes import number_trajectories_apart
from torchrl_ext.loop.edits import Call
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan, workaround

FIX = "Each Ray worker has trajectory ids of its own, where all would count from 0."


def plan(facts: Facts) -> Plan:
    """Renumber as training starts, since loading a checkpoint may bring the old ids back."""
    workers = getattr(facts.collector, "remote_collectors", ())
    renumber = Call(partial(number_trajectories_apart, facts.collector))
    return workaround(FIX, [renumber], needed=len(workers) > 1)
