"""n-step targets, against a plain loop over the steps that the environment made."""

from functools import partial

import pytest
import torch
from torchrl.collectors import MultiSyncCollector
from torchrl.data import MultiStep
from torchrl.envs.transforms import MultiStepTransform

from tests import tiny
from tests.off_policy import STOCK, Run, add, make_buffer, make_trainer, prioritized_buffer
from tests.oracles import close
from torchrl_ext import TargetSyncHook, explain
from torchrl_ext import ThrottledOptimizerHook as Throttle

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:SharedMemWeightSyncScheme")]

N, GAMMA, VALUE, STEPS = 3, 0.99, 100.0, 24
CUT_SHORT = "n-step returns cut short"  # meant, in rollouts of eight steps


class Logged(tiny.Walk):
    """Keeps every step. A reset that nothing marks as done still ends the episode."""

    def __init__(self, envs):
        super().__init__(envs)
        self.log = []

    def _step(self, tensordict):
        out = super()._step(tensordict)
        self.log.append(out.clone().reshape(-1))
        return out


def targets_by_hand(env, border):
    """Map each row's number to its target and its last step. No window passes a ``border``."""
    steps, found = torch.stack(env.log, 1), {}
    for path in steps:
        for start in range(len(path)):
            total = 0.0
            for count, step in enumerate(path[start : start + N], 1):
                total += GAMMA ** (count - 1) * step["reward"].item()
                if step["done"] or (border and (start + count) % border == 0):
                    break
            total += 0 if step["terminated"] else GAMMA**count * VALUE
            found[path[start]["row"].item()] = total, step["row"].item()
    return found


def check_targets(trainer, env, border, stored):
    rows = trainer.buffer.storage[:].reshape(-1)
    estimator = trainer.loss_module.value_estimator
    targets = estimator.value_estimate(rows, next_value=torch.full((len(rows), 1), VALUE))
    last = rows["next", "row"]
    first = last - (rows["steps_to_next_obs"] - 1) * env.batch_size.numel()
    expected = targets_by_hand(env, border)
    assert sorted(first.tolist()) == list(range(stored))
    assert last.tolist() == [expected[row][1] for row in first.tolist()]
    close(targets.flatten(), [expected[row][0] for row in first.tolist()], 1e-4)
    assert (rows["next", "terminated"].flatten() & (rows["steps_to_next_obs"] > 1)).any()


def trainer_on(env, steps, **kwargs):
    envs = env.batch_size.numel()
    return make_trainer(env=env, rollout=steps * envs, frames=STEPS * envs, **kwargs)


@pytest.mark.parametrize(
    ("envs", "how", "build", "owned"),
    [
        (0, "postproc", make_buffer, False),
        (3, "postproc", make_buffer, True),
        (3, "postproc", partial(prioritized_buffer, ndim=2), False),
        (3, "flattening function", prioritized_buffer, False),
        (3, "op", make_buffer, False),
    ],
)
def test_summed_before_the_buffer(envs, how, build, owned):
    env, n_step = Logged(envs), MultiStep(GAMMA, N)
    postproc = {"postproc": n_step, "flattening function": lambda rows: n_step(rows).reshape(-1)}
    settings = {"collector": {"postproc": postproc.get(how)}, "owned": owned}
    trainer = trainer_on(env, 8, buffer=build(), **settings)
    if how == "op":
        trainer.register_op("batch_process", n_step)
    add(trainer, Throttle(train_freq=16, ignore=CUT_SHORT)).train()
    check_targets(trainer, env, 8, STEPS * (envs or 1))


@pytest.mark.parametrize(
    ("envs", "steps", "build", "settings"),
    [
        (0, 1, make_buffer, {}),
        (0, 4, prioritized_buffer, {"owned": True}),
        (3, 1, prioritized_buffer, {}),
        (3, 4, make_buffer, {}),
        (3, 4, make_buffer, {"collector": {"reset_at_each_iter": True}}),
        (0, 4, make_buffer, {"collector": {"reset_at_each_iter": True, "track_traj_ids": False}}),
    ],
)
def test_summed_by_the_buffer(envs, steps, build, settings):
    env, resets = Logged(envs), "reset_at_each_iter" in settings.get("collector", ())
    buffer = build(ndim=2 if envs else 1, transform=MultiStepTransform(N, GAMMA))
    trainer = trainer_on(env, steps, buffer=buffer, **settings)
    add(trainer, Throttle(train_freq=16)).train()
    check_targets(trainer, env, resets and steps, (len(env.log) - N) * (envs or 1))


def test_a_reset_between_rollouts_ends_the_windows_that_are_held_back():
    env = Logged(0)
    trainer = trainer_on(env, 4, buffer=make_buffer(transform=MultiStepTransform(N, GAMMA)))
    trainer.register_op("post_steps", lambda: len(env.log) % 8 or trainer.collector.reset())
    add(trainer, Throttle(train_freq=16)).train()
    check_targets(trainer, env, 8, STEPS - N)


