"""Run a copy of a policy on collected rows, as the collector did."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from torch import nn
from torchrl.data import Composite
from torchrl.envs import set_exploration_type
from torchrl.modules import set_recurrent_mode

from torchrl_ext.common.devices import CPU, accelerator_of
from torchrl_ext.common.restore_state import same_random_state
from torchrl_ext.common.rollouts import flat_rows, real_rows
from torchrl_ext.loop_check.private_copy import PrivateCopy
from torchrl_ext.rules.parts import schedules_in

_FEW_ROWS = 128  # enough to tell how often an action is random, and cheap to run a policy on


class PolicyCopy:
    """A private copy of a policy, or of any module that takes a TensorDict.

    Attributes:
        module: The copy. It keeps any state that its calls leave, as the original would.
    """

    def __init__(self, policy: nn.Module) -> None:
        self.module = PrivateCopy(policy).value

    def act(
        self, rows: TensorDictBase, mode: InteractionType | None = InteractionType.DETERMINISTIC
    ) -> TensorDictBase:
        """Return, on the CPU, what the copy makes of ``rows`` under that exploration type.

        Each row is a step by itself. The random state is put back afterwards.
        """
        rows = rows.clone().to(accelerator_of(self.module) or CPU)
        with (
            set_exploration_type(mode),
            set_recurrent_mode(False),
            torch.no_grad(),
            same_random_state(self.module),
        ):
            try:
                return TensorDictBase.cpu(self.module(rows.clone()))
            except (ValueError, RuntimeError):
                # An exploration module whose spec is for all environments takes one step a call.
                if not (size := self._size_of_spec()):
                    raise
                return TensorDictBase.cat([self.module(step) for step in rows.split(size)]).cpu()

    def _size_of_spec(self) -> int:
        """The first dimension of an exploration module's spec, or 0 if there is none."""
        for schedule in schedules_in([self.module]):
            spec = getattr(schedule.module, "spec", None)
            for leaf in spec.values(True, True) if isinstance(spec, Composite) else [spec]:
                if shape := getattr(leaf, "shape", ()):
                    return int(shape[0])
        return 0


def few_rows(rollout: TensorDictBase) -> TensorDictBase:
    """Return evenly spread steps of all environments in one dimension, a step's rows together."""
    has_environments = rollout.batch_dims == 2 and real_rows(rollout) is None
    steps = rollout.transpose(0, 1) if has_environments else flat_rows(rollout)
    stride = steps.numel() // (_FEW_ROWS + 1) + 1
    return flat_rows(steps[::stride])
