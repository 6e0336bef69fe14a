"""Advantages on each minibatch, and minibatches that keep their trajectories, on real trainers."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from tensordict.nn import CompositeDistribution, ProbabilisticTensorDictSequential, TensorDictModule
from torch import nn
from torchrl.checkpoint import Checkpoint
from torchrl.data import LazyTensorStorage, PrioritizedSampler, RandomSampler
from torchrl.envs import InitTracker
from torchrl.modules import GRUModule, LSTMModule, ProbabilisticActor, RunningValueNorm
from torchrl.objectives import A2CLoss, ClipPPOLoss, KLPENPPOLoss, ReinforceLoss
from torchrl.objectives.value import GAE, TDLambdaEstimator
from torchrl.trainers import BatchSubSampler, ReplayBufferTrainer

from tests import oracles, tiny, watch
from tests.off_policy import Logs
from tests.oracles import close, standardized
from tests.tiny import EPOCHS, GAMMA, LMBDA, MINIBATCH, ROWS, gae_for, make_buffer, ppo_loss
from tests.value import test_hooks as setups
from tests.value.test_errors import refused_at_setup, stops_before_any_update
from torchrl_ext import (
    EpochValueHook,
    FastGAE,
    InLossValueHook,
    RolloutValueHook,
    TrajectorySampler,
)

pytestmark = pytest.mark.slow

ALL_HOOKS = [RolloutValueHook, EpochValueHook, InLossValueHook]


def train(trainer):
    """Train, and note on each minibatch the critic of that moment and what the loss worked with."""
    loss, critics, used = trainer.loss_module, [], []
    loss.register_forward_pre_hook(lambda *_: critics.append(copy.deepcopy(loss.critic_network)))
    if hasattr(loss, "loss_critic"):
        inner = loss.loss_critic
        loss.loss_critic = lambda batch: used.append(batch.detach().clone()) or inner(batch)
    epochs = watch.train(trainer)
    minibatches = [(epoch, batch) for epoch in epochs for batch in epoch.minibatches]
    rows = zip(minibatches, critics, used or [batch for _, batch in minibatches], strict=True)
    return epochs, [(epoch, critic, batch) for (epoch, _), critic, batch in rows]


def plain_loop(epoch, critic, batch, slice_len=None, gamma=GAMMA, lmbda=LMBDA, **keys):
    """The advantages of a batch's rows, from GAE on each segment of the rollout by itself."""
    rows, wanted = watch.in_order(epoch.rollout), places(batch).flatten().tolist()
    answers = {}
    for segment in segments_of(rows, slice_len):
        if not set(segment).isdisjoint(wanted):
            found = oracles.rollout_gae(critic, rows[segment], gamma, lmbda, **keys)
            answers.update(zip(segment, found, strict=True))
    return torch.stack([answers[row] for row in wanted])


def segments_of(rows, slice_len):
    return oracles.pieces(list(enumerate(rows["collector", "traj_ids"].tolist())), slice_len)


def places(batch):
    return batch[watch.ROW] % ROWS


def check(trainer, slice_len=None, normalized=False, key="advantage", oracle=None):
    epochs, minibatches = train(trainer)
    assert len(epochs) == 2 * EPOCHS
    for epoch in epochs:
        assert places(epoch.seen).tolist() == list(range(ROWS))
    for epoch, critic, batch in minibatches:
        expected = plain_loop(epoch, critic, batch, slice_len, **oracle or {})
        expected = expected.reshape(batch[key].shape)
        close(batch[key], standardized(expected) if normalized and len(batch) > 1 else expected)
    return epochs


@pytest.mark.parametrize(
    ("build", "slice_len"),
    [
        *[(build, None) for build in setups.NORMALIZING + setups.RAW],
        *[(build, 2) for build in (setups.direct, setups.without_buffer, setups.from_env)],
    ],
)
def test_each_minibatch_gets_its_segments_advantages_from_the_newest_critic(build, slice_len):
    trainer = build()
    InLossValueHook(slice_len=slice_len).register(trainer)
    epochs = check(trainer, slice_len, normalized=build in setups.NORMALIZING)
    assert all("advantage" not in batch for epoch in epochs for batch in epoch.minibatches)


