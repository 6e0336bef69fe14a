"""Stable-Baselines3 on an example's task: ``learning_baselines.py <example> <its flags>``.

It has the example's environments, settings and evaluation, and prints and logs what that does.
"""

import copy
import importlib
import math
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDictBase
from torch.utils.tensorboard import SummaryWriter

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))


def ppo(example: Any, args: Namespace) -> PPO:
    def make() -> gym.Env:
        env = Monitor(example.make_env(args, training=True))
        if isinstance(env.action_space, gym.spaces.Box):  # it refuses ClipAction's endless range
            env.action_space = env.unwrapped.action_space
        return gym.wrappers.TransformReward(env, lambda reward: reward * settings["reward_scale"])

    settings = args.settings
    return PPO(
        "MlpPolicy",
        DummyVecEnv([make] * example.NUM_ENVS),
        learning_rate=lambda left: left * settings["learning_rate"],
        n_steps=example.FRAMES_PER_BATCH // example.NUM_ENVS,
        batch_size=example.MINIBATCH_SIZE,
        n_epochs=example.EPOCHS,
        gamma=settings["gamma"],
        gae_lambda=settings["lmbda"],
        max_grad_norm=1.0,
        seed=args.seed * example.SEEDS_PER_RUN,
    )


def off_policy(cls: type, example: Any, args: Namespace, **settings: Any) -> Any:
    return cls(
        "MlpPolicy",
        Monitor(example.make_gym(args.env)),
        learning_starts=args.learning_starts,
        train_freq=args.train_freq,
        gradient_steps=args.gradient_steps,
        policy_kwargs={"net_arch": [256, 256]},
        seed=args.seed * example.SEEDS_PER_RUN,
        **settings,
    )


def dqn(example: Any, args: Namespace) -> DQN:
    settings = example.SETTINGS | example.TASK_SETTINGS.get(args.env, {})
    return off_policy(
        DQN,
        example,
        args,
        learning_rate=settings["learning_rate"],
        batch_size=settings["batch_size"],
        buffer_size=settings["buffer_size"],
        target_update_interval=args.target_sync_every,
        exploration_fraction=settings["annealing"] / args.total_frames,
        exploration_final_eps=settings["final_epsilon"],
    )


def sac(example: Any, args: Namespace) -> SAC:
    settings = {"learning_rate": example.LEARNING_RATE, "batch_size": example.BATCH_SIZE}
    return off_policy(
        SAC, example, args, buffer_size=example.BUFFER_SIZE, tau=example.TAU, **settings
    )


def main() -> None:
    name = sys.argv.pop(1)
    example = importlib.import_module(name)
    args = example.parse_args()
    torch.set_num_threads(1)
    model, writer = globals()[name](example, args), SummaryWriter(args.run_dir)
    best = {"score": -math.inf}

    def act(data: TensorDictBase) -> TensorDictBase:
        action, _ = model.predict(data["observation"].numpy(), deterministic=True)
        return data.set("action", torch.as_tensor(action))

    def validate() -> None:
        score = evaluate(example.VALIDATION_SEED, example.VALIDATION_EPISODES).mean()
        if score >= best["score"]:
            best.update(score=score, weights=copy.deepcopy(model.policy.state_dict()))

    def on_step(step: dict[str, Any], _: Any) -> bool:
        for info in step["infos"]:
            if "episode" in info:
                writer.add_scalar("mean_return", info["episode"]["r"], model.num_timesteps)
        if name == "dqn" and model.num_timesteps % example.VALIDATION_INTERVAL == 0:
            validate()
        return True

    def report(*arguments: int) -> None:
        returns = evaluate(*arguments)
        print(f"Evaluation return: {returns.mean():.1f} ± {returns.std():.1f}")

    evaluate = partial(example.evaluate, act, args)
    model.learn(args.total_frames, on_step)
    writer.close()
    if name == "dqn":
        report(example.EVALUATION_SEED, example.EVALUATION_EPISODES)
        validate()
        model.policy.load_state_dict(best["weights"])
        report(example.EVALUATION_SEED, example.EVALUATION_EPISODES)
    else:
        report()


if __name__ == "__main__":
    main()
