"""Tell whether a trainer is meant to learn from data that older weights collected."""

from __future__ import annotations

from torchrl.collectors import AsyncBatchedCollector, MultiAsyncCollector
from torchrl.objectives.value import VTrace
from torchrl.trainers import Trainer

from torchrl_ext import _host
from torchrl_ext.throttle.background import is_asynchronous
from torchrl_ext.value.adopt import LossEstimator, estimator_in
from torchrl_ext.value.hooks import planned


def collects_asynchronously(trainer: Trainer) -> bool:
    collector = trainer.collector
    return (
        is_asynchronous(trainer)
        or isinstance(collector, (MultiAsyncCollector, AsyncBatchedCollector))
        or _host.is_unsynchronised(collector)
    )


def uses_vtrace(trainer: Trainer) -> bool:
    own = _host.chosen_estimator(trainer.loss_module)
    found = [own.estimator if isinstance(own, LossEstimator) else own]
    stages = ("batch_process", "pre_epoch", "process_optim_batch")
    found += [op.function for op in _host.ops(trainer, *stages)]
    plan = planned(trainer)
    found += [] if plan is None else [stage.source.estimator for stage in plan.stages]
    return any(isinstance(estimator_in(each), VTrace) for each in found)
