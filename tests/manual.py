"""The manual's Python snippets, and a way to run each as a reader would.

A snippet runs on the program of "Get started" that its page last linked to, in place of that
program's hooks. Where a page has linked to none, its snippets are one program, in order. A snippet
whose first line is a file name is saved under that name. A text block after a snippet is its
output.
"""

import doctest
import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    if "_build" not in path.parts
}
HOOKS_START = "# The hooks\n"
# Enough for one rollout of PPO, and for DQN to warm up, update and sync its target.
SHORT_RUN = 1024


class Snippet(NamedTuple):
    code: str
    output: str | None
    program: str | None  # "ppo" or "dqn"


def snippets(page: str) -> list[Snippet]:
    text, found = PAGES[page], []
    for block in re.finditer(r"```python\n(.*?)```", text, re.S):
        programs = re.findall(r"start\.md#(ppo|dqn)\)", text[: block.start()])
        output = re.match(
            r"[^#]*?```text\n(.*?)```", text[block.end() :].split("```python")[0], re.S
        )
        found.append(Snippet(block[1], output and output[1], programs[-1] if programs else None))
    return found


def without_hooks(program: str) -> str:
    """Return the code of a program of "Get started", up to its hooks."""
    code = re.search(rf"## {program.upper()}\n.*?```python\n(.*?)```", PAGES["docs/start.md"], re.S)
    return code[1][: code[1].index(HOOKS_START)]


def shortened(code: str, frames: int = SHORT_RUN) -> str:
    return re.sub(r"total_frames=[\d_]+", f"total_frames={frames}", code)


def run(snippet: Snippet, names: dict) -> None:
    """Run a shortened snippet among ``names``, and compare what it prints with the page."""
    if file_name := re.match(r"# (\w+\.py)\n", snippet.code):
        Path(file_name[1]).write_text(snippet.code)
        return
    printed = []
    names["print"] = lambda *values: printed.append(" ".join(map(str, values)) + "\n")
    start = without_hooks(snippet.program) if snippet.program else ""
    exec(shortened(start + snippet.code), names)
    if snippet.output is not None:
        flags, output = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE, "".join(printed)
        matches = doctest.OutputChecker().check_output(snippet.output, output, flags)
        assert matches, f"The page shows:\n{snippet.output}\nbut the snippet prints:\n{output}"
