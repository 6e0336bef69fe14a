"""Rules on the target network: something updates it, at a pace that keeps up with training."""

import math
from collections.abc import Iterator

from torchrl.objectives import SoftUpdate
from torchrl.trainers.algorithms import TdMpc2Trainer

from torchrl_ext.common.origins import overridden
from torchrl_ext.loop.recognise import is_built_in
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.rule import Cause, Register, rule

LONGEST_INTERVAL = 10_000  # updates; the longest in common use, for Atari
_LONGEST_POLICY_DELAY = 2.5  # updates; a soft update that comes more seldom has a hard one's pace
_HARMLESS_LAG = 500  # updates; a little more than that of TD3's usual settings
_FEWEST_LAGS_IN_A_RUN = 3  # after so many, the target has made 95% of its way
_LARGEST_SOFT_TAU = 0.5  # a larger step is most of a copy, and may come as seldom as one
_SMALLEST_TAU = 1e-12  # so that a tau of 0 gives a finite lag


@rule("target never updated", "wrong", "any", so="the loss bootstraps from the first weights.")
def never_updated(loop: Forecast) -> Iterator[Cause]:
    """A TorchRL loss has a target network, and nothing moves it."""
    setup, stepper = loop.setup, loop.facts.stepper
    # TD-MPC2's stepper moves the target itself, and a user's loss or stepper may.
    user_steps = stepper is not None and overridden(stepper, "step")
    if isinstance(loop.trainer, TdMpc2Trainer) or user_steps or not is_built_in(setup.loss):
        return
    if any(updater.loss_module is setup.loss for updater in loop.target.updaters):
        return
    networks = {pair.target: pair.network for pair in setup.pairs if pair.lags}
    if networks and not setup.user_can_reach(networks):
        yield Cause(
            f"no op steps an updater of {next(iter(networks.values()))}",
            "Give the trainer target_net_updater=SoftUpdate(loss, tau=...), built on this same "
            "loss, or register TargetNetUpdaterHook(updater) at 'post_optim'.",
        )


@rule(
    "unused target updater",
    "wrong",
    "any",
    so="it has no effect.",
    fixed_by_hook=True,
    spoils="target networks",
)
def unused_updater(loop: Forecast) -> Iterator[Cause]:
    """``trainer.target_net_updater`` was assigned after the trainer was built."""
    stepped = loop.target.updaters
    user_may = loop.user_code("post_optim", "post_epoch", "post_steps")
    if stepped and loop.trainer.target_net_updater not in (None, *stepped) and not user_may:
        evidence = "the trainer's ops step another updater than trainer.target_net_updater"
        yield Cause(evidence, Register("TargetSyncHook", "every=..., unit=..."))


def too_slow(tau: float, interval: float, updates: float) -> str | None:
    """Describe a soft update that has a hard one's interval, or a tau too small for any run.

    A soft update makes the target a moving average of the network, which lags by about
    ``interval / tau`` updates. A tiny tau on every update is a known choice, and is allowed more.

    Args:
        tau: The share of the way that the target moves in one step.
        interval: The updates from one step to the next.
        updates: The updates of the whole run, or infinity.

    Returns:
        The evidence, as a clause, or None if the target keeps up.
    """
    lag = interval / max(tau, _SMALLEST_TAU)
    if interval > _LONGEST_POLICY_DELAY:
        limit = min(max(_HARMLESS_LAG, updates / _FEWEST_LAGS_IN_A_RUN), LONGEST_INTERVAL)
    else:
        limit = max(updates, LONGEST_INTERVAL)
    if tau > _LARGEST_SOFT_TAU or lag <= limit:
        return None
    return (
        f"a soft update with tau = {tau:.3g} comes every {interval:,.5g} updates, which makes a "
        f"lag of {lag:,.0f} updates"
    )


@rule("target too slow", "wrong", "any", so="values spread backwards far too slowly.")
def slow(loop: Forecast) -> Iterator[Cause]:
    """A ``SoftUpdate`` steps at a hard update's interval, or with a tiny ``tau``. The limit depends
    on the length of the run.
    """
    interval = loop.target.interval.updates
    soft = [updater for updater in loop.target.updaters if isinstance(updater, SoftUpdate)]
    if not (soft and interval):
        return
    # Where the rate is not fixed, the run is taken to be endless, which allows the longest lag.
    transitions = loop.trainer.total_frames / loop.trainer.frame_skip
    updates = float(loop.rate) * transitions if loop.rate else math.inf
    if evidence := too_slow(1 - soft[0].eps, float(interval), updates):
        yield Cause(
            evidence, "Step a SoftUpdate after every update. At a long interval, use a HardUpdate."
        )


@rule(
    "targets move too often",
    "unusual",
    "off-policy",
    so="they follow faster than their tau or interval suggests.",
    spoils="target networks",
)
def hurried(loop: Forecast) -> Iterator[Cause]:
    """TD3's targets step after every update of the critic, where the paper waits for the actor's.
    ``TargetSyncHook`` sets the interval.

    The same goes for a stepper that accumulates gradients.
    """
    facts = loop.facts
    delay = getattr(facts.stepper, "policy_update_delay", 1) * facts.accumulation
    if delay > 1 and "post_optim" in loop.target.stages and loop.pacing.interval is None:
        what = "the weights change" if facts.accumulation > 1 else "the actor is updated"
        yield Cause(
            f"the targets step on every call of the stepper, but {what} on one in {delay}",
            Register("TargetSyncHook", f"every={delay}, unit='updates'"),
        )
