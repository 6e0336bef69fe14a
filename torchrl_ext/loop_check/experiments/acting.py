"""The collector acts with the learner's weights, and stores what the learner's network gives."""

from dataclasses import replace

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.objectives import PPOLoss

from torchrl_ext.common.numbers import some
from torchrl_ext.loop.estimators import ON_POLICY_LOSSES
from torchrl_ext.loop.recognise import is_known
from torchrl_ext.loop_check.acting import act, few, near
from torchrl_ext.loop_check.private_copy import PrivateCopy
from torchrl_ext.loop_check.record import ROLLOUTS, Record, note
from torchrl_ext.loop_check.rows import leaves, named
from torchrl_ext.loop_check.stages import ACTING, Findings, applies_if, wait_until
from torchrl_ext.loop_check.target_networks import target_pairs
from torchrl_ext.ratio.log_probs import LogProbReport
from torchrl_ext.ratio.ratio_watch import RatioWatch
from torchrl_ext.rules.objects import digest, digests, objects_in, shapes
from torchrl_ext.rules.policy_faults import batch_statistics

STALE = ACTING.fault(
    "collector has stale weights",
    meaning="The collector acts with the first weights, or with the target network's.",
    so="what is learnt never reaches the policy that collects.",
    fix="Give the collector the same actor as the loss, or send it the weights after every "
    "rollout: collector.update_policy_weights_(), or on a trainer UpdateWeights(collector, 1, "
    "policy_weights_getter=...).",
)
TRAINING_MODE = ACTING.fault(
    "acting in training mode",
    meaning="The policy collects with BatchNorm layers in train mode.",
    so="an action depends on the other environments, and acting shifts the running statistics.",
    fix="Use LayerNorm, or keep the policy in eval() mode while it collects.",
)
RATIO = ACTING.fault(
    "ratio does not start at 1",
    meaning="Before a rollout's first update, the actor does not give the stored "
    "log-probabilities.",
    so="the policy gradient is wrong.",
    fix="See the causes that LogProbCheckHook knows.",
)

_OUTPUTS = ("logits", "loc", "action_value", "param")
_LONGEST_SYNC = 100  # rollouts; a loop that sends its weights more seldom is taken to send none


def _learner(record: Record) -> nn.Module:
    """The loss's network that the collector's workers should have the weights of."""
    networks = [getattr(record.loss, name, None) for name in ("actor_network", "value_network")]
    networks += [getattr(record.loss, "local_value_network", None)]
    networks += [getattr(record.collector, "policy", None)]
    modules = [network for network in networks if isinstance(network, nn.Module)]
    applies_if(modules)
    return modules[0]


def _first_learner(record: Record) -> nn.Module:
    return PrivateCopy(_learner(record)).value


def _gives_stored_outputs(network: nn.Module, rows: TensorDictBase) -> bool:
    result, stored = act(network, rows), named(leaves(rows), *_OUTPUTS)
    return all(near(output, result.get(key)).all() for key, output in stored.items())


@note("rollout", 8)
def _acted_as_at_first(record: Record, rollout: TensorDictBase) -> bool | None:
    """Whether workers acted as the learner's first weights would, where today's would not."""
    applies_if(record.policy is None)
    first = record.once(_first_learner)
    if not record.updates or record.is_warming_up:
        return None
    if not _gives_stored_outputs(first, few(rollout)):
        return False
    return None if _gives_stored_outputs(_learner(record), few(rollout)) else True


@ACTING.experiment("workers get the learner's weights")
def workers_follow(record: Record) -> Findings:
    """The outputs that workers store are no longer those of the learner's first weights."""
    stale, intent = record.notes(_acted_as_at_first), record.intent
    applies_if(len(stale) > intent.sync_interval and not (intent.lags or record.is_offline))
    if all(stale):
        # Off-policy, the user's code may send them seldom, after the watching has stopped.
        is_due = record.has_ended or record.key("advantage") in record.drawn
        applies_if(is_due or not intent.may_change_later([record.collector]))
        yield STALE(
            f"in {len(stale)} rollouts after an update, workers acted with the first weights"
        )


