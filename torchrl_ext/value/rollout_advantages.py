"""The op of ``RolloutValueHook`` and ``EpochValueHook``, which estimates on a whole rollout."""

from tensordict import NestedKey, TensorDictBase
from torchrl.objectives import LossModule

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.override import Override
from torchrl_ext.common.rollouts import flat_rows, key_name, next_key
from torchrl_ext.loop.edits import Add, Edit
from torchrl_ext.loop.estimators import EstimatorSource, Per
from torchrl_ext.loop.facts import Facts
from torchrl_ext.value.advantages import Advantages, update_advantage_norm
from torchrl_ext.value.choose_estimator import follow_replacement
from torchrl_ext.value.diagnostics import Outputs, statistics, without_padding
from torchrl_ext.value.estimate import Estimate, estimate
from torchrl_ext.value.normalize import standardize

_LOSS_EPS = 1e-6  # the floor that TorchRL's PPO losses put under the standard deviation


class RolloutAdvantages(Advantages):
    """Writes one estimator's results to the rollout before each epoch.

    Args:
        source: The estimator.
        loss: The trainer's.
        per: ``"epoch"`` to estimate anew each time, or ``"rollout"`` to repeat the first results.
        normalize_once: Whether to normalise the rollout, if the loss would normalise minibatches.
        is_flat: Whether minibatches have one batch dimension.
    """

    def __init__(
        self,
        source: EstimatorSource,
        loss: LossModule,
        per: Per,
        normalize_once: bool,
        is_flat: bool,
    ) -> None:
        super().__init__(source, loss, per)
        self._normalize_once = normalize_once and self.serves_loss
        self._is_flat = is_flat
        self._loss_normalizes = Override(loss, "normalize_advantage")
        self._epoch = 0
        self._first: Estimate | None = None
        self._added_keys: list[NestedKey] = []
        """Those of the first results that the rollout did not have as it was collected."""
        self._logs: dict[str, float] = {}
        if self.takes_normalization:
            self._dims_kept_apart(batch_dims=1)  # refuses before anything is collected

    @property
    def takes_normalization(self) -> bool:
        is_asked = self._normalize_once and getattr(self._loss, "normalize_advantage", False)
        return is_asked or self._loss_normalizes.is_held

    def edits(self, facts: Facts) -> list[Edit]:
        # Between rollouts the loss has its own setting again, so that an op may change it.
        give_back = Add("post_steps", self._loss_normalizes.end, first=True)
        return [*super().edits(facts), give_back, self._loss_normalizes]

    def new_rollout(self) -> None:
        self._epoch, self._first = 0, None
        if self.takes_normalization:
            self._loss_normalizes.set(False)

    def __call__(self, rollout: TensorDictBase) -> TensorDictBase:
        self._epoch += 1
        if self._first is None:
            self._first = self._first_estimate(rollout)
            outputs = self._first.outputs
        elif self.per == "epoch":
            outputs = self._later_estimate(rollout, self._first)
        else:
            outputs = self._first.outputs
        # Clones, so that an op which works in place does not compound over the epochs.
        outputs = {key: tensor.clone() for key, tensor in outputs.items()}
        return self._write(outputs, rollout.copy() if rollout.is_locked else rollout)

    def logs(self, rollout: TensorDictBase) -> dict[str, float]:
        logs, self._logs = self._logs, {}
        return logs

    def _estimate(self, rollout: TensorDictBase) -> Estimate:
        source = self.source
        follow_replacement(source)
        return estimate(source.estimator, source.keys, rollout, source.target_params)

    def _first_estimate(self, rollout: TensorDictBase) -> Estimate:
        keys = self.source.keys
        outputs, raw, valid = first = self._estimate(rollout)
        self._added_keys = [key for key in outputs if rollout.get(key, None) is None]
        self._logs = statistics(outputs | {keys.advantage: raw}, keys, valid)
        if self._loss_normalizes.is_held:
            dims = self._dims_kept_apart(rollout.batch_dims)
            outputs[keys.advantage] = standardize(
                outputs[keys.advantage], eps=_LOSS_EPS, valid=valid, keep_dims=dims
            )
        if self.source.from_loss and getattr(self._loss, "advantage_norm", None) is not None:
            rows = flat_rows(self._write(outputs, rollout.copy()))
            update_advantage_norm(self._loss, rows, keys.value_target)
        return first

    def _later_estimate(self, rollout: TensorDictBase, first: Estimate) -> Outputs:
        keys = self.source.keys
        # Without the last results, which an estimator might take for work already done.
        outputs, raw, _ = self._estimate(rollout.exclude(*self._added_keys))
        shift = without_padding(raw - first.raw, first.valid).abs().mean().item()
        # A name for each epoch, since the trainer passes on one value per name and rollout.
        self._logs = {f"{key_name(keys.advantage)}/shift_epoch_{self._epoch}": shift}
        # Value clipping measures from the rollout's first values, so those stay.
        for key in first.outputs.keys() & {keys.value, next_key(keys.value)}:
            outputs[key] = first.outputs[key]
        return outputs

    def _dims_kept_apart(self, batch_dims: int) -> list[int]:
        """Translate the loss's excluded dimensions from a minibatch's shape to the rollout's."""
        excluded = getattr(self._loss, "normalize_advantage_exclude_dims", ())
        # A flat minibatch differs from the rollout only in its first dimension.
        if any(dim == 0 or (dim > 0 and not self._is_flat) for dim in excluded):
            raise Refusal(
                f"the loss's normalize_advantage_exclude_dims={excluded} counts from the front of "
                "a minibatch, which a rollout does not share",
                fix="Count from the end, as in (-2,), or pass normalize_once=False.",
            )
        return [dim if dim < 0 else dim - 1 + batch_dims for dim in excluded]
