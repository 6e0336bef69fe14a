"""Describe a trainer once, so that nothing else has to search it."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn
from torchrl.collectors import AsyncBatchedCollector, BaseCollector, MultiAsyncCollector
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase
from torchrl.objectives import LossModule
from torchrl.trainers import OptimizationStepper, ReplayBufferTrainer, Trainer, ValueEstimatorHook
from torchrl.trainers.algorithms.offline_to_online import OfflinePretrainingCollector

from torchrl_ext.common.devices import accelerator_of
from torchrl_ext.common.findings import Refusal
from torchrl_ext.host.processes import is_unsynchronised
from torchrl_ext.host.rollouts import local_env
from torchrl_ext.host.trainers import STAGES, Op, ops_at, registered_modules
from torchrl_ext.loop.recognise import estimator_in, is_known, updater_of
from torchrl_ext.loop.replay import Replay

Kind = TypeVar("Kind")


class BackgroundProxy:
    """Takes the place of a collector that runs in the background, which is ``inner``."""

    inner: BaseCollector


class CollectorProxy:
    """Shares all its attributes with the collector that the user built, which is ``original``."""

    __slots__ = ()
    original: BaseCollector


class HookList:
    """Holds this package's ``hooks`` of a trainer, and owns one of its setup ops."""

    hooks: list


@dataclass(frozen=True)
class Facts:
    """A trainer as its user built it, before any hook's edit."""

    trainer: Trainer
    """For the counts and settings that change as it runs."""
    loss: LossModule
    device: torch.device | None
    """Where the loss's weights are, if all are on one accelerator."""
    modules: dict[str, object]
    """All that is registered by name, and so saved. Hooks without state are not."""
    ops: list[Op]

    collector: BaseCollector
    """The one behind any stand-in or offline phase. None if there is none yet."""
    local_env: object
    """Its environment, of whatever library, or None if it runs none in this process."""
    requested_rows: int
    """Its ``frames_per_batch``, or 0."""
    rows: int | None
    """The transitions in each rollout, if that is fixed."""
    warm_up: int
    offline_updates: int
    pads: bool
    in_background: bool
    stand_in: BackgroundProxy | None
    lags: bool
    """Whether it is meant to act on older weights than the learner's."""

    owned: ReplayBuffer | None
    """The buffer that the collector fills itself."""
    extends: list[Op]
    samples: list[Op]
    replay: Replay | None
    buffer: ReplayBuffer
    """The one that minibatches come from, or None."""

    remote_learner: bool
    stepper: OptimizationStepper | None
    accumulation: int

    def at(self, *stages: str) -> list[Op]:
        return [op for op in self.ops if op.stage in stages]

    def of_type(self, kind: type | tuple[type, ...], *stages: str) -> list[Op]:
        return [op for op in self.at(*stages) if isinstance(op.function, kind)]

    def own_ops(self, *stages: str) -> list[Op]:
        """The ops that are neither TorchRL's nor this package's."""
        return [op for op in self.at(*stages) if not is_known(op.function)]

    def hooks_of(self, kind: type[Kind]) -> list[Kind]:
        """Those among the modules, and among this package's hooks."""
        owners = [op.owner for op in self.at("setup") if isinstance(op.owner, HookList)]
        hooks = [*self.modules.values(), *(owners[0].hooks if owners else ())]
        return list({id(each): each for each in hooks if isinstance(each, kind)}.values())

    @property
    def env(self) -> EnvBase:
        """``local_env`` if that is a TorchRL environment, or else None."""
        return self.local_env if isinstance(self.local_env, EnvBase) else None

    @property
    def postproc(self) -> object:
        return getattr(self.collector, "postproc", None)

    @property
    def frames_per_transition(self) -> int:
        """The trainer counts frames, unless it goes by the writes to a buffer."""
        counts_writes = self.owned is not None and not self.remote_learner
        return 1 if counts_writes else self.trainer.frame_skip

    @property
    def anneals_epsilon(self) -> bool:
        """Whether the trainer itself steps an ``EGreedyModule``."""
        return getattr(self.trainer, "greedy_module", None) is not None

    @property
    def policy(self) -> nn.Module | None:
        return getattr(self.collector, "policy", None)

    @property
    def batch_size(self) -> int:
        """The rows in a minibatch from the buffer."""
        if self.remote_learner:
            return self.trainer.batch_size or self.trainer.replay_buffer.batch_size
        own = self.replay.batch_size if self.replay else self.trainer.replay_buffer.batch_size
        return own or self.trainer.batch_size

    @property
    def estimator_ops(self) -> list[Op]:
        stages = "batch_process", "pre_epoch", "process_optim_batch"
        hooks = self.of_type(ValueEstimatorHook, *stages)
        return [op for op in self.at(*stages) if op in hooks or estimator_in(op.function)]

    @property
    def target_ops(self) -> list[Op]:
        ops = self.at("post_optim", "post_epoch", "post_steps")
        return [op for op in ops if updater_of(op) is not None]

    @property
    def priority_ops(self) -> list[Op]:
        return _replay_ops(self.ops, "update_priority", "post_loss")

    def replay_for(self, hook: str) -> Replay | None:
        """The replay ops, if there are any, for ``hook`` to take over."""
        owners = {id(op.owner) for op in self.extends + self.samples}
        if not owners:
            return None
        if self.replay is None or len(self.samples) != 1 or len(owners) != 1:
            raise Refusal(
                f"{hook} needs one ReplayBufferTrainer that both stores and samples, to store "
                "every transition once",
                fix="Register one, whole, with its register(trainer), and fill any other buffer "
                "from an op of your own.",
            )
        cls = type(self.replay.stock)
        if (cls.extend, cls.sample) != (ReplayBufferTrainer.extend, ReplayBufferTrainer.sample):
            raise Refusal(
                f"{hook} replaces extend and sample",
                so=f"{cls.__name__}'s own would be lost",
                fix="Use a ReplayBufferTrainer, and make the changes in ops at "
                "'process_optim_batch'.",
            )
        if self.replay.batch_size is None:
            raise Refusal("the replay buffer has no batch size", fix="Build it with batch_size=...")
        return self.replay


