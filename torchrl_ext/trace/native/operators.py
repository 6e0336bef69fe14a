"""Choose how one step is written as machine code, or leave it to torch.

``write`` sorts a step into a product, an elementwise operation, a reduction, or one of a few
operators with loops of their own. Anything in doubt raises ``Unsupported``: another overload,
unusual dtypes, or a size at which torch is quicker.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from torchrl_ext.host.operators import READ_SCALAR, Named, Operator, argument_names, aten
from torchrl_ext.trace.binding import Bound
from torchrl_ext.trace.native import formulas, mkl, products
from torchrl_ext.trace.native.formulas import Lane
from torchrl_ext.trace.native.loops import (
    STORED,
    Code,
    Index,
    Number,
    Unsupported,
    Value,
    broadcast_strides,
    only_if,
)
from torchrl_ext.trace.nested import as_sequence, tensors_in

Result = TypeVar("Result")

# Beyond this many elements, torch's kernels beat a loop that takes one at a time.
MAX_SCALAR, MAX_LIBRARY_CALLS = 4096, 512
# Below the first, vectors save less than their longer code costs to compile. Beyond the second,
# torch shares the work among its threads.
MIN_VECTORISED, MAX_VECTORISED = 512, 2**17
VECTOR_WIDTH = 8

ELEMENTWISE = formulas.EXACT | formulas.ROUNDED
REDUCTIONS = formulas.EXACT_REDUCTIONS | formulas.ROUNDED_REDUCTIONS


def write(code: Code, step: Bound, exact: bool) -> None:
    """Write the loops for ``step`` into ``code``, or raise ``Unsupported``.

    With ``exact``, the loops give torch's result bit for bit.
    """
    op, args, kwargs, results = step
    if op is READ_SCALAR:
        _applied(_guard, code, *args, **kwargs)
        return
    name = _name_of(step)
    inputs, outs = tensors_in([args, kwargs]), tensors_in(results)
    if name.endswith("_"):  # in place, which must not change another operand halfway through
        name, outs = name[:-1], inputs[:1]
        memory = outs[0].untyped_storage()
        only_if(all(other.untyped_storage() is not memory for other in inputs[1:]))
    only_if(inputs and outs)
    sizes = [tensor.numel() for tensor in inputs + outs]
    only_if(min(sizes) > 0)
    dtypes = {tensor.dtype for tensor in inputs + outs}
    real = _float_type(name, dtypes)
    limit = MAX_LIBRARY_CALLS if name in formulas.CALLS_THE_C_LIBRARY else MAX_SCALAR
    # A sum of two numbers has one order.
    is_rounded = name in _ROUNDED and not (name == "sum" and sizes[0] <= 2 * sizes[-1])
    if exact and is_rounded:
        only_if(name in mkl.KERNELS and dtypes == {torch.float32} and not kwargs)
        mkl.write(code, name, outs[0], inputs)
    elif name in ELEMENTWISE:
        only_if(len(inputs) == 1 or name not in formulas.WITH_ONE_TENSOR)
        only_if(isinstance(args[0], Tensor))  # and not a number, as in 2 ** x
        _elementwise(code, name, args, kwargs, outs[0], real, limit)
    elif name in REDUCTIONS and max(sizes) <= limit:
        only_if(len(inputs) == 1)  # max(x, y) is no reduction
        only_if(inputs[0].is_floating_point() or name in formulas.REDUCTIONS_OF_ANY_DTYPE)
        named = dict(zip(argument_names(cast(Operator, op)), args, strict=False)) | dict(kwargs)
        _reduction(code, REDUCTIONS[name], named, outs)
    elif name in products.PRODUCTS:
        only_if(dtypes == {torch.float32})
        _applied(products.PRODUCTS[name], code, *results, *args, **kwargs)
    else:
        only_if(name in _OTHERS and max(sizes) <= limit and outs[0].ndim)
        _applied(_OTHERS[name], code, *outs, *args, **kwargs)


def is_product(step: Bound) -> bool:
    """Whether its result is a long sum, which may cancel until only the rounding is left."""
    return _name_of(step) in products.PRODUCTS.keys() - REDUCTIONS.keys()


def _name_of(step: Bound) -> str:
    """Only torch's own operators lose their prefix: another library's ``add`` is not ours."""
    return str(getattr(step.op, "overloadpacket", "")).removeprefix("aten.")


def _float_type(name: str, dtypes: set[torch.dtype]) -> torch.dtype | None:
    """The float among an operator's ``dtypes``. It refuses mixtures that torch would convert."""
    reals = {dtype for dtype in dtypes if dtype.is_floating_point}
    wholes = dtypes - reals - {torch.bool}
    only_if(dtypes <= STORED.keys())
    if name == "copy" or name in REDUCTIONS:  # which convert, or give places
        return next(iter(reals), None)
    only_if(len(reals) < 2)
    if wholes and reals:
        only_if(name in _ON_MIXED_NUMBERS)
    elif wholes:
        only_if(name in _ON_WHOLE_NUMBERS and wholes == {torch.int64})
    return next(iter(reals), None)


