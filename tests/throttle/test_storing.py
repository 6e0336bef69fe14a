"""What reaches the replay buffer of a throttled trainer."""

from functools import partial

import pytest
import torch
from torchrl.collectors import MultiSyncCollector
from torchrl.data import ListStorage, ReplayBuffer, SliceSampler
from torchrl.envs import RewardSum
from torchrl.trainers import (
    CountFramesLog,
    DefaultOptimizationStepper,
    ReplayBufferTrainer,
    SelectKeys,
)

from tests import tiny, watch
from tests.off_policy import (
    KINDS,
    STOCK,
    Logs,
    Run,
    add,
    bare_trainer,
    make_buffer,
    make_trainer,
    prioritized_buffer,
)
from tests.oracles import close, timeline
from torchrl_ext import TargetSyncHook as Sync
from torchrl_ext import ThrottledOptimizerHook as Throttle

pytestmark = pytest.mark.slow


def flatten(rollout):
    return rollout.reshape(-1)


def test_the_rollout_stays_as_it_was_collected():
    trainer, after = make_trainer(envs=0), []
    trainer.register_op("post_steps_log", lambda batch: after.append(batch.clone()))
    run = Run(add(trainer, Throttle(train_freq=4)))
    assert not run.stored["next", "truncated"].all() and run.stored["next", "truncated"].any()
    for before, later in zip(run.rollouts, after, strict=True):
        assert set(before.keys()) == set(later.keys()) and (before == later).all()


@pytest.mark.parametrize("kind", ["DQN", "plain"])
@pytest.mark.parametrize("drop_mask", [False, True])
def test_padding_is_neither_stored_nor_counted(kind, drop_mask):
    settings = {"split_trajs": True, "total_frames": 48}
    trainer = make_trainer(kind, frames=1000, rollout=24, collector=settings)
    if drop_mask:
        SelectKeys(["observation", "action", "next"]).register(trainer)
    run = Run(add(trainer, Throttle(train_freq=4)))
    assert sum(rollout.numel() for rollout in run.rollouts) > 48
    assert (run.stored[watch.ROW].tolist(), run.updates) == (list(range(48)), 12)


@pytest.mark.parametrize("kind", ["DQN", "plain"])
def test_reward_shaping_is_stored_whenever_it_was_registered(kind):
    def shape(batch):
        return batch.clone().set(("next", "reward"), batch["next", "reward"] + 100)

    trainer = add(make_trainer(kind, warm_up=12), Throttle(train_freq=4))
    trainer.register_op("batch_process", shape)
    run = Run(trainer)
    close(run.stored["next", "reward"], run.collected["next", "reward"] + 100)


