"""Copy weights to the collector only when it lacks something.

TorchRL's ``UpdateWeights`` op copies after every rollout. Under a throttle many rollouts have no
update, and with rollouts of a few transitions the copy can cost as much as the rollout.
"""

import operator

import torch
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.trainers import UpdateWeights

from torchrl_ext.host.collectors import LocalCollector
from torchrl_ext.loop.collector_weights import shared_pairs, weight_tensors
from torchrl_ext.throttle.counters import Counters


class WeightCopy:
    """Takes the place of an ``UpdateWeights`` op, and calls it only if there is something to copy.

    That is an update or, if the collector has a policy of its own, any changed parameter or buffer,
    such as epsilon. What cannot be seen into, a ``sender`` or a ``weight_update_map``, always is.
    """

    def __init__(self, stock: UpdateWeights, counters: Counters) -> None:
        self._stock, self._counters = stock, counters
        self._is_local = isinstance(stock.collector, (Collector, LocalCollector))
        # A stock collector counts the copies as its policy's version, even those that copy nothing.
        self._counts_copies = isinstance(stock.collector, Collector)
        self._updates_at_last_copy = counters.updates
        self._last_sent: list[Tensor] | None = None
        self._sources: tuple[object, ...] = (None, None, None)
        self._pairs: list[tuple[Tensor, Tensor]] | None = None

    def __call__(self) -> None:
        stock = self._stock
        has_updated = self._counters.updates != self._updates_at_last_copy
        if self._is_local and self._shares_memory():
            tensors = None
            is_needed = has_updated and self._counts_copies
        else:
            tensors = self._tensors_to_send()
            is_needed = has_updated or not self._were_sent(tensors)
        if not is_needed:
            stock.counter += 1  # so that its interval stays in rollouts
            return
        stock()
        if stock.counter % stock.update_weights_interval == 0:
            self._updates_at_last_copy = self._counters.updates
            self._last_sent = tensors and [tensor.detach().clone() for tensor in tensors]

    def _were_sent(self, tensors: list[Tensor] | None) -> bool:
        if tensors is None or self._last_sent is None or len(tensors) != len(self._last_sent):
            return False
        return all(map(torch.equal, tensors, self._last_sent))

    def _shares_memory(self) -> bool:
        """Whether the collector runs on the very memory that would be copied."""
        stock = self._stock
        sources = stock.collector.policy, stock.policy_weights_getter, stock.weight_update_map
        if not all(map(operator.is_, sources, self._sources)):  # an op may assign any of them
            self._sources, self._last_sent, self._pairs = sources, None, self._find_pairs()
        if self._pairs is None:
            return False
        return all(sent.data_ptr() == own.data_ptr() for sent, own in self._pairs)

    def _find_pairs(self) -> list[tuple[Tensor, Tensor]] | None:
        """The tensors that only share memory, and so may part. None if some do not even that."""
        tensors = self._tensors_to_send()
        pairs = None if tensors is None else shared_pairs(tensors, self._stock.collector.policy)
        return pairs and [(sent, own) for sent, own in pairs if sent is not own]

    def _tensors_to_send(self) -> list[Tensor] | None:
        """List what the op would send, or return None if that cannot be told."""
        stock = self._stock
        if stock.sender is not None or stock.weight_update_map is not None:
            return None
        getter = stock.policy_weights_getter or getattr(stock.collector, "get_weights_fn", None)
        return weight_tensors(getter() if getter else getattr(stock.collector, "policy", None))
