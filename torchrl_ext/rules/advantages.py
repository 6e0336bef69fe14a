"""Rules on how advantages are estimated."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torchrl.envs.transforms import NextStateReconstructor
from torchrl.objectives.value import TD0Estimator
from torchrl.trainers import RewardNormalizer

from torchrl_ext.loop.estimators import EstimatorSource, loss_key
from torchrl_ext.loop.plans import Estimation
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.policy_faults import modules_of_kind
from torchrl_ext.rules.rule import EPOCH_HOOK, Cause, rule


def unhooked(loop: Forecast) -> list[Estimation]:
    """The estimates that reach the loss without a value hook's care."""
    return [item for item in loop.estimations if not item.hooked and item.reaches_loss]


def _refreshing(loop: Forecast) -> list[EstimatorSource]:
    """The estimators that a hook runs more than once for each rollout."""
    return [item.source for item in loop.estimations if item.hooked and item.per != "rollout"]


def _is_leftover(loop: Forecast, source: EstimatorSource) -> bool:
    """Whether the loss finds an advantage from the policy or the environment, and uses that."""
    written = getattr(loop.facts.policy, "out_keys", [])
    observed = getattr(loop.env, "observation_keys", [])
    return source.from_loss and source.keys.advantage in [*written, *observed]


@rule("leftover advantage", "wrong", "on-policy", so="the loss never runs its estimator.")
def leftover(loop: Forecast) -> Iterator[Cause]:
    for item in unhooked(loop):
        if _is_leftover(loop, item.source):
            yield Cause(f"the rollout already holds {item.source.keys.advantage!r}", EPOCH_HOOK)


def _on_shuffled_rows(loop: Forecast) -> Iterator[EstimatorSource]:
    """The estimators that sum over time, and are given minibatches of single steps."""
    for item in unhooked(loop):
        sums_steps = item.per == "minibatch" and not isinstance(item.source.estimator, TD0Estimator)
        if sums_steps and loop.shuffles_steps and not _is_leftover(loop, item.source):
            yield item.source


def _writers(loop: Forecast, source: EstimatorSource) -> str:
    """The user's ops that may write the advantage, so that the loss never runs its estimator."""
    return " or ".join(loop.unknown("batch_process", "pre_epoch")) if source.from_loss else ""


def _shuffled_cause(loop: Forecast, source: EstimatorSource, unless: str = "") -> Cause:
    evidence = f"{type(source.estimator).__name__} runs on minibatches of single steps{unless}"
    if loop.value is None or not source.from_loss:
        return Cause(evidence, EPOCH_HOOK)
    return Cause(
        f"the loss reads {source.keys.advantage!r}, which no value hook writes, and its {evidence}",
        "Make the names agree with set_keys(advantage=...).",
    )


_UNRELATED = "each advantage sums the rewards of unrelated transitions."


@rule("advantages on shuffled rows", "wrong", "on-policy", so=_UNRELATED)
def shuffled(loop: Forecast) -> Iterator[Cause]:
    for source in _on_shuffled_rows(loop):
        if not _writers(loop, source):
            yield _shuffled_cause(loop, source)


@rule("advantages on shuffled rows", "unusual", "on-policy", so=_UNRELATED)
def perhaps_shuffled(loop: Forecast) -> Iterator[Cause]:
    """If no op does write it, a value hook stops the run at the first minibatch."""
    for source in _on_shuffled_rows(loop):
        if writers := _writers(loop, source):
            yield _shuffled_cause(loop, source, f", unless {writers} writes the advantage first")


@rule(
    "discarded gamma and lmbda",
    "wrong",
    "on-policy",
    so="any that you gave the trainer have no effect.",
)
def discarded_rates(loop: Forecast) -> Iterator[Cause]:
    for item in loop.estimations:
        if item.source.guessed:
            estimator = item.source.estimator
            yield Cause(
                f"{type(loop.trainer).__name__} has no estimator for the loss, whose default one "
                f"has gamma={float(estimator.gamma):.4g} and lmbda={float(estimator.lmbda):.4g}",
                "Leave add_gae=True, or choose the two with loss.make_value_estimator(gamma=..., "
                "lmbda=...).",
            )


