"""Rules on what an on-policy epoch trains on: each transition of the latest rollout, once.

A value hook sees to the passes and the buffer's size itself, and refuses what it cannot put right.
So all but the first of these rules are about trainers without one.
"""

from collections.abc import Iterator

from torchrl.data import SamplerWithoutReplacement, SliceSampler
from torchrl.trainers.algorithms import OnPolicyTrainer

from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.rule import EPOCH_HOOK, Cause, rule

_WHOLE_PASSES = "trainer.optim_steps_per_batch = None"


@rule(
    "uneven sampling",
    "unusual",
    "on-policy",
    so="an epoch repeats some transitions and misses others.",
    spoils="minibatches",
)
def uneven(loop: Forecast) -> Iterator[Cause]:
    """An epoch repeats some transitions and misses others. A value hook fixes the windows of
    ``from_env``.
    """
    sampler = loop.minibatches.sampler
    if loop.minibatches.windows is not None:
        hook_would_fix = isinstance(loop.trainer, OnPolicyTrainer) and not loop.has_value_hook
        by_hand = "Use a replay buffer with sampler=TrajectorySampler(slice_len=...)."
        yield Cause(
            "BatchSubSampler draws random windows", EPOCH_HOOK if hook_would_fix else by_hand
        )
    elif loop.buffer is not None and not loop.trainer.async_collection:
        evidence = f"minibatches come from a {type(sampler).__name__}"
        if isinstance(sampler, SliceSampler):
            yield Cause(evidence, "Build the buffer with sampler=TrajectorySampler().")
        elif not isinstance(sampler, SamplerWithoutReplacement):
            yield Cause(evidence, "Build the buffer with sampler=SamplerWithoutReplacement().")


def _stock_pass_length(loop: Forecast) -> int:
    """The minibatches in a pass of the trainer's own sampling op. 0 if there is no such number."""
    return 0 if loop.has_value_hook or loop.pass_length is None else loop.pass_length


@rule(
    "empty epochs",
    "wrong",
    "on-policy",
    so="every second epoch makes no update.",
    fixed_by_hook=True,
)
def empty(loop: Forecast) -> Iterator[Cause]:
    """``optim_steps_per_batch`` is exactly one pass, so every second epoch makes no update.

    The trainer finds that a pass is over only when it asks for one more minibatch. If that is the
    first request of an epoch, the epoch ends there.
    """
    if 0 < loop.steps_per_epoch == _stock_pass_length(loop):
        yield Cause("optim_steps_per_batch is exactly one pass", _WHOLE_PASSES)


@rule(
    "partial epochs",
    "wrong",
    "on-policy",
    so="some rows of a rollout are never used.",
    spoils="minibatches",
)
def partial(loop: Forecast) -> Iterator[Cause]:
    """``optim_steps_per_batch`` is less than one pass."""
    steps, length = loop.steps_per_epoch, _stock_pass_length(loop)
    if 0 < steps < length:
        yield Cause(f"an epoch makes {steps} of a pass's {length} updates", _WHOLE_PASSES)


def _spare_rows(loop: Forecast) -> int:
    """The buffer's capacity less a rollout. 0 if the two cannot or need not be compared."""
    if loop.has_value_hook or loop.buffer is None or loop.rows is None:
        return 0
    return loop.buffer.storage.max_size - loop.rows if loop.minibatches.rows_are_transitions else 0


def _wrong_capacity(loop: Forecast) -> Cause:
    return Cause(
        f"the buffer holds {loop.buffer.storage.max_size:,} rows and a rollout has {loop.rows:,}",
        f"Build its storage with max_size={loop.rows}.",
    )


@rule(
    "stale rows",
    "wrong",
    "on-policy",
    so="epochs also train on older rollouts.",
    fixed_by_hook=True,
    spoils="minibatches",
)
def stale(loop: Forecast) -> Iterator[Cause]:
    """The buffer is larger than a rollout."""
    if _spare_rows(loop) > 0:
        yield _wrong_capacity(loop)


@rule("rows lost", "wrong", "on-policy", so="some rows are never used.")
def lost(loop: Forecast) -> Iterator[Cause]:
    """The buffer is smaller than a rollout."""
    if _spare_rows(loop) < 0:
        yield _wrong_capacity(loop)
