"""Setups and data that cannot work end in an error that names the cause and the fix."""

from functools import partial

import pytest
import torch
from torch import nn
from torchrl.data import (
    LazyTensorStorage,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSamplerWithoutReplacement,
)
from torchrl.objectives.value import GAE, MultiAgentGAE, TD0Estimator, VTrace
from torchrl.trainers import ReplayBufferTrainer, mask_batch

from tests import tiny, watch
from tests.tiny import (
    ROWS,
    MyGAE,
    Regression,
    gae_for,
    make_actor,
    make_buffer,
    make_critic,
    ppo_loss,
)
from torchrl_ext import EpochValueHook, RolloutValueHook
from torchrl_ext.host.trainers import ops_at

STAGES = "batch_process", "pre_epoch", "process_optim_batch"


@pytest.fixture
def hook():
    """The rollout hook has the same plan, and makes the same first estimate."""
    return EpochValueHook


def stops_before_any_update(trainer, match, error=ValueError):
    before = watch.weights(trainer)
    with pytest.raises(error, match=match):
        trainer.train()
    assert torch.equal(watch.weights(trainer), before)


def refused_at_setup(trainer, hook, match):
    ops = ops_at(trainer, *STAGES)
    hook.register(trainer)
    stops_before_any_update(trainer, match)
    assert trainer.collected_frames == 0
    assert ops_at(trainer, *STAGES) == ops


BUFFERS = {
    r"holds 40 rows but a rollout has 48.*max_size=48": lambda: make_buffer(40),
    r"RandomSampler.*sampler=SamplerWithoutReplacement": lambda: make_buffer(
        sampler=RandomSampler()
    ),
    r"SliceSamplerWithoutReplacement does not": lambda: make_buffer(
        sampler=SliceSamplerWithoutReplacement(slice_len=2)
    ),
    r"skip 8 of.*drop_last=False": lambda: make_buffer(
        batch_size=20, sampler=SamplerWithoutReplacement(drop_last=True)
    ),
    r"no batch size": lambda: make_buffer(batch_size=None),
    r"ndim=1": lambda: make_buffer(storage=LazyTensorStorage(ROWS, ndim=2)),
    r"among its transforms": lambda: make_buffer(transform=gae_for(ppo_loss())),
}


@pytest.mark.filterwarnings("ignore:Sampler is not a SamplerWithoutReplacement")
@pytest.mark.parametrize("message", BUFFERS)
def test_a_buffer_that_cannot_give_one_pass(message, hook):
    refused_at_setup(tiny.ppo_trainer(replay_buffer=BUFFERS[message]()), hook(), message)


def test_a_buffer_that_an_op_outgrows(hook):
    trainer = tiny.ppo_trainer()
    trainer.register_op("batch_process", lambda batch: torch.cat([batch, batch]))
    hook().register(trainer)
    stops_before_any_update(trainer, "holds 48 rows but a rollout has 96")


def test_too_few_steps_for_a_pass(hook):
    message = "optim_steps_per_batch is 2.*takes 3 steps.*optim_steps_per_batch=None"
    refused_at_setup(tiny.ppo_trainer(optim_steps_per_batch=2), hook(), message)


def test_too_many_steps_on_a_buffer_that_never_stops(hook):
    trainer = tiny.plain_trainer(optim_steps_per_batch=6)
    ReplayBufferTrainer(make_buffer(), flatten_tensordicts=True).register(trainer)
    refused_at_setup(trainer, hook(), "optim_steps_per_batch is 6.*num_epochs")


def test_two_buffers(hook):
    trainer = tiny.ppo_trainer()
    ReplayBufferTrainer(make_buffer()).register(trainer, "second")
    refused_at_setup(trainer, hook(), "one ReplayBufferTrainer")


def test_a_buffer_hook_with_its_own_sampling(hook):
    class Halving(ReplayBufferTrainer):
        def sample(self, batch):
            return super().sample(batch)[::2]

    trainer = tiny.plain_trainer(optim_steps_per_batch=None)
    Halving(make_buffer()).register(trainer)
    refused_at_setup(trainer, hook(), "Halving's own would be lost")


def test_nothing_to_adopt(hook):
    refused_at_setup(tiny.plain_trainer(Regression()), hook(), r"Regression.*estimator=FastGAE")


def test_a_second_estimator_that_shares_the_value_target(hook):
    trainer = tiny.ppo_trainer()
    cost = gae_for(ppo_loss())
    cost.set_keys(advantage="cost_advantage")
    refused_at_setup(trainer, hook(cost), "both write 'value_target'")