@rule("value clipping without an anchor", "wrong", "on-policy", so="clipping seldom acts.")
def moving_anchor(loop: Forecast) -> Iterator[Cause]:
    for item in unhooked(loop):
        if loop.calls(item.per) != 1 and getattr(loop.loss, "clip_value", None) is not None:
            evidence = "each estimate overwrites the values that clipping measures from"
            yield Cause(evidence, EPOCH_HOOK)


_GIVE_THE_CRITIC = "Give it the critic, without skip_existing, or use RolloutValueHook."


@rule("values never refreshed", "wrong", "on-policy", so="every estimate repeats the first.")
def stored_values(loop: Forecast) -> Iterator[Cause]:
    refreshed_by_user = loop.facts.own_ops("pre_epoch", "process_optim_batch")
    for source in _refreshing(loop):
        if getattr(source.estimator, "value_network", True) is None and not refreshed_by_user:
            yield Cause("the estimator has value_network=None", _GIVE_THE_CRITIC)


@rule(
    "values never refreshed",
    "unusual",
    "on-policy",
    so="every estimate repeats the first if the rollout holds values.",
)
def skipped_values(loop: Forecast) -> Iterator[Cause]:
    for source in _refreshing(loop):
        if getattr(source.estimator, "skip_existing", None):
            yield Cause("the estimator has skip_existing=True", _GIVE_THE_CRITIC)


def _addresses(params: Iterable[Tensor]) -> set[int]:
    return {param.data_ptr() for param in params}


def _never_learns(loop: Forecast, critic: nn.Module | None) -> bool:
    """Whether ``critic`` is apart from the loss's, and out of reach of all that could train it."""
    trained = getattr(loop.loss, "critic_network", None)
    if trained is None or critic in (None, trained):
        return False
    params = list(critic.parameters())
    is_shared = _addresses(params) & _addresses([*trained.parameters(), *loop.setup.groups])
    return bool(params) and not is_shared and not loop.setup.own_code_on(params)


@rule(
    "estimator has a stale critic",
    "wrong",
    "on-policy",
    so="advantages come from a critic that never learns.",
)
def stale_critic(loop: Forecast) -> Iterator[Cause]:
    for item in loop.estimations:
        serves_loss = item.source.writes(loss_key(loop.loss, "advantage"))
        if serves_loss and _never_learns(loop, item.source.critic):
            yield Cause(
                "the estimator's value_network shares no parameters with the loss's critic, and "
                "nothing trains it",
                "Give the estimator the loss's critic_network.",
            )


@rule("rewards normalised too late", "wrong", "on-policy", so="it does not affect them.")
def late_rewards(loop: Forecast) -> Iterator[Cause]:
    ops = loop.facts.at("process_optim_batch")
    is_early = any(item.per != "minibatch" for item in loop.estimations)
    if is_early and any(isinstance(op.owner, RewardNormalizer) for op in ops):
        yield Cause(
            "RewardNormalizer rescales minibatches, after the advantages are computed",
            "Register its update_reward_stats and normalize_reward at 'batch_process' instead.",
        )


KEEP_NEXT_OBSERVATIONS = Cause(
    "NextStateReconstructor leaves no next observation on the last step of each trajectory",
    "Remove it, and build the collector with compact_obs=False.",
)


def reconstructs_observations(*parts: object) -> bool:
    """Whether a ``postproc`` or a buffer's transform makes up the next observations."""
    return any(modules_of_kind(part, NextStateReconstructor) for part in parts)


@rule(
    "next observations missing",
    "wrong",
    "any",
    so="those steps bootstrap from NaN, or from their own observation.",
)
def missing_next_observations(loop: Forecast) -> Iterator[Cause]:
    if reconstructs_observations(loop.postproc, getattr(loop.setup.buffer, "transform", None)):
        yield KEEP_NEXT_OBSERVATIONS