@ACTING.experiment("the policy has the learner's weights")
def policy_follows(record: Record) -> Findings:
    """A policy in this process is the trained network, or a copy that follows it."""
    policy, intent = record.policy, record.intent
    applies_if(policy is not None and record.updates and not record.is_offline)
    assert policy is not None
    targets = {pair.target.data_ptr() for pair in record.once(target_pairs) if pair.lags}
    if names := [name for name, param in policy.named_parameters() if param.data_ptr() in targets]:
        yield STALE(f"{len(names)} of its tensors are the target network's ({some(names)})")
    if names := _never_updated(record, policy):
        rollouts = record.learning_rollouts
        wait_until(rollouts > intent.sync_interval, "the interval of UpdateWeights is not over")
        if intent.lags or intent.may_change_later([record.collector, *policy.parameters()]):
            wait_until(record.has_ended or rollouts > _LONGEST_SYNC, "they may be sent later")
        yield STALE(
            f"after {record.age}, {len(names)} of its policy's tensors are a copy that has never "
            f"been updated ({some(names)})"
        )


def _never_updated(record: Record, policy: nn.Module) -> list[str]:
    """Name the policy's parameters that stand still in a copy of one of the loss's networks.

    A network of another form is a behaviour policy or a teacher, and is not meant to follow.
    """
    forms = [shapes(network.parameters()) for network in objects_in(record.loss, nn.Module)]
    copied: set[nn.Parameter] = set()
    for module in objects_in(policy, TensorDictModuleBase):
        if shapes(module.parameters()) in forms:
            copied.update(module.parameters())
    still, current = copied - record.moved(copied), digests(record.weights)
    return [
        name
        for name, param in policy.named_parameters()
        if param in still and digest(param) not in current
    ]


@note("rollout", 3)
def _batch_norms(record: Record, rollout: TensorDictBase) -> int:
    return len(batch_statistics(record.policy))


def _ratio_watch(record: Record) -> RatioWatch:
    intent = record.intent
    return RatioWatch(record.loss, record.collector, intent.lags, intent.stepper)


def _may_have_a_ratio(record: Record) -> bool:
    return isinstance(record.loss, ON_POLICY_LOSSES) or not is_known(record.loss)


@note("rollout", 1)
def _show_rollout(record: Record, rollout: TensorDictBase) -> None:
    if _may_have_a_ratio(record) and record.learning_rollouts < ROLLOUTS:
        record.once(_ratio_watch).see_rollout(rollout)


@note("first minibatch", ROLLOUTS)
def _ratios(record: Record, minibatch: TensorDictBase) -> LogProbReport:
    has_advantages = record.estimator is not None or record.key("advantage") in minibatch
    applies_if(record.rollouts and _may_have_a_ratio(record))
    applies_if(has_advantages or is_known(record.loss))
    return record.once(_ratio_watch).check(minibatch)


@ACTING.experiment("the learner's network gives the stored outputs")
def same_outputs(record: Record) -> Findings:
    """Before a rollout's first update, the actor gives each action its stored log-probability."""
    for count in filter(None, record.notes(_batch_norms)[-1:]):
        yield TRAINING_MODE(f"{count} BatchNorm layers were in train mode during collection")
    applies_if(record.notes(_ratios))
    for report in record.notes(_ratios):
        applies_if(report.cause != "missing log-probability" or isinstance(record.loss, PPOLoss))
        if not (report.ok or record.once(_ratio_watch).expects(report)):
            finding = RATIO(
                f"in {100 * report.share:.3g}% of rows the stored log-probability is not the "
                f"policy's, by up to {report.max_error:.2g} in the ratio. The likely cause is "
                f"{report.cause}: {report.evidence}"
            )
            yield replace(finding, fix=report.fix)