def test_a_second_critic_that_shares_the_value(hook):
    trainer = tiny.ppo_trainer()
    cost = gae_for(ppo_loss())
    cost.set_keys(advantage="cost_advantage", value_target="cost_target")
    refused_at_setup(trainer, hook(cost), "both write 'state_value'")


def test_excluded_dimensions_that_a_rollout_does_not_share():
    loss = ppo_loss(normalize_advantage=True, normalize_advantage_exclude_dims=(2,))
    refused_at_setup(tiny.plain_trainer(loss), RolloutValueHook(), "Count from the end")
    assert loss.normalize_advantage


class TestRegister:
    def test_a_second_hook_for_one_key(self, hook):
        trainer = tiny.ppo_trainer()
        RolloutValueHook().register(trainer)
        for second in (hook(), hook(gae_for(trainer.loss_module))):
            with pytest.raises(ValueError, match="already has a value hook for 'advantage'"):
                second.register(trainer, "other")
        assert "other" not in trainer.state_dict()

    def test_one_hook_on_two_trainers(self, hook):
        hook = hook()
        hook.register(tiny.ppo_trainer())
        with pytest.raises(ValueError, match="one for each trainer"):
            hook.register(tiny.ppo_trainer())

    @pytest.mark.parametrize("asynchronous", [False, True])
    def test_a_collector_that_fills_the_buffer_itself(self, asynchronous, hook):
        buffer = make_buffer()
        trainer = tiny.ppo_trainer(
            replay_buffer=buffer,
            collector_kwargs={"replay_buffer": buffer},
            async_collection=asynchronous,
        )
        with pytest.raises(ValueError, match="async_collection=False"):
            hook().register(trainer)

    @pytest.mark.parametrize("estimator", [GAE, "gae", 0.99])
    def test_not_an_estimator(self, estimator, hook):
        with pytest.raises(TypeError, match="estimator must be"):
            hook(estimator)

    def test_normalize_once_must_be_a_bool(self):
        with pytest.raises(TypeError, match="normalize_once"):
            RolloutValueHook(normalize_once="false")

    @pytest.mark.parametrize(
        "cls", [TD0Estimator, partial(MultiAgentGAE, lmbda=0.9), partial(MyGAE, lmbda=0.9)]
    )
    def test_shifted(self, cls, hook):
        with pytest.raises(ValueError, match="shifted=False"):
            hook(cls(gamma=0.9, value_network=make_critic(), shifted=True))

    def test_a_subclass_that_would_vmap_its_critic(self, hook):
        for critic in (tiny.recurrent_critic("gru"), make_critic(nn.BatchNorm1d(8))):
            with pytest.raises(ValueError, match=r"vmap.*FastGAE"):
                hook(MyGAE(gamma=0.9, lmbda=0.9, value_network=critic))

    def test_a_discount_above_one(self, hook):
        refused_at_setup(tiny.ppo_trainer(gamma=99.0), hook(), "gamma must be a number from 0 to 1")


class TestNotFinite:
    @staticmethod
    def spoiled(key, number, terminated=False, **kwargs):
        def spoil(batch):
            batch[key][2, 5] = number
            batch["next", "terminated"][2, 5] = terminated
            batch["next", "done"][2, 5] = True

        trainer = tiny.ppo_trainer(**kwargs)
        trainer.register_op("batch_process", spoil)
        return trainer

    @pytest.mark.parametrize(
        "cls", [partial(GAE, lmbda=0.9), TD0Estimator, partial(MyGAE, lmbda=0.9)]
    )
    @pytest.mark.parametrize(
        ("key", "number", "named"),
        [
            (("next", "reward"), torch.nan, r"\('next', 'reward'\) is nan"),
            (("next", "reward"), -torch.inf, r"\('next', 'reward'\) is -inf"),
            ("observation", torch.nan, "'observation' is nan"),
            (("next", "observation"), torch.nan, r"\('next', '(state_value|observation)'\) is nan"),
        ],
    )
    def test_the_key_and_the_row_are_named(self, cls, key, number, named, hook):
        trainer = self.spoiled(key, number)
        hook(cls(gamma=0.9, value_network=trainer.loss_module.critic_network)).register(trainer)
        stops_before_any_update(trainer, named + r" at row \[2, 5\]")

    def test_a_subclass_that_reads_the_value_after_termination(self, hook):
        trainer = self.spoiled(("next", "observation"), torch.inf, terminated=True)
        hook(gae_for(trainer.loss_module, MyGAE)).register(trainer)
        stops_before_any_update(trainer, r"'next', 'state_value'\) is nan at row \[2, 5\]")

    def test_a_critic_that_diverges_between_epochs(self):
        trainer = tiny.ppo_trainer()
        EpochValueHook().register(trainer)
        bias, updates = trainer.loss_module.critic_network.module[-1].bias, []
        trainer.register_op("post_optim", lambda: updates.append(1))
        trainer.register_op("post_epoch", lambda: bias.data.fill_(torch.inf))
        with pytest.raises(ValueError, match=r"'state_value' is inf at row \[0, 0\]"):
            trainer.train()
        assert len(updates) == ROWS // tiny.MINIBATCH

    def test_a_nan_that_reaches_no_advantage_is_allowed(self, hook):
        trainer = self.spoiled(("next", "observation"), torch.nan, terminated=True)
        hook().register(trainer)
        trainer.train()
        assert watch.weights(trainer).isfinite().all()


