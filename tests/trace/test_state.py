"""Python state that a call reads is watched, or else the call is not traced."""

import collections
import dataclasses
import functools
import itertools
import multiprocessing
import operator
import os
import queue
import random
import re
import time
import weakref

import numpy as np
import pytest
import torch
from tensordict import tensorclass
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import Compose, VecNorm
from torchrl.modules import MLP, ConvNet

from tests import gyms
from tests.off_policy import add
from tests.update.trainers import Scaled, own_loss
from torchrl_ext import FastUpdateHook, VectorCollector
from torchrl_ext.trace.reachable import MAX_VALUES
from torchrl_ext.trace.record import Untraceable
from torchrl_ext.trace.state import PythonState
from torchrl_ext.trace.traced import Traced

SCALE = 1.0
SETTINGS = {"scale": 1.0}


@pytest.mark.parametrize("place", ["global", "dict", "closure", "attribute", "class", "array"])
@pytest.mark.slow
def test_a_python_number_that_changes_is_never_frozen(place, compare, monkeypatch):
    def make():
        held = 1.0

        def put(loss, value):
            nonlocal held
            if place == "closure":
                held = value
            elif place == "array":
                loss.array[0] = value
            elif place in ("global", "dict"):
                space, key = (globals(), "SCALE") if place == "global" else (SETTINGS, "scale")
                monkeypatch.setitem(space, key, value)
            else:
                monkeypatch.setattr(loss if place == "attribute" else Scaled, "factor", value)

        def scale(loss, batch):
            return SCALE * SETTINGS["scale"] * held * loss.factor * float(loss.array[0])

        values = iter([-1.0, 3.0, -2.0, 1.0])
        return own_loss(scale, lambda loss: put(loss, next(values)))

    said, replays = compare(make)
    assert said == [] and replays > 70


@dataclasses.dataclass(slots=True)
class Slots:
    value: float = 1.0


@tensorclass
class Tensors:
    value: torch.Tensor


def holding(value):
    module = nn.Sequential(nn.Linear(1, 1))
    module[0].held = value
    return {"loss": module}


class Tagged(torch.Tensor):
    pass


WEAKLY_HELD = {0}
WATCHED = {
    "slots": (Slots, lambda x: setattr(x, "value", 2.0)),
    "tensorclass": (lambda: Tensors(torch.ones(1)), lambda x: setattr(x, "value", torch.ones(1))),
    "deque": (lambda: collections.deque([1.0], 1), lambda x: x.append(2.0)),
    "set": (lambda: {1}, lambda x: x.add(2)),
    "empty list": (list, lambda x: x.append(1)),
    "list iterator": (lambda: iter([1, 2]), next),
    "deep": (lambda: ({"a": [Slots([[[1]]])]},), lambda x: x[0]["a"][0].value[0][0].append(2)),
    "key": (lambda: {"a": 1}, lambda x: x.update(b=x.pop("a"))),
    "method": (lambda: [1].copy, lambda x: x.__self__.clear()),
    "type of number": (lambda: [1], lambda x: x.__setitem__(0, True)),
    "large array": (lambda: np.zeros(5000), lambda x: x.put(4999, 1)),
    "last item": (lambda: [[1], 2], lambda x: x.pop()),
    "list for an equal one": (lambda: [[1]], lambda x: x.__setitem__(0, [1])),
    "weak reference": (lambda: weakref.ref(WEAKLY_HELD), lambda x: x().add(len(x()))),
    "new attribute": (nn.Identity, lambda x: setattr(x, "scale", 2)),
    "strides": (lambda: torch.ones(2, 2), torch.Tensor.t_),
}


@pytest.mark.parametrize("kind", WATCHED)
def test_a_change_is_noticed_and_named(kind):
    make, change = WATCHED[kind]
    state = PythonState(holding(value := make()))
    assert state.unchanged()
    change(value)
    assert not state.unchanged() and state.what_changed().startswith("loss.0.held")


UNWATCHABLE = {
    "count": itertools.count,
    "generator": lambda: (number for number in range(9)),
    "shared value": lambda: multiprocessing.Value("d"),
    "raw shared value": lambda: multiprocessing.RawValue("d"),
    "queue": queue.SimpleQueue,
    "bytearray": bytearray,
    "NumPy generator": np.random.default_rng,
    "Python generator": random.Random,
    "class of generators": lambda: np.random.PCG64,
    "maker of generators": lambda: np.random.default_rng,
    "cache": lambda: functools.cache(lambda: {}),
    "bounded cache": lambda: functools.lru_cache(2)(lambda: {}),
    "clock": lambda: time.time,
    "environment": lambda: os.environ,
    "function of the system": lambda: os.getenv,
    "array of objects": lambda: np.array([[], None], object),
    "subclass of Tensor": lambda: torch.ones(1).as_subclass(Tagged),
    "long list": lambda: [0] * (MAX_VALUES + 1),
}


@pytest.mark.parametrize("kind", UNWATCHABLE)
def test_any_other_kind_is_refused_by_name(kind):
    with pytest.raises(Untraceable, match=r"loss\.0\.held.* cannot be watched"):
        PythonState(holding(UNWATCHABLE[kind]()))


def test_an_instance_is_refused_although_its_class_was_met_first():
    with pytest.raises(Untraceable, match="cannot be watched"):
        PythonState(holding([itertools.count, itertools.count()]))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng().random(),
        lambda: np.random.RandomState().rand(),
        lambda: random.Random().random(),
        lambda: torch.manual_seed(0),
    ],
)
def test_code_that_makes_or_seeds_a_generator_is_refused(draw):
    with pytest.raises(Untraceable, match="cannot be watched"):
        PythonState({"policy": draw})


def test_a_module_that_the_code_imports_is_followed():
    def clock():
        import time

        return time.time()

    with pytest.raises(Untraceable, match="the module time"):
        PythonState({"policy": clock})


def test_what_a_constructor_reads_is_watched(monkeypatch):
    class Settings:
        def __init__(self):
            self.scale = SCALE

    state = PythonState({"loss": lambda: Settings().scale})
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert not state.unchanged()


def test_a_hook_on_all_modules_is_refused():
    hook = nn.modules.module.register_module_forward_hook(lambda *args: None)
    with hook, pytest.raises(Untraceable, match="a hook on all modules"):
        PythonState(holding(None))


def test_a_refusal_names_the_object_and_what_to_change():
    with (
        pytest.warns(FutureWarning),
        pytest.raises(Untraceable, match=r"a VecNorm\. Use VecNormV2"),
    ):
        PythonState({"transform": Compose(VecNorm(in_keys=["observation"]))})


class Agent:
    def __init__(self):
        self.network, self.weight = nn.Linear(1, 1), 1.0
        self.data, self.queue, self.step = np.zeros(3), queue.SimpleQueue(), 0

    def loss(self, batch):
        return self.network(batch).sum() * self.weight * self.factor

    def train(self):  # torch's modules have a method of this name too
        self.queue.put(self.data[self.step])

    factor = 1.0


@pytest.mark.parametrize("name", ["weight", "factor", "network"])
def test_of_a_user_s_object_only_what_the_code_names_is_watched(name):
    agent = Agent()
    state = PythonState({"loss": agent.loss})
    agent.step, agent.data[0] = 1, 1
    assert state.unchanged()
    setattr(agent, name, 2.0)
    assert not state.unchanged()


class Keyed:
    def __init__(self):
        self.in_keys = ["observation"]


@pytest.mark.parametrize(
    "reader",
    [
        lambda held: lambda name: getattr(held, name),
        lambda held: lambda: vars(held),
        lambda held: functools.partial(operator.attrgetter("in_keys"), held),
    ],
)
def test_an_attribute_that_is_read_by_a_computed_name_is_watched(reader):
    held = Keyed()
    state = PythonState({"loss": reader(held)})
    held.in_keys.append("action")
    assert not state.unchanged()


def test_an_attribute_that_only_a_library_names_is_watched():
    module = TensorDictModule(abs, ["x"], ["y"])
    module.held = Keyed()
    state = PythonState({"loss": module})
    module.held.in_keys.append("action")
    assert not state.unchanged()


def test_torchrl_s_own_networks_can_be_watched():
    assert PythonState({"networks": [MLP(1, 1), ConvNet(1)]}).unchanged()


def test_a_loss_that_reads_a_shared_value_runs_eagerly(compare):
    def make():
        def lower(loss):
            loss.shared.value -= 2

        trainer = own_loss(lambda loss, batch: loss.shared.value, lower)
        trainer.loss_module.shared = multiprocessing.Value("d", 3.0)
        return trainer

    [said], replays = compare(make)
    assert "loss.shared" in said and not replays


def test_a_comparison_catches_what_no_guard_sees_and_stops_the_trainer(monkeypatch):
    # The libraries' modules are taken to be constant, so this change is not seen.
    monkeypatch.setattr(np, "scale", 1.0, raising=False)
    trainer = own_loss(lambda loss, batch: np.scale, lambda loss: setattr(np, "scale", -1.0))
    made = []
    trainer.register_op("post_optim", lambda: made.append(1))
    with pytest.raises(RuntimeError, match=r"disagreed with the eager call.*checkpoint") as error:
        add(trainer, FastUpdateHook()).train()
    first, last = map(int, re.search(r"updates (\d+) to (\d+)", str(error.value)).groups())
    assert 10 < first <= 22 <= last == len(made)  # update 22 is the first with the new number


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
@pytest.mark.parametrize(
    ("shape", "change", "agrees"), [((), 1e-9, True), ((), 1e-5, False), ((2,), 1e-9, False)]
)
def test_only_a_mean_may_differ_by_rounding_at_zero(shape, change, agrees):
    traced, unseen = Traced(torch.nn.Identity(), "it", "module", "calls"), [0.0]
    for unseen[0] in (0.0, 0.0, change):  # left alone, recorded, and compared
        traced(lambda inputs: {"kl": inputs["x"] + unseen[0]}, {"x": torch.zeros(shape)})
    assert traced.active == agrees


def test_a_policy_follows_its_state_from_one_step_to_the_next():
    class Advancing(gyms.Drift):
        def step(self, action):
            slots.value += float(self.place[2] % 7 == 6)
            return super().step(action)

    slots = Slots()
    policy = TensorDictModule(lambda x: x[:, :2] * 0 + slots.value, ["observation"], ["action"])
    env = gyms.SyncVectorEnv([lambda: Advancing(actions="box")])
    rollout = VectorCollector(env, policy, frames_per_batch=21).next()
    assert rollout["action"][0, :, 0].tolist() == [1] * 7 + [2] * 7 + [3] * 7


@pytest.mark.slow
def test_a_loss_with_torch_s_control_flow_runs_eagerly(compare):
    def scale(loss, batch):
        mean = batch["observation"].mean()
        return torch.cond(mean > 0, lambda x: x + 1, lambda x: 1 - x, (mean,))

    said, replays = compare(lambda: own_loss(scale))
    assert replays == 0 and len(said) == 1
