"""The share of a PPO run that the ratio check and the target KL take."""

import logging
import statistics
import time
import warnings
from functools import partial
from typing import Any

import torch
from harness import print_header, print_row, start
from tensordict.nn import TensorDictModule
from torchrl.envs import GymEnv, SerialEnv
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.trainers.algorithms import PPOTrainer

from torchrl_ext import LogProbCheckHook, RolloutValueHook, TargetKLHook, _host

ROLLOUTS = 8


def make_trainer() -> PPOTrainer:
    actor = ProbabilisticActor(
        TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    trainer = PPOTrainer.from_env(
        SerialEnv(8, partial(GymEnv, "CartPole-v1", categorical_action_encoding=True)),
        actor=actor,
        critic=ValueOperator(MLP(4, 1, num_cells=[64, 64])),
        total_frames=ROLLOUTS * 1024,
        progress_bar=False,
        enable_logging=False,
    )
    RolloutValueHook().register(trainer)
    return trainer


def share(hook: Any) -> tuple[float, float]:
    """Return the milliseconds per rollout in a hook's ops, and their share of the run."""
    trainer, own = make_trainer(), 0.0
    hook.register(trainer)

    def timed(function: Any, *args: Any) -> Any:
        nonlocal own
        began = time.perf_counter()
        try:
            return function(*args)
        finally:
            own += time.perf_counter() - began

    def time_its_ops() -> None:
        for op in _host.ops(trainer, *_host.STAGES):
            if getattr(op.function, "__self__", None) is hook:
                _host.replace_op(trainer, op, partial(timed, op.function))

    trainer.register_op("setup", time_its_ops)
    began = time.perf_counter()
    trainer.train()
    return 1000 * own / ROLLOUTS, own / (time.perf_counter() - began)


def main() -> None:
    rounds = start(__doc__, ["torch", "torchrl"], threads=1, rounds=5)
    torch.set_grad_enabled(True)
    warnings.simplefilter("ignore")
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    print_header("hook", "per rollout", "share of the run")
    for make in (LogProbCheckHook, partial(TargetKLHook, 1e6)):
        turns = [share(make()) for _ in range(rounds)]
        time_, part = map(statistics.median, zip(*turns, strict=True))
        print_row(f"`{type(make()).__name__}`", f"{time_:.1f} ms", f"{part:.1%}")


if __name__ == "__main__":
    main()
