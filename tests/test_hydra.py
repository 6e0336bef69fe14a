"""The Hydra configs, the program that runs them, and the snippets of their page."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import hydra
import pytest
import torch
import torchrl.trainers.algorithms.configs  # noqa: F401
from omegaconf import OmegaConf
from torchrl.trainers import Trainer

from tests import watch
from torchrl_ext import EpisodeStatsHook, LoopCheckHook, TargetKLHook

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "examples/configs"
PAGE = (ROOT / "docs/hydra.md").read_text("utf-8")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:init_random_frames")]


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    """The configs save their runs under the working directory."""
    monkeypatch.chdir(tmp_path)


def build(name, *overrides, **parts):
    with hydra.initialize_config_dir(str(CONFIGS), version_base=None):
        config = hydra.compose(name, ["trainer.progress_bar=false", *overrides])
    parts.setdefault("hooks", [hydra.utils.instantiate(hook) for hook in config.trainer.hooks])
    hooks = {type(hook): hook for hook in parts["hooks"]}
    return hydra.utils.instantiate(config.trainer, **parts), hooks


def assert_nothing_found(check):
    assert check.findings == []
    assert re.search(r"held +acting: .*the learner's weights", str(check))


def largest_first_log_ratio(trainer):
    """Train, and compare the first rollout's log-probabilities with the loss's actor's."""
    found = []

    def compare(rollout):
        now = trainer.loss_module.actor_network.get_dist(rollout.clone())
        found.append(now.log_prob(rollout["action"]).detach() - rollout["action_log_prob"])

    trainer.register_op("pre_steps_log", compare)
    trainer.train()
    return found[0].abs().max()


def test_ppo_collects_its_first_rollout_with_the_loss_s_weights():
    trainer, hooks = build(
        "ppo",
        "trainer.total_frames=1024",
        "trainer.collector.frames_per_batch=512",
        "trainer.num_epochs=2",
    )
    assert largest_first_log_ratio(trainer) < 1e-6
    assert_nothing_found(hooks[LoopCheckHook])
    assert hooks[EpisodeStatsHook].returns == hooks[EpisodeStatsHook].lengths != []


def test_without_a_value_hook_it_does_not():
    short = "trainer.total_frames=32", "trainer.collector.frames_per_batch=32"
    trainer, _ = build("ppo", *short, "trainer.num_epochs=1", hooks=[])
    assert largest_first_log_ratio(trainer) > 0.01


def test_dqn_acts_with_the_loss_s_network_and_the_annealed_epsilon():
    trainer, hooks = build(
        "dqn",
        "trainer.total_frames=1024",
        "trainer.annealing_num_steps=512",
        "schedule.learning_starts=0",
        "schedule.gradient_steps=16",
    )
    explored = []

    def compare(rollout):
        best = trainer.loss_module.value_network(rollout.select("observation"))
        torch.testing.assert_close(rollout["action_value"], best["action_value"])
        explored.append((rollout["action"] != best["action"]).float().mean().item())

    trainer.register_op("pre_steps_log", compare)
    trainer.train()
    # Epsilon is 1, 0.52 and then 0.04, and half of the random actions are not the best one.
    assert explored == pytest.approx([0.5, 0.26, 0.02, 0.02], abs=0.1)
    assert_nothing_found(hooks[LoopCheckHook])
    assert trainer.optimizer.defaults["eps"] == 1e-8


