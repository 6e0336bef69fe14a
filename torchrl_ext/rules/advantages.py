"""Rules on how advantages are estimated: on which rows, how often, and with which critic."""

from collections.abc import Iterator

from torch import nn
from torchrl.envs.transforms import NextStateReconstructor
from torchrl.objectives.value import TD0Estimator
from torchrl.trainers import RewardNormalizer

from torchrl_ext.common.networks import modules_of_kind
from torchrl_ext.common.tensors import addresses
from torchrl_ext.loop.estimators import EstimatorSource, loss_key
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.rule import EPOCH_HOOK, Cause, rule


def _finds_leftover(loop: Forecast, source: EstimatorSource) -> bool:
    """Whether the loss finds an advantage from the policy or the environment, and uses that."""
    written = getattr(loop.facts.policy, "out_keys", [])
    observed = getattr(loop.env, "observation_keys", [])
    return source.from_loss and source.keys.advantage in [*written, *observed]


@rule(
    "leftover advantage",
    "wrong",
    "on-policy",
    so="the loss never runs its estimator.",
    fixed_by_hook=True,
)
def leftover(loop: Forecast) -> Iterator[Cause]:
    """The rollout already holds an advantage, which turns the loss's estimator off."""
    for estimation in loop.unhooked_estimations:
        source = estimation.source
        if _finds_leftover(loop, source):
            yield Cause(f"the rollout already holds {source.keys.advantage!r}", EPOCH_HOOK)


def _on_shuffled_rows(loop: Forecast, *, certainly: bool) -> Iterator[Cause]:
    """Yield a cause for each estimator that sums over time, and is given shuffled single steps.

    The loss runs its estimator only if it finds no advantage, which a user's op may have written.
    ``certainly`` selects the causes that have no such op, or else those that have one.
    """
    if not loop.minibatches.shuffle_steps:
        return
    for estimation in loop.unhooked_estimations:
        source = estimation.source
        looks_one_step_ahead = isinstance(source.estimator, TD0Estimator)
        if estimation.per != "minibatch" or looks_one_step_ahead or _finds_leftover(loop, source):
            continue
        writers = loop.user_op_names("batch_process", "pre_epoch") if source.from_loss else []
        if certainly == (not writers):
            yield _shuffled_cause(loop, source, writers)


def _shuffled_cause(loop: Forecast, source: EstimatorSource, writers: list[str]) -> Cause:
    evidence = f"{type(source.estimator).__name__} runs on minibatches of single steps"
    if writers:
        evidence += f", unless {' or '.join(writers)} writes the advantage first"
    if loop.has_value_hook and source.from_loss:
        key = source.keys.advantage
        return Cause(
            f"the loss reads {key!r}, which no value hook writes, and its {evidence}",
            "Make the names agree with set_keys(advantage=...).",
        )
    return Cause(evidence, EPOCH_HOOK)


_UNRELATED = "each advantage sums the rewards of unrelated transitions."


@rule("advantages on shuffled rows", "wrong", "on-policy", so=_UNRELATED, fixed_by_hook=True)
def shuffled(loop: Forecast) -> Iterator[Cause]:
    """An estimator that sums over time runs on shuffled single steps."""
    return _on_shuffled_rows(loop, certainly=True)


@rule("advantages on shuffled rows", "unusual", "on-policy", so=_UNRELATED, fixed_by_hook=True)
def perhaps_shuffled(loop: Forecast) -> Iterator[Cause]:
    """The loss's estimator would run on shuffled steps, unless an op of yours writes the advantage
    first.

    If no op does write it, a value hook stops the run at the first minibatch.
    """
    return _on_shuffled_rows(loop, certainly=False)


@rule(
    "discarded gamma and lmbda",
    "wrong",
    "on-policy",
    so="any that you gave the trainer have no effect.",
    spoils="value targets",
)
def discarded_rates(loop: Forecast) -> Iterator[Cause]:
    """``add_gae=False`` has discarded the trainer's ``gamma`` and ``lmbda``, and the loss was given
    none.
    """
    for estimation in loop.estimations:
        if estimation.source.guessed:
            estimator = estimation.source.estimator
            yield Cause(
                f"{type(loop.trainer).__name__} has no estimator for the loss, whose default one "
                f"has gamma={float(estimator.gamma):.4g} and lmbda={float(estimator.lmbda):.4g}",
                "Leave add_gae=True, or choose the two with loss.make_value_estimator(gamma=..., "
                "lmbda=...).",
            )


