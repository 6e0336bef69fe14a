"""Run any estimator on a rollout, so that it gives the right numbers and changes no data.

There are three ways, by the estimator's exact class:

- ``GAE`` and ``FastGAE`` run as ``FastGAE``.
- TorchRL's other estimators keep their own recursion, and are fed the values and the ends of
  trajectories that ``FastGAE`` would use. With G as the value target and the advantage as G - V::

      TD(0):       G[t] = r[t] + gamma * V[t+1]
      TD(1):       G[t] = r[t] + gamma * G[t+1]
      TD(lambda):  G[t] = r[t] + gamma * ((1 - lmbda) * V[t+1] + lmbda * G[t+1])

  ``MultiAgentGAE`` is GAE for each agent, and ``VTrace`` is in ``fixes.vtrace_actions``.
- A subclass or a function may do anything, so it is called as it is, on a copy of the rollout
  whose done flags mark every trajectory's end.

The user's estimator is never changed. Each call runs on a fresh shallow copy of it, so an annealed
``lmbda``, a loaded checkpoint and forward hooks all apply.
"""

from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode
from torchrl.objectives.value import GAE, MultiAgentGAE, ValueEstimatorBase, VTrace
from torchrl.objectives.value.advantages import TD0Estimator, TD1Estimator, TDLambdaEstimator

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.rollouts import next_key
from torchrl_ext.fixes.vtrace_actions import scoring_stored_actions
from torchrl_ext.host.modules import shallow_copy
from torchrl_ext.loop.estimators import Keys, fails_under_vmap, normalizes
from torchrl_ext.value.critic import critic_values
from torchrl_ext.value.diagnostics import Outputs, check_estimate, check_next_observations
from torchrl_ext.value.fast_gae import GAE_EPS, FastGAE, check_rate
from torchrl_ext.value.normalize import standardize
from torchrl_ext.value.settings import chunk_rows, estimator_values, group_ids
from torchrl_ext.value.signals import Ends, expand_like, read_ends, read_signals, valid_mask

_RUN_AS_FAST_GAE = (GAE, FastGAE)
_FED_WITH_VALUES = (MultiAgentGAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace)
_VTRACE_EPS = 1e-5  # the floor that VTrace puts under the standard deviation
_LEAST_VECTORIZED_DECAY = 1e-6  # TorchRL's vectorised recursions fail at or near a decay of 0


class Estimate(NamedTuple):
    """What one call of an estimator gave. All tensors are detached."""

    outputs: Outputs
    """Every tensor that it wrote. The advantage and the value target are 0 in padding."""
    raw: Tensor
    """The advantage before any normalisation, as far as that is known."""
    valid: Tensor | None
    """What is not padding, in the shape of the advantage. None if the rollout marks none."""


def is_stock(estimator: ValueEstimatorBase) -> bool:
    """Whether its class is one whose code is known, and not a subclass or a function."""
    return type(estimator) in _RUN_AS_FAST_GAE + _FED_WITH_VALUES


