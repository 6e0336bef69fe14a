"""What the hooks that look at the likelihood ratio share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase
from torchrl.trainers import Trainer

from torchrl_ext import _host
from torchrl_ext.checks.scoring import scorer_of_trainer
from torchrl_ext.hook import Watcher, check_format, check_local, hooks_of

FORMAT_VERSION = 1


class RatioHook(Watcher):
    """Looks at a minibatch after every other op, so it sees what the loss will."""

    _rank: int
    """Its place among such hooks."""

    def __init__(self) -> None:
        self._trainer: Any = None

    def state_dict(self) -> dict[str, Any]:
        """Only a format version: nothing that the hook does depends on an earlier run."""
        return {"format_version": FORMAT_VERSION}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Check the format version."""
        check_format(state_dict, type(self).__name__, FORMAT_VERSION)

    def _register(self, trainer: Trainer, name: str) -> None:
        hook = type(self).__name__
        check_local(trainer)
        if self._trainer is not None:
            raise ValueError("this hook is already registered. Build one for each trainer.")
        if hooks_of(trainer, type(self)):
            raise ValueError(f"the trainer already has a {hook}, and takes only one.")
        loss = trainer.loss_module
        keys = getattr(loss, "tensor_keys", None)
        on_policy = hasattr(keys, "advantage") and hasattr(keys, "sample_log_prob")
        if type(loss).__module__.startswith("torchrl.") and not on_policy:
            raise ValueError(
                f"{type(loss).__name__} has no likelihood ratio for {hook} to look at. Remove the "
                "hook: it is for on-policy losses, such as ClipPPOLoss."
            )
        scorer_of_trainer(trainer)
        trainer.register_module(name, self)
        self._trainer = trainer
        trainer.register_op("process_optim_batch", self._minibatch)
        trainer.register_op("pre_epoch_log", self._go_last)

    def _minibatch(self, batch: TensorDictBase) -> None:
        raise NotImplementedError

    def _go_last(self, batch: TensorDictBase | None) -> None:
        """Other hooks take their places when training starts, and users may add ops at any time."""
        _host.sort_ops(self._trainer, "process_optim_batch", _rank)


def _rank(function: Any) -> int:
    owner = getattr(function, "__self__", None)
    return owner._rank if isinstance(owner, RatioHook) else 0  # noqa: SLF001
