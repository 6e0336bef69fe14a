"""Show a person the recent episodes: on the trainer's progress bar, or else in plain lines."""

import sys
import time
from collections.abc import Sequence
from statistics import fmean

from torchrl.trainers import Trainer

from torchrl_ext.host.trainers import bar_values

RECENT = 100
"""The episodes in a mean, as in Stable-Baselines3."""

# What TorchRL's trainers put on the bar unasked. These statistics of single steps fill a line, and
# say less than the return does.
_STEP_STATISTICS = (
    "done_percentage",
    "r_training",
    "r_training_std",
    "rewards/mean",
    "rewards/std",
    "terminals/done_rate",
)


def show_on_bar(trainer: Trainer, returns: Sequence[float], lengths: Sequence[int]) -> None:
    """Put the recent episodes' mean return and length on the bar, in place of step statistics."""
    shown = bar_values(trainer)
    for name in _STEP_STATISTICS:
        shown.pop(name, None)
    if returns:
        shown["return"] = fmean(returns[-RECENT:])
        shown["length"] = round(fmean(lengths[-RECENT:]))


class PlainLines:
    """Prints the same to standard error, where the bar would be, at most every ``seconds``."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._next_time = time.monotonic() + seconds
        self._episodes_shown = 0

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_time

    def show(self, trainer: Trainer, returns: Sequence[float], lengths: Sequence[int]) -> None:
        """Print a line, if an episode has ended since the last one."""
        if len(returns) == self._episodes_shown:
            return
        self._next_time = time.monotonic() + self._seconds
        self._episodes_shown = len(returns)
        print(
            f"{trainer.collected_frames:,} of {trainer.total_frames:,} frames, "
            f"{len(returns):,} episodes: return {fmean(returns[-RECENT:]):,.2f}, "
            f"length {fmean(lengths[-RECENT:]):,.0f}",
            file=sys.stderr,
        )
