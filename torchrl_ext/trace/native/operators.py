"""Write the loops for one operation, or raise ``Unsupported``."""

import inspect
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torchrl_ext.host.operators import Named, Operator, argument_names
from torchrl_ext.trace.kernels import Bound
from torchrl_ext.trace.native import formulas, large
from torchrl_ext.trace.native.formulas import Lane
from torchrl_ext.trace.native.loops import STORED, Code, Index, Number, Unsupported, Value, need
from torchrl_ext.trace.recorder import map_leaves

Result = TypeVar("Result")
# Beyond these many elements, torch's vectorised kernels repay what it costs to call them.
MOST, MOST_IF_COSTLY = 4096, 512
_COSTLY = {"exp", "log", "log1p", "tanh", "softplus", "softplus_backward", "logsumexp", "_softmax"}
_LARGE = {"tanh": large.tanh, "copy": large.transposing_copy}
ELEMENTWISE = formulas.EXACT | formulas.ROUNDED
REDUCTIONS = formulas.EXACT_REDUCTIONS | formulas.ROUNDED_REDUCTIONS
_ROUNDED = {*formulas.ROUNDED, *formulas.ROUNDED_REDUCTIONS, "_softmax", "_softmax_backward_data"}
# These take whole numbers too. The first also take them together with floats.
_MOVES = {"copy", "gather", "scatter", "scatter_add"}
_ON_WHOLE_NUMBERS = {*_MOVES, "where", "eq", "ne", "add"}


def write(code: Code, step: Bound, exact: bool) -> None:
    op, args, kwargs, results = step
    if not isinstance(op, Operator):
        raise Unsupported
    name = str(op.overloadpacket).removeprefix("aten.")  # another library's add is not ours
    tensors: list[Tensor] = []
    map_leaves(Tensor, tensors.append, [args, kwargs])
    outs = [each for each in results if each is not None]
    if name.endswith("_"):
        name, outs = name[:-1], tensors[:1]
        need(all(x.untyped_storage() is not outs[0].untyped_storage() for x in tensors[1:]))
    need(tensors and outs)
    need(not exact or name not in _ROUNDED)
    most = MOST_IF_COSTLY if name in _COSTLY else MOST
    if name in _LARGE and outs[0].numel() > most:
        _LARGE[name](code, outs[0], tensors[-1])
        return
    need(all(x.dtype in STORED and 0 < x.numel() <= most for x in tensors + outs))
    reals = {x.dtype for x in tensors + outs if x.is_floating_point()}
    if any(x.dtype is torch.int64 for x in tensors):
        need(name in (_MOVES if reals else _ON_WHOLE_NUMBERS))
    need(len(reals) < 2 or name == "copy")  # or torch would round the inputs first
    if name in ELEMENTWISE:
        # A bound that is NaN, or a power that is a tensor, would need more than its formula.
        need(
            isinstance(args[0], Tensor)
            and (len(tensors) == 1 or not name.startswith(("clamp", "pow")))
        )
        _elementwise(code, ELEMENTWISE[name], args, kwargs, outs[0], next(iter(reals), None))
    elif name in REDUCTIONS:
        need(len(tensors) == 1 and (tensors[0].is_floating_point() or name in ("all", "any")))
        named = dict(zip(argument_names(op), args, strict=False)) | dict(kwargs)
        _reduction(code, REDUCTIONS[name], named, outs)
    else:
        need(name in _OTHERS and all(x.ndim for x in outs))
        _applied(_OTHERS[name], code, *outs, *args, **kwargs)


