"""A critic with a memory of its own gives the same values in a slice as in its trajectory."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import InitTracker
from torchrl.envs.transforms import NextStateReconstructor
from torchrl.modules import TransformerModule, set_recurrent_mode
from torchrl.objectives import ClipPPOLoss

from tests import tiny, watch
from tests.off_policy import add
from tests.oracles import close
from torchrl_ext import (
    EpochValueHook,
    FastGAE,
    InLossValueHook,
    RolloutValueHook,
    TrajectorySampler,
)

pytestmark = pytest.mark.slow


def values_by_hand(critic, rollout):
    """Run torch's own RNN on each environment's steps, from zeros wherever an episode starts."""
    [rnn] = [module for module in critic.modules() if isinstance(module, nn.RNNBase)]
    values = []
    for steps in rollout.reshape(-1, rollout.shape[-1]):
        state = None
        for step in steps:
            features, state = rnn(step["observation"][None], None if step["is_init"] else state)
            values.append(critic[1].module(features[0]))
    return torch.stack(values).reshape(*rollout.shape, 1)


def from_env(env, critic):
    return tiny.from_env_trainer(env, critic=critic, sub_traj_len=2)


def with_a_buffer(env, critic):
    buffer = tiny.make_buffer(sampler=TrajectorySampler(slice_len=2))
    return tiny.ppo_trainer(ClipPPOLoss(tiny.make_actor(), critic), env=env, replay_buffer=buffer)


@pytest.mark.parametrize(
    ("kind", "envs", "make", "hook"),
    [
        ("gru", 4, from_env, EpochValueHook),
        ("lstm", 0, with_a_buffer, RolloutValueHook),
        ("lstm", 4, from_env, InLossValueHook),
    ],
)
@torch.no_grad()
def test_a_slice_starts_from_the_state_that_the_critic_had_there(kind, envs, make, hook):
    env = tiny.Walk(envs).append_transform(InitTracker())
    with torch.enable_grad():
        epochs = watch.train(add(make(env, tiny.recurrent_critic(kind)), hook()))
    for epoch in (epochs[0], epochs[-1].first):
        expected = epoch.ordered(values_by_hand(epoch.critic, epoch.rollout))
        with set_recurrent_mode(True):
            seen = torch.cat([epoch.critic(minibatch.clone()) for minibatch in epoch.minibatches])
        close(watch.in_order(seen)["state_value"], expected, 1e-5)


def test_a_transformer_needs_no_position_after_a_termination():
    keys = {"in_key": "observation", "out_key": "features"}
    memory = TransformerModule(1, 4, num_heads=1, max_seq_len=3, **keys)
    head = TensorDictModule(nn.Linear(4, 1), ["features"], ["state_value"])
    rollout = tiny.make_rollout([1, 2, 3, 7, 8], [2, 3, 4, 8, 9], terminated=[2], truncated=[4])
    rollout["is_init"] = torch.tensor([True, False, False, True, False])[:, None]
    critic = TensorDictSequential(memory, head)
    FastGAE(gamma=0.5, lmbda=1, value_network=critic)(rollout)
    second = tiny.make_rollout([7, 8, 9], [0, 0, 0]).set("is_init", rollout["is_init"][:3])
    with set_recurrent_mode(True):
        last = critic(second)["state_value"][-1].item()
    close(rollout["value_target"].flatten(), [1.75, 1.5, 1, 1.5 + last / 4, 1 + last / 2], 1e-5)


def test_next_observations_that_are_rebuilt_with_gaps_are_refused_at_once(hook):
    settings = {"compact_obs": True, "postproc": NextStateReconstructor(["observation"])}
    with pytest.raises(ValueError, match=r"NextStateReconstructor.*compact_obs=False"):
        hook().register(tiny.ppo_trainer(collector_kwargs=settings))
