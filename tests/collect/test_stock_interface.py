"""VectorCollector takes the stock collector's arguments, follows its settings and counts alike."""

import inspect
from functools import partial

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AutoresetMode
from tensordict import TensorDict
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import EnvCreator, ExplorationType, GymWrapper, RewardSum
from torchrl.objectives import SACLoss, SoftUpdate
from torchrl.trainers.algorithms import SACTrainer

from tests import gyms, tiny
from tests.collect import setups
from tests.collect.test_breadth import STATEFUL
from tests.collect.test_collector import IDS, assert_same, ours, steady
from torchrl_ext import VectorCollector

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")

DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(Collector).parameters.items()
    if parameter.default is not parameter.empty
}


def seeded_rollout(collector):
    collector.set_seed(7)
    torch.manual_seed(1)
    return collector.next()


@pytest.mark.parametrize(
    "given",
    [
        lambda: {"create_env_fn": gyms.vector()},
        lambda: {"env": gyms.vector},
        lambda: {"create_env_fn": lambda n: gyms.vector(n), "create_env_kwargs": {"n": 3}},
        lambda: DEFAULTS | {"create_env_fn": gyms.vector, "policy_factory": steady},
        lambda: {"env": gyms.vector(), "device": "cpu", "auto_register_policy_transforms": True},
    ],
)
def test_the_stock_ways_to_give_an_environment_and_a_policy(given):
    collector = VectorCollector(**{"policy": steady()} | given(), frames_per_batch=24)
    assert_same(seeded_rollout(collector), ours(gyms.vector(), steady(), count=1))


@pytest.mark.parametrize(
    "wrap", [lambda make: make(), lambda make: make, EnvCreator, lambda make: [make]]
)
def test_the_stock_ways_to_give_a_torchrl_environment(wrap):
    def make():
        env = setups.drift()
        env.set_seed(7)
        return env

    settings = DEFAULTS | {"policy": steady(), "frames_per_batch": 8}
    fast, stock = (
        kind(create_env_fn=wrap(make), **settings) for kind in (VectorCollector, Collector)
    )
    assert_same(fast.next(), stock.next())
    assert type(fast) is not Collector


@pytest.mark.slow
def test_a_factory_for_workers_is_left_to_them():
    settings = {"frames_per_batch": 4, "num_collectors": 1, "sync": True}
    collector = VectorCollector(partial(tiny.Walk, 0), tiny.make_actor(), **settings)
    assert isinstance(collector, MultiSyncCollector)
    collector.shutdown()


@pytest.mark.parametrize("actions", gyms.ACTIONS)
def test_without_a_policy_it_acts_at_random(actions):
    env = gyms.vector(actions=actions)
    taken = seeded_rollout(VectorCollector(env, frames_per_batch=60))["action"].flatten(0, 1)
    assert all(env.single_action_space.contains(action.numpy()) for action in taken)
    assert taken.float().std(0).min() > 0.4


def both(policy, **settings):
    env = GymWrapper(gyms.vector(mode=AutoresetMode.DISABLED), categorical_action_encoding=True)
    env.set_seed(7)
    stock = Collector(env.append_transform(RewardSum()), policy, frames_per_batch=12, **settings)
    fast = VectorCollector(gyms.vector(), policy, frames_per_batch=12, **settings)
    fast.set_seed(7)
    return fast, stock


SETTINGS = {
    "exploration_type": ExplorationType.DETERMINISTIC,
    "postproc": lambda rollout: rollout.update({"a": rollout["logits"], "_b": rollout["logits"]}),
    "split_trajs": True,
    "total_frames": 24,
    "post_collect_hook": lambda rollout: rollout["logits"].zero_(),
}


