import itertools
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torchrl.envs import InitTracker
from torchrl.modules import GRUModule, LSTMModule, RunningValueNorm
from torchrl.objectives import ClipPPOLoss, KLPENPPOLoss
from torchrl.trainers import LRSchedulerHook

from tests import off_policy, policies, tiny
from tests.off_policy import Hard, Logs, add, make_trainer
from tests.update.trainers import off, on, own_loss
from torchrl_ext import (
    FastUpdateHook,
    InLossValueHook,
    LogProbCheckHook,
    RolloutValueHook,
    TargetKLHook,
    TargetSyncHook,
    explain,
)


def longer(trainer):
    trainer.num_epochs = 6
    return trainer


def half_trained():
    trainer = on()
    del trainer.optimizer.param_groups[0]["params"][-1]
    return trainer


def configured(scale):
    config = OmegaConf.create({"schedule": {"now": 2.0}, "loss": {"scales": [scale]}})
    trainer = own_loss(lambda loss, batch: loss.settings.scales[0])
    trainer.loss_module.settings, trainer.config = config.loss, config
    trainer.optim_steps_per_batch = 14
    return trainer


TRACED = {
    **{
        kind: partial(off, kind)
        for kind in ("DQN", "SAC", "DDPG", "TD3", "CQL", "IQL", "plain", "stepper")
    },
    "stock DQN": partial(make_trainer, frames=102, optim_steps_per_batch=3),
    "hard targets": lambda: off("DQN", TargetSyncHook(7, "updates"), updater=Hard),
    "clipped norm": partial(off, "SAC", clip_norm=0.1),
    "clipped values": partial(off, "DQN", clip_norm=0.1, clip_grad_norm=False),
    **{name: partial(on, name) for name in ("categorical", "masked", "Normal", "TanhNormal")},
    **{name: partial(on, name) for name in ("composite", "multi-agent", "padded")},
    "shared MultiAgentMLP": lambda: add(longer(policies.multi_agent_mlp(True)), RolloutValueHook()),
    "MultiAgentMLP": lambda: add(longer(policies.multi_agent_mlp(False)), RolloutValueHook()),
    "a Hydra config": lambda: configured(0.5),
    "a weight that the optimizer does not hold": half_trained,
    "stock PPO": partial(on, hook=None),
    "rollout": partial(on, hook=RolloutValueHook),
    "two sizes": lambda: on(replay_buffer=tiny.make_buffer(batch_size=20)),
    "dropout and BatchNorm": lambda: policies.trainer(
        policies.categorical(nn.BatchNorm1d(3), nn.Dropout(0.2)), num_epochs=6
    ),
}


@pytest.mark.parametrize("name", TRACED)
@pytest.mark.slow
def test_fifty_traced_updates_give_the_eager_weights(name, compare):
    said, replays = compare(TRACED[name])
    assert said == [] and replays >= 49


def deep(cls, **settings):
    """Two layers, on windows within which episodes start."""
    memory = cls(3, 5, 2, in_key="observation", out_key="memory", **settings)
    actor = policies.categorical(before=[memory], key="memory", width=5)
    env = tiny.Walk().append_transform(InitTracker())
    return longer(tiny.from_env_trainer(env, actor=actor, sub_traj_len=4, rollouts=3))


VARYING = {
    "GRU windows": partial(deep, GRUModule),
    "LSTM windows": partial(deep, LSTMModule, bias=False),
    "GRU slices": partial(on, "GRU"),
    "in-loss": partial(on, hook=InLossValueHook),
    "in-loss LSTM": partial(on, "LSTM", hook=InLossValueHook),
}


@pytest.mark.parametrize("name", VARYING)
@pytest.mark.slow
def test_recurrent_and_in_loss_minibatches_are_traced(name, compare):
    said, replays = compare(VARYING[name])
    assert said == [] and replays >= 20


