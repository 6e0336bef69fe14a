"""The examples, run as a user would."""

import importlib
import json
import re
import runpy
import shutil
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import ale_py
import gymnasium as gym
import pytest
import torch
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchrl.trainers import Trainer
from torchrl.trainers.algorithms import DQNTrainer

from torchrl_ext import LoopCheckHook, explain
from torchrl_ext.resume.folder import exclusive

ROOT = Path(__file__).parents[1]
gym.register_envs(ale_py)


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Run an example under the loop check. Keywords replace its constants."""

    def checked(trainer, train=Trainer.train):
        if trainer.learner_backend == "local" and not isinstance(trainer, DQNTrainer):
            LoopCheckHook("raise").register(trainer)
        train(trainer)

    monkeypatch.setattr(Trainer, "train", checked)
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *args, few_episodes=True, **constants):
        if few_episodes:
            monkeypatch.setattr("common.evaluation.VALIDATION_EPISODES", 1)
            monkeypatch.setattr("common.evaluation.EVALUATION_EPISODES", 2)
        monkeypatch.setattr(sys, "argv", [f"{name}.py", "--log-dir", str(tmp_path), *args])
        main = runpy.run_path(str(ROOT / f"examples/{name}.py"))["main"]
        assert constants.keys() <= main.__globals__.keys()
        main.__globals__.update(constants)
        main()

    return run


@pytest.fixture
def ppo(example):
    return partial(example, "ppo")


@pytest.fixture
def terminal(monkeypatch, capsys):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True, raising=False)


def evaluation(capsys, of="Evaluation"):
    return float(re.search(rf"{of} return: (\S+)", capsys.readouterr().out)[1])


@pytest.fixture
def learnt(example, capsys):
    """Run an example, validating only at its end, and return its last network's mean return."""

    def learnt(name, *args, **constants):
        example(name, *args, "--validate-every", "1e6", few_episodes=False, **constants)
        return evaluation(capsys, of="last network's")

    return learnt


@pytest.mark.slow
def test_the_default_run_solves_cartpole(learnt):
    assert learnt("ppo") >= 475


@pytest.mark.parametrize(
    ("env", "mode"),
    [("Pendulum-v1", "rollout"), ("FrozenLake-v1", "epoch"), ("Blackjack-v1", "in-loss")],
)
@pytest.mark.slow
def test_a_short_run_shows_logs_and_draws_its_returns(env, mode, ppo, terminal, capsys, tmp_path):
    flags = f"--env {env} --advantages {mode} --total-frames 5e2 --target-kl 0.05"
    ppo(*flags.split(), FRAMES_PER_BATCH=256, MINIBATCH_SIZE=128, NUM_ENVS=2, EPOCHS=2)
    output = capsys.readouterr()
    assert re.search(r"KL.* 0\.05 .* findings none", " ".join(output.out.split()))
    assert "return: " in output.err and "512/512" in output.err
    folder = tmp_path / f"{env}_{mode}_0"
    assert str(folder / "learning_curve.png") in output.out
    assert imread(folder / "learning_curve.png").std() > 0
    tags = EventAccumulator(str(folder)).Reload().Tags()["scalars"]
    assert {"episode/return", "advantage/explained_variance"} <= set(tags)
    assert {"log_prob_check/max_error", "target_kl/kl"} <= set(tags)
    assert ("advantage/shift_epoch_2" in tags) == (mode == "epoch")


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
@pytest.mark.slow
def test_the_stock_parts_are_one_flag_away(name, example, capsys, monkeypatch):
    monkeypatch.setattr("common.environments.VectorCollector", None)
    monkeypatch.setattr("torchrl_ext.FastUpdateHook", None)
    example(name, "--stock", "--total-frames", "110")
    output = capsys.readouterr()
    assert "Evaluation return" in output.out
    # Off a terminal there is no bar, but plain lines, and nothing else.
    lines = output.err.splitlines()
    assert all(re.match(r"[\d,]+ of [\d,]+ ", line) for line in lines)
    assert lines or name == "sac"  # which has not ended an episode yet


@pytest.mark.slow
def test_a_seed_repeats_its_run(ppo, capsys):
    returns = []
    for seed in ("3", "3", "4"):
        ppo(
            "--seed",
            seed,
            "--env",
            "Pendulum-v1",
            "--total-frames",
            "1",
            FRAMES_PER_BATCH=256,
            EPOCHS=1,
        )
        returns.append(evaluation(capsys))
    assert returns[0] == returns[1] != returns[2]


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.slow
def test_memory_beats_a_feed_forward_policy(learnt):
    train = partial(learnt, "recurrent_ppo", "--total-frames", "40000")
    assert train() > 2 * train("--feed-forward")


