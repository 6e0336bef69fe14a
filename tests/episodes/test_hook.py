"""EpisodeStatsHook reports what the simulator itself paid, however the rewards change after it."""

import copy
import re
import sys
import tempfile
import warnings
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from tensordict.nn import TensorDictModule
from torchrl import envs
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import (
    AsyncBatchedCollector,
    Collector,
    MultiAsyncCollector,
    MultiSyncCollector,
)
from torchrl.data import (
    Categorical,
    Composite,
    ListStorage,
    MultiStep,
    TensorDictReplayBuffer,
    Unbounded,
)
from torchrl.trainers import RewardNormalizer, Trainer

import torchrl_ext as ext
from tests import background, gyms, tiny, watch
from tests.off_policy import Logs, add, make_buffer, make_loss, make_trainer
from tests.stock_trainers import on_policy
from torchrl_ext.episodes.watch import Watch

pytestmark = pytest.mark.filterwarnings("error:.*EpisodeStatsHook")


class Stairs(gym.Env):
    """Episodes take 2, 3, ... 8, 2, ... steps, and step t pays t, so n steps pay n (n + 1) / 2."""

    observation_space, action_space = gyms.BOX, gyms.ACTIONS["discrete"]

    def __init__(self, first=0):
        self.ended, self.metadata = first, {"render_modes": []}

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.age += 1
        done = self.age == 2 + self.ended % 7
        self.ended += done
        odd = bool(self.age % 2)
        return np.full(3, self.age, np.float32), self.age, done and odd, done and not odd, {}


def by_hand(steps, firsts=(0,), limit=99):
    """The step at which each episode ends, and its length."""
    found = []
    for ended in firsts:
        clock = 0
        while (clock := clock + (length := min(2 + ended % 7, limit))) <= steps:
            found.append((clock, length))
            ended += 2 + ended % 7 <= limit
    return sorted(found)


def check_returns(stats):
    assert len(stats.lengths) > 2
    assert stats.returns == pytest.approx([n * (n + 1) / 2 for n in stats.lengths])


def check(stats, steps, firsts=(0,), limit=99):
    check_returns(stats)
    ends = [(clock * len(firsts), length) for clock, length in by_hand(steps, firsts, limit)]
    assert sorted(zip(stats.transitions, stats.lengths, strict=True)) == ends
    assert stats.transitions == sorted(stats.transitions)


def wrapped(wrapper=lambda env: env, first=0, **kwargs):
    return envs.GymWrapper(wrapper(Stairs(first)), categorical_action_encoding=True, **kwargs)


def serial(*transforms, cls=envs.SerialEnv, **kwargs):
    env = cls(2, [partial(wrapped, first=first, **kwargs) for first in (0, 3)])
    return envs.TransformedEnv(env, envs.Compose(*transforms)) if transforms else env


def vector(wrapper=lambda env: env, cls=SyncVectorEnv, mode=AutoresetMode.NEXT_STEP):
    return cls([lambda: wrapper(Stairs(0)), lambda: wrapper(Stairs(3))], autoreset_mode=mode)


def run(env, *hooks, frames=48, collector=None, **kwargs):
    if isinstance(env, gym.vector.VectorEnv):
        collector = partial(ext.VectorCollector, env)
    trainer = make_trainer(env=env, frames=frames, collector=collector, **kwargs)
    add(trainer, stats := ext.EpisodeStatsHook(), *hooks).train()
    return stats


class Doubled(gym.Wrapper):
    """Nothing about it says that it changes rewards, and it reaches into what it wraps."""

    def step(self, action):
        self.env.age = self.env.age
        observation, reward, *rest = self.env.step(action)
        assert "age" not in vars(self.env) or self.env is self.unwrapped
        return observation, 2 * reward, *rest


class Halved(envs.Transform):
    def _step(self, tensordict, after):
        return after.set("reward", after["reward"] / 2)


def halve(step):
    return step.set("reward", step["reward"] / 2) if "reward" in step else step


def scaled(rollout):
    rollout["next", "reward"] *= 0.1
    return rollout


def scaling():
    return envs.RewardScaling(1, 0.1)


