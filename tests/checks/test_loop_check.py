"""LoopCheckHook names faults, is silent on sound programs, and leaves the run as it was."""

import gc
import itertools
import random
import re
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives import HardUpdate
from torchrl.objectives.value import GAE, TD0Estimator
from torchrl.trainers import Trainer

import torchrl_ext as ext
from tests import tiny, watch
from tests.checks.faults import NOT_NAMED, REPORTED, parts, planted
from tests.checks.faults.planted import PLANTED
from tests.checks.sound import SOUND
from tests.off_policy import add
from tests.stock_trainers import offline_to_online
from torchrl_ext.common.observers import OBSERVERS
from torchrl_ext.host import trainers as host
from torchrl_ext.host.trainers import ops_at
from torchrl_ext.loop_check.report import FAULTS, STAGES
from torchrl_ext.loop_check.rows import AMBIGUOUS, MISSING, RowTable
from torchrl_ext.rules.hook import RuleHook
from torchrl_ext.rules.table import RULES

pytestmark = pytest.mark.filterwarnings("ignore")

SHOWN_BY_EXPLAIN = {
    *("optimizer_has_the_actor_alone", "soft_update_at_a_hard_interval", "nothing_steps_epsilon"),
    *("normal_is_not_independent", "gru_on_single_steps", "exploration_has_no_mask"),
    *("updater_is_never_registered", "explorer_is_not_in_the_policy", "loss_has_another_gamma"),
    *("loss_estimates_by_itself", "estimator_has_a_copy"),
}


def checked(trainer, *args, **kwargs):
    hook = ext.LoopCheckHook(*args, **kwargs)
    add(trainer, hook).train()
    assert "trying it raised" not in " ".join(str(hook).split())
    return hook


def causes(findings):
    return [finding.cause for finding in findings]


@pytest.fixture
def allow_faults(monkeypatch):
    """Call it to keep the other hooks from refusing a fault before the loop check has seen it."""
    return partial(monkeypatch.setattr, RuleHook, "_review", lambda *args: None)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(REPORTED.keys() - NOT_NAMED))
def test_a_reported_fault_is_named(name, allow_faults):
    allow_faults()
    build, _, words = REPORTED[name]
    findings = checked(build(True)).findings
    assert any(re.search(words, str(finding), re.I) for finding in findings), findings


@pytest.mark.slow
@pytest.mark.parametrize("name", REPORTED)
def test_the_program_without_the_reported_fault_gives_no_finding(name):
    assert checked(REPORTED[name].build(False)).findings == []


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found_with_its_figures(name, allow_faults):
    allow_faults()
    build, cause, evidence = PLANTED[name]
    trainer = build()
    assert (cause in causes(ext.explain(trainer).findings)) == (name in SHOWN_BY_EXPLAIN)
    [found] = [finding for finding in checked(trainer).findings if finding.cause == cause]
    assert evidence in found.evidence
    if name == "workers_get_no_weights":  # TorchRL would hang on its unused queues at exit
        del trainer
        gc.collect()


def outcome(build, *hooks):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    trainer = add(build(), *hooks)
    assert not set(FAULTS) & set(causes(ext.explain(trainer).findings))
    trainer.train()
    state = watch.weights(trainer), *trainer.loss_module.buffers(), torch.get_rng_state()
    return [tensor.tolist() for tensor in state], random.random(), np.random.rand()


@pytest.mark.slow
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_gives_no_finding_and_the_same_bits(name):
    hook = ext.LoopCheckHook("raise")
    assert outcome(SOUND[name], hook) == outcome(SOUND[name])
    assert "  held" in str(hook) and "trying it raised" not in " ".join(str(hook).split())


@pytest.mark.slow
def test_a_loss_s_own_state_does_not_see_the_experiments():
    def build():
        trainer, calls, noise = planted.own_dqn(), [], np.random.default_rng(0)
        module = trainer.loss_module

        def rule(reward, after, value):
            calls.append(1)
            return planted.right_target(reward, after, value) + noise.normal() / len(calls)

        module.rule = rule
        return trainer

    assert outcome(build, ext.LoopCheckHook("raise")) == outcome(build)


class Toy(parts.Slide):
    """Shows ``view(age, context)``, pays 1, and ends after five steps."""

    def __init__(self, view, terminates=False):
        super().__init__()
        self.view, self.terminates = view, terminates

    def reset(self, **kwargs):
        self.context = super().reset(**kwargs)[0][0]
        return np.full(3, self.view(0, self.context), np.float32), {}

    def step(self, action):
        over = super().step(action)[3]
        seen = np.full(3, self.view(self.age, self.context), np.float32)
        return seen, 1.0, over and self.terminates, over and not self.terminates, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        partial(Toy, lambda age, context: 1),
        partial(Toy, lambda age, context: age > 0),
        partial(Toy, lambda age, context: context),
        partial(Toy, lambda age, context: min(age, 4), terminates=True),
    ],
    ids=["constant", "zeros at first", "fixed in an episode", "a clamped clock"],
)
def test_a_toy_environment_gives_no_finding(env):
    def one_step(loss):
        return [TD0Estimator(gamma=0.9, value_network=loss.critic_network)]

    trainer = parts.plain_ppo(parts.wrap(env()), one_step)
    assert checked(trainer).findings == []


