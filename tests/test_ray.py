"""The tests share one Ray instance of their own making, on loopback.

Nearly all their time goes on actors that import torch as they start. So each run proves as much as
it can, and actors are used again where their state allows that.
"""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors.distributed import RayCollector
from torchrl.data import Categorical, LazyTensorStorage, RayReplayBuffer, TensorDictReplayBuffer
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import EGreedyModule
from torchrl.objectives import ClipPPOLoss, HardUpdate
from torchrl.trainers import DefaultOptimizationStepper, ReplayBufferTrainer, Trainer
from torchrl.trainers.algorithms import DQNTrainer

from tests import off_policy, oracles, tiny, watch
from tests.background import Slow, check_stored_once
from tests.can_i_use import RAY_COLLECTOR, RAY_LEARNER, offer, on_the_fast_path
from tests.off_policy import Logs, add
from torchrl_ext import (
    EpisodeStatsHook,
    EpochValueHook,
    FastUpdateHook,
    InLossValueHook,
    LogProbCheckHook,
    LoopCheckHook,
    ResumeHook,
    RolloutValueHook,
    TargetKLHook,
    explain,
)
from torchrl_ext import TargetSyncHook as Sync
from torchrl_ext import ThrottledOptimizerHook as Throttle
from torchrl_ext.host.processes import ask_ray_buffer, is_unsynchronised

# The pinned Ray has no wheel for Python 3.14, so it is not installed there.
ray = pytest.importorskip("ray")

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.slow]

ROOT = Path(__file__).parents[1]
SMALL = {"num_cpus": 0.25, "num_gpus": 0}
VALUE_HOOKS = [RolloutValueHook, EpochValueHook, InLossValueHook]


