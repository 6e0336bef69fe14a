"""Train from a Hydra config in configs/: ``with_hydra.py --config-name dqn trainer.seed=1``."""

import sys

import hydra
import numpy as np
import torch
import torchrl.trainers.algorithms.configs  # noqa: F401  (it registers "trainer: ppo" and the like)
from common.console import hide_routine_warnings
from common.hydra_runs import choose_checkpoints, read_schedule, separate_outputs, spell_for_hydra
from omegaconf import DictConfig

from torchrl_ext import EpisodeStatsHook, explain


@hydra.main(config_path="configs", config_name="ppo", version_base="1.3")
def main(config: DictConfig) -> None:
    hide_routine_warnings()
    torch.set_num_threads(1)  # networks this small lose more to threads than they gain
    read_schedule(config)
    if config.trainer.seed is not None:
        torch.manual_seed(config.trainer.seed)  # the trainer seeds only after the networks are made
    config.trainer.progress_bar &= sys.stderr.isatty()
    save = choose_checkpoints(config)
    hooks = [hydra.utils.instantiate(hook) for hook in config.trainer.hooks or []]
    stats = next((hook for hook in hooks if isinstance(hook, EpisodeStatsHook)), None)
    with separate_outputs(config.trainer, save):
        trainer = hydra.utils.instantiate(config.trainer, hooks=hooks)
        trainer.collector.reset()  # its first episode began before the environment was seeded
        print(explain(trainer), flush=True)
        trainer.train()

    if stats is not None and len(stats.returns) >= 10:
        means_of_ten = np.convolve(stats.returns, np.full(10, 0.1), "valid")
        print(f"\nMean return of the last ten training episodes: {means_of_ten[-1]:.1f}")
        print(f"Of the best ten in a row: {means_of_ten.max():.1f}")


if __name__ == "__main__":
    sys.argv[1:] = spell_for_hydra(sys.argv[1:])
    main()
