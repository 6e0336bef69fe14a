"""Policies that carry a state, masks, composite spaces, EnvPool, and the first reset."""

import copy
import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn.functional import one_hot
from torchrl import modules
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, Unbounded
from torchrl.envs import GymWrapper, InitTracker, RewardSum, TensorDictPrimer
from torchrl.modules.utils import get_primers_from_module

from tests import gyms
from tests.collect.test_collector import ENVS, IDS, ROWS, assert_same, ours, steady, take
from tests.policies import Apply
from torchrl_ext import VectorCollector

NEXT_STEP, SAME_STEP, DISABLED = (
    AutoresetMode[name] for name in ("NEXT_STEP", "SAME_STEP", "DISABLED")
)


def stock(env, policy, transforms=(), warm_up=0):
    env = GymWrapper(env, categorical_action_encoding=True).append_transform(RewardSum())
    for transform in filter(None, transforms):
        env.append_transform(transform)
    env.set_seed(7)
    settings = {"init_random_frames": warm_up, "auto_register_policy_transforms": False}
    return take(Collector(env, copy.deepcopy(policy), frames_per_batch=ROWS, **settings))


def stock_with_state(policy, warm_up=0, primer=None):
    transforms = InitTracker(), primer or get_primers_from_module(policy, warn=False)
    return stock(gyms.vector(mode=DISABLED, actions="box"), policy, transforms, warm_up)


def head(key):
    return TensorDictModule(nn.Linear(3, 2), [key], ["action"])


def primed(module, **kwargs):
    primer = partial(TensorDictPrimer, {"sum": Unbounded(3)}, expand_specs=True, **kwargs)
    module.make_tensordict_primer = primer
    return TensorDictSequential(module, head(module.out_keys[0]))


def own(function, out=("next", "sum")):
    return TensorDictModule(function, ["observation", "sum"], [out])


def two_memories():
    state = [("deep", "h"), ("deep", "c")]
    after = [("next", *key) for key in state]
    lstm = modules.LSTMModule(3, 3, 2, in_keys=["seen", *state], out_keys=["kept", *after])
    gru = modules.GRUModule(3, 3, in_key="observation", out_key="seen")
    return TensorDictSequential(gru, lstm, head("kept"))


pytestmark = pytest.mark.slow

STATEFUL = {
    "GRU and LSTM": two_memories,
    "own": lambda: primed(own(torch.add), default_value=0.5),
    "written over": lambda: primed(own(torch.add, "sum"), default_value=0.5),
    "never written": lambda: primed(own(torch.add, "shifted"), default_value=0.5),
    "is_init": lambda: TensorDictSequential(
        TensorDictModule(torch.mul, ["observation", "is_init"], ["first"]), head("first")
    ),
    "Ornstein-Uhlenbeck": lambda: TensorDictSequential(
        head("observation"),
        modules.OrnsteinUhlenbeckProcessModule(Bounded(-2, 2, (2,)), sigma_min=0.01),
    ),
}


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("warm_up", [0, ROWS])
@pytest.mark.parametrize("name", STATEFUL)
def test_a_carried_state_is_the_stock_collector_s(name, warm_up):
    policy = STATEFUL[name]()
    got = ours(gyms.vector(actions="box"), policy, init_random_frames=warm_up)
    assert_same(got, stock_with_state(policy, warm_up))


def test_a_state_is_fresh_after_a_reset_in_every_mode():
    policy = STATEFUL["own"]()
    expected = stock_with_state(policy)
    for name in ("same step", "native, same step", "native, disabled"):
        assert_same(ours(ENVS[name](actions="box"), policy), expected)
    got = ours(gyms.native(gyms.vector(actions="box")), policy)
    assert_same(got.exclude(IDS), expected.exclude(IDS))


def test_a_state_without_a_primer_starts_from_zeros_or_is_refused():
    def policy(first):
        module = own(lambda x, total: x + (first if total is None else total))
        return TensorDictSequential(module, head(("next", "sum")))

    zeros, primer = policy(0), TensorDictPrimer({"sum": Unbounded(3)}, expand_specs=True)
    assert_same(ours(gyms.vector(actions="box"), zeros), stock_with_state(zeros, primer=primer))
    for first in (1, None):
        with pytest.raises(ValueError, match=r"\['sum'\].*make_tensordict_primer"):
            ours(gyms.vector(actions="box"), policy(first))


def test_a_state_that_is_changed_in_place_leaves_earlier_steps_alone():
    policy, twin = (primed(own(add, "sum")) for add in (lambda x, total: total.add_(x), torch.add))
    twin.load_state_dict(policy.state_dict())
    assert_same(ours(gyms.vector(actions="box"), policy), stock_with_state(twin))


