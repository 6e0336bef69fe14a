"""The hook that takes the Python overhead out of a trainer's updates.

It only installs things: a ``FastStepper``, the ``Fusion`` of the trainer's Adams, ``DirectAccess``
to the replay buffer, a ``MetricStacker``, and an op that ends the annealing of epsilon.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torchrl.modules import EGreedyModule
from torchrl.trainers import Trainer

from torchrl_ext.attach.hook import Hook, check_local
from torchrl_ext.attach.priority import Priority
from torchrl_ext.common.findings import warn
from torchrl_ext.host.fingerprints import can_bypass
from torchrl_ext.host.trainers import ops_at, take_unannealed_frames
from torchrl_ext.loop.edits import Add, Call, Edit, Override
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.plans import Plan
from torchrl_ext.loop.replay import is_remote
from torchrl_ext.trace.state import unwatchable
from torchrl_ext.update.direct import DirectAccess
from torchrl_ext.update.fallbacks import why_not_plain, why_not_replaceable
from torchrl_ext.update.metrics import MetricStacker
from torchrl_ext.update.optimizer import Fusion
from torchrl_ext.update.stepper import NAME, FastStepper


@dataclass(kw_only=True)
class UpdatePlan(Plan):
    """``why_eager`` tells ``explain`` what is in the way of tracing, if anything is."""

    why_eager: Callable[[], str | None]


class FastUpdateHook(Hook):
    """Make the trainer's updates with less overhead, and the same results to float tolerance.

    From the first update to the end of ``train()``, the trainer has a stepper of this hook's. It
    saves time in four ways:

    - The loss, its backward pass and the gradient clipping are recorded once and then replayed.
      TD3's critic and actor have a trace each. The estimator of an :class:`InLossValueHook` runs
      just before the traced loss.
    - ``Adam`` and ``AdamW`` run torch's fused kernel, unless you chose an implementation. It rounds
      differently, so the weights agree with eager training to float tolerance, and not bit for
      bit. An optimizer with hooks or methods of its own has ``step`` and ``zero_grad`` called.
    - With a value hook or the throttle, a plain ``TensorDictReplayBuffer`` on the CPU is read and
      written directly, as arrays.
    - Epsilon is no longer stepped once it has reached its last value.

    You may add ops and hooks, or move tensors, in the middle of a run, since the hook checks before
    each update. It leaves the update to the trainer, with one warning, if:

    - the loss cannot be replayed safely;
    - the trainer's stepper is neither TorchRL's default one nor TD3's;
    - you have overridden a method that an update calls, such as ``Trainer.compute_loss``, or your
      release of TorchRL has changed one;
    - you have an op at the stage ``post_loss``, ``process_loss`` or ``optimizer``;
    - gradients are left over from an earlier update.

    Examples:
        >>> FastUpdateHook().register(trainer)
        >>> trainer.train()
    """

    _priority = Priority.FAST_UPDATE
    _name = "fast_update"
    _fast: FastStepper | None = None
    """The latest one, which outlasts training for the sake of ``explain``."""
    _fusion: Fusion | None = None
    """Is set while the hook has taken over."""
    _stepper: object = None
    """The one that the hook left the trainer with."""

    def _admit(self, facts: Facts) -> str:
        check_local(facts)
        return super()._admit(facts)

    def _plan(self, hooks: Sequence[Hook], facts: Facts) -> Plan:
        # A collector's thread waits for the whole GPU at each step, which is an error in a capture.
        captures = not facts.in_background or facts.env is None
        edits: list[Edit] = [Call(end=self._end)]
        stacker = None
        if facts.trainer.num_epochs > 1:  # with few updates to average, its ops would cost more
            stacker = MetricStacker()
            edits.append(Add("pre_optim_steps", stacker.new_rollout))
            edits.append(Add("post_optim_complete_log", stacker.unstack, first=True))
        edits.append(Add("pre_optim_steps", partial(self._take_over, captures, stacker)))
        if facts.replay is not None and not facts.in_background and not is_remote(facts.buffer):
            edits.append(Override(facts.replay, "shortcut", DirectAccess()))
        if facts.anneals_epsilon:
            edits.append(Add("post_steps", partial(_skip_annealing, facts.trainer), first=True))
        return UpdatePlan(edits=edits, why_eager=partial(self._why_eager, facts))

    def _why_eager(self, facts: Facts) -> str | None:
        """Go by what can be seen now, and by what the latest update has shown."""
        return (
            why_not_replaceable(facts.trainer, facts.stepper)
            or why_not_plain(facts.trainer, facts.stepper)
            or (None if self._fast is None else self._fast.updates.reason)
            or unwatchable({"loss": facts.loss})
        )

    def _take_over(self, captures: bool, stacker: MetricStacker | None) -> None:
        """Put in the fast stepper, and do so again if an op has given the trainer another."""
        trainer = self._trainer
        if self._fusion is not None and trainer.optimization_stepper is self._stepper:
            return
        self._end()
        stock = trainer.optimization_stepper
        of_stepper = getattr(stock, "__dict__", {}).values()
        of_ops = [getattr(op.function, "optimizer", None) for op in ops_at(trainer, "optimizer")]
        self._fusion = Fusion([trainer.optimizer, *of_stepper, *of_ops])
        if reason := why_not_replaceable(trainer, stock):
            warn(f"{NAME} runs eagerly, because {reason}.")
        else:
            trainer.optimization_stepper = self._fast = FastStepper(stock, captures, stacker)
        self._stepper = trainer.optimization_stepper

    def _end(self) -> None:
        trainer = self._trainer
        if isinstance(trainer.optimization_stepper, FastStepper):
            trainer.optimization_stepper = trainer.optimization_stepper.stock
        if self._fusion is not None:
            self._fusion.remove()
        self._fusion = self._stepper = None


def _skip_annealing(trainer: Trainer) -> None:
    """``EGreedyModule.step`` makes five tensor operations per frame, even at its last value."""
    greedy = trainer.greedy_module
    is_plain = type(greedy) is EGreedyModule and can_bypass(greedy, "step")
    if is_plain and greedy.eps.item() == greedy.eps_end.item():
        take_unannealed_frames(trainer)
