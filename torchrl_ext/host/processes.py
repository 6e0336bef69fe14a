"""The private names by which collectors' workers, their locks and Ray's actors are reached."""

import importlib
import operator
from collections.abc import Callable
from multiprocessing.queues import Queue
from typing import Any, TypeVar

import torch
from torchrl._utils import seed_generator
from torchrl.collectors import BaseCollector, MultiCollector
from torchrl.data import ReplayBuffer
from torchrl.trainers import Trainer
from torchrl.weight_update import SharedMemWeightSyncScheme

from torchrl_ext.host.trainers import log_values
from torchrl_ext.host.workers import has_workers

Result = TypeVar("Result")

_TRAJECTORY_IDS = 2**31  # so many are shared out among workers, and all fit into an int32


def is_unsynchronised(collector: BaseCollector) -> bool:
    """Whether a distributed collector was built with ``sync=False``."""
    kinds = {cls.__name__ for cls in type(collector).__mro__}
    distributed = kinds & {"RayCollector", "RPCCollector", "DistributedCollector"}
    return bool(distributed) and not collector._sync


def worker_attributes(collector: BaseCollector, name: str, default: Result) -> list[Result]:
    """Return a setting of each worker's collector, or the one value that ``collector`` has itself.

    Workers are asked only if it lacks the attribute, and must then be idle.
    """
    if has_workers(collector) and not hasattr(collector, name):
        return collector.get_distant_attr(name)
    return [getattr(collector, name, default)]


def number_trajectories_apart(collector: BaseCollector) -> None:
    """Give each worker of a ``RayCollector`` a range of its own, since all count from 0."""
    if len(getattr(collector, "remote_collectors", ())) < 2:
        return
    counts = [int(state["traj_id"]) for state in collector.map_fn("_traj_pool.state_dict")]
    floors = [index * (_TRAJECTORY_IDS // len(counts)) for index in range(len(counts))]
    if any(map(operator.lt, counts, floors)):
        states = [({"traj_id": torch.tensor(first)},) for first in map(max, counts, floors)]
        collector.map_fn("_traj_pool.load_state_dict", states)
        if all("_start_new_trajectories" in names for names in collector.map_fn("__dir__")):
            collector.map_fn("_start_new_trajectories")


def request_rollout(collector: MultiCollector, worker: int, random: bool) -> None:
    """Have one process of a ``MultiCollector`` store a rollout, and answer on ``queue_out``."""
    collector.pipes[worker].send((None, "continue_random" if random else "continue"))


def is_held_here(lock: Any) -> bool:
    """Whether a thread of this process holds a ``multiprocessing`` lock."""
    return lock._semlock._count() > 0


def semaphore_of(lock: Any) -> int:
    """Return the address of the POSIX semaphore beneath a ``multiprocessing`` lock."""
    return lock._semlock.handle


def weight_answers(collector: MultiCollector) -> list[Queue]:
    """The queues on which a weight copy waits for each worker to answer ``"updated"``."""
    schemes = (collector._weight_sync_schemes or {}).values()
    queued = [scheme for scheme in schemes if isinstance(scheme, SharedMemWeightSyncScheme)]
    return [queue for scheme in queued for queue in scheme._ack_queues.values()]


def step_learner(trainer: Trainer, steps: int) -> None:
    """Have the Ray learner make some updates, and log them as the trainer's loop would."""
    receipt = trainer._execution_backend.step(steps)
    trainer._optim_count += receipt.optim_steps
    counted = {"optim_steps": trainer._optim_count} if trainer.auto_log_optim_steps else {}
    log_values(trainer, receipt.metrics.flatten_keys(".").to_dict() | counted)


def publish_weights(trainer: Trainer, force: bool) -> None:
    """Send the Ray learner's weights to the collector: if they have changed, or with ``force``."""
    trainer._publish_execution_weights(force=force)


def call_in_learners(trainer: Trainer, function: Callable[[Any], None]) -> None:
    """Call ``function`` on the worker object in each of the Ray learner's actors, and wait."""
    actors = trainer._execution_backend._actors
    importlib.import_module("ray").get([actor.__ray_call__.remote(function) for actor in actors])


def ask_ray_buffer(buffer: ReplayBuffer, function: Callable[[ReplayBuffer], Result]) -> Result:
    """Call ``function`` on the real buffer within a ``RayReplayBuffer``, and return its result."""
    return importlib.import_module("ray").get(buffer._rb.__ray_call__.remote(function))


def next_seed(seed: int) -> int:
    """Return the seed that TorchRL gives the environment after the one with ``seed``."""
    return seed_generator(seed)
