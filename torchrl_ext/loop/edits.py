"""Changes to a trainer, as data. All of them are taken back when training ends."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torchrl.trainers import Trainer

from torchrl_ext.host.trainers import Op, insert_op, position, remove_op, restore_op

_NOT_HELD = object()


class Add(NamedTuple):
    """Put an op at a stage: last, first, or just before another."""

    stage: str
    function: Callable[..., object]
    first: bool = False
    before: Op | None = None


class Remove(NamedTuple):
    op: Op


class Call(NamedTuple):
    """Run something as training starts, as it ends, or both."""

    start: Callable[[], object] = lambda: None
    end: Callable[[], object] = lambda: None


class Override:
    """Give an attribute another value: the one given here, or those that an op sets later."""

    def __init__(self, owner: object, name: str, value: object = _NOT_HELD) -> None:
        self._owner, self._name, self._first = owner, name, value
        self._own: Any = _NOT_HELD

    @property
    def is_held(self) -> bool:
        return self._own is not _NOT_HELD

    @property
    def own(self) -> Any:
        """The value that the user gave it."""
        return self._own if self.is_held else getattr(self._owner, self._name)

    def start(self) -> None:
        if self._first is not _NOT_HELD:
            self.set(self._first)

    def set(self, value: object) -> None:
        if self._own is _NOT_HELD:
            self._own = getattr(self._owner, self._name)
        setattr(self._owner, self._name, value)

    def end(self) -> None:
        if self.is_held:
            setattr(self._owner, self._name, self._own)
        self._own = _NOT_HELD


Edit = Add | Remove | Call | Override


def in_place_of(op: Op, function: Callable[..., object]) -> list[Edit]:
    return [Add(op.stage, function, before=op), Remove(op)]


def apply(trainer: Trainer, edits: Sequence[Edit]) -> ExitStack:
    """Make all the edits or none. Closing the result takes them back, the last one first."""
    adds = [each for each in edits if isinstance(each, Add)]
    with ExitStack() as undo:
        for add in [x for x in adds if not x.first] + [x for x in reversed(adds) if x.first]:
            place = position(trainer, add.before) if add.before else 0 if add.first else None
            undo.callback(remove_op, trainer, insert_op(trainer, add.stage, place, add.function))
        for op in {id(x.op.entry): x.op for x in edits if isinstance(x, Remove)}.values():
            undo.callback(restore_op, trainer, op, remove_op(trainer, op))
        for edit in edits:
            if isinstance(edit, (Call, Override)):
                edit.start()
                undo.callback(edit.end)
        return undo.pop_all()