def _applied(formula: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    """An overload with other arguments than the formula's does something else."""
    try:
        inspect.signature(formula).bind(*args, **kwargs)
    except TypeError:
        raise Unsupported from None
    return formula(*args, **kwargs)


def _elementwise(
    code: Code,
    formula: Callable[..., Number],
    args: Sequence[object],
    kwargs: Named,
    out: Tensor,
    real: torch.dtype | None,
) -> None:
    def operand(index: Index, given: object) -> object:
        if isinstance(given, Tensor):
            return code.load(given, index)
        if isinstance(given, (int, float)):  # torch rounds a number to the tensors' type
            need(given == given and (real or not isinstance(given, float)))
            return torch.tensor(given, dtype=real, device=out.device).item()
        return given

    def body(index: Index) -> None:
        operands = [operand(index, each) for each in args]
        code.store(out, index, _applied(formula, *operands, **kwargs))

    code.each(out.shape, body)


def _lanes(code: Code, like: Tensor, dims: object, body: Callable[[Lane, Index], object]) -> None:
    listed = [dims] if isinstance(dims, int) else dims if isinstance(dims, list) else []
    need(like.ndim and dims != [])
    chosen = [dim % like.ndim for dim in listed] or range(like.ndim)
    rest = [1 if dim in chosen else size for dim, size in enumerate(like.shape)]
    code.each(rest, lambda index: body(Lane(code, like, chosen, rest, index), index))


def _reduction(
    code: Code,
    formula: Callable[..., Sequence[Value]],
    named: dict[str, object],
    outs: list[Tensor],
) -> None:
    x, dims, _ = named.pop("self"), named.pop("dim", None), named.pop("keepdim", None)
    assert isinstance(x, Tensor)

    def body(lane: Lane, index: Index) -> None:
        for out, value in zip(outs, _applied(formula, lane, x, **named), strict=False):
            code.store(out.view(lane.rest), index, value)

    _lanes(code, x, dims, body)


def _looked_up(code: Code, places: Tensor, index: Index, dim: int, table: Tensor) -> Index:
    place, moved = code.load(places, index), list(index)
    code.require((place >= 0) & (place < table.shape[dim]))
    moved[dim] = place
    return moved


def _copy(code: Code, out: Tensor, x: Tensor) -> None:
    code.each(out.shape, lambda at: code.store(out, at, code.load(x, at)))


def _gather(code: Code, out: Tensor, x: Tensor, dim: int, places: Tensor) -> None:
    need(x.ndim)
    code.each(
        out.shape,
        lambda at: code.store(out, at, code.load(x, _looked_up(code, places, at, dim, x))),
    )


def _scatter(adds: bool) -> Callable[..., None]:
    def scatter(code: Code, out: Tensor, x: Tensor, dim: int, places: Tensor, new: object) -> None:
        def body(at: Index) -> None:
            assert isinstance(new, Tensor)
            there, value = _looked_up(code, places, at, dim, out), code.load(new, at)
            code.store(out, there, code.load(out, there) + value if adds else value)

        need(isinstance(new, Tensor) and places.ndim and new.ndim and out is not x)
        _copy(code, out, x)
        code.each(places.shape, body)

    return scatter


def _cat(code: Code, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    for part, place in zip(parts, out.split([x.shape[dim] for x in parts], dim), strict=True):
        _copy(code, place, part)


def _stack(code: Code, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    _cat(code, out, [each.unsqueeze(dim) for each in parts], dim)


def _softmax(code: Code, out: Tensor, x: Tensor, dim: int, widens: bool) -> None:
    def body(lane: Lane, index: Index) -> None:
        top = lane.extreme(x, 1)[0]
        total = lane.total(x, lambda each: (each - top).call("exp"))
        lane.each(lambda at: code.store(out, at, (code.load(x, at) - top).call("exp") / total))

    _lanes(code, x, dim, body)


def _softmax_slope(code: Code, out: Tensor, slope: Tensor, y: Tensor, dim: int, _: object) -> None:
    def body(lane: Lane, index: Index) -> None:
        [mean] = lane.fold([0.0], lambda at, sum: [sum + code.load(slope, at) * code.load(y, at)])
        lane.each(lambda at: code.store(out, at, (code.load(slope, at) - mean) * code.load(y, at)))

    _lanes(code, y, dim, body)


def choose(code: Code, out: Tensor, chances: Tensor, noise: Tensor) -> None:
    """``multinomial`` as torch draws one sample: the largest chance over exponential noise."""

    def body(lane: Lane, index: Index) -> None:
        def chance(at: Index) -> Value:
            each = code.load(chances, at)
            code.require((each >= 0) & (each < torch.inf))
            return code.rounded(each / code.load(noise, at), chances.dtype)

        code.require(lane.total(chances) > 0)
        code.store(out, index, lane.best(chance, 1)[1])

    _lanes(code, chances, -1, body)


_OTHERS: dict[str, Callable[..., None]] = {
    "gather": _gather,
    "scatter": _scatter(adds=False),
    "scatter_add": _scatter(adds=True),
    "cat": _cat,
    "stack": _stack,
    "_softmax": _softmax,
    "_softmax_backward_data": _softmax_slope,
}