ENVIRONMENTS = {
    "plain": serial,
    "a normalising wrapper": partial(serial, wrapper=wrappers.NormalizeReward),
    "a user's wrapper": partial(serial, wrapper=Doubled),
    "a user's transform": lambda: serial(Halved()),
    "a function as a transform": lambda: serial().append_transform(halve),
    "scaled, then summed": lambda: serial(scaling(), envs.RewardSum()),
    "VecNormV2": lambda: serial(envs.VecNormV2(in_keys=["observation", "reward"])),
    "summed, then scaled": lambda: serial(envs.RewardSum(), scaling()),
    "vector": vector,
    "vector, each part": partial(vector, wrappers.NormalizeReward),
    "vector, in workers": partial(vector, Doubled, AsyncVectorEnv),
    "vector, in TorchRL": lambda: envs.GymWrapper(
        vector(Doubled, mode=AutoresetMode.DISABLED), categorical_action_encoding=True
    ),
    "in workers": partial(serial, scaling(), cls=envs.ParallelEnv, wrapper=Doubled),
    "vector, the whole": lambda: wrappers.vector.ClipReward(
        vector(mode=AutoresetMode.SAME_STEP), 0, 1
    ),
}


QUICK = ("a user's wrapper", "scaled, then summed", "vector, each part")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in ENVIRONMENTS],
)
def test_the_true_return_of_every_episode(name):
    env = ENVIRONMENTS[name]()
    check(run(env, ext.FastCollectHook(), RewardNormalizer()), 24, (0, 3))


@pytest.mark.parametrize("wrapper", [gyms.native, wrappers.vector.NormalizeReward])
@pytest.mark.slow
def test_ppo_on_environments_that_spend_a_step_on_a_reset(wrapper):
    trainer = on_policy(
        collector=lambda policy, **sizes: ext.VectorCollector(wrapper(vector()), policy, **sizes)
    )
    add(trainer, stats := ext.EpisodeStatsHook(), ext.EpochValueHook()).train()
    check_returns(stats)
    assert sorted(stats.lengths[:4]) == [2, 3, 4, 5]


@pytest.mark.parametrize(
    "settings",
    [
        {"split_trajs": True},
        {"track_traj_ids": False},
        {"postproc": MultiStep(0.9, 3)},
        {"postproc": scaled},
    ],
    ids=["padded", "no ids", "n-step", "postproc"],
)
@pytest.mark.slow
def test_however_the_collector_shapes_a_rollout(settings):
    stats = run(serial(), collector=settings)
    check_returns(stats)
    assert sorted(stats.lengths) == sorted(length for _, length in by_hand(24, (0, 3)))


@pytest.mark.parametrize("wrapper", [lambda env: env, wrappers.NormalizeReward])
@pytest.mark.slow
def test_only_an_episode_s_own_end_counts(wrapper):
    check(run(serial(envs.StepCounter(4), wrapper=wrapper)), 24, (0, 3), limit=4)
    stats = run(wrapped(wrapper), collector={"reset_at_each_iter": True}, frames=18)
    assert stats.lengths == [2, 3, 4, 5] and stats.returns == [3, 6, 10, 15]
    stats = run(wrapped(wrapper), collector={"set_truncated": True}, frames=30, rollout=3)
    assert stats.lengths == [2, 3, 4, 5, 6, 7] and stats.returns == [3, 6, 10, 15, 21, 28]

    trainer = make_trainer(env=wrapped(wrapper), frames=12, rollout=3)
    trainer.collector.next()  # a step into the second episode
    add(trainer, stats := ext.EpisodeStatsHook()).train()
    assert stats.lengths == [4, 5] and stats.returns == [10, 15]


@pytest.mark.parametrize("wrapper", [lambda env: env, wrappers.NormalizeReward])
def test_a_length_is_in_transitions_and_the_logger_s_axis_in_frames(wrapper):
    logger, steps = Logs(), []
    logger.log_scalar = lambda name, value, step: name == "episode/return" and steps.append(step)
    stats = run(wrapped(wrapper, frame_skip=2), frames=6, frame_skip=2, logger=logger)
    assert (stats.lengths, stats.returns) == ([1, 2, 2], [3, 6, 10])
    assert (stats.transitions, steps) == ([1, 3, 5], [2, 6, 10])