@pytest.mark.slow
def test_a_rate_that_passes_zero_after_the_last_update_is_no_fault():
    trainer = planted.ppo()
    trainer.total_frames = 140

    def anneal():
        trainer.optimizer.param_groups[0]["lr"] = 0.01 * (1 - trainer.collected_frames / 140)

    assert checked(planted.with_op(trainer, "post_steps", anneal)).findings == []


@pytest.mark.slow
def test_a_teacher_is_called_a_stale_copy_only_if_it_has_the_student_s_shape():
    class Imitation(torch.nn.Module):
        def __init__(self, student):
            super().__init__()
            self.student = student

        def forward(self, batch):
            logits = self.student(batch["observation"])
            return TensorDict(loss=torch.nn.functional.cross_entropy(logits, batch["action"]))

    def found(student):
        given = parts.common(parts.wrap(), parts.q_actor(), Imitation(student))
        return causes(checked(Trainer(**given, optim_steps_per_batch=1)).findings)

    assert found(torch.nn.Sequential(parts.mlp(3, 8), parts.mlp(8, 2))) == []
    assert found(parts.mlp(3, 2)) == ["collector has stale weights"]


@pytest.mark.slow
def test_a_blank_last_observation_is_a_fault_only_if_the_estimator_reads_it():
    def blank(rollout):
        after = rollout["next"]
        after["observation"] = after["observation"].masked_fill(after["done"], torch.nan)
        return rollout

    loss = tiny.ppo_loss()
    gae = GAE(gamma=0.9, lmbda=0.8, value_network=loss.critic_network, auto_reset_env=True)
    assert checked(parts.ppo(tiny.Walk(2), loss, gae=gae, postproc=blank)).findings == []
    trainer = parts.plain_ppo(tiny.Walk(2), lambda loss: [blank, parts.gae_for(loss)])
    assert "values not finite" in causes(checked(trainer).findings)


@pytest.mark.slow
@pytest.mark.parametrize(("interval", "expected"), [(2, ["target never updated"]), (100, [])])
def test_a_hard_update_that_does_not_come_is_a_fault_once_it_is_overdue(interval, expected):
    trainer = planted.updater_is_never_registered()
    updater = HardUpdate(trainer.loss_module, value_network_update_interval=interval)
    planted.with_op(trainer, "post_optim", lambda: updater.step)  # the call is missing
    assert causes(checked(trainer).findings) == expected


def test_an_op_under_a_decorator_may_still_update_the_target_later():
    trainer, calls = planted.own_dqn(follow=lambda loss: None), itertools.count(1)
    loss = trainer.loss_module

    @torch.no_grad()
    def copy_rarely():
        if next(calls) % 500 == 0:
            loss.target_q.load_state_dict(loss.q.state_dict())

    hook = checked(planted.with_op(trainer, "post_optim", copy_rarely))
    assert hook.findings == [] and "may update it later" in " ".join(str(hook).split())


CALLS = 0


@pytest.mark.slow
def test_a_policy_s_global_does_not_see_the_experiments():
    class Counting(torch.nn.Linear):
        def forward(self, features):
            global CALLS
            CALLS += 1
            return super().forward(features)

    counts = []
    for hooks in ([], [ext.LoopCheckHook()]):
        actor, before = parts.q_actor(Counting), CALLS
        add(parts.q_learning(parts.wrap(), actor), *hooks).train()
        counts.append(CALLS - before)
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
def test_a_trainer_without_a_collector_is_judged_on_its_updates():
    hook = checked(offline_to_online(online=False))
    assert not hook.findings and "held        target networks: they follow" in str(hook)


@pytest.mark.slow
def test_a_function_is_judged_like_a_module():
    trainer = planted.done_masks_the_target()
    module = trainer.loss_module
    trainer.loss_module = lambda batch: module(batch)
    assert causes(checked(trainer).findings) == ["truncation taken for termination"]


def long(trainer, frames=1200):
    trainer.total_frames = trainer.collector.total_frames = frames
    return trainer


