"""Have ``VTrace`` weigh each step by the action that was taken.

V-trace (Espeholt et al. 2018, arXiv:1802.01561) corrects for an older behaviour policy mu with the
ratio ``pi(a | s) / mu(a | s)``, where a is the stored action.

TorchRL's fault: ``VTrace`` draws a new action from pi, and puts that one's probability in the
numerator. The value hooks run it through :func:`scoring_stored_actions`.
"""

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import CompositeDistribution, set_composite_lp_aggregate
from torch import Tensor
from torchrl.modules import set_recurrent_mode
from torchrl.objectives.value import VTrace

from torchrl_ext.common.networks import evaluating, is_recurrent
from torchrl_ext.common.rollouts import declared_keys
from torchrl_ext.host.modules import ScoredActor, shallow_copy

FIX = "VTrace scores the stored action, where it would draw a new one."


def scoring_stored_actions(vtrace: VTrace, data: TensorDictBase, valid: Tensor | None) -> VTrace:
    """Return a shallow copy of ``vtrace`` that is right for this one rollout.

    Args:
        vtrace: The estimator. It is not changed.
        data: The rollout, with its actions and their log-probabilities.
        valid: The mask of what is not padding, in the shape of the rewards, or None.

    Returns:
        An estimator to be called on ``data``, with a deterministic exploration type.
    """
    actor = vtrace.actor_network
    action_keys: list[NestedKey] = list(actor.dist_sample_keys)
    log_prob_keys = declared_keys(vtrace, "sample_log_prob")
    for key in action_keys + log_prob_keys:
        if key not in data:
            raise KeyError(
                f"VTrace needs {key!r}, which the rollout lacks. Build the actor with "
                "return_log_prob=True, and name its log-probability with the estimator's "
                "set_keys(sample_log_prob=...)."
            )

    with evaluating(actor), set_recurrent_mode(is_recurrent(actor)):
        distribution = actor.get_dist(data.select(*actor.in_keys, strict=False).copy())
    if isinstance(distribution, CompositeDistribution):
        with set_composite_lp_aggregate(True):
            log_prob = distribution.log_prob(data.select(*action_keys))
    else:
        log_prob = distribution.log_prob(data.get(action_keys[0]))
    if valid is not None:
        log_prob = log_prob.reshape(valid.shape).masked_fill(~valid, 0)
    return shallow_copy(vtrace, actor_network=ScoredActor(log_prob))
