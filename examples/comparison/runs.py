"""Make the runs of a comparison with joblib, on this machine or on a Ray cluster.

Each run is a process of its own with one thread, so a crash ends that run alone. The folders are::

    <log-dir>/<variant>/seed_0/        the script's own --log-dir, and its output.txt
    <log-dir>/<variant>/seed_0.json    its result, once it has finished

The first is on the machine that made the run, and the second on this one.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from common.flags import fail
from common.folders import has_saves
from common.results import RESULT, write_json
from joblib import Parallel, delayed
from tqdm import tqdm

from comparison.variants import Variant, last_line

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
_running: set[subprocess.Popen] = set()


@dataclass(frozen=True)
class Run:
    """One seed of one variant."""

    variant: Variant
    seed: int
    log_dir: Path

    def __str__(self) -> str:
        return f"{self.variant.label}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        return self.log_dir / self.variant.name / f"seed_{self.seed}"

    @property
    def result_file(self) -> Path:
        return self.folder.with_suffix(".json")

    def load(self) -> dict:
        """Return the result of a finished run, with its ``label`` and its ``seed``."""
        result = json.loads(self.result_file.read_text())
        return {"label": self.variant.label, "seed": self.seed, **result}


def run_all(runs: list[Run], jobs: int | None, ray_address: str | None) -> dict[Run, str]:
    """Make the runs that have no result yet, and save each result as it arrives.

    Args:
        runs: All the runs of the comparison.
        jobs: The most at a time. By default, one for each core.
        ray_address: That of a Ray cluster, or None for this machine.

    Returns:
        The runs that failed, each with the reason.
    """
    waiting = [run for run in runs if not run.result_file.exists()]
    failures: dict[Run, str] = {}
    if not waiting:
        return failures
    signal.signal(signal.SIGTERM, stop)
    done = len(runs) - len(waiting)
    with (
        on_this_machine(jobs) if ray_address is None else on_ray(ray_address, jobs) as parallel,
        tqdm(total=len(runs), initial=done, unit="run", disable=None) as bar,
    ):
        bar.write(f"{done} of {len(runs)} runs are finished, in {runs[0].log_dir}", sys.stderr)
        for index, outcome in parallel(delayed(attempt)(*job) for job in enumerate(waiting)):
            run = waiting[index]
            if isinstance(outcome, str):
                failures[run] = outcome
                news = "failed"
            else:
                run.result_file.parent.mkdir(parents=True, exist_ok=True)
                write_json(run.result_file, outcome)
                news = f"return {outcome['last_return']:,.1f}"
            done += 1
            bar.update()
            bar.write(f"[{done}/{len(runs)}] {run}: {news}", sys.stderr)
    return failures


def stop(signal_number: int, frame: FrameType | None) -> None:
    """Pass SIGTERM on to the runs, which then save. Ctrl-C reaches them by itself."""
    for process in list(_running):
        process.terminate()
    raise KeyboardInterrupt


def on_this_machine(jobs: int | None) -> Parallel:
    """Threads will do, since each only waits for a process."""
    return Parallel(jobs or -1, prefer="threads", batch_size=1, return_as="generator_unordered")


@contextmanager
def on_ray(address: str, jobs: int | None) -> Iterator[Parallel]:
    """Every node needs the script at the same path, and its packages."""
    try:
        import ray
        from ray.util.joblib.ray_backend import RayBackend

        ray.init(address=address)
    except (ImportError, ConnectionError, ValueError) as error:
        fail(f"--ray {address}: {error}")

    class StreamingBackend(RayBackend):
        # Results are saved as they arrive. Ray's back end inherits False from multiprocessing's.
        supports_return_generator = True

    try:
        cores = int(ray.cluster_resources().get("CPU", 0))
        jobs = min(jobs or cores, cores)
        if jobs < 2:
            fail("--ray needs at least two CPUs and two --jobs, or joblib would run here")
        backend = StreamingBackend(nesting_level=0, ray_remote_args={"num_cpus": 1})
        yield Parallel(jobs, backend=backend, batch_size=1, return_as="generator_unordered")
    finally:
        ray.shutdown()


def attempt(index: int, run: Run) -> tuple[int, dict | str]:
    """Make or resume ``run``. Return ``index`` with its result, or with why it failed."""
    run.folder.mkdir(parents=True, exist_ok=True)
    output = run.folder / "output.txt"
    with output.open("a") as file:
        # The script inherits the file, and so the lock. If a run has outlived a comparison that
        # was killed, this waits for it to end.
        fcntl.flock(file, fcntl.LOCK_EX)
        status = 0 if find_result(run) else run_script(run, file.fileno())
    result = find_result(run)
    if result is None:
        error = last_line(output.read_text(errors="replace"))
        return index, f"{error} (exit status {status}, see {output})"
    if result["description"] != run.variant.settings:
        return index, f"it ran other code or flags than were checked. Delete {run.folder}"
    return index, result


def find_result(run: Run) -> dict | None:
    file = next(run.folder.glob(f"*/{RESULT}"), None)
    return json.loads(file.read_text()) if file else None


def run_script(run: Run, output: int) -> int:
    """Run the script to its end, from a checkpoint if it has one, and return its exit status."""
    command = [sys.executable, run.variant.script, *run.variant.words]
    command += ["--seed", str(run.seed), "--log-dir", run.folder]
    saved = next((folder for folder in run.folder.iterdir() if has_saves(folder)), None)
    if saved:
        command += ["--resume", saved]
    environment = os.environ | ONE_THREAD | {"PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    _running.add(process)
    try:
        return process.wait()
    finally:
        _running.discard(process)
