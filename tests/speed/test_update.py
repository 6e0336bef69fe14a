import random
import time
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.objectives import ClipPPOLoss, KLPENPPOLoss
from torchrl.trainers import LRSchedulerHook

from tests import off_policy, policies, tiny, watch
from tests.off_policy import Hard, Logs, add, make_trainer
from torchrl_ext import (
    EpochValueHook,
    FastUpdateHook,
    InLossValueHook,
    LogProbCheckHook,
    RolloutValueHook,
    TargetKLHook,
    TargetSyncHook,
    ThrottledOptimizerHook,
    explain,
)
from torchrl_ext.speed.tape import Tape


@pytest.fixture
def compare(monkeypatch):
    """Train with and without the hook. Return the eager warnings, and how often a tape ran."""
    replays, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda *args: replays.append(1) or replay(*args))

    def run(make, atol=1e-4):
        states, trainers = [], []
        for hooks in ([], [FastUpdateHook()]):
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(0)
            trainer = add(make(), *hooks)
            before = watch.weights(trainer)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                trainer.train()
            assert (watch.weights(trainer) - before).abs().max() > 100 * atol
            loss = trainer.loss_module
            actor = getattr(loss, "actor_network", loss)
            states.append(
                [watch.weights(trainer), *loss.buffers(), *actor.buffers(), torch.rand(1)]
            )
            trainers.append(trainer)
        torch.testing.assert_close(states[1], states[0], atol=atol, rtol=0)
        run.trainers = trainers
        return [str(w.message) for w in caught if "eagerly" in str(w.message)], len(replays)

    return run


def off(kind, *hooks, **kwargs):
    made = make_trainer(kind, frames=102, **kwargs)
    return add(made, ThrottledOptimizerHook(train_freq=2), *hooks)


def on(name="categorical", hook=EpochValueHook, **kwargs):
    made = policies.HEALTHY[name](**kwargs)
    made.num_epochs = 6
    return add(made, hook()) if hook else made


TRACED = {
    **{
        kind: partial(off, kind)
        for kind in ("DQN", "SAC", "DDPG", "CQL", "IQL", "plain", "stepper")
    },
    "stock DQN": partial(make_trainer, frames=102, optim_steps_per_batch=3),
    "hard targets": lambda: off("DQN", TargetSyncHook(7, "updates"), updater=Hard),
    "clipped norm": partial(off, "SAC", clip_norm=0.1),
    "clipped values": partial(off, "DQN", clip_norm=0.1, clip_grad_norm=False),
    **{name: partial(on, name) for name in ("categorical", "masked", "Normal", "TanhNormal")},
    **{name: partial(on, name) for name in ("composite", "multi-agent", "padded")},
    "stock PPO": partial(on, hook=None),
    "rollout": partial(on, hook=RolloutValueHook),
    "two sizes": lambda: on(replay_buffer=tiny.make_buffer(batch_size=20)),
    "dropout and BatchNorm": lambda: policies.trainer(
        policies.categorical(nn.BatchNorm1d(3), nn.Dropout(0.2)), num_epochs=6
    ),
}


@pytest.mark.parametrize("name", TRACED)
def test_fifty_traced_updates_give_the_eager_weights(name, compare):
    said, replays = compare(TRACED[name])
    assert said == [] and replays >= 49


def anneal_buffer(trainer):
    trainer.loss_module.clip_epsilon.mul_(0.3)


def rebind_buffer(trainer):
    trainer.loss_module.clip_epsilon = trainer.loss_module.clip_epsilon * 0.3


def anneal_rate(trainer):
    trainer.optimizer.param_groups[0]["lr"] *= 0.5


def change_a_setting(trainer):
    trainer.loss_module.loss_critic_type = "l1"


def anneal_clipping(trainer):
    trainer.clip_norm = (trainer.clip_norm or 1) * 1e-4


def swap_memory(trainer):
    for weight in trainer.loss_module.parameters():
        weight.data = weight.data * 0.5


def freeze(trainer):
    next(trainer.loss_module.parameters()).requires_grad_(False)


def swap_loss(trainer):
    loss = trainer.loss_module
    trainer.loss_module = ClipPPOLoss(loss.actor_network, loss.critic_network, critic_coeff=0.01)


def change_mode(trainer):
    trainer.loss_module.actor_network.eval()


@pytest.mark.parametrize(
    "change",
    [
        *[anneal_buffer, rebind_buffer, anneal_rate, change_a_setting],
        *[anneal_clipping, swap_memory, freeze, swap_loss, change_mode],
    ],
)
def test_a_trace_freezes_nothing_that_changes(change, compare):
    def make():
        trainer = policies.trainer(policies.categorical(nn.Dropout(0.1)), num_epochs=7)
        trainer.register_op("post_steps", partial(change, trainer))
        return trainer

    said, replays = compare(make)
    assert said == [] and replays > 50


SCALE = 1.0
SETTINGS = {"scale": 1.0}


