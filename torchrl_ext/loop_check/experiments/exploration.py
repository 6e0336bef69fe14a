"""The collector explores as its distribution or its schedule says, and the schedule advances.

While the run is watched, a copy of the policy chooses greedily on some rows of each rollout. The
stored action minus that greedy one is the exploration noise.
"""

import math
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from torch import Tensor, nn
from torchrl.modules import AdditiveGaussianModule, EGreedyModule, NoisyLinear

from torchrl_ext.common.origins import is_library_code
from torchrl_ext.common.restore_state import SameState
from torchrl_ext.loop_check.action_spaces import bounds_of
from torchrl_ext.loop_check.notes import lasting, note
from torchrl_ext.loop_check.policy_copy import PolicyCopy, few_rows
from torchrl_ext.loop_check.preconditions import applies_if, required, wait_until
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import RowTable, count_of, fraction, near, tensors_by_key
from torchrl_ext.loop_check.stages import ACTING, VARIETY, Findings
from torchrl_ext.rules.collection import unused_explorer
from torchrl_ext.rules.objects import objects_in
from torchrl_ext.rules.parts import ExplorationSchedule

GREEDY = ACTING.fault_of(
    unused_explorer,
    meaning="The collector takes greedy actions, though its policy or its schedule is random.",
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

_ENOUGH_ACTIONS = 128
_MIN_NOISE = 1e-3  # a smaller difference from the greedy action may be rounding
_EQUAL_DRAWS = 3e-7  # a few steps of float32, on actions of about unit size
_MAX_REPEATS = 0.35  # of the draws; noise that serves just two dimensions gives a half
# The pace of a schedule, as a multiple of its own. One that is stepped twice has 2.
_SLOW, _HURRIED = 0.6, 1.9


class Choices(NamedTuple):
    """Some rows' actions, as ``[rows, features]``.

    Attributes:
        taken: Those that the collector stored.
        greedy: Those that the policy would take without exploring.
        expected: In how many rows the two should differ, at the least.
    """

    taken: Tensor
    greedy: Tensor
    expected: float


def greedy_and_sampled(
    record: Record, policy: nn.Module, rows: TensorDictBase, mode: InteractionType | None
) -> tuple[Tensor, Tensor]:
    """Return the actions of a copy of ``policy`` on ``rows``: greedy, and under that ``mode``.

    Both are ``[rows, features]``.
    """
    copy = PolicyCopy(policy)
    with SameState(copy.module):
        greedy = copy.act(rows)
    return _actions_in(record, greedy), _actions_in(record, copy.act(rows, mode))


def _actions_in(record: Record, rows: TensorDictBase) -> Tensor:
    """All parts of each row's action, side by side."""
    keys = getattr(record.local_env, "action_keys", [record.key("action")])
    actions = rows.select(*keys, strict=False)
    return RowTable.of(actions).columns(sorted(tensors_by_key(actions)))


@note("rollout", keep=32)
def _choices(record: Record, rollout: TensorDictBase) -> Choices | None:
    policy = required(record.policy)
    seen = sum(len(choices.taken) for choices in record.notes(_choices))
    if record.is_warming_up or seen >= _ENOUGH_ACTIONS:
        return None
    rows = few_rows(rollout)
    greedy, sampled = greedy_and_sampled(record, policy, rows, InteractionType.RANDOM)
    expected = [float((~near(sampled, greedy)).any(-1).sum())]
    # A later module may write over an exploration module's action, and then in the copy too.
    expected += [_chance_to_differ(schedule) * len(rows) / 2 for schedule in record.schedules]
    return Choices(_actions_in(record, rows), greedy, max(expected))


def _chance_to_differ(schedule: ExplorationSchedule) -> float:
    """A lower bound on the chance that an exploration module changes the action."""
    if getattr(schedule.module, "action_mask_key", None):
        return 0  # there may be one legal action
    if isinstance(schedule.module, EGreedyModule):
        return schedule.read() / 2
    return float(schedule.read() > _MIN_NOISE)


def _all_choices(record: Record) -> Choices:
    taken, greedy, expected = zip(*record.required_notes(_choices), strict=True)
    applies_if(not record.is_offline)
    return Choices(torch.cat(taken), torch.cat(greedy), sum(expected))


@ACTING.experiment("it explores")
def explores(record: Record) -> Findings:
    """Count the stored actions that differ from a copy's greedy ones.

    There should be about as many as when the copy samples, or as its schedule says. A tenth of
    that, or fewer, means that the collector runs the policy without its noise.
    """
    taken, greedy, expected = _all_choices(record)
    applies_if(expected >= 16)
    is_greedy = near(taken, greedy).all(-1)
    if (~is_greedy).sum() <= expected / 10:
        yield GREEDY(
            f"{count_of(is_greedy, 'actions')} were the deterministic, greedy one, where "
            f"{expected:.0f} or more should be random"
        )


@ACTING.experiment("its noise is centred")
def noise_is_centred(record: Record) -> Findings:
    """Count how often a continuous action lies above a copy's greedy one.

    Away from the bounds, that should be about half of the time. If not, the noise has an offset.
    """
    taken, greedy, _ = _all_choices(record)
    bounds = bounds_of(record)[0]
    applies_if(taken.shape[1] == len(bounds.low))
    is_noisy = (greedy > bounds.low) & (greedy < bounds.high) & ~near(taken, greedy)
    noise = (taken - greedy)[is_noisy]
    draws = len(noise)
    if not objects_in(record.policy, AdditiveGaussianModule):
        # Other noise may wander, and stay on one side for a whole episode.
        draws = int(draws * fraction(record.collected.done))
    four_standard_errors = 2 / max(draws, 1) ** 0.5
    if abs(fraction(noise > 0) - 0.5) > max(0.25, four_standard_errors):
        yield BIASED(
            f"the noise has a mean of {noise.mean():.3g}, and is positive in "
            f"{count_of(noise > 0, 'draws')}"
        )


@VARIETY.experiment("noise is drawn anew")
def noise_is_drawn_anew(record: Record) -> Findings:
    """Look for equal draws of continuous noise, and for a ``NoisyLinear`` whose noise has stayed.

    Each environment, step and dimension should get a draw of its own. Many equal ones mean that
    the noise has too small a shape, or is never drawn again.
    """
    for layer in objects_in(record.networks, NoisyLinear):
        if record.learning_rollouts > 1 and not record.moved([layer.weight_epsilon]):
            yield SHARED_NOISE(f"a NoisyLinear layer has kept the same noise for {record.age}")
    taken, greedy, _ = _all_choices(record)
    noise = taken - greedy
    draws = noise[noise.abs() > _MIN_NOISE].sort().values
    applies_if(len(draws) >= 32)
    has_few_values = len(taken.unique()) <= max(taken.numel() / 4, 2)
    applies_if(not (has_few_values or taken.equal(taken.round())))  # as discrete actions do
    applies_if(not 0 < draws.std() <= 1e-5 * len(draws))  # so dense, they are equal by chance
    repeats = draws.diff() < _EQUAL_DRAWS
    if fraction(repeats) > _MAX_REPEATS:
        yield SHARED_NOISE(f"{count_of(repeats, 'draws')} of noise are identical to another")


@lasting
@note("rollout", keep=512)
def _schedule_values(record: Record, rollout: TensorDictBase) -> list[float] | None:
    """The transitions so far, and then the value of each schedule."""
    values = [schedule.read() for schedule in record.schedules]
    return [record.transitions, *values] if record.updates else None


@ACTING.experiment("exploration is annealed")
def is_annealed(record: Record) -> Findings:
    """Follow each exploration module's epsilon or sigma over the first rollouts.

    It should fall as far as its length says that it does in so many transitions. If not, nothing
    steps it, something steps it in another unit, or its count starts again.
    """
    notes = record.notes(_schedule_values)
    applies_if(record.schedules and len(notes) > 1)
    transitions, *histories = torch.tensor(notes, dtype=torch.float64).T
    for schedule, values in zip(record.schedules, histories, strict=True):
        yield from _check_schedule(record, schedule, transitions, values)


def _check_schedule(
    record: Record, schedule: ExplorationSchedule, transitions: Tensor, values: Tensor
) -> Findings:
    settings = record.settings
    start, end = schedule.read("_init"), schedule.read("_end")
    length = getattr(schedule.module, "annealing_num_steps", math.inf)
    before_its_end = max(int(((values - end).abs() > 1e-6).sum()), 1)
    first, last = float(values[0]), float(values[before_its_end - 1])
    span = float(transitions[before_its_end - 1] - transitions[0])
    due = (start - end) * span / max(length, 1)
    if abs(due) < 1e-5:  # constant, or too slow for float32 to show
        return

    is_stuck = first == last == schedule.read()
    if is_stuck and settings.may_change_later([schedule.module]):
        is_overdue = record.has_ended or settings.collected() > length
        wait_until(is_overdue, "your code may anneal it later")
    overshoots = (last - end) * (start - end) < 0
    # Its length may well be counted in updates or in rollouts, if it still ends in time.
    pace = (first - last) / due
    is_slow = 0 < pace < _SLOW and 2 * pace * settings.total < length <= settings.total
    is_hurried = pace > _HURRIED * settings.frame_skip and record.updates < record.transitions
    if is_library_code(type(schedule.module)):  # TorchRL's schedules are linear
        is_off_course = is_slow or is_hurried
    else:  # The user's may have any shape, but should not turn back before it has got halfway.
        remaining = (values - end) / (start - end)
        is_off_course = bool(span > length and remaining.min() > 0.5 and remaining.diff().max() > 0)
    if is_stuck or overshoots or is_off_course:
        yield NOT_ANNEALED(
            f"{schedule} went from {first:.3g} to {last:.3g} in {span:,.0f} transitions, and "
            f"should decay from {start:.3g} to {end:.3g} in {length:,}"
        )