def test_a_random_primer_is_drawn_for_each_episode():
    rollout = ours(gyms.vector(actions="box"), primed(own(torch.add, "shifted"), random=True))
    assert len(rollout["sum"][..., 0].unique()) == len(rollout[IDS].unique())


def test_new_episodes_and_new_policies_start_a_new_state():
    collector = VectorCollector(gyms.vector(actions="box"), STATEFUL["own"](), frames_per_batch=3)
    for change in (
        lambda: collector.set_seed(0),
        lambda: collector.load_state_dict(collector.state_dict()),
        lambda: setattr(collector, "policy", STATEFUL["own"]()),
    ):
        assert not all(collector.next()["is_init"].all() for _ in range(2))
        change()
        rollout = collector.next()
        assert rollout["is_init"].all() and rollout["sum"].eq(0.5).all()


class Masked(gym.Wrapper):
    """Forbids one of three actions, and all of them when an episode is over."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(observation=gyms.BOX, mask=spaces.Box(0, 1, (3,), bool))

    def __init__(self):
        super().__init__(gyms.Drift())

    def reset(self, **kwargs):
        return {"observation": self.env.reset(**kwargs)[0], "mask": np.arange(3) != 0}, {}

    def step(self, action):
        seen, reward, *ends, info = self.env.step(action)
        mask = (np.arange(3) != action) & (not any(ends))
        return {"observation": seen, "mask": mask}, reward, *ends, info


@pytest.mark.parametrize("kind", ["distribution", "greedy"])
def test_masked_policies(kind):
    if kind == "greedy":
        key = {"action_mask_key": "mask"}
        actor = modules.QValueActor(nn.Linear(3, 3), spec=Categorical(3), **key)
        policy = TensorDictSequential(actor, modules.EGreedyModule(Categorical(3), 0.5, **key))
    else:
        body = TensorDictModule(nn.Linear(3, 3), ["observation"], ["logits"])
        cls = modules.MaskedCategorical
        policy = modules.ProbabilisticActor(body, ["logits", "mask"], distribution_class=cls)
    expected = stock(SyncVectorEnv([Masked] * 3, autoreset_mode=DISABLED), policy)
    assert_same(ours(SyncVectorEnv([Masked] * 3), policy), expected)
    rollout = ours(gyms.native(SyncVectorEnv([Masked] * 3)), policy, init_random_frames=ROWS)
    assert rollout["mask"].gather(-1, rollout["action"][..., None]).all()


class Echo(gym.Env):
    """Shows draws from a space, takes actions from the same, and notes both, flattened."""

    def __init__(self, space):
        self.observation_space, self.action_space = copy.deepcopy(space), space
        self.metadata, self.steps = {"render_modes": []}, []

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.age, self.seen = 0, self.observation_space.sample()
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        before, self.seen, self.age = self.seen, self.observation_space.sample(), self.age + 1
        self.steps.append([flat(value) for value in (before, action, self.seen)])
        return self.seen, 1.0, self.age == 3, False, {}


def flat(value):
    value = tuple(value.values()) if isinstance(value, dict) else value
    return np.hstack([*map(flat, value)]) if isinstance(value, tuple) else np.ravel(value)


def echoes(space, mode=NEXT_STEP):
    return SyncVectorEnv([partial(Echo, space)] * 2, autoreset_mode=mode)


def repeats(keys=("observation",), actions=("action",), through=torch.clone):
    pairs = zip(keys, actions, strict=True)
    return TensorDictSequential(*(TensorDictModule(through, [a], [b]) for a, b in pairs))


@pytest.mark.parametrize(
    "space",
    [spaces.MultiDiscrete([2, 4]), spaces.MultiDiscrete([[2, 3], [4, 3]]), spaces.MultiBinary(3)],
    ids=str,
)
def test_multiple_choices_are_the_stock_collector_s(space):
    settings = {"init_random_frames": ROWS, "one_hot_observations": False}
    expected = stock(echoes(space, DISABLED), repeats(), warm_up=ROWS)
    assert_same(ours(echoes(space), repeats(), **settings), expected)


PAIR, TWO, FOUR = spaces.Box(-1, 1, (2,)), spaces.Discrete(2), spaces.Discrete(4)
WHOLE = ["observation"], ["action"]
COMPOSITES = {
    "choices": (spaces.Tuple([TWO, FOUR]), *WHOLE),
    "boxes": (spaces.Tuple([PAIR, spaces.Box(2, 3, (2,))]), *WHOLE),
    "mixed": (spaces.Tuple([PAIR, FOUR]), *([(k, "0"), (k, "1")] for [k] in WHOLE)),
}


@pytest.mark.parametrize("wrap", [lambda env: env, gyms.native], ids=["parts", "native"])
@pytest.mark.parametrize("name", COMPOSITES)
def test_tuples_hold_what_the_environment_gave_and_got(name, wrap):
    space, keys, actions = COMPOSITES[name]
    env, settings = echoes(space, SAME_STEP), {"init_random_frames": 8}
    rollout = ours(wrap(env), repeats(keys, actions), 8, 2, one_hot_observations=False, **settings)
    noted = torch.tensor(np.array([part.steps for part in env.envs])).float()
    for index, (data, names) in enumerate(
        [(rollout, keys), (rollout, actions), (rollout["next"], keys)]
    ):
        stored = torch.cat([data[key].reshape(2, 8, -1).float() for key in names], -1)
        assert stored.equal(noted[:, :, index])


def test_a_dict_of_actions_is_under_its_own_keys():
    def make():
        env = Echo(spaces.Tuple([PAIR, FOUR]))
        env.action_space = spaces.Dict(push=PAIR, then=spaces.Dict(gear=FOUR))
        return env

    env = SyncVectorEnv([make] * 2)
    policy = repeats(COMPOSITES["mixed"][1], ["push", ("then", "gear")])
    rollout = ours(env, policy, 4, 2, init_random_frames=4, one_hot_observations=False)
    stored = torch.cat([rollout["push"], rollout["then", "gear"][..., None]], -1)
    assert stored.tolist() == [[step[1].tolist() for step in part.steps] for part in env.envs]


@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (spaces.MultiDiscrete([2, 4], start=[-1, 5]), (6,)),
        (spaces.Tuple([FOUR] * 2), (2, 4)),
    ],
    ids=str,
)
def test_multiple_choices_one_hot(space, shape):
    env, policy = echoes(space), repeats(through=lambda x: x @ torch.eye(shape[-1]).long())
    rollout = ours(env, policy, init_random_frames=ROWS)
    for index, key in enumerate(["observation", "action"]):
        noted = [[step[index] for step in part.steps] for part in env.envs]
        first, second = torch.tensor(np.array(noted) - getattr(space, "start", 0)).unbind(-1)
        expected = torch.cat([one_hot(first), one_hot(second)], -1)
        assert rollout[key].equal(expected.unflatten(-1, shape))


def test_choices_that_do_not_count_from_zero_are_refused():
    env = echoes(spaces.MultiDiscrete([2, 4], start=[5, 5]))
    with pytest.raises(ValueError, match="count each choice from 0"):
        ours(env, repeats(), one_hot_observations=False)


@pytest.mark.parametrize("width", [3, 32 + 11 + 2])
def test_blackjack_as_the_policy_takes_it(width):
    network = nn.Sequential(Apply(lambda x: x.float()), nn.Linear(width, 2))
    policy = modules.QValueActor(network, spec=Categorical(2))
    seen = ours(gym.make_vec("Blackjack-v1", 3, "sync"), policy, count=1)["observation"][0, 0]
    single = gym.make("Blackjack-v1")
    single.reset(seed=7)
    hand = single.reset()[0]
    assert seen.tolist() == list(
        hand if width == 3 else spaces.flatten(single.observation_space, hand)
    )


class Pool(gym.vector.VectorEnv):
    """Like EnvPool's: unbatched spaces, resets that take a step, and a seed fixed when built."""

    def __init__(self, rows=3):
        self._inner, self.num_envs = gyms.vector(rows), 3
        self._inner.reset(seed=0)
        self.metadata = {"autoreset_mode": NEXT_STEP}
        self.observation_space = self.single_observation_space = gyms.BOX
        self.action_space = self.single_action_space = TWO
        self.step = self._inner.step

    def reset(self, *, seed=None, options=None):
        return self._inner.reset()


