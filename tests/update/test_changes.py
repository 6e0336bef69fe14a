"""Whatever is changed in a running trainer, the fast update stays the trainer's own."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn
from torchrl.objectives import ClipPPOLoss
from torchrl.trainers import DefaultOptimizationStepper, UpdateWeights

from tests import gyms, off_policy, policies, watch
from tests.update.trainers import off, on, own_loss
from torchrl_ext import ThrottledOptimizerHook, VectorCollector

pytestmark = pytest.mark.slow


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
        trainer = policies.trainer(policies.categorical(nn.Dropout(0.1)), num_epochs=3)
        trainer.register_op("post_steps", partial(change, trainer))
        return trainer

    said, replays = compare(make)
    assert said == [] and replays > 15


def params_of(trainer):
    return trainer.optimizer.param_groups[0]["params"]


def transpose_memory(trainer):
    weight = next(param for param in params_of(trainer) if param.ndim > 1)
    weight.data = (
        weight.data.mT.contiguous().mT if weight.is_contiguous() else weight.data.contiguous()
    )


def share_weights(trainer):
    trainer.loss_module.share_memory()


def share_rows(trainer):
    if hasattr(trainer, "buffer"):
        for entry in trainer.buffer.storage[:].values(True, True):
            entry.share_memory_()


def hook_a_gradient(trainer):
    handle = params_of(trainer)[-1].register_hook(torch.neg)
    trainer.register_op("post_steps", handle.remove)


def hook_a_module(trainer):
    handle = trainer.loss_module.register_forward_hook(lambda *args: args[-1].apply(torch.neg))
    trainer.register_op("post_steps", handle.remove)


def hook_the_step(trainer):
    def blank(*args):
        params_of(trainer)[-1].grad.zero_()

    trainer.optimizer.register_step_pre_hook(blank)


def add_post_loss(trainer):
    trainer.register_op("post_loss", lambda batch: trainer.optimizer.zero_grad())


def add_process_loss(trainer):
    trainer.register_op("process_loss", lambda batch, losses: losses * 0.1)


def override_compute_loss(trainer):
    trainer.compute_loss = lambda batch, *args, **kwargs: trainer.loss_module(batch) * -1


def keep_gradients(trainer):
    trainer.optimizer.zero_grad = lambda *args, **kwargs: [
        param.grad.mul_(0.5) for param in params_of(trainer) if param.grad is not None
    ]


def leave_a_gradient(trainer):
    params_of(trainer)[-1].sum().backward()


def reload_the_optimizer(trainer):
    trainer.optimizer.load_state_dict(copy.deepcopy(trainer.optimizer.state_dict()))


def transpose_a_moment(trainer):
    weight = next(param for param in params_of(trainer) if param.ndim > 1 and min(param.shape) > 1)
    state = trainer.optimizer.state[weight]
    state["exp_avg"] = state["exp_avg"].mT.contiguous().mT


def swap_the_moments(trainer):
    for state in trainer.optimizer.state.values():
        state["exp_avg"], state["exp_avg_sq"] = state["exp_avg_sq"], state["exp_avg"].abs() + 1


def list_a_weight_twice(trainer):
    params_of(trainer).append(params_of(trainer)[-1])


def forget_the_moments(trainer):
    trainer.optimizer.state.clear()


def add_decay(trainer):
    trainer.optimizer.param_groups[0]["weight_decay"] += 0.5


def give_a_stepper(trainer):
    trainer.optimization_stepper = DefaultOptimizationStepper()


def empty_the_buffer(trainer):
    if hasattr(trainer, "buffer"):
        trainer.buffer.empty()


CHANGES = [
    *[anneal_rate, swap_memory, transpose_memory, share_weights, share_rows, hook_a_gradient],
    *[hook_a_module, hook_the_step, add_post_loss, add_process_loss, override_compute_loss],
    *[keep_gradients, leave_a_gradient, reload_the_optimizer, add_decay, give_a_stepper],
    *[empty_the_buffer, freeze, anneal_clipping],
]
MAKERS = [partial(off, "DQN"), partial(off, "stepper"), on]


def changing(make, plan):
    """``plan`` maps the number of an update to the change that follows it."""
    trainer, updates = make(), iter(range(1, 1000))
    trainer.register_op("post_optim", lambda: plan.get(next(updates), id)(trainer))
    return trainer


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(len(CHANGES)))
def test_random_changes_to_a_running_trainer_give_the_eager_weights(seed, compare):
    draw = random.Random(seed)
    # Each change comes first for some seed, while the update is still traced.
    changes = [CHANGES[seed], *draw.sample(CHANGES, 3)]
    steps = sorted(draw.sample(range(6, 45, 3), 4))  # each the last of a rollout
    make = partial(changing, MAKERS[seed % 3], dict(zip(steps, changes, strict=True)))
    assert compare(make)[1] >= 4


@pytest.mark.parametrize(
    "change", [transpose_a_moment, swap_the_moments, list_a_weight_twice, forget_the_moments]
)
def test_adam_s_tensors_may_change_after_they_have_been_examined(change, compare):
    said, replays = compare(partial(changing, partial(off, "DQN"), {10: change}))
    assert said == [] and replays > 20


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        ("stepper", override_compute_loss, "Trainer.compute_loss is overridden"),
        ("DQN", add_post_loss, "an op at 'post_loss'"),
        ("DQN", keep_gradients, "gradients are left"),
        ("DQN", hook_a_gradient, "a hook on the gradient of loss."),
    ],
)
def test_the_fast_update_stands_aside_and_says_why(kind, change, reason, compare):
    [said], replays = compare(partial(changing, partial(off, kind), {10: change}))
    assert reason in said and replays >= 8


def test_a_compiled_loss_is_left_to_the_compiler(compare):
    def make():
        trainer = own_loss(lambda loss, batch: 1.0)
        trainer.loss_module = torch.compile(trainer.loss_module, backend="eager", fullgraph=True)
        return trainer

    [said], replays = compare(make)
    assert "torch.compile" in said and not replays


def test_rows_that_move_to_shared_memory_are_still_stored_and_sampled(compare):
    assert compare(partial(changing, partial(off, "DQN"), {9: share_rows}))[0] == []
    assert sorted(compare.trainers[1].buffer[:][watch.ROW].tolist()) == list(range(102))


@pytest.mark.parametrize("frames_per_update", [2, 60])
def test_a_collector_that_is_given_another_policy_is_sent_the_weights(frames_per_update):
    def make(actor, **settings):
        return VectorCollector(gyms.vector(), actor, **settings)

    trainer = off_policy.make_trainer("plain", collector=make, frames=72)
    collector, actor, gaps = trainer.collector, trainer.collector.policy, []

    def change():
        actor.module[0].bias.data += torch.tensor([0, 100])
        if trainer.collected_frames == 12:
            collector.policy = copy.deepcopy(actor)

    def compare_values(rollout):
        gaps.append(actor(rollout.select("observation"))["action_value"] - rollout["action_value"])

    collector.post_collect_hook = compare_values
    trainer.register_op("post_steps", change)
    trainer.register_op("post_steps", UpdateWeights(collector, 1, lambda: actor))
    off_policy.add(trainer, ThrottledOptimizerHook(train_freq=frames_per_update)).train()
    assert len(gaps) == 12 and torch.stack(gaps).abs().max() < 1e-3