@pytest.mark.parametrize("mode", ["rollout", "in-loss"])
@pytest.mark.slow
def test_the_recurrent_example_s_other_modes(mode, example, tmp_path):
    sizes = {"FRAMES_PER_BATCH": 256, "NUM_ENVS": 2, "EPOCHS": 1}
    example("recurrent_ppo", "--advantages", mode, "--total-frames", "1", **sizes)
    assert imread(tmp_path / f"GRU_{mode}_0/learning_curve.png").std() > 0


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("mode", ["rollout", "epoch", "in-loss"])
@pytest.mark.slow
def test_the_agents_learn_to_meet(mode, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["multi_agent_ppo.py", "--advantages", mode])
    runpy.run_path(str(ROOT / "examples/multi_agent_ppo.py"), run_name="__main__")
    assert evaluation(capsys) > -6  # agents that stand still get about -25


@pytest.mark.slow
def test_dqn_learns_in_a_fifth_of_its_run(example, capsys):
    example("dqn", "--total-frames", "10000", few_episodes=False)
    assert evaluation(capsys) > 66  # three times a random policy's return


@pytest.mark.slow
def test_a_smaller_sac_learns_in_a_quarter_of_its_run(learnt):
    sizes = {"CELLS": [64, 64], "BATCH_SIZE": 128}
    assert learnt("sac", "--total-frames", "5000", **sizes) > -600  # at random, about -1200


@pytest.mark.parametrize(
    ("name", "env", "envs", "rollout"),
    [("dqn", "FrozenLake-v1", 1, 4), ("dqn", "CartPole-v1", 3, 3), ("sac", "Pendulum-v1", 2, 4)],
)
@pytest.mark.slow
def test_a_short_off_policy_run(name, env, envs, rollout, example, terminal, capsys, tmp_path):
    flags = f"--env {env} --num-envs {envs} --train-freq 4 --learning-starts 500"
    example(name, *flags.split(), "--total-frames", "600")
    output = capsys.readouterr()
    assert "600 transitions, 25 updates" in output.out
    assert "return: " in output.err and "600/600" in output.err
    assert re.search(rf"rollout +{rollout} transitions\n.*findings +none", output.out, re.S)
    assert name == "sac" or "128 updates, which is every 512 transitions" in output.out
    folder = tmp_path / f"{env}_{name}_0"
    assert imread(folder / "learning_curve.png").std() > 0
    tags = EventAccumulator(str(folder)).Reload().Tags()["scalars"]
    assert {"episode/return", "throttle/updates", "throttle/update_time_fraction"} <= set(tags)


