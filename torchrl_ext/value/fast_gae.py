"""A drop-in for TorchRL's ``GAE``: one pass of the critic, and a parallel scan.

Pickles hold this module's path, so ``FastGAE`` cannot move.
"""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor
from torchrl.objectives.value import GAE

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.rollouts import next_key
from torchrl_ext.loop.estimators import SafeEstimator
from torchrl_ext.value.normalize import standardize
from torchrl_ext.value.scan import gae_scan
from torchrl_ext.value.settings import estimator_values, group_ids
from torchrl_ext.value.signals import expand_like, read_ends, read_signals

GAE_EPS = 1e-4  # the floor that TorchRL's GAE puts under the standard deviation


class FastGAE(GAE, SafeEstimator):
    """Generalized advantage estimation, with the arguments, keys and outputs of TorchRL's ``GAE``.

    With V as the critic (Schulman et al. 2015, arXiv:1506.02438)::

        delta[t] = reward[t] + (0 if terminated[t] else gamma * V(next obs[t])) - V(obs[t])
        advantage[t] = delta[t] + (0 if a trajectory ends at t else gamma * lmbda * advantage[t+1])
        value_target[t] = advantage[t] + V(obs[t])

    **Ends.** A trajectory ends at a done flag, at the end of the rollout, where
    ``("collector", "traj_ids")`` changes, before ``is_init`` and before padding. Its last step
    bootstraps unless it is terminated. Ids that show shuffled or interleaved rows are an error.

    **Padding** is what is false in ``("collector", "mask")``, or in the tensor that
    ``set_keys(valid=...)`` names. It may hold anything, gets an advantage of 0, and does not count
    in ``average_gae``.

    **Shapes.** Time is ``time_dim``, or else the batch dimension named ``"time"``, or else the
    last. Values have the batch dimensions and then ``[1]``, or ``[n_agents, 1]``. Rewards and flags
    that agents share are repeated to that shape. A reward is repeated only over agents that the
    rollout shows, or over values that each have their own ``gamma``, so a critic with too many
    outputs is an error. An agent with its own reward ends at its own flag, and at its team's.

    **The critic** runs in evaluation mode, on about 4,096 rows at a time on a CPU and 65,536
    elsewhere, unless ``value_chunk_size`` or ``num_chunks`` is set.

    - A feed-forward one gets every observation, and only those next observations that differ from
      the following step's observation. It must treat each row independently.
    - One that reads ``is_init``, as ``LSTMModule`` and ``GRUModule`` do, runs over each trajectory
      from its stored first state, with the last next observation appended.
    - One with a bare ``nn.LSTM`` or ``nn.GRU`` runs twice, on the rollout in its own shape.
    - A bidirectional recurrent one is refused, and so is a BatchNorm without running statistics.

    **Unlike** ``GAE``, it does not replace a next observation that is NaN or missing. A missing one
    is an error. A NaN is ignored after a termination, and otherwise spreads to the advantages.
    ``average_gae`` leaves a single row as it is. As in ``GAE``, ``differentiable=True`` lets
    gradients reach rewards, observations and stored values, but not the critic's weights.

    Args:
        gamma: The discount, from 0 to 1.
        lmbda: The trace decay, from 0 (the TD error) to 1 (the Monte Carlo return).
        value_network: The critic, or None to read both values from the rollout.
        **kwargs: Any other argument of ``GAE``. ``shifted``, ``shifted_budget``, ``vectorized`` and
            ``deactivate_vmap`` choose between TorchRL's own code paths and have no effect.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> critic = TensorDictModule(torch.nn.Identity(), ["observation"], ["state_value"])
        >>> obs = torch.tensor([[1.0], [2.0], [3.0]])
        >>> step = {"observation": obs + 1, "reward": torch.ones(3, 1), "done": obs < 0}
        >>> rollout = TensorDict({"observation": obs, "next": step}, [3])
        >>> FastGAE(gamma=0.5, lmbda=0.5, value_network=critic)(rollout)["advantage"].flatten()
        tensor([1.1250, 0.5000, 0.0000])
    """

    def __init__(
        self,
        *,
        gamma: float | Tensor,
        lmbda: float | Tensor,
        value_network: TensorDictModuleBase | None,
        **kwargs: Any,
    ) -> None:
        check_rate("gamma", gamma)
        check_rate("lmbda", lmbda)
        gamma = gamma if isinstance(gamma, Tensor) else float(gamma)
        lmbda = lmbda if isinstance(lmbda, Tensor) else float(lmbda)
        super().__init__(gamma=gamma, lmbda=lmbda, value_network=value_network, **kwargs)
        # GAE keeps its rates in float32, which would cap the accuracy of float64 data.
        self._unrounded = {
            float(kept): given
            for kept, given in ((self.gamma, gamma), (self.lmbda, lmbda))
            if isinstance(given, float)
        }

    @dispatch
    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
    ) -> TensorDictBase:
        """Write the advantage, the value target, the value and the next value to ``tensordict``.

        Args:
            tensordict: A rollout, in time order along one of its batch dimensions.
            params: Weights for the critic, in place of its own.
            target_params: Weights for the next values. If they differ, the critic runs twice.
            time_dim: Overrides the constructor's ``time_dim``.

        Returns:
            ``tensordict`` itself.
        """
        data, keys = tensordict, self.tensor_keys
        with torch.set_grad_enabled(self.differentiable):
            ends = read_ends(data, keys, self.time_dim if time_dim is None else time_dim)
            values = estimator_values(self, data, ends, params, target_params)
            signals = read_signals(data, keys, ends, values, self._shares_rewards(values[0]))
            advantage, target = gae_scan(
                signals.reward,
                signals.value,
                signals.next_value,
                signals.done,
                signals.terminated,
                gamma=self._discount(data, signals.value),
                lmbda=self._rate(self.lmbda, signals.value),
                time_dim=ends.time_dim,
            )
            if self.average_gae:
                groups = group_ids(self, data, advantage)
                advantage = standardize(advantage, eps=GAE_EPS, valid=signals.valid, groups=groups)
        if self.value_network is not None:
            data.set(keys.value, values[0])
            data.set(next_key(keys.value), values[1])
        data.set(keys.advantage, advantage)
        data.set(keys.value_target, target)
        return data

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Return the value targets, and leave ``tensordict`` as it is."""
        forward: Any = self.forward  # mypy loses its signature in @dispatch
        data = forward(
            tensordict.copy(), params=params, target_params=target_params, time_dim=time_dim
        )
        return data.get(self.tensor_keys.value_target)

    def _shares_rewards(self, value: Tensor) -> bool:
        """Whether values were handed in for each agent, or each has a discount of its own."""
        width = value.shape[-1]
        return self.value_network is None if width == 1 else self.gamma.shape[-1:] == (width,)

    def _discount(self, data: TensorDictBase, value: Tensor) -> float | Tensor:
        """Return gamma, to the power of n for the rows of n-step returns."""
        gamma, key = self._rate(self.gamma, value), self.tensor_keys.steps_to_next_obs
        steps = data.get(key, None)
        if steps is None:
            return gamma
        dtype = torch.promote_types(value.dtype, torch.float32)
        return gamma ** expand_like(steps, value, key).to(dtype)

    def _rate(self, rate: Tensor, value: Tensor) -> float | Tensor:
        """Return gamma or lambda as a number where that will do, since that scan is quicker."""
        if not rate.is_cpu or rate.numel() > 1:
            return rate.to(value.device)
        if self.differentiable:
            return rate.reshape(())  # a scalar on the CPU goes with any device
        number = rate.item()
        # A GAE that a hook runs as a FastGAE was never given the attribute.
        return self.__dict__.get("_unrounded", {}).get(number, number)


def check_rate(name: str, rate: float | Tensor) -> None:
    """Raise unless ``rate``, the setting called ``name``, holds only numbers from 0 to 1."""
    try:
        numbers = torch.as_tensor(rate)
    except (TypeError, RuntimeError, ValueError):
        raise TypeError(f"{name} must be a number from 0 to 1, got {rate!r}.") from None
    if numbers.dtype is torch.bool or not ((numbers >= 0) & (numbers <= 1)).all():
        raise Refusal(f"{name} must be a number from 0 to 1, got {rate!r}", fix="Change it.")
