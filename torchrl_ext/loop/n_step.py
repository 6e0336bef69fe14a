"""Find a trainer's n-step transforms, and say what they and the loss expect of each other.

TorchRL has two: ``MultiStep``, as a collector's ``postproc``, and ``MultiStepTransform``, on a
buffer. Both sum the next n rewards, and move the next observation n steps on.
"""

from typing import TypeAlias

from tensordict import NestedKey, unravel_key
from torchrl.data import MultiStep, ReplayBuffer
from torchrl.envs.transforms import MultiStepTransform
from torchrl.objectives import DiscreteIQLLoss, IQLLoss, REDQLoss
from torchrl.objectives.deprecated import REDQLoss_deprecated

from torchrl_ext.common.networks import modules_of, modules_of_kind
from torchrl_ext.common.rollouts import declared_keys

NStep: TypeAlias = MultiStep | MultiStepTransform

ONE_STEP_LOSSES = (IQLLoss, DiscreteIQLLoss, REDQLoss, REDQLoss_deprecated)
"""They drop ``"steps_to_next_obs"`` before they build their target."""


def n_steps_in(part: object) -> list[NStep]:
    """Return the n-step transforms in a collector's ``postproc``, or in a buffer's transform."""
    return modules_of_kind(part, MultiStep, MultiStepTransform)


def n_steps_of(buffer: ReplayBuffer) -> list[NStep]:
    """Return the n-step transforms of a buffer in this process."""
    return n_steps_in(buffer.transform) if len(buffer.transform) else []


def other_done_keys(n_step: NStep, flags: list[NestedKey]) -> list[NestedKey]:
    """Return the transform's ``done_keys`` without ``flags``.

    It leaves its ``done_keys`` as they are at a window's first step, and takes any other key from
    the window's end.
    """
    return [key for key in n_step.done_keys if unravel_key(key) not in flags]


def keys_read(loss: object, name: str) -> list[NestedKey]:
    """Return the keys that the loss, and the losses within it, read as ``name``, e.g. "reward"."""
    keys = []
    for module in modules_of(loss):
        keys += declared_keys(module, name)
    return list(dict.fromkeys(keys)) or [name]