@pytest.mark.parametrize(("name", "env"), [("dqn", "Acrobot-v1"), ("sac", "Pendulum-v1")])
@pytest.mark.slow
def test_episodes_shorter_than_the_log_interval_are_all_logged(
    name, env, example, monkeypatch, tmp_path
):
    monkeypatch.setitem(gym.registry, env, replace(gym.spec(env), max_episode_steps=10))
    example(name, *f"--env {env} --train-freq 2 --learning-starts 250 --total-frames 250".split())
    logged = EventAccumulator(str(tmp_path / f"{env}_{name}_0")).Reload().Scalars("episode/return")
    assert [event.step for event in logged] == list(range(10, 251, 10))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def refusal(capsys):
    """Run an example that must stop, and return its one line."""

    def refusal(run, *args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            run(*args)
        [line] = capsys.readouterr().err.splitlines()
        assert stop.value.code == 2
        return line

    return refusal


@pytest.fixture
def short_dqn(example):
    flags = "--train-freq 4 --learning-starts 8 --target-sync-every 16 --total-frames 20"
    settings = {
        "lr": 1e-3,
        "gamma": 0.99,
        "batch": 4,
        "buffer": 100,
        "epsilon": 0.1,
        "annealing": 10,
    }
    return partial(example, "dqn", *flags.split(), SETTINGS=settings)


def test_a_sweep_keeps_every_run_and_resumes_only_the_one_meant(
    short_dqn, refusal, capsys, tmp_path
):
    first, second = tmp_path / "CartPole-v1_dqn_0", tmp_path / "CartPole-v1_dqn_0_run2"
    short_dqn()
    assert "every 4 updates, which is every 16 transitions" in capsys.readouterr().out
    before = contents(first)
    short_dqn("--train-freq", "2")
    assert contents(first) == before

    before = contents(tmp_path)
    short_dqn("--evaluate")
    assert str(first / "best") in capsys.readouterr().out
    assert "with --gradient-steps 1" in refusal(short_dqn, "--resume", "--gradient-steps", "2")
    with exclusive(first / "checkpoints"):
        assert "still training" in refusal(short_dqn, "--resume")
    assert contents(tmp_path) == before

    before = contents(second)
    short_dqn("--resume", "--total-frames", "40")
    output = capsys.readouterr().out
    assert "checkpoint-000000000020" in output and "40 transitions, 8 updates" in output
    assert contents(second) == before


@pytest.mark.slow
def test_a_folder_without_a_record_is_checked_by_its_hooks(short_dqn, refusal, tmp_path):
    short_dqn()
    (tmp_path / "CartPole-v1_dqn_0/flags.json").unlink()
    line = refusal(short_dqn, "--resume", "--gradient-steps", "2")
    assert "gradient_steps=1" in line and "gradient_steps=2" in line


@pytest.mark.filterwarnings("ignore:.*latest versioned environment")
@pytest.mark.slow
def test_a_folder_of_the_first_release_is_evaluated_and_resumed(ppo, capsys, tmp_path):
    """The archive holds what d7a018a saved for ``ppo.py --env Acrobot --total-frames 1``."""
    shutil.unpack_archive(ROOT / "tests/released_run.zip", tmp_path)
    ppo("--env", "Acrobot", "--evaluate")
    assert "Acrobot_epoch_0/best/checkpoint-000000001024" in capsys.readouterr().out
    ppo("--env", "Acrobot", "--resume", "--total-frames", "2048", EPOCHS=1)
    output = capsys.readouterr().out
    assert "Resuming after 1,024" in output and "gamma=0.98" in output  # as it was trained
    ppo("--env", "Acrobot", "--resume", "--total-frames", "3072", EPOCHS=1)
    output = capsys.readouterr().out
    assert "checkpoint-000000002048" in output and "Resuming after 1,024" not in output
    assert [path.name for path in tmp_path.iterdir()] == ["Acrobot_epoch_0"]


def test_a_resumed_run_does_not_overwrite_a_better_policy_of_the_same_step(example, tmp_path):
    policy = torch.nn.Linear(1, 1)
    best = importlib.import_module("common.evaluation").Best(
        SimpleNamespace(seed=0, run_dir=tmp_path), None, policy=policy
    )
    best.play = lambda episodes, seed: policy.bias.detach().clone()
    for score in (1.0, 3.0, 2.0):
        torch.nn.init.constant_(policy.bias, score)
        best.validate(100)
    assert best.report(best.evaluate()) == 3


class Ready(Exception):
    """An example has read its flags and chosen its folder."""


@pytest.fixture
def prepare(monkeypatch, tmp_path):
    """Run an example up to the point where it would build anything, and return its ``args``."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    parser, parsed = importlib.import_module("common.flags").Parser, []

    def parse_args(self, parse_args=parser.parse_args):
        parsed.append(parse_args(self))
        return parsed[-1]

    def stop(*args, **kwargs):
        raise Ready

    monkeypatch.setattr(parser, "parse_args", parse_args)

    def prepare(name, *flags):
        if name == "dqn_ray":
            pytest.importorskip("ray")  # which is not installed on Python 3.14
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, flags)])
        program = runpy.run_path(str(ROOT / f"examples/{name}.py"))
        if "parse_args" in program:
            return program["parse_args"]()
        with monkeypatch.context() as patch, pytest.raises(Ready):
            patch.setattr(torch, "manual_seed", stop)
            if name == "dqn_ray":
                patch.setattr("ray.init", stop)
                patch.setattr("os.environ", {})
            program["main"]()
        return parsed[-1]

    return prepare


def settings_of(args):
    of_the_run = ("run_dir", "task", "statistics")
    return {name: value for name, value in vars(args).items() if name not in of_the_run}


WITH_FLAGS = sorted({path.stem for path in ROOT.glob("examples/*.py")} - {"with_hydra", "compare"})


@pytest.mark.parametrize("name", WITH_FLAGS)
@pytest.mark.slow
def test_typing_a_documented_default_changes_nothing(name, prepare, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        prepare(name, "--help")
    entries = re.split(r"\n  (?=\S)", capsys.readouterr().out)[1:]
    plain, without_default = settings_of(prepare(name)), set()
    for entry in entries:
        flag = entry.split()[0]
        if default := re.search(r"\(default: (\S+)\)", entry):
            typed = [flag, default[1]] if flag.startswith("--") else [default[1]]
            assert settings_of(prepare(name, *typed)) == plain, typed
        else:
            without_default.add(flag)
    switches = {"-h,", "--stock", "--feed-forward", "--resume", "--evaluate", "--dry-run"}
    assert "--seed" not in without_default
    assert without_default <= switches | {"--target-kl", "--address", "--lr", "--gamma"}


@pytest.mark.parametrize(
    ("flags", "schedule"),
    [
        ("", (256, 128, 10)),
        ("--train-freq 4", (4, 1, 512)),
        ("--train-freq 4 --gradient-steps 4", (4, 4, 128)),
        ("--target-sync-unit updates", (256, 128, 128)),
        ("--train-freq 4 --gradient-steps 4 --target-sync-every 250", (4, 4, 250)),
    ],
)
def test_dqn_has_the_schedules_that_saved_runs_and_published_figures_have(flags, schedule, prepare):
    args = prepare("dqn", *flags.split())
    assert (args.train_freq, args.gradient_steps, args.target_sync_every) == schedule


@pytest.mark.parametrize(
    ("name", "typed", "clean"),
    [
        ("ppo", "--env=Acrobot", "--env=Acrobot-v1"),
        ("dqn", "--env=gymnasium.envs:Acrobot", "--env=Acrobot-v1"),
        ("sac", "--env=Pendulum", "--env=Pendulum-v1"),
        ("ppo_mujoco", "--env=Hopper", "--env=Hopper-v5"),
        ("dqn_atari", "--env=ALE/Pong", "--env=ALE/Pong-v5"),
        ("dqn", "--total-frames=1,000,000", "--total-frames=1000000"),
        ("sac", "--learning-starts=100_000", "--learning-starts=100000"),
        ("recurrent_ppo", "--total-frames=2.5e5", "--total-frames=250000"),
        ("dqn_ray", "--total-frames=100,000", "--total-frames=100000"),
        ("multi_agent_ppo", "--seed=1e3", "--seed=1000"),
        ("own_loop", "--seed=1,000", "--seed=1000"),
        ("ppo", "--lr=0.001", "--gamma=.98"),  # both are CartPole's defaults
        ("ppo", "--log-dir=~/runs", "--log-dir=home/runs"),
    ],
)
@pytest.mark.slow
def test_a_flag_means_what_was_meant(name, typed, clean, prepare, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert settings_of(prepare(name, typed)) == settings_of(prepare(name, clean))


def test_an_unclear_count_says_what_to_type(prepare, refusal):
    for typed in ["4 step", "100k", "1,5", "0,100", "100.000", "inf", "1e-3"]:
        line = refusal(prepare, "dqn", "--train-freq", typed)
        assert f"--train-freq: got {typed!r}" in line and "whole number" in line


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "ppo_mujoco", "recurrent_ppo", "dqn_atari"])
@pytest.mark.slow
def test_lr_and_gamma_reach_the_trainer(name, example, monkeypatch):
    trainers = []
    monkeypatch.setattr("common.training.run", lambda trainer, *_, **__: trainers.append(trainer))
    example(name, "--lr", "0.125", "--gamma", "0.625")
    assert trainers[0].optimizer.defaults["lr"] == 0.125
    if "ppo" in name:
        assert "gamma=0.625" in str(explain(trainers[0]))
    else:
        assert trainers[0].loss_module.value_estimator.gamma == 0.625


@pytest.mark.parametrize("name", ["ppo", "recurrent_ppo"])
@pytest.mark.slow
def test_an_older_run_goes_on_normalising_as_it_began(name, example, monkeypatch, tmp_path):
    plans = []
    monkeypatch.setattr(
        "common.training.run", lambda trainer, *_, **__: plans.append(explain(trainer))
    )
    example(name, "--advantages", "rollout")
    [folder] = tmp_path.iterdir()
    (folder / "flags.json").unlink()
    example(name, "--advantages", "rollout", "--resume")
    assert ["over each minibatch" in str(plan) for plan in plans] == [True, False]


def test_a_dry_run_shows_the_defaults_and_writes_nothing(example, capsys, tmp_path):
    with pytest.raises(SystemExit):
        example("dqn", "--env", "Acrobot", "--train-freq", "4", "--gamma", ".5", "--dry-run")
    flags = json.loads(capsys.readouterr().out)["flags"]
    expected = {"env": "Acrobot-v1", "lr": 6.3e-4, "gamma": 0.5, "target_sync_every": 512}
    assert expected.items() <= flags.items() and not any(tmp_path.iterdir())


@pytest.fixture
def saved_run(prepare):
    def saved_run(*flags):
        folder = prepare("ppo", *flags).run_dir
        (folder / "best").mkdir()
        (folder / "checkpoints").mkdir()
        return folder

    return saved_run


@pytest.mark.parametrize("flag", ["--resume", "--evaluate"])
@pytest.mark.slow
def test_the_run_that_is_meant_is_found(flag, saved_run, prepare, refusal):
    def found(*flags):
        return prepare("ppo", flag, *flags).run_dir

    released = saved_run()
    (released / "flags.json").unlink()
    limited = saved_run("--target-kl", "0.1")
    assert found() == released
    *_, older, newer = (saved_run() for _ in range(9))  # past _run9, to sort as numbers
    short = saved_run("--total-frames", "10")
    saved_run("--seed", "1")
    assert found() == newer and newer.name == "CartPole-v1_epoch_0_run11"
    assert found("--target-kl", "1e-1") == limited
    assert found("--total-frames", "10") == found("--total-frames", "20") == short
    assert found(older) == found(older, "--log-dir", "elsewhere") == older
    assert found(released) == released
    assert "was trained with --target-kl 0.1" in refusal(found, limited)
    assert "was trained without --stock" in refusal(found, newer, "--stock")
    assert "named CartPole-v1_epoch_2" in refusal(found, released, "--seed", "2")

    shutil.rmtree(older)
    unsaved = prepare("ppo").run_dir  # it takes no freed number, and hides the older runs
    assert f"found no {unsaved}" in refusal(found)
    (unsaved / "flags.json").write_text("{")
    assert "flags.json cannot be read" in refusal(found)


def test_runs_that_start_at_once_get_a_folder_each(prepare, monkeypatch):
    monkeypatch.setattr("common.folders.numbered_folders", lambda first: {})  # none was there yet
    folders = [prepare("dqn", "--num-envs", count).run_dir for count in (1, 2, 3)]
    records = [json.loads((folder / "flags.json").read_text()) for folder in folders]
    assert [record["num_envs"] for record in records] == [1, 2, 3]


@pytest.mark.slow
def test_a_checkpoint_of_the_first_dqn_example_resumes(example, capsys, monkeypatch, tmp_path):
    training = importlib.import_module("common.training")
    curve = {"frames": [10], "returns": [123.0]}

    def with_its_own_modules(trainer, *others):
        weights = trainer.collector.policy[0].state_dict()
        best = {"checked": 10, "frames": 10, "score": 9.0, "weights": weights}
        for name, state in {"curve": curve, "best_network": best}.items():
            saved = SimpleNamespace(state_dict=state.copy, load_state_dict=state.update)
            trainer.register_module(name, saved)
        return curve

    dqn = partial(example, "dqn", "--train-freq", "4", "--learning-starts", "8", "--total-frames")
    with monkeypatch.context() as patch:
        patch.setattr(training.first_release, "register_and_load", with_its_own_modules)
        dqn("20")
    folder = tmp_path / "CartPole-v1_dqn_0"
    (folder / "checkpoints/checkpoint-000000000020").rename(folder / "checkpoint")
    shutil.rmtree(folder / "checkpoints")
    shutil.rmtree(folder / "best")
    drawn, validated, validate = [], [], training.Best.validate
    monkeypatch.setattr(training, "plot", lambda _, returns, *rest: drawn.append(returns))

    def noted(best, frames):
        validated.append(frames)
        validate(best, frames)

    monkeypatch.setattr(training.Best, "validate", noted)
    dqn("160", "--resume")
    dqn("200", "--resume")
    assert "200 transitions, 48 updates" in capsys.readouterr().out
    assert validated == [10, 160, 200]
    assert drawn[0][0] == 123 and drawn[1][: len(drawn[0])] == drawn[0] and len(drawn[0]) > 1


@pytest.mark.parametrize(("name", "rows"), [("ppo", 1024), ("ppo_mujoco", 2048)])
@pytest.mark.slow
def test_ctrl_c_resume_and_evaluate_with_normalisation(name, rows, example, capsys, monkeypatch):
    training, rates, counts = importlib.import_module("common.training"), [], []
    run = training.run

    def interrupted(trainer, args, best, **settings):
        def note(rollout):
            rates.append(trainer.optimizer.param_groups[0]["lr"])
            if name == "ppo":
                counts.append(args.statistics.count)
            else:
                state = best.checkpoint.components["normalizer"].get_extra_state()
                counts.append(max(state[key] for key in state if "count" in key).item())
            if not args.resume:
                signal.raise_signal(signal.SIGINT)

        trainer.num_epochs = 1
        trainer.register_op("pre_steps_log", note)
        run(trainer, args, best, **settings)

    monkeypatch.setattr(training, "run", interrupted)
    hopper = partial(example, name, "--env", "Hopper-v5", "--total-frames", str(2 * rows))
    hopper()
    assert f"Stopped after {rows:,} transitions" in capsys.readouterr().out
    hopper("--resume")
    best = evaluation(capsys)
    assert len(rates) == 2 and rates[1] == rates[0] / 2 and counts[1] > 2 * rows
    hopper("--evaluate")
    assert evaluation(capsys) == best and len(rates) == 2


@pytest.mark.slow
def test_atari_stores_single_frames_and_draws_the_stacks_that_the_policy_saw(
    capsys, example, monkeypatch
):
    training, seen = importlib.import_module("common.training"), []
    run, name = training.run, "ALE/Breakout-v5"
    monkeypatch.setitem(gym.registry, name, replace(gym.spec(name), max_episode_steps=50))

    def watched(trainer, *args, **settings):
        trainer.register_op("batch_process", lambda rollout: seen.append(rollout.clone()))
        run(trainer, *args, **settings)
        seen.append(trainer.replay_buffer)

    monkeypatch.setattr(training, "run", watched)
    flags = "--total-frames 64 --learning-starts 56 --buffer-size 100"
    example("dqn_atari", "--env", name, *flags.split())
    assert "no target sync in the run" in capsys.readouterr().out
    buffer, rows = seen.pop(), torch.cat(seen)
    assert rows["next", "done"].sum() > 3 and buffer.storage[:].bytes() / 64 <= 15_000
    drawn, info = buffer.sample(1000, return_info=True)
    index = info["anchor_index"][::4]
    assert len(index.unique()) == 64  # the first rows of each episode too
    for key in ("stack", ("next", "stack"), "action"):
        assert drawn[key].equal(rows[key][index])
    assert not rows["stack"][:, 0].equal(rows["stack"][:, 3])


# The flags that all examples share are read in one place, so one example stands for all.
BAD_FLAGS = {
    "ppo": [
        "--env CartPol-v1",
        "--env no_such_module:Env-v0",
        "--total-frames 0",
        "--resume",
        "--evaluate",
        "--seed -1",
        "--lr 0",
        "--gamma 99",
        "--device cuda:99",
        "--device abacus",
        "--log-dir a_file",
        "--speed 11",
        "--advantages never",
        "--target-kl nan",
        "--normalize rollout",
        "--minibatches shuffled --advantages in-loss",
    ],
    "recurrent_ppo": ["--advantages never", "--target-kl 0"],
    "dqn": ["--env Pendulum-v1", "--target-sync-every 0", "--target-sync-unit steps"],
    "sac": ["--env CartPole-v1"],
    "ppo_mujoco": ["--env CartPole-v1"],
    "dqn_atari": ["--env CartPole-v1", "--buffer-size 3"],
}
BAD_SCHEDULE = ["--train-freq 2.5", "--gradient-steps 0", "--learning-starts -1", "--num-envs 0"]


@pytest.mark.parametrize("name", BAD_FLAGS)
def test_a_bad_flag_gives_one_line_that_names_it(name, example, refusal, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("a_file").touch()
    for typed in BAD_FLAGS[name] + (BAD_SCHEDULE if name in ("dqn", "sac") else []):
        words = typed.split()
        assert words[0] in refusal(example, name, *words)
    assert list(Path().iterdir()) == [Path("a_file")]


@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.slow
def test_a_loop_without_a_trainer_learns(algorithm, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["own_loop.py", algorithm])
    runpy.run_path(str(ROOT / "examples/own_loop.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 66  # three times a random policy's return
