"""``check_log_probs`` and its report: is the likelihood ratio 1 before the first update?"""

import math
from dataclasses import dataclass

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from torchrl_ext.common.devices import accelerator_of, moved
from torchrl_ext.common.restore_state import same_random_state
from torchrl_ext.common.rollouts import count_rows
from torchrl_ext.ratio.causes import Diagnosis, History, Mismatch, find_cause
from torchrl_ext.ratio.rounding import NEGLIGIBLE, tolerance
from torchrl_ext.ratio.scoring import Scorer, scorer_of_policy, tensors_at
from torchrl_ext.rules.policy_faults import RATIO_FAULTS


@dataclass(frozen=True)
class LogProbReport:
    """What a check found. It is true if ``ok``, and prints as a message.

    Attributes:
        ok: Whether the ratio is 1, to within rounding, for the actions that were taken.
        max_error: The largest ``abs(ratio - 1)``. NaN if there is no ratio.
        share: The share of rows at fault, from 0 to 1.
        cause: Its name, ``"unknown"``, or None if ``ok``.
        evidence: What points to that cause.
        fix: What to do about it.
    """

    ok: bool
    max_error: float
    share: float = 0.0
    cause: str | None = None
    evidence: str = ""
    fix: str = ""

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        size = f"the ratio is up to {self.max_error:.2g} from 1"
        if self.ok:
            return f"The stored log-probabilities are the policy's: {size}."
        how_wrong = "" if math.isnan(self.max_error) else f" ({size})"
        return (
            f"Before any update, {100 * self.share:.3g}% of rows have a wrong likelihood ratio"
            f"{how_wrong}. Likely cause: {self.cause}. Evidence: {self.evidence}. Fix: {self.fix}"
        )


def check_log_probs(policy: TensorDictModuleBase, rollout: TensorDictBase) -> LogProbReport:
    """Check that a rollout's stored log-probabilities are those that ``policy`` gives its actions.

    PPO (Schulman et al., 2017, "Proximal Policy Optimization Algorithms") maximises::

        mean(min(r * A, clip(r, 1 - eps, 1 + eps) * A)),    r = pi(a | s) / pi_old(a | s)

    ``A`` is the advantage. The ratio ``r`` corrects for the actions having been drawn by the
    behaviour policy ``pi_old``, whose log-probabilities the collector stores. Until the first
    update the two policies are the same, so ``r`` must be 1 on every row. If it is not, PPO weighs
    and clips the wrong rows, and raises no error.

    The policy runs as in a TorchRL loss: in recurrent mode, and in the training or evaluation mode
    that it is in. The rollout, the policy and the random state are left as they were.

    Rounding is not a mismatch. An error below 0.001 always passes. Above that, the check nudges the
    weights at the precision in use to measure what rounding can do, so autocast, TF32 and narrow
    Gaussians pass too. A ``TanhNormal`` action near its bound may be off by 0.005 more. In half
    precision it may be off by any amount, unless a quarter of the rows lie on a bound.

    Args:
        policy: A probabilistic actor, or a ``TensorDictSequential`` that holds one.
        rollout: Data that it has collected, with no update since, of any batch shape. Padding is
            left out.

    Returns:
        A report, which is true if ``ok`` and prints as a message. ``max_error`` is the largest
        ``abs(r - 1)``, and ``share`` the share of rows at fault. On a mismatch it also names the
        ``cause``, with its ``evidence`` and a ``fix``.

    Examples:
        >>> report = check_log_probs(actor, next(iter(collector)))
        >>> assert report.ok, report
    """
    if not isinstance(rollout, TensorDictBase):
        raise TypeError(f"rollout must be a TensorDict, got {type(rollout).__name__}.")
    scorer = scorer_of_policy(policy)
    return check_batch(scorer, moved(rollout, accelerator_of(policy)), History(policy))


def check_batch(scorer: Scorer, data: TensorDictBase, history: History) -> LogProbReport:
    """Return the report on ``data``, of any batch shape, on the policy's device.

    The more that ``history`` knows of the collection, the more causes can be told apart.
    """
    data = data if data.batch_dims else data.unsqueeze(0)
    if not data.batch_size.numel() or not count_rows(data):  # an empty TensorDict counts as one
        raise ValueError("the rollout has no rows to check. Pass one that holds transitions.")
    if missing := scorer.missing(data):
        return _failed(math.nan, 1.0, ("missing log-probability", f"there is no {missing[0]!r}"))
    with same_random_state(scorer.policy):
        score = scorer.score(data)
        error = score.log_ratio.expm1().abs().max().item()
        # These two faults leave the ratio at 1.
        if history.rollout is not None and (rows := history.rollout.overwritten(data)).any():
            evidence = "those rows were collected with other actions, which earned their rewards"
            return _failed(error, _share(rows), ("overwritten actions", evidence))
        if any(stored.requires_grad for stored in tensors_at(data, scorer.log_prob_keys)):
            evidence = "the stored log-probability has requires_grad=True"
            return _failed(error, 1.0, ("gradient in the log-probability", evidence))
        if error <= NEGLIGIBLE:  # the usual case, which saves measuring the tolerance
            return LogProbReport(True, error)
        case = Mismatch(scorer, data, score, tolerance(scorer, data, score), history)
        if not case.wrong_rows.any():
            return LogProbReport(True, error)
        return _failed(error, _share(case.wrong_rows), find_cause(case))


def _share(mask: Tensor) -> float:
    return int(mask.sum()) / len(mask)


def _failed(error: float, share: float, diagnosis: Diagnosis) -> LogProbReport:
    cause, evidence = diagnosis
    return LogProbReport(False, error, share, cause, evidence, RATIO_FAULTS[cause].fix)
