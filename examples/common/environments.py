"""Make Gymnasium tasks, batches of them, and the collector that steps them."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn
from torchrl.collectors import BaseCollector, Collector
from torchrl.envs import EnvBase, GymWrapper

from common.flags import Args
from torchrl_ext import VectorCollector

# Each environment, in training and in evaluation, takes a seed from its run's own block.
SEEDS_PER_RUN = 10_000
DEFAULT_TIME_LIMIT = 1_000  # without one, a greedy policy can be stuck in an episode for ever
MakeGym = Callable[[], gym.Env]


def full_id(name: str) -> str:
    """The id of the task that Gymnasium makes for ``name``: Acrobot-v1 for Acrobot."""
    with gym.make(name) as env:
        return env.spec.id


def make_flat_gym(name: str) -> gym.Env:
    """The task with flat observations, and with a time limit if it has none of its own."""
    env = gym.make(name)
    if not env.spec.max_episode_steps:
        env = wrappers.TimeLimit(env, DEFAULT_TIME_LIMIT)
    return wrappers.DtypeObservation(wrappers.FlattenObservation(env), np.float32)


def batched(make_env: MakeGym, count: int, mode: str = "NextStep") -> EnvBase:
    """Return ``count`` environments as one of TorchRL's, with Gymnasium's autoreset ``mode``.

    The default suits evaluation: an environment whose episode is over steps on while the others
    finish. The mode is set after wrapping, so that TorchRL adds no reset handling of its own.
    """
    vector = SyncVectorEnv([make_env] * count, autoreset_mode="Disabled")
    env = GymWrapper(vector, categorical_action_encoding=True)
    vector.autoreset_mode = AutoresetMode(mode)
    return env


def make_collector(
    args: Args, make_env: MakeGym, count: int, policy: nn.Module, **settings: int
) -> BaseCollector:
    """Return a seeded collector of ``count`` environments. With ``--stock``, it is TorchRL's."""
    if args.stock:
        env = batched(make_env, count, "Disabled")
        env.set_seed(args.seed * SEEDS_PER_RUN)
        places = {"policy_device": args.device, "env_device": "cpu"}
        return Collector(env, policy, auto_register_policy_transforms=False, **places, **settings)
    collector = VectorCollector(SyncVectorEnv([make_env] * count), policy, **settings)
    collector.set_seed(args.seed * SEEDS_PER_RUN)
    return collector


class Statistics(RunningMeanStd):
    """The running mean and variance of Gymnasium's wrappers, in a form that a checkpoint takes."""

    def state_dict(self) -> dict[str, object]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    def load_state_dict(self, state: dict[str, object]) -> None:
        vars(self).update({name: np.array(value) for name, value in state.items()})
