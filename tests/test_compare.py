"""``examples/compare.py``: its runs, its statistics, and the manual's figures from it."""

import csv
import importlib
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

ROOT = Path(__file__).parents[1]
COMPARE = ROOT / "examples/compare.py"
SCRIPT = str(ROOT / "tests/comparable.py")


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("STARTED", str(tmp_path / "started"))
    monkeypatch.setenv("HOLD", str(tmp_path / "hold"))
    (tmp_path / "started").touch()
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def compare(monkeypatch):
    def compare(script, flags):
        monkeypatch.setattr(sys, "argv", ["compare.py", script, *shlex.split(flags), "--jobs", "2"])
        runpy.run_path(str(COMPARE), run_name="__main__")

    return compare


@pytest.fixture
def report():
    return importlib.import_module("comparison.report")


@contextmanager
def in_background(script, flags):
    command = [sys.executable, COMPARE, script, *shlex.split(flags)]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            yield process
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, "the comparison ended too early"
        time.sleep(0.01)


def started():
    return sorted(Path("started").read_text().splitlines())


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def last_returns():
    [table] = Path().glob("runs/compare/*/runs.csv")
    return [float(row["last_return"]) for row in read_rows(table)]


@pytest.mark.slow
def test_a_comparison_of_stages_is_killed_and_finished(compare, capsys):
    flags = "--advantages rollout in-loss --total-frames 6144 --seeds 1"

    def clocks():
        return list(Path().glob("runs/compare/*/seed_0/*/clock.json"))

    with in_background("ppo", f"{flags} --jobs 1") as process:
        wait_until(lambda: len(clocks()) == 2, process)  # the second run is training
        process.terminate()
        assert process.wait() == 130
    [finished] = Path().glob("runs/compare/*/seed_0.json")
    saved = finished.read_bytes()

    compare("ppo", flags.replace("6144", "6,144"))
    output = capsys.readouterr()
    assert "1 of 2 runs are finished" in output.err and finished.read_bytes() == saved
    assert "--minibatches trajectories" in output.out and "the seed alone" in output.out
    assert all(8 <= value <= 500 for value in last_returns()) and len(last_returns()) == 2
    assert len(clocks()) == 2  # the second run went on in its own folder
    for log in Path().glob("runs/compare/*/seed_0/output.txt"):
        text = " ".join(log.read_text().split())
        was_stopped = "_in-loss_" in text
        assert ("Stopped after" in text) == was_stopped
        assert text.count("The run's folder is") == 1 + was_stopped
        assert "over each minibatch" in text and "in time order" in text
        assert "Warning" not in text and "unknown ops" not in text


@pytest.mark.slow
@pytest.mark.parametrize("kill", [os.killpg, os.kill], ids=["with its runs", "alone"])
def test_after_sigkill_only_the_runs_that_were_lost_start_again(kill):
    flags = "--level 10 20 --seeds 2"
    Path("hold").touch()
    with in_background(SCRIPT, f"{flags} --jobs 1") as process:
        wait_until(lambda: len(started()) == 3, process)
        kill(process.pid, signal.SIGKILL)
    with in_background(SCRIPT, f"{flags} --jobs 2") as process:
        wait_until(lambda: "20 1" in started(), process)  # a run that lives on is still held
        Path("hold").unlink()
        assert process.wait() == 0
    again = ["10 1"] if kill is os.killpg else []
    assert started() == ["10 0", "10 1", *again, "20 0", "20 1"]
    assert last_returns() == [10, 11, 20, 21]


