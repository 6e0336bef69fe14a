"""The whole table of rules, and the one pass over it that ``explain`` and the hooks share."""

import contextlib
import difflib
from collections.abc import Callable, Iterable, Iterator

from torchrl_ext.common.findings import Finding
from torchrl_ext.rules import (  # noqa: F401  Importing a module adds its rules to the table.
    advantages,
    collection,
    discounts,
    epochs,
    late_edits,
    memory,
    normalization,
    optimizers,
    ratio,
    stock_estimators,
    storing,
    targets,
    updates,
)
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.rule import RULES, Cause, Register, Rule, ignored_names

NAMES = frozenset(rule.name for rule in RULES)


def broken_rules(loop: Forecast) -> Iterator[tuple[Rule, Cause]]:
    """Yield each rule that ``loop`` breaks and that no hook ignores, once with each cause."""
    ignored = ignored_names(loop.facts)
    for rule in RULES:
        if rule.subject in ("any", loop.subject) and rule.name not in ignored:
            # A user's object may fail when it is read, which says nothing against their run.
            with contextlib.suppress(Exception):
                yield from ((rule, cause) for cause in rule.test(loop))


def findings(
    broken: Iterable[tuple[Rule, Cause]], refusal_of: Callable[[str], Finding | None]
) -> Iterator[Finding]:
    """Yield a finding for each broken rule. None of them recommends a hook that would refuse.

    Args:
        broken: What :func:`broken_rules` yields.
        refusal_of: Takes the name of a hook's class, and returns why it would refuse, or None.
    """
    for rule, cause in broken:
        if isinstance(cause.fix, Register) and (refusal := refusal_of(cause.fix.hook)):
            reason = refusal.evidence or refusal.cause
            fix = f"The hook that fixes this would refuse, because {reason}. {refusal.fix}"
            cause = Cause(cause.evidence, fix)
        yield rule.finding(cause)


def read_ignore(ignore: str | Iterable[str] | None, names: Iterable[str] = NAMES) -> set[str]:
    """Return the ``names`` that a hook's ``ignore=`` means. Case and underscores do not count.

    Raises:
        TypeError: If it is neither a name nor a collection of names.
        ValueError: If it has a name that is not among ``names``.
    """
    if not isinstance(ignore, Iterable | None):
        raise TypeError(f"ignore must be the name of a finding or a list of names, got {ignore!r}.")
    given = [ignore] if isinstance(ignore, str) else ignore or []
    known = {_canonical(name): name for name in names}
    meant = set()
    for name in given:
        if _canonical(name) not in known:
            near = difflib.get_close_matches(_canonical(name), known, cutoff=0.4) or sorted(known)
            raise ValueError(f"ignore names {name!r}, which is no finding. Try one of {near}.")
        meant.add(known[_canonical(name)])
    return meant


def _canonical(name: object) -> str:
    return " ".join(str(name).lower().replace("_", " ").split())
