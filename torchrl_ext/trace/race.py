"""Time a tape against the eager call, if so much memory is involved that the tape could lose.

A tape that is timed is compiled only as far as it keeps the eager call's bits, so the clock never
decides a result.
"""

from dataclasses import dataclass, field

from torchrl_ext.trace.checks import CheckedTape
from torchrl_ext.trace.state import PythonState

# A replay saves several microseconds on each operation, in which this much memory can be read.
# It saves some more on the Python around them, even if there is hardly any operation.
BYTES_SAVED_PER_STEP, BYTES_SAVED_PER_CALL = 2**16, 2**20
# The best of this many calls of each kind counts. A replay loses only by more than the noise.
TIMED_CALLS, NOISE = 6, 1.1


@dataclass
class Race:
    """The seconds that calls took, first from the tape and then eagerly."""

    reason: str
    """What to say if the tape loses."""
    replayed: list[float] = field(default_factory=list)
    eager: list[float] = field(default_factory=list)

    @property
    def needs_replays(self) -> bool:
        return len(self.replayed) < TIMED_CALLS

    @property
    def is_over(self) -> bool:
        return len(self.eager) == TIMED_CALLS

    @property
    def is_lost(self) -> bool:
        return min(self.replayed) > NOISE * min(self.eager)


def race_for(checked: CheckedTape, state: PythonState, saves_arithmetic: bool) -> Race | None:
    """A race for the first tape of a call, or None if that is sure to win.

    Args:
        checked: That tape.
        state: The Python state that is watched before each replay.
        saves_arithmetic: Whether the tape does the work on its large tensors more quickly.
    """
    tape_bytes = checked.tape.bytes
    cost = state.cost + (0 if saves_arithmetic else tape_bytes)
    if cost <= BYTES_SAVED_PER_CALL + BYTES_SAVED_PER_STEP * checked.steps:
        return None
    cause = "whose time goes into arithmetic"
    if state.cost > tape_bytes:
        cause = f"with {state.largest()} to watch for changes. Keep large data in tensors"
    return Race(f"a replay takes longer than the call itself, {cause}")
