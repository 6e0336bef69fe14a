"""Check a rollout, and fix its n-step returns, before an off-policy replay buffer gets it.

This runs in whichever process writes to the buffer, so a validator holds no trainer, and workers
get copies of it.

A reward that is NaN or infinite is an error, and its rollout is not stored. So is such an
observation, if a network reads it and its episode goes on.

TorchRL has two ways to sum the rewards of n steps: ``MultiStep`` as a collector's ``postproc``,
and ``MultiStepTransform`` on the buffer. By default both bootstrap past a termination, and the
second also sums across a reset (see ``fixes.n_step_termination`` and ``fixes.n_step_breaks``).
They are refused where they cannot be made right:

- The sums would run into padding, or from one trajectory into another.
- They leave out the reward that the loss reads.
- The loss discounts every return by one step, as those of IQL and REDQ do.
- The buffer was laid out in advance without the length of each sum, as by a ``MultiCollector``.
"""

from collections.abc import Callable

from tensordict import TensorDictBase, unravel_key

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.rollouts import DONE, next_key
from torchrl_ext.fixes.n_step_breaks import BreakFinder
from torchrl_ext.fixes.n_step_termination import STEPS, has_n_step_returns, with_window_ends
from torchrl_ext.host.buffers import contents_of
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.finite import RolloutCheck
from torchrl_ext.loop.n_step import ONE_STEP_LOSSES, NStep, keys_read, other_done_keys
from torchrl_ext.loop.replay import is_remote

Postproc = Callable[[TensorDictBase], TensorDictBase]
"""What a collector applies to each rollout."""


class RolloutValidator:
    """For a buffer in this process, whose transforms can be adjusted.

    Attributes:
        check_finite: Raises for a rollout with a reward or an observation that is not finite.
    """

    def __init__(self, facts: Facts) -> None:
        self.check_finite = RolloutCheck(facts)
        self._loss_type = type(facts.loss)
        self._reward_keys = keys_read(facts.loss, "reward")
        self._terminated_keys = keys_read(facts.loss, "terminated")
        self._breaks = BreakFinder(getattr(facts.collector, "reset_at_each_iter", False))

        storage = None if is_remote(facts.buffer) else getattr(facts.buffer, "storage", None)
        contents = contents_of(storage)
        self._drops_lengths = isinstance(contents, TensorDictBase) and STEPS not in contents

    def check_settings(self, n_steps: list[NStep]) -> None:
        """Refuse n-step transforms whose returns the loss would misread."""
        for n_step in n_steps:
            if not set(self._reward_keys) <= set(map(unravel_key, n_step.reward_keys)):
                raise Refusal(
                    f"{type(n_step).__name__} sums {list(n_step.reward_keys)}",
                    so="the loss's n-step return would be the reward of one step",
                    fix=f"Set its reward_keys to {self._reward_keys}.",
                )
            if n_step.n_steps > 1:
                self._check_discounting()

    def fix_n_step_returns(self, rollout: TensorDictBase) -> TensorDictBase:
        """Return ``rollout``, or a copy with the right flags if it holds n-step returns."""
        if not has_n_step_returns(rollout):
            return rollout
        if rollout.get(STEPS).max() > 1:
            self._check_discounting()
        return with_window_ends(rollout, self._terminated_keys)

    def fit_to_buffer(self, rows: TensorDictBase, n_steps: list[NStep]) -> TensorDictBase:
        """Make rows and a buffer's n-step transforms fit each other.

        Args:
            rows: What the buffer is about to get, with time along the last dimension.
            n_steps: Its transforms. Their ``done_keys`` are changed.

        Returns:
            ``rows`` or a copy, with every break marked and every flag that the loss reads.
        """
        self.check_settings(n_steps)
        rows = self._breaks.cut(rows, n_steps)
        for n_step in n_steps:  # what is not among these keys is taken from a window's end
            n_step.done_keys = other_done_keys(n_step, self._terminated_keys)
        for key in map(next_key, self._terminated_keys):
            if key not in rows:  # the loss would take "done" for it
                rows = rows.copy().set(key, rows.get(DONE))
        return rows

    def _check_discounting(self) -> None:
        """Refuse a setup in which the value after n steps would be discounted by one."""
        if issubclass(self._loss_type, ONE_STEP_LOSSES):
            raise Refusal(
                f"{self._loss_type.__name__} discounts an n-step return's next value by one step",
                so="its targets would be wrong",
                fix="Remove the MultiStep or MultiStepTransform.",
            )
        if self._drops_lengths:
            raise Refusal(
                f"the replay buffer's storage was laid out without {STEPS!r} and would drop it",
                so="the loss would discount an n-step return by one step",
                fix="A MultiCollector does that to a buffer that it is given: give the buffer to "
                "the trainer alone, or first extend it with rows that MultiStep has summed.",
            )


class RemoteValidator(RolloutValidator):
    """For a buffer that other processes hold or fill. What cannot be fixed there is refused.

    Args:
        facts: The trainer.
        on_buffer: The buffer's n-step transforms, or copies of them.
    """

    def __init__(self, facts: Facts, on_buffer: list[NStep]) -> None:
        super().__init__(facts)
        self.check_settings(on_buffer)
        self._buffer_sums = False
        for n_step in on_buffer:
            if n_step.n_steps == 1:
                continue
            self._buffer_sums = True
            done_keys = other_done_keys(n_step, self._terminated_keys)
            if done_keys != list(n_step.done_keys):
                raise Refusal(
                    "the buffer's MultiStepTransform would have n-step returns bootstrap past a "
                    "termination, out of the throttle's reach",
                    fix=f"Build it with done_keys={done_keys}.",
                )

    def validate(self, rollout: TensorDictBase) -> TensorDictBase:
        """Raise if ``rollout`` is not finite, and return it with its n-step returns fixed."""
        self.check_finite(rollout)
        return self.fix_n_step_returns(rollout)

    def check_order(self, rows: TensorDictBase) -> TensorDictBase:
        """Return ``rows``, unless the buffer would sum across a break in them."""
        if self._buffer_sums and self._breaks.breaks(rows).any():
            raise sums_across_trajectories()
        return rows

    def post_collect_hook(self, users_hook: Postproc | None, rollout: TensorDictBase) -> None:
        """Validate a worker's rollout in place, and then call the user's own hook."""
        fixed = self.check_order(self.validate(rollout))
        if fixed is not rollout:
            rollout.update(fixed.select(*map(next_key, self._terminated_keys)))
        if users_hook is not None:
            users_hook(rollout)


def sums_across_trajectories() -> Refusal:
    """The error for a buffer whose n-step transform would not see where trajectories end."""
    return Refusal(
        "rows of several environments, or from before and after a reset, reach the buffer's "
        "MultiStepTransform end to end",
        so="it would sum rewards from one environment into the next",
        fix="Build the storage with ndim=2, or give the collector postproc=MultiStep(...) instead.",
    )
