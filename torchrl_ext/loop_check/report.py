"""Run the experiments on a record, and keep what they show for ``print(hook)``."""

import textwrap
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence

from torchrl_ext.common.findings import Finding
from torchrl_ext.loop_check.experiments import (  # noqa: F401  Each module adds its experiments.
    acting,
    actions,
    bootstrap,
    evaluation,
    exploration,
    minibatches,
    networks,
    objective,
    order,
    policy_gradient,
    returns,
    steps,
    targets,
    transitions,
    variety,
)
from torchrl_ext.loop_check.preconditions import NotApplicable, NotYet
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.stages import STAGES, Experiment

FAULTS = [name for stage in STAGES for name in stage.fault_names]
"""The names that a finding of the loop check can have."""

_WIDTH, _INDENT = 100, 14


class Report:
    """What the experiments have shown of one run so far.

    Args:
        broken: The findings of the static rules.
        ignored: The names of the findings that the user intends.

    Attributes:
        findings: The first of each name.
        open: The experiments that are still to be run.
    """

    def __init__(self, broken: Sequence[Finding] = (), ignored: Collection[str] = ()) -> None:
        self.findings: dict[str, Finding] = {}
        self.open = [experiment for stage in STAGES for experiment in stage.experiments]
        self._broken = broken
        self._ignored = ignored
        self._title = ""
        self._held: set[Experiment] = set()
        self._undecided: dict[Experiment, str] = {}

    def judge(self, record: Record, gap: Exception | None) -> list[Finding]:
        """Run the open experiments, and return the new findings.

        Args:
            record: What has been seen of the run.
            gap: An error that kept an event out of the record, which then decides nothing.
        """
        watched = f"{record.rollouts:,} rollouts and {record.updates:,} updates"
        self._title = self._title or f"LoopCheckHook watched {watched}"
        due, self.open = self.open, []
        found: list[Finding] = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for experiment in due:
                found += self._run(experiment, record, gap)
        # A rule that is only "unusual" may be wrong about the run, which has now been measured.
        found += [
            rule for rule in self._broken if rule.severity == "wrong" and rule.cause in FAULTS
        ]
        known = len(self.findings)
        for finding in found:
            if finding.cause not in self._ignored:
                self.findings.setdefault(finding.cause, finding)
        return list(self.findings.values())[known:]

    def _run(self, experiment: Experiment, record: Record, gap: Exception | None) -> list[Finding]:
        """Return what one experiment yields, and note how it ends."""
        found: list[Finding] = []
        self._undecided.pop(experiment, None)
        try:
            if gap is not None:
                raise gap
            found.extend(experiment.test(record))  # keeps what comes before an exception
        except NotApplicable:
            pass
        except NotYet as why:
            self._undecided[experiment] = str(why)
            self.open.append(experiment)
        except Exception as error:  # a user's code, on made-up rows, must not end their run
            self._undecided[experiment] = f"trying it raised {error!r:.200}"
        else:
            if not found:
                self._held.add(experiment)
        return found

    def __str__(self) -> str:
        if not self._title:
            return "LoopCheckHook has not judged a run yet"
        lines = [self._title]
        lines += [_wrap("failed", str(finding)) for finding in self.findings.values()]

        broken = {finding.cause for finding in self._broken}
        failed = broken.union(self.findings)
        for stage in STAGES:
            claims = [test.holds for test in stage.experiments if test in self._held]
            if claims and failed.isdisjoint([*stage.fault_names, *stage.other_rules]):
                lines.append("  held".ljust(_INDENT) + f"{stage.name}: {'; '.join(claims)}")

        claims_by_reason = defaultdict(list)
        for experiment, why in self._undecided.items():
            claims_by_reason[why].append(experiment.holds)
        for why, claims in claims_by_reason.items():
            lines.append(_wrap("not judged", f"whether {'; '.join(claims)}: {why}"))

        if self._ignored:
            lines.append(_wrap("ignored", ", ".join(sorted(self._ignored))))
        if only_rules := broken - self.findings.keys():
            lines.append(_wrap("see explain", ", ".join(sorted(only_rules))))
        return "\n".join(lines)


def _wrap(label: str, text: str) -> str:
    first = f"  {label}".ljust(_INDENT)
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=" " * _INDENT)
