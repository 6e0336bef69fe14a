"""A run's folder: its lock, its saves, and what a kill leaves there.

The saves are those of TorchRL's ``CheckpointRotation``: ``checkpoint-<frames, in 12 digits>``, as
a directory or as an archive.
"""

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
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
        yield


def saves_in(directory: Path) -> list[Path]:
    """Return the saves, newest first. Unlike a ``CheckpointRotation``, it lists unreadable ones."""
    return sorted(directory.glob(f"checkpoint-{'[0-9]' * 12}*"), reverse=True)


def latest_whole_save(directory: Path) -> Path | None:
    """Return the save to go on from, and set aside any later ones, which are damaged.

    Returns None if there is no save. If all are damaged, it raises and changes nothing.
    """
    damaged: dict[Path, str] = {}
    for save in saves_in(directory):
        file = _damaged_file_of(save)
        if file is None:
            _set_aside(damaged, save)
            return save
        damaged[save] = file
    if damaged:
        raise Refusal(
            f"every save in {directory} is damaged",
            fix="Restore one from a backup, or start a new run in another folder.",
        )
    return None


def _set_aside(damaged: dict[Path, str], whole_save: Path) -> None:
    """Rename damaged saves, which the rotation would count among those that it keeps."""
    for save, file in damaged.items():
        aside = save.rename(save.with_name(f"damaged-{save.stat().st_mtime_ns}-{save.name}"))
        warn(
            f"{save} is damaged: {file} is missing, or is not as it was saved. It is now "
            f"{aside.name}, and the run goes on from {whole_save.name}."
        )


def _damaged_file_of(save: Path) -> str | None:
    if not Checkpoint.is_checkpoint(save):
        return "manifest.json"
    if save.is_file():
        with zipfile.ZipFile(save) as archive:
            return archive.testzip()
    has_checksums = FIRST_COMPONENT in Checkpoint.manifest(save)["components"]
    return damaged_file(save) if has_checksums else None
