import importlib
import multiprocessing
import random
import warnings

import numpy as np
import pytest
import torch
from torchrl.envs import set_exploration_type

from tests import watch
from tests.off_policy import add
from torchrl_ext import EpochValueHook, FastUpdateHook, RolloutValueHook
from torchrl_ext.trace.tape import Tape

torch.set_num_threads(1)
# Workers get their arguments pickled, as under TorchRL's "spawn", but need not import torch again.
# Nor what a test's module imports, or Stable-Baselines3, which TorchRL's GymWrapper looks for.
PRELOADED = ["torchrl_ext", "pytest", "torchrl.trainers.algorithms.configs", "stable_baselines3"]
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload(PRELOADED)


def pytest_addoption(parser):
    parser.addoption("--device", help="run tests/devices on it: cuda, cuda:1, mps or simulated")


def pytest_configure(config):
    if config.getoption("device") == "simulated":
        importlib.import_module("tests.devices.stand_in")


def pytest_ignore_collect(collection_path, config):
    """Without a device, test_simulated_device.py runs them in a process of their own."""
    return (collection_path.name == "devices" and not config.getoption("device")) or None


@pytest.fixture(autouse=True)
def seeded():
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    with set_exploration_type(None):  # stock asynchronous collection can leave another behind
        yield


@pytest.fixture(params=[RolloutValueHook, EpochValueHook], ids=["rollout", "epoch"])
def hook(request):
    return request.param


@pytest.fixture
def due(hook):
    """Map an epoch to the one whose critic should have given it its advantages."""
    return lambda epoch: epoch.first if hook is RolloutValueHook else epoch


@pytest.fixture
def compare(monkeypatch):
    """Train with and without the hook. Return the eager warnings, and how often a tape ran."""
    replays, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda *args: replays.append(1) or replay(*args))

    def run(make, atol=1e-4):
        states, trainers = [], []
        for hooks in ([], [FastUpdateHook()]):
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(0)
            trainer = add(make(), *hooks)
            before = watch.weights(trainer)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                trainer.train()
            assert (watch.weights(trainer) - before).abs().max() > 100 * atol
            loss = trainer.loss_module
            actor = getattr(loss, "actor_network", loss)
            states.append(
                [watch.weights(trainer), *loss.buffers(), *actor.buffers(), torch.rand(1)]
            )
            trainers.append(trainer)
        torch.testing.assert_close(states[1], states[0], atol=atol, rtol=0)
        run.trainers = trainers
        return [str(w.message) for w in caught if "eagerly" in str(w.message)], len(replays)

    return run
