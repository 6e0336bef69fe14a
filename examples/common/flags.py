"""Read an example's flags as people type them, and report a bad one in one line."""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

Args = argparse.Namespace
WITH_SEPARATORS = re.compile(r"[1-9]\d{0,2}([, ]\d{3})+")
AMBIGUOUS = re.compile(r"\d{1,3}\.000")  # 100.000 is 100 in some countries, and 100000 in others


def fail(message: str) -> NoReturn:
    """Print ``message`` on one line, and exit as argparse does for a bad flag."""
    print(f"{Path(sys.argv[0]).name}: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(2)


def as_flag(name: str) -> str:
    """The flag that argparse keeps under ``name``: ``--train-freq`` for ``train_freq``."""
    return f"--{name.replace('_', '-')}"


def read_number(text: str) -> float:
    """The number in ``text``, or NaN, which is in no range, if it holds anything else."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def whole(unit: str = "", least: int = 1, most: float = math.inf) -> Callable[[str], int]:
    """A flag's type that takes 100000, 100,000, 100_000 and 1e5."""
    wanted = f"a whole number of {unit}" if unit else "a whole number"
    limits = f"from {least} to {most:,}" if most < math.inf else f"at least {least}"

    def read(typed: str) -> int:
        text = typed.strip()
        if WITH_SEPARATORS.fullmatch(text):
            text = re.sub("[, ]", "", text)
        number = read_number(text)
        if least <= number <= most and number.is_integer() and not AMBIGUOUS.fullmatch(text):
            return int(number)
        raise argparse.ArgumentTypeError(
            f"got {typed!r}. Type {wanted} ({limits}) with no unit or decimals, "
            "such as 4, 100000 or 1e5"
        )

    return read


def positive(text: str) -> float:
    """A flag's type for a finite number above 0."""
    number = read_number(text)
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"got {text!r}. Type a number above 0, such as 0.02")
    return number


def discount(text: str) -> float:
    """A flag's type for a number from 0 to 1."""
    number = read_number(text)
    if not 0 <= number <= 1:
        raise argparse.ArgumentTypeError(f"got {text!r}. Type a number from 0 to 1, such as 0.99")
    return number


def path(text: str) -> Path:
    """A flag's type for a path. A shell leaves the ~ as it is in ``--log-dir=~/runs``."""
    return Path(os.path.expanduser(text)).absolute()


class Parser(argparse.ArgumentParser):
    """Has the ``--seed`` of every example, and shows each default as it can be typed."""

    def __init__(self, description: str) -> None:
        super().__init__(description=description)
        seed = whole(least=0, most=2**32 - 1)
        self.add("--seed", "The seed of the random numbers", type=seed, default=0)

    def add(self, flag: str, meaning: str, **options: object) -> None:
        """Add ``flag``. Its help is ``meaning``, followed by the default if it has one."""
        default = f" (default: {options['default']})" if "default" in options else ""
        self.add_argument(flag, help=f"{meaning}{default}.", **options)

    def parse_args(self) -> Args:
        args, unknown = self.parse_known_args()
        if unknown:
            fail(f"cannot read {' '.join(unknown)!r}. See --help. A number takes no unit or spaces")
        return args

    def error(self, message: str) -> NoReturn:
        fail(message)


class RunParser(Parser):
    """Has the flags of every example that saves its runs.

    Args:
        description: The first line of ``--help``.
        total_frames: The default of ``--total-frames``.
        validate_every: That of ``--validate-every``.
        **defaults: Those of ``lr`` and ``gamma``. Leave them out if they depend on the task.
    """

    def __init__(
        self, description: str, total_frames: int, validate_every: int, **defaults: float
    ) -> None:
        super().__init__(description)
        self.add(
            "--total-frames",
            "Transitions to collect, rounded up to whole rollouts",
            type=whole("transitions"),
            default=total_frames,
        )
        self.add(
            "--validate-every",
            "Transitions between the validations that pick the best network",
            type=whole("transitions"),
            default=validate_every,
        )
        for name, meaning, read in [
            ("lr", "Adam's learning rate", positive),
            ("gamma", "The discount factor", discount),
        ]:
            if name in defaults:
                self.add(f"--{name}", meaning, type=read, default=defaults[name])
            else:
                self.add(f"--{name}", f"{meaning}. The default depends on --env", type=read)
        self.add("--device", "The device that the networks run on", default="cpu")
        self.add("--stock", "Use TorchRL's own collection and update", action="store_true")
        self.add("--log-dir", "Where each run gets a new folder", type=path, default="runs")
        run = {"nargs": "?", "const": True, "type": path, "metavar": "FOLDER"}
        self.add("--resume", "Go on with the newest run with these flags, or with FOLDER", **run)
        self.add("--evaluate", "Play the best policy of that run, without training", **run)
        self.add("--dry-run", "Check the flags, print them as JSON, and stop", action="store_true")
