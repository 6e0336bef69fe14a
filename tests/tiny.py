"""Tiny environments, networks, rollouts and trainers."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import (
    Categorical,
    Composite,
    LazyTensorStorage,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
    Unbounded,
)
from torchrl.envs import EnvBase
from torchrl.modules import GRUModule, LSTMModule, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from torchrl.trainers import Trainer
from torchrl.trainers.algorithms import PPOTrainer

ENVS, STEPS, MINIBATCH, EPOCHS = 4, 12, 16, 3
ROWS = ENVS * STEPS
GAMMA, LMBDA = 0.9, 0.7  # nobody's defaults


class Walk(EnvBase):
    """Random walks that terminate by chance and are truncated after five steps.

    Every transition has a number of its own in ("next", "row"). With ``agents``, observations,
    actions and rewards are per agent, and the done flags are shared.
    """

    def __init__(self, envs=ENVS, agents=0):
        batch = (envs,) if envs else ()
        super().__init__(batch_size=batch)
        self.each = (*batch, agents) if agents else batch
        self.group = ("agents",) if agents else ()

        def spec(name, leaf):
            inner = Composite({name: leaf}, shape=self.each)
            return Composite(agents=inner, shape=batch) if agents else inner

        observations = spec("observation", Unbounded((*self.each, 3)))
        observations["age"] = Unbounded((*batch, 1))
        observations["row"] = Unbounded(batch, dtype=torch.long)
        self.observation_spec = observations
        self.action_spec = spec("action", Categorical(2, self.each))
        self.reward_spec = spec("reward", Unbounded((*self.each, 1)))
        flag = Categorical(2, (*batch, 1), dtype=torch.bool)
        names = ("done", "terminated", "truncated")
        self.done_spec = Composite({name: flag.clone() for name in names}, shape=batch)
        self.rng, self.rows = torch.Generator().manual_seed(0), 0

    def _set_seed(self, seed):
        self.rng.manual_seed(seed)

    def _reset(self, tensordict):
        out = self.observation_spec.zero()
        out[(*self.group, "observation")] = torch.randn(*self.each, 3, generator=self.rng)
        return out

    def _step(self, tensordict):
        out = self.observation_spec.zero()
        move = tensordict[(*self.group, "action")].unsqueeze(-1) - 0.5
        place = tensordict[(*self.group, "observation")] + move
        out[(*self.group, "observation")] = place
        out[(*self.group, "reward")] = place[..., :1] + move
        out["age"] = tensordict["age"] + 1
        out["row"] = self.rows + torch.arange(self.batch_size.numel()).reshape(self.batch_size)
        self.rows += self.batch_size.numel()
        out["terminated"] = torch.rand(*self.batch_size, 1, generator=self.rng) < 0.15
        out["truncated"] = out["age"] >= 5
        out["done"] = out["terminated"] | out["truncated"]
        return out


def make_actor(group=()):
    logits = (*group, "logits")
    return ProbabilisticActor(
        TensorDictModule(nn.Linear(3, 2), [(*group, "observation")], [logits]),
        in_keys={"logits": logits},
        out_keys=[(*group, "action")],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


def make_critic(*layers, key="state_value", group=()):
    network = nn.Sequential(nn.Linear(3, 8), *layers, nn.Tanh(), nn.Linear(8, 1))
    return TensorDictModule(network, [(*group, "observation")], [key])


def identity_critic():
    return TensorDictModule(nn.Identity(), ["observation"], ["state_value"])


def recurrent_critic(kind, **kwargs):
    cls = {"gru": GRUModule, "lstm": LSTMModule}[kind]
    return TensorDictSequential(
        cls(input_size=3, hidden_size=5, in_key="observation", out_key="memory", **kwargs),
        TensorDictModule(nn.Linear(5, 1), ["memory"], ["state_value"]),
    )


def make_rollout(obs, next_obs, reward=None, truncated=(), terminated=()):
    """One trajectory from lists of numbers. The flags are given by their steps."""

    def column(numbers):
        return torch.tensor(numbers, dtype=torch.float32)[:, None]

    def flags(steps):
        return torch.tensor([[step in steps] for step in range(len(obs))])

    after = {
        "observation": column(next_obs),
        "reward": column(reward or [1] * len(obs)),
        "done": flags([*truncated, *terminated]),
        "terminated": flags(terminated),
        "truncated": flags(truncated),
    }
    return TensorDict({"observation": column(obs), "next": after}, [len(obs)])


def random_rollout(*batch, p_done=0.2):
    """Trajectories along the last dimension, with terminations and truncations."""
    path = torch.randn(*batch[:-1], batch[-1] + 1, 3)
    done = torch.rand(*batch, 1) < p_done
    terminated = done & (torch.rand(*batch, 1) < 0.5)
    after = {
        "observation": torch.where(done, torch.randn(*batch, 3), path[..., 1:, :]),
        "reward": torch.randn(*batch, 1),
        "done": done,
        "terminated": terminated,
        "truncated": done & ~terminated,
    }
    return TensorDict({"observation": path[..., :-1, :], "next": after}, batch)


def gae_for(loss, cls=GAE, **kwargs):
    return cls(gamma=GAMMA, lmbda=LMBDA, value_network=loss.critic_network, **kwargs)


def ppo_loss(**kwargs):
    return ClipPPOLoss(make_actor(), make_critic(), **kwargs)


class Regression(nn.Module):
    """A user's own loss, which fits a head to the advantage and runs the actor again."""

    def __init__(self):
        super().__init__()
        self.actor_network, self.critic_network = make_actor(), make_critic()
        self.head = nn.Linear(3, 1)

    def forward(self, batch):
        self.actor_network(batch)
        value = self.critic_network(batch.select("observation"))["state_value"]
        return TensorDict(
            loss_head=(self.head(batch["observation"]) - batch["advantage"]).square().mean(),
            loss_critic=(value - batch["value_target"]).square().mean(),
        )