@pytest.mark.parametrize("when", ["built", "assigned"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_followed_as_the_stock_collector_follows_it(name, when):
    runs = []
    for collector in both(gyms.policy(), **{name: SETTINGS[name]} if when == "built" else {}):
        torch.manual_seed(1)
        runs.append([collector.next()])
        setattr(collector, name, SETTINGS[name])
        runs[-1] += filter(
            lambda rollout: rollout is not None, [collector.next(), collector.next()]
        )
    for got, expected in zip(*runs, strict=True):
        assert_same(got, expected)


def test_the_length_of_a_rollout_and_the_warm_up_may_change():
    collector = VectorCollector(gyms.vector(), gyms.policy(), frames_per_batch=3)
    assert collector.next()["logits"].all()
    collector.frames_per_batch, collector.init_random_frames = 5, 4
    rollout = collector.next()
    assert rollout.batch_size == (3, 5) and not rollout["logits"].any()
    assert collector.requested_frames_per_batch == 15 and collector.next()["logits"].all()


@pytest.mark.parametrize(
    ("name", "value"),
    [("reset_at_each_iter", True), ("trajs_per_batch", 2), ("track_traj_ids", False)],
)
def test_a_setting_that_would_not_be_followed_cannot_be_assigned(name, value):
    collector = VectorCollector(gyms.vector(), steady(), frames_per_batch=3)
    with pytest.raises(ValueError, match=rf"{name}={value}.*torchrl\.collectors\.Collector"):
        setattr(collector, name, value)
    assert getattr(collector, name) == DEFAULTS[name]


def test_a_new_environment_starts_new_episodes_and_brings_its_normalisers():
    collector = VectorCollector(gyms.vector(), steady(), frames_per_batch=6)
    first = collector.next()
    paying = gym.wrappers.vector.TransformReward(gyms.vector(), lambda reward: 0 * reward + 9)
    collector.env = gym.wrappers.vector.NormalizeObservation(paying)
    assert list(collector.state_dict()["normalizers"]) == ["vector_obs_rms"]
    second = collector.next()
    assert second["next", "reward"].eq(9).all() and not second["episode_reward"][:, 0].any()
    assert second[IDS].min() > first[IDS].max()
    for collector.env, words in ((gyms.vector(2), "runs 3 env"), (setups.drift(), "VectorEnv")):
        with pytest.raises((TypeError, ValueError), match=words):
            collector.next()


def test_it_has_the_stock_collector_s_methods_and_counts():
    fast, stock = both(gyms.policy(), total_frames=36)
    methods = dict(inspect.getmembers(Collector, callable))
    # A RayCollector sets two module-level functions on the class, for the rest of the process.
    declared = {name for name, method in methods.items() if "." in method.__qualname__}
    public = {name for name in declared if not name.startswith("_")}
    assert {"next", "state_dict", "update_policy_weights_"} <= public <= set(dir(fast))
    assert_same(fast.fake_tensordict(), stock.fake_tensordict())
    own = {"waiting_frames": 0, "dropped_frames": 0}
    for _ in range(len(stock)):
        assert fast.stats() == stock.stats() | own
        fast.next(), stock.next()
    resumed, _ = both(gyms.policy(), total_frames=36)
    resumed.load_state_dict(fast.state_dict())
    assert resumed.stats() == fast.stats() == stock.stats() | own and len(fast) == 3
    assert fast.getattr_env("num_envs") == 3 and fast.get_model("policy") is fast.policy
    with pytest.raises(RuntimeError, match="Replay buffer must be defined"):
        fast.start()


def test_new_weights_are_copied_in_and_announced_to_the_policy():
    policy, other, marks = gyms.policy(), gyms.policy(), []
    policy[0].mark_weight_update = lambda: marks.append(1)
    collector = VectorCollector(gyms.vector(), policy, frames_per_batch=3)
    collector.update_policy_weights_(weights=TensorDict.from_module(other))
    collector.update_policy_weights_()
    assert all(map(torch.equal, policy.parameters(), other.parameters())) and len(marks) == 2


@pytest.mark.parametrize(("index", "fresh"), [(None, [1, 1, 1]), ([0, 2], [1, 0, 1])])
def test_reset_starts_new_episodes_with_a_new_state(index, fresh):
    env = gyms.vector(actions="box", chance=0)
    collector = VectorCollector(env, STATEFUL["own"](), frames_per_batch=6)
    assert_same(collector.fake_tensordict(), collector.next().zero_())
    collector.reset(index)
    first = collector.next()[:, 0]
    assert [part.age for part in env.envs] == [2 if is_new else 4 for is_new in fresh]
    signs = first["is_init"][:, 0], first[IDS] >= 3, first["episode_reward"][:, 0] == 0
    assert [sign.tolist() for sign in (*signs, first["sum"][:, 0] == 0.5)] == [fresh] * 4


def test_sac_s_trainer_gets_the_action_spec_that_it_asks_the_collector_for():
    actor, value = gyms.policy(actions="box"), tiny.make_critic()
    value.out_keys = ["state_action_value"]
    loss = SACLoss(actor, value)
    SACTrainer(
        collector=VectorCollector(gyms.vector(actions="box"), actor, frames_per_batch=3),
        loss_module=loss,
        target_net_updater=SoftUpdate(loss, tau=0.1),
        total_frames=3,
        frame_skip=1,
        optim_steps_per_batch=1,
        progress_bar=False,
    )
    assert loss.target_entropy == -2