@pytest.mark.parametrize(("envs", "batch_size"), [(0, 7), (1, 48), (3, 1), (16, 5)])
def test_with_a_frozen_critic_they_are_the_rollout_s(envs, batch_size):
    loss = ppo_loss()
    trainer = tiny.ppo_trainer(
        loss,
        env=tiny.Walk(envs),
        gae=gae_for(loss),
        replay_buffer=make_buffer(60, batch_size),
        rollouts=1,
    )
    trainer.optimizer.param_groups[0]["params"] = list(loss.actor_network.parameters())
    InLossValueHook().register(trainer)
    for epoch, _, batch in train(trainer)[1]:
        close(batch["advantage"], epoch.first.gae()[places(batch)])


@pytest.mark.parametrize("cls", [ClipPPOLoss, KLPENPPOLoss, A2CLoss, ReinforceLoss])
def test_torchrl_s_losses_call_it_themselves(cls):
    loss = cls(tiny.make_actor(), tiny.make_critic())
    trainer = tiny.ppo_trainer(loss, gae=gae_for(loss))
    entries = set(loss.state_dict())
    InLossValueHook(slice_len=3).register(trainer)
    assert all("advantage" not in batch for batch in check(trainer, 3)[0].minibatches)
    close([loss.value_estimator.gamma, loss.value_estimator.lmbda], [GAMMA, LMBDA])
    assert set(loss.state_dict()) == entries


@pytest.mark.parametrize("buffer", [False, True])
def test_a_loss_of_one_s_own_finds_them_in_the_minibatch(buffer):
    trainer = tiny.plain_trainer(tiny.Regression(), optim_steps_per_batch=3 if buffer else 1)
    if buffer:
        ReplayBufferTrainer(make_buffer(), flatten_tensordicts=True).register(trainer)
    InLossValueHook(gae_for(trainer.loss_module)).register(trainer)
    check(trainer)
    assert trainer.optim_steps_per_batch == (3 if buffer else 1)


@pytest.mark.parametrize(
    "make",
    [
        partial(gae_for, cls=TDLambdaEstimator),
        partial(gae_for, cls=tiny.MyGAE),
        partial(gae_for, time_dim=1),
        lambda loss: lambda batch: gae_for(loss)(batch),
    ],
    ids=["TD(lambda)", "subclass", "time_dim", "function"],
)
def test_other_estimators(make):
    trainer = tiny.ppo_trainer(ppo_loss(clip_value=0.2))
    InLossValueHook(make(trainer.loss_module), slice_len=2).register(trainer)
    check(trainer, 2)


def test_the_estimator_runs_once_per_minibatch_and_never_on_the_rollout():
    loss, shapes = ppo_loss(), []
    gae = gae_for(loss)
    gae.register_forward_hook(lambda _, args, __: shapes.append(args[0].shape))
    trainer = tiny.ppo_trainer(loss, gae=gae)
    InLossValueHook().register(trainer)
    epochs = watch.train(trainer)
    assert shapes == [batch.shape for epoch in epochs for batch in epoch.minibatches]


@pytest.mark.parametrize("stage", ["batch_process", "pre_epoch", "process_optim_batch"])
def test_a_leftover_advantage_is_cleared(stage):
    trainer = setups.plain_with_buffer()
    InLossValueHook().register(trainer)
    trainer.register_op(stage, lambda b: b.set("advantage", torch.ones(*b.shape, 1)))
    check(trainer)


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("options", [{}, {"replay_buffer": None, "optim_steps_per_batch": 3}])
def test_value_clipping_stays_anchored_to_the_rollout_s_first_values(hidden, options):
    loss, fractions = ppo_loss(clip_value=0.01), []
    loss.register_forward_hook(lambda _, __, out: fractions.append(out["value_clip_fraction"]))
    trainer = tiny.ppo_trainer(loss, **options)
    InLossValueHook((lambda batch: gae_for(loss)(batch)) if hidden else None).register(trainer)
    for epoch, _, batch in train(trainer)[1]:
        first = epoch.ordered(oracles.values(epoch.first.critic, epoch.rollout)[0])
        close(batch["state_value"], first[places(batch)])
    assert fractions[0] == 0 and fractions[3] > 0.5


def test_keys_renamed_on_the_loss_alone():
    loss = ClipPPOLoss(tiny.make_actor(), tiny.make_critic(key=("critic", "v")))
    loss.set_keys(advantage=("ppo", "adv"), value_target="returns", value=("critic", "v"))
    trainer = tiny.ppo_trainer(loss, gae=gae_for(loss))
    InLossValueHook().register(trainer)
    check(trainer, key=("ppo", "adv"), oracle={"key": ("critic", "v")})


