"""Every public name, in each usual placement, against the same program on the CPU."""

import functools
import warnings

import numpy as np
import pytest
import torch
from torchrl.checkpoint import Checkpoint
from torchrl.data import PrioritizedSampler, RandomSampler
from torchrl.envs.transforms import MultiStepTransform
from torchrl.objectives import ClipPPOLoss
from torchrl.trainers.algorithms import PPOTrainer

import torchrl_ext
from tests import oracles, tiny, watch
from tests.devices import programs
from tests.devices.programs import CPU, Placement, continuous, dqn, ppo, same, stock, trained
from tests.off_policy import add
from torchrl_ext import (
    EpisodeStatsHook,
    EpochValueHook,
    FastCollectHook,
    FastGAE,
    FastUpdate,
    FastUpdateHook,
    InLossValueHook,
    LogProbCheckHook,
    LoopCheckHook,
    ResumeHook,
    RolloutValueHook,
    TargetKLHook,
    TargetSyncHook,
    ThrottledOptimizerHook,
    TrajectorySampler,
    UpdateSchedule,
    VectorCollector,
    check_log_probs,
    check_loss,
    explain,
)

pytestmark = pytest.mark.filterwarnings(
    "error:.*(runs eagerly(?!.*not on the CPU)|without a CUDA graph)"
)


def checked_ppo(where, **kwargs):
    hooks = RolloutValueHook(), FastUpdateHook(), LogProbCheckHook(), TargetKLHook(2e-4)
    return add(ppo(where, **kwargs), *hooks)


def stock_ppo(where):
    trainer = ppo(where, stock)
    estimator = tiny.gae_for(trainer.loss_module, FastGAE)
    hooks = FastCollectHook(), LogProbCheckHook(), EpisodeStatsHook()
    return add(trainer, EpochValueHook(estimator), *hooks)


def recurrent_ppo(where):
    trainer = ppo(where, stock, critic=tiny.recurrent_critic("lstm"), rollouts=1)
    return add(trainer, InLossValueHook(slice_len=4), FastUpdateHook())


def ppo_without_a_buffer(where):
    trainer = PPOTrainer.from_env(
        programs.make_env(where),
        actor=programs.make_actor().to(where.networks),
        critic=tiny.make_critic().to(where.networks),
        total_frames=48,
        frames_per_batch=24,
        minibatch_size=8,
        sub_traj_len=4,
        num_epochs=2,
        learning_rate=0.01,
        progress_bar=False,
        collector_kwargs={"policy_device": where.networks, "env_device": where.env},
    )
    trainer.collector.set_seed(0)
    return add(trainer, EpochValueHook())


def throttled_dqn(where, collect=programs.vector, **kwargs):
    hooks = ThrottledOptimizerHook(train_freq=3), TargetSyncHook(2, "updates"), FastUpdateHook()
    return add(dqn(where, collect, **kwargs), *hooks)


def n_step_dqn(where):
    buffer = {"transform": MultiStepTransform(2, 0.99)}
    return throttled_dqn(where, functools.partial(stock, envs=1), rollouts=2, buffer=buffer)


@functools.cache
def on_the_cpu(make):
    torch.manual_seed(0)
    trainer = make(Placement())
    return str(explain(trainer)).splitlines()[:6], trained(trainer)


@pytest.mark.parametrize(
    "make",
    [checked_ppo, stock_ppo, recurrent_ppo, ppo_without_a_buffer, throttled_dqn, n_step_dqn],
)
def test_a_trainer_ends_with_the_weights_that_it_has_on_the_cpu(make, placement):
    explanation, weights = on_the_cpu(make)
    torch.manual_seed(0)
    trainer = make(placement)
    assert str(explain(trainer)).splitlines()[:6] == explanation
    same(trained(trainer), weights)


@pytest.mark.parametrize(
    ("kind", "placement"),
    [("SAC", "networks and buffer"), ("TD3", "networks")],
    indirect=["placement"],
)
def test_a_fast_update_that_draws_has_the_results_of_the_eager_one(kind, placement):
    results = []
    for hooks in ([], [FastUpdateHook()]):
        torch.manual_seed(0)
        np.random.seed(0)
        prioritized = {"sampler": PrioritizedSampler(100, 1.0, 1.0)}
        trainer = continuous(kind, placement, buffer=prioritized)
        weights = trained(add(trainer, ThrottledOptimizerHook(train_freq=2), *hooks))
        results.append([weights, torch.rand(3, device=placement.networks), torch.rand(3)])
    same(*results)


