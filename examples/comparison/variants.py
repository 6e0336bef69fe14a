"""Turn a command line into the variants to compare, and check them before any run starts.

Only a script knows its flags, so each variant is tried with ``--dry-run``. That refuses a bad value
in the script's own words, and tells how it read the rest: ``1e5`` and ``100,000`` are one setting.
"""

import hashlib
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from common.flags import as_flag, fail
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


@dataclass(eq=False)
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
    description: dict = field(default_factory=dict)

    @property
    def flags(self) -> dict[str, object]:
        """Every flag's value as the script has read it, with defaults, by names such as --lr."""
        return {as_flag(name): value for name, value in self.description["flags"].items()}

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
        env = self.flags.get("--env")
        return f"{self.script.stem} on {env}" if env else self.script.stem


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:10]


def read_variants(
    example: str, flags: dict[str, list[str]], baseline: str | None, jobs: int | None
) -> tuple[str | None, list[Variant]]:
    """Return the compared flag, if any, and the variants. Exit if one cannot run.

    Args:
        example: The name of an example, or the path of a script.
        flags: Its flags. One of them may have several values, and each gives a variant.
        baseline: The command of one more variant, which gets the flags that have a single value.
        jobs: The most dry runs at a time.
    """
    script = find_script(example)
    compared = find_compared_flag(flags)
    shared = dict(flags)
    values = shared.pop(compared, [])
    commands = [as_words(shared | {compared: [value]}) for value in values] or [as_words(shared)]
    variants = [Variant(script.stem, script, command) for command in commands]
    baselines = [] if baseline is None else [read_baseline(baseline, shared)]

    dry_run_all(variants + baselines, jobs)
    for flag in flags:
        if flag not in variants[0].flags:
            fail(f"type {flag} in full. See {script.name} --help")
    match_needs(variants)
    if compared:
        for variant in variants:
            variant.label = str(variant.flags[compared])  # as the script has read it
    variants += baselines
    for first, second in itertools.combinations(variants, 2):
        if first.name == second.name or first.label == second.label:
            fail(f"{second.label} would be compared with itself. Give each value once")
    return compared, variants


def as_words(flags: dict[str, list[str]]) -> list[str]:
    return [word for flag, values in flags.items() for word in (flag, *values)]


def find_script(name: str) -> Path:
    for script in (EXAMPLES / f"{name.removesuffix('.py')}.py", Path(os.path.expanduser(name))):
        if script.is_file():
            return script.resolve()
    fail(f"{name!r} is no example and no script. Try ppo, dqn or sac")


def read_baseline(command: str, shared: dict[str, list[str]]) -> Variant:
    """The variant of ``command``, with those ``shared`` flags that it does not set itself."""
    try:
        name, *words = shlex.split(command)
    except ValueError:
        fail(f"--baseline: cannot read {command!r}. Type a command, such as 'ppo --stock'")
    script = find_script(name)
    own_flags = {word.partition("=")[0] for word in words}
    others = {flag: values for flag, values in shared.items() if flag not in own_flags}
    return Variant(" ".join([script.stem, *words]), script, words + as_words(others))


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
            fail(f"cannot read {word!r}. A value follows its flag, as in: --advantages epoch")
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


def dry_run_all(variants: list[Variant], jobs: int | None) -> None:
    """Give each variant its description, or exit with the first error of a script."""
    print("Checking the flags", file=sys.stderr)
    run = delayed(partial(subprocess.run, capture_output=True, text=True))
    processes = Parallel(n_jobs=jobs or -1, prefer="threads")(
        run([sys.executable, variant.script, *variant.words, "--dry-run"]) for variant in variants
    )
    for variant, process in zip(variants, processes, strict=True):
        name, error = variant.script.name, last_line(process.stderr)
        if process.returncode and "--dry-run" not in error:
            fail(error or f"{name} --dry-run ended with status {process.returncode}")
        try:
            variant.description = json.loads(last_line(process.stdout))
        except ValueError:
            fail(f"{name} cannot be compared, since it does not save its runs as ppo.py does")


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def match_needs(variants: list[Variant]) -> None:
    """Give every variant the flags that one of them cannot do without."""
    needs = {}
    for variant in variants:
        needs |= variant.description["needs"]
    for name, value in needs.items():
        flag = as_flag(name)
        lacking = [variant for variant in variants if variant.flags[flag] != value]
        if lacking:
            print(f"One value needs {flag} {value}, so the others get it too.")
        for variant in lacking:
            variant.words += [flag, value]
            variant.description["flags"][name] = value


def say_what_differs(compared: str | None, variants: list[Variant]) -> None:
    """Print whatever differs among the variants, apart from what their labels say."""
    facts = [
        {"the script": variant.script.name, **variant.flags, **variant.description["notes"]}
        for variant in variants
    ]
    labels = [variant.label for variant in variants]
    lines = []
    for name in dict.fromkeys(itertools.chain(*facts)):
        values = [str(of_variant.get(name)) for of_variant in facts]
        if len(set(values)) > 1 and (name != compared or values != labels):
            pairs = (f"{value} for {label}" for value, label in zip(values, labels, strict=True))
            lines.append(f"  {name}: {', '.join(pairs)}")
    if lines:
        print("The runs also differ in these. To fix a flag, give it one value.", *lines, sep="\n")
    elif compared:
        print(f"The runs differ in {compared} and the seed alone.")
