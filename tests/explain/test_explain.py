"""``explain`` says what a run then does, and changes nothing."""

import copy
import itertools
import pickle
import re
import warnings
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import RandomSampler
from torchrl.objectives import A2CLoss, ReinforceLoss
from torchrl.objectives.value import TD0Estimator, VTrace
from torchrl.trainers import (
    DefaultOptimizationStepper,
    ValueEstimatorHook,
    algorithms,
)

from tests import gyms, off_policy, policies, tiny, watch
from tests.off_policy import Hard, Run, add, make_trainer
from tests.tiny import MINIBATCH, ROWS, ppo_loss, ppo_trainer
from tests.update.trainers import own_loss
from torchrl_ext import (
    EpisodeStatsHook,
    EpochValueHook,
    FastCollectHook,
    FastUpdateHook,
    InLossValueHook,
    LogProbCheckHook,
    RolloutValueHook,
    TargetKLHook,
    TargetSyncHook,
    ThrottledOptimizerHook,
    VectorCollector,
    explain,
)
from torchrl_ext.host.trainers import STAGES, ops_at
from torchrl_ext.loop.plans import Plan

ROLLOUTS = 2


def rows_of(trainer):
    """Read the printed table: for each label, the texts of its rows."""
    rows = defaultdict(list)
    for row in re.split(r"\n  (?=\S)", str(explain(trainer)))[1:]:
        label, text = row.split("  ", maxsplit=1)
        rows[label].append(" ".join(text.split()))
    return rows


def assert_says(trainer, expected):
    """Each label of ``expected`` has one row, with all of those phrases."""
    rows = rows_of(trainer)
    for label, phrases in expected.items():
        [row] = rows[label]
        assert [phrase for phrase in phrases if phrase not in row] == [], row


def on_policy(make=ppo_trainer, **kwargs):
    return make(rollouts=ROLLOUTS, **kwargs)


def like_ppo(name, cls):
    loss, frames = cls(tiny.make_actor(), tiny.make_critic()), ROLLOUTS * ROWS
    return getattr(algorithms, name)(
        collector=Collector(tiny.Walk(), loss.actor_network, frames_per_batch=ROWS),
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        total_frames=frames,
        frame_skip=1,
        replay_buffer=tiny.make_buffer(),
        optim_steps_per_batch=None,
        progress_bar=False,
    )


def late_estimator():
    trainer = on_policy(add_gae=False)
    ValueEstimatorHook(tiny.gae_for(trainer.loss_module)).register(trainer)
    return trainer


ON_POLICY = {
    "PPO": on_policy,
    "A2C": partial(like_ppo, "A2CTrainer", A2CLoss),
    "REINFORCE": partial(like_ppo, "ReinforceTrainer", ReinforceLoss),
    "from_env": partial(on_policy, tiny.from_env_trainer),
    "windows": partial(on_policy, tiny.from_env_trainer, sub_traj_len=1),
    "plain": partial(on_policy, tiny.plain_trainer, optim_steps_per_batch=2),
    "no GAE": partial(on_policy, add_gae=False),
    "late estimator": late_estimator,
    "uneven": lambda: on_policy(replay_buffer=tiny.make_buffer(batch_size=20)),
    "exactly a pass": partial(on_policy, optim_steps_per_batch=ROWS // MINIBATCH),
    "part of a pass": partial(on_policy, optim_steps_per_batch=2),
    "replacement": lambda: on_policy(
        replay_buffer=tiny.make_buffer(sampler=RandomSampler()), optim_steps_per_batch=5
    ),
}
VALUE_HOOKS = [RolloutValueHook, EpochValueHook, InLossValueHook]
HOOKED = [
    *itertools.product(["PPO", "from_env", "windows", "plain", "no GAE", "uneven"], VALUE_HOOKS),
    ("A2C", InLossValueHook),
    ("REINFORCE", EpochValueHook),
]
DEFAULT_RATES = "discarded gamma and lmbda"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "value_hook"),
    [(name, None) for name in ON_POLICY] + HOOKED,
)
def test_an_on_policy_run_does_what_was_said(name, value_hook):
    trainer = ON_POLICY[name]()
    explanation = explain(add(trainer, value_hook(ignore=DEFAULT_RATES)) if value_hook else trainer)
    estimates, sizes = [], []

    def on_call(module, args):
        if isinstance(module, tiny.GAE):
            estimates.append(1)
        elif module is trainer.loss_module:
            sizes.append(args[0].batch_size.numel())

    with nn.modules.module.register_module_forward_pre_hook(on_call):
        trainer.train()
    pieces = value_hook is InLossValueHook and name not in ("plain", "windows")
    assert ("at least" in str(explanation)) >= pieces
    if pieces:
        assert len(sizes) == len(estimates) >= explanation.updates_per_rollout * ROLLOUTS
        assert explanation.estimates_per_rollout == explanation.updates_per_rollout
    else:
        assert len(sizes) == explanation.updates_per_rollout * ROLLOUTS
        assert len(estimates) == explanation.estimates_per_rollout * ROLLOUTS
    assert sum(sizes) == explanation.uses_per_transition * ROWS * ROLLOUTS
    assert explain(trainer).updates_per_rollout == explanation.updates_per_rollout


