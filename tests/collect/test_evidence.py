"""The collector decides by evidence, stores only what happened, and keeps its normalisers."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn.functional import one_hot
from torchrl.data import Categorical, OneHot
from torchrl.modules import MaskedCategorical, ProbabilisticActor, QValueActor, QValueModule

from tests import gyms
from tests.policies import Apply
from torchrl_ext import VectorCollector

SIZE = 3


class Ring(gym.Env):
    """Goes round as many states as it has actions, and pays the action that it was given."""

    observation_space = action_space = spaces.Discrete(SIZE)
    fault = None

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        if self.fault and self.time == 1:
            fault, self.fault = self.fault, None
            raise fault
        self.time += 1
        return self.time % SIZE, float(action), False, self.time == 4, {}


def greedy(network, space="categorical"):
    """Each network scores the action that has the state's number highest."""
    return QValueActor(Apply(network), in_keys=["observation"], action_space=space)


TABLE = torch.eye(SIZE)
NETWORKS = {
    "embedding": (lambda x: nn.functional.embedding(x.long(), TABLE), False),
    "table": (lambda x: TABLE[x], False),
    "its own one-hot": (lambda x: one_hot(x, SIZE).float(), False),
    "linear": (lambda x: x.float() @ TABLE, True),
    "argmax": (lambda x: TABLE[x.argmax(-1)], True),
}


@pytest.mark.parametrize("envs", [1, SIZE])
@pytest.mark.parametrize("space", ["categorical", "one_hot"])
@pytest.mark.parametrize("name", NETWORKS)
def test_as_many_states_as_actions(name, space, envs):
    network, takes_one_hot = NETWORKS[name]
    env = SyncVectorEnv([Ring] * envs)
    rollout = VectorCollector(env, greedy(network, space), frames_per_batch=4 * envs).next()
    assert rollout["next", "reward"].flatten().tolist() == [0, 1, 2, 0] * envs
    assert rollout["observation"].shape[2:] == (SIZE,) * takes_one_hot


def test_a_policy_that_chooses_an_action_for_each_number_in_a_one_hot_takes_indices():
    policy = greedy(lambda x: x[..., None] + torch.arange(SIZE).float())
    rollout = VectorCollector(SyncVectorEnv([Ring]), policy, frames_per_batch=3).next()
    assert rollout["next", "reward"].flatten().tolist() == [2, 2, 2]


def test_a_policy_that_takes_both_encodings_is_asked_about():
    policy = greedy(lambda x: TABLE[x.reshape(len(x), -1)[:, 0]])
    build = partial(VectorCollector, SyncVectorEnv([Ring]), policy, frames_per_batch=3)
    with pytest.raises(ValueError, match="one_hot_observations=True or False"):
        build().next()
    for choice, shape in ((True, (1, 3, SIZE)), (False, (1, 3))):
        assert build(one_hot_observations=choice).next()["observation"].shape == shape
    with pytest.raises(TypeError, match="one_hot_observations must be"):
        build(one_hot_observations="no")


def assert_all_happened(rollout):
    assert ((rollout["observation"] + 1) % SIZE == rollout["next", "observation"]).all()


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("wrap", [lambda env: env, gyms.native])
def test_a_step_that_broke_off_leaves_no_false_transition(fault, wrap):
    env = SyncVectorEnv([Ring] * 2)
    collector = VectorCollector(wrap(env), greedy(lambda x: TABLE[x]), frames_per_batch=12)
    env.envs[-1].fault = fault
    with pytest.raises(fault):
        collector.next()
    assert_all_happened(collector.next())


@pytest.mark.slow
def test_a_reset_that_a_worker_still_owes_is_no_transition():
    env = AsyncVectorEnv([Ring], shared_memory=False)
    collector = VectorCollector(env, greedy(lambda x: TABLE[x]), frames_per_batch=4)
    assert collector.next()["next", "done"][0, -1]
    collector.set_seed(0)
    assert_all_happened(collector.next())
    collector.shutdown()


class Gated(gym.Env):
    """Allows all actions but one, and pays for taking that one."""

    action_space = spaces.Discrete(SIZE)

    def __init__(self, key):
        self.key, self.time = key, 0
        self.observation_space = spaces.Dict({"place": gyms.BOX, key: spaces.MultiBinary(SIZE)})

    def reset(self, *, seed=None, options=None):
        return {"place": np.ones(3, np.float32), self.key: np.arange(SIZE) != self.time % SIZE}, {}

    def step(self, action):
        paid, self.time = float(action == self.time % SIZE), self.time + 1
        return self.reset()[0], paid, False, False, {}


def gated_policy(kind, key):
    scores = TensorDictModule(nn.Linear(3, SIZE), ["place"], ["action_value"])
    flags = TensorDictModule(lambda x: x.bool(), [key], [key])
    if kind == "declared":
        return TensorDictSequential(
            scores, flags, QValueModule(spec=OneHot(SIZE), action_mask_key=key)
        )
    if kind == "distribution":
        keys = {"logits": "action_value", "mask": key}
        body = TensorDictSequential(scores, flags)
        return ProbabilisticActor(body, keys, distribution_class=MaskedCategorical)
    use = {"by hand": lambda q, mask: q - 1e9 * (1 - mask.float()), "feature": lambda q, x: q - x}
    mixed = TensorDictModule(use[kind], ["action_value", key], ["action_value"])
    return TensorDictSequential(scores, mixed, QValueModule(spec=Categorical(SIZE)))


@pytest.mark.parametrize(
    ("kind", "key", "is_mask"),
    [
        ("declared", "legal", True),
        ("distribution", "legal", True),
        ("by hand", "legal", True),
        ("feature", "action_mask", True),
        ("feature", "switches", False),
    ],
)
def test_warm_up_obeys_a_mask_and_nothing_else(kind, key, is_mask):
    env = SyncVectorEnv([partial(Gated, key)] * 2)
    settings = {"frames_per_batch": 90, "init_random_frames": 90}
    rollout = VectorCollector(env, gated_policy(kind, key), **settings).next()
    assert rollout["next", "reward"].any() != is_mask
    assert rollout[key].sum(-1).eq(SIZE - 1).all()
    taken = rollout["action"].argmax(-1) if kind == "declared" else rollout["action"]
    assert set(taken[:, ::SIZE].flatten().tolist()) >= {1, 2}


def test_an_entry_that_may_be_a_mask_and_cannot_be_tested_is_asked_about():
    pair = TensorDictModule(lambda x: x.view(2, SIZE).argmax(-1), ["legal"], ["action"])
    env = SyncVectorEnv([partial(Gated, "legal")] * 2)
    with pytest.raises(ValueError, match=r"'legal' may be one.*call it 'action_mask'"):
        VectorCollector(env, pair, frames_per_batch=2, init_random_frames=2).next()


def normalised_part():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(gyms.Drift()))


def normalised(where, envs=2):
    if where == "vector":
        return wrappers.vector.NormalizeReward(
            wrappers.vector.NormalizeObservation(gyms.vector(envs))
        )
    return {"parts": SyncVectorEnv, "workers": AsyncVectorEnv}[where]([normalised_part] * envs)


def statistics(env):
    if env is env.unwrapped:
        kept = [*env.get_attr("obs_rms"), *env.get_attr("return_rms")]
    else:
        kept = [env.env.obs_rms, env.return_rms]
    return [np.hstack([rms.mean, rms.var, rms.count]).tolist() for rms in kept]


@pytest.mark.filterwarnings("error:the checkpoint")
@pytest.mark.slow
@pytest.mark.parametrize("where", ["vector", "parts", "workers"])
def test_normalisers_are_saved_also_after_shutdown(where, tmp_path):
    first, second = (
        VectorCollector(normalised(where), gyms.policy(), frames_per_batch=12) for _ in range(2)
    )
    untouched = statistics(second.env)
    assert all(row[-1] < 1 for row in untouched)  # the counts
    first.next()
    learnt = statistics(first.env)
    first.shutdown()
    torch.save(first.state_dict(), tmp_path / "state")
    assert untouched != learnt
    second.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert statistics(second.env) == learnt
    assert second.next()["observation"].isfinite().all()
    second.shutdown()


def test_normalisers_of_another_environment():
    def build(env):
        return VectorCollector(env, gyms.policy(), frames_per_batch=6)

    first, more = build(normalised("parts")), build(normalised("parts", envs=3))
    first.next()
    state = first.state_dict()
    more.load_state_dict(state)
    assert statistics(more.env)[:3] == [statistics(first.env)[index] for index in (0, 1, 0)]
    plain = build(gyms.vector())
    for saved, loading in ((first, plain), (plain, first)):
        with pytest.raises(ValueError, match="Wrap the environment as it was when saved"):
            loading.load_state_dict(saved.state_dict())
    assert (first.stats()["frames"], plain.stats()["frames"]) == (6, 0)
    state["normalizers"]["parts_obs_rms"]["mean"] = torch.zeros(2, 4)
    with pytest.raises(ValueError, match="'parts_obs_rms' do not fit"):
        first.load_state_dict(state)


@pytest.mark.slow
def test_a_normaliser_in_only_some_workers_is_refused():
    env = AsyncVectorEnv([lambda: wrappers.NormalizeReward(gyms.Drift()), gyms.Drift])
    with pytest.raises(ValueError, match="only some of the environment's workers"):
        VectorCollector(env, gyms.policy(), frames_per_batch=2)
    env.close()


def test_outputs_of_a_type_that_numpy_lacks():
    policy = greedy(lambda x: TABLE.bfloat16()[x])
    collector = VectorCollector(SyncVectorEnv([Ring]), policy, frames_per_batch=8)
    rollout = collector.next()
    assert rollout["action_value"].equal(TABLE.bfloat16()[rollout["observation"]])
    assert rollout["action_value"].dtype is torch.bfloat16
