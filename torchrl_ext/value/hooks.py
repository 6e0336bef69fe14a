"""The hooks that say when a trainer computes its advantages.

Each one only holds its arguments, as a ``Timing``. All those of a trainer are planned together, in
``plan``.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from torchrl_ext.attach.hook import EstimatingHook
from torchrl_ext.attach.priority import Priority
from torchrl_ext.common.numbers import whole_number
from torchrl_ext.common.rollouts import key_name
from torchrl_ext.host.modules import undecorated
from torchrl_ext.loop.estimators import keys_of
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan
from torchrl_ext.rules.hook import RuleHook
from torchrl_ext.value.estimate import check_estimator
from torchrl_ext.value.plan import Timing, check_sees_rollouts, plan_values

Estimator = Callable[[TensorDictBase], TensorDictBase]


class ValueHook(RuleHook, EstimatingHook):
    """What the value hooks share: their name in checkpoints, and the state of a given estimator."""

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
        has_usual_name = self._estimator is None or key == "advantage"
        return "value_hook" if has_usual_name else f"value_hook_{key}"

    def _plan(self, hooks: Sequence["ValueHook"], facts: Facts) -> Plan:
        return plan_values(facts, [hook._timing for hook in hooks])  # noqa: SLF001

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
        saved, own = _estimator_shapes(state_dict), _estimator_shapes(self.state_dict())
        if saved != own:
            raise ValueError(
                f"the saved value hook's estimator has the state {list(saved)}, and this one's has "
                f"{list(own)}, or other shapes. Build the hook as it was when saved."
            )


def _estimator_shapes(state: Mapping[str, Any]) -> dict[str, object]:
    return {key: getattr(value, "shape", None) for key, value in state.get("estimator", {}).items()}


def _advantage_key(hook: ValueHook, facts: Facts) -> str:
    return key_name(keys_of(hook._estimator, facts.loss).advantage)  # noqa: SLF001


class RolloutValueHook(ValueHook):
    """Compute advantages and value targets once per rollout, and keep them for all its epochs.

    This is the timing of the PPO paper (Schulman et al. 2017, arXiv:1707.06347).
    :class:`EpochValueHook` says which estimator runs, and what a value hook needs of a trainer.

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

    Normalisation stays where it was. What follows holds for all three value hooks.

    **Which estimator runs.** A given one replaces the trainer's, settings and all.

    - ``GAE`` and ``FastGAE`` run as :class:`FastGAE`.
    - ``MultiAgentGAE``, ``TD0Estimator``, ``TD1Estimator``, ``TDLambdaEstimator`` and ``VTrace``
      keep their formulas, and get the values and trajectory ends that ``FastGAE`` would use.
    - A subclass or a function is called as it is, in recurrent mode, on a copy of the rollout whose
      done flags mark every trajectory's end. Running the critic and normalising are up to it.

    The hook follows a new ``gamma``, a call of ``loss.make_value_estimator``, and a new estimator
    in the trainer's ``ValueEstimatorHook``. If you gave it an estimator, change that one: a new one
    in the loss is then an error. With the loss's estimator, it bootstraps from the target critic of
    ``ReinforceLoss(delay_value=True)``, and updates an ``advantage_norm`` once per rollout. A
    trainer takes one hook for each advantage key.

    **What an epoch writes.** The estimator runs without gradients, after your ``batch_process`` ops
    and before the rollout is flattened: where the trainer's own stood, or else first at
    ``pre_epoch``. The rollout gains the advantage, the value target, the value and the next value.
    The last two stay those of the first epoch, since value clipping measures from them. The rollout
    then replaces the contents of any replay buffer, without its padding if it is flattened.

    **What it needs,** so that each epoch trains on every row once, with the right advantage:

    - A replay buffer holds a whole rollout, keeps every row, and has a sampler that neither repeats
      nor drops any. There is one ``ReplayBufferTrainer``, with TorchRL's own ``extend`` and
      ``sample``, and no estimator among the buffer's transforms.
    - ``optim_steps_per_batch`` is None, or exactly one pass.
    - Nothing normalises over padding. With several agents, a loss that normalises needs at least
      two time steps in a minibatch. ``RolloutValueHook`` avoids both problems of the loss.
    - If the hook reshapes minibatches, ``normalize_advantage_exclude_dims`` counts from the end.
    - An estimator subclass with a recurrent or BatchNorm critic derives from ``FastGAE``.
    - The rollout has its next observations, so the collector does not use ``compact_obs=True``.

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
    Its docstring says which estimator runs, and what a value hook needs of a trainer.

    How minibatches are kept in time order depends on the trainer:

    - A replay buffer of single steps gets a ``TrajectorySampler``, unless it has one, whose
      ``slice_len`` must then agree. It keeps that sampler after training.
    - A ``BatchSubSampler``'s windows give way to slices of ``slice_len``, or else ``sub_traj_len``.
    - Other minibatches stay as they are, or are cut at ``slice_len``. Shuffled rows are an error.

    The number of minibatches in a pass is not fixed, so ``optim_steps_per_batch`` is None while
    training runs. Metrics with a number for each row are reduced to their means. Environments that
    share trajectory ids, or have none, are given their own. Advantages that are already in a
    minibatch are dropped. Prioritized buffers and ``auto_reset_env=True`` are refused.

    TorchRL's losses call the estimator themselves, and keep it after training. A saved or copied
    loss has the plain estimator, or its default one if you gave a function. For a loss of your own,
    the hook runs the estimator after your ``process_optim_batch`` ops.

    Args:
        estimator: A TorchRL value estimator, or a function that writes the advantage to a batch.
            By default the trainer's, or else the loss's.
        slice_len: The most steps in a segment, and so the estimator's longest horizon. By default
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
