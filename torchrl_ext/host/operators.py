"""Torch's private names for its dispatcher, its operators and its optimizers.

``trace`` records and replays operators with these, and ``update`` steps Adam. Tests pin each name
by its behaviour, so a release of torch that changes one fails there.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, UntypedStorage
from torch._C._dynamo.guards import TensorGuards
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from torchrl_ext.common.devices import CPU
from torchrl_ext.common.observers import without_observers
from torchrl_ext.common.origins import is_library_code

aten = torch.ops.aten
Operator: TypeAlias = torch._ops.OpOverload
Named: TypeAlias = Mapping[str, object]
DispatchMode: TypeAlias = TorchDispatchMode
InferenceMode = torch._C._InferenceMode  # torch.inference_mode, without its Python
NoFunctionMode = torch._C.DisableTorchFunction
NoDispatchMode = _disable_current_modes
READ_VERSION = Tensor._version.__get__  # type: ignore[attr-defined]
ASSERT_ON_DEVICE = aten._assert_async.msg
CONVERT = aten._to_copy
READ_SCALAR = aten._local_scalar_dense.default
READ_THE_FORM = (
    aten.is_same_size.default,
    aten.is_set_to.default,
    aten.is_pinned.default,
    aten._fused_sdp_choice.default,
)
"""The operators that return a number which does not depend on a tensor's contents."""

_Key = torch._C.DispatchKey


def _has_kernel(op: Operator, key: torch._C.DispatchKey) -> bool:
    is_dispatched = torch._C._dispatch_has_kernel(op.name())
    return is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@cache
def composite_kernel(op: Operator) -> Callable[..., object] | None:
    """Torch's own way of making an operator out of others, if it has no other way.

    Autograd takes such an operator apart. In inference mode a dispatch mode gets it whole.
    """
    key = _Key.CompositeImplicitAutograd
    has_another = _has_kernel(op, _Key.CPU) or _has_kernel(op, _Key.CUDA)
    return partial(op._op_dk, key) if _has_kernel(op, key) and not has_another else None


def loop_kernel(op: Operator, args: Sequence[object]) -> Callable[..., object] | None:
    """For a ``_foreach`` operator on the CPU, torch's loop over the plain operator."""
    key = _Key.CompositeExplicitAutograd
    if not (op.name().startswith("aten::_foreach_") and _has_kernel(op, key)):
        return None
    return (
        partial(op._op_dk, key)
        if all(getattr(x, "is_cpu", True) for x in tree_leaves(args))
        else None
    )


class Layouts:
    """The classes, shapes, strides, dtypes, devices and ``requires_grad`` of some dense tensors.

    Torch compares them in C++, in a quarter of the time that Python takes to read them.
    """

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._count, self._check = len(tensors), guards.check

    def match(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these have the same layouts, in order, and none of them comes twice."""
        return len(tensors) == self._count and self._check(*tensors)


def linked_function(name: str) -> int:
    """The address of a C function in torch's libraries, or 0 if they export none of that name."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name, ctypes.c_void_p())
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def default_device() -> torch.device:
    """``torch.get_default_device``, which is slow. Only a function mode can change its answer."""
    return torch.get_default_device() if torch._C._len_torch_function_stack() else CPU


def storage_beneath(tensor: Tensor) -> UntypedStorage | None:
    """The memory that operators see for a dense tensor, also within ``vmap``."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def written_arguments(op: Operator, args: Sequence[object], kwargs: Named) -> list[Tensor]:
    """The tensors that an operator changes in place."""
    values = {**dict(zip(argument_names(op), args, strict=False)), **kwargs}
    names = [arg.name for arg in op._schema.arguments if arg.is_write]
    if values.get("training"):  # BatchNorm's operators do not declare it
        names += ["running_mean", "running_var"]
    return [value for value in tree_leaves(list(map(values.get, names))) if value is not None]


def argument_names(op: Operator) -> list[str]:
    """The names of its arguments, in order."""
    return [arg.name for arg in op._schema.arguments]


def out_variant(op: Operator, ignoring: Sequence[str]) -> tuple[Operator | None, list[str]]:
    """The overload that does the same into given tensors, and their names. None if there is none.

    It may lack the arguments in ``ignoring``.
    """

    def inputs(overload: Operator, ignored: Sequence[str] = ()) -> list[tuple[str, str]]:
        declared = overload._schema.arguments
        return [
            (arg.name, str(arg.type))
            for arg in declared
            if not arg.is_out and arg.name not in ignored
        ]

    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        outs = [arg.name for arg in other._schema.arguments if arg.is_out]
        # A generated one only calls the plain operator, and copies.
        is_real = outs and torch.Tag.generated not in other.tags
        if is_real and inputs(other) in (inputs(op), inputs(op, ignoring)):
            return other, outs
    return None, []


def step_hooks(optimizer: Optimizer) -> list[object]:
    """All that waits for ``optimizer.step()``. A scheduler does only until the first call."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    tables = *own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    hooks = without_observers(hook for table in tables for hook in table.values())
    wrapper = vars(optimizer).get("step")
    served = hasattr(wrapper, "_wrapped_by_lr_sched") and hasattr(optimizer, "_opt_called")
    return hooks if wrapper is None or (served and is_library_code(wrapper)) else [*hooks, wrapper]


_ONE = torch.ones((), device="cpu")  # as a Python number it would be wrapped once for each weight


class AdamTensors(NamedTuple):
    """What a step of Adam reads and writes. Each list has one tensor for each parameter."""

    params: list[Tensor]
    gradients: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]
    steps: list[Tensor]


def fused_adam(tensors: AdamTensors, group: Mapping[str, Any]) -> None:
    """Make one step with the settings of a parameter group. The kernel checks no layout."""
    params, gradients, means, squares, steps = tensors
    kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    with InferenceMode(True):
        if steps[0].is_cpu:
            torch._foreach_add_(steps, _ONE, alpha=1.0)
        else:
            torch._foreach_add_(steps, 1)
        kernel(
            *(params, gradients, means, squares, [], steps),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )
