"""The manual's "Can I use?" table, and a run that is held to one of its rows."""

import re
import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from torchrl_ext import FastCollectHook, FastUpdateHook


class Row(NamedTuple):
    values: str
    checks: str
    pacing: str
    fast_update: str
    fast_collect: str


def _read(page):
    lines = re.findall(r"^\|.*", page, re.M)[2:]
    rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {name: cells for name, *cells in rows}


_PAGE = (Path(__file__).parents[1] / "docs/can-i-use.md").read_text("utf-8")
_HOOKS = _read(_PAGE)
# The rows that test_ray.py runs. test_docs.py runs all that are left in TABLE.
RAY_COLLECTOR = Row(*_HOOKS.pop("`RayCollector`"))
RAY_LEARNER = Row(*_HOOKS.pop('`learner_backend="ray"`'))
TABLE = {name: Row(*cells) for name, cells in _HOOKS.items()}


def offer(trainer, cell, *hooks):
    """Register each hook. It must be refused if the cell says no, and accepted otherwise."""
    assert cell in ("yes", "no", "eagerly")
    for hook in hooks:
        if cell == "no":
            with pytest.raises(ValueError, match="learner_backend='local'"):
                hook.register(trainer)
        else:
            hook.register(trainer)


@contextmanager
def on_the_fast_path(trainer, row):
    """Offer both its hooks. A run within must warn of eager code just where the row says so."""
    offer(trainer, row.fast_update, FastUpdateHook())
    offer(trainer, row.fast_collect, FastCollectHook())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
    messages = [str(warning.message) for warning in caught]
    eager = {message.split(":")[0] for message in messages if "eagerly" in message}
    assert ("FastUpdateHook" in eager) == (row.fast_update == "eagerly")
    assert ("FastCollectHook" in eager) == (row.fast_collect == "eagerly")
