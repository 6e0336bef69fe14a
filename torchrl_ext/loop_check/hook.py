"""The hook that watches the start of a run, judges it, and then goes quiet."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Literal

from tensordict import TensorDictBase
from torch.optim import Optimizer
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer

from torchrl_ext.common.findings import Finding, warn
from torchrl_ext.host.processes import number_trajectories_apart
from torchrl_ext.host.rollouts import after_each_rollout, before_each_rollout
from torchrl_ext.host.trainers import insert_op, ops_at, past_updates, remove_op
from torchrl_ext.loop.edits import Add, Call
from torchrl_ext.loop.facts import Facts, runs_ahead
from torchrl_ext.loop.hook import Hook, check_local
from torchrl_ext.loop.plans import Plan
from torchrl_ext.loop.priority import Priority
from torchrl_ext.loop_check.calls import CallFinder
from torchrl_ext.loop_check.record import Intent, Record
from torchrl_ext.loop_check.report import FAULTS, Report
from torchrl_ext.loop_check.trainers import announce_events, intent_of
from torchrl_ext.loop_check.watcher import Watcher
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.rule import ignored_names
from torchrl_ext.rules.table import NAMES, broken_rules, read_ignore


class LoopCheckHook(Hook):
    """Watch the first rollouts and updates of a run, and report what the loop does wrong.

    Register it on a trainer, or put :meth:`watch` around a loop of your own. It changes no result,
    and stops watching once it has judged. Print it to see the faults, and what held.

    Args:
        on_finding: ``"warn"`` once for each finding, or ``"raise"`` a ``RuntimeError`` with all.
        ignore: The name of a finding that is intended, or several.

    Attributes:
        findings: Those so far, each with a ``cause``, its ``evidence``, a ``consequence`` and a
            ``fix``.

    Examples:
        >>> check = LoopCheckHook()
        >>> check.register(trainer)
        >>> trainer.train()
        >>> check.findings
        []
    """

    _priority = Priority.LOOP_CHECK
    _name = "loop_check"

    def __init__(
        self, on_finding: Literal["warn", "raise"] = "warn", *, ignore: str | Iterable[str] = ()
    ) -> None:
        if on_finding not in ("warn", "raise"):
            raise ValueError(f"on_finding must be 'warn' or 'raise', got {on_finding!r}.")
        super().__init__()
        self._on_finding = on_finding
        self.ignore = read_ignore(ignore, [*FAULTS, *NAMES])
        self._report = Report()
        self._watcher: Watcher | None = None
        self._watching = ExitStack()

    @property
    def findings(self) -> list[Finding]:
        return list(self._report.findings.values())

    def __repr__(self) -> str:
        return str(self._report)

    @contextmanager
    def watch(
        self,
        collector: BaseCollector | None,
        loss: object,
        *optimizers: Optimizer,
        replay_buffer: ReplayBuffer | None = None,
    ) -> Iterator[None]:
        """Check a hand-written loop, which goes inside the ``with`` block and stays as it is.

        Args:
            collector: The one that the loop iterates over, or None if it learns offline.
            loss: The module, or the function, that the loop gives its minibatches to. The loop may
                call a module by its parts, or through :class:`FastUpdate`.
            optimizers: All that train it.
            replay_buffer: The one that minibatches come from, if there is one.
        """
        if self._trainer is not None or self._watcher is not None:
            raise ValueError("this hook is already in use. Build one for each loop.")
        _check_arguments(collector, loss, optimizers, replay_buffer)
        number_trajectories_apart(collector)
        earlier = collector.stats().get("frames", 0) if collector is not None else 0
        total = getattr(collector, "total_frames", -1)
        intent = Intent(
            optimizers=list(optimizers),
            collected=lambda: earlier + record.transitions,
            total=total if total > 0 else math.inf,
            lags=runs_ahead(collector),
        )
        record: Record = Record(loss, collector, replay_buffer, intent, is_resumed=earlier > 0)
        if not record.weights:
            raise ValueError(
                "watch finds no parameters in the loss. Give it the loss module, or a function "
                "that names its networks, and not the value of a loss."
            )
        watcher = Watcher(record, CallFinder(loss), on_step=self._after_step)
        self._start(watcher, Report(ignored=self.ignore))
        outer_error = sys.exc_info()[1]
        with ExitStack() as block:
            block.callback(lambda: self._tell(self._end(outer_error), self._on_finding))
            if collector is not None:
                block.enter_context(after_each_rollout(collector, self._before_rollout))
            yield
            if not record.losses:
                warn(
                    "LoopCheckHook saw no call of the loss on a TensorDict, so it has not checked "
                    "the minibatches or the loss. Give watch the module or the function that your "
                    "loop calls, and put the whole loop inside the with block."
                )

    def _before_rollout(self, rollout: TensorDictBase) -> None:
        """In a hand-written loop, a new rollout shows that the last one's updates are over."""
        if (watcher := self._watcher) is not None and watcher.is_in_its_thread:
            self._judge_if_due()
            if watcher.is_listening:
                watcher.tell(watcher.record.see_rollout, rollout)
            else:
                watcher.record.transitions += rollout.numel()

    def _after_step(self) -> None:
        if self._watcher is not None and not self._watcher.record.rollouts:
            self._judge_if_due(within_a_hook=True)

    # On a trainer

    def _admit(self, facts: Facts) -> str:
        check_local(facts)
        return super()._admit(facts)

    def _plan(self, family: Sequence[Hook], facts: Facts) -> Plan:
        start = Call(partial(self._start_on_trainer, facts), self._end_on_trainer)
        return Plan(edits=[Add("post_steps_log", self._after_updates), start])

    def _review(self, facts: Facts, plans: Sequence[Plan]) -> None:
        self._broken = [rule.finding(cause) for rule, cause in broken_rules(Forecast(facts, plans))]

    def _start_on_trainer(self, facts: Facts) -> None:
        is_resumed = bool(facts.trainer.collected_frames or past_updates(facts.trainer))
        record = Record(facts.loss, facts.collector, facts.buffer, intent_of(facts), is_resumed)
        watcher = Watcher(record, finder=None)
        self._start(watcher, Report(self._broken, ignored_names(facts)))
        self._watching.push(announce_events(facts, watcher))
        self._outer_error = sys.exc_info()[1]

    def _after_updates(self, rollout: TensorDictBase | None) -> None:
        if self._trainer.collected_frames < self._trainer.total_frames:  # else: once it is saved
            self._judge_if_due()

    def _end_on_trainer(self) -> None:
        if found := self._end(self._outer_error):
            insert_op(self._trainer, "shutdown", None, partial(self._tell_last, found))

    def _tell_last(self, found: list[Finding]) -> None:
        """After the other shutdown ops, which may have logs to write."""
        remove_op(self._trainer, ops_at(self._trainer, "shutdown")[-1])
        self._tell(found, "raise")

    # In any loop

    def _start(self, watcher: Watcher, report: Report) -> None:
        self._watcher, self._report = watcher, report
        self._rounds = self._next_look = self._rounds_judged = 0
        self._watching = watcher.start()
        collecting = partial(watcher.tell, watcher.record.take_notes, "collection")
        self._watching.enter_context(before_each_rollout(watcher.record.collector, collecting))

    def _judge_if_due(self, within_a_hook: bool = False) -> None:
        """Once it has judged, it only looks again at open questions, ever more seldom."""
        if (watcher := self._watcher) is None:
            return
        watcher.flush()
        self._rounds += bool(watcher.record.updates)
        if self._rounds >= self._next_look and watcher.record.has_seen_enough:
            if not within_a_hook:
                self._watching.close()
            self._tell(self._judge(watcher), self._on_finding)

    def _judge(self, watcher: Watcher) -> list[Finding]:
        """Return the new findings."""
        watcher.stop()
        if self._rounds_judged:
            watcher.record.extrapolate(self._rounds / self._rounds_judged)
        self._rounds_judged, self._next_look = self._rounds, 2 * self._rounds
        found = self._report.judge(watcher.record, watcher.trouble)
        watcher.record.forget()
        if not self._report.open:
            self._watcher = None
        return found

    def _end(self, outer_error: BaseException | None) -> list[Finding]:
        """Judge what is open, and return the findings that are to be raised.

        ``outer_error`` was being handled before the run began, and so is not the run's own.
        """
        watcher, self._watcher, error = self._watcher, None, sys.exc_info()[1]
        has_failed = error is not outer_error
        if watcher is not None:
            watcher.flush()
        self._watching.close()
        if watcher is None or (has_failed and not isinstance(error, Exception)):
            return []
        watcher.record.has_ended = True
        self._rounds += 1
        found = self._judge(watcher)
        if self._on_finding == "raise" and not has_failed:
            return found
        self._tell(found, "warn")
        return []

    def _tell(self, found: list[Finding], how: str) -> None:
        messages = [f"{x} If it is intended: LoopCheckHook(ignore={x.cause!r})." for x in found]
        if how == "raise" and messages:
            self._watcher = None
            raise RuntimeError("\n".join(messages))
        for message in messages:
            warn(message)


def _check_arguments(
    collector: object, loss: object, optimizers: Sequence[object], buffer: object
) -> None:
    wanted = [
        (isinstance(collector, BaseCollector | None), "a collector first", collector),
        (callable(loss), "a loss module or function second", loss),
        (isinstance(buffer, ReplayBuffer | None), "a ReplayBuffer as replay_buffer", buffer),
    ]
    for optimizer in optimizers or [None]:
        wanted.append((isinstance(optimizer, Optimizer), "optimizers after the loss", optimizer))
    for is_right, what, given in wanted:
        if not is_right:
            raise TypeError(
                f"watch takes {what}, got {type(given).__name__}. Call it as "
                "watch(collector, loss, *optimizers, replay_buffer=buffer)."
            )
