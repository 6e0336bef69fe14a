"""Report a comparison: a table, what lies within noise, two CSV files and a picture.

Seeds are summarised by their interquartile mean (IQM), the mean of the middle half, which one lucky
or collapsed run cannot move far. Its interval is a percentile bootstrap over the seeds.
"""

import csv
import itertools
import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy import stats

# The key in a run's result, and its heading.
MEASURES = {
    "last_return": "last network",
    "best_return": "best network",
    "training_return": "while training",
    "cpu_seconds": "CPU seconds",
}
CURVE_COLUMNS = ["transitions", "cpu_seconds", "return"]
RESAMPLES = 5_000
SIGNIFICANCE = 0.05
LEGEND = """\
Each figure is an interquartile mean over seeds, with its 95% bootstrap interval. The networks'
returns are from new episodes without exploration. "While training" is the mean height of the
learning curve. CPU seconds are those of training on one thread, without validation."""


def iqm(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """The mean without the top and the bottom quarter: of five values, the middle three."""
    return stats.trim_mean(values, 0.25, axis=axis)


def iqm_with_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the IQM of ``[seeds, ...]`` over seeds, and the ends of its 95% interval.

    The ends are NaN for a single seed, which says nothing of the spread.
    """
    middle = iqm(values)
    if len(values) < 2:
        return middle, middle * np.nan, middle * np.nan
    interval = stats.bootstrap(
        (values,), iqm, n_resamples=RESAMPLES, method="percentile", rng=0
    ).confidence_interval
    return middle, interval.low, interval.high


def p_value(first: np.ndarray, second: np.ndarray) -> float:
    """How often dealing the runs to the two sides at random gives as large a gap between IQMs.

    A bootstrap interval of a few seeds is too narrow to decide by. A permutation test holds for
    any number, and so never finds a difference with fewer than four seeds on each side.
    """
    if min(len(first), len(second)) < 2:
        return 1.0

    def gap(left: np.ndarray, right: np.ndarray, axis: int) -> np.ndarray:
        return abs(iqm(left, axis) - iqm(right, axis))

    test = stats.permutation_test(
        (first, second), gap, n_resamples=RESAMPLES, alternative="greater", rng=0
    )
    return float(test.pvalue)


def number(value: float) -> str:
    """Three significant digits, but no fewer than the whole part has."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def summary(values: np.ndarray) -> str:
    middle, low, high = iqm_with_interval(values)
    if math.isnan(middle):
        return "none"
    return (
        number(middle) if math.isnan(low) else f"{number(middle)} ({number(low)} to {number(high)})"
    )


def column(runs: list[dict], key: str) -> np.ndarray:
    return np.array([run[key] for run in runs], dtype=float)


def table(groups: dict[str, list[dict]], heading: str) -> str:
    """A Markdown table with a row for each variant."""
    rows = [[heading, "seeds", *MEASURES.values()]]
    for label, runs in groups.items():
        rows.append([label, str(len(runs)), *(summary(column(runs, key)) for key in MEASURES)])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in rows)
    return "\n".join(f"| {line} |" for line in lines)


def verdicts(groups: dict[str, list[dict]]) -> str:
    """Say for each pair of variants, and each measure, whether they differ beyond noise."""
    lines = []
    for first, second in itertools.combinations(groups, 2):
        lines.append(f"{second} against {first}:")
        for key, heading in MEASURES.items():
            before, after = column(groups[first], key), column(groups[second], key)
            if np.isnan([*before, *after]).any():  # as when a run was too short to end an episode
                continue
            gap = iqm(after) - iqm(before)
            p = p_value(before, after)
            verdict = "beyond noise" if p < SIGNIFICANCE else "within noise"
            size = f"{number(abs(gap))} {'more' if gap > 0 else 'less'}" if gap else "the same"
            lines.append(f"  {heading:<15} {size:<12} {verdict} (p = {p:.2g})")
    if lines:
        lines.append(
            "Within noise does not mean equal: more seeds may show a difference, and fewer than\n"
            "four never do. Where there is none, up to one line in twenty still says beyond noise."
        )
    return "\n".join(lines)


def draw(groups: dict[str, list[dict]], title: str, heading: str, path: Path) -> None:
    """Draw return against transitions, and against the CPU time that they typically took."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_transitions, by_time = figure.subplots(1, 2, sharey=True)
    for index, (label, runs) in enumerate(groups.items()):
        curves = [run["curve"] for run in runs]
        middle, low, high = iqm_with_interval(column(curves, "return"))
        color = f"C{index}"
        for axes, key in [(by_transitions, "transitions"), (by_time, "cpu_seconds")]:
            places = iqm(column(curves, key))
            axes.plot(
                places, middle, color=color, linewidth=2, label=f"{label} ({len(runs)} seeds)"
            )
            axes.fill_between(places, low, high, color=color, alpha=0.15, linewidth=0)
    by_transitions.set(xlabel="transitions", ylabel="return of training episodes")
    by_transitions.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel="CPU seconds on one thread")
    for axes in (by_transitions, by_time):
        axes.set_xlim(left=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    handles, labels = by_transitions.get_legend_handles_labels()
    figure.legend(handles, labels, title=heading, loc="outside right center", frameon=False)
    figure.suptitle(f"{title}: interquartile mean and 95% interval")
    figure.savefig(path, dpi=110)


def write_csv(path: Path, header: list[str], rows: list[list]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows([*row[:2], *(f"{value:.8g}" for value in row[2:])] for row in rows)


def write_report(
    results: list[dict], labels: list[str], title: str, heading: str, folder: Path
) -> None:
    """Print the table and the verdicts, and write the files to ``folder``.

    Args:
        results: For each finished run, its ``label``, ``seed``, measures and ``curve``.
        labels: The variants, in the order to show them.
        title: That of the picture.
        heading: What the labels are values of.
        folder: It is made if need be.
    """
    groups = {label: [run for run in results if run["label"] == label] for label in labels}
    groups = {label: runs for label, runs in groups.items() if runs}
    run_rows, curve_rows = [], []
    for run in itertools.chain(*groups.values()):
        run_rows.append([run["label"], run["seed"], *(run[key] for key in MEASURES)])
        points = zip(*(run["curve"][key] for key in CURVE_COLUMNS), strict=True)
        curve_rows += [[run["label"], run["seed"], *point] for point in points]

    folder.mkdir(parents=True, exist_ok=True)
    write_csv(folder / "runs.csv", [heading, "seed", *MEASURES], run_rows)
    write_csv(folder / "curves.csv", [heading, "seed", *CURVE_COLUMNS], curve_rows)
    draw(groups, title, heading, folder / "curves.png")
    print(f"\n{title}", table(groups, heading), LEGEND, sep="\n\n")
    if len(groups) > 1:
        print(f"\n{verdicts(groups)}")
    print(f"\ncurves.png, curves.csv and runs.csv are in {folder}")
