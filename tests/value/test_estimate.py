"""The hooks with estimators other than GAE."""

import copy
from functools import partial

import pytest
import torch
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import nn
from torch.distributions import Categorical, Normal
from torchrl.envs import InitTracker
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import (
    GAE,
    MultiAgentGAE,
    TD0Estimator,
    TD1Estimator,
    TDLambdaEstimator,
    VTrace,
)

from tests import oracles, tiny, watch
from tests.oracles import close, standardized
from tests.tiny import EPOCHS, GAMMA, LMBDA, MyGAE, make_actor, make_critic
from torchrl_ext import EpochValueHook, FastGAE, RolloutValueHook

pytestmark = pytest.mark.slow


class MyVTrace(VTrace):
    pass


# Each with the lambda at which GAE gives the same advantage.
ESTIMATORS = {
    "td0": (TD0Estimator, 0),
    "td1": (TD1Estimator, 1),
    "td-lambda": (partial(TDLambdaEstimator, lmbda=LMBDA), LMBDA),
    "td-lambda-0": (partial(TDLambdaEstimator, lmbda=0.0), 0),
    "gae-0-vectorized": (partial(GAE, lmbda=0.0, vectorized=True), 0),
    "gae-shifted": (partial(GAE, lmbda=LMBDA, shifted=True), LMBDA),
    "subclass": (partial(MyGAE, lmbda=LMBDA), LMBDA),
}
STOCK = [name for name in ESTIMATORS if name != "subclass"]


@pytest.fixture
def hook():
    """The rollout hook runs an estimator in the same way, only less often."""
    return EpochValueHook


def estimator_for(trainer, name, **kwargs):
    cls, lmbda = ESTIMATORS[name]
    return cls(gamma=GAMMA, value_network=trainer.loss_module.critic_network, **kwargs), lmbda


def cut_at_padding(epoch):
    """The rollout, with a done flag wherever the next row is padding."""
    rollout = epoch.rollout.clone()
    if ("collector", "mask") in rollout:
        rollout["next", "done"][:, :-1, 0] |= ~rollout["collector", "mask"][:, 1:]
    return rollout


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("padded", [False, True])
def test_estimators(name, padded, hook, due):
    trainer = tiny.ppo_trainer(collector_kwargs={"split_trajs": padded}, rollouts=1)
    estimator, lmbda = estimator_for(trainer, name)
    hook(estimator).register(trainer)
    for epoch in watch.train(trainer):
        expected = oracles.rollout_gae(due(epoch).critic, cut_at_padding(epoch), GAMMA, lmbda)
        close(epoch.seen["advantage"], epoch.ordered(expected))


def test_a_subclass_stops_before_padding_that_only_the_mask_shows():
    trainer = tiny.ppo_trainer(collector_kwargs={"split_trajs": True}, rollouts=1)
    trainer.register_op("batch_process", lambda batch: batch.exclude(("collector", "traj_ids")))
    RolloutValueHook(estimator_for(trainer, "subclass")[0]).register(trainer)
    first = watch.train(trainer)[0]
    expected = oracles.rollout_gae(first.critic, cut_at_padding(first), GAMMA, LMBDA)
    close(first.seen["advantage"], first.ordered(expected))


@pytest.mark.parametrize("name", STOCK)
def test_a_next_value_that_is_not_finite_is_harmless_after_termination(name):
    def spoil(batch):
        batch["next", "observation"][batch["next", "terminated"][..., 0]] = torch.inf

    trainer = tiny.ppo_trainer(rollouts=1)
    trainer.register_op("batch_process", spoil)
    estimator, lmbda = estimator_for(trainer, name)
    RolloutValueHook(estimator).register(trainer)
    first = watch.train(trainer)[0]
    assert first.seen["next", "state_value"].isnan().any()
    close(first.seen["advantage"], first.gae(lmbda=lmbda))


@pytest.mark.parametrize("name", ["td0", "td1", "td-lambda"])
def test_a_recurrent_critic(name):
    loss = ClipPPOLoss(make_actor(), tiny.recurrent_critic("lstm"))
    trainer = tiny.plain_trainer(loss, env=tiny.Walk().append_transform(InitTracker()))
    estimator, lmbda = estimator_for(trainer, name)
    EpochValueHook(estimator).register(trainer)
    last = watch.train(trainer)[-1]
    values = oracles.recurrent_values(last.critic, last.rollout)
    expected = oracles.gae_from_values(last.rollout, *values, GAMMA, lmbda)
    close(last.seen["advantage"], last.ordered(expected))


def test_average_rewards_does_not_change_the_stored_rewards():
    trainer = tiny.ppo_trainer()
    EpochValueHook(estimator_for(trainer, "td0", average_rewards=True)[0]).register(trainer)
    for epoch in watch.train(trainer):
        reward = epoch.rollout["next", "reward"]
        assert torch.equal(epoch.seen["next", "reward"], epoch.ordered(reward))
        epoch.rollout["next", "scaled"] = standardized(reward)
        close(epoch.seen["advantage"], epoch.gae(lmbda=0, reward="scaled"))


