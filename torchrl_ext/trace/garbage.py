"""Keep Python's garbage collector out of recording and compiling.

They make enough short-lived objects to set off a pass over all that torch has imported, which takes
longer than they do.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_gc() -> Iterator[None]:
    """Put off collections until the end of the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
