"""Put a trainer's ``Forecast`` into words: the rows of ``explain``'s table, above its findings."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torchrl.data import SamplerWithoutReplacement
from torchrl.objectives import HardUpdate
from torchrl.objectives.value import GAE, ValueEstimatorBase

from torchrl_ext.collect.hook import reasons as collection_reasons
from torchrl_ext.common.numbers import amount
from torchrl_ext.common.origins import is_library_code
from torchrl_ext.common.rollouts import key_name
from torchrl_ext.host.trainers import STAGES
from torchrl_ext.loop.estimators import loss_key, normalizes
from torchrl_ext.loop.plans import Estimation, ResumePlan
from torchrl_ext.loop.recognise import display_name
from torchrl_ext.loop.replay import is_remote
from torchrl_ext.ratio.ratio_check import LogProbCheckHook
from torchrl_ext.ratio.target_kl import TargetKLHook
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.late_edits import ops_after_storing
from torchrl_ext.rules.target_timing import Period
from torchrl_ext.update.hook import UpdatePlan
from torchrl_ext.value.estimate import is_stock
from torchrl_ext.value.fast_gae import FastGAE

Row = tuple[str, str]
"""A label and its text."""

_WHEN = {"rollout": "once per rollout", "epoch": "before every epoch", "minibatch": "per minibatch"}


def describe(loop: Forecast, eager: dict[str, str | None]) -> list[Row]:
    """Return the rows for ``loop``. ``eager`` is what :func:`eager_reasons` gives for it."""
    return [
        ("rollout", _rollout(loop)),
        *_advantages(loop),
        ("updates", _updates(loop)),
        ("each transition", _uses(loop)),
        ("stored", _stored(loop)),
        *_target(loop),
        *_ratio(loop),
        *_resuming(loop),
        *_fast_path(eager),
        *_workarounds(loop),
        *_user_rows(loop),
    ]


def eager_reasons(loop: Forecast) -> dict[str, str | None]:
    """Return, for each part that is meant to be traced, why it runs eagerly, or else None."""
    plan = loop.plan_of(UpdatePlan)
    of_update = {} if plan is None else {"the update": plan.why_eager()}
    return of_update | collection_reasons(loop.facts)


def _rollout(loop: Forecast) -> str:
    if loop.pacing.tolerance:
        ahead = amount(loop.pacing.tolerance, "updates")
        return f"collected in the background, at most {ahead} ahead"
    if loop.trainer.async_collection:
        return "collected in the background"
    return "of no fixed size" if loop.rows is None else amount(loop.rows, "transitions")


# Advantages


def _advantages(loop: Forecast) -> Iterator[Row]:
    for estimation in loop.estimations:
        label, when = key_name(estimation.source.keys.advantage), _WHEN[estimation.per]
        if not estimation.reaches_loss:
            yield label, f"{when} but too late for the buffer, by {_estimator(estimation)}"
            continue
        if estimation.per == "minibatch" and (estimation.hooked or estimation.source.from_loss):
            when = "in the loss, on each minibatch"
        yield label, f"{when}, by {_estimator(estimation)}"
        yield "normalised", _normalised(loop, estimation)


def _estimator(estimation: Estimation) -> str:
    estimator = estimation.source.estimator
    if not isinstance(estimator, ValueEstimatorBase):
        return f"{getattr(estimator, '__name__', type(estimator).__name__)}, of unknown settings"
    settings = ", ".join(
        f"{name}={_number_or_range(getattr(estimator, name))}"
        for name in ("gamma", "lmbda")
        if hasattr(estimator, name)
    )
    text = f"{type(estimator).__name__}({settings})"
    if not estimation.hooked or type(estimator) is FastGAE:
        return text
    if type(estimator) is GAE:
        return f"{text}, run as FastGAE"
    why = "it is not GAE" if is_stock(estimator) else "a subclass may do anything"
    return f"{text}, not run as FastGAE since {why}"


def _number_or_range(setting: Tensor) -> str:
    """``gamma`` and ``lmbda`` may have a value for each step or agent."""
    extremes = torch.as_tensor(setting).detach().aminmax()
    low, high = f"{float(extremes.min):.6g}", f"{float(extremes.max):.6g}"
    return low if low == high else f"{low} to {high}"


def _normalised(loop: Forecast, estimation: Estimation) -> str:
    loss, source = loop.loss, estimation.source
    places = []
    if normalizes(source.estimator):
        batch = "minibatch" if estimation.per == "minibatch" else "rollout"
        places.append(f"over the {batch}, by the estimator")
    if estimation.takes_normalization:
        places.append("over the rollout, once, by the hook")
    elif source.writes(loss_key(loss, "advantage")):
        if getattr(loss, "normalize_advantage", False):
            places.append("over each minibatch, by the loss")
        if getattr(loss, "advantage_norm", None) is not None:
            places.append("by the loss's running scale")
    if places:
        return ", then ".join(places)
    is_all_known = is_library_code(type(loss)) and is_stock(source.estimator)
    return "no" if is_all_known else "no, unless your own code does it"


def _ratio(loop: Forecast) -> Iterator[Row]:
    if loop.estimations:
        is_checked = loop.facts.hooks_of(LogProbCheckHook)
        yield "ratio", "checked on each rollout" if is_checked else "not checked"


# Updates, the buffer and the target network


def _updates(loop: Forecast) -> str:
    text, size = _how_many_updates(loop), loop.minibatches.size
    if size is not None:
        about = "about " if loop.passes_over_segments else ""
        unit = "rows" if loop.minibatches.rows_are_transitions else "sequences"
        text += f", on {about}{amount(size, unit)} each"
    for hook in loop.facts.hooks_of(TargetKLHook):
        text += f"; they stop early when the KL exceeds {hook.target_kl:g}"
    return text


def _how_many_updates(loop: Forecast) -> str:
    if loop.pacing.description:
        return loop.pacing.description
    if loop.trainer.async_collection:
        return "as many as the machine has time for"
    if loop.updates is None:
        return "no fixed number per rollout"
    at_least = "at least " if loop.passes_over_segments else ""
    updates, epochs = amount(loop.updates, "updates"), amount(loop.trainer.num_epochs, "epochs")
    return f"{at_least}{updates} per rollout, in {epochs}"


def _uses(loop: Forecast) -> str:
    if loop.uses is None:
        return "is used an unknown number of times"
    passes_over_rollout = loop.passes is not None and loop.pass_rows == loop.rows
    is_even = loop.minibatches.are_whole_rollouts or passes_over_rollout
    on_average = "" if is_even and loop.uses.denominator == 1 else " on average"
    return f"is used {amount(loop.uses, 'times')}{on_average}, {_order(loop)}"


def _order(loop: Forecast) -> str:
    sampler = loop.minibatches.sampler
    if loop.buffer is None or isinstance(sampler, SamplerWithoutReplacement):
        return "in shuffled rows" if loop.minibatches.shuffle_steps else "in time order"
    # A buffer on Ray keeps its sampler out of sight.
    return f"drawn by a {type(loop.buffer if sampler is None else sampler).__name__}"


def _stored(loop: Forecast) -> str:
    if loop.buffer is None:
        return "nothing: there is no replay buffer"
    if loop.has_value_hook:
        return "the current rollout, and nothing older"
    if not loop.copies:
        return "nothing, unless your own code fills the buffer"
    if loop.estimations and loop.rows == loop.buffer.storage.max_size:
        return f"the current rollout, written {amount(loop.copies, 'times')}"
    which = "every transition after warm-up" if loop.warm_up_lost else "every transition"
    how_often = "once" if loop.copies == 1 else amount(loop.copies, "times")
    if is_remote(loop.buffer):
        return f"{which}, {how_often}, in a buffer on Ray"
    return f"{which}, {how_often}, in a buffer of {amount(loop.buffer.storage.max_size, 'rows')}"


def _target(loop: Forecast) -> Iterator[Row]:
    timing = loop.target
    if not timing.updaters:
        return
    updater = timing.updaters[0]
    step = "a copy" if isinstance(updater, HardUpdate) else "a step"
    if hasattr(updater, "eps"):
        step = f"a step of tau={1 - updater.eps:.6g}"
    when = _every(timing.interval)
    if timing.seen_by_loss != timing.interval:
        when = (
            f"{_every(Period(transitions=timing.interval.transitions))}, but never within a group "
            f"of updates, so the loss sees a change {_every(timing.seen_by_loss)}"
        )
    yield "target", f"{step} {when}"


def _every(period: Period) -> str:
    known = [
        f"every {amount(count, unit).removeprefix('1 ')}"
        for unit, count in period._asdict().items()
        if count is not None
    ]
    return ", which is ".join(known) or "at no fixed interval"


# The other hooks, and the user's code


def _resuming(loop: Forecast) -> Iterator[Row]:
    plan = loop.plan_of(ResumePlan)
    if plan is None:
        return
    start = f"goes on from {plan.latest.name}" if plan.latest else "has no save to go on from"
    yield "saved", f"every {amount(plan.every, 'transitions')} in {plan.directory}, and {start}"
    if plan.why_new_episodes:
        yield "on resuming", f"new episodes start, because {plan.why_new_episodes}"
    else:
        yield "on resuming", "episodes go on, if their replay matches"


def _fast_path(eager: dict[str, str | None]) -> Iterator[Row]:
    for part, reason in eager.items():
        if reason:
            yield "fast path", f"{part} runs eagerly, because {reason}"
        else:
            yield "fast path", f"{part} is traced, unless the run has to fall back"


def _workarounds(loop: Forecast) -> list[Row]:
    rows = [("workaround", fix) for plan in loop.plans for fix in plan.fixes]
    return list(dict.fromkeys(rows))  # two hooks may need the same one


def _user_rows(loop: Forecast) -> Iterator[Row]:
    facts = loop.facts
    # If the rollout is stored at batch_process, every op at pre_epoch is late.
    stores_earlier = facts.extends and not (loop.stores_each_epoch or loop.has_value_hook)
    late = facts.user_ops("pre_epoch") if stores_earlier else ops_after_storing(facts)
    if late:
        names = ", ".join(display_name(op.function) for op in late)
        yield "after storing", f"{names} at 'pre_epoch', so no edit there reaches the loss"
    if names := ", ".join(loop.user_code(*STAGES)):
        yield "your code", f"{names}, which this table does not take into account"
