"""A tiny instance of every stock trainer."""

from functools import partial

import torch
from hydra.utils import instantiate
from tensordict import TensorDict
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import SliceSampler
from torchrl.envs import InitTracker
from torchrl.modules import MLP, FlowMatchingPolicy, OneStepPolicy, TdMpc2Planner, ValueOperator
from torchrl.objectives import A2CLoss, ClipPPOLoss, FQLLoss, ReinforceLoss, TdMpc2Loss
from torchrl.objectives.llm import GRPOLoss
from torchrl.trainers import algorithms
from torchrl.trainers.algorithms.configs import modules as configs

from tests import tiny
from tests.off_policy import STOCK, Soft, Steer, make_buffer, make_loss, make_trainer

OFFLINE_STEPS = 8


def in_this_process(policy, **settings):
    return Collector(tiny.Walk(3), policy, **settings)


def on_policy(name="PPOTrainer", cls=ClipPPOLoss, collector=in_this_process, **kwargs):
    loss, buffer = cls(tiny.make_actor(), tiny.make_critic()), tiny.make_buffer()
    owned = {"replay_buffer": buffer} if kwargs.pop("owned", False) else {}
    if collector.__name__ == "in_two_processes":
        kwargs["weight_update_map"] = {"policy": "loss_module.actor_network"}
    return getattr(algorithms, name)(
        collector=collector(loss.actor_network, frames_per_batch=tiny.ROWS, **owned),
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        total_frames=2 * tiny.ROWS,
        frame_skip=1,
        replay_buffer=buffer,
        optim_steps_per_batch=None,
        progress_bar=False,
        **kwargs,
    )


def offline_first(cls, loss, online=True, offline_steps=OFFLINE_STEPS, **kwargs):
    buffer, updater = make_buffer(), Soft(loss)
    buffer.extend(Steer(3).rollout(8, break_when_any_done=False).reshape(-1))
    trainer = cls(
        collector=Collector(Steer(3), loss.actor_network, frames_per_batch=6) if online else None,
        total_frames=24 * online,
        offline_steps=offline_steps,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=0.02),
        replay_buffer=buffer,
        target_net_updater=updater,
        progress_bar=False,
        **kwargs,
    )
    trainer.updater = updater
    return trainer


def offline_to_online(**kwargs):
    cls = algorithms.OfflineToOnlineTrainer
    return offline_first(cls, make_loss("SAC")[0], enable_logging=False, **kwargs)


class Joined(nn.Linear):
    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


def fql():
    critic = ValueOperator(MLP(4, 1, num_cells=[4]), in_keys=["observation", "action"])
    loss = FQLLoss(FlowMatchingPolicy(Joined(5, 1), 1, 2), OneStepPolicy(Joined(4, 1), 1), critic)
    return offline_first(algorithms.FQLTrainer, loss)


def td_mpc2():
    sizes = {"latent_dim": 8, "action_dim": 1, "mlp_dim": 4}
    parts = (
        instantiate(configs.TdMpc2WorldModelConfig(observation_dim=3, encoder_dim=4, **sizes)),
        instantiate(configs.TdMpc2PolicyPriorConfig(**sizes)),
        instantiate(configs.TdMpc2QEnsembleConfig(num_q=2, **sizes)),
    )
    search = {"num_samples": 4, "num_elites": 2, "num_pi_trajs": 1, "iterations": 1}
    planner = TdMpc2Planner(*parts, horizon=1, **search)
    env = (
        Steer(0).append_transform(InitTracker()).append_transform(planner.make_tensordict_primer())
    )
    sampler = SliceSampler(slice_len=1, end_key=("next", "done"), output_layout="batch_time")
    model = [*parts[0].parameters(), *parts[2].parameters()]
    return algorithms.TdMpc2Trainer(
        collector=Collector(env, planner, frames_per_batch=6),
        total_frames=12,
        loss_module=TdMpc2Loss(*parts, horizon=1),
        planner=planner,
        optimizer_model=torch.optim.Adam(param for param in model if param.requires_grad),
        optimizer_actor=torch.optim.Adam(parts[1].parameters()),
        replay_buffer=make_buffer(sampler=sampler),
        progress_bar=False,
    )


class WithoutTokens(GRPOLoss):
    """Needs no language model."""

    def forward(self, batch):
        logits = self.actor_network(batch.copy())["logits"]
        return TensorDict(loss_objective=logits.square().mean())


def grpo():
    loss = WithoutTokens(tiny.make_actor())
    return algorithms.GRPOTrainer(
        collector=Collector(tiny.Walk(3), loss.actor_network, frames_per_batch=6),
        total_frames=12,
        optim_steps_per_batch=1,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        progress_bar=False,
    )


STOCK_TRAINERS = {
    "PPOTrainer": on_policy,
    "A2CTrainer": partial(on_policy, "A2CTrainer", A2CLoss),
    "ReinforceTrainer": partial(on_policy, "ReinforceTrainer", ReinforceLoss),
    "OnPolicyTrainer": partial(on_policy, "OnPolicyTrainer"),
    **{f"{kind}Trainer": partial(make_trainer, kind) for kind in STOCK},
    "OfflineToOnlineTrainer": offline_to_online,
    "FQLTrainer": fql,
    "TdMpc2Trainer": td_mpc2,
    "GRPOTrainer": grpo,
}
