"""check_loss passes a hand-written loss that equals TorchRL's, and names what differs otherwise."""

import copy
import inspect
import random
import types

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl import modules, objectives
from torchrl.data import Bounded

from benchmarks.programs_to_mutate import dqn, ppo, references, sac
from torchrl_ext import check_loss

PROGRAMS = {"ppo": ppo, "dqn": dqn, "sac": sac}


def case(name, old="", new=""):
    """A program's loss with ``old`` replaced by ``new``, TorchRL's loss, and 16 transitions."""
    source, program = inspect.getsource(PROGRAMS[name]), types.ModuleType(name)
    assert old in source
    exec(source.replace(old, new), vars(program))
    program.ROLLOUT = 16
    loss, reference, batch = getattr(references, name)(program)
    for flag in ("done", "terminated", "truncated"):
        batch["next", flag].zero_()
    return loss, reference, batch


@torch.no_grad()
def drift(params, size=0.02):
    for param in params:
        param.add_(size * torch.randn_like(param))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_hand_written_loss_equals_the_stock_one(name):
    report = check_loss(*case(name))
    assert report and report.ok and report.networks == report.inputs == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "networks"),
    [
        (
            "ppo",
            "torch.minimum(ratio * advantage, clipped * advantage)",
            "ratio * advantage",
            "actor",
        ),
        ("ppo", "1 - CLIP, 1 + CLIP", "0, 1 + CLIP", "actor"),
        ("ppo", "-ENTROPY_COEFF", "ENTROPY_COEFF", "actor"),
        ("ppo", "CRITIC_COEFF * (", "(", "critic"),
        ("dqn", "self.target_network(", "self.network(", "network"),
        ("dqn", "best = self.network", "best = self.target_network", "network"),
        ("dqn", ' * ~batch["next", "terminated"]', "", "network"),
        ("dqn", "torch.no_grad()", "torch.enable_grad()", "network target_network"),
        ("sac", "next_value = torch.minimum", "next_value = torch.maximum", "critics"),
        ("sac", "in self.target_critics", "in self.critics", "critics"),
        ("sac", "param.detach()", "param", "critics"),
        ("sac", "dist.rsample()", "dist.rsample().detach()", "actor"),
        ("sac", "+ TARGET_ENTROPY", "- TARGET_ENTROPY", "log_alpha"),
    ],
)
def test_a_fault_is_found_in_its_network_on_a_fresh_batch_without_ends(name, old, new, networks):
    report = check_loss(*case(name, old, new))
    assert not report and not report.ok
    assert report.networks == networks.split()


def test_the_report_says_which_loss_reads_which_flag():
    report = check_loss(*case("dqn", '"terminated"', '"done"'))
    assert "next.reward" not in report.inputs
    assert "next.done (only in the loss)" in repr(report)
    assert "next.terminated (only in the reference)" in repr(report)


