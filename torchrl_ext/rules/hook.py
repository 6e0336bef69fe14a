"""The base of the hooks that enforce rules: the value hooks, the throttle and the target sync."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from torchrl_ext.attach.hook import Hook
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.rule import Rule, Subject, enforce
from torchrl_ext.rules.table import broken_rules, findings, read_ignore


class RuleHook(Hook):
    """Enforces the rules of its ``subject``, and those for any trainer, as training starts.

    Args:
        ignore: The name of a rule that the user breaks on purpose, or several.
    """

    subject: ClassVar[Subject]

    def __init__(self, ignore: str | Iterable[str]) -> None:
        super().__init__()
        self.ignore = read_ignore(ignore)

    def enforces(self, rule: Rule) -> bool:
        """Return whether this hook raises or warns when ``rule`` is broken."""
        return rule.subject in ("any", self.subject)

    def _review(self, facts: Facts, plans: Sequence[Plan]) -> None:
        loop = Forecast(facts, plans)
        broken = [(rule, cause) for rule, cause in broken_rules(loop) if self.enforces(rule)]
        # A throttle would refuse for the same reason that keeps a target sync from storing.
        enforce(findings(broken, lambda hook: loop.pacing.why_not_stored))
