"""The ratio check names each planted bug, passes sound policies, and changes nothing."""

import copy
import itertools
import math
import random
import sys
import threading
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential, set_composite_lp_aggregate
from torch import nn
from torchrl.collectors import Collector, MultiAsyncCollector
from torchrl.data import Categorical, Unbounded
from torchrl.envs import ExplorationType, InitTracker, TensorDictPrimer, set_exploration_type
from torchrl.modules import AdditiveGaussianModule, EGreedyModule, ProbabilisticActor, TanhNormal
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import VTrace
from torchrl.trainers import MixedPrecisionOptimizationStepper

from tests import off_policy, policies, tiny, watch
from tests.off_policy import Logs, Steer, add
from tests.policies import UNIT, Apply, RunningMean, categorical, gaussian, steered
from torchrl_ext import (
    EpochValueHook,
    InLossValueHook,
    LogProbCheckHook,
    RolloutValueHook,
    TargetKLHook,
    check_log_probs,
)
from torchrl_ext.ratio.ratio_watch import RatioWatch
from torchrl_ext.rules.policy_faults import RATIO_FAULTS

ppo = policies.trainer


def with_op(trainer, stage, op):
    trainer.register_op(stage, op)
    return trainer


def acts_again(stage, env=None, copied=False, then=lambda batch: None):
    trainer = ppo(env=env)

    @torch.no_grad()
    def op(batch):
        then(batch)
        return trainer.loss_module.actor_network(batch.copy() if copied else batch)

    return with_op(trainer, stage, op)


def rescale(batch):
    batch["observation"] = batch["observation"] * 3


def scored_with_gradient():
    trainer = ppo()
    actor = trainer.loss_module.actor_network

    def op(batch):
        batch["action_log_prob"] = actor.get_dist(batch.copy()).log_prob(batch["action"])

    return with_op(trainer, "process_optim_batch", op)


def followed_by(actor, module, make=ppo):
    return make(actor, acting=TensorDictSequential(actor, module))


def detached(trainer):
    """Give the collector weights of its own, which nothing updates."""
    actor = copy.deepcopy(trainer.loss_module.actor_network)
    trainer.collector = Collector(tiny.Walk(), actor, frames_per_batch=tiny.ROWS)
    return trainer


def only_while_collecting(layer):
    actor = categorical(layer).eval()
    return ppo(actor, acting=copy.deepcopy(actor).train())


def normalised_between_rollouts():
    norm = RunningMean(learns=False)
    return with_op(ppo(categorical(norm)), "batch_process", lambda batch: norm.mean.add_(1))


def on_actions(function):
    return TensorDictModule(Apply(function), ["action"], ["action"])


def shuffled_gru():
    env, actor = policies.recurrent()
    return ppo(actor, env)


def never_cleared_in_training():
    """The policy's state is a sum of observations, which only the collector's steps clear."""

    def remember(observation, total, is_init):
        if observation.ndim == 3:  # whole sequences
            total = total[:, :1] + observation.cumsum(1)
        else:
            total = total * ~is_init + observation
        return total / 10, total

    keys = ["observation", "total", "is_init"], ["memory", ("next", "total")]
    actor = categorical(before=[TensorDictModule(remember, *keys)], key="memory")
    env = tiny.Walk().append_transform(InitTracker())
    env.append_transform(TensorDictPrimer(total=Unbounded(3), expand_specs=True))
    return tiny.plain_trainer(ClipPPOLoss(actor, tiny.make_critic()), env=env)