class TestMinibatches:
    def test_an_estimator_and_a_loss_that_disagree_on_the_key(self, hook):
        trainer = tiny.ppo_trainer(add_gae=False)
        trainer.loss_module.set_keys(advantage="adv")
        hook(gae_for(trainer.loss_module)).register(trainer)
        stops_before_any_update(trainer, r"reads 'adv', which no value hook writes.*set_keys")

    def test_an_op_that_might_have_written_the_loss_s_key_and_does_not(self, hook):
        trainer = tiny.ppo_trainer(add_gae=False)
        trainer.loss_module.set_keys(advantage="adv")
        trainer.loss_module.make_value_estimator(gamma=tiny.GAMMA)
        trainer.register_op("batch_process", lambda rollout: rollout)
        hook(gae_for(trainer.loss_module)).register(trainer)
        stops_before_any_update(trainer, r"reads 'adv'.*write \['advantage'\].*set_keys", KeyError)

    def test_a_buffer_of_one_s_own_that_is_filled_too_early(self, hook):
        trainer, buffer = tiny.plain_trainer(), make_buffer()
        trainer.register_op("batch_process", lambda batch: buffer.extend(batch.reshape(-1)))
        trainer.register_op("process_optim_batch", lambda _: buffer.sample())
        hook().register(trainer)
        stops_before_any_update(trainer, "minibatch lacks.*'pre_epoch'", KeyError)

    def test_padding_that_the_loss_would_normalise(self):
        def build():
            loss = ppo_loss(normalize_advantage=True)
            trainer = tiny.plain_trainer(loss, collector_kwargs={"split_trajs": True})
            EpochValueHook().register(trainer)
            return trainer

        stops_before_any_update(build(), "padding.*mask_batch")
        mended = build()
        mended.register_op("process_optim_batch", mask_batch)
        assert watch.train(mended)[0].minibatches[0].shape == (ROWS,)

    def test_one_row_of_agents_that_the_loss_would_normalise(self):
        trainer = tiny.from_env_trainer(
            tiny.Walk(agents=2),
            actor=make_actor(("agents",)),
            critic=make_critic(group=("agents",)),
            minibatch_size=ROWS - 1,
            loss_kwargs={"normalize_advantage_exclude_dims": (-2,)},
        )
        EpochValueHook().register(trainer)
        with pytest.raises(ValueError, match="single row"):
            trainer.train()
        assert watch.weights(trainer).isfinite().all()


class TestEstimators:
    @pytest.mark.parametrize(
        "cls",
        [partial(TD0Estimator, average_rewards=True), partial(MyGAE, lmbda=0.9, average_gae=True)],
    )
    def test_statistics_over_padding(self, cls, hook):
        trainer = tiny.ppo_trainer(collector_kwargs={"split_trajs": True})
        hook(cls(gamma=0.9, value_network=trainer.loss_module.critic_network)).register(trainer)
        stops_before_any_update(trainer, "padding.*split_trajs=False")

    def test_no_next_observation(self, hook):
        trainer = tiny.ppo_trainer(collector_kwargs={"compact_obs": True})
        hook().register(trainer)
        stops_before_any_update(trainer, r"'next', 'observation'.*compact_obs=False", KeyError)

    def test_vtrace_without_the_old_log_probability(self, hook):
        trainer = tiny.ppo_trainer()
        loss = trainer.loss_module
        vtrace = VTrace(
            gamma=0.9, actor_network=loss.actor_network, value_network=loss.critic_network
        )
        vtrace.set_keys(sample_log_prob="old")
        hook(vtrace).register(trainer)
        stops_before_any_update(trainer, "VTrace needs 'old'", KeyError)

    @pytest.mark.parametrize(
        ("function", "error", "message"),
        [
            (lambda rollout: rollout, KeyError, "did not write 'advantage'"),
            (lambda rollout: rollout.reshape(-1), ValueError, "Keep the shape"),
        ],
    )
    def test_a_function_that_does_not_do_its_job(self, function, error, message, hook):
        trainer = tiny.ppo_trainer()
        hook(function).register(trainer)
        stops_before_any_update(trainer, message, error)
