"""Evaluation changes nothing, and acts as the trained greedy policy.

An evaluation is a call of ``env.rollout`` with a policy of the collector's form, after an update.
"""

import torch
from gymnasium.wrappers.utils import RunningMeanStd
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import (
    EnvBase,
    ObservationNorm,
    ParallelEnv,
    TransformedEnv,
    VecNorm,
    VecNormV2,
    exploration_type,
)

from torchrl_ext.common.findings import Finding
from torchrl_ext.common.networks import modules_of
from torchrl_ext.host.environments import layers
from torchrl_ext.loop_check.acting import near
from torchrl_ext.loop_check.experiments.actions import policy_rows
from torchrl_ext.loop_check.experiments.exploration import greedy_and_drawn
from torchrl_ext.loop_check.record import Record, note
from torchrl_ext.loop_check.rows import count_of
from torchrl_ext.loop_check.stages import EVALUATION, Findings, applies_if
from torchrl_ext.rules.objects import shapes
from torchrl_ext.rules.policy_faults import active_dropout, batch_statistics

BORROWED = EVALUATION.fault(
    "evaluation in the training environment",
    meaning="Evaluation runs episodes in the collector's environment.",
    so="the episodes under way go on from another state than the policy has seen.",
    fix="Build a second environment for evaluation.",
)
LEAVES_A_TRACE = EVALUATION.fault(
    "evaluation changes the training",
    meaning="Evaluation moves running statistics, or leaves layers in eval mode.",
    so="the run depends on how often it is evaluated.",
    fix="Give the evaluation a frozen copy of the normaliser, and put the policy back in train() "
    "mode afterwards.",
)
EXPLORES = EVALUATION.fault(
    "evaluation explores",
    meaning="Evaluation takes random actions, or runs with dropout.",
    so="its return is not that of the trained policy.",
    fix="Evaluate the policy in eval() mode, under set_exploration_type(DETERMINISTIC). "
    "LogValidationReward takes that as exploration_type.",
)
OTHER_AGENT = EVALUATION.fault(
    "evaluation of another policy",
    meaning="Evaluation runs outdated weights, or normalises observations differently.",
    so="its return is not that of the trained policy.",
    fix="Before each evaluation, give it the current weights, and a frozen copy of the training "
    "environment's normaliser.",
)

_USUAL_EPSILON = 0.1  # of the actions; evaluating with a little noise is common on Atari


def _statistics(env: object, with_rewards: bool) -> Tensor:
    """The means and the spreads that an environment's normalisers hold, end to end."""
    found = [torch.zeros(0)]
    for layer in layers(env):
        for name in ("obs_rms", "return_rms") if with_rewards else ("obs_rms",):
            if isinstance(moments := vars(layer).get(name), RunningMeanStd):
                found += [torch.as_tensor(moments.mean), torch.as_tensor(moments.var).sqrt()]
        for part in modules_of(layer.transform) if isinstance(layer, TransformedEnv) else ():
            if isinstance(part, ObservationNorm):
                found += [part.loc, part.scale]
            elif isinstance(part, VecNorm | VecNormV2):
                kept = [key for key in part.in_keys if with_rewards or "reward" not in str(key)]
                found += [table.get(key) for table in (part.loc, part.scale) for key in kept]
    return torch.cat([tensor.detach().flatten().cpu().double() for tensor in found])


@note("rollout", 64)
def _after_rollouts(record: Record, rollout: TensorDictBase) -> Tensor:
    return _statistics(record.local_env, with_rewards=True)


@note("collection", 1)
def _drift(record: Record) -> float | None:
    """How far the normalisers have moved while the collector was idle, if at all."""
    before = record.notes(_after_rollouts)
    if not record.updates or len(before) != record.rollouts:
        return None
    return float((_statistics(record.local_env, with_rewards=True) - before[-1]).norm()) or None


@note("first minibatch", 16)
def _layers_in_training_mode(record: Record, minibatch: TensorDictBase) -> int:
    return len(active_dropout(record.policy) + batch_statistics(record.policy))


@note("evaluation", 3)
def _evaluations(record: Record, env: EnvBase, policy: nn.Module) -> list[Finding] | None:
    """Compare an evaluation that is under way with the training, once after each rollout."""
    seen = record.once(_evaluated_after)
    if record.policy is None or record.rollouts in seen or not record.notes(policy_rows):
        return None
    if shapes(policy.parameters()) != shapes(record.policy.parameters()):
        return None
    seen.add(record.rollouts)
    return list(_compare(record, env, policy))


def _evaluated_after(record: Record) -> set[int]:
    return set()


def _compare(record: Record, env: EnvBase, policy: nn.Module) -> Findings:
    is_reset_anyway = getattr(record.collector, "reset_at_each_iter", False)
    if list(layers(env))[-1] is record.simulators[-1] and not is_reset_anyway:
        yield BORROWED("env.rollout runs episodes in the collector's")
    if record.has_first_weights(policy):
        yield OTHER_AGENT(f"after {record.age}, it runs a stale copy that has the first weights")
    rows = record.notes(policy_rows)[-1]
    greedy, taken = greedy_and_drawn(record, policy, rows, exploration_type())
    random = (~near(taken, greedy)).any(-1)
    if random.double().mean() > _USUAL_EPSILON:
        yield EXPLORES(f"{count_of(random, 'actions')} are random, and not the greedy one")
    if dropouts := active_dropout(policy):
        yield EXPLORES(f"{len(dropouts)} dropout layers are in train mode")
    if norms := batch_statistics(policy):
        yield LEAVES_A_TRACE(
            f"it moves the statistics of {len(norms)} BatchNorm layers in train mode"
        )
    training, own = _statistics(record.local_env, False), _statistics(env, False)
    is_visible = not any(isinstance(layer, ParallelEnv) for layer in layers(env))
    is_alike = training.shape == own.shape and (training - own).norm() <= 0.2 * training.norm()
    if len(training) and is_visible and not is_alike:
        yield OTHER_AGENT(
            "its environment does not normalise observations with the training's statistics"
        )


@EVALUATION.experiment("it is of the trained greedy policy, and changes nothing")
def evaluation(record: Record) -> Findings:
    """Between rollouts the statistics and the modes stay, and each evaluation is like training."""
    found = [finding for findings in record.notes(_evaluations) for finding in findings]
    yield from found
    for drift in () if found else record.notes(_drift):
        yield LEAVES_A_TRACE(
            f"the training environment's normalising statistics moved by {drift:.2g} between two "
            "rollouts, as when an evaluation shares them"
        )
    modes = record.notes(_layers_in_training_mode)
    if modes and modes[-1] < modes[0]:
        yield LEAVES_A_TRACE(
            f"{modes[0]} dropout or BatchNorm layers were in train mode at the first update, and "
            "later ones find them left in eval mode"
        )
    applies_if(record.notes(_evaluations))
