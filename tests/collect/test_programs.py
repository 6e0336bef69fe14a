"""The benchmark's programs learn the same with the fast path as without, and are traced."""

import pytest
import torch
from torchrl.collectors import Collector

from benchmarks.contenders.users import PROGRAMS
from torchrl_ext.trace.tape import Tape

pytestmark = [pytest.mark.filterwarnings("error:.*runs eagerly"), pytest.mark.slow]

PPO = {"frames": 192, "limit": 14, "frames_per_batch": 64, "minibatch_size": 32, "num_epochs": 2}
SHORT = ["frames=96", "collector.frames_per_batch=32", "buffer.batch_size=16", "count.max_steps=11"]
OFF = {"overrides": [*SHORT, "collector.init_random_frames=32", "trainer.optim_steps_per_batch=6"]}
SIZES = {
    "PPO on CartPole": PPO,
    "the same, in-loss": PPO | {"num_epochs": 8},
    "PPO on Hopper": PPO | {"limit": 22},
    "Hydra PPO": {"overrides": [*SHORT, "noops.noops=4"]},
    **{f"Hydra {name}": OFF for name in ("DQN", "DDPG", "SAC")},
    "Hydra TD3": {"overrides": [*OFF["overrides"], "env.base_env.num_workers=2"]},
    "Hydra PPO, ParallelEnv": {"overrides": [*SHORT, "noops.noops=4"]},
    "Hydra TD3, ParallelEnv": OFF,
    **{f"{kind} PPO": PPO | {"frames": 384, "sub_traj_len": 4} for kind in ("LSTM", "GRU")},
    "recurrent DQN": {"frames": 150, "limit": 10},
    "multi-agent PPO": PPO | {"frames": 1536, "frames_per_batch": 512, "minibatch_size": 256},
    "a hand-written PPO loop": {"frames": 128, "limit": 22, "rollout": 64},
}
SIZES["Hydra SAC"] = {"overrides": [*OFF["overrides"], "env.num_workers=2"]}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_seed_gives_the_same_rollouts_and_weights(name, monkeypatch):
    replays, replay, rollouts, runs = [], Tape.replay, [], []
    monkeypatch.setattr(Tape, "replay", lambda *args: replays.append(args[0]) or replay(*args))
    keep = lambda _, rollout: rollouts.append(rollout.clone())  # noqa: E731
    monkeypatch.setattr(Collector, "post_collect_hook", keep)
    for fast in (False, True):
        torch.manual_seed(0)
        loss = PROGRAMS[name](fast, **SIZES[name])
        runs.append((torch.cat(rollouts, -1).to_dict(), list(loss.parameters()), torch.rand(1)))
        rollouts.clear()
    torch.testing.assert_close(runs[1], runs[0], atol=2e-4, rtol=1e-4)
    ends = runs[0][0]["next"]
    assert (ends["truncated"] & ~ends["terminated"]).any()
    on_pendulum = name.startswith("Hydra") and "DQN" not in name  # which never terminates
    assert on_pendulum or ends["terminated"].any()
    trains = [any(name[0] == "gradient" for name in tape.outputs) for tape in replays]
    assert any(trains) and not all(trains)
