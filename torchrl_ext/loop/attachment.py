"""The one way in which hooks start and end: all of them plan, and only then is anything edited."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tensordict import TensorDictBase
from torchrl.trainers import Trainer

from torchrl_ext.common.devices import moved
from torchrl_ext.common.findings import already_said
from torchrl_ext.host.collectors import LocalCollector
from torchrl_ext.host.processes import number_trajectories_apart
from torchrl_ext.host.trainers import insert_op, ops_at, remove_op
from torchrl_ext.loop.checkpoints import after_a_load
from torchrl_ext.loop.edits import Add, Call, Edit, Override, Remove, apply
from torchrl_ext.loop.facts import Facts, HookList, read_facts
from torchrl_ext.loop.finite import RolloutCheck
from torchrl_ext.loop.plans import Plan
from torchrl_ext.loop.stock_hooks import beside_stock_hooks

if TYPE_CHECKING:
    from torchrl_ext.loop.hook import Hook

explained: WeakKeyDictionary[Trainer, list[str]] = WeakKeyDictionary()
"""What ``explain`` has printed about each trainer, and its next run need not say again."""


class Attachment(HookList):
    """A trainer's hooks, and the edits that are in force while it trains."""

    def __init__(self, facts: Facts) -> None:
        self._trainer = trainer = facts.trainer
        number_trajectories_apart(facts.collector)  # background collection starts before setup
        self.facts: Facts | None = None
        self.plans: list[Plan] = []
        self.started: set[int] = set()
        self.hooks: list[Hook] = []
        self._served: list[Hook] = []
        self._undo = ExitStack()
        insert_op(trainer, "setup", None, self._wait_for_the_others)
        insert_op(trainer, "shutdown", 0, self._end)
        if trainer.learner_backend == "local":  # a direct call of optim_steps has no setup stage
            self._catch_up = insert_op(trainer, "pre_optim_steps", None, self._start)

    def add(self, hook: Hook) -> None:
        self.hooks.append(hook)
        if self.facts is not None:
            self._undo.push(apply(self._trainer, [Add("pre_optim_steps", self._start)]))

    def planners(self) -> list[Callable[[Facts], Plan]]:
        """One for each family of the hooks that are not in force yet, in a fixed order."""
        planners = [partial(hooks[0]._plan, hooks) for hooks in self._waiting()]  # noqa: SLF001
        return [*planners] if self._served else [_for_any_hook, *planners]

    def _waiting(self) -> list[list[Hook]]:
        waiting = sorted((x for x in self.hooks if x not in self._served), key=_priority)
        return [list(hooks) for _, hooks in groupby(waiting, _priority)]

    def _wait_for_the_others(self) -> None:
        """Other setup ops may still change the trainer, or fail, after which no op would run."""
        if ops_at(self._trainer, "setup")[-1].function != self._set_up:
            insert_op(self._trainer, "setup", None, self._set_up)

    def _set_up(self) -> None:
        last = ops_at(self._trainer, "setup")[-1]
        if last.function == self._set_up:
            remove_op(self._trainer, last)
        self._start(in_train=True)

    def _start(self, in_train: bool = False) -> None:
        if len(self._served) == len(self.hooks):
            return
        facts = self.facts or read_facts(self._trainer)
        with ExitStack() as undo:
            for hooks in self._waiting():
                undo.enter_context(hooks[0]._running(facts))  # noqa: SLF001
            plans = [planner(facts) for planner in self.planners()]
            for plan in plans:
                if plan.needs_train and not in_train:
                    raise RuntimeError(plan.needs_train)
            edits = [edit for plan in plans for edit in plan.edits]
            if in_train and not facts.remote_learner:
                edits.append(Remove(self._catch_up))
            already_said.extend(explained.pop(self._trainer, ()))
            undo.callback(already_said.clear)
            for hooks in self._waiting():
                hooks[0]._review(facts, self.plans + plans)  # noqa: SLF001
            undo.push(apply(self._trainer, edits))
            self._undo.push(undo.pop_all())
        self.facts, self.plans, self._served = facts, self.plans + plans, list(self.hooks)
        self.started.update(map(_priority, self.hooks))

    def _end(self) -> None:
        self.facts, self.plans, self._served = None, [], []
        self._undo.close()


def _for_any_hook(facts: Facts) -> Plan:
    renumber = Call(partial(number_trajectories_apart, facts.collector))  # a checkpoint may undo it
    edits = [*_to_the_loss(facts), *beside_stock_hooks(facts), *after_a_load(facts), renumber]
    if any(hook._needs_finite_data for hook in attached(facts)):  # noqa: SLF001
        # This follows the user's ops at batch_process, and comes before any hook stores a rollout.
        check = partial(_check_rollout, facts.trainer, RolloutCheck(facts))
        edits.append(Add("pre_steps_log", check, first=True))
    return Plan(edits=edits + _nothing_if_finished(facts))


def _check_rollout(trainer: Trainer, check: RolloutCheck, rollout: TensorDictBase | None) -> None:
    if rollout is not None:
        check(rollout, f"the rollout up to frame {trainer.collected_frames:,}")


def _nothing_if_finished(facts: Facts) -> list[Edit]:
    """The trainer looks at its count only after a rollout, so its collector has to yield none."""
    is_finished = facts.trainer.collected_frames >= max(facts.trainer.total_frames, 1)
    if is_finished and hasattr(facts.collector, "total_frames"):
        # A VectorCollector takes no total below 1, and a RayCollector does not load its count.
        total = 1 if isinstance(facts.collector, LocalCollector) else 0
        return [Override(facts.collector, "total_frames", total)]
    return []


def _to_the_loss(facts: Facts) -> list[Edit]:
    """Minibatches go to the loss's device after the user's ops, and before any hook's."""
    if facts.device is None or facts.remote_learner:
        return []
    return [Add("process_optim_batch", partial(moved, device=facts.device))]


def attachment_of(facts: Facts) -> Attachment | None:
    return next((op.owner for op in facts.at("setup") if isinstance(op.owner, Attachment)), None)


def attached(facts: Facts) -> list[Hook]:
    attachment = attachment_of(facts)
    return attachment.hooks if attachment else []


def _priority(hook: Hook) -> int:
    return hook._priority  # noqa: SLF001
