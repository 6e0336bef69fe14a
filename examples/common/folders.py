"""Give each run a folder of its own, and find the one that --resume or --evaluate means."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from common.flags import Args, as_flag, fail

RECORD = "flags.json"
SAVES = "checkpoints"
FIRST_RELEASE = "checkpoint"  # the one save that a folder of the first release has
NOT_RECORDED = ("log_dir", "resume", "evaluate", "dry_run")
MAY_CHANGE = ("total_frames", "device")  # every other flag is fixed for the life of a run


def numbered_folders(first: Path) -> dict[int, Path]:
    """Those of ``first``, ``first_run2``, ``first_run3`` and so on that exist, by their number."""
    pattern = re.compile(rf"{re.escape(first.name)}(?:_run(\d+))?")
    matches = {folder: pattern.fullmatch(folder.name) for folder in first.parent.glob("*")}
    return {int(match[1] or 1): folder for folder, match in matches.items() if match}


def new_folder(first: Path) -> Path:
    """Make the folder ``first``, or the next one in its numbered series."""
    first.parent.mkdir(parents=True, exist_ok=True)
    number = max(numbered_folders(first), default=0)
    while True:
        number += 1
        folder = first if number == 1 else first.with_name(f"{first.name}_run{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue  # a run that started at the same moment took it
        return folder


def new_run(args: Args, name: str) -> Path:
    """Make a folder for a new run, and record the run's flags in it."""
    try:
        folder = new_folder(args.log_dir / name)
    except OSError as error:
        fail(f"--log-dir {args.log_dir} cannot be written to: {error.strerror}")
    flags = {flag: value for flag, value in vars(args).items() if flag not in NOT_RECORDED}
    (folder / RECORD).write_text(json.dumps(flags, indent=2))
    return folder


def find_run(args: Args, names: list[str]) -> Path:
    """Return the folder that ``--evaluate`` or ``--resume`` means, or exit with what is amiss.

    Args:
        args: The flags.
        names: The names that the first folder of this command could have.
    """
    flag = "--evaluate" if args.evaluate else "--resume"
    folder = min(candidates(args, names, flag), key=partial(mismatch, args))
    changed = changed_flags(args, folder)
    fixed = [as_typed(name, value) for name, value in changed.items() if name not in MAY_CHANGE]
    if fixed:
        fail(f"{flag} needs a run's own flags, and {folder} was trained {', '.join(fixed)}")
    needed = ["best"] if args.evaluate else [SAVES, FIRST_RELEASE]
    if not any((folder / name).exists() for name in needed):
        fail(f"{flag} found no {folder / needed[0]}. To use another run, type {flag} FOLDER")
    if not (folder / RECORD).exists():
        print(f"{folder} has no {RECORD}, so these flags are taken to be its own")
    return folder


def candidates(args: Args, names: list[str], flag: str) -> list[Path]:
    """The folders of this command, newest first. If ``flag`` names a folder, only that one."""
    named = next((run for run in (args.evaluate, args.resume) if isinstance(run, Path)), None)
    parent = named.parent if named else args.log_dir
    folders = [
        folder
        for name in names
        for _, folder in sorted(numbered_folders(parent / name).items(), reverse=True)
        if named in (None, folder)
    ]
    if not folders:
        fail(
            f"{flag} found no run of this command at {named or parent}. Its folder would be named "
            f"{names[0]}. Give it the flags of the run that you mean"
        )
    return folders


def mismatch(args: Args, folder: Path) -> tuple[int, bool, list[bool]]:
    """A sort key: fewest fixed flags changed, then a run with a record, then the same length."""
    changed = changed_flags(args, folder)
    has_no_record = not (folder / RECORD).exists()
    return len(changed.keys() - MAY_CHANGE), has_no_record, [name in changed for name in MAY_CHANGE]


def recorded_flags(folder: Path) -> dict[str, object]:
    """The flags that the run in ``folder`` was started with."""
    try:
        return json.loads((folder / RECORD).read_bytes())
    except FileNotFoundError:
        return {}  # folders of the first release have no record
    except (OSError, ValueError) as error:
        fail(f"{folder / RECORD} cannot be read: {error}. Repair it, or delete it")


def changed_flags(args: Args, folder: Path) -> dict[str, object]:
    """The flags of the run in ``folder`` that differ from ``args``, with the run's values."""
    recorded = recorded_flags(folder)
    return {flag: value for flag, value in recorded.items() if vars(args).get(flag) != value}


def as_typed(name: str, value: object) -> str:
    flag = as_flag(name)
    if value is None or value is False:
        return f"without {flag}"
    return f"with {flag}" if value is True else f"with {flag} {value}"


def predates(run_dir: Path, flag: str) -> bool:
    """Whether the run was started by a release that did not record ``flag``."""
    return flag not in recorded_flags(run_dir)


def has_saves(run_dir: Path) -> bool:
    return any((run_dir / SAVES).glob("checkpoint-*"))


def is_training(run_dir: Path) -> bool:
    """Whether a process holds the lock that ``ResumeHook`` takes on the run's saves."""
    try:
        with FileLock(run_dir / SAVES / ".lock", timeout=0):
            return False
    except Timeout:
        return True


@contextmanager
def exclusive(checkpoint: Path) -> Iterator[None]:
    """Keep other processes from training into ``checkpoint``. A kill also frees it."""
    try:
        lock = FileLock(checkpoint.with_name(f".{checkpoint.name}.lock")).acquire(timeout=0)
    except Timeout:
        fail(f"{checkpoint} belongs to a run that is still training. Stop that run first")
    with lock:
        yield
