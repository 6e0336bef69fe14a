"""Programs as TorchRL's users write them, with and without the fast path.

Each takes whether to use it, trains, and returns its loss. The arguments after that shorten a run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    AddStateIndependentNormalScale,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl import data, envs, modules, objectives
from torchrl.collectors import Collector
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives.value import GAE
from torchrl.trainers import ReplayBufferTrainer, TargetNetUpdaterHook, Trainer
from torchrl.trainers.algorithms import PPOTrainer

from torchrl_ext import (
    EpochValueHook,
    FastCollectHook,
    FastGAE,
    FastUpdate,
    FastUpdateHook,
    InLossValueHook,
    VectorCollector,
)

Program = Callable[..., nn.Module]
small = partial(MLP, num_cells=[64, 64])


def trained(trainer: Trainer, fast: bool) -> nn.Module:
    if fast:
        FastCollectHook().register(trainer)
        FastUpdateHook().register(trainer)
    trainer.train()
    return trainer.loss_module


def ppo(env: envs.EnvBase, actor: nn.Module, critic: nn.Module, **settings: object) -> Trainer:
    env.set_seed(0)
    return PPOTrainer.from_env(env, actor=actor, critic=critic, progress_bar=False, **settings)


def cartpole(
    fast: bool, frames: int = 10_240, limit: int = 500, in_loss: bool = False, **settings: object
) -> nn.Module:
    logits = TensorDictModule(small(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=modules.OneHotCategorical, return_log_prob=True
    )
    env, critic = envs.GymEnv("CartPole-v1", max_episode_steps=limit), ValueOperator(small(4, 1))
    trainer = ppo(env, actor, critic, total_frames=frames, learning_rate=2e-3, **settings)
    if in_loss:
        InLossValueHook().register(trainer)
    elif fast:  # it does what the stock trainer does
        EpochValueHook().register(trainer)
    return trained(trainer, fast)


def hopper_parts(limit: int) -> tuple[envs.EnvBase, nn.Module, nn.Module]:
    env = envs.GymEnv("Hopper-v5", max_episode_steps=limit)
    transforms = envs.Compose(
        envs.VecNormV2(["observation"], decay=0.99999, eps=1e-2),
        envs.ClipTransform(["observation"], low=-10, high=10),
        envs.RewardSum(),
        envs.StepCounter(),
        envs.DoubleToFloat(),
    )
    body = nn.Sequential(small(11, 3), AddStateIndependentNormalScale(3))
    actor = ProbabilisticActor(
        TensorDictModule(body, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )
    return env.append_transform(transforms), actor, ValueOperator(small(11, 1))


def hopper(fast: bool, frames: int = 8192, limit: int = 1000, **settings: object) -> nn.Module:
    settings = {"frames_per_batch": 2048, "minibatch_size": 64, "num_epochs": 10} | settings
    trainer = ppo(*hopper_parts(limit), total_frames=frames, **settings)
    if fast:
        EpochValueHook().register(trainer)
    return trained(trainer, fast)


def own_loop(fast: bool, frames: int = 8192, limit: int = 1000, rollout: int = 2048) -> nn.Module:
    """PPO on Hopper with no trainer, and an annealed learning rate."""
    env, actor, critic = hopper_parts(limit)
    env.set_seed(0)
    kinds = (VectorCollector, FastGAE) if fast else (Collector, GAE)
    collector = kinds[0](env, actor, frames_per_batch=rollout, total_frames=frames)
    estimator = kinds[1](gamma=0.99, lmbda=0.95, value_network=critic)
    loss = objectives.ClipPPOLoss(actor, critic, normalize_advantage=True)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4)
    buffer = data.TensorDictReplayBuffer(
        storage=data.LazyTensorStorage(rollout),
        sampler=data.SamplerWithoutReplacement(),
        batch_size=64,
    )

    def by_hand(minibatch: TensorDictBase) -> None:
        losses = loss(minibatch)
        (losses["loss_objective"] + losses["loss_entropy"] + losses["loss_critic"]).backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

    update = FastUpdate(loss, optimizer, clip_norm=0.5) if fast else by_hand
    for index, batch in enumerate(collector):
        optimizer.param_groups[0]["lr"] = 3e-4 * (1 - index * rollout / frames)
        for _ in range(10):
            with torch.no_grad():
                buffer.extend(estimator(batch).reshape(-1))
            for minibatch in buffer:
                update(minibatch)
    collector.shutdown()
    return loss


def from_config(
    name: str, fast: bool, overrides: Sequence[str] = (), parallel: str | None = None
) -> nn.Module:
    """Train a config. If ``parallel`` names its batched environment, that gets two workers."""
    import hydra
    import torchrl.trainers.algorithms.configs  # noqa: F401  (it fills Hydra's store)

    hooks = "{_target_:torchrl_ext.FastCollectHook},{_target_:torchrl_ext.FastUpdateHook}"
    if parallel:
        overrides = [*overrides, f"{parallel}.batched_env_type=parallel"]
        overrides += [f"{parallel}.num_workers=2"]
    with hydra.initialize_config_dir(str(Path(__file__).parents[1] / "configs"), version_base=None):
        config = hydra.compose(name, [*overrides, *[f"trainer.hooks=[{hooks}]"] * fast])
    trainer = hydra.utils.instantiate(config.trainer)
    trainer.collector.reset()  # its first reset came before the trainer seeded it
    return trained(trainer, False)


def with_memory(kind: type, count: int, limit: int) -> tuple[envs.EnvBase, nn.Module]:
    make = partial(envs.GymEnv, "CartPole-v1", max_episode_steps=limit)
    memory = kind(4, 64, in_key="observation", out_key="features")
    transforms = envs.Compose(envs.InitTracker(), memory.make_tensordict_primer(), envs.RewardSum())
    return envs.SerialEnv(count, make).append_transform(transforms), memory


def recurrent_ppo(
    kind: type, fast: bool, frames: int = 8192, limit: int = 500, **settings: object
) -> nn.Module:
    env, memory = with_memory(kind, 8, limit)
    actor = ProbabilisticTensorDictSequential(
        memory,
        TensorDictModule(MLP(64, 2, num_cells=[64]), ["features"], ["logits"]),
        ProbabilisticTensorDictModule(
            ["logits"], "action", distribution_class=modules.OneHotCategorical, return_log_prob=True
        ),
    )
    head = TensorDictModule(MLP(64, 1, num_cells=[64]), ["features"], ["state_value"])
    critic, settings = TensorDictSequential(memory, head), {"sub_traj_len": 16} | settings
    return trained(ppo(env, actor, critic, total_frames=frames, **settings), fast)


def recurrent_dqn(fast: bool, frames: int = 4000, limit: int = 500) -> nn.Module:
    """Each stored row is a sequence of 50 steps."""
    env, memory = with_memory(modules.LSTMModule, 1, limit)
    env.set_seed(0)
    head = TensorDictModule(MLP(64, 2, num_cells=[64]), ["features"], ["action_value"])
    spec = env.action_spec_unbatched
    actor = TensorDictSequential(memory, head, modules.QValueModule(spec=spec))
    noise = modules.EGreedyModule(spec, eps_init=0.2, eps_end=0.2)
    loss = objectives.DQNLoss(actor, action_space=spec, delay_value=True)
    trainer = Trainer(
        collector=Collector(env, TensorDictSequential(actor, noise), frames_per_batch=50),
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 3e-4),
        total_frames=frames,
        optim_steps_per_batch=4,
        frame_skip=1,
        progress_bar=False,
    )
    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(1000), batch_size=4)
    ReplayBufferTrainer(buffer, flatten_tensordicts=False).register(trainer)
    trainer.register_op("post_optim", TargetNetUpdaterHook(objectives.SoftUpdate(loss, eps=0.95)))
    return trained(trainer, fast)


class Chase(envs.EnvBase):
    """Three agents in each of 32 environments run for the origin. One that strays ends it."""

    def __init__(self) -> None:
        super().__init__(batch_size=[32])

        def of_agents(name: str, size: int) -> data.Composite:
            group = data.Composite({name: data.Unbounded((32, 3, size))}, shape=(32, 3))
            return data.Composite(agents=group, shape=(32,))

        self.observation_spec = of_agents("observation", 2)
        self.action_spec, self.reward_spec = of_agents("action", 2), of_agents("reward", 1)
        # TorchRL's GAE needs each agent's own flags.
        team, own = (data.Binary(1, (*size, 1), dtype=torch.bool) for size in [(32,), (32, 3)])
        flags = data.Composite(done=own, terminated=own, truncated=own, shape=(32, 3))
        self.done_spec = data.Composite(done=team, terminated=team, agents=flags, shape=(32,))

    def _set_seed(self, seed: int) -> None:
        """It draws from torch's generator."""

    def _reset(self, tensordict: TensorDictBase | None) -> TensorDictBase:
        places = torch.randn(32, 3, 2).clamp(-2, 2)
        return self.full_done_spec.zero().set(("agents", "observation"), places)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        places = tensordict["agents", "observation"] + 0.1 * tensordict["agents", "action"]
        distance = places.norm(dim=-1, keepdim=True)
        lost, result = (distance > 3).any(1), self.full_done_spec.zero()
        for name in ("done", "terminated"):
            result[name], result["agents", name] = lost.clone(), lost[:, None].repeat(1, 3, 1)
        return result.update({"agents": {"observation": places, "reward": -distance}})