@pytest.mark.slow
def test_masked_rows_stay_out_of_the_statistics_of_an_advantage_norm(compare):
    def mark(rollout):
        rollout["next", "reward"] += 100 * rollout["next", "done"]
        return rollout.set("counts", ~rollout["next", "done"])

    def make():
        norm = RunningValueNorm(shape=1)
        loss = ClipPPOLoss(tiny.make_actor(), tiny.make_critic(), advantage_norm=norm)
        loss.loss_mask_key = "counts"
        trainer = tiny.ppo_trainer(loss)
        trainer.register_op("batch_process", mark)
        return add(trainer, InLossValueHook())

    assert compare(make)[0] == []


@pytest.mark.slow
def test_a_config_that_changes_is_read_anew_through_its_interpolations(compare):
    def make():
        trainer = configured("${schedule.now}")
        change = partial(OmegaConf.update, trainer.config, "schedule.now", -3.0)
        trainer.register_op("post_steps", change)
        return trainer

    assert compare(make)[0] == []


def count_calls(loss, batch):
    loss.calls += 1
    return loss.calls / 10


def hooked():
    trainer = on()
    trainer.loss_module.register_forward_hook(lambda *args: None)
    return trainer


def with_process_loss():
    trainer = on()
    trainer.register_op("process_loss", lambda batch, losses: losses.exclude("loss_critic"))
    return trainer


EAGER = {
    "Python attributes": partial(own_loss, count_calls),
    "outside torch": partial(own_loss, lambda loss, batch: random.random()),
    "random numbers": partial(own_loss, lambda loss, batch: np.random.rand()),
    "Tensor.tolist": partial(own_loss, lambda loss, batch: batch["age"].mean().tolist()),
    "takes numbers out": partial(own_loss, lambda loss, b: loss.head.bias.item()),
    "depends on the data": partial(own_loss, lambda loss, b: b["age"][b["age"] > 1].mean()),
    "a hook on a module": hooked,
    "the result of ${oc.decode:": partial(configured, "${oc.decode:${oc.env:UNSET_SCALE,2}}"),
    "process_loss": with_process_loss,
}


@pytest.mark.parametrize("reason", EAGER)
@pytest.mark.slow
def test_what_cannot_be_traced_runs_eagerly_and_says_so_once(reason, compare):
    [said], _ = compare(EAGER[reason])
    assert reason in said


@pytest.mark.slow
def test_a_branch_on_the_data_is_taken_as_the_data_says(compare):
    def scale(loss, batch):
        torch.rand(1)
        loss.head.bias.data.add_(0.01)
        return 1.0 if batch["next", "row"].min() != tiny.ROWS else -5.0

    said, replays = compare(partial(own_loss, scale))
    assert said == [] and replays > 70


@pytest.mark.slow
def test_the_kl_penalty_adapts_on_each_of_its_branches(compare):
    betas = []

    def make():
        loss = KLPENPPOLoss(tiny.make_actor(), tiny.make_critic(), dtarg=2e-3, increment=1.1)
        trainer = tiny.ppo_trainer(loss, rollouts=4)
        betas.append(own := [])
        trainer.register_op("post_optim", lambda: own.append(loss.beta.item()))
        return trainer

    said, replays = compare(make)
    assert said == [] and replays >= len(betas[0]) - 4 and betas[1] == pytest.approx(betas[0])
    assert set(np.sign(np.diff(betas[0]))) == {-1, 0, 1}


@pytest.mark.parametrize("kind", ["DQN", "TD3"])
@pytest.mark.slow
def test_priorities_still_follow_each_update(kind, compare):
    assert compare(lambda: off(kind, buffer=off_policy.prioritized_buffer()))[0] == []
    weights = [t.buffer.sampler.state_dict()["_max_priority"][0] for t in compare.trainers]
    assert float(weights[1]) == pytest.approx(float(weights[0]), abs=1e-3) and weights[0] != 1


