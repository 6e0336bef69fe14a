"""``FastUpdate``: the traced update for a hand-written loop, which has no trainer."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

from tensordict import TensorDictBase
from torch.optim import Optimizer

from torchrl_ext.common.observers import OBSERVERS
from torchrl_ext.update.objective import Loss, loop_objective
from torchrl_ext.update.traced_update import Clipping, TracedUpdate


class FastUpdate:
    """Make the updates of a loop without a trainer, with less overhead and the same results.

    A call does what the usual loop does: ``zero_grad``, the loss, ``backward``, clipping and
    ``step``. The middle three are recorded once and then replayed, and Adam and AdamW run fused. A
    loss that cannot be replayed safely runs eagerly, with one warning.

    Whatever the loss writes to the minibatch, such as priorities, is there after the call.
    Schedulers work as usual, and you may change the loss's settings between calls. Gradients do not
    add up over several calls.

    An entry such as ``"critic_loss"`` does not start with ``loss``, so it is not added up. If it
    has a gradient and is no part of what is minimised, the call raises a ``ValueError``. Rename it
    to ``"loss_critic"``, or detach it if it is only for logging.

    For optimizers that step in turns, as in TD3, build one ``FastUpdate`` for each, around a
    function that returns its own loss. As in the usual loop, the actor's loss leaves gradients on
    the critic, and the critic's next update clears them first.

    It can be deep-copied or pickled, also as part of an agent, and the copy records a trace of its
    own. Python does not copy a plain function, so for this the loss has to be a module or a method.
    A copy whose loss still uses the original weights raises a ``ValueError`` when it is called.

    Args:
        loss: A loss module, or any function of a minibatch. It returns one tensor, a TensorDict or
            a dict whose entries named ``loss*`` are added up, or a pair of one tensor and metrics.
        optimizer: The optimizer to step, or a list of those that step together.
        clip_norm: The most that the norm of all their gradients may be. None means no limit.

    Examples:
        >>> update = FastUpdate(loss, optimizer, clip_norm=0.5)
        >>> metrics = update(minibatch)
        >>> "loss_objective" in metrics and "grad_norm" in metrics
        True
    """

    # One update's loss may be a method of the agent that holds the update.
    _unread_in_a_trace = ("_update", "_optimizers", "_loss", "_is_untried_copy")

    def __init__(
        self,
        loss: Loss,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        clip_norm: float | None = None,
    ) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a module or a function, got {type(loss).__name__}.")
        optimizers: list[Any] = [*optimizer] if isinstance(optimizer, Sequence) else [optimizer]
        if {hasattr(given, "param_groups") for given in optimizers} != {True}:
            raise TypeError(
                "optimizer must be a torch optimizer, a list of them, or what "
                f"torchrl.objectives.group_optimizers makes of several, got {optimizer!r}."
            )
        is_number = isinstance(clip_norm, Real) and not isinstance(clip_norm, bool)
        if clip_norm is not None and not (is_number and 0 < clip_norm <= math.inf):
            raise ValueError(f"clip_norm must be a number above 0, or None, got {clip_norm!r}.")
        self.__setstate__((loss, optimizers, clip_norm))
        self._is_untried_copy = False

    def __call__(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Make one update.

        Returns:
            The loss's entries, detached, and ``"grad_norm"``, the norm before clipping.
        """
        if not isinstance(minibatch, TensorDictBase):
            raise TypeError(f"a minibatch must be a TensorDict, got {type(minibatch).__name__}.")
        for observer in OBSERVERS:
            observer.before_fast_update(self._loss, minibatch, self._optimizers)
        update, clipping = self._update, Clipping(by_norm=True, limit=self._clip_norm)
        reason = update.prepare(minibatch, self._optimizers) or update.traced.reason
        update.clear_old_gradients()  # such as those that an actor's loss has left on the critic
        objective = partial(loop_objective, self._loss)
        if reason is None:
            metrics = update.compute(objective, minibatch, clipping)
        else:
            metrics = update.compute_eagerly(objective, minibatch, clipping, reason)
        if self._is_untried_copy and not update.trains_something:
            raise ValueError(
                "this copy of a FastUpdate would train nothing: its optimizer has copies of the "
                "weights, but its loss is a function that still uses the originals. Make the loss "
                "a module, or a method of the object that holds the networks."
            )
        self._is_untried_copy = False
        update.step()
        return metrics

    @property
    def fallback_reason(self) -> str | None:
        """Why the latest update could not be traced, or None if nothing is in the way."""
        return self._update.reason

    def __getstate__(self) -> tuple[Loss, list[Optimizer], float | None]:
        """A copy records a trace of its own, since a trace is bound to the weights' memory."""
        return self._loss, self._optimizers, self._clip_norm

    def __setstate__(self, state: tuple[Loss, list[Optimizer], float | None]) -> None:
        self._loss, self._optimizers, self._clip_norm = state
        self._update = TracedUpdate(self._loss, "FastUpdate: the loss")
        self._is_untried_copy = True