class Scaled(nn.Module):
    """A user's own loss, whose target depends on ``scale(self, batch)``."""

    factor = 1.0

    def __init__(self, scale):
        super().__init__()
        self.actor_network, self.head, self.scale = tiny.make_actor(), nn.Linear(3, 1), scale
        self.array, self.calls = np.ones(1, np.float32), 0

    def forward(self, batch):
        target = batch["next", "reward"] * self.scale(self, batch)
        return TensorDict(loss=(self.head(batch["observation"]) - target).square().mean())


def own_loss(scale, after_rollout=lambda loss: None):
    loss = Scaled(scale)
    trainer = tiny.plain_trainer(loss, rollouts=4, optim_steps_per_batch=7)
    trainer.register_op("post_steps", partial(after_rollout, loss))
    return trainer


@pytest.mark.parametrize("place", ["global", "dict", "closure", "attribute", "class", "array"])
def test_a_python_number_that_changes_is_never_frozen(place, compare, monkeypatch):
    def make():
        held = 1.0

        def put(loss, value):
            nonlocal held
            if place == "closure":
                held = value
            elif place == "array":
                loss.array[0] = value
            elif place in ("global", "dict"):
                space, key = (globals(), "SCALE") if place == "global" else (SETTINGS, "scale")
                monkeypatch.setitem(space, key, value)
            else:
                monkeypatch.setattr(loss if place == "attribute" else Scaled, "factor", value)

        def scale(loss, batch):
            return SCALE * SETTINGS["scale"] * held * loss.factor * float(loss.array[0])

        values = iter([-1.0, 3.0, -2.0, 1.0])
        return own_loss(scale, lambda loss: put(loss, next(values)))

    said, replays = compare(make)
    assert said == [] and replays > 70


def count_calls(loss, batch):
    loss.calls += 1
    return loss.calls / 10


def hooked():
    trainer = on()
    trainer.loss_module.register_forward_hook(lambda *args: None)
    return trainer


def half_trained():
    trainer = on()
    del trainer.optimizer.param_groups[0]["params"][-1]
    return trainer


def with_process_loss():
    trainer = on()
    trainer.register_op("process_loss", lambda batch, losses: losses.exclude("loss_critic"))
    return trainer


def penalised():
    return tiny.ppo_trainer(KLPENPPOLoss(tiny.make_actor(), tiny.make_critic(), dtarg=1e-6))


EAGER = {
    "Python attributes": partial(own_loss, count_calls),
    "outside torch": partial(own_loss, lambda loss, batch: random.random()),
    "random numbers": partial(own_loss, lambda loss, batch: np.random.rand()),
    "Tensor.tolist": partial(own_loss, lambda loss, batch: batch["age"].mean().tolist()),
    "takes numbers out": partial(own_loss, lambda loss, b: loss.head.bias.item()),
    "depends on the data": partial(own_loss, lambda loss, b: b["age"][b["age"] > 1].mean()),
    "a hook on a module": hooked,
    "does not hold": half_trained,
    "process_loss": with_process_loss,
    "TD3OptimizationStepper": partial(off, "TD3"),
    "Tensor.data": penalised,
    "": partial(on, hook=InLossValueHook),
}


@pytest.mark.parametrize("reason", EAGER)
def test_what_cannot_be_traced_runs_eagerly_and_says_so_once(reason, compare):
    [said], _ = compare(EAGER[reason])
    assert reason in said


def test_a_branch_on_the_data_is_taken_as_the_data_says(compare):
    def scale(loss, batch):
        torch.rand(1)
        loss.head.bias.data.add_(0.01)
        return 1.0 if batch["next", "row"].min() != tiny.ROWS else -5.0

    said, replays = compare(partial(own_loss, scale))
    assert said == [] and replays > 70


def test_the_audit_catches_what_no_guard_sees():
    trainer = add(own_loss(lambda loss, batch: time.perf_counter_ns() % 1009), FastUpdateHook())
    with pytest.warns(UserWarning, match="disagreed with the eager call"):
        trainer.train()


def test_priorities_still_follow_each_update(compare):
    assert compare(lambda: off("DQN", buffer=off_policy.prioritized_buffer()))[0] == []
    weights = [t.buffer.sampler.state_dict()["_max_priority"][0] for t in compare.trainers]
    assert float(weights[1]) == pytest.approx(float(weights[0]), abs=1e-3) and weights[0] != 1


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


def test_a_step_hook_of_the_optimizer_sees_every_update():
    run = off_policy.Run(off("DQN", FastUpdateHook(), TargetSyncHook(3, "updates")))
    run.check([(kind, None) for kind in (["update"] * 3 + ["sync"]) * 17])
    run.check_stored(102)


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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(compare):
    def make():
        trainer = own_loss(lambda loss, batch: torch.rand_like(batch["age"]))
        trainer.loss_module.head.cuda()
        trainer.register_op("batch_process", lambda batch: batch.cuda())
        trainer.loss_module.actor_network = tiny.make_actor().cuda()
        return trainer

    said, replays = compare(make)
    assert said == [] and replays > 70
