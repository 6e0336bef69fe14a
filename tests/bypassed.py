"""Measure which of TorchRL's functions the fast path skips, by training with and without it.

``make fingerprints`` runs this module, which stores their fingerprints and lists the changes.
"""

import gc
import inspect
import json
import sys
import warnings
from collections import defaultdict
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch
from torchrl import data, envs
from torchrl.collectors import Collector
from torchrl.trainers import Trainer

from tests import off_policy, policies
from tests.collect.setups import boxes, drift, serial, under
from torchrl_ext import FastCollectHook, FastUpdateHook, ThrottledOptimizerHook
from torchrl_ext.common.origins import package_of
from torchrl_ext.host import fingerprints
from torchrl_ext.host.fingerprints import code_of, find, fingerprint, name_of

OURS = "torchrl_ext"


def collecting(make_env, **settings):
    """A trainer that only collects, with random actions."""
    return Trainer(
        collector=Collector(make_env(), frames_per_batch=6, **settings),
        loss_module=torch.nn.Identity(),
        total_frames=12,
        num_epochs=0,
        optim_steps_per_batch=0,
        frame_skip=1,
        progress_bar=False,
    )


def updating(kind, sampler=data.RandomSampler, **settings):
    storage = data.LazyTensorStorage(100)
    buffer = data.TensorDictReplayBuffer(storage=storage, sampler=sampler(), batch_size=4)
    trainer = off_policy.make_trainer(kind, frames=18, buffer=buffer, **settings)
    # The first write, which allocates the storage, is always TorchRL's own.
    buffer.extend(trainer.collector.next().reshape(-1))
    return off_policy.add(trainer, ThrottledOptimizerHook(train_freq=6))


def recurrent(kind):
    trainer = policies.HEALTHY[kind]()
    trainer.num_epochs = 1
    return trainer


# Between them, they take every shortcut. A new shortcut needs a program here.
PROGRAMS = [
    (FastCollectHook, partial(collecting, drift, reset_at_each_iter=True)),
    (FastCollectHook, partial(collecting, partial(envs.GymEnv, "CartPole-v1"), use_buffers=False)),
    (FastCollectHook, partial(collecting, under(envs.StepCounter, env=serial(boxes)))),
    (FastUpdateHook, partial(updating, "DQN", clip_norm=1.0)),
    (FastUpdateHook, partial(updating, "stepper", data.SamplerWithoutReplacement, clip_norm=1.0)),
    (FastUpdateHook, partial(updating, "TD3", clip_norm=1.0)),
    (FastUpdateHook, partial(recurrent, "GRU")),
    (FastUpdateHook, partial(recurrent, "LSTM")),
]


class Calls:
    """A profile function that notes which of TorchRL's functions run, and what calls them."""

    def __init__(self):
        self.callees = defaultdict(set)
        self.names = defaultdict(set)
        self.kept = set()
        """Those that this package calls itself, and those that run outside any call of it."""
        self._stack = []

    def __call__(self, frame, event, argument):
        if event == "return" and self._stack and self._stack[-1][0] is frame:
            self._stack.pop()
        if event != "call":
            return
        package, code = package_of(frame.f_globals.get("__name__")), frame.f_code
        if package == OURS:
            self._stack.append((frame, OURS))
        elif package == "torchrl" and (name := name_in(frame)):
            callers = [caller for _, caller in self._stack]
            self.names[code].add(name)
            self.callees[callers[-1] if callers else None].add(code)
            if OURS not in callers or callers[-1] is OURS:
                self.kept.add(code)
            self._stack.append((frame, code))


def name_in(frame):
    """The name by which a running function is found, or None for a local one or a finaliser.

    A method goes by the class of its object if it can, so that a new override counts as a change.
    """
    code = frame.f_code
    is_local = code.co_flags & inspect.CO_NESTED or not code.co_name.isidentifier()
    if is_local or code.co_name == "__del__":
        return None
    names = [f"{frame.f_globals['__name__']}:{code.co_name}"]
    if code.co_argcount:
        first = frame.f_locals.get(code.co_varnames[0])
        classes = (first if isinstance(first, type) else type(first)).__mro__
        classes = [cls for cls in classes if package_of(cls.__module__) == "torchrl"]
        names += [f"{name_of(cls)}.{code.co_name}" for cls in classes]
    return next((name for name in names if code_by_name(name) is code), None)


@cache
def code_by_name(name):
    return code_of(find(name))


def calls_of(trainer):
    calls = Calls()
    gc.disable()  # or the finalisers of earlier programs would be noted
    sys.setprofile(calls)
    try:
        trainer.train()
    finally:
        sys.setprofile(None)
        gc.enable()
    return calls


def measure():
    """Return what ``FINGERPRINTS`` should be, and the skipped functions that no check covers."""
    methods, unchecked = defaultdict(set), set()
    for hook, make in PROGRAMS:
        # The mock notes which methods the fast path asks about, and lets it take every shortcut.
        ask = mock.patch.object(fingerprints, "changed_function", return_value=None)
        with warnings.catch_warnings(), ask as changed_function:
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            stock = calls_of(make())
            torch.manual_seed(0)
            fast = calls_of(off_policy.add(make(), hook()))
        asked = {call.args[0] for call in changed_function.call_args_list}
        checked = {code_of(method): name_of(method) for method in asked}
        covered = set(checked)
        for code, name in checked.items():
            skipped = reached_from(code, stock, fast.kept | checked.keys())
            methods[name].update([name], *(stock.names[function] for function in skipped))
            covered |= skipped
        unchecked.update(*map(stock.names.get, stock.names.keys() - fast.names.keys() - covered))
    found = {
        method: {name: fingerprint(find(name)) for name in sorted(names)}
        for method, names in sorted(methods.items())
    }
    return found, unchecked


def reached_from(code, calls, stops):
    """The functions that ``code`` calls, at any depth, short of those in ``stops``."""
    reached, waiting = set(), [code]
    while waiting:
        new = calls.callees[waiting.pop()] - stops - reached
        reached |= new
        waiting += new
    return reached


def main():
    found, _ = measure()
    old, new = (
        {pair for digests in methods.values() for pair in digests.items()}
        for methods in (fingerprints.FINGERPRINTS, found)
    )
    places = {fingerprints.place_of(find(name)): digest for name, digest in sorted(new)}
    stored = {"torchrl": version("torchrl"), "methods": found, "places": places}
    Path(str(fingerprints.FILE)).write_text(json.dumps(stored, indent=1) + "\n", "utf-8")
    for name in sorted(dict(old ^ new)):
        print("changed, new or gone:", name)


if __name__ == "__main__":
    main()
