"""``TargetKLHook``: ends a rollout's updates when the policy has moved too far."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from tensordict import TensorDictBase
from torchrl.data import SamplerWithoutReplacement
from torchrl.objectives import ClipPPOLoss, IPPOLoss, MAPPOLoss
from torchrl.trainers import ReplayBufferTrainer

from torchrl_ext.attach.hook import Hook, Previewer, check_no_accumulation
from torchrl_ext.attach.priority import Priority
from torchrl_ext.common.numbers import positive_ratio
from torchrl_ext.common.restore_state import same_random_state
from torchrl_ext.common.rollouts import real_rows
from torchrl_ext.host.buffers import restart_pass
from torchrl_ext.host.trainers import ops_at, suspend_ops
from torchrl_ext.loop.edits import Add, Call
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan
from torchrl_ext.ratio.ratio_hook import RatioHook
from torchrl_ext.ratio.scoring import scorer_of_trainer

_EPOCH_STAGES = "pre_epoch_log", "pre_epoch", "process_optim_batch", "post_epoch_log", "post_epoch"
# These exact classes return mean(r) as "mean_ratio", and mean(-log r) as "kl_approx".
_LOSSES_WITH_RATIO = ClipPPOLoss, IPPOLoss, MAPPOLoss
# Those two means nearly cancel, so a KL that is this close to the limit is measured again.
_ROUNDING = 1e-5


class TargetKLHook(RatioHook):
    """End a rollout's updates once the policy is too far from the one that collected it.

    PPO's clipping (Schulman et al., 2017) removes the incentive to move the policy far, but does
    not prevent it. So before each update this hook estimates, over the minibatch::

        KL(pi_old || pi) = mean((r - 1) - log r),    r = pi(a | s) / pi_old(a | s)

    Unlike the loss's ``kl_approx``, that is never negative (Schulman, 2020, "Approximating KL
    Divergence"). If it exceeds ``target_kl``, this update and the rollout's remaining ones are not
    made. No op runs for the remaining epochs, and the next rollout starts with a full pass.

    The estimate costs one more forward pass of the actor. With :class:`FastUpdateHook` and a
    ``ClipPPOLoss`` it is read from the update's own pass instead, if the minibatches have no
    padding and the advantages are not computed in the loss.

    It logs the rollout's last estimate as ``target_kl/kl``, its completed epochs as
    ``target_kl/epochs`` and its updates as ``target_kl/updates``. It refuses an off-policy loss,
    the Ray learner, and a stepper that accumulates gradients.

    Args:
        target_kl: The limit itself. Stable-Baselines3 stops at 1.5 times its setting. The attribute
            of this name may be changed during training.

    Examples:
        >>> TargetKLHook(0.02).register(trainer)
        >>> trainer.train()
    """

    # After the ratio check: a wrong ratio should be reported, and not just stop the updates.
    _priority = Priority.TARGET_KL
    _name = "target_kl"

    def __init__(self, target_kl: float) -> None:
        super().__init__()
        self.target_kl = target_kl
        self._suspended = ExitStack()
        self._new_rollout()

    @property
    def target_kl(self) -> float:
        """The limit on the estimate."""
        return self._target_kl

    @target_kl.setter
    def target_kl(self, value: float) -> None:
        self._target_kl = float(positive_ratio("target_kl", value))

    def _admit(self, facts: Facts) -> str:
        check_no_accumulation(facts)
        return super()._admit(facts)

    def _plan(self, hooks: Sequence[Hook], facts: Facts) -> Plan:
        return Plan(
            edits=[
                Add("pre_optim_steps", self._new_rollout),
                *self._minibatch_edits(facts),
                Add("post_epoch", partial(self._end_epoch, facts)),
                Add("post_optim_complete_log", self._end_rollout, first=True),
                Add("post_steps_log", self._log),
                Call(end=self._end_rollout),
            ]
        )

    def _new_rollout(self) -> None:
        self._kl: float | None = None
        self._epochs = self._updates = 0
        self._stopped = False

    def _see_minibatch(self, batch: TensorDictBase) -> None:
        if not self._is_within_by_preview(batch):
            self._measure(batch)
        self._updates += 1

    def _is_within_by_preview(self, batch: TensorDictBase) -> bool:
        """Whether the update's own forward pass, seen before its step, is within the limit.

        False if it is not, and also if that pass cannot be seen or has another ratio than ours.
        """
        trainer = self._trainer
        stepper, loss = trainer.optimization_stepper, trainer.loss_module
        if not isinstance(stepper, Previewer) or type(loss) not in _LOSSES_WITH_RATIO:
            return False
        has_other_ratio = loss.delay_actor or loss.max_importance_ratio is not None
        has_padding = real_rows(batch) is not None  # which the loss's means would count
        may_be_edited = ops_at(trainer, "process_optim_batch")[-1].owner is not self
        if has_other_ratio or has_padding or may_be_edited:
            return False
        return stepper.preview(trainer, batch, self._is_within)

    def _is_within(self, losses: TensorDictBase) -> bool:
        self._kl = (losses.get("mean_ratio") + losses.get("kl_approx")).item() - 1
        return self._kl < self._target_kl - _ROUNDING

    def _measure(self, batch: TensorDictBase) -> None:
        """Estimate the KL with a pass of the actor, and end the epoch if it is over the limit."""
        scorer = scorer_of_trainer(self._trainer)
        if missing := scorer.missing(batch):
            raise KeyError(
                f"the minibatch has no {missing[0]!r}, so the KL cannot be estimated. Build the "
                "actor with return_log_prob=True, and keep that key."
            )
        with same_random_state(scorer.policy):
            log_ratio = scorer.score(batch).log_ratio
        # An infinite log-ratio would give inf - inf.
        terms = (log_ratio.expm1() - log_ratio).where(~log_ratio.isinf(), math.inf)
        self._kl = terms.mean().item()
        if math.isnan(self._kl):
            raise ValueError(
                "a log-probability in the minibatch is NaN, so training stops before the update. "
                "Check the observations and the actor's weights."
            )
        if self._kl > self._target_kl:
            self._stopped = True
            raise StopIteration  # the trainer takes it for the end of a pass

    def _end_epoch(self, facts: Facts) -> None:
        if not self._stopped:
            self._epochs += 1
            return
        trainer = facts.trainer
        for op in facts.samples:
            _restart_sampler(op.owner)
        # Nothing leaves the trainer's loop over epochs, so the rest of them are made empty.
        self._suspended.callback(suspend_ops(trainer, *_EPOCH_STAGES))
        trainer.register_op("process_optim_batch", _no_minibatch)

    def _end_rollout(self, *results: object) -> None:
        self._suspended.close()

    def _log(self, batch: TensorDictBase | None) -> dict[str, float] | None:
        if self._kl is None:
            return None
        logs = {
            "target_kl/kl": self._kl,
            "target_kl/epochs": self._epochs,
            "target_kl/updates": self._updates,
        }
        self._new_rollout()
        return logs


def _no_minibatch(batch: TensorDictBase) -> None:
    raise StopIteration


def _restart_sampler(stock: ReplayBufferTrainer) -> None:
    """Start a new pass, or the next rollout's first epoch would be the rest of this one."""
    if isinstance(stock.replay_buffer.sampler, SamplerWithoutReplacement):
        restart_pass(stock.replay_buffer)
        if stock.iterate:
            stock.replay_buffer_iter = iter(stock.replay_buffer)
