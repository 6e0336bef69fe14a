"""Tiny Gymnasium environments, and policies for them."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import IndependentNormal, OneHotCategorical, ProbabilisticActor

from tests.policies import Apply

BOX = spaces.Box(-np.inf, np.inf, (3,), np.float32)
OBSERVATIONS = {
    "box": BOX,
    "discrete": spaces.Discrete(3),
    "dict": spaces.Dict(place=BOX, more=spaces.Dict(cell=spaces.Discrete(3))),
}
ACTIONS = {"discrete": spaces.Discrete(2), "box": spaces.Box(-2, 2, (2,), np.float32)}


class Drift(gym.Env):
    """Terminates by chance, is truncated after five steps, and reuses its observation's array.

    The last coordinate counts the environment's steps over all its episodes.
    """

    def __init__(self, observations="box", actions="discrete", chance=0.15):
        self.kind, self.chance = observations, chance
        self.observation_space, self.action_space = OBSERVATIONS[observations], ACTIONS[actions]
        self.metadata = {"render_modes": []}
        self.place = np.zeros(3, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[:2], self.age = self.np_random.normal(size=2), 0
        if seed is not None:
            self.place[2] = 0
        return self._observe(), {}

    def step(self, action):
        self.place += (np.mean(action) - 0.5, 0.25, 1)
        self.age += 1
        terminated = bool(self.np_random.random() < self.chance)
        return self._observe(), 1 + float(np.sum(action)) ** 2, terminated, self.age >= 5, {}

    def _observe(self):
        cell = int(self.place[0] > 0) + int(self.age > 2)
        place = self.place.copy()
        return {"box": place, "discrete": cell}.get(
            self.kind, {"place": place, "more": {"cell": cell}}
        )


def vector(envs=3, mode=AutoresetMode.NEXT_STEP, cls=SyncVectorEnv, options=None, **kwargs):
    return cls([partial(Drift, **kwargs)] * envs, autoreset_mode=mode, **options or {})


def native(env):
    """Hide the parts, as a natively vectorised environment has none to reset one by one."""
    return VectorWrapper(env)


def policy(observations="box", actions="discrete", one_hot=False):
    cell = Apply(lambda x: x.float()) if one_hot else nn.Embedding(3, 3)
    bodies = {
        "box": TensorDictModule(nn.Tanh(), ["observation"], ["hidden"]),
        "discrete": TensorDictModule(cell, ["observation"], ["hidden"]),
    }
    parts = [bodies.get(observations, TensorDictModule(cell, [("more", "cell")], ["hidden"]))]
    if observations == "dict":
        parts.append(TensorDictModule(torch.add, ["hidden", "place"], ["hidden"]))
    if actions == "box":
        head, keys = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()), ["loc", "scale"]
        cls = IndependentNormal
    else:
        head, keys = nn.Linear(3, 2), ["logits"]
        cls = OneHotCategorical if one_hot else torch.distributions.Categorical
    body = TensorDictSequential(*parts, TensorDictModule(head, ["hidden"], keys))
    return ProbabilisticActor(body, in_keys=keys, distribution_class=cls, return_log_prob=True)
