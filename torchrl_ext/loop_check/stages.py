"""The stages of a training loop, the experiments on each, and the faults that these can name.

This is the vocabulary of ``experiments/``. Each file there declares faults with
:meth:`LoopStage.fault` or ``fault_of``, and experiments with :meth:`LoopStage.experiment`. An
experiment is a generator that gets the run's :class:`Record`, and ends in one of four ways:

- It yields findings. Only the first of each name is reported.
- It returns without any, and the report says that its claim held.
- ``applies_if`` or ``required`` (``preconditions.py``) ends it, and the report leaves it out.
- ``wait_until`` puts it off, and it runs again later in the run.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from torchrl_ext.common.findings import Finding
from torchrl_ext.common.numbers import some
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import count_of
from torchrl_ext.rules.rule import Rule
from torchrl_ext.rules.table import RULES

Findings = Iterator[Finding]
Test = Callable[[Record], Findings]


class Fault(NamedTuple):
    """A mistake that experiments can find. Call it with the evidence to get a finding.

    Attributes:
        name: What users see as ``Finding.cause``, and give to ``ignore=``.
        meaning: What the loop does, in one sentence, for the manual's list.
        consequence: What that does to training. It follows the evidence and the word "so".
        fix: What the user should change.
    """

    name: str
    meaning: str
    consequence: str
    fix: str

    def __call__(self, evidence: str) -> Finding:
        return Finding(self.name, self.consequence, self.fix, evidence=evidence)

    def in_rows(self, marked: Tensor, what: str) -> Findings:
        """Yield a finding with the evidence "3 of 40 <what>", if the mask marks any row."""
        if marked.any():
            yield self(count_of(marked, what))

    def in_tensors(self, names: list[str], what: str) -> Findings:
        """Yield a finding with the evidence "2 <what> (<names>)", if there are any ``names``."""
        if names:
            yield self(f"{len(names)} {what} ({some(names)})")


class Experiment(NamedTuple):
    """One comparison.

    Attributes:
        holds: What is true if it finds nothing, in a few words.
        test: Makes the comparison, and yields a finding for each cause of a mismatch.
    """

    holds: str
    test: Test


@dataclass
class LoopStage:
    """One part of a training loop, which has one line in the report.

    Attributes:
        summary: What must hold in this stage, for the manual.
    """

    name: str
    summary: str
    experiments: list[Experiment] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    def experiment(self, holds: str) -> Callable[[Test], Test]:
        """Add the decorated test. ``holds`` says in a few words what is true if it passes."""

        def add(test: Test) -> Test:
            self.experiments.append(Experiment(holds, test))
            return test

        return add

    def fault(self, name: str, *, meaning: str, so: str, fix: str) -> Fault:
        """Declare a fault of this stage. A broken rule of the same name counts as that fault."""
        fault = Fault(name, meaning, so, fix)
        self.faults.append(fault)
        return fault

    def fault_of(self, rule: Rule, *, meaning: str, fix: str) -> Fault:
        """Declare the fault of a static rule, under that rule's name and with its consequence.

        The rule reads a trainer's setup. An experiment measures the run, also a hand-written one.
        """
        return self.fault(rule.name, meaning=meaning, so=rule.consequence, fix=fix)

    @property
    def other_rules(self) -> list[str]:
        """The names of the static rules that say that this stage cannot hold if they are broken."""
        return [rule.name for rule in RULES if rule.spoils == self.name]

    @property
    def fault_names(self) -> list[str]:
        """The names of this stage's faults."""
        return [fault.name for fault in self.faults]


TRANSITIONS = LoopStage(
    "transitions",
    "Within an episode each row leads to the next, and no row crosses a reset. Flags agree, and "
    "values are finite. Neither an observation nor the policy remembers the previous episode.",
)
ACTING = LoopStage(
    "acting",
    "The collector has the learner's weights, and the learner's network gives the stored outputs. "
    "It explores as its schedule says, with legal actions that can span the action space.",
)
MINIBATCHES = LoopStage(
    "minibatches",
    "Sampled transitions are collected ones. The buffer holds each once, and each gets its turn. "
    "Recurrent networks and estimators get their rows in time order.",
)
VALUE_TARGETS = LoopStage(
    "value targets",
    "A plain loop gives the same returns and advantages. A target that the loss builds moves with "
    "the reward and, by gamma, with the next state, until a termination.",
)
OBJECTIVE = LoopStage(
    "objective",
    "A higher reward raises the value, a higher advantage makes the action more likely, the "
    "critic guides the actor, and with nothing to gain the entropy does not fall.",
)
NETWORKS = LoopStage(
    "networks",
    "Other samples do not change this one's output. Inputs have a usable scale, and a critic can "
    "reach its targets.",
)
STEPS = LoopStage(
    "steps",
    "Every gradient reaches exactly one step, downhill. Every trained weight moves, and nothing "
    "undoes that.",
)
TARGET_NETWORKS = LoopStage(
    "target networks",
    "Each starts as a copy, is used, and follows its network, whole, neither at once nor too "
    "slowly.",
)
VARIETY = LoopStage(
    "variety",
    "The members of an ensemble differ, as do environments and draws of noise. The random state "
    "does not come round again.",
)
EVALUATION = LoopStage(
    "evaluation",
    "It runs the trained greedy policy on the training's scale, and leaves environments, "
    "statistics and modes as they were.",
)

STAGES = (
    TRANSITIONS,
    ACTING,
    MINIBATCHES,
    VALUE_TARGETS,
    OBJECTIVE,
    NETWORKS,
    STEPS,
    TARGET_NETWORKS,
    VARIETY,
    EVALUATION,
)
"""In the report's order. They are empty until ``report.py`` has imported the experiments."""
