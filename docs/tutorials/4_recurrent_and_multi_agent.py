"""
Recurrent and multi-agent PPO
=============================

Shuffling single steps is fine for a feed-forward policy. A recurrent one needs its steps in time
order, and so does an estimator in the loss. ``TrajectorySampler`` shuffles *pieces* of
trajectories, and still gives every step exactly once per epoch.
"""

import warnings

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical
from torchrl import data
from torchrl.envs import EnvBase, GymWrapper, SerialEnv, StepCounter
from torchrl.modules import GRUModule, ProbabilisticActor
from torchrl.trainers.algorithms import PPOTrainer

from torchrl_ext import EpochValueHook, InLossValueHook, LogProbCheckHook, TrajectorySampler

warnings.filterwarnings("ignore", "PPOTrainer is an experimental|The '.*' hook stage")
torch.set_num_threads(1)
torch.manual_seed(0)

# %%
# What the sampler draws
# ----------------------
# Five episodes, cut into slices of at most 4 steps and packed into minibatches of at most 10. A
# cell shows its step in the episode, and its colour the episode. A dot marks each slice's last
# step: the sampler sets ``done`` and ``truncated`` there, so an estimator bootstraps and stops.

lengths = torch.tensor([7, 1, 10, 5, 3])
episode = torch.arange(5).repeat_interleave(lengths)
step = torch.cat([torch.arange(length) for length in lengths])
done = (step == lengths[episode] - 1)[:, None]
steps = {"step": step, "collector": {"traj_ids": episode}, "next": {"done": done}}

sampler, storage = TrajectorySampler(slice_len=4, seed=0), data.LazyTensorStorage(len(step))
buffer = data.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=10)
buffer.extend(TensorDict(steps, [len(step)]))

figure, axes = plt.subplots(figsize=(7, 2.2), layout="constrained")
for row, minibatch in enumerate(buffer, 1):
    for column, each in enumerate(minibatch):
        colour, label = f"C{int(each['collector', 'traj_ids'])}", str(int(each["step"]))
        axes.barh(row, 0.95, left=column, color=colour, alpha=0.5)
        axes.text(
            column + 0.48, row, label + " •" * bool(each["next", "done"]), ha="center", va="center"
        )
axes.set(ylabel="minibatch", xticks=[], yticks=range(1, row + 1), ylim=(row + 0.6, 0.4))
plt.show()

# %%
# A policy that has to remember
# -----------------------------
# This task shows a cue on its first step, and pays if the third step's action repeats it.


class Cue(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.cue, self.steps = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action: int) -> tuple:
        self.steps += 1
        last = self.steps == 3
        return np.float32([0]), float(last and action == self.cue), last, False, {}


def train(trainer: PPOTrainer, hook: EpochValueHook | InLossValueHook, reward: tuple) -> list:
    """Train with the ratio check on, and return the mean reward of each rollout's last steps."""
    rewards = []

    def note(rollout: TensorDictBase) -> None:
        rewards.append(rollout[rollout["next", "done"].squeeze(-1)][reward].mean().item())

    trainer.register_op("pre_steps_log", note)
    hook.register(trainer)
    LogProbCheckHook().register(trainer)
    trainer.train()
    return rewards


# %%
# With ``sub_traj_len``, any value hook draws its minibatches with a ``TrajectorySampler``. A slice
# starts from the recurrent state that the collector stored, so the ratio check passes. Actor and
# critic share the GRU, since the collector stores no state for one that only the critic has.

SETTINGS = {"total_frames": 12 * 192, "frames_per_batch": 192, "minibatch_size": 96}
SETTINGS |= {"learning_rate": 0.01, "progress_bar": False, "enable_logging": False}
bodies = {
    "GRU": GRUModule(input_size=1, hidden_size=16, in_key="observation", out_key="features"),
    "feed-forward": TensorDictModule(nn.Linear(1, 16), ["observation"], ["features"]),
}
curves = {}
for name, body in bodies.items():
    env = SerialEnv(4, lambda: GymWrapper(Cue(), categorical_action_encoding=True))
    env.set_seed(0)
    logits = TensorDictSequential(
        body, TensorDictModule(nn.Linear(16, 2), ["features"], ["logits"])
    )
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=Categorical, return_log_prob=True
    )
    critic = TensorDictSequential(
        body, TensorDictModule(nn.Linear(16, 1), ["features"], ["state_value"])
    )
    trainer = PPOTrainer.from_env(env, actor=actor, critic=critic, sub_traj_len=6, **SETTINGS)
    curves[name] = train(trainer, EpochValueHook(), ("next", "reward"))

# %%
# Several agents
# --------------
# In an agent group, observations, actions and rewards have an agent dimension, and the done flag is
# shared. Here each of three agents is paid for naming the sign of its own observation.


class Signs(EnvBase):
    def __init__(self) -> None:
        super().__init__(batch_size=[16])

        def group(**specs: data.TensorSpec) -> data.Composite:
            return data.Composite(agents=data.Composite(specs, shape=[16, 3]), shape=[16])

        self.observation_spec = group(observation=data.Unbounded((16, 3, 1)))
        self.action_spec = group(action=data.Categorical(2, (16, 3)))
        self.reward_spec = group(reward=data.Unbounded((16, 3, 1)))

    def _reset(self, tensordict: TensorDictBase | None) -> TensorDictBase:
        return self.observation_spec.rand()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        agents = tensordict["agents"]
        right = agents["action"][..., None] == (agents["observation"] > 0)
        after = self.observation_spec.rand().update(self.full_done_spec.zero())
        return after.set(("agents", "reward"), right.float())

    def _set_seed(self, seed: int) -> None:
        torch.manual_seed(seed)


# %%
# The hooks repeat the shared flag for each agent, where stock GAE gives a shape error. A minibatch
# keeps all agents of a step together. ``normalize_advantage_exclude_dims`` has each agent's
# advantages normalised by themselves.

observation, logits = ("agents", "observation"), ("agents", "logits")
actor = ProbabilisticActor(
    TensorDictModule(nn.Linear(1, 2), [observation], [logits]),
    in_keys={"logits": logits},
    out_keys=[("agents", "action")],
    distribution_class=Categorical,
    return_log_prob=True,
)
trainer = PPOTrainer.from_env(
    Signs().append_transform(StepCounter(6)),
    actor=actor,
    critic=TensorDictModule(nn.Linear(1, 1), [observation], ["state_value"]),
    loss_kwargs={"normalize_advantage_exclude_dims": (-2,)},
    gamma=0.5,
    **SETTINGS | {"learning_rate": 0.05},
)
team = train(trainer, InLossValueHook(slice_len=3), ("next", "agents", "reward"))

figure, panels = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
for name, rewards in curves.items():
    panels[0].plot(rewards, label=name)
panels[0].set(title="remembering a cue", xlabel="rollout", ylabel="share of right answers")
panels[0].legend()
panels[1].plot(team)
panels[1].set(title="three agents, advantages in the loss", xlabel="rollout")
plt.show()
