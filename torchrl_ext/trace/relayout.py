"""Do a large step on other memory layouts, for which torch's CPU kernels are much quicker.

The sums then come in another order, so the results may round differently.
"""

import torch
from torch import Tensor

from torchrl_ext.trace.kernels import Bound
from torchrl_ext.trace.recorder import aten

PRODUCTS = (aten.mm.default, aten.bmm.default)

# A vector holds 8 floats. With fewer channels or columns than that, a kernel fills only part.
VECTOR = 8
# With fewer elements, an extra call of torch costs what the layout saves.
LEAST_FACTORS, LEAST_PIXELS = 2**12, 2**16


def relaid(step: Bound) -> list[Bound]:
    """The same work on quicker layouts, or no steps if none is known. Try them before use."""
    if is_narrow_convolution(step):
        return _channels_last(step)
    if step.op in PRODUCTS and _is_narrow_product(*step.args):
        return _transposed(step)
    return []


def is_narrow_convolution(step: Bound) -> bool:
    """Whether it is the backward pass of a convolution with few channels, such as a first layer.

    A forward pass, or a layer with more channels, gains no more than the conversion costs.
    """
    if step.op is not aten.convolution_backward.default:
        return False
    images = step.args[1]
    is_large = images.is_cpu and images.ndim == 4 and images.numel() >= LEAST_PIXELS
    is_narrow = is_large and images.shape[1] < VECTOR
    return is_narrow and not images.is_contiguous(memory_format=torch.channels_last)


def _channels_last(step: Bound) -> list[Bound]:
    """Torch brings the other arguments to the format of the images."""
    gradient, images, *rest = step.args
    converted = torch.empty_like(images, memory_format=torch.channels_last)
    return [_copy(converted, images), step._replace(args=[gradient, converted, *rest])]


def _is_narrow_product(left: Tensor, right: Tensor) -> bool:
    """Whether it is like the gradient of a linear layer with few inputs."""
    is_narrow = right.shape[-1] < VECTOR <= left.shape[-2]
    return is_narrow and left.stride(-2) == 1 and left.numel() >= LEAST_FACTORS


def _transposed(step: Bound) -> list[Bound]:
    """``A @ B`` as ``(B.T @ A.T).T``."""
    (left, right), [out] = step.args, step.results
    assert out is not None
    product = out.new_empty(out.mT.shape)
    return [Bound(step.op, [right.mT, left.mT], {}, [product]), _copy(out, product.mT)]


def _copy(target: Tensor, source: Tensor) -> Bound:
    return Bound(aten.copy_.default, [target, source], {}, [None])
