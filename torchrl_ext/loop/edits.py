"""Changes to a trainer, as data.

A hook's plan is a list of these, so that it can be read by the rules and by ``explain`` before
anything changes. All of them are taken back when training ends.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from torchrl.trainers import Trainer

from torchrl_ext.common.override import Override
from torchrl_ext.host.trainers import Op, insert_op, position, remove_op, restore_op


class Add(NamedTuple):
    """Put an op at a stage: last by default, or ``first``, or just ``before`` another op."""

    stage: str
    function: Callable[..., object]
    first: bool = False
    before: Op | None = None


class Remove(NamedTuple):
    """Take an op out. Several plans may remove the same one."""

    op: Op


class Call(NamedTuple):
    """Run something as training starts, as it ends, or both."""

    start: Callable[[], object] = lambda: None
    end: Callable[[], object] = lambda: None


Edit = Add | Remove | Call | Override


def in_place_of(op: Op, function: Callable[..., object]) -> list[Edit]:
    """Return the edits that have ``function`` run where ``op`` would."""
    return [Add(op.stage, function, before=op), Remove(op)]


def apply(trainer: Trainer, edits: Sequence[Edit]) -> ExitStack:
    """Make all the edits or, if one raises, none.

    Ops are added first, so that those which they go ``before`` are still there. Then ops are
    removed, and then the calls and overrides start. Edits of one kind keep their order.

    Returns:
        A stack whose ``close`` takes the edits back, the last one first.
    """
    removed: list[Op] = []
    starting: list[Call | Override] = []
    at_the_front: dict[str, int] = {}  # how many ops have been put first, by stage
    with ExitStack() as undo:
        for edit in edits:
            if isinstance(edit, Add):
                index = _index(trainer, edit, at_the_front)
                op = insert_op(trainer, edit.stage, index, edit.function)
                undo.callback(remove_op, trainer, op)
            elif not isinstance(edit, Remove):
                starting.append(edit)
            elif edit.op not in removed:
                removed.append(edit.op)
        for op in removed:
            undo.callback(restore_op, trainer, op, remove_op(trainer, op))
        for edit in starting:
            edit.start()
            undo.callback(edit.end)
        return undo.pop_all()


def _index(trainer: Trainer, add: Add, at_the_front: dict[str, int]) -> int | None:
    """Where the op goes in its stage. None is the end."""
    if add.before:
        return position(trainer, add.before)
    if not add.first:
        return None
    index = at_the_front.get(add.stage, 0)
    at_the_front[add.stage] = index + 1
    return index
