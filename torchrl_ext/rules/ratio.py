"""Rules on the likelihood ratio, which must be 1 before a rollout's first update.

These are the causes that the setup shows. The ``ratio`` package measures the ratio in a run.
"""

import contextlib
from collections.abc import Iterator
from typing import cast

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torch.distributions import Beta, Normal
from torchrl.envs import EnvBase
from torchrl.modules import ConsistentDropout
from torchrl.objectives import PPOLoss
from torchrl.objectives.value import VTrace

from torchrl_ext.common.networks import heads
from torchrl_ext.common.restore_state import SameState
from torchrl_ext.common.rollouts import path_of
from torchrl_ext.loop.estimators import ON_POLICY_LOSSES
from torchrl_ext.rules import policy_faults
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.policy_faults import NORMALISATION, RATIO_FAULTS
from torchrl_ext.rules.rule import Cause, rule


def _corrects_for_lag(loop: Forecast) -> bool:
    return any(isinstance(estimation.source.estimator, VTrace) for estimation in loop.estimations)


def _causes(loop: Forecast) -> Iterator[Cause]:
    """The reasons why the loss would score an action otherwise than the collector did."""
    acting = loop.facts.policy
    actor = cast(TensorDictModuleBase, getattr(loop.loss, "actor_network", None) or acting)
    if not heads(actor):  # no distribution, and so no ratio
        return
    action_keys = [key for head in heads(actor) for key in head.dist_sample_keys]
    rewriters = policy_faults.action_rewriters(acting, action_keys)
    rewriting = (
        "exploration noise" if policy_faults.exploration_noises(rewriters) else "changed actions"
    )
    # For each fault: whether it shows, and what it does to the ratio.
    faults = {
        "missing log-probability": (
            _lacks_log_probs(loop, acting or actor),
            "the collector stores none",
        ),
        "dropout": (_draws_new_masks(actor), "the loss scores with another mask"),
        "BatchNorm": (policy_faults.batch_statistics(actor), "a score depends on the other rows"),
        NORMALISATION: (
            _changes_its_inputs(actor, loop.env) or policy_faults.running_normalisers(actor),
            "the loss sees other inputs than the collector did",
        ),
        "init_random_frames": (
            loop.facts.warm_up > loop.trainer.collected_frames,
            "the first update is on random actions, with a stored log-probability of 0",
        ),
        "safe=True clipping": (
            policy_faults.clipping_heads(actor),
            "a clipped action keeps the log-probability of the unclipped one",
        ),
        rewriting: (rewriters, "the action is changed after it is scored"),
        "missing primer": (
            policy_faults.unprimed_states(actor, loop.env),
            "the actor acts on an empty memory at every step, but is scored with a full one",
        ),
    }
    for name, (shows, effect) in faults.items():
        if shows:
            yield Cause(f"with {name}, {effect}", RATIO_FAULTS[name].fix)


def _lacks_log_probs(loop: Forecast, acting: nn.Module) -> bool:
    """Whether something reads the old log-probabilities, and nothing can have stored them."""
    if loop.postproc is not None or loop.facts.user_ops("batch_process", "pre_epoch"):
        return False
    are_read = isinstance(loop.loss, PPOLoss) or _corrects_for_lag(loop)
    return are_read and not all(head.return_log_prob for head in heads(acting))


@torch.no_grad()
def _changes_its_inputs(actor: TensorDictModuleBase, env: EnvBase | None) -> bool:
    """Whether the actor writes over an input, and changes it again when the loss runs it again.

    Clipping an observation in place does no harm, for example, and halving it does.
    """
    keys = policy_faults.rewritten_inputs(actor)
    if keys and env is not None:
        # If it cannot be tried on made-up observations, the suspicion stands.
        with SameState(actor), contextlib.suppress(Exception):
            once = actor(env.observation_spec.rand().update(env.state_spec.rand()))
            twice = actor(once.clone())
            return bool((twice.select(*keys) != once.select(*keys)).any())
    return bool(keys)


def _draws_new_masks(actor: nn.Module) -> bool:
    """``ConsistentDropout`` stores its masks with the rollout, and so scores with the same."""
    layers = policy_faults.active_dropout(actor)
    return not all(isinstance(layer, ConsistentDropout) for layer in layers)


@rule("ratio does not start at 1", "wrong", "on-policy", so="the policy gradient is wrong.")
def in_a_policy_gradient(loop: Forecast) -> Iterator[Cause]:
    """The loss would score actions otherwise than the collector did, as with dropout, BatchNorm,
    added noise or ``init_random_frames``. The finding names the cause.
    """
    if isinstance(loop.loss, ON_POLICY_LOSSES):
        yield from _causes(loop)


@rule(
    "ratio does not start at 1",
    "unusual",
    "on-policy",
    so="your loss is wrong if it is a policy gradient.",
)
def in_another_loss(loop: Forecast) -> Iterator[Cause]:
    """A loss of your own would score actions otherwise than the collector did. It may not be a
    policy gradient.
    """
    if not isinstance(loop.loss, ON_POLICY_LOSSES):
        yield from _causes(loop)


@rule("lag", "unusual", "on-policy", so="the data is somewhat off-policy.", spoils="acting")
def lag(loop: Forecast) -> Iterator[Cause]:
    """An asynchronous collector acts on older weights, and the estimator is not ``VTrace``."""
    if loop.facts.lags and not _corrects_for_lag(loop):
        yield Cause("an asynchronous collector acts on older weights", RATIO_FAULTS["lag"].fix)


@rule(
    "ratio for each action dimension",
    "wrong",
    "on-policy",
    so="PPO clips each dimension by itself, and not the ratio of the action.",
)
def unsummed(loop: Forecast) -> Iterator[Cause]:
    """Torch's ``Normal`` or ``Beta`` gives PPO a log-probability for each action dimension."""
    if not isinstance(loop.loss, PPOLoss) or loop.env is None:
        return
    distributions = [head.distribution_class for head in heads(loop.loss.actor_network)]
    if distributions not in ([Normal], [Beta]):
        return
    specs = loop.env.full_action_spec_unbatched
    for key, spec in specs.items(include_nested=True, leaves_only=True):
        # The dimensions of an agent group are not those of one agent's action.
        group_key = path_of(key)[:-1]
        group = specs[group_key] if group_key else specs
        size = spec.shape[len(group.shape) :].numel()
        if size > 1:
            name = distributions[0].__name__
            yield Cause(
                f"torch's {name} gives {size} log-probabilities for one action",
                "Use IndependentNormal or TanhNormal, or wrap the distribution in "
                "Independent(..., 1), so that the log-probability is summed over the action.",
            )
