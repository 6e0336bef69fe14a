"""Rules on the faults of TorchRL's own advantage estimators.

A value hook or ``FastGAE`` avoids them all, so each is a test of one estimator that runs bare.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from torchrl.objectives.value import MultiAgentGAE, ValueEstimatorBase, VTrace

from torchrl_ext.common.findings import Severity
from torchrl_ext.common.networks import is_recurrent
from torchrl_ext.loop.estimators import SafeEstimator, fails_under_vmap
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.rule import EPOCH_HOOK, Cause, Rule, rule

EstimatorTest = Callable[[ValueEstimatorBase, Forecast], bool]


def estimator_rule(
    name: str, severity: Severity, *, seen: str, so: str
) -> Callable[[EstimatorTest], Rule]:
    """Like ``rule``, for a function that returns whether one estimator has the fault.

    ``seen`` is the evidence, as a clause whose subject is the estimator.
    """

    def add(has_fault: EstimatorTest) -> Rule:
        @functools.wraps(has_fault)
        def test(loop: Forecast) -> Iterator[Cause]:
            for estimation in loop.unhooked_estimations:
                estimator = estimation.source.estimator
                if _runs_stock_code(estimator) and has_fault(estimator, loop):
                    yield Cause(f"{type(estimator).__name__} {seen}", EPOCH_HOOK)

        return rule(name, severity, "on-policy", so=so, fixed_by_hook=True)(test)

    return add


def _runs_stock_code(estimator: object) -> bool:
    return isinstance(estimator, ValueEstimatorBase) and not isinstance(estimator, SafeEstimator)


@estimator_rule(
    "shifted estimator",
    "wrong",
    seen="has shifted=True",
    so="it drops steps after truncations, and can mix environments.",
)
def shifted(estimator: ValueEstimatorBase, loop: Forecast) -> bool:
    """The estimator has ``shifted=True``."""
    return estimator.shifted


@estimator_rule(
    "critic under vmap",
    "wrong",
    seen="runs the critic's recurrent or BatchNorm layers under vmap",
    so="they will crash.",
)
def under_vmap(estimator: ValueEstimatorBase, loop: Forecast) -> bool:
    """The estimator runs recurrent or BatchNorm layers under ``vmap``, and would crash."""
    return fails_under_vmap(estimator)


@estimator_rule(
    "lmbda of 0", "wrong", seen="is vectorised and has lmbda=0", so="its recursion will raise."
)
def no_decay(estimator: ValueEstimatorBase, loop: Forecast) -> bool:
    """The vectorised recursion would crash on ``lmbda=0``."""
    lmbda = torch.as_tensor(getattr(estimator, "lmbda", 1))
    return getattr(estimator, "vectorized", False) and not lmbda.any()


@estimator_rule(
    "shared done flag",
    "wrong",
    seen="gets a reward for each agent, and one done flag for all",
    so="it will raise a shape error.",
)
def shared_done(estimator: ValueEstimatorBase, loop: Forecast) -> bool:
    """Agents have their own rewards and share a done flag, on which the estimator would crash."""
    # MultiAgentGAE expands the flag, and a postproc may.
    if isinstance(estimator, MultiAgentGAE) or loop.env is None or loop.postproc is not None:
        return False
    reward = loop.env.full_reward_spec.get(estimator.tensor_keys.reward, None)
    done = loop.env.full_done_spec.get(estimator.tensor_keys.done, None)
    return reward is not None and done is not None and reward.shape != done.shape


@estimator_rule(
    "recurrent critic",
    "unusual",
    seen="starts the critic from stored states",
    so="its values are right only in recurrent mode, and if the collector ran it.",
)
def recurrent_critic(estimator: ValueEstimatorBase, loop: Forecast) -> bool:
    """TorchRL's estimator starts a recurrent critic from stored states, which may be zeros."""
    return is_recurrent(estimator.value_network) and not fails_under_vmap(estimator)


@estimator_rule(
    "VTrace's action",
    "wrong",
    seen="scores a newly drawn action, not the stored one",
    so="its importance weights are wrong.",
)
def new_action(estimator: ValueEstimatorBase, loop: Forecast) -> bool:
    """``VTrace`` scores a newly drawn action."""
    return isinstance(estimator, VTrace)
