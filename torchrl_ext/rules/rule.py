"""What a rule is, how one is declared, and what happens when one is broken."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torchrl_ext.common.findings import Finding, Severity, warn
from torchrl_ext.loop.facts import Facts
from torchrl_ext.rules.forecast import Forecast

Subject = Literal["on-policy", "off-policy", "any"]
"""The trainers that a rule is about."""


class Register(NamedTuple):
    """A fix that is to register one of this package's hooks. It prints as the line to add.

    ``explain`` first plans that hook, and recommends it only if it would accept the trainer.
    """

    hook: str
    arguments: str = ""

    def __str__(self) -> str:
        return f"{self.hook}({self.arguments}).register(trainer)"


EPOCH_HOOK = Register("EpochValueHook")
ROLLOUT_HOOK = Register("RolloutValueHook")
THROTTLE = Register("ThrottledOptimizerHook", "train_freq=...")


class Cause(NamedTuple):
    """One way in which a trainer breaks a rule: a clause that says what was seen, and the fix."""

    evidence: str
    fix: str | Register


Test = Callable[[Forecast], Iterator[Cause]]


@dataclass(frozen=True)
class Rule:
    """A fault and the test for it. A fault that has two severities is two rules of one name.

    Attributes:
        name: What ``ignore=`` takes, and the ``trap`` of its findings.
        severity: ``"wrong"`` makes a hook refuse to train, and ``"unusual"`` makes it warn.
        subject: The trainers that it is about, and so the hooks that enforce it.
        consequence: What the fault does to training, as a clause that follows "so".
        meaning: When a trainer breaks it, in Markdown, for the manual.
        fixed_by_hook: Whether a hook of that subject removes the fault, and need not refuse.
        spoils: A stage of the loop check, which its report does not call sound if this is broken.
            A rule whose name is that of a fault of the stage needs none.
        test: Yields each cause that shows before a run. The others go to :meth:`broken_by`.
    """

    name: str
    severity: Severity
    subject: Subject
    consequence: str
    meaning: str
    fixed_by_hook: bool = False
    spoils: str | None = None
    test: Test = lambda loop: iter(())

    def finding(self, cause: Cause) -> Finding:
        """Return the finding that reports ``cause`` to the user."""
        return Finding(
            cause=self.name,
            consequence=self.consequence,
            fix=str(cause.fix),
            evidence=cause.evidence,
            severity=self.severity,
        )

    def broken_by(self, cause: Cause, facts: Facts) -> None:
        """Raise or warn for a ``cause`` that an op has seen in the data, unless it is ignored."""
        if self.name not in ignored_names(facts):
            enforce([self.finding(cause)])


class BrokenRule(ValueError, RuntimeError):
    """A hook refuses to train. It is also a ``RuntimeError``, as the checks' errors are."""


RULES: list[Rule] = []
"""The rules of the modules imported so far. Import it from ``table``, which imports them all."""


def rule(
    name: str,
    severity: Severity,
    subject: Subject,
    *,
    so: str,
    fixed_by_hook: bool = False,
    spoils: str | None = None,
) -> Callable[[Test], Rule]:
    """Return a decorator that turns a test into a :class:`Rule`, and adds that to the table.

    The test takes a :class:`Forecast`, and yields a :class:`Cause` for each thing that is wrong.
    The first paragraph of its docstring is the rule's ``meaning``, which the manual prints.

    Args:
        name: The name of the fault.
        severity: ``"wrong"`` only if no sound program can look like this, since hooks then refuse.
        subject: The trainers on which the test runs.
        so: What the fault does to training.
        fixed_by_hook: Whether registering a hook removes the fault.
        spoils: The loop check's stage that cannot hold with this fault, such as ``"minibatches"``.
    """

    def add(test: Test) -> Rule:
        summary = (inspect.getdoc(test) or "").partition("\n\n")[0]
        meaning = summary.replace("\n", " ").replace("``", "`")
        RULES.append(Rule(name, severity, subject, so, meaning, fixed_by_hook, spoils, test))
        return RULES[-1]

    return add


def ignored_names(facts: Facts) -> set[str]:
    """Return the names in the ``ignore=`` of any hook. Each holds for the whole trainer."""
    return {name for hook in facts.hooks for name in hook.ignore}


def enforce(findings: Iterable[Finding]) -> None:
    """Raise one error for all the wrong ``findings``. If there is none, warn of the others."""
    messages: dict[Severity, list[str]] = {"wrong": [], "unusual": []}
    for finding in findings:
        advice = f"If you mean it, give the hook ignore=[{finding.trap!r}]."
        messages[finding.severity].append(f"{str(finding).removesuffix('.')}. {advice}")
    if messages["wrong"]:
        raise BrokenRule("\n".join(messages["wrong"]))
    for message in messages["unusual"]:
        warn(message)
