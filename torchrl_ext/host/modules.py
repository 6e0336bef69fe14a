"""The private names of torch modules, and of TorchRL's losses and value estimators."""

import inspect
import operator
import types
from collections.abc import Iterable
from itertools import chain
from typing import Any

from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn, no_grad
from torchrl.data import TensorSpec
from torchrl.envs import ExplorationType
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode
from torchrl.objectives import LossModule, SACLoss
from torchrl.objectives.utils import _valid_value_target_rows
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_ext.common.observers import without_observers


def shallow_copy(module: nn.Module, cls: type | None = None, **attributes: object) -> Any:
    """Return a copy of ``module``, with other attributes or as an instance of a subclass.

    It shares buffers, parameters and forward hooks with the original, which stays as it is.
    """
    copy: Any = object.__new__(cls or type(module))
    copy.__dict__.update(module.__dict__)
    copy.__dict__["_modules"] = dict(module._modules)
    for name, value in attributes.items():
        setattr(copy, name, value)
    return copy


def chosen_estimator(loss: LossModule) -> ValueEstimatorBase | None:
    """Return the loss's estimator. Unlike ``loss.value_estimator``, this builds no default one."""
    # nn.Module files ``loss.value_estimator = ...`` as a submodule, past the loss's own setter.
    assigned = getattr(loss, "_modules", {}).get("value_estimator")
    return getattr(loss, "_value_estimator", None) if assigned is None else assigned


def action_spec_of(loss: object) -> TensorSpec | None:
    """Return the spec from which a SAC loss works out its target entropy, if it was given one."""
    return loss._action_spec if isinstance(loss, SACLoss) else None


def undecorated(estimator: Any) -> Any:
    """Take off the wrappers that a value hook makes redundant, to get at the estimator's settings.

    They are ``torch.compile``, ``torch.no_grad()``, and the ``set_recurrent_mode(True)`` that
    ``PPOTrainer.from_env`` puts around its estimator.
    """
    inner = getattr(estimator, "_orig_mod", None)
    if inspect.isfunction(estimator) and hasattr(estimator, "__wrapped__"):
        factory = inspect.getclosurevars(estimator).nonlocals.get("ctx_factory")
        context = getattr(factory, "__self__", None)
        recurrent = isinstance(context, set_recurrent_mode) and context.mode
        inner = estimator.__wrapped__ if recurrent or isinstance(context, no_grad) else None
    return estimator if inner is None else undecorated(inner)


def counted_targets(loss: LossModule, batch: TensorDictBase, key: NestedKey) -> Tensor:
    """Return the value targets under ``key``, less the rows that the loss's masks leave out."""
    masks = loss._loss_mask_keys() if isinstance(loss, LossModule) else ()
    return _valid_value_target_rows(batch.get(key), batch, masks)


def give_estimator(loss: LossModule, estimator: object) -> None:
    """Have a loss call ``estimator``, and leave its ``state_dict`` as it is."""
    loss.__dict__["_value_estimator"] = estimator


class ScoredActor(nn.Module):
    """A proxy of ``VTrace``'s actor, which answers with log-probabilities computed beforehand.

    ``VTrace`` asks its actor for a distribution, draws a new action and scores that one.
    Call it with a deterministic interaction type, under which it takes the route below.
    """

    in_keys = ()
    default_interaction_type = ExplorationType.DETERMINISTIC

    def __init__(self, log_prob: Tensor) -> None:
        super().__init__()
        self.scores = log_prob

    def get_dist(self, data: TensorDictBase) -> "ScoredActor":
        return self

    def _dist_sample(self, dist: object, interaction_type: object) -> None:
        return None

    def log_prob(self, sample: None) -> Tensor:
        return self.scores


RECURRENT_METHODS = {GRUModule: ("forward", "_gru"), LSTMModule: ("forward", "_lstm")}
"""The methods through which TorchRL's recurrent modules run their layers."""

_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_GLOBAL_HOOKS = tuple(getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS)
_gradient_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def module_hooks(module: object) -> list[object]:
    """Return the forward and backward hooks of a torch module. Anything else has none."""
    kinds = _HOOKS if isinstance(module, nn.Module) else ()
    return [hook for kind in kinds for hook in getattr(module, f"_{kind}").values()]


def has_global_hooks() -> bool:
    """Whether there is a hook on all modules, other than an observer's."""
    tables = map(dict.values, _GLOBAL_HOOKS)
    return any(_GLOBAL_HOOKS) and bool(without_observers(chain(*tables)))


def has_gradient_hooks(tensors: Iterable[Tensor]) -> bool:
    """Whether any of the tensors has a hook on its gradient."""
    return any(map(any, map(_gradient_hooks, tensors)))


def members_of(module: object) -> list[dict[str, object]]:
    """Return the dictionaries in which a module keeps its submodules, parameters and buffers."""
    names = ("_modules", "_parameters", "_buffers") if isinstance(module, nn.Module) else ()
    return [table for table in map(vars(module).get, names) if isinstance(table, dict)]


def is_compiled(value: object) -> bool:
    """Whether it is what ``torch.compile`` makes of a function, or ``compile()`` of a module."""
    if isinstance(value, nn.Module):
        attributes = vars(value)
        return is_compiled(attributes.get("_compiled_call_impl") or attributes.get("forward"))
    marks = vars(value) if isinstance(value, types.FunctionType) else {}
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")
