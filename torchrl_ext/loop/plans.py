"""What hooks plan to do: their edits, and the loop that these will make.

The rules and ``explain`` read the plans of all hooks. The kinds of plan are defined here, below the
features that make them, so that no feature has to import another.
"""

from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, Protocol

from torchrl.data.replay_buffers import Sampler
from torchrl.objectives import TargetNetUpdater

from torchrl_ext.common.findings import Finding
from torchrl_ext.loop.edits import Edit
from torchrl_ext.loop.estimators import EstimatorSource, Per
from torchrl_ext.loop.n_step import NStep


@dataclass(kw_only=True)
class Plan:
    """What the hooks of one priority want. A subclass adds what the rules and ``explain`` read."""

    edits: list[Edit]
    fixes: list[str] = field(default_factory=list)
    """The workarounds from ``fixes/`` that these edits put in force, each in one sentence."""
    needs_train: str = ""
    """If the hooks cannot serve a direct call of ``optim_steps``, the error that says so."""


def workaround(sentence: str, edits: list[Edit], *, needed: bool) -> Plan:
    """Return the plan of a workaround from ``fixes/``, which is empty unless it is ``needed``."""
    return Plan(edits=edits, fixes=[sentence]) if needed else Plan(edits=[])


@dataclass
class Estimation:
    """One advantage estimator, and when it runs."""

    source: EstimatorSource
    per: Per
    hooked: bool = False
    """Whether a value hook runs it."""
    reaches_loss: bool = True
    """Whether its advantages are the ones that the loss trains on."""
    takes_normalization: bool = False
    """Whether the hook normalises the advantages in place of the loss."""


@dataclass(kw_only=True)
class ValuePlan(Plan):
    """The plan of a trainer's value hooks."""

    estimations: list[Estimation]
    stores: bool
    """Whether the hooks put each rollout into the replay buffer."""
    sampler: Sampler | None
    """What draws or slices the minibatches, if the hooks take care of that."""
    has_segments: bool
    """Whether minibatches are made of segments of trajectories."""
    makes_passes: bool
    """Whether ``sampler`` makes one pass in each epoch, and does not just slice a minibatch."""
    replaces_windows: bool
    """Whether ``sampler`` takes the place of a ``BatchSubSampler``."""


@dataclass(kw_only=True)
class ResumePlan(Plan):
    """The plan of a trainer's ``ResumeHook``."""

    directory: Path
    every: int
    """The transitions from one save to the next."""
    latest: Path | None
    """The save that the run will go on from, if there is one."""
    why_new_episodes: str | None
    """Why a resumed run will start new episodes, if it will."""


class Schedule(Protocol):
    """The parts of an ``UpdateSchedule`` that say what a run will do."""

    @property
    def learning_starts(self) -> int: ...

    @property
    def updates_per_transition(self) -> Fraction | None:
        """None if transitions alone do not fix it, as with so many updates per episode.

        The methods below are then not to be called.
        """

    def updates_due(self, transitions: int) -> int: ...

    def transition_of(self, update: int) -> int: ...


class Interval(NamedTuple):
    """A number of ``"transitions"`` or ``"updates"``."""

    every: int
    unit: str


@dataclass(kw_only=True)
class PacingPlan(Plan):
    """The plan of a trainer's throttle and target sync."""

    schedule: Schedule | None
    interval: Interval | None
    updaters: list[TargetNetUpdater]
    stores: bool
    """Whether the hooks store each transition."""
    description: str = ""
    """When the throttle makes updates, in words."""
    tolerance: int | None = None
    """The most updates that background collection may run ahead."""
    why_not_stored: Finding | None = None
    """Why a target sync without a throttle leaves the storing to TorchRL."""
    remote_n_steps: list[NStep] = field(default_factory=list)
    """Copies of the n-step transforms of a buffer on Ray."""