def _applied(formula: Callable[..., Result], *args: object, **kwargs: object) -> Result:
    """Call ``formula``. An overload with other arguments than it takes does something else."""
    try:
        inspect.signature(formula).bind(*args, **kwargs)
    except TypeError:
        raise Unsupported from None
    return formula(*args, **kwargs)


def _elementwise(
    code: Code,
    name: str,
    args: Sequence[object],
    kwargs: Named,
    out: Tensor,
    real: torch.dtype | None,
    scalar_limit: int,
) -> None:
    """Loop over ``out``: in vectors if it is large and all lies along its last dimension."""
    out, *args = _flattened(out, [out, *args])
    only_if(out.ndim)  # or it is a loss that reduces its terms
    last_strides = [broadcast_strides(tensor)[-1:] for tensor in tensors_in([out, args])]
    is_aligned = all(stride in ([], [0], [1]) for stride in last_strides)
    is_large = out.numel() >= MIN_VECTORISED and out.shape[-1] >= VECTOR_WIDTH
    only_if(out.numel() <= MAX_VECTORISED or torch.get_num_threads() == 1)
    if is_large and name == "copy" and not is_aligned and out.ndim > 1:
        products.strided_copy(code, out, tensors_in(args)[-1])
        return
    in_vectors = is_large and is_aligned and name not in formulas.CALLS_THE_C_LIBRARY
    only_if(in_vectors or out.numel() <= scalar_limit)

    def operand(argument: object, index: Index, width: int) -> object:
        """As in torch, whole numbers and Python's numbers are first rounded to the floats' type."""
        if isinstance(argument, Tensor):
            value = code.cursor(argument, index).load(width)
            is_whole = not (argument.is_floating_point() or argument.dtype is torch.bool)
            return value.to(STORED[real]) if real and is_whole else value
        if isinstance(argument, (int, float)):
            only_if(not math.isnan(argument))
            only_if(real or isinstance(argument, int))  # or torch would convert the tensors
            return torch.tensor(argument, dtype=real, device=out.device).item()
        return argument

    def tile(outer: Index, start: Value | int, width: int) -> None:
        index = [*outer, start]
        operands = [operand(argument, index, width) for argument in args]
        result: Number = _applied(ELEMENTWISE[name], *operands, **kwargs)
        code.cursor(out, index).store(code.constant(result, width))

    def row(outer: Index) -> None:
        code.tiles(out.shape[-1], VECTOR_WIDTH if in_vectors else 1, partial(tile, outer))

    code.loop(out.shape[:-1], row)