@pytest.fixture
def run(monkeypatch):
    """Run the program, and return its trainer. Without ``train`` it stops before it collects."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    # Hydra's set-up of logging would outlast the test.
    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    stock_train = Trainer.train

    def run(arguments, train=True):
        trainers = []

        def note_and_train(trainer):
            trainers.append(trainer)
            if train:
                stock_train(trainer)

        monkeypatch.setattr(Trainer, "train", note_and_train)
        monkeypatch.setattr(sys, "argv", ["with_hydra.py", *shlex.split(arguments), *quiet])
        runpy.run_path(str(ROOT / "examples/with_hydra.py"), run_name="__main__")
        return trainers[0] if trainers else None

    return run


@pytest.mark.filterwarnings("ignore:.*latest versioned environment")
def test_a_run_repeats_however_its_numbers_are_written(run, capsys):
    short = "--config-name dqn schedule.train_freq=50 schedule.gradient_steps=2 "
    clean = run(short + "trainer.total_frames=350 schedule.learning_starts=50 num_cells=[10,20]")
    typed = run(
        short + "trainer.total_frames=3.5e2 schedule.learning_starts=5E1 num_cells=[1e1,2e+1] "
        r"trainer.optimizer.lr=\'0.0023\' trainer.replay_buffer.batch_size=\'64\' "
        "trainer.replay_buffer.storage.max_size=100,000 task=CartPole"
    )
    assert typed.collected_frames == 350 and typed.replay_buffer.storage.max_size == 100_000
    assert torch.equal(watch.weights(typed), watch.weights(clean))
    first, second = re.findall(r"training episodes: (\S+)", capsys.readouterr().out)
    assert first == second


def test_a_run_goes_on_in_the_folder_that_is_named_and_in_its_own_logs(run):
    short = "--config-name dqn schedule.train_freq=50 schedule.gradient_steps=2 num_cells=[4] "
    short += "schedule.learning_starts=50 +logger@trainer.logger=csv trainer.logger.exp_name=logs "
    short += "trainer.logger.log_dir=. trainer.total_frames="
    whole = run(short + "200")
    run(short + "100 checkpoints=saved")
    resumed = run(short + "200 checkpoints=saved")
    assert torch.equal(watch.weights(resumed), watch.weights(whole))
    first, second = (path.read_text() for path in Path().glob("logs*/scalars/episode/return.csv"))
    assert first == second


def test_the_jobs_of_a_sweep_save_apart(run):
    tiny = "trainer.total_frames=32 trainer.collector.frames_per_batch=32 trainer.num_epochs=1"
    run(f"--multirun num_cells=[4],[8] {tiny} trainer.hooks.3.on_finding=warn checkpoints=saved")
    assert sorted(path.parent.name for path in Path().glob("saved/*/checkpoint-*")) == ["0", "1"]


def test_a_count_with_a_fraction_is_refused_by_name(run, capsys):
    with pytest.raises(SystemExit):
        run("trainer.total_frames=1.25e1")
    assert re.search(r"'12.5'.*Integer\s+full_key: trainer.total_frames", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (
            "--config-name dqn 'schedule.train_freq=4 step'",
            "train_freq: got '4 step'. Type a whole",
        ),
        ("--multirun trainer.total_frames=100,000", "Type 1_000 for 1,000"),
        ("num_cells=[1,024]", "Type 1_000 for 1,000"),
        (f"trainer.save_trainer_file={CONFIGS.name}", "exists. Name a new file"),
    ],
)
def test_a_setting_that_would_go_wrong_says_what_to_type(arguments, advice, run, capsys):
    Path(CONFIGS.name).mkdir()
    with pytest.raises(SystemExit):
        run(arguments, train=False)
    [line] = capsys.readouterr().err.splitlines()
    assert advice in line


def test_runs_share_no_folder_and_a_tilde_is_the_home_folder(run, monkeypatch, tmp_path):
    home = tmp_path / "home (mine)"
    monkeypatch.setenv("HOME", str(home))
    logging = (
        "+logger@trainer.logger=csv trainer.logger.exp_name=first trainer.logger.log_dir=~/logs"
    )
    rotation = "{_target_:torchrl.checkpoint.CheckpointRotation,directory:saved,keep_last:1}"
    saving = f"++trainer.checkpoint_rotation={rotation}"
    saving += " ++trainer.checkpoint={_target_:torchrl.checkpoint.Checkpoint}"
    run(f"--multirun num_cells=[4],[8] {logging} {saving}", train=False)
    assert {path.name for path in (home / "logs").iterdir()} == {"first", "first_run2"}
    assert {path.name for path in Path().iterdir()} == {home.name, "runs", "saved", "saved_run2"}


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_runs_that_start_in_the_same_second_get_two_folders(name):
    def folder():
        with hydra.initialize_config_dir(str(CONFIGS), version_base=None):
            return hydra.compose(name, return_hydra_config=True).hydra.run.dir

    assert len({folder() for _ in range(3)}) == 3


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_typing_every_setting_s_default_changes_nothing(name, run, capsys):
    def settings(node, path):
        if isinstance(node, dict | list):
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                yield from settings(child, [*path, str(key)])
        elif isinstance(node, int | float | str) and "$" not in str(node):
            yield f"{'.'.join(path)}={node}"

    def shown(arguments):
        run(f"--config-name {name} --cfg job {arguments}")
        return OmegaConf.to_container(OmegaConf.create(capsys.readouterr().out))

    written = OmegaConf.to_container(OmegaConf.load(CONFIGS / f"{name}.yaml"))
    del written["defaults"], written["hydra"]
    typed = list(settings(written, []))
    assert "trainer.total_frames=50000" in typed
    plain = shown("")
    assert plain["task"] == "CartPole-v1" and shown(" ".join(typed)) == plain


def test_the_page_s_commands_and_settings_build_trainers(run):
    commands = re.findall(r"^python examples/with_hydra.py (.*)", PAGE, re.M)
    settings = re.findall(r"\| `(.*=.*)` \|", PAGE)
    for_dqn = [setting for setting in settings if setting.startswith("schedule")]
    for_ppo = [setting for setting in settings if setting not in for_dqn]
    assert (len(commands), len(for_ppo), len(for_dqn)) == (3, 6, 1)
    dqn = run(" ".join([commands[1], *for_dqn]), train=False)
    ppo = run(" ".join([commands[2], *for_ppo]), train=False)

    assert (dqn.total_frames, dqn.collector.frames_per_batch) == (10_000, 4)
    shapes = [tuple(param.shape) for param in ppo.loss_module.actor_network.parameters()]
    assert shapes[::2] == [(128, 6), (128, 128), (3, 128)]  # Acrobot's sizes
    assert ppo.optimizer.defaults["lr"] == 3e-4 and Path("runs/first").is_dir()


def test_the_page_s_snippets_run():
    [program] = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    [hooks] = re.findall(r"```yaml\n(.*?)```", PAGE, re.S)
    config = OmegaConf.load(CONFIGS / "ppo.yaml")
    config.trainer.progress_bar = False
    Path("configs").mkdir()
    OmegaConf.save(config, "configs/ppo.yaml")
    names = {}
    exec(program, names)
    assert names["trainer"].collected_frames == 1024
    assert {int(state["step"]) for state in names["trainer"].optimizer.state.values()} == {40}

    _, limit = hydra.utils.instantiate(OmegaConf.create(hooks).trainer.hooks)
    assert isinstance(limit, TargetKLHook) and limit.target_kl == 0.02
