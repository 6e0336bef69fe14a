"""Keep the stock trainers' logs from crashing."""

from __future__ import annotations

from tensordict import TensorDictBase, unravel_key
from torchrl.trainers import CountFramesLog, LogScalar, Trainer

from torchrl_ext import _host
from torchrl_ext.collectors import owned_buffer


def mend_stock_logs(trainer: Trainer) -> None:
    """The stock logs crash without a rollout to read, or without episode returns in it."""
    owned = owned_buffer(trainer.collector) is not None
    stage = "post_optim_log" if owned else "pre_steps_log"
    for op in _host.ops(trainer, "pre_steps_log") if owned else []:
        if isinstance(op.function, (LogScalar, CountFramesLog)):
            _host.remove_op(trainer, op)
        if isinstance(op.function, LogScalar):
            trainer.register_op(stage, op.function)  # as TorchRL does for async collection
    returns = unravel_key(("next", getattr(trainer, "episode_reward_key", "reward_sum")))
    for op in _host.ops(trainer, stage):
        if isinstance(op.function, LogScalar) and unravel_key(op.function.key) == returns:
            _host.insert_op(trainer, stage, _host.position(trainer, op), _ReturnsCheck(returns))


class _ReturnsCheck:
    def __init__(self, key: tuple[str, ...]) -> None:
        self._key, self._passed = key, False

    def __call__(self, batch: TensorDictBase) -> None:
        self._passed = self._passed or batch.get(self._key, None) is not None
        if not self._passed:
            name = unravel_key(self._key[1:])
            raise KeyError(
                f"the trainer logs episode returns from {self._key}, which the environment does "
                f"not give. Append RewardSum(['reward'], [{name!r}]) to it, or build the trainer "
                "with the right episode_reward_key, or with log_rewards=False."
            )
