"""The hook that ends a rollout's updates when the policy has moved too far."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from torchrl.data import SamplerWithoutReplacement
from torchrl.trainers import Trainer

from torchrl_ext import _host
from torchrl_ext.arguments import positive_ratio
from torchrl_ext.checks.base import RatioHook
from torchrl_ext.checks.scoring import scorer_of_trainer
from torchrl_ext.hook import check_no_accumulation
from torchrl_ext.replay import replay_ops
from torchrl_ext.untouched import same_random_state

_EPOCH_STAGES = (
    "pre_epoch_log",
    "pre_epoch",
    "process_optim_batch",
    "post_epoch_log",
    "post_epoch",
)


class TargetKLHook(RatioHook):
    """End a rollout's updates once the policy is too far from the one that collected it.

    Before each update it takes ``mean((r - 1) - log r)`` over the minibatch, where ``r`` is the
    likelihood ratio. If that exceeds ``target_kl``, this update and the rollout's remaining ones
    are not made, and no op runs for the remaining epochs.

    Args:
        target_kl: The limit itself. Stable-Baselines3 stops at 1.5 times its setting. The attribute
            of this name may be changed during training.

    Examples:
        >>> TargetKLHook(0.02).register(trainer)
        >>> trainer.train()
    """

    _rank = 2  # a wrong ratio should be reported, and not just stop the updates

    def __init__(self, target_kl: float) -> None:
        super().__init__()
        self.target_kl = target_kl
        self._resume: Callable[[], None] | None = None
        self._new_rollout()

    @property
    def target_kl(self) -> float:
        return self._target_kl

    @target_kl.setter
    def target_kl(self, value: float) -> None:
        self._target_kl = float(positive_ratio("target_kl", value))

    def register(self, trainer: Trainer, name: str = "target_kl") -> None:
        """Add the hook to ``trainer``.

        Args:
            trainer: A trainer whose loss or collector has a probabilistic actor.
            name: Its name in checkpoints.
        """
        check_no_accumulation(trainer)
        self._register(trainer, name)
        trainer.register_op("pre_optim_steps", self._new_rollout)
        trainer.register_op("post_epoch", self._end_epoch)
        _host.insert_op(trainer, "post_optim_complete_log", 0, self._end_rollout)
        trainer.register_op("post_steps_log", self._log)
        trainer.register_op("shutdown", self._end_rollout)

    def _new_rollout(self) -> None:
        self._kl: float | None = None
        self._epochs = self._updates = 0
        self._stopped = False

    def _minibatch(self, batch: TensorDictBase) -> None:
        scorer = scorer_of_trainer(self._trainer)
        if missing := scorer.missing(batch):
            raise KeyError(
                f"the minibatch has no {missing[0]!r}, so the KL cannot be estimated. Build the "
                "actor with return_log_prob=True, and keep that key."
            )
        with same_random_state(scorer.policy):
            log_ratio = scorer.score(batch).log_ratio
        if log_ratio.isnan().any():
            raise ValueError(
                "a log-probability in the minibatch is NaN, so training stops before the update. "
                "Check the observations and the actor's weights."
            )
        # An infinite log-ratio would give inf - inf.
        self._kl = (log_ratio.expm1() - log_ratio).nan_to_num(math.inf, math.inf).mean().item()
        if self._kl > self._target_kl:
            self._stopped = True
            raise StopIteration
        self._updates += 1

    def _end_epoch(self) -> None:
        if not self._stopped:
            self._epochs += 1
            return
        trainer = self._trainer
        for op in replay_ops(trainer, "sample", "process_optim_batch"):
            _restart(op.owner)
        # Nothing leaves the trainer's loop over epochs, so the rest of them are made empty.
        self._resume = _host.suspend_ops(trainer, *_EPOCH_STAGES)
        trainer.register_op("process_optim_batch", _no_minibatch)

    def _end_rollout(self, *results: Any) -> None:
        if self._resume is not None:
            self._resume()
        self._resume = None

    def _log(self, batch: TensorDictBase | None) -> dict[str, float] | None:
        if self._kl is None:
            return None
        logs = {"kl": self._kl, "epochs": self._epochs, "updates": self._updates}
        self._new_rollout()
        return {f"target_kl/{name}": value for name, value in logs.items()}


def _no_minibatch(batch: TensorDictBase) -> None:
    raise StopIteration


def _restart(stock: Any) -> None:
    """Or the next rollout's first epoch would be the rest of this pass."""
    if isinstance(stock.replay_buffer.sampler, SamplerWithoutReplacement):
        _host.restart_pass(stock.replay_buffer)
        if stock.iterate:
            stock.replay_buffer_iter = iter(stock.replay_buffer)
