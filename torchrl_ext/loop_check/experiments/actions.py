"""Actions are legal, and the policy and the loss fit the action space."""

import contextlib
import math

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from torch import Tensor
from torchrl.data import Bounded

from torchrl_ext.common.networks import heads
from torchrl_ext.common.rollouts import flat_rows, key_name, path_of
from torchrl_ext.host.modules import action_spec_of
from torchrl_ext.loop_check.action_spaces import Bounds, as_applied, bounds_of, number_of_actions
from torchrl_ext.loop_check.notes import note
from torchrl_ext.loop_check.policy_copy import PolicyCopy, few_rows
from torchrl_ext.loop_check.preconditions import applies_if, required
from torchrl_ext.loop_check.probe import LARGE_WEIGHT, probe_of
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import (
    RowTable,
    after_step,
    before_step,
    count_of,
    named,
    near,
    tensors_by_key,
)
from torchrl_ext.loop_check.stages import ACTING, OBJECTIVE, VALUE_TARGETS, Findings
from torchrl_ext.loop_check.target_networks import target_pairs
from torchrl_ext.rules.collection import unmasked_noise

OUT_OF_BOUNDS = ACTING.fault(
    "actions out of bounds",
    meaning="Actions outside the action space reach the environment unclipped, or are stored on "
    "another scale.",
    so="the environment is driven outside the range that it was made for.",
    fix="Use TanhNormal with the spec's low and high, give a noise module the spec, or clip in the "
    "environment with ClipTransform(in_keys_inv=['action']) or Gymnasium's ClipAction.",
)
TOO_NARROW = ACTING.fault(
    "actions cannot cover the space",
    meaning="With any weights, the policy cannot reach part of the action space.",
    so="some actions are never taken, however good they are.",
    fix="Size the network's output from the action spec, and give TanhNormal or TanhModule the "
    "spec's low and high, or rescale the action in the environment.",
)
SQUASHED_TWICE = ACTING.fault(
    "probabilities as logits",
    meaning="The logits or the action values are positive and sum to 1.",
    so="they are squashed a second time, and the policy can never become sure.",
    fix="Remove the Softmax from the network's end, or pass its output as probs.",
)
ILLEGAL = ACTING.fault_of(
    unmasked_noise,
    meaning="The collector takes actions that the action mask forbids.",
    fix="Give action_mask_key to the actor and to its EGreedyModule, or use MaskedCategorical. "
    "For warm-up, append ActionMask() to the environment.",
)
OTHER_SPACE = OBJECTIVE.fault(
    "loss has another action space",
    meaning="The loss's action bounds or target entropy do not fit the environment.",
    so="the loss aims at a policy that does not fit the environment.",
    fix="Give the loss the environment's action_spec. A target entropy is about minus the number "
    "of action dimensions, or a share of log(n) for n discrete actions.",
)
TARGET_UNMASKED = VALUE_TARGETS.fault(
    "target ignores the action mask",
    meaning="The value target is the same whichever next actions are legal.",
    so="the target takes the maximum over illegal actions, whose values are never trained.",
    fix="Give the loss's Q actor action_mask_key, so that it masks the next state's values too.",
)

_ACTION_MASKS = ("action_mask", "action_masks", "avail_actions", "legal_actions", "valid_actions")
_DRAWS = 16  # of large weights
_SATURATED = 0.4  # of the actions; an output without a limit has only a few at its extremes
_NARROW, _WIDE = 0.9, 1.5  # the range of a policy's actions, as a multiple of the space's


@note("rollout", keep=8)
def policy_rows(record: Record, rollout: TensorDictBase) -> TensorDictBase | None:
    """Some whole rows of a rollout in which the policy chose the actions."""
    return None if record.is_warming_up else few_rows(rollout).detach().clone().cpu()


@ACTING.experiment("actions are in bounds")
def actions_are_in_bounds(record: Record) -> Findings:
    """Hold the collected actions, and those that were in the buffer before, against the bounds.

    Many environments clip their actions, so one outside is a fault only if it takes effect. Older
    rows that lie outside, where no new one does, were stored on another scale.
    """
    if record.had_rows:
        for bounds in bounds_of(record):
            stored = record.drawn[bounds.key]
            if not bounds.exclude(record.seen[bounds.key]).any():
                yield from OUT_OF_BOUNDS.in_rows(
                    bounds.exclude(stored),
                    "stored actions lie outside the policy's bounds, as far as "
                    f"{stored.abs().max():.3g}: the buffer holds actions on another scale",
                )
    rows = TensorDictBase.cat(record.required_notes(policy_rows))
    for bounds in bounds_of(record, innermost=True):
        actions = as_applied(record, rows, bounds.key)
        outside = bounds.exclude(actions)
        if outside.sum() >= 4 and _takes_effect(record, rows, actions, bounds):
            yield OUT_OF_BOUNDS(
                f"{count_of(outside, 'actions')} lie outside the action space, from {bounds}, and "
                f"the environment does not clip them: they reach {actions.abs().max():.3g}"
            )