def multi_agent(fast: bool, frames: int = 20_480, limit: int = 25, **settings: object) -> nn.Module:
    network = partial(modules.MultiAgentMLP, 2, n_agents=3, num_cells=[64, 64])
    body = nn.Sequential(
        network(4, centralized=False, share_params=True), modules.NormalParamExtractor()
    )
    seen = ("agents", "observation")
    parameters = {"loc": ("agents", "loc"), "scale": ("agents", "scale")}
    actor = ProbabilisticActor(
        TensorDictModule(body, [seen], list(parameters.values())),
        parameters,
        [("agents", "action")],
        distribution_class=modules.IndependentNormal,
        return_log_prob=True,
    )
    values = network(1, centralized=True, share_params=False)
    env, critic = Chase().append_transform(envs.StepCounter(limit)), ValueOperator(values, [seen])
    settings["loss_kwargs"] = {"normalize_advantage_exclude_dims": (-2,)}
    trainer = ppo(env, actor, critic, total_frames=frames, enable_logging=False, **settings)
    if fast:
        EpochValueHook().register(trainer)
    return trained(trainer, fast)


PROGRAMS: dict[str, Program] = {
    "PPO on CartPole": cartpole,
    "the same, in-loss": partial(cartpole, in_loss=True),
    "PPO on Hopper": hopper,
    "Hydra PPO": partial(from_config, "ppo"),
    "Hydra DQN": partial(from_config, "dqn"),
    "Hydra DDPG": partial(from_config, "ddpg"),
    "Hydra TD3": partial(from_config, "td3"),
    "Hydra SAC": partial(from_config, "sac"),
    "Hydra PPO, ParallelEnv": partial(from_config, "ppo", parallel="env"),
    "Hydra TD3, ParallelEnv": partial(from_config, "td3", parallel="env.base_env"),
    "LSTM PPO": partial(recurrent_ppo, modules.LSTMModule),
    "GRU PPO": partial(recurrent_ppo, modules.GRUModule),
    "recurrent DQN": recurrent_dqn,
    "multi-agent PPO": multi_agent,
    "a hand-written PPO loop": own_loop,
}
