"""The keys and the rows of a rollout.

A row is one element of a TensorDict's batch, and so one transition. A collector with
``split_trajs=True`` adds rows of padding, and marks the real ones under ``MASK``.
"""

from typing import cast

from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor

Key = tuple[str, ...]

DONE = ("next", "done")
MASK = ("collector", "mask")
TRAJ_IDS = ("collector", "traj_ids")


def path_of(key: NestedKey) -> Key:
    """Return a key as a tuple, also if it is a string."""
    return (key,) if isinstance(key, str) else cast(Key, tuple(key))


def key_list(keys: NestedKey | list[NestedKey] | None) -> list[NestedKey]:
    """Return a setting that may be one key, a list of them or None, as a list."""
    if keys is None:
        return []
    return list(map(unravel_key, keys if isinstance(keys, list) else [keys]))


def declared_keys(owner: object, name: str) -> list[NestedKey]:
    """Return the keys that a loss or an estimator has for ``name``, such as ``"reward"``.

    There are none if it does not say. A composite policy has an action key for each head.
    """
    return key_list(getattr(getattr(owner, "tensor_keys", None), name, None))


def key_name(key: NestedKey) -> str:
    """Write a key for a message or a log: ``next.reward``."""
    return ".".join(path_of(key))


def next_key(key: NestedKey) -> Key:
    """Return where a rollout has the value of ``key`` after each step."""
    return ("next", *path_of(key))


def real_rows(data: TensorDictBase) -> Tensor | None:
    """Return the mask of the rows that are not padding, of shape ``data.batch_size``, or None."""
    mask = data.get(MASK, None)
    return None if mask is None else one_per_row(mask, data).bool()


def flat_rows(data: TensorDictBase) -> TensorDictBase:
    """Return the rows that are not padding, in one dimension. It may be ``data`` itself."""
    real = real_rows(data)
    if real is not None:
        return data[real]
    return data if data.batch_dims == 1 else data.reshape(-1)


def count_rows(data: TensorDictBase) -> int:
    """Return the number of rows that are not padding."""
    real = real_rows(data)
    return data.numel() if real is None else int(real.sum())


def truncate(rows: TensorDictBase, where: Tensor) -> TensorDictBase:
    """Mark some of ``rows`` as done and truncated, in place, and return ``rows``.

    ``where`` is a mask of shape ``rows.batch_size``. A flag that ``rows`` lacks is not added.
    """
    for key in (DONE, next_key("truncated")):
        flag = rows.get(key, None)
        if flag is not None:
            rows.set(key, flag | where.unsqueeze(-1).to(flag.device))
    return rows


def one_per_row(tensor: Tensor, data: TensorDictBase) -> Tensor:
    """Give a tensor of shape ``[*data.batch_size, 1]``, such as a flag, the shape of the batch."""
    return tensor if tensor.ndim == data.batch_dims else tensor.reshape(data.batch_size)
