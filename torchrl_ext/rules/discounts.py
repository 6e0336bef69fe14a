"""Rules on the discount and on n-step returns.

TorchRL takes a ``gamma`` in several places, and does not compare them. Here a set of discounts is
a dictionary from the name of each such place to its ``gamma``.
"""

import math
from collections.abc import Iterator

from torchrl.objectives.utils import ValueEstimators, default_value_kwargs

from torchrl_ext.loop.n_step import ONE_STEP_LOSSES, keys_read, n_steps_in, other_done_keys
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.parts import discount_of, discounts_by_class, discounts_of
from torchrl_ext.rules.rule import THROTTLE, Cause, rule

DEFAULT_GAMMA = default_value_kwargs(ValueEstimators.TD0)["gamma"]
_FLOAT32_ROUNDING = 1e-6  # estimators keep their gamma in float32
# The share of n-step returns that may end early. Each is still a true return, of fewer steps.
_MAX_SHARE_CUT_SHORT = 0.1


def _applied(loop: Forecast) -> dict[str, float]:
    """The discounts that go into the loss's value targets."""
    setup = loop.setup
    if loop.estimations:
        places = discounts_of({"the advantage estimator": setup.estimator or setup.loss_estimator})
    else:
        places = discounts_of({"the loss": setup.loss_estimator or setup.loss})
        if getattr(setup.loss, "default_value_estimator", None) is ValueEstimators.TD0:
            places.setdefault("the loss", DEFAULT_GAMMA)  # it builds that on its first call
    return places | discounts_by_class(loop.n_steps)


def _overruled(loop: Forecast) -> dict[str, float]:
    """The discount that the user gave an on-policy loss, in whose place another estimator runs."""
    gamma = discount_of(loop.setup.loss_estimator)
    # A loss may have built its default estimator by itself, so the default says nothing.
    if gamma is None or not loop.estimations or abs(gamma - DEFAULT_GAMMA) <= _FLOAT32_ROUNDING:
        return {}
    return {"the loss's value estimator": gamma}


def _must_agree(loop: Forecast) -> dict[str, float]:
    """An estimator that is passed to a hook is meant to replace the loss's, whatever its gamma."""
    return _applied(loop) | ({} if loop.setup.given_estimators else _overruled(loop))


def _conflict(discounts: dict[str, float]) -> Iterator[Cause]:
    gammas = discounts.values()
    if max(gammas, default=0) - min(gammas, default=0) > _FLOAT32_ROUNDING:
        yield Cause(
            " and ".join(f"{place} has gamma={gamma:.6g}" for place, gamma in discounts.items()),
            "Give one gamma to the trainer or its estimator, to loss.make_value_estimator("
            "gamma=...), and to any n-step or reward transform.",
        )


@rule("wrong discount", "wrong", "any", so="the agent plans for another horizon than you meant.")
def two_discounts(loop: Forecast) -> Iterator[Cause]:
    """The estimator, the loss and an n-step transform do not have the same ``gamma``, or the loss
    discounts n steps as one.
    """
    yield from _conflict(_must_agree(loop))
    if loop.n_steps and isinstance(loop.loss, ONE_STEP_LOSSES):
        yield Cause(
            f"{type(loop.loss).__name__} discounts an n-step return's next value by one step",
            "Remove the MultiStep or MultiStepTransform.",
        )


@rule(
    "wrong discount",
    "unusual",
    "any",
    so="one of them is not for the horizon that the agent plans for.",
)
def other_horizon(loop: Forecast) -> Iterator[Cause]:
    """A reward normaliser has another ``gamma``, or the loss has one that a hook's ``estimator``
    overrules.
    """
    is_reported_as_wrong = any(_conflict(_must_agree(loop)))
    if not is_reported_as_wrong:
        yield from _conflict(_applied(loop) | _overruled(loop) | loop.setup.reward_discounts)


@rule(
    "bootstraps past terminations",
    "wrong",
    "off-policy",
    so="a return that ends in one still bootstraps from the terminal state.",
    fixed_by_hook=True,
)
def past_terminations(loop: Forecast) -> Iterator[Cause]:
    """An n-step return that ends in a termination still bootstraps.

    The transform leaves its ``done_keys`` as they are on a window's first step, where the loss
    needs those of its last.
    """
    if loop.hook_stores:
        return
    flags = keys_read(loop.loss, "terminated")
    for n_step in loop.n_steps:
        if other_done_keys(n_step, flags) != list(n_step.done_keys):
            name = type(n_step).__name__
            yield Cause(f"{name} marks a termination on an episode's last row alone", THROTTLE)


def cut_short(n_steps: int, steps: int) -> Iterator[Cause]:
    """Yield a cause if a rollout of ``steps`` per environment is too short for ``n_steps``."""
    share = min((n_steps - 1) / steps, 1)
    if share > _MAX_SHARE_CUT_SHORT:
        enough = math.ceil((n_steps - 1) / _MAX_SHARE_CUT_SHORT)
        yield Cause(
            f"MultiStep(n_steps={n_steps}) cannot look past the end of a rollout, which has "
            f"{steps} step(s) of each environment and cuts {share:.0%} of the returns short",
            "Put a MultiStepTransform on the buffer instead, or collect at least "
            f"{enough} steps of each environment at a time.",
        )


@rule(
    "n-step returns cut short",
    "wrong",
    "off-policy",
    so="the loss learns from shorter returns than you asked for.",
    spoils="value targets",
)
def short_rollouts(loop: Forecast) -> Iterator[Cause]:
    """Rollouts are so short that ``MultiStep`` ends more than a tenth of its returns early."""
    if loop.facts.rows is None:  # the collector yields whole trajectories
        return
    for n_step in n_steps_in(loop.postproc):
        yield from cut_short(n_step.n_steps, math.ceil(loop.facts.rows / loop.envs))
