"""Give a Hydra run what the other examples have: numbers and paths as typed, and its own files."""

import os
import re
from argparse import ArgumentTypeError
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from torchrl.checkpoint import Checkpoint, CheckpointRotation

from common.flags import fail, path, whole
from common.folders import exclusive, new_folder

SWEEP_FLAGS = {"-m", "--multirun", "hydra.mode=MULTIRUN"}
SCIENTIFIC = re.compile(r"(?<=[=,[])\d+(\.\d+)?[eE]\+?\d+(?=[],]|$)")
WITH_COMMAS = re.compile(r"(?<==)[1-9]\d{0,2}(,\d{3})+$")
THOUSANDS = re.compile(r"\d,0\d\d(?=[],]|$)")  # nobody lists 000 or 024 as a value of its own
# The loggers that write to log_dir/exp_name, with their default log_dir.
LOCAL_LOGGERS = {"CSVLogger": "csv_logs", "TensorboardLogger": "tb_logs"}


def spell_for_hydra(arguments: list[str]) -> list[str]:
    """Rewrite ``1e5``, ``100,000`` and ``~/runs``, which Hydra would refuse or misread."""
    sweep = not SWEEP_FLAGS.isdisjoint(arguments)
    spelled = []
    for typed in arguments:
        argument = SCIENTIFIC.sub(in_digits, typed)
        if not sweep:
            argument = WITH_COMMAS.sub(lambda number: number[0].replace(",", ""), argument)
        if THOUSANDS.search(argument):
            fail(f"{typed}: in a list or a sweep, a comma separates values. Type 1_000 for 1,000")
        spelled.append(expand_home(argument))
    return spelled


def in_digits(number: re.Match[str]) -> str:
    """Hydra reads 1e5 as a float, and refuses it where TorchRL's config declares an integer."""
    return f"{float(number[0]):.0f}" if float(number[0]).is_integer() else number[0]


def expand_home(argument: str) -> str:
    """Write out the ``~`` of ``key=~/runs``. Hydra needs quotes around the path in an override."""
    key, equals, value = argument.partition("=~")
    if not equals:
        return argument
    expanded = os.path.expanduser(f"~{value}")
    return f"{key}={expanded}" if key.startswith("-") else f"{key}='{expanded}'"


def read_schedule(config: DictConfig) -> None:
    """Read the counts under ``schedule`` as flags are read. Hydra has no types to check them by."""
    for name, value in config.get("schedule", {}).items():
        try:
            config.schedule[name] = whole(least=0)(str(value))
        except ArgumentTypeError as error:
            fail(f"schedule.{name}: {error}")


def choose_checkpoints(config: DictConfig) -> Path | None:
    """Give each job of a sweep its own ``checkpoints``, and return the save to go on from."""
    trainer = config.trainer
    if trainer.save_trainer_file or trainer.get("checkpoint_rotation"):  # these save in its place
        hooks = trainer.hooks or []
        trainer.hooks = [hook for hook in hooks if not hook["_target_"].endswith("ResumeHook")]
        return None
    if "checkpoints" not in config:
        return None
    job = OmegaConf.select(HydraConfig.get(), "job.num", default="")
    config.checkpoints = str(path(config.checkpoints) / str(job))
    return CheckpointRotation(config.checkpoints, keep_last=1).latest()


@contextmanager
def separate_outputs(trainer: DictConfig, save: Path | None) -> Iterator[None]:
    """Keep the logs and checkpoints that the ``trainer`` config names from any other run's.

    A run that goes on from a ``save`` keeps the logs that it had.
    """
    logger = OmegaConf.select(trainer, "logger._target_", default="").rpartition(".")[2]
    if logger in LOCAL_LOGGERS:
        log_dir = path(trainer.logger.log_dir or LOCAL_LOGGERS[logger])
        saved = save and Checkpoint.read_component(save, "logger", default=None)
        if saved:
            logs = log_dir / saved["exp_name"]
        else:
            logs = new_folder(log_dir / trainer.logger.exp_name)
        trainer.logger.log_dir, trainer.logger.exp_name = str(logs.parent), logs.name
        print(f"The logs are in {logs}")
    if directory := OmegaConf.select(trainer, "checkpoint_rotation.directory"):
        trainer.checkpoint_rotation.directory = str(new_folder(path(directory)))
        print(f"The checkpoints are in {trainer.checkpoint_rotation.directory}")
    if trainer.save_trainer_file is None:
        yield
        return
    checkpoint = path(trainer.save_trainer_file)
    trainer.save_trainer_file = str(checkpoint)
    with exclusive(checkpoint):
        if checkpoint.exists():
            fail(
                f"trainer.save_trainer_file: {checkpoint} exists. Name a new file, or one in each "
                "run's own folder: 'trainer.save_trainer_file=${hydra:runtime.output_dir}/trainer'"
            )
        yield
