"""Call the kernels that torch itself uses for a linear layer, ``tanh``, ``exp`` and ``log``.

A policy has to give torch's bits, which no formula of ours does for these. Torch's x86 builds have
Intel's MKL compute them. Machine code can call that too, without the dispatcher, which takes
several times as long as the arithmetic of a small policy.

Nothing promises that torch exports these kernels, or uses them. So a step stays with torch unless
its kernel is there, and gives torch's bits on random numbers of the step's own shapes.
"""

import ctypes
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_ext.host.operators import linked_function
from torchrl_ext.trace.native.loops import Code, only_if
from torchrl_ext.trace.native.products import SMALL_PRODUCT

# Two good kernels agree on most numbers, so it takes many to tell them apart.
NUMBERS_COMPARED = 256
# Beyond this size of a result, the dispatcher hardly counts, and torch uses its threads.
MAX_ELEMENTS = 2048
# VML_HA | VML_FTZDAZ_OFF | VML_ERRMODE_IGNORE, as torch asks for.
_MODE = 0x2 | 0x140000 | 0x100


class _Call(NamedTuple):
    """A call of a kernel. A tensor among its arguments stands for its address."""

    kernel: str
    arguments: list[Tensor | int]
    start: Tensor | None = None
    """What the result has to hold before."""


def _elementwise(kernel: str, out: Tensor, x: Tensor) -> _Call:
    only_if(x.is_contiguous())
    return _Call(kernel, [x.numel(), x, out, _MODE])


def _linear(out: Tensor, bias: Tensor, x: Tensor, transposed_weight: Tensor) -> _Call:
    """``addmm`` as ``nn.Linear`` makes it. BLAS goes by columns, and takes only addresses."""
    (rows, depth), weight = x.shape, transposed_weight.mT
    only_if(x.is_contiguous() and weight.is_contiguous() and rows * weight.numel() <= SMALL_PRODUCT)
    sizes = [len(weight), rows, depth, ord("t"), ord("n")]
    m, n, k, transposed, plain = torch.tensor(sizes, device=out.device)
    one = out.new_ones(())
    arguments = [transposed, plain, m, n, k, one, weight, k, x, k, one, out, m]
    return _Call("sgemm_", list(arguments), bias)


KERNELS: dict[str, Callable[..., _Call]] = {
    "addmm": _linear,
    "tanh": partial(_elementwise, "vmsTanh"),
    "exp": partial(_elementwise, "vmsExp"),
    "log": partial(_elementwise, "vmsLn"),
}
"""By operator. Each takes the result, and the operator's arguments."""


def write(code: Code, name: str, out: Tensor, operands: list[Tensor]) -> None:
    """Write a call of the kernel for the operator ``name``, or raise ``Unsupported``."""
    only_if(out.is_contiguous() and out.numel() <= MAX_ELEMENTS)
    call = KERNELS[name](out, *operands)
    address = linked_function(call.kernel)
    only_if(address and _gives_torch_s_bits(address, name, out, operands))
    if call.start is not None:
        code.copy(out, call.start)
    code.call(address, call.arguments)


def _gives_torch_s_bits(address: int, name: str, like: Tensor, operands: list[Tensor]) -> bool:
    generator = torch.Generator().manual_seed(0)
    out, *operands = map(torch.empty_like, [like, *operands])
    call = KERNELS[name](out, *operands)
    kernel = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * len(call.arguments))(address)
    arguments = [a.data_ptr() if isinstance(a, Tensor) else a for a in call.arguments]
    for _ in range(math.ceil(NUMBERS_COMPARED / out.numel())):
        for operand in operands:
            operand.uniform_(0, 2, generator=generator)
        if call.start is not None:
            out.copy_(call.start)
        kernel(*arguments)
        if not torch.equal(out, getattr(torch, name)(*operands)):
            return False
    return True