def test_slices_of_a_whole_rollout_are_used_in_every_update():
    trainer = add(ON_POLICY["plain"](), InLossValueHook(slice_len=2))
    explanation, epochs = explain(trainer), watch.train(trainer)
    assert explanation.uses_per_transition * ROWS * ROLLOUTS == sum(
        len(epoch.seen) for epoch in epochs
    )


def test_an_asynchronous_trainer_has_no_number_of_updates_per_rollout():
    assert explain(make_trainer(owned=True, async_collection=True)).updates_per_rollout is None


def hard(loss):
    return Hard(loss, value_network_update_interval=4)


PACINGS = {
    "stock": lambda: [],
    "throttle": lambda: [ThrottledOptimizerHook(train_freq=3)],
    "sync": lambda: [TargetSyncHook(12, "transitions")],
    "both": lambda: [ThrottledOptimizerHook(train_freq=4), TargetSyncHook(3, "updates")],
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:targets move too often")
@pytest.mark.parametrize(
    ("kind", "pacing"),
    [
        *itertools.product(off_policy.KINDS, ["stock", "both"]),
        *itertools.product(["DQN", "TD3", "plain"], ["throttle", "sync"]),
    ],
)
def test_an_off_policy_run_does_what_was_said(kind, pacing):
    epochs = {"num_epochs": 2} if kind in ("TD3", "plain") else {}
    trainer = make_trainer(kind, frames=48, updater=hard, optim_steps_per_batch=3, **epochs)
    explanation = explain(add(trainer, *PACINGS[pacing]()))
    run = Run(trainer)
    targets = [target for _, target in run.weights]
    changes = sum(not torch.equal(a, b) for a, b in itertools.pairwise(targets))
    assert run.updates == explanation.updates_per_rollout * 8
    assert run.updates * off_policy.BATCH == explanation.uses_per_transition * 48
    assert len(trainer.buffer) == explanation.copies_per_transition * 48
    assert (
        changes
        == run.updates / explanation.updates_per_sync
        == 48 / explanation.transitions_per_sync
    )
    assert explanation.estimates_per_rollout == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "rate",
    [{"train_freq": 12, "gradient_steps": 5}, {"updates_per_transition": 3}, {"train_freq": 4}, {}],
)
def test_a_target_holds_still_through_a_group_of_updates(rate):
    hooks = [TargetSyncHook(1, "transitions"), *([ThrottledOptimizerHook(**rate)] if rate else [])]
    trainer = add(make_trainer(frames=48, updater=hard, optim_steps_per_batch=3), *hooks)
    explanation, run = explain(trainer), Run(trainer)
    targets = {tuple(target.tolist()) for _, target in run.weights[:-1]}
    assert (
        len(targets)
        == run.updates / explanation.updates_per_sync
        == 48 / explanation.transitions_per_sync
    )
    assert explain(trainer).updates_per_sync == explanation.updates_per_sync


def test_the_lost_warm_up_is_counted_right():
    trainer = make_trainer(frames=36, warm_up=18)
    [finding] = [found for found in explain(trainer).findings if found.trap == "lost warm-up"]
    trainer.train()
    assert f"the first {36 - len(trainer.buffer)} transitions" in finding.evidence


