"""Reduce a loss's per-row metrics, such as ``KLPENPPOLoss``'s ``"kl"``, to their means.

TorchRL's fault: the trainer averages each metric over an epoch's minibatches, and crashes if a
metric has a number for each row and the minibatches differ in size. The value hooks put this in
force where minibatches are made of segments of trajectories.
"""

from contextlib import ExitStack

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.loop.edits import Call
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan, workaround

FIX = "Metrics with a number for each row are reduced to means, since minibatches differ in size."


def plan(facts: Facts) -> Plan:
    """Give the loss a forward hook for as long as the trainer trains."""
    handles = ExitStack()

    def register() -> None:
        handles.push(facts.loss.register_forward_hook(_reduce_metrics))

    needed = isinstance(facts.loss, nn.Module)
    return workaround(FIX, [Call(register, handles.close)], needed=needed)


def _reduce_metrics(loss: nn.Module, inputs: object, outputs: object) -> None:
    if not isinstance(outputs, TensorDictBase) or outputs.batch_dims:
        return
    for key in list(map(str, outputs.keys())):
        metric = outputs.get(key)
        if not metric.ndim or metric.requires_grad or key.startswith("loss"):
            continue
        is_nested = isinstance(metric, TensorDictBase)
        outputs.set(key, metric.apply(_mean, batch_size=[]) if is_nested else _mean(metric))


def _mean(metric: Tensor) -> Tensor:
    return metric.float().mean()
