"""Drop-in hooks for TorchRL's ``Trainer``. Only the names listed here are public."""

from torchrl_ext.value.fast_gae import FastGAE
from torchrl_ext.value.hooks import EpochValueHook, RolloutValueHook

__all__ = ["EpochValueHook", "FastGAE", "RolloutValueHook"]
