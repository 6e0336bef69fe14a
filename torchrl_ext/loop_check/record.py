"""The one record of a run's first rollouts, minibatches, gradients and weights."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from torchrl_ext.common.rollouts import count_rows, flat_rows
from torchrl_ext.loop_check.ledger import Ledger, has_gradient
from torchrl_ext.loop_check.rows import Key, Rows, after_step, following, named
from torchrl_ext.loop_check.stages import applies_if
from torchrl_ext.loop_check.step_log import StepLog
from torchrl_ext.rules.objects import digest, has_values, objects_in, tensors_of
from torchrl_ext.rules.parts import Parts, Schedule, groups_of, schedules_in

Taken = TypeVar("Taken")
Take = TypeVar("Take", bound=Callable[..., object])
Loss = Callable[[TensorDictBase], object]

ROLLOUTS, UPDATES, TRANSITIONS = 4, 32, 512
"""The least that is watched. Only rollouts that are followed by an update count."""
_MOST_ROWS, _MOST_BATCHES, _MOST_EXAMPLES = 8192, 512, 8
_NOT_OBSERVED = {"done", "terminated", "truncated", "reward", "is_init", "action", "state_value"}


@dataclass
class Intent:
    """What the user has said of the loop. A trainer says more than a hand-written loop can."""

    optimizers: list[Optimizer]
    collected: Callable[[], float]
    """Returns the transitions so far, also those before the watching began."""
    total: float = math.inf
    """The transitions of the whole run."""
    lags: bool = False
    """Whether the collector is meant to act on older weights than the learner's."""
    sync_interval: int = 0
    """The rollouts from one copy of the weights to the collector to the next."""
    paces_target: bool = False
    """Whether something steps the target network at an interval of its own."""
    short_run: int = UPDATES
    """The updates of a run that may well end before the user's code first copies to a target."""
    frame_skip: int = 1
    clip_norm: float | None = None
    stepper: object = None
    estimator: object = None
    """What computes the advantages, if that is not the loss."""
    may_change_later: Callable[[Iterable[object]], bool] = lambda objects: True
    """Whether the user's code may change any of these under a condition that is yet to come."""


class Minibatch(NamedTuple):
    """The rows that the loss got, after which rollout, and in which of its epochs."""

    rows: Rows
    rollout: int
    epoch: int


@dataclass
class Samples:
    """The large part of a record, which is dropped once the run has been judged."""

    rollouts: list[Rows] = field(default_factory=list)
    minibatches: list[Minibatch] = field(default_factory=list)
    latest: TensorDictBase | None = None
    """The newest rollout itself, with any changes that the loop has made to it."""
    minibatch: TensorDictBase | None = None
    """The last of the largest minibatches."""
    examples: dict[str, list[TensorDictBase]] = field(default_factory=lambda: defaultdict(list))
    """Rows as the loss got them, that go "on", are "terminated" or are "cut" short."""
    results: dict[object, object] = field(default_factory=dict)
    notes: dict[object, list[object]] = field(default_factory=dict)


class Note(NamedTuple):
    """A function that an experiment wants called during the run, for up to ``most`` results."""

    take: Callable[..., object]
    most: int


NOTES: dict[str, list[Note]] = defaultdict(list)
_LASTING: set[object] = set()


def note(moment: str, most: int) -> Callable[[Take], Take]:
    """Call the decorated function with the record at each such moment, and keep its results.

    At "rollout", "first minibatch" and "minibatch" it also gets that batch, at "estimate" the
    estimator and its batch, at "evaluation" the environment and the policy, and at "collection"
    nothing more. A result of None is not kept.
    """

    def add(take: Take) -> Take:
        NOTES[moment].append(Note(take, most))
        return take

    return add


def lasting(work: Take) -> Take:
    """Keep the results of a note or a measurement for the experiments that stay open."""
    _LASTING.add(work)
    return work


