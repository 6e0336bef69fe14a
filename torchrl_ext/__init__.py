"""Drop-in hooks for TorchRL's ``Trainer``. Only the names listed here are public."""

from torchrl_ext.collect.collector import VectorCollector
from torchrl_ext.collect.hook import FastCollectHook
from torchrl_ext.episodes.hook import EpisodeStatsHook
from torchrl_ext.explain.report import explain
from torchrl_ext.loop_check.check_loss import check_loss
from torchrl_ext.loop_check.hook import LoopCheckHook
from torchrl_ext.ratio.log_probs import check_log_probs
from torchrl_ext.ratio.ratio_check import LogProbCheckHook
from torchrl_ext.ratio.target_kl import TargetKLHook
from torchrl_ext.resume.hook import ResumeHook
from torchrl_ext.sampling.sampler import TrajectorySampler
from torchrl_ext.throttle.hooks import TargetSyncHook, ThrottledOptimizerHook
from torchrl_ext.throttle.schedule import UpdateSchedule
from torchrl_ext.update.hook import FastUpdateHook
from torchrl_ext.update.update import FastUpdate
from torchrl_ext.value.fast_gae import FastGAE
from torchrl_ext.value.hooks import EpochValueHook, InLossValueHook, RolloutValueHook

__version__ = "0.2.0"

__all__ = [
    "EpisodeStatsHook",
    "EpochValueHook",
    "FastCollectHook",
    "FastGAE",
    "FastUpdate",
    "FastUpdateHook",
    "InLossValueHook",
    "LogProbCheckHook",
    "LoopCheckHook",
    "ResumeHook",
    "RolloutValueHook",
    "TargetKLHook",
    "TargetSyncHook",
    "ThrottledOptimizerHook",
    "TrajectorySampler",
    "UpdateSchedule",
    "VectorCollector",
    "check_log_probs",
    "check_loss",
    "explain",
]