def test_a_renamed_done_flag_is_marked_too():
    loss = ppo_loss()
    trainer = tiny.ppo_trainer(loss, gae=gae_for(loss), done_key="over", enable_logging=False)
    trainer.register_op(
        "batch_process", lambda b: b.set(("next", "over"), b["next", "done"].clone())
    )
    InLossValueHook(slice_len=2).register(trainer)
    check(trainer, 2)


@pytest.mark.parametrize("build", [setups.plain_with_buffer, setups.plain])
@pytest.mark.parametrize("ids", ["none", "each environment's own"])
def test_environments_stay_apart_whatever_the_ids(build, ids):
    trainer = build()

    def spoil_ids(batch):  # once the test has its copy
        batch["collector", "traj_ids"] = (batch["age"] == 0).squeeze(-1).cumsum(1)
        if ids == "none":
            batch.exclude("collector", inplace=True)

    trainer.register_op("pre_epoch_log", spoil_ids)
    InLossValueHook(slice_len=3).register(trainer)
    check(trainer, 3)


@pytest.mark.parametrize(("ndim", "slice_len"), [(1, None), (1, 2), (2, 2)])
def test_a_buffer_that_does_not_flatten(ndim, slice_len):
    trainer = tiny.plain_trainer(setups.chosen(ppo_loss()), optim_steps_per_batch=None)
    storage = LazyTensorStorage(ROWS if ndim == 2 else tiny.ENVS, ndim=ndim)
    ReplayBufferTrainer(
        make_buffer(storage=storage, batch_size=2 if ndim == 1 else MINIBATCH)
    ).register(trainer)
    InLossValueHook(slice_len=slice_len).register(trainer)
    check(trainer, slice_len)


@pytest.mark.filterwarnings("ignore:Sampler is not a SamplerWithoutReplacement")
@pytest.mark.parametrize(
    ("options", "slice_len"),
    [
        (lambda: {"sampler": RandomSampler()}, None),
        (lambda: {"sampler": TrajectorySampler(2)}, 2),
        (lambda: {"prefetch": 2}, None),
    ],
)
def test_other_buffers(options, slice_len):
    loss = ppo_loss()
    trainer = tiny.ppo_trainer(loss, gae=gae_for(loss), replay_buffer=make_buffer(**options()))
    InLossValueHook().register(trainer)
    check(trainer, slice_len)


@pytest.mark.parametrize("buffer", [False, True])
def test_the_epoch_hook_keeps_environments_without_ids_apart_too(buffer):
    if buffer:
        trainer = tiny.ppo_trainer(replay_buffer=make_buffer(sampler=TrajectorySampler()))
    else:
        trainer = tiny.from_env_trainer(sub_traj_len=5, minibatch_size=15)
    # Nor do the observations show where an environment ends.
    trainer.register_op("batch_process", lambda batch: batch["observation"].zero_())
    trainer.register_op("batch_process", lambda batch: batch["next", "observation"].zero_())
    trainer.register_op("batch_process", lambda batch: batch.exclude("collector"))
    EpochValueHook().register(trainer)
    for batch in watch.train(trainer)[0].minibatches:
        goes_on = ~batch["next", "done"].flatten()[:-1]
        assert (batch[watch.ROW].diff()[goes_on] == tiny.ENVS).all()


def test_time_as_the_rollout_s_first_dimension():
    loss = ppo_loss()
    trainer = tiny.ppo_trainer(loss, gae=gae_for(loss, time_dim=0))
    trainer.register_op("batch_process", lambda b: b.transpose(0, 1).contiguous().rename(None))
    InLossValueHook(slice_len=3).register(trainer)
    check(trainer, 3)


def test_padding():
    trainer = tiny.from_env_trainer(collector_kwargs={"split_trajs": True})
    InLossValueHook().register(trainer)
    check(trainer)


