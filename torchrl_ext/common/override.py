"""Give another object's attribute a value for a while."""

from typing import Any

_UNSET = object()


class Override:
    """Gives ``owner.name`` another value, from :meth:`start` until :meth:`end`.

    It is an edit of a plan, and also a context manager.

    Args:
        owner: The object that has the attribute.
        name: The attribute's name.
        value: What it gets at the start. Without one, it stays as it is until :meth:`set`.
    """

    def __init__(self, owner: object, name: str, value: object = _UNSET) -> None:
        self._owner, self._name, self._first_value = owner, name, value
        self._original: Any = _UNSET
        self._latest_value: object = _UNSET

    @property
    def is_held(self) -> bool:
        """Whether the attribute has been given another value."""
        return self._original is not _UNSET

    @property
    def original(self) -> Any:
        """The value that the user gave the attribute."""
        return self._original if self.is_held else getattr(self._owner, self._name)

    def start(self) -> None:
        if self._first_value is not _UNSET:
            self.set(self._first_value)

    def set(self, value: object) -> None:
        """Give the attribute ``value``. An op may call this any number of times."""
        if self._original is _UNSET:
            self._original = getattr(self._owner, self._name)
        setattr(self._owner, self._name, value)
        self._latest_value = value

    def end(self) -> None:
        """Put the user's value back, unless they have set a newer one meanwhile."""
        if self.is_held and getattr(self._owner, self._name, None) == self._latest_value:
            setattr(self._owner, self._name, self._original)
        self._original = _UNSET

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *error: object) -> None:
        self.end()
