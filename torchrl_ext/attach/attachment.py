"""The one way in which hooks start and end: all of them plan, and only then is anything edited.

The first hook that is registered gives the trainer an ``Attachment``, which is three ops::

    setup            after every other setup op: read the facts, plan, review, apply the edits
    pre_optim_steps  the same, for a direct call of optim_steps, which has no setup stage
    shutdown         take the edits back

So a refusal leaves the trainer as it was, and the order of registration changes no result.
"""

from collections.abc import Callable, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import groupby
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from torchrl.trainers import Trainer, TrainerHookBase

from torchrl_ext.attach.priority import Priority
from torchrl_ext.common.findings import already_said
from torchrl_ext.fixes import (
    checkpoint_guard,
    early_stopping,
    evaluator_thread,
    finished_run,
    minibatch_device,
    ray_trajectory_ids,
)
from torchrl_ext.host.processes import number_trajectories_apart
from torchrl_ext.host.trainers import insert_op, ops_at, remove_op
from torchrl_ext.loop.edits import Add, Remove, apply
from torchrl_ext.loop.facts import Facts, read_facts
from torchrl_ext.loop.finite import RolloutCheck
from torchrl_ext.loop.plans import Plan

Planner = Callable[[Facts], Plan]

explained: WeakKeyDictionary[Trainer, list[str]] = WeakKeyDictionary()
"""What ``explain`` has printed about each trainer, and its next run need not say again."""


class Attachable(TrainerHookBase):
    """What an ``Attachment`` asks of a hook. It calls the three methods in this order."""

    _priority: ClassVar[Priority]
    """Hooks that share a priority plan together: the first one is asked on behalf of all."""
    _needs_finite_data = False
    """Whether a rollout whose rewards or observations are not finite is to stop the run."""
    ignore: Set[str] = frozenset()
    """The names of the findings that the user means."""

    def _running(self, facts: Facts) -> AbstractContextManager[object]:
        """Return a context that is entered before any hook plans, and left when training ends."""
        return nullcontext()

    def _plan(self, hooks: Sequence[Any], facts: Facts) -> Plan:
        """Return the plan of ``hooks``, of which this is the first, or raise a ``Refusal``.

        It must change nothing, since ``explain`` calls it too.
        """
        raise NotImplementedError

    def _review(self, facts: Facts, plans: Sequence[Plan]) -> None:
        """Raise or warn of what the loop will do under all the plans, before any edit is made."""


def _plan_finite_check(facts: Facts) -> Plan:
    if not any(hook._needs_finite_data for hook in facts.hooks):  # noqa: SLF001
        return Plan(edits=[])
    # This follows the user's ops at batch_process, and comes before any hook stores a rollout.
    check = partial(RolloutCheck(facts).check_collected, facts.trainer)
    return Plan(edits=[Add("pre_steps_log", check, first=True)])


_WITH_ANY_HOOK: tuple[Planner, ...] = (
    minibatch_device.plan,
    evaluator_thread.plan,
    early_stopping.plan,
    checkpoint_guard.plan,
    ray_trajectory_ids.plan,
    finished_run.plan,
    _plan_finite_check,
)
"""These plan once for each run, ahead of the hooks."""


class Attachment:
    """A trainer's hooks, and the edits that are in force while it trains.

    Attributes:
        hooks: All that are registered, which is what ``Facts.hooks`` shows.
        facts: The trainer as it was before the edits. None unless they are in force.
        plans: Those that are in force.
        started: The priorities of the hooks that have been in force, in this run or an earlier one.
    """

    def __init__(self, facts: Facts) -> None:
        self._trainer = trainer = facts.trainer
        self.hooks: list[Attachable] = []
        self.facts: Facts | None = None
        self.plans: list[Plan] = []
        self.started: set[Priority] = set()
        self._in_force = 0  # how many of the hooks, from the first
        self._undo = ExitStack()
        trainer.torchrl_ext_hooks = self.hooks
        number_trajectories_apart(facts.collector)  # background collection starts before setup
        insert_op(trainer, "setup", None, self._queue_set_up)
        insert_op(trainer, "shutdown", 0, self._end)
        if not facts.remote_learner:
            self._direct_start = insert_op(trainer, "pre_optim_steps", None, self._start)

    def add(self, hook: Attachable) -> None:
        """Add a hook. In the middle of a run, it comes into force before the next updates."""
        self.hooks.append(hook)
        if self.facts is not None:
            self._undo.push(apply(self._trainer, [Add("pre_optim_steps", self._start)]))

    def planners(self) -> list[Planner]:
        """Return a function for each plan that is not in force yet, in the order of the edits."""
        planners: list[Planner] = [] if self._in_force else [*_WITH_ANY_HOOK]
        for hooks in self._waiting():
            planners.append(partial(hooks[0]._plan, hooks))  # noqa: SLF001
        return planners

    def _waiting(self) -> list[list[Attachable]]:
        """The hooks that are not in force yet, grouped by priority."""
        waiting = sorted(self.hooks[self._in_force :], key=_priority)
        return [list(hooks) for _, hooks in groupby(waiting, _priority)]

    def _queue_set_up(self) -> None:
        """Join the end of the running setup stage.

        Other setup ops may still change the trainer. Or they may fail, after which TorchRL runs no
        shutdown op that could take the edits back.
        """
        if ops_at(self._trainer, "setup")[-1].function != self._set_up:
            insert_op(self._trainer, "setup", None, self._set_up)

    def _set_up(self) -> None:
        # Removing any op but the last would make the running stage skip its neighbour.
        last = ops_at(self._trainer, "setup")[-1]
        if last.function == self._set_up:
            remove_op(self._trainer, last)
        self._start(in_train=True)

    def _start(self, in_train: bool = False) -> None:
        """Bring all the waiting hooks into force or, if anything raises, none."""
        if self._in_force == len(self.hooks):
            return
        facts = self.facts or read_facts(self._trainer)
        leaders = [hooks[0] for hooks in self._waiting()]
        with ExitStack() as undo:
            for hook in leaders:
                undo.enter_context(hook._running(facts))  # noqa: SLF001
            plans, edits = list(self.plans), []
            for planner in self.planners():
                plan = planner(facts)
                if plan.needs_train and not in_train:
                    raise RuntimeError(plan.needs_train)
                plans.append(plan)
                edits += plan.edits
            if in_train and not facts.remote_learner:
                edits.append(Remove(self._direct_start))  # it would cost time on every rollout
            already_said.extend(explained.pop(self._trainer, ()))
            undo.callback(already_said.clear)
            for hook in leaders:
                hook._review(facts, plans)  # noqa: SLF001
            undo.push(apply(self._trainer, edits))
            self._undo.push(undo.pop_all())
        self.facts, self.plans, self._in_force = facts, plans, len(self.hooks)
        self.started.update(map(_priority, self.hooks))

    def _end(self) -> None:
        self.facts, self.plans, self._in_force = None, [], 0
        self._undo.close()


def attachment_of(facts: Facts) -> Attachment | None:
    """Return the trainer's attachment, or None if it has no hook of this package."""
    return next((op.owner for op in facts.at("setup") if isinstance(op.owner, Attachment)), None)


def _priority(hook: Attachable) -> Priority:
    return hook._priority  # noqa: SLF001