def _flattened(like: Tensor, arguments: Sequence[Any]) -> list[Any]:
    """Flatten the tensors among ``arguments``, if each is one number or shaped as ``like``."""
    sized = [tensor for tensor in tensors_in(arguments) if tensor.numel() > 1]
    if not all(tensor.shape == like.shape and tensor.is_contiguous() for tensor in sized):
        return list(arguments)
    return [value.view(-1) if isinstance(value, Tensor) else value for value in arguments]


def _lanes(code: Code, like: Tensor, dims: object, body: Callable[[Lane, Index], object]) -> None:
    """Run ``body`` on each lane of ``like`` along ``dims``: one, a list, or None for all."""
    chosen = _reduced_dims(like, dims)
    code.loop(_kept_shape(like, chosen), lambda index: body(Lane(code, like, chosen, index), index))


def _reduced_dims(like: Tensor, dims: object) -> list[int]:
    only_if(like.ndim and dims != [])
    if dims is None:
        return list(range(like.ndim))
    return sorted(dim % like.ndim for dim in as_sequence(dims))


def _kept_shape(like: Tensor, dims: list[int]) -> list[int]:
    return [1 if dim in dims else size for dim, size in enumerate(like.shape)]


def _reduction(
    code: Code, formula: Callable[..., Sequence[Value]], named: dict[str, Any], outs: list[Tensor]
) -> None:
    x, dims = torch.atleast_1d(named.pop("self")), named.pop("dim", None)
    named.pop("keepdim", None)
    shape = _kept_shape(x, _reduced_dims(x, dims))

    def body(lane: Lane, index: Index) -> None:
        # An overload of max may return the value alone.
        for out, value in zip(outs, _applied(formula, lane, x, **named), strict=False):
            code.store(out.view(shape), index, value)

    _lanes(code, x, dims, body)


def _guard(code: Code, flag: Tensor, expected: object) -> None:
    """If the call branches another way, the tape's own step for the guard says so."""
    only_if(flag.dtype is torch.bool)
    code.require(code.load(flag, [0] * flag.ndim).equals(bool(expected)))


def _looked_up(code: Code, places: Tensor, index: Index, dim: int, table: Tensor) -> Index:
    """``index``, with the place along ``dim`` that ``places`` gives. It has to be in range."""
    place, moved = code.load(places, index), list(index)
    code.require((place >= 0) & (place < table.shape[dim]))
    moved[dim] = place
    return moved


def _gather(code: Code, out: Tensor, x: Tensor, dim: int, places: Tensor) -> None:
    def body(at: Index) -> None:
        code.store(out, at, code.load(x, _looked_up(code, places, at, dim, x)))

    only_if(x.ndim)
    code.loop(out.shape, body)


def _scatter(
    adds: bool, code: Code, out: Tensor, x: Tensor, dim: int, places: Tensor, new: Tensor | float
) -> None:
    source = new if isinstance(new, Tensor) else out.new_tensor(new).expand_as(places)

    def body(at: Index) -> None:
        there, value = _looked_up(code, places, at, dim, out), code.load(source, at)
        code.store(out, there, code.load(out, there) + value if adds else value)

    # After a place that is out of range, torch starts again, and would add twice in place.
    only_if(places.ndim and source.ndim and not (adds and out is x))
    code.copy(out, x)
    code.loop(places.shape, body)


