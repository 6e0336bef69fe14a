"""Setups that cannot work are refused, with the cause, and the trainer stays as it was."""

from functools import partial

import pytest
from torchrl.collectors import MultiSyncCollector
from torchrl.data import ConsumingSampler, LazyTensorStorage, RateLimitedReplayBuffer
from torchrl.envs.transforms import MultiStepTransform
from torchrl.trainers import MixedPrecisionOptimizationStepper, ReplayBufferTrainer

from tests import tiny
from tests.off_policy import Run, add, bare_trainer, make_buffer, make_trainer
from torchrl_ext import EpochValueHook
from torchrl_ext import TargetSyncHook as Sync
from torchrl_ext import ThrottledOptimizerHook as Throttle
from torchrl_ext.host.trainers import STAGES, ops_at, registered_modules


def parts(trainer):
    ops = ops_at(trainer, *STAGES)
    return [op.function for op in ops], registered_modules(trainer)


def refused_at_register(trainer, hook, words):
    before = parts(trainer)
    with pytest.raises(ValueError, match=words):
        hook.register(trainer)
    assert parts(trainer) == before


def refused_at_setup(trainer, words, hook=None):
    before = parts(add(trainer, hook or Throttle(train_freq=4)))
    with pytest.raises(ValueError, match=words):
        trainer.train()
    assert parts(trainer) == before and trainer.collected_frames == 0


@pytest.mark.parametrize("every", [0, -1, True, float("nan"), 2.5, "10", None])
def test_a_bad_interval(every):
    with pytest.raises((TypeError, ValueError), match=r"^every "):
        Sync(every, "updates")


@pytest.mark.parametrize("unit", ["steps", "Updates", None, ["updates"]])
def test_a_bad_unit(unit):
    with pytest.raises(ValueError, match=r"^unit "):
        Sync(10, unit)
    with pytest.raises(ValueError, match=r"^unit "):
        Sync(10, "updates").interval(unit)


def test_the_unit_has_no_default():
    with pytest.raises(TypeError, match="unit"):
        Sync(10)


@pytest.mark.parametrize("make", [partial(Throttle, train_freq=4), partial(Sync, 10, "updates")])
class TestEitherHook:
    def test_a_second_one(self, make):
        refused_at_register(add(make_trainer(), make()), make(), "takes only one")

    def test_one_for_two_trainers(self, make):
        hook = make()
        add(make_trainer(), hook)
        refused_at_register(make_trainer(), hook, "already registered")

    def test_not_a_trainer(self, make):
        with pytest.raises(TypeError, match="Trainer, got dict"):
            make().register({})

    def test_a_loop_of_one_s_own(self, make):
        trainer = add(make_trainer(), make())
        with pytest.raises(RuntimeError, match=r"Call trainer\.train"):
            trainer.optim_steps(next(iter(trainer.collector)))

    @pytest.mark.parametrize("kind", ["DQN", "SAC"])
    def test_logging_returns_that_the_environment_does_not_give(self, make, kind):
        with pytest.raises(ValueError, match="Append RewardSum"):
            add(make_trainer(kind, enable_logging=True), make()).train()


def test_a_hook_that_comes_after_training():
    trainer = add(make_trainer(), Throttle(train_freq=4))
    trainer.train()
    refused_at_register(trainer, Sync(10, "updates"), "training has started")


@pytest.mark.parametrize("build", [tiny.ppo_trainer, tiny.plain_trainer, tiny.from_env_trainer])
def test_an_on_policy_trainer(build):
    refused_at_register(build(), Throttle(train_freq=4), "on-policy")


def test_a_value_hook_that_comes_second():
    trainer = add(make_trainer("plain"), Throttle(train_freq=4), EpochValueHook())
    with pytest.raises(ValueError, match="on-policy"):
        trainer.train()


def test_a_stepper_that_accumulates_gradients():
    trainer = make_trainer("plain")
    stepper = partial(MixedPrecisionOptimizationStepper, trainer.optimizer)
    trainer.optimization_stepper = stepper(gradient_accumulation_steps=2)
    refused_at_register(trainer, Throttle(train_freq=4), "gradient_accumulation_steps=2")
    trainer.optimization_stepper = stepper()
    assert Run(add(trainer, Throttle(train_freq=4))).updates == 6


def test_learning_that_starts_before_the_random_frames_end():
    hook = Throttle(train_freq=4, learning_starts=11)
    refused_at_register(make_trainer(warm_up=12), hook, "learning_starts=11.*init_random_frames=12")


