"""Write the loops for the two large operations that torch's own kernels are slow at."""

import torch
from llvmlite import ir
from numpy.polynomial import Polynomial
from torch import Tensor

from torchrl_ext.trace.native.loops import REAL, STORED, Code, Index, need

WIDTH = 8
FLOATS, DOUBLES = ir.VectorType(STORED[torch.float32], WIDTH), ir.VectorType(REAL, WIDTH)
# Beyond this many elements, torch's threads may share the work.
MOST = 2**17
# From this argument on, float32's tanh is 1. Below it, these terms err by a tenth of a last digit.
SATURATION, TERMS = 9.2, 13


def transposing_copy(code: Code, out: Tensor, x: Tensor) -> None:
    """Copy a batch of matrices tile by tile. Torch goes row by row, and keeps missing the cache."""
    need(x.ndim == 3 and x.shape == out.shape and x.dtype is out.dtype is torch.float32)
    need(x.stride(1) == out.stride(2) == 1 and x.numel() <= MOST)
    need(x.shape[1] % WIDTH == x.shape[2] % WIDTH == 0)
    sources, targets = _tiles(x), _tiles(out)
    code.each(targets.shape, lambda at: code.store(targets, at, code.load(sources, at)))


def _tiles(matrices: Tensor) -> Tensor:
    """A view of shape ``[batch, rows / WIDTH, columns / WIDTH, WIDTH, WIDTH]``."""
    return matrices.unfold(1, WIDTH, WIDTH).unfold(2, WIDTH, WIDTH)


def _lambert() -> tuple[Polynomial, Polynomial]:
    """P and Q with ``tanh(x) = x P(x²) / Q(x²)``, from ``x / (1 + x² / (3 + x² / (5 + ...)))``."""
    square = Polynomial([0, 1])
    above, below = Polynomial([1]), Polynomial([2 * TERMS + 1])
    for odd in range(2 * TERMS - 1, 0, -2):
        above, below = below, odd * below + square * above
    return above, below


def tanh(code: Code, out: Tensor, x: Tensor) -> None:
    """It works on vectors of doubles, so a result is as close to the true one as torch's."""
    need(x.dtype is torch.float32 and x.numel() <= MOST and not x.numel() % WIDTH)
    need(x.is_contiguous() and out.is_contiguous())
    build, polynomials = code.build, _lambert()
    sources, targets = x.view(-1, WIDTH)[:, 0], out.view(-1, WIDTH)[:, 0]

    def constant(number: float) -> ir.Constant:
        return DOUBLES([float(number)] * WIDTH)

    def bounded(sign: str, limit: float, value: ir.Value) -> ir.Value:
        """A NaN stays, since it compares as false."""
        is_beyond = build.fcmp_ordered(sign, value, constant(limit))
        return build.select(is_beyond, constant(limit), value)

    def horner(polynomial: Polynomial, at: ir.Value) -> ir.Value:
        total = constant(polynomial.coef[-1])
        for coefficient in polynomial.coef[-2::-1]:
            product = build.fmul(total, at, flags=["contract"])
            total = build.fadd(product, constant(coefficient), flags=["contract"])
        return total

    def vector_at(tensor: Tensor, index: Index) -> ir.Value:
        return build.bitcast(code.address(tensor, index), FLOATS.as_pointer())

    def body(index: Index) -> None:
        value = build.fpext(build.load(vector_at(sources, index), align=4), DOUBLES)
        value = bounded("<", -SATURATION, bounded(">", SATURATION, value))
        square = build.fmul(value, value)
        above, below = horner(polynomials[0], square), horner(polynomials[1], square)
        result = build.fdiv(build.fmul(value, above), below)
        build.store(build.fptrunc(result, FLOATS), vector_at(targets, index), align=4)

    code.each(sources.shape, body)
