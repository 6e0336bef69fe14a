"""See a collector's rollouts in the process that iterates over it, by way of its own settings.

This is how the loop check and the episode statistics follow a hand-written loop, which goes on
using its own collector.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from tensordict import TensorDictBase
from torchrl.collectors import AsyncBatchedCollector, BaseCollector, MultiAsyncCollector

from torchrl_ext.common.override import Override

Look = Callable[[TensorDictBase], None]
Postproc = Callable[[TensorDictBase], TensorDictBase]


def local_env(collector: BaseCollector) -> object:
    """Return the collector's environment, of whatever library, if it runs one in this process."""
    # Asking an AsyncBatchedCollector for its environment would start it.
    return None if isinstance(collector, AsyncBatchedCollector) else getattr(collector, "env", None)


def after_each_rollout(collector: BaseCollector, look: Look) -> AbstractContextManager[None]:
    """Return a context in which ``look`` sees each rollout that the collector is about to yield."""
    if isinstance(collector, AsyncBatchedCollector) or local_env(collector) is not None:
        hook = partial(_in_turn, collector.post_collect_hook, look)
        return Override(collector, "post_collect_hook", hook)
    # A collector with workers sends its hooks to them. Only its postproc runs here.
    if isinstance(collector, MultiAsyncCollector):
        given = collector._postproc_per_device
        by_device = {
            device: partial(_postproc_and_look, given.get(device), look)
            for device in collector.storing_device
        }
        return Override(collector, "_postproc_per_device", by_device)
    return Override(collector, "postproc", partial(_postproc_and_look, collector.postproc, look))


def before_each_rollout(
    collector: BaseCollector, look: Callable[[], None]
) -> AbstractContextManager[None]:
    """Return a context in which ``look`` is called before each rollout in this process."""
    if not isinstance(collector, BaseCollector) or local_env(collector) is None:
        return nullcontext()
    return Override(
        collector, "pre_collect_hook", partial(_in_turn, collector.pre_collect_hook, look)
    )


def _in_turn(first: Callable[..., None] | None, then: Callable[..., None], *args: object) -> None:
    if first is not None:
        first(*args)
    then(*args)


def _postproc_and_look(
    postproc: Postproc | None, look: Look, rollout: TensorDictBase
) -> TensorDictBase:
    if postproc is not None:
        rollout = postproc(rollout)
    look(rollout)
    return rollout
