"""The rule that no op edits a rollout after it is stored, since the loss would never see the edit.

Only a run can show whether an op changes anything. So the hook that stores rollouts adds the two
ops here, which copy the rollout before the late ops and compare it afterwards.
"""

from collections.abc import Sequence
from itertools import dropwhile

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_ext.host.trainers import Op
from torchrl_ext.loop.edits import Add, Edit
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.recognise import display_name
from torchrl_ext.rules.rule import RULES, Cause, Rule, ignored_names

LATE_EDIT = Rule(
    "edit after storing",
    "wrong",
    "any",
    consequence="the change never reaches the loss.",
    meaning="An op at `pre_epoch` changes rows that are already stored. Only a run can show this.",
)
RULES.append(LATE_EDIT)


def ops_after_storing(facts: Facts) -> list[Op]:
    """Return the user's ops at ``pre_epoch`` that follow the trainer's ``extend`` there."""
    from_extend_on = list(dropwhile(lambda op: op not in facts.extends, facts.at("pre_epoch")))
    return [op for op in facts.user_ops("pre_epoch") if op in from_extend_on]


def watch_late_ops(facts: Facts, ops: Sequence[Op], fix: str) -> list[Edit]:
    """Return the edits that raise once one of ``ops`` changes a stored tensor.

    They must be applied after the edits that add the op which stores.

    Args:
        facts: The trainer.
        ops: The ops at ``pre_epoch`` that run after the storing, in their order.
        fix: What the error tells the user to do.
    """
    if not ops or LATE_EDIT.name in ignored_names(facts):
        return []
    names = " or ".join(display_name(op.function) for op in ops)
    watch = _EditWatch(facts, names, fix)
    return [Add("pre_epoch", watch.remember, before=ops[0]), Add("pre_epoch", watch.compare)]


class _EditWatch:
    def __init__(self, facts: Facts, op_names: str, fix: str) -> None:
        self._facts, self._op_names, self._fix = facts, op_names, fix
        self._stored: dict[NestedKey, Tensor] = {}

    def remember(self, rollout: TensorDictBase) -> TensorDictBase:
        items = rollout.items(include_nested=True, leaves_only=True)
        self._stored = {key: value.clone() for key, value in items if isinstance(value, Tensor)}
        return rollout

    def compare(self, rollout: TensorDictBase) -> TensorDictBase:
        stored, self._stored = self._stored, {}
        for key, before in stored.items():
            # An op may reshape a tensor, or move it to another device, just to read it.
            after = rollout.get(key, before).to(before)
            if after.numel() != before.numel() or not torch.allclose(
                after.reshape_as(before), before, rtol=0, atol=0, equal_nan=True
            ):
                evidence = f"{self._op_names} at 'pre_epoch' changes {key!r} after it is stored"
                LATE_EDIT.broken_by(Cause(evidence, self._fix), self._facts)
        return rollout
