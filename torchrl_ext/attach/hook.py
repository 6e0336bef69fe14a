"""The base class of this package's hooks, and the refusals that several of them share.

``register`` only refuses what is plainly wrong, and adds the hook to the trainer's ``Attachment``.
The trainer is edited when training starts, from the plan that the hook's ``_plan`` returns.

Features do not import each other. Where one has to recognise another's hook or stepper, it does so
by one of the small base classes here.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from tensordict import TensorDictBase
from torchrl.objectives import llm
from torchrl.trainers import Trainer

from torchrl_ext.attach.attachment import Attachable, Attachment, attachment_of
from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.numbers import check_format
from torchrl_ext.fixes.checkpoint_guard import guard_checkpoint
from torchrl_ext.loop.checkpoints import CheckedState
from torchrl_ext.loop.edits import Edit, Override
from torchrl_ext.loop.facts import Facts, read_facts

FORMAT_VERSION = 1

_TOKEN_LOSSES = (llm.GRPOLoss, llm.SFTLoss, llm.DistillationLoss, llm.RewardModelLoss)


class Hook(CheckedState, Attachable):
    """A hook of this package.

    A subclass sets ``_name`` and ``_priority``, and writes ``_plan``. If it has state, it also sets
    ``_is_saved``, and extends ``state_dict``, ``load_state_dict`` and ``_check_state``.
    """

    _name: ClassVar[str]
    """Its default name in checkpoints. A trainer takes one hook of each name."""
    _may_join_late = True
    """Whether it may be registered once a hook of its priority has started."""
    _is_saved = False
    """If not, a checkpoint has no trace of the hook, and loads with it or without."""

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
        default_name = self._admit(facts)
        attachment = attachment_of(facts)
        if attachment and self._priority in attachment.started and not self._may_join_late:
            raise ValueError(
                f"training has started. Register {type(self).__name__} before train()."
            )
        if self._is_saved:
            trainer.register_module(name or default_name, self)
            guard_checkpoint(trainer)
        self._trainer = trainer
        (attachment or Attachment(facts)).add(self)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of the hook."""
        return {"format_version": FORMAT_VERSION}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` saved, or raise and change nothing."""
        self._check_state(state_dict)

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        check_format(state_dict, type(self).__name__, FORMAT_VERSION)

    def _admit(self, facts: Facts) -> str:
        """Refuse a trainer that is plainly wrong for the hook, and return the default name."""
        if any(getattr(hook, "_name", None) == self._name for hook in facts.hooks):
            raise ValueError(
                f"the trainer already has a {type(self).__name__}, and takes only one."
            )
        return self._name


class EstimatingHook(Hook):
    """A hook that makes its trainer learn from advantages."""

    _estimator: object
    """The estimator that the user passed, or None if the hook adopts the trainer's."""


class SyncingHook(Hook):
    """A hook that moves the target network every so many transitions or updates."""

    _interval: tuple[int, str]


class Previewer:
    """A stepper that can show an update's loss before any parameter moves, at no extra cost."""

    def preview(
        self, trainer: Trainer, batch: TensorDictBase, accept: Callable[[TensorDictBase], bool]
    ) -> bool:
        """Compute the loss on the minibatch ``batch``, and show its output to ``accept``.

        Returns:
            Whether it was accepted. If so, the next step goes on from that output. Otherwise, and
            if the stepper cannot show it, all is as it was.
        """
        raise NotImplementedError


def tell_collector(facts: Facts, *, on_policy: bool) -> list[Edit]:
    """Return the edit that sets a ``VectorCollector``'s ``on_policy``, if its user has not."""
    is_unset = getattr(facts.collector, "on_policy", False) is None
    return [Override(facts.collector, "on_policy", on_policy)] if is_unset else []


def check_local(facts: Facts) -> None:
    """Refuse a trainer whose updates are made in another process."""
    if facts.remote_learner:
        raise Refusal(
            f"learner_backend={facts.trainer.learner_backend!r} runs its updates out of this "
            "hook's reach",
            fix="Use learner_backend='local', which works with a RayCollector too.",
        )


def check_no_accumulation(facts: Facts) -> None:
    """Refuse a stepper that accumulates gradients, for a hook that counts its calls as updates."""
    steps = facts.accumulation
    if steps != 1:
        raise Refusal(
            f"the stepper has gradient_accumulation_steps={steps}",
            so=f"only one of its calls in {steps} would be a real update",
            fix=f"Set it to 1, and use a batch {steps} times as large.",
        )


def check_not_on_tokens(facts: Facts, hook: str) -> None:
    """Refuse the loss of a language model. ``hook`` is what the error calls the hook."""
    if isinstance(facts.loss, _TOKEN_LOSSES):
        raise Refusal(
            f"{type(facts.loss).__name__} scores the tokens of a language model, and {hook} works "
            "on the steps of an environment",
            fix="Remove the hook.",
        )
