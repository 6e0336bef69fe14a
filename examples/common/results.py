"""Time a run, and write the ``result.json`` that ``compare.py`` reads.

``compare.py`` takes any script that has the flags of :class:`~common.flags.RunParser`, answers
``--dry-run`` with :func:`describe`, and calls :func:`write_result` when its training is complete.
"""

import hashlib
import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from common.flags import Args

RESULT, CLOCK = "result.json", "clock.json"
CURVE_POINTS = 25
CLOCK_READINGS = 200  # in a run, so a resumed run misses at most 0.5% of the earlier time
NOT_SETTINGS = ("seed", "log_dir", "resume", "evaluate", "dry_run")


def write_json(path: Path, content: object) -> None:
    """Write ``path`` whole or not at all, even if the process is killed."""
    unfinished = path.with_name(f".{path.name}.tmp")
    unfinished.write_text(json.dumps(content))
    unfinished.replace(path)


def describe(args: Args) -> dict[str, object]:
    """Return what must be equal for two runs to differ in their seed alone.

    That is the ``flags``, with their defaults filled in, and a digest of the ``code`` of the
    script and of what it has imported from the examples' folder.
    """
    common = Path(__file__).resolve().parent
    sources = {Path(sys.argv[0]).resolve()}
    for module in list(sys.modules.values()):
        source = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if source.parent in (common, common.parent):
            sources.add(source)
    digest = hashlib.sha256()
    for source in filter(Path.is_file, sorted(sources)):
        digest.update(source.read_bytes())
    flags = {name: value for name, value in vars(args).items() if name not in NOT_SETTINGS}
    return {"flags": flags, "code": digest.hexdigest()[:16]}


class Clock:
    """Count the CPU seconds of training, and note them against the transitions collected.

    Unlike the wall clock, CPU time hardly depends on what else the machine runs. The readings are
    kept in the run's folder, so that a resumed run counts on from its checkpoint.
    """

    def __init__(self, run_dir: Path, total_transitions: int) -> None:
        self.file = run_dir / CLOCK
        self.total = total_transitions
        # Pairs of transitions and seconds.
        self.readings = json.loads(self.file.read_text()) if self.file.exists() else [[0, 0.0]]
        self.origin = time.process_time()
        self.has_ticked = False

    def tick(self, transitions: int) -> None:
        """Call this after each rollout, with the transitions of the whole run so far."""
        if not self.has_ticked:
            # What a killed run did after its last checkpoint is done again, and counts once.
            self.readings = [reading for reading in self.readings if reading[0] < transitions]
            self.origin -= self.readings[-1][1]
            self.has_ticked = True
        next_reading = min(self.readings[-1][0] + self.total / CLOCK_READINGS, self.total)
        if transitions >= next_reading:
            self.readings.append([transitions, time.process_time() - self.origin])
            write_json(self.file, self.readings)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the time of the ``with`` block, such as that of validation episodes."""
        began = time.process_time()
        yield
        self.origin += time.process_time() - began

    def seconds_at(self, transitions: np.ndarray) -> np.ndarray:
        """Interpolate the CPU seconds that the run had taken at each count of ``transitions``."""
        return np.interp(transitions, *zip(*self.readings, strict=True))


def learning_curve(
    episode_ends: Sequence[int], returns: Sequence[float], total_transitions: int
) -> tuple[np.ndarray, np.ndarray]:
    """Cut a run into equal parts, and average the returns of the episodes that ended in each.

    Returns:
        The transitions at the middle of each part, and its mean return. Both have the shape
        ``[CURVE_POINTS]``. A part in which no episode ended is interpolated from its neighbours.
        If none ended in the whole run, the returns are NaN.
    """
    middles = (np.arange(CURVE_POINTS) + 0.5) * total_transitions / CURVE_POINTS
    if not len(returns):
        return middles, np.full(CURVE_POINTS, np.nan)
    parts = (np.asarray(episode_ends) - 1) * CURVE_POINTS // total_transitions
    filled = np.unique(parts)
    means = [np.mean(returns, where=parts == part) for part in filled]
    return middles, np.interp(np.arange(CURVE_POINTS), filled, means)


def write_result(
    args: Args,
    clock: Clock,
    episode_ends: Sequence[int],
    returns: Sequence[float],
    *,
    last_return: float,
    best_return: float,
) -> None:
    """Write the result of a complete run to its folder.

    Args:
        args: The flags, as :func:`common.training.start` has completed them.
        clock: The one that timed the run.
        episode_ends: For each training episode, the transitions collected when it ended.
        returns: Their returns.
        last_return: The evaluation return of the last network.
        best_return: That of the network that did best on validation.
    """
    transitions, curve = learning_curve(episode_ends, returns, clock.total)
    result = {
        "description": args.description,
        "last_return": last_return,
        "best_return": best_return,
        "training_return": curve.mean(),
        "cpu_seconds": clock.readings[-1][1],
        "curve": {
            "transitions": transitions.tolist(),
            "cpu_seconds": clock.seconds_at(transitions).tolist(),
            "return": curve.tolist(),
        },
    }
    write_json(args.run_dir / RESULT, result)
