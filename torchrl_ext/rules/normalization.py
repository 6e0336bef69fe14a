"""Rules on the normalisation of advantages, which must see real rows, and more than one.

The value hooks also report both faults from the data, where the setup cannot show them.
"""

from collections.abc import Iterator
from typing import cast

from torchrl.trainers import mask_batch

from torchrl_ext.loop.estimators import normalizes
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.rule import ROLLOUT_HOOK, Cause, Register, rule

DROP_PADDING = (
    "Register torchrl.trainers.mask_batch at 'process_optim_batch', collect with "
    "split_trajs=False, or use RolloutValueHook(), which normalises the real rows."
)
NO_ROW_OVER = "Choose a batch size that does not leave one row over, or use RolloutValueHook()."


def _stock_estimator_normalises(loop: Forecast) -> bool:
    return any(normalizes(found.source.estimator) for found in loop.estimations if not found.hooked)


def _loss_normalises(loop: Forecast) -> bool:
    hook_does_it = any(estimation.takes_normalization for estimation in loop.estimations)
    return getattr(loop.loss, "normalize_advantage", False) and not hook_does_it


def _rollout_hook_or(fix: str, loop: Forecast) -> str | Register:
    """A trainer takes one value hook, so only one that has none is told to add it."""
    return fix if loop.has_value_hook else ROLLOUT_HOOK


def _loss_gets_padding(loop: Forecast) -> bool:
    """Whether padded rollouts go to the loss whole, past no op that may drop the padding."""
    batches = loop.minibatches
    if not batches.are_whole_rollouts or batches.sampler is not None:
        return False
    is_masked = any(op.function is mask_batch for op in loop.facts.at("process_optim_batch"))
    return not (is_masked or loop.facts.user_ops("process_optim_batch"))


@rule("padding in the normalisation", "wrong", "on-policy", so="its zeros shift every advantage.")
def counted_padding(loop: Forecast) -> Iterator[Cause]:
    """Advantages are normalised with the padding of ``split_trajs``. ``RolloutValueHook`` fixes
    it.
    """
    by_loss = _loss_normalises(loop) and _loss_gets_padding(loop)
    if loop.facts.pads and (by_loss or _stock_estimator_normalises(loop)):
        evidence = "advantages are normalised with the padding that split_trajs adds"
        yield Cause(evidence, _rollout_hook_or(DROP_PADDING, loop))


def _pass_ends_in_one_row(loop: Forecast) -> bool:
    batches = loop.minibatches
    if not loop.pass_length or loop.passes_over_segments or batches.sampler.drop_last:
        return False
    return cast(int, loop.pass_rows) % cast(int, batches.size) == 1  # pass_length needs both


@rule("normalising one row", "wrong", "on-policy", so="its advantage is NaN.")
def single_row(loop: Forecast) -> Iterator[Cause]:
    """A single row is normalised, which gives NaN. ``RolloutValueHook`` fixes it.

    The loss leaves a single number alone, but not a single row of agents that it keeps apart.
    """
    keeps_agents_apart = len(getattr(loop.loss, "normalize_advantage_exclude_dims", ())) > 0
    by_loss = _loss_normalises(loop) and keeps_agents_apart and _pass_ends_in_one_row(loop)
    by_estimator = _stock_estimator_normalises(loop) and loop.rows == 1
    if by_loss or by_estimator:
        evidence = "a single row is normalised, and has no standard deviation"
        yield Cause(evidence, _rollout_hook_or(NO_ROW_OVER, loop))
