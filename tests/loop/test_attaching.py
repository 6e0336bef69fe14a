"""Hooks work together or are refused, and either way they hand the trainer back as it was."""

import copy
import itertools
import pickle
import tempfile
from functools import partial

import cloudpickle
import pytest
import torch
from torchrl.trainers import ReplayBufferTrainer

import torchrl_ext as ext
from tests import off_policy, tiny, watch
from tests.off_policy import Run, add, make_trainer
from tests.stock_trainers import STOCK_TRAINERS
from torchrl_ext.host.trainers import STAGES, ops_at
from torchrl_ext.loop.edits import Add, Call, Override, Remove, apply
from torchrl_ext.loop_check.report import FAULTS

pytestmark = pytest.mark.filterwarnings("ignore")

HOOKS = {
    "rollout": ext.RolloutValueHook,
    "epoch": ext.EpochValueHook,
    "in loss": ext.InLossValueHook,
    "throttle": partial(ext.ThrottledOptimizerHook, train_freq=6),
    "sync": partial(ext.TargetSyncHook, 2, "updates"),
    "ratio": ext.LogProbCheckHook,
    "kl": partial(ext.TargetKLHook, 10),
    "fast": ext.FastUpdateHook,
    "collect": ext.FastCollectHook,
    "stats": ext.EpisodeStatsHook,
    "resume": lambda: ext.ResumeHook(tempfile.mkdtemp()),
    "loop": partial(ext.LoopCheckHook, ignore=set(FAULTS) - {"weights never move"}),
}
VALUE = {"rollout", "epoch", "in loss"}


