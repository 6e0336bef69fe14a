"""FastCollectHook leaves all as the stock collector would."""

import re
import warnings
from types import SimpleNamespace

import pytest
import torch
from torchrl import data, envs
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector
from torchrl.objectives import ClipPPOLoss
from torchrl.trainers import Trainer

from tests import background, gyms, tiny, watch
from tests.collect import setups
from tests.collect.setups import IN_PART, TRACED, noisy, serial, under
from tests.off_policy import add
from torchrl_ext import FastCollectHook, ThrottledOptimizerHook, VectorCollector, explain
from torchrl_ext.trace.tape import Tape

pytestmark = pytest.mark.slow

ROWS, ROLLOUTS = 12, 5


def without_updates(collector):
    return Trainer(
        collector=collector,
        loss_module=torch.nn.Identity(),
        total_frames=ROWS * ROLLOUTS,
        num_epochs=0,
        optim_steps_per_batch=0,
        frame_skip=1,
        progress_bar=False,
    )


def collect(fast, make_env, make_policy, settings=None, between=lambda collector: None):
    """Run a trainer that makes no updates. Return what it leaves, and what it says."""
    torch.manual_seed(0)
    env, policy, settings, rollouts = make_env(), make_policy(), dict(settings or {}), []
    env.set_seed(7)
    if settings.pop("owns", False):
        storage = data.LazyTensorStorage(ROWS * ROLLOUTS)
        settings["replay_buffer"] = data.TensorDictReplayBuffer(storage=storage)
    collector = Collector(
        env,
        policy,
        frames_per_batch=ROWS,
        post_collect_hook=lambda rollout: rollouts.append(rollout.clone()),
        **{"auto_register_policy_transforms": True} | settings,
    )
    trainer = without_updates(collector)
    said = []

    def after_rollout():
        for weight in policy.parameters():
            weight.data.mul_(-0.9)
        between(collector)
        if trainer.collected_frames >= ROWS * ROLLOUTS:
            said[:] = [collector.state_dict(), " ".join(str(explain(trainer)).split())]

    trainer.register_op("post_steps", after_rollout)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        add(trainer, *[FastCollectHook()] * fast).train()
    if collector.replay_buffer is not None:
        rollouts = [collector.replay_buffer[:]]
    return rollouts, said[0], torch.rand(1), said[1]


def plain(value):
    """As nested dictionaries of tensors and numbers."""
    if hasattr(value, "items"):
        return {key: plain(entry) for key, entry in value.items() if not isinstance(entry, str)}
    return value if isinstance(value, (torch.Tensor, int, float)) else None


def compare(*setup, **kwargs):
    stock, *theirs, _ = collect(False, *setup, **kwargs)
    fast, *ours, said = collect(True, *setup, **kwargs)
    torch.testing.assert_close(list(map(plain, ours)), list(map(plain, theirs)), atol=0, rtol=0)
    for got, expected in zip(fast, stock, strict=True):
        assert repr(got) == repr(expected) and got.names == expected.names
        torch.testing.assert_close(plain(got), plain(expected), atol=0, rtol=0, equal_nan=True)
    ends = [(rollout["next", "terminated"], rollout["next", "truncated"]) for rollout in stock]
    assert any((a & ~b).any() for a, b in ends) and any((b & ~a).any() for a, b in ends)
    return said


@pytest.fixture
def replays(monkeypatch):
    tapes, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda *args: tapes.append(args[0]) or replay(*args))
    return tapes


@pytest.mark.parametrize("name", TRACED)
def test_rollouts_saved_state_and_random_numbers_are_the_stock_collector_s(name, replays):
    said = compare(*TRACED[name])
    assert "the policy is traced" in said and "eagerly" not in said
    assert len(replays) > ROWS * ROLLOUTS / 2


@pytest.mark.parametrize("reason", IN_PART)
def test_a_part_that_cannot_be_traced_is_explained_and_gives_the_same(reason):
    said = compare(*IN_PART[reason])
    assert re.search(reason, said)
    assert "the policy is traced" in said or "the collector runs eagerly" in said


def set_factor(collector):
    collector.env.transform[0].factor += 1


def toggle_freezing(collector):
    normalizer = collector.env.transform[1]
    normalizer.unfreeze() if normalizer.frozen else normalizer.freeze()


def append(collector):
    collector.env.append_transform(envs.RewardScaling(0.5, 2.0))


def reload(collector):
    collector.load_state_dict(collector.state_dict())


def explore_less(collector):
    collector.exploration_type = envs.ExplorationType.DETERMINISTIC


def rewrap(collector):
    base = collector.env.base_env
    base.wrapper_frame_skip = 3 - base.wrapper_frame_skip


def replace_env(collector):
    collector.env = under(setups.Scale, setups.NORMALISED[0])()
    collector.env.set_seed(collector.stats()["frames"])
    collector.env.reset()


def assign(**settings):
    return lambda collector: [setattr(collector, *item) for item in settings.items()]


