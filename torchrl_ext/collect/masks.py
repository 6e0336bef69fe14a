"""Find the action mask among the observations, so that random warm-up actions obey it."""

from collections.abc import Callable

import numpy as np
from tensordict import NestedKey, unravel_key
from tensordict.nn import TensorDictModuleBase

from torchrl_ext.collect.actions import Actions
from torchrl_ext.collect.arrays import Arrays, Tensors, to_array
from torchrl_ext.collect.observations import Observations
from torchrl_ext.common.networks import heads
from torchrl_ext.common.rollouts import path_of

TRIAL_ROWS = 64  # a policy that ignores a mask obeys so many by chance once in 2**64 times

Trial = Callable[[Arrays, int], Tensors]
"""Calls the policy on an observation with so many rows, and returns its outputs."""


def find_action_mask(
    policy: TensorDictModuleBase, observations: Observations, actions: Actions, trial: Trial
) -> NestedKey | None:
    """Return the key of the observation that says which actions are allowed, if there is one.

    That is one which the policy names as its mask, or else one that is called ``action_mask``, or
    else one that the policy is seen to obey.
    """
    if len(actions) > 1:
        return None
    [action] = actions.values()
    mask_shape = (sum(action.part.sizes),)
    candidates = [key for key, part in observations.parts.items() if part.space.shape == mask_shape]

    declared = _declared_masks(policy)
    named = [key for key in candidates if key in declared]
    named += [key for key in candidates if path_of(key)[-1] == "action_mask"]
    if named:
        return named[0]
    if len(observations.parts) == 1:  # the only observation is the state
        return None
    for key in candidates:
        if observations.holds_flags(key) and _is_obeyed(key, observations, actions, trial):
            return key
    return None


def _declared_masks(policy: TensorDictModuleBase) -> set[NestedKey]:
    """The keys that the policy's Q-value, exploration and distribution modules read a mask from."""
    keys = [getattr(module, "action_mask_key", None) for module in policy.modules()]
    for head in heads(policy):
        keys.append(dict(zip(head.dist_keys, head.in_keys, strict=True)).get("mask"))
    return {unravel_key(key) for key in keys if key}


def _is_obeyed(key: NestedKey, observations: Observations, actions: Actions, trial: Trial) -> bool:
    """Whether the policy always takes the one action that the observation under ``key`` allows."""
    [(action_key, action)] = actions.items()
    part = action.part
    allowed = np.arange(TRIAL_ROWS)[:, None] % part.sizes
    allowed = allowed.reshape(TRIAL_ROWS, *part.space.shape)
    observation = observations.made_up(TRIAL_ROWS)
    observation[key][:] = part.to_one_hot(allowed).reshape(TRIAL_ROWS, -1)
    try:
        chosen = trial(observation, TRIAL_ROWS)[action_key]
    except Exception as error:
        raise ValueError(
            f"random actions must obey an action mask, and {key!r} may be one, but the policy "
            "fails on made-up observations. If it is one, call it 'action_mask'. If not, give it "
            "a Box space with other bounds than 0 and 1."
        ) from error
    return np.array_equal(action.to_env(to_array(chosen)) - part.space.start, allowed)
