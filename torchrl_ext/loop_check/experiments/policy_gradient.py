"""Override the actor's gradient against what its own distribution says that it should be."""

from dataclasses import replace

import torch
from tensordict import TensorDictBase
from tensordict.nn import CompositeDistribution
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.utils import get_total_norm
from torchrl.modules import set_recurrent_mode

from torchrl_ext.loop.estimators import ON_POLICY_LOSSES
from torchrl_ext.loop_check.experiments.objective import IGNORED, WRONG_SIGN, signal_key
from torchrl_ext.loop_check.probe import Probe, as_vector, differ, resized
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.stages import OBJECTIVE, Findings, applies_if
from torchrl_ext.loop_check.step_log import cosine

OPTIMISTIC = OBJECTIVE.fault(
    "clipping on the wrong side",
    meaning="The clipped surrogate gives no gradient where the ratio has moved against the "
    "advantage.",
    so="an update that went the wrong way is never taken back.",
    fix="Multiply both the clipped and the unclipped ratio by the advantage, take the minimum "
    "of the two, and then negate it.",
)

_ROWS_FOR_ENTROPY = 256  # a loss may estimate the entropy from one sample in each row
_FAR_RATIO = 0.7  # as a logarithm; beyond any usual clipping range


def _distribution(probe: Probe, batch: TensorDictBase) -> Distribution:
    """That of the actor's copy, with its graph."""
    actors = [module for module in probe.modules if hasattr(module, "get_dist")]
    applies_if(actors)
    with probe.apart(), set_recurrent_mode(True):
        distribution: Distribution = actors[0].get_dist(batch.clone())  # type: ignore[operator]
    applies_if(not isinstance(distribution, CompositeDistribution))
    return distribution


@OBJECTIVE.experiment("good actions become more likely")
def climbs(record: Record) -> Findings:
    """The advantage adds minus the policy gradient, and clipping stops it on one side only."""
    probe, batch = record.once(Probe), record.minibatch
    key, old = record.key("advantage"), record.key("sample_log_prob")
    applies_if(key in batch and record.key("action") in batch)
    log_prob = _distribution(probe, batch).log_prob(batch.get(record.key("action")))
    applies_if(log_prob.numel() == batch.get(key).numel())
    advantage = probe.noise(log_prob)
    advantage = (advantage - advantage.mean()) / advantage.std()
    gains = log_prob * advantage
    wanted = probe.gradients([gains])
    applies_if(wanted)
    right = as_vector(wanted, wanted)
    scale = get_total_norm(probe.gradients([gains[advantage > 0]]).values())
    applies_if(
        right.norm() > max(1e-2 * float(scale), 1e-4)
    )  # or else the policy is all but certain

    def gradient(advantage: Tensor, log_ratio: Tensor | float) -> Tensor:
        other = batch.copy().set(key, advantage.reshape(batch.get(key).shape))
        if old in batch:
            other.set(old, (log_prob.detach() - log_ratio).reshape(batch.get(old).shape))
        return as_vector(probe.gradients([probe.objective(other)]), wanted)

    at_one = gradient(advantage, 0)
    made = at_one - gradient(-advantage, 0)
    applies_if(made.any())
    if (agreement := cosine(made, right)) > 0.5:
        yield WRONG_SIGN(
            f"the loss's gradient points along the policy gradient (cosine {agreement:.2f}), and "
            "good actions become less likely"
        )
    # Where the ratio has gone far against the advantage, no objective may stop pulling.
    factor = float(made @ right / right.square().sum()) / 2
    for sign, rows in (("positive", advantage > 0), ("negative", advantage < 0)):
        pull = factor * as_vector(probe.gradients([gains[rows]]), wanted)
        change = gradient(advantage, -_FAR_RATIO * advantage.sign() * rows) - at_one
        if (change + pull).norm() < 1e-2 * pull.norm():
            yield OPTIMISTIC(
                f"for a {sign} advantage, the clipped surrogate gives no gradient where the ratio "
                "has moved far against it"
            )


@OBJECTIVE.experiment("entropy is not punished")
def with_nothing_to_gain(record: Record) -> Findings:
    """With no advantage and a critic of zeros, only entropy is left in the actor's gradient."""
    probe, action = record.once(Probe), record.key("action")
    batch = resized(
        record.minibatch,
        len(record.minibatch) * (_ROWS_FOR_ENTROPY // record.minibatch.numel() + 1),
    )
    has_advantage = record.key("advantage") in batch
    applies_if(
        has_advantage or not isinstance(record.loss, ON_POLICY_LOSSES)
    )  # it estimates by itself
    if has_advantage:
        batch.set(record.key("advantage"), torch.zeros_like(batch.get(record.key("advantage"))))
    distribution = _distribution(probe, batch)
    with probe.apart():
        try:
            entropy = distribution.entropy()
        except NotImplementedError:
            entropy = -distribution.log_prob(distribution.rsample(torch.Size([8])))
    actor = probe.gradients([entropy])
    acting = set(map(Tensor.data_ptr, actor))
    critics = [param for param in probe.copies if param.ndim > 1 and param.data_ptr() not in acting]
    applies_if(actor and action in batch)

    def gradient(batch: TensorDictBase) -> Tensor:
        return as_vector(probe.gradients([probe.objective(batch)]), actor)

    guided = gradient(batch)
    with probe.with_weights(critics, torch.zeros_like):
        left = gradient(batch)
        imitates = differ(left, gradient(probe.moved(batch, [action])))
    applies_if(not imitates)
    if (agreement := cosine(left, as_vector(actor, actor))) > 0.9:
        yield WRONG_SIGN(
            "with nothing to gain, an update lowers the policy's entropy: the entropy term is "
            f"added where it should be subtracted (cosine {agreement:.2f})"
        )
    is_guided = has_advantage or differ(guided, left)
    if (
        critics
        and not is_guided
        and probe.depends_on(batch, probe.moved(batch, [signal_key(record)]))
    ):
        finding = IGNORED("the actor's gradient is the same whatever the critic's weights are")
        yield replace(
            finding,
            fix="Let the gradient flow from the critic through the action: draw it with rsample(), "
            "not sample(), and do not detach it or the critic's output.",
        )