@pytest.fixture(autouse=True)
def temporary_folders(tmp_path, monkeypatch):
    """Each ``ResumeHook`` has a folder of its own, which pytest removes."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def works_with(name):
    anywhere = {"fast", "loop", "collect", "stats", "resume"}
    if name in ("PPOTrainer", "A2CTrainer", "ReinforceTrainer", "OnPolicyTrainer"):
        return anywhere | {*VALUE, "ratio", "kl"}
    if name in ("TdMpc2Trainer", "GRPOTrainer"):
        return anywhere
    if name in ("OfflineToOnlineTrainer", "FQLTrainer"):
        return anywhere | {"sync"}
    return anywhere | {"throttle", "sync"}


def parts(trainer):
    buffer = trainer.replay_buffer
    return trainer.loss_module, getattr(trainer.collector, "policy", None), buffer


def settings(trainer):
    loss, _, buffer = parts(trainer)
    return (
        ops_at(trainer, *STAGES),
        (trainer.optim_steps_per_batch, trainer.num_epochs, trainer.optimization_stepper),
        (getattr(loss, "normalize_advantage", None), getattr(trainer.collector, "postproc", None)),
        trainer.optimizer and trainer.optimizer.param_groups[0]["fused"],
        getattr(buffer, "sampler", None),
    )


class Crash(Exception):
    pass


def crash(*results):
    raise Crash


def try_hooks(trainer, names, crashes):
    """Return whether it trained. Either way, check that the trainer is as it was."""
    try:
        pickler = pickle.dumps(parts(trainer)) and pickle
    except (AttributeError, pickle.PicklingError):  # losses with several critics hold a closure
        pickler = cloudpickle
    if crashes:
        trainer.register_op("post_optim", crash)
    weights = watch.weights(trainer)
    try:
        for name in names:
            before = settings(trainer)
            HOOKS[name]().register(trainer)
        before = settings(trainer)
        trainer.train()
    except ValueError:
        assert settings(trainer) == before and trainer.collected_frames == 0, names
        assert watch.weights(trainer).equal(weights), names
        return False
    except Crash:
        assert crashes, names
    kept = slice(-1 if "in loss" in names else None)  # its sampler is for good
    assert settings(trainer)[kept] == before[kept], names
    assert not watch.weights(trainer).equal(weights), names
    pickle.loads(pickler.dumps(parts(trainer)))
    copy.deepcopy(parts(trainer))
    return True


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPOTrainer", "DQNTrainer"])
def test_every_pair_of_hooks(name):
    """The pairs take turns at the order of registration, and at ending in an error."""
    for index, pair in enumerate(itertools.combinations(HOOKS, 2)):
        expected = set(pair) <= works_with(name) and not set(pair) <= VALUE
        names = pair[::-1] if index % 2 else pair
        assert try_hooks(STOCK_TRAINERS[name](), names, crashes=index % 3 > 0) == expected, pair


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("PPOTrainer", "DQNTrainer") else pytest.mark.slow)
        for name in STOCK_TRAINERS
    ],
)
def test_a_stock_trainer_takes_all_its_hooks_at_once_and_refuses_any_other(name):
    build, fitting = STOCK_TRAINERS[name], works_with(name)
    for hook in sorted(HOOKS.keys() - fitting):
        assert not try_hooks(build(), [hook], crashes=False), hook
    # A trainer takes one value hook, so the other two go alone.
    alone = sorted(fitting & {"rollout", "in loss"})
    for hook in alone:
        assert try_hooks(build(), [hook], crashes=False), hook
    together = sorted(fitting.difference(alone))
    assert try_hooks(build(), together, crashes=False)
    assert try_hooks(build(), together[::-1], crashes=True)


@pytest.mark.slow
def test_the_order_of_registration_changes_nothing():
    weights = []
    for names in itertools.permutations(["in loss", "ratio", "fast"]):
        torch.manual_seed(0)
        trainer = add(tiny.ppo_trainer(rollouts=1), *(HOOKS[name]() for name in names))
        trainer.train()
        weights.append(watch.weights(trainer))
    assert all(other.equal(weights[0]) for other in weights)


def test_edits_are_made_all_or_none():
    trainer = make_trainer()
    before, [op, *_] = settings(trainer), ops_at(trainer, "pre_epoch")
    edits = [Add("pre_epoch", print, first=True), Remove(op), Override(trainer, "num_epochs", 7)]
    with pytest.raises(Crash):
        apply(trainer, [*edits, Call(crash)])
    assert settings(trainer) == before
    with apply(trainer, edits):
        assert [op.function for op in ops_at(trainer, "pre_epoch")] == [print]
        assert trainer.num_epochs == 7
    assert settings(trainer) == before


def test_ops_that_go_first_keep_their_order():
    trainer = make_trainer()
    [stock] = [op.function for op in ops_at(trainer, "pre_epoch")]
    edits = [Add("pre_epoch", min, first=True), Add("pre_epoch", abs)]
    with apply(trainer, [*edits, Add("pre_epoch", max, first=True)]):
        assert [op.function for op in ops_at(trainer, "pre_epoch")] == [min, max, stock, abs]


def test_an_override_leaves_a_newer_value_of_the_user_s():
    trainer = make_trainer()
    with Override(trainer, "num_epochs", 7):
        trainer.num_epochs = 9
    assert trainer.num_epochs == 9


@pytest.mark.parametrize("stage", ["setup", "shutdown"])
@pytest.mark.parametrize("comes_first", [False, True])
def test_an_op_that_fails_at_either_end_leaves_no_edit_behind(stage, comes_first):
    trainer, hook = make_trainer(), HOOKS["throttle"]()
    steps = [partial(trainer.register_op, stage, crash), partial(hook.register, trainer)]
    for step in steps if comes_first else reversed(steps):
        step()
    before = ops_at(trainer, *list(STAGES)[1:]), trainer.optim_steps_per_batch
    with pytest.raises(Crash):
        trainer.train()
    assert (ops_at(trainer, *list(STAGES)[1:]), trainer.optim_steps_per_batch) == before


def test_the_hooks_see_what_a_later_setup_op_registers():
    trainer = add(off_policy.bare_trainer(), HOOKS["throttle"]())
    stock = ReplayBufferTrainer(trainer.buffer, flatten_tensordicts=True)
    trainer.register_op("setup", partial(stock.register, trainer))
    assert Run(trainer).updates == 4


def test_training_goes_on_after_it_has_ended():
    throttle = ext.ThrottledOptimizerHook(train_freq=4)
    trainer = add(make_trainer(frames=12), throttle, ext.TargetSyncHook(5, "transitions"))
    syncs = []
    trainer.updater.listener = lambda: syncs.append(throttle.updates)
    trainer.collector.shutdown = lambda: None
    trainer.train()
    trainer.total_frames = 24
    trainer.train()
    assert (throttle.updates, len(trainer.buffer), syncs) == (6, 24, [1, 2, 3, 5])


@pytest.mark.slow
def test_a_check_and_the_fast_path_can_join_in_the_middle_of_a_run():
    trainer, check = add(tiny.ppo_trainer(rollouts=3), ext.EpochValueHook()), ext.LogProbCheckHook()
    joining, steppers = [check, ext.FastUpdateHook()], []
    trainer.register_op("post_steps", lambda: joining and joining.pop().register(trainer))
    trainer.register_op("post_epoch", lambda: steppers.append(trainer.optimization_stepper))
    trainer.train()
    assert check.report.ok
    assert steppers[0] is None and steppers[-1] is not None and trainer.optimization_stepper is None


def test_a_sync_follows_updates_that_are_made_by_hand_after_training():
    trainer = add(make_trainer(frames=6), ext.TargetSyncHook(2, "updates"))
    run = Run(trainer)
    trainer.optim_steps(run.rollouts[0], optim_steps_per_batch=3)
    assert run.events == ["update", "update", "sync"] * 2