def test_a_wrong_coefficient_is_reported_as_a_factor():
    report = check_loss(*case("ppo", "CRITIC_COEFF * (", "("))
    assert "2 times the reference's gradient, at cosine 1.0000" in repr(report)
    assert sorted(report.inputs) == ["observation", "value_target"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_targets_that_already_lag_are_paired(name):
    loss, reference, batch = case(name)
    for module in (loss, reference):
        drift(param for key, param in module.named_parameters() if key.startswith("target"))
    assert check_loss(loss, reference, batch)


@pytest.mark.slow
def test_twin_critics_with_zero_biases_and_layer_norms_are_paired():
    old = "nn.Linear(4, 32), nn.Linear(32, 1)"
    new = f"{old}; self.hidden.bias.data.zero_(); self.head.bias.data.zero_()"
    loss, reference, batch = case(
        "sac", old, new + "; self.hidden = nn.Sequential(nn.LayerNorm(4), self.hidden)"
    )
    drift(loss.target_critics.parameters())
    assert check_loss(loss, reference, batch)
    reference.loss_function = "l1"
    assert check_loss(loss, reference, batch).networks == ["critics"]
    reference.loss_function = "l2"
    reference.target_entropy.add_(1)
    assert check_loss(loss, reference, batch).networks == ["critics or log_alpha"]


SQUASHED = """loc, scale = self.actor.module[0].module(observation)
        normal = torch.distributions.Normal(loc, scale)
        action = torch.tanh(sample := normal.rsample())
        return 2 * action, normal.log_prob(sample) - torch.log(2 * (1 - action**2) + 1e-6)
        dist = self.actor"""


@pytest.mark.slow
def test_the_shake_does_not_count_where_it_saturates_a_tanh():
    loss, reference, batch = case("sac", "dist = self.actor", SQUASHED)
    for key in ("observation", ("next", "observation")):
        batch[key][:, 2] = torch.linspace(-6, 6, 16)
    assert check_loss(loss, reference, batch)
    loss.actor.module[0].module.loc.bias.data.fill_(8)
    assert check_loss(loss, reference, batch)
    loss.actor.module[0].module.loc.bias.data.fill_(80)
    assert "a tanh saturates" in repr(check_loss(loss, reference, batch))


@pytest.mark.slow
def test_frozen_critics_stay_equal_though_a_layer_has_the_shape_of_the_actor_s():
    loss, _, batch = case("sac")
    critics = [modules.ValueOperator(critic, ["observation", "action"]) for critic in loss.critics]
    loss.critics.requires_grad_(False)
    reference = objectives.SACLoss(loss.actor, critics, target_entropy=-1)
    assert check_loss(lambda batch: loss(batch)["loss_actor"], reference.actor_loss, batch)


def test_a_network_is_named_within_what_holds_them_all():
    agent, reference, batch = case("ppo", "CRITIC_COEFF * (", "(")
    assert check_loss(lambda batch: agent(batch), reference, batch).networks == ["agent.critic"]
    assert check_loss(agent.forward, reference, batch).networks == ["critic"]


def td3_case():
    torch.manual_seed(0)
    actor = modules.Actor(nn.Sequential(nn.Linear(3, 1), nn.Tanh()))
    critics = [sac.Critic(), sac.Critic()]
    operators = [modules.ValueOperator(critic, ["observation", "action"]) for critic in critics]
    reference = objectives.TD3Loss(actor, operators, action_spec=Bounded(-1, 1, (1,)))
    slow_actor, slow_critics = copy.deepcopy((actor.module, critics))
    drift(nn.ModuleList([slow_actor, *slow_critics]).parameters())

    def critic_loss(batch):
        after = batch["next"]
        with torch.no_grad():
            noise = (0.2 * torch.randn_like(batch["action"])).clamp(-0.5, 0.5)
            action = (slow_actor(after["observation"]) + noise).clamp(-1, 1)
            value = torch.minimum(*(q(after["observation"], action) for q in slow_critics))
            target = after["reward"] + 0.99 * ~after["terminated"] * value
        values = [q(batch["observation"], batch["action"]) for q in critics]
        return sum(nn.functional.smooth_l1_loss(value, target) for value in values)

    def actor_loss(batch):
        action = actor.module(batch["observation"])
        return -sac.frozen(critics[0], batch["observation"], action).mean()

    return actor_loss, critic_loss, reference, case("sac")[2]


@pytest.mark.slow
def test_plain_functions_equal_td3_and_its_parts():
    actor_loss, critic_loss, reference, batch = td3_case()

    def both(batch):
        return {"loss_pi": actor_loss(batch), "loss_q": critic_loss(batch), "q": critic_loss(batch)}

    assert check_loss(both, reference, batch)
    assert check_loss(actor_loss, reference.actor_loss, batch)
    assert check_loss(critic_loss, reference.value_loss, batch)
    assert "the loss gives it no gradient" in repr(check_loss(critic_loss, reference, batch))


def test_a_function_of_global_networks_is_paired():
    loss, reference, batch = case("dqn")
    drift(loss.target_network.parameters())
    script = {"own": loss}
    exec("def function(batch): return own(batch)['loss']", script)
    assert check_loss(script["function"], reference, batch)


@pytest.mark.slow
def test_renamed_flags_and_more_batch_dimensions():
    loss, reference, batch = case("dqn", '~batch["next", "terminated"]', '~batch["next", "over"]')
    reference.set_keys(terminated="over")
    batch = batch.rename_key_(("next", "terminated"), ("next", "over")).reshape(2, 8)
    assert check_loss(loss, reference, batch)
    never_over = torch.zeros(2, 8, 1, dtype=torch.bool)
    report = check_loss(
        lambda batch: loss(batch.set(("next", "over"), never_over)), reference, batch
    )
    assert "next.over (only in the reference)" in repr(report)


def test_a_gradient_that_is_not_finite_never_agrees():
    loss, reference, batch = case("dqn")
    batch["next", "reward"][3] = torch.nan
    assert "not finite" in repr(check_loss(loss, reference, batch))


def test_losses_without_a_common_network_are_refused():
    loss, _, batch = case("ppo")
    other = copy.deepcopy(loss)
    drift(param for param in other.parameters() if param.any())  # the zero biases stay equal
    with pytest.raises(ValueError, match="no network in common"):
        check_loss(loss, other, batch)


def test_a_critic_that_sac_has_reinitialised_is_refused():
    loss, _, batch = case("sac")
    critic = modules.ValueOperator(loss.critics[0], ["observation", "action"])
    with pytest.raises(ValueError, match=r"only the loss trains critics.*a list of your critics"):
        check_loss(loss, objectives.SACLoss(loss.actor, critic, target_entropy=-1), batch)


def test_bad_input_is_refused():
    loss, reference, batch = case("dqn")
    with pytest.raises(TypeError, match="not their results"):
        check_loss(loss(batch)["loss"], reference, batch)
    with pytest.raises(TypeError, match="keys that start with 'loss'"):
        check_loss(lambda batch: {"td": loss(batch)["loss"]}, reference, batch)
    with pytest.raises(ValueError, match="at least 4 transitions"):
        check_loss(loss, reference, batch[:0])
    with pytest.raises(ValueError, match="rtol"):
        check_loss(loss, reference, batch, rtol=2)
    with pytest.raises(ValueError, match="lazy"):
        check_loss(nn.LazyLinear(1), reference, batch)
    with pytest.raises(ValueError, match="every gradient of both losses is zero"):
        check_loss(*[lambda batch: 0 * loss(batch)["loss"]] * 2, batch)


def state_of(loss, reference, batch):
    keys = list(reference.state_dict())
    tensors = [*batch.values(True, True), torch.get_rng_state()]
    for module in (loss, reference):
        tensors += [*module.parameters(), *module.buffers()]
        tensors += [param.grad for param in module.parameters() if param.grad is not None]
    others = random.getstate(), np.random.get_state()[1].tolist(), loss.calls
    return [tensor.tolist() for tensor in tensors], keys, others


@pytest.mark.slow
@pytest.mark.parametrize("fails_at", [None, 3])
def test_everything_is_left_as_it_was(fails_at):
    loss, _, batch = case("sac")
    critics = [modules.ValueOperator(critic, ["observation", "action"]) for critic in loss.critics]
    reference = objectives.SACLoss(loss.actor, critics, target_entropy=-1)
    drift(loss.target_critics.parameters())
    loss(batch)["loss_actor"].backward()
    loss.calls, tries = 0, iter(range(1000))

    def count(loss, args):
        loss.calls += 1 + random.random() + np.random.rand()
        args[0]["next", "reward"].mul_(2)
        if next(tries) == fails_at:
            raise KeyError

    loss.register_forward_pre_hook(count)
    before = state_of(loss, reference, batch)
    with pytest.raises(KeyError) if fails_at else torch.no_grad():
        assert not check_loss(loss, reference, batch)
    assert state_of(loss, reference, batch) == before


def test_a_rejection_sampler_ends():
    layer, batch = nn.Linear(1, 1), TensorDict(observation=torch.ones(4, 1), batch_size=[4])

    def loss(batch):
        for _ in range(1000):
            if (noise := torch.rand(())) > 0.9:
                return noise * layer(batch["observation"])
        raise TimeoutError

    assert check_loss(loss, loss, batch)
