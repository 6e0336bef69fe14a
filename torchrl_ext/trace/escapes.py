"""Notice when a tensor's numbers leave torch without an operator that a tape could repeat.

``torch.tensor([done])`` is one such way of many: it reads ``done`` straight from memory, and the
recorder sees only a constant. So no list of them is kept. Instead, each torch function has to
account for every tensor that it is given, at any depth.
"""

from collections.abc import Callable, Sequence
from inspect import isfunction

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchrl_ext.host.operators import CONVERT, READ_VERSION, Named, storage_beneath
from torchrl_ext.trace.nested import tensors_in
from torchrl_ext.trace.record import Operation, Record

_BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# Their own calls say more than they do: attention ignores a mask that it knows to be causal.
_WRITTEN_IN_PYTHON = frozenset(
    [*filter(isfunction, vars(nn.functional).values()), *_BACKWARD_PASSES]
)
# Older releases of torch have no way to keep a mode on within a function that it is given.
_REDISPATCH = getattr(torch.overrides, "redispatch_function", None)

# These look at the shape, type, place or graph of a tensor, and never at its numbers.
_READ_THE_FORM = frozenset(
    {Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.storage_offset, Tensor.__len__}
    | {Tensor.ndimension, Tensor.nelement, Tensor.element_size, Tensor.is_contiguous, torch.numel}
    | {Tensor.is_floating_point, Tensor.is_complex, torch.is_floating_point, torch.is_complex}
    | {Tensor.get_device, Tensor.is_shared, Tensor.is_pinned, Tensor.is_inference, Tensor.type}
    | {Tensor.data_ptr, Tensor.untyped_storage, Tensor.is_set_to, Tensor.__hash__}
    | {Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.expand_as, Tensor.reshape_as}
    | {torch.result_type, Tensor.is_same_size, torch.is_same_size}
    | {Tensor.retain_grad, Tensor.register_hook, *_BACKWARD_PASSES}
)
_READ_THE_FORM_OF_SELF = (Tensor.new, Tensor.new_tensor)
# These hand back the tensor that they were given, with numbers that Python has put into it.
_WRITE_UNSEEN = (Tensor.apply_, Tensor.map_, Tensor.map2_)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Escapes(TorchFunctionMode):
    """While it is on, it has ``record`` refuse the call if a tensor escapes through a function.

    A tensor is accounted for if a recorded operator reads it, or if the function hands it back.
    """

    def __init__(self, record: Record) -> None:
        self._record = record

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Named | None = None,
    ) -> object:
        record, kwargs = self._record, kwargs or {}
        if func in _WRITTEN_IN_PYTHON and _REDISPATCH:
            with self:
                return _REDISPATCH(func, types, args, kwargs)
        if record.problem or _reads_no_numbers(func, args):
            return func(*args, **kwargs)
        first_step = len(record.steps)
        read_args = args[1:] if func in _READ_THE_FORM_OF_SELF else args
        given = _storages([read_args, kwargs])
        record.only_validating = _only_validates(func, args, kwargs)
        result = func(*args, **kwargs)
        record.only_validating = False
        if func in _WRITE_UNSEEN or _unaccounted(given, record.steps[first_step:], result):
            record.refuse(
                f"it uses {_name_of(func)}",
                "That takes a tensor past torch's operators. Keep its numbers in tensors, and join "
                "tensors with torch.stack",
            )
        return result


def _only_validates(func: object, args: Sequence[object], kwargs: Named) -> bool:
    """Given the number of classes, ``one_hot`` reads its indices only to validate them."""
    if func is not nn.functional.one_hot:
        return False
    classes, *_ = *args[1:], kwargs.get("num_classes", -1)
    return classes != -1


def _reads_no_numbers(func: Callable[..., object], args: Sequence[object]) -> bool:
    """Whether it is known to leave the contents of its tensors alone."""
    if func == _SET_DATA:  # x.data *= 2 ends by giving x the memory that it has
        return len(_storages(args)) == 1 and Tensor.is_set_to(*args)  # type: ignore[arg-type]
    is_property = getattr(func, "__name__", None) in ("__get__", "__set__")
    return func != READ_VERSION if is_property else func in _READ_THE_FORM


def _unaccounted(given: dict[int, object], steps: Sequence[Operation], result: object) -> bool:
    """Whether some memory that a function had was neither read by an operator nor handed back."""
    # A conversion passes the duty on: tolist() copies to the CPU, and then reads the copy.
    copies = [step.made[0].storage for step in steps if step.op is CONVERT.default]
    held = {*given, *(id(copy) for copy in copies if copy.nbytes())}
    read = {ref.memory for step in steps for ref in step.reads}
    return bool(held - read - _storages(result).keys())


def _storages(value: object) -> dict[int, object]:
    """The memory of the tensors in ``value``, by its ``id``."""
    storages = map(storage_beneath, tensors_in(value))
    return {id(storage): storage for storage in storages if storage}


def _name_of(func: Callable[..., object]) -> str:
    return (torch.overrides.resolve_name(func) or str(func)).replace("torch.Tensor", "Tensor")
