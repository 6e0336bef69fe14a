"""Checks that run beside the pacer's ops, for what only a run can show."""

from collections.abc import Callable

from tensordict import TensorDictBase, unravel_key
from torchrl.trainers import LogScalar, Trainer

from torchrl_ext.fixes.log_history import limit_log_history
from torchrl_ext.loop.edits import Add, Edit
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.finite import check_params
from torchrl_ext.loop.replay import is_remote, transitions_in_a_row
from torchrl_ext.rules.storing import missing_returns, no_returns

ROLLOUTS_BETWEEN_CHECKS = 1000  # a check reads every parameter, which costs as much as a rollout


class Upkeep:
    """The op that follows a rollout's updates: it checks the parameters for NaN, and logs.

    It checks after 1, 2, 4, 8, ... rollouts, since most runs that diverge do so early, then at a
    fixed interval, and after the last rollout, before the last checkpoint is written.
    The two jobs share an op because the trainer takes several microseconds to call one.

    Args:
        trainer: Whose loss to check, and whose log history to limit.
        logs: Gives the values to log.
    """

    def __init__(self, trainer: Trainer, logs: Callable[[], dict[str, float]]) -> None:
        self._trainer, self._logs = trainer, logs
        self._rollouts, self._next_check = 0, 1

    def __call__(self, rollout: TensorDictBase | None = None) -> dict[str, float]:
        trainer = self._trainer
        self._rollouts += 1
        limit_log_history(trainer, self._rollouts)
        if self._rollouts >= self._next_check or trainer.collected_frames >= trainer.total_frames:
            self._next_check += min(self._next_check, ROLLOUTS_BETWEEN_CHECKS)
            check_params(trainer.loss_module)
        return self._logs()


def check_logged_returns(facts: Facts) -> list[Edit]:
    """Plan an error that names the fix, where a stock log would crash for want of ``RewardSum``."""
    key = unravel_key(getattr(facts.trainer, "episode_reward_key", "reward_sum"))
    logged = unravel_key(("next", key))

    def check_returns(batch: TensorDictBase) -> None:
        if batch.get(logged, None) is None:
            missing_returns.broken_by(no_returns(key), facts)

    # Without rollouts, the logs read minibatches.
    stages = ["pre_steps_log"] if facts.owned is None else ["pre_steps_log", "post_optim_log"]
    logs = [
        op for op in facts.of_type(LogScalar, *stages) if unravel_key(op.function.key) == logged
    ]
    if not logs:
        return []
    if facts.owned is None:
        return [Add("pre_steps_log", check_returns, before=logs[0])]
    return [Add("post_optim_log", check_returns, first=True)]


def checking_row_size(facts: Facts, can_sample: Callable[[], bool]) -> Callable[[], bool]:
    """Wrap ``can_sample``, to refuse ``samples_per_insert`` if a row holds several transitions."""
    is_checked = False

    def check_and_answer() -> bool:
        nonlocal is_checked
        answer = can_sample()
        if answer and not is_checked:
            is_checked = True
            _check_row_size(facts)
        return answer

    return check_and_answer


def _check_row_size(facts: Facts) -> None:
    size = transitions_in_a_row(facts.buffer)
    if size > 1 and (is_remote(facts.buffer) or facts.buffer.storage.ndim == 1):
        raise ValueError(
            f"each row of the replay buffer holds {size} transitions, so samples_per_insert "
            f"would be {size} times too high. Flatten rollouts before they are stored, or use "
            "updates_per_transition."
        )
