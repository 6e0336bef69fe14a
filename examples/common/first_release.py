"""Resume a run folder of release 0.1, which has one ``checkpoint`` in place of ``checkpoints``."""

from pathlib import Path

from torchrl.checkpoint import Checkpoint
from torchrl.trainers import Trainer

from common.evaluation import Best
from common.folders import FIRST_RELEASE, has_saves
from torchrl_ext import EpisodeStatsHook


def saved_module(run_dir: Path, name: str, default: dict | None = None) -> dict | None:
    """Return the state of the trainer's module ``name`` in such a folder, or else ``default``."""
    checkpoint = run_dir / FIRST_RELEASE
    if not checkpoint.exists():
        return default
    component = f"trainer_module.{name}"
    return Checkpoint.read_component(checkpoint, component, map_location="cpu", default=default)


def register_and_load(
    trainer: Trainer, stats: EpisodeStatsHook, best: Best, run_dir: Path
) -> dict[str, list]:
    """Register ``stats``, and load such a checkpoint unless ``ResumeHook`` has saved a later one.

    Returns:
        The ``frames`` and ``returns`` of the episodes that the oldest checkpoints hold in place of
        the state of ``stats``. For any other run, both lists are empty.
    """
    # Those checkpoints also hold the best network. Loading them fails if stats is registered.
    old_best = saved_module(run_dir, "best_network")
    if old_best is None:
        stats.register(trainer)
    if (run_dir / FIRST_RELEASE).exists() and not has_saves(run_dir):
        if old_best and old_best["weights"] is not None:
            best.policy.load_state_dict(old_best["weights"])
            best.validate(old_best["frames"])
        trainer.load_from_file(run_dir / FIRST_RELEASE)
        print(f"Resuming after {trainer.collected_frames:,} transitions")
    if old_best is not None:
        stats.register(trainer)
    return saved_module(run_dir, "curve", {"frames": [], "returns": []})
