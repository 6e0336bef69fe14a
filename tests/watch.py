"""Run a trainer, and record what its loss was really given."""

import copy
from dataclasses import dataclass, field

import torch
from tensordict import TensorDictBase
from torch import nn

from tests import oracles
from tests.tiny import GAMMA, LMBDA

ROW = ("next", "row")


def in_order(data):
    """The real transitions of any batch, flat and sorted by their numbers."""
    data = data.reshape(-1)
    if ("collector", "mask") in data:
        data = data[data["collector", "mask"]]
    return data[data[ROW].argsort(stable=True)]


@dataclass
class Epoch:
    rollout: TensorDictBase  # as collected
    critic: nn.Module  # as it was when the epoch began
    first: "Epoch" = None  # the rollout's first epoch
    minibatches: list = field(default_factory=list)

    @property
    def seen(self):
        return in_order(torch.cat([batch.reshape(-1) for batch in self.minibatches]))

    def ordered(self, entry):
        """Put a tensor of the rollout's shape in the order of ``seen``."""
        return in_order(self.rollout.copy().set("entry", entry))["entry"]

    def gae(self, gamma=GAMMA, lmbda=LMBDA, **kwargs):
        return self.ordered(oracles.rollout_gae(self.critic, self.rollout, gamma, lmbda, **kwargs))


def train(trainer):
    """Train, and return a record of each epoch."""
    critic = trainer.loss_module.critic_network
    epochs, current = [], {}

    def on_rollout(batch):
        current.update(rollout=batch.clone(), first=None)

    def on_epoch(batch):
        epoch = Epoch(current["rollout"], copy.deepcopy(critic).eval())
        epoch.first = current["first"] = current["first"] or epoch
        epochs.append(epoch)

    trainer.register_op("pre_steps_log", on_rollout)
    trainer.register_op("pre_epoch_log", on_epoch)
    trainer.loss_module.register_forward_pre_hook(
        lambda _, args: epochs[-1].minibatches.append(args[0].detach().clone())
    )
    trainer.train()
    assert len(epochs) >= trainer.num_epochs
    return epochs


def weights(trainer):
    return torch.cat([param.detach().flatten() for param in trainer.loss_module.parameters()])
