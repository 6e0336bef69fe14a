"""Draw the README's picture from the tables of whole runs and of Atari in ``benchmarks.md``."""

import re
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {
    "stock TorchRL": "0.75",
    "Stable-Baselines3": "0.45",
    "SBX": "#d9b38c",
    "SBX, once compiled": "#b3773c",
    "torchrl_ext": "#1f5fa8",
}


def speeds(page: str) -> dict[str, dict[str, float]]:
    """Return each library's speed over Stable-Baselines3's, by task."""
    found: dict[str, dict[str, float]] = {}
    for task, library, ratio in re.findall(r"(?m)^\| (.+?) \| (.+?) \| [^|]+ \| ([\d.]+)", page):
        if library in COLOURS:
            found.setdefault(task, {})[library] = float(ratio)
    return found


def draw(folder: Path) -> None:
    tasks = speeds((folder / "benchmarks.md").read_text("utf-8"))
    figure = Figure(figsize=(9, 2.1), layout="constrained")
    panels = figure.subplots(1, len(tasks), sharex=True, sharey=True)
    for axes, (task, ratios) in zip(panels, tasks.items(), strict=True):
        widths = [ratios.get(library, 0) for library in COLOURS]
        bars = axes.barh(list(COLOURS), widths, color=list(COLOURS.values()))
        axes.bar_label(
            bars, [f"{ratio:.1f}" if ratio else "not run" for ratio in widths], padding=2
        )
        axes.set(title=task, xticks=[], xmargin=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False)
    figure.supxlabel("training speed on one CPU thread, with Stable-Baselines3's as 1", size=10)
    figure.savefig(folder / "speed.png", dpi=110)


if __name__ == "__main__":
    draw(Path(__file__).parent)
