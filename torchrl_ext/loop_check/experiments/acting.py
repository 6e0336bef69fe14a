"""The collector acts with the learner's weights, and stores what the learner's network gives."""

from dataclasses import replace

from tensordict import TensorDictBase
from torch import nn
from torchrl.objectives import PPOLoss

from torchrl_ext.common.tensors import addresses
from torchrl_ext.loop.collector_weights import outdated_params
from torchrl_ext.loop.estimators import ON_POLICY_LOSSES
from torchrl_ext.loop.recognise import is_built_in
from torchrl_ext.loop_check.notes import note
from torchrl_ext.loop_check.policy_copy import PolicyCopy, few_rows
from torchrl_ext.loop_check.preconditions import NotApplicable, applies_if, required, wait_until
from torchrl_ext.loop_check.record import Record, once_per_record
from torchrl_ext.loop_check.rows import named, near, tensors_by_key
from torchrl_ext.loop_check.settings import ROLLOUTS
from torchrl_ext.loop_check.stages import ACTING, Findings
from torchrl_ext.loop_check.target_networks import lagging_pairs
from torchrl_ext.ratio.log_probs import LogProbReport
from torchrl_ext.ratio.ratio_watch import RatioWatch
from torchrl_ext.rules.objects import objects_in
from torchrl_ext.rules.policy_faults import batch_statistics
from torchrl_ext.rules.ratio import in_a_policy_gradient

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
RATIO = ACTING.fault_of(
    in_a_policy_gradient,
    meaning="Before a rollout's first update, the actor does not give the stored "
    "log-probabilities.",
    fix="See the causes that LogProbCheckHook knows.",
)

_STORED_OUTPUTS = ("logits", "loc", "action_value", "param")
_LONGEST_SYNC = 100  # rollouts; a loop that sends its weights more seldom is taken to send none


@ACTING.experiment("workers get the learner's weights")
def workers_follow(record: Record) -> Findings:
    """Run the learner's network, with its first weights, on rows that workers have collected.

    After some updates it should no longer give the outputs that they have stored. If it does in
    every rollout, and today's weights do not, the workers have never been sent any.
    """
    stale = record.notes(_acted_with_first_weights)
    settings = record.settings
    applies_if(len(stale) > settings.sync_interval)
    applies_if(not (settings.lags or record.is_offline))
    if all(stale):
        # Off-policy, the user's code may send them seldom, after the watching has stopped.
        is_due = record.has_ended or record.has_advantages
        applies_if(is_due or not settings.may_change_later([record.collector]))
        yield STALE(
            f"in {len(stale)} rollouts after an update, workers acted with the first weights"
        )


@note("rollout", keep=8)
def _acted_with_first_weights(record: Record, rollout: TensorDictBase) -> bool | None:
    """None where it cannot be told, since today's weights give the same outputs."""
    applies_if(record.policy is None)
    first = _first_learner(record)  # at the first rollout, before any update
    if not record.updates or record.is_warming_up:
        return None
    rows = few_rows(rollout)
    if not _gives_stored_outputs(first, rows):
        return False
    return None if _gives_stored_outputs(_learner(record), rows) else True


def _learner(record: Record) -> nn.Module:
    """The loss's network that the collector's workers should have the weights of."""
    for owner, name in (
        (record.loss, "actor_network"),
        (record.loss, "value_network"),
        (record.loss, "local_value_network"),
        (record.collector, "policy"),
    ):
        if isinstance(network := getattr(owner, name, None), nn.Module):
            return network
    raise NotApplicable


@once_per_record
def _first_learner(record: Record) -> nn.Module:
    return PolicyCopy(_learner(record)).module


def _gives_stored_outputs(network: nn.Module, rows: TensorDictBase) -> bool:
    result = PolicyCopy(network).act(rows)
    stored = named(tensors_by_key(rows), *_STORED_OUTPUTS)
    return all(near(output, result.get(key)).all() for key, output in stored.items())


@ACTING.experiment("the policy has the learner's weights")
def policy_follows(record: Record) -> Findings:
    """Compare the parameters of a policy in this process with the loss's.

    They should be the trained ones, or copies that follow those. The target network's, or copies
    that stand still, mean that the collector never acts on what has been learnt.
    """
    policy = required(record.policy)
    settings = record.settings
    applies_if(record.updates and not record.is_offline)
    targets = addresses(lagging_pairs(record))
    names = [name for name, param in policy.named_parameters() if param.data_ptr() in targets]
    yield from STALE.in_tensors(names, "of its tensors are the target network's")
    if names := _never_updated(record, policy):
        rollouts = record.learning_rollouts
        wait_until(rollouts > settings.sync_interval, "the interval of UpdateWeights is not over")
        if settings.lags or settings.may_change_later([record.collector, *policy.parameters()]):
            wait_until(record.has_ended or rollouts > _LONGEST_SYNC, "they may be sent later")
        yield from STALE.in_tensors(
            names, f"of its policy's tensors are a copy that has not been updated in {record.age}"
        )


def _never_updated(record: Record, policy: nn.Module) -> list[str]:
    """Name the policy's parameters that differ from the learner's, and stand still."""
    outdated = outdated_params(policy, objects_in(record.loss, nn.Module))
    still = outdated - record.moved(outdated)
    return [name for name, param in policy.named_parameters() if param in still]


@ACTING.experiment("the learner's network gives the stored outputs")
def gives_stored_log_probs(record: Record) -> Findings:
    """Before a rollout's first update, score its actions again, as ``LogProbCheckHook`` does.

    The actor should give each its stored log-probability, so that PPO's ratio starts at 1. If not,
    it is not the policy that acted, and the ratio check names the likely cause. BatchNorm in train
    mode is one such cause that harms any algorithm, so it is looked for by itself.
    """
    batch_norms = record.notes(_batch_norms_in_train_mode)
    if any(batch_norms[-1:]):
        yield TRAINING_MODE(
            f"{batch_norms[-1]} BatchNorm layers were in train mode during collection"
        )
    for report in record.required_notes(_ratios):
        applies_if(report.cause != "missing log-probability" or isinstance(record.loss, PPOLoss))
        if not (report.ok or _ratio_watch(record).expects(report)):
            finding = RATIO(
                f"in {100 * report.share:.3g}% of rows the stored log-probability is not the "
                f"policy's, by up to {report.max_error:.2g} in the ratio. The likely cause is "
                f"{report.cause}: {report.evidence}"
            )
            yield replace(finding, fix=report.fix)


@note("rollout", keep=3)
def _batch_norms_in_train_mode(record: Record, rollout: TensorDictBase) -> int:
    return len(batch_statistics(record.policy))


@once_per_record
def _ratio_watch(record: Record) -> RatioWatch:
    """TorchRL's off-policy losses have no ratio. A loss of the user's may have one."""
    applies_if(isinstance(record.loss, ON_POLICY_LOSSES) or not is_built_in(record.loss))
    return RatioWatch(record.loss, record.collector, record.settings.lags, record.settings.stepper)


@note("rollout", keep=1)
def _show_rollout(record: Record, rollout: TensorDictBase) -> None:
    """Let the ratio check see each rollout as it was collected, for as long as it is asked."""
    if record.learning_rollouts < ROLLOUTS:
        _ratio_watch(record).see_rollout(rollout)


@note("first minibatch", keep=ROLLOUTS)
def _ratios(record: Record, minibatch: TensorDictBase) -> LogProbReport:
    applies_if(record.rollouts)
    has_advantages = record.estimator is not None or record.key("advantage") in minibatch
    applies_if(has_advantages or is_built_in(record.loss))
    return _ratio_watch(record).check(minibatch)
