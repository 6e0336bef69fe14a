"""See the calls of one object's method, without taking the object's place.

An *interceptor* is an attribute of a single instance that shadows one of its methods, and calls
it. Episode statistics and resuming put them on the ``step`` and ``reset`` of environments.

A wrapper would not do. A worker holds its environment in a local variable, where nothing can
replace it, and a transform that is added to an environment renames the keys of its saved state.
"""

from collections.abc import Callable, Iterator
from functools import partial


class _Interceptor(partial[object]):
    """``partial(around, method)``."""

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the object has the plain method, so its steps are not counted."""
        return partial, (self.args[-1],)


def intercepted_by(owner: object, name: str) -> Iterator[object]:
    """Yield the objects whose methods see the calls of ``owner.name``, the latest first."""
    interceptor = vars(owner).get(name)
    while isinstance(interceptor, _Interceptor):
        yield getattr(interceptor.func, "__self__", None)
        interceptor = interceptor.args[-1]


class Interceptors:
    """Some interceptors, which stay until :meth:`close`. A worker can be sent an empty one."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def add(self, owner: object, name: str, around: Callable[..., object]) -> None:
        """Have ``owner.name(...)`` call ``around(method, ...)``, which has to call the method."""
        # Through vars, since a wrapper may pass an assignment on to what it wraps.
        attributes = vars(owner)
        if name in attributes:
            self._undo.append(partial(attributes.update, {name: attributes[name]}))
        else:
            self._undo.append(partial(attributes.pop, name, None))
        attributes[name] = _Interceptor(around, getattr(owner, name))

    def close(self) -> None:
        """Remove the interceptors, the latest first."""
        while self._undo:
            self._undo.pop()()