@pytest.mark.slow
def test_the_checks_a_scheduler_and_the_logs_still_work(compare):
    def make():
        trainer = on(logger=Logs(), log_interval=0)
        decay = torch.optim.lr_scheduler.LinearLR(trainer.optimizer, 1.0, 0.1, 30)
        return add(trainer, LogProbCheckHook(), TargetKLHook(0.05), LRSchedulerHook(decay, "optim"))

    assert compare(make)[0] == []
    eager, fast = (trainer.logger.values for trainer in compare.trainers)
    assert eager.keys() == fast.keys() and min(eager["target_kl/updates"]) < 18
    for name in ("target_kl/updates", "loss_critic", "grad_norm_0", "clip_fraction"):
        assert fast[name] == pytest.approx(eager[name], abs=1e-3)


def leave_a_gradient(trainer):
    trainer.optimizer.param_groups[0]["params"][-1].sum().backward()


def drop_the_entropy(trainer):
    trainer.loss_module.entropy_bonus = False


@pytest.mark.parametrize("change", [id, leave_a_gradient, drop_the_entropy])
@pytest.mark.slow
def test_the_mean_metrics_are_the_trainer_s_also_after_a_change_within_an_epoch(change, compare):
    def make():
        trainer, updates = on(), itertools.count(1)
        trainer.num_epochs, trainer.means = 2, []
        trainer.loss_module.entropy_bonus = True
        # The fifth update is in the middle of the first rollout's last epoch.
        trainer.register_op("post_optim", lambda: next(updates) == 5 and change(trainer))
        trainer.register_op(
            "post_optim_complete_log", lambda steps, means: trainer.means.append(means.to_dict())
        )
        return trainer

    compare(make)
    eager, fast = compare.trainers
    assert "loss_entropy" in eager.means[0]
    torch.testing.assert_close(fast.means, eager.means, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [1000, 16])
def test_the_buffer_epsilon_and_the_counters_end_as_they_would(size, compare):
    compare(lambda: off("DQN", buffer=off_policy.make_buffer(size), frame_skip=2))
    eager, fast = compare.trainers
    assert fast.buffer.stats() == eager.buffer.stats()
    torch.testing.assert_close(
        dict(fast.buffer[:].items(True, True)),
        dict(eager.buffer[:].items(True, True)),
        atol=1e-4,
        rtol=0,
    )
    assert fast.greedy_module.eps == eager.greedy_module.eps == 0
    assert fast.optimization_stepper is None


@pytest.mark.slow
def test_a_plain_buffer_s_own_code_runs_only_for_the_first_rollout():
    trainer, calls = off("DQN", FastUpdateHook()), []

    def note(frame, event, argument):
        if event == "call" and frame.f_locals.get("self") is trainer.buffer:
            calls.append((frame.f_code.co_name, trainer.collected_frames))

    sys.setprofile(note)
    try:
        trainer.train()
    finally:
        sys.setprofile(None)
    assert {call for call in calls if call[0] in ("extend", "sample")} == {("extend", 6)}


@pytest.mark.slow
def test_a_step_hook_of_the_optimizer_sees_every_update():
    run = off_policy.Run(off("DQN", FastUpdateHook(), TargetSyncHook(3, "updates")))
    run.check([(kind, None) for kind in (["update"] * 3 + ["sync"]) * 17])
    run.check_stored(102)


@pytest.mark.slow
def test_adamw_keeps_its_weight_decay(compare):
    def make():
        loss = ClipPPOLoss(tiny.make_actor(), tiny.make_critic())
        return tiny.ppo_trainer(
            loss, optimizer=torch.optim.AdamW(loss.parameters(), 0.02, weight_decay=0.5)
        )

    assert compare(make)[0] == []


def test_explain_knows_the_hook_and_a_second_one_is_refused():
    trainer = add(on(), FastUpdateHook())
    assert explain(trainer).unknown == explain(trainer).findings == []
    with pytest.raises(ValueError, match="already has a FastUpdateHook"):
        FastUpdateHook().register(trainer)
