"""Keep the memory of a trainer's logs bounded.

TorchRL's fault: the trainer appends every logged value to a list that it never shortens. An
off-policy run with rollouts of a few transitions logs millions of them.
"""

from torchrl.trainers import Trainer

from torchrl_ext.host.trainers import trim_log_history

FIX = "The trainer keeps only its latest logged values in memory."

KEPT_VALUES = 1000  # of each log; far more than early stopping or a progress bar looks back


def limit_log_history(trainer: Trainer, rollouts: int) -> None:
    """Drop the older values now and then. Call it after each rollout, with their number so far."""
    if rollouts % KEPT_VALUES == 0:
        trim_log_history(trainer, KEPT_VALUES)
