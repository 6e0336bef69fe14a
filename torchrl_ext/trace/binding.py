"""Find the cheapest way to have torch run an operator so that it writes to given tensors.

``bind_plainly`` is right by construction. ``simplified`` and ``bind`` are shortcuts, which ``tape``
compares with it before it keeps them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from torchrl_ext.common.devices import has_graphs
from torchrl_ext.host import operators
from torchrl_ext.host.operators import Named, Operator, aten
from torchrl_ext.trace.nested import as_sequence, map_nested, tensors_in
from torchrl_ext.trace.record import PythonFallback
from torchrl_ext.trace.trial import Calls

_COPIES = (aten.clone, operators.CONVERT)
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)
_EMPTY = (aten.empty, aten.empty_like, aten.new_empty, aten.new_empty_strided, aten.empty_strided)
_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div)
_NORMALS = (aten.normal.Tensor_Tensor, aten.normal.float_Tensor)
_DRAWS_IN_PLACE = {
    aten.rand.default: aten.uniform_.default,
    aten.randint.default: aten.random_.to,
    aten.randint.low: getattr(aten.random_, "from"),
}
# An overload with ``out`` takes these from that tensor.
_FACTORY_ARGUMENTS = ("dtype", "layout", "device", "pin_memory")


class Bound(NamedTuple):
    """An operation on a tape's own tensors. ``results`` has None where it makes no new one."""

    op: Operator | PythonFallback
    args: list[Any]
    kwargs: Named
    results: list[Tensor | None]


class Step(NamedTuple):
    """An operation, the calls with which torch does it, and the GPU whose graph can hold it."""

    bound: Bound
    calls: Calls
    graph_device: torch.device | None = None


def simplified(step: Bound) -> list[Bound]:
    """The same work in operations that need to make no tensor. It may be none at all."""
    op, args, _, results = step
    packet = getattr(op, "overloadpacket", None)
    target = cast(Tensor, results[0])  # for all the operators below
    # The plan may have given a clone the memory of its source.
    has_replaced_its_source = op is aten.clone.default and target.is_set_to(args[0])
    if packet in _EMPTY or has_replaced_its_source:
        return []
    if packet in _COPIES:
        return [Bound(aten.copy_.default, [target, args[0]], {}, [None])]
    if packet in _ZEROS:
        return [Bound(aten.copy_.default, [target, target.new_zeros(())], {}, [None])]
    if op in _DRAWS_IN_PLACE:
        *bounds, _size = args
        return [Bound(_DRAWS_IN_PLACE[op], [target, *bounds], {}, [None])]
    if op in _NORMALS and has_graphs(target.device):
        return _normal(target, *args)
    return [step]


def _normal(out: Tensor, mean: Tensor | float, std: Tensor) -> list[Bound]:
    """Torch's own steps for it, but that the GPU checks ``std`` itself, as from torch 2.14 on.

    Older versions read the answer back to the host, which a CUDA graph cannot hold.
    """
    least, is_valid = std.new_empty(()), std.new_empty((), dtype=torch.bool)
    message = "normal expects all elements of std >= 0.0"
    return [
        Bound(aten.amin.default, [std], {}, [least]),
        Bound(aten.ge.Scalar, [least, 0], {}, [is_valid]),
        Bound(operators.ASSERT_ON_DEVICE, [is_valid, message], {}, [None]),
        Bound(aten.normal_.default, [out], {}, [None]),
        Bound(aten.mul_.Tensor, [out, std], {}, [None]),
        Bound(aten.add_.Tensor, [out, mean], {}, [None]),
    ]


def bind_plainly(step: Bound, is_grad_enabled: bool) -> Calls:
    """The calls that run the recorded operator itself, and copy its results to their places.

    They run in the recorded grad mode, since some kernels, such as the LSTM's, round otherwise and
    return more for a backward pass.
    """
    op, args, kwargs, results = step
    function = torch.set_grad_enabled(is_grad_enabled)(partial(op, *args, **kwargs))
    return [partial(_call_and_copy, function, results)]


def bind(step: Bound) -> Calls:
    """The quickest calls that should do the same as those of ``bind_plainly``."""
    op, args, kwargs, results = step
    if isinstance(op, PythonFallback):
        return [partial(_call_and_copy, partial(op.function, *args), results)]
    targets = tensors_in(results)
    if not targets:
        return [_through_public_api(op, args, kwargs, kwargs)]
    if op is aten.linalg_vector_norm.default:
        return [partial(torch.linalg.vector_norm, *args, **kwargs, out=targets[0])]
    if op is aten.relu.default:  # as torch defines it
        return [partial(torch.clamp_min, args[0], 0, out=targets[0])]
    if op.overloadpacket in _ARITHMETIC and not kwargs and _has_plain_number(args, targets[0]):
        # Torch would wrap the number in a tensor on every call.
        op, args = op.overloadpacket.Tensor, [args[0], targets[0].new_tensor(args[1])]
    variant, out_names = operators.out_variant(op, ignoring=_FACTORY_ARGUMENTS)
    if variant is None or not len(out_names) == len(targets) == len(results):
        return [partial(_call_and_copy, _through_public_api(op, args, kwargs, kwargs), results)]
    accepted = operators.argument_names(variant)
    kwargs = {name: value for name, value in kwargs.items() if name in accepted}
    outs = dict(zip(out_names, targets, strict=True))
    public_out = targets[0] if len(targets) == 1 else tuple(targets)
    return [_through_public_api(variant, args, kwargs | outs, kwargs | {"out": public_out})]


def _call_and_copy(call: Callable[[], object], targets: list[Tensor | None]) -> None:
    for target, value in zip(targets, as_sequence(call()), strict=True):
        if target is not None:
            target.copy_(value)


def _has_plain_number(args: list[Any], target: Tensor) -> bool:
    """Whether the second operand is a number that a tensor of the target's dtype can stand for."""
    keeps_bits = target.is_cpu and args[0].dtype == target.dtype in (torch.float32, torch.float64)
    return keeps_bits and len(args) == 2 and isinstance(args[1], (int, float))


def _through_public_api(
    op: Operator, args: Sequence[object], kwargs: Named, public_kwargs: Named
) -> Callable[[], object]:
    """``torch.add`` parses its arguments faster than ``torch.ops``. Use it if it does the same."""
    name = op.overloadpacket.__name__
    function = getattr(torch, name, getattr(Tensor, name, op))
    slow, quick = partial(op, *args, **kwargs), partial(function, *args, **public_kwargs)
    return quick if _first_operation(quick) == _first_operation(slow) is not None else slow


class _Intercepted(Exception):
    """Its arguments are an operator, and what that was given."""


class _Intercept(operators.DispatchMode):
    def __torch_dispatch__(
        self, op: Operator, types: object, args: Sequence[object] = (), kwargs: Named | None = None
    ) -> object:
        raise _Intercepted(op, map_nested(Tensor, id, [args, kwargs or {}]))


def _first_operation(call: Callable[[], object]) -> object:
    """What a call would send to the dispatcher, or None if it fails before. Nothing is run."""
    try:
        with _Intercept():
            call()
    except _Intercepted as intercepted:
        return intercepted.args
    except (TypeError, RuntimeError):
        pass
    return None
