"""Read the parts that any loop has, with a trainer or without: a loss, a collector and a buffer.

The rules reach this through ``Setup``, and the loop check through its ``Record``.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from numbers import Real
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.collectors import BaseCollector
from torchrl.data import MultiStep, ReplayBuffer
from torchrl.envs import Transform, TransformedEnv
from torchrl.objectives import LossModule

from torchrl_ext.common.networks import modules_of
from torchrl_ext.common.rollouts import Key, declared_keys, path_of
from torchrl_ext.common.tensors import has_values, tensors_of
from torchrl_ext.host.environments import layers
from torchrl_ext.host.modules import chosen_estimator, undecorated
from torchrl_ext.host.rollouts import local_env
from torchrl_ext.loop.recognise import estimator_in
from torchrl_ext.loop.replay import is_remote
from torchrl_ext.rules.objects import objects_in, reachable

# TorchRL's default keys, where they differ from their names in a loss's ``tensor_keys``.
_DEFAULT_KEYS = {"value": "state_value", "sample_log_prob": "action_log_prob"}
# The attributes that TorchRL's exploration modules anneal, and what people call them.
_ANNEALED = {"eps": "epsilon", "sigma": "sigma"}


class Pair(NamedTuple):
    """The tensor ``name`` of the target network ``network``, and the one that it should follow."""

    network: str
    name: str
    source: Tensor
    target: Tensor

    @property
    def is_shared(self) -> bool:
        """Whether the two are the same memory, so that the target follows at once."""
        return self.source.data_ptr() == self.target.data_ptr()

    @property
    def lags(self) -> bool:
        """Whether the target is a copy of a trained tensor, and so has to be updated."""
        return self.source.requires_grad and not self.is_shared


class ExplorationSchedule(NamedTuple):
    """An exploration module, and the name of the attribute that it anneals."""

    module: nn.Module
    name: str

    def read(self, suffix: str = "") -> float:
        """Return the current value, or the first for ``"_init"`` and the last for ``"_end"``."""
        return float(torch.as_tensor(getattr(self.module, self.name + suffix)).mean())

    def __str__(self) -> str:
        return f"{type(self.module).__name__}'s {_ANNEALED[self.name]}"


class Parts:
    """The networks, keys and environments of a loop.

    Args:
        loss: Any module or function.
        collector: Any collector, or None.
        buffer: The replay buffer, or None.

    Attributes:
        loss: The loss, without ``torch.compile`` around it.
        buffer: The replay buffer if it is in this process, or else None.
        local_env: The collector's environment if it is in this process, or else None.
    """

    def __init__(self, loss: object, collector: BaseCollector, buffer: ReplayBuffer) -> None:
        self.loss = undecorated(loss)
        self.collector = collector
        self.buffer: ReplayBuffer = None if is_remote(buffer) else buffer
        self.local_env = local_env(collector)
        self.postproc = getattr(collector, "postproc", None)

    @cached_property
    def parts(self) -> list[tuple[str, object]]:
        """Each object that the loss refers to, after its path."""
        return list(reachable(self.loss))

    @cached_property
    def policy(self) -> nn.Module | None:
        """The collector's policy, if that is a module and acts in this process."""
        policy = getattr(self.collector, "policy", None)
        return policy if self.local_env is not None and isinstance(policy, nn.Module) else None

    @cached_property
    def networks(self) -> list[nn.Module]:
        """The modules of the loss and the policy, without the loss itself and its estimator."""
        modules = objects_in([self.loss, self.policy], nn.Module)
        return [part for part in modules if part is not self.loss and not estimator_in(part)]

    def keys(self, kind: str) -> list[Key]:
        """Return all networks' ``"in_keys"`` or ``"out_keys"``, as ``kind`` says, once each."""
        keys = []
        for network in self.networks:
            listed = getattr(network, kind, None)
            if isinstance(listed, list):
                keys += [path_of(unravel_key(key)) for key in listed]
        return list(dict.fromkeys(keys))

    @property
    def mask_keys(self) -> list[NestedKey]:
        """The ``action_mask_key`` of each network that has one."""
        return [key for part in self.networks if (key := getattr(part, "action_mask_key", None))]

    def key(self, name: str) -> Key:
        """Return the key that the loss has for ``name``, such as ``"reward"``, or the default."""
        keys = declared_keys(self.loss, name) or [_DEFAULT_KEYS.get(name, name)]
        return path_of(keys[0])

    @cached_property
    def param_names(self) -> dict[Tensor, str]:
        """The loss's parameters, frozen or not, each with its shortest path."""
        names: dict[Tensor, str] = {}
        for path, part in self.parts:
            if isinstance(part, Tensor) and _is_parameter(part):
                names.setdefault(part, path)
        return names

    def names_of(self, params: Collection[Tensor]) -> list[str]:
        """Name parameters of the loss, in its order."""
        return [name for param, name in self.param_names.items() if param in params]

    @cached_property
    def pairs(self) -> list[Pair]:
        """The target networks that TorchRL's losses declare, tensor by tensor."""
        pairs = []
        for loss in objects_in(self.loss, LossModule):
            children = dict(loss.named_children())
            for name, source in children.items():
                target = children.get(f"target_{name}")
                if isinstance(target, TensorDictBase):
                    pairs += pair_up(f"target_{name}", source, target)
        return pairs

    @property
    def loss_estimator(self) -> object:
        """The value estimator that the loss has, or None. This does not build a default one."""
        return chosen_estimator(self.loss)

    @property
    def buffer_transform(self) -> object:
        """The transform of a buffer in this process, or None."""
        return getattr(self.buffer, "transform", None)

    @cached_property
    def reward_discounts(self) -> dict[str, float]:
        """The ``gamma`` of each transform or wrapper that sums or scales rewards, by its class."""
        holders = [self.postproc, self.transforms, self.buffer_transform]
        # Gymnasium's NormalizeReward keeps the statistics of the return in return_rms.
        wrappers = [layer for layer in self.simulators if "return_rms" in vars(layer)]
        return discounts_by_class([*objects_in(holders, MultiStep, Transform), *wrappers])

    @cached_property
    def transforms(self) -> list[nn.Module]:
        """The transforms of the environment in this process, and the modules within them."""
        return transforms_of(self.local_env)

    @cached_property
    def simulators(self) -> list[object]:
        """The environment and those that it wraps, Gymnasium's too, from the outside in."""
        return list(layers(self.local_env))


