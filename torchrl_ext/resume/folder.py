"""A run's folder: its lock, its saves, and what a kill leaves there."""

import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from torchrl.checkpoint import Checkpoint

from torchrl_ext.common.findings import Refusal, warn
from torchrl_ext.fixes.checkpoint_guard import FIRST_COMPONENT, damaged_file


@contextmanager
def exclusive(directory: Path) -> Iterator[None]:
    """Keep other runs out of ``directory``. The lock goes with its process, also in a kill."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout:
        raise Refusal(
            f"{directory} belongs to a run that is still training",
            fix="Stop that run first, or give this one another folder.",
        ) from None
    except OSError as error:
        raise Refusal(
            f"no run can be saved in {directory}: {error.strerror}",
            fix="Name a folder that can be written to.",
        ) from error
    with lock:
        # TorchRL writes a save, and deletes an old one, under a hidden name.
        for leftover in directory.glob(".checkpoint-*"):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        yield


def saves_in(directory: Path) -> list[Path]:
    """The newest first. Unlike a ``CheckpointRotation``, this lists those that cannot be read."""
    return sorted(directory.glob(f"checkpoint-{'[0-9]' * 12}*"), reverse=True)


def latest_whole_save(directory: Path) -> Path | None:
    """Return the save to go on from, and set aside any later ones, which are damaged."""
    damaged: dict[Path, str] = {}
    for save in saves_in(directory):
        if file := _damage(save):
            damaged[save] = file
            continue
        for path, file in damaged.items():
            # The rotation would count it among those that it keeps.
            aside = path.with_name(f"damaged-{path.stat().st_mtime_ns}-{path.name}")
            warn(
                f"{path} is damaged: {file} is missing, or is not as it was saved. It is now "
                f"{path.rename(aside).name}, and the run goes on from {save.name}."
            )
        return save
    if damaged:
        raise Refusal(
            f"every save in {directory} is damaged",
            fix="Restore one from a backup, or start a new run in another folder.",
        )
    return None


def _damage(save: Path) -> str | None:
    if not Checkpoint.is_checkpoint(save):
        return "manifest.json"
    if save.is_file():
        with zipfile.ZipFile(save) as archive:
            return archive.testzip()
    has_checksums = FIRST_COMPONENT in Checkpoint.manifest(save)["components"]
    return damaged_file(save) if has_checksums else None