def _cat(code: Code, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    places = out.split([part.shape[dim] for part in parts], dim)
    for part, place in zip(parts, places, strict=True):
        code.copy(place, part)


def _stack(code: Code, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    _cat(code, out, [part.unsqueeze(dim) for part in parts], dim)


def _softmax(code: Code, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> None:
    def body(lane: Lane, index: Index) -> None:
        top = lane.extreme(x, 1)[0]
        total = lane.total(x, lambda value: (value - top).call("exp"))
        lane.loop(lambda at: code.store(out, at, (code.load(x, at) - top).call("exp") / total))

    _lanes(code, x, dim, body)


def _softmax_backward(
    code: Code, out: Tensor, gradient: Tensor, y: Tensor, dim: int, dtype: torch.dtype
) -> None:
    def body(lane: Lane, index: Index) -> None:
        def add_term(at: Index, total: Value) -> list[Value]:
            return [total + code.load(gradient, at) * code.load(y, at)]

        def store(at: Index) -> None:
            code.store(out, at, (code.load(gradient, at) - mean) * code.load(y, at))

        [mean] = lane.fold([0.0], add_term)
        lane.loop(store)

    _lanes(code, y, dim, body)


def _multinomial(
    code: Code, out: Tensor, probabilities: Tensor, *settings: object, noise: Tensor
) -> None:
    """One sample, as torch draws it: the largest probability over exponential ``noise``."""

    def score(at: Index) -> Value:
        probability = code.cursor(probabilities, at).load()
        code.require((probability >= 0) & (probability < torch.inf))
        return probability / code.cursor(noise, at).load()

    def body(lane: Lane, index: Index) -> None:
        code.require(lane.total(probabilities) > 0)
        code.store(out, index, lane.best(score, 1)[1])

    _lanes(code, probabilities, -1, body)


_OTHERS: dict[str, Callable[..., None]] = {
    "gather": _gather,
    "scatter": partial(_scatter, False),
    "scatter_add": partial(_scatter, True),
    "cat": _cat,
    "stack": _stack,
    "multinomial": _multinomial,
    "_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
}
"""By operator. Each takes the function to write into, the results, and the operator's arguments."""
_ROUNDED = {
    *("_softmax", "_softmax_backward_data"),
    *(*formulas.ROUNDED, *formulas.ROUNDED_REDUCTIONS, *products.PRODUCTS),
}
# Indices are whole numbers too.
_INDEXING = {"gather", "scatter", "scatter_add"}
_ON_MIXED_NUMBERS = {*formulas.ON_MIXED_NUMBERS, *_INDEXING, "multinomial"}
_ON_WHOLE_NUMBERS = {*formulas.ON_WHOLE_NUMBERS, *_INDEXING}


def exact_parts(step: Bound) -> list[Bound]:
    """The steps into which torch itself takes ``step`` apart, if most of those are exact formulas.

    The list is empty for a step that stays whole.
    """
    if step.op is aten.logsumexp.default and _is_small(step.args[0]):
        return _log_sum_exp(tensors_in(step.results)[0], *step.args)
    return []


def noise_for(step: Bound) -> Tensor | None:
    """Memory for the exponential noise of ``step``, if that draws one categorical sample."""
    is_one_sample = step.op is aten.multinomial.default and step.args[1] == 1
    return torch.empty_like(step.args[0]) if is_one_sample and _is_small(step.args[0]) else None


def _is_small(x: Tensor) -> bool:
    return x.dtype in (torch.float32, torch.float64) and x.ndim > 0 and 0 < x.numel() <= MAX_SCALAR


def _log_sum_exp(out: Tensor, x: Tensor, dim: list[int], keepdim: bool = False) -> list[Bound]:
    """Torch's steps for it. Its ``exp``, ``sum`` and ``log`` stay torch's, for their bits."""
    # These calls only make memory of the right forms.
    largest, size, top = x.amax(dim, True), x.amax(dim, True), x.amax(dim, True)
    infinite, shifted, out = size.bool(), x - top, out.view(top.shape)
    steps: list[tuple[Operator, list[object], Tensor | None]] = [
        (aten.amax.default, [x, dim, True], largest),
        (aten.abs.default, [largest], size),
        (aten.eq.Scalar, [size, torch.inf], infinite),
        (aten.masked_fill.Scalar, [largest, infinite, 0], top),
        (aten.sub.Tensor, [x, top], shifted),
        (aten.exp_.default, [shifted], None),
        (aten.sum.dim_IntList, [shifted, dim, True], size),
        (aten.log_.default, [size], None),
        (aten.add.Tensor, [size, top], out),
    ]
    return [Bound(op, args, {}, [result]) for op, args, result in steps]
