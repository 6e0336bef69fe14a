"""Store the recurrent states of a critic that the collector does not run.

A slice of a trajectory starts from the state that is stored with its first step. The collector
stores the actor's, so a critic with an RNN of its own would start each slice from zeros, and the
loss would fit other values than those that the advantages came from.
"""

from collections import defaultdict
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
from torchrl_ext.value.signals import expand_like, read_ends


def critic_state_edits(facts: Facts, sources: list[EstimatorSource]) -> list[Edit]:
    """Return an op for each critic whose states the collector's policy does not write."""
    collected = state_keys(facts.policy or getattr(facts.loss, "actor_network", None))
    edits: list[Edit] = []
    for source in sources:
        states = state_keys(source.critic)
        missing = {key: states[key] for key in states if key not in collected}
        if missing:
            edits.append(Add("batch_process", partial(_with_states, source, missing)))
    return edits


@torch.no_grad()
def _with_states(
    source: EstimatorSource, keys: dict[NestedKey, NestedKey], rollout: TensorDictBase
) -> TensorDictBase:
    """Step the critic through ``rollout``, and return a copy with the state before each step.

    ``keys`` maps each state to the key of the next one. A trajectory starts from zeros, and so
    does the rollout.
    """
    critic = source.critic
    assert critic is not None
    check_marks_starts(rollout)
    done, _, time_dim = read_ends(rollout, source.keys, source.time_dim)
    ended = done.reshape(*rollout.batch_size, -1).all(-1)
    inputs = rollout.select(*critic.in_keys, strict=False).exclude(*keys)

    states: dict[NestedKey, Tensor] = {}
    next_states: dict[NestedKey, list[Tensor]] = defaultdict(list)
    with evaluating(critic), set_recurrent_mode(False):
        for step, has_ended in zip(inputs.unbind(time_dim), ended.unbind(time_dim), strict=True):
            step = critic(step.clone().update(states))
            for key, next_key in keys.items():
                state = step.get(next_key)
                states[key] = state.masked_fill(expand_like(has_ended, state, next_key), 0)
                next_states[key].append(states[key])

    rollout = rollout.copy()
    for key, sequence in next_states.items():
        rollout.set(key, torch.stack([torch.zeros_like(sequence[0]), *sequence[:-1]], time_dim))
    return rollout
