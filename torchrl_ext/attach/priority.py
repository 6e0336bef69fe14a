"""The one ordered list of this package's hooks.

The order in which a user registers hooks changes no result, because they always plan in this order.
"""

from enum import IntEnum, auto


class Priority(IntEnum):
    """A hook's place. Hooks that share one plan together, and a later one's ops run later."""

    EPISODE_STATS = auto()
    THROTTLE = auto()
    VALUE = auto()
    FAST_UPDATE = auto()
    LOG_PROB_CHECK = auto()
    TARGET_KL = auto()
    LOOP_CHECK = auto()
    FAST_COLLECT = auto()
    RESUME = auto()