NORMALISATION = "normalisation inside the policy"
BUGS = [
    ("dropout", lambda: ppo(categorical(nn.Dropout(0.5)))),
    ("dropout", lambda: only_while_collecting(nn.Dropout(0.5))),
    ("randomness in the policy", lambda: ppo(categorical(nn.RReLU(0.1, 0.9)))),
    ("BatchNorm", lambda: ppo(categorical(nn.BatchNorm1d(3)))),
    ("BatchNorm", lambda: only_while_collecting(nn.BatchNorm1d(3))),
    ("saturated TanhNormal", lambda: steered(gaussian(TanhNormal, loc=8.0))),
    ("saturated TanhNormal", lambda: steered(gaussian(TanhNormal, loc=6.0))),
    ("init_random_frames", lambda: ppo(collector={"init_random_frames": tiny.ROWS})),
    (
        "init_random_frames",
        lambda: steered(gaussian(), collector={"init_random_frames": tiny.ROWS}),
    ),
    ("lag", lambda: detached(tiny.plain_trainer(rollouts=3))),
    ("lag", lambda: ppo(acting=categorical())),
    ("stale buffer rows", lambda: ppo(replay_buffer=tiny.make_buffer(8 * tiny.ROWS))),
    (NORMALISATION, lambda: ppo(categorical(RunningMean()))),
    (NORMALISATION, lambda: ppo(categorical(Apply(lambda inputs: inputs - inputs.mean(0))))),
    (NORMALISATION, normalised_between_rollouts),
    (
        NORMALISATION,
        lambda: ppo(
            categorical(
                before=[TensorDictModule(lambda inputs: inputs / 3, "observation", "observation")]
            )
        ),
    ),
    ("changed observations", lambda: with_op(ppo(), "batch_process", rescale)),
    ("safe=True clipping", lambda: steered(gaussian(spec=UNIT, safe=True))),
    (
        "clipped actions",
        lambda: followed_by(gaussian(scale=2), on_actions(lambda a: a.clamp(-1, 1)), steered),
    ),
    ("changed actions", lambda: followed_by(gaussian(), on_actions(lambda a: 2 * a), steered)),
    (
        "exploration noise",
        lambda: followed_by(gaussian(TanhNormal), AdditiveGaussianModule(UNIT), steered),
    ),
    ("exploration noise", lambda: followed_by(categorical(), EGreedyModule(Categorical(2)))),
    ("recurrent policy on shuffled rows", shuffled_gru),
    ("recurrent state crosses episodes", never_cleared_in_training),
    ("missing primer", policies.unprimed),
    ("missing log-probability", lambda: ppo(categorical(return_log_prob=False))),
    ("gradient in the log-probability", scored_with_gradient),
    ("overwritten actions", lambda: acts_again("batch_process")),
    ("overwritten actions", lambda: acts_again("batch_process", copied=True)),
    ("overwritten actions", lambda: acts_again("batch_process", then=rescale)),
    ("overwritten actions", lambda: acts_again("process_optim_batch")),
    ("overwritten actions", lambda: acts_again("process_optim_batch", policies.Cells())),
    (
        "unknown",
        lambda: with_op(ppo(), "batch_process", lambda b: b["action_log_prob"].sub_(0.5)),
    ),
]


@pytest.mark.parametrize(("cause", "make"), BUGS, ids=[cause for cause, _ in BUGS])
def test_a_trainer_with_a_bug_stops_before_the_update_and_the_report_names_it(cause, make):
    trainer, hook, after_rollout = make(), LogProbCheckHook(), []
    hook.register(trainer)
    trainer.register_op("pre_optim_steps", lambda: after_rollout.append(watch.weights(trainer)))
    with pytest.raises(RuntimeError, match="Likely cause") as error:
        trainer.train()
    report = hook.report
    assert (report.ok, bool(report), report.cause) == (False, False, cause)
    assert 0 < report.share <= 1 and report.fix in str(error.value) == str(report)
    assert torch.equal(watch.weights(trainer), after_rollout[-1])


def test_every_cause_has_a_trainer_that_shows_it():
    assert {cause for cause, _ in BUGS} == set(RATIO_FAULTS)


def test_overwritten_actions_leave_the_ratio_at_one():
    hook = LogProbCheckHook("warn")
    with pytest.warns(UserWarning, match="overwritten actions"):
        add(acts_again("batch_process"), hook).train()
    assert hook.report.max_error < 1e-5


def train_in_silence(trainer, *hooks):
    """Train with the check, which has to pass on each of the three rollouts."""
    hook, reports = LogProbCheckHook(), []
    trainer.num_epochs = 1  # it looks only at the first minibatch
    add(trainer, hook, *hooks).register_op("post_steps", lambda: reports.append(hook.report))
    trainer.train()
    assert len({id(report) for report in reports}) == 3 and all(reports)
    return reports


