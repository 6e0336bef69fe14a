"""Free the locks that a dead or stalled worker holds, so that the learner can raise.

TorchRL's fault: a replay buffer that is shared between processes waits for its locks without a
timeout. If a worker is killed in the middle of a write, the learner's next sample blocks for ever.

The throttle's watchdog calls :func:`free_locks` once it knows that a worker is lost.
"""

import ctypes
import os
from collections.abc import Iterable, Iterator
from multiprocessing.queues import Queue
from multiprocessing.sharedctypes import SynchronizedBase
from multiprocessing.synchronize import Condition, Event, Lock, RLock

from torchrl_ext.host.processes import is_held_here, semaphore_of

FIX = "The locks that a dead worker held are freed, so that train() raises and does not hang."

TIMEOUT_SECONDS = 1.0  # another process that holds a lock for longer is taken to be lost


def free_locks(owners: Iterable[object]) -> None:
    """Free the abandoned ``multiprocessing`` locks among the attributes of ``owners``.

    Locks that a thread of this process holds are left alone. Call it from one thread only.
    """
    # Counters first: a sound process may hold the write lock while it waits for one of them.
    for lock in sorted(_locks_of(owners), key=lambda lock: isinstance(lock, Lock)):
        if lock.acquire(timeout=TIMEOUT_SECONDS):
            lock.release()
        elif not is_held_here(lock):
            _force_release(lock)


def _locks_of(owners: Iterable[object]) -> Iterator[Lock | RLock]:
    for owner in owners:
        for value in list(vars(owner).values()):
            if isinstance(value, (Lock, RLock)):
                yield value
            elif isinstance(value, (Condition, Event, Queue, SynchronizedBase)):
                yield from _locks_of([value])


def _force_release(lock: Lock | RLock) -> None:
    if os.name == "posix":  # Python lets only its holder release an RLock
        ctypes.CDLL(None).sem_post(ctypes.c_void_p(semaphore_of(lock)))
    elif isinstance(lock, Lock):
        lock.release()
