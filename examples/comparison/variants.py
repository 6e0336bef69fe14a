"""Turn a command line into the variants to compare, and check them before any run starts.

Only a script knows its flags, so each variant is tried with ``--dry-run``. That refuses a bad value
in the script's own words, and tells how it read the rest: ``1e5`` and ``100,000`` are one setting.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from common.flags import fail
from joblib import Parallel, delayed

EXAMPLES = Path(__file__).resolve().parents[1]
# The flags of an example that a comparison cannot pass on, and what to do instead.
RESERVED = {
    "--seed": "Type --seeds 5 for the seeds 0 to 4",
    "--resume": "Run the same command again, and it goes on by itself",
    "--evaluate": "Every run is evaluated when it ends",
    "--dry-run": "The flags are always checked before any run starts",
}
LIST_WITH_COMMAS = re.compile(r"\d+(,[1-9]\d*)+")  # 16,128 may be two values, and 16,000 is one
THOUSANDS = re.compile(r"0\d\d")  # the second half of 100 000


@dataclass(frozen=True, eq=False)
class Variant:
    """A script with all its flags but the seed.

    Attributes:
        label: Its name in the report, such as ``"epoch"``.
        script: The script's absolute path.
        words: The command line that follows the script.
        description: What ``--dry-run`` printed: ``flags``, ``code``, ``needs`` and ``notes``.
    """

    label: str
    script: Path
    words: list[str]
    description: dict

    @property
    def settings(self) -> dict:
        """What a run must report for its result to count as this variant's."""
        return {key: self.description[key] for key in ("flags", "code")}

    @property
    def name(self) -> str:
        """The folder of its runs. Other flags or other code give another, so results never mix."""
        return f"{self.script.stem}-{digest(self.settings)}"

    @property
    def title(self) -> str:
        env = self.description["flags"].get("env")
        return f"{self.script.stem} on {env}" if env else self.script.stem


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:10]


def read_variants(
    example: str, words: list[str], baseline: str | None, jobs: int | None
) -> tuple[str | None, list[Variant]]:
    """Return the name of the compared flag, if any, and the variants. Exit if one cannot run.

    Args:
        example: The name of an example, or the path of a script.
        words: Its flags. One of them may have several values, and each gives a variant.
        baseline: The command of one more variant, which gets the flags that have a single value.
        jobs: The most dry runs at a time.
    """
    script = find_script(example)
    flags = group_by_flag(words)
    compared = find_compared_flag(flags)
    values = flags.pop(compared, [])
    shared = [word for flag, typed in flags.items() for word in (flag, *typed)]
    commands = [(script, [*shared, compared, value]) for value in values] or [(script, shared)]
    own_count = len(commands)
    if baseline is not None:
        baseline_script, baseline_words = read_baseline(baseline)
        commands.append((baseline_script, [*baseline_words, *shared]))

    descriptions = dry_run_all(commands, jobs)
    for flag in filter(None, [compared, *flags]):
        if attribute(flag) not in descriptions[0]["flags"]:
            fail(f"type {flag} in full. See {script.name} --help")
    match_needs(commands[:own_count], descriptions[:own_count])

    read = [description["flags"].get(attribute(compared or "")) for description in descriptions]
    labels = [str(value) for value in read[:own_count]] if compared else [script.stem]
    if baseline is not None:
        labels.append(" ".join([baseline_script.stem, *baseline_words]))
    variants = [
        Variant(label, *command, description)
        for label, command, description in zip(labels, commands, descriptions, strict=True)
    ]
    names = [variant.name for variant in variants]
    for variant in variants:
        if names.count(variant.name) > 1 or labels.count(variant.label) > 1:
            fail(f"{variant.label} would be compared with itself. Give each value once")
    return compared and compared.removeprefix("--"), variants


def attribute(flag: str) -> str:
    """The name under which argparse keeps ``flag``: ``train_freq`` for ``--train-freq``."""
    return flag.removeprefix("--").replace("-", "_")


def find_script(name: str) -> Path:
    for script in (EXAMPLES / f"{name.removesuffix('.py')}.py", Path(os.path.expanduser(name))):
        if script.is_file():
            return script.resolve()
    fail(f"{name!r} is no example and no script. Name one first, as in: ppo --lr 1e-3 3e-4")


