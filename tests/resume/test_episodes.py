"""Where episodes go on, the run is the unbroken one. Elsewhere new ones start, with no loss."""

import copy
import os
import signal
from collections import deque
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv
from torch import nn
from torchrl import envs
from torchrl.checkpoint import Checkpoint, CheckpointError, CheckpointRotation
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector

from tests import gyms, tiny
from tests.resume.programs import outcome
from tests.resume.small import (
    FRAMES,
    ROLLOUT,
    STOP,
    cartpole,
    dqn,
    n_step_buffer,
    stock,
    trained,
    uneven,
    vector,
    wrapped,
)
from torchrl_ext import FastUpdateHook, ResumeHook, explain

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:ResumeHook")]


class Average:
    total = count = 0


class Centred(gym.ObservationWrapper):
    """A user's wrapper, with a normaliser, a delay and a generator of its own."""

    def __init__(self, env):
        super().__init__(env)
        self.average, self.late, self.noise = Average(), deque(maxlen=3), np.random.RandomState(0)

    def observation(self, observation):
        self.average.total += observation
        self.average.count += 1
        self.late.append(observation - self.average.total / self.average.count)
        return (self.late[0] + self.noise.normal(0, 0.01)).astype(np.float32)


@dataclass
class Settings:
    length: int


class Warming(nn.Module):
    """A user's module, which counts its calls in a plain attribute."""

    calls = 0

    def forward(self, features):
        self.calls += 1
        return features + self.calls / 10


class Scattered(gyms.Drift):
    """It starts its episodes from NumPy's global generator, and has a view of its own array."""

    def __init__(self):
        super().__init__()
        self.plane = self.place[:2]

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.plane += np.random.rand(2)
        return self._observe(), {}


class Windy(gyms.Drift):
    """No replay can repeat it."""

    def step(self, action):
        self.place[0] += np.random.default_rng().random()
        return super().step(action)


def normalised():
    return wrappers.NormalizeObservation(cartpole())


def lake():
    return wrappers.FlattenObservation(gym.make("FrozenLake-v1", 13, desc=["SF", "FF", "FG"]))


def with_transforms():
    return wrapped().append_transform(envs.VecNormV2(["observation"]))


def in_workers(cls, make=wrapped, **settings):
    def collector(policy):
        made = cls([make], policy, frames_per_batch=ROLLOUT, **settings)
        made.set_seed(0)
        made.reset()
        return made

    return collector


def gym_task(make):
    return stock(partial(wrapped, make))


def counted(env):
    return env.append_transform(envs.StepCounter(9))


def normalised_together():
    """Its two environments end their episodes at different steps."""
    tasks = [wrapped, partial(wrapped, partial(gym.make, "CartPole-v1", 5))]
    normalizer = envs.VecNormV2(["observation"], reduce_batch_dims=True)
    return envs.SerialEnv(2, tasks).append_transform(normalizer)


GO_ON = {
    "a slippery lake": gym_task(lake),
    "a first episode": gym_task(partial(gym.make, "MountainCar-v0")),
    "a user's wrapper": gym_task(lambda: Centred(cartpole())),
    "skipped frames": stock(
        partial(envs.GymEnv, "CartPole-v1", frame_skip=2, categorical_action_encoding=True)
    ),
    "a reset for each rollout": stock(reset_at_each_iter=True),
    "nested transforms": stock(lambda: counted(envs.SerialEnv(2, with_transforms))),
    "statistics over a partial reset": stock(normalised_together),
    "ParallelEnv": stock(lambda: counted(envs.ParallelEnv(2, with_transforms))),
    "MultiSyncCollector": in_workers(MultiSyncCollector),
    "native CartPole": vector(partial(gym.make_vec, "CartPole-v1", 2, max_episode_steps=7)),
    "AsyncVectorEnv": vector(partial(AsyncVectorEnv, [normalised] * 2)),
}


def compare(build, folder, **options):
    """Name what differs between a run that is stopped and resumed, and one without the hook."""
    trained(build(ResumeHook(folder, **options)), STOP)
    resumed = outcome(trained(build(ResumeHook(folder, **options))))
    whole = outcome(trained(build()))
    return [key for key in whole if resumed[key] != whole[key]]