def test_no_buffer():
    refused_at_setup(bare_trainer(replay_buffer=make_buffer()), "no ReplayBufferTrainer")


def test_no_batch_size():
    refused_at_setup(make_trainer(buffer=make_buffer(batch_size=None)), "no batch size")


def test_no_updater():
    refused_at_setup(bare_trainer(), "no target updater", Sync(10, "updates"))


@pytest.mark.parametrize("steps", [0, -1])
def test_a_sync_with_no_updates_to_follow(steps):
    trainer = make_trainer(optim_steps_per_batch=steps)
    refused_at_setup(trainer, f"optim_steps_per_batch={steps}", Sync(10, "updates"))


def test_a_buffer_that_something_else_fills():
    trainer = bare_trainer()
    trainer.register_op("batch_process", trainer.buffer.extend)
    trainer.register_op("process_optim_batch", ReplayBufferTrainer(trainer.buffer).sample)
    refused_at_setup(trainer, "does not store")


def test_a_collector_with_another_buffer():
    refused_at_setup(make_trainer(collector={"replay_buffer": make_buffer()}), "samples another")


def test_an_op_that_would_come_too_late_to_be_stored():
    trainer = bare_trainer()
    stock = ReplayBufferTrainer(trainer.buffer)
    trainer.register_op("pre_epoch", lambda batch: batch)
    trainer.register_op("pre_epoch", stock.extend)
    trainer.register_op("process_optim_batch", stock.sample)
    refused_at_setup(trainer, "Register the op at 'batch_process'")


def test_buffers_that_limit_sampling():
    storage = LazyTensorStorage(100)
    limited = RateLimitedReplayBuffer(samples_per_insert=1, storage=storage, batch_size=4)
    for buffer in (limited, make_buffer(sampler=ConsumingSampler())):
        refused_at_setup(make_trainer(buffer=buffer), "limits how often")


def test_padding_that_is_not_flattened_away():
    trainer = make_trainer(buffer=make_buffer(ndim=2), collector={"split_trajs": True})
    refused_at_setup(trainer, "padding would reach")
    trainer = make_trainer(
        buffer=make_buffer(ndim=2), collector={"trajs_per_batch": 8, "traj_format": "padded"}
    )
    with pytest.raises(ValueError, match="padding would reach"):
        add(trainer, Throttle(train_freq=4)).train()
    assert len(trainer.buffer) == 0


@pytest.mark.filterwarnings("ignore:SharedMemWeightSyncScheme")
@pytest.mark.slow
def test_workers_that_would_write_padding():
    workers = partial(MultiSyncCollector, [partial(tiny.Walk, 0)], split_trajs=True)
    refused_at_setup(make_trainer(collector=workers, owned=True), "would write padding")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"size": 5}, "holds 5 rows but a rollout has 6"),
        ({"transform": MultiStepTransform(2, 0.99)}, "one environment into the next"),
    ],
)
@pytest.mark.parametrize("owned", [False, True])
def test_rows_that_would_be_lost_or_mixed(settings, words, owned):
    trainer = make_trainer(buffer=make_buffer(**settings), owned=owned)
    with pytest.raises(ValueError, match=words):
        add(trainer, Throttle(train_freq=4)).train()
    assert len(trainer.buffer) == 0


@pytest.mark.filterwarnings("ignore:SharedMemWeightSyncScheme")
@pytest.mark.slow
def test_multi_step_returns_across_workers_that_are_joined_along_time():
    workers = partial(MultiSyncCollector, [partial(tiny.Walk, 0)] * 2, cat_results=-1)
    trainer = make_trainer(
        collector=workers, buffer=make_buffer(transform=MultiStepTransform(2, 0.99))
    )
    with pytest.raises(ValueError, match="one environment into the next"):
        add(trainer, Throttle(train_freq=4)).train()


def test_samples_per_insert_on_rows_of_several_transitions():
    trainer = bare_trainer()
    trainer.target_net_updater = trainer.updater
    add(trainer, ReplayBufferTrainer(trainer.buffer), Throttle(samples_per_insert=4))
    with pytest.raises(ValueError, match="holds 2 transitions"):
        trainer.train()


def test_what_needs_a_trainer_says_so():
    with pytest.raises(ValueError, match="Register the hook first"):
        Sync(10, "updates").describe()
    with pytest.raises(ValueError, match="Register the hook first"):
        _ = Throttle(train_freq=4).schedule
    sync = Sync(10, "updates")
    add(make_trainer(optim_steps_per_batch=None), sync)
    with pytest.raises(ValueError, match="not fixed"):
        sync.describe()
