"""Write ``findings.md`` from the checks' own tables: ``python docs/list_findings.py``.

The page is committed, so that it can be read without a build. A test checks that it is current.
"""

from pathlib import Path

from torchrl_ext.loop_check.report import STAGES
from torchrl_ext.rules.policy_faults import RATIO_FAULTS
from torchrl_ext.rules.table import RULES

PAGE = Path(__file__).with_name("findings.md")
SUBJECTS = {
    "any": "Any trainer",
    "on-policy": "On-policy trainers",
    "off-policy": "Off-policy trainers",
}
INTRODUCTION = """\
<!-- Written by docs/list_findings.py. Edit the rule or the experiment, and run that script. -->

# Findings

A finding is a probable mistake that [a check](checks.md) reports. Its message gives the evidence
and the fix. If you mean it, pass its name to a hook, as in `ignore=["wrong discount"]`.

## Before a run

`explain` lists these. A value hook enforces the on-policy rules, and the throttle and the target
sync the off-policy ones. Each of these hooks also enforces the first table.

- **Wrong** means that the run would crash, lose data or train another algorithm. `train()` raises
  a `ValueError`, unless the hook fixes it.
- **Unusual** means that the run is valid, but seldom meant. You get a warning.
"""
LOOP_CHECK = """\
## During a run

`LoopCheckHook` looks for these, in each stage of the loop. On a trainer it also reports the rules
above.
"""
RATIO_CHECK = """\
## When the ratio does not start at 1

`LogProbCheckHook` and `check_log_probs` name one of these as the `cause` of
[a wrong ratio](tutorials/ratio.md).
"""


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def page() -> str:
    """Return the page as the source now gives it."""
    parts = [INTRODUCTION]
    for subject, title in SUBJECTS.items():
        rows = [
            [f"`{rule.name}`", rule.severity, "yes" if rule.fixed_by_hook else "no", rule.meaning]
            for rule in sorted(RULES, key=lambda rule: rule.name.lower())
            if rule.subject == subject
        ]
        parts += [f"### {title}\n", table(["name", "severity", "a hook fixes it", "meaning"], rows)]
    parts.append(LOOP_CHECK)
    for stage in STAGES:
        rows = sorted([f"`{fault.name}`", fault.meaning] for fault in stage.faults)
        parts += [f"### {stage.name.capitalize()}\n", f"{stage.summary}\n"]
        parts.append(table(["name", "meaning"], rows))
    rows = [[f"`{name}`", fault.meaning] for name, fault in RATIO_FAULTS.items()]
    parts += [RATIO_CHECK, table(["cause", "meaning"], rows)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