def test_a_second_critic_in_the_loss_beside_a_first_per_rollout():
    trainer = setups.from_env()
    trainer.register_op("batch_process", lambda b: b.set(("next", "cost"), b["next", "age"]))
    critic = tiny.make_critic(key="cost_value")
    cost = FastGAE(gamma=0.5, lmbda=1.0, value_network=critic)
    cost.set_keys(reward="cost", value="cost_value", advantage="cost_adv", value_target="cost_to")
    InLossValueHook(cost, slice_len=2).register(trainer)
    RolloutValueHook().register(trainer)
    for epoch in watch.train(trainer):
        close(epoch.seen["advantage"], epoch.first.gae())
        expected = plain_loop(
            epoch, critic, epoch.seen, 2, 0.5, 1.0, key="cost_value", reward="cost"
        )
        close(epoch.seen["cost_adv"], expected)


@pytest.mark.parametrize("hook", ALL_HOOKS)
def test_agents_in_minibatches_of_a_single_row(hook):
    group = ("agents",)
    trainer = tiny.from_env_trainer(
        tiny.Walk(agents=2),
        actor=tiny.make_actor(group),
        critic=tiny.make_critic(group=group),
        sub_traj_len=2,
        minibatch_size=2,
        rollouts=1,
        loss_kwargs={"normalize_advantage_exclude_dims": (-2,)},
    )
    hook().register(trainer)
    _, minibatches = train(trainer)
    assert {len(batch) for _, _, batch in minibatches} == {1, 2}
    assert watch.weights(trainer).isfinite().all() and trainer.loss_module.normalize_advantage
    for epoch, critic, batch in minibatches[:9] if hook is InLossValueHook else []:
        expected = plain_loop(epoch, critic, batch, 2, reward=("agents", "reward"))
        close(batch["advantage"], expected)


@pytest.mark.parametrize("own_forward", [False, True])
def test_an_advantage_norm_moves_with_each_minibatch(own_forward):
    class Mine(ClipPPOLoss):
        def forward(self, batch):
            return super().forward(batch)

    norm = RunningValueNorm()
    expected = copy.deepcopy(norm)
    cls = Mine if own_forward else ClipPPOLoss
    trainer = tiny.ppo_trainer(cls(tiny.make_actor(), tiny.make_critic(), advantage_norm=norm))
    InLossValueHook().register(trainer)
    for _, _, batch in train(trainer)[1]:
        expected.update(batch["value_target"])
    close(norm.scale(), expected.scale())


@pytest.mark.filterwarnings("ignore:You are using a composite distribution")
def test_per_row_metrics_of_a_composite_policy_are_averaged():
    network = TensorDictModule(nn.Linear(3, 2), ["observation"], [("params", "action", "logits")])
    actor = ProbabilisticActor(
        network,
        in_keys=["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": {"action": torch.distributions.Categorical}},
        return_log_prob=True,
    )
    loss = ClipPPOLoss(actor, tiny.make_critic())
    trainer = tiny.ppo_trainer(loss, gae=gae_for(loss))
    InLossValueHook().register(trainer)
    minibatch = check(trainer)[0].minibatches[0]
    assert len(loss(minibatch)["composite_entropy"]) == len(minibatch)  # as before training


def test_logs_cover_the_first_epoch():
    trainer = tiny.ppo_trainer(logger=Logs(), log_interval=0, enable_logging=False, rollouts=1)
    InLossValueHook().register(trainer)
    epochs, minibatches = train(trainer)
    first = minibatches[: len(epochs[0].minibatches)]
    raw = torch.cat([plain_loop(*minibatch) for minibatch in first])
    close(trainer.logger.values["advantage/mean"], [raw.mean()])
    close(trainer.logger.values["advantage/std"], [raw.std(correction=0)])


@pytest.mark.parametrize("first_hook", [InLossValueHook, EpochValueHook])
def test_resuming(first_hook, tmp_path):
    def build(hook, rollouts):
        loss = ppo_loss()
        files = {"checkpoint": Checkpoint(), "save_trainer_file": tmp_path / "saved"}
        trainer = tiny.ppo_trainer(loss, gae=gae_for(loss), rollouts=rollouts, **files)
        hook().register(trainer)
        return trainer

    build(first_hook, 1).train()
    check(build(InLossValueHook, 3).load_from_file(tmp_path / "saved"))


def test_the_loss_goes_on_to_another_trainer():
    first = tiny.from_env_trainer(loss_kwargs={"normalize_advantage": False})
    InLossValueHook().register(first)
    first.train()
    second = tiny.plain_trainer(copy.deepcopy(first.loss_module))
    InLossValueHook().register(second)
    check(second)


