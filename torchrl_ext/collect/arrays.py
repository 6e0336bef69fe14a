"""Convert between a TensorDict and a flat dictionary of NumPy arrays.

The collectors hold each step in that form, since an operation on a small array costs a fraction of
the same operation on a TensorDict.
"""

from collections.abc import Mapping, Sequence
from typing import TypeGuard, cast

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.common.rollouts import path_of
from torchrl_ext.host.tensordicts import GROUP, assemble, entries_of

Arrays = dict[NestedKey, np.ndarray]
Tensors = dict[NestedKey, Tensor]
Flat = Mapping[NestedKey, object]
"""The leaves of a TensorDict by their nested keys, whether they are tensors or not."""

_NOT_IN_NUMPY = {torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2}


def flatten(data: TensorDictBase) -> Flat:
    """Return the leaves of ``data`` by their nested keys.

    A group that is empty, or has a batch size of its own, gets an empty tensor under ``GROUP``.
    From that tensor's shape, :func:`to_tensordict` restores the group.
    """
    leaves: dict[NestedKey, object] = {}
    for name, value in (entries_of(data) or dict(data.items())).items():
        if type(value) is not TensorDict:
            leaves[name] = value
            continue
        group = dict(flatten(value))
        if value.batch_size != data.batch_size or not group:
            group[GROUP] = torch.empty(*value.batch_size, 0, device="cpu")
        for key, leaf in group.items():
            leaves[(name, *path_of(key))] = leaf
    return leaves


def fits_an_array(value: object) -> TypeGuard[Tensor]:
    """Whether ``value`` is a tensor whose memory a NumPy array can share."""
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    tensor = cast(Tensor, value)
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.dtype not in _NOT_IN_NUMPY


def to_arrays(leaves: Flat) -> Arrays:
    """Return arrays that share the tensors' memory. A leaf that fits no array is kept as it is."""
    arrays = {
        key: leaf.numpy(force=True) if fits_an_array(leaf) else leaf for key, leaf in leaves.items()
    }
    return cast(Arrays, arrays)


def to_tensordict(
    leaves: Flat, batch_size: Sequence[int], device: torch.device | None = None
) -> TensorDictBase:
    """Undo :func:`flatten` and :func:`to_arrays`, without copying any data."""
    tensors = {
        key: torch.from_numpy(leaf) if type(leaf) is np.ndarray else leaf
        for key, leaf in leaves.items()
    }
    return assemble(cast(Tensors, tensors), batch_size, device=device)


def widen(tensor: Tensor) -> Tensor:
    """Return ``tensor`` on the CPU, and as float32 if it is bfloat16, which NumPy lacks."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).cpu()


def to_array(tensor: Tensor) -> np.ndarray:
    """Return the values of a tensor from any device, with bfloat16 as float32."""
    return widen(tensor).numpy(force=True)


def any_set(flags: np.ndarray) -> bool:
    """``flags.any()``, in a tenth of the time for the few flags of one step."""
    return any(flags.tobytes())
