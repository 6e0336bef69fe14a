"""Find out whether a policy takes discrete observations one-hot or as indices, by trying both."""

from collections.abc import Callable, Collection, Iterable

import torch
from tensordict import NestedKey

from torchrl_ext.collect.actions import Actions
from torchrl_ext.collect.arrays import Tensors
from torchrl_ext.collect.observations import Encoding

Trial = Callable[[Encoding, int], Tensors]
"""Calls the policy on so many rows in an encoding, and raises unless it acts on each row."""


class NoEncodingFits(Exception):
    """The policy fails in every encoding. Its arguments are those errors."""


def choose_encoding(
    trial: Trial,
    encodings: Iterable[Encoding],
    num_envs: int,
    actions: Actions,
    observed: Collection[NestedKey],
) -> tuple[Encoding, Tensors]:
    """Return the encoding that the policy means, and its outputs in that encoding.

    Args:
        trial: Tries the policy.
        encodings: Those to try, the most usual first.
        num_envs: The rows of a real observation.
        actions: The parts of the action space.
        observed: The keys of the observation.

    Raises:
        NoEncodingFits: If the policy acts in none of them.
        ValueError: If it acts in several, and differently.
    """
    fitting, errors = _try_each(trial, encodings, num_envs)
    if not fitting:
        raise NoEncodingFits(*errors)
    if len(fitting) > 1:
        # With as many environments as states, their indices pass for one one-hot vector.
        with_another_row, _ = _try_each(trial, fitting, num_envs + 1)
        candidates = with_another_row or fitting
    else:
        candidates = fitting

    # An embedding takes a one-hot vector for so many indices, and chooses an action for each.
    action_key, action = next(iter(actions.items()))
    action_dims = {encoding: outputs[action_key].ndim for encoding, outputs in candidates.items()}
    fewest_dims = min(action_dims.values())
    first, *others = (encoding for encoding in candidates if action_dims[encoding] == fewest_dims)
    if not all(acts_alike(candidates[first], candidates[other], observed) for other in others):
        raise ValueError(
            "the policy takes Discrete observations both one-hot and as indices, and acts "
            "differently on them. Say which it means, with one_hot_observations=True or False."
        )

    # Only what is stored differs, and GymWrapper would encode it like the action.
    acts_by_index = action.is_discrete and fewest_dims == 1
    chosen = () if acts_by_index and () in others else first
    return chosen, fitting[chosen]


def acts_alike(first: Tensors, second: Tensors, observed: Collection[NestedKey]) -> bool:
    """Whether two outputs of a policy agree in the keys that they share.

    The ``observed`` keys do not count, since recurrent modules write back all that they are given.
    """
    keys = (first.keys() & second.keys()) - set(observed)
    return all(torch.equal(first[key], second[key]) for key in keys)


def _try_each(
    trial: Trial, encodings: Iterable[Encoding], rows: int
) -> tuple[dict[Encoding, Tensors], list[Exception]]:
    """Return the outputs for each encoding that the policy can act on, and the others' errors."""
    fitting, errors = {}, []
    for encoding in encodings:
        try:
            fitting[encoding] = trial(encoding, rows)
        except Exception as error:
            errors.append(error)
    return fitting, errors