@pytest.mark.parametrize("name", GO_ON)
def test_episodes_go_on(name, tmp_path):
    assert compare(partial(dqn, GO_ON[name]), tmp_path) == []


def test_so_do_the_transitions_of_environments_that_are_ahead(tmp_path):
    build = partial(dqn, vector(uneven))
    assert trained(build(ResumeHook(tmp_path)), STOP).collector.stats()["waiting_frames"]
    resumed, whole = outcome(trained(build(ResumeHook(tmp_path)))), outcome(trained(build()))
    for run in (resumed, whole):  # the order of episodes that end in one rollout is an estimate
        run["returns"].sort(), run["lengths"].sort(), run.pop("ends")
    assert resumed == whole


def test_a_user_s_simulator_and_module_go_on_if_replay_is_allowed(tmp_path):
    def build(*hooks):
        return dqn(gym_task(Scattered), *hooks, front=[Warming()])

    assert compare(build, tmp_path, replay=True) == []


def test_a_module_s_settings_and_strings_are_the_resumed_program_s(tmp_path):
    def build(word, length):
        (module := Warming()).word, module.settings = word, Settings(length)
        return dqn(None, ResumeHook(tmp_path), front=[module]), module

    trained(build("old", 1)[0], STOP)
    trainer, module = build("new", 2)
    trained(trainer)
    assert (module.word, module.settings) == ("new", Settings(2)) and module.calls > FRAMES


def test_the_fast_update_differs_by_rounding_at_most(tmp_path):
    def build(*hooks):
        return dqn(None, FastUpdateHook(), *hooks)

    trained(build(ResumeHook(tmp_path)), STOP)
    resumed, whole = outcome(trained(build(ResumeHook(tmp_path)))), outcome(trained(build()))
    torch.testing.assert_close(resumed, whole, atol=1e-5, rtol=0)


def test_ctrl_c_at_a_terminal_leaves_the_workers_for_the_save(tmp_path):
    trainer = dqn(vector(partial(AsyncVectorEnv, [cartpole])), ResumeHook(tmp_path))
    processes = [os.getpid(), trainer.collector.env.processes[0].pid]
    trainer.register_op("post_steps", lambda: [os.kill(pid, signal.SIGINT) for pid in processes])
    trainer.train()
    assert [path.name for path in tmp_path.glob("check*")] == [f"checkpoint-{ROLLOUT:012}"]


def check_cut_at_the_stop(buffer):
    """Each row is stored once, and no window of 3 steps crosses the stop."""
    rows = buffer.storage[:]
    assert len(rows) == FRAMES - 3
    reach = torch.arange(len(rows)) + rows["steps_to_next_obs"].flatten()
    assert reach[:STOP].max() == STOP
    assert rows["next", "truncated"][STOP - 1]


@pytest.mark.parametrize(
    ("collector", "replay", "foreseen", "words"),
    [
        (gym_task(partial(gyms.Drift, chance=0)), None, True, "really step Drift.*replay=True"),
        (stock(), False, True, "replay=False"),
        (stock(partial(tiny.Walk, 0)), True, True, "Walk gives no way to a Gymnasium simulator"),
        (gym_task(partial(Windy, chance=0)), True, False, "Windy led to another observation"),
        (gym_task(partial(gym.make, "MountainCar-v0")), None, False, "over 20 steps long"),
    ],
)
def test_new_episodes_start_and_that_is_said_once(
    collector, replay, foreseen, words, tmp_path, monkeypatch
):
    def build():
        return dqn(collector, ResumeHook(tmp_path, replay=replay), replay_buffer=n_step_buffer())

    monkeypatch.setattr("torchrl_ext.resume.replay.MAX_STEPS", 20)
    first, second = trained(build(), STOP), build()
    assert ("new episodes start" in " ".join(str(explain(second)).split())) == foreseen
    with pytest.warns(UserWarning, match=f"new episodes, because .*{words}") as caught:
        trained(second)
    assert sum("ResumeHook" in str(warning.message) for warning in caught) == 1
    check_cut_at_the_stop(second.replay_buffer)
    assert second.stats.returns[: len(first.stats.returns)] == first.stats.returns


