"""Find out why a ratio is not 1, by small experiments on the batch that shows it.

Each test names a cause only if it has seen the evidence. They run in order, from the surest to the
vaguest, and the first to yield ends the search.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.common.networks import evaluating, heads, is_recurrent
from torchrl_ext.loop.collector_weights import outdated_params
from torchrl_ext.ratio.collected import Collected
from torchrl_ext.ratio.rounding import Tolerance
from torchrl_ext.ratio.scoring import Score, Scorer, per_row, tensors_at
from torchrl_ext.rules import policy_faults
from torchrl_ext.rules.policy_faults import NORMALISATION

Diagnosis = tuple[str, str]
"""The cause, which is a key of ``RATIO_FAULTS``, and the evidence for it."""

_FEWEST_ROWS_TO_HALVE = 4  # a half needs two rows to have statistics
_CHANCE_TIES = 2  # more actions than this share an extreme value only if they were clipped to it


@dataclass
class History:
    """What is known of how a batch was collected. Without a running loop that is only the policy.

    Attributes:
        acting_policy: The collector's policy.
        rollout: The latest rollout, as it was collected.
        lag_expected: Whether the collector is meant to act on older weights than the loss's.
        has_passed: Whether an earlier rollout's ratio was right.
        acted_with_dropout: Whether dropout was active during the collection.
        acted_with_batch_norm: Whether BatchNorm used batch statistics during the collection.
    """

    acting_policy: object
    rollout: Collected | None = None
    lag_expected: bool = False
    has_passed: bool = False
    acted_with_dropout: bool = False
    acted_with_batch_norm: bool = False


@dataclass
class Mismatch:
    """A batch whose ratio is not 1, with its ``score``. Masks have the shape ``[real rows]``."""

    scorer: Scorer
    data: TensorDictBase
    score: Score
    tolerance: Tolerance
    history: History

    def beyond_rounding(self, log_ratio: Tensor) -> Tensor:
        """Mark the rows of a ``[real rows, ratios]`` tensor that rounding does not account for."""
        return ~(log_ratio.abs().amax(-1) <= self.tolerance.allowed)  # so that NaN counts

    @cached_property
    def wrong_rows(self) -> Tensor:
        """Marks the rows at fault."""
        return self.beyond_rounding(self.score.log_ratio)

    @cached_property
    def stored_score(self) -> Score | None:
        """The score under the distribution that the collector stored, if it stored one."""
        return self.scorer.score_stored_parameters(self.data)

    def rescored(self, passes: int = 1) -> Tensor:
        """Score again, and return the log-ratio from the last of so many calls of the policy."""
        return self.scorer.score(self.data, passes).log_ratio.nan_to_num()

    def is_repeatable(self) -> bool:
        """Return whether the policy, from the same state, scores the rows the same twice."""
        return torch.equal(self.rescored(), self.rescored())


def find_cause(case: Mismatch) -> Diagnosis:
    """Return the first cause of ``case`` that shows, or ``"unknown"`` and what was ruled out."""
    return next(_diagnoses(case))


def _diagnoses(case: Mismatch) -> Iterator[Diagnosis]:
    if not case.score.stored[case.wrong_rows].any():
        yield "init_random_frames", "those rows store a log-probability of exactly 0"
    yield from _randomness(case)
    yield from _statistics(case)
    yield from _recurrence(case)
    yield from _changes_since_collection(case)
    yield from _changed_actions(case)

    stored = case.stored_score
    if stored is not None and case.beyond_rounding(stored.log_ratio).any():
        yield "unknown", "the stored distribution does not give the stored log-probability either"
    yield from _lag(case)
    if stored is None:
        yield "unknown", "no known cause leaves this trace"
    yield "unknown", "the stored values agree with each other, but the network's output has changed"


def _randomness(case: Mismatch) -> Iterator[Diagnosis]:
    policy = case.scorer.policy
    dropouts = policy_faults.active_dropout(policy)
    if not case.is_repeatable():
        evidence = "scoring the same rows twice gives two answers"
        with torch.no_grad(), evaluating(policy):
            is_dropout = dropouts and case.is_repeatable()
        if is_dropout:
            yield "dropout", f"{evidence}, except with {_first_name(dropouts)} in evaluation mode"
        yield "randomness in the policy", evidence
    if case.history.acted_with_dropout and not dropouts:
        yield "dropout", "it was active in the collector, and is not in the loss"


def _statistics(case: Mismatch) -> Iterator[Diagnosis]:
    """Look for a policy whose answer depends on the other rows, or on its earlier calls."""
    policy, data = case.scorer.policy, case.data
    if norms := policy_faults.batch_statistics(policy):
        yield "BatchNorm", f"{_first_name(norms)} uses the statistics of whichever rows it is given"
    if case.history.acted_with_batch_norm:
        yield "BatchNorm", "it was in training mode in the collector, and is not in the loss"
    for key in policy_faults.rewritten_inputs(policy):
        before, after = tensors_at(data, [key]), tensors_at(case.score.data, [key])
        if not all(map(torch.equal, before, after)):
            yield NORMALISATION, f"the policy writes over {key!r}, so the loss changes it twice"
    if not torch.equal(case.rescored(), case.rescored(passes=2)):
        yield NORMALISATION, "each call changes the policy's state, and so its next answer"
    if not is_recurrent(policy) and len(data) >= _FEWEST_ROWS_TO_HALVE:
        whole = case.score.log_ratio
        half = case.scorer.score(data[: len(data) // 2]).log_ratio
        change = torch.zeros_like(whole)
        change[: len(half)] = (half - whole[: len(half)]).nan_to_num()
        if case.beyond_rounding(change).any():
            yield NORMALISATION, "a row's score depends on the other rows of its batch"


def _recurrence(case: Mismatch) -> Iterator[Diagnosis]:
    data, is_init = case.data, case.data.get("is_init", None)
    if not is_recurrent(case.scorer.policy) or is_init is None:
        return
    if _is_right_row_by_row(case, torch.ones_like(is_init)):
        yield "missing primer", "each row is right when run from an empty recurrent state"
    if _is_right_row_by_row(case, torch.zeros_like(is_init)):
        evidence = "each row is right when run from its stored state"
        yield "recurrent policy on shuffled rows", evidence
    starts = is_init.reshape(*data.batch_size, -1).any(-1)
    starts[..., 0] = False  # there the state comes from the rollout, and is right
    after_a_start = per_row(starts.cumsum(-1) > 0, data)[:, 0]
    if after_a_start[case.wrong_rows].all() and data.batch_dims > 1:
        evidence = "each sequence is right until an episode starts within it"
        yield "recurrent state crosses episodes", evidence


def _is_right_row_by_row(case: Mismatch, is_init: Tensor) -> bool:
    """Whether the ratio is 1 with recurrent mode off, and the state cleared at ``is_init``."""
    stepwise = dataclasses.replace(case.scorer, recurrent=False)
    score = stepwise.score(case.data.copy().set("is_init", is_init))
    return not case.beyond_rounding(score.log_ratio).any()


def _changes_since_collection(case: Mismatch) -> Iterator[Diagnosis]:
    rollout, wrong = case.history.rollout, case.wrong_rows.cpu()
    if rollout is None:
        return
    if rollout.stale(case.data)[wrong].any():
        yield "stale buffer rows", "some of those rows are from the rollout before this one"
    new_inputs, new_choices = rollout.changed(case.data)
    if (new_inputs & ~new_choices)[wrong].all():
        yield "changed observations", "those rows have the collected action, but other inputs"
    is_foreign, is_as_collected = new_inputs & new_choices, ~new_inputs & ~new_choices
    if is_foreign[wrong].all() and is_as_collected[~wrong].any():
        yield "stale buffer rows", "those rows are not from this rollout, and its own are right"
    if names := rollout.changed_buffers():
        yield NORMALISATION, f"the policy's {names[0]!r} has changed since the collection"


def _changed_actions(case: Mismatch) -> Iterator[Diagnosis]:
    # Under the stored distribution only the action can be at fault, and not the network.
    log_ratio = (case.stored_score or case.score).log_ratio
    wrong = case.beyond_rounding(log_ratio)
    if not wrong.any():
        return
    rewriters = policy_faults.action_rewriters(case.history.acting_policy, case.scorer.action_keys)
    if noises := policy_faults.exploration_noises(rewriters):
        yield "exploration noise", f"{_first_name(noises)} changes the action after it is scored"
    if (log_ratio.abs().amax(-1) <= case.tolerance.through_tanh)[wrong].all():
        yield "saturated TanhNormal", "those actions are too near a bound for tanh to be undone"
    if _on_a_safe_bound(case)[wrong].all():
        yield "safe=True clipping", "every one of those actions lies on a bound of the spec"
    tied = _sharing_an_extreme(case)
    if tied[wrong].all() and not tied.all():
        yield "clipped actions", "those rows, unlike the others, share an extreme action"
    if rewriters:
        yield "changed actions", f"{_first_name(rewriters)} rewrites the action after it is scored"


def _on_a_safe_bound(case: Mismatch) -> Tensor:
    on_bound = torch.zeros_like(case.wrong_rows)
    for head in heads(case.scorer.policy):
        for key, box in policy_faults.safe_bounds(head).items():
            action = case.data.get(key)
            on_bound |= per_row((action <= box.low) | (action >= box.high), case.data).any(-1)
    return on_bound


def _sharing_an_extreme(case: Mismatch) -> Tensor:
    """Mark the rows with an action at the batch's least or greatest value, if many are."""
    tied = torch.zeros_like(case.wrong_rows)
    for action in tensors_at(case.data, case.scorer.action_keys):
        if action.is_floating_point():
            action = per_row(action, case.data)
            extreme = (action == action.amin(0)) | (action == action.amax(0))
            tied |= (extreme & (extreme.sum(0) > _CHANCE_TIES)).any(-1)
    return tied


def _lag(case: Mismatch) -> Iterator[Diagnosis]:
    history = case.history
    if history.lag_expected:
        yield "lag", "the collector acts on older weights than the loss's"
    if outdated_params(history.acting_policy, [case.scorer.policy]):
        yield "lag", "the collector's policy has other weights than the loss's"
    # The weights of a worker are out of sight, so there lag is what remains.
    if history.has_passed and history.rollout is not None and case.stored_score is not None:
        new_inputs, new_choices = history.rollout.changed(case.data)
        if not (new_inputs | new_choices).any():
            yield "lag", "the rows are as collected, and were right until the weights changed"


def _first_name(modules: Sequence[object]) -> str:
    return type(modules[0]).__name__
