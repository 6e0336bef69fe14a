"""``EpisodeStatsHook.watch`` gives a hand-written loop what the hook gives a trainer."""

from functools import partial

import pytest
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer

import torchrl_ext as ext
from tests.episodes import test_hook as stairs
from tests.off_policy import Logs, make_trainer

SIZES = {"frames_per_batch": 6, "total_frames": 48}


def test_the_returns_are_there_after_each_rollout_and_reach_the_logger():
    stats, logs, hooked = ext.EpisodeStatsHook(), Logs(), []
    hook = hooked.append
    collector = Collector(stairs.serial(stairs.scaling()), post_collect_hook=hook, **SIZES)
    with stats.watch(collector, logger=logs):
        for count, _ in enumerate(collector, 1):
            assert len(stats.returns) == len(stairs.by_hand(3 * count, (0, 3)))
    stairs.check(stats, 24, (0, 3))
    assert logs.values["episode/return"] == stats.returns
    assert logs.values["episode/mean_length"][-1] == sum(stats.lengths) / len(stats.lengths)
    assert len(hooked) == 8 and collector.post_collect_hook is hook


def test_a_second_block_goes_on_counting():
    stats = ext.EpisodeStatsHook()
    collector = ext.VectorCollector(stairs.vector(), None, frames_per_batch=24)
    for _ in range(2):
        with stats.watch(collector):
            collector.next()
    stairs.check_returns(stats)
    assert 24 < stats.transitions[-1] <= 48


@pytest.mark.parametrize(
    "kind",
    [
        partial(MultiSyncCollector, cat_results=0, postproc=stairs.scaled),
        partial(MultiAsyncCollector, postproc=stairs.scaled),
        partial(MultiSyncCollector, replay_buffer=ReplayBuffer(storage=LazyTensorStorage(99))),
    ],
    ids=["in step", "asynchronous", "filling a buffer"],
)
@pytest.mark.slow
def test_a_collector_with_workers(kind):
    stats, collector = ext.EpisodeStatsHook(), kind([stairs.wrapped] * 2, **SIZES)
    with stats.watch(collector):
        for rollout in collector:
            assert rollout is None or rollout["next", "reward"].max() < 1
    collector.shutdown()
    stairs.check_returns(stats)
    assert sum(stats.lengths) >= 48 - 2 * 7  # each worker may have 7 steps of an open episode
    assert stats.transitions == sorted(stats.transitions) and stats.transitions[-1] > 24


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="print_every must be"):
        ext.EpisodeStatsHook(print_every=0)
    stats, trainer = ext.EpisodeStatsHook(), make_trainer()
    with pytest.raises(TypeError, match="needs a TorchRL collector"), stats.watch(trainer):
        pass
    stats.register(trainer)
    with pytest.raises(ValueError, match="already in use"), stats.watch(trainer.collector):
        pass