@pytest.mark.parametrize(
    "buffer",
    [
        partial(make_buffer, 14),
        partial(make_buffer, 14, ndim=2),
        lambda: TensorDictReplayBuffer(storage=ListStorage(14), batch_size=4),
    ],
    ids=["flat", "2-d", "list"],
)
@pytest.mark.slow
def test_a_buffer_that_the_collector_fills_and_overwrites(buffer):
    buffer = buffer()
    frames = 48 // buffer.storage.ndim  # the trainer counts a 2-d buffer's writes in steps
    throttle = ext.ThrottledOptimizerHook(train_freq=6, ignore="frames miscounted")
    stats = run(serial(), throttle, owned=True, buffer=buffer, frames=frames)
    check_returns(stats)
    assert sorted(stats.lengths) == sorted(length for _, length in by_hand(24, (0, 3)))


def in_workers(cls, make):
    settings = {"cat_results": 0} if cls is MultiSyncCollector else {}
    return lambda policy, **kwargs: cls([make] * 2, policy, **settings, **kwargs)


def normalised():
    return wrapped(wrappers.NormalizeReward)


def scaled_and_summed():
    return envs.TransformedEnv(normalised(), envs.Compose(scaling(), envs.RewardSum()))


@pytest.mark.slow
def test_the_workers_of_a_synchronous_collector():
    check(run(None, collector=in_workers(MultiSyncCollector, scaled_and_summed)), 24, (0, 0))


@pytest.mark.parametrize("way", ["throttled", "iterated"])
@pytest.mark.slow
def test_the_workers_of_an_asynchronous_collector(way):
    collector = in_workers(MultiAsyncCollector, scaled_and_summed)
    if way == "iterated":
        stats = run(None, collector=collector)
    else:
        throttle = ext.ThrottledOptimizerHook(train_freq=6)
        stats = run(None, throttle, collector=collector, owned=True, async_collection=True)
    check_returns(stats)
    assert sum(stats.lengths) >= 48 - 2 * 7  # each worker may have 7 steps of an open episode
    assert stats.transitions == sorted(stats.transitions)


@pytest.mark.slow
def test_workers_that_torchrl_starts_before_any_op():
    collector = in_workers(MultiAsyncCollector, scaled_and_summed)
    settings = {"owned": True, "async_collection": True, "frames": 10**4, "warm_up": 10**4}
    trainer = add(make_trainer(collector=collector, **settings), stats := ext.EpisodeStatsHook())
    trainer.register_op("post_steps", lambda: len(stats.returns) > 5 and trainer.request_stop())
    trainer.train()
    check_returns(stats)
    assert 2 in stats.lengths[:6]


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has torch")
@pytest.mark.slow
def test_workers_that_have_workers_leave_no_files_behind(tmp_path, monkeypatch):
    def collector(policy, **kwargs):
        # A worker has no fork server yet, and a new one would import torch again.
        forked = partial(envs.ParallelEnv, mp_start_method="fork")
        make = partial(serial, envs.StepCounter(4), cls=forked, wrapper=Doubled)
        built = MultiSyncCollector([make], policy, cat_results=0, **kwargs)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        return built

    check(run(None, collector=collector), 24, (0, 3), limit=4)
    assert not list(tmp_path.glob("torchrl_ext*"))


@pytest.mark.slow
def test_a_worker_gives_up_its_episode_when_the_collector_restarts():
    env = envs.ParallelEnv(1, normalised)
    stats = run(env, collector={"reset_at_each_iter": True}, frames=18)
    assert stats.lengths == [2, 3, 4, 5] and stats.returns == [3, 6, 10, 15]


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.slow
def test_a_collector_that_builds_its_environments_when_it_starts(started):
    sizes = {"frames_per_batch": 30, "env_backend": "threading"}
    collector = AsyncBatchedCollector([normalised], policy=make_loss("plain")[1], **sizes)
    try:
        assert not started or collector.env is not None
        watching = Watch(collector)
        for _ in range(3):
            collector.next()
        episodes = watching.take()
    finally:
        collector.shutdown()
    assert len(episodes) > 2 and (started or episodes[0].end == episodes[0].length == 2)
    for _, length, returns in episodes:
        assert returns == {"": length * (length + 1) / 2}


