"""Start or resume a run, train it, and report what it has learnt.

An example calls :func:`start` with its flags, builds its trainer with :func:`log_settings`, and
hands that to :func:`run`.
"""

import json
import shlex
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import gymnasium as gym
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from torchrl.checkpoint import CheckpointError
from torchrl.record import TensorboardLogger
from torchrl.trainers import Trainer

from common import first_release
from common.console import hide_routine_warnings
from common.environments import MakeGym, full_id
from common.evaluation import Best, summary
from common.flags import Args, fail
from common.folders import SAVES, find_run, is_training, new_run
from common.results import Clock, describe, learning_curve, write_result
from torchrl_ext import EpisodeStatsHook, ResumeHook, explain


def start(
    args: Args,
    label: str,
    make_env: MakeGym,
    *,
    task_settings: Callable[[str], Mapping[str, object]] | None = None,
    needs: Mapping[str, str] | None = None,
    notes: Mapping[str, str] | None = None,
) -> gym.Env:
    """Check the flags, choose the run's folder and seed torch. With ``--dry-run``, print and exit.

    It writes ``args.env`` in full, and sets ``args.run_dir`` and ``args.description``.

    Args:
        args: The example's flags.
        label: The name of the folder. It may hold flags, as ``"{env}_dqn"`` does.
        make_env: Builds the task, and raises ``ValueError`` if the example cannot train on it.
        task_settings: Gives the settings for the id of a task, which become ``args.settings``.
            Their ``lr`` and ``gamma`` are the defaults of those flags.
        needs: Flags that this run cannot do without. ``compare.py`` gives them to the runs that it
            compares with this one, so that they differ in nothing else.
        notes: What follows from the flags, and no flag can undo. ``compare.py`` prints the notes
            that differ among its runs.

    Returns:
        A closed environment, for its spaces.
    """
    hide_routine_warnings()
    typed = Args(**vars(args))
    check_device(args.device)
    env = check_task(args, make_env)
    settings = fill_in_defaults(args, task_settings)
    description = describe(args)
    if args.dry_run:
        print(json.dumps(description | {"needs": needs or {}, "notes": notes or {}}))
        sys.exit()

    name, typed_name = folder_name(label, args), folder_name(label, typed)
    if args.evaluate or args.resume:
        args.run_dir = find_run(args, [name, typed_name])
        # The first release took --env Acrobot for a task with no settings of its own, and named
        # the folder as it was typed. Such a run keeps the settings that it was trained with.
        if args.run_dir.name == typed_name != name:
            vars(args).update(vars(typed))
            settings = fill_in_defaults(args, task_settings)
    else:
        args.run_dir = new_run(args, name)
    args.settings, args.description = settings, description
    print(f"The run's folder is {args.run_dir}")
    torch.set_num_threads(1)  # small networks lose more to threads than they gain
    torch.manual_seed(args.seed)
    return env


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        fail(f"--device {device} is not available here. Try --device cpu")


def check_task(args: Args, make_env: MakeGym) -> gym.Env:
    """Write ``args.env`` in full, and return its environment if the example can train on it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if "env" in args:
                args.env = full_id(args.env)
            env = make_env()
    except (gym.error.Error, ImportError, ValueError, NotImplementedError) as error:
        fail(f"--env {args.env}: {error}")
    env.close()
    return env


def fill_in_defaults(
    args: Args, task_settings: Callable[[str], Mapping[str, object]] | None
) -> Mapping[str, object]:
    """Give ``--lr`` and ``--gamma`` the task's own values unless typed, and return its settings."""
    settings = task_settings(args.env) if task_settings else {}
    for flag in ("lr", "gamma"):
        if getattr(args, flag) is None:
            setattr(args, flag, settings[flag])
    return settings


def folder_name(label: str, args: Args) -> str:
    return f"{label.format(**vars(args))}_{args.seed}".replace("/", "-")


def log_settings(args: Args) -> dict[str, object]:
    """Return arguments for any of TorchRL's trainers. With ``--evaluate``, it writes nothing."""
    if args.evaluate:
        return {"progress_bar": False}
    if is_training(args.run_dir):  # ResumeHook would say so too late: a logger writes at once
        fail(f"{args.run_dir} belongs to a run that is still training. Stop that run first")
    return {
        "logger": TensorboardLogger(args.run_dir.name, log_dir=str(args.run_dir.parent)),
        "log_interval": 100,
        "enable_logging": False,
        "progress_bar": sys.stderr.isatty(),  # without it, EpisodeStatsHook prints plain lines
    }


def run(trainer: Trainer, args: Args, best: Best) -> None:
    """Train or resume, then evaluate and draw the curve. With ``--evaluate``, only evaluate.

    Args:
        trainer: One with its hooks registered. This adds saving, validation and episode returns.
        args: The flags, as :func:`start` has completed them.
        best: Keeps the network that does best on validation.
    """
    if args.evaluate:
        best.report()
        return
    stats = EpisodeStatsHook()
    ResumeHook(args.run_dir / SAVES, every=max(10_000, args.total_frames // 10)).register(trainer)
    try:
        earlier = first_release.register_and_load(trainer, stats, best, args.run_dir)
        print(explain(trainer), flush=True)
        clock = time_and_validate(trainer, args.run_dir, best, args.validate_every)
        trainer.train()  # Ctrl-C ends the rollout, and saves
    except (ValueError, CheckpointError) as error:
        if trainer.collected_frames or not args.resume:  # it is not the load that has failed
            raise
        fail(f"--resume: {error}")
    trainer.logger.experiment.close()

    is_complete = trainer.collected_frames >= trainer.total_frames
    if not is_complete:
        print(f"\nStopped after {trainer.collected_frames:,} transitions.")
        print(f"To go on, add --resume {shlex.quote(str(args.run_dir))}")
    best.validate(trainer.collected_frames)
    last_returns = best.evaluate()
    print(f"\nThe last network's return: {summary(last_returns)}")
    best_return = best.report(last_returns)

    episodes = earlier["frames"] + stats.transitions, earlier["returns"] + stats.returns
    picture = plot(*episodes, trainer.collected_frames, best_return, args.run_dir)
    print(f"Learning curve: {picture}")
    if is_complete:
        last_return = last_returns.mean().item()
        write_result(args, clock, *episodes, last_return=last_return, best_return=best_return)


def time_and_validate(trainer: Trainer, run_dir: Path, best: Best, every: int) -> Clock:
    """Validate every so many transitions, and return a clock that times all the rest."""
    clock = Clock(run_dir, trainer.total_frames)

    def time_and_validate_rollout() -> None:
        frames = trainer.collected_frames
        clock.tick(frames)
        before = frames - trainer.collector.requested_frames_per_batch
        if frames // every > before // every:
            with clock.paused():
                best.validate(frames)

    trainer.register_op("post_steps", time_and_validate_rollout)
    return clock


def plot(
    episode_ends: list[int], returns: list[float], transitions: int, best: float, folder: Path
) -> Path:
    """Draw each training episode's return, their smoothed mean, and the ``best`` evaluation."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(episode_ends, returns, ".", markersize=3, alpha=0.25, label="training episodes")
    curve = learning_curve(episode_ends, returns, transitions)
    axes.plot(*curve, color="C0", linewidth=2.5, label="their mean")
    axes.axhline(best, color="C1", linestyle="--", label=f"best network, evaluated: {best:,.0f}")
    axes.set(title=folder.name, xlabel="transitions", ylabel="return", xlim=(0, transitions))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    path = folder / "learning_curve.png"
    figure.savefig(path, dpi=120)
    return path