def test_the_table_of_a_ppo_trainer():
    hooks = RolloutValueHook(), TargetKLHook(0.02), LogProbCheckHook()
    trainer = add(tiny.from_env_trainer(), *hooks)
    assert str(explain(trainer)).startswith("PPOTrainer with ClipPPOLoss\n")
    expected = {
        "rollout": ["48 transitions"],
        "advantage": ["once per rollout", "GAE(gamma=0.9, lmbda=0.7)", "run as FastGAE"],
        "normalised": ["over the rollout, once"],
        "updates": ["9 updates per rollout", "3 epochs", "16 rows", "KL exceeds 0.02"],
        "each transition": ["3 times, in shuffled rows"],
        "stored": ["nothing older"],
        "ratio": ["checked on each rollout"],
        "findings": ["none"],
    }
    assert_says(trainer, expected)


def test_the_table_of_a_dqn_trainer():
    trainer = make_trainer(updater=hard, warm_up=12, frames=50_000)
    add(trainer, ThrottledOptimizerHook(train_freq=4), TargetSyncHook(10_000, "transitions"))
    expected = {
        "rollout": ["6 transitions"],
        "updates": ["1.5 updates per rollout", "0.25 updates per transition", "first 12", "4 rows"],
        "each transition": ["1 time on average", "RandomSampler"],
        "stored": ["every transition, once", "1,000 rows"],
        "target": ["a copy", "every 2,500 updates", "every 10,000 transitions"],
        "findings": ["none"],
    }
    assert_says(trainer, expected)


def test_each_workaround_in_the_hooks_plans_is_printed_once():
    class First(TargetKLHook):
        def _plan(self, family, facts):
            return Plan(edits=[], fixes=["Only one needs this.", "Both need this."])

    class Second(LogProbCheckHook):
        def _plan(self, family, facts):
            return Plan(edits=[], fixes=["Both need this."])

    assert "workaround" not in rows_of(ppo_trainer())
    rows = rows_of(add(ppo_trainer(), First(0.1), Second()))["workaround"]
    assert rows.count("Only one needs this.") == rows.count("Both need this.") == 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (ppo_trainer, "before every epoch, by GAE(gamma=0.9, lmbda=0.7) normalised over the roll"),
        (tiny.from_env_trainer, "over each minibatch, by the loss"),
        (partial(ppo_trainer, add_gae=False), "in the loss, on each minibatch, by GAE(gamma=0.99,"),
        (late_estimator, "too late for the buffer"),
        (lambda: with_estimator(tiny.MyGAE, EpochValueHook()), "a subclass may do anything"),
    ],
)
def test_it_says_when_and_with_what(make, words):
    assert words in " ".join(str(explain(make())).split())


def with_estimator(cls, *hooks, loss=None, **kwargs):
    loss = ppo_loss() if loss is None else loss
    if cls is VTrace:
        kwargs["actor_network"] = loss.actor_network
    elif cls is not TD0Estimator:
        kwargs.setdefault("lmbda", 0.7)
    gae = cls(gamma=0.9, value_network=loss.critic_network, **kwargs)
    return add(ppo_trainer(loss, gae=gae), *hooks)


def changed(trainer, **attributes):
    vars(trainer).update(attributes)
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize("value_hook", VALUE_HOOKS)
@pytest.mark.parametrize("name", [name for name in policies.HEALTHY if name != "padded"])
def test_a_sound_on_policy_setup_has_no_findings(name, value_hook):
    explanation = explain(add(policies.HEALTHY[name](), value_hook(), LogProbCheckHook()))
    assert (explanation.findings, explanation.unknown) == ([], [])


@pytest.mark.parametrize("kind", off_policy.KINDS)
def test_a_sound_off_policy_setup_has_no_findings(kind):
    explanation = explain(add(make_trainer(kind, warm_up=12), *PACINGS["both"]()))
    assert (explanation.findings, explanation.unknown) == ([], [])


def test_a_sound_setup_needs_no_hook():
    trainer = tiny.plain_trainer()
    ValueEstimatorHook(tiny.gae_for(trainer.loss_module)).register(trainer)
    assert explain(trainer).findings == []


def test_the_user_s_own_code_is_listed():
    class Mine(DefaultOptimizationStepper):
        pass

    def shape_rewards(batch):
        return batch

    trainer = changed(ppo_trainer(add_gae=False), optimization_stepper=Mine())
    trainer.register_op("batch_process", shape_rewards)
    explanation = explain(trainer)
    assert explanation.unknown == ["Mine as the stepper", "shape_rewards at 'batch_process'"]
    [row] = rows_of(trainer)["your code"]
    assert row.startswith(", ".join(explanation.unknown)) and "unknown" not in row
    assert "unless shape_rewards at 'batch_process' writes" in str(explanation.findings)


