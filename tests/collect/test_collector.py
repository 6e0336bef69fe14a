import copy
import itertools

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector
from torchrl.data import Categorical
from torchrl.envs import GymWrapper, RewardSum
from torchrl.modules import AdditiveGaussianModule, EGreedyModule, QValueActor
from torchrl.objectives import ClipPPOLoss

from tests import gyms, off_policy, tiny
from tests.off_policy import add
from torchrl_ext import (
    EpochValueHook,
    FastUpdateHook,
    ThrottledOptimizerHook,
    VectorCollector,
    explain,
)

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")

ROWS, ROLLOUTS = 24, 4
IDS = ("collector", "traj_ids")
ENVS = {
    "next step": gyms.vector,
    "same step": lambda **kw: gyms.vector(mode=AutoresetMode.SAME_STEP, **kw),
    "native, same step": lambda **kw: gyms.native(ENVS["same step"](**kw)),
    "native, disabled": lambda **kw: gyms.native(gyms.vector(mode=AutoresetMode.DISABLED, **kw)),
    "async": lambda **kw: gyms.vector(cls=AsyncVectorEnv, **kw),
}


def take(collector, count=ROLLOUTS, between=lambda: None):
    torch.manual_seed(1)
    rollouts = []
    for rollout in itertools.islice(collector, count):
        rollouts.append(rollout.clone())
        between()
    collector.shutdown()
    return torch.cat(rollouts, 1)


def stock(policy, one_hot=False, between=lambda: None, warm_up=0, **kwargs):
    env = gyms.vector(mode=AutoresetMode.DISABLED, **kwargs)
    env = GymWrapper(env, categorical_action_encoding=not one_hot).append_transform(RewardSum())
    env.set_seed(7)
    collector = Collector(env, policy, frames_per_batch=ROWS, init_random_frames=warm_up)
    return take(collector, between=between)


def ours(env, policy, rows=ROWS, count=ROLLOUTS, between=lambda: None, **kwargs):
    collector = VectorCollector(env, policy, frames_per_batch=rows, **kwargs)
    collector.set_seed(7)
    return take(collector, count, between)


def assert_same(got, expected):
    assert set(got.keys(True, True)) == set(expected.keys(True, True))
    assert (got.batch_size, got.names) == (expected.batch_size, expected.names)
    for key, entry in expected.items(True, True):
        torch.testing.assert_close(got[key], entry, rtol=0, atol=0, msg=f"{key} differs")


@pytest.mark.parametrize(
    ("env", "observations", "actions", "one_hot"),
    [
        *itertools.product(["next step"], gyms.OBSERVATIONS, gyms.ACTIONS, [False, True]),
        *itertools.product(list(ENVS)[1:-1], gyms.OBSERVATIONS, ["discrete"], [False]),
        pytest.param("async", "dict", "discrete", False, marks=pytest.mark.slow),
    ],
)
def test_the_same_seed_gives_the_stock_collector_s_rollouts(env, observations, actions, one_hot):
    kinds = {"observations": observations, "actions": actions}
    policy = gyms.policy(**kinds, one_hot=one_hot)
    expected = stock(policy, one_hot, **kinds)
    ends = expected["next", "terminated"], expected["next", "truncated"]
    assert (ends[0] & ~ends[1]).any() and (ends[1] & ~ends[0]).any()
    assert_same(ours(ENVS[env](**kinds), policy), expected)


@pytest.mark.parametrize("actions", gyms.ACTIONS)
def test_warm_up_exploration_and_new_weights_act_as_in_the_stock_collector(actions):
    if actions == "discrete":
        actor = QValueActor(nn.Linear(3, 2), in_keys=["observation"], spec=Categorical(2))
        noise = EGreedyModule(Categorical(2), 1.0, 0.0, 3)
    else:
        actor = TensorDictModule(nn.Linear(3, 2), ["observation"], ["action"])
        noise = AdditiveGaussianModule(annealing_num_steps=3)

    def learner():
        policy = copy.deepcopy(TensorDictSequential(actor, noise))

        def between():
            policy[1].step()
            for weight in policy.parameters():
                weight.data.neg_()

        return {"policy": policy, "between": between}

    expected = stock(**learner(), warm_up=ROWS, actions=actions)
    assert_same(ours(gyms.vector(actions=actions), **learner(), init_random_frames=ROWS), expected)


def steady():
    return TensorDictModule(lambda x: (x[..., 0] < 0).long(), ["observation"], ["action"])


def ppo(env, **kwargs):
    loss = ClipPPOLoss(gyms.policy(), tiny.make_critic())
    collector = VectorCollector(env, loss.actor_network, frames_per_batch=tiny.ROWS)
    return tiny.PPOTrainer(
        collector=collector,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=0.02),
        replay_buffer=tiny.make_buffer(),
        total_frames=4 * tiny.ROWS,
        optim_steps_per_batch=None,
        frame_skip=1,
        progress_bar=False,
        **kwargs,
    )