class MyGAE(GAE):
    calls = 0

    def forward(self, tensordict):
        self.calls += 1
        return super().forward(tensordict)


def make_buffer(size=ROWS, batch_size=MINIBATCH, **kwargs):
    kwargs.setdefault("sampler", SamplerWithoutReplacement())
    kwargs.setdefault("storage", LazyTensorStorage(size))
    return TensorDictReplayBuffer(batch_size=batch_size, **kwargs)


def _parts(loss, env, collector_kwargs, rollouts, kwargs):
    loss = ClipPPOLoss(make_actor(), make_critic()) if loss is None else loss
    frames = rollouts * ROWS
    collector = Collector(
        Walk() if env is None else env,
        loss.actor_network,
        frames_per_batch=ROWS,
        total_frames=frames,
        **(collector_kwargs or {}),
    )
    return {
        "collector": collector,
        "loss_module": loss,
        "optimizer": torch.optim.Adam(loss.parameters(), lr=0.02),
        "total_frames": frames,
        "frame_skip": 1,
        "num_epochs": EPOCHS,
        "progress_bar": False,
        **kwargs,
    }


def ppo_trainer(loss=None, *, env=None, collector_kwargs=None, rollouts=2, **kwargs):
    defaults = {"optim_steps_per_batch": None, "replay_buffer": make_buffer()}
    kwargs = {**defaults, "gamma": GAMMA, "lmbda": LMBDA, **kwargs}
    return PPOTrainer(**_parts(loss, env, collector_kwargs, rollouts, kwargs))


def plain_trainer(loss=None, *, env=None, collector_kwargs=None, rollouts=2, **kwargs):
    kwargs.setdefault("optim_steps_per_batch", 1)
    return Trainer(**_parts(loss, env, collector_kwargs, rollouts, kwargs))


def from_env_trainer(env=None, *, actor=None, critic=None, rollouts=2, **kwargs):
    return PPOTrainer.from_env(
        Walk() if env is None else env,
        actor=make_actor() if actor is None else actor,
        critic=make_critic() if critic is None else critic,
        total_frames=rollouts * ROWS,
        frames_per_batch=ROWS,
        learning_rate=0.02,
        num_epochs=EPOCHS,
        gamma=GAMMA,
        lmbda=LMBDA,
        progress_bar=False,
        **{"minibatch_size": MINIBATCH, **kwargs},
    )
