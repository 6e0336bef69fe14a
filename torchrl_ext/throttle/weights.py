"""Copy weights to the collector only when it lacks something."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.trainers import UpdateWeights

from torchrl_ext.speed.collector import VectorCollector
from torchrl_ext.throttle.timeline import Timeline


class WeightCopy:
    """Stands in for an ``UpdateWeights`` op, and calls it only if there is something new to copy.

    That is an update or, if the collector has a policy of its own, a changed buffer such as
    epsilon.
    """

    def __init__(self, stock: UpdateWeights, timeline: Timeline) -> None:
        self._stock, self._timeline = stock, timeline
        self._shared = self._is_shared()
        self._needs_none = self._shared and isinstance(stock.collector, VectorCollector)
        self._updates = timeline.updates
        self._buffers: list[torch.Tensor] | None = None

    def __call__(self) -> None:
        stock = self._stock
        buffers = None if self._shared else self._tensors(parameters=False)
        # The stock collector also counts the copies, as its policy's version.
        current = self._updates == self._timeline.updates or self._needs_none
        if current and (self._shared or self._were_sent(buffers)):
            stock.counter += 1  # its interval stays in rollouts
            return
        stock()
        if stock.counter % stock.update_weights_interval == 0:
            self._updates = self._timeline.updates
            self._buffers = None if buffers is None else [each.clone() for each in buffers]

    def _were_sent(self, buffers: list[torch.Tensor] | None) -> bool:
        if buffers is None or self._buffers is None or len(buffers) != len(self._buffers):
            return False
        return all(map(torch.equal, buffers, self._buffers))

    def _is_shared(self) -> bool:
        """Whether the collector runs on the very tensors that would be copied."""
        collector, sent = self._stock.collector, self._tensors(parameters=True)
        if not isinstance(collector, (Collector, VectorCollector)) or sent is None:
            return False
        own = {tensor.data_ptr() for tensor in _leaves(collector.policy) or []}
        return all(tensor.data_ptr() in own for tensor in sent)

    def _tensors(self, parameters: bool) -> list[torch.Tensor] | None:
        """List what the op would send, or None if that cannot be told."""
        stock = self._stock
        if stock.sender is not None or stock.weight_update_map is not None:
            return None
        getter = stock.policy_weights_getter or getattr(stock.collector, "get_weights_fn", None)
        leaves = _leaves(getter() if getter else getattr(stock.collector, "policy", None))
        if leaves is None or parameters:
            return leaves
        return [leaf for leaf in leaves if not isinstance(leaf, nn.Parameter)]


def _leaves(weights: Any) -> list[torch.Tensor] | None:
    if isinstance(weights, nn.Module):
        weights = TensorDict.from_module(weights)
    if not isinstance(weights, TensorDictBase):
        return None
    return [leaf for leaf in weights.values(True, True) if isinstance(leaf, torch.Tensor)]
