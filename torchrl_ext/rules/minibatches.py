"""Work out what a trainer's minibatches are made of. This is one part of the ``Forecast``.

They come from a replay buffer's sampler, or are windows that a ``BatchSubSampler`` cuts from the
rollout, or else are whole rollouts. A value hook may put a sampler of its own in any of these.
"""

import math
from functools import cached_property

from torchrl.data import PrioritizedSampler, RandomSampler, SamplerWithoutReplacement
from torchrl.data.replay_buffers import Sampler
from torchrl.trainers import BatchSubSampler

from torchrl_ext.host.buffers import expands_samples
from torchrl_ext.loop.plans import ValuePlan
from torchrl_ext.rules.setup import Setup

# These exact classes draw single steps. A subclass, such as a slice sampler, may draw sequences.
_SINGLE_STEP_SAMPLERS = (RandomSampler, PrioritizedSampler, SamplerWithoutReplacement)


class Minibatches:
    """The size and the order of the rows that the loss will get.

    Args:
        setup: The trainer.
        value: The plan of its value hooks.
        rows: The transitions in a rollout, or None if that is not fixed.
        envs: The environments that share a rollout.

    Attributes:
        sampler: A value hook's sampler, or else that of a buffer in this process, or else None.
        windows: The ``BatchSubSampler`` that draws the minibatches, or None.
    """

    def __init__(self, setup: Setup, value: ValuePlan, rows: int | None, envs: int) -> None:
        self._facts, self._value, self._rows, self._envs = setup.facts, value, rows, envs
        in_buffer = getattr(setup.buffer, "sampler", None)
        self.sampler: Sampler = in_buffer if value.sampler is None else value.sampler
        ops = setup.facts.of_type(BatchSubSampler, "process_optim_batch")
        self._sub_sampler: BatchSubSampler = ops[0].function if ops else None
        self.windows: BatchSubSampler = None if value.replaces_windows else self._sub_sampler

    @cached_property
    def _window_length(self) -> int | None:
        """The consecutive steps that ``windows`` takes from one environment, if that is known."""
        env = self._facts.env
        if self.windows is None:
            return None
        if env is not None and not env.batch_size:  # it then picks single rows
            return 1
        if self.windows.sub_traj_len > 0:
            return self.windows.sub_traj_len
        return self._rows // self._envs if env is not None and self._rows else None

    @property
    def are_whole_rollouts(self) -> bool:
        """Whether each update is on all the rows of the latest rollout."""
        return self._facts.buffer is None and self.windows is None

    @cached_property
    def size(self) -> int | None:
        """The most rows in a minibatch, if that is known."""
        if self._value.replaces_windows:
            return self._sub_sampler.batch_size
        if self._facts.buffer is not None:
            return self._facts.batch_size
        if self.windows is None:
            return self._rows
        length = self._window_length
        return self.windows.batch_size // length * length if length else None

    @property
    def slice_len(self) -> int | None:
        """The length at which minibatches cut trajectories. None if they keep them whole."""
        length = self._window_length or getattr(self.sampler, "slice_len", None)
        return length if length and length * self._envs < (self._rows or math.inf) else None

    @property
    def rows_are_transitions(self) -> bool:
        """False if each row of the buffer is one environment's whole sequence of steps."""
        replay, env = self._facts.replay, self._facts.env
        if replay is None or replay.stock.flatten_tensordicts or env is None:
            return True
        return len(env.batch_size) < replay.buffer.storage.ndim

    @property
    def shuffle_steps(self) -> bool:
        """Whether a minibatch is known to be single steps, in no order."""
        buffer = self._facts.buffer
        if buffer is None:
            return self._window_length == 1
        return (
            type(self.sampler) in _SINGLE_STEP_SAMPLERS
            and getattr(self.sampler, "shuffle", True)
            and self.rows_are_transitions
            and not expands_samples(buffer)
        )
