"""Describe the advantage estimators that a trainer and its loss have. Nothing here changes them.

An estimator runs in one of two places: in an op of the trainer, or inside an on-policy loss that
finds no advantage in its minibatch. The value hooks adopt what is found here, and the rules and
``explain`` judge it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypeAlias

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.objectives import A2CLoss, LossModule, PPOLoss, ReinforceLoss
from torchrl.objectives.value import GAE, ValueEstimatorBase
from torchrl.trainers import ValueEstimatorHook
from torchrl.trainers.algorithms import OnPolicyTrainer

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.networks import BATCH_NORMS, modules_of_kind
from torchrl_ext.common.rollouts import declared_keys
from torchrl_ext.host.modules import chosen_estimator, shallow_copy, undecorated
from torchrl_ext.host.trainers import Op
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.recognise import estimator_in

Keys: TypeAlias = ValueEstimatorBase.default_keys
Per = Literal["rollout", "epoch", "minibatch"]

ON_POLICY_LOSSES = (PPOLoss, A2CLoss, ReinforceLoss)


class SafeEstimator:
    """An estimator that has none of the traps of TorchRL's own, with a value hook or without."""


@dataclass
class EstimatorSource:
    """An estimator, the keys that it uses, and where it came from."""

    estimator: ValueEstimatorBase
    keys: Keys
    replaces: list[Op] = field(default_factory=list)
    """The ops that run it, which a hook that adopts it takes out."""
    aliases: dict[NestedKey, NestedKey] = field(default_factory=dict)
    """Further names for its outputs: the loss's name, mapped to the estimator's."""
    from_loss: bool = False
    """Whether it is the one that the loss would run itself."""
    guessed: bool = False
    """Whether it has the loss's default settings, in place of ones that the trainer was given."""
    target_params: TensorDictBase | None = None
    """Those of the critic's target network, with which the loss would value the next states."""
    current: Callable[[], ValueEstimatorBase | None] = lambda: None
    """Gives the estimator that stock TorchRL would run now, since a user may replace it."""

    @property
    def critic(self) -> TensorDictModuleBase | None:
        return getattr(self.estimator, "value_network", None)

    @property
    def time_dim(self) -> int | None:
        return getattr(self.estimator, "time_dim", None)

    def writes(self, key: NestedKey | None) -> bool:
        """Whether ``key`` is a name of its advantage or of its value target."""
        return key in (self.keys.advantage, self.keys.value_target) or key in self.aliases


def loss_key(loss: LossModule, name: str) -> NestedKey | None:
    """Return the one key that the loss reads as ``name``, such as "advantage", if it says."""
    keys = declared_keys(loss, name)
    return keys[0] if len(keys) == 1 else None


def keys_of(estimator: ValueEstimatorBase, loss: LossModule) -> Keys:
    """Return an estimator's keys. A plain function is taken to use the loss's."""
    inner = estimator_in(estimator)
    if inner is not None:
        return inner.tensor_keys
    names = ("advantage", "value_target", "value", "reward", "done", "terminated")
    return GAE.default_keys(**{name: key for name in names if (key := loss_key(loss, name))})


def stock_sources(facts: Facts) -> list[EstimatorSource]:
    """Return the estimators that the trainer's ops run, in the order of those ops."""
    sources = []
    for op in facts.estimator_ops:
        estimator = _estimator_of_op(op)
        keys = keys_of(estimator, facts.loss)
        current = partial(_estimator_of_op, op)
        sources.append(EstimatorSource(estimator, keys, replaces=[op], current=current))
    return sources


def _estimator_of_op(op: Op) -> ValueEstimatorBase:
    # A subclass of the hook may do more than call its estimator, and so is run whole.
    is_hook = type(op.function) is ValueEstimatorHook
    return undecorated(op.function.value_estimator if is_hook else op.function)


def loss_source(facts: Facts) -> EstimatorSource:
    """Return the estimator that the loss runs if it finds no advantage, or raise a ``Refusal``."""
    loss = facts.loss
    estimator = estimator_of_loss(loss)
    guessed = estimator is None and isinstance(facts.trainer, OnPolicyTrainer)
    if estimator is None:
        has_critic = getattr(loss, "critic_network", None) is not None
        if not (has_critic and getattr(loss, "default_value_estimator", None)):
            raise Refusal(
                f"neither the trainer nor its loss ({type(loss).__name__}) has an advantage "
                "estimator to adopt",
                fix="Pass one: estimator=FastGAE(gamma=..., lmbda=..., value_network=critic).",
            )
        # Built on a shallow copy, or the loss's state_dict would gain entries.
        estimator = shallow_copy(loss).value_estimator
    source = EstimatorSource(estimator, keys_of(estimator, loss), from_loss=True, guessed=guessed)
    source.current = partial(estimator_of_loss, loss)
    if getattr(loss, "delay_value", False):
        source.target_params = getattr(loss, "target_critic_network_params", None)
    return source


def estimator_of_loss(loss: LossModule) -> ValueEstimatorBase | None:
    """Return the estimator that the loss was given, from behind an ``InLossValueHook``'s proxy."""
    estimator = chosen_estimator(loss)
    return estimator.estimator if isinstance(estimator, InLossEstimator) else estimator


class InLossEstimator:
    """An estimator in a loss that can do its work first, so that the loss itself can be traced."""

    estimator: ValueEstimatorBase

    def ahead_of(self, loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
        """Return a minibatch with which the loss does the same, and calls no estimator."""
        raise NotImplementedError


def normalizes(estimator: ValueEstimatorBase) -> bool:
    """Whether the estimator standardises its advantages."""
    return getattr(estimator, "average_gae", False) or getattr(estimator, "average_adv", False)


def fails_under_vmap(estimator: ValueEstimatorBase) -> bool:
    """Whether TorchRL's own critic pass would run layers under vmap that do not support it."""
    is_chunked = estimator.value_chunk_size or estimator.num_chunks
    if estimator.shifted or estimator.deactivate_vmap or is_chunked:
        return False
    return bool(modules_of_kind(estimator.value_network, nn.RNNBase, *BATCH_NORMS))
