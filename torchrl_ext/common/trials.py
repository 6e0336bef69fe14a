"""Try a shortcut before it is used.

The fast path compares each quick way to compute something with torch's own. A way that fails,
raises or warns is dropped, and the user is to see nothing of that.
"""

import threading
import warnings
from collections.abc import Callable
from typing import TextIO

import torch

# The filters of warnings are global, and two threads would put back each other's.
_ONE_AT_A_TIME = threading.RLock()


def fault_of(trial: Callable[[], bool]) -> str | None:
    """Run ``trial``, which returns whether a shortcut gave the right result. Say what went wrong.

    An exception or a warning is a fault too, and neither reaches the user.

    Returns:
        None if all went well, or else a clause such as "it gives another result".
    """
    faults: list[str] = []
    thread = threading.get_ident()

    def note(message: Warning | str, *where: type[Warning] | str | int | TextIO | None) -> None:
        if threading.get_ident() == thread:
            faults.append(f"it warns: {message}")
        else:  # another thread's warning is no fault of the trial
            show(message, *where)  # type: ignore[arg-type]

    with _ONE_AT_A_TIME, warnings.catch_warnings():
        warnings.simplefilter("always")
        # Imports, collected garbage and CUDA's sync debug mode say nothing about a result.
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", ResourceWarning)
        warnings.filterwarnings("ignore", "called a synchronizing")
        show, warnings.showwarning = warnings.showwarning, note  # type: ignore[assignment]
        try:
            if not _WithinTorch.apply(trial):
                faults.append("it gives another result")
        except Exception as error:
            faults.append(f"it raises {type(error).__name__}: {error}")
    if not faults:
        return None
    first_line = faults[0].partition("\n")[0]
    return first_line.rstrip(".")


class _WithinTorch(torch.autograd.Function):
    """Within it, the warnings of ``torch.ops`` are Python's. Otherwise C++ prints them itself."""

    @staticmethod
    def forward(ctx: object, trial: Callable[[], bool]) -> bool:
        return trial()