def real_pool():
    envpool = pytest.importorskip("envpool")
    return envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=0, max_episode_steps=9)


@pytest.mark.parametrize("make", [Pool, real_pool])
def test_a_pool_gives_the_transitions_of_a_plain_loop(make):
    pool, rows = make(), [[], [], []]
    seen, over = pool.reset()[0], np.zeros(3, bool)
    for _ in range(70):
        after, *rest, _ = pool.step((seen[:, 0] < 0).astype(int))
        for n in np.flatnonzero(~over):
            rows[n].append(np.hstack([seen[n], after[n], *(signal[n] for signal in rest)]))
        seen, over = after, rest[1] | rest[2]
    got = take(VectorCollector(make(), steady(), frames_per_batch=ROWS))
    names = itertools.product(["next"], ["observation", "reward", "terminated", "truncated"])
    stored = torch.cat([got[key] for key in ("observation", *names)], -1)
    assert stored.equal(torch.tensor(np.array([steps[:32] for steps in rows])).float())


def test_a_pool_that_steps_only_some_environments_is_refused():
    with pytest.raises(ValueError, match="leave batch_size unset"):
        VectorCollector(Pool(rows=2), steady(), frames_per_batch=3).next()


def test_a_reward_may_be_an_array_of_one_number():
    def env(*changes):
        parts = [partial(wrappers.TransformReward, gyms.Drift(), change) for change in changes]
        return SyncVectorEnv(parts)

    expected = ours(gyms.vector(2), steady())
    for first in (np.atleast_1d, float):
        assert_same(ours(env(first, np.atleast_1d), steady()), expected)
    with pytest.raises(ValueError, match="a reward must be one number"):
        ours(env(lambda reward: [reward] * 2), steady())


