"""Write matrix products, sums of rows and convolutions as one kernel on strided views.

Torch's libraries spend longer on a small or narrow product than its arithmetic takes, and convert
a convolution's tensors to another memory format and back in each call. Here the shapes and strides
are known when the code is written, so nothing is decided at run time, and a convolution reads its
windows in place. The design is that of Goto and van de Geijn's matrix product: a narrow panel of
the right factor is copied to contiguous memory, and a tile of the result stays in registers.

The sums come in another order than torch's, so the results round differently. The order depends
on shapes and strides alone, so a seeded run repeats.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchrl_ext.trace.native.loops import FLOAT, Code, Cursor, Index, Value, only_if

# A tile of this many rows and columns takes 12 of the 16 vector registers of AVX2.
TILE_ROWS, PANEL_WIDTH = 6, 16
FLOATS_IN_A_VECTOR = 8
# Each sum waits for its last term, so a tile of fewer rows takes as long as one of this many.
LATENCY_IN_ROWS = 4
# A panel of this many rows still fits into the second-level cache.
MAX_DEPTH = 4096
SCRATCH_SIZE = MAX_DEPTH * PANEL_WIDTH
# Up to this many multiplications, torch's overhead outweighs wider vectors and other threads.
SMALL_PRODUCT = 2**20
# The left factor is read once for each panel, so it has to fit into the last cache.
MAX_LEFT_FACTOR = 2**21
_HAS_AVX2_AT_MOST = torch.backends.cpu.get_cpu_capability() == "AVX2"


def _is_an_even_match() -> bool:
    """Whether torch has neither wider vectors than this kernel nor more threads."""
    return _HAS_AVX2_AT_MOST and torch.get_num_threads() == 1


def contract(
    code: Code, out: Tensor, left: Tensor, right: Tensor, start: Tensor | None, batch_dims: int
) -> None:
    """Write ``out = start + left @ right``, where rows and depth may each be several dimensions.

    Args:
        code: The function to write into.
        out: Of shape ``[*batch, *rows, columns]``.
        left: Of shape ``[*batch, *rows, *depth]``.
        right: Of shape ``[*batch, *depth, columns]``.
        start: What the sums start from, with the shape of ``out``, or None for zero. If it is
            ``out`` itself, the entries of a batch may overlap in memory, and then add up.
        batch_dims: The length of ``batch``.
    """
    depth = right.shape[batch_dims:-1]
    only_if(math.prod(depth) <= MAX_DEPTH)
    panel = code.scratch[: math.prod(depth) * PANEL_WIDTH].view(*depth, PANEL_WIDTH)
    *outer_rows, row_count = out.shape[batch_dims:-1]
    # Tiles of nearly equal height, since a very low one saves no time.
    tile_height = math.ceil(row_count / math.ceil(row_count / TILE_ROWS))
    left_row_stride = left.stride(out.ndim - 2)

    def rows_of(tensor: Tensor, index: Index, height: int) -> list[Cursor]:
        cursor = code.cursor(tensor, index)
        return [cursor.moved(row * tensor.stride(-2)) for row in range(height)]

    def tile(row: Index, column: Value | int, height: int, width: int) -> None:
        def add_terms(at: Index, *sums: Value) -> list[Value]:
            factors = code.cursor(panel, [*at, 0]).load(width)
            source = code.cursor(left, [*row, *at])
            return [
                source.moved(line * left_row_stride).broadcast(width).multiply_add(factors, total)
                for line, total in enumerate(sums)
            ]

        if start is None:
            first = [code.constant(0.0, width, FLOAT)] * height
        else:
            first = [cursor.load(width) for cursor in rows_of(start, [*row, column], height)]
        sums = code.fold(depth, first, add_terms)
        for cursor, total in zip(rows_of(out, [*row, column], height), sums, strict=True):
            cursor.store(total)

    def columns(batch: Index, column: Value | int, width: int) -> None:
        def pack(at: Index) -> None:
            code.cursor(panel, [*at, 0]).store(
                code.cursor(right, [*batch, *at, column]).load(width)
            )

        def tiles(outer: Index) -> None:
            code.tiles(
                row_count,
                tile_height,
                lambda row, height: tile([*batch, *outer, row], column, height, width),
            )

        code.loop(depth, pack)
        code.loop(outer_rows, tiles)

    def panels(batch: Index) -> None:
        code.tiles(out.shape[-1], PANEL_WIDTH, lambda column, width: columns(batch, column, width))

    code.loop(out.shape[:batch_dims], panels)


def strided_copy(code: Code, out: Tensor, source: Tensor) -> None:
    """Copy between two layouts of one shape, in strips that keep both within the cache."""
    order = sorted(range(out.ndim), key=out.stride, reverse=True)
    out, source = out.permute(order), source.expand_as(out).permute(order)
    # The innermost loop runs along the source's memory, and a vector along the target's.
    along = min(range(out.ndim - 1), key=source.stride)
    out, source = out.movedim(along, -2), source.movedim(along, -2)

    def strip(outer: Index, column: Value | int, width: int) -> None:
        def row(at: Index) -> None:
            index = [*outer, *at, column]
            code.cursor(out, index).store(code.cursor(source, index).load(width))

        code.loop(out.shape[-2:-1], row)

    def strips(outer: Index) -> None:
        code.tiles(out.shape[-1], PANEL_WIDTH, lambda column, width: strip(outer, column, width))

    code.loop(out.shape[:-2], strips)


def _matrix_product(
    code: Code, out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None
) -> None:
    """``mm``, ``bmm`` and ``addmm``. It computes the transposed product if that is quicker."""
    start = None if bias is None else bias.expand_as(out)
    if _cycles(out.mT, left.mT) < _cycles(out, right):
        out, left, right = out.mT, right.mT, left.mT
        start = None if start is None else start.mT
    if left.numel() * out.shape[-1] > SMALL_PRODUCT:
        only_if(_is_an_even_match() and left.stride(-1) == 1 and left.numel() <= MAX_LEFT_FACTOR)
    contract(code, out, left, right, start, batch_dims=out.ndim - 2)


def _cycles(out: Tensor, right: Tensor) -> float:
    """Roughly what ``contract`` takes. A CPU multiplies two vectors in a cycle."""
    (rows, columns), depth = out.shape[-2:], right.shape[-2]
    vectors = math.ceil(columns / FLOATS_IN_A_VECTOR)

    def moving(matrix: Tensor) -> float:
        return matrix.shape[-2] * (vectors if matrix.stride(-1) == 1 else columns)

    return max(rows, LATENCY_IN_ROWS) * vectors * depth / 2 + moving(right) + moving(out)


def _addmm(code: Code, out: Tensor, bias: Tensor, left: Tensor, right: Tensor) -> None:
    _matrix_product(code, out, left, right, bias)


def _sum_of_rows(
    code: Code, out: Tensor, x: Tensor, dims: list[int], keepdim: bool = False
) -> None:
    """A bias's gradient: the sum over the last dimension but one, as a product with ones."""
    only_if(x.ndim > 1 and dims in ([-2], [x.ndim - 2]))
    ones = x.new_ones(()).expand(*x.shape[:-2], 1, x.shape[-2])
    contract(code, out.view(*x.shape[:-2], 1, -1), ones, x, None, batch_dims=x.ndim - 2)