def test_rows_that_an_op_shuffles_after_the_collector_has_summed_them():
    env = Logged(3)
    trainer = trainer_on(env, 8, collector={"postproc": MultiStep(GAMMA, N)})
    trainer.register_op("batch_process", lambda rollout: rollout.reshape(-1)[torch.randperm(24)])
    add(trainer, Throttle(train_freq=16, ignore=CUT_SHORT)).train()
    check_targets(trainer, env, 8, 3 * STEPS)


def test_summed_in_a_worker_that_fills_the_buffer():
    worker = partial(MultiSyncCollector, [partial(tiny.Walk, 0)], postproc=MultiStep(GAMMA, N))
    earlier = make_trainer(envs=0, collector={"postproc": MultiStep(GAMMA, N)})
    earlier.buffer.extend(earlier.collector.next())
    earlier.buffer.empty()
    settings = {"buffer": earlier.buffer, "rollout": STEPS, "frames": STEPS}
    trainer = make_trainer(collector=worker, owned=True, **settings)
    add(trainer, Throttle(train_freq=16)).train()
    rows = trainer.buffer[:]
    ends = rows["next", "row"]  # a row's own number is its place
    assert (
        rows["next", "terminated"] == (rows["next", "terminated"] & rows["next", "done"])[ends]
    ).all()
    assert (rows["next", "terminated"].flatten() & (ends != torch.arange(STEPS))).any()


def test_updates_wait_for_the_rows_that_the_buffer_holds_back():
    buffer = make_buffer(transform=MultiStepTransform(2, GAMMA))
    trainer = make_trainer(envs=0, rollout=1, frames=6, buffer=buffer)
    assert Run(add(trainer, Throttle(train_freq=1))).updates_after_rollout == [0, 0, 3, 4, 5, 6]


@pytest.mark.parametrize("kind", STOCK)
def test_a_loss_discounts_by_the_window_s_length_or_is_refused(kind):
    trainer = make_trainer(kind, rollout=24, collector={"postproc": MultiStep(GAMMA, N)})
    rows, losses = next(iter(trainer.collector)).reshape(-1), []
    for stretch in (1, 9):
        torch.manual_seed(0)
        stretched = rows.clone().set("steps_to_next_obs", rows["steps_to_next_obs"] * stretch)
        losses.append(trainer.loss_module(stretched))
    findings = explain(add(trainer, Throttle(train_freq=4))).findings
    refused = any("by one step" in finding.consequence for finding in findings)
    assert refused == (losses[0] == losses[1]).all() == (kind == "IQL")


def in_workers(count, **settings):
    return partial(MultiSyncCollector, [partial(tiny.Walk, 0)] * count, **settings)


@pytest.mark.parametrize(
    ("transform", "settings", "words"),
    [
        (
            None,
            {"collector": {"postproc": MultiStep(GAMMA, N), "split_trajs": True}},
            "split_trajs=F",
        ),
        (
            None,
            {"collector": in_workers(2, postproc=MultiStep(GAMMA, N), cat_results=-1)},
            "cat_results='stack'",
        ),
        (
            None,
            {"collector": in_workers(1, postproc=MultiStep(GAMMA, N)), "owned": True},
            "laid out without 'steps_to_next_obs'",
        ),
        ({}, {"collector": in_workers(1), "owned": True}, "made-up rows"),
        (
            {},
            {"envs": 0, "owned": True, "collector": {"extend_buffer": False}},
            r"done_keys=\['done', 'truncated'\]",
        ),
        ({"reward_keys": ["age"]}, {"envs": 0}, r"reward_keys to \['reward'\]"),
    ],
)
def test_what_cannot_be_fixed_is_refused_with_its_setting(transform, settings, words):
    n_step = None if transform is None else MultiStepTransform(N, GAMMA, **transform)
    trainer = make_trainer(rollout=24, buffer=make_buffer(transform=n_step), **settings)
    with pytest.raises(ValueError, match=words):
        add(trainer, Throttle(train_freq=4, ignore=CUT_SHORT)).train()
    assert not len(trainer.buffer)


def test_rollouts_that_only_a_worker_shows_to_be_too_short():
    worker = partial(MultiSyncCollector, [partial(tiny.Walk, 8)], postproc=MultiStep(GAMMA, N))
    trainer = add(make_trainer(collector=worker, rollout=24), Throttle(train_freq=4))
    assert explain(trainer).findings == []
    with pytest.raises(ValueError, match=r"has 3 step.*cuts 67% of the returns short"):
        trainer.train()
    assert not len(trainer.buffer)


def test_a_target_sync_alone_also_ends_returns_at_terminations():
    env = Logged(3)
    trainer = trainer_on(env, STEPS, collector={"postproc": MultiStep(GAMMA, N)})
    add(trainer, TargetSyncHook(1, "updates")).train()
    check_targets(trainer, env, STEPS, 3 * STEPS)
