"""A drop-in for TorchRL's ``GAE``: one pass of the critic and a parallel scan."""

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
from torchrl_ext.value.signals import find_time_dim, fit, read_ends, read_signals

GAE_EPS = 1e-4  # the floor that TorchRL's GAE puts under the standard deviation


class FastGAE(GAE, SafeEstimator):
    """Generalized advantage estimation, with the arguments, keys and outputs of TorchRL's ``GAE``.

    The critic runs once, in evaluation mode: V(obs[t + 1]) serves as the next value wherever the
    next observation equals obs[t + 1], and only the other next observations are evaluated. The
    recursion stops at done flags, at a change of ``("collector", "traj_ids")``, before ``is_init``
    and before padding, and bootstraps there unless the step is terminated.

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
        rates = [rate if isinstance(rate, Tensor) else float(rate) for rate in (gamma, lmbda)]
        super().__init__(gamma=rates[0], lmbda=rates[1], value_network=value_network, **kwargs)
        # GAE keeps its rates in float32, which would cap the accuracy of float64 data.
        self._unrounded = {
            float(kept): given
            for kept, given in zip((self.gamma, self.lmbda), rates, strict=True)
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
        """
        data, keys = tensordict, self.tensor_keys
        time_dim = find_time_dim(data, self.time_dim if time_dim is None else time_dim)
        with torch.set_grad_enabled(self.differentiable):
            ends = read_ends(data, keys, time_dim)
            stored = estimator_values(self, data, ends, params, target_params)
            reward, value, next_value, done, terminated, valid = read_signals(
                data, keys, ends, *stored, shared=self._means_several(stored[0])
            )
            gamma, lmbda = self._rate(self.gamma, value), self._rate(self.lmbda, value)
            steps = data.get(keys.steps_to_next_obs, None)
            if steps is not None:
                wide = torch.promote_types(value.dtype, torch.float32)
                gamma = gamma ** fit(steps, value, keys.steps_to_next_obs).to(wide)
            advantage, target = gae_scan(
                reward, value, next_value, done, terminated,
                gamma=gamma, lmbda=lmbda, time_dim=time_dim,
            )  # fmt: skip
            if self.average_gae:
                groups = group_ids(self, data, advantage)
                advantage = standardize(advantage, eps=GAE_EPS, valid=valid, groups=groups)
        if self.value_network is not None:
            data.set(keys.value, stored[0])
            data.set(next_key(keys.value), stored[1])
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

    def _means_several(self, value: Tensor) -> bool:
        """Whether values were handed in for each agent, or each has a discount of its own."""
        width = value.shape[-1]
        return self.value_network is None if width == 1 else self.gamma.shape[-1:] == (width,)

    def _rate(self, rate: Tensor, value: Tensor) -> float | Tensor:
        if rate.numel() > 1 or self.differentiable or not rate.is_cpu:
            return rate if rate.is_cpu and not rate.ndim else rate.to(value.device)
        number = rate.item()
        return self.__dict__.get("_unrounded", {}).get(number, number)


def check_rate(name: str, rate: float | Tensor) -> None:
    try:
        numbers = torch.as_tensor(rate)
    except (TypeError, RuntimeError, ValueError):
        raise TypeError(f"{name} must be a number from 0 to 1, got {rate!r}.") from None
    if numbers.dtype is torch.bool or not ((numbers >= 0) & (numbers <= 1)).all():
        raise Refusal(f"{name} must be a number from 0 to 1, got {rate!r}", fix="Change it.")
