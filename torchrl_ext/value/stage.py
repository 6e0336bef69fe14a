"""The ops that a value hook puts into the training loop."""

import math

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.rollouts import flat_rows, key_name, next_key, real_rows
from torchrl_ext.loop.edits import Add, Edit, Override
from torchrl_ext.loop.estimators import EstimatorSource, Per, loss_key
from torchrl_ext.loop.facts import Facts
from torchrl_ext.rules.normalization import DROP_PADDING, NO_ROW_OVER, counted_padding, single_row
from torchrl_ext.rules.rule import Cause
from torchrl_ext.value.choose_estimator import follow_replacement, update_normalizer
from torchrl_ext.value.diagnostics import real_entries, statistics
from torchrl_ext.value.estimate import Estimate, estimate
from torchrl_ext.value.normalize import standardize

_LOSS_EPS = 1e-6  # the floor that TorchRL's PPO losses put under the standard deviation


class AdvantageStage:
    """Writes one estimator's results to the rollout before each epoch, new or as they were."""

    def __init__(
        self, source: EstimatorSource, loss: LossModule, per: Per, normalize_once: bool, flat: bool
    ) -> None:
        self.source, self.per = source, per
        self._loss = loss
        self._advantage_key = loss_key(loss, "advantage")
        self._normalize_once = normalize_once and source.writes(self._advantage_key)
        self._flat, self.held = flat, Override(loss, "normalize_advantage")
        self._first: Estimate | None = None
        self._added: list[NestedKey] = []
        self._epoch = 0
        self._logs: dict[str, float] = {}
        if self.takes_normalization:
            self._independent_dims(batch_dims=1)

    @property
    def takes_normalization(self) -> bool:
        """Whether it normalises the rollout, in place of the loss's normalising each minibatch."""
        asked = self._normalize_once and getattr(self._loss, "normalize_advantage", False)
        return asked or self.held.is_held

    def new_rollout(self) -> None:
        self._first, self._added, self._epoch = None, [], 0
        if self.takes_normalization:
            self.held.set(False)

    def leaving(self) -> list[Edit]:
        """Between rollouts the loss has its own setting again, so that an op may change it."""
        return [Add("post_steps", self.held.end, first=True), self.held]

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        self._epoch += 1
        if self._first is None:
            self._first = self._first_estimate(batch)
            outputs = self._first.outputs
        elif self.per == "epoch":
            outputs = self._later_estimate(batch, self._first)
        else:
            outputs = self._first.outputs
        # Clones, so that an op which works in place does not compound over the epochs.
        outputs = outputs.clone()
        for alias, key in self.source.aliases.items():
            outputs.set(alias, outputs.get(key))
        return (batch.copy() if batch.is_locked else batch).update(outputs)

    def logs(self, batch: TensorDictBase) -> dict[str, float]:
        logs, self._logs = self._logs, {}
        prefix = key_name(self.source.keys.advantage)
        return {f"{prefix}/{name}": value for name, value in logs.items()}

    def _estimate(self, batch: TensorDictBase) -> Estimate:
        follow_replacement(self.source)
        return estimate(self.source.estimator, self.source.keys, batch, self.source.target_params)

    def _first_estimate(self, batch: TensorDictBase) -> Estimate:
        first, keys = self._estimate(batch), self.source.keys
        outputs = first.outputs
        self._added = [key for key in outputs.keys(True, True) if key not in batch]
        self._logs = statistics(first.raw, outputs, keys, first.valid)
        if self.held.is_held:
            dims = self._independent_dims(batch.batch_dims)
            advantage = outputs.get(keys.advantage)
            advantage = standardize(advantage, eps=_LOSS_EPS, valid=first.valid, keep_dims=dims)
            outputs.set(keys.advantage, advantage)
        if self.source.from_loss and getattr(self._loss, "advantage_norm", None) is not None:
            rows = flat_rows(batch.copy().update(outputs))
            update_normalizer(self._loss, rows, keys.value_target)
        return first

    def _later_estimate(self, batch: TensorDictBase, first: Estimate) -> TensorDictBase:
        # Without the last results, which an estimator might take for work already done.
        latest = self._estimate(batch.exclude(*self._added))
        shift = real_entries(latest.raw - first.raw, first.valid).abs().mean().item()
        # A name for each epoch: the trainer passes on one value per name and rollout.
        self._logs = {f"shift_epoch_{self._epoch}": shift}
        # Value clipping measures from the rollout's first values, so those stay.
        value = self.source.keys.value
        return latest.outputs.update(first.outputs.select(value, next_key(value), strict=False))

    def _independent_dims(self, batch_dims: int) -> list[int]:
        """Translate the loss's excluded dimensions from a minibatch's shape to the rollout's."""
        dims = getattr(self._loss, "normalize_advantage_exclude_dims", ())
        if any(dim == 0 or (dim > 0 and not self._flat) for dim in dims):
            raise Refusal(
                f"the loss's normalize_advantage_exclude_dims={dims} counts from the front of a "
                "minibatch, which a rollout does not share",
                fix="Count from the end, as in (-2,), or pass normalize_once=False.",
            )
        return [dim if dim < 0 else dim - 1 + batch_dims for dim in dims]


class MinibatchCheck:
    """Stops at a minibatch on which a TorchRL loss would silently compute wrong advantages.

    With ``any_size``, minibatches come in sizes that the user cannot choose, and one of a single
    row is left unnormalised.
    """

    def __init__(self, facts: Facts, written: list[NestedKey], any_size: bool) -> None:
        self._facts, self._loss = facts, facts.loss
        self._written, self._any_size = written, any_size
        self.held = Override(facts.loss, "normalize_advantage")

    def __call__(self, batch: TensorDictBase) -> None:
        key = loss_key(self._loss, "advantage")
        if key is None:
            return
        advantage = batch.get(key, None)
        if advantage is None:
            if key in self._written:
                fix = "Store rollouts at 'pre_epoch', and keep that key when you sample them."
            else:
                fix = (
                    f"The hooks write {self._written}: make the names agree with "
                    "set_keys(advantage=...)."
                )
            raise KeyError(
                f"the loss reads {key!r}, which the minibatch lacks, so it would estimate "
                f"advantages itself, on rows that may be shuffled. {fix}"
            )
        self.normalization(batch, advantage)

    def normalization(self, batch: TensorDictBase, advantage: Tensor) -> None:
        self.held.end()
        if not getattr(self._loss, "normalize_advantage", False):
            return
        real = real_rows(batch)
        if real is not None and not real.all():
            evidence = "the loss normalises each minibatch, and would count this one's padding"
            counted_padding.broken_by(Cause(evidence, DROP_PADDING), self._facts)
        dims = getattr(self._loss, "normalize_advantage_exclude_dims", ())
        if 1 < advantage.numel() == math.prod(advantage.shape[dim] for dim in dims):
            if self._any_size:
                self.held.set(False)
            else:
                evidence = "the loss normalises each minibatch, and this one has a single row"
                single_row.broken_by(Cause(evidence, NO_ROW_OVER), self._facts)
