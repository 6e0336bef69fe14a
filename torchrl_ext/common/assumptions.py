"""Keep a slow decision for as long as the attributes that it was based on stay the same.

The fast path must check before every update that nobody has replaced a method, added an op or
changed a setting. Deciding that afresh takes dozens of Python calls. Noticing that nothing has
changed since the last decision takes one.
"""

from copy import copy
from operator import attrgetter


class Assumptions:
    """The values that some attributes of an object had when a decision was made.

    A method counts as changed if it is replaced on the object or on its class, or belongs to
    another object. A list or a dict counts as changed if its members have. Values are compared
    with ``==``, so do not name tensors or TensorDicts.

    Args:
        *names: Two or more attributes. Dotted names such as ``"writer.extend"`` reach further.
    """

    def __init__(self, *names: str) -> None:
        self._read = attrgetter(*names)
        self._values: tuple[object, ...] | None = None

    def note(self, owner: object) -> None:
        """Remember the attributes of ``owner`` as they are now."""
        self._values = tuple(
            copy(value) if isinstance(value, (list, dict)) else value for value in self._read(owner)
        )

    def hold(self, owner: object) -> bool:
        """Whether ``owner`` has the noted attributes. False if none were noted yet."""
        try:
            return self._read(owner) == self._values
        except AttributeError:  # it is an object of another kind
            return False
