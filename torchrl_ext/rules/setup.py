"""What a trainer has beyond the parts of any loop: optimizers, estimators and the user's code.

A user's op may do the very thing that a rule misses, such as update a target network. So a rule
asks whether the user's code can reach the objects in question, and if so keeps silent.
"""

import inspect
from collections.abc import Iterable
from functools import cached_property

from torch import Tensor
from torch.optim import Optimizer
from torchrl.trainers import OptimizationStepper, Trainer

from torchrl_ext.attach.hook import EstimatingHook
from torchrl_ext.common.networks import Kind
from torchrl_ext.common.rollouts import path_of
from torchrl_ext.host.trainers import STAGES, Op
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.recognise import estimator_in, is_built_in
from torchrl_ext.rules.objects import names_looked_up, objects_in
from torchrl_ext.rules.parts import Parts, groups_of


class Setup(Parts):
    """The parts of the trainer that ``facts`` describes, whatever its hooks plan."""

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts.loss, facts.collector, facts.buffer)
        self.facts = facts
        self.trainer = facts.trainer

    @cached_property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers of the trainer, its stepper and its ops."""
        ops = self.facts.at("optimizer") + self.user_ops_in_training
        return objects_in(
            [self.trainer.optimizer, self.facts.stepper, callables_of(ops)], Optimizer
        )

    @cached_property
    def groups(self) -> dict[Tensor, dict[str, float]]:
        """The parameter group of each parameter that is in an optimizer."""
        return groups_of(self.optimizers)

    @cached_property
    def user_ops_in_training(self) -> list[Op]:
        """The user's ops that run during training."""
        return self.facts.user_ops(*STAGES.keys() - {"setup", "shutdown"})

    @cached_property
    def user_stepper(self) -> OptimizationStepper | None:
        """The optimization stepper, if the user wrote it."""
        stepper = self.facts.stepper
        return None if stepper is None or is_built_in(stepper) else stepper

    def reached_by(self, op: Op, kind: type[Kind]) -> list[Kind]:
        """Return the objects of this ``kind`` that ``op`` refers to, also through the trainer."""
        return self._reached_from(callables_of([op]), kind)

    def _reached_from(self, code: object, kind: type[Kind]) -> list[Kind]:
        """Code that holds the trainer reaches only those attributes of it that it names."""
        found = objects_in(code, kind)
        if self.trainer in objects_in(code, Trainer):
            named = names_looked_up(code) & vars(self.trainer).keys()
            found += objects_in([getattr(self.trainer, name) for name in named], kind)
        return found

    @cached_property
    def _reached_by_user(self) -> list[object]:
        # A stepper is handed the trainer on every call.
        reached = self._reached_from([self.user_stepper, self.trainer], object)
        for op in self.user_ops_in_training:
            reached += self.reached_by(op, object)
        return reached

    def user_can_reach(self, objects: Iterable[object]) -> bool:
        """Return whether the user's ops, stepper or trainer class could change any of these."""
        return not is_built_in(self.trainer) or bool(
            ids_of(objects) & ids_of(self._reached_by_user)
        )

    @property
    def given_estimators(self) -> list[object]:
        """The estimators that the user passed to value hooks."""
        # ruff: disable[SLF001]
        return [hook._estimator for hook in self.facts.hooks_of(EstimatingHook) if hook._estimator]
        # ruff: enable[SLF001]

    @cached_property
    def estimator(self) -> object:
        """The estimator or function that writes the loss's advantage. None if the loss does."""
        # Of several ops, the last overwrites the others.
        in_ops = [op.function for op in reversed(self.facts.estimator_ops)]
        for candidate in self.given_estimators + in_ops:
            estimator = estimator_in(candidate)
            if estimator is None:  # a plain function, which is taken to use the loss's keys
                return candidate
            if path_of(estimator.tensor_keys.advantage) == self.key("advantage"):
                return estimator
        return None


def callables_of(ops: Iterable[Op]) -> list[object]:
    """Return the functions and arguments of ``ops``, as a root for ``objects_in``."""
    # A decorator such as torch.no_grad() puts a library's function around the user's.
    return [(op.function, inspect.unwrap(op.function), op.kwargs) for op in ops]


def ids_of(objects: Iterable[object]) -> set[int]:
    """Return the ids of ``objects``, to compare by identity what may not be hashable."""
    return {id(value) for value in objects}
