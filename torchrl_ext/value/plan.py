"""Plan the ops of all of a trainer's value hooks together.

With the plan in force, an epoch runs as follows. The user's ops keep their places around these::

    pre_epoch:            RolloutAdvantages, or MinibatchAdvantages storing the first values
                          RolloutStore.extend, if the trainer has a replay buffer
    for each update,
    process_optim_batch:  RolloutStore.sample, or a Slicer, or both
                          MinibatchAdvantages.before_loss, or else MinibatchCheck
"""

from functools import partial
from typing import NamedTuple

from tensordict import TensorDictBase
from torchrl.objectives.value import VTrace
from torchrl.trainers import BatchSubSampler
from torchrl.trainers.algorithms import OfflineToOnlineTrainer, TdMpc2Trainer

from torchrl_ext.attach.hook import check_local, check_not_on_tokens, tell_collector
from torchrl_ext.common.devices import moved
from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.rollouts import key_name
from torchrl_ext.fixes import first_weights, per_row_metrics, vtrace_actions
from torchrl_ext.loop.edits import Add, Edit
from torchrl_ext.loop.estimators import EstimatorSource, Per
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Estimation, ValuePlan
from torchrl_ext.rules.advantages import KEEP_NEXT_OBSERVATIONS, reconstructs_observations
from torchrl_ext.value.advantages import Advantages
from torchrl_ext.value.choose_estimator import choose_sources
from torchrl_ext.value.critic_states import critic_state_edits
from torchrl_ext.value.minibatch_advantages import MinibatchAdvantages
from torchrl_ext.value.minibatch_check import MinibatchCheck
from torchrl_ext.value.rollout_advantages import RolloutAdvantages
from torchrl_ext.value.segments import SubSamplerReplacement, choose_slicer, in_loss_sampler
from torchrl_ext.value.store import RolloutStore


class Timing(NamedTuple):
    """When one hook computes its advantages, and with what: the arguments that it was given."""

    estimator: object
    per: Per
    normalize_once: bool = False
    slice_len: int | None = None


def check_sees_rollouts(facts: Facts) -> None:
    """Refuse a trainer that does not get whole rollouts in time order, and learn from those."""
    check_local(facts)
    check_not_on_tokens(facts, "a value hook")
    if isinstance(facts.trainer, (OfflineToOnlineTrainer, TdMpc2Trainer)):
        raise Refusal(
            f"{type(facts.trainer).__name__} learns from a replay buffer of old transitions, which "
            "a rollout's advantages do not cover",
            fix="Remove the value hook.",
        )
    if facts.in_background or facts.owned is not None:
        raise Refusal(
            "the collector writes straight into a replay buffer",
            so="the trainer never sees a rollout in time order",
            fix="Use async_collection=False, and give the buffer to the trainer alone.",
        )
    if reconstructs_observations(facts.postproc):
        cause, fix = KEEP_NEXT_OBSERVATIONS
        raise Refusal(cause, so="the value after that step cannot be known", fix=str(fix))


def plan_values(facts: Facts, timings: list[Timing]) -> ValuePlan:
    """Return the plan for value hooks with these timings, or raise a ``Refusal``."""
    check_sees_rollouts(facts)
    replay = facts.replay_for("a value hook")
    sources = choose_sources(facts, [timing.estimator for timing in timings])
    # By key, so that the order of registration changes nothing.
    hooks = sorted(zip(sources, timings, strict=True), key=_advantage_name)

    # How minibatches are made.
    in_loss = [(source, timing.slice_len) for source, timing in hooks if timing.per == "minibatch"]
    wanted = in_loss_sampler(in_loss) if in_loss else None
    time_dim = hooks[0][0].time_dim
    store = RolloutStore(facts, replay, wanted, time_dim) if replay else None
    stores_segments = store is not None and store.samples_segments
    slicer = None if stores_segments else choose_slicer(facts, wanted, store is not None, time_dim)
    has_segments = stores_segments or slicer is not None
    is_flat = has_segments or (store is not None and store.is_flat)
    sampler = getattr(slicer or store, "sampler", None)

    # What runs the estimators.
    written = [key for source in sources for key in (source.keys.advantage, *source.aliases)]
    check = MinibatchCheck(facts, written, any_size=has_segments)
    advantages: list[Advantages] = []
    before_loss: list[Edit] = []
    is_checked_in_loss = False
    for source, timing in hooks:
        if timing.per == "minibatch":
            in_loss_ops = MinibatchAdvantages(source, facts.loss, check)
            advantages.append(in_loss_ops)
            before_loss.append(Add("process_optim_batch", in_loss_ops.before_loss))
            is_checked_in_loss |= in_loss_ops.serves_loss
        else:
            once = timing.normalize_once
            advantages.append(RolloutAdvantages(source, facts.loss, timing.per, once, is_flat))
    if not is_checked_in_loss:
        before_loss.append(Add("process_optim_batch", check))

    # Refuse a pass that cannot work before anything is collected, where its size is known.
    replaces_windows = isinstance(slicer, SubSamplerReplacement)
    if isinstance(slicer, SubSamplerReplacement) and facts.requested_rows:
        slicer.check_pass(facts.requested_rows)
    if store and store.is_flat and (rows := _rows_to_be_stored(facts, sources)):
        store.check_pass(rows)

    sending = first_weights.plan(facts)
    edits = sending.edits + tell_collector(facts, on_policy=True)
    fixes = sending.fixes
    for estimation in advantages:
        edits += estimation.edits(facts)
    if facts.device is not None:
        edits.append(Add("batch_process", partial(moved, device=facts.device)))
    if getattr(sampler, "slice_len", None) or facts.of_type(BatchSubSampler, "process_optim_batch"):
        edits += critic_state_edits(facts, sources)
    edits += store.edits(advantages) if store else [Add("pre_epoch", _copy)]
    if slicer:
        edits += slicer.edits()
    edits += before_loss
    if has_segments:
        reducing = per_row_metrics.plan(facts)
        edits += check.restoring_edits() + reducing.edits
        fixes += reducing.fixes
    if any(isinstance(source.estimator, VTrace) for source in sources):
        fixes.append(vtrace_actions.FIX)

    return ValuePlan(
        edits=edits,
        fixes=fixes,
        estimations=list(map(_described, advantages)),
        stores=store is not None,
        sampler=sampler,
        has_segments=has_segments,
        makes_passes=store is not None or replaces_windows,
        replaces_windows=replaces_windows,
    )


def _advantage_name(hook: tuple[EstimatorSource, Timing]) -> str:
    return key_name(hook[0].keys.advantage)


def _described(advantages: Advantages) -> Estimation:
    normalizes = advantages.takes_normalization
    return Estimation(
        advantages.source, advantages.per, hooked=True, takes_normalization=normalizes
    )


def _copy(rollout: TensorDictBase) -> TensorDictBase:
    """A loss that runs the actor again then overwrites the actions of a copy, for one epoch."""
    return rollout.copy()


def _rows_to_be_stored(facts: Facts, sources: list[EstimatorSource]) -> int | None:
    """The rows of each rollout, unless they vary, or some code of the user's may change them."""
    if not facts.rows or facts.env is None or facts.postproc is not None:
        return None
    harmless = facts.extends + [op for source in sources for op in source.replaces]
    if any(op not in harmless for op in facts.at("batch_process", "pre_epoch")):
        return None
    is_rounded_up = facts.rows % facts.env.batch_size.numel()
    return None if is_rounded_up else facts.rows