def read_facts(trainer: Trainer) -> Facts:
    collector, ops = trainer.collector, ops_at(trainer, *STAGES)
    stand_in = collector if isinstance(collector, BackgroundProxy) else None
    if isinstance(collector, OfflinePretrainingCollector):
        collector = collector.collector
    collector = stand_in.inner if stand_in else collector
    collector = collector.original if isinstance(collector, CollectorProxy) else collector
    in_background = bool(trainer.async_collection or stand_in)
    on_ray = hasattr(collector, "remote_collectors")
    rows = getattr(collector, "frames_per_batch" if on_ray else "requested_frames_per_batch", 0)
    samples = _replay_ops(ops, "sample", "process_optim_batch")
    replay = Replay(trainer, samples[0].owner) if samples else None
    return Facts(
        trainer=trainer,
        loss=trainer.loss_module,
        device=accelerator_of(trainer.loss_module),
        modules=registered_modules(trainer),
        ops=ops,
        collector=collector,
        local_env=local_env(collector),
        requested_rows=rows,
        rows=None if getattr(collector, "trajs_per_batch", None) else rows or None,
        warm_up=max(0, getattr(collector, "init_random_frames", 0)),
        offline_updates=getattr(trainer, "offline_steps", 0),
        pads=bool(getattr(collector, "split_trajs", False)),
        in_background=in_background,
        stand_in=stand_in,
        lags=in_background or runs_ahead(collector),
        owned=getattr(collector, "replay_buffer", None),
        extends=_replay_ops(ops, "extend", "batch_process", "pre_epoch"),
        samples=samples,
        replay=replay,
        buffer=trainer.replay_buffer if replay is None else replay.buffer,
        remote_learner=trainer.learner_backend != "local",
        stepper=trainer.optimization_stepper,
        accumulation=getattr(trainer.optimization_stepper, "gradient_accumulation_steps", 1),
    )


def runs_ahead(collector: BaseCollector) -> bool:
    """Whether the collector goes on collecting while the learner makes its updates."""
    free_running = isinstance(collector, (MultiAsyncCollector, AsyncBatchedCollector))
    return free_running or is_unsynchronised(collector)


def _replay_ops(ops: list[Op], method: str, *stages: str) -> list[Op]:
    stock = [op for op in ops if op.stage in stages and isinstance(op.owner, ReplayBufferTrainer)]
    return [op for op in stock if op.function.__name__ == method]