def _takes_effect(record: Record, rows: TensorDictBase, actions: Tensor, bounds: Bounds) -> bool:
    """Whether a linear model predicts some next feature far better from the unclipped actions."""
    before, after = record.observations(RowTable.of(flat_rows(rows)))

    def errors(applied: Tensor) -> Tensor:
        causes = torch.cat([before, applied, torch.ones(len(before), 1)], 1)
        factors = torch.linalg.lstsq(causes, after, driver="gelsd").solution
        rounding = 1e-4 * after.norm(dim=0)
        return (causes @ factors - after).norm(dim=0) + rounding

    return bool((errors(actions) < 0.5 * errors(actions.clamp(bounds.low, bounds.high))).any())


@ACTING.experiment("the policy spans the action space")
def policy_spans_the_space(record: Record) -> Findings:
    """Look at a discrete policy's scores, and give a copy of a continuous one large weights.

    There should be a score for each action, not yet normalised. A continuous action that saturates
    should do so at the bounds. If not, the network's end does not fit the action space.
    """
    rows = record.required_notes(policy_rows)[0]
    count = number_of_actions(record)
    takes_probs = any("probs" in head.dist_keys for head in heads(record.policy))
    for key, scores in named(tensors_by_key(rows), "logits", "action_value").items():
        if scores.shape[-1] < count:
            yield TOO_NARROW(f"{key[-1]!r} has {scores.shape[-1]} entries for {count} actions")
        if not takes_probs and _are_probabilities(scores):
            yield SQUASHED_TWICE(
                f"in all {len(scores)} rows, {key[-1]!r} is positive and sums to 1"
            )
    if not count:
        for bounds in bounds_of(record, innermost=True):
            extremes = as_applied(record, _act_with_large_weights(record, rows), bounds.key)
            yield from _check_range(extremes, bounds)


def _are_probabilities(scores: Tensor) -> bool:
    """Scores that are the same in every row, as from a constant start, may sum to 1 by chance."""
    sums_to_one = ((scores > 0).all(-1) & near(scores.sum(-1), torch.ones(1))).all()
    return bool(sums_to_one) and len(scores.unique()) > scores.shape[-1]


