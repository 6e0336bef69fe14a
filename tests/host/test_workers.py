"""Pin how the workers of TorchRL and Gymnasium are reached, and what a step and a reset call."""

import os
from functools import partial

import pytest
from gymnasium.vector import AsyncVectorEnv
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import ParallelEnv, StepCounter

from tests import gyms, tiny
from torchrl_ext.common.interceptors import Interceptors
from torchrl_ext.episodes.mailbox import Episode, Mailbox
from torchrl_ext.host.environments import RESETS, STEP
from torchrl_ext.host.workers import call_in_workers, has_started

WALK = partial(tiny.Walk, 0)
OWNERS = {
    "Drift": lambda: AsyncVectorEnv([gyms.Drift]),
    "Walk": lambda: ParallelEnv(1, WALK),
    "Walk, without shared memory": lambda: ParallelEnv(1, WALK, use_buffers=False),
    "Collector": lambda: MultiSyncCollector([WALK], tiny.make_actor(), frames_per_batch=1),
}


def describe(served):
    return type(served).__name__, os.getpid()


def fail(served):
    raise ZeroDivisionError("in the worker")


@pytest.mark.parametrize("name", OWNERS)
@pytest.mark.slow
def test_a_function_gets_the_worker_s_own_object_and_its_error_comes_back(name):
    owner = OWNERS[name]()
    try:
        owner.reset()
        with pytest.raises(ZeroDivisionError, match="in the worker"):
            call_in_workers(owner, fail)
        [(kind, process)] = call_in_workers(owner, describe)
        assert kind == name.split(",")[0] and process != os.getpid()
    finally:
        owner.shutdown() if name == "Collector" else owner.close()


@pytest.mark.parametrize("resets_itself", [False, True])
def test_a_step_reaches_the_base_environment_and_an_end_a_reset_with_its_flags(resets_itself):
    def note(method, tensordict, *args, **kwargs):
        calls.append(tensordict.get("_reset", None))
        return method(tensordict, *args, **kwargs)

    env, interceptors, calls = WALK().append_transform(StepCounter(1)), Interceptors(), []
    env._torchrl_native_autoreset = resets_itself
    start = env.rand_action(env.reset())
    interceptors.add(env.base_env, STEP, note)
    interceptors.add(env, RESETS[resets_itself], note)
    env.step_and_maybe_reset(start)
    assert len(calls) == 2 and calls[0] is None and calls[1].all()


def test_a_checkpoint_does_not_say_that_a_collector_has_started():
    used, fresh = (Collector(WALK(), tiny.make_actor(), frames_per_batch=1) for _ in range(2))
    used.next()
    fresh.load_state_dict(used.state_dict())
    assert has_started(used) and not has_started(fresh)


def test_an_episode_that_a_worker_is_still_writing_comes_whole_and_once():
    mailbox, episode = Mailbox(), Episode(3, 2, {"": float("inf")})
    outbox = mailbox.for_workers()
    outbox.put(episode)
    [file] = outbox.directory.iterdir()
    line = file.read_bytes()
    file.write_bytes(line + line[:5])
    assert mailbox.take() == [episode]
    file.write_bytes(2 * line)
    assert mailbox.take() == [episode] and mailbox.take() == []
    mailbox.close()
    outbox.put(episode)
    assert not outbox.directory.exists()
