"""Tell what a policy or a critic is made of, and switch it to evaluation mode."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch
from tensordict import NestedKey, unravel_key
from tensordict.nn import ProbabilisticTensorDictModule
from torch import nn

Kind = TypeVar("Kind")

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def is_recurrent(network: nn.Module | None) -> bool:
    """Whether it reads ``is_init``, as TorchRL's LSTM, GRU and transformer modules all do."""
    return "is_init" in getattr(network, "in_keys", ())


@contextlib.contextmanager
def evaluating(network: nn.Module) -> Iterator[list[nn.Module]]:
    """Turn off dropout and batch statistics for a while, and yield the network's modules.

    Unlike ``eval()`` and ``train()``, this gives each module its own mode back.
    """
    modules = list(network.modules())
    # cuDNN cannot differentiate through an RNN in evaluation mode.
    exempt = nn.RNNBase if torch.is_grad_enabled() else ()
    training = [module for module in modules if module.training and not isinstance(module, exempt)]
    _set_training(training, False)
    try:
        yield modules
    finally:
        _set_training(training, True)


def _set_training(modules: list[nn.Module], mode: bool) -> None:
    for module in modules:
        # Module.__setattr__ is slow enough to show on small rollouts. Scripted and compiled
        # modules keep the flag elsewhere, and need it.
        if "training" in module.__dict__:
            module.__dict__["training"] = mode
        else:
            module.training = mode


def modules_of(part: object) -> list[nn.Module]:
    """Return a torch module and all those within it. Anything else has none."""
    return list(part.modules()) if isinstance(part, nn.Module) else []


def modules_of_kind(part: object, *kinds: type[Kind]) -> list[Kind]:
    """Return those of the :func:`modules_of` ``part`` that are of one of these classes."""
    return [module for module in modules_of(part) if isinstance(module, kinds)]


def heads(policy: object) -> list[ProbabilisticTensorDictModule]:
    """Return the modules of a policy that turn its outputs into a distribution of actions."""
    return modules_of_kind(policy, ProbabilisticTensorDictModule)


def state_keys(network: nn.Module | None) -> dict[NestedKey, NestedKey]:
    """Map each recurrent state that a network reads to the key under which it writes the next."""
    written: set[NestedKey] = set()
    for module in modules_of(network):
        written.update(getattr(module, "out_keys", ()))
    states = {}
    for key in getattr(network, "in_keys", ()):
        next_state = unravel_key(("next", key))
        if next_state in written:
            states[key] = next_state
    return states
