"""Make the experiments on a record, and keep what they show for the report."""

import textwrap
import warnings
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
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.stages import STAGES, Experiment, LoopStage, NotApplicable, NotYet

FAULTS = [name for stage in STAGES for name in stage.fault_names]
"""The names that a finding of the loop check can have."""
_WIDTH, _INDENT = 100, 14


class Report:
    """What the experiments have shown of one run so far.

    Args:
        broken: The findings of the static rules.
        ignored: The names of the findings that the user means.

    Attributes:
        findings: The first of each name.
        open: The experiments that are still to be made.
    """

    def __init__(self, broken: Sequence[Finding] = (), ignored: Collection[str] = ()) -> None:
        self.findings: dict[str, Finding] = {}
        self.open = [experiment for stage in STAGES for experiment in stage.experiments]
        self._broken, self._ignored = broken, ignored
        self._title = ""
        self._held: set[Experiment] = set()
        self._undecided: dict[Experiment, str] = {}

    def judge(self, record: Record, trouble: Exception | None) -> list[Finding]:
        """Make the open experiments, and return the new findings.

        ``trouble`` is an error that has left a gap in the record, which then decides nothing.
        """
        watched = f"{record.rollouts:,} rollouts and {record.updates:,} updates"
        self._title = self._title or f"LoopCheckHook watched {watched}"
        due, self.open, found = self.open, [], list[Finding]()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for experiment in due:
                found += self._make(experiment, record, trouble)
        # A rule that is only "unusual" may be wrong about the run, which has now been measured.
        found += [x for x in self._broken if x.severity == "wrong" and x.cause in FAULTS]
        known = len(self.findings)
        for finding in found:
            if finding.cause not in self._ignored:
                self.findings.setdefault(finding.cause, finding)
        return list(self.findings.values())[known:]

    def _make(
        self, experiment: Experiment, record: Record, trouble: Exception | None
    ) -> list[Finding]:
        found: list[Finding] = []
        self._undecided.pop(experiment, None)
        try:
            if trouble is not None:
                raise trouble
            found.extend(experiment.test(record))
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
        for stage in STAGES:
            if broken.union(self.findings).isdisjoint([*stage.fault_names, *stage.other_rules]):
                lines += self._what_held(stage)
        by_reason: dict[str, list[str]] = {}
        for experiment, why in self._undecided.items():
            by_reason.setdefault(why, []).append(experiment.holds)
        for why, claims in by_reason.items():
            lines.append(_wrap("not judged", f"whether {'; '.join(claims)}: {why}"))
        others = {"ignored": self._ignored, "see explain": broken - self.findings.keys()}
        lines += [
            _wrap(label, ", ".join(sorted(names))) for label, names in others.items() if names
        ]
        return "\n".join(lines)

    def _what_held(self, stage: LoopStage) -> list[str]:
        claims = [experiment.holds for experiment in stage.experiments if experiment in self._held]
        return ["  held".ljust(_INDENT) + f"{stage.name}: {'; '.join(claims)}"] if claims else []


def _wrap(label: str, text: str) -> str:
    first = f"  {label}".ljust(_INDENT)
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=" " * _INDENT)
