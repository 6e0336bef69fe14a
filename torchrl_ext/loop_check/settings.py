"""What the user has said of the loop, against which the experiments hold what it does."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch.optim import Optimizer

ROLLOUTS, UPDATES, TRANSITIONS = 4, 32, 512
"""The least that is watched before a run is judged. Only rollouts with updates count."""


@dataclass
class LoopSettings:
    """A trainer states all of these. The defaults are for a hand-written loop, which cannot.

    Attributes:
        optimizers: Those that are known to train the loss.
        collected: Returns the transitions so far, also those before the watching began.
        total: The transitions of the whole run.
        lags: Whether the collector is meant to act on older weights than the learner's.
        sync_interval: The rollouts from one copy of the weights to the collector to the next.
        paces_target: Whether a hook steps the target network at an interval of its own.
        short_run: The updates of a run that may well end before the user's own code first
            copies to a target network.
        frame_skip: The environment's frames in a transition.
        clip_norm: The norm to which gradients should be clipped.
        stepper: The trainer's optimization stepper.
        estimator: What computes the advantages, if that is not the loss.
        may_change_later: Tells whether the user's code may change any of the given objects
            under a condition that is yet to come. Then it is no fault that it has not so far.
    """

    optimizers: list[Optimizer]
    collected: Callable[[], float]
    total: float = math.inf
    lags: bool = False
    sync_interval: int = 0
    paces_target: bool = False
    short_run: int = UPDATES
    frame_skip: int = 1
    clip_norm: float | None = None
    stepper: object = None
    estimator: object = None
    may_change_later: Callable[[Iterable[object]], bool] = lambda objects: True