@pytest.mark.slow
def test_a_collector_in_a_thread():
    trainer = background.make_trainer("thread", frames=48)
    add(trainer, stats := ext.EpisodeStatsHook(), ext.ThrottledOptimizerHook(train_freq=6)).train()
    after = trainer.buffer[:]["next"]
    assert stats.lengths == after["age"][after["done"]].tolist()
    paid = after["reward"][: sum(stats.lengths)].sum().item()
    assert sum(stats.returns) == pytest.approx(paid, 1e-4)


class Steps(envs.EnvBase):
    """The same task as a TorchRL environment, in a batch whose members begin at ``firsts``."""

    def __init__(self, firsts=(0, 3)):
        self.ended = torch.tensor(firsts).unsqueeze(-1)
        self.age = torch.zeros_like(self.ended)
        super().__init__(batch_size=self.ended.shape[:-1])
        batch = self.batch_size
        self.observation_spec = Composite(observation=Unbounded((*batch, 3)), shape=batch)
        self.action_spec, self.reward_spec = Categorical(2, batch), Unbounded((*batch, 1))

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict):
        self.age *= ~tensordict.get("_reset", torch.tensor(True)) if tensordict is not None else 0
        return self.observation_spec.zero()

    def _step(self, tensordict):
        self.age += 1
        length = 2 + self.ended % 7
        self.ended += self.age == length
        done = self.age >= length
        return self.observation_spec.zero().update({"reward": self.age.float(), "done": done})


def halved_steps(first):
    return Steps(first).append_transform(Halved())


NOT_GYMNASIUM = {
    "bare": Steps,
    "transformed": lambda: Steps().append_transform(Halved()),
    "serial": lambda: envs.SerialEnv(2, [partial(halved_steps, first) for first in (0, 3)]),
    "in workers": lambda: envs.ParallelEnv(2, [partial(halved_steps, first) for first in (0, 3)]),
}


@pytest.mark.parametrize("name", NOT_GYMNASIUM)
@pytest.mark.slow
def test_the_true_return_of_a_torchrl_environment_under_a_limit(name):
    limits = {"max_frames_per_traj": 4, "postproc": scaled}
    stats = run(NOT_GYMNASIUM[name](), ext.FastCollectHook(), collector=limits)
    check(stats, 24, (0, 3), limit=4)


def test_a_torchrl_environment_s_episode_that_is_given_up_does_not_count():
    stats = run(Steps(0), collector={"reset_at_each_iter": True}, frames=24)
    assert stats.lengths == [2, 3, 4, 5, 6] and stats.returns == [3, 6, 10, 15, 21]


class Twice(gym.Wrapper):
    def step(self, action):
        results = self.env.step(action)
        return results if any(results[2:4]) else self.env.step(action)


class Lives(gym.Wrapper):
    """Reports every second step as the end, and resets the game only when that is over."""

    is_over = True

    def step(self, action):
        self.seen, reward, terminated, truncated, info = self.env.step(action)
        self.is_over = terminated or truncated
        return self.seen, reward, terminated or self.seen[0] % 2 == 0, truncated, info

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.is_over else (self.seen, {})


class Rebuilding(gym.Wrapper):
    def reset(self, **kwargs):
        self.env = Stairs(self.env.ended)
        return self.env.reset(**kwargs)


@pytest.mark.parametrize(
    ("wrapper", "lengths"),
    [(Twice, [1, 2, 2, 3]), (Lives, [2, 3, 4, 5]), (Rebuilding, [2, 3, 4, 5])],
)
def test_a_return_is_the_whole_game_s_and_a_length_is_in_transitions(wrapper, lengths):
    stats = run(wrapped(wrapper), frames=18)
    assert stats.returns[:4] == [3, 6, 10, 15] and stats.lengths[:4] == lengths


