"""Run any estimator on a rollout, so that it gives the right numbers and changes no data."""

from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import CompositeDistribution, set_composite_lp_aggregate
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode
from torchrl.objectives.value import GAE, MultiAgentGAE, ValueEstimatorBase, VTrace
from torchrl.objectives.value.advantages import TD0Estimator, TD1Estimator, TDLambdaEstimator

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.networks import evaluating, is_recurrent
from torchrl_ext.common.rollouts import next_key
from torchrl_ext.host.modules import ScoredActor, shallow_copy
from torchrl_ext.loop.estimators import fails_under_vmap, normalizes
from torchrl_ext.value.critic import critic_values
from torchrl_ext.value.diagnostics import check_estimate, check_next_observations
from torchrl_ext.value.fast_gae import GAE_EPS, FastGAE, check_rate
from torchrl_ext.value.normalize import standardize
from torchrl_ext.value.settings import chunk_rows, estimator_values, group_ids
from torchrl_ext.value.signals import (
    Ends,
    Keys,
    find_time_dim,
    fit,
    read_ends,
    read_signals,
    valid_entries,
)

# Estimators whose source we know: they keep their recursion and get their values from our critic
# pass. A subclass may do anything, so it is called as it is.
_AS_FAST_GAE = (GAE, FastGAE)
_FED_VALUES = (MultiAgentGAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace)
_VTRACE_EPS = 1e-5


class Estimate(NamedTuple):
    outputs: TensorDictBase
    """Every entry that the estimator wrote."""
    raw: Tensor
    """The advantage before any normalisation."""
    valid: Tensor | None


def is_stock(estimator: ValueEstimatorBase) -> bool:
    return type(estimator) in _AS_FAST_GAE + _FED_VALUES


def check_estimator(estimator: ValueEstimatorBase) -> None:
    """Refuse the settings that are known to give wrong numbers."""
    name = type(estimator).__name__
    if isinstance(estimator, type) or not callable(estimator):
        raise TypeError(
            "estimator must be a value estimator such as GAE(...), or a function from a rollout "
            f"to a rollout, got {estimator!r}."
        )
    if not isinstance(estimator, ValueEstimatorBase):
        return
    for rate in ("gamma", "lmbda"):
        if hasattr(estimator, rate):
            check_rate(rate, getattr(estimator, rate))
    if type(estimator) is GAE or isinstance(estimator, FastGAE):
        return
    if estimator.shifted:
        raise Refusal(
            f"{name}(shifted=True) drops steps after a truncation and can mix environments",
            fix="Build it with shifted=False.",
        )
    if not is_stock(estimator) and fails_under_vmap(estimator):
        raise Refusal(
            f"{name} calls its critic through vmap, which recurrent and BatchNorm layers do not "
            "support",
            fix="Derive it from FastGAE, or set its deactivate_vmap=True.",
        )


@torch.no_grad()
def estimate(
    estimator: ValueEstimatorBase,
    keys: Keys,
    rollout: TensorDictBase,
    target_params: TensorDictBase | None = None,
    what: str = "rollout",
) -> Estimate:
    """Call ``estimator`` once, on a copy of ``rollout``. ``keys`` names its entries.

    ``what`` is the word for ``rollout`` in an error.
    """
    data = rollout.exclude(keys.advantage, keys.value_target).copy()
    written = [keys.advantage, keys.value_target, keys.value, next_key(keys.value)]
    stock = is_stock(estimator)
    if stock:
        cls = FastGAE if type(estimator) in _AS_FAST_GAE else None
        # Normalisation is done below: it must leave out padding, and the logs need what it got.
        view = shallow_copy(
            estimator, cls, differentiable=False, average_gae=False, average_adv=False
        )
        if keys.value != view.tensor_keys.value:
            view.set_keys(value=keys.value)
        if cls is FastGAE:
            view(data, target_params=target_params)
        else:
            _feed_values(view, data, target_params)
    else:
        data = _call_as_is(estimator, keys, data)
        written += [key for key in data.keys(True, True) if key not in rollout.keys(True)]

    outputs = data.select(*written, strict=False).detach()
    raw = outputs.get(keys.advantage)
    valid = valid_entries(rollout, keys, raw)
    if valid is not None:
        for key in (keys.advantage, keys.value_target):
            if key in outputs:
                outputs.set(key, outputs.get(key).masked_fill(~valid, 0))
        raw = outputs.get(keys.advantage)
    check_estimate(outputs, keys, what)
    if normalizes(estimator):
        if stock:
            outputs.set(keys.advantage, _normalized(estimator, rollout, raw, valid))
        elif isinstance(estimator, GAE):
            raw = outputs.get(keys.value_target) - outputs.get(keys.value)
    return Estimate(outputs, raw, valid)


@torch.no_grad()
def first_values(
    estimator: ValueEstimatorBase, keys: Keys, rollout: TensorDictBase, needed: bool
) -> Tensor | None:
    """The critic's values on a rollout. An estimator that hides its critic is run if ``needed``."""
    critic = estimator.value_network if isinstance(estimator, ValueEstimatorBase) else None
    if critic is not None:
        ends = _read_ends(estimator, keys, rollout)
        return critic_values(critic, rollout, keys.value, ends, chunk_rows(estimator, rollout))[0]
    if needed and not isinstance(estimator, ValueEstimatorBase):
        return estimate(estimator, keys, rollout).outputs.get(keys.value, None)
    return None


