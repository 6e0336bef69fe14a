"""The collector explores as its distribution or its schedule says, and the schedule advances."""

import math
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from torch import Tensor, nn
from torchrl.modules import AdditiveGaussianModule, EGreedyModule, NoisyLinear

from torchrl_ext.common.origins import is_library_code
from torchrl_ext.common.restore_state import SameState
from torchrl_ext.loop_check.acting import acting, few, near
from torchrl_ext.loop_check.experiments.actions import ranges
from torchrl_ext.loop_check.private_copy import PrivateCopy
from torchrl_ext.loop_check.record import Record, lasting, note
from torchrl_ext.loop_check.rows import count_of, flat, leaves
from torchrl_ext.loop_check.stages import ACTING, VARIETY, Findings, applies_if, wait_until
from torchrl_ext.rules.objects import objects_in

GREEDY = ACTING.fault(
    "no exploration",
    meaning="The collector takes greedy actions, though its policy or its schedule is random.",
    so="the learner never sees what other actions would earn.",
    fix="Leave the collector's exploration_type at RANDOM, and put the exploration module last in "
    "the collector's policy: TensorDictSequential(actor, module).",
)
BIASED = ACTING.fault(
    "exploration noise is biased",
    meaning="Continuous actions lie mostly on one side of the greedy action.",
    so="the collector does not try the actions on the other side.",
    fix="Give the noise a mean of 0. The actor's output has the action space's offset already.",
)
NOT_ANNEALED = ACTING.fault(
    "exploration not annealed",
    meaning="Epsilon or sigma stands still, overshoots, or decays at another pace than its "
    "schedule says.",
    so="the policy is not as random as the schedule was meant to make it.",
    fix="Give DQNTrainer greedy_module=the module in the collector's policy, or call its "
    "step(frames) once after every rollout. For a constant rate, make its first and last values "
    "equal.",
)
SHARED_NOISE = VARIETY.fault(
    "exploration noise is shared",
    meaning="The same noise serves several steps, environments or dimensions of the action.",
    so="whole directions of the action space are never tried.",
    fix="Draw noise with the action's shape, anew at every step. Call reset_noise on NoisyLinear "
    "layers after every update, and build them with use_exploration_type=False.",
)

_ENOUGH_CHOICES = 128


class Choices(NamedTuple):
    """The actions that were taken, and those that the policy would take without exploring."""

    taken: Tensor
    greedy: Tensor
    expected: float
    """How many of them should differ, at the least."""


def _actions_in(record: Record, rows: TensorDictBase) -> Tensor:
    """All parts of each row's action, side by side."""
    keys = getattr(record.env, "action_keys", [record.key("action")])
    parts = leaves(rows.select(*keys, strict=False))
    return torch.cat([flat(parts[key], len(rows)).double() for key in sorted(parts)], 1)


def greedy_and_drawn(
    record: Record, policy: nn.Module, rows: TensorDictBase, kind: InteractionType | None
) -> tuple[Tensor, Tensor]:
    """The actions that a copy of ``policy`` takes on ``rows``, greedily and under ``kind``."""
    policy = PrivateCopy(policy).value
    with acting(policy, InteractionType.DETERMINISTIC) as act, SameState(policy):
        greedy = act(rows)
    with acting(policy, kind) as act:
        return _actions_in(record, greedy), _actions_in(record, act(rows))


@note("rollout", 32)
def _choices(record: Record, rollout: TensorDictBase) -> Choices | None:
    seen = sum(len(choices.taken) for choices in record.notes(_choices))
    if record.policy is None or record.is_warming_up or seen >= _ENOUGH_CHOICES:
        return None
    rows = few(rollout)
    greedy, drawn = greedy_and_drawn(record, record.policy, rows, InteractionType.RANDOM)
    expected = [float((~near(drawn, greedy)).any(-1).sum())]
    for schedule in record.schedules:  # in case a later module writes over its action
        is_epsilon = isinstance(schedule.module, EGreedyModule)
        chance = schedule.read() / 2 if is_epsilon else schedule.read() > 1e-3
        if not getattr(schedule.module, "action_mask_key", None):
            expected.append(chance * len(rows) / 2)
    return Choices(_actions_in(record, rows), greedy, max(expected))


def _all_choices(record: Record) -> Choices:
    applies_if(record.notes(_choices) and not record.is_offline)
    taken, greedy, expected = zip(*record.notes(_choices), strict=True)
    return Choices(torch.cat(taken), torch.cat(greedy), sum(expected))


