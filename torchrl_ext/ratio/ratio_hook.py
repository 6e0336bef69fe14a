"""The base of ``LogProbCheckHook`` and ``TargetKLHook``, which both score minibatches."""

from functools import partial

from tensordict import TensorDictBase
from torchrl.trainers import Trainer

from torchrl_ext.attach.hook import Hook, check_local, check_not_on_tokens
from torchrl_ext.common.origins import TORCHRL, is_library_code
from torchrl_ext.host.trainers import Op, sort_ops
from torchrl_ext.loop.edits import Add, Edit
from torchrl_ext.loop.facts import Facts
from torchrl_ext.ratio.scoring import scorer_of_trainer


class RatioHook(Hook):
    """Looks at a minibatch after every other op, so it sees what the loss will."""

    def _admit(self, facts: Facts) -> str:
        hook, loss = type(self).__name__, facts.loss
        check_local(facts)
        check_not_on_tokens(facts, hook)
        keys = getattr(loss, "tensor_keys", None)
        is_on_policy = hasattr(keys, "advantage") and hasattr(keys, "sample_log_prob")
        if is_library_code(type(loss), TORCHRL) and not is_on_policy:
            raise ValueError(
                f"{type(loss).__name__} has no likelihood ratio for {hook} to look at. Remove the "
                "hook: it is for on-policy losses, such as ClipPPOLoss."
            )
        scorer_of_trainer(facts.trainer)  # raises if the policy has no distribution
        return super()._admit(facts)

    def _minibatch_edits(self, facts: Facts) -> list[Edit]:
        """Return the edits that give each minibatch to :meth:`_see_minibatch`."""
        # Users may add ops at any time, so the op is moved to the end before each epoch.
        go_last = partial(_go_last, facts.trainer)
        return [Add("process_optim_batch", self._see_minibatch), Add("pre_epoch_log", go_last)]

    def _see_minibatch(self, batch: TensorDictBase) -> None:
        """Look at the minibatch that the loss is about to get, and leave it as it is."""
        raise NotImplementedError


def _go_last(trainer: Trainer, batch: TensorDictBase | None) -> None:
    sort_ops(trainer, "process_optim_batch", _rank)


def _rank(op: Op) -> int:
    """The other ops come first and keep their order. These hooks' follow, by priority."""
    return op.owner._priority if isinstance(op.owner, RatioHook) else 0  # noqa: SLF001
