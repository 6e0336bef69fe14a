"""Reported faults in optimizers, gradient clipping and learning-rate schedules."""

import warnings
from copy import deepcopy

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import modules, objectives, trainers
from torchrl.trainers import OptimizationStepper

from tests import off_policy, tiny
from tests.checks.faults import batched
from tests.checks.faults.parts import (
    BATCH,
    ROWS,
    Slide,
    categorical,
    chooser,
    common,
    gae_for,
    on_policy,
    plain,
    plain_ppo,
    td3,
    vector_ppo,
    wrap,
)
from tests.checks.faults.reports import GITHUB, RLLIB, SB3, TIANSHOU, any_of, fault, near
from torchrl_ext import EpochValueHook


@fault(
    f"{SB3}/issues/735",
    r"(learning.rate|\blr\b).*(overwrit|overrid|schedul|ignored|reset|no effect)|schedul.*overwr",
)
def scheduler_overwrites_learning_rate(mistake):
    """The user lowers the optimizer's learning rate by hand, and the schedule puts it back."""
    trainer = plain_ppo(tiny.Walk(2))
    schedule = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda rollout: 0.95**rollout)

    def fine_tune():
        if trainer.collected_frames == 2 * ROWS:
            if mistake:
                trainer.optimizer.param_groups[0]["lr"] /= 10
            else:
                schedule.base_lrs[0] /= 10

    trainer.register_op("post_steps", fine_tune)
    trainer.register_op("post_steps", lambda: schedule.step())
    return trainer


class ClippingStepper(trainers.OptimizationStepper):
    def __init__(self, late):
        self.late = late

    def step(self, trainer, sub_batch):
        losses, weights = trainer.compute_loss(sub_batch), list(trainer.loss_module.parameters())
        trainer.optimizer.zero_grad()
        sum(value for key, value in losses.items() if key.startswith("loss")).backward()
        if not self.late:
            nn.utils.clip_grad_norm_(weights, trainer.clip_norm)
        trainer.optimizer.step()
        if self.late:
            nn.utils.clip_grad_norm_(weights, trainer.clip_norm)
        return losses.detach()


@fault(f"{RLLIB}/pull/25656", r"clip_norm|grad.*clip|clip.*grad")
def gradients_clipped_after_step(mistake):
    """The user's stepper clipped the gradients after the optimizer had used them."""
    loss, stepper = batched.ppo_loss(), ClippingStepper(late=mistake)
    collector = batched.collect(batched.Slide(), loss.actor_network)
    return batched.plain_ppo(loss, collector, optimization_stepper=stepper, clip_norm=0.25)


