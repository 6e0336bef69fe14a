"""The workarounds that come with any hook.

Each test shows TorchRL's fault first, and so fails once TorchRL has fixed it. Then it shows that
the workaround is in force, and is announced. ``test_ray.py`` has the one that needs Ray.
"""

import threading

import pytest
import torch
from gymnasium.wrappers import NormalizeObservation
from torchrl.checkpoint import Checkpoint, CheckpointError
from torchrl.collectors import Evaluator
from torchrl.envs import ExplorationType, GymWrapper, exploration_type
from torchrl.envs.transforms import MultiStepTransform
from torchrl.trainers import EarlyStopping, EvaluatorHook

from tests import gyms, tiny, watch
from tests.off_policy import add, make_buffer, make_trainer
from torchrl_ext import EpisodeStatsHook
from torchrl_ext.attach.attachment import attachment_of
from torchrl_ext.fixes import (
    checkpoint_guard,
    early_stopping,
    evaluator_thread,
    finished_run,
    minibatch_device,
    unsaved_state,
)
from torchrl_ext.host.buffers import held_back_rows
from torchrl_ext.loop.facts import read_facts


def announced(trainer):
    facts = read_facts(trainer)
    return [fix for planner in attachment_of(facts).planners() for fix in planner(facts).fixes]


def saving(file, **kwargs):
    return make_trainer(checkpoint=Checkpoint(), save_trainer_file=file, **kwargs)


def test_a_plain_run_needs_none():
    assert announced(add(make_trainer(), EpisodeStatsHook())) == []


def test_an_evaluation_turns_exploration_off_in_other_threads():
    is_playing, was_seen = threading.Event(), threading.Event()

    class Waiting(tiny.Walk):
        def _step(self, tensordict):
            if threading.current_thread() is not threading.main_thread():
                is_playing.set()
                was_seen.wait(60)
            return super()._step(tensordict)

    actor = tiny.make_actor()
    evaluator = Evaluator(Waiting(0), actor, num_trajectories=1, max_steps=5)
    evaluator.trigger_eval(actor, step=0)
    is_playing.wait(60)
    seen = exploration_type()
    was_seen.set()
    evaluator.wait()
    assert seen is ExplorationType.DETERMINISTIC

    trainer = add(tiny.ppo_trainer(), EvaluatorHook(evaluator, every_frames=9), EpisodeStatsHook())
    assert announced(trainer) == [evaluator_thread.FIX]
    evaluator.shutdown()


def test_early_stopping_raises_before_its_metric_is_logged():
    def build():
        trainer = make_trainer(frames=6, rollout=1, envs=1)
        return add(trainer, EarlyStopping(monitor="episode/mean_return"))

    with pytest.raises(RuntimeError, match="could not find monitored metric"):
        build().train()

    trainer = add(build(), stats := EpisodeStatsHook())
    assert announced(trainer) == [early_stopping.FIX]
    trainer.train()
    assert stats.transitions[0] > 1


def test_a_finished_run_trains_on_one_more_rollout():
    stock, fixed = make_trainer(), add(make_trainer(), EpisodeStatsHook())
    stock.collected_frames = fixed.collected_frames = stock.total_frames
    assert announced(fixed) == [finished_run.FIX]
    stock.train()
    fixed.train()
    assert (len(stock.buffer), len(fixed.buffer)) == (6, 0)


def test_the_loss_is_given_its_minibatches_where_the_buffer_has_them(monkeypatch):
    class Seen(Exception):
        pass

    def stop(loss, args):
        raise Seen(args[0]["observation"].device.type)

    def first_minibatch(*hooks):
        trainer = add(make_trainer("plain"), *hooks)
        trainer.loss_module = torch.nn.Linear(1, 1, device="meta")
        trainer.loss_module.register_forward_pre_hook(stop)
        with pytest.raises(Seen) as seen:
            trainer.train()
        return str(seen.value), trainer

    assert first_minibatch()[0] == "cpu"

    # Torch's meta device plays the accelerator.
    monkeypatch.setattr("torchrl_ext.loop.facts.accelerator_of", lambda loss: torch.device("meta"))
    device, trainer = first_minibatch(EpisodeStatsHook())
    assert device == "meta" and announced(trainer) == [minibatch_device.FIX]


@pytest.mark.parametrize("hooks", [[], [EpisodeStatsHook]], ids=["stock", "fixed"])
def test_a_load_that_fails_leaves_the_earlier_components_loaded(hooks, tmp_path):
    def build():
        return add(saving(tmp_path / "run", frames=6), *(hook() for hook in hooks))

    build().train()
    next(tmp_path.glob("run/components/*trainer_state/*.json")).unlink()
    trainer = build()
    before = watch.weights(trainer)
    with pytest.raises(CheckpointError):
        trainer.load_from_file(tmp_path / "run")
    assert watch.weights(trainer).equal(before) == bool(hooks)
    if hooks:
        assert announced(trainer) == [checkpoint_guard.FIX, unsaved_state.FIX]


@pytest.mark.parametrize("hooks", [[], [EpisodeStatsHook]], ids=["stock", "fixed"])
def test_a_checkpoint_lacks_normalisers_and_held_back_transitions(hooks, tmp_path):
    def build():
        normalised, n_step = NormalizeObservation(gyms.Drift()), MultiStepTransform(3, 0.99)
        env = GymWrapper(normalised, categorical_action_encoding=True)
        trainer = saving(tmp_path / "run", env=env, frames=12, buffer=make_buffer(transform=n_step))
        return add(trainer, *(hook() for hook in hooks)), normalised, n_step

    first, first_normalised, _ = build()
    first.train()
    second, normalised, n_step = build()
    second.load_from_file(tmp_path / "run")
    assert (normalised.obs_rms.count == first_normalised.obs_rms.count) == bool(hooks)
    assert (held_back_rows(n_step) is not None) == bool(hooks)
