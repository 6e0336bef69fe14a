"""Point out what works as asked, but is seldom what was meant."""

from __future__ import annotations

from typing import Any

from torch import nn
from torchrl.trainers import RewardNormalizer, Trainer

from torchrl_ext import _host
from torchrl_ext.networks import is_recurrent
from torchrl_ext.value.adopt import Source, loss_key


def advise(
    trainer: Trainer, sources: list[tuple[Source, str]], flat: bool, pieces: bool
) -> list[str]:
    """Each source comes with what it runs once per. Minibatches may be flat, and made of pieces."""
    loss, messages = trainer.loss_module, []
    for source, per in sources:
        estimator = source.estimator
        reads_values = getattr(estimator, "value_network", True) is None
        if per != "rollout" and (reads_values or getattr(estimator, "skip_existing", None)):
            messages.append(
                "the estimator takes the values that the rollout holds (value_network=None or "
                "skip_existing=True), so the hook cannot refresh them. Give it the critic, "
                "or use RolloutValueHook."
            )
        if source.guessed:
            messages.append(
                f"{type(trainer).__name__}(add_gae=False) discards its gamma and lmbda, so the "
                f"hook uses the loss's defaults, gamma={float(estimator.gamma):.4g} and "
                f"lmbda={float(estimator.lmbda):.4g}. To choose them, leave add_gae=True or pass "
                "estimator=FastGAE(gamma=..., lmbda=..., value_network=critic)."
            )
        if source.writes(loss_key(loss, "advantage")) and _are_unrelated(
            source.critic, getattr(loss, "critic_network", None)
        ):
            messages.append(
                "the estimator's value_network shares no weights with the critic that the loss "
                "trains. Unless something else trains it, pass the loss's critic_network."
            )
        if flat and not pieces and is_recurrent(source.critic):
            messages.append(
                "the critic is recurrent, but the replay buffer shuffles single steps: advantages "
                "will be right, but the loss will run the RNN across unrelated rows. Give the "
                "buffer a TrajectorySampler, or use PPOTrainer.from_env(sub_traj_len=...)."
            )
        if pieces and _has_bare_rnn(source.critic):
            messages.append(
                "the critic has an RNN that does not read 'is_init', so it will run from one piece "
                "of a flat minibatch into the next. Use TorchRL's LSTMModule or GRUModule."
            )
    for op in _host.ops(trainer, "process_optim_batch"):
        if isinstance(op.owner, RewardNormalizer):
            messages.append(
                "RewardNormalizer rescales minibatches, after the advantages are computed, so it "
                "does not affect them. Register its update_reward_stats and normalize_reward at "
                "'batch_process' instead."
            )
    return messages


def _has_bare_rnn(critic: Any) -> bool:
    if critic is None or is_recurrent(critic):
        return False
    return any(isinstance(part, nn.RNNBase) for part in critic.modules())


def _are_unrelated(first: Any, second: Any) -> bool:
    if first is None or second is None or first is second:
        return False
    return set(first.parameters()).isdisjoint(second.parameters())
