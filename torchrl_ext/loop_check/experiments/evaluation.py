"""Evaluation changes nothing, and acts as the trained greedy policy.

An evaluation is a call of ``env.rollout`` with a policy of the collector's form, after an update.
It is examined while it runs, since its modes and its exploration type do not last.
"""

import torch
from gymnasium.wrappers.utils import RunningMeanStd
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import (
    EnvBase,
    ObservationNorm,
    ParallelEnv,
    VecNorm,
    VecNormV2,
    exploration_type,
)

from torchrl_ext.common.findings import Finding
from torchrl_ext.common.tensors import shapes
from torchrl_ext.host.environments import layers
from torchrl_ext.loop_check.experiments.actions import policy_rows
from torchrl_ext.loop_check.experiments.exploration import greedy_and_sampled
from torchrl_ext.loop_check.notes import note
from torchrl_ext.loop_check.preconditions import applies_if, required
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import count_of, fraction, near
from torchrl_ext.loop_check.stages import EVALUATION, Findings
from torchrl_ext.rules.collection import borrowed_environment
from torchrl_ext.rules.parts import transforms_of
from torchrl_ext.rules.policy_faults import active_dropout, batch_statistics

SAME_ENV = EVALUATION.fault_of(
    borrowed_environment,
    meaning="Evaluation runs episodes in the collector's environment.",
    fix="Build a second environment for evaluation.",
)
CHANGES_TRAINING = EVALUATION.fault(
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
OTHER_POLICY = EVALUATION.fault(
    "evaluation of another policy",
    meaning="Evaluation runs outdated weights, or normalises observations differently.",
    so="its return is not that of the trained policy.",
    fix="Before each evaluation, give it the current weights, and a frozen copy of the training "
    "environment's normaliser.",
)

_USUAL_EPSILON = 0.1  # of the actions; evaluating with a little noise is common on Atari
_MAX_LAG = 0.2  # relative; an evaluation's copy of running statistics may be a little old


@EVALUATION.experiment("it is of the trained greedy policy, and changes nothing")
def evaluation_is_faithful(record: Record) -> Findings:
    """Compare each evaluation with the training, and the training before and after it.

    It should run the current weights greedily, in another environment with the same normaliser.
    The training's statistics should stay while the collector is idle, and its layers' modes too.
    """
    evaluations = record.notes(_evaluations)
    found = [finding for _, findings in evaluations for finding in findings]
    yield from found
    drifts = record.notes(_drift_while_idle)
    if drifts and not found:  # or else it is their consequence
        yield CHANGES_TRAINING(
            f"the training environment's normalising statistics moved by {drifts[0]:.2g} between "
            "two rollouts, as when an evaluation shares them"
        )
    modes = record.notes(_layers_in_train_mode)
    if modes and modes[-1] < modes[0]:
        yield CHANGES_TRAINING(
            f"{modes[0]} dropout or BatchNorm layers were in train mode at the first update, and "
            "later ones find them left in eval mode"
        )
    applies_if(evaluations)


@note("evaluation", keep=3)
def _evaluations(
    record: Record, env: EnvBase, policy: nn.Module
) -> tuple[int, list[Finding]] | None:
    """The number of the latest rollout, and the findings on the first evaluation after it."""
    is_new = record.rollouts not in dict(record.notes(_evaluations))
    has_the_form = shapes(policy.parameters()) == shapes(required(record.policy).parameters())
    if is_new and has_the_form and record.notes(policy_rows):
        return record.rollouts, list(_compare_with_training(record, env, policy))
    return None


def _compare_with_training(record: Record, env: EnvBase, policy: nn.Module) -> Findings:
    env_layers = list(layers(env))
    is_reset_anyway = getattr(record.collector, "reset_at_each_iter", False)
    if env_layers[-1] is record.simulators[-1] and not is_reset_anyway:
        yield SAME_ENV("env.rollout runs episodes in the collector's")
    if record.has_first_weights(policy):
        yield OTHER_POLICY(f"after {record.age}, it runs a stale copy that has the first weights")

    rows = record.notes(policy_rows)[-1]
    greedy, taken = greedy_and_sampled(record, policy, rows, exploration_type())
    is_random = ~near(taken, greedy).all(-1)
    if fraction(is_random) > _USUAL_EPSILON:
        yield EXPLORES(f"{count_of(is_random, 'actions')} are random, and not the greedy one")
    if dropouts := active_dropout(policy):
        yield EXPLORES(f"{len(dropouts)} dropout layers are in train mode")
    if norms := batch_statistics(policy):
        yield CHANGES_TRAINING(
            f"it moves the statistics of {len(norms)} BatchNorm layers in train mode"
        )

    # Rewards are reported unscaled, so only the observations' statistics must agree.
    training = _statistics(record.local_env, with_rewards=False)
    evaluating = _statistics(env, with_rewards=False)
    is_alike = (
        training.shape == evaluating.shape
        and (training - evaluating).norm() <= _MAX_LAG * training.norm()
    )
    is_hidden = any(isinstance(layer, ParallelEnv) for layer in env_layers)
    if len(training) and not is_alike and not is_hidden:
        yield OTHER_POLICY(
            "its environment does not normalise observations with the training's statistics"
        )


def _statistics(env: object, with_rewards: bool) -> Tensor:
    """The means and the spreads that an environment's normalisers hold, end to end."""
    found = [torch.zeros(0)]
    for layer in layers(env):
        for name in ("obs_rms", "return_rms") if with_rewards else ("obs_rms",):
            if isinstance(moments := vars(layer).get(name), RunningMeanStd):  # Gymnasium's wrappers
                found += [torch.as_tensor(moments.mean), torch.as_tensor(moments.var).sqrt()]
    for transform in transforms_of(env):
        found += _statistics_of_transform(transform, with_rewards)
    return torch.cat([tensor.detach().flatten().cpu().double() for tensor in found])


def _statistics_of_transform(transform: nn.Module, with_rewards: bool) -> list[Tensor]:
    found = []
    if isinstance(transform, ObservationNorm):
        found += [transform.loc, transform.scale]
    elif isinstance(transform, VecNorm | VecNormV2):
        for key in transform.in_keys:
            if with_rewards or "reward" not in str(key):
                found += [transform.loc.get(key), transform.scale.get(key)]
    return found


@note("rollout", keep=64)
def _statistics_after_rollouts(record: Record, rollout: TensorDictBase) -> Tensor:
    return _statistics(record.local_env, with_rewards=True)


@note("collection", keep=1)
def _drift_while_idle(record: Record) -> float | None:
    """How far the normalisers have moved since the last rollout, if at all."""
    history = record.notes(_statistics_after_rollouts)
    if not record.updates or len(history) != record.rollouts:
        return None
    now = _statistics(record.local_env, with_rewards=True)
    return float((now - history[-1]).norm()) or None


@note("first minibatch", keep=16)
def _layers_in_train_mode(record: Record, minibatch: TensorDictBase) -> int:
    return len(active_dropout(record.policy) + batch_statistics(record.policy))
