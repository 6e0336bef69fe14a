"""Keep TorchRL's routine notices out of an example's output."""

import warnings

import torchrl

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
