"""With a replay buffer, an epoch is one pass over the rollout."""

import pytest
import torch
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    SamplerWithoutReplacement,
)
from torchrl.trainers import ReplayBufferTrainer

from tests import tiny, watch
from tests.oracles import close, standardized
from tests.tiny import ENVS, EPOCHS, MINIBATCH, ROWS, make_buffer
from torchrl_ext import RolloutValueHook

pytestmark = pytest.mark.slow


def assert_whole_passes(epochs):
    for epoch in epochs:
        assert torch.equal(epoch.seen[watch.ROW], watch.in_order(epoch.rollout)[watch.ROW])


SETUPS = {
    "exactly one pass of steps": lambda: {"optim_steps_per_batch": ROWS // MINIBATCH},
    "more steps than a pass": lambda: {"optim_steps_per_batch": 100},
    "larger buffer": lambda: {"replay_buffer": make_buffer(3 * ROWS + 5)},
    "uneven minibatches": lambda: {"replay_buffer": make_buffer(batch_size=20)},
    "one oversized minibatch": lambda: {"replay_buffer": make_buffer(batch_size=100)},
    "drop_last": lambda: {"replay_buffer": make_buffer(sampler=SamplerWithoutReplacement(True))},
    "prefetch": lambda: {"replay_buffer": make_buffer(prefetch=2)},
    "list": lambda: {"replay_buffer": make_buffer(storage=ListStorage(1000))},
    "memmap": lambda: {"replay_buffer": make_buffer(storage=LazyMemmapStorage(2 * ROWS))},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_each_epoch_visits_each_transition_once(setup, hook, due):
    trainer = tiny.ppo_trainer(**SETUPS[setup]())
    hook().register(trainer)
    epochs = watch.train(trainer)
    assert_whole_passes(epochs)
    close(epochs[-1].seen["advantage"], standardized(due(epochs[-1]).gae()))
    orders = [torch.cat([batch[watch.ROW] for batch in epoch.minibatches]) for epoch in epochs]
    assert not torch.equal(orders[0], orders[1])


@pytest.mark.parametrize("prefetch", [None, 2])
def test_after_an_epoch_cut_short_the_next_is_a_whole_pass(prefetch, hook, due):
    trainer = tiny.ppo_trainer(replay_buffer=make_buffer(prefetch=prefetch))
    hook().register(trainer)
    calls = []

    def stop_once(batch):
        calls.append(1)
        if len(calls) == 2:
            raise StopIteration

    trainer.register_op("process_optim_batch", stop_once)
    epochs = watch.train(trainer)
    assert len(epochs[0].minibatches) == 1
    assert_whole_passes(epochs[1:])
    close(epochs[1].seen["advantage"], standardized(due(epochs[1]).gae()))


@pytest.mark.parametrize(
    ("storage", "options", "shape"),
    [
        (lambda: LazyTensorStorage(ENVS), {"batch_size": 2}, (2, tiny.STEPS)),
        (lambda: LazyTensorStorage(ROWS, ndim=2), {"batch_size": 16}, (16,)),
    ],
    ids=["whole environments", "two dimensions"],
)
def test_a_buffer_that_does_not_flatten(storage, options, shape, hook):
    trainer = tiny.plain_trainer(optim_steps_per_batch=None)
    ReplayBufferTrainer(make_buffer(storage=storage(), batch_size=None), **options).register(
        trainer
    )
    hook().register(trainer)
    epochs = watch.train(trainer)
    assert_whole_passes(epochs)
    assert epochs[-1].minibatches[0].shape == shape


def test_padded_trajectories_of_changing_length(hook):
    trainer = tiny.plain_trainer(optim_steps_per_batch=None, collector_kwargs={"split_trajs": True})
    ReplayBufferTrainer(make_buffer(batch_size=4), max_dims=[-1, 8]).register(trainer)
    hook().register(trainer)
    epochs = watch.train(trainer)
    assert_whole_passes(epochs)
    assert epochs[-1].minibatches[0].shape == (4, 8)


def test_fixed_advantages_are_written_once_per_rollout(hook):
    trainer = tiny.ppo_trainer()
    hook().register(trainer)
    trainer.train()
    writes = 1 if hook is RolloutValueHook else EPOCHS
    assert trainer.replay_buffer.write_count == 2 * ROWS * writes
