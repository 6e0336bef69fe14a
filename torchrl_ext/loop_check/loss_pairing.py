"""Pair the parameters and the target networks of two losses, by their values and shapes.

TorchRL's losses copy some of the networks that they are given, and stack twin critics into one
tensor. So two losses "on the same networks" need not share a single ``nn.Parameter``.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from types import EllipsisType
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from torchrl_ext.common.tensors import storage_address, tensors_of
from torchrl_ext.loop_check.gradients import ParamGradients
from torchrl_ext.loop_check.record import Loss
from torchrl_ext.rules.objects import objects_in
from torchrl_ext.rules.parts import ensembles_in


class Slot(NamedTuple):
    """A parameter, or one member's part of a parameter that TorchRL has stacked."""

    param: Tensor
    member: int | EllipsisType

    @property
    def value(self) -> Tensor:
        """A view that can be written to. It is squeezed, so that a scalar pairs with ``[1]``."""
        return self.param.data[self.member].squeeze()


@dataclass
class Variable:
    """Slots that stand for one parameter. They get one value, and their gradients are added.

    Copies are recognised by their values, so the zero biases of two copied critics are one
    variable. That is safe: losses that are equal are also equal when some parameters are tied.

    Attributes:
        start: Their value before any shake.
    """

    slots: list[Slot]
    start: Tensor

    @property
    def params(self) -> set[Tensor]:
        """The parameters that hold its slots."""
        return {slot.param for slot in self.slots}

    def gradient(self, gradients: ParamGradients) -> Tensor:
        """Return its part of one loss's gradients, as a vector."""
        total = torch.zeros(self.start.numel(), dtype=torch.float64)
        for param, member in self.slots:
            if param in gradients:
                total += gradients[param][member].flatten().cpu()
        return total

    def is_trained_by(self, gradients: ParamGradients) -> bool:
        """Whether the loss with these gradients reaches it."""
        return not self.params.isdisjoint(gradients)

    @property
    def may_be_tied_by_chance(self) -> bool:
        """Whether its slots are constant tensors, such as zero biases, which prove no kinship."""
        return len(self.slots) > 1 and self.start.unique().numel() == 1

    def shake(self, kept: float, size: float, generator: torch.Generator) -> None:
        """Scale by ``kept``, and add noise that moves a layer's output by about ``size``."""
        fan_in = self.start.shape[1:].numel()
        noise = torch.randn(self.start.shape, generator=generator) * size / fan_in**0.5
        for slot in self.slots:
            slot.value.copy_(kept * self.start + noise.to(self.start))


def pair_parameters(
    losses: Sequence[Loss], first: ParamGradients, second: ParamGradients
) -> list[Variable]:
    """Group what either of two ``losses`` trains, given the gradients of each."""
    members: dict[Tensor, range] = {}
    for params in ensembles_in(losses):
        members |= dict.fromkeys(tensors_of(params).values(), range(len(params)))

    shared = first.keys() & second.keys()
    groups: dict[Hashable, list[Slot]] = defaultdict(list)
    for param in first | second:
        for member in members.get(param, [Ellipsis]):
            slot = Slot(param, member)
            if param in shared:
                groups[id(param), member].append(slot)
            else:
                # Rounded, since two ways to compute log(alpha) may differ in the last bit.
                rounded = slot.value.cpu().half()
                groups[rounded.shape, rounded.numpy().tobytes()].append(slot)
    return [Variable(slots, slots[0].value.clone()) for slots in groups.values()]


def sync_targets(losses: Sequence[Loss], trained: ParamGradients) -> None:
    """Copy into each target network of ``losses`` the network that it follows.

    A target is a network that no gradient reaches, with the shapes of one that is ``trained``. Of
    several, such as twin critics, it follows the nearest. The loop check has a stricter test
    (``target_networks.py``), which needs a run in which to see what moves.
    """
    # By memory, since TorchRL's detached views of a trained network are no target.
    trained_memory = set(map(storage_address, trained))
    # A TorchRL loss that is called by its parts also holds trained networks that it does not reach.
    for tensor in objects_in(objects_in(losses, TensorDictParams), Tensor):
        if tensor.requires_grad:
            trained_memory.add(storage_address(tensor))
    sources: dict[Hashable, list[list[Tensor]]] = defaultdict(list)
    targets = []
    for network in _networks(losses):
        if trained_memory.isdisjoint(map(storage_address, network)):
            targets.append(network)
        else:
            sources[_form(network)].append(network)

    # All are paired before any is copied. A whole network tells twins apart better than one layer
    # does, so it comes last, and has the last word.
    copies: list[tuple[Tensor, Tensor]] = []
    for target in sorted(targets, key=len):
        nearest = min(sources[_form(target)], key=partial(_distance, target), default=target)
        copies += zip(target, nearest, strict=True)
    for tensor, source in copies:
        tensor.data.copy_(source)


def _networks(losses: Sequence[Loss]) -> list[list[Tensor]]:
    """The tensors of each module and submodule, also of those that TorchRL has stacked."""
    networks: list[TensorDictBase] = []
    for module in objects_in(losses, nn.Module):
        if not isinstance(module, TensorDictParams):
            networks.append(TensorDict.from_module(module))
            continue
        for member in module.data.reshape(-1).unbind(0):
            networks += [member, *filter(is_tensor_collection, member.values(True))]
    tensors = [list(tensors_of(network).values()) for network in networks]
    return list(filter(None, tensors))


def _form(network: list[Tensor]) -> Hashable:
    return tuple((tensor.shape, tensor.device) for tensor in network)


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    return torch.dist(parameters_to_vector(first), parameters_to_vector(second)).item()