VALUE_HOOKS = [EpochValueHook, RolloutValueHook, InLossValueHook]
# The hooks lay out these rollouts' rows differently, so each of them meets every hook.
LAYOUTS = ["rows that look alike", "padded", "multi-agent", "GRU"]
OTHER_POLICIES = [name for name in policies.HEALTHY if name not in LAYOUTS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value_hook"),
    [*itertools.product(LAYOUTS, VALUE_HOOKS), *zip(OTHER_POLICIES, itertools.cycle(VALUE_HOOKS))],
)
def test_a_healthy_trainer_is_silent(name, value_hook):
    train_in_silence(policies.HEALTHY[name](), value_hook())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["categorical", "TanhNormal", "GRU", "composite"])
def test_a_healthy_stock_trainer_is_silent(name):
    train_in_silence(policies.HEALTHY[name]())


def test_an_aggregated_composite_is_silent():
    with set_composite_lp_aggregate(True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        actor = policies.composite()
        rollout = next(iter(Collector(policies.TwoHanded(), actor, frames_per_batch=16)))
        assert check_log_probs(actor, rollout).max_error < 1e-5


def test_ops_that_keep_the_actions_are_silent():
    def shape(batch):
        batch["next", "reward"] = -batch["next", "reward"]
        batch["next", "observation"] = batch["next", "observation"].flip(0)

    train_in_silence(with_op(ppo(), "batch_process", shape))


def test_a_loss_of_the_user_s_that_runs_the_actor_itself_is_silent():
    loss = tiny.Regression()
    train_in_silence(tiny.plain_trainer(loss, rollouts=3), EpochValueHook(tiny.gae_for(loss)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["categorical", "masked", "Normal", "TanhNormal", "multi-agent"])
def test_a_loss_under_autocast_is_scored_under_autocast_and_is_silent(name):
    trainer = policies.HEALTHY[name]()
    trainer.optimization_stepper = MixedPrecisionOptimizationStepper(
        trainer.optimizer, mixed_precision=True
    )
    assert max(report.max_error for report in train_in_silence(trainer, EpochValueHook())) > 1e-4


def collect(actor, env, rows=256):
    with set_exploration_type(ExplorationType.RANDOM), torch.no_grad():
        return env.rollout(rows // env.batch_size.numel(), actor, break_when_any_done=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_on_either_side_is_no_alarm_and_hides_no_bug(dtype):
    for seed in range(5):
        torch.manual_seed(seed)
        cases = [
            (categorical(), tiny.Walk(32), None),
            (gaussian(scale=0.1), Steer(32), None),
            (gaussian(TanhNormal), Steer(32), None),
            (gaussian(TanhNormal, loc=10.0), Steer(32), "saturated TanhNormal"),
            (categorical(nn.Dropout(0.5)), tiny.Walk(32), "dropout"),
        ]
        for actor, env, cause in cases:
            in_float32 = collect(actor, env)
            with torch.autocast("cpu", dtype):
                in_half = collect(actor, env)
                assert check_log_probs(actor, in_float32).cause == cause
                assert check_log_probs(actor, in_half).cause == cause
            assert check_log_probs(actor, in_half).cause == cause


def test_checking_under_autocast_leaves_the_loss_its_gradients():
    actor = categorical()
    rollout = collect(actor, tiny.Walk())
    with torch.autocast("cpu", torch.bfloat16):
        check_log_probs(actor, rollout)
        actor.get_dist(rollout).log_prob(rollout["action"]).sum().backward()
    assert all(weight.grad is not None for weight in actor.parameters())


@pytest.mark.slow
def test_a_collector_s_thread_can_run_the_policy_while_it_is_checked():
    actor = categorical()
    rollout, parts = collect(actor, tiny.Walk()), list(actor.modules())
    finished, missed, interval = threading.Event(), [], sys.getswitchinterval()

    def look():
        while not finished.is_set():
            missed.extend(part for part in parts if "training" not in vars(part))

    thread = threading.Thread(target=look)
    sys.setswitchinterval(1e-6)
    thread.start()
    try:
        assert all(check_log_probs(actor, rollout) for _ in range(200))
    finally:
        finished.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert not missed


def test_the_size_and_the_share_are_as_worked_by_hand():
    actor = ProbabilisticActor(
        TensorDictModule(nn.Identity(), ["observation"], ["probs"]),
        in_keys=["probs"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    rollout = TensorDict(
        observation=torch.tensor([[0.25, 0.75]] * 5),
        action=torch.tensor([0, 1, 1, 0, 0]),
        action_log_prob=torch.tensor([0.25, 0.5, 0.75, 0.25, 1e-3]).log(),
        collector={"mask": torch.tensor([True] * 4 + [False])},
        batch_size=[5],
    )
    report = check_log_probs(actor, rollout)
    assert (report.max_error, report.share, report.cause) == (pytest.approx(0.5), 0.25, "unknown")
    assert "25% of rows" in str(report) and "0.5 from 1" in str(report)
    rollout["action_log_prob"][0] = math.nan
    assert check_log_probs(actor, rollout).share == 0.5


def test_without_a_trainer_other_weights_are_not_guessed_at():
    actor = categorical()
    report = check_log_probs(categorical(), collect(actor, tiny.Walk()))
    assert report.cause == "unknown" and "output has changed" in report.evidence


def test_the_function_finds_the_actor_in_a_policy_with_exploration():
    policy = TensorDictSequential(categorical(), EGreedyModule(Categorical(2)))
    assert check_log_probs(policy, collect(policy, tiny.Walk())).cause == "exploration noise"


def test_the_function_runs_a_recurrent_policy_in_time_order():
    env, actor = policies.recurrent()
    rollout = collect(actor, env)
    assert check_log_probs(actor, rollout).max_error < 1e-5
    shuffled = rollout.reshape(-1)[torch.randperm(256)]
    assert check_log_probs(actor, shuffled).cause == "recurrent policy on shuffled rows"


class Counter:
    def __init__(self):
        self.calls, self.total = 0, np.zeros(3)


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.counter, self.seen, self.generator = Counter(), [], torch.Generator()
        self.frozen = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.register_buffer("rebound", torch.zeros(3))

    def forward(self, inputs):
        self.counter.calls += 1
        self.counter.total += np.random.rand(3) + random.random()
        self.seen.append(1)
        self.frozen += torch.rand(3, generator=self.generator)
        self.rebound = self.rebound + 1
        return inputs.mul_(2)

    def state(self):
        numbers = [self.counter.total, self.frozen, self.rebound, self.generator.get_state()]
        return self.counter.calls, len(self.seen), [array.tolist() for array in numbers]


def test_checking_changes_neither_the_data_the_policy_nor_the_random_state():
    restless, flat = Restless(), nn.Flatten(0, -2)
    actor = categorical(restless, flat, nn.BatchNorm1d(3), nn.Dropout(0.5))
    rollout = collect(actor, tiny.Walk()).reshape(-1)

    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())
        tensors = {key: value.tolist() for key, value in actor.state_dict().items()}
        data = {key: value.tolist() for key, value in rollout.items(True, True)}
        return generators, tensors, data, restless.state(), [m.training for m in actor.modules()]

    before = state()
    assert not check_log_probs(actor, rollout).ok
    assert state() == before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Before any update")
@pytest.mark.parametrize(
    ("value_hook", "buggy"), [(EpochValueHook, False), (None, True), (InLossValueHook, True)]
)
def test_a_run_with_the_check_ends_on_exactly_the_same_weights(value_hook, buggy):
    states = []
    for hooks in ([], [LogProbCheckHook("warn")]):
        torch.manual_seed(0)
        layers = [RunningMean(), nn.Dropout(0.5), nn.BatchNorm1d(3)] if buggy else []
        value_hooks = [value_hook(ignore="ratio does not start at 1")] if value_hook else []
        trainer = add(ppo(categorical(*layers), rollouts=2, num_epochs=1), *hooks, *value_hooks)
        trainer.train()
        states.append([watch.weights(trainer), *trainer.loss_module.actor_network.buffers()])
    assert all(map(torch.equal, *states))


def test_warn_says_each_cause_once_and_logs_every_rollout():
    trainer = ppo(categorical(nn.Dropout(0.5)), num_epochs=1, logger=Logs(), log_interval=0)
    with pytest.warns(UserWarning, match="dropout") as caught:
        add(trainer, LogProbCheckHook("warn")).train()
    assert sum("dropout" in str(warning.message) for warning in caught) == 1
    errors = trainer.logger.values["log_prob_check/max_error"]
    assert len(errors) == 3 and min(errors) > 0.01


def test_the_hook_looks_after_ops_that_are_registered_later():
    trainer = add(ppo(), LogProbCheckHook())
    with pytest.raises(RuntimeError, match="changed observations"):
        with_op(trainer, "process_optim_batch", rescale).train()


@pytest.mark.parametrize("hooked", [False, True])
def test_with_vtrace_lag_is_logged_and_does_not_stop_the_run(hooked):
    trainer = detached(tiny.plain_trainer(rollouts=3, logger=Logs(), log_interval=0))
    loss = trainer.loss_module
    vtrace = VTrace(gamma=0.9, actor_network=loss.actor_network, value_network=loss.critic_network)
    EpochValueHook(vtrace).register(trainer) if hooked else trainer.register_op("pre_epoch", vtrace)
    hook = LogProbCheckHook()
    add(trainer, hook).train()
    first, *later = trainer.logger.values["log_prob_check/lag"]
    assert hook.report.cause == "lag" and first == 0 and min(later) > 0.01


@pytest.mark.slow
def test_with_an_asynchronous_collector_lag_is_logged_and_does_not_stop_the_run():
    trainer = tiny.plain_trainer(rollouts=4, logger=Logs(), log_interval=0)
    actor = copy.deepcopy(trainer.loss_module.actor_network)
    trainer.collector = MultiAsyncCollector([partial(tiny.Walk)], actor, frames_per_batch=tiny.ROWS)
    add(trainer, LogProbCheckHook()).train()
    assert max(trainer.logger.values["log_prob_check/lag"]) > 0.01


def test_expected_lag_does_not_excuse_a_bug():
    trainer = tiny.plain_trainer(ppo(categorical(nn.Dropout(0.5))).loss_module)
    loss = trainer.loss_module
    vtrace = VTrace(gamma=0.9, actor_network=loss.actor_network, value_network=loss.critic_network)
    with pytest.raises(RuntimeError, match="dropout"):
        add(
            trainer, EpochValueHook(vtrace, ignore="ratio does not start at 1"), LogProbCheckHook()
        ).train()


def test_bad_input_is_refused_by_name():
    actor, rollout = categorical(), collect(categorical(), tiny.Walk())
    with pytest.raises(ValueError, match="on_mismatch"):
        LogProbCheckHook("ignore")
    with pytest.raises(ValueError, match="SACLoss has no likelihood ratio"):
        LogProbCheckHook().register(off_policy.make_trainer("SAC"))
    with pytest.raises(ValueError, match="already has a LogProbCheckHook"):
        add(ppo(), LogProbCheckHook(), LogProbCheckHook())
    with pytest.raises(TypeError, match="ProbabilisticActor"):
        check_log_probs(tiny.make_critic(), rollout)
    with pytest.raises(TypeError, match="TensorDict"):
        check_log_probs(actor, rollout.to_dict())
    with pytest.raises(ValueError, match="no rows"):
        check_log_probs(actor, rollout[:0])
    with pytest.raises(KeyError, match="no 'action'"):
        check_log_probs(actor, rollout.exclude("action"))
    with pytest.raises(ValueError, match="format 2"):
        LogProbCheckHook().load_state_dict({"format_version": 2})


@pytest.mark.slow
@pytest.mark.parametrize("share", [False, True])
def test_both_checks_work_on_a_multi_agent_mlp(share):
    trainer, check = policies.multi_agent_mlp(share), LogProbCheckHook()
    trainer.num_epochs, before = 1, watch.weights(trainer)
    add(trainer, EpochValueHook(), check, TargetKLHook(10)).train()
    assert check.report.max_error < 1e-5 and not watch.weights(trainer).equal(before)


def test_a_loop_without_a_trainer_can_be_watched():
    collector = Collector(tiny.Walk(), categorical(), frames_per_batch=tiny.ROWS)
    ratios = RatioWatch(lambda batch: batch, collector, lag_expected=False)
    rollout = next(iter(collector))
    ratios.see_rollout(rollout)
    assert ratios.check(rollout.reshape(-1)).ok
    ratios.see_rollout(rollout)
    rescale(rollout)
    assert ratios.check(rollout.reshape(-1)).cause == "changed observations"