def test_a_rollout_that_an_op_empties_stores_and_earns_nothing():
    trainer = make_trainer(frames=100, collector={"total_frames": 18})
    trainer.register_op("batch_process", lambda batch: batch[batch[watch.ROW] // 6 != 1])
    assert Run(add(trainer, Throttle(train_freq=3))).updates_after_rollout == [2, 2, 4]


def test_ops_that_followed_the_stock_extend_still_get_flat_rows():
    trainer, shapes = make_trainer(), set()
    trainer.register_op("pre_epoch", lambda batch: shapes.add(batch.shape) or batch)
    add(trainer, Throttle(train_freq=4)).train()
    assert shapes == {(6,)}


@pytest.mark.parametrize("use_buffers", [True, False])
def test_warm_up_rows_and_later_rows_share_a_buffer(use_buffers):
    trainer = make_trainer("SAC", warm_up=12, collector={"use_buffers": use_buffers})
    run = Run(add(trainer, Throttle(train_freq=4)))
    assert (run.stored[watch.ROW].tolist(), run.updates) == (list(range(24)), 3)


@pytest.mark.parametrize("rollout", [3, 6])
def test_a_storage_with_a_time_dimension_keeps_it(rollout):
    sampler = SliceSampler(slice_len=2, traj_key=("collector", "traj_ids"))
    run = Run(
        add(
            make_trainer(rollout=rollout, buffer=make_buffer(ndim=2, sampler=sampler)),
            Throttle(train_freq=4),
        )
    )
    assert run.trainer.buffer[:][watch.ROW].tolist() == [list(range(n, 24, 3)) for n in range(3)]
    assert run.updates == 6


def test_a_plain_buffer_on_a_list():
    buffer = ReplayBuffer(storage=ListStorage(100), batch_size=4, collate_fn=torch.stack)
    run = Run(add(make_trainer(buffer=buffer), Throttle(train_freq=4)))
    assert sorted(row[watch.ROW].item() for row in buffer.storage[:]) == list(range(24))
    assert run.updates == 6


def test_a_replay_buffer_trainer_that_does_not_flatten_and_comes_second():
    trainer = add(bare_trainer(), Throttle(train_freq=4))
    ReplayBufferTrainer(trainer.buffer).register(trainer)
    run = Run(trainer)
    assert (trainer.buffer[:].shape, run.updates) == ((12, 2), 6)
    run.check_stored(24)


def test_a_full_buffer_does_not_stop_the_count():
    run = Run(add(make_trainer(envs=0, buffer=make_buffer(8)), Throttle(train_freq=4)))
    assert (run.stored[watch.ROW].tolist(), run.updates) == (list(range(16, 24)), 6)


@pytest.mark.filterwarnings("ignore:SharedMemWeightSyncScheme")
@pytest.mark.parametrize("owned", [False, True])
def test_two_worker_processes(owned):
    workers = partial(MultiSyncCollector, [partial(tiny.Walk, 0)] * 2)
    trainer = make_trainer(collector=workers, owned=owned, warm_up=6)
    throttle, steps = Throttle(train_freq=4), []
    trainer.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    add(trainer, throttle).train()
    assert sorted(trainer.buffer[:][watch.ROW].tolist()) == sorted([*range(12)] * 2)
    assert len(steps) == throttle.updates == 5


class TestABufferThatTheCollectorOwns:
    @pytest.mark.parametrize("kind", KINDS)
    def test_every_trainer(self, kind):
        trainer = make_trainer(kind, owned=True, warm_up=6)
        run = Run(add(trainer, Throttle(train_freq=4), Sync(5, "transitions")))
        run.check(timeline(24, (4, 1), 6, 5, "transitions"))
        assert run.stored[watch.ROW].tolist() == list(range(24))

    @pytest.mark.parametrize(("ndim", "settings"), [(2, {}), (1, {"extend_buffer": False})])
    def test_writes_of_several_transitions_are_counted_in_full(self, ndim, settings):
        buffer, settings = make_buffer(ndim=ndim), {"total_frames": 24, **settings}
        trainer = make_trainer(owned=True, warm_up=6, buffer=buffer, collector=settings)
        run = Run(
            add(trainer, Throttle(train_freq=4, ignore="frames miscounted"), Sync(5, "transitions"))
        )
        run.check(timeline(24, (4, 1), 6, 5, "transitions"))

    def test_a_postproc_that_is_assigned_during_the_run_is_followed(self):
        def mark(rollout):
            return rollout.set("age", torch.full_like(rollout["age"], -1))

        trainer = add(make_trainer(owned=True), Throttle(train_freq=4))
        trainer.register_op("post_steps", lambda: setattr(trainer.collector, "postproc", mark))
        stored = Run(trainer).stored
        assert (stored["age"] == -1).flatten().tolist() == [False] * 6 + [True] * 18
        assert trainer.collector.postproc is mark

    def test_with_the_sync_hook_alone(self):
        run = Run(add(make_trainer(owned=True, envs=0), Sync(12, "transitions")))
        run.check(timeline(24, (6, 1), 0, 12, "transitions"))

    def test_its_postproc_still_runs_and_its_padding_is_dropped(self):
        settings = {"split_trajs": True, "postproc": lambda td: td.set("age", td["age"] + 100)}
        trainer = make_trainer(owned=True, rollout=24, frames=48, collector=settings)
        run = Run(add(trainer, Throttle(train_freq=4)))
        assert trainer.buffer[:][watch.ROW].sort().values.tolist() == list(range(48))
        assert run.updates == 12 and run.stored["age"].min() == 100

    def test_rows_that_were_there_before_earn_no_update(self):
        earlier = add(make_trainer(envs=0), Throttle(train_freq=4))
        earlier.train()
        trainer = make_trainer(envs=0, owned=True, buffer=earlier.buffer, frames=36)
        assert Run(add(trainer, Throttle(train_freq=3))).updates_after_rollout == [2, 4]

    def test_the_stock_logs_read_minibatches(self):
        env = tiny.Walk(0).append_transform(RewardSum(["reward"], ["reward_sum"]))
        logs = {"enable_logging": True, "logger": Logs(), "log_interval": 0}
        trainer = make_trainer(env=env, owned=True, **logs)
        add(trainer, CountFramesLog(1), Throttle(train_freq=6)).train()
        assert len(trainer.logger.values["r_total"]) == 4

    def test_ops_that_never_run_are_refused(self):
        trainer = make_trainer(envs=0, owned=True)
        trainer.register_op("batch_process", flatten)
        with pytest.raises(ValueError, match="'batch_process' never run"):
            add(trainer, Throttle(train_freq=4)).train()


class TestPriorities:
    @pytest.mark.parametrize(
        ("kind", "settings"),
        [*((kind, {}) for kind in KINDS), ("TD3", {"optimization_stepper": None})],
    )
    def test_they_follow_each_update(self, kind, settings):
        trainer = make_trainer(kind, buffer=prioritized_buffer(), frames=12, **settings)
        errors, priorities = [], []

        def compare(minibatch):
            rows = minibatch["index"].tolist()
            tree = trainer.buffer.sampler.state_dict()["_sum_tree"]
            for row in set(rows):
                # A row drawn twice may have two errors, since some losses draw noise.
                own = minibatch["td_error"][minibatch["index"] == row]
                errors.append((own - tree[row]).abs().min().item())
                priorities.append(tree[row])

        trainer.register_op("post_optim_log", compare)
        assert Run(add(trainer, Throttle(train_freq=2))).updates == 6
        assert max(errors) < 1e-5 and len(set(priorities)) > 2

    def test_a_stepper_that_sets_its_own_is_left_to_it(self):
        class Own(DefaultOptimizationStepper):
            updates_replay_priority = True

            def step(self, trainer, batch):
                trainer.replay_buffer.update_priority(batch["index"], 7.0)
                return super().step(trainer, batch)

        buffer, seen = prioritized_buffer(), set()
        trainer = make_trainer(
            "stepper", buffer=buffer, replay_buffer=buffer, optimization_stepper=Own()
        )
        trainer.register_op(
            "post_optim_log",
            lambda batch: seen.add(
                buffer.sampler.state_dict()["_sum_tree"][batch["index"][0].item()]
            ),
        )
        add(trainer, Throttle(train_freq=4)).train()
        assert seen == {7.0}

    def test_a_key_that_the_loss_does_not_write_stops_the_first_update(self):
        trainer = make_trainer(buffer=prioritized_buffer(priority_key="surprise"))
        trainer.register_op("process_loss", lambda batch, losses: losses)  # it might write the key
        before = watch.weights(add(trainer, Throttle(train_freq=4)))
        with pytest.raises(ValueError, match="leaves no 'surprise'"):
            trainer.train()
        assert torch.equal(watch.weights(trainer), before)


@pytest.mark.parametrize("kind", STOCK)
def test_the_stock_logs_work(kind):
    trainer = make_trainer(kind, enable_logging=True, logger=Logs(), log_interval=0)
    trainer.register_op(
        "batch_process", lambda batch: batch.set(("next", "reward_sum"), batch["next", "reward"])
    )
    add(trainer, Throttle(train_freq=4)).train()
    assert trainer.logger.values["update_count"] == [0, 1, 3, 4]