def read_baseline(command: str) -> tuple[Path, list[str]]:
    try:
        script, *words = shlex.split(command)
    except ValueError:
        fail(f"--baseline: cannot read {command!r}. Type a command, such as 'ppo --stock'")
    return find_script(script), words


def group_by_flag(words: list[str]) -> dict[str, list[str]]:
    """Return each flag with the values that follow it."""
    flags: dict[str, list[str]] = {}
    values = None
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            if flag in RESERVED:
                fail(f"a comparison takes no {flag}. {RESERVED[flag]}")
            if flag in flags:
                fail(f"{flag} is given twice. Type it once, with a space between its values")
            values = flags[flag] = [value] if equals else []
        elif values is None:
            fail(f"cannot read {word!r}. A value follows its flag, and --seeds takes one count")
        else:
            values.append(word)
    return flags


def find_compared_flag(flags: dict[str, list[str]]) -> str | None:
    """Return the one flag that has several values, and refuse what could be read in two ways."""
    several = [flag for flag, values in flags.items() if len(values) > 1]
    for flag, values in flags.items():
        if any(THOUSANDS.fullmatch(value) for value in values[1:]):
            fail(f"{flag} {' '.join(values)}: a space separates values. Type 1_000 for 1 000")
        if not several and any(LIST_WITH_COMMAS.fullmatch(value) for value in values):
            fail(f"{flag} {values[0]}: put spaces between values, or type one without commas")
    if len(several) > 1:
        fail(f"{' and '.join(several)} have several values. Compare one flag at a time")
    return several[0] if several else None


def dry_run_all(commands: list[tuple[Path, list[str]]], jobs: int | None) -> list[dict]:
    """Return what each script says of its flags, or exit with the first one's error."""
    print("Checking the flags", file=sys.stderr)
    parallel = Parallel(n_jobs=jobs or -1, prefer="threads")
    processes = parallel(
        delayed(subprocess.run)(
            [sys.executable, script, *words, "--dry-run"], capture_output=True, text=True
        )
        for script, words in commands
    )
    descriptions = []
    for (script, _), process in zip(commands, processes, strict=True):
        error = process.stderr.strip().rpartition("\n")[2]
        if process.returncode and "--dry-run" not in error:
            fail(error or f"{script.name} --dry-run ended with status {process.returncode}")
        try:
            descriptions.append(json.loads(process.stdout.strip().rpartition("\n")[2]))
        except ValueError:
            fail(f"{script.name} cannot be compared, as it does not save its runs as ppo.py does")
    return descriptions


def match_needs(commands: list[tuple[Path, list[str]]], descriptions: list[dict]) -> None:
    """Give every variant the flags that one of them cannot do without, in place."""
    needs = {name: value for entry in descriptions for name, value in entry["needs"].items()}
    for name, value in needs.items():
        if all(description["flags"][name] == value for description in descriptions):
            continue
        flag = f"--{name.replace('_', '-')}"
        print(f"One value needs {flag} {value}, so all get it, and differ in nothing else.")
        for (_, words), description in zip(commands, descriptions, strict=True):
            words += [flag, value]
            description["flags"][name] = value


def say_what_differs(compared: str | None, variants: list[Variant]) -> None:
    """Print whatever differs among the variants beside the compared flag."""
    facts = [
        {
            f"--{name.replace('_', '-')}": value
            for name, value in variant.description["flags"].items()
        }
        | variant.description["notes"]
        | {"the script": variant.script.name}
        for variant in variants
    ]
    lines = []
    for name in dict.fromkeys(name for entry in facts for name in entry):
        values = [entry.get(name) for entry in facts]
        if name != f"--{compared}" and values.count(values[0]) < len(values):
            pairs = zip(values, variants, strict=True)
            lines.append(f"  {name}: " + ", ".join(f"{a} for {b.label}" for a, b in pairs))
    if lines:
        print("These differ too. To hold a flag fixed, give it one value.", *lines, sep="\n")
    elif compared:
        print(f"The runs differ in --{compared} and the seed alone.")
