"""Quick ways into and out of a plain TensorDict.

A TensorDict checks every key and shape that it is given, which takes longer than the arithmetic of
a small step. These functions are for tensors that are already known to fit.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams
from torch import Tensor

GROUP = ""
"""An empty tensor under this name gives its group another batch size: all but its last size."""


def leaves_of(data: object, prefix: tuple[str, ...] = ()) -> dict[NestedKey, Tensor] | None:
    """Return a TensorDict's tensors by their nested keys, or None if it holds anything else."""
    if type(data) is not TensorDict:
        return None
    tensors: dict[NestedKey, Tensor] = {}
    for name, value in data._tensordict.items():
        if type(value) is Tensor:
            tensors[(*prefix, name) if prefix else name] = value
            continue
        group = leaves_of(value, (*prefix, name))
        if group is None:
            return None
        tensors.update(group)
    return tensors


def entries_of(data: object) -> dict[str, object] | None:
    """Return the dictionary inside a TensorDict or a ``TensorDictParams``, or else None."""
    inner: Any = vars(data)["_param_td"] if type(data) is TensorDictParams else data
    return inner._tensordict if type(inner) is TensorDict else None


def copy_into(target: TensorDictBase, source: TensorDictBase) -> TensorDictBase:
    """Do ``target.update(source, inplace=True)``, quickly if ``target`` has all the keys."""
    old, new = leaves_of(target), leaves_of(source)
    if old is None or new is None or new.keys() - old.keys():
        return target.update(source, inplace=True)
    for key, tensor in new.items():
        old[key].copy_(tensor)
    return target


def assemble(
    tensors: Mapping[Any, Tensor],
    batch_size: Sequence[int],
    device: torch.device | None = None,
    names: Sequence[str | None] | None = None,
) -> TensorDict:
    """Build a TensorDict from tensors by their nested keys, at a tenth of the usual cost."""
    tree: dict[str, Any] = {}
    for key, tensor in tensors.items():
        if type(key) is str:
            tree[key] = tensor
            continue
        group = tree
        for name in key[:-1]:
            group = group.setdefault(name, {})
        group[key[-1]] = tensor
    return _from_tree(tree, torch.Size(batch_size), device, names)


def _from_tree(
    tree: dict[Any, Any], batch_size: torch.Size, device: torch.device | None, names: Any = None
) -> TensorDict:
    if GROUP in tree:
        batch_size = tree.pop(GROUP).shape[:-1]
    for name, value in tree.items():
        if type(value) is dict:
            tree[name] = _from_tree(value, batch_size, device)
    return TensorDict._new_unsafe(tree, batch_size, device, names, True, nested=False)
