"""The critic pass, seen through FastGAE."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import set_recurrent_mode

from tests import oracles
from tests.oracles import close
from tests.tiny import GAMMA, LMBDA, make_critic, random_rollout, recurrent_critic
from torchrl_ext import FastGAE


def run(critic, rollout, **kwargs):
    data = FastGAE(gamma=GAMMA, lmbda=LMBDA, value_network=critic, **kwargs)(rollout.copy())
    return torch.stack([data["state_value"], data["next", "state_value"]])


def two_passes(critic, rollout):
    return torch.stack(oracles.values(critic, rollout))


def call_sizes(critic):
    sizes = []
    critic.register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    return sizes


@pytest.mark.parametrize("time_dim", [0, 1])
def test_one_call_covers_each_observation_and_each_trajectory_end_once(time_dim):
    critic, rollout = make_critic(), random_rollout(4, 30)
    sizes = call_sizes(critic)
    run(critic, rollout.transpose(time_dim, 1), time_dim=time_dim)
    assert sizes == [4 * 30 + 4 + rollout["next", "done"][:, :-1].sum()]


def test_a_large_rollout_goes_through_in_chunks():
    critic, rollout = make_critic(), random_rollout(10, 1000)
    expected, sizes = two_passes(critic, rollout), call_sizes(critic)
    close(run(critic, rollout), expected)
    assert len(sizes) == 3 and max(sizes) <= 4096


def test_a_value_is_reused_only_if_every_input_is_equal():
    rollout = random_rollout(3, 20, p_done=0)
    goals = torch.randn(3, 21, 2, 2)
    rollout["task", "goal"], rollout["next", "task", "goal"] = goals[:, :-1], goals[:, 1:].clone()
    rollout["next", "task", "goal"][1, 7, 1, 0] += 1
    rollout["next", "observation"][2, 3, 2] += 1
    critic = TensorDictModule(
        lambda obs, goal: obs.sum(-1, keepdim=True) + goal.sum((-1, -2))[..., None],
        ["observation", ("task", "goal")],
        ["state_value"],
    )
    expected, sizes = two_passes(critic, rollout), call_sizes(critic)
    close(run(critic, rollout), expected)
    assert sizes == [60 + 3 + 2]


def test_text_observations():
    rollout = random_rollout(3, p_done=0)
    rollout["text"], rollout["next", "text"] = ["a", "bb", "ccc"], ["bb", "dddd", "eeeee"]
    critic = TensorDictModule(
        lambda texts: torch.tensor([[float(len(text))] for text in texts]),
        ["text"],
        ["state_value"],
    )
    close(run(critic, rollout), [1, 2, 3, 2, 4, 5])


def test_batch_norm_and_dropout_run_in_evaluation_mode_and_stay_as_they_were():
    critic, rollout = make_critic(nn.BatchNorm1d(8), nn.Dropout(0.5)), random_rollout(4, 8)
    critic.module(torch.randn(50, 3) + 3)
    critic.module[0].eval().requires_grad_(False)
    before = copy.deepcopy(critic)
    close(run(critic, rollout, num_chunks=3), two_passes(copy.deepcopy(critic).eval(), rollout))
    torch.testing.assert_close(critic.state_dict(), before.state_dict())
    assert [m.training for m in critic.modules()] == [m.training for m in before.modules()]
    assert not critic.module[0].weight.requires_grad


def test_batch_norm_without_running_statistics_is_refused():
    critic = make_critic(nn.BatchNorm1d(8, track_running_stats=False))
    with pytest.raises(ValueError, match="track_running_stats=True"):
        run(critic, random_rollout(4, 8))
    assert critic.training


@pytest.mark.parametrize("num_chunks", [1, 3])
def test_a_critic_that_works_in_place_cannot_change_the_rollout(num_chunks):
    network = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 1))
    rollout = random_rollout(20)
    before = rollout.clone()
    run(TensorDictModule(network, ["observation"], ["state_value"]), rollout, num_chunks=num_chunks)
    assert (rollout == before).all()


def test_a_bare_torch_rnn_keeps_the_rollout_s_shape():
    rnn = nn.GRU(3, 1, batch_first=True)
    critic, rollout = (
        TensorDictModule(rnn, ["observation"], ["state_value", "_"]),
        random_rollout(4, 8),
    )
    expected = [rnn(side["observation"])[0] for side in (rollout, rollout["next"])]
    close(run(critic, rollout), torch.stack(expected))


def with_memory(critic, *batch):
    """A rollout that starts in mid-episode. Only the states at trajectory starts are right."""
    rollout = random_rollout(*batch)
    is_init = rollout["next", "done"].roll(1, 1)
    is_init[:, 0] = False
    rollout["is_init"], rollout["next", "is_init"] = is_init, torch.zeros_like(is_init)
    for key in critic[0].in_keys[1:-1]:
        rollout[key] = torch.randn(*batch, 1, 5) * ~is_init[..., None]
        rollout["next", key] = torch.randn(*batch, 1, 5)
    return rollout


@pytest.mark.parametrize("kind", ["gru", "lstm"])
class TestRecurrent:
    @pytest.mark.parametrize("settings", [{}, {"num_chunks": 7}, {"differentiable": True}], ids=str)
    def test_equals_stepping_the_rnn_by_hand(self, kind, settings):
        critic = recurrent_critic(kind)
        rollout = with_memory(critic, 3, 25)
        before = rollout.clone()
        with set_recurrent_mode(False):
            result = run(critic, rollout, **settings)
        close(result, torch.stack(oracles.recurrent_values(critic, rollout)))
        assert (rollout == before).all()

    def test_time_first_and_flat_layouts(self, kind):
        critic = recurrent_critic(kind)
        rollout = with_memory(critic, 3, 25)
        expected = torch.stack(oracles.recurrent_values(critic, rollout))
        close(run(critic, rollout.transpose(0, 1), time_dim=0).transpose(1, 2), expected)
        close(run(critic, rollout.reshape(-1)), expected)

    def test_without_stored_states_memory_starts_at_zero(self, kind):
        critic = recurrent_critic(kind)
        rollout = with_memory(critic, 3, 25).exclude(*critic[0].in_keys[1:-1])
        close(run(critic, rollout), torch.stack(oracles.recurrent_values(critic, rollout)))

    def test_needs_is_init(self, kind):
        with pytest.raises(KeyError, match="InitTracker"):
            run(recurrent_critic(kind), random_rollout(3, 5))

    def test_bidirectional_is_refused(self, kind):
        critic = recurrent_critic(kind, bidirectional=True)
        with pytest.raises(ValueError, match="bidirectional=False"):
            run(critic, with_memory(critic, 3, 5))