def test_a_failed_run_is_reported_and_the_others_are_kept(compare, capsys):
    with pytest.raises(SystemExit, match="try them again"):
        compare(SCRIPT, "--level 13 2 --seeds 2")
    output = capsys.readouterr()
    assert re.search(r"13, seed 0: RuntimeError: the loss is NaN .*output.txt", output.err)
    assert re.search(r"\| 13 +\| 1 +\| 14 +\| 28 +\| 14 ", output.out)
    assert re.search(r"\| 2 +\| 2 +\| 2.5 \(2 to 3\) +\| 5 \(4 to 6\)", output.out)
    assert last_returns() == [14, 2, 3]
    [picture] = Path().glob("runs/compare/*/curves.png")
    assert imread(picture).std() > 0
    assert {row["return"] for row in read_rows(picture.with_suffix(".csv"))} == {"14", "2", "3"}


@pytest.mark.slow
def test_a_run_is_reused_only_for_the_same_flags_and_code(compare, tmp_path):
    script = tmp_path / "mine.py"
    script.write_text(Path(SCRIPT).read_text().replace("__file__", repr(SCRIPT)))
    compare("mine.py", "--level 1000 2 --seeds 1")
    compare("mine.py", "--seeds=1 --level=2 1e3 --lr 1e-1 --total-frames 1_00")
    assert started() == ["1000 0", "2 0"] and last_returns() == [2, 1000]
    compare("mine.py", "--level 2 --seeds 2")
    assert started() == ["1000 0", "2 0", "2 1"]
    compare("mine.py", "--level 2 --seeds 1 --lr 0.2")
    script.write_text(script.read_text().replace("2 * score", "3 * score"))
    compare("mine.py", "--level 2 --seeds 1")
    assert started().count("2 0") == 3


@pytest.mark.slow
def test_it_says_what_else_differs(compare, capsys):
    baseline = shlex.quote(shlex.join([SCRIPT, "--lr", "0.5"]))
    compare(SCRIPT, f"--level 2 --lr 0.2 --seeds 1 --baseline {baseline}")
    assert "--lr: 0.2 for comparable, 0.5 for comparable --lr 0.5\n" in capsys.readouterr().out
    assert started() == ["2 0", "2 0"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--level 1,4,16", "put spaces between values"),
        ("--level 16,128", "put spaces between values"),
        ("--total-frames 100 000", "Type 1_000"),
        ("--level 1 --level 4", "given twice"),
        ("--level 1 2 --lr 1 2", "one flag at a time"),
        ("--level 1 2 --seed 3", "Type --seeds 5"),
        ("--level 1 2 --resume", "goes on by itself"),
        ("--level 1 --seeds 1 2 3", "is a count"),
        ("rollout epoch", "follows its flag"),
        ("--seeds 0", "a whole number of seeds"),
        ("--level 1 2 --baseline pop", "no example and no script"),
        ("--level 1, 4", "--level: got '1,'"),
        ("--level 1000 1e3", "with itself"),
        ("--lev 1", "type --lev in full"),
        ("--speed 1", "cannot read '--speed 1'"),
        (f"--log-dir {shlex.quote(SCRIPT)}", "cannot be written to"),
    ],
    ids=lambda text: text[:24],
)
def test_an_unclear_command_is_refused_before_any_run(flags, advice, compare, capsys):
    with pytest.raises(SystemExit) as stop:
        compare(SCRIPT, flags)
    assert stop.value.code == 2 and advice in capsys.readouterr().err.splitlines()[-1]
    assert not started()


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
def test_the_runs_go_to_a_ray_cluster(monkeypatch):
    ray = pytest.importorskip("ray")
    # Later releases look for cloud metadata addresses, and do not stay on loopback.
    assert ray.__version__ == "2.46.0"
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")
    context = ray.init(
        address="local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=2
    )
    try:
        address = context.address_info["address"]
        assert address.startswith("127.0.0.1:")
        Path("hold").touch()
        with in_background(SCRIPT, f"--level 10 20 --seeds 2 --ray {address}") as process:
            # Results are saved as they arrive, while the other two runs are held.
            wait_until(lambda: len(list(Path().glob("runs/compare/*/seed_0.json"))) == 2, process)
            Path("hold").unlink()
            assert process.wait() == 0
    finally:
        ray.shutdown()
    assert last_returns() == [10, 11, 20, 21]
    assert [len(line.split()) for line in started()] == [3] * 4  # each had a Ray job's id