def _windows(images: Tensor, weight: Tensor, stride: Sequence[int]) -> Tensor:
    """A view of shape ``[image, row, column, channel, kernel row, kernel column]``."""
    windows = images.unfold(2, weight.shape[2], stride[0]).unfold(3, weight.shape[3], stride[1])
    return windows.permute(0, 2, 3, 1, 4, 5)


def _check_convolution(stride: list[int], settings: Sequence[object]) -> None:
    """It has to be two-dimensional, without padding, dilation, transposition or groups."""
    only_if(len(stride) == 2 and list(settings) == [[0, 0], [1, 1], False, [0, 0], 1])
    only_if(_is_an_even_match())


def _convolution(
    code: Code,
    out: Tensor,
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    *settings: object,
) -> None:
    _check_convolution(stride, settings)
    pixels = out.permute(0, 2, 3, 1)
    start = None if bias is None else bias.expand_as(pixels)
    windows, factors = _windows(images, weight, stride), weight.permute(1, 2, 3, 0)
    if weight.shape[1] > weight.shape[3]:  # the longer loop goes innermost
        windows, factors = windows.movedim(3, 5), factors.movedim(0, 2)
    contract(code, pixels, windows, factors, start, batch_dims=0)


def _convolution_backward(
    code: Code,
    of_images: Tensor | None,
    of_weight: Tensor | None,
    of_bias: Tensor | None,
    gradient: Tensor,
    images: Tensor,
    weight: Tensor,
    bias_shape: object,
    stride: list[int],
    *settings: object,
) -> None:
    """The gradients of the images, the weight and the bias. Those that are None are not wanted."""
    _check_convolution(stride, settings[:-1])
    count, zero = len(images), gradient.new_zeros(())
    pixels = gradient.permute(0, 2, 3, 1)
    if of_images is not None:
        # Each place in the kernel adds a product to a shifted view of the result.
        total = torch.empty_like(images, memory_format=torch.channels_last)
        shifted = _windows(total, weight, stride).permute(0, 4, 5, 1, 2, 3)
        by_place = weight.new_empty(*weight.shape[2:], *weight.shape[:2])
        strided_copy(code, by_place, weight.permute(2, 3, 0, 1))
        strided_copy(code, total, zero)
        left = pixels[:, None, None].expand(*shifted.shape[:-1], -1)
        contract(code, shifted, left, by_place.expand(count, -1, -1, -1, -1), shifted, 3)
        strided_copy(code, of_images, total)
    if of_weight is not None:
        # Image by image, so that the windows stay in the cache.
        total = weight.new_empty(*weight.shape[1:], len(weight))
        rows = 1 + max(range(3), key=total.shape.__getitem__)  # tiles go along the longest
        sums = total.expand(count, -1, -1, -1, -1).movedim(rows, 3)
        windows = _windows(images, weight, stride).permute(0, 3, 4, 5, 1, 2).movedim(rows, 3)
        strided_copy(code, total, zero)
        contract(code, sums, windows, pixels, sums, 1)
        strided_copy(code, of_weight, total.permute(3, 0, 1, 2))
    if of_bias is not None:
        sums = of_bias.expand(count, 1, -1)
        strided_copy(code, of_bias[None], zero)
        contract(
            code, sums, gradient.new_ones(()).expand(count, 1, *pixels.shape[1:3]), pixels, sums, 1
        )


PRODUCTS: dict[str, Callable[..., None]] = {
    "mm": _matrix_product,
    "bmm": _matrix_product,
    "addmm": _addmm,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "sum": _sum_of_rows,
}
"""By operator. Each takes the function to write into, the results, and the operator's arguments."""
