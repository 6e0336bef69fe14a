"""Run a function on the environments and collectors that live in other processes.

``call_in_workers`` and ``RayCalls`` go one level down. ``in_each_process`` walks the whole tree, in
which a collector's workers may have workers of their own. The functions are pickled, so they have
to be defined at the top of a module.
"""

import importlib
import os
import pickle
import platform
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Generic, TypeVar

from gymnasium.vector import AsyncVectorEnv
from torchrl.collectors import AsyncBatchedCollector, BaseCollector, MultiCollector
from torchrl.envs import EnvBase, ParallelEnv

from torchrl_ext.host.environments import parts

Result = TypeVar("Result")
Served = TypeVar("Served")

_ATTRIBUTE = "torchrl_ext_call"


class _Call(Generic[Served, Result]):
    """A function that acts as a method of the object to which a worker has assigned it.

    The workers of TorchRL and Gymnasium can set an attribute and call one, but they pass a callee
    no reference to their object. So it looks among its caller's variables for its holder.
    """

    def __init__(self, function: Callable[[Served], Result]) -> None:
        self._function = function

    def __call__(self) -> Result | Exception:
        try:
            variables = sys._getframe(1).f_locals.values()
            holder = next(value for value in variables if self._is_held_by(value))
            delattr(holder, _ATTRIBUTE)
            return self._function(holder)
        except Exception as error:  # it would end the worker, and leave its parent waiting
            return error

    def _is_held_by(self, value: object) -> bool:
        return getattr(value, "__dict__", {}).get(_ATTRIBUTE) is self


def call_in_workers(
    owner: ParallelEnv | AsyncVectorEnv | MultiCollector, function: Callable[[Served], Result]
) -> list[Result]:
    """Call ``function`` on the environment or the collector of each of ``owner``'s workers.

    The workers must be idle. One of a ``MultiCollector`` drops a rollout that a message interrupts.

    Returns:
        The results, in the order of the workers. An error in a worker is raised here.
    """
    assignment = (_ATTRIBUTE, _Call(function))
    if isinstance(owner, MultiCollector):
        owner.map_fn("__setattr__", [assignment] * owner.num_workers)
        answers = owner.map_fn(_ATTRIBUTE)
    elif isinstance(owner, AsyncVectorEnv):
        owner.call("__setattr__", *assignment)
        answers = owner.call(_ATTRIBUTE)
    else:
        _ask(owner, "__setattr__", *assignment)
        answers = _ask(owner, _ATTRIBUTE)
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return list(answers)


def _ask(env: ParallelEnv, method: str, *args: object) -> list[object]:
    """The public way to do this refuses any name that starts with two underscores."""
    for pipe in env.parent_channels:
        pipe.send((method, (args, {})))
    return [pipe.recv()[1] for pipe in env.parent_channels]


class RayCalls(Generic[Result]):
    """Calls on the workers of a ``RayCollector``, each of which waits for the rollout under way."""

    def __init__(self, collector: BaseCollector) -> None:
        self._actors = collector.remote_collectors
        self.pending: list[object] = []

    def send(self, function: Callable[[BaseCollector], Result]) -> None:
        """Have ``function`` called on the collector of each worker."""
        self.pending += [actor.__ray_call__.remote(function) for actor in self._actors]

    def answers(self, wait: bool) -> list[Result]:
        """Return the results that have arrived, or with ``wait`` all of them."""
        ray = importlib.import_module("ray")
        timeout = None if wait else 0
        ready, self.pending = ray.wait(self.pending, num_returns=len(self.pending), timeout=timeout)
        return list(ray.get(ready))


def is_on_ray(collector: object) -> bool:
    """Whether it is a collector whose workers are Ray actors."""
    actors = vars(collector).get("_remote_collectors", [None])
    return hasattr(actors[0], "__ray_call__")


def has_workers(part: object) -> bool:
    """Whether it is an environment or a collector whose worker processes can be called."""
    return isinstance(part, (ParallelEnv, AsyncVectorEnv, MultiCollector)) or is_on_ray(part)


def in_each_process(root: object, function: Callable[[list[object]], Result]) -> list[Result]:
    """Call ``function`` once in this process and once in each worker, which must be idle.

    Args:
        root: A collector or an environment. With None, there is no call.
        function: Gets the ``parts`` of ``root`` that are in its process, the outermost first.

    Returns:
        The results, which have the same order in any run with the same layout.
    """
    found = list(parts(root))
    results = [function(found)] if found else []
    for owner in filter(has_workers, found):
        # As bytes, tensors travel by value. A pipe would share their memory, with a file for each.
        in_a_worker = partial(_in_a_worker, pickle.dumps(function))
        if is_on_ray(owner):
            calls = RayCalls[bytes](owner)
            calls.send(in_a_worker)
            answers = calls.answers(wait=True)
        else:
            answers = call_in_workers(owner, in_a_worker)
        results += chain(*map(pickle.loads, answers))
    return results


def _in_a_worker(function: bytes, root: object) -> bytes:
    return pickle.dumps(in_each_process(root, pickle.loads(function)))


def deal_to_processes(
    root: object, function: Callable[[list[object], Served], Result], states: Sequence[Served]
) -> list[Result]:
    """Call ``function(parts, state)`` in each process, with that process's own of ``states``.

    ``states`` are in the order of the results of :func:`in_each_process`.
    """
    by_process = dict(zip(in_each_process(root, _process_id), states, strict=True))
    return in_each_process(root, partial(_with_own_state, function, by_process))


def _process_id(found: list[object]) -> tuple[str, int]:
    return platform.node(), os.getpid()


def _with_own_state(
    function: Callable[[list[object], Served], Result],
    states: dict[tuple[str, int], Served],
    found: list[object],
) -> Result:
    return function(found, states[_process_id(found)])


def env_factories(collector: AsyncBatchedCollector) -> list[Callable[..., EnvBase]]:
    """Return the very list from which the collector builds its environments when it starts."""
    return collector._create_env_fn


def has_started(collector: object) -> bool:
    """Whether this object has begun to collect. Unlike its counts, no checkpoint restores that."""
    if isinstance(collector, AsyncBatchedCollector):  # even a look at its env starts it
        return bool(collector._workers)
    return getattr(collector, "_iteration_started", False)