def own_loop(where):
    torch.manual_seed(0)
    actor, critic = programs.make_actor().to(where.networks), tiny.make_critic().to(where.networks)
    loss = ClipPPOLoss(actor, critic)
    optimizer = torch.optim.AdamW(loss.parameters(), lr=0.02, eps=1e-4)
    rates = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    update, estimator = FastUpdate(loss, optimizer, clip_norm=0.5), tiny.gae_for(loss, FastGAE)
    schedule = UpdateSchedule(train_freq=4)
    buffer = programs.make_buffer(where, 24, sampler=TrajectorySampler(4))
    collector = VectorCollector(
        programs.make_env(where),
        actor,
        frames_per_batch=24,
        total_frames=48,
        policy_device=where.networks,
        env_device=where.env,
    )
    collector.set_seed(0)
    for rollout in collector:
        assert check_log_probs(actor, rollout)
        with torch.no_grad():
            buffer.extend(estimator(rollout.to(where.networks)).reshape(-1).to(where.buffer))
        for _ in range(schedule.updates_due(24)):
            update(buffer.sample().to(where.networks))
            rates.step()
    assert not check_log_probs(actor, rollout)
    return list(loss.parameters())


def test_a_loop_without_a_trainer(placement):
    same(own_loop(placement), own_loop(Placement()))


def test_fast_gae_agrees_with_a_plain_loop(device):
    critic, rollout = tiny.make_critic(), tiny.random_rollout(4, 40)
    expected = oracles.rollout_gae(critic, rollout, tiny.GAMMA, tiny.LMBDA)
    estimator = FastGAE(gamma=tiny.GAMMA, lmbda=tiny.LMBDA, value_network=critic.to(device))
    advantage = estimator(rollout.to(device))["advantage"]
    assert advantage.device == device
    same(advantage, expected.float())


def test_check_loss_tells_two_clip_ranges_apart(device):
    actor, critic = programs.make_actor(torch.distributions.Categorical), tiny.make_critic()
    with torch.no_grad():
        rollout = tiny.gae_for(ClipPPOLoss(actor, critic), FastGAE)(
            tiny.Walk().rollout(16, actor, break_when_any_done=False)
        )
    first, second, wide = (
        ClipPPOLoss(actor, critic, clip_epsilon=clip).to(device) for clip in (0.1, 0.1, 0.9)
    )
    assert check_loss(first, second, rollout.to(device))
    assert check_loss(first, wide, rollout.to(device)).networks == ["actor_network_params"]


def sampling_ppo(where):
    trainer = ppo(where, actor=programs.make_actor(torch.distributions.Categorical), rows=48)
    return add(trainer, RolloutValueHook())


def exploring_dqn(where):
    return throttled_dqn(where, explores=True, buffer={"sampler": RandomSampler()})


def sac(where):
    return add(continuous("SAC", where, stock), ThrottledOptimizerHook(train_freq=2))


@pytest.mark.parametrize(
    ("make", "placement"),
    [(sampling_ppo, "networks and buffer"), (exploring_dqn, "all"), (sac, "networks")],
    indirect=["placement"],
)
def test_the_loop_check_judges_as_on_the_cpu_and_changes_nothing(make, placement):
    def run(where, *hooks):
        torch.manual_seed(0)
        trainer = make(where)
        frozen = next(param for param in trainer.loss_module.parameters() if param.ndim == 2)
        group = trainer.optimizer.param_groups[0]
        group["params"] = [param for param in group["params"] if param is not frozen]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return trained(add(trainer, *hooks)), torch.rand(3, device=where.networks)

    here, there = LoopCheckHook(), LoopCheckHook()
    run(Placement(), here)
    same(run(placement, there), run(placement))
    assert (
        [finding.trap for finding in there.findings]
        == [finding.trap for finding in here.findings]
        != []
    )
    assert "trying it raised" not in str(there)  # which is how a check that crashes is reported


@pytest.mark.parametrize("make", [checked_ppo, throttled_dqn])
def test_a_checkpoint_opens_on_the_other_device(make, device, tmp_path):
    def resumed(first, second):
        torch.manual_seed(0)
        file = tmp_path / f"{first.type} to {second.type}"
        saving = {"checkpoint": Checkpoint(), "save_trainer_file": file}
        make(Placement(first, CPU, first), rollouts=1, **saving).train()
        trainer = make(Placement(second, CPU, second), rollouts=2, **saving)
        trainer.load_from_file(file, weights_only=True, map_location=second)
        trainer.train()
        return watch.weights(trainer), trainer.replay_buffer.write_count

    expected = resumed(CPU, CPU)
    same(resumed(device, CPU), expected)
    same(resumed(CPU, device), expected)


def test_a_run_on_the_device_is_resumed_as_one_on_the_cpu_is(device, tmp_path):
    def resumed(where, folder):
        torch.manual_seed(0)
        collected = []
        for rollouts in (1, 2):
            trainer = throttled_dqn(Placement(where, CPU, where), rollouts=rollouts)
            trainer.register_op("batch_process", collected.append)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*goes on with new episodes")
                add(trainer, ResumeHook(tmp_path / folder)).train()
        assert len(collected) == 2 and trainer.replay_buffer.write_count == 24
        return watch.weights(trainer)

    same(resumed(device, "device"), resumed(CPU, "cpu"))


def test_every_public_name_is_used_here():
    assert [name for name in torchrl_ext.__all__ if name not in globals()] == []
