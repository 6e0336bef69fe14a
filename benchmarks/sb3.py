"""Train Stable-Baselines3 in place of an example, with its flags: ``sb3.py ppo --env Acrobot-v1``.

It has the example's environments, settings and evaluation, and writes the same result. So it can be
a baseline: ``examples/compare.py ppo --baseline "benchmarks/sb3.py ppo"``.
"""

import copy
import importlib
import math
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from types import ModuleType

import gymnasium as gym
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict.nn import TensorDictModule

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from common import evaluation
from common.environments import SEEDS_PER_RUN, batched
from common.flags import fail
from common.results import Clock, write_result

# The flags that have no counterpart here. They are set to what Stable-Baselines3 does, and
# compare.py then shows where that differs from the example's runs.
FIXED_FLAGS = {
    "ppo": "--advantages rollout --minibatches shuffled --normalize minibatch",
    "dqn": "--num-envs 1 --target-sync-unit transitions",
    "sac": "--num-envs 1",
}


def make_ppo(example: ModuleType, args: Namespace) -> PPO:
    def make_env() -> gym.Env:
        env = example.make_env(args, training=True)
        if isinstance(env.action_space, gym.spaces.Box):  # it refuses ClipAction's endless range
            env.action_space = env.unwrapped.action_space
        return Monitor(env)

    rollouts = math.ceil(args.total_frames / example.FRAMES_PER_BATCH)
    return PPO(
        "MlpPolicy",
        DummyVecEnv([make_env] * example.NUM_ENVS),
        learning_rate=lambda remaining: (remaining + 1 / rollouts) * args.lr,
        n_steps=example.FRAMES_PER_BATCH // example.NUM_ENVS,
        batch_size=example.MINIBATCH_SIZE,
        n_epochs=example.EPOCHS,
        gae_lambda=args.settings["lmbda"],
        max_grad_norm=1.0,
        target_kl=args.target_kl,
        **shared_settings(args),
    )


def make_dqn(example: ModuleType, args: Namespace) -> DQN:
    return DQN(
        "MlpPolicy",
        Monitor(example.make_env(args)),
        batch_size=args.settings["batch"],
        buffer_size=args.settings["buffer"],
        target_update_interval=args.target_sync_every,
        exploration_fraction=args.settings["annealing"] / args.total_frames,
        exploration_final_eps=args.settings["epsilon"],
        **off_policy_settings(example, args),
    )


def make_sac(example: ModuleType, args: Namespace) -> SAC:
    return SAC(
        "MlpPolicy",
        Monitor(example.make_env(args)),
        batch_size=example.BATCH_SIZE,
        buffer_size=example.BUFFER_SIZE,
        tau=example.TAU,
        **off_policy_settings(example, args),
    )


def shared_settings(args: Namespace) -> dict[str, object]:
    return {"gamma": args.gamma, "seed": args.seed * SEEDS_PER_RUN, "device": args.device}


def off_policy_settings(example: ModuleType, args: Namespace) -> dict[str, object]:
    return shared_settings(args) | {
        "learning_rate": args.lr,
        "learning_starts": args.learning_starts,
        "train_freq": args.train_freq,
        "gradient_steps": args.gradient_steps,
        "policy_kwargs": {"net_arch": example.CELLS},
    }


class Recorder:
    """Keeps the training episodes, the time and the best network of ``model``, as examples do."""

    def __init__(self, model: BaseAlgorithm, example: ModuleType, args: Namespace) -> None:
        self.model, self.example, self.args = model, example, args
        rollout = model.n_steps * model.n_envs if isinstance(model, PPO) else args.train_freq
        self.clock = Clock(args.run_dir, math.ceil(args.total_frames / rollout) * rollout)
        self.episode_ends: list[int] = []
        self.returns: list[float] = []
        self.best_return, self.best_parameters, self.best_statistics = -math.inf, None, None

    def on_step(self, step: dict[str, list], _globals: object) -> bool:
        transitions = self.model.num_timesteps
        for info in step["infos"]:
            if "episode" in info:
                self.episode_ends.append(transitions)
                reward_scale = self.args.settings.get("reward_scale", 1)
                self.returns.append(info["episode"]["r"] / reward_scale)
        self.clock.tick(transitions)
        if transitions % self.args.validate_every == 0:
            with self.clock.paused():
                self.validate()
        return True

    def play(self, episodes: int, seed: int) -> float:
        def act(observation: torch.Tensor) -> torch.Tensor:
            return torch.as_tensor(self.model.predict(observation.numpy(), deterministic=True)[0])

        envs = batched(partial(self.example.make_env, self.args), episodes)
        policy = TensorDictModule(act, ["observation"], ["action"])
        return (
            evaluation.evaluate(policy, envs, self.args.seed * SEEDS_PER_RUN + seed).mean().item()
        )

    def evaluate(self) -> float:
        return self.play(evaluation.EVALUATION_EPISODES, evaluation.EVALUATION_SEED)

    def validate(self) -> None:
        score = self.play(evaluation.VALIDATION_EPISODES, evaluation.VALIDATION_SEED)
        if score >= self.best_return:
            self.best_return = score
            self.best_parameters = copy.deepcopy(self.model.policy.state_dict())
            self.best_statistics = copy.deepcopy(getattr(self.args, "statistics", None))

    def load_best(self) -> None:
        self.model.policy.load_state_dict(self.best_parameters)
        self.args.statistics = self.best_statistics


def main() -> None:
    builders = {"ppo": make_ppo, "dqn": make_dqn, "sac": make_sac}
    name = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if name not in builders:
        fail("name ppo, dqn or sac first, and then that example's flags")
    sys.argv += FIXED_FLAGS[name].split()
    example = importlib.import_module(name)
    args = example.parse_args()
    if args.resume or args.evaluate:
        fail("it saves no checkpoints, so it takes no --resume or --evaluate")

    model = builders[name](example, args)
    recorder = Recorder(model, example, args)
    model.learn(recorder.clock.total, recorder.on_step)
    recorder.clock.tick(model.num_timesteps)  # the last updates come after the last step
    last_return = recorder.evaluate()
    recorder.validate()
    recorder.load_best()
    best_return = recorder.evaluate()
    print(f"The last network's return: {last_return:.1f}\nEvaluation return: {best_return:.1f}")
    episodes = recorder.episode_ends, recorder.returns
    write_result(args, recorder.clock, *episodes, last_return=last_return, best_return=best_return)


if __name__ == "__main__":
    main()
