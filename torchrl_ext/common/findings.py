"""What is wrong with a setup, in the one form that errors, warnings and ``explain`` share.

The rules and the loop check make a ``Finding``. A hook that cannot work with a trainer raises a
``Refusal``, which ``explain`` catches and lists among the findings.
"""

import inspect
import traceback
import warnings
from dataclasses import dataclass
from typing import Literal

from torchrl_ext.common.origins import PYTHON, TORCH, package_of

Severity = Literal["wrong", "unusual"]
"""A hook refuses what would give a wrong result, and warns of what is unusual but may be meant."""

_LIBRARIES = TORCH | PYTHON

already_said: list[str] = []
"""What ``explain`` printed about the trainer that is running. No warning repeats it."""


@dataclass(frozen=True)
class Finding:
    """A probable mistake in a setup.

    Attributes:
        cause: What is wrong.
        consequence: What that does to training.
        fix: What to change.
        label: A short name, if ``cause`` is a whole sentence.
        evidence: What shows it in this setup.
        severity: ``"wrong"``, or ``"unusual"`` for what may be meant.
    """

    cause: str
    consequence: str
    fix: str
    label: str = ""
    evidence: str = ""
    severity: Severity = "wrong"

    @property
    def trap(self) -> str:
        """Its short name, which is what a hook's ``ignore=`` takes."""
        return self.label or self.cause

    def __str__(self) -> str:
        seen = f"{self.evidence}, so " if self.evidence else ""
        return f"{self.trap}: {seen}{self.consequence} Fix: {self.fix}"


class Refusal(ValueError):
    """Raised for a setup that cannot work. It reads "<cause>, so <so>. <fix>".

    Args:
        cause: What is wrong, with no full stop.
        so: What would follow from it, with no full stop.
        fix: What to change, in whole sentences.
    """

    def __init__(self, cause: str, so: str = "", fix: str = "") -> None:
        super().__init__(cause, so, fix)
        self._problem = f"{cause}, so {so}." if so else f"{cause}."
        consequence = f"train() will raise: {self._problem}"
        self.finding = Finding(cause, consequence, fix, label="refused by a hook")

    def __str__(self) -> str:
        return f"{self._problem} {self.finding.fix}"


def warn(message: str) -> None:
    """Warn at the user's own line that led here, such as their call of ``train()``."""
    if any(text in message for text in already_said):
        return
    level = 0
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        level += 1
        if package_of(frame.f_globals.get("__name__")) not in _LIBRARIES:
            break
    warnings.warn(message, stacklevel=level)