@rule(
    "value clipping without an anchor",
    "wrong",
    "on-policy",
    so="clipping seldom acts.",
    fixed_by_hook=True,
)
def moving_anchor(loop: Forecast) -> Iterator[Cause]:
    """Each estimate overwrites the values that clipping measures from."""
    clips = getattr(loop.loss, "clip_value", None) is not None
    if clips and any(loop.calls(estimation.per) != 1 for estimation in loop.unhooked_estimations):
        yield Cause("each estimate overwrites the values that clipping measures from", EPOCH_HOOK)


def _rerun_by_hooks(loop: Forecast) -> list[object]:
    """The estimators that a value hook runs more than once on each rollout."""
    return [found.source.estimator for found in loop.value.estimations if found.per != "rollout"]


_GIVE_THE_CRITIC = "Give it the critic, without skip_existing, or use RolloutValueHook."


@rule(
    "values never refreshed",
    "wrong",
    "on-policy",
    so="every estimate repeats the first.",
    spoils="value targets",
)
def stored_values(loop: Forecast) -> Iterator[Cause]:
    """An epoch or in-loss hook has an estimator with ``value_network=None``."""
    if loop.facts.user_ops("pre_epoch", "process_optim_batch"):  # they may write new values
        return
    if any(getattr(found, "value_network", True) is None for found in _rerun_by_hooks(loop)):
        yield Cause("the estimator has value_network=None", _GIVE_THE_CRITIC)


@rule(
    "values never refreshed",
    "unusual",
    "on-policy",
    so="every estimate repeats the first if the rollout holds values.",
    spoils="value targets",
)
def skipped_values(loop: Forecast) -> Iterator[Cause]:
    """An epoch or in-loss hook has an estimator with ``skip_existing=True``."""
    if any(getattr(found, "skip_existing", None) for found in _rerun_by_hooks(loop)):
        yield Cause("the estimator has skip_existing=True", _GIVE_THE_CRITIC)


def _never_learns(loop: Forecast, critic: nn.Module | None) -> bool:
    """Whether ``critic`` is apart from the loss's, and out of reach of all that could train it."""
    trained = getattr(loop.loss, "critic_network", None)
    if trained is None or critic in (None, trained):
        return False
    params = list(critic.parameters())
    is_trained = addresses(params) & addresses([*trained.parameters(), *loop.setup.groups])
    return bool(params) and not is_trained and not loop.setup.user_can_reach(params)


@rule(
    "estimator has a stale critic",
    "wrong",
    "on-policy",
    so="advantages come from a critic that never learns.",
)
def stale_critic(loop: Forecast) -> Iterator[Cause]:
    """The estimator's critic is a copy that nothing trains."""
    key = loss_key(loop.loss, "advantage")
    critics = [found.source.critic for found in loop.estimations if found.source.writes(key)]
    if any(_never_learns(loop, critic) for critic in critics):
        yield Cause(
            "the estimator's value_network shares no parameters with the loss's critic, and "
            "nothing trains it",
            "Give the estimator the loss's critic_network.",
        )


@rule("rewards normalised too late", "wrong", "on-policy", so="it does not affect them.")
def late_rewards(loop: Forecast) -> Iterator[Cause]:
    """``RewardNormalizer`` acts on minibatches, after the advantages are computed."""
    ops = loop.facts.at("process_optim_batch")
    estimates_earlier = any(estimation.per != "minibatch" for estimation in loop.estimations)
    if estimates_earlier and any(isinstance(op.owner, RewardNormalizer) for op in ops):
        yield Cause(
            "RewardNormalizer rescales minibatches, after the advantages are computed",
            "Register its update_reward_stats and normalize_reward at 'batch_process' instead.",
        )


KEEP_NEXT_OBSERVATIONS = Cause(
    "NextStateReconstructor leaves no next observation on the last step of each trajectory",
    "Remove it, and build the collector with compact_obs=False.",
)


def reconstructs_observations(*transforms: object) -> bool:
    """Return whether a ``postproc`` or a buffer's transform makes up the next observations."""
    return any(modules_of_kind(transform, NextStateReconstructor) for transform in transforms)


@rule(
    "next observations missing",
    "wrong",
    "any",
    so="those steps bootstrap from NaN, or from their own observation.",
)
def missing_next_observations(loop: Forecast) -> Iterator[Cause]:
    """``NextStateReconstructor`` leaves the last step of each trajectory with nothing to bootstrap
    from.
    """
    if reconstructs_observations(loop.postproc, loop.setup.buffer_transform):
        yield KEEP_NEXT_OBSERVATIONS
