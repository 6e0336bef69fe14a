"""The hooks that say when a trainer computes its advantages."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from torchrl_ext.common.numbers import whole_number
from torchrl_ext.common.rollouts import key_name
from torchrl_ext.host.modules import undecorated
from torchrl_ext.loop.estimators import keys_of
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.hook import EstimatingHook
from torchrl_ext.loop.plans import Plan
from torchrl_ext.loop.priority import Priority
from torchrl_ext.rules.hook import RuleHook
from torchrl_ext.value.estimate import check_estimator
from torchrl_ext.value.plan import Timing, check_sees_rollouts, plan_values

Estimator = Callable[[TensorDictBase], TensorDictBase]


class ValueHook(RuleHook, EstimatingHook):
    """What the value hooks share."""

    _priority = Priority.VALUE
    _may_join_late = False
    _is_saved = _needs_finite_data = True
    subject = "on-policy"

    def __init__(self, timing: Timing, ignore: str | Iterable[str]) -> None:
        if timing.estimator is not None:
            check_estimator(undecorated(timing.estimator))
        super().__init__(ignore)
        self._timing, self._estimator = timing, timing.estimator

    def _admit(self, facts: Facts) -> str:
        check_sees_rollouts(facts)
        key = _advantage_key(self, facts)
        if key in [_advantage_key(other, facts) for other in facts.hooks_of(ValueHook)]:
            raise ValueError(
                f"the trainer already has a value hook for {key!r}, and takes one per "
                "advantage key. Remove one, or give the second an estimator with keys of its "
                "own: set_keys(advantage=..., value_target=..., value=...)."
            )
        return (
            "value_hook" if self._estimator is None or key == "advantage" else f"value_hook_{key}"
        )

    def _plan(self, family: Sequence["ValueHook"], facts: Facts) -> Plan:
        return plan_values(facts, [hook._timing for hook in family])  # noqa: SLF001

    def state_dict(self) -> dict[str, Any]:
        """The state of an estimator that was passed in. An adopted one is saved by its owner."""
        state = super().state_dict()
        if isinstance(self._estimator, nn.Module):
            state["estimator"] = self._estimator.state_dict()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` saved, or raise and change nothing."""
        self._check_state(state_dict)
        if state_dict.get("estimator") and isinstance(self._estimator, nn.Module):
            self._estimator.load_state_dict(state_dict["estimator"])

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        super()._check_state(state_dict)
        states = [state.get("estimator", {}) for state in (state_dict, self.state_dict())]
        saved, own = ({key: getattr(x, "shape", None) for key, x in s.items()} for s in states)
        if saved != own:
            raise ValueError(
                f"the saved value hook's estimator has the state {list(saved)}, and this one's has "
                f"{list(own)}, or other shapes. Build the hook as it was when saved."
            )


def _advantage_key(hook: ValueHook, facts: Facts) -> str:
    return key_name(keys_of(hook._estimator, facts.loss).advantage)  # noqa: SLF001


class RolloutValueHook(ValueHook):
    """Compute advantages and value targets once per rollout, and keep them for all its epochs.

    Args:
        estimator: A TorchRL value estimator, or a function that writes the advantage to a rollout.
            By default the trainer's, or else the loss's.
        normalize_once: If the loss normalises each minibatch, normalise the whole rollout once
            instead, so that a row has the same advantage in every epoch. False leaves it to the
            loss. Neither adds normalisation where there was none.
        ignore: The name of a finding that you mean, or several. It is then no error or warning.

    Examples:
        >>> RolloutValueHook().register(trainer)
        >>> trainer.train()
    """

    def __init__(
        self,
        estimator: Estimator | None = None,
        normalize_once: bool = True,
        *,
        ignore: str | Iterable[str] = (),
    ) -> None:
        if not isinstance(normalize_once, bool):
            raise TypeError(f"normalize_once must be True or False, got {normalize_once!r}.")
        super().__init__(Timing(estimator, "rollout", normalize_once=normalize_once), ignore)


class EpochValueHook(ValueHook):
    """Compute advantages and value targets before every epoch, with the current critic.

    Normalisation stays where it was. The stored values stay those of the rollout's first epoch,
    so that value clipping keeps its anchor.

    Args:
        estimator: A TorchRL value estimator, or a function that writes the advantage to a rollout.
            By default the trainer's, or else the loss's.
        ignore: The name of a finding that you mean, or several. It is then no error or warning.

    Examples:
        >>> EpochValueHook().register(trainer)
        >>> trainer.train()
    """

    def __init__(
        self, estimator: Estimator | None = None, *, ignore: str | Iterable[str] = ()
    ) -> None:
        super().__init__(Timing(estimator, "epoch"), ignore)


class InLossValueHook(ValueHook):
    """Compute advantages and value targets in the loss, on each minibatch, with the newest critic.

    Minibatches are drawn by a :class:`TrajectorySampler`, so that they keep their trajectories.
    Any normalisation is over the minibatch, and value clipping measures from the rollout's first
    values. This is the last resort: :class:`EpochValueHook` is cheaper, and mixes rows better.

    Args:
        estimator: A TorchRL value estimator, or a function that writes the advantage to a batch.
            By default the trainer's, or else the loss's.
        slice_len: The most steps in a piece, and so the estimator's longest horizon. By default
            that of the trainer's ``TrajectorySampler`` or ``sub_traj_len``, or else no limit.
        ignore: The name of a finding that you mean, or several. It is then no error or warning.

    Examples:
        >>> InLossValueHook(slice_len=32).register(trainer)
        >>> trainer.train()
    """

    def __init__(
        self,
        estimator: Estimator | None = None,
        slice_len: int | None = None,
        *,
        ignore: str | Iterable[str] = (),
    ) -> None:
        if slice_len is not None:
            slice_len = whole_number("slice_len", slice_len)
        super().__init__(Timing(estimator, "minibatch", slice_len=slice_len), ignore)
