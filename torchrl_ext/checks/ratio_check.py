"""The hook that checks the ratio on each rollout's first minibatch."""

from __future__ import annotations

import warnings
from typing import Literal

from tensordict import TensorDictBase
from torchrl import logger
from torchrl.trainers import Trainer

from torchrl_ext import _host
from torchrl_ext.checks import suspects
from torchrl_ext.checks.base import RatioHook
from torchrl_ext.checks.causes import History
from torchrl_ext.checks.collected import Collected
from torchrl_ext.checks.lag import collects_asynchronously, uses_vtrace
from torchrl_ext.checks.log_probs import LogProbReport, check
from torchrl_ext.checks.scoring import scorer_of_trainer


class LogProbCheckHook(RatioHook):
    """Check that the likelihood ratio is 1 on the first minibatch of every rollout.

    It sees the minibatch as the loss does, and compares it with the rollout as collected. Lag is
    expected with an asynchronous collector or ``VTrace``, and is then only logged.

    Args:
        on_mismatch: ``"raise"`` a ``RuntimeError`` before the update, or ``"warn"`` once for each
            cause.

    Attributes:
        report: The latest result, as :func:`check_log_probs` gives it. None before the first.

    Examples:
        >>> LogProbCheckHook().register(trainer)
        >>> trainer.train()
    """

    _rank = 1

    def __init__(self, on_mismatch: Literal["raise", "warn"] = "raise") -> None:
        if on_mismatch not in ("raise", "warn"):
            raise ValueError(f"on_mismatch must be 'raise' or 'warn', got {on_mismatch!r}.")
        super().__init__()
        self.report: LogProbReport | None = None
        self._on_mismatch = on_mismatch
        self._history = History(None)
        self._latest: Collected | None = None
        self._due = False
        self._told: set[str | None] = set()
        self._logs: dict[str, float] = {}

    def register(self, trainer: Trainer, name: str = "log_prob_check") -> None:
        """Add the hook to ``trainer``.

        Args:
            trainer: A trainer whose loss or collector has a probabilistic actor.
            name: Its name in checkpoints.
        """
        self._register(trainer, name)
        _host.insert_op(trainer, "batch_process", 0, self._collected)
        trainer.register_op("pre_optim_steps", self._new_rollout)
        trainer.register_op("post_steps_log", self._log)

    def _collected(self, batch: TensorDictBase) -> None:
        history = self._history
        self._latest = Collected(scorer_of_trainer(self._trainer), batch, self._latest)
        history.rollout = self._latest
        policy = getattr(self._trainer.collector, "policy", None)
        history.in_training_mode = {
            "dropout": bool(suspects.active_dropout(policy)),
            "BatchNorm": bool(suspects.batch_statistics(policy)),
        }

    def _new_rollout(self) -> None:
        self._due = True

    def _minibatch(self, batch: TensorDictBase) -> None:
        if not self._due:
            return
        self._due = False
        trainer, history = self._trainer, self._history
        history.acting_policy = getattr(trainer.collector, "policy", None)
        history.lag_expected = collects_asynchronously(trainer) or uses_vtrace(trainer)
        self.report = report = check(scorer_of_trainer(trainer), batch, history)
        if history.rollout is not None:
            history.rollout.release()
        history.rollout, history.has_passed = None, history.has_passed or report.ok
        self._logs = {"max_error": report.max_error, "share": report.share}
        if history.lag_expected:
            self._logs["lag"] = report.max_error if report.cause == "lag" else 0.0
        if not report.ok:
            self._tell(report, expected=history.lag_expected and report.cause == "lag")

    def _tell(self, report: LogProbReport, expected: bool) -> None:
        if self._on_mismatch == "raise" and not expected:
            raise RuntimeError(str(report))
        if report.cause in self._told:
            return
        self._told.add(report.cause)
        if expected:
            logger.info(
                f"The ratio starts up to {report.max_error:.2g} from 1 through lag, which is "
                "expected here. It is logged as log_prob_check/lag."
            )
        else:
            warnings.warn(str(report), stacklevel=1)

    def _log(self, batch: TensorDictBase | None) -> dict[str, float]:
        logs, self._logs = self._logs, {}
        return {f"log_prob_check/{name}": value for name, value in logs.items()}
