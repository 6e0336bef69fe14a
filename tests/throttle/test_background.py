import multiprocessing.connection
import os
import signal
import threading
import time
from functools import partial

import pytest
from tensordict.nn import (
    composite_lp_aggregate,
    set_composite_lp_aggregate,
    set_skip_existing,
    skip_existing,
)
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector
from torchrl.data import SamplerWithoutReplacement
from torchrl.envs import ExplorationType, exploration_type, set_exploration_type
from torchrl.modules import recurrent_mode, set_recurrent_mode

from tests import background, off_policy, oracles, tiny, watch
from tests.background import Slow, check_stored_once, make_trainer
from tests.off_policy import Logs, add
from torchrl_ext import FastUpdateHook, ResumeHook, explain
from torchrl_ext import TargetSyncHook as Sync
from torchrl_ext import ThrottledOptimizerHook as Throttle

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    children = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= children
    assert [thread for thread in threading.enumerate() if thread.name == "throttle"] == []


def watched(trainer, seconds=0.0):
    """Record the transitions stored when each real update is made, and the target's steps."""
    stored, events = [], []

    def on_update(*_):
        time.sleep(seconds)
        stored.append(trainer.buffer.write_count)
        events.append("update")

    trainer.optimizer.register_step_pre_hook(on_update)
    trainer.updater.listener = lambda: events.append("sync")
    return stored, events


