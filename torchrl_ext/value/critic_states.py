"""Store the recurrent states of a critic that the collector does not run.

A slice of a trajectory starts from the state that is stored with its first step. The collector
stores the actor's, so a critic with an RNN of its own would start each slice from zeros, and the
loss would fit other values than those that the advantages came from.
"""

from functools import partial

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.modules import set_recurrent_mode

from torchrl_ext.common.networks import evaluating, state_keys
from torchrl_ext.loop.edits import Add, Edit
from torchrl_ext.loop.estimators import EstimatorSource
from torchrl_ext.loop.facts import Facts
from torchrl_ext.value.critic import check_marks_starts
from torchrl_ext.value.signals import find_time_dim, fit, read_ends


def critic_states(facts: Facts, sources: list[EstimatorSource]) -> list[Edit]:
    """Return an op for each critic whose states the collector's policy does not write."""
    acting = facts.policy or getattr(facts.loss, "actor_network", None)
    collected = state_keys(acting)
    edits: list[Edit] = []
    for source in sources:
        own = {key: new for key, new in state_keys(source.critic).items() if key not in collected}
        if own:
            edits.append(Add("batch_process", partial(with_states, source, own)))
    return edits


@torch.no_grad()
def with_states(
    source: EstimatorSource, keys: dict[NestedKey, NestedKey], rollout: TensorDictBase
) -> TensorDictBase:
    """Step the critic through ``rollout``, and store with each step the state before it.

    ``keys`` maps each state to the key of the next one. A trajectory starts from zeros.
    """
    critic, time_dim = source.critic, find_time_dim(rollout, source.time_dim)
    assert critic is not None
    check_marks_starts(rollout)
    done = read_ends(rollout, source.keys, time_dim).done
    ends = done.reshape(*rollout.batch_size, -1).all(-1).unbind(time_dim)
    steps = rollout.select(*critic.in_keys, strict=False).exclude(*keys).unbind(time_dim)
    following: dict[NestedKey, list[Tensor]] = {key: [] for key in keys}
    states: dict[NestedKey, Tensor] = {}
    with evaluating(critic), set_recurrent_mode(False):
        for step, ended in zip(steps, ends, strict=True):
            step = critic(step.clone().update(states))
            for key, next_key in keys.items():
                state = step.get(next_key)
                states[key] = state.masked_fill(fit(ended, state, next_key), 0)
                following[key].append(states[key])
    rollout = rollout.copy()
    for key, later in following.items():
        rollout.set(key, torch.stack([torch.zeros_like(later[0]), *later[:-1]], time_dim))
    return rollout
