"""Hooks work together or are refused, and either way they hand the trainer back as it was."""

import copy
import itertools
import pickle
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
    "loop": partial(ext.LoopCheckHook, ignore=set(FAULTS) - {"weights never move"}),
}
VALUE = {"rollout", "epoch", "in loss"}


def works_with(name):
    if name in ("PPOTrainer", "A2CTrainer", "ReinforceTrainer", "OnPolicyTrainer"):
        return {*VALUE, "ratio", "kl", "fast"}
    if name in ("TdMpc2Trainer", "GRPOTrainer"):
        return {"fast"}
    offline = name in ("OfflineToOnlineTrainer", "FQLTrainer")
    return {"sync", "fast"} if offline else {"throttle", "sync", "fast"}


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


def try_pair(trainer, pair, crashes, pickler):
    """Return whether it trained."""
    if crashes:
        trainer.register_op("post_optim", crash)
    try:
        for name in pair:
            before = settings(trainer)
            HOOKS[name]().register(trainer)
        before = settings(trainer)
        trainer.train()
    except ValueError:
        assert settings(trainer) == before and trainer.collected_frames == 0
        return False
    except Crash:
        assert crashes
    kept = slice(-1 if "in loss" in pair else None)  # its sampler is for good
    assert settings(trainer)[kept] == before[kept]
    pickle.loads(pickler.dumps(parts(trainer))), copy.deepcopy(parts(trainer))
    return True


@pytest.mark.parametrize("name", STOCK_TRAINERS)
def test_every_pair_of_hooks(name):
    try:
        pickler = pickle.dumps(parts(STOCK_TRAINERS[name]())) and pickle
    except AttributeError:  # TorchRL's losses with several critics hold a closure of their own
        pickler = cloudpickle
    for index, pair in enumerate(itertools.combinations(HOOKS, 2)):
        expected = (
            set(pair) <= {*works_with(name), "loop", "collect", "stats"} and not set(pair) <= VALUE
        )
        for crashes in [False, True] if expected else [False]:
            trainer = STOCK_TRAINERS[name]()
            before = watch.weights(trainer)
            assert (
                try_pair(trainer, pair[:: (-1) ** (index + crashes)], crashes, pickler) == expected
            ), pair
            assert watch.weights(trainer).equal(before) != expected, pair


def test_the_order_of_registration_changes_nothing():
    weights = []
    for names in itertools.permutations(["in loss", "ratio", "fast"]):
        torch.manual_seed(0)
        trainer = add(tiny.ppo_trainer(rollouts=1), *(HOOKS[name]() for name in names))
        trainer.train()
        weights.append(watch.weights(trainer))
    assert all(each.equal(weights[0]) for each in weights)


def test_edits_are_made_all_or_none():
    trainer = make_trainer()
    before, [op, *_] = settings(trainer), ops_at(trainer, "pre_epoch")
    edits = [Add("pre_epoch", print, first=True), Remove(op), Override(trainer, "num_epochs", 7)]
    with pytest.raises(Crash):
        apply(trainer, [*edits, Call(crash)])
    assert settings(trainer) == before
    with apply(trainer, edits):
        assert ([x.function for x in ops_at(trainer, "pre_epoch")], trainer.num_epochs) == (
            [print],
            7,
        )
    assert settings(trainer) == before


@pytest.mark.parametrize("stage", ["setup", "shutdown"])
@pytest.mark.parametrize("comes_first", [False, True])
def test_an_op_that_fails_at_either_end_leaves_no_edit_behind(stage, comes_first):
    trainer, hook = make_trainer(), HOOKS["throttle"]()
    for step in [partial(trainer.register_op, stage, crash), partial(hook.register, trainer)][
        :: 1 if comes_first else -1
    ]:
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
    trainer, syncs = (
        add(make_trainer(frames=12), throttle, ext.TargetSyncHook(5, "transitions")),
        [],
    )
    trainer.updater.listener = lambda: syncs.append(throttle.updates)
    trainer.collector.shutdown = lambda: None
    trainer.train()
    trainer.total_frames = 24
    trainer.train()
    assert (throttle.updates, len(trainer.buffer), syncs) == (6, 24, [1, 2, 3, 5])


def test_a_check_and_the_fast_path_can_join_in_the_middle_of_a_run():
    trainer, check = add(tiny.ppo_trainer(rollouts=3), ext.EpochValueHook()), ext.LogProbCheckHook()
    joining, steppers = [check, ext.FastUpdateHook()], []
    trainer.register_op("post_steps", lambda: joining and joining.pop().register(trainer))
    trainer.register_op("post_epoch", lambda: steppers.append(trainer.optimization_stepper))
    trainer.train()
    assert (
        check.report.ok and steppers[0] is None is trainer.optimization_stepper is not steppers[-1]
    )


def test_a_sync_follows_updates_that_are_made_by_hand_after_training():
    trainer = add(make_trainer(frames=6), ext.TargetSyncHook(2, "updates"))
    run = Run(trainer)
    trainer.optim_steps(run.rollouts[0], optim_steps_per_batch=3)
    assert run.events == ["update", "update", "sync"] * 2