def _normalized(
    estimator: ValueEstimatorBase, data: TensorDictBase, raw: Tensor, valid: Tensor | None
) -> Tensor:
    return standardize(
        raw,
        eps=_VTRACE_EPS if isinstance(estimator, VTrace) else GAE_EPS,
        valid=valid,
        keep_dims=[estimator.agent_dim] if isinstance(estimator, MultiAgentGAE) else [],
        groups=group_ids(estimator, data, raw),
    )


def _read_ends(estimator: ValueEstimatorBase, keys: Keys, data: TensorDictBase) -> Ends:
    return read_ends(data, keys, find_time_dim(data, getattr(estimator, "time_dim", None)))


def _feed_values(
    view: ValueEstimatorBase, data: TensorDictBase, target_params: TensorDictBase | None
) -> None:
    keys = view.tensor_keys
    ends = _read_ends(view, keys, data)
    values = estimator_values(view, data, ends, target_params=target_params)
    reward = data.get(next_key(keys.reward), None)
    if isinstance(view, MultiAgentGAE) and reward is not None and reward.ndim < values[0].ndim:
        data.set(next_key(keys.reward), reward.unsqueeze(view.agent_dim))
    signals = read_signals(data, keys, ends, *values, shared=False)
    if signals.valid is not None and getattr(view, "average_rewards", False):
        _refuse_padding(view, signals.valid, "average_rewards")
    data.set(keys.value, signals.value)
    data.set(next_key(keys.value), signals.next_value.masked_fill(signals.terminated, 0))
    data.set(next_key(keys.reward), signals.reward.to(signals.value.dtype))
    data.set(next_key(keys.done), signals.done | signals.terminated)
    data.set(next_key(keys.terminated), signals.terminated)
    view.value_network, view.auto_reset_env = None, False
    # TorchRL's vectorised recursions fail when the decay is 0, or close to it.
    if hasattr(view, "vectorized") and (view.gamma * view.lmbda < 1e-6).all():
        view.vectorized = False
    if isinstance(view, VTrace):
        view = _scoring_stored_actions(view, data, signals.valid)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        view(data)
    data.set(keys.value, values[0]).set(next_key(keys.value), values[1])


def _call_as_is(estimator: ValueEstimatorBase, keys: Keys, data: TensorDictBase) -> TensorDictBase:
    name = getattr(estimator, "__name__", type(estimator).__name__)
    reward = data.get(next_key(keys.reward), None)
    if reward is not None:
        data.set(next_key(keys.reward), reward.clone())
    if reward is not None and next_key(keys.done) in data and not isinstance(estimator, FastGAE):
        ends = _read_ends(estimator, keys, data)
        for key, flag in ((keys.done, ends.done), (keys.terminated, ends.terminated)):
            shared = flag.numel() < reward.numel()
            data.set(next_key(key), (fit(flag, reward, key) if shared else flag).clone())
        valid = valid_entries(data, keys, reward)
        if isinstance(estimator, ValueEstimatorBase):
            check_next_observations(data, estimator.value_network, ends)
            for setting in ("average_gae", "average_adv", "average_rewards"):
                masks = setting == "average_gae" and getattr(keys, "valid", None) is not None
                if valid is not None and getattr(estimator, setting, False) and not masks:
                    _refuse_padding(estimator, valid, setting)
        if isinstance(estimator, VTrace):
            estimator = _scoring_stored_actions(estimator, data, valid)
    # The modes that a loss runs its networks in.
    with set_recurrent_mode(True), set_exploration_type(ExplorationType.DETERMINISTIC):
        result = estimator(data)
    if isinstance(result, TensorDictBase):
        if result.batch_size != data.batch_size:
            raise ValueError(
                f"the estimator {name} turned a rollout of shape {list(data.batch_size)} into one "
                f"of {list(result.batch_size)}. Keep the shape: the hook flattens for the buffer."
            )
        data = result
    if keys.advantage not in data:
        raise KeyError(f"the estimator {name} did not write {keys.advantage!r}. Make it do so.")
    return data


def _refuse_padding(estimator: ValueEstimatorBase, valid: Tensor, setting: str) -> None:
    if not valid.all():
        raise ValueError(
            f"{type(estimator).__name__}({setting}=True) would count the rollout's padding in its "
            f"statistics. Collect with split_trajs=False, or set {setting}=False."
        )


def _scoring_stored_actions(vtrace: VTrace, data: TensorDictBase, valid: Tensor | None) -> VTrace:
    actor = vtrace.actor_network
    action_keys: list[NestedKey] = list(actor.dist_sample_keys)
    old_keys = vtrace.tensor_keys.sample_log_prob
    for key in action_keys + (old_keys if isinstance(old_keys, list) else [old_keys]):
        if key not in data:
            raise KeyError(
                f"VTrace needs {key!r}, which the rollout lacks. Build the actor with "
                "return_log_prob=True, and name its log-probability with the estimator's "
                "set_keys(sample_log_prob=...)."
            )
    with evaluating(actor), set_recurrent_mode(is_recurrent(actor)):
        dist = actor.get_dist(data.select(*actor.in_keys, strict=False).copy())
    if isinstance(dist, CompositeDistribution):
        with set_composite_lp_aggregate(True):
            log_prob = dist.log_prob(data.select(*action_keys))
    else:
        log_prob = dist.log_prob(data.get(action_keys[0]))
    if valid is not None:
        log_prob = log_prob.reshape(valid.shape).masked_fill(~valid, 0)
    return shallow_copy(vtrace, actor_network=ScoredActor(log_prob))