def test_the_stock_collector_and_this_one_train_the_same_weights():
    weights = []
    for fast in (False, True):
        torch.manual_seed(0)
        trainer = ppo(gyms.vector())
        if fast:
            trainer.collector.set_seed(7)
            FastUpdateHook().register(trainer)
        else:
            env = gyms.vector(mode=AutoresetMode.DISABLED)
            env = GymWrapper(env, categorical_action_encoding=True).append_transform(RewardSum())
            env.set_seed(7)
            actor = trainer.loss_module.actor_network
            trainer.collector = Collector(env, actor, frames_per_batch=tiny.ROWS)
        torch.manual_seed(1)
        assert not explain(add(trainer, EpochValueHook())).findings
        trainer.train()
        weights.append(nn.utils.parameters_to_vector(trainer.loss_module.parameters()))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_a_checkpoint_restores_the_counts_and_reuses_no_trajectory_id(tmp_path):
    def dqn(frames):
        def collector(policy, **settings):
            return VectorCollector(gyms.vector(), policy, **settings)

        saving = {"checkpoint": Checkpoint(), "save_trainer_file": tmp_path / "saved"}
        made = off_policy.make_trainer(frames=frames, warm_up=12, collector=collector, **saving)
        return add(made, ThrottledOptimizerHook(train_freq=2), FastUpdateHook())

    dqn(24).train()
    resumed = dqn(48).load_from_file(tmp_path / "saved", weights_only=True)
    resumed.train()
    stored = resumed.buffer[:]
    assert len(stored) == 48 and stored["action_value"][12:].ne(0).all()
    assert stored[IDS][24:].min() > stored[IDS][:24].max()
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {18}
    assert resumed.greedy_module.eps.item() == pytest.approx(1 - 48 / off_policy.ANNEALING)


def test_it_ends_at_total_frames_takes_other_weights_and_closes_its_environment():
    env, policy, other = gyms.vector(), gyms.policy(), gyms.policy()
    collector = VectorCollector(env, policy, frames_per_batch=6, total_frames=13)
    assert [rollout.batch_size for rollout in collector] == [(3, 2)] * 3
    collector.update_policy_weights_(other)
    assert all(map(torch.equal, policy.parameters(), other.parameters()))
    collector.shutdown()
    assert env.closed


def test_a_policy_that_cannot_be_traced_runs_eagerly_with_the_same_results():
    def policy():
        act = lambda x: torch.from_numpy(x.numpy()[..., 0] < 0).long()  # noqa: E731
        return TensorDictModule(act, ["observation"], ["action"])

    with pytest.warns(UserWarning, match="policy runs eagerly, because it uses Tensor.numpy"):
        assert_same(ours(gyms.vector(), policy()), stock(steady()))


def with_spaces(**spaces):
    env = gyms.vector()
    vars(env).update(spaces)
    return env


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("set_truncated=True", lambda: {"set_truncated": True}),
        ("device=0", lambda: {"device": 0}),
        ("replay_buffer", lambda: {"replay_buffer": tiny.make_buffer()}),
        ("create_env_kwargs", lambda: {"create_env_kwargs": {"envs": 2}}),
        ("step_count", lambda: {"policy": TensorDictModule(abs, ["step_count"], ["action"])}),
        ("Linear", lambda: {"policy": nn.Linear(3, 2)}),
        ("Text obs", lambda: {"env": with_spaces(single_observation_space=gym.spaces.Text(2))}),
        ("Text action", lambda: {"env": with_spaces(single_action_space=gym.spaces.Text(2))}),
    ],
)
def test_what_it_does_not_support_is_named_with_the_stock_collector(name, change):
    arguments = {"env": gyms.vector(), "policy": gyms.policy(), "frames_per_batch": 6, **change()}
    with pytest.raises(ValueError, match=rf"{name}.*torchrl\.collectors\.Collector"):
        VectorCollector(**arguments)


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("make_vec", {"env": gyms.Drift()}),
        ("frames_per_batch=4", {"frames_per_batch": 4}),
        ("frames_per_batch", {"frames_per_batch": 0}),
        ("total_frames", {"total_frames": 0}),
        ("init_random_frames", {"init_random_frames": -2}),
        ("on_policy must be", {"on_policy": "yes"}),
        ("total_frame'", {"total_frame": 6}),
        ("'action'", {"policy": tiny.make_critic()}),
        ("autoreset_mode", {"env": with_spaces(autoreset_mode=None, metadata={})}),
    ],
)
def test_bad_input_is_refused(words, change):
    arguments = {"env": gyms.vector(), "policy": gyms.policy(), "frames_per_batch": 6, **change}
    with pytest.raises((TypeError, ValueError), match=words):
        VectorCollector(**arguments).next()
