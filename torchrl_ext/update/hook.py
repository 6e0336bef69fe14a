"""The hook that takes the Python overhead out of an update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torchrl.modules import EGreedyModule
from torchrl.trainers import Trainer

from torchrl_ext.common.findings import warn
from torchrl_ext.host.fingerprints import can_bypass
from torchrl_ext.host.trainers import ops_at, take_unannealed_frames
from torchrl_ext.loop.edits import Add, Call, Edit, Override
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.hook import Hook, check_local
from torchrl_ext.loop.plans import Plan
from torchrl_ext.loop.priority import Priority
from torchrl_ext.loop.replay import is_remote
from torchrl_ext.update.direct import DirectAccess
from torchrl_ext.update.optimizer import Fusion
from torchrl_ext.update.stepper import NAME, FastStepper, own_update, why_eager


@dataclass(kw_only=True)
class UpdatePlan(Plan):
    why_eager: Callable[[], str | None]


class FastUpdateHook(Hook):
    """Make the trainer's updates with less overhead, and the same results to float tolerance.

    The loss, its backward pass and the gradient clipping are recorded once and then replayed, and
    Adam and AdamW run fused. A loss that cannot be replayed safely runs eagerly, with one warning.

    Examples:
        >>> FastUpdateHook().register(trainer)
        >>> trainer.train()
    """

    _priority = Priority.FAST_UPDATE
    _name = "fast_update"
    _fast: FastStepper | None = None
    _fusion: Fusion | None = None
    _stepper: object = None

    def _admit(self, facts: Facts) -> str:
        check_local(facts)
        return super()._admit(facts)

    def _plan(self, family: Sequence[Hook], facts: Facts) -> Plan:
        # A collector's thread waits for the whole GPU at each step, which is an error in a capture.
        take_over = partial(self._take_over, not facts.in_background or facts.env is None)
        edits: list[Edit] = [Add("pre_optim_steps", take_over), Call(end=self._end)]
        if facts.replay is not None and not facts.in_background and not is_remote(facts.buffer):
            edits.append(Override(facts.replay, "shortcut", DirectAccess()))
        if facts.anneals_epsilon:
            edits.append(Add("post_steps", partial(_skip_annealing, facts.trainer), first=True))
        return UpdatePlan(edits=edits, why_eager=lambda: why_eager(facts, self._fast))

    def _take_over(self, captures: bool) -> None:
        """Put in the fast stepper, and do so again if an op has given the trainer another."""
        trainer = self._trainer
        if self._fusion is not None and trainer.optimization_stepper is self._stepper:
            return
        self._end()
        stock = trainer.optimization_stepper
        held = [trainer.optimizer, *getattr(stock, "__dict__", {}).values()]
        held += [getattr(op.function, "optimizer", None) for op in ops_at(trainer, "optimizer")]
        self._fusion = Fusion(held)
        if reason := own_update(trainer, stock):
            warn(f"{NAME} runs eagerly, because {reason}.")
        else:
            trainer.optimization_stepper = self._fast = FastStepper(stock, captures)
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
    plain = type(greedy) is EGreedyModule and can_bypass(greedy, "step")
    if plain and greedy.eps.item() == greedy.eps_end.item():
        take_unannealed_frames(trainer)
