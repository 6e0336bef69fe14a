"""``explain``, ``train()`` and the loop check read one table, and so agree on every rule."""

import re
import warnings
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import SamplerWithoutReplacement
from torchrl.envs import InitTracker
from torchrl.modules import ConsistentDropoutModule
from torchrl.objectives import SoftUpdate

import torchrl_ext as ext
from tests import off_policy, policies, tiny, watch
from tests.off_policy import Run, add, make_trainer
from tests.rules import broken
from tests.rules.broken import BROKEN, sync, throttle
from tests.stock_trainers import STOCK_TRAINERS
from torchrl_ext.explain.report import forecast_of
from torchrl_ext.rules.table import RULES

pytestmark = pytest.mark.filterwarnings("ignore")

ENFORCED = [case for case in BROKEN if case.hook]
# ``ignore`` goes by name, so one run for each shows that it holds. "lag" would start workers again.
TRAINED_WHEN_IGNORED = list(
    {case.name: case for case in reversed(ENFORCED) if case.runs and case.name != "lag"}.values()
)
STOCK_ONLY = [case for case in BROKEN if not case.hook]


def names(cases):
    return [case.name for case in cases]


def finding_of(case, trainer):
    [finding] = [found for found in ext.explain(trainer).findings if found.trap == case.name]
    assert finding.severity == case.severity
    return finding


