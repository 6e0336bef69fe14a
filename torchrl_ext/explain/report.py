"""``explain``, and the ``Explanation`` that it returns."""

import html
import textwrap
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, partial
from typing import cast

from torchrl.trainers import Trainer

from torchrl_ext.attach.attachment import attachment_of, explained
from torchrl_ext.common.findings import Finding, Refusal
from torchrl_ext.explain.table import Row, describe, eager_reasons
from torchrl_ext.explain.trials import refusal_of
from torchrl_ext.host.trainers import STAGES
from torchrl_ext.loop.facts import read_facts
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.hook import RuleHook
from torchrl_ext.rules.rule import Register, Rule
from torchrl_ext.rules.table import broken_rules, findings

_LINE_WIDTH = 100


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a trainer will do. It prints as a table, in a notebook too.

    The counts are means over a long run, after warm-up and before any target-KL stop. They leave
    out what your own ops do. None means that there is no such number, or that it is not fixed.

    Attributes:
        findings: The rules that the setup breaks, and anything else that a hook would refuse. Each
            has a short name, ``trap``, its ``evidence``, a ``consequence``, a ``fix`` and a
            ``severity``, ``"wrong"`` or ``"unusual"``. Empty if the setup is sound.
        refused: The names of the findings for which ``train()`` will raise.
        unknown: Your own ops and stepper, which are neither TorchRL's nor this package's.
        estimates_per_rollout: The calls of advantage estimators.
        updates_per_rollout: The gradient steps. With a ``TrajectorySampler``, the least.
        uses_per_transition: The minibatches that a transition is in.
        copies_per_transition: How often a transition is stored.
        updates_per_sync: How long the loss sees the same target network. That is never less than
            one group of updates.
        transitions_per_sync: The same in the other unit.
    """

    findings: list[Finding]
    refused: list[str]
    unknown: list[str]
    estimates_per_rollout: Fraction | None
    updates_per_rollout: Fraction | None
    uses_per_transition: Fraction | None
    copies_per_transition: int
    updates_per_sync: Fraction | None
    transitions_per_sync: Fraction | None
    _title: str
    _choices: list[Row]
    _warnings: list[str]
    """The warnings of a run that the table also gives."""
    _printed: list[str] = field(compare=False)
    """The trainer's list of what its next run need not warn of. Printing the table fills it."""

    def _rows_to_print(self) -> list[Row]:
        self._printed[:] = self._warnings
        rows = [("finding", str(finding)) for finding in self.findings] or [("findings", "none")]
        if self.refused:
            rows.append(("train()", f"will raise, for: {', '.join(self.refused)}"))
        return self._choices + rows

    def __repr__(self) -> str:
        rows = self._rows_to_print()
        indent = max(len(label) for label, _ in rows) + 4  # two spaces on either side
        wrap = partial(textwrap.fill, width=_LINE_WIDTH, subsequent_indent=" " * indent)
        lines = [wrap(text, initial_indent=f"  {label}".ljust(indent)) for label, text in rows]
        return "\n".join([self._title, *lines])

    def _repr_html_(self) -> str:
        left = 'style="text-align: left"'
        rows = "".join(
            f"<tr><th {left}>{html.escape(label)}</th><td {left}>{html.escape(text)}</td></tr>"
            for label, text in self._rows_to_print()
        )
        return f"<table><caption>{html.escape(self._title)}</caption>{rows}</table>"


def explain(trainer: Trainer) -> Explanation:
    """Say what ``trainer`` will do, and what is wrong with it. Nothing is run or changed.

    The result prints as a table: when advantages are computed and normalised, how many updates a
    rollout gets, what is stored, when the target network moves, and which of TorchRL's faults the
    hooks work around. Your own ops are listed, but it cannot know what they do.

    The rows "fast path" say what is traced. Some reasons to run eagerly, such as a call of NumPy,
    show only in a run, so call it again after training to see those too.

    A finding recommends a hook only if that hook would accept the trainer, and otherwise says what
    is in the way. ``assert not explain(trainer).findings`` makes a good test of a training script.

    Args:
        trainer: Any TorchRL trainer, with or without this package's hooks.

    Returns:
        The table. Its ``findings`` each have a short name, ``trap``, a ``severity``, the
        ``evidence``, a ``consequence`` and a ``fix``. ``refused`` names those for which ``train()``
        will raise, and ``unknown`` your own ops. The counts are attributes too, as means over a
        long run or None where they are not fixed: ``estimates_per_rollout``,
        ``updates_per_rollout``, ``uses_per_transition``, ``copies_per_transition``,
        ``updates_per_sync`` and ``transitions_per_sync``.

    Examples:
        >>> print(explain(trainer))  # doctest: +ELLIPSIS
        PPOTrainer with ClipPPOLoss
          rollout ...
        >>> explain(trainer).findings
        []
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"explain needs a torchrl.trainers.Trainer, got {type(trainer).__name__}.")
    loop, refusals = forecast_of(trainer)
    broken = list(broken_rules(loop))
    if refusals:  # a hook is registered already, and will fix these once it accepts the trainer
        broken = [(rule, cause) for rule, cause in broken if not isinstance(cause.fix, Register)]
    found = [*refusals, *findings(broken, cache(partial(refusal_of, loop)))]
    refused = [refusal.trap for refusal in refusals]
    refused += [rule.name for rule, _ in broken if _stops_training(rule, loop)]
    eager = eager_reasons(loop)
    warnings = [f"{finding.trap}: {finding.evidence}" for finding in found]
    warnings += [reason for reason in eager.values() if reason]
    updates_per_sync, transitions_per_sync = loop.target.seen_by_loss
    return Explanation(
        findings=found,
        refused=list(dict.fromkeys(refused)),
        unknown=loop.user_code(*STAGES),
        estimates_per_rollout=_estimates_per_rollout(loop),
        updates_per_rollout=loop.updates,
        uses_per_transition=loop.uses,
        copies_per_transition=loop.copies,
        updates_per_sync=updates_per_sync,
        transitions_per_sync=transitions_per_sync,
        _title=f"{type(trainer).__name__} with {type(loop.loss).__name__}",
        _choices=describe(loop, eager),
        _warnings=warnings,
        _printed=explained.setdefault(trainer, []),
    )


def forecast_of(trainer: Trainer) -> tuple[Forecast, list[Finding]]:
    """Return the loop that the hooks which accept ``trainer`` plan, and the others' refusals."""
    facts = read_facts(trainer)
    attachment = attachment_of(facts)
    if attachment is None:
        return Forecast(facts, []), []
    # While it trains, the trainer has been edited, and only the attachment knows how it was built.
    facts, plans, refusals = attachment.facts or facts, list(attachment.plans), []
    for planner in attachment.planners():
        try:
            plans.append(planner(facts))
        except Refusal as refusal:
            refusals.append(refusal.finding)
    return Forecast(facts, plans), refusals


def _stops_training(rule: Rule, loop: Forecast) -> bool:
    hooks = loop.facts.hooks_of(RuleHook)
    return rule.severity == "wrong" and any(hook.enforces(rule) for hook in hooks)


def _estimates_per_rollout(loop: Forecast) -> Fraction | None:
    calls = [loop.calls(estimation.per) for estimation in loop.estimations]
    return None if None in calls else Fraction(sum(cast("list[int]", calls)))