@pytest.mark.slow
def test_it_judges_early_then_takes_its_ops_out_and_leaves_the_fast_path_traced():
    trainer, hook, seen = long(planted.stock_dqn()), ext.LoopCheckHook(), []
    trainer.register_op(
        "post_steps", lambda: seen.append((len(ops_at(trainer, *host.STAGES)), str(hook)))
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*eagerly")
        add(trainer, hook, ext.FastUpdateHook()).train()
    assert seen[-1][0] == seen[0][0] - 5 and not OBSERVERS
    assert "not judged a run yet" in seen[21][1]
    assert seen[22][1].startswith("LoopCheckHook watched 22 rollouts and 66 updates")
    assert re.search(r"fast path +.*traced", str(ext.explain(trainer)))


@pytest.mark.slow
def test_raising_stops_a_long_run_early():
    trainer = long(planted.flags_are_ignored())
    with pytest.raises(RuntimeError, match=r"bootstraps past terminations: .* so .* Fix: "):
        checked(trainer, "raise")
    assert trainer.collected_frames == 22 * 24


def test_a_short_run_raises_after_the_other_shutdown_ops():
    trainer, closed = planted.flags_are_ignored(), []
    trainer.register_op("shutdown", partial(closed.append, 1))
    hook = ext.LoopCheckHook("raise")
    before = ops_at(add(trainer, hook), *host.STAGES)
    with pytest.raises(RuntimeError, match="bootstraps past terminations"):
        trainer.train()
    assert closed == [1] and ops_at(trainer, *host.STAGES) == before


def test_a_finding_does_not_hide_the_error_that_ended_the_run():
    trainer = planted.flags_are_ignored()
    trainer.register_op("post_steps", lambda: 1 / (trainer.collected_frames - 96))
    with pytest.raises(ZeroDivisionError), pytest.warns(UserWarning, match="past terminations"):
        checked(trainer, "raise")


@pytest.mark.slow
def test_an_open_question_is_asked_again_and_each_finding_warns_once():
    def rarely(loss):
        if trainer.collected_frames == 720:
            loss.target_q[0].load_state_dict(loss.q[0].state_dict())

    trainer = long(planted.own_dqn(follow=rarely, rule=lambda reward, after, value: reward + value))
    with pytest.warns(UserWarning) as caught:
        checked(trainer)
    messages = [str(warning.message) for warning in caught]
    said = [message.split(":")[0] for message in messages if "ignore=" in message]
    assert said == ["bootstraps past terminations", "wrong discount", "target partly updated"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["weights in no optimizer", ["Weights_in_no_optimizer "]])
def test_a_finding_is_silenced_by_name_in_explain_too(name):
    trainer = planted.optimizer_has_the_actor_alone()
    hook = checked(trainer, "raise", ignore=name)
    assert "ignored     weights in no optimizer" in str(hook)
    assert ext.explain(trainer).findings == []


@pytest.mark.slow
def test_the_report_is_short_and_claims_nothing_of_a_stage_whose_rule_is_broken():
    lines = str(checked(planted.stock_dqn())).splitlines()
    assert len(lines) <= 11 and "target networks: they follow" in " ".join(lines)
    assert not re.search("advantage|entropy|agents|recurrent|not judged", " ".join(lines))
    trainer = planted.ppo()
    planted.with_optimizer(trainer, list(trainer.loss_module.parameters())[1:])
    assert causes(ext.explain(trainer).findings) == ["weights in no optimizer"]
    said = str(checked(trainer))
    assert "failed      weights in no optimizer" in said and "held        steps" not in said
    trainer = tiny.ppo_trainer()
    trainer.optim_steps_per_batch = 1
    said = str(checked(trainer))
    assert re.search("see explain .*partial epochs", said) and "held        minibatches" not in said
    assert {rule.spoils for rule in RULES} <= {None, *(stage.name for stage in STAGES)}


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="'warn' or 'raise'"):
        ext.LoopCheckHook("error")
    with pytest.raises(ValueError, match=r"no finding.*target never updated"):
        ext.LoopCheckHook(ignore="target not updated")


def test_a_run_without_updates_is_not_called_sound():
    trainer = tiny.ppo_trainer()
    trainer.optim_steps_per_batch = 0
    hook = ext.LoopCheckHook()
    add(trainer, hook).train()
    assert "every trained weight moves: only 0 updates were made" in str(hook) and not hook.findings
    assert "trying it raised" not in " ".join(str(hook).split())


def test_a_loss_that_cannot_be_copied_does_not_end_the_run():
    trainer = planted.own_dqn()
    module = trainer.loss_module
    module.frames = (frame for frame in range(9))  # cannot be copied
    hook = ext.LoopCheckHook("raise")
    add(trainer, hook).train()
    assert "cannot pickle 'generator'" in " ".join(str(hook).split())


def test_each_fault_says_what_it_means_and_has_a_name_of_its_own():
    faults = [fault for stage in STAGES for fault in stage.faults]
    assert len({fault.name for fault in faults}) == len(faults)
    assert all(fault.meaning[0].isupper() and fault.meaning.endswith(".") for fault in faults)


def test_rows_are_found_by_their_contents():
    def table(*observations):
        return RowTable.of(
            TensorDict(observation=torch.tensor(observations), batch_size=[len(observations)])
        )

    collected = table([0.0, 1.0], [1.0, 0.0], [2.0, 2.0], [0.0, 1.0], [torch.nan, 3.0])
    drawn = table([2.0, 2.0], [0.0, 1.0], [5.0, 5.0], [5.0, 5.0], [1.0, 0.0], [torch.nan, 3.0])
    found = collected.find(drawn, [("observation",)])
    assert found.tolist() == [2, AMBIGUOUS, MISSING, MISSING, 1, 4]
