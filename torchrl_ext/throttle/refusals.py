"""The kinds of trainer that the throttle and the target sync cannot serve.

Each check raises a ``Refusal`` with the cause and the fix. The store has its own, on the buffer.
"""

from torchrl.trainers import algorithms

from torchrl_ext.attach.hook import EstimatingHook, check_no_accumulation
from torchrl_ext.common.findings import Refusal
from torchrl_ext.loop.estimators import ON_POLICY_LOSSES
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Interval
from torchrl_ext.loop.replay import Replay
from torchrl_ext.throttle.targets import Targets


def check_can_throttle(facts: Facts) -> None:
    """Refuse a trainer whose storing or whose updates the throttle could not take over."""
    check_can_store(facts)
    check_no_accumulation(facts)


def check_can_store(facts: Facts) -> None:
    """Refuse a trainer that is on-policy, or that stores and samples in a way of its own."""
    trainer = facts.trainer
    if (
        isinstance(trainer, (algorithms.OnPolicyTrainer, algorithms.GRPOTrainer))
        or isinstance(facts.loss, ON_POLICY_LOSSES)
        or facts.hooks_of(EstimatingHook)
    ):
        raise Refusal(
            "ThrottledOptimizerHook would train this on-policy trainer on old rollouts",
            fix="Do without it, and set the number of updates with frames_per_batch, num_epochs "
            "and the batch size.",
        )
    if isinstance(trainer, (algorithms.OfflineToOnlineTrainer, algorithms.TdMpc2Trainer)):
        raise Refusal(
            f"{type(trainer).__name__} stores and samples in its own way, which "
            "ThrottledOptimizerHook cannot take over",
            fix="Do without it, and set the number of updates with frames_per_batch and "
            "optim_steps_per_batch.",
        )


def require_replay(facts: Facts) -> Replay | None:
    """Return the trainer's replay ops, or raise. None on the Ray learner, whose loop has none."""
    if facts.remote_learner:
        return None
    replay = facts.replay_for("ThrottledOptimizerHook")
    if replay is None:
        raise Refusal(
            "ThrottledOptimizerHook found no ReplayBufferTrainer to store and sample with",
            fix="Pass replay_buffer=... to a stock off-policy trainer. On a plain Trainer, call "
            "ReplayBufferTrainer(buffer, flatten_tensordicts=True).register(trainer).",
        )
    return replay


def check_can_sync(facts: Facts, interval: Interval, targets: Targets) -> None:
    """Refuse a trainer whose target a ``TargetSyncHook`` could not move at ``interval``."""
    if isinstance(facts.trainer, algorithms.TdMpc2Trainer):
        raise Refusal(
            "TdMpc2Trainer's stepper moves the target itself, after every update",
            fix="Remove the TargetSyncHook, and set the pace with the stepper's target_tau.",
        )
    if not targets.updaters:
        raise Refusal(
            "TargetSyncHook found no target updater",
            fix="Give the trainer target_net_updater=HardUpdate(loss), or a SoftUpdate.",
        )
    if interval.unit == "transitions" and facts.offline_updates:
        raise Refusal(
            f"the first {facts.offline_updates:,} updates are offline and collect no transition",
            so="the target network would stand still through them",
            fix="Use TargetSyncHook(every=..., unit='updates').",
        )
