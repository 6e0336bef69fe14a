"""The arithmetic of ``UpdateSchedule`` in transitions, and the checks of its arguments."""

import pickle
import random
from fractions import Fraction

import numpy as np
import pytest

from tests import oracles
from torchrl_ext import ThrottledOptimizerHook, UpdateSchedule


@pytest.mark.parametrize(
    ("arguments", "transitions", "updates"),
    [
        ({"train_freq": 1}, 7, 7),
        ({"train_freq": 4}, 3, 0),
        ({"train_freq": 4}, 10_000, 2_500),
        ({"train_freq": 4, "learning_starts": 1000}, 1000, 0),
        ({"train_freq": 4, "learning_starts": 1000}, 10, 0),
        ({"train_freq": 256, "gradient_steps": 128, "learning_starts": 1000}, 1024, 128),
        ({"train_freq": 4.0, "learning_starts": 1e3}, np.int64(1008), 2),
        ({"updates_per_transition": 20, "learning_starts": 5}, 8, 60),
        ({"updates_per_transition": 0.29}, 100, 29),  # in floats, 28.999...
        ({"updates_per_transition": 1 / 3}, 3, 1),
        ({"updates_per_transition": np.float32(0.7)}, 10, 7),
        ({"updates_per_transition": 1e-7}, 10**7, 1),
        ({"updates_per_transition": 0.1}, 10**20 + 9, 10**19),
        ({"updates_per_transition": Fraction(2, 7)}, 7, 2),
        ({"samples_per_insert": 8, "batch_size": 32}, 100, 25),
        ({"samples_per_insert": 0.3, "batch_size": 3}, 10, 1),
    ],
)
def test_hand_worked_counts(arguments, transitions, updates):
    assert UpdateSchedule(**arguments).updates_due(transitions) == updates


@pytest.mark.parametrize("seed", range(15))
def test_counts_and_places_are_those_of_a_walk_through_the_transitions(seed):
    draw = random.Random(seed).randint
    a, b, starts = draw(1, 9), draw(1, 9), draw(0, 20)
    rate, arguments = [
        ((a, b), {"train_freq": a, "gradient_steps": b}),
        (Fraction(a, b), {"updates_per_transition": a / b}),
        (Fraction(a, b), {"samples_per_insert": a, "batch_size": b}),
    ][seed % 3]
    schedule = UpdateSchedule(**arguments, learning_starts=starts)
    places = [t for kind, t in oracles.timeline(80, rate, starts) if kind == "update"]
    assert [schedule.transition_of(n + 1) for n in range(len(places))] == places != []
    for transitions in range(81):
        assert schedule.updates_due(transitions) == sum(t <= transitions for t in places)


def test_a_pickle_from_before_there_were_units():
    old = UpdateSchedule.__new__(UpdateSchedule)
    vars(old).update(_starts=4, _grouped=True, _updates=3, _every=2, _arguments={})
    schedule = pickle.loads(pickle.dumps(old))
    assert (schedule.unit, schedule.updates_due(9)) == ("transitions", 6)


NOT_POSITIVE = [0, -1, True, float("nan"), float("inf"), "4", np.True_]


@pytest.mark.parametrize("cls", [UpdateSchedule, ThrottledOptimizerHook])
@pytest.mark.parametrize(
    ("name", "values", "others"),
    [
        ("train_freq", [*NOT_POSITIVE, 2.5], {}),
        ("gradient_steps", [*NOT_POSITIVE, 2.5, None], {"train_freq": 4}),
        ("gradient_steps", [2], {"updates_per_transition": 1}),
        ("learning_starts", [*NOT_POSITIVE[1:], 2.5, False], {"train_freq": 4}),
        ("updates_per_transition", NOT_POSITIVE, {}),
        ("samples_per_insert", NOT_POSITIVE, {}),
    ],
)
def test_a_bad_number_is_refused_by_name(cls, name, values, others):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=f"^{name}"):
            cls(**{name: value}, **others)


@pytest.mark.parametrize("cls", [UpdateSchedule, ThrottledOptimizerHook])
def test_exactly_one_rate(cls):
    with pytest.raises(ValueError, match=r"exactly one of train_freq.*got none"):
        cls()
    with pytest.raises(ValueError, match="got train_freq=4 and samples_per_insert=8"):
        cls(train_freq=4, samples_per_insert=8)


def test_the_schedule_s_own_arguments():
    with pytest.raises(TypeError, match=r"^batch_size"):
        UpdateSchedule(samples_per_insert=8)
    for value in (-1, 2.5, True):
        with pytest.raises((TypeError, ValueError), match=r"^transitions"):
            UpdateSchedule(train_freq=1).updates_due(value)
    with pytest.raises(ValueError, match=r"^update "):
        UpdateSchedule(train_freq=1).transition_of(0)
