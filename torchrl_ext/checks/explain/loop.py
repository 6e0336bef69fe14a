"""Work out a trainer's loop from its ops and its hooks' plans, without running it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

from torchrl.data import SamplerWithoutReplacement, SliceSampler
from torchrl.objectives import HardUpdate
from torchrl.trainers import BatchSubSampler, Trainer

from torchrl_ext import _host
from torchrl_ext.collectors import env_of, owned_buffer, rollout_size
from torchrl_ext.hook import accumulation_steps
from torchrl_ext.replay import batch_size_of, replay_ops
from torchrl_ext.sampling.sampler import TrajectorySampler
from torchrl_ext.throttle import base as pacing
from torchrl_ext.throttle.background import is_asynchronous
from torchrl_ext.throttle.remote import is_remote
from torchrl_ext.throttle.targets import Targets, updater_of
from torchrl_ext.value import hooks as value_hooks
from torchrl_ext.value.adopt import Source, loss_key, loss_source, stock_sources
from torchrl_ext.value.in_loss import InLossStage
from torchrl_ext.value.wiring import Per

_PER: dict[str, Per] = {
    "batch_process": "rollout",
    "pre_epoch": "epoch",
    "process_optim_batch": "minibatch",
}
_PACKAGES = ("torchrl.", "torchrl_ext.")


@dataclass
class Estimation:
    """One estimator, and when it runs."""

    source: Source
    per: Per
    hooked: bool = False
    reaches_loss: bool = True
    takes_normalization: bool = False


class Loop:
    """Counts are means over a long run, after warm-up and with the buffer full. None is unknown."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.loss, self.collector = trainer, trainer.loss_module, trainer.collector
        self.env = env_of(self.collector)
        self.refusals: list[str] = []
        self.value = self._try(value_hooks.planned)
        self.pacer = self._try(pacing.planned)
        self.throttle = None if self.pacer is None else self.pacer.throttle
        self.store = self.value.store if self.value else self.throttle and self.throttle.store
        self.extends = replay_ops(trainer, "extend", "batch_process", "pre_epoch")
        self.stores_each_epoch = any(op.stage == "pre_epoch" for op in self.extends)
        samples = replay_ops(trainer, "sample", "process_optim_batch")
        self.replay: Any = samples[0].owner if samples else None
        if self.store is not None and self.store.replay is not None:
            self.replay = self.store.replay.hook
        self.buffer: Any = (
            trainer.replay_buffer if self.replay is None else self.replay.replay_buffer
        )
        self.owned = owned_buffer(self.collector) is not None
        self.remote = trainer.learner_backend != "local"

    def _try(self, function: Any) -> Any:
        try:
            return function(self.trainer)
        except (ValueError, TypeError) as error:
            self.refusals.append(str(error))
            return None

    def unknown(self, *stages: str) -> list[str]:
        """Name the ops that are neither TorchRL's nor this package's."""
        ops = _host.ops(self.trainer, *stages)
        return [f"{_name(op.function)} at {op.stage!r}" for op in ops if not _is_known(op.function)]

    @cached_property
    def own_stepper(self) -> str | None:
        stepper = self.trainer.optimization_stepper
        return None if stepper is None or _is_known(stepper) else _name(stepper)

    @cached_property
    def rows(self) -> int | None:
        """The transitions in a rollout."""
        return None if is_asynchronous(self.trainer) else rollout_size(self.collector)

    @cached_property
    def windows(self) -> Any:
        """The stock ``BatchSubSampler``, if it still draws the minibatches."""
        if self.value and self.value.drawer and self.value.drawer.replaces:
            return None
        functions = [op.function for op in _host.ops(self.trainer, "process_optim_batch")]
        return next((each for each in functions if isinstance(each, BatchSubSampler)), None)

    @cached_property
    def sampler(self) -> Any:
        if self.value is not None and self.value.pieces:
            return (self.value.drawer or self.value.store).sampler
        return None if is_remote(self.buffer) else getattr(self.buffer, "sampler", None)

    @cached_property
    def batch_size(self) -> Any:
        """The most rows in a minibatch."""
        if self.value and self.value.drawer and self.value.drawer.replaces:
            return self.value.drawer.batch_size
        if self.buffer is not None:
            return batch_size_of(self.trainer, self.replay)
        if self.windows is not None and self.rows:
            window = self._window()
            return self.windows.batch_size // window * window if window else None
        return self.rows

    def _window(self) -> int | None:
        env = self.env
        if env is not None and not env.batch_size:
            return 1
        steps = self.windows.sub_traj_len
        return steps if steps > 0 else None if env is None else self.rows // env.batch_size.numel()

    @property
    def rows_are_transitions(self) -> bool:
        """False if the buffer stores a batched rollout's sequences whole."""
        if self.replay is None or self.replay.flatten_tensordicts or self.env is None:
            return True
        return len(self.env.batch_size) < self.buffer.storage.ndim

    @property
    def shuffles_steps(self) -> bool:
        if self.buffer is not None:
            ordered = isinstance(self.sampler, (SliceSampler, TrajectorySampler))
            return self.rows_are_transitions and not ordered
        return self.windows is not None and self._window() == 1

    @property
    def makes_passes(self) -> bool:
        """Whether an epoch ends when the sampler runs out."""
        if self.value is not None and (self.store is not None or self.has_pieces):
            return True
        stock = self.throttle is None and self.replay is not None and self.replay.iterate
        return stock and isinstance(self.sampler, SamplerWithoutReplacement)

    @cached_property
    def pass_rows(self) -> Any:
        return self.rows if self.value is not None else self.buffer.storage.max_size

    @cached_property
    def pass_length(self) -> Any:
        """The minibatches in a pass. Pieces of trajectories may need more."""
        if not (self.makes_passes and self.pass_rows and self.batch_size):
            return None
        if not self.rows_are_transitions or isinstance(self.sampler, SliceSampler):
            return None
        whole = math.floor if self.sampler.drop_last else math.ceil
        return whole(self.pass_rows / self.batch_size)

    @property
    def has_pieces(self) -> bool:
        drawer = self.value and self.value.drawer
        return isinstance(self.sampler, TrajectorySampler) and not (drawer and not drawer.replaces)

    @cached_property
    def passes(self) -> Fraction | None:
        """The passes of the sampler after each rollout."""
        steps, length = self.trainer.optim_steps_per_batch, self.pass_length
        if length is None:
            return None
        if self.value is not None or steps is None:
            return Fraction(self.trainer.num_epochs)
        # It takes one more step to find that a pass is over, and that ends an epoch.
        return (
            Fraction(self.trainer.num_epochs, math.ceil((length + 1) / steps))
            if steps > 0
            else Fraction(0)
        )

    @cached_property
    def updates(self) -> Fraction | None:
        """The updates after each rollout."""
        trainer = self.trainer
        if is_asynchronous(trainer):
            return None
        if self.throttle is not None:
            return None if self.rows is None else self.rate * self.rows
        if self.makes_passes:
            return None if self.passes is None else self.passes * self.pass_length
        steps = trainer.optim_steps_per_batch
        return None if steps is None else Fraction(max(steps, 0) * trainer.num_epochs)

    @cached_property
    def rate(self) -> Any:
        """The updates per transition."""
        if self.throttle is not None:
            return self.pacer.timeline.schedule.updates_per_transition
        return None if self.updates is None or not self.rows else self.updates / self.rows

    @cached_property
    def uses(self) -> Fraction | None:
        """How often a transition is in a minibatch."""
        if self.rate is None or self.batch_size is None or not self.rows_are_transitions:
            return None
        if self.passes is not None and self.rows and not self.sampler.drop_last:
            return self.passes * self.pass_rows / self.rows
        return self.rate * self.batch_size

    @cached_property
    def copies(self) -> int:
        """How often each transition is added to the buffer's contents."""
        if self.store is not None or self.owned or self.remote:
            return 1
        return sum(self.calls(_PER[op.stage]) for op in self.extends)

    def calls(self, per: Per) -> Any:
        return {"rollout": 1, "epoch": self.trainer.num_epochs, "minibatch": self.updates}[per]

    @cached_property
    def estimations(self) -> list[Estimation]:
        stages = [] if self.value is None else self.value.stages
        found = [_hooked(stage) for stage in stages]
        replaced = [op.entry for stage in stages for op in stage.source.replaces]
        for source in self._try(stock_sources) or []:
            [op] = source.replaces
            if not any(op.entry is entry for entry in replaced):
                found.append(Estimation(source, _PER[op.stage], reaches_loss=self._is_stored(op)))
        wanted = loss_key(self.loss, "advantage")
        served = any(each.reaches_loss and each.source.writes(wanted) for each in found)
        if wanted is not None and not served and getattr(self.loss, "critic_network", None):
            found.append(Estimation(loss_source(self.trainer), "minibatch"))
        return found

    def _is_stored(self, estimator: _host.Op) -> bool:
        if self.replay is None or estimator.stage == "process_optim_batch":
            return True
        order = [op.entry for op in _host.ops(self.trainer, "batch_process", "pre_epoch")]
        place = next(index for index, entry in enumerate(order) if entry is estimator.entry)
        later = order[place + 1 :]
        return self.store is not None or any(op.entry is e for op in self.extends for e in later)

    @cached_property
    def target_steps(self) -> list[tuple[Any, str]]:
        """Each target updater, with the stage at which it steps."""
        if self.pacer is not None:
            return [(updater, "post_optim") for updater in self.pacer.targets.updaters]
        if self.remote and self.trainer.target_net_updater is not None:
            return [(self.trainer.target_net_updater, "post_optim")]
        return [(updater_of(op), op.stage) for op in Targets(self.trainer).ops]

    @cached_property
    def target_interval(self) -> tuple[Fraction | None, Fraction | None]:
        """The updates, and the transitions, from one change of the target to the next."""
        if not self.target_steps:
            return None, None
        updater, stage = self.target_steps[0]
        if self.pacer is not None and self.pacer.interval is not None:
            every, unit = Fraction(self.pacer.interval.every), self.pacer.interval.unit
        else:
            hard = isinstance(updater, HardUpdate)
            every = Fraction(math.ceil(updater.value_network_update_interval) if hard else 1)
            unit = "updates"
            if stage != "post_optim":
                if self.rows is None:
                    return None, None
                per_rollout = self.trainer.num_epochs if stage == "post_epoch" else 1
                every, unit = every * self.rows / per_rollout, "transitions"
        if unit == "updates":
            return every, every / self.rate if self.rate else None
        return None if self.rate is None else every * self.rate, every

    @property
    def accumulation(self) -> int:
        return accumulation_steps(self.trainer)


def _hooked(stage: Any) -> Estimation:
    if isinstance(stage, InLossStage):
        return Estimation(stage.source, "minibatch", hooked=True)
    per: Per = "epoch" if stage.every_epoch else "rollout"
    return Estimation(stage.source, per, True, takes_normalization=stage.takes_normalization)


def _unwrapped(function: Any) -> Any:
    function = _host.undecorated(function)
    return getattr(function, "func", function)


def _is_known(function: Any) -> bool:
    function = _unwrapped(function)
    owner = getattr(function, "__self__", None)
    code = function if owner is None else type(owner)
    return str(getattr(code, "__module__", "")).startswith(_PACKAGES)


def _name(function: Any) -> str:
    function = _unwrapped(function)
    return getattr(function, "__qualname__", type(function).__name__).split("<locals>.")[-1]