@pytest.mark.parametrize(
    ("kind", "slower"), [("thread", "collector"), ("async processes", "learner")]
)
def test_updates_stay_within_the_tolerance_and_all_are_made(kind, slower):
    # Two transitions owe one update. The faster side takes a tenth of the slower's time, or less.
    env = partial(Slow, 0.05 if slower == "collector" else 0.0)
    trainer = make_trainer(kind, env, frames=64, warm_up=8, logger=Logs(), log_interval=0)
    stored, events = watched(trainer, 0.1 if slower == "learner" else 0.0)
    add(trainer, Throttle(train_freq=2, tolerance=5), Sync(10, "transitions")).train()

    # The buffer only grows, so the lead is at its largest just before an update.
    leads = [(count - 8) // 2 - made for made, count in enumerate(stored)]
    assert len(stored) == 28 and min(leads) >= 1 and max(leads) <= 5
    assert slower == "collector" or max(leads) >= 4
    expected = oracles.timeline(64, (2, 1), 8, 10, "transitions")
    assert events == [kind for kind, _ in expected]
    check_stored_once(trainer.buffer[:][watch.ROW], 64)
    learner, collector = (
        trainer.logger.values[f"throttle/{side}_wait_seconds"] for side in ("learner", "collector")
    )
    waits = learner[-1] - learner[1], collector[-1] - collector[1]
    assert (waits[0] > waits[1]) == (slower == "collector")


@pytest.mark.parametrize(
    "rate", [{"train_freq": 7, "gradient_steps": 3}, {"samples_per_insert": 5}]
)
@pytest.mark.parametrize("least", [False, True])
def test_neither_the_default_nor_the_least_tolerance_deadlocks(rate, least):
    tolerance, updates = (3, 18) if "train_freq" in rate else (5, 60)
    trainer = make_trainer("thread", frames=48)
    stored, _ = watched(trainer)
    add(trainer, Throttle(**rate, tolerance=tolerance if least else None), FastUpdateHook()).train()
    assert len(stored) == updates


def test_a_tolerance_that_could_deadlock_is_refused_and_the_trainer_left_alone():
    trainer = make_trainer("thread")
    with pytest.raises(ValueError, match=r"tolerance=3 would deadlock.*at least 4"):
        Throttle(train_freq=1, tolerance=3).register(trainer)
    assert trainer.async_collection and isinstance(trainer.collector, Collector)


def test_collection_goes_on_while_the_buffer_is_too_small_to_sample():
    buffer = off_policy.make_buffer(
        batch_size=20, sampler=SamplerWithoutReplacement(drop_last=True)
    )
    trainer = make_trainer("thread", frames=40, buffer=buffer)
    stored, _ = watched(trainer)
    add(trainer, Throttle(train_freq=1, tolerance=4)).train()
    assert len(stored) == 40 and stored[0] == 20


def test_the_learner_s_modes_do_not_reach_the_collector_s_thread():
    trainer, modes = make_trainer("thread", partial(Slow, 0.005), frames=48), set()

    def note_modes():
        modes.add((exploration_type(), composite_lp_aggregate(), skip_existing(), recurrent_mode()))

    def as_in_a_loss():
        with (
            set_exploration_type(ExplorationType.DETERMINISTIC),
            set_composite_lp_aggregate(True),
            set_skip_existing(True),
            set_recurrent_mode(True),
        ):
            time.sleep(0.02)

    vars(trainer.collector.env).update(fault=note_modes, last=0)
    trainer.register_op("post_optim", as_in_a_loss)
    add(trainer, Throttle(train_freq=2)).train()
    assert modes == {(ExplorationType.RANDOM, False, False, None)}


def test_a_waiting_learner_does_not_spin():
    trainer, turns = make_trainer("thread", partial(Slow, 0.02), frames=24), []
    trainer.register_op("post_steps", lambda: turns.append(1))
    add(trainer, Throttle(train_freq=4)).train()
    assert len(turns) <= 24 // 4


def test_batched_environments_in_a_thread_are_stored_flat():
    trainer = make_trainer("thread", partial(tiny.Walk, 2), frames=24)
    stored, _ = watched(trainer)
    add(trainer, Throttle(train_freq=3)).train()
    assert len(stored) == 8
    check_stored_once(trainer.buffer[:][watch.ROW], 24)


@pytest.mark.parametrize("after", [0, 12])
def test_an_error_in_the_collector_s_thread_is_raised_with_its_cause(after):
    trainer = make_trainer("thread")
    vars(trainer.collector.env).update(fault=background.explode, last=after)
    with pytest.raises(RuntimeError, match="ZeroDivisionError: the simulator broke") as error:
        add(trainer, Throttle(train_freq=2)).train()
    assert isinstance(error.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("stage", "locks"),
    [("pre_optim_steps", ["write"]), ("post_epoch", [])],
    ids=["before a sample", "before a weight copy"],
)
def test_a_worker_killed_between_rollouts_ends_the_run_with_an_error(stage, locks):
    env = partial(background.on_signal, partial(background.die_holding, locks))
    trainer, killed = make_trainer("async processes", env, frames=2000), []

    def kill():
        if trainer.collected_frames >= 16 and not killed:
            trainer.collector.settle()  # no thread now waits for an answer
            killed.append(victim := trainer.collector.procs[1])
            os.kill(victim.pid, signal.SIGUSR1)
            multiprocessing.connection.wait([victim.sentinel])

    add(trainer, Throttle(train_freq=2)).register_op(stage, kill)
    with pytest.raises(RuntimeError, match="worker 1 ended with exit code -9"):
        trainer.train()


@pytest.mark.parametrize(
    ("fault", "stall_timeout", "cause"),
    [
        (background.die_holding, None, "worker 1 ended with exit code -9"),
        (background.stall_holding, 5, "stalled.*stall_timeout"),
    ],
    ids=["killed", "stalled"],
)
def test_a_worker_lost_in_the_middle_of_a_write_does_not_block_the_learner(
    fault, stall_timeout, cause
):
    env = partial(background.second_fails, partial(fault, list(background.LOCKS)))
    trainer = make_trainer("async processes", env, frames=2000)
    with pytest.raises(RuntimeError, match=cause):
        add(trainer, Throttle(train_freq=2, stall_timeout=stall_timeout)).train()
    assert len(trainer.buffer) == trainer.buffer.write_count >= 12
    assert len(trainer.buffer.sample()) == off_policy.BATCH


def test_a_second_run_is_refused():
    trainer = add(make_trainer("thread", frames=24), Throttle(train_freq=2))
    trainer.train()
    trainer.total_frames = 48
    with pytest.raises(RuntimeError, match=r"has been shut down.*new trainer"):
        trainer.train()


def test_a_stalled_collector_is_an_error():
    released = threading.Event()
    trainer = make_trainer("thread", partial(Slow, fault=released.wait))
    with pytest.raises(RuntimeError, match=r"stalled.*stall_timeout"):
        add(trainer, Throttle(train_freq=2, stall_timeout=1)).train()
    released.set()
    for thread in threading.enumerate():
        if thread.name == "throttle":
            thread.join()


@pytest.mark.parametrize("kind", ["thread", "async processes"])
def test_ctrl_c_leaves_nothing_running(kind, request):
    # A process that was started in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    trainer = make_trainer(kind, partial(Slow, 0.01), frames=400)
    trainer.register_op("post_optim", partial(signal.raise_signal, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        add(trainer, Throttle(train_freq=2)).train()


@pytest.mark.parametrize(
    ("kind", "hooked"), [("thread", False), ("thread", True), ("sync processes", True)]
)
def test_a_checkpoint_from_the_middle_resumes_to_the_same_counts(kind, hooked, tmp_path):
    def build():
        saving = {"checkpoint": Checkpoint(), "save_trainer_file": tmp_path / "saved"}
        trainer = make_trainer(kind, partial(Slow, 0.005), frames=64, **{} if hooked else saving)
        add(trainer, *[ResumeHook(tmp_path)] * hooked)
        return add(trainer, Throttle(train_freq=2, tolerance=8), Sync(6, "transitions"))

    first, second = build(), build()
    first.register_op("post_optim", lambda: first.collected_frames >= 24 and first.request_stop())
    (_, before), (_, after) = watched(first), watched(second)
    first.train()
    (second if hooked else second.load_from_file(tmp_path / "saved")).train()
    expected = oracles.timeline(64, (2, 1), 0, 6, "transitions")
    assert before and after and before + after == [kind for kind, _ in expected]
    assert len(second.buffer) == 64


def test_the_sync_hook_alone_follows_an_unlimited_collector():
    trainer = make_trainer("thread", partial(Slow, 0.01), frames=48)
    _, events = watched(trainer)
    add(trainer, Sync(3, "updates")).train()
    assert events[:8] == (["update"] * 3 + ["sync"]) * 2


def test_explain_gives_the_tolerance_and_finds_a_shared_policy():
    said = explain(add(make_trainer("thread"), Throttle(train_freq=2)))
    assert "at most 4 updates ahead" in str(said) and said.findings == []
    shared = off_policy.make_trainer(owned=True, async_collection=True)
    [finding] = explain(add(shared, Throttle(train_freq=2))).findings
    assert finding.trap == "policy shared between threads"


def test_what_cannot_be_limited_is_refused():
    with pytest.raises(ValueError, match="replay_buffer="):
        Throttle(train_freq=2).register(off_policy.make_trainer(async_collection=True))
    whole = off_policy.make_trainer(
        owned=True, async_collection=True, collector={"trajs_per_batch": 2}
    )
    with pytest.raises(ValueError, match="whole trajectories"):
        Throttle(train_freq=2).register(whole)


@pytest.mark.parametrize("name", ["tolerance", "stall_timeout", "max_update_time_fraction"])
def test_a_bad_argument_is_named(name):
    for value in (0, -1, True, float("nan"), "1"):
        with pytest.raises((TypeError, ValueError), match=name):
            Throttle(train_freq=2, **{name: value})
