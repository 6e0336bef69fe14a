"""What every hook does when it is registered, and when its state is loaded."""

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from tensordict import TensorDictBase
from torchrl.trainers import Trainer, TrainerHookBase

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.numbers import check_format
from torchrl_ext.loop.attachment import Attachment, attached, attachment_of
from torchrl_ext.loop.checkpoints import Checked, guard
from torchrl_ext.loop.edits import Edit, Override
from torchrl_ext.loop.facts import Facts, read_facts
from torchrl_ext.loop.plans import Plan
from torchrl_ext.loop.priority import Priority

FORMAT_VERSION = 1


class Hook(Checked, TrainerHookBase):
    """A hook of this package. Unless it says otherwise, its state is only a format version."""

    _priority: ClassVar[Priority]
    _name: ClassVar[str]
    _may_join_late = True
    _is_saved = False
    """If not, a checkpoint has no trace of the hook, and loads with it or without."""
    _needs_finite_data = False
    """Whether a rollout whose rewards or observations are not finite is to stop the run."""
    ignore: Set[str] = frozenset()
    """The names of the findings that the user means."""

    def __init__(self) -> None:
        self._trainer: Trainer = None

    def register(self, trainer: Trainer, name: str | None = None) -> None:
        """Add the hook to ``trainer``. It takes its place in the loop when training starts.

        Args:
            trainer: Any TorchRL trainer that the hook supports.
            name: Its name in checkpoints, if that is not to be the usual one.
        """
        if not isinstance(trainer, Trainer):
            kind = type(trainer).__name__
            raise TypeError(f"register needs a torchrl.trainers.Trainer, got {kind}.")
        if self._trainer is not None:
            raise ValueError("this hook is already registered. Build one for each trainer.")
        facts = read_facts(trainer)
        usual, attachment = self._admit(facts), attachment_of(facts)
        if attachment and self._priority in attachment.started and not self._may_join_late:
            raise ValueError(
                f"training has started. Register {type(self).__name__} before train()."
            )
        if self._is_saved:
            trainer.register_module(name or usual, self)
            guard(trainer)
        self._trainer = trainer
        (attachment or Attachment(facts)).add(self)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of the hook."""
        return {"format_version": FORMAT_VERSION}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` saved, or raise and change nothing."""
        self._check_state(state_dict)

    def _running(self, facts: Facts) -> AbstractContextManager[object]:
        """What is entered before any hook plans, and left when training ends."""
        return nullcontext()

    def _plan(self, family: Sequence[Any], facts: Facts) -> Plan:
        """Return the edits for ``family``, of which this is the first, or raise. Change nothing."""
        raise NotImplementedError

    def _review(self, facts: Facts, plans: Sequence[Plan]) -> None:
        """Raise or warn of what the loop will do with these plans, before any edit is made."""

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        check_format(state_dict, type(self).__name__, FORMAT_VERSION)

    def _admit(self, facts: Facts) -> str:
        """Refuse a trainer that is plainly wrong for the hook, and return the default name."""
        if any(getattr(each, "_name", None) == self._name for each in attached(facts)):
            raise ValueError(
                f"the trainer already has a {type(self).__name__}, and takes only one."
            )
        return self._name


class EstimatingHook(Hook):
    """A hook that makes its trainer learn from advantages, perhaps by an estimator of its own."""

    _estimator: object


class Previewer:
    """A stepper that can show an update's loss before any weight moves, at no extra cost."""

    def preview(
        self, trainer: Trainer, batch: TensorDictBase, accept: Callable[[TensorDictBase], bool]
    ) -> bool:
        """Return whether the loss's entries were accepted. If so, the next step goes on from them.

        Otherwise, and if it cannot show them, all is as it was.
        """
        raise NotImplementedError


class SyncingHook(Hook):
    """A hook that moves the target network every so many transitions or updates."""

    _interval: tuple[int, str]


def tell_collector(facts: Facts, *, on_policy: bool) -> list[Edit]:
    """Say what kind of run this is to a ``VectorCollector`` that its user has not told."""
    is_open = getattr(facts.collector, "on_policy", False) is None
    return [Override(facts.collector, "on_policy", on_policy)] if is_open else []


def check_local(facts: Facts) -> None:
    if facts.remote_learner:
        raise Refusal(
            f"learner_backend={facts.trainer.learner_backend!r} runs its updates out of this "
            "hook's reach",
            fix="Use learner_backend='local', which works with a RayCollector too.",
        )


def check_no_accumulation(facts: Facts) -> None:
    if (steps := facts.accumulation) != 1:
        raise Refusal(
            f"the stepper has gradient_accumulation_steps={steps}",
            so=f"only one of its calls in {steps} would be a real update",
            fix=f"Set it to 1, and use a batch {steps} times as large.",
        )


def check_not_on_tokens(facts: Facts, hook: str) -> None:
    lineage = type(facts.loss).__mro__
    if any(each.__module__.startswith("torchrl.objectives.llm") for each in lineage):
        raise Refusal(
            f"{lineage[0].__name__} scores the tokens of a language model, and {hook} works on the "
            "steps of an environment",
            fix="Remove the hook.",
        )
