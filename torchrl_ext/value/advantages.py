"""What the ops of all three value hooks have in common."""

from tensordict import NestedKey, TensorDictBase
from torchrl.objectives import LossModule

from torchrl_ext.host.modules import counted_targets
from torchrl_ext.loop.edits import Add, Edit, Remove
from torchrl_ext.loop.estimators import EstimatorSource, Per, loss_key
from torchrl_ext.loop.facts import Facts
from torchrl_ext.value.diagnostics import Outputs


class Advantages:
    """Runs one estimator within a trainer's loop. A subclass decides when.

    The instance is itself the op at ``pre_epoch``.

    Attributes:
        source: The estimator, and its keys.
        per: What it runs once for.
        serves_loss: Whether its advantages are those that the loss reads.
    """

    def __init__(self, source: EstimatorSource, loss: LossModule, per: Per) -> None:
        self.source = source
        self.per = per
        self.serves_loss = source.writes(loss_key(loss, "advantage"))
        self._loss = loss

    @property
    def takes_normalization(self) -> bool:
        """Whether it normalises the rollout, in place of the loss's normalising each minibatch."""
        return False

    def edits(self, facts: Facts) -> list[Edit]:
        """Take the place of the stock estimator, or else the first, but always precede storing."""
        replaced, ops = self.source.replaces, facts.at("pre_epoch")
        before = None
        if any(op in replaced for op in ops):
            before = next(op for op in ops if op in replaced + facts.extends)
        return [
            Add("pre_epoch", self, first=before is None, before=before),
            *map(Remove, replaced),
            Add("pre_optim_steps", self.new_rollout),
            Add("post_epoch_log", self.logs),
        ]

    def new_rollout(self) -> None:
        raise NotImplementedError

    def __call__(self, rollout: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError

    def logs(self, rollout: TensorDictBase) -> dict[str, float]:
        raise NotImplementedError

    def _write(self, outputs: Outputs, data: TensorDictBase) -> TensorDictBase:
        """Set an estimator's outputs in ``data``, also under the loss's names for them."""
        for key, tensor in outputs.items():
            data.set(key, tensor)
        for alias, key in self.source.aliases.items():
            data.set(alias, outputs[key])
        return data


def update_advantage_norm(loss: LossModule, data: TensorDictBase, target_key: NestedKey) -> None:
    """Show the value targets to the loss's ``advantage_norm``, if it has one and is training.

    A loss does this itself only when it calls its estimator.
    """
    norm = getattr(loss, "advantage_norm", None)
    if norm is not None and loss.training:
        norm.update(counted_targets(loss, data, target_key))
