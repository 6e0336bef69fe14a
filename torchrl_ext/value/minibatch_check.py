"""Stop at a minibatch on which a TorchRL loss would silently compute wrong advantages."""

import math

from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_ext.common.override import Override
from torchrl_ext.common.rollouts import real_rows
from torchrl_ext.loop.edits import Add, Edit
from torchrl_ext.loop.estimators import loss_key
from torchrl_ext.loop.facts import Facts
from torchrl_ext.rules.normalization import DROP_PADDING, NO_ROW_OVER, counted_padding, single_row
from torchrl_ext.rules.rule import Cause


class MinibatchCheck:
    """The last op before the loss. It looks for the advantage, and at how that will be normalised.

    Args:
        facts: The trainer.
        written: The advantage keys that the hooks write, for the error.
        any_size: Whether minibatches come in sizes that the user cannot choose. One of a single row
            of agents is then left unnormalised, where it would otherwise be an error.
    """

    def __init__(self, facts: Facts, written: list[NestedKey], any_size: bool) -> None:
        self._facts = facts
        self._written = written
        self._any_size = any_size
        self._loss_normalizes = Override(facts.loss, "normalize_advantage")

    def restoring_edits(self) -> list[Edit]:
        """Return what turns the loss's normalisation back on after a single row."""
        return [Add("post_optim", self._loss_normalizes.end, first=True), self._loss_normalizes]

    def __call__(self, minibatch: TensorDictBase) -> None:
        key = loss_key(self._facts.loss, "advantage")
        if key is None:
            return
        advantage = minibatch.get(key, None)
        if advantage is not None:
            self.check_normalization(minibatch, advantage)
            return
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

    def check_normalization(self, minibatch: TensorDictBase, advantage: Tensor) -> None:
        """Report a loss that would normalise over padding, or each agent over a single number."""
        facts = self._facts
        self._loss_normalizes.end()
        if not getattr(facts.loss, "normalize_advantage", False):
            return
        real = real_rows(minibatch)
        if real is not None and not real.all():
            evidence = "the loss normalises each minibatch, and would count this one's padding"
            counted_padding.broken_by(Cause(evidence, DROP_PADDING), facts)

        excluded = getattr(facts.loss, "normalize_advantage_exclude_dims", ())
        groups = math.prod(advantage.shape[dim] for dim in excluded)
        if not 1 < groups == advantage.numel():  # the loss leaves a lone number as it is
            return
        if self._any_size:
            self._loss_normalizes.set(False)
        else:
            evidence = "the loss normalises each minibatch, and this one has a single row"
            single_row.broken_by(Cause(evidence, NO_ROW_OVER), facts)
