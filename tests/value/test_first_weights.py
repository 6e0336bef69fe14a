"""The weights with which the first rollout is collected."""

from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.trainers import UpdateWeights

from tests import tiny
from tests.off_policy import add
from torchrl_ext import EpochValueHook, InLossValueHook, RolloutValueHook

pytestmark = pytest.mark.slow


def with_an_actor_of_its_own(collector, interval=1, by_name=False):
    trainer = tiny.plain_trainer(rollouts=1)
    trainer.collector = collector(tiny.make_actor(), frames_per_batch=tiny.ROWS)
    source = {"policy_weights_getter": partial(TensorDict.from_module, actor_of(trainer))}
    if by_name:
        source = {"weight_update_map": {"policy": "loss_module.actor_network"}, "trainer": trainer}
    return add(trainer, UpdateWeights(trainer.collector, interval, **source))


def actor_of(trainer):
    return trainer.loss_module.actor_network


def first_ratio_is_one(trainer, hook=EpochValueHook):
    found = []

    def compare(rollout):
        now = actor_of(trainer).get_dist(rollout.clone()).log_prob(rollout["action"])
        found.append(torch.allclose(now, rollout["action_log_prob"], atol=1e-6))

    trainer.register_op("pre_steps_log", compare)
    add(trainer, hook(tiny.gae_for(trainer.loss_module))).train()
    return found[0]


@pytest.mark.parametrize("hook", [RolloutValueHook, EpochValueHook, InLossValueHook])
def test_a_collector_with_its_own_actor_starts_with_the_loss_s_weights(hook):
    assert first_ratio_is_one(with_an_actor_of_its_own(partial(Collector, tiny.Walk())), hook)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_worker_process_does_too(by_name):
    workers = partial(MultiSyncCollector, [tiny.Walk], cat_results=0)
    assert first_ratio_is_one(with_an_actor_of_its_own(workers, by_name=by_name))


def test_a_collector_that_is_meant_to_lag_is_left_alone():
    assert not first_ratio_is_one(with_an_actor_of_its_own(partial(Collector, tiny.Walk()), 2))


def test_a_collector_that_has_the_loss_s_actor_is_sent_nothing_more():
    trainer = tiny.ppo_trainer(collector_kwargs={"track_policy_version": True})
    versions = []
    trainer.register_op(
        "pre_steps_log",
        lambda rollout: versions.append(int(rollout["next", "policy_version"].max())),
    )
    add(trainer, EpochValueHook()).train()
    assert versions == [0, 1]
