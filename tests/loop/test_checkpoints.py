"""Checkpoints of a trainer with hooks: old formats open, and bad ones load nothing."""

from itertools import cycle
from pathlib import Path

import pytest
import torch
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward
from torchrl.checkpoint import Checkpoint, CheckpointError

from tests import gyms, off_policy, tiny, watch
from tests.off_policy import add
from torchrl_ext import (
    FastGAE,
    FastUpdateHook,
    InLossValueHook,
    LogProbCheckHook,
    TargetKLHook,
    TargetSyncHook,
    ThrottledOptimizerHook,
    VectorCollector,
    explain,
)

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/format_1"


def normalised():
    return NormalizeReward(NormalizeObservation(gyms.vector()))


def dqn(file, frames=12, train_freq=4, env=gyms.vector, **options):
    def collector(policy, **settings):
        return VectorCollector(env(), policy, **settings)

    saving = {"checkpoint": Checkpoint(**options), "save_trainer_file": file}
    buffer = off_policy.make_buffer(48)
    trainer = off_policy.make_trainer(frames=frames, collector=collector, buffer=buffer, **saving)
    throttle = ThrottledOptimizerHook(train_freq=train_freq)
    return add(trainer, throttle, TargetSyncHook(5, "transitions"), FastUpdateHook())


def ppo(file, rollouts=1, **options):
    trainer = tiny.ppo_trainer(
        rollouts=rollouts, checkpoint=Checkpoint(**options), save_trainer_file=file
    )
    estimator = tiny.gae_for(trainer.loss_module, FastGAE)
    return add(
        trainer, InLossValueHook(estimator, slice_len=4), LogProbCheckHook(), TargetKLHook(10)
    )


def steps(trainer):
    [count] = {int(state["step"]) for state in trainer.optimizer.state.values()}
    return count


def test_format_1_of_the_off_policy_hooks_opens_and_goes_on(tmp_path):
    trainer = dqn(tmp_path / "next", frames=24)
    trainer.load_from_file(FIXTURES / "dqn.torchrl", weights_only=True)
    assert (len(trainer.buffer), steps(trainer)) == (12, 3)
    assert off_policy.Run(trainer).events == ["sync", "update", "update", "sync", "update"]
    assert (len(trainer.buffer), steps(trainer)) == (24, 6)


def test_format_1_has_no_normalisers_and_says_so(tmp_path):
    trainer = dqn(tmp_path / "next", env=normalised)
    with pytest.warns(UserWarning, match="no statistics for .*obs_rms.*return_rms"):
        trainer.load_from_file(FIXTURES / "dqn.torchrl", weights_only=True)
    assert (len(trainer.buffer), steps(trainer)) == (12, 3)


def test_format_2_opens_with_its_normalisers_and_goes_on(tmp_path):
    trainer = dqn(tmp_path / "next", frames=24, env=normalised)
    trainer.load_from_file(ROOT / "tests/format_2/dqn.torchrl", weights_only=True)
    env = trainer.collector.env
    assert (env.env.obs_rms.count, env.env.obs_rms.mean[2]) == pytest.approx((18, 5 / 3), 1e-4)
    assert env.return_rms.count == pytest.approx(12, 1e-4)
    trainer.train()
    assert (len(trainer.buffer), steps(trainer)) == (24, 6)


def test_format_1_of_the_on_policy_hooks_opens_and_goes_on(tmp_path):
    trainer = ppo(tmp_path / "next", rollouts=2)
    trainer.load_from_file(FIXTURES / "ppo.torchrl", weights_only=True)
    before = steps(trainer)
    assert trainer.collected_frames == tiny.ROWS and before >= 9
    trainer.train()
    assert trainer.collected_frames == 2 * tiny.ROWS and steps(trainer) >= before + 9


@pytest.mark.parametrize(("build", "with_state"), [(dqn, 3), (ppo, 1)])
@pytest.mark.slow
def test_every_hook_s_state_is_versioned_and_loads_with_weights_only(build, with_state, tmp_path):
    trainer = build(tmp_path / "saved")
    trainer.train()
    states = {
        name: component.state_dict()
        for name, component in trainer.checkpoint.components.items()
        if type(component).__module__.startswith("torchrl_ext") and "torchrl_ext" not in name
    }
    torch.save(states, tmp_path / "states")
    loaded = torch.load(tmp_path / "states", weights_only=True)
    assert len(loaded) == with_state
    for name, state in loaded.items():
        assert state["format_version"] == (2 if name == "collector" else 1)


def refused(trainer, path, words):
    def state():
        return (
            watch.weights(trainer).tolist(),
            len(trainer.replay_buffer),
            trainer.collected_frames,
            len(trainer.optimizer.state),
        )

    before = state()
    with pytest.raises((CheckpointError, FileNotFoundError), match=words):
        trainer.load_from_file(path)
    assert state() == before


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def empty(file):
    file.write_bytes(b"")


@pytest.mark.slow
def test_damage_to_any_file_is_refused_and_nothing_is_loaded(tmp_path):
    saved = tmp_path / "saved"
    dqn(saved).train()
    trainer, files = dqn(saved), sorted((saved / "components").rglob("*"))
    files = [file for file in files if file.is_file() and file.stat().st_size]
    assert len(files) > 30
    damages = list(zip(files, cycle([flip, Path.unlink, empty])))
    checksums = next(saved.glob("components/*/crc32.json"))
    damages += [(checksums, flip), (checksums, Path.unlink), (checksums, empty)]
    for file, damage in damages:
        whole = file.read_bytes()
        damage(file)
        refused(trainer, saved, "is damaged")
        file.write_bytes(whole)
    (saved / "manifest.json").write_text("{")
    refused(trainer, saved, "No checkpoint")


@pytest.mark.parametrize("layout", ["directory", "archive"])
@pytest.mark.slow
def test_another_schedule_is_refused_and_nothing_is_loaded(layout, tmp_path):
    dqn(tmp_path / "saved", format=layout).train()
    refused(dqn(tmp_path / "other", train_freq=2), tmp_path / "saved", "train_freq=4.*train_freq=2")


@pytest.mark.parametrize("strict", ["warn", "ignore"])
@pytest.mark.slow
def test_a_refusal_that_a_lenient_checkpoint_passes_over_stops_training(strict, tmp_path):
    dqn(tmp_path / "saved").train()
    dqn(tmp_path / "fitting", train_freq=2).train()
    trainer = dqn(tmp_path / "other", train_freq=2)
    trainer.checkpoint.strict = strict
    trainer.load_from_file(tmp_path / "saved")
    assert explain(trainer).refused == ["refused by a hook"]
    with pytest.raises(ValueError, match=r"strict is not 'error'.*train_freq=4.*train_freq=2"):
        trainer.train()
    trainer.load_from_file(tmp_path / "fitting")
    assert explain(trainer).refused == []


@pytest.mark.parametrize("build", [dqn, ppo])
@pytest.mark.slow
def test_a_newer_format_is_refused_and_nothing_is_loaded(build, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchrl_ext.attach.hook.FORMAT_VERSION", 2)
        build(tmp_path / "saved").train()
    refused(build(tmp_path / "other"), tmp_path / "saved", "format 2.*upgrade torchrl_ext")