def check_estimator(estimator: ValueEstimatorBase) -> None:
    """Refuse what is no estimator, and the settings that are known to give wrong numbers."""
    if isinstance(estimator, type) or not callable(estimator):
        raise TypeError(
            "estimator must be a value estimator such as GAE(...), or a function from a rollout "
            f"to a rollout, got {estimator!r}."
        )
    if not isinstance(estimator, ValueEstimatorBase):
        return
    check_rate("gamma", getattr(estimator, "gamma", 0))
    check_rate("lmbda", getattr(estimator, "lmbda", 0))
    if type(estimator) is GAE or isinstance(estimator, FastGAE):
        return
    name = type(estimator).__name__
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
    """Call ``estimator`` once, and check that its results are finite.

    Args:
        estimator: One of TorchRL's, a subclass, or a function from a rollout to a rollout.
        keys: The names of what it reads and writes.
        rollout: Steps in time order. It is not changed, and old advantages in it are ignored.
        target_params: The critic's weights for the next values, if those are others.
        what: The word for ``rollout`` in an error.
    """
    data = rollout.copy().exclude(keys.advantage, keys.value_target, inplace=True)
    written = [keys.advantage, keys.value_target, keys.value, next_key(keys.value)]
    if is_stock(estimator):
        _run_stock(estimator, keys, data, target_params)
    else:
        data = _run_as_it_is(estimator, keys, data)
        written = [key for key in data.keys(True, True) if key not in rollout] + written

    outputs: Outputs = {}
    for key in written:
        if (tensor := data.get(key, None)) is not None:
            outputs[key] = tensor.detach()
    valid = valid_mask(rollout, keys, outputs[keys.advantage])
    if valid is not None:
        for key in outputs.keys() & {keys.advantage, keys.value_target}:
            outputs[key] = outputs[key].masked_fill(~valid, 0)
    check_estimate(outputs, keys, rollout.batch_size, what)

    raw = outputs[keys.advantage]
    if normalizes(estimator):
        if is_stock(estimator):
            outputs[keys.advantage] = _normalized(estimator, rollout, raw, valid)
        elif isinstance(estimator, GAE):  # it has normalised them itself
            raw = outputs[keys.value_target] - outputs[keys.value]
    return Estimate(outputs, raw, valid)


@torch.no_grad()
def current_values(
    estimator: ValueEstimatorBase, keys: Keys, rollout: TensorDictBase, needed: bool
) -> Tensor | None:
    """Return the values that the estimator's critic now gives a rollout, or None.

    A function does not show its critic, so it has to be run whole. That is done only if ``needed``.
    """
    if not isinstance(estimator, ValueEstimatorBase):
        return estimate(estimator, keys, rollout).outputs.get(keys.value) if needed else None
    if estimator.value_network is None:
        return None
    ends, rows = _read_ends(estimator, keys, rollout), chunk_rows(estimator, rollout)
    return critic_values(estimator.value_network, rollout, keys.value, ends, rows)[0]


def _read_ends(estimator: ValueEstimatorBase, keys: Keys, data: TensorDictBase) -> Ends:
    return read_ends(data, keys, getattr(estimator, "time_dim", None))


def _normalized(
    estimator: ValueEstimatorBase, data: TensorDictBase, advantage: Tensor, valid: Tensor | None
) -> Tensor:
    """Normalise as the estimator would, but without the padding."""
    return standardize(
        advantage,
        eps=_VTRACE_EPS if isinstance(estimator, VTrace) else GAE_EPS,
        valid=valid,
        keep_dims=[estimator.agent_dim] if isinstance(estimator, MultiAgentGAE) else [],
        groups=group_ids(estimator, data, advantage),
    )


def _run_stock(
    estimator: ValueEstimatorBase,
    keys: Keys,
    data: TensorDictBase,
    target_params: TensorDictBase | None,
) -> None:
    """Write the results to ``data``, not normalised: the logs need them so."""
    cls = FastGAE if type(estimator) in _RUN_AS_FAST_GAE else None
    copy = shallow_copy(estimator, cls, differentiable=False, average_gae=False, average_adv=False)
    if keys.value != copy.tensor_keys.value:
        copy.set_keys(value=keys.value)
    if cls is FastGAE:
        copy(data, target_params=target_params)
    else:
        _run_on_our_values(copy, data, target_params)