def recurrent_parts(kind, **kwargs):
    cls = {"gru": GRUModule, "lstm": LSTMModule}[kind]
    rnn = cls(input_size=3, hidden_size=5, in_key="observation", out_key="memory", **kwargs)
    env = tiny.Walk().append_transform(InitTracker()).append_transform(rnn.make_tensordict_primer())
    head = TensorDictModule(nn.Linear(5, 2), ["memory"], ["logits"])
    actor = ProbabilisticTensorDictSequential(rnn, head, tiny.make_actor()[-1])
    critic = tiny.recurrent_critic(kind)
    critic.module[0] = rnn
    return env, actor, critic


@pytest.mark.parametrize(
    ("hook", "source", "kind", "options"),
    [
        (RolloutValueHook, "sub_traj_len", "gru", {}),
        (RolloutValueHook, "buffer", "lstm", {}),
        (EpochValueHook, "sub_traj_len", "lstm", {}),
        (EpochValueHook, "buffer", "gru", {}),
        (InLossValueHook, "sub_traj_len", "gru", {"recurrent_backend": "scan"}),
        (InLossValueHook, "buffer", "lstm", {}),
    ],
)
def test_a_recurrent_policy_starts_each_rollout_at_a_ratio_of_1(hook, kind, options, source):
    env, actor, critic = recurrent_parts(kind, **options)
    if source == "buffer":
        loss = ClipPPOLoss(actor, critic)
        buffer = make_buffer(sampler=TrajectorySampler(2))
        trainer = tiny.ppo_trainer(loss, env=env, gae=gae_for(loss), replay_buffer=buffer)
    else:
        unnormalized = {"normalize_advantage": False}
        trainer = tiny.from_env_trainer(
            env, actor=actor, critic=critic, sub_traj_len=2, loss_kwargs=unnormalized
        )
    ratios = []
    trainer.loss_module.register_forward_hook(
        lambda _, __, out: ratios.append(torch.stack([out["max_ratio"], out["mean_ratio"]]))
    )
    hook().register(trainer)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(unrelated rows|from one segment)")
        epochs, minibatches = train(trainer)

    firsts = [0, sum(len(epoch.minibatches) for epoch in epochs[:EPOCHS])]
    for first in firsts:
        epoch, _, batch = minibatches[first]
        assert (batch["is_init"] & (batch["age"] > 0)).any()  # slices that begin mid-episode
        close(ratios[first], [1, 1], 5e-6)
        assert (ratios[first + 1] - 1).abs().max() > 1e-3
    for epoch in epochs:
        starts = places(epoch.seen)[epoch.seen["is_init"].flatten()].tolist()
        assert places(epoch.seen).tolist() == list(range(ROWS))
        assert starts == [segment[0] for segment in segments_of(watch.in_order(epoch.rollout), 2)]
        assert max(map(len, epoch.minibatches)) <= MINIBATCH
    epoch, critic, batch = minibatches[-1]
    if hook is InLossValueHook:
        given = epoch.minibatches[-1].unsqueeze(0)
        expected = oracles.gae_from_values(
            given, *oracles.recurrent_values(critic, given), GAMMA, LMBDA
        )
    else:
        critic = (epoch.first if hook is RolloutValueHook else epoch).critic
        values = oracles.recurrent_values(critic, epoch.rollout)
        expected = oracles.gae_from_values(epoch.rollout, *values, GAMMA, LMBDA)
        expected = epoch.ordered(expected)[places(batch)]
    close(batch["advantage"], expected)


@pytest.mark.parametrize(("given", "used"), [(None, 4), (3, 3)])
def test_it_replaces_a_plain_trainer_s_windows(given, used):
    trainer = tiny.plain_trainer(setups.chosen(ppo_loss()), optim_steps_per_batch=6)
    BatchSubSampler(8, sub_traj_len=4).register(trainer)
    InLossValueHook(slice_len=given).register(trainer)
    check(trainer, used)