def test_a_transform_that_skips_frames_past_an_episode_s_end_starts_no_episode():
    env = wrapped(partial(wrappers.TimeLimit, max_episode_steps=3), first=5)
    stats = run(env.append_transform(envs.FrameSkipTransform(2)), frames=6)
    assert (stats.transitions, stats.lengths, stats.returns) == ([2, 4, 6], [2] * 3, [6] * 3)


def test_an_evaluation_on_the_training_environment_is_left_out():
    trainer = make_trainer(env=(env := wrapped()), frames=12)
    trainer.register_op("post_steps", lambda: env.rollout(10))  # it plays the episode of 4 steps
    trainer.register_op("post_steps", trainer.collector.reset)
    add(trainer, stats := ext.EpisodeStatsHook()).train()
    assert stats.lengths == [2, 3, 5] and stats.returns == [3, 6, 15]


def test_it_follows_the_collector_to_another_environment():
    trainer, other = make_trainer(env=wrapped(), frames=18), normalised()
    other.reset()
    trainer.register_op("post_steps", lambda: setattr(trainer.collector, "env", other))
    add(trainer, stats := ext.EpisodeStatsHook()).train()
    # The hook did not see the other's first episode begin.
    assert stats.lengths == [2, 3, 3, 4] and stats.returns == [3, 6, 6, 10]


def test_a_copy_of_the_environment_is_not_counted():
    trainer = make_trainer(env=(env := Steps()), frames=48)
    trainer.register_op("post_steps", lambda: copy.deepcopy(env).rollout(10))
    add(trainer, stats := ext.EpisodeStatsHook()).train()
    check(stats, 24, (0, 3))


def fire_until_the_end(env, frames):
    fire = TensorDictModule(
        lambda obs: torch.ones(len(obs), dtype=int), ["observation"], ["action"]
    )
    collector = ext.VectorCollector(env, fire, frames_per_batch=frames)
    sizes = {"total_frames": frames, "frame_skip": 1, "optim_steps_per_batch": 0}
    trainer = Trainer(
        collector=collector, loss_module=torch.nn.Identity(), progress_bar=False, **sizes
    )
    rollouts = []
    trainer.register_op("batch_process", rollouts.append)
    add(trainer, stats := ext.EpisodeStatsHook()).train()
    return stats, rollouts[0][0]["next"]


@pytest.mark.slow
def test_ale_s_score_is_logged_if_it_is_clipped_outside_and_otherwise_the_hook_says_so():
    gym.register_envs(pytest.importorskip("ale_py"))
    options = {"max_num_frames_per_episode": 500, "noop_max": 0, "repeat_action_probability": 0}
    make = partial(gym.make_vec, "ALE/SpaceInvaders-v5", 1, **options)
    with pytest.warns(UserWarning, match="clipped rewards.*reward_clipping=False"):
        clipped, _ = fire_until_the_end(make(), 130)
    stats, _ = fire_until_the_end(
        wrappers.vector.ClipReward(make(reward_clipping=False), -1, 1), 130
    )
    _, raw = fire_until_the_end(make(reward_clipping=False), 130)
    assert stats.returns == raw["episode_reward"][raw["done"]].tolist()
    assert stats.returns[0] > clipped.returns[0] > 0


class Pool(gym.vector.VectorEnv):
    """As EnvPool's Atari games do, it clips, ends at each life, and tells the truth in its info."""

    __module__ = "envpool.atari"
    single_observation_space, single_action_space = gyms.BOX, gyms.ACTIONS["discrete"]

    def __init__(self):
        self.num_envs, self.config = 1, {"reward_clip": True}
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.game = SyncVectorEnv([lambda: Lives(Stairs())])

    def reset(self, *, seed=None, options=None):
        return self.game.reset()

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.game.step(action)
        info = {"reward": reward, "terminated": terminated & self.game.envs[0].is_over}
        return observation, reward.clip(-1, 1), terminated, truncated, info


