"""Find the reasons why a trainer's update is not the plain one that a tape can make.

Each function returns the end of the sentence "the loss runs eagerly, because ...", or None.
"""

from functools import partial

from torch import nn
from torchrl.trainers import OptimizationStepper, OptimizerHook, Trainer
from torchrl.trainers.algorithms.td3 import TD3OptimizationStepper

from torchrl_ext.common.origins import is_stock_function
from torchrl_ext.host import trainers
from torchrl_ext.host.fingerprints import fallback_reason

UPDATE_STAGES = "post_loss", "process_loss", "optimizer"
"""The stages whose ops make the update of a trainer that has no stepper."""

# These read what the loss wrote and touch no gradient, so they may follow the backward pass.
_PRIORITY_OPS = "update_priority", "update_tensordict_priority"


def why_not_replaceable(trainer: Trainer, stepper: OptimizationStepper | None) -> str | None:
    """Say why the trainer, whose own stepper is ``stepper``, cannot have a ``FastStepper``."""
    if stepper is not None and type(stepper) not in trainers.STEPPER_METHODS:
        return f"{type(stepper).__name__} makes the update in its own way"
    return fallback_reason(trainer, "optim_steps")


def why_not_plain(trainer: Trainer, stepper: OptimizationStepper | None) -> str | None:
    """Say why the next update has to be left to the trainer's ops, or to its ``stepper``."""
    if not isinstance(trainer.loss_module, nn.Module):
        return "it is not a torch module"
    return _fault_of_ops(trainer) if stepper is None else _fault_of_stepper(trainer, stepper)


def attributes_read(stepper: OptimizationStepper | None) -> tuple[list[str], list[str]]:
    """Name all that :func:`why_not_plain` reads, so that its answer can be kept until one changes.

    Returns:
        The attributes of the trainer, and those of its stepper or else of its ``OptimizerHook``.
    """
    if stepper is None:
        op_lists = [trainers.STAGES[stage] for stage in UPDATE_STAGES]
        of_trainer = ["loss_module", *op_lists, *trainers.UPDATE_METHODS]
        return of_trainer, ["__class__", *trainers.OPTIMIZER_HOOK_METHODS]
    of_stepper = list(trainers.STEPPER_METHODS[type(stepper)])
    if type(stepper) is TD3OptimizationStepper:
        of_stepper.append("zero_grad_set_to_none")
    return ["loss_module", "optimizer", "compute_loss"], of_stepper


def _fault_of_stepper(trainer: Trainer, stepper: OptimizationStepper) -> str | None:
    methods = trainers.STEPPER_METHODS[type(stepper)]
    if reason := fallback_reason(trainer, "compute_loss") or fallback_reason(stepper, *methods):
        return reason
    if type(stepper) is TD3OptimizationStepper:
        return None if stepper.zero_grad_set_to_none else "zero_grad_set_to_none is False"
    return None if trainer.optimizer else "no optimizer"


def _fault_of_ops(trainer: Trainer) -> str | None:
    for op in trainers.ops_at(trainer, "post_loss", "process_loss"):
        if op.stage == "process_loss" or not _sets_priorities(op.function):
            return f"an op at {op.stage!r} runs between the loss and its backward pass"
    hooks = [op.function for op in trainers.ops_at(trainer, "optimizer")]
    if list(map(type, hooks)) != [OptimizerHook]:
        return "the 'optimizer' stage is not one plain OptimizerHook"
    reason = fallback_reason(trainer, *trainers.UPDATE_METHODS)
    return reason or fallback_reason(hooks[0], *trainers.OPTIMIZER_HOOK_METHODS)


def _sets_priorities(function: object) -> bool:
    function = function.func if isinstance(function, partial) else function
    return is_stock_function(function) and getattr(function, "__name__", "") in _PRIORITY_OPS
