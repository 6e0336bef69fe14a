"""A run that cannot learn stops with the cause, or says so before it starts."""

import math
import multiprocessing
import sys
import warnings
from functools import partial

import pytest
from torchrl.collectors import MultiSyncCollector
from torchrl.data import MultiStep, TensorDictMaxValueWriter, TensorDictRoundRobinWriter

from tests import tiny, watch
from tests.off_policy import Run, add, make_buffer, make_trainer
from torchrl_ext import FastUpdateHook, explain
from torchrl_ext import TargetSyncHook as Sync
from torchrl_ext import ThrottledOptimizerHook as Throttle


class Glitch(tiny.Walk):
    """Spoils the reward of its transition number 16."""

    def __init__(self, envs=3, value=math.nan):
        super().__init__(envs)
        self.value = value

    def _step(self, tensordict):
        out = super()._step(tensordict)
        return out.set("reward", out["reward"].masked_fill(out["row"][..., None] == 16, self.value))


@pytest.mark.parametrize(
    ("value", "settings", "hooks"),
    [
        (math.nan, {}, lambda: [Throttle(train_freq=4)]),
        (math.inf, {}, lambda: [Throttle(train_freq=4), FastUpdateHook()]),
        (-math.inf, {"owned": True}, lambda: [Throttle(train_freq=4)]),
        (
            math.nan,
            {"collector": {"postproc": MultiStep(0.99, 2)}},
            lambda: [Throttle(train_freq=4, ignore="n-step returns cut short")],
        ),
        (math.nan, {}, lambda: [Sync(2, "updates")]),
    ],
)
@pytest.mark.slow
def test_a_reward_that_is_not_finite_never_reaches_the_buffer(value, settings, hooks):
    trainer = add(make_trainer(env=Glitch(value=value), **settings), *hooks())
    place = rf"reward'\) is {value} at row \[1, 1\] of the rollout (up to frame 18|after 12 frames)"
    with pytest.raises(ValueError, match=place):
        trainer.train()
    assert len(trainer.buffer) == 12 and watch.weights(trainer).isfinite().all()


def glitch_in_a_worker(errors):
    """A fork server's workers print to where it did when it started, out of pytest's sight."""
    if multiprocessing.parent_process():
        sys.stderr = errors.open("a", buffering=1)
    return Glitch(0)


@pytest.mark.filterwarnings("ignore:SharedMemWeightSyncScheme")
@pytest.mark.slow
def test_nor_does_it_from_a_worker(tmp_path):
    worker = partial(MultiSyncCollector, [partial(glitch_in_a_worker, tmp_path / "errors")])
    trainer = add(make_trainer(collector=worker, owned=True), Throttle(train_freq=4))
    with pytest.raises(RuntimeError):
        trainer.train()
    assert "is nan at row [4]" in (tmp_path / "errors").read_text()
    assert len(trainer.buffer) == 12


def test_an_op_may_replace_the_reward_first():
    trainer, key = make_trainer(env=Glitch()), ("next", "reward")
    trainer.register_op("batch_process", lambda rows: rows.set(key, rows[key].nan_to_num()))
    assert Run(add(trainer, Throttle(train_freq=4))).updates == 6


def test_nor_does_an_observation_that_a_network_reads():
    def spoil(key, rows):
        return rows.set(key, rows["observation"] / (rows["next", "row"][..., None] != 16))

    unread, read = make_trainer(), make_trainer()
    unread.register_op("batch_process", partial(spoil, ("next", "diagnostics")))
    assert Run(add(unread, Throttle(train_freq=4))).updates == 6
    read.register_op("batch_process", partial(spoil, "observation"))
    with pytest.raises(ValueError, match=r"'observation' is (inf|nan) at row \[1, 1\]"):
        add(read, Throttle(train_freq=4)).train()
    assert len(read.buffer) == 12


def test_weights_that_anything_else_has_made_nan_stop_the_run():
    trainer, throttle = make_trainer(), Throttle(train_freq=4)
    trainer.register_op(
        "process_optim_batch", lambda rows: rows.set("observation", rows["observation"] / 0)
    )
    with pytest.raises(RuntimeError, match=r"weight .* is not finite"):
        add(trainer, throttle).train()
    assert throttle.updates == 1


@pytest.mark.parametrize(
    ("settings", "hooks"),
    [
        *[
            ({}, partial(lambda n: [Throttle(train_freq=1, learning_starts=n)], n))
            for n in (23, 24)
        ],
        *[({"frames": n}, lambda: [Throttle(train_freq=24)]) for n in (18, 19)],
        *[({"frame_skip": 2}, partial(lambda n: [Throttle(train_freq=n)], n)) for n in (24, 25)],
        *[({"warm_up": n}, lambda: [Sync(1, "updates")]) for n in (24, 30)],
        *[({}, partial(lambda n: [Sync(n, "updates")], n)) for n in (4, 5)],
        *[
            ({}, partial(lambda n: [Throttle(train_freq=4), Sync(n, "transitions")], n))
            for n in (24, 25)
        ],
    ],
)
@pytest.mark.slow
def test_a_run_with_no_update_or_no_sync_says_so_and_no_other_does(settings, hooks):
    trainer = add(make_trainer(**settings), *hooks())
    found = [finding.trap for finding in explain(trainer).findings if "in the run" in finding.trap]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        events = Run(trainer).events
    warned = [
        str(warning.message).split(":")[0] for warning in caught if "in the run" in str(warning)
    ]
    lacking = "update" if "update" not in events else "target sync" if "sync" not in events else ""
    assert found == warned == [f"no {lacking} in the run"] * bool(lacking)


class EveryOther(TensorDictRoundRobinWriter):
    def extend(self, data):
        return super().extend(data[::2]).repeat_interleave(2)


@pytest.mark.parametrize(
    ("writer", "words"),
    [
        (partial(TensorDictMaxValueWriter, rank_key="age"), "does not keep every row"),
        (EveryOther, r"kept \d+ of a rollout's"),
    ],
)
def test_a_writer_that_drops_rows_is_refused(writer, words, hook):
    off = add(make_trainer(buffer=make_buffer(writer=writer())), Throttle(train_freq=4))
    on = add(tiny.ppo_trainer(replay_buffer=tiny.make_buffer(writer=writer())), hook())
    for trainer in (off, on):
        before = watch.weights(trainer)
        with pytest.raises(ValueError, match=words):
            trainer.train()
        assert watch.weights(trainer).equal(before)
