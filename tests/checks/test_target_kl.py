"""``TargetKLHook`` stops where the loss's own outputs say that the limit is passed."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torchrl.trainers import MixedPrecisionOptimizationStepper

from tests import off_policy, policies, tiny, watch
from tests.off_policy import Logs, add
from torchrl_ext import (
    EpochValueHook,
    FastUpdateHook,
    InLossValueHook,
    LogProbCheckHook,
    RolloutValueHook,
    TargetKLHook,
)
from torchrl_ext.ratio.scoring import Scorer

VALUE_HOOKS = [None, RolloutValueHook, EpochValueHook, InLossValueHook]


def record(trainer):
    """For each rollout, the KL of each update, from the loss's own outputs, and its minibatch."""
    rollouts = []

    def note(loss, args, out):
        rollouts[-1].append(((out["mean_ratio"] - 1 + out["kl_approx"]).item(), args[0]))

    trainer.register_op("pre_optim_steps", lambda: rollouts.append([]))
    trainer.loss_module.register_forward_hook(note)
    trainer.train()
    return rollouts


def build(value_hook, make=policies.trainer, epochs=6, **kwargs):
    torch.manual_seed(0)
    trainer = make(**kwargs)
    trainer.num_epochs = epochs
    return add(trainer, value_hook()) if value_hook else trainer


@pytest.mark.slow
@pytest.mark.parametrize("value_hook", VALUE_HOOKS)
def test_it_stops_before_the_first_update_over_the_limit(value_hook):
    [updates] = record(build(value_hook, rollouts=1))
    free = [kl for kl, _ in updates]
    for update in (3, 7):  # an epoch has three, so these are at its start and within it
        check_stop(value_hook, free, limit=max(free[:update]) * 1.01)


def check_stop(value_hook, free, limit):
    """``free`` is the KL of each update of the first rollout, in the same run without a limit."""
    expected = next(index for index, kl in enumerate(free) if kl > limit)
    trainer = build(value_hook, rollouts=2, logger=Logs(), log_interval=0)
    rollouts, logs = record(add(trainer, TargetKLHook(limit))), trainer.logger.values
    assert [kl for kl, _ in rollouts[0]] == free[:expected]
    assert logs["target_kl/kl"][0] == pytest.approx(free[expected], abs=1e-6)
    assert logs["target_kl/updates"] == [len(updates) for updates in rollouts]
    for updates, epochs in zip(rollouts, logs["target_kl/epochs"], strict=True):
        assert all(kl <= limit + 1e-6 for kl, _ in updates)
        rows = torch.cat([batch[watch.ROW] for _, batch in updates])
        assert epochs == len(rows) // tiny.ROWS
        # So each rollout starts a pass of its own.
        assert all(len(part.unique()) == len(part) for part in rows.split(tiny.ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["composite", "multi-agent", "GRU", "TanhNormal", "padded"])
def test_the_estimate_is_of_the_loss_s_own_ratio(name):
    trainer = build(EpochValueHook, policies.HEALTHY[name], 1, logger=Logs(), log_interval=0)
    rollouts, seen = record(add(trainer, TargetKLHook(1e6))), trainer.logger.values["target_kl/kl"]
    assert seen == pytest.approx([updates[-1][0] for updates in rollouts], abs=1e-5)
    assert min(seen) > 1e-4


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("name", ["composite", "multi-agent", "padded"])
def test_the_fast_path_stops_at_the_same_updates_with_one_pass_of_the_actor(name, monkeypatch):
    passes, score = [], Scorer.score
    monkeypatch.setattr(Scorer, "score", lambda *args: passes.append(1) or score(*args))

    def run(limit, *hooks):
        trainer = build(EpochValueHook, policies.HEALTHY[name], 4, logger=Logs(), log_interval=0)
        passes.clear()
        add(trainer, TargetKLHook(limit), *hooks).train()
        logs = [trainer.logger.values[f"target_kl/{key}"] for key in ("updates", "kl")]
        return *logs, watch.weights(trainer), torch.rand(1)

    free, kls, *_ = run(1e6)
    expected, eager_passes = run(kls[0] / 2), len(passes)
    assert expected[0][0] < free[0]
    torch.testing.assert_close(run(kls[0] / 2, FastUpdateHook()), expected, atol=1e-4, rtol=0)
    # One for each stop, and those before there is a trace. The loss's means count padding.
    assert len(passes) <= 3 + 3 < eager_passes or name == "padded"


@pytest.mark.parametrize("value_hook", VALUE_HOOKS[1:])
def test_nothing_runs_in_the_skipped_epochs(value_hook):
    trainer, calls = policies.trainer(num_epochs=6), []
    gae = tiny.gae_for(trainer.loss_module, tiny.MyGAE)
    for stage in ("pre_epoch_log", "process_optim_batch", "post_epoch"):
        trainer.register_op(stage, lambda *batch, stage=stage: calls.append(stage))
    rollouts = record(add(trainer, TargetKLHook(1e-7), value_hook(gae)))
    assert [len(updates) for updates in rollouts] == [1, 1, 1] and gae.calls == 3
    assert calls == ["pre_epoch_log", *["process_optim_batch"] * 2, "post_epoch"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("value_hook", VALUE_HOOKS)
def test_a_limit_that_is_never_reached_changes_no_weight(value_hook):
    tolerant = value_hook and partial(value_hook, ignore="ratio does not start at 1")

    def weights(*hooks):
        torch.manual_seed(1)
        actor = policies.categorical(policies.RunningMean(), nn.Dropout(0.1))
        trainer = add(build(tolerant, epochs=2, actor=actor, rollouts=2), *hooks)
        trainer.train()
        return [watch.weights(trainer), *trainer.loss_module.actor_network.buffers()]

    assert all(map(torch.equal, weights(), weights(TargetKLHook(1e6))))


def test_a_stop_before_any_update_leaves_the_weights_and_goes_on():
    trainer = policies.trainer(logger=Logs(), log_interval=0)
    trainer.register_op("batch_process", lambda batch: batch["action_log_prob"].sub_(math.log(2)))
    before = watch.weights(trainer)
    add(trainer, TargetKLHook(0.3)).train()
    assert trainer.logger.values["target_kl/kl"] == pytest.approx([2 - 1 - math.log(2)] * 3)
    assert torch.equal(watch.weights(trainer), before)


def test_a_wrong_ratio_is_reported_first_whatever_the_order_of_registration():
    trainer = policies.trainer(policies.categorical(nn.Dropout(0.5)))
    with pytest.raises(RuntimeError, match="dropout"):
        add(trainer, TargetKLHook(1e-6), LogProbCheckHook()).train()


@pytest.mark.parametrize("value", [0, -0.1, math.nan, math.inf, True, None, "0.1"])
def test_a_bad_limit_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="target_kl"):
        TargetKLHook(value)


def test_setups_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="DQNLoss has no likelihood ratio"):
        TargetKLHook(0.1).register(off_policy.make_trainer())
    trainer = policies.trainer()
    trainer.optimization_stepper = MixedPrecisionOptimizationStepper(
        trainer.optimizer, gradient_accumulation_steps=2
    )
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        TargetKLHook(0.1).register(trainer)
    trainer = policies.trainer(policies.categorical(return_log_prob=False))
    with pytest.raises(KeyError, match="return_log_prob=True"):
        add(trainer, TargetKLHook(0.1)).train()
    trainer = policies.trainer()
    trainer.register_op("batch_process", lambda batch: batch["action_log_prob"].fill_(math.nan))
    with pytest.raises(ValueError, match="NaN"):
        add(trainer, TargetKLHook(0.1)).train()
