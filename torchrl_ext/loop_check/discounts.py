"""Compare the discount that value targets apply with each gamma that the user has set.

Both ways of finding that discount end here: the fit of stored targets (``experiments/returns.py``),
and the probe of a loss that builds its own (``experiments/bootstrap.py``).
"""

import math

import torch
from tensordict import TensorDictBase

from torchrl_ext.loop_check.notes import note
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.stages import VALUE_TARGETS, Findings
from torchrl_ext.rules.discounts import DEFAULT_GAMMA, two_discounts
from torchrl_ext.rules.parts import discounts_of

DISCOUNT = VALUE_TARGETS.fault_of(
    two_discounts,
    meaning="The value targets apply another discount than a gamma that you have set.",
    fix="Give one gamma to the trainer or its estimator, to loss.make_value_estimator(gamma=...), "
    "and to any n-step or reward transform. A target that spans n steps needs gamma ** n.",
)

_LOSS_ESTIMATOR = "the loss's value estimator"
_NEARLY_ONE = 0.998  # the powers of a larger gamma lie too close to tell one from a scale


@note("rollout", keep=1)
def gammas(record: Record, rollout: TensorDictBase | None = None) -> dict[str, float]:
    """Return each gamma that the user has set, by a description of its owner."""
    owners = {
        "the advantage estimator": record.settings.estimator,
        _LOSS_ESTIMATOR: record.loss_estimator,
        "the loss": record.loss,
    }
    found = discounts_of(owners)
    # Beside another estimator, a loss may have built its default one by itself.
    is_default = math.isclose(found.get(_LOSS_ESTIMATOR, 0), DEFAULT_GAMMA, abs_tol=1e-6)
    if is_default and record.settings.estimator:
        del found[_LOSS_ESTIMATOR]
    return found


def compare_discounts(record: Record, applied: list[float], steps: int = 1) -> Findings:
    """Yield a finding for each gamma that the targets do not apply.

    Args:
        record: The run's.
        applied: Factors by which a target moves with something of the next state. One of them
            should be the discount. The first is reported, and may include a scale of the values.
        steps: The steps that a row spans, and so the power of gamma to expect.
    """
    now = gammas(record)
    at_first = next(iter(record.notes(gammas)), now)
    if not at_first.items() <= now.items():  # the user anneals it
        return
    span = f" to n-step rows that span {steps} steps" if steps > 1 else ""
    for owner, gamma in (at_first | record.reward_discounts).items():
        # A factor that is a higher power of gamma is no scale, so the other factors do not count.
        powers = gamma ** torch.arange(steps + 1, steps + 10, dtype=torch.float64)
        is_a_power = gamma < _NEARLY_ONE and (powers - applied[0]).abs().min() < 1e-4
        candidates = applied[:1] if is_a_power else applied
        if not any(math.isclose(factor, gamma**steps, abs_tol=1e-3) for factor in candidates):
            yield DISCOUNT(
                f"the targets apply a discount of {applied[0]:.4g}{span}, and {owner} has "
                f"gamma={gamma:.6g}"
            )
