"""Trainers that collect in the background, and a record of how far apart the two sides got."""

import copy
import os
import time
from functools import partial

from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector

from tests import off_policy, tiny


class Slow(tiny.Walk):
    """One environment whose steps take a while, and whose rows have numbers of its own."""

    def __init__(self, seconds=0.0, worker=0, fault=None, after=12):
        super().__init__(0)
        self.seconds, self.fault, self.rows = seconds, fault, worker * 10**6
        self.last = self.rows + after

    def _step(self, tensordict):
        time.sleep(self.seconds)
        if self.fault is not None and self.rows >= self.last:
            self.fault()
        return super()._step(tensordict)


def explode():
    raise ZeroDivisionError("the simulator broke")


def die():
    os._exit(7)


def in_thread(policy, env, **settings):
    return Collector(env(), copy.deepcopy(policy), **settings)


def in_processes(cls, policy, env, **settings):
    return cls([partial(env, worker=worker) for worker in range(2)], policy, **settings)


COLLECTORS = {
    "thread": in_thread,
    "sync processes": partial(in_processes, MultiSyncCollector),
    "async processes": partial(in_processes, MultiAsyncCollector),
}


def make_trainer(kind, env=Slow, frames=96, rollout=4, **kwargs):
    collector = partial(COLLECTORS[kind], env=env)
    return off_policy.make_trainer(
        frames=frames,
        rollout=rollout,
        owned=True,
        async_collection=True,
        collector=collector,
        **kwargs,
    )


def check_stored_once(rows, total):
    """Each worker's rows are all there, once, up to the last that it stored."""
    assert len(rows) == total
    for worker in (rows // 10**6).unique():
        own = rows[rows // 10**6 == worker] % 10**6
        # A collector may step its environment while it is built.
        assert own.sort().values.diff().eq(1).all()
