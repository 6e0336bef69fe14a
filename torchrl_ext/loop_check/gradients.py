"""Take and compare gradients without writing to ``.grad``, for the probe and for ``check_loss``."""

from collections.abc import Iterable, Mapping
from typing import TypeVar, cast

import torch
from tensordict import is_tensor_collection
from torch import Tensor

Name = TypeVar("Name")
ParamGradients = dict[Tensor, Tensor]
"""The gradient of each parameter. One that the loss does not reach is absent."""


def terms_of(result: object) -> dict[str, Tensor]:
    """Name the tensors with a gradient in what a loss returns. One that has no name is "loss"."""
    outputs: dict[str, object] = {}
    if isinstance(result, tuple | list) and result:  # the loss, and then figures to log
        outputs = {str(index): extra for index, extra in enumerate(result[1:], 1)}
        result = result[0]
    if isinstance(result, Mapping) or is_tensor_collection(result):
        outputs |= cast("Mapping[str, object]", result).items()
    else:
        outputs["loss"] = result
    return {
        str(name): term
        for name, term in outputs.items()
        if isinstance(term, Tensor) and term.requires_grad
    }


def total_of(terms: Iterable[Tensor]) -> Tensor:
    """Return the sum of all elements of ``terms``, which is 0 if there are none."""
    return sum(map(Tensor.sum, terms), torch.zeros(()))


def gradients_of(scalar: Tensor, inputs: Mapping[Name, Tensor]) -> dict[Name, Tensor]:
    """Differentiate ``scalar`` by those of ``inputs`` that it depends on. Its graph is kept."""
    live = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    if not (scalar.requires_grad and live):
        return {}
    found = torch.autograd.grad(scalar, list(live.values()), retain_graph=True, allow_unused=True)
    return {
        name: gradient.to_dense()
        for name, gradient in zip(live, found, strict=True)
        if gradient is not None
    }


def as_vector(gradients: ParamGradients, params: Iterable[Tensor]) -> Tensor:
    """Put the gradients of ``params`` end to end, with zeros for those that have none."""
    parts = [gradients.get(param, torch.zeros_like(param)).flatten().cpu() for param in params]
    return torch.cat(parts)


def reached(gradients: ParamGradients) -> set[Tensor]:
    """Return the parameters whose gradient is not zero throughout."""
    return {param for param, gradient in gradients.items() if gradient.any()}


def differ(first: Tensor, second: Tensor) -> bool:
    """Whether two vectors differ by more than rounding, or are not finite."""
    return not (first - second).norm() <= 1e-4 * first.norm() + 1e-9


def cosine(first: Tensor, second: Tensor) -> float:
    """Return the cosine between two vectors, however short, or 0 if one is zero."""
    return float(torch.cosine_similarity(first.double(), second.double(), 0, 1e-30))
