"""The faults of stock TorchRL that the value hooks work around. Each test fails once one is fixed.

That the workarounds do their job is tested in ``tests/value``.
"""

from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.objectives import KLPENPPOLoss
from torchrl.objectives.value import VTrace
from torchrl.trainers import UpdateWeights

from tests import tiny
from tests.off_policy import add
from torchrl_ext import EpochValueHook, InLossValueHook, explain
from torchrl_ext.fixes import first_weights, per_row_metrics, vtrace_actions


def with_a_second_actor():
    trainer = tiny.ppo_trainer(rollouts=1)
    trainer.collector = Collector(tiny.Walk(), tiny.make_actor(), frames_per_batch=tiny.ROWS)
    weights = partial(TensorDict.from_module, trainer.loss_module.actor_network)
    return add(trainer, UpdateWeights(trainer.collector, 1, weights))


def with_uneven_minibatches():
    loss = KLPENPPOLoss(tiny.make_actor(), tiny.make_critic())
    return tiny.ppo_trainer(loss, rollouts=1, replay_buffer=tiny.make_buffer(batch_size=20))


def vtrace_for(loss):
    return VTrace(gamma=0.9, actor_network=loss.actor_network, value_network=loss.critic_network)


def test_torchrl_sends_no_weights_before_the_first_rollout():
    trainer, same = with_a_second_actor(), []
    actors = trainer.collector.policy, trainer.loss_module.actor_network

    def compare(rollout):
        same.append(torch.equal(*(next(actor.parameters()) for actor in actors)))

    trainer.register_op("batch_process", compare)
    trainer.train()
    assert same == [False]


def test_torchrl_crashes_on_per_row_metrics_of_uneven_minibatches():
    with pytest.raises(RuntimeError, match="must match the size"):
        with_uneven_minibatches().train()


def test_torchrl_s_vtrace_ignores_the_stored_action():
    trainer = tiny.ppo_trainer()
    vtrace, rollout = vtrace_for(trainer.loss_module), trainer.collector.next()
    advantages = []
    for action in (rollout["action"], 1 - rollout["action"]):
        torch.manual_seed(0)
        advantages.append(vtrace(rollout.clone().set("action", action))["advantage"])
    assert torch.equal(*advantages)


def test_explain_lists_each_workaround_only_where_it_is_in_force():
    with_vtrace = tiny.ppo_trainer()
    trainers = {
        first_weights.FIX: add(with_a_second_actor(), EpochValueHook()),
        per_row_metrics.FIX: add(with_uneven_minibatches(), InLossValueHook()),
        vtrace_actions.FIX: add(with_vtrace, EpochValueHook(vtrace_for(with_vtrace.loss_module))),
    }
    for sentence, trainer in trainers.items():
        report = " ".join(str(explain(trainer)).split())
        assert [fix for fix in trainers if fix in report] == [sentence]
