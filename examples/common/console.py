"""What an example prints while it trains: its progress, and none of TorchRL's routine notices."""

import sys
import time
import warnings
from statistics import fmean

import torchrl
from torchrl.trainers import Trainer

from torchrl_ext import EpisodeStatsHook

PROGRESS_LINES = 10
RECENT_EPISODES = 100
# TorchRL gives these for sound programs, and a user can do nothing about them.
ROUTINE_WARNINGS = (
    r"\w+Trainer is an experimental",
    r"The '\w+' hook stage",
    "init_random_frames",
    ".*precision lowered by casting",
    "Support of VecNormV2",
    "async distributed data collection",
)


def hide_routine_warnings() -> None:
    """Hide those, and TorchRL's informational log lines, for the rest of the process."""
    for message in ROUTINE_WARNINGS:
        warnings.filterwarnings("ignore", message)
    torchrl.logger.setLevel("WARNING")


def is_due(trainer: Trainer, every: float) -> bool:
    """Whether the rollout that has just ended passed a multiple of ``every`` transitions."""
    before = trainer.collected_frames - trainer.collector.requested_frames_per_batch
    return trainer.collected_frames // every > before // every


def print_progress(trainer: Trainer, stats: EpisodeStatsHook | None) -> None:
    """Print a line for each tenth of the run, if the trainer shows no progress bar."""
    began = time.monotonic()

    def print_line() -> None:
        if not is_due(trainer, trainer.total_frames // PROGRESS_LINES or 1):
            return
        line = f"{trainer.collected_frames:,} of {trainer.total_frames:,} transitions"
        line += f", {time.monotonic() - began:.0f} s"
        if stats is not None and stats.returns:
            line += f", mean return {fmean(stats.returns[-RECENT_EPISODES:]):.1f}"
        print(line, file=sys.stderr)

    if not trainer.progress_bar:
        trainer.register_op("post_steps", print_line)
