"""Trainers that collect in the background, and a record of how far apart the two sides got."""

import copy
import gc
import multiprocessing
import os
import signal
import time
from functools import partial

from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import TensorDictReplayBuffer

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


LOCKS = {
    "write": lambda buffer: vars(buffer)["_write_lock"],
    "count": lambda buffer: vars(buffer.writer)["_write_count_value"].get_lock(),
    "length": lambda buffer: vars(buffer.storage)["_len_value"].get_lock(),
}


def take(locks):
    """Take locks of this worker's replay buffer, as it does in the middle of a write."""
    buffer = next(each for each in gc.get_objects() if type(each) is TensorDictReplayBuffer)
    for name in locks:
        LOCKS[name](buffer).acquire()


def die_holding(locks):
    take(locks)
    os.kill(os.getpid(), signal.SIGKILL)


def stall_holding(locks):
    take(locks)
    signal.pause()


def on_signal(fault, worker):
    """An environment whose process meets its fault on SIGUSR1, even between rollouts."""
    if multiprocessing.parent_process() is not None:
        signal.signal(signal.SIGUSR1, lambda *_: fault())
    return Slow(worker=worker)


def second_fails(fault, worker):
    return Slow(worker=worker, fault=fault if worker == 1 else None, after=16)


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
