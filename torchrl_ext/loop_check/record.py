"""The one record of a run's first rollouts, minibatches, gradients and weights.

A watcher calls the ``see_*`` methods. Experiments read the rest. Whatever the record cannot give,
such as the rollouts of an offline run, raises ``NotApplicable``, which ends the experiment. So an
experiment states only the conditions that are its own.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import NamedTuple, TypeVar, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer

from torchrl_ext.common.rollouts import Key, count_rows, flat_rows
from torchrl_ext.common.tensors import digest, has_values, tensors_of
from torchrl_ext.loop_check.gradient_log import GradientLog, has_gradient
from torchrl_ext.loop_check.notes import LASTING, NOTES, Moment
from torchrl_ext.loop_check.preconditions import applies_if, required
from torchrl_ext.loop_check.rows import RowTable, after_step, named, next_keys
from torchrl_ext.loop_check.settings import ROLLOUTS, TRANSITIONS, UPDATES, LoopSettings
from torchrl_ext.loop_check.step_log import StepLog
from torchrl_ext.rules.objects import objects_in
from torchrl_ext.rules.parts import ExplorationSchedule, Parts, groups_of, schedules_in

Value = TypeVar("Value")
Loss = Callable[[TensorDictBase], object]

# These bound the record's memory.
_MAX_ROWS, _MAX_BATCHES, _MAX_EXAMPLES = 8192, 512, 8
_USUAL_OBSERVATIONS = {("observation",), ("pixels",)}
_NOT_OBSERVED = {"done", "terminated", "truncated", "reward", "is_init", "action", "state_value"}


class Minibatch(NamedTuple):
    """The rows that the loss got, after which rollout, and in which of its epochs."""

    rows: RowTable
    rollout: int
    epoch: int


@dataclass
class Samples:
    """The large part of a record, which is dropped once the run has been judged.

    Attributes:
        latest: The newest rollout itself, with any changes that the loop has made to it.
        minibatch: The last of the largest minibatches, whole.
        examples: Single rows as the loss got them, under "ongoing", "terminated" and "truncated".
        results: Those of notes and measurements, by their function.
    """

    rollouts: list[RowTable] = field(default_factory=list)
    minibatches: list[Minibatch] = field(default_factory=list)
    latest: TensorDictBase | None = None
    minibatch: TensorDictBase | None = None
    examples: dict[str, list[TensorDictBase]] = field(default_factory=lambda: defaultdict(list))
    results: dict[object, object] = field(default_factory=dict)

    @cached_property
    def collected(self) -> RowTable:
        applies_if(self.rollouts)
        return RowTable.joined(self.rollouts)

    @cached_property
    def drawn(self) -> RowTable:
        applies_if(self.minibatches)
        return RowTable.joined([minibatch.rows for minibatch in self.minibatches])

    def add_minibatch(self, minibatch: TensorDictBase, rollout: int, epoch: int) -> None:
        """Keep a minibatch as a table, and keep whole rows of any kind that is still rare."""
        if len(self.minibatches) >= _MAX_BATCHES:
            return
        rows = RowTable.of(minibatch)
        self.minibatches.append(Minibatch(rows, rollout, epoch))
        if self.minibatch is None or minibatch.numel() >= self.minibatch.numel():
            self.minibatch = minibatch.detach().clone()
        agents_done = named(after_step(rows), "done").values()
        any_end = torch.column_stack([rows.done, rows.terminated, *agents_done]).bool().any(-1)
        kinds = {
            "ongoing": ~any_end,
            "terminated": rows.terminated,
            "truncated": rows.done & ~rows.terminated,
        }
        for kind, marked in kinds.items():
            room = _MAX_EXAMPLES - len(self.examples[kind])
            for index in marked.nonzero()[:room, 0].tolist():
                self.examples[kind].append(flat_rows(minibatch)[index].detach().clone())


class Record(Parts):
    """What has been seen of one run.

    Args:
        is_resumed: Whether the run has collected or trained before the watching began.

    Attributes:
        learning_rollouts: The rollouts that were followed by an update.
        rollout_size: The rows of the latest rollout.
        losses: What the loop calls on a minibatch: the loss, or its parts.
        coefficients: The factor with which each of the loss's terms went into a backward pass.
        step_counts: How often each parameter was stepped on a gradient.
        highest_rates: The highest learning rate that each parameter has had.
        rates_between_updates: By the number of updates so far, the values that the first
            optimizer's learning rate has taken since the last one.
        first_digests: Those of the loss's and the policy's tensors, as the first update began.
        is_complete: Whether every rollout so far has been kept.
        is_fresh: Whether the networks were untrained when the watching began.
        had_rows: Whether the replay buffer held rows when the watching began.
        has_ended: Whether the run is over, so that nothing more can come.
    """

    def __init__(
        self,
        loss: object,
        collector: BaseCollector,
        buffer: ReplayBuffer,
        settings: LoopSettings,
        is_resumed: bool,
    ) -> None:
        super().__init__(loss, collector, buffer)
        self.settings = settings
        self.optimizers = list(settings.optimizers)
        self.estimator = settings.estimator
        self.samples = Samples()
        self.gradient_log = GradientLog()
        self.step_log = StepLog()

        self.transitions = self.rollouts = self.learning_rollouts = self.updates = self.epoch = 0
        self.transitions_at_first_update = self.rollout_size = 0
        self.losses: dict[object, Loss] = {}
        self.coefficients: dict[str, float] = {}
        self.step_counts = Counter[Tensor]()
        self.highest_rates: dict[Tensor, float] = defaultdict(lambda: -math.inf)
        self.rates_between_updates: dict[int, list[float]] = defaultdict(list)
        self.first_digests: dict[Tensor, tuple[float, ...]] = {}

        has_trained = any(optimizer.state for optimizer in self.optimizers)
        self.is_fresh = not (is_resumed or has_trained)
        self.had_rows = self.buffer is not None and len(self.buffer) > 0
        self.is_complete = True
        self.has_ended = False
        self._is_counted_exactly = True
        self._drawn_since_rollout = 0
        self._lasting_results: dict[object, object] = {}
        self._errors_of_notes: dict[object, Exception] = {}

    # Events

    def see_rollout(self, rollout: TensorDictBase) -> None:
        """A rollout has come in, and nothing has processed it yet."""
        self.rollout_size = count_rows(rollout)
        self.is_complete = self.transitions < _MAX_ROWS and self.rollouts < _MAX_BATCHES
        if self.is_complete:
            self.samples.rollouts.append(RowTable.of(rollout))
        self.samples.latest = rollout
        self.take_notes("rollout", rollout)
        self.transitions += self.rollout_size
        self.rollouts += 1
        self._drawn_since_rollout = self.epoch = 0

    def see_update(self, minibatch: TensorDictBase | None) -> None:
        """An update begins. Its minibatch is None if that is not a TensorDict with rows."""
        if not self.updates:
            self.transitions_at_first_update = self.transitions
            acting = () if self.policy is None else tensors_of(self.policy).values()
            self.first_digests = {tensor: digest(tensor) for tensor in [*self.tensors, *acting]}
        for param, rate in self.learning_rates.items():
            self.highest_rates[param] = max(self.highest_rates[param], rate)
        is_first = not self._drawn_since_rollout
        size = 1
        if minibatch is not None:
            size = minibatch.numel()
            if is_first:
                self.take_notes("first minibatch", minibatch)
            self.take_notes("minibatch", minibatch)
            # One pass over each rollout shows what its advantages were made of.
            if self.updates < UPDATES or self._drawn_since_rollout < self.rollout_size:
                self.samples.add_minibatch(minibatch, self.rollouts, self.epoch)
        self.updates += 1
        self.learning_rollouts += is_first
        self._drawn_since_rollout += size

    def see_estimate(self, estimator: nn.Module, batch: object) -> None:
        """An estimator is about to run. Rows may get other advantages, so an epoch begins."""
        self.epoch += 1
        self.estimator = self.estimator or estimator
        self.take_notes("estimate", estimator, batch)

    def see_gradients(self, optimizer: Optimizer) -> None:
        """An optimizer is about to step. It may be one that the user has not named."""
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        params = [param for param in groups_of([optimizer]) if has_gradient(param)]
        self.step_counts.update(params)
        self.gradient_log.see_step(params)
        self.step_log.before(params if len(self.step_log.steps) < UPDATES else [])

    def see_rate(self) -> None:
        """Note the first optimizer's learning rate, at a moment between two updates."""
        if self.optimizers:
            rate = _learning_rate(self.optimizers[0].param_groups[0])
            rates = self.rates_between_updates[self.updates]
            if rates[-1:] != [rate]:
                rates.append(rate)

    def take_notes(self, moment: Moment, *arguments: object) -> None:
        """Call the functions under ``@note(moment)`` that still want results."""
        for take, keep in NOTES[moment]:
            if take in self._errors_of_notes or len(self.notes(take)) >= keep:
                continue
            try:
                if (result := take(self, *arguments)) is not None:
                    self.notes(take).append(result)
            except Exception as error:  # the experiment that asks for the notes reports it
                self._errors_of_notes[take] = error

    def extrapolate(self, growth: float) -> None:
        """Count on without watching, for a run that has become ``growth`` times as long."""
        self.updates = round(self.updates * growth)
        self.learning_rollouts = round(self.learning_rollouts * growth)
        self._is_counted_exactly &= growth == 1

    def forget(self) -> None:
        """Drop the rows, and all notes and measurements that are not ``@lasting``."""
        self.samples = Samples()
        self.step_log = StepLog()

    # Progress

    @property
    def has_seen_enough(self) -> bool:
        """Whether it is time to judge the run."""
        if not self.rollouts:  # the run is offline, or its collector fills the buffer itself
            return self.updates >= 4 * UPDATES
        has_learnt = self.updates >= UPDATES and self.learning_rollouts >= ROLLOUTS
        return has_learnt and self.transitions >= TRANSITIONS

    @property
    def is_warming_up(self) -> bool:
        """Whether the rollout that has just come in has random actions."""
        random_frames = getattr(self.collector, "init_random_frames", 0) or 0
        return bool(self.settings.collected() < random_frames)

    @property
    def age(self) -> str:
        """The updates so far, for a message."""
        about = "" if self._is_counted_exactly else "about "
        return f"{about}{self.updates:,} updates"

    # Notes and measurements

    def results_for(self, function: object) -> dict[object, object]:
        """Return the dictionary that keeps the results of a note or a measurement."""
        return self._lasting_results if function in LASTING else self.samples.results

    def notes(self, take: Callable[..., Value | None]) -> list[Value]:
        """Return the results of a function under ``@note``, or raise what it has raised."""
        if take in self._errors_of_notes:
            raise self._errors_of_notes[take]
        return cast("list[Value]", self.results_for(take).setdefault(take, []))

    def required_notes(self, take: Callable[..., Value | None]) -> list[Value]:
        """Return :meth:`notes`, or end the experiment if there are none."""
        applies_if(self.notes(take))
        return self.notes(take)

    # Rows

    @property
    def collected(self) -> RowTable:
        """The rollouts, end to end."""
        return self.samples.collected

    @property
    def drawn(self) -> RowTable:
        """The minibatches, end to end."""
        return self.samples.drawn

    @property
    def seen(self) -> RowTable:
        """The rollouts, or else the minibatches."""
        return self.collected if self.samples.rollouts else self.drawn

    @property
    def minibatch(self) -> TensorDictBase:
        """One whole minibatch, as the loss got it."""
        return required(self.samples.minibatch)

    @property
    def has_all_rows(self) -> bool:
        """Whether every row that a minibatch can have is among those ``collected``."""
        return self.is_complete and not self.had_rows

    @property
    def has_advantages(self) -> bool:
        """Whether minibatches come with their advantages, as in an on-policy loop."""
        return self.key("advantage") in self.drawn

    @cached_property
    def is_offline(self) -> bool:
        """Whether rollouts only evaluate, and minibatches come from elsewhere."""
        has_other_data = self.had_rows or self.buffer is None
        if self.has_advantages or not has_other_data:
            return False
        keys = self.shared_inputs(self.drawn)
        return bool(keys) and not self.collected.contains(self.drawn, keys).any()

    # Keys

    @cached_property
    def state_keys(self) -> list[Key]:
        """The keys of recurrent states, which are those that a network writes under "next"."""
        return [key[1:] for key in self.keys("out_keys") if key[0] == "next"]

    @cached_property
    def _read_keys(self) -> set[Key]:
        """What the networks read and do not write. A bare network reads the usual keys."""
        read = set(self.keys("in_keys")) - set(self.keys("out_keys"))
        return (read | _USUAL_OBSERVATIONS) - set(self.state_keys)

    def inputs(self, keys: Iterable[Key]) -> list[Key]:
        """Return those of ``keys`` that a network reads from the environment, before the step."""
        return [
            key
            for key in keys
            if key[0] != "next"
            and key[-1] not in _NOT_OBSERVED
            and any(key[: len(group)] == group for group in self._read_keys)
        ]

    def shared_inputs(self, rows: RowTable) -> list[Key]:
        """Return the :meth:`inputs` by which ``rows`` can be looked up among those collected."""
        return self.inputs(rows.shared_with(self.collected))

    def observation_keys(self, keys: Collection[Key]) -> list[Key]:
        """Return those :meth:`inputs` that have a next value among ``keys``: at least one."""
        found = [key for key in self.inputs(keys) if ("next", *key) in keys]
        applies_if(found)
        return found

    def observations(self, rows: RowTable) -> tuple[Tensor, Tensor]:
        """Return each row's observation and its next observation, as ``[rows, features]``."""
        keys = self.observation_keys(rows)
        return rows.columns(keys), rows.columns(next_keys(keys))

    # Networks and parameters

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The loss's parameters and buffers."""
        return [
            tensor
            for tensor in objects_in(self.loss, Tensor)
            if has_values(tensor) and tensor.is_leaf and tensor.layout is torch.strided
        ]

    @property
    def trainable(self) -> list[Tensor]:
        """The loss's parameters that are not frozen."""
        return [param for param in self.param_names if param.requires_grad]

    @cached_property
    def schedules(self) -> list[ExplorationSchedule]:
        """The exploration modules of the collector's policy."""
        return schedules_in([self.policy])

    @property
    def learning_rates(self) -> dict[Tensor, float]:
        """The present learning rate of each parameter that is in an optimizer."""
        groups = groups_of(self.optimizers)
        return {param: _learning_rate(group) for param, group in groups.items()}

    @property
    def maximises(self) -> bool:
        """Whether an optimizer has ``maximize=True``."""
        return any(group.get("maximize") for group in groups_of(self.optimizers).values())

    def moved(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        """Return those of the loss's and the policy's ``tensors`` that training has changed."""
        return {tensor for tensor in tensors if digest(tensor) != self.first_digests.get(tensor)}

    def has_first_weights(self, network: nn.Module) -> bool:
        """Whether ``network`` is a copy of trained parameters as they were before any update."""
        params = set(network.parameters())
        if not params or params.intersection(self.tensors):
            return False
        outdated = {self.first_digests[param] for param in self.moved(self.first_digests)}
        return outdated.issuperset(map(digest, params))


def once_per_record(measure: Callable[[Record], Value]) -> Callable[[Record], Value]:
    """Keep the decorated function's result in the record, and return that from then on.

    It is for a measurement that several experiments share.
    """

    @wraps(measure)
    def cached(record: Record) -> Value:
        results = record.results_for(cached)
        if cached not in results:
            results[cached] = measure(record)
        return cast("Value", results[cached])

    return cached


def _learning_rate(group: dict[str, float]) -> float:
    """An optimizer without a learning rate counts as having one of 1."""
    return float(group.get("lr", 1))