def _act_with_large_weights(record: Record, rows: TensorDictBase) -> TensorDictBase:
    policy = PolicyCopy(required(record.policy))
    generator = torch.Generator()
    # Added noise may go further than the policy can learn to. A distribution's draws count.
    sampling = InteractionType.DETERMINISTIC if record.schedules else InteractionType.RANDOM
    results = []
    for mode in [InteractionType.DETERMINISTIC, sampling] * (_DRAWS // 2):
        for param in policy.module.parameters():
            param.data = LARGE_WEIGHT * torch.randn(param.shape, generator=generator).to(param)
        with contextlib.suppress(ValueError):  # a distribution's scale may overflow
            results.append(policy.act(rows, mode))
    applies_if(len(results) >= _DRAWS // 2)
    return TensorDictBase.cat(results)


def _check_range(actions: Tensor, bounds: Bounds) -> Findings:
    """Compare the limits at which ``[rows, features]`` actions saturate with the bounds."""
    least, most = actions.amin(0), actions.amax(0)
    to_a_limit = torch.minimum(actions - least, most - actions)
    at_a_limit = to_a_limit < 1e-3 * bounds.width
    saturates = (at_a_limit.double().mean(0) > _SATURATED) & (most > least)
    covered = most.minimum(bounds.high) - least.maximum(bounds.low)
    evidence = (
        f"with any weights, {key_name(bounds.key)!r} stays between {least.min():.3g} and "
        f"{most.max():.3g}, and the action space's range is {bounds}"
    )
    if (saturates & (covered < _NARROW * bounds.width)).any():
        yield TOO_NARROW(evidence)
    if (saturates & (most - least > _WIDE * bounds.width)).any():
        yield OUT_OF_BOUNDS(f"the policy scales its actions beyond the bounds: {evidence}")


@OBJECTIVE.experiment("it fits the action space")
def loss_fits_the_space(record: Record) -> Findings:
    """Read the bounds of TD3's target actions, or SAC's target entropy, from the loss.

    The bounds should be the environment's, and the entropy one that a policy on its actions can
    have. If not, the loss was built for another action space.
    """
    if isinstance(getattr(record.loss, "max_action", None), Tensor):
        return _check_target_bounds(record)
    return _check_target_entropy(record)


def _check_target_bounds(record: Record) -> Findings:
    bounds = bounds_of(record)[0]
    low, high = record.loss.min_action.cpu().flatten(), record.loss.max_action.cpu().flatten()
    gap = (low - bounds.low).abs().max() + (high - bounds.high).abs().max()
    if gap > 0.05 * bounds.width.max():
        yield OTHER_SPACE(
            f"the loss clips target actions to bounds of {low.min():.3g} and {high.max():.3g}, "
            f"and the space's are {bounds}"
        )


def _check_target_entropy(record: Record) -> Findings:
    tunes_alpha = getattr(getattr(record.loss, "log_alpha", None), "requires_grad", False)
    applies_if(tunes_alpha)
    # From the copy, since TorchRL computes and stores it when it is first read.
    target = float(required(getattr(probe_of(record).loss, "target_entropy", None)))
    # The uniform distribution has the most entropy.
    if count := number_of_actions(record):
        least, most = 0.0, math.log(count)
    else:
        least = -math.inf
        most = sum(float(bounds.width.log().sum()) for bounds in bounds_of(record))
    if not least <= target <= most:
        yield OTHER_SPACE(
            f"its target entropy is {target:.3g}, and a policy's lies between {least} and "
            f"{most:.3g}"
        )
    spec = action_spec_of(record.loss)
    action = record.minibatch.get(record.key("action"))
    per_agent, per_row = action.shape[-1], action.numel() // record.minibatch.numel()
    is_automatic = isinstance(spec, Bounded) and target == -spec.shape.numel()
    if is_automatic and -target not in (per_agent, per_row):
        yield OTHER_SPACE(
            f"its target entropy is {target:.3g}, and an action has {per_agent} dimensions"
        )


@ACTING.experiment("actions are legal")
def actions_are_legal(record: Record) -> Findings:
    """Look up each stored action in its row's action mask.

    The mask should allow it, unless it allows none. If not, the actor, its exploration module or
    the warm-up does not know of the mask.
    """
    rows = record.seen
    masks = named(before_step(rows), *_mask_names(record))
    applies_if(masks)
    for key, mask in masks.items():
        allowed = mask != 0
        action = required(rows.get((*key[:-1], "action"), rows.get(record.key("action"))))
        applies_if(allowed.shape[1] % action.shape[1] == 0)
        if action.shape == allowed.shape:  # one-hot
            forbidden = (action.bool() & ~allowed).any(-1) & allowed.any(-1)
        else:  # an index for each agent
            allowed = allowed.reshape(*action.shape, -1)
            is_allowed = allowed.gather(-1, action.long()[..., None])[..., 0]
            forbidden = (~is_allowed & allowed.any(-1)).any(-1)
        yield from ILLEGAL.in_rows(forbidden, f"actions are invalid under {key_name(key)!r}")


@VALUE_TARGETS.experiment("they obey the action mask")
def targets_obey_the_mask(record: Record) -> Findings:
    """Call the copy with only the first next action legal, and then with only the second.

    The best action cannot be both, so a loss that bootstraps by itself should give two gradients.
    If it gives one, its maximum runs over illegal actions too.
    """
    batch = record.minibatch
    masks = named(after_step(tensors_by_key(batch)), *_mask_names(record))
    applies_if(target_pairs(record) and not record.has_advantages)
    applies_if(not all(mask.all() for mask in masks.values()))
    first_only, second_only = batch.copy(), batch.copy()
    for key, mask in masks.items():
        actions = torch.arange(mask.shape[-1])
        first_only.set(key, (actions == 0).to(mask).expand_as(mask))
        second_only.set(key, (actions == 1).to(mask).expand_as(mask))
    if not probe_of(record).tells_apart(first_only, second_only):
        name = key_name(next(iter(masks)))
        yield TARGET_UNMASKED(f"changing {name!r} leaves the loss's gradient as it is")


def _mask_names(record: Record) -> list[str]:
    """The usual names of an action mask, and any that a network was given."""
    return [*_ACTION_MASKS, *(path_of(key)[-1] for key in record.mask_keys)]
