"""What the loss gets from the two hooks, on real trainers."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import InitTracker
from torchrl.modules import RunningValueNorm
from torchrl.objectives import A2CLoss, ClipPPOLoss, KLPENPPOLoss, ReinforceLoss, SoftUpdate
from torchrl.objectives.value import GAE
from torchrl.trainers import BatchSubSampler, ReplayBufferTrainer, ValueEstimatorHook

from tests import oracles, tiny, watch
from tests.oracles import close, standardized
from tests.tiny import (
    EPOCHS,
    GAMMA,
    LMBDA,
    MINIBATCH,
    ROWS,
    Regression,
    gae_for,
    make_actor,
    make_critic,
    ppo_loss,
)
from torchrl_ext import EpochValueHook, FastGAE, RolloutValueHook


def chosen(loss):
    loss.make_value_estimator(gamma=GAMMA, lmbda=LMBDA)
    return loss


def direct():
    return tiny.ppo_trainer()


def without_gae():
    return tiny.ppo_trainer(chosen(ppo_loss()), add_gae=False)


def without_buffer():
    return tiny.ppo_trainer(replay_buffer=None, optim_steps_per_batch=1)


def plain():
    return tiny.plain_trainer(chosen(ppo_loss()))


def plain_with_buffer():
    trainer = tiny.plain_trainer(chosen(ppo_loss()), optim_steps_per_batch=ROWS // MINIBATCH)
    ReplayBufferTrainer(tiny.make_buffer(), flatten_tensordicts=True).register(trainer)
    return trainer


def estimator_after_extend():
    trainer = tiny.ppo_trainer(add_gae=False)
    ValueEstimatorHook(gae_for(trainer.loss_module)).register(trainer)
    return trainer


def estimator_on_minibatches():
    trainer = tiny.ppo_trainer(add_gae=False)
    trainer.register_op("process_optim_batch", gae_for(trainer.loss_module))
    return trainer


def unbatched_env():
    return tiny.ppo_trainer(env=tiny.Walk(envs=0))


def same_td():
    return tiny.ppo_trainer(collector_kwargs={"return_same_td": True})


def locked():
    trainer = tiny.ppo_trainer()
    trainer.register_op("batch_process", lambda batch: batch.lock_())
    return trainer


def from_env():
    return tiny.from_env_trainer(loss_kwargs={"normalize_advantage": False})


NORMALIZING = [direct, without_buffer, unbatched_env, same_td, locked]
RAW = [
    from_env,
    without_gae,
    plain,
    plain_with_buffer,
    estimator_after_extend,
    estimator_on_minibatches,
]


@pytest.mark.parametrize("build", NORMALIZING + RAW)
def test_each_epoch_gets_every_transition_as_collected_with_the_right_advantage(build, hook, due):
    trainer = build()
    hook().register(trainer)
    epochs = watch.train(trainer)
    assert len(epochs) == 2 * EPOCHS
    for epoch in epochs:
        seen, expected = epoch.seen, due(epoch).gae()
        for key, entry in watch.in_order(epoch.rollout).items(True, True):
            if key not in ("advantage", "value_target", "state_value", ("next", "state_value")):
                assert torch.equal(seen[key], entry), key
        close(seen["advantage"], standardized(expected) if build in NORMALIZING else expected)
        value = oracles.values(due(epoch).critic, epoch.rollout)[0]
        close(seen["value_target"], expected + epoch.ordered(value))
    assert not torch.allclose(epochs[0].gae(), epochs[1].gae(), atol=1e-2)


@pytest.mark.parametrize(
    ("cls", "build"),
    [
        (KLPENPPOLoss, tiny.ppo_trainer),
        (A2CLoss, tiny.plain_trainer),
        (ReinforceLoss, tiny.ppo_trainer),
    ],
)
@pytest.mark.slow
def test_torchrl_s_losses(cls, build, hook, due):
    trainer = build(chosen(cls(make_actor(), make_critic())))
    hook().register(trainer)
    before = watch.weights(trainer)
    for epoch in watch.train(trainer):
        expected = due(epoch).gae()
        normalized = build is tiny.ppo_trainer
        close(epoch.seen["advantage"], standardized(expected) if normalized else expected)
    assert (watch.weights(trainer) - before).abs().max() > 0.05


@pytest.mark.slow
def test_a_loss_that_regresses_on_the_advantage_reaches_the_least_squares_fit():
    trainer = tiny.plain_trainer(Regression(), rollouts=1, num_epochs=500)
    RolloutValueHook(gae_for(trainer.loss_module)).register(trainer)
    epochs = watch.train(trainer)
    collected = watch.in_order(epochs[0].rollout)
    inputs = torch.cat([collected["observation"], torch.ones(ROWS, 1)], 1).double()
    fit = torch.linalg.lstsq(inputs, epochs[0].gae()).solution
    head = trainer.loss_module.head
    close(torch.cat([head.weight[0], head.bias]), fit, 1e-2)
    for key in ("action", "action_log_prob"):
        assert torch.equal(epochs[-1].seen[key], collected[key])


def test_the_estimator_runs_once_per_stage_on_the_whole_rollout_without_gradients(hook):
    loss, calls = ppo_loss(), []
    gae = gae_for(loss, differentiable=True)
    gae.register_forward_hook(lambda module, args, _: calls.append((type(module), args[0].shape)))
    trainer = tiny.ppo_trainer(loss, gae=gae)
    grad_modes = []
    loss.critic_network.register_forward_pre_hook(
        lambda _, args: grad_modes.append(torch.is_grad_enabled()) if len(args[0]) > ROWS else None
    )
    hook().register(trainer)
    trainer.train()
    count = 2 if hook is RolloutValueHook else 2 * EPOCHS
    assert calls == [(FastGAE, (tiny.ENVS, tiny.STEPS))] * count
    assert grad_modes == [False] * count
    assert type(gae) is GAE and gae.differentiable


@pytest.mark.parametrize("build", [tiny.ppo_trainer, tiny.from_env_trainer])
def test_the_epoch_hook_ends_on_the_stock_trainer_s_weights(build):
    results = {}
    for hook in (None, EpochValueHook, RolloutValueHook):
        torch.manual_seed(0)
        trainer = build(rollouts=3)
        if hook is not None:
            hook().register(trainer)
        trainer.train()
        results[hook] = watch.weights(trainer)
    close(results[EpochValueHook], results[None], 1e-5)
    assert (results[RolloutValueHook] - results[None]).abs().max() > 1e-2


@pytest.mark.slow
class TestNormalization:
    @staticmethod
    def used_advantages(hook):
        """By epoch and row, read off the unreduced objective."""
        trainer = tiny.from_env_trainer(rollouts=1)
        hook.register(trainer)
        loss, used = trainer.loss_module, []

        def probe(batch):
            unreduced = copy.copy(loss)
            unreduced.reduction = "none"
            with torch.no_grad():
                log_prob = loss.actor_network.get_dist(batch.copy()).log_prob(batch["action"])
                # At a ratio of 1 the objective is minus the advantage.
                objective = unreduced.forward(batch.copy().set("action_log_prob", log_prob))
            used.append(batch.select(watch.ROW).set("used", -objective["loss_objective"]))

        trainer.register_op("process_optim_batch", probe)
        first = watch.train(trainer)[0]
        assert loss.normalize_advantage is True
        by_epoch = [watch.in_order(rows)["used"] for rows in torch.cat(used).split(ROWS)]
        return torch.stack(by_epoch), first

    def test_the_rollout_hook_gives_the_loss_one_advantage_per_row_for_all_epochs(self):
        used, first = self.used_advantages(RolloutValueHook())
        close(used, standardized(first.gae()).T.expand(EPOCHS, -1))

    @pytest.mark.parametrize("hook", [lambda: RolloutValueHook(None, False), EpochValueHook])
    def test_otherwise_it_stays_with_each_minibatch(self, hook):
        used, first = self.used_advantages(hook())
        close(first.seen["advantage"], first.gae())
        for batch in first.minibatches:
            close(used[0][batch[watch.ROW]], standardized(batch["advantage"]))

    def test_the_loss_gets_its_setting_back_after_an_error(self):
        trainer = tiny.from_env_trainer()
        RolloutValueHook().register(trainer)
        trainer.register_op("post_optim", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            trainer.train()
        assert trainer.loss_module.normalize_advantage is True

    @pytest.mark.parametrize("build", [tiny.ppo_trainer, tiny.from_env_trainer])
    def test_padding_is_neither_counted_nor_stored(self, build):
        trainer = build(collector_kwargs={"split_trajs": True})
        RolloutValueHook().register(trainer)
        for epoch in watch.train(trainer):
            assert not epoch.rollout["collector", "mask"].all()
            assert sum(map(len, epoch.minibatches)) == ROWS
            rows = watch.in_order(epoch.rollout)
            cut = rows["collector", "traj_ids"][:, None] != rows["collector", "traj_ids"][None]
            expected = torch.zeros(ROWS, 1, dtype=torch.float64)
            for trajectory in (~cut).unique(dim=0):
                segment = rows[trajectory]
                expected[trajectory] = oracles.rollout_gae(
                    epoch.first.critic, segment, GAMMA, LMBDA
                )
            close(epoch.seen["advantage"], standardized(expected))

    def test_a_rollout_of_one_row_is_left_as_it_is(self, hook, due):
        trainer = tiny.ppo_trainer(rollouts=1)
        trainer.register_op("batch_process", lambda batch: batch[:1, :1])
        hook().register(trainer)
        for epoch in watch.train(trainer):
            close(epoch.seen["advantage"], due(epoch).gae())

    @pytest.mark.parametrize("dims", [(-2,), (1,)])
    def test_agents_with_a_shared_done_are_normalised_apart(self, dims):
        group = ("agents",)
        trainer = tiny.from_env_trainer(
            tiny.Walk(agents=2),
            actor=make_actor(group),
            critic=make_critic(group=group),
            loss_kwargs={"normalize_advantage_exclude_dims": dims},
        )
        RolloutValueHook().register(trainer)
        for epoch in watch.train(trainer):
            expected = epoch.first.gae(reward=("agents", "reward"))
            close(epoch.seen["advantage"], standardized(expected, 0))

    def test_an_advantage_norm_gets_only_the_rows_that_the_loss_counts(self, hook):
        norm, seen = RunningValueNorm(shape=1), []
        norm.update = seen.append
        loss = chosen(ppo_loss(advantage_norm=norm))
        loss.loss_mask_key = "counts"
        trainer = tiny.plain_trainer(loss, rollouts=1)
        trainer.register_op("batch_process", lambda rows: rows.set("counts", ~rows["next", "done"]))
        hook().register(trainer)
        [first] = watch.train(trainer)[0].minibatches
        [targets] = seen
        close(targets.flatten(), first["value_target"][first["counts"]])

    def test_an_advantage_norm_that_the_loss_would_have_updated_moves_once_per_rollout(self, hook):
        norm = RunningValueNorm()
        expected = copy.deepcopy(norm)
        trainer = tiny.plain_trainer(chosen(ppo_loss(advantage_norm=norm)))
        hook().register(trainer)
        for epoch in watch.train(trainer)[::EPOCHS]:
            expected.update(epoch.seen["value_target"])
        close(norm.scale(), expected.scale())
        assert norm.scale() != RunningValueNorm().scale()


def test_value_clipping_stays_anchored_to_the_rollout_s_first_values():
    trainer = tiny.ppo_trainer(
        ppo_loss(clip_value=0.01), replay_buffer=None, optim_steps_per_batch=1
    )
    EpochValueHook().register(trainer)
    fractions = []
    trainer.loss_module.register_forward_hook(
        lambda _, __, losses: fractions.append(losses["value_clip_fraction"])
    )
    for epoch in watch.train(trainer):
        first_values = oracles.values(epoch.first.critic, epoch.rollout)[0]
        close(epoch.seen["state_value"], epoch.ordered(first_values))
    assert fractions[0] == 0 and min(fractions[1:EPOCHS]) > 0.5


@pytest.mark.slow
class TestAdoption:
    def test_keys_renamed_on_the_loss_alone(self, hook, due):
        loss = ClipPPOLoss(make_actor(), make_critic(key=("critic", "v")))
        loss.set_keys(advantage=("ppo", "adv"), value_target="returns", value=("critic", "v"))
        trainer = tiny.ppo_trainer(loss)
        hook().register(trainer)
        for epoch in watch.train(trainer):
            close(epoch.seen["ppo", "adv"], standardized(due(epoch).gae(key=("critic", "v"))))

    def test_the_loss_s_default_estimator_runs_if_the_user_means_it(self, hook, due):
        trainer = tiny.ppo_trainer(add_gae=False)
        entries = set(trainer.loss_module.state_dict())
        hook(ignore="discarded gamma and lmbda").register(trainer)
        epochs = watch.train(trainer)
        close(epochs[-1].seen["advantage"], due(epochs[-1]).gae(0.99, 0.95))
        assert set(trainer.loss_module.state_dict()) == entries

    def test_an_estimator_assigned_to_the_loss(self, hook):
        loss = ppo_loss()
        loss.value_estimator = gae_for(loss)
        trainer = tiny.ppo_trainer(loss, add_gae=False)
        hook().register(trainer)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*discards its gamma")
            first = watch.train(trainer)[0]
        close(first.seen["advantage"], first.gae())

    def test_a_given_estimator_replaces_the_trainer_s(self, hook, due):
        trainer = tiny.ppo_trainer()
        trainer.loss_module.set_keys(advantage="adv")
        gae = FastGAE(gamma=0.5, lmbda=0.2, value_network=trainer.loss_module.critic_network)
        gae.set_keys(advantage="adv")
        hook(gae).register(trainer)
        for epoch in watch.train(trainer):
            close(epoch.seen["adv"], due(epoch).gae(0.5, 0.2))
            assert "advantage" not in epoch.seen

    def test_a_setting_changed_during_training_takes_effect(self, hook, due):
        loss = ppo_loss()
        gae = gae_for(loss)
        trainer = tiny.ppo_trainer(loss, gae=gae)
        hook().register(trainer)
        trainer.register_op("post_steps", lambda: setattr(gae, "lmbda", torch.tensor(0.1)))
        last = watch.train(trainer)[-1]
        close(last.seen["advantage"], due(last).gae(lmbda=0.1))

    def test_a_loss_with_a_target_critic_bootstraps_from_it(self, hook, due):
        loss = chosen(ReinforceLoss(make_actor(), make_critic(), delay_value=True))
        SoftUpdate(loss, eps=0.9)  # never stepped, so the target is the initial critic
        target = copy.deepcopy(loss.critic_network)
        trainer = tiny.plain_trainer(loss)
        hook(ignore="target never updated").register(trainer)
        last = watch.train(trainer)[-1]
        value = oracles.values(due(last).critic, last.rollout)[0]
        next_value = oracles.values(target, last.rollout)[1]
        expected = oracles.gae_from_values(last.rollout, value, next_value, GAMMA, LMBDA)
        close(last.seen["advantage"], last.ordered(expected))

    def test_a_subclass_of_the_stock_hook_keeps_its_behaviour(self, hook, due):
        class Doubling(ValueEstimatorHook):
            def __call__(self, batch):
                return batch.set("advantage", 2 * super().__call__(batch)["advantage"])

        trainer = tiny.ppo_trainer(add_gae=False)
        Doubling(gae_for(trainer.loss_module)).register(trainer)
        hook().register(trainer)
        for epoch in watch.train(trainer):
            close(epoch.seen["advantage"], 2 * due(epoch).gae())

    def test_a_leftover_advantage_is_replaced(self, hook, due):
        trainer = plain()
        trainer.register_op("batch_process", lambda b: b.set("advantage", torch.ones(*b.shape, 1)))
        hook().register(trainer)
        for epoch in watch.train(trainer):
            close(epoch.seen["advantage"], due(epoch).gae())

    def test_from_env_needs_no_add_gae_false_and_torchrl_rejects_it(self):
        with pytest.raises(ValueError, match="add_gae"):
            tiny.from_env_trainer(add_gae=False)


@pytest.mark.slow
class TestOrder:
    def test_no_order_of_registration_changes_the_result(self, hook):
        def shape(batch):
            return batch.set(("next", "reward"), batch["next", "reward"] * 3 - 1)

        results = []
        for order in ("hsbe", "ebsh", "bhes", "sehb"):
            torch.manual_seed(0)
            trainer = tiny.plain_trainer(optim_steps_per_batch=None)
            parts = {
                "h": hook(),
                "b": ReplayBufferTrainer(tiny.make_buffer(), flatten_tensordicts=True),
                "e": ValueEstimatorHook(gae_for(trainer.loss_module)),
            }
            for letter in order:
                if letter == "s":
                    trainer.register_op("batch_process", shape)
                else:
                    parts[letter].register(trainer)
            first = watch.train(trainer)[0]
            close(first.seen["advantage"], first.gae())
            results.append(watch.weights(trainer))
        assert all(torch.equal(result, results[0]) for result in results)

    @pytest.mark.parametrize("cost_first", [False, True])
    def test_a_second_critic_has_a_hook_of_its_own(self, cost_first):
        trainer = from_env()
        trainer.register_op("batch_process", lambda b: b.set(("next", "cost"), b["next", "age"]))
        cost_critic = make_critic(key="cost_value")
        cost = FastGAE(gamma=0.5, lmbda=1.0, value_network=cost_critic)
        cost.set_keys(
            reward="cost", value="cost_value", advantage="cost_adv", value_target="cost_target"
        )
        hooks = [EpochValueHook(), RolloutValueHook(cost)]
        for hook in hooks[::-1] if cost_first else hooks:
            hook.register(trainer)
        for epoch in watch.train(trainer):
            close(epoch.seen["advantage"], epoch.gae())
            keys = {"key": "cost_value", "reward": "cost"}
            expected = oracles.rollout_gae(cost_critic, epoch.rollout, 0.5, 1.0, **keys)
            close(epoch.seen["cost_adv"], epoch.ordered(expected))

    def test_an_op_that_scales_the_advantage_in_place_does_not_compound(self):
        trainer = plain_with_buffer()
        trainer.register_op("pre_epoch", lambda b: b.set("advantage", b["advantage"].mul_(2)))
        RolloutValueHook().register(trainer)
        for epoch in watch.train(trainer):
            close(epoch.seen["advantage"], 2 * epoch.first.gae())

    def test_optim_steps_called_by_hand(self, hook):
        trainer = without_gae()
        hook().register(trainer)
        rollout, critic = next(iter(trainer.collector)), trainer.loss_module.critic_network
        expected = oracles.rollout_gae(critic, rollout, GAMMA, LMBDA)
        trainer.optim_steps(rollout, num_epochs=1)
        close(rollout["advantage"], expected)


def test_the_collector_s_batch_only_gains_the_estimator_s_keys(hook):
    trainer, batches = direct(), []
    hook().register(trainer)
    trainer.register_op("post_steps_log", batches.append)
    collected = watch.train(trainer)[-1].rollout
    gained = set(batches[-1].keys(True, True)) - set(collected.keys(True, True))
    assert gained == {"advantage", "value_target", "state_value", ("next", "state_value")}
    assert (batches[-1].exclude(*gained) == collected).all()


@pytest.mark.slow
def test_without_a_buffer_the_user_s_minibatches_are_left_alone(hook, due):
    trainer = tiny.plain_trainer(chosen(ppo_loss()), optim_steps_per_batch=5)
    BatchSubSampler(8, sub_traj_len=4).register(trainer)
    hook().register(trainer)
    for epoch in watch.train(trainer):
        assert [batch.shape for batch in epoch.minibatches] == [(2, 4)] * 5
        close(epoch.seen["advantage"], due(epoch).gae()[epoch.seen[watch.ROW] % ROWS])


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.slow
def test_from_env_s_recurrent_setup(kind, hook, due):
    critic = tiny.recurrent_critic(kind)
    env = tiny.Walk().append_transform(InitTracker())
    trainer = tiny.from_env_trainer(
        env, critic=critic, sub_traj_len=4, loss_kwargs={"normalize_advantage": False}
    )
    hook().register(trainer)
    for epoch in watch.train(trainer):
        values = oracles.recurrent_values(due(epoch).critic, epoch.rollout)
        expected = epoch.ordered(oracles.gae_from_values(epoch.rollout, *values, GAMMA, LMBDA))
        close(epoch.seen["advantage"], expected[epoch.seen[watch.ROW] % ROWS])


@pytest.mark.slow
def test_a_batch_norm_critic(hook, due):
    trainer = tiny.ppo_trainer(ClipPPOLoss(make_actor(), make_critic(nn.BatchNorm1d(8))))
    hook().register(trainer)
    for epoch in watch.train(trainer):
        close(epoch.seen["advantage"], standardized(due(epoch).gae()))


@pytest.mark.slow
def test_workers_whose_steps_are_joined_along_time():
    loss = ppo_loss()
    collector = MultiSyncCollector(
        [partial(tiny.Walk, 2)] * 2, loss.actor_network, frames_per_batch=ROWS, cat_results=-1
    )
    trainer = tiny.plain_trainer(chosen(loss), collector=collector, rollouts=1)
    RolloutValueHook().register(trainer)
    first = watch.train(trainer)[0]
    assert not first.rollout["next", "done"][:, tiny.STEPS - 1].all()
    by_worker = first.rollout.split(tiny.STEPS, dim=1)
    expected = [oracles.rollout_gae(first.critic, part, GAMMA, LMBDA) for part in by_worker]
    close(first.minibatches[0]["advantage"], torch.cat(expected, dim=1))