@pytest.mark.slow
@pytest.mark.parametrize(("name", "frames"), [("ppo", 1024), ("dqn", 256), ("sac", 104)])
def test_stable_baselines3_gives_the_result_of_an_example(name, frames, monkeypatch):
    monkeypatch.setattr("common.evaluation.VALIDATION_EPISODES", 1)
    monkeypatch.setattr("common.evaluation.EVALUATION_EPISODES", 1)
    flags = ["--total-frames", str(frames), "--env", "CartPole" if name == "dqn" else "Pendulum"]
    monkeypatch.setattr(sys, "argv", ["sb3.py", name, *flags])
    runpy.run_path(str(ROOT / "benchmarks/sb3.py"), run_name="__main__")
    [result] = (json.loads(path.read_text()) for path in Path().glob("runs/*/result.json"))
    assert result["last_return"] == result["best_return"]  # it is validated only at its end
    assert result["cpu_seconds"] > 0
    assert result["curve"]["transitions"][12] == frames / 2
    # An episode of Pendulum is longer than these runs.
    assert 8 <= result["training_return"] <= 100 if name == "dqn" else result["last_return"] < 0


def test_the_curve_averages_the_episodes_of_each_part_and_bridges_empty_ones(monkeypatch):
    results = importlib.import_module("common.results")
    monkeypatch.setattr(results, "CURVE_POINTS", 4)
    transitions, curve = results.learning_curve([3, 10, 11, 40], [1, 3, 4, 10], 40)
    assert transitions.tolist() == [5, 15, 25, 35] and curve.tolist() == [2, 4, 7, 10]
    assert np.isnan(results.learning_curve([], [], 40)[1]).all()


def test_the_clock_leaves_out_pauses_and_what_a_kill_has_lost(monkeypatch, tmp_path):
    results = importlib.import_module("common.results")
    times = iter([100, 101, 101, 150, 152, 159, 0, 3, 4])
    with monkeypatch.context() as patch:
        patch.setattr(results.time, "process_time", lambda: next(times))
        killed = results.Clock(tmp_path, 40)
        killed.tick(10)
        with killed.paused():
            pass
        killed.tick(20)
        killed.tick(30)
        resumed = results.Clock(tmp_path, 40)  # from a checkpoint at 20 transitions
        resumed.tick(30)
        resumed.tick(40)
    assert resumed.seconds_at([5, 10, 20, 30, 40]).tolist() == [0.5, 1, 3, 6, 7]


def test_the_interquartile_mean_leaves_out_the_best_and_the_worst_of_five(report):
    middle, low, high = report.iqm_with_interval(np.array([100.0, 1, 3, -50, 2]))
    assert middle == 2 and -50 <= low < 1 and 3 < high <= 100
    assert report.summary(np.full(5, 500.0)) == "500 (500 to 500)"


def test_a_difference_is_beyond_noise_only_if_enough_seeds_part(report):
    def verdict(first, second):
        groups = {
            label: [dict.fromkeys(report.MEASURES, value) for value in values]
            for label, values in {"a": first, "b": second}.items()
        }
        return " ".join(report.verdicts(groups).splitlines()[1].split()[2:])

    # Of the 252 ways to deal ten runs, four give this gap: the fifth and sixth may change sides.
    assert verdict([1, 2, 3, 4, 5], [11, 12, 13, 14, 15]) == "10 more beyond noise (p = 0.016)"
    assert verdict([1, 3, 5, 7, 9], [0, 2, 4, 6, 8]).startswith("1 less within noise")
    assert verdict([500] * 5, [500] * 5) == "the same within noise (p = 1)"
    assert "within noise" in verdict([1, 2, 3], [101, 102, 103])
