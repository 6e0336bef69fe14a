"""``LoopCheckHook``: attach the loop check to a trainer, or to a hand-written loop."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import UnionType

from tensordict import TensorDictBase
from torch.optim import Optimizer
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer

from torchrl_ext.attach.hook import Hook, check_local
from torchrl_ext.attach.priority import Priority
from torchrl_ext.common.findings import Finding, warn
from torchrl_ext.host.processes import number_trajectories_apart
from torchrl_ext.host.rollouts import after_each_rollout
from torchrl_ext.host.trainers import insert_op, ops_at, past_updates, remove_op
from torchrl_ext.loop.edits import Add, Call
from torchrl_ext.loop.facts import Facts, runs_ahead
from torchrl_ext.loop.plans import Plan
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.report import FAULTS, Report
from torchrl_ext.loop_check.run_check import OnFinding, RunCheck
from torchrl_ext.loop_check.settings import LoopSettings
from torchrl_ext.loop_check.trainers import announce_events, loop_settings
from torchrl_ext.loop_check.watcher import UserLoopWatcher, Watcher
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.rule import ignored_names
from torchrl_ext.rules.table import NAMES, broken_rules, read_ignore


class LoopCheckHook(Hook):
    """Watch the first rollouts and updates of a run, and report what the loop does wrong.

    Register it on a trainer, or put :meth:`watch` around a loop of your own. Print it to see the
    faults, and one line for each stage that held. It redoes each stage of the loop by itself and
    compares, or changes one thing in a copy of the loss or the policy and sees what moves. On a
    trainer it also reads the static rules that ``explain`` prints.

    It accepts many unusual choices: a frozen encoder, a learning rate of 0, TD3's delayed actor, a
    long target interval, a greedy policy, a teacher of another shape that collects for its student,
    and offline data. Others look just like a mistake, and need ``ignore``.

    **When it judges.** After 32 updates, 512 transitions, and 4 rollouts that were followed by an
    update, or after 128 updates if it sees no rollouts. It then stops watching, and frees its data.
    Open questions, such as whether a target network with a long interval ever moves, are asked
    again each time the number of rollouts has doubled, and at the end. A shorter run is judged when
    it ends, and ``"raise"`` then waits for the last checkpoint and your shutdown ops. If the run
    ends in an error of its own, the findings are only warnings.

    **Side effects.** The weights and the random state stay the same, bit for bit. Your policy and
    loss are called some extra times, but as copies, with copies of the variables and globals that
    their code names. A logger or a file that they write to gets those calls too. A collector that
    runs in a thread meanwhile may draw some random numbers twice.

    **What it cannot see.**

    - What you meant. A reward that is always 0 or comes a step late, a policy without noise, and
      plain DQN in place of double DQN are all valid programs.
    - The algebra of your own loss, beyond its value target, shapes and signs. For that, use
      :func:`check_loss`.
    - A fault that starts after it has judged.
    - Whether your own code will still update a target network. It waits 20,000 updates before it
      reports that one never moves. When a run ends sooner, it reports that after 32 updates of a
      hand-written loop, or 1,000 of a trainer.
    - An action outside the bounds, unless the next observations show that it was not clipped.
    - An evaluation that is not a call of ``env.rollout`` in the loop's own thread.
    - Single gradients under ``FastUpdate`` and ``FastUpdateHook``, and calls of the loss within an
      optimizer's ``step``, as with L-BFGS.
    - Schedulers and ``clip_norm``, unless it is on a trainer.
    - A policy in other processes, and rollouts that workers write to the buffer themselves. It
      refuses ``learner_backend="ray"``.

    Args:
        on_finding: ``"warn"`` once for each finding, or ``"raise"`` a ``RuntimeError`` with all.
        ignore: The name of a finding that is intended, or several. They count for all of the
            trainer's hooks, and for ``explain``.

    Examples:
        >>> check = LoopCheckHook()
        >>> check.register(trainer)
        >>> trainer.train()
        >>> check.findings
        []
    """

    _priority = Priority.LOOP_CHECK
    _name = "loop_check"
    _check: RunCheck  # exists only during a run

    def __init__(self, on_finding: OnFinding = "warn", *, ignore: str | Iterable[str] = ()) -> None:
        if on_finding not in ("warn", "raise"):
            raise ValueError(f"on_finding must be 'warn' or 'raise', got {on_finding!r}.")
        super().__init__()
        self._on_finding = on_finding
        self.ignore = read_ignore(ignore, [*FAULTS, *NAMES])
        self._report = Report()

    @property
    def findings(self) -> list[Finding]:
        """Those so far, each with a ``cause``, ``evidence``, a ``consequence`` and a ``fix``."""
        return list(self._report.findings.values())

    def __repr__(self) -> str:
        return str(self._report)

    # In a hand-written loop

    @contextmanager
    def watch(
        self,
        collector: BaseCollector | None,
        loss: object,
        *optimizers: Optimizer,
        replay_buffer: ReplayBuffer | None = None,
    ) -> Iterator[None]:
        """Check a hand-written loop, which goes inside the ``with`` block and stays as it is.

        If the loss is never called on a TensorDict, it judges the other stages, and warns of that.

        Args:
            collector: The one that the loop iterates over, also one with workers, or None if the
                loop learns offline.
            loss: The module or the function that gets each minibatch as a TensorDict. The loop may
                call a module by its parts, as with ``TD3Loss.value_loss``, or through
                :class:`FastUpdate`.
            optimizers: All that train it.
            replay_buffer: The one that minibatches come from, if there is one.
        """
        if self._trainer is not None or hasattr(self, "_check"):
            raise ValueError("this hook is already in use. Build one for each loop.")
        record = _record_user_loop(collector, loss, optimizers, replay_buffer)
        self._report = Report(ignored=self.ignore)
        watcher = UserLoopWatcher(record, loss, on_step=self._after_step)
        self._check = RunCheck(watcher, self._report, self._on_finding)
        with ExitStack() as block:
            block.callback(self._end_user_loop)
            if collector is not None:
                block.enter_context(after_each_rollout(collector, self._see_rollout))
            yield
            if not record.losses:
                warn(
                    "LoopCheckHook saw no call of the loss on a TensorDict, so it has not checked "
                    "the minibatches or the loss. Give watch the module or the function that your "
                    "loop calls, and put the whole loop inside the with block."
                )

    def _see_rollout(self, rollout: TensorDictBase) -> None:
        """A new rollout shows that the last one's updates are over."""
        watcher = self._check.watcher
        if not watcher.is_in_its_thread:
            return
        self._check.after_round()
        if watcher.is_listening:
            watcher.tell(watcher.record.see_rollout, rollout)
        else:
            watcher.record.transitions += rollout.numel()

    def _after_step(self) -> None:
        if not self._check.watcher.record.rollouts:
            self._check.after_round(remove_hooks=False)

    def _end_user_loop(self) -> None:
        check = self._check
        del self._check
        check.announce(check.end(), "raise")

    # On a trainer

    def _admit(self, facts: Facts) -> str:
        check_local(facts)
        return super()._admit(facts)

    def _plan(self, hooks: Sequence[Hook], facts: Facts) -> Plan:
        start = Call(partial(self._start_on_trainer, facts), self._end_on_trainer)
        return Plan(edits=[Add("post_steps_log", self._after_updates), start])

    def _review(self, facts: Facts, plans: Sequence[Plan]) -> None:
        self._broken = [rule.finding(cause) for rule, cause in broken_rules(Forecast(facts, plans))]

    def _start_on_trainer(self, facts: Facts) -> None:
        is_resumed = bool(facts.trainer.collected_frames or past_updates(facts.trainer))
        record = Record(facts.loss, facts.collector, facts.buffer, loop_settings(facts), is_resumed)
        self._report = Report(self._broken, ignored_names(facts))
        self._check = RunCheck(Watcher(record), self._report, self._on_finding)
        self._check.hooks.push(announce_events(facts, self._check.watcher))

    def _after_updates(self, rollout: TensorDictBase | None) -> None:
        # After the last rollout, an error would keep the trainer from saving its checkpoint.
        if self._trainer.collected_frames < self._trainer.total_frames:
            self._check.after_round()

    def _end_on_trainer(self) -> None:
        check = self._check
        del self._check
        if found := check.end():
            insert_op(self._trainer, "shutdown", None, partial(self._raise_last, check, found))

    def _raise_last(self, check: RunCheck, found: list[Finding]) -> None:
        """Runs once, after the other shutdown ops, which may have logs to write."""
        remove_op(self._trainer, ops_at(self._trainer, "shutdown")[-1])
        check.announce(found, "raise")


