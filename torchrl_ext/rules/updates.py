"""Rules on the number of updates and target syncs: there are some, and not without end."""

import math
from collections.abc import Iterator

from torchrl.data import ConsumingSampler, SamplerWithoutReplacement
from torchrl.data.replay_buffers import Sampler

from torchrl_ext.common.origins import is_library_code
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.rule import THROTTLE, Cause, rule

_ONE_STEP = "trainer.optim_steps_per_batch = 1"


def _steps_are_set_later(loop: Forecast) -> bool:
    """Whether the throttle, or perhaps a user's op, sets ``optim_steps_per_batch`` as it goes."""
    return loop.schedule is not None or bool(loop.facts.user_ops("pre_optim_steps"))


@rule("no updates", "wrong", "any", so="the trainer trains nothing.")
def no_steps(loop: Forecast) -> Iterator[Cause]:
    """``optim_steps_per_batch`` is 0 or less. The throttle overrides it."""
    if loop.steps_per_epoch < 1 and not _steps_are_set_later(loop):
        yield Cause(f"optim_steps_per_batch={loop.steps_per_epoch}", _ONE_STEP)


def _may_run_out(sampler: Sampler) -> bool:
    """Two kinds of TorchRL's samplers do, and a user's own may."""
    runs_out = isinstance(sampler, (SamplerWithoutReplacement, ConsumingSampler))
    return runs_out or not (sampler is None or is_library_code(sampler))


@rule("endless epoch", "wrong", "any", so="the first epoch never ends.")
def endless(loop: Forecast) -> Iterator[Cause]:
    """``optim_steps_per_batch`` is None, and no sampler runs out."""
    if loop.steps_per_epoch < math.inf or _steps_are_set_later(loop):
        return
    sampler_ends_it = loop.makes_passes or (
        loop.iterates and _may_run_out(loop.minibatches.sampler)
    )
    # An op ends an epoch by raising StopIteration.
    if not (sampler_ends_it or loop.facts.user_ops("process_optim_batch")):
        yield Cause("optim_steps_per_batch is None, and no sampler runs out", _ONE_STEP)


def _run_length(loop: Forecast) -> dict[str, float]:
    """The most ``"transitions"`` and ``"updates"`` in the whole run. Infinity is no known limit."""
    trainer, facts = loop.trainer, loop.facts
    if not math.isfinite(trainer.total_frames):
        return {"transitions": math.inf, "updates": math.inf}
    rows = facts.rows or 1
    frames_per_rollout = rows * facts.frames_per_transition
    # Only a run with an offline phase can end before its first rollout.
    fewest_rollouts = 0 if facts.offline_updates else 1
    rollouts = max(math.ceil(trainer.total_frames / frames_per_rollout), fewest_rollouts)
    if loop.schedule is None:
        epochs = (rollouts - loop.rollouts_without_updates(frames_per_rollout)) * trainer.num_epochs
        online = epochs * max(loop.steps_per_epoch, 1) if epochs > 0 else 0
        updates: float = facts.offline_updates + online
    else:
        updates = math.inf if loop.rate is None else loop.schedule.updates_due(rollouts * rows)
    return {"transitions": rollouts * rows, "updates": updates}


def _run_ends_before(loop: Forecast) -> str:
    return f"total_frames={loop.trainer.total_frames:,} ends the run before"


@rule("no update in the run", "unusual", "any", so="the run only collects.")
def too_short_to_update(loop: Forecast) -> Iterator[Cause]:
    """``total_frames`` ends the run before the first update."""
    if _run_length(loop)["updates"]:
        return
    if loop.schedule is None:
        yield Cause(
            f"the warm-up lasts init_random_frames={loop.facts.warm_up:,}, and "
            f"{_run_ends_before(loop)}",
            "Lower init_random_frames, or raise total_frames.",
        )
    else:
        yield Cause(
            f"the first is due at transition {loop.schedule.transition_of(1):,}, and "
            f"{_run_ends_before(loop)}",
            "Lower learning_starts, or raise the rate or total_frames.",
        )


@rule(
    "no target sync in the run",
    "unusual",
    "any",
    so="the target network keeps its first weights.",
)
def too_short_to_sync(loop: Forecast) -> Iterator[Cause]:
    """``total_frames`` ends the run before the first target sync."""
    if loop.pacing.interval is None:
        return
    every, unit = loop.pacing.interval
    length = _run_length(loop)
    if length["updates"] and every > length.get(unit, math.inf):
        yield Cause(
            f"the first is due after {every:,} {unit}, and {_run_ends_before(loop)}",
            "Lower TargetSyncHook's every, or raise total_frames.",
        )


@rule(
    "no rate limit",
    "unusual",
    "off-policy",
    so="the updates per transition depend on the machine, and a dead collector hangs the run.",
)
def unlimited(loop: Forecast) -> Iterator[Cause]:
    """Collection is asynchronous, and there is no throttle."""
    if loop.trainer.async_collection and loop.schedule is None:
        yield Cause("the trainer has async_collection=True", THROTTLE)


@rule(
    "sampler runs out",
    "unusual",
    "off-policy",
    so="the end of each pass cuts the updates short.",
)
def running_out(loop: Forecast) -> Iterator[Cause]:
    """The end of a sampler's pass cuts the updates short, and there is no throttle."""
    if loop.makes_passes and 0 < loop.steps_per_epoch < math.inf:
        yield Cause(f"the buffer has a {type(loop.minibatches.sampler).__name__}", THROTTLE)


@rule(
    "warm-up in two units",
    "unusual",
    "off-policy",
    so="updates start while actions are still random.",
)
def two_units(loop: Forecast) -> Iterator[Cause]:
    """``frame_skip`` ends the trainer's warm-up before the collector's. There is no throttle."""
    skip = loop.trainer.frame_skip
    if loop.schedule is None and skip > 1 and loop.facts.warm_up:
        yield Cause(f"the trainer counts frame_skip={skip} and the collector does not", THROTTLE)
