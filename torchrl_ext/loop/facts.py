"""Describe a trainer once, so that nothing else has to search it.

``read_facts`` finds the collector behind any proxy, the replay buffer, and what each op is for.
Hooks plan from the resulting ``Facts``, and the rules and ``explain`` read the same ones. Whoever
needs to know more about a trainer adds it here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torchrl.collectors import AsyncBatchedCollector, BaseCollector, MultiAsyncCollector
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase
from torchrl.objectives import LossModule
from torchrl.trainers import (
    OptimizationStepper,
    ReplayBufferTrainer,
    Trainer,
    TrainerHookBase,
    ValueEstimatorHook,
)
from torchrl.trainers.algorithms.offline_to_online import OfflinePretrainingCollector

from torchrl_ext.common.devices import accelerator_of
from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.networks import Kind
from torchrl_ext.host.processes import is_unsynchronised
from torchrl_ext.host.rollouts import local_env
from torchrl_ext.host.trainers import STAGES, Op, ops_at, registered_modules
from torchrl_ext.loop.recognise import estimator_in, is_built_in, updater_of
from torchrl_ext.loop.replay import Replay


class BackgroundProxy:
    """Takes the place of a collector that runs in the background, which is ``inner``.

    ``train()`` takes hold of its collector before any op runs. So the two hooks that change how
    it is iterated over cannot do that by an edit, and put a proxy there when they are registered.
    """

    inner: BaseCollector


class CollectorProxy:
    """Shares all its attributes with the collector that the user built, which is ``original``."""

    __slots__ = ()
    original: BaseCollector


@dataclass(frozen=True)
class Facts:
    """A trainer as its user built it, before any hook's edit."""

    trainer: Trainer
    """For the counts and settings that change as it runs."""
    loss: LossModule
    device: torch.device | None
    """Where the loss's parameters are, if all are on one accelerator."""
    modules: dict[str, object]
    """All that is registered by name, and so saved. Hooks without state are not."""
    ops: list[Op]
    """Those of all stages, in the order in which they run."""

    collector: BaseCollector
    """The one behind any proxy or offline phase. None if there is none yet."""
    local_env: object
    """Its environment, of whatever library, or None if it runs none in this process."""
    requested_rows: int
    """Its ``frames_per_batch``, or 0."""
    rows: int | None
    """The transitions in each rollout, if that is fixed."""
    warm_up: int
    """Its ``init_random_frames``, before which the trainer makes no update."""
    offline_updates: int
    """Those that the trainer makes before it collects anything."""
    pads: bool
    """Whether rollouts are split into trajectories, and so have rows of padding."""
    in_background: bool
    """Whether the user asked for ``async_collection``."""
    background_proxy: BackgroundProxy | None
    """The throttle's proxy of a collector that runs in the background."""
    lags: bool
    """Whether the collector is meant to act on older parameters than the learner's."""

    owned: ReplayBuffer | None
    """The buffer that the collector fills itself."""
    extends: list[Op]
    """The ops by which a ``ReplayBufferTrainer`` stores rollouts."""
    samples: list[Op]
    """The ops by which one samples minibatches."""
    replay: Replay | None
    """The settings of the first one that samples."""
    buffer: ReplayBuffer
    """The one that minibatches come from, or None."""

    remote_learner: bool
    """Whether the updates are made on Ray."""
    stepper: OptimizationStepper | None
    accumulation: int
    """The calls of the stepper that make one update."""

    def at(self, *stages: str) -> list[Op]:
        """Return the ops of these stages, in the order in which they run."""
        return [op for op in self.ops if op.stage in stages]

    def of_type(self, kind: type | tuple[type, ...], *stages: str) -> list[Op]:
        """Return the ops of these stages that are callable instances of ``kind``."""
        return [op for op in self.at(*stages) if isinstance(op.function, kind)]

    def user_ops(self, *stages: str) -> list[Op]:
        """Return the user's ops of these stages: neither TorchRL's nor this package's."""
        return [op for op in self.at(*stages) if not is_built_in(op.function)]

    @property
    def hooks(self) -> Sequence[TrainerHookBase]:
        """This package's hooks on the trainer, in the order of registration."""
        return getattr(self.trainer, "torchrl_ext_hooks", ())

    def hooks_of(self, kind: type[Kind]) -> list[Kind]:
        """Return the instances of ``kind`` among the modules and the hooks, each once."""
        candidates = [*self.modules.values(), *self.hooks]
        return list({id(hook): hook for hook in candidates if isinstance(hook, kind)}.values())

    @property
    def env(self) -> EnvBase:
        """``local_env`` if that is a TorchRL environment, or else None."""
        return self.local_env if isinstance(self.local_env, EnvBase) else None

    @property
    def postproc(self) -> object:
        return getattr(self.collector, "postproc", None)

    @property
    def policy(self) -> nn.Module | None:
        return getattr(self.collector, "policy", None)

    @property
    def frames_per_transition(self) -> int:
        """What a transition adds to ``collected_frames``.

        That is ``frame_skip``, unless the trainer goes by the writes to the collector's buffer.
        """
        counts_writes = self.owned is not None and not self.remote_learner
        return 1 if counts_writes else self.trainer.frame_skip

    @property
    def anneals_epsilon(self) -> bool:
        """Whether the trainer itself steps an ``EGreedyModule``."""
        return getattr(self.trainer, "greedy_module", None) is not None

    @property
    def batch_size(self) -> int:
        """The rows in a minibatch from the buffer."""
        if self.remote_learner:
            return self.trainer.batch_size or self.trainer.replay_buffer.batch_size
        if self.replay:
            return self.replay.batch_size
        return self.trainer.replay_buffer.batch_size or self.trainer.batch_size

    @property
    def estimator_ops(self) -> list[Op]:
        """The ops that compute advantages."""
        ops = self.at("batch_process", "pre_epoch", "process_optim_batch")
        return [
            op
            for op in ops
            if isinstance(op.function, ValueEstimatorHook) or estimator_in(op.function)
        ]

    @property
    def target_ops(self) -> list[Op]:
        """The ops that move a target network."""
        ops = self.at("post_optim", "post_epoch", "post_steps")
        return [op for op in ops if updater_of(op) is not None]

    @property
    def priority_ops(self) -> list[Op]:
        """The ops that update a buffer's priorities."""
        return _replay_ops(self.ops, "update_priority", "post_loss")

    def replay_for(self, hook: str) -> Replay | None:
        """Return ``replay`` for a hook that will store and sample in its place, or refuse.

        Args:
            hook: What the error calls the hook.

        Returns:
            None if the trainer has no replay ops at all.
        """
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
    """Describe ``trainer`` as it is now. Nothing is run or changed."""
    ops = ops_at(trainer, *STAGES)
    proxy = trainer.collector if isinstance(trainer.collector, BackgroundProxy) else None
    collector = _users_collector(proxy.inner if proxy else trainer.collector)
    in_background = bool(trainer.async_collection or proxy)
    # A local collector's frames_per_batch is for each environment, and a distributed one's for all.
    is_distributed = hasattr(collector, "remote_collectors")
    size = "frames_per_batch" if is_distributed else "requested_frames_per_batch"
    rows = getattr(collector, size, 0)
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
        background_proxy=proxy,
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


def _users_collector(collector: BaseCollector) -> BaseCollector:
    if isinstance(collector, OfflinePretrainingCollector):
        collector = collector.collector
    return collector.original if isinstance(collector, CollectorProxy) else collector


def _replay_ops(ops: list[Op], method: str, *stages: str) -> list[Op]:
    """The ops of these stages that are the named method of a ``ReplayBufferTrainer``."""
    return [
        op
        for op in ops
        if op.stage in stages
        and isinstance(op.owner, ReplayBufferTrainer)
        and op.function.__name__ == method
    ]