def test_a_pool_s_score_is_read_from_its_info():
    stats, _ = fire_until_the_end(Pool(), 14)
    assert stats.returns == [3, 6, 10, 15] and stats.lengths == [2, 3, 4, 5]


@pytest.mark.slow
def test_envpool_s_score_is_that_of_the_same_game_unclipped():
    make = partial(pytest.importorskip("envpool").make_gymnasium, "SpaceInvaders-v5", num_envs=1)
    stats, _ = fire_until_the_end(make(reward_clip=True, episodic_life=True), 800)
    _, raw = fire_until_the_end(make(), 800)
    assert stats.returns == raw["episode_reward"][raw["done"]].tolist() != []


class TwoTeams(tiny.Walk):
    """Two agents with rewards of their own, and a referee who is paid 1 for each step."""

    def __init__(self):
        super().__init__(1, agents=2)
        spec = self.full_reward_spec.clone()
        spec["referee", "reward"] = Unbounded((1, 1))
        self.full_reward_spec = spec

    def _step(self, tensordict):
        return super()._step(tensordict).set(("referee", "reward"), torch.ones(1, 1))


def test_each_group_of_agents_has_its_own_return():
    env = TwoTeams().append_transform(envs.RewardScaling(0, 0.5, [("agents", "reward")]))
    collector = Collector(env, tiny.make_actor(("agents",)), frames_per_batch=4)
    trainer = Trainer(
        collector=collector,
        total_frames=24,
        frame_skip=1,
        optim_steps_per_batch=0,
        loss_module=torch.nn.Linear(1, 1),
        logger=Logs(),
        progress_bar=False,
    )
    rollouts, expected, total = [], [], 0
    trainer.register_op("batch_process", rollouts.append)
    add(trainer, stats := ext.EpisodeStatsHook()).train()
    for after in torch.cat(rollouts, 1)[0]["next"]:
        total += 2 * after["agents", "reward"].mean().item()
        if after["done"]:
            expected, total = [*expected, total], 0
    assert stats.group_returns == {"agents": pytest.approx(expected), "referee": stats.lengths}
    assert stats.returns == pytest.approx((np.array(expected) + stats.lengths) / 2)
    assert trainer.logger.values["episode/return/referee"] == stats.lengths


def test_the_logger_gets_every_episode_and_the_bar_their_mean(capsys):
    logger = Logs()
    stats = run(wrapped(), frames=12, logger=logger, log_interval=10**6, progress_bar=True)
    assert logger.values["episode/return"] == [3, 6, 10] == stats.returns
    assert logger.values["episode/length"] == [2, 3, 4]
    assert "\rlength: 3, return: 6.3333: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    "make",
    [
        tiny.ppo_trainer,
        partial(tiny.ppo_trainer, telemetry="minimal"),
        partial(make_trainer, episode_reward_key="episode_reward"),
    ],
    ids=["PPO", "PPO with few logs", "DQN"],
)
@pytest.mark.slow
def test_the_bar_loses_torchrl_s_step_statistics_and_keeps_the_user_s(make, capsys):
    env = tiny.Walk().append_transform(envs.RewardSum())
    trainer = make(env=env, progress_bar=True, enable_logging=True)
    trainer.register_op("pre_steps_log", lambda rollout: {"mine": 7, "log_pbar": True})
    add(trainer, ext.EpisodeStatsHook()).train()
    last_bar = capsys.readouterr().err.split("\r")[-1]
    assert re.match(r"length: \d, mine: 7, return: \S+: 100%", last_bar)
    assert last_bar.endswith("\n")  # so the user's next print has a line of its own


@pytest.mark.parametrize(("seconds", "printed"), [(1e-9, [0, 1]), (3600, [1]), (None, [])])
def test_without_a_bar_it_prints_a_line_now_and_then_and_at_the_end(seconds, printed, capsys):
    lines = [
        "6 of 12 frames, 2 episodes: return 4.50, length 2",
        "12 of 12 frames, 3 episodes: return 6.33, length 3",
    ]
    add(make_trainer(env=wrapped(), frames=12), ext.EpisodeStatsHook(print_every=seconds)).train()
    assert capsys.readouterr().err.splitlines() == [lines[index] for index in printed]


