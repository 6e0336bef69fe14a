"""``LogProbCheckHook``: gives a trainer's rollouts and minibatches to a ``RatioWatch``."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from tensordict import TensorDictBase
from torchrl import logger

from torchrl_ext.attach.hook import Hook
from torchrl_ext.attach.priority import Priority
from torchrl_ext.common.findings import warn
from torchrl_ext.loop.edits import Add, Call
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan
from torchrl_ext.ratio.log_probs import LogProbReport
from torchrl_ext.ratio.ratio_hook import RatioHook
from torchrl_ext.ratio.ratio_watch import RatioWatch, is_lag_expected


class LogProbCheckHook(RatioHook):
    """Check that the likelihood ratio is 1 on the first minibatch of every rollout.

    PPO (Schulman et al., 2017) maximises ``min(r * A, clip(r, 1 - eps, 1 + eps) * A)``, where ``r``
    is an action's probability now over that under the policy which collected it. So ``r`` must
    start at 1. :func:`check_log_probs` describes the report, and what passes as rounding.

    The hook looks after every other op has run, with the loss's weights, keys and modes. It does
    not see what a loss does inside its own ``forward``. If the loss is no TorchRL ``LossModule``,
    it checks its ``actor_network``, or else the collector's policy, and leaves recurrent mode as
    it is. It also keeps a fingerprint of each row as it was collected, from at most 256 numbers of
    each tensor, and so finds overwritten actions, changed observations, stale rows and lag.

    It logs ``log_prob_check/max_error`` and ``log_prob_check/share``. Lag is expected with an
    asynchronous collector or ``VTrace``, and is then only logged, as ``log_prob_check/lag``.

    It changes no data, weights or statistics. It puts the global random state back after it has
    run the policy, so a collector that runs in a thread meanwhile may draw some numbers twice.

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
        self._is_first_minibatch = False
        self._causes_told: set[str | None] = set()
        self._logs: dict[str, float] = {}

    def _plan(self, hooks: Sequence[Hook], facts: Facts) -> Plan:
        return Plan(
            edits=[
                Call(partial(self._start, facts)),
                Add("batch_process", self._see_rollout, first=True),
                Add("pre_optim_steps", self._new_rollout),
                *self._minibatch_edits(facts),
                Add("post_steps_log", self._log),
            ]
        )

    def _start(self, facts: Facts) -> None:
        self._watch = RatioWatch(facts.loss, facts.collector, is_lag_expected(facts))

    def _see_rollout(self, rollout: TensorDictBase) -> None:
        self._follow_trainer()
        self._watch.see_rollout(rollout)

    def _follow_trainer(self) -> None:
        """A user's op may give the trainer another loss or stepper while it runs."""
        self._watch.loss = self._trainer.loss_module
        self._watch.stepper = self._trainer.optimization_stepper

    def _new_rollout(self) -> None:
        self._is_first_minibatch = True

    def _see_minibatch(self, batch: TensorDictBase) -> None:
        if not self._is_first_minibatch:
            return
        self._is_first_minibatch = False
        self._follow_trainer()
        self.report = report = self._watch.check(batch)
        self._logs = {
            "log_prob_check/max_error": report.max_error,
            "log_prob_check/share": report.share,
        }
        if self._watch.lag_expected:
            self._logs["log_prob_check/lag"] = report.max_error if report.cause == "lag" else 0.0
        if not report.ok:
            self._tell(report)

    def _tell(self, report: LogProbReport) -> None:
        expected = self._watch.expects(report)
        if self._on_mismatch == "raise" and not expected:
            raise RuntimeError(str(report))
        if report.cause in self._causes_told:
            return
        self._causes_told.add(report.cause)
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
