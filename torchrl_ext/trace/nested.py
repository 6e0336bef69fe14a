"""Walk the arguments and results of an operator, which may be nested in lists and dicts."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def map_nested(kind: type, function: Callable[..., object], value: Any) -> Any:
    """Copy ``value`` into lists and dicts, with ``function`` applied to each ``kind`` in it."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple, deque)):
        return [map_nested(kind, function, item) for item in value]
    if isinstance(value, dict):
        return {name: map_nested(kind, function, item) for name, item in value.items()}
    return value


def tensors_in(value: object) -> list[Tensor]:
    """All tensors in ``value``, in order."""
    tensors: list[Tensor] = []
    map_nested(Tensor, tensors.append, value)
    return tensors


def as_sequence(value: object) -> Sequence[Any]:
    """What may be one value or several, such as an operator's result, as a sequence."""
    return value if isinstance(value, (list, tuple)) else [value]
