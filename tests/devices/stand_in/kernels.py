"""Run each operator of the device with the CPU's kernel."""

import contextlib
from functools import cache, partial

import torch

from tests.devices.stand_in import graphs, rules, state
from tests.devices.stand_in.memory import (
    AS_ON_THE_CPU,
    DEVICE,
    is_there,
    on_device,
    on_host,
    replaced,
    tensors_in,
)

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def install():
    for name in torch._C._dispatch_get_all_op_names():
        space, _, rest = name.partition("::")
        is_native = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        if space == "aten" and (is_native or rest == "copy_"):
            family, _, overload = rest.partition(".")
            op = getattr(getattr(aten, family), overload or "default")
            _library.impl(op, partial(_launch, op), "PrivateUse1")
    _library.impl("_to_copy", _to_copy, "PrivateUse1")
    # Torch expects every accelerator to bring these itself.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    for name, op in (("", aten.convolution), ("_backward", aten.convolution_backward)):
        _library.impl(f"convolution{name}", partial(_launch, op.default), "PrivateUse1")


def _launch(op, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        if op.is_view or op.overloadpacket is aten.set_:
            return op.redispatch(AS_ON_THE_CPU, *args, **kwargs)
        if rules.check(op, args, kwargs):
            graphs.wait(op)
        graph = graphs.capturing()
        if graph and rules.reads_host_memory(op, args):
            graph.spoil(op)
        if op.overloadpacket in (aten.convolution, aten.convolution_backward):
            graphs.plan(op)
        if graphs.generator_is_held and not graphs.underway and _draws(op):
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
        given = {id(x): x for x in tensors_in((args, kwargs))}
        there = [tensor for tensor in given.values() if is_there(tensor)]
        # A graph keeps the numbers that it was given from the host.
        twins = {
            k: on_host(x) if is_there(x) else x.clone() if graph else x for k, x in given.items()
        }
        kwargs = kwargs | {"device": "cpu"} if "device" in kwargs else kwargs
        call = replaced((args, kwargs), lambda x: twins[id(x)])
        results = _deferred(graph, op, *call) if graph else _compute(op, *call)
        for tensor in there:
            twin = twins[id(tensor)]
            if (twin.shape, twin.stride()) != (tensor.shape, tensor.stride()):  # a resized output
                on_device(twin, there, into=tensor)
        sources = {id(twin): given[key] for key, twin in twins.items()}
        return replaced(
            results, lambda x: sources[id(x)] if id(x) in sources else on_device(x, there)
        )


@cache
def _draws(op):
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def _takes_tensors(op):
    return [str(argument.type) == "Tensor" for argument in op._schema.arguments]


def _compute(op, args, kwargs):
    # A number that torch has wrapped in a tensor comes back as a number, for another overload.
    pairs = zip(_takes_tensors(op), args, strict=False)
    unwrapped = any(wanted and type(x) in (bool, int, float) for wanted, x in pairs)
    call = partial(op.overloadpacket if unwrapped else op, *args, **kwargs)
    try:
        with state.drawing() if _draws(op) else contextlib.nullcontext():
            return call()
    except (RuntimeError, IndexError) as error:
        if rules.is_asserted_on_the_device(op, error):
            raise rules.DeviceAssertion(str(error)) from error
        raise


def _deferred(graph, op, args, kwargs):
    """Only allocate the results. They get their values each time that the graph is launched."""
    tensors = tensors_in((args, kwargs))
    harmless = {
        id(x): torch.full_like(x, x.is_floating_point() or x.dtype is torch.bool) for x in tensors
    }
    before = state.generator.get_state()
    results = _compute(op, *replaced((args, kwargs), lambda x: harmless[id(x)]))
    state.generator.set_state(before)
    real = {id(harmless[id(x)]): x for x in tensors}

    def placed(result):
        target = real.get(id(result), result)
        return target if target.shape == result.shape else target.resize_(result.shape)

    def kernel():
        for target, value in zip(targets, tensors_in(_compute(op, args, kwargs)), strict=True):
            if target is not value:
                target.copy_(value)

    results = replaced(results, placed)
    targets = tensors_in(results)
    graph.kernels.append(kernel)
    return results


def _to_copy(tensor, *, non_blocking=False, dtype=None, device=None, memory_format=None, **rest):
    """Torch's own would ask for pinned memory."""
    layout = memory_format or torch.preserve_format
    place = {"dtype": dtype or tensor.dtype, "device": device or DEVICE}
    return torch.empty_like(tensor, memory_format=layout, **place).copy_(tensor, non_blocking)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_state, state_bias)
    admit, keep, candidate, show = gates.chunk(4, 1)
    cell = torch.addcmul(keep.sigmoid() * cell, admit.sigmoid(), candidate.tanh())
    return show.sigmoid() * cell.tanh(), cell, gates.detach()


def _gru_cell(from_input, from_state, hidden, input_bias=None, state_bias=None):
    new, old = (
        _biased(from_input, input_bias).chunk(3, 1),
        _biased(from_state, state_bias).chunk(3, 1),
    )
    reset, keep = ((new[n] + old[n]).sigmoid() for n in (0, 1))
    return torch.lerp((new[2] + reset * old[2]).tanh(), hidden, keep), keep.detach()
