"""See the calls of one object's method, without taking the object's place.

A wrapper would not do. A worker holds its environment in a local variable, where nothing can
replace it, and a transform that is added to an environment renames the keys of its saved state.
"""

from collections.abc import Callable, Iterator
from functools import partial


class _Tap(partial[object]):
    def __reduce__(self) -> tuple[object, ...]:
        """A copy of a tapped object has the plain method, so its steps are not counted."""
        return partial, (self.args[-1],)


def tapped_by(owner: object, name: str) -> Iterator[object]:
    """The objects whose methods see the calls of ``owner.name``, the latest first."""
    tap = vars(owner).get(name)
    while isinstance(tap, _Tap):
        yield getattr(tap.func, "__self__", None)
        tap = tap.args[-1]


class Taps:
    """Attributes of single objects that shadow their methods, until ``close`` is called."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def add(self, owner: object, name: str, around: Callable[..., object]) -> None:
        """Have ``owner.name(...)`` call ``around(method, ...)``, which calls the method."""
        attributes = vars(owner)
        if name in attributes:
            self._undo.append(partial(attributes.update, {name: attributes[name]}))
        else:
            self._undo.append(partial(attributes.pop, name, None))
        attributes[name] = _Tap(around, getattr(owner, name))

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