@pytest.mark.parametrize("hooks", [[], [EpochValueHook]])
def test_rates_that_differ_from_step_to_step_are_given_as_a_range(hooks):
    loss, rates = ppo_loss(), torch.linspace(0.5, 0.75, ROWS).view(tiny.ENVS, -1, 1)
    gae = tiny.GAE(gamma=rates, lmbda=rates / 2, value_network=loss.critic_network, vectorized=True)
    trainer = add(ppo_trainer(loss, gae=gae), *(hook() for hook in hooks))
    assert "GAE(gamma=0.5 to 0.75, lmbda=0.25 to 0.375)" in " ".join(str(explain(trainer)).split())


def test_it_renders_in_a_notebook():
    trainer = ppo_trainer()
    trainer.register_op("post_steps", lambda: None)
    page = explain(trainer)._repr_html_()
    assert page.startswith("<table>") and "&lt;lambda&gt;" in page and "48 transitions" in page


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: add(ppo_trainer(add_gae=False), InLossValueHook(ignore=DEFAULT_RATES)),
        lambda: add(tiny.from_env_trainer(), RolloutValueHook()),
        lambda: add(make_trainer(), *PACINGS["both"]()),
        tiny.plain_trainer,
    ],
)
def test_explaining_changes_nothing(make):
    def state(trainer):
        ops = [op.entry for op in ops_at(trainer, *STAGES)]
        return (
            ops,
            list(trainer.loss_module.state_dict()),
            copy.copy(vars(trainer.loss_module)).keys(),
        )

    weights = []
    for explained in (False, True):
        torch.manual_seed(0)
        trainer = make()
        before = state(trainer)
        if explained:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                explain(trainer)
        assert state(trainer) == before
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trainer.train()
        weights.append(watch.weights(trainer))
    assert torch.equal(*weights)


def test_it_says_the_same_after_the_collector_is_shut_down():
    hooks = EpochValueHook(), EpisodeStatsHook(), FastCollectHook(), FastUpdateHook()
    trainer = add(ppo_trainer(), *hooks)
    before = explain(trainer)
    trainer.train()
    after = explain(trainer)
    assert (after.findings, after.updates_per_rollout) == ([], before.updates_per_rollout)


def test_only_a_trainer_can_be_explained():
    with pytest.raises(TypeError, match="Trainer"):
        explain(ppo_loss())


TRACED = "is traced, unless the run has to fall back"


def fast_rows(trainer):
    return rows_of(trainer)["fast path"]


def test_the_fast_path_s_row_names_what_is_in_the_way():
    def vectorised(policy, **settings):
        return VectorCollector(gyms.vector(), policy, **settings)

    trainer = add(make_trainer(collector=vectorised), FastUpdateHook())
    assert fast_rows(trainer) == [f"the update {TRACED}", f"the policy {TRACED}"]
    trainer.loss_module.schedule = itertools.count()
    assert fast_rows(trainer)[0].startswith("the update runs eagerly, because loss.schedule is a")
    assert fast_rows(add(make_trainer("TD3"), FastUpdateHook())) == [f"the update {TRACED}"]
    own = make_trainer(
        "stepper", optimization_stepper=type("Own", (DefaultOptimizationStepper,), {})()
    )
    assert "Own makes the update in its own way" in fast_rows(add(own, FastUpdateHook()))[0]
    assert fast_rows(make_trainer()) == []


@pytest.mark.filterwarnings("ignore")
def test_the_fast_path_s_row_has_what_a_run_has_shown():
    trainer = add(
        own_loss(lambda loss, batch: batch["observation"].sum().tolist()), FastUpdateHook()
    )
    assert fast_rows(trainer) == [f"the update {TRACED}"]
    trainer.train()
    [row] = fast_rows(trainer)
    assert row.startswith("the update runs eagerly, because") and "Tensor.tolist" in row


def test_a_refusal_and_its_finding_have_the_same_parts():
    trainer = add(ppo_trainer(replay_buffer=tiny.make_buffer(10)), EpochValueHook())
    [finding] = [found for found in explain(trainer).findings if found.trap == "refused by a hook"]
    with pytest.raises(ValueError) as error:
        trainer.train()
    assert finding.cause == "the replay buffer holds 10 rows but a rollout has 48"
    assert finding.fix == "Build its storage with max_size=48."
    assert f"train() will raise: {error.value}" == f"{finding.consequence} {finding.fix}"
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)