@pytest.mark.parametrize("warm_up", [None, -1])
def test_the_stock_collector_s_defaults(warm_up):
    got = ours(gyms.vector(), steady(), total_frames=-1, init_random_frames=warm_up)
    assert_same(got, ours(gyms.vector(), steady()))


def noisy():
    return wrappers.TransformObservation(gyms.Drift(), lambda x: x + torch.rand(3).numpy(), None)


OPENINGS = {
    "plain": gyms.vector,
    "normalised parts": lambda: SyncVectorEnv(
        [lambda: wrappers.NormalizeObservation(gyms.Drift())] * 3
    ),
    "normalised vector": lambda: wrappers.vector.NormalizeObservation(gyms.vector()),
    "draws from torch": lambda: SyncVectorEnv([noisy] * 3),
}


@pytest.mark.parametrize("then", ["nothing", "set_seed", "reset", "other statistics"])
@pytest.mark.parametrize("name", OPENINGS)
def test_building_leaves_no_trace_in_the_first_step(name, then):
    env, twin = OPENINGS[name](), OPENINGS[name]()
    for vector in (env, twin):
        torch.manual_seed(0)
        vector.reset(seed=3)
    before = torch.get_rng_state()
    collector = VectorCollector(env, steady(), frames_per_batch=3)
    assert torch.get_rng_state().equal(before)
    for vector in (env, twin):
        torch.manual_seed(5)
        if then == "set_seed" and vector is env:
            collector.set_seed(5)
        elif then in ("set_seed", "reset"):
            vector.reset(seed=5)
        elif then == "other statistics" and hasattr(vector, "obs_rms"):
            vector.obs_rms.mean += 1
    torch.manual_seed(1)
    rollout = collector.next()[:, 0]
    torch.manual_seed(1)
    assert rollout["observation"].tolist() == twin.reset()[0].tolist()
    after = twin.step(rollout["action"].numpy())[0]
    if name != "draws from torch" or not rollout["next", "done"].any():  # a reset draws in between
        assert rollout["next", "observation"].tolist() == after.tolist()


def test_the_policy_is_called_once_more_than_it_acts_and_only_on_real_observations():
    seen = []

    def act(observation):
        seen.append(observation.clone())
        return torch.zeros(len(observation)).long()

    collector = VectorCollector(gyms.vector(), repeats(through=act), frames_per_batch=3)
    assert not seen
    first = collector.next()["observation"][:, 0]
    assert torch.stack(seen).equal(first.expand(2, 3, 3))


def test_lazy_layers_get_their_shapes_when_the_collector_is_built():
    network = nn.Sequential(Apply(lambda x: x.float()), nn.LazyLinear(2))
    policy = modules.QValueActor(network, spec=Categorical(2))
    collector = VectorCollector(gyms.vector(observations="discrete"), policy, frames_per_batch=3)
    assert network[1].weight.shape == (2, 3)
    assert collector.next()["observation"].shape == (3, 1, 3)


@pytest.mark.parametrize(
    ("network", "dtype", "words"),
    [
        (nn.Linear(3, 2), np.float64, "float64, and its weights float32.*DtypeObservation"),
        (nn.Linear(4, 2), np.float32, r"RuntimeError: mat1 and mat2 shapes cannot be \w+ \(.*\)$"),
        (lambda x: {}["speed"], np.float64, "KeyError: 'speed'$"),
        (nn.Linear(3, 5), np.float32, r"'action' has the shape \(3, 5\).*\(3,\) or \(3, 2\)"),
    ],
)
def test_a_policy_s_failure_is_given_with_its_cause(network, dtype, words):
    env = wrappers.vector.DtypeObservation(gyms.vector(), dtype)
    with pytest.raises(ValueError, match=words):
        VectorCollector(env, repeats(through=network), frames_per_batch=3).next()
