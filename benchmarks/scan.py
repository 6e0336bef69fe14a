"""The GAE recursion alone, against TorchRL, Stable-Baselines3 and Tianshou.

Each peer gets the data in its own layout, prepared outside the timing, and must give our numbers.
Episodes only terminate, because Stable-Baselines3 handles truncation outside its recursion.
"""

from collections.abc import Callable

import numpy as np
import torch
from gymnasium.spaces import Discrete
from harness import (
    GAMMA,
    LMBDA,
    SHAPES,
    make_rollout,
    median_seconds,
    print_header,
    print_row,
    start,
)
from stable_baselines3.common.buffers import RolloutBuffer
from tianshou.algorithm.algorithm_base import _gae as tianshou_gae
from torchrl.objectives.value.functional import (
    generalized_advantage_estimate,
    vec_generalized_advantage_estimate,
)

from torchrl_ext.value.scan import gae_scan


def contenders(envs: int, steps: int) -> dict[str, Callable[[], object]]:
    """Each one computes advantages and value targets, and returns the advantages."""
    after = make_rollout(envs, steps, truncations=False)["next"]
    reward, done, terminated = after["reward"], after["done"], after["terminated"]
    path = torch.randn(envs, steps + 1, 1)
    value, next_value = path[:, :-1].clone(), path[:, 1:].clone()
    for_torchrl = GAMMA, LMBDA, value, next_value, reward, done, terminated

    buffer = RolloutBuffer(steps, Discrete(1), Discrete(1), "cpu", LMBDA, GAMMA, envs)
    buffer.rewards[:], buffer.values[:] = reward[..., 0].T.numpy(), value[..., 0].T.numpy()
    buffer.episode_starts[1:] = done[:, :-1, 0].T.numpy()
    last_value, last_done = next_value[:, -1].clone(), done[:, -1, 0].numpy()

    def sb3() -> np.ndarray:
        buffer.compute_returns_and_advantage(last_value, last_done)
        return buffer.advantages.T

    ends = done.clone()
    ends[:, -1] = True
    flat = [x.flatten().numpy() for x in (value, next_value * ~terminated, reward, ends)]

    def tianshou() -> np.ndarray:
        advantage = tianshou_gae(*flat, GAMMA, LMBDA)
        return (advantage, advantage + flat[0])[0]

    return {
        "ours": lambda: gae_scan(
            reward, value, next_value, done, terminated, gamma=GAMMA, lmbda=LMBDA, time_dim=1
        )[0],
        "loop": lambda: generalized_advantage_estimate(*for_torchrl)[0],
        "vectorised": lambda: vec_generalized_advantage_estimate(*for_torchrl)[0],
        "sb3": sb3,
        "tianshou": tianshou,
    }


def main() -> None:
    rounds = start(__doc__, ["torch", "torchrl", "numba", "stable-baselines3", "tianshou"])
    print("How many times faster our scan is than each peer:\n")
    print_header(
        "envs, steps", "ours", "TorchRL (its faster path)", "Stable-Baselines3", "Tianshou"
    )
    for shape in SHAPES:
        runs = contenders(*shape)
        results = [np.asarray(run()).reshape(shape) for run in runs.values()]
        for result in results[1:]:
            np.testing.assert_allclose(result, results[0], atol=1e-3)
        seconds = median_seconds(runs, rounds)
        path = min("loop", "vectorised", key=seconds.__getitem__)
        ratio = {name: f"{time / seconds['ours']:.1f}x" for name, time in seconds.items()}
        ours = f"{seconds['ours'] * 1e6:.0f} µs"
        print_row(
            str(list(shape)), ours, f"{ratio[path]} ({path})", ratio["sb3"], ratio["tianshou"]
        )


if __name__ == "__main__":
    main()