def warnings_of(trainer):
    """Train, and return the warnings about rules."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    return [warning for warning in caught if "ignore=" in str(warning.message)]


def test_every_rule_has_a_trainer_that_breaks_it():
    rules = {(rule.name, rule.severity) for rule in RULES}
    only_in_a_run = {("edit after storing", "wrong")}
    assert {(case.name, case.severity) for case in BROKEN} | only_in_a_run == rules


def test_every_rule_has_a_meaning_that_fits_in_a_table_cell():
    for rule in RULES:
        assert re.fullmatch(r"[^|\n]+\.", rule.meaning) and "``" not in rule.meaning, rule.name


@pytest.mark.slow
@pytest.mark.parametrize("case", ENFORCED, ids=names(ENFORCED))
def test_train_does_what_explain_says_unless_the_rule_is_ignored(case):
    trainer = add(case.make(), case.hook())
    finding, before = finding_of(case, trainer), watch.weights(trainer)
    message = str(finding).removesuffix(".")
    assert (case.name in ext.explain(trainer).refused) == (case.severity == "wrong")
    if case.severity == "wrong":
        with pytest.raises(ValueError, match=re.escape(message)):
            trainer.train()
        assert torch.equal(watch.weights(trainer), before)
    else:
        [warning] = [found for found in warnings_of(trainer) if message in str(found.message)]
        assert warning.filename == __file__

    meant = add(case.make(), case.hook(ignore=[case.name]))
    assert case.name not in [found.trap for found in ext.explain(meant).findings]
    if case in TRAINED_WHEN_IGNORED:
        assert not [found for found in warnings_of(meant) if case.name in str(found.message)]
    else:
        meant.collector.shutdown()


@pytest.mark.parametrize("case", STOCK_ONLY, ids=names(STOCK_ONLY))
def test_a_stock_trainer_s_trap_is_named_and_a_recommended_hook_takes_it(case):
    stock = case.make()
    finding_of(case, stock)
    for fix in {finding.fix for finding in ext.explain(stock).findings}:
        if not fix.endswith(".register(trainer)"):
            continue
        trainer = case.make()
        line = fix.replace("train_freq=...", "train_freq=2")
        exec(line.replace("every=..., unit=...", "2, 'updates'"), {**vars(ext), "trainer": trainer})
        after = ext.explain(trainer)
        assert after.refused == []
        assert fix not in [finding.fix for finding in after.findings]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (partial(broken.n_step, "IQL"), "by one step"),
        (lambda: make_trainer(buffer=off_policy.make_buffer(5)), "holds 5 rows"),
        (broken.storing_its_own_way, "replaces extend and sample"),
        (partial(tiny.ppo_trainer, optim_steps_per_batch=2), "optim_steps_per_batch is 2"),
        (lambda: policies.trainer(policies.categorical(nn.Dropout(0.1))), "with dropout"),
    ],
)
def test_a_hook_that_would_refuse_is_not_recommended(make, reason):
    findings = ext.explain(make()).findings
    [fix] = [finding.fix for finding in findings if finding.trap == "truncated on every row"]
    assert "would refuse" in fix and reason in fix and "register(" not in fix


def test_a_hook_that_has_refused_is_not_recommended_again():
    trainer = add(tiny.ppo_trainer(replay_buffer=tiny.make_buffer(10)), ext.EpochValueHook())
    assert "register(" not in str(ext.explain(trainer))


@pytest.mark.parametrize("name", STOCK_TRAINERS)
def test_every_rule_can_read_every_stock_trainer(name):
    """The table passes over a rule that raises, so that a fault in one would not show."""
    loop, _ = forecast_of(STOCK_TRAINERS[name]())
    for rule in RULES:
        if rule.subject in ("any", loop.subject):
            assert all(cause.evidence and cause.fix for cause in rule.test(loop))


def test_a_warning_does_not_repeat_what_explain_has_printed():
    printed, unprinted = (add(make_trainer("TD3"), throttle()) for _ in range(2))
    assert "targets move too often" in str(ext.explain(printed))
    assert ext.explain(unprinted).findings
    assert (len(warnings_of(printed)), len(warnings_of(unprinted))) == (0, 1)


def test_the_loop_check_does_not_pass_what_a_rule_calls_broken():
    check = ext.LoopCheckHook()
    add(broken.n_step(), check).train()
    assert "bootstraps past terminations" in [finding.trap for finding in check.findings]


@pytest.mark.slow
def test_any_hook_s_ignore_holds_for_all_of_them():
    for hooks in (
        [ext.EpochValueHook(), ext.LoopCheckHook("raise", ignore="Wrong_discount")],
        [ext.EpochValueHook(ignore=["wrong discount"]), ext.LoopCheckHook("raise")],
    ):
        trainer = add(broken.with_loss_gamma(), *hooks)
        assert not warnings_of(trainer) and trainer.optimizer.state


@pytest.mark.parametrize("hook", [ext.RolloutValueHook, ext.InLossValueHook, throttle, sync])
def test_ignore_takes_only_the_names_of_rules(hook):
    with pytest.raises(ValueError, match=r"no finding.*'wrong discount'"):
        hook(ignore=["two discounts"])
    with pytest.raises(TypeError, match="a list of names, got True"):
        hook(ignore=True)


def consistent_dropout():
    keys = {"in_keys": ["observation", "mask"], "out_keys": ["dropped", "mask"]}
    dropout = ConsistentDropoutModule(0.5, input_shape=(3,), **keys)
    env = tiny.Walk(0).append_transform(dropout.make_tensordict_primer())
    return policies.trainer(policies.categorical(before=[dropout], key="dropped"), env)


def clipped_in_place():
    clipping = TensorDictModule(lambda seen: seen.clamp(-1, 1), ["observation"], ["observation"])
    return policies.trainer(policies.categorical(before=[clipping]))


def start_flag_as_a_feature():
    def mark(observation, is_init):
        return observation + is_init

    marking = TensorDictModule(mark, ["observation", "is_init"], ["marked"])
    env = tiny.Walk().append_transform(InitTracker())
    return policies.trainer(policies.categorical(before=[marking], key="marked"), env)


def rows_in_their_order():
    env, actor = policies.recurrent()
    sampler = SamplerWithoutReplacement(shuffle=False)
    return policies.trainer(actor, env, replay_buffer=tiny.make_buffer(48, 12, sampler=sampler))


def unused_default_estimator():
    trainer = tiny.ppo_trainer()
    assert trainer.loss_module.value_estimator.gamma != tiny.GAMMA
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        consistent_dropout,
        clipped_in_place,
        start_flag_as_a_feature,
        rows_in_their_order,
        unused_default_estimator,
    ],
)
def test_a_sound_program_that_looks_like_a_fault_trains_in_silence(make):
    trainer = add(
        broken.changed(make(), num_epochs=1), ext.EpochValueHook(), ext.LogProbCheckHook()
    )
    assert ext.explain(trainer).findings == [] and not warnings_of(trainer)


@pytest.mark.parametrize("through", ["a closure", "the trainer", "a keyword argument"])
def test_an_op_that_can_move_the_target_is_trusted_to_even_under_a_decorator(through):
    trainer = add(broken.without_updater(), throttle())
    loss = trainer.loss_module

    def copy_weights(loss):
        loss.target_value_network_params.update_(loss.value_network_params.data)

    def log():
        print(trainer.collected_frames)

    op, kwargs = {
        "a closure": (lambda: copy_weights(loss), {}),
        "the trainer": (lambda: copy_weights(trainer.loss_module), {}),
        "a keyword argument": (copy_weights, {"loss": loss}),
    }[through]
    trainer.register_op("post_steps", torch.no_grad()(log))
    assert ext.explain(trainer).refused == ["target never updated"]
    trainer.register_op("post_steps", torch.no_grad()(op), **kwargs)
    assert ext.explain(trainer).findings == []


def test_a_network_in_no_optimizer_is_left_to_an_op_at_the_optimizer_stage():
    def traps_with_op_at(stage):
        trainer = broken.optimizing(lambda loss: [*loss.actor_network.parameters()])
        broken.with_op(add(trainer, ext.EpochValueHook()), stage, lambda losses, *args: losses)
        return [finding.trap for finding in ext.explain(trainer).findings]

    assert traps_with_op_at("optimizer") == []
    assert traps_with_op_at("post_loss") == ["weights in no optimizer"]


@pytest.mark.parametrize(
    ("interval", "tau", "traps"),
    [
        ((1, "updates"), 0.005, []),
        ((99, "updates"), 0.9, []),  # nothing says how many episodes the 24 transitions hold
        ((99, "transitions"), 0.9, ["no target sync in the run"]),
        ((1_000, "updates"), 0.005, ["target too slow"]),
    ],
)
def test_a_rate_by_episodes_is_judged_only_by_what_is_known(interval, tau, traps):
    by_episodes = ext.ThrottledOptimizerHook(train_freq=2, unit="episodes", gradient_steps=3)
    trainer = make_trainer(updater=partial(SoftUpdate, tau=tau))
    explanation = ext.explain(add(trainer, by_episodes, ext.TargetSyncHook(*interval)))
    assert [finding.trap for finding in explanation.findings] == traps
    assert explanation.updates_per_rollout is explanation.uses_per_transition is None
    loop, _ = forecast_of(trainer)
    for rule in RULES:  # the table would pass over one that raises
        if rule.subject != "on-policy":
            assert all(cause.evidence for cause in rule.test(loop))


def test_noise_that_a_function_hides_is_found():
    def collector(policy, **settings):
        acting = TensorDictSequential(lambda rows: policy(rows))
        return Collector(tiny.Walk(3), acting, trust_policy=True, **settings)

    assert ext.explain(add(make_trainer(collector=collector), throttle())).findings == []


@pytest.mark.parametrize("kind", ["DQN", "TD3", "stepper"])
def test_a_target_sync_alone_stores_each_transition_once_and_follows_priorities(kind):
    buffer = off_policy.prioritized_buffer()
    epochs = {} if kind == "DQN" else {"num_epochs": 2}
    trainer = add(make_trainer(kind, warm_up=12, buffer=buffer, **epochs), sync())
    assert ext.explain(trainer).findings == []
    Run(trainer).check_stored(24)
    assert len(buffer.sample(64)["priority_weight"].unique()) > 1


def test_a_full_buffer_that_gives_no_minibatch_stops_the_run():
    sampler = SamplerWithoutReplacement(drop_last=True)
    trainer = make_trainer(buffer=off_policy.make_buffer(12, batch_size=16, sampler=sampler))
    with pytest.raises(ValueError, match="full with 12 rows and cannot give a minibatch of 16"):
        add(trainer, throttle()).train()
