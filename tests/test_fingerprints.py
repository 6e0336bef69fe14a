"""The fast path stands in only for code that is still what it was copied from."""

import ast
import importlib
import inspect
import linecache
import textwrap
import warnings
from functools import partial

import pytest
import torch
from torchrl import data, envs, modules, trainers
from torchrl.collectors import Collector

from tests import bypassed, off_policy
from tests.collect.setups import boxes, serial, under
from torchrl_ext import FastCollectHook, FastUpdateHook
from torchrl_ext.host import fingerprints
from torchrl_ext.host.fingerprints import FINGERPRINTS, changed_function, find, fingerprint

RENEW = "Compare these with the fast path's copies, update those, and run `make fingerprints`."


@pytest.fixture
def release(monkeypatch, tmp_path):
    """Return a function that defines code as a new release of a TorchRL module would."""

    def define(source, module="torchrl.collectors"):
        path = tmp_path / f"release_{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source)
        names = {}
        exec(compile(source, str(path), "exec"), vars(importlib.import_module(module)), names)
        return names.popitem()[1]

    def forget():
        changed_function.cache_clear()
        vars(fingerprints)["_file_digest"].cache_clear()
        vars(fingerprints)["_warn_once"].cache_clear()

    forget()
    yield define
    forget()


def test_the_installed_torchrl_is_the_one_that_was_copied():
    stored = {pair for digests in FINGERPRINTS.values() for pair in digests.items()}
    assert all(digest for _, digest in stored)
    assert not sorted(name for name, digest in stored if fingerprint(find(name)) != digest), RENEW
    for name, digest in stored:  # another release has other files, and so no known places
        assert fingerprints.BY_PLACE.get(fingerprints.place_of(find(name)), digest) == digest


@pytest.mark.slow
def test_every_function_that_the_fast_path_skips_has_a_fingerprint():
    found, unchecked = bypassed.measure()
    assert not unchecked, "These are skipped with no call of can_bypass or fallback_reason."
    assert found == FINGERPRINTS, RENEW


SOURCE = """
def scale(self, value, factor=2):
    if value:
        value = value * factor
    return f"{value:>{factor}}", ""
"""


def test_a_fingerprint_ignores_layout_comments_docstrings_and_annotations(release):
    dressed = """
def scale(
    self, value: int, factor: int = 2,
) -> tuple:
    '''Scale it.'''
    if (value):  # a comment
        value = value*factor

    return (f'{value:>{factor}}', '')
"""
    assert fingerprint(release(dressed)) == fingerprint(release(SOURCE)) is not None


@pytest.mark.parametrize(
    "old, new",
    [
        ("=2", "=2.0"),
        (" * ", " / "),
        ("    return", "        return"),
        (":>", ":<"),
        (', ""', ","),
        ("def ", "@(lambda function: function)\ndef "),
    ],
)
def test_a_fingerprint_follows_the_code(release, old, new):
    assert fingerprint(release(SOURCE.replace(old, new))) != fingerprint(release(SOURCE))


def test_code_that_cannot_be_read_or_found_counts_as_changed(release, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(linecache, "getlines", lambda *args: [])
        assert changed_function(modules.EGreedyModule.step).endswith(":EGreedyModule.step")
    monkeypatch.delattr(data.ReplayBuffer, "_notify_replay_state_change")
    assert changed_function(data.TensorDictReplayBuffer.extend).endswith("_state_change")


def with_a_count(cls, name, release):
    """A new release of a method, which is the same but for counting its calls in ``cls.calls``."""
    code = fingerprints.code_of(getattr(cls, name))
    [function] = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    function.body.insert(0, ast.parse(f"{cls.__name__}.calls.append(1)"))
    home = fingerprints.name_of(getattr(cls, name)).partition(":")[0]
    source = f"from __future__ import annotations\nclass {cls.__name__}:\n"
    return vars(release(source + textwrap.indent(ast.unparse(function), "    "), home))[name]


COLLECT = FastCollectHook, partial(bypassed.collecting, under(envs.StepCounter, env=serial(boxes)))
UPDATE = FastUpdateHook, partial(bypassed.updating, "DQN")
CHANGES = [
    (Collector, "rollout", *COLLECT),
    (envs.EnvBase, "step", *COLLECT),
    (envs.TransformedEnv, "_step", *COLLECT),
    (envs.SerialEnv, "_step", *COLLECT),
    (envs.GymLikeEnv, "_read_reward_eager", *COLLECT),
    (data.ReplayBuffer, "_extend", *UPDATE),
    (data.TensorDictReplayBuffer, "_sample", *UPDATE),
    (trainers.OptimizerHook, "_grad_clip", *UPDATE),
    (modules.GRUModule, "_gru", FastUpdateHook, partial(bypassed.recurrent, "GRU")),
]


@pytest.mark.slow
@pytest.mark.parametrize("cls, name, hook, make", CHANGES, ids=[row[1] for row in CHANGES])
def test_a_changed_function_runs_as_often_as_without_the_hook_and_is_named_once(
    cls, name, hook, make, release, monkeypatch
):
    monkeypatch.setattr(cls, name, with_a_count(cls, name, release))
    monkeypatch.setattr(cls, "calls", [], raising=False)
    counts = []
    for hooks in ([], [hook()]):
        torch.manual_seed(0)
        trainer = off_policy.add(make(), *hooks)
        cls.calls.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.train()
        counts.append(len(cls.calls))
    assert counts[1] >= counts[0] > 0
    [message] = [str(warning.message) for warning in caught if "differs" in str(warning.message)]
    assert f".{name} differs from the code of TorchRL" in message
