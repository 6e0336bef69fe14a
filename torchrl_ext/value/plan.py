"""Plan the value hooks' ops.

An epoch then runs: estimators, storing, and for each update sampling, in-loss estimators and a
check of the minibatch. The user's ops keep their places around these.
"""

from functools import partial
from typing import NamedTuple

from tensordict import TensorDictBase
from torchrl.trainers import BatchSubSampler
from torchrl.trainers.algorithms import OfflineToOnlineTrainer, TdMpc2Trainer

from torchrl_ext.common.devices import moved
from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.rollouts import key_name
from torchrl_ext.loop.edits import Add, Edit, Remove
from torchrl_ext.loop.estimators import EstimatorSource, Per, loss_key
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.hook import check_local, check_not_on_tokens, tell_collector
from torchrl_ext.loop.plans import Estimation, ValuePlan
from torchrl_ext.rules.advantages import KEEP_NEXT_OBSERVATIONS, reconstructs_observations
from torchrl_ext.value.choose_estimator import choose_sources
from torchrl_ext.value.critic_states import critic_states
from torchrl_ext.value.first_weights import first_weights
from torchrl_ext.value.in_loss import InLossStage
from torchrl_ext.value.minibatches import PieceDrawer, find_drawer, in_loss_sampler, scalar_metrics
from torchrl_ext.value.stage import AdvantageStage, MinibatchCheck
from torchrl_ext.value.store import RolloutStore


class Timing(NamedTuple):
    """When one hook computes its advantages, and with what."""

    estimator: object
    per: Per
    normalize_once: bool = False
    slice_len: int | None = None


def check_sees_rollouts(facts: Facts) -> None:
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
    check_sees_rollouts(facts)
    loss, replay = facts.loss, facts.replay_for("a value hook")
    sources = choose_sources(facts, [each.estimator for each in timings])
    pairs = sorted(zip(sources, timings, strict=True), key=lambda x: key_name(x[0].keys.advantage))
    in_loss = [(source, each.slice_len) for source, each in pairs if each.per == "minibatch"]
    wanted, time_dim = in_loss_sampler(in_loss) if in_loss else None, pairs[0][0].time_dim
    written = [key for each in sources for key in (each.keys.advantage, *each.aliases)]

    store = RolloutStore(facts, replay, wanted, time_dim) if replay else None
    buffered_pieces = store is not None and store.draws_pieces
    drawer = None if buffered_pieces else find_drawer(facts, wanted, store is not None, time_dim)
    pieces = buffered_pieces or drawer is not None
    flat = pieces or (store is not None and store.flat)
    check = MinibatchCheck(facts, written, any_size=pieces)
    stages = [
        InLossStage(source, loss, check)
        if each.per == "minibatch"
        else AdvantageStage(source, loss, each.per, each.normalize_once, flat)
        for source, each in pairs
    ]
    _check_expected_rollout(facts, store, drawer, sources)

    drawing = drawer or store
    sampler = None if drawing is None else drawing.sampler
    edits = first_weights(facts) + tell_collector(facts, on_policy=True)
    edits += [edit for stage in stages for edit in _estimating(facts, stage)]
    if facts.device is not None:
        edits.append(Add("batch_process", partial(moved, device=facts.device)))
    if getattr(sampler, "slice_len", None) or facts.of_type(BatchSubSampler, "process_optim_batch"):
        edits += critic_states(facts, sources)
    edits += store.edits(facts, stages) if store else [Add("pre_epoch", _copy)]
    edits += drawer.edits() if drawer else []
    edits += [Add("process_optim_batch", x.minibatch) for x in stages if isinstance(x, InLossStage)]
    if not any(source.writes(loss_key(loss, "advantage")) for source, _ in in_loss):
        edits.append(Add("process_optim_batch", check))
    if pieces:
        edits += [Add("post_optim", check.held.end, first=True), check.held, *scalar_metrics(loss)]
    replaces_windows = drawer is not None and drawer.replaces is not None
    return ValuePlan(
        edits=edits,
        estimations=[
            Estimation(x.source, x.per, True, True, x.takes_normalization) for x in stages
        ],
        stores=store is not None,
        sampler=sampler,
        pieces=pieces,
        makes_passes=store is not None or replaces_windows,
        replaces_windows=replaces_windows,
    )


def _estimating(facts: Facts, stage: AdvantageStage | InLossStage) -> list[Edit]:
    """Take the place of the stock estimator, or else the first, but always precede storing."""
    replaced, ops = stage.source.replaces, facts.at("pre_epoch")
    in_place = any(op in replaced for op in ops)
    before = next((op for op in ops if in_place and op in replaced + facts.extends), None)
    return [
        Add("pre_epoch", stage, first=before is None, before=before),
        *map(Remove, replaced),
        Add("pre_optim_steps", stage.new_rollout),
        Add("post_epoch_log", stage.logs),
        *stage.leaving(),
    ]


def _copy(batch: TensorDictBase) -> TensorDictBase:
    """A loss that runs the actor again then overwrites the actions of a copy, for one epoch."""
    return batch.copy()


def _check_expected_rollout(
    facts: Facts,
    store: RolloutStore | None,
    drawer: PieceDrawer | None,
    sources: list[EstimatorSource],
) -> None:
    """Check the pass before collecting, unless something may yet change the number of rows."""
    if drawer is not None and facts.requested_rows:
        drawer.check_pass(facts.requested_rows)
    stock = facts.extends + [op for source in sources for op in source.replaces]
    plain = all(op in stock for op in facts.at("batch_process", "pre_epoch"))
    plain = plain and facts.env is not None and facts.postproc is None
    if (
        store
        and store.flat
        and plain
        and facts.rows
        and not facts.rows % facts.env.batch_size.numel()
    ):
        store.check_pass(facts.rows)