@pytest.mark.parametrize(
    ("cls", "dim"), [(MultiAgentGAE, 0), (GAE, None), (MyGAE, None)], ids=["multi", "gae", "sub"]
)
def test_per_agent_rewards_with_a_shared_done(cls, dim, hook, due):
    group = ("agents",)
    loss = ClipPPOLoss(make_actor(group), make_critic(group=group))
    trainer = tiny.plain_trainer(loss, env=tiny.Walk(agents=2))
    estimator = cls(gamma=GAMMA, lmbda=LMBDA, value_network=loss.critic_network, average_gae=True)
    estimator.set_keys(reward=("agents", "reward"))
    hook(estimator).register(trainer)
    for epoch in watch.train(trainer):
        expected = due(epoch).gae(reward=("agents", "reward"))
        close(epoch.seen["advantage"], standardized(expected, dim))
        assert epoch.seen["next", "done"].shape == (tiny.ROWS, 1)


class TestVTrace:
    @staticmethod
    def check(trainer, estimator, log_ratio, normalized=False):
        actors = []
        EpochValueHook(estimator).register(trainer)
        actor = trainer.loss_module.actor_network
        trainer.register_op("pre_epoch_log", lambda _: actors.append(copy.deepcopy(actor)))
        for epoch, actor in zip(watch.train(trainer), actors, strict=True):
            rollout = cut_at_padding(epoch)
            after, ratio = rollout["next"], log_ratio(actor, rollout).exp()[..., None]
            values = oracles.values(epoch.critic, rollout)
            flags = after["done"], after["terminated"]
            expected = epoch.ordered(oracles.vtrace(ratio, after["reward"], *values, *flags, GAMMA))
            close(epoch.seen["advantage"], standardized(expected) if normalized else expected)
        assert epoch.ordered(ratio).min() < 0.98

    @pytest.mark.parametrize(
        ("cls", "padded", "normalized"),
        [(VTrace, False, False), (VTrace, True, True), (MyVTrace, False, True)],
    )
    def test_scores_the_stored_action(self, cls, padded, normalized):
        def log_ratio(actor, rollout):
            logits = actor[0].module(rollout["observation"])
            return (
                Categorical(logits=logits).log_prob(rollout["action"]) - rollout["action_log_prob"]
            )

        trainer = tiny.ppo_trainer(collector_kwargs={"split_trajs": padded})
        loss = trainer.loss_module
        networks = {"actor_network": loss.actor_network, "value_network": loss.critic_network}
        estimator = cls(gamma=GAMMA, average_adv=normalized, **networks)
        self.check(trainer, estimator, log_ratio, normalized)
        assert estimator.actor_network is loss.actor_network

    def test_a_composite_action(self):
        heads = [
            ("params", "action", "logits"),
            ("params", "aim", "loc"),
            ("params", "aim", "scale"),
        ]

        class Heads(nn.Linear):
            def forward(self, obs):
                out = super().forward(obs)
                return out[..., :2], out[..., 2], out[..., 3].exp()

        actor = ProbabilisticTensorDictSequential(
            TensorDictModule(Heads(3, 4), ["observation"], heads),
            ProbabilisticTensorDictModule(
                ["params"],
                ["action", "aim"],
                distribution_class=CompositeDistribution,
                distribution_kwargs={"distribution_map": {"action": Categorical, "aim": Normal}},
                return_log_prob=True,
            ),
        )

        def log_ratio(actor, rollout):
            logits, loc, scale = actor[0].module(rollout["observation"])
            now = Categorical(logits=logits).log_prob(rollout["action"])
            now = now + Normal(loc, scale).log_prob(rollout["aim"])
            return now - rollout["action_log_prob"] - rollout["aim_log_prob"]

        loss = ClipPPOLoss(actor, make_critic(), entropy_bonus=False)
        estimator = VTrace(gamma=GAMMA, actor_network=actor, value_network=loss.critic_network)
        estimator.set_keys(sample_log_prob=["action_log_prob", "aim_log_prob"])
        self.check(tiny.plain_trainer(loss), estimator, log_ratio)


@pytest.mark.parametrize("hook", [RolloutValueHook, EpochValueHook])
def test_a_subclass_is_called_as_it_is(hook):
    trainer = tiny.ppo_trainer()
    estimator, _ = estimator_for(trainer, "subclass")
    hook(estimator).register(trainer)
    trainer.train()
    assert estimator.calls == (2 if hook is RolloutValueHook else 2 * EPOCHS)


def test_a_function_may_add_entries_but_cannot_change_the_collected_ones(hook, due):
    trainer = tiny.ppo_trainer()
    loss = trainer.loss_module
    gae = FastGAE(gamma=GAMMA, lmbda=LMBDA, value_network=loss.critic_network)

    def estimator(rollout):
        assert not torch.is_grad_enabled() and "extra" not in rollout
        rollout["extra"] = -gae(rollout)["advantage"]
        rollout["next", "reward"].zero_()
        return loss.actor_network(rollout)

    hook(estimator).register(trainer)
    for epoch in watch.train(trainer):
        close(epoch.seen["extra"], -due(epoch).gae())
        for key in ("action", "action_log_prob", ("next", "reward")):
            assert torch.equal(epoch.seen[key], epoch.ordered(epoch.rollout[key]))