@ACTING.experiment("it explores")
def explores(record: Record) -> Findings:
    """The stored actions differ from the greedy ones about as a copy's own draws do."""
    taken, greedy, expected = _all_choices(record)
    applies_if(expected >= 16)
    others = (~near(taken, greedy)).any(-1)
    if others.sum() <= expected / 10:
        yield GREEDY(
            f"{int((~others).sum())} of {len(others)} actions were the deterministic, greedy one, "
            f"where {expected:.0f} or more should be random"
        )


@ACTING.experiment("its noise is centred")
def centred(record: Record) -> Findings:
    """A continuous action lies above the greedy one about as often as below."""
    (taken, greedy, _), (_, low, high) = _all_choices(record), ranges(record, inner=False)[0]
    applies_if(taken.shape[1] == len(low))
    inside = (greedy > low) & (greedy < high) & ~near(taken, greedy)
    above, draws = (taken > greedy)[inside], int(inside.sum())
    if not objects_in(record.policy, AdditiveGaussianModule):
        # Noise may wander, and stay on one side for a whole episode.
        draws = int(draws * record.collected.done.double().mean())
    if abs(above.double().mean() - 0.5) > max(0.25, 2 / max(draws, 1) ** 0.5):
        yield BIASED(
            f"the noise has a mean of {(taken - greedy)[inside].mean():.3g}, and is positive in "
            f"{count_of(above, 'draws')}"
        )


@VARIETY.experiment("noise is drawn anew")
def own_noise(record: Record) -> Findings:
    """Each environment, step and dimension of the action gets noise of its own."""
    for layer in objects_in(record.networks, NoisyLinear):
        if record.learning_rollouts > 1 and not record.moved([layer.weight_epsilon]):
            yield SHARED_NOISE(f"a NoisyLinear layer has kept the same noise for {record.age}")
    taken, greedy, _ = _all_choices(record)
    draws = (taken - greedy)[(taken - greedy).abs() > 1e-3].sort().values
    applies_if(len(draws) >= 32 and len(taken.unique()) > max(taken.numel() / 4, 2))
    applies_if(not taken.equal(taken.round()))
    applies_if(not 0 < draws.std() <= 1e-5 * len(draws))  # such draws are equal by chance
    repeats = draws.diff() < 3e-7
    if repeats.double().mean() > 0.35:
        yield SHARED_NOISE(f"{count_of(repeats, 'draws')} of noise are identical to another")


@lasting
@note("rollout", 512)
def _schedules(record: Record, rollout: TensorDictBase) -> list[float] | None:
    """The transitions so far, and then the value of each schedule."""
    values = [schedule.read() for schedule in record.schedules]
    return [record.transitions, *values] if record.updates else None


@ACTING.experiment("exploration is annealed")
def anneals(record: Record) -> Findings:
    """A schedule falls as far as its length says that it should in so many transitions."""
    notes, intent = record.notes(_schedules), record.intent
    applies_if(record.schedules and len(notes) > 1)
    times, *histories = torch.tensor(notes, dtype=torch.float64).T
    for schedule, values in zip(record.schedules, histories, strict=True):
        start, end = schedule.read("_init"), schedule.read("_end")
        length = getattr(schedule.module, "annealing_num_steps", math.inf)
        count = max(int(((values - end).abs() > 1e-6).sum()), 1)  # of the notes before its end
        first, last, span = float(values[0]), float(values[count - 1]), times[count - 1] - times[0]
        due = float((start - end) * span / max(length, 1))
        if abs(due) < 1e-5:  # constant, or too slow for float32 to show
            continue
        pace, is_stuck = (first - last) / due, first == last == schedule.read()
        if is_stuck and intent.may_change_later([schedule.module]):
            is_overdue = record.has_ended or intent.collected() > length
            wait_until(is_overdue, "your code may anneal it later")
        # Its length may well be counted in updates or in rollouts, if it still ends in time.
        is_slow = 0 < pace < 0.6 and 2 * pace * intent.total < length <= intent.total
        is_hurried = pace > 1.9 * intent.frame_skip and record.updates < record.transitions
        is_linear = is_library_code(type(schedule.module))
        overshoots = (last - end) * (start - end) < 0
        if is_stuck or overshoots or (is_linear and (is_slow or is_hurried)):
            yield NOT_ANNEALED(
                f"{schedule} went from {first:.3g} to {last:.3g} in {span:,.0f} transitions, and "
                f"should decay from {start:.3g} to {end:.3g} in {length:,}"
            )
