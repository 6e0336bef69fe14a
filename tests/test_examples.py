"""The example and the README, run as a user would."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parents[1]


@pytest.fixture
def ppo(monkeypatch, tmp_path):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["ppo.py", "--log-dir", str(tmp_path), *args])
        runpy.run_path(str(ROOT / "examples/ppo.py"), run_name="__main__")

    return run


def evaluation(capsys):
    return float(re.search(r"Evaluation return: (\S+)", capsys.readouterr().out)[1])


def test_the_default_run_solves_cartpole(ppo, capsys):
    ppo()
    assert evaluation(capsys) >= 475


@pytest.mark.parametrize(
    ("env", "mode"),
    [("Pendulum-v1", "rollout"), ("FrozenLake-v1", "epoch"), ("Blackjack-v1", "epoch")],
)
def test_a_short_run_shows_logs_and_draws_its_returns(env, mode, ppo, capsys, tmp_path):
    ppo("--env", env, "--advantages", mode, "--total-frames", "2000")
    output = capsys.readouterr()
    assert "mean_return" in output.err and "2048/2048" in output.err
    folder = tmp_path / f"{env}_{mode}_0"
    assert str(folder / "learning_curve.png") in output.out
    assert imread(folder / "learning_curve.png").std() > 0
    tags = EventAccumulator(str(folder)).Reload().Tags()["scalars"]
    assert {"mean_return", "advantage/explained_variance"} <= set(tags)
    assert ("advantage/shift_epoch_2" in tags) == (mode == "epoch")


def test_a_seed_repeats_its_run(ppo, capsys):
    returns = []
    for seed in ("3", "3", "4"):
        ppo("--seed", seed, "--total-frames", "1")
        returns.append(evaluation(capsys))
    assert returns[0] == returns[1] != returns[2]


@pytest.mark.parametrize(
    "args",
    [
        ("--env", "CartPol-v1"),
        ("--env", "CartPole-v9"),
        ("--env", "no such thing"),
        ("--env", "no_such_module:Env-v0"),
        ("--advantages", "never"),
        ("--total-frames", "0"),
        ("--total-frames", "many"),
        ("--seed", "-1"),
        ("--device", "cuda:99"),
        ("--device", "abacus"),
        ("--log-dir", __file__),
        ("--speed", "11"),
    ],
    ids=lambda args: f"{args[0]} {Path(args[1]).name}",
)
def test_a_bad_flag_gives_one_line(args, ppo, capsys):
    with pytest.raises(SystemExit) as stop:
        ppo(*args)
    [line] = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and args[0] in line


def test_the_readme_s_snippet_trains():
    [snippet] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    setup, train = snippet.rsplit("trainer.train()", 1)[0], "trainer.train()"
    names, lengths = {}, []
    exec(setup, names)
    names["trainer"].register_op(
        "pre_steps_log", lambda batch: lengths.append(1 / batch["next", "done"].float().mean())
    )
    exec(train, names)
    assert torch.stack(lengths[-2:]).mean() > 2 * lengths[0]
