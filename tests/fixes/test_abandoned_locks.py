import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer

from torchrl_ext.fixes import abandoned_locks


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(abandoned_locks, "TIMEOUT_SECONDS", 0.05)


def admits(lock):
    """How many of two threads get the lock, if neither gives it back."""
    both = threading.Barrier(2)

    def take(_):
        taken = lock.acquire(False)
        both.wait()
        return taken

    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(take, range(2)))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_what_a_dead_process_held_is_freed_once(method):
    context = multiprocessing.get_context(method)
    owner = SimpleNamespace(
        lock=context.Lock(), count=context.Value("q"), ready=context.Condition(), other=1
    )
    held = [owner.lock, owner.count.get_lock(), owner.ready]
    for lock in held:
        process = context.Process(target=type(lock).__enter__, args=(lock,))
        process.start()
        process.join()
    assert [admits(lock) for lock in held] == [0, 0, 0]
    abandoned_locks.free_locks([owner])
    abandoned_locks.free_locks([owner])
    assert [admits(lock) for lock in held] == [1, 1, 1]


@pytest.mark.parametrize("kind", [multiprocessing.Lock, multiprocessing.RLock])
def test_what_the_learner_holds_is_left_alone(kind):
    owner = SimpleNamespace(lock=kind())
    with owner.lock, ThreadPoolExecutor(1) as watchdog:
        watchdog.submit(abandoned_locks.free_locks, [owner]).result()
        assert admits(owner.lock) == 0


def test_torchrl_s_buffer_still_waits_for_a_dead_writer_until_its_lock_is_freed():
    buffer = ReplayBuffer(storage=LazyTensorStorage(2), batch_size=1)
    buffer.extend(torch.zeros(2))
    lock = vars(buffer.share())["_write_lock"]
    writer = multiprocessing.get_context("fork").Process(target=lock.acquire)
    writer.start()
    writer.join()
    with ThreadPoolExecutor(1) as learner:
        sampling = learner.submit(buffer.sample)
        is_blocked = not wait([sampling], timeout=0.2).done
        abandoned_locks.free_locks([buffer])
        assert len(sampling.result()) == 1
    assert is_blocked