def _run_on_our_values(
    estimator: ValueEstimatorBase, data: TensorDictBase, target_params: TensorDictBase | None
) -> None:
    """Put clean inputs in ``data``, and run the recursion of a shallow copy without its critic."""
    keys = estimator.tensor_keys
    reward_key, next_value_key = next_key(keys.reward), next_key(keys.value)
    ends = _read_ends(estimator, keys, data)
    value, next_value = estimator_values(estimator, data, ends, target_params=target_params)
    if isinstance(estimator, MultiAgentGAE) and data.get(reward_key, value).ndim < value.ndim:
        data.set(reward_key, data.get(reward_key).unsqueeze(estimator.agent_dim))
    signals = read_signals(data, keys, ends, (value, next_value))
    _refuse_counted_padding(estimator, signals.valid, ["average_rewards"])

    data.set(keys.value, signals.value)
    data.set(next_value_key, signals.next_value.masked_fill(signals.terminated, 0))
    data.set(reward_key, signals.reward.to(signals.value.dtype))
    data.set(next_key(keys.done), signals.done | signals.terminated)
    data.set(next_key(keys.terminated), signals.terminated)
    estimator.value_network = None
    estimator.auto_reset_env = False  # estimator_values has applied it
    can_vectorize = hasattr(estimator, "vectorized")
    if can_vectorize and (estimator.gamma * estimator.lmbda < _LEAST_VECTORIZED_DECAY).all():
        estimator.vectorized = False
    if isinstance(estimator, VTrace):
        estimator = scoring_stored_actions(estimator, data, signals.valid)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        estimator(data)
    data.set(keys.value, value)
    data.set(next_value_key, next_value)


def _run_as_it_is(
    estimator: ValueEstimatorBase, keys: Keys, data: TensorDictBase
) -> TensorDictBase:
    """Call a subclass or a function, and return the TensorDict that holds its results."""
    name = getattr(estimator, "__name__", type(estimator).__name__)
    reward = data.get(next_key(keys.reward), None)
    if reward is not None:
        data.set(next_key(keys.reward), reward.clone())  # it may scale them in place
        if next_key(keys.done) in data and not isinstance(estimator, FastGAE):
            estimator = _prepare_for_unknown_code(estimator, keys, data)

    # The modes that a loss runs its networks in.
    with set_recurrent_mode(True), set_exploration_type(ExplorationType.DETERMINISTIC):
        result = estimator(data)
    if not isinstance(result, TensorDictBase):
        result = data
    if result.batch_size != data.batch_size:
        raise ValueError(
            f"the estimator {name} turned a rollout of shape {list(data.batch_size)} into one "
            f"of {list(result.batch_size)}. Keep the shape: the hook flattens for the buffer."
        )
    if keys.advantage not in result:
        raise KeyError(f"the estimator {name} did not write {keys.advantage!r}. Make it do so.")
    return result


def _prepare_for_unknown_code(
    estimator: ValueEstimatorBase, keys: Keys, data: TensorDictBase
) -> ValueEstimatorBase:
    """Mark every end in ``data``, refuse what would go wrong, and return the estimator to call."""
    reward = data.get(next_key(keys.reward))
    ends = _read_ends(estimator, keys, data)
    for key, flag in ((keys.done, ends.done), (keys.terminated, ends.terminated)):
        is_shared = flag.numel() < reward.numel()
        data.set(next_key(key), (expand_like(flag, reward, key) if is_shared else flag).clone())

    valid = valid_mask(data, keys, reward)
    if isinstance(estimator, ValueEstimatorBase):
        check_next_observations(data, estimator.value_network, ends)
        settings = ["average_adv", "average_rewards"]
        if getattr(keys, "valid", None) is None:  # with that key, GAE leaves padding out itself
            settings.append("average_gae")
        _refuse_counted_padding(estimator, valid, settings)
    if isinstance(estimator, VTrace):
        return scoring_stored_actions(estimator, data, valid)
    return estimator


def _refuse_counted_padding(
    estimator: ValueEstimatorBase, valid: Tensor | None, settings: list[str]
) -> None:
    """Raise if there is padding, and one of these normalising settings is on."""
    for setting in settings:
        if getattr(estimator, setting, False) and valid is not None and not valid.all():
            raise ValueError(
                f"{type(estimator).__name__}({setting}=True) would count the rollout's padding in "
                f"its statistics. Collect with split_trajs=False, or set {setting}=False."
            )
