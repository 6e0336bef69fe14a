"""Compare the actor's gradient with what its own distribution says that it should be."""

from dataclasses import replace

import torch
from tensordict import TensorDictBase
from tensordict.nn import CompositeDistribution
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.utils import get_total_norm
from torchrl.modules import set_recurrent_mode

from torchrl_ext.common.tensors import addresses
from torchrl_ext.loop.estimators import ON_POLICY_LOSSES
from torchrl_ext.loop_check.actor_and_critic import signal_key
from torchrl_ext.loop_check.experiments.objective import IGNORED, WRONG_SIGN
from torchrl_ext.loop_check.gradients import as_vector, cosine, differ
from torchrl_ext.loop_check.preconditions import applies_if, required
from torchrl_ext.loop_check.probe import LossProbe, probe_of, resized
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.stages import OBJECTIVE, Findings

WRONG_CLIPPING = OBJECTIVE.fault(
    "clipping on the wrong side",
    meaning="The clipped surrogate gives no gradient where the ratio has moved against the "
    "advantage.",
    so="an update that went the wrong way is never taken back.",
    fix="Multiply both the clipped and the unclipped ratio by the advantage, take the minimum "
    "of the two, and then negate it.",
)

_ROWS_FOR_ENTROPY = 256  # a loss may estimate the entropy from one sample in each row
_FAR_LOG_RATIO = 0.7  # a ratio of 2 or a half, beyond any usual clipping range


def _distribution(probe: LossProbe, batch: TensorDictBase) -> Distribution:
    """That of the actor's copy, with its graph."""
    actors = [module for module in probe.modules if hasattr(module, "get_dist")]
    applies_if(actors)
    with probe.isolated(), set_recurrent_mode(True):
        distribution: Distribution = actors[0].get_dist(batch.clone())  # type: ignore[operator]
    applies_if(not isinstance(distribution, CompositeDistribution))
    return distribution


@OBJECTIVE.experiment("good actions become more likely")
def follows_the_policy_gradient(record: Record) -> Findings:
    """Give the copy made-up advantages, at a ratio of 1 and then at ratios far from it.

    The part of its gradient that is due to them should point against the gradient of
    ``sum(advantage * log_prob)``, or else the sign is wrong. Clipping should stop that part only
    where the ratio has moved with the advantage, or else it is on the wrong side.
    """
    probe, batch = probe_of(record), record.minibatch
    advantage_key, log_prob_key = record.key("advantage"), record.key("sample_log_prob")
    stored_advantage = required(batch.get(advantage_key, None))
    action = required(batch.get(record.key("action"), None))
    log_prob = _distribution(probe, batch).log_prob(action)
    applies_if(log_prob.numel() == stored_advantage.numel())

    advantage = probe.noise(log_prob)
    advantage = (advantage - advantage.mean()) / advantage.std()  # in case the loss normalises
    gains = log_prob * advantage
    actor = probe.gradients(gains)
    applies_if(actor)
    policy_gradient = as_vector(actor, actor)
    # For a policy that is all but certain, the rows' gradients cancel or vanish.
    positive_half = get_total_norm(probe.gradients(gains[advantage > 0]).values())
    applies_if(policy_gradient.norm() > max(1e-2 * float(positive_half), 1e-4))

    def gradient_at(advantage: Tensor, log_ratio: Tensor | float) -> Tensor:
        other = batch.copy().set(advantage_key, advantage.reshape(stored_advantage.shape))
        if log_prob_key in batch:
            old_log_prob = log_prob.detach() - log_ratio
            other.set(log_prob_key, old_log_prob.reshape(batch.get(log_prob_key).shape))
        return probe.objective_gradient(other, actor)

    # The entropy's and the critic's terms cancel in the difference.
    at_ratio_one = gradient_at(advantage, 0)
    by_advantage = (at_ratio_one - gradient_at(-advantage, 0)) / 2
    applies_if(by_advantage.any())
    if (agreement := cosine(by_advantage, policy_gradient)) > 0.5:
        yield WRONG_SIGN(
            f"the loss's gradient points along the policy gradient (cosine {agreement:.2f}), and "
            "good actions become less likely"
        )

    # Move some rows' ratios far against their advantage, and see whether their share vanishes.
    factor = float(by_advantage @ policy_gradient / policy_gradient.square().sum())
    for sign, rows in (("positive", advantage > 0), ("negative", advantage < 0)):
        share = factor * as_vector(probe.gradients(gains[rows]), actor)
        log_ratio = torch.where(rows, -_FAR_LOG_RATIO * advantage.sign(), 0)
        lost = at_ratio_one - gradient_at(advantage, log_ratio)
        if (lost - share).norm() < 1e-2 * share.norm():
            yield WRONG_CLIPPING(
                f"for a {sign} advantage, the clipped surrogate gives no gradient where the ratio "
                "has moved far against it"
            )


@OBJECTIVE.experiment("entropy is not punished")
def entropy_is_not_punished(record: Record) -> Findings:
    """Give the copy advantages of 0 and a critic of zeros, so that the actor has nothing to gain.

    What is left of its gradient should not lower the entropy, or else that term's sign is wrong.
    Without advantages, as in SAC, zeroing the critic should change the actor's gradient, or else
    none flows from the critic through the action.
    """
    probe, action = probe_of(record), record.key("action")
    repeats = _ROWS_FOR_ENTROPY // record.minibatch.numel() + 1
    batch = resized(record.minibatch, repeats * len(record.minibatch))
    applies_if(action in batch)
    if record.has_advantages:
        batch.set(record.key("advantage"), torch.zeros_like(batch.get(record.key("advantage"))))
    else:
        applies_if(not isinstance(record.loss, ON_POLICY_LOSSES))  # it would estimate its own

    actor = probe.gradients(_entropy(probe, batch))
    applies_if(actor)
    in_actor = addresses(actor)
    critic = [
        param for param in probe.copies if param.ndim > 1 and param.data_ptr() not in in_actor
    ]
    with_critic = probe.objective_gradient(batch, actor)
    with probe.with_params(critic, torch.zeros_like):
        without_critic = probe.objective_gradient(batch, actor)
        on_other_actions = probe.objective_gradient(probe.perturbed(batch, [action]), actor)
    applies_if(not differ(without_critic, on_other_actions))  # imitation does lower the entropy

    if (agreement := cosine(without_critic, as_vector(actor, actor))) > 0.9:
        yield WRONG_SIGN(
            "with nothing to gain, an update lowers the policy's entropy: the entropy term is "
            f"added where it should be subtracted (cosine {agreement:.2f})"
        )
    if record.has_advantages or not critic or differ(with_critic, without_critic):
        return
    if probe.tells_apart(batch, probe.perturbed(batch, [signal_key(record)])):  # a critic learns
        yield replace(
            IGNORED("the actor's gradient is the same whatever the critic's weights are"),
            fix="Let the gradient flow from the critic through the action: draw it with rsample(), "
            "not sample(), and do not detach it or the critic's output.",
        )


def _entropy(probe: LossProbe, batch: TensorDictBase) -> Tensor:
    """That of the actor's copy in each row, estimated from samples if it has no closed form."""
    distribution = _distribution(probe, batch)
    with probe.isolated():
        try:
            return distribution.entropy()
        except NotImplementedError:
            return -distribution.log_prob(distribution.rsample(torch.Size([8])))