@pytest.fixture(scope="module", autouse=True)
def local_instance():
    # Later releases look for cloud metadata addresses, and do not stay on loopback.
    assert ray.__version__ == "2.46.0"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("RAY_worker_niceness", "0")  # or tests that run beside these starve them
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        ray.init(address="local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=4)
        yield
        ray.shutdown()


def collector(policy, env=Slow, workers=1, **settings):
    envs = [partial(env, worker=worker) for worker in range(workers)]
    settings = {"total_frames": 10**6, "sync": True, **settings}
    return RayCollector(envs, policy, remote_configs=SMALL, **settings)


@pytest.fixture(scope="module")
def shared_buffer():
    buffer = RayReplayBuffer(
        replay_buffer_cls=TensorDictReplayBuffer,
        storage=partial(LazyTensorStorage, 1000),
        batch_size=off_policy.BATCH,
        remote_config=SMALL,
    )
    yield buffer
    buffer.shutdown()


@pytest.fixture
def buffer(shared_buffer):
    shared_buffer.empty()
    return shared_buffer


class Diary(HardUpdate):
    """Writes each real copy to a file, from whichever process it is in."""

    def step(self):
        super().step()
        if self.counter == 0:
            with self.file.open("a") as file:
                file.write("sync\n")


TURN = 28


class SlowAtFirst(Slow):
    """Two of these hold a run up for its first ``TURN`` transitions."""

    def _step(self, tensordict):
        self.seconds = 0.1 if self.rows % 10**6 < TURN / 2 else 0.0
        return super()._step(tensordict)


class Noting(torch.optim.SGD):
    """Writes each real update to the same file, with the transitions stored by then.

    It takes its seconds only after the first ``TURN`` transitions.
    """

    def step(self):
        file, buffer, seconds = self.defaults["notes"]
        time.sleep(seconds if buffer.write_count > TURN else 0)
        with file.open("a") as stream:
            stream.write(f"update {buffer.write_count}\n")
        super().step()


def dqn_policy(actor):
    return TensorDictSequential(
        actor, EGreedyModule(Categorical(2), 1.0, 0.0, off_policy.ANNEALING)
    )


ROLLOUTS = {"frames_per_batch": 4, "init_random_frames": 8}


def ray_learner(buffer, file, make_collector, seconds=0.0, frames=48, **kwargs):
    loss, actor = off_policy.make_loss("DQN")
    policy = dqn_policy(actor)
    updater, optimizer = Diary(loss, value_network_update_interval=1000), Noting(loss.parameters())
    updater.file, optimizer.defaults["notes"] = file, (file, buffer.client(), seconds)
    return DQNTrainer(
        collector=make_collector(policy),
        total_frames=frames,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=optimizer,
        replay_buffer=buffer,
        target_net_updater=updater,
        greedy_module=policy[1],
        learner_backend="ray",
        learner_backend_options={"store_host": "127.0.0.1", "resources_per_rank": SMALL},
        progress_bar=False,
        enable_logging=False,
        **kwargs,
    )


def read(file):
    lines = [line.split() for line in file.read_text().splitlines()]
    return [line[0] for line in lines], [int(line[1]) for line in lines if line[0] == "update"]


def expected(transitions, **settings):
    return [kind for kind, _ in oracles.timeline(transitions, **settings)]


PACE = {"rate": (2, 1), "starts": 8, "every": 10, "unit": "transitions"}


def check_episodes(stats, rows):
    """Against a plain sum over the rows of one worker after the other."""
    episodes, total, after = [], 0, rows["next"][rows[watch.ROW].argsort()]
    for row in after:
        total = row["reward"].item() + (total if row["age"] > 1 else 0)
        episodes += [(int(row["age"]), round(total, 3))] if row["done"] else []
    returns = [round(total, 3) for total in stats.returns]
    assert sorted(zip(stats.lengths, returns, strict=True)) == sorted(episodes)


def says(caught, words):
    return any(words in str(warning.message) for warning in caught)


def test_the_ray_learner_stays_within_the_tolerance_whichever_side_is_slower(buffer, tmp_path):
    settings = {"logger": Logs(), "log_interval": 0, "async_collection": True}
    workers = partial(collector, env=SlowAtFirst, workers=2, replay_buffer=buffer, **ROLLOUTS)
    trainer = ray_learner(buffer, tmp_path / "diary", workers, 0.2, **settings)
    offer(trainer, RAY_LEARNER.pacing, Sync(10, "transitions"), Throttle(train_freq=2, tolerance=5))
    add(trainer, stats := EpisodeStatsHook())
    assert explain(trainer).findings == []
    trainer.train()
    check_episodes(stats, buffer[:])
    events, stored = read(tmp_path / "diary")
    leads = [(count - 8) // 2 - made for made, count in enumerate(stored)]
    assert events == expected(48, **PACE) and min(leads) >= 1 and max(leads) <= 5
    check_stored_once(buffer[:][watch.ROW], 48)
    assert trainer.logger.values["throttle/updates"][-1] == 20
    assert trainer.greedy_module.eps.item() == pytest.approx(1 - 48 / off_policy.ANNEALING)


def test_the_ray_learner_in_step_with_its_collector_stops_and_resumes(buffer, tmp_path):
    worker = partial(collector, **ROLLOUTS)  # a worker takes weights from one learner only
    for frames in (20, 48):
        trainer = ray_learner(buffer, tmp_path / "diary", worker, frames=frames)
        offer(trainer, RAY_LEARNER.pacing, Throttle(train_freq=2), Sync(10, "transitions"))
        offer(trainer, RAY_LEARNER.values, *(hook() for hook in VALUE_HOOKS))
        offer(trainer, RAY_LEARNER.checks, LogProbCheckHook(), TargetKLHook(1))
        offer(trainer, "no", LoopCheckHook())
        buffer.empty()
        add(trainer, ResumeHook(tmp_path / "run")).train()
    assert read(tmp_path / "diary")[0] == expected(48, **PACE) and len(buffer) == 48


def test_the_sync_hook_alone_on_the_ray_learner(buffer, tmp_path):
    settings = {"batch_size": 2 * off_policy.BATCH, "logger": Logs(), "log_interval": 0}
    worker = partial(collector, replay_buffer=buffer, **ROLLOUTS)
    trainer = ray_learner(buffer, tmp_path / "diary", worker, frames=16, **settings)
    # Here the trainer's batch size overrules the buffer's.
    assert f"on {2 * off_policy.BATCH} rows each" in " ".join(str(explain(trainer)).split())
    with on_the_fast_path(trainer, RAY_LEARNER) as caught:
        add(trainer, Sync(3, "updates")).train()
    assert says(caught, "collector runs eagerly")
    assert read(tmp_path / "diary")[0] == (["update"] * 3 + ["sync"]) * 2
    # A sync splits the second pair of updates into two requests, and only the first is logged.
    assert trainer.logger.values["optim_steps"] == [2, 3, 6]
    assert trainer.greedy_module.eps.item() == pytest.approx(1 - 16 / off_policy.ANNEALING)
    assert ask_ray_buffer(buffer, len) == 16


def test_a_local_learner_with_a_ray_collector():
    trainer = off_policy.make_trainer(frames=48, rollout=4, warm_up=8, collector=collector)
    events = []
    trainer.optimizer.register_step_pre_hook(lambda *_: events.append("update"))
    trainer.updater.listener = lambda: events.append("sync")
    assert not is_unsynchronised(trainer.collector)
    offer(trainer, RAY_COLLECTOR.pacing, Throttle(train_freq=2), Sync(10, "transitions"))
    stats = EpisodeStatsHook()
    with on_the_fast_path(trainer, RAY_COLLECTOR) as caught:
        said = explain(add(trainer, LoopCheckHook("raise"), stats))
        trainer.train()
    assert says(caught, "collector runs eagerly, because it is a RayCollector")
    assert events == expected(48, **PACE) and said.updates_per_rollout == 2
    check_stored_once(trainer.buffer[:][watch.ROW], 48)
    check_episodes(stats, trainer.buffer[:])


def test_a_killed_ray_worker_ends_a_local_learner_s_run_with_an_error(buffer):
    loss, actor = off_policy.make_loss("plain")
    trainer = Trainer(
        collector=collector(actor, frames_per_batch=4, replay_buffer=buffer, sync=False),
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        optimization_stepper=DefaultOptimizationStepper(),
        target_net_updater=off_policy.Soft(loss),
        replay_buffer=buffer,
        total_frames=2000,
        frame_skip=1,
        optim_steps_per_batch=1,
        async_collection=True,
        progress_bar=False,
    )
    assert is_unsynchronised(trainer.collector)
    trainer.register_op("process_optim_batch", ReplayBufferTrainer(buffer).sample)
    throttle, [worker] = Throttle(train_freq=2), trainer.collector.remote_collectors
    trainer.register_op("post_optim", lambda: throttle.updates >= 5 and ray.kill(worker))
    with pytest.raises(RuntimeError, match="the collector failed: ActorDiedError"):
        add(trainer, throttle).train()


def test_the_example():
    command = [sys.executable, "examples/dqn_ray.py", "--total-frames", "1280", "--workers", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "1,280 transitions, 64 updates" in done.stdout, done.stderr[-3000:]


def test_n_step_returns_in_a_ray_buffer_are_refused_with_their_setting(buffer):
    def append(real):
        real.append_transform(MultiStepTransform(3, 0.99))

    def remove(real):
        del real.transform[0]

    trainer = off_policy.bare_trainer()
    ReplayBufferTrainer(buffer, flatten_tensordicts=True).register(trainer)
    ask_ray_buffer(buffer, append)
    try:
        with pytest.raises(ValueError, match=r"done_keys=\['done', 'truncated'\]"):
            add(trainer, Throttle(train_freq=4)).train()
    finally:
        ask_ray_buffer(buffer, remove)


def test_episodes_cannot_be_read_back_from_a_ray_buffer(buffer):
    trainer = off_policy.bare_trainer()
    trainer.collector.replay_buffer, trainer.collector.extend_buffer = buffer, False
    ReplayBufferTrainer(buffer, flatten_tensordicts=True).register(trainer)
    with pytest.raises(ValueError, match=r"is on Ray.*trainer alone"):
        add(trainer, Throttle(train_freq=1, unit="episodes")).train()


@pytest.fixture(scope="module")
def two_workers():
    """An actor, its workers, and their first rollout. Each run goes on where the last one left."""
    actor = tiny.make_actor()
    workers = collector(actor, workers=2, frames_per_batch=tiny.ROWS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "shutdown", lambda: None)
        yield actor, workers, next(iter(workers))
    workers.shutdown()


def test_stock_ray_workers_all_count_their_trajectories_from_zero(two_workers):
    """When this fails, fixes/ray_trajectory_ids.py can go."""
    _, _, rollout = two_workers
    assert rollout["collector", "traj_ids"].reshape(2, -1)[:, 0].tolist() == [0, 0]


def test_episodes_are_counted_over_all_ray_workers(two_workers):
    _, workers, _ = two_workers
    trainer = off_policy.make_trainer("plain", collector=lambda *_, **__: workers, frames=tiny.ROWS)
    throttle = Throttle(unit="episodes", updates_per_transition=1)
    add(trainer, throttle).train()
    ends = trainer.buffer[:]["next", "done"].reshape(2, -1).nonzero().tolist()
    assert throttle.episodes == len(ends)
    assert throttle.updates == max(2 * step + worker + 1 for worker, step in ends)


@pytest.mark.parametrize("hook", VALUE_HOOKS)
@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_on_policy_hooks_with_a_ray_collector(hook, two_workers):
    actor, workers, _ = two_workers
    loss, check = ClipPPOLoss(actor, tiny.make_critic()), LogProbCheckHook()
    trainer = tiny.PPOTrainer(
        collector=workers,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=0.02),
        gae=tiny.gae_for(loss),
        replay_buffer=tiny.make_buffer(),
        weight_update_map={"policy": "loss_module.actor_network"},
        total_frames=3 * tiny.ROWS,
        optim_steps_per_batch=None,
        frame_skip=1,
        progress_bar=False,
    )
    offer(trainer, RAY_COLLECTOR.values, hook())
    offer(trainer, RAY_COLLECTOR.checks, check, TargetKLHook(1e6))
    epochs = watch.train(add(trainer, FastUpdateHook()))
    assert check.report.ok
    for epoch in epochs:
        seen = torch.cat([rows[watch.ROW] for rows in epoch.minibatches]).sort().values
        assert torch.equal(seen, watch.in_order(epoch.rollout)[watch.ROW])
        if hook is not InLossValueHook:
            due = epoch.first if hook is RolloutValueHook else epoch
            oracles.close(epoch.seen["advantage"], due.gae(), 1e-5)
