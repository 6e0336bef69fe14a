"""Move each minibatch to the accelerator that the loss is on.

TorchRL's fault: its trainers store rollouts on the CPU, and hand the loss its minibatches from
there, wherever the loss is.
"""

from functools import partial

from torchrl_ext.common.devices import moved
from torchrl_ext.loop.edits import Add
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan, workaround

FIX = "Minibatches are moved to the loss's device."


def plan(facts: Facts) -> Plan:
    """Add the move after the user's ops at ``process_optim_batch``, and before any hook's."""
    move = Add("process_optim_batch", partial(moved, device=facts.device))
    return workaround(FIX, [move], needed=facts.device is not None and not facts.remote_learner)
