"""The ops with which advantages are computed on each minibatch."""

import inspect

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule

from torchrl_ext.common.origins import is_library_code
from torchrl_ext.common.rollouts import key_name
from torchrl_ext.host.modules import give_estimator, shallow_copy
from torchrl_ext.loop.edits import Call, Edit
from torchrl_ext.loop.estimators import ON_POLICY_LOSSES, EstimatorSource, Per, loss_key
from torchrl_ext.value.choose_estimator import LossEstimator, follow_replacement, update_normalizer
from torchrl_ext.value.diagnostics import real_entries, statistics
from torchrl_ext.value.estimate import estimate, first_values
from torchrl_ext.value.signals import with_ids
from torchrl_ext.value.stage import MinibatchCheck


class InLossStage:
    """Has one estimator run on every minibatch, with the newest critic.

    TorchRL's own losses call it themselves. For any other, it runs just before the loss.
    """

    per: Per = "minibatch"
    takes_normalization = False

    def __init__(self, source: EstimatorSource, loss: LossModule, check: MinibatchCheck) -> None:
        self.source, self._loss, self._check = source, loss, check
        self._serves_loss = source.writes(loss_key(loss, "advantage"))
        self._inside = self._serves_loss and _calls_its_estimator(loss)
        self._outputs = [source.keys.advantage, source.keys.value_target, *source.aliases]
        self._anchor: Tensor | None = None
        self._estimator = LossEstimator(source.estimator, self._write)
        self._epoch = 0
        self._seen: list[TensorDictBase] | None = None

    def new_rollout(self) -> None:
        self._epoch, self._seen = 0, []
        self._follow()

    def _follow(self) -> None:
        """An op may give the loss another estimator between any two updates."""
        follow_replacement(self.source)
        if self._estimator.estimator is not self.source.estimator:
            self._estimator = LossEstimator(self.source.estimator, self._write)
        if self._inside:
            give_estimator(self._loss, self._estimator)

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """Store the rollout's first values, from which value clipping measures."""
        self._epoch += 1
        source = self.source
        if self._epoch == 1:
            clips = getattr(self._loss, "clip_value", None) is not None
            self._anchor = first_values(source.estimator, source.keys, batch, needed=clips)
        batch = with_ids(batch, source.time_dim).copy()
        return batch if self._anchor is None else batch.set(source.keys.value, self._anchor.clone())

    def minibatch(self, batch: TensorDictBase) -> TensorDictBase:
        self._follow()
        # A loss that finds an advantage does not call its estimator.
        batch = batch.exclude(*self._outputs).copy()
        if self._inside:
            return batch
        self._write(batch)
        if self._serves_loss:
            update_normalizer(self._loss, batch, self.source.keys.value_target)
        return batch

    def logs(self, batch: TensorDictBase) -> dict[str, float]:
        seen, self._seen = self._seen, None
        if not seen:
            return {}
        keys, entries = self.source.keys, TensorDict.cat(seen)
        found = statistics(entries.get(keys.advantage), entries, keys, None)
        return {f"{key_name(keys.advantage)}/{name}": value for name, value in found.items()}

    def leaving(self) -> list[Edit]:
        return [Call(end=self._forget)]

    def _forget(self) -> None:
        self._anchor = self._seen = None

    def _write(self, batch: TensorDictBase) -> TensorDictBase:
        source, keys = self.source, self.source.keys
        estimator = source.estimator
        if batch.batch_dims == 1 and source.time_dim is not None:
            estimator = shallow_copy(estimator, time_dim=None)
        anchored = self._anchor is not None and keys.value in batch
        data = batch.exclude(keys.value) if anchored else batch
        outputs, raw, valid = estimate(estimator, keys, data, source.target_params, "minibatch")
        if self._seen is not None:
            entries = outputs.select(keys.value, keys.value_target, strict=False)
            names = entries.set(keys.advantage, raw).keys(True, True)
            flat = {key: real_entries(entries.get(key).expand_as(raw), valid) for key in names}
            self._seen.append(TensorDict(flat, flat[keys.advantage].shape))
        for alias, key in source.aliases.items():
            outputs.set(alias, outputs.get(key))
        if self._serves_loss:
            self._check.normalization(batch, outputs.get(keys.advantage))
        return batch.update(outputs.exclude(keys.value) if anchored else outputs)


def _calls_its_estimator(loss: LossModule) -> bool:
    stock = isinstance(loss, ON_POLICY_LOSSES) and loss.critic_network is not None
    return stock and is_library_code(inspect.unwrap(type(loss).forward))