def _record_user_loop(
    collector: BaseCollector | None,
    loss: object,
    optimizers: Sequence[Optimizer],
    buffer: ReplayBuffer | None,
) -> Record:
    """Check the arguments of ``watch``, and return an empty record of that loop."""
    _check_type(collector, BaseCollector | None, "a collector first")
    _check_type(loss, Callable, "a loss module or function second")  # type: ignore[arg-type]
    _check_type(buffer, ReplayBuffer | None, "a ReplayBuffer as replay_buffer")
    given: Sequence[object] = optimizers or [None]
    for optimizer in given:
        _check_type(optimizer, Optimizer, "optimizers after the loss")
    number_trajectories_apart(collector)
    earlier = collector.stats().get("frames", 0) if collector is not None else 0
    total = getattr(collector, "total_frames", -1)
    settings = LoopSettings(
        optimizers=list(optimizers),
        collected=lambda: earlier + record.transitions,
        total=total if total > 0 else math.inf,
        lags=runs_ahead(collector),
    )
    record: Record = Record(loss, collector, buffer, settings, is_resumed=earlier > 0)
    if not record.param_names:
        raise ValueError(
            "watch finds no parameters in the loss. Give it the loss module, or a function that "
            "names its networks, and not the value of a loss."
        )
    return record


def _check_type(argument: object, kind: type | UnionType, what: str) -> None:
    if not isinstance(argument, kind):
        raise TypeError(
            f"watch takes {what}, got {type(argument).__name__}. Call it as "
            "watch(collector, loss, *optimizers, replay_buffer=buffer)."
        )
