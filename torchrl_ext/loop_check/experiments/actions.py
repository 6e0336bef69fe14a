"""Actions are legal, and the policy and the loss fit the action space."""

import contextlib
import math
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, OneHot
from torchrl.envs import TransformedEnv

from torchrl_ext.common.networks import heads
from torchrl_ext.common.restore_state import SameState, same_random_state
from torchrl_ext.common.rollouts import flat_rows, key_name, path_of
from torchrl_ext.host.modules import action_spec_of
from torchrl_ext.loop_check.acting import acting, few, near
from torchrl_ext.loop_check.private_copy import PrivateCopy
from torchrl_ext.loop_check.probe import Probe
from torchrl_ext.loop_check.record import Record, note
from torchrl_ext.loop_check.rows import Key, Rows, after_step, before_step, count_of, leaves, named
from torchrl_ext.loop_check.stages import ACTING, OBJECTIVE, VALUE_TARGETS, Findings, applies_if
from torchrl_ext.loop_check.target_networks import target_pairs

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
ILLEGAL = ACTING.fault(
    "masked actions taken",
    meaning="The collector takes actions that the action mask forbids.",
    so="the environment gets illegal actions, and the learner trains on them.",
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
_UNBOUNDED = 1e30  # a spec without bounds has the largest float for them
LARGE_WEIGHT = 30  # drives a network against whatever limits its output


class Range(NamedTuple):
    """The bounds of a continuous action, in one dimension."""

    key: Key
    low: Tensor
    high: Tensor

    def excludes(self, actions: Tensor) -> Tensor:
        """Mark the rows of ``actions`` that lie outside, by more than rounding."""
        slack = 1e-4 * (self.high - self.low)
        return ((actions < self.low - slack) | (actions > self.high + slack)).any(-1)

    def __str__(self) -> str:
        return f"{self.low.min():.3g} to {self.high.max():.3g}"


@note("rollout", 8)
def policy_rows(record: Record, rollout: TensorDictBase) -> TensorDictBase | None:
    """Some whole rows in which the policy chose the action."""
    return None if record.is_warming_up else few(rollout).detach().clone().cpu()


def _action_spec(record: Record, inner: bool) -> Composite:
    """That of one environment: the innermost, or the one that the policy sees."""
    applies_if(record.simulators)
    env = record.env
    if env is None:
        return record.collector.getattr_env("full_action_spec_unbatched")
    if inner and isinstance(env, TransformedEnv):
        env = env.base_env
    return env.full_action_spec_unbatched


def ranges(record: Record, inner: bool = True) -> list[Range]:
    """The bounds of continuous actions: the innermost environment's, or the policy's."""
    bounds = []
    for key, spec in _action_spec(record, inner).items(True, True):
        if isinstance(spec, Bounded):
            low, high = spec.low.cpu().double().flatten(), spec.high.cpu().double().flatten()
            if (high - low).max() < _UNBOUNDED:
                bounds.append(Range(path_of(key), low, high))
    applies_if(bounds)
    return bounds


def _number_of_actions(record: Record) -> int:
    """The size of a single discrete action, or else 0."""
    first, *others = _action_spec(record, inner=False).values(True, True)
    return int(first.n) if type(first) in (Categorical, OneHot) and not others else 0


def _as_applied(record: Record, rows: TensorDictBase, key: Key) -> Tensor:
    """The actions after the environment's transforms."""
    if isinstance(env := record.env, TransformedEnv):
        with same_random_state(env.transform), SameState(env.transform):
            rows = env.transform.inv(rows.clone().cpu())
    return rows.get(key).reshape(len(rows), -1).cpu().double()


@ACTING.experiment("actions are in bounds")
def within_bounds(record: Record) -> Findings:
    """No action outside the bounds takes effect, and stored ones are on the policy's scale."""
    for bounds in ranges(record, inner=False) if record.had_rows else ():
        stored = record.drawn[bounds.key]
        outside = bounds.excludes(stored)
        if outside.any() and not bounds.excludes(record.seen[bounds.key]).any():
            yield OUT_OF_BOUNDS(
                f"{count_of(outside, 'stored actions')} lie outside the policy's bounds, as far "
                f"as {stored.abs().max():.3g}: the buffer holds actions on another scale"
            )
    applies_if(record.notes(policy_rows))
    rows = TensorDictBase.cat(record.notes(policy_rows))
    for bounds in ranges(record):
        actions = _as_applied(record, rows, bounds.key)
        outside = bounds.excludes(actions)
        if outside.sum() >= 4 and _takes_effect(record, rows, actions, bounds):
            yield OUT_OF_BOUNDS(
                f"{count_of(outside, 'actions')} lie outside the action space, from {bounds}, and "
                f"the environment does not clip them: they reach {actions.abs().max():.3g}"
            )


def _takes_effect(record: Record, rows: TensorDictBase, actions: Tensor, bounds: Range) -> bool:
    """Whether the next observations follow from the actions far better than from clipped ones."""
    before, after = record.observations(Rows.of(flat_rows(rows)))
    errors = []
    for applied in (actions, actions.clamp(bounds.low, bounds.high)):
        causes = torch.cat([before, applied, torch.ones(len(before), 1)], 1)
        factors = torch.linalg.lstsq(causes, after, driver="gelsd").solution
        errors.append((causes @ factors - after).norm(dim=0) + 1e-4 * after.norm(dim=0))
    return bool((errors[0] < 0.5 * errors[1]).any())


@ACTING.experiment("the policy spans the action space")
def covers(record: Record) -> Findings:
    """With large random weights, a copy of the policy reaches the bounds and goes no further."""
    applies_if(record.notes(policy_rows))
    rows, count = record.notes(policy_rows)[0], _number_of_actions(record)
    takes_probs = any("probs" in head.dist_keys for head in heads(record.policy))
    for key, scores in named(leaves(rows), "logits", "action_value").items():
        if scores.shape[-1] < count:
            yield TOO_NARROW(f"{key[-1]!r} has {scores.shape[-1]} entries for {count} actions")
        sums_to_one = (scores > 0).all() and near(scores.sum(-1), torch.ones(1)).all()
        if sums_to_one and len(scores.unique()) > scores.shape[-1] and not takes_probs:
            yield SQUASHED_TWICE(
                f"in all {len(scores)} rows, {key[-1]!r} is positive and sums to 1"
            )
    for bounds in () if count else ranges(record):
        extremes = _as_applied(record, _extremes(record, rows), bounds.key)
        least, most, span = extremes.amin(0), extremes.amax(0), bounds.high - bounds.low
        at_an_end = (extremes - least < 1e-3 * span) | (most - extremes < 1e-3 * span)
        is_limited = (at_an_end.double().mean(0) > 0.4) & (most > least)
        covered = most.minimum(bounds.high) - least.maximum(bounds.low)
        reach = f"with any weights, {key_name(bounds.key)!r} stays between {least.min():.3g} and "
        reach += f"{most.max():.3g}, and the action space's range is {bounds}"
        if (is_limited & (covered < 0.9 * span)).any():
            yield TOO_NARROW(reach)
        if (is_limited & (most - least > 1.5 * span)).any():
            yield OUT_OF_BOUNDS(f"the policy scales its actions beyond the bounds: {reach}")


def _extremes(record: Record, rows: TensorDictBase) -> TensorDictBase:
    """The policy's choices with large random weights."""
    applies_if(record.policy is not None)
    assert record.policy is not None
    policy, generator, found = PrivateCopy(record.policy).value, torch.Generator(), []
    # Added noise may go further than the policy can learn to. A distribution's draws count.
    draws = InteractionType.DETERMINISTIC if record.schedules else InteractionType.RANDOM
    for kind in [InteractionType.DETERMINISTIC, draws] * 8:
        for param in policy.parameters():
            param.data = LARGE_WEIGHT * torch.randn(param.shape, generator=generator).to(param)
        # A scale may overflow.
        with contextlib.suppress(ValueError), acting(policy, kind) as act:
            found.append(act(rows))
    applies_if(len(found) >= 8)
    return TensorDictBase.cat(found)


@OBJECTIVE.experiment("it fits the action space")
def loss_fits(record: Record) -> Findings:
    """The bounds of TD3's target actions, and SAC's target entropy, are the environment's."""
    loss = record.loss
    if isinstance(getattr(loss, "max_action", None), Tensor):
        bounds = ranges(record, inner=False)[0]
        low, high = loss.min_action.cpu().flatten(), loss.max_action.cpu().flatten()
        gap = (low - bounds.low).abs().max() + (high - bounds.high).abs().max()
        if gap > 0.05 * (bounds.high - bounds.low).max():
            yield OTHER_SPACE(
                f"the loss clips target actions to bounds of {low.min():.3g} and {high.max():.3g}, "
                f"and the space's are {bounds}"
            )
        return
    applies_if(getattr(getattr(loss, "log_alpha", None), "requires_grad", False))
    applies_if(hasattr(record.once(Probe).loss, "target_entropy"))
    target, count = float(record.once(Probe).loss.target_entropy), _number_of_actions(record)
    if count:
        least, most = 0.0, math.log(count)
    else:  # the uniform distribution has the most entropy
        widths = torch.cat([bounds.high - bounds.low for bounds in ranges(record, inner=False)])
        least, most = -math.inf, float(widths.log().sum())
    if not least <= target <= most:
        yield OTHER_SPACE(
            f"its target entropy is {target:.3g}, and a policy's lies between {least} and "
            f"{most:.3g}"
        )
    spec, action = action_spec_of(loss), record.minibatch.get(record.key("action"))
    sizes = action.shape[-1], action.numel() // record.minibatch.numel()
    is_automatic = isinstance(spec, Bounded) and target == -spec.shape.numel()
    if is_automatic and -target not in sizes:
        yield OTHER_SPACE(
            f"its target entropy is {target:.3g}, and an action has {sizes[0]} dimensions"
        )


@ACTING.experiment("actions are legal")
def obeys_the_mask(record: Record) -> Findings:
    """No action is taken that an action mask forbids."""
    rows = record.seen
    masks = named(before_step(rows), *_mask_names(record))
    applies_if(masks)
    for key in masks:
        mask = rows[key] != 0
        action = rows.get((*key[:-1], "action"), rows.get(record.key("action")))
        applies_if(action is not None and not mask.shape[1] % action.shape[1])
        assert action is not None
        if action.shape == mask.shape:
            forbidden = (action.bool() & ~mask).any(-1) & mask.any(-1)
        else:
            mask = mask.reshape(*action.shape, -1)
            forbidden = (~mask.gather(-1, action.long()[..., None])[..., 0] & mask.any(-1)).any(-1)
        if forbidden.any():
            yield ILLEGAL(f"{count_of(forbidden, 'actions')} are invalid under {key_name(key)!r}")


@VALUE_TARGETS.experiment("they obey the action mask")
def target_obeys_the_mask(record: Record) -> Findings:
    """A loss that bootstraps by itself gives another gradient for another next mask."""
    batch = record.minibatch
    masks = named(after_step(leaves(batch)), *_mask_names(record))
    applies_if(record.once(target_pairs) and record.key("advantage") not in batch)
    applies_if(not all(mask.all() for mask in masks.values()))
    first_only, second_only = batch.copy(), batch.copy()  # the best action cannot be both
    for key, mask in masks.items():
        actions = torch.arange(mask.shape[-1])
        first_only.set(key, (actions == 0).to(mask).expand_as(mask))
        second_only.set(key, (actions == 1).to(mask).expand_as(mask))
    if not record.once(Probe).depends_on(first_only, second_only):
        name = key_name(next(iter(masks)))
        yield TARGET_UNMASKED(f"changing {name!r} leaves the loss's gradient as it is")


def _mask_names(record: Record) -> list[str]:
    """The usual names of an action mask, and any that a network was given."""
    given = [getattr(network, "action_mask_key", None) for network in record.networks]
    return [*_ACTION_MASKS, *(path_of(key)[-1] for key in given if key)]