CHANGES = {
    **{f.__name__: f for f in (set_factor, toggle_freezing, append, reload, explore_less, rewrap)},
    "reset": Collector.reset,
    "env": replace_env,
    "postproc": assign(postproc=lambda rollout: rollout.set("twice", 2 * rollout["action"])),
    "warm-up, fresh starts": assign(init_random_frames=3 * ROWS, reset_at_each_iter=True),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_rollouts_takes_effect(change):
    env = under(setups.Scale, setups.NORMALISED[0])
    said = compare(env, lambda: gyms.policy(actions="box"), between=change)
    assert "eagerly" not in said


def test_a_setting_that_the_pre_collect_hook_changes_takes_effect_at_once():
    collector, calls = VectorCollector(setups.boxes(), noisy(), frames_per_batch=4), []
    stop = SimpleNamespace(collection_stopped=lambda: calls.append("asked"))
    collector.pre_collect_hook = lambda: calls.append(setattr(collector, "interruptor", stop))
    collector.next()
    assert calls == [None, *["asked"] * 4]


@pytest.mark.parametrize("make_env", [under(envs.RewardSum, env=serial()), under(setups.Counting)])
def test_explain_says_after_training_what_it_said_during_it(make_env):
    collector = Collector(make_env(), noisy(), frames_per_batch=ROWS)
    trainer, said = add(without_updates(collector), FastCollectHook()), []

    def note():
        words = " ".join(str(explain(trainer)).split())
        said.append(re.findall(r"the (?:policy|transform) (?:is traced|runs eagerly)", words))

    trainer.register_op("post_steps", note)
    trainer.train()
    note()
    assert collector.closed and said[-1] == said[-2] and len(said[-1]) == 2


def test_statistics_that_other_processes_share_are_changed_under_their_lock():
    share = lambda collector: collector.env.transform[0].state_dict()  # noqa: E731
    assert "eagerly" not in compare(under(*setups.NORMALISED), noisy, between=share)
    share = lambda collector: [  # noqa: E731
        mean.share_memory_() for mean in vars(collector.env.transform[0])["_loc"].values()
    ]
    assert "lock is a" in compare(under(*setups.NORMALISED), noisy, between=share)


def ppo(path, rollouts, fast):
    torch.manual_seed(0)
    env = under(*setups.NORMALISED, env=serial(setups.drift))()
    env.set_seed(7)
    loss = ClipPPOLoss(gyms.policy(), tiny.make_critic())
    trainer = tiny.PPOTrainer(
        collector=Collector(env, loss.actor_network, frames_per_batch=tiny.ROWS),
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=0.02),
        replay_buffer=tiny.make_buffer(),
        total_frames=rollouts * tiny.ROWS,
        optim_steps_per_batch=None,
        num_epochs=1,
        frame_skip=1,
        progress_bar=False,
        checkpoint=Checkpoint(),
        save_trainer_file=path,
    )
    return add(trainer, *[FastCollectHook()] * fast)


def test_a_checkpoint_loads_with_the_hook_or_without(tmp_path):
    weights = []
    for saved, resumed in [(False, False), (True, False), (False, True), (True, True)]:
        path = tmp_path / f"{saved}_{resumed}"
        ppo(path, 1, saved).train()
        trainer = ppo(path, 2, resumed).load_from_file(path)
        assert trainer.collected_frames == tiny.ROWS
        trainer.train()
        weights.append(watch.weights(trainer))
    assert all(torch.equal(resumed, weights[0]) for resumed in weights)


@pytest.mark.parametrize("first", [True, False])
def test_collection_in_the_background_is_left_alone_in_either_order(first, replays):
    trainer = background.make_trainer("thread", frames=24)
    hooks = [FastCollectHook(), ThrottledOptimizerHook(train_freq=2)]
    add(trainer, *hooks[:: 1 if first else -1])
    with pytest.warns(UserWarning, match="collector runs eagerly, because .* in the background"):
        trainer.train()
    assert trainer.collected_frames >= 24 and not replays


def test_vector_collector_gives_a_torchrl_environment_the_same_engine(replays):
    rollouts = []
    for kind in (Collector, VectorCollector):
        torch.manual_seed(0)
        env = under(*setups.NORMALISED, env=serial())()
        env.set_seed(7)
        collector = kind(
            env, noisy(), frames_per_batch=48, total_frames=-1, init_random_frames=None
        )
        rollouts.append(collector.next().to_dict())
    torch.testing.assert_close(*rollouts, atol=0, rtol=0)
    assert len(replays) > 48
    with pytest.raises(ValueError, match="categorical_action_encoding"):
        VectorCollector(env, noisy(), frames_per_batch=48, one_hot_observations=True)


def test_it_is_registered_once_and_says_when_the_collector_came_later():
    trainer = add(tiny.ppo_trainer(), FastCollectHook())
    with pytest.raises(ValueError, match="already has a FastCollectHook"):
        FastCollectHook().register(trainer)
    other = tiny.ppo_trainer()  # A trainer shuts its collector down when it is freed.
    trainer.collector = other.collector
    with pytest.warns(UserWarning, match="given it after the hook was registered"):
        trainer.train()
