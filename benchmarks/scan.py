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
from tianshou.algorithm.algorithm_base import Algorithm
from tianshou.data import Batch, VectorReplayBuffer
from torchrl.objectives.value.functional import (
    generalized_advantage_estimate,
    vec_generalized_advantage_estimate,
)

from torchrl_ext.value.scan import gae_scan


def contenders(envs: int, steps: int) -> dict[str, Callable[[], object]]:
    """Each library's own entry point, from a critic's output to advantages and value targets."""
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

    replay = VectorReplayBuffer(envs * steps, envs)
    zeros, ended = np.zeros(envs), terminated[..., 0].numpy()
    for t in range(steps):
        step = {"rew": reward[:, t, 0].numpy(), "terminated": ended[:, t], "truncated": zeros > 0}
        replay.add(Batch(obs=zeros, act=zeros, **step))
    batch, indices = replay.sample(0)

    def tianshou() -> np.ndarray:
        return Algorithm.compute_episodic_return(
            batch, replay, indices, next_value, value, GAMMA, LMBDA
        )[1]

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
    rounds = start(__doc__, ["torch", "torchrl", "stable-baselines3", "tianshou"])
    print("How many times faster our scan is than each peer:\n")
    peers = "TorchRL, its faster path", "Stable-Baselines3", "Tianshou"
    print_header("envs, steps", "our scan", *peers)
    for shape in SHAPES:
        runs = contenders(*shape)
        results = [np.asarray(run()).reshape(shape) for run in runs.values()]
        for result in results[1:]:
            np.testing.assert_allclose(result, results[0], atol=1e-3)
        seconds = median_seconds(runs, rounds)
        rivals = min(seconds["loop"], seconds["vectorised"]), seconds["sb3"], seconds["tianshou"]
        ratios = [rival / seconds["ours"] for rival in rivals]
        ours = f"{seconds['ours'] * 1e6:.0f} µs"
        print_row(str(list(shape)), ours, *[f"{ratio:.1f}x" for ratio in ratios])


if __name__ == "__main__":
    main()
