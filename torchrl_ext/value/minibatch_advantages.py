"""The ops of ``InLossValueHook``, which estimates on each minibatch with the newest critic.

TorchRL's on-policy losses call their own estimator when a minibatch has no advantage. Those are
given a ``LossEstimator``, and minibatches without one. For any other loss, an op runs the estimator
just before it.
"""

import inspect
import operator
from collections import defaultdict
from collections.abc import Callable

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import set_exploration_type
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import LossModule, ReinforceLoss
from torchrl.objectives.value import ValueEstimatorBase

from torchrl_ext.common.origins import is_library_code
from torchrl_ext.host.modules import give_estimator, shallow_copy
from torchrl_ext.loop.edits import Call, Edit
from torchrl_ext.loop.estimators import ON_POLICY_LOSSES, EstimatorSource, InLossEstimator
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.recognise import estimator_in
from torchrl_ext.value.advantages import Advantages, update_advantage_norm
from torchrl_ext.value.choose_estimator import follow_replacement
from torchrl_ext.value.diagnostics import statistics, without_padding
from torchrl_ext.value.estimate import Estimate, current_values, estimate
from torchrl_ext.value.minibatch_check import MinibatchCheck
from torchrl_ext.value.signals import with_unique_ids


class LossEstimator(InLossEstimator):
    """What a loss gets as its estimator: it calls ``run``, and shows ``estimator``'s settings.

    It has to be a proxy, since users anneal ``loss.value_estimator.gamma`` and its like.
    """

    _unread_in_a_trace = ("_run",)

    _run: Callable[[TensorDictBase], TensorDictBase]

    def __init__(
        self, estimator: ValueEstimatorBase, run: Callable[[TensorDictBase], TensorDictBase]
    ) -> None:
        vars(self).update(estimator=estimator, __wrapped__=estimator, _run=run)

    def __call__(self, batch: TensorDictBase, **weights: object) -> TensorDictBase:
        return self._run(batch)

    def ahead_of(self, loss: LossModule, batch: TensorDictBase) -> TensorDictBase:
        if loss.tensor_keys.advantage in batch:
            return batch
        with set_exploration_type(loss.deterministic_sampling_mode), set_recurrent_mode(True):
            # Of the losses that call their estimator, only this one lets it write to the minibatch.
            batch = self._run(batch if isinstance(loss, ReinforceLoss) else batch.copy())
        update_advantage_norm(loss, batch, loss.tensor_keys.value_target)
        return batch

    def __reduce__(self) -> tuple[object, ...]:
        """A saved or copied loss gets the estimator alone. A function may not be savable."""
        return operator.getitem, ([estimator_in(self.estimator)], 0)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name == "estimator":
            raise AttributeError(name)
        return getattr(self.estimator, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.estimator, name, value)


class MinibatchAdvantages(Advantages):
    """Has one estimator run on every minibatch. :meth:`before_loss` is its op for those."""

    def __init__(self, source: EstimatorSource, loss: LossModule, check: MinibatchCheck) -> None:
        super().__init__(source, loss, "minibatch")
        self._check = check
        self._is_called_by_loss = self.serves_loss and _calls_its_estimator(loss)
        self._proxy = LossEstimator(source.estimator, self._estimate_into)
        self._is_first_epoch = True
        self._first_values: Tensor | None = None
        """The critic's on the whole rollout, before any update. Value clipping starts from them."""
        self._to_log: dict[NestedKey, list[Tensor]] | None = None
        """The flat results of each minibatch so far, during a rollout's first epoch."""

    def edits(self, facts: Facts) -> list[Edit]:
        return [*super().edits(facts), Call(end=self._forget_rollout)]

    def new_rollout(self) -> None:
        self._is_first_epoch, self._to_log = True, defaultdict(list)
        self._follow_estimator()

    def __call__(self, rollout: TensorDictBase) -> TensorDictBase:
        """Return a copy with the rollout's first values, and ids that keep environments apart."""
        source = self.source
        if self._is_first_epoch:
            self._is_first_epoch = False
            clips = getattr(self._loss, "clip_value", None) is not None
            self._first_values = current_values(source.estimator, source.keys, rollout, clips)
        rollout = with_unique_ids(rollout, source.time_dim).copy()
        if self._first_values is not None:
            rollout.set(source.keys.value, self._first_values.clone())
        return rollout

    def before_loss(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Return a copy without old results, and with new ones unless the loss will make them."""
        self._follow_estimator()
        keys = self.source.keys
        # A loss that finds an advantage does not call its estimator.
        minibatch = minibatch.exclude(keys.advantage, keys.value_target, *self.source.aliases)
        minibatch = minibatch.copy()
        if not self._is_called_by_loss:
            self._estimate_into(minibatch)
            if self.serves_loss:
                update_advantage_norm(self._loss, minibatch, keys.value_target)
        return minibatch

    def logs(self, rollout: TensorDictBase) -> dict[str, float]:
        to_log, self._to_log = self._to_log, None
        if not to_log:
            return {}
        joined = {key: torch.cat(parts) for key, parts in to_log.items()}
        return statistics(joined, self.source.keys, valid=None)

    def _forget_rollout(self) -> None:
        """The loss keeps the proxy after training, and may then be called on any batch."""
        self._first_values = self._to_log = None

    def _follow_estimator(self) -> None:
        """An op may give the loss another estimator between any two updates."""
        follow_replacement(self.source)
        if self._proxy.estimator is not self.source.estimator:
            self._proxy = LossEstimator(self.source.estimator, self._estimate_into)
        if self._is_called_by_loss:
            give_estimator(self._loss, self._proxy)

    def _estimate_into(self, minibatch: TensorDictBase) -> TensorDictBase:
        source, keys = self.source, self.source.keys
        estimator = source.estimator
        if minibatch.batch_dims == 1 and source.time_dim is not None:
            estimator = shallow_copy(estimator, time_dim=None)  # that was the rollout's dimension
        keeps_values = self._first_values is not None and keys.value in minibatch
        data = minibatch.exclude(keys.value) if keeps_values else minibatch
        result = estimate(estimator, keys, data, source.target_params, "minibatch")

        self._note_for_logs(result)
        if self.serves_loss:
            self._check.check_normalization(minibatch, result.outputs[keys.advantage])
        if keeps_values:
            result.outputs.pop(keys.value, None)
        return self._write(result.outputs, minibatch)

    def _note_for_logs(self, result: Estimate) -> None:
        if self._to_log is None:
            return
        keys = self.source.keys
        outputs = result.outputs | {keys.advantage: result.raw}
        for key in outputs.keys() & {keys.advantage, keys.value, keys.value_target}:
            numbers = without_padding(outputs[key].expand_as(result.raw), result.valid)
            self._to_log[key].append(numbers)


def _calls_its_estimator(loss: LossModule) -> bool:
    """Whether it has the ``forward`` of one of TorchRL's on-policy losses, and a critic."""
    if not isinstance(loss, ON_POLICY_LOSSES) or loss.critic_network is None:
        return False
    return is_library_code(inspect.unwrap(type(loss).forward))
