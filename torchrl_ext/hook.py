"""What every hook does when it is registered, and when its state is loaded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from torchrl.envs import EnvBase
from torchrl.trainers import Trainer, TrainerHookBase

from torchrl_ext import _host

Hook = TypeVar("Hook")


class Watcher(TrainerHookBase):
    """A hook whose ops never change a batch."""


def check_local(trainer: Trainer) -> None:
    """Refuse what is not a trainer that runs its own updates."""
    if not isinstance(trainer, Trainer):
        raise TypeError(f"register needs a torchrl.trainers.Trainer, got {type(trainer).__name__}.")
    if trainer.learner_backend != "local":
        raise ValueError(
            f"learner_backend={trainer.learner_backend!r} runs its epochs out of a hook's reach. "
            "Use learner_backend='local'."
        )


def check_no_accumulation(trainer: Trainer) -> None:
    steps = accumulation_steps(trainer)
    if steps != 1:
        raise ValueError(
            f"the stepper has gradient_accumulation_steps={steps}, so only one of its calls in "
            f"{steps} would be a real update. Set it to 1, and use a batch {steps} times as large."
        )


def accumulation_steps(trainer: Trainer) -> int:
    return getattr(getattr(trainer, "optimization_stepper", None), "gradient_accumulation_steps", 1)


def env_of(trainer: Trainer) -> Any:
    """The collector's TorchRL environment, if it runs one in this process."""
    env = getattr(trainer.collector, "env", None)
    return env if isinstance(env, EnvBase) else None


def hooks_of(trainer: Trainer, cls: type[Hook]) -> list[Hook]:
    modules = _host.registered_modules(trainer).values()
    return [module for module in modules if isinstance(module, cls)]


def check_format(state: Mapping[str, Any], hook: str, readable: int) -> None:
    version = state.get("format_version")
    if version != readable:
        raise ValueError(
            f"{hook}'s saved state has format {version!r}, and this torchrl_ext reads format "
            f"{readable}. If it is newer, upgrade torchrl_ext. Otherwise the state is damaged, or "
            "is another hook's."
        )
