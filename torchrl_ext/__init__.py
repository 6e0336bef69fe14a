"""Drop-in hooks for TorchRL's ``Trainer``. Only the names listed here are public."""

from torchrl_ext.sampling.sampler import TrajectorySampler
from torchrl_ext.throttle.hooks import TargetSyncHook, ThrottledOptimizerHook
from torchrl_ext.throttle.schedule import UpdateSchedule
from torchrl_ext.value.fast_gae import FastGAE
from torchrl_ext.value.hooks import EpochValueHook, InLossValueHook, RolloutValueHook

__all__ = [
    "EpochValueHook",
    "FastGAE",
    "InLossValueHook",
    "RolloutValueHook",
    "TargetSyncHook",
    "ThrottledOptimizerHook",
    "TrajectorySampler",
    "UpdateSchedule",
]