@fault(f"{RLLIB}/issues/6096", r"schedul|learning.rate|\blr\b")
def schedule_on_unused_optimizer(mistake):
    """The user's learning-rate schedule drove an optimizer other than the one that trains."""
    trainer = off_policy.add(batched.ppo(), EpochValueHook())
    own = torch.optim.Adam(trainer.loss_module.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(own if mistake else trainer.optimizer, 1, 0.1, 6)
    trainer.register_op("post_steps", schedule.step)
    return trainer


@fault(f"{TIANSHOU}/issues/395", r"duplicate|twice|more than once")
def shared_layer_steps_twice(mistake):
    """The optimizer gets the actor's and the critic's parameters, and their shared layer twice."""
    trunk = nn.Sequential(nn.Linear(3, 8), nn.Tanh())
    body = TensorDictModule(nn.Sequential(trunk, nn.Linear(8, 2)), ["observation"], ["logits"])
    actor, critic = categorical(body), modules.ValueOperator(nn.Sequential(trunk, nn.Linear(8, 1)))
    loss = objectives.ClipPPOLoss(actor, critic, normalize_advantage=True)
    both = [*actor.parameters(), *critic.parameters()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimizer = torch.optim.Adam(both if mistake else list(dict.fromkeys(both)), lr=0.01)
    parts = common(wrap(), actor, loss) | {"optimizer": optimizer}
    return plain(parts, tiny.make_buffer(ROWS, BATCH), gae_for(loss), updates=4)


@fault(
    f"{RLLIB}/issues/4672",
    r"momentum|policy.delay|zero (loss|gradient).*(still|mov|chang|Adam)|(mov|chang).*zero grad",
)
def actor_delayed_by_a_zero_loss(mistake):
    """TD3 skips an actor update by zeroing its loss, and Adam's momentum moves it all the same."""
    return td3(objectives.TD3Loss, (lambda loss: 0 * loss) if mistake else torch.detach)


@fault(
    f"{RLLIB}/pull/62345",
    r"(learning.rate|\blr\b).*(overwrit|overrid|restor|revert|load_state_dict|checkpoint|put back)",
)
def restore_discards_new_learning_rate(mistake):
    """A tuner sets a new learning rate, and then restores an optimizer state with the old one."""
    trainer, saved = plain_ppo(tiny.Walk(2)), []
    parts = trainer.loss_module, trainer.optimizer

    def perturb():
        trainer.optimizer.param_groups[0]["lr"] = 0.003

    def restore():
        for part, state in zip(parts, saved, strict=True):
            part.load_state_dict(state)

    def tune():
        if trainer.collected_frames == 2 * ROWS:
            saved.extend(deepcopy(part.state_dict()) for part in parts)
        if trainer.collected_frames == 3 * ROWS:
            for step in (perturb, restore) if mistake else (restore, perturb):
                step()

    trainer.register_op("post_steps", tune)
    return trainer


class Encoders(nn.Module):
    """Has an encoder for each part of the observation."""

    def __init__(self, container):
        super().__init__()
        self.parts, self.head = container([nn.Linear(1, 4) for _ in range(3)]), nn.Linear(12, 2)

    def forward(self, observation):
        features = observation.split(1, -1)
        codes = [part(feature) for part, feature in zip(self.parts, features, strict=True)]
        return self.head(torch.cat(codes, -1).tanh())


@fault(
    f"{RLLIB}/pull/24063",
    r"ModuleList|unregistered|not registered|(not in|missing from|outside|in no) (the |any )?optim",
)
def encoders_in_a_plain_list(mistake):
    """The encoders sit in a Python list, so parameters() misses them and they are never trained."""
    return vector_ppo([Slide] * 3, chooser(Encoders(list if mistake else nn.ModuleList)))


@fault(
    f"{GITHUB}/pytorch/torchtitan/pull/3575",
    any_of(
        near(r"zero_grad|zeroed|cleared", r"accumulat|micro.?batch|between (the )?backward"),
        near(
            r"gradients?",
            r"(only|just) (from |of )?the (last|final) (micro|backward|chunk|part|half)",
        ),
        near(
            r"gradients?|backward",
            r"(discarded|thrown away|dropped|lost|cleared|zeroed) (before|without)"
            r"|never reach\w* (a|the) "
            r"(step|optim)",
        ),
        near(
            r"(zero|clear|wipe|reset)\w* (the |its )?gradients", r"accumulat|micro.?batch|between"
        ),
    ),
)
def accumulated_gradients_are_cleared(mistake):
    """The stepper zeroes the gradients before each micro-batch, so only the last one counts."""

    class Stepper(OptimizationStepper):
        def step(self, trainer, sub_batch):
            reports = []
            for part in sub_batch.chunk(2):
                if mistake or not reports:
                    trainer.optimizer.zero_grad()
                losses = trainer.compute_loss(part)
                losses = losses.select("loss_objective", "loss_entropy", "loss_critic")
                (sum(losses.values()) / 2).backward()
                reports.append(losses.detach())
            trainer.optimizer.step()
            return (reports[0] + reports[1]) / 2

    return on_policy(wrap(), tiny.ppo_loss(), optimization_stepper=Stepper())
