"""Find the number to minimise, and the metrics to report, in what a loss returns.

A trainer's loss returns a TensorDict. The loss of a hand-written loop may also return one tensor,
a dict, or a pair.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

Terms: TypeAlias = TensorDictBase | Mapping[str, Any]
Loss: TypeAlias = Callable[[TensorDictBase], Terms | Tensor | tuple[Tensor, Terms]]
Objective: TypeAlias = Callable[[TensorDictBase], tuple[Tensor, TensorDictBase]]
"""From a minibatch to the number to minimise, and the metrics."""


def trainer_objective(
    loss: Callable[[TensorDictBase], TensorDictBase],
    components: Collection[str] | None,
    batch: TensorDictBase,
) -> tuple[Tensor, TensorDictBase]:
    """Call a trainer's loss, and return the sum of its ``components`` and all that it gave."""
    terms = loss(batch)
    return _sum_of(terms, components), terms


def loop_objective(loss: Loss, batch: TensorDictBase) -> tuple[Tensor, TensorDictBase]:
    """Call the loss of a ``FastUpdate``, and return the number to minimise and the metrics."""
    match loss(batch):
        case Tensor() as total:
            return total, TensorDict(loss=total)
        case (Tensor() as total, TensorDictBase() | Mapping() as extras):
            metrics = _as_metrics(extras).set("loss", total)
        case terms if hasattr(terms, "items"):  # a tensorclass is neither of the two
            metrics = _as_metrics(terms)
            total = _sum_of(metrics, None)
        case other:
            raise TypeError(
                f"the loss returned a {type(other).__name__}. Return one tensor, a TensorDict or a "
                "dict of terms named 'loss*', or a pair of one tensor and a dict of metrics."
            )
    _refuse_dropped_terms(total, metrics)
    return total, metrics


def _sum_of(terms: TensorDictBase, components: Collection[str] | None) -> Tensor:
    """Add up the ``components``, or by default the terms named ``loss*``, as a trainer does."""
    keys = list(dict(terms.items()))
    if components is None:
        chosen = [key for key in keys if key.startswith("loss")]
        wanted = "one whose name starts with 'loss'"
    else:
        chosen = [key for key in keys if key in components]
        wanted = str(sorted(components))
    if not chosen:
        raise KeyError(f"the loss gives {keys}, and there is nothing to minimise without {wanted}.")
    first, *rest = map(terms.get, chosen)
    return sum(rest, first)


def _as_metrics(terms: Terms) -> TensorDictBase:
    """A TensorDict without batch dimensions, so that it can also hold single numbers."""
    return TensorDict(dict(terms.items()))


def _refuse_dropped_terms(total: Tensor, metrics: TensorDictBase) -> None:
    """Raise if an entry looks like a loss and has a gradient, but is no part of ``total``."""
    entries: Iterable[tuple[object, Any]] = metrics.items(True, True)
    for key, term in entries:
        is_loss = "loss" in str(key).lower() and term.requires_grad
        if is_loss and get_gradient_edge(term).node not in _graph_of(total):
            raise ValueError(
                f"the loss returns {key!r}, which has a gradient but would not be minimised. To "
                "train on it, add it to the loss, or return it at the top level under a name that "
                "starts with 'loss'. If it is only for logging, detach it."
            )


def _graph_of(total: Tensor) -> Collection[Node]:
    """The nodes that the backward pass of ``total`` visits."""
    seen, waiting = set(), [total.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += dict(node.next_functions)
    return seen
