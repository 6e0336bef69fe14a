"""Tell the loop check what a trainer knows: its settings, its rollouts and its minibatches.

On a trainer, all of the user's code is in its ops. So the check can tell whether anything could
still update a target network or anneal a schedule, where for a hand-written loop it has to wait.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import count, cycle
from types import GeneratorType

from tensordict import TensorDictBase
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.trainers import Trainer, UpdateWeights

from torchrl_ext.attach.hook import Hook, Previewer, SyncingHook
from torchrl_ext.host.trainers import ops_at
from torchrl_ext.loop.edits import Add, apply
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.recognise import is_built_in
from torchrl_ext.loop_check.calls import call_method
from torchrl_ext.loop_check.settings import LoopSettings
from torchrl_ext.loop_check.watcher import Watcher
from torchrl_ext.ratio.ratio_watch import is_lag_expected
from torchrl_ext.rules.objects import objects_in, reachable
from torchrl_ext.rules.setup import Setup, callables_of, ids_of

# An op that holds one of these can tell how far the run has come.
_CLOCKS = (
    Trainer,
    BaseCollector,
    ReplayBuffer,
    Optimizer,
    LRScheduler,
    Hook,
    count,
    cycle,
    GeneratorType,
)
# In updates. It can be this long since it counts only for an op that reaches the target network
# and has a clock.
_SHORT_RUN = 1_000


def loop_settings(facts: Facts) -> LoopSettings:
    """Read what the trainer's settings and ops say of its loop."""
    trainer = facts.trainer
    setup = Setup(facts)
    senders = facts.of_type(UpdateWeights, "post_steps", "post_optim")
    user_code = callables_of(setup.user_ops_in_training)
    # A user's stepper or subclass is handed the trainer, and so can reach all of it.
    if setup.user_stepper or not is_built_in(trainer):
        user_code.append(trainer)
    return LoopSettings(
        optimizers=setup.optimizers,
        collected=lambda: trainer.collected_frames / trainer.frame_skip,
        total=max(trainer.total_frames, 1) / trainer.frame_skip,
        lags=is_lag_expected(facts),
        sync_interval=max((op.function.update_weights_interval for op in senders), default=0),
        paces_target=bool(facts.hooks_of(SyncingHook) or facts.in_background),
        clip_norm=trainer.clip_norm if trainer.clip_grad_norm else None,
        short_run=_SHORT_RUN,
        frame_skip=trainer.frame_skip,
        stepper=facts.stepper,
        estimator=setup.estimator,
        may_change_later=partial(_may_change_later, [(op, _counters(op)) for op in user_code]),
    )


def _counters(op: object) -> list[int]:
    """The whole numbers that an op can reach. If one changes, the op keeps a count."""
    return [value for _, value in reachable(op) if isinstance(value, int)]


def _may_change_later(ops: list[tuple[object, list[int]]], wanted: Iterable[object]) -> bool:
    """Whether an op can reach any of ``wanted``, and has a clock by which to act differently.

    ``ops`` has each op with the whole numbers that it could reach when the run began.
    """
    ids = ids_of(wanted)
    for op, counters in ops:
        held = objects_in(op, object)
        reaches = not ids.isdisjoint(ids_of(held)) or objects_in(held, Trainer)
        has_clock = objects_in(held, *_CLOCKS) or _counters(op) != counters
        if reaches and has_clock:
            return True
    return False


def announce_events(facts: Facts, watcher: Watcher) -> ExitStack:
    """Add ops that pass the trainer's rollouts and minibatches on, until the result is closed."""
    trainer = facts.trainer
    record = watcher.record
    # Not through __call__: hooks on the loss are for the real updates.
    has_forward = hasattr(record.loss, "forward")
    loss = partial(call_method, record.loss, "forward") if has_forward else record.loss

    def see_epoch(rollout: TensorDictBase) -> TensorDictBase:
        record.epoch += 1
        return rollout

    def see_minibatch(minibatch: TensorDictBase) -> None:
        is_traced = isinstance(trainer.optimization_stepper, Previewer)
        watcher.see_update(loss, minibatch, is_traced)

    ops = [
        Add("batch_process", partial(watcher.tell, record.see_rollout), first=True),
        Add("pre_epoch", see_epoch),
        Add("process_optim_batch", see_minibatch),
    ]
    # Read the learning rate before each of the user's ops, any of which may set it, and at the end.
    user_ops = [op for op in ops_at(trainer, "post_steps") if not is_built_in(op.function)]
    ops += [Add("post_steps", record.see_rate, before=op) for op in [*user_ops, None]]
    return apply(trainer, ops)
