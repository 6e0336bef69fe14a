"""List a network's tensors, and compare tensors by their memory, their values or their shapes.

The rules, the ratio check and the loop check all ask whether one network is a copy of another.
"""

from collections.abc import Iterable
from typing import TypeGuard

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.common.rollouts import key_name


def params_of(network: nn.Module) -> list[Tensor]:
    """Return the parameters of ``network`` that :func:`has_values`."""
    return list(filter(has_values, network.parameters()))


def tensors_of(network: nn.Module | TensorDictBase) -> dict[str, Tensor]:
    """Return the parameters and buffers of ``network`` that :func:`has_values`, by dotted name."""
    if isinstance(network, TensorDictBase):
        named = list(network.items(include_nested=True, leaves_only=True))
    else:
        named = [*network.named_parameters(), *network.named_buffers()]
    return {key_name(key): tensor for key, tensor in named if has_values(tensor)}


def has_values(tensor: object) -> TypeGuard[Tensor]:
    """Return whether this is a tensor with floating-point numbers in it."""
    if not isinstance(tensor, Tensor) or tensor.is_meta or nn.parameter.is_lazy(tensor):
        return False
    return tensor.is_floating_point() and tensor.numel() > 0


def addresses(tensors: Iterable[Tensor]) -> set[int]:
    """Return where each tensor starts in memory. A TorchRL loss holds views of its parameters."""
    return {tensor.data_ptr() for tensor in tensors}


def storage_address(tensor: Tensor) -> int:
    """Return a number that is equal for a tensor and all its views."""
    return tensor.untyped_storage().data_ptr()


def digest(tensor: Tensor) -> tuple[float, ...]:
    """Return a few numbers that are equal for equal tensors, and in practice for no others."""
    values = tensor.detach().cpu().double().nan_to_num()
    return (*tensor.shape, values.sum().item(), values.square().sum().item())


def shapes(tensors: Iterable[Tensor]) -> list[torch.Size]:
    """Return the shape of each tensor."""
    return [tensor.shape for tensor in tensors]
