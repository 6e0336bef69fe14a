"""The hook that checks the ratio on each rollout's first minibatch."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from tensordict import TensorDictBase
from torchrl import logger

from torchrl_ext.common.findings import warn
from torchrl_ext.loop.edits import Add, Call
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.hook import Hook
from torchrl_ext.loop.plans import Plan
from torchrl_ext.loop.priority import Priority
from torchrl_ext.ratio.log_probs import LogProbReport
from torchrl_ext.ratio.ratio_hook import RatioHook
from torchrl_ext.ratio.ratio_watch import RatioWatch, is_lag_expected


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

    _priority = Priority.LOG_PROB_CHECK
    _name = "log_prob_check"

    def __init__(self, on_mismatch: Literal["raise", "warn"] = "raise") -> None:
        if on_mismatch not in ("raise", "warn"):
            raise ValueError(f"on_mismatch must be 'raise' or 'warn', got {on_mismatch!r}.")
        super().__init__()
        self.report: LogProbReport | None = None
        self._on_mismatch = on_mismatch
        self._due = False
        self._told: set[str | None] = set()
        self._logs: dict[str, float] = {}

    def _plan(self, family: Sequence[Hook], facts: Facts) -> Plan:
        return Plan(
            edits=[
                Call(partial(self._start, facts)),
                Add("batch_process", self._collected, first=True),
                Add("pre_optim_steps", self._new_rollout),
                *self._looking(facts),
                Add("post_steps_log", self._log),
            ]
        )

    def _start(self, facts: Facts) -> None:
        self._watch = RatioWatch(facts.loss, facts.collector, is_lag_expected(facts), facts.stepper)

    def _collected(self, batch: TensorDictBase) -> None:
        self._follow_trainer()
        self._watch.see_rollout(batch)

    def _follow_trainer(self) -> None:
        """A user's op may give the trainer another loss or stepper while it runs."""
        self._watch.loss = self._trainer.loss_module
        self._watch.stepper = self._trainer.optimization_stepper

    def _new_rollout(self) -> None:
        self._due = True

    def _minibatch(self, batch: TensorDictBase) -> None:
        if not self._due:
            return
        self._due = False
        self._follow_trainer()
        self.report = report = self._watch.check(batch)
        self._logs = {
            "log_prob_check/max_error": report.max_error,
            "log_prob_check/share": report.share,
        }
        if self._watch.lag_expected:
            self._logs["log_prob_check/lag"] = report.max_error if report.cause == "lag" else 0.0
        if not report.ok:
            self._tell(report, expected=self._watch.expects(report))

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
            warn(str(report))

    def _log(self, batch: TensorDictBase | None) -> dict[str, float]:
        logs, self._logs = self._logs, {}
        return logs
