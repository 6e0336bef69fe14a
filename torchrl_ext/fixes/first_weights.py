"""Give the collector the learner's weights before the first rollout.

TorchRL's fault: it sends them only after each rollout. A collector that was built with an actor of
its own, as Hydra builds one for each place that names it, collects the first with unrelated
weights. The value hooks put this in force.
"""

from functools import partial

from torch import nn
from torchrl.trainers import UpdateWeights

from torchrl_ext.loop.collector_weights import shared_pairs, weight_tensors
from torchrl_ext.loop.edits import Call, Edit
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan, workaround

FIX = "The collector gets the learner's weights before the first rollout, and not only after it."


def plan(facts: Facts) -> Plan:
    """Run once, as training starts, each ``UpdateWeights`` op that has something to send."""
    ops = [op.function for op in facts.at("post_steps")]
    edits: list[Edit] = [Call(partial(_send, op)) for op in ops if _is_needed(op)]
    return workaround(FIX, edits, needed=bool(edits))


def _is_needed(op: UpdateWeights) -> bool:
    """A collector counts what it is sent as its policy's version, so nothing is sent needlessly."""
    # With a longer interval, the collector is meant to lag.
    if type(op) is not UpdateWeights or op.update_weights_interval != 1:
        return False
    if op.weight_update_map is not None:
        return True
    if op.policy_weights_getter is None:
        return False
    policy = getattr(op.collector, "policy", None)
    sent = weight_tensors(op.policy_weights_getter()) or []
    if any(map(nn.parameter.is_lazy, sent + (weight_tensors(policy) or []))):
        return False
    return shared_pairs(sent, policy) is None


def _send(op: UpdateWeights) -> None:
    counter = op.counter
    op()
    op.counter = counter