class Record(Parts):
    """Each ``see`` method is told of one event. The rest is what the experiments read.

    Attributes:
        learning_rollouts: The rollouts that were followed by an update.
        losses: What the loop calls on a minibatch: the loss, or its parts.
        coefficients: The factor with which each of the loss's terms went into a backward pass.
        step_counts: How often each parameter was stepped on a gradient.
        rates: The highest learning rate that each parameter has had.
        is_complete: Whether every rollout so far has been kept.
    """

    def __init__(
        self,
        loss: object,
        collector: BaseCollector,
        buffer: ReplayBuffer,
        intent: Intent,
        is_resumed: bool,
    ) -> None:
        super().__init__(loss, collector, buffer)
        self.intent, self.optimizers = intent, list(intent.optimizers)
        self.samples, self.ledger = Samples(), Ledger()
        self.transitions = self.rollouts = self.learning_rollouts = self.updates = self.epoch = 0
        self.transitions_at_first_update = 0
        self.estimator = intent.estimator
        self.losses: dict[object, Loss] = {}
        self.coefficients: dict[str, float] = {}
        self.step_log = StepLog()
        self.step_counts = Counter[Tensor]()
        self.rates: dict[Tensor, float] = {}
        self.rates_between_updates: dict[int, list[float]] = {}
        self.is_complete, self.has_ended, self.is_counted_exactly = True, False, True
        has_trained = any(optimizer.state for optimizer in self.optimizers)
        self.is_fresh = not (is_resumed or has_trained)
        self.had_rows = self.buffer is not None and len(self.buffer) > 0
        self.first: dict[Tensor, tuple[float, ...]] = {}
        """The digest of each tensor of the loss and the policy, as the first update began."""
        self._errors: dict[object, Exception] = {}
        self.rollout_size = self._drawn_since_rollout = self._kept = 0

    # Events

    def see_rollout(self, rollout: TensorDictBase) -> None:
        self.rollout_size = count_rows(rollout)
        kept = self.samples.rollouts
        self.is_complete &= self._kept < _MOST_ROWS and len(kept) < _MOST_BATCHES
        if self.is_complete:
            kept.append(Rows.of(rollout))
            self._kept += self.rollout_size
        self.samples.latest = rollout
        self.take_notes("rollout", rollout)
        self.transitions += self.rollout_size
        self.rollouts += 1
        self._drawn_since_rollout = self.epoch = 0

    def see_update(self, minibatch: TensorDictBase | None) -> None:
        """An update begins. Its minibatch is None if that is not a batch of a TensorDict."""
        if not self.updates:
            self.transitions_at_first_update = self.transitions
            self.first = {tensor: digest(tensor) for tensor in self._watched_tensors()}
        for param, group in self.groups.items():
            self.rates[param] = max(self.rates.get(param, -math.inf), learning_rate(group))
        is_first, size = not self._drawn_since_rollout, 1
        if minibatch is not None:
            size = minibatch.numel()
            if is_first:
                self.take_notes("first minibatch", minibatch)
            self.take_notes("minibatch", minibatch)
            # One pass over each rollout shows what its advantages were made of.
            if self.updates < UPDATES or self._drawn_since_rollout < self.rollout_size:
                self._keep(minibatch)
        self.updates += 1
        self.learning_rollouts += is_first
        self._drawn_since_rollout += size

    def see_estimate(self, estimator: nn.Module, batch: object) -> None:
        """An estimator is about to run. What it ran on before may now get other advantages."""
        self.epoch += 1
        self.estimator = self.estimator or estimator
        self.take_notes("estimate", estimator, batch)

    def see_gradients(self, optimizer: Optimizer) -> None:
        """An optimizer is about to step."""
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        params = [param for param in groups_of([optimizer]) if has_gradient(param)]
        self.step_counts.update(params)
        self.ledger.see_step(params)
        self.step_log.before(params if len(self.step_log.steps) < UPDATES else [])

    def see_rate(self) -> None:
        """Note the learning rate at a moment between two updates."""
        for optimizer in self.optimizers[:1]:
            rate = learning_rate(optimizer.param_groups[0])
            rates = self.rates_between_updates.setdefault(self.updates, [rate])
            if rate != rates[-1]:
                rates.append(rate)

    def take_notes(self, moment: str, *arguments: object) -> None:
        for take, most in NOTES[moment]:
            kept = self.samples.notes.setdefault(take, [])
            if len(kept) >= most or take in self._errors:
                continue
            try:
                if (taken := take(self, *arguments)) is not None:
                    kept.append(taken)
            except Exception as error:  # the experiment that asks for the notes reports it
                self._errors[take] = error

    def extrapolate(self, growth: float) -> None:
        """Count on without watching, for a run that has become ``growth`` times as long."""
        self.updates = round(self.updates * growth)
        self.learning_rollouts = round(self.learning_rollouts * growth)
        self.is_counted_exactly &= growth == 1

    def forget(self) -> None:
        """Drop the rows, and all notes and measurements that are not :func:`lasting`."""
        old, self.samples, self.step_log = self.samples, Samples(), StepLog()
        self.samples.notes = {key: old.notes[key] for key in _LASTING & old.notes.keys()}
        self.samples.results = {key: old.results[key] for key in _LASTING & old.results.keys()}

    def _watched_tensors(self) -> list[Tensor]:
        acting = {} if self.policy is None else tensors_of(self.policy)
        return [*self.tensors, *acting.values()]

    def _keep(self, minibatch: TensorDictBase) -> None:
        samples = self.samples
        if len(samples.minibatches) >= _MOST_BATCHES:
            return
        rows = Rows.of(minibatch)
        samples.minibatches.append(Minibatch(rows, self.rollouts, self.epoch))
        if samples.minibatch is None or minibatch.numel() >= samples.minibatch.numel():
            samples.minibatch = minibatch.detach().clone()
        flags = named(after_step(rows), "done").values()  # each agent's too
        goes_on = ~torch.column_stack([rows.done, rows.terminated, *flags]).bool().any(-1)
        kinds = {"on": goes_on, "terminated": rows.terminated, "cut": rows.done & ~rows.terminated}
        for kind, marked in kinds.items():
            examples = samples.examples[kind]
            for place in marked.nonzero()[: _MOST_EXAMPLES - len(examples), 0].tolist():
                examples.append(flat_rows(minibatch)[place].detach().clone())

    # Progress

    @property
    def has_seen_enough(self) -> bool:
        if not self.rollouts:  # the run is offline, or its collector fills the buffer itself
            return self.updates >= 4 * UPDATES
        has_learnt = self.updates >= UPDATES and self.learning_rollouts >= ROLLOUTS
        return has_learnt and self.transitions >= TRANSITIONS

    @property
    def is_warming_up(self) -> bool:
        """Whether the rollout that has just come in has random actions."""
        return bool(
            self.intent.collected() < (getattr(self.collector, "init_random_frames", 0) or 0)
        )

    @property
    def age(self) -> str:
        """The updates so far, for a message."""
        return f"{'' if self.is_counted_exactly else 'about '}{self.updates:,} updates"

    # Notes and measurements

    def notes(self, take: Callable[..., Taken | None]) -> list[Taken]:
        """The results of a :func:`note`."""
        if take in self._errors:
            raise self._errors[take]
        return cast("list[Taken]", self.samples.notes.get(take, []))

    def once(self, work: Callable[["Record"], Taken]) -> Taken:
        """Share a measurement among experiments."""
        results = self.samples.results
        if work not in results:
            results[work] = work(self)
        return cast("Taken", results[work])

    # Rows

    @property
    def collected(self) -> Rows:
        """The rollouts, end to end."""
        return self.once(_all_collected)

    @property
    def drawn(self) -> Rows:
        """The minibatches, end to end."""
        return self.once(_all_drawn)

    @property
    def seen(self) -> Rows:
        """The rollouts, or else the minibatches."""
        return self.collected if self.samples.rollouts else self.drawn

    @property
    def minibatch(self) -> TensorDictBase:
        """One whole minibatch, as the loss got it."""
        applies_if(self.samples.minibatch is not None)
        return cast(TensorDictBase, self.samples.minibatch)

    @cached_property
    def states(self) -> list[Key]:
        """The keys of recurrent states."""
        return [key[1:] for key in self.keys("out_keys") if key[0] == "next"]

    def inputs(self, keys: Collection[Key]) -> list[Key]:
        """Those of ``keys`` that a network reads from the environment."""
        usual = {("observation",), ("pixels",)}
        written = set(self.keys("out_keys")) - usual
        read = {*self.keys("in_keys"), *usual} - written - set(self.states)
        return [
            key
            for key in keys
            if key[0] != "next"
            and key[-1] not in _NOT_OBSERVED
            and any(key[: len(prefix)] == prefix for prefix in read)
        ]

    def observed(self, keys: Collection[Key]) -> list[Key]:
        """Those of the inputs that have a next value among ``keys``. There must be some."""
        found = [key for key in self.inputs(keys) if ("next", *key) in keys]
        applies_if(found)
        return found

    def observations(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Each row's observation and its next observation, as ``[rows, features]``."""
        keys = self.observed(rows)
        return rows.side_by_side(keys), rows.side_by_side(following(keys))

    @property
    def is_offline(self) -> bool:
        """Whether rollouts only evaluate, and minibatches come from elsewhere."""
        return self.once(_is_offline)

    # Parameters

    @property
    def env(self) -> EnvBase:
        """The collector's environment, if that is TorchRL's and in this process."""
        return self.local_env if isinstance(self.local_env, EnvBase) else None

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The loss's parameters and buffers."""
        found = [tensor for tensor in objects_in(self.loss, Tensor) if has_values(tensor)]
        return [tensor for tensor in found if tensor.is_leaf and tensor.layout is torch.strided]

    @cached_property
    def schedules(self) -> list[Schedule]:
        """The exploration modules of the collector's policy."""
        return schedules_in([self.policy])

    @property
    def groups(self) -> dict[Tensor, dict[str, float]]:
        """The parameter group of each parameter that is in an optimizer."""
        return groups_of(self.optimizers)

    def moved(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        """Those of the loss's and the policy's ``tensors`` that changed since the first update."""
        return {tensor for tensor in tensors if digest(tensor) != self.first.get(tensor)}

    def has_first_weights(self, network: nn.Module) -> bool:
        """Whether ``network`` is a copy of trained parameters as they were before any update."""
        params = set(network.parameters())
        outdated = {self.first[param] for param in self.moved(self.first)}
        is_copy = params and params.isdisjoint(self.tensors)
        return bool(is_copy and set(map(digest, params)) <= outdated)

    def names_of(self, params: Collection[Tensor]) -> list[str]:
        """Name parameters of the loss, in its order."""
        return [name for param, name in self.weights.items() if param in params]


def _all_collected(record: Record) -> Rows:
    applies_if(record.samples.rollouts)
    return Rows.joined(record.samples.rollouts)


def _all_drawn(record: Record) -> Rows:
    applies_if(record.samples.minibatches)
    return Rows.joined([minibatch.rows for minibatch in record.samples.minibatches])


@lasting
def _is_offline(record: Record) -> bool:
    drawn = record.drawn
    if record.key("advantage") in drawn or not (record.had_rows or record.buffer is None):
        return False
    keys = record.inputs(drawn.alike(record.collected))
    return bool(keys and (record.collected.find(drawn, keys) == -1).all())


def learning_rate(group: dict[str, float]) -> float:
    """Return that of an optimizer's parameter group, or 1 if it has none."""
    return float(group.get("lr", 1))