@pytest.mark.slow
def test_it_survives_a_resume(tmp_path):
    def build(frames):
        saving = {"checkpoint": Checkpoint(), "save_trainer_file": tmp_path / "run"}
        trainer = make_trainer(env=wrapped(), frames=frames, rollout=1, **saving)
        return add(trainer, stats := ext.EpisodeStatsHook()), stats

    build(1)[0].train()  # before any episode has ended
    trainer, stats = build(7)
    trainer.load_from_file(tmp_path / "run").train()
    assert (stats.transitions, stats.lengths) == ([3, 6], [2, 3])
    trainer, stats = build(10)
    trainer.load_from_file(tmp_path / "run").train()
    assert (stats.transitions, stats.returns) == ([3, 6, 9], [3, 6, 3])
    for damage in [{"groups": ["more"]}, {"episodes": "text"}, {"format_version": 9}]:
        with pytest.raises(ValueError, match="EpisodeStatsHook's saved state"):
            stats.load_state_dict(stats.state_dict() | damage)


@pytest.mark.slow
def test_it_changes_no_result_and_leaves_the_environment_as_it_was():
    weights = []
    for hooks in ([], [ext.EpisodeStatsHook()]):
        torch.manual_seed(0)
        inner = Stairs()
        env = wrappers.NormalizeReward(inner)
        trainer = make_trainer(env=(outer := wrapped(lambda _, env=env: env)))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*eagerly")
            add(trainer, ext.FastCollectHook(), ext.LoopCheckHook(), *hooks).train()
        weights.append(watch.weights(trainer))
        assert not {"step", "reset"} & {*vars(env), *vars(inner), *vars(outer)}
        assert trainer.collector.pre_collect_hook is None
    assert weights[0].equal(weights[1])


@pytest.mark.parametrize(
    "setting", [{"track_traj_ids": False}, {"set_truncated": True}, {"extend_buffer": False}]
)
@pytest.mark.slow
def test_it_needs_nothing_of_the_rows_that_a_collector_stores(setting):
    trainer = make_trainer(env=wrapped(), owned=True, collector=setting, warm_up=99)
    add(trainer, stats := ext.EpisodeStatsHook()).train()
    check(stats, 24)


def test_a_saved_group_that_the_environment_lacks_keeps_its_episodes():
    stats, table = ext.EpisodeStatsHook(), torch.tensor([[5.0], [7.0], [5.0], [7.0]])
    stats.load_state_dict({"format_version": 1, "groups": ["score"], "episodes": table})
    add(make_trainer(env=wrapped(), frames=6), stats).train()
    stats.load_state_dict(stats.state_dict())
    assert stats.returns == [7, 3, 6]
    np.testing.assert_equal(stats.group_returns, {"score": [7, np.nan, np.nan]})


def test_a_collector_that_gives_no_way_to_its_environments_is_refused():
    def recorded(policy, **settings):
        return SimpleNamespace(init_random_frames=0, shutdown=lambda: None)

    with pytest.raises(ValueError, match="cannot reach the environments of a SimpleNamespace"):
        run(None, collector=recorded)


def test_a_collector_that_started_unseen_is_refused():
    trainer = add(make_trainer(owned=True), ext.EpisodeStatsHook())
    trainer.async_collection = True
    with pytest.raises(ValueError, match="did not see it start"):
        trainer.train()


def test_an_environment_with_no_reward_of_its_own_is_refused():
    class Unpaid(Steps):
        def _step(self, tensordict):
            return super()._step(tensordict).exclude("reward")

    env = Unpaid().append_transform(lambda step: step.set("reward", torch.ones(2, 1)))
    with pytest.raises(ValueError, match="Unpaid gives no 'reward' of its own"):
        run(env)


def test_a_wrapper_that_gets_around_the_simulator_s_step_logs_no_return_of_zero():
    def bypassing(env):
        wrapper = gym.Wrapper(env)
        wrapper.step = env.step
        return wrapper

    with pytest.warns(UserWarning, match="no wrapper has called the step method of Stairs"):
        assert run(wrapped(bypassing)).returns == []