class TestErrors:
    @pytest.mark.parametrize("slice_len", [0, -1, True, 2.5, "4"])
    def test_slice_len(self, slice_len):
        with pytest.raises((TypeError, ValueError), match=r"^slice_len"):
            InLossValueHook(slice_len=slice_len)

    def test_a_buffer_with_other_slices(self):
        trainer = tiny.ppo_trainer(replay_buffer=make_buffer(sampler=TrajectorySampler(2)))
        refused_at_setup(trainer, InLossValueHook(slice_len=3), "needs slice_len=3.*has 2")

    @pytest.mark.filterwarnings("ignore:Sampler is not a SamplerWithoutReplacement")
    def test_a_prioritized_buffer(self):
        buffer = make_buffer(sampler=PrioritizedSampler(ROWS, 1.0, 1.0))
        refused_at_setup(tiny.ppo_trainer(replay_buffer=buffer), InLossValueHook(), "Prioritized")

    def test_a_refusal_leaves_the_sampler_and_the_loss(self):
        trainer = tiny.ppo_trainer(optim_steps_per_batch=2)
        sampler = trainer.replay_buffer.sampler
        refused_at_setup(trainer, InLossValueHook(), "takes 3 steps")
        assert trainer.replay_buffer.sampler is sampler
        assert type(trainer.loss_module.value_estimator) is GAE

    def test_windows_that_are_not_one_pass(self):
        trainer = tiny.plain_trainer(optim_steps_per_batch=5)
        BatchSubSampler(8, sub_traj_len=4).register(trainer)
        refused_at_setup(trainer, InLossValueHook(), "takes 6 steps")

    @pytest.mark.parametrize("hook", ALL_HOOKS)
    def test_excluded_dimensions_of_a_minibatch_that_is_now_flat(self, hook):
        options = {"normalize_advantage_exclude_dims": (2,)}
        trainer = tiny.from_env_trainer(sub_traj_len=4, loss_kwargs=options)
        refused_at_setup(trainer, hook(), "makes flat")

    def test_an_estimator_that_ignores_the_next_observation_at_a_cut(self):
        trainer = tiny.ppo_trainer()
        hook = InLossValueHook(gae_for(trainer.loss_module, auto_reset_env=True))
        refused_at_setup(trainer, hook, "auto_reset_env")

    def test_two_hooks_with_other_slices(self):
        trainer = tiny.ppo_trainer()
        cost = FastGAE(gamma=0.5, lmbda=0.5, value_network=tiny.make_critic(key="cost_value"))
        cost.set_keys(value="cost_value", advantage="cost_adv", value_target="cost_target")
        InLossValueHook(cost, slice_len=2).register(trainer)
        refused_at_setup(trainer, InLossValueHook(), "slice_len of None and 2")

    @pytest.mark.parametrize("keys", [[], ["collector"]], ids=["ids", "no ids"])
    def test_an_op_that_shuffles_the_rows(self, keys):
        trainer = setups.plain()
        trainer.register_op("batch_process", lambda batch: batch.exclude(*keys))
        trainer.register_op("process_optim_batch", lambda b: b.reshape(-1)[torch.randperm(ROWS)])
        InLossValueHook().register(trainer)
        stops_before_any_update(trainer, "shuffled or interleaved")

    def test_a_nan_reward(self):
        trainer = tiny.ppo_trainer()
        trainer.register_op("batch_process", lambda b: b["next", "reward"].fill_(torch.nan))
        InLossValueHook().register(trainer)
        stops_before_any_update(trainer, r"'reward'\) is nan at row \[0, 0\] of the rollout")

    def test_a_bare_rnn(self):
        rnn = TensorDictModule(
            nn.GRU(3, 1, batch_first=True), ["observation"], ["state_value", "_"]
        )
        trainer = tiny.ppo_trainer(ClipPPOLoss(tiny.make_actor(), rnn))
        InLossValueHook().register(trainer)
        with pytest.raises(ValueError, match="from one segment"):
            trainer.train()


@pytest.mark.parametrize("as_function", [False, True])
def test_the_loss_can_be_saved_during_and_after_training(as_function):
    trainer, copies = tiny.ppo_trainer(rollouts=1), []
    loss, gae = trainer.loss_module, gae_for(trainer.loss_module)
    trainer.register_op("post_steps", lambda: copies.append(copy.deepcopy(loss)))
    InLossValueHook((lambda batch: gae(batch)) if as_function else gae).register(trainer)
    trainer.train()
    for saved in (*copies, pickle.loads(pickle.dumps(loss))):
        close(saved.value_estimator.gamma, 0.99 if as_function else GAMMA)
        assert saved.value_estimator.value_network is saved.critic_network