def transforms_of(env: object) -> list[nn.Module]:
    """Return the transforms of ``env`` and of those that it wraps, and the modules within them."""
    transforms = []
    for layer in layers(env):
        if isinstance(layer, TransformedEnv):
            transforms += modules_of(layer.transform)
    return transforms


def ensembles_in(root: object) -> list[TensorDictParams]:
    """Return the parameters of the networks that TorchRL has stacked, such as twin critics."""
    return [params for params in objects_in(root, TensorDictParams) if params.batch_dims]


def discount_of(owner: object) -> float | None:
    """Return ``owner.gamma`` if that is a single number, or else None."""
    gamma = getattr(owner, "gamma", None)
    is_number = isinstance(gamma, Real) or (isinstance(gamma, Tensor) and gamma.numel() == 1)
    return torch.as_tensor(gamma).item() if is_number else None


def discounts_of(owners: Mapping[str, object]) -> dict[str, float]:
    """Return the :func:`discount_of` each of the named ``owners`` that has one, by that name."""
    return {
        name: gamma for name, owner in owners.items() if (gamma := discount_of(owner)) is not None
    }


def discounts_by_class(owners: Iterable[object]) -> dict[str, float]:
    """Return the :func:`discount_of` each of ``owners`` that has one, by the name of its class."""
    return discounts_of({type(owner).__name__: owner for owner in owners})


def schedules_in(roots: Iterable[object]) -> list[ExplorationSchedule]:
    """Return the exploration schedules in those of ``roots`` that are torch modules."""
    return [
        ExplorationSchedule(module, name)
        for root in roots
        for module in modules_of(root)
        for name in _ANNEALED
        if hasattr(module, f"{name}_end")
    ]


def pair_up(name: str, source: nn.Module, target: nn.Module) -> list[Pair]:
    """Return each tensor of the network ``target``, called ``name``, with that of ``source``."""
    sources = tensors_of(source)
    return [Pair(name, key, sources[key], tensor) for key, tensor in tensors_of(target).items()]


def groups_of(optimizers: Iterable[Optimizer]) -> dict[Tensor, dict[str, float]]:
    """Return the parameter group of each parameter of these optimizers."""
    groups: dict[Tensor, dict[str, float]] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            groups |= dict.fromkeys(group["params"], group)
    return groups


def listed_twice(optimizer: Optimizer) -> set[Tensor]:
    """Return the parameters that ``optimizer`` has more than once, and so steps more than once."""
    counts: Counter[Tensor] = Counter()
    for group in optimizer.param_groups:
        counts.update(group["params"])
    return more_than_once(counts)


def more_than_once(counts: Counter[Tensor]) -> set[Tensor]:
    """Return the parameters whose count is above 1."""
    return {param for param, count in counts.items() if count > 1}


def _is_parameter(tensor: Tensor) -> bool:
    """A hand-written loss may train a plain tensor, such as a log-temperature."""
    is_trainable = isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)
    return is_trainable and has_values(tensor)