def test_by_default_a_user_s_simulator_makes_no_step_but_the_run_s(tmp_path):
    steps = []

    class Robot(gyms.Drift):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    trained(dqn(gym_task(Robot), ResumeHook(tmp_path)), STOP)
    second = dqn(gym_task(Robot), ResumeHook(tmp_path))
    steps.clear()
    with pytest.warns(UserWarning, match="new episodes"):
        rows = trained(second).replay_buffer.storage[:]["observation"]
    assert len(steps) == FRAMES - STOP
    assert rows[STOP, 0] not in rows[:STOP, 0]  # its generator has not gone back to the seed


def test_asynchronous_workers_start_new_episodes_with_their_statistics(tmp_path):
    def build():
        return dqn(in_workers(MultiAsyncCollector, partial(wrapped, clocked)), ResumeHook(tmp_path))

    trained(build(), STOP)
    with pytest.warns(UserWarning, match="because collection is asynchronous"):
        check_clock_goes_on(trained(build()))


class Clock(gym.Wrapper):
    """Shows, as its last coordinate, how many observations the normaliser beneath has seen."""

    def step(self, action):
        observation, *rest = super().step(action)
        observation[-1] = self.env.obs_rms.count
        return observation, *rest


def clocked():
    return Clock(normalised())


def check_clock_goes_on(trainer):
    clocks = trainer.replay_buffer.storage[:]["next", "observation"][:, -1]
    assert len(clocks) >= FRAMES - 3 and clocks[STOP:].min() > clocks[: STOP - 3].max() > 10


class TestWithoutTheHook:
    """With a rotation of the trainer's own, episodes never go on."""

    @pytest.fixture
    def build(self, tmp_path):
        def build(collector, **kwargs):
            rotation = CheckpointRotation(tmp_path, keep_last=1)
            trainer = dqn(
                collector, checkpoint=Checkpoint(), checkpoint_rotation=rotation, **kwargs
            )
            return (
                trainer.load_from_file(tmp_path, weights_only=True)
                if rotation.latest()
                else trainer
            )

        return build

    def test_held_back_transitions_are_stored_as_at_a_truncation(self, build):
        trained(build(stock(), replay_buffer=n_step_buffer()), STOP)
        buffer = trained(build(stock(), replay_buffer=n_step_buffer())).replay_buffer
        check_cut_at_the_stop(buffer)
        assert not buffer.storage[STOP - 3 : STOP]["next", "terminated"].any()  # they bootstrap

    @pytest.mark.parametrize(
        "collector",
        [gym_task(clocked), stock(partial(envs.ParallelEnv, 1, partial(wrapped, clocked)))],
        ids=["here", "in workers"],
    )
    def test_a_wrapper_s_statistics_come_back(self, build, collector):
        trained(build(collector), STOP)
        check_clock_goes_on(trained(build(collector)))

    def test_so_do_those_of_a_transform_beneath_another(self, build):
        def inner(trainer):
            return trainer.collector.env.base_env.state_dict()

        collector, saved = GO_ON["nested transforms"], []
        first = build(collector)
        first.register_op("post_steps", lambda: saved.append(copy.deepcopy(inner(first))))
        trained(first, STOP)
        torch.testing.assert_close(inner(build(collector)), saved[-1], atol=0, rtol=0)

    def test_a_stack_holds_no_frame_of_the_old_episode(self, build):
        collector = stock(
            lambda: wrapped().append_transform(envs.CatFrames(2, -1, ["observation"]))
        )
        trained(build(collector), STOP)
        rows = trained(build(collector)).replay_buffer.storage[:]
        assert rows["observation"][STOP, :4].equal(rows["next", "observation"][STOP, :4])

    def test_an_environment_without_the_saved_normaliser_is_refused(self, build):
        trained(build(gym_task(normalised)), STOP)
        with pytest.raises(CheckpointError, match=r"normalisers \['obs_rms'\].*now have \[\]"):
            build(stock())
