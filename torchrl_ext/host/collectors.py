"""What TorchRL's ``Collector`` does around each step of a rollout, for ``collect/`` to call.

The *carrier* is the TensorDict that the collector's next step starts from.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypedDict, TypeVar, cast

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl._utils import mark_weight_update
from torchrl.collectors import BaseCollector, Collector

from torchrl_ext.common.origins import overridden
from torchrl_ext.common.saving import Resumable, Rows, rows_from, rows_state
from torchrl_ext.host.fingerprints import fallback_reason
from torchrl_ext.host.tensordicts import copy_into

Kind = TypeVar("Kind")


class LocalCollector(BaseCollector):
    """The counts and methods of a ``Collector`` that do not depend on its kind of environment."""

    policy: nn.Module
    postproc: Callable[[TensorDictBase], TensorDictBase] | None
    split_trajs: bool | None
    init_random_frames: int
    replay_buffer = policy_version_tracker = None
    _exclude_private_keys = True

    get_model = Collector.get_model
    get_policy_version = Collector.get_policy_version
    getattr_rb = Collector.getattr_rb
    increment_version = Collector.increment_version
    is_running = Collector.is_running
    policy_version = Collector.policy_version
    start = Collector.start  # which says that it needs a replay buffer
    _update_local_model = Collector._update_local_model

    def __init__(self) -> None:
        super().__init__()
        self._frames, self._iter, self.closed = 0, -1, False

    def count_steps(self, transitions: int) -> None:
        """Add to the transitions that the environments have made, delivered or not."""
        self._record_stepped_frames(transitions)

    def resume_counts(self, frames: int) -> None:
        """Set all the counts to those of a run that has delivered so many transitions."""
        self._frames, self._iter = frames, frames // self.requested_frames_per_batch - 1
        self._load_progress_state_dict({"stepped_frames": frames})

    def deliver(self, rollout: TensorDictBase) -> TensorDictBase:
        """Count a rollout, and pass it through ``postproc`` and the ``post_collect_hook``."""
        self._frames += rollout.numel()
        self._iter += 1
        rollout = self.postprocess(rollout)
        if self.post_collect_hook is not None:
            self.post_collect_hook(rollout)
        return rollout

    def postprocess(self, rollout: TensorDictBase) -> TensorDictBase:
        """Apply ``split_trajs`` and ``postproc``."""
        is_needed = self.split_trajs or self.postproc is not None
        return Collector._postproc(self, rollout) if is_needed else rollout

    def getattr_policy(self, attr: str) -> object:
        return getattr(self.policy, attr)

    @property
    def _policy_w_state_dict(self) -> nn.Module:
        return self.policy

    def _maybe_fallback_update(
        self, policy_or_weights: object = None, *, model_id: str | None = None
    ) -> None:
        """What ``update_policy_weights_`` comes to. The policy's own weights need no copy."""
        weights = policy_or_weights
        if isinstance(weights, nn.Module) and not isinstance(weights, TensorDictBase):
            weights = TensorDict.from_module(weights)
        if weights is not None:
            Collector._maybe_fallback_update(self, weights, model_id=model_id)
        mark_weight_update(self.policy)  # a transformer's cache is of the old weights


class _Progress(TypedDict):
    carrier: Rows
    ids: dict[str, Tensor]


class CollectorProgress(Resumable[_Progress]):
    """What a stock collector's next step starts from, recurrent states and noise included."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    def progress(self) -> _Progress:
        collector = self._collector
        return {"carrier": rows_state(collector._carrier), "ids": collector._traj_pool.state_dict()}

    def go_on(self, progress: _Progress) -> None:
        self._collector._carrier = rows_from(progress["carrier"])
        self._collector._traj_pool.load_state_dict(progress["ids"])  # its own load has drawn some


def view_of(collector: Collector, cls: type[Kind]) -> Kind:
    """An instance of a subclass that has the very same attributes, now and later."""
    proxy = object.__new__(cls)
    proxy.__dict__ = collector.__dict__
    return proxy


def why_stock_rollout(collector: Collector) -> str | None:
    """Say why a rollout is more than the functions below, one after the other, or return None."""
    place = collector.env.device or collector.policy_device or collector.storing_device
    if place is not None and place.type != "cpu":
        return "its environment's steps are not on the CPU. If they can be, set env_device='cpu'"
    if collector.is_running():
        return "it collects in the background"
    if collector.interruptor is not None:
        return "it has an interruptor"
    if collector.replay_buffer is not None and not collector.extend_buffer:
        return "it has extend_buffer=False"
    if collector.compiled_policy or collector.cudagraphed_policy:
        return "it compiles its policy"
    if name := overridden(collector, "iterator"):
        return f"{name} is overridden"
    return fallback_reason(collector, "rollout")


@contextmanager
def without_pre_collect_hook(collector: Collector) -> Iterator[None]:
    """For a stock rollout whose hook has been called already."""
    hook, collector.pre_collect_hook = collector.pre_collect_hook, None
    try:
        yield
    finally:
        collector.pre_collect_hook = hook


def begin_rollout(collector: Collector) -> None:
    """Start new episodes, if the collector does so in every rollout."""
    if collector.reset_at_each_iter:
        collector._carrier.update(collector.env.reset())
        collector._start_new_trajectories()


def carrier_of(collector: Collector) -> TensorDictBase:
    """What the next step starts from."""
    return _on_the_cpu(collector, collector._carrier)


def _on_the_cpu(collector: Collector, data: TensorDictBase) -> TensorDictBase:
    """A policy on a GPU leaves its outputs there, where no array can show them."""
    place = collector.policy_device
    if place is None or place.type == "cpu":
        return data
    return cast(TensorDictBase, data.apply(Tensor.cpu, device=collector.env.device))


def leave_off(collector: Collector, carrier: TensorDictBase, steps: int) -> None:
    """Hand the collector its carrier back, after so many steps of each environment."""
    collector._carrier = carrier
    collector._record_stepped_frames(steps * collector.n_env)


def acts_randomly(collector: Collector) -> bool:
    """Whether the next rollout is one of the warm-up."""
    return collector._should_use_random_frames()


def acting_policy(collector: Collector) -> tuple[object, AbstractContextManager[object], object]:
    """The policy as it is called, the lock on its weights, and the keys taken from it."""
    keys = tuple(collector._policy_output_keys)
    return collector._wrapped_policy, collector._weight_update_lock, keys


def act(collector: Collector, carrier: TensorDictBase) -> TensorDictBase:
    """Call the policy on its own device, and return ``carrier`` with the policy's outputs."""
    moves = collector._cast_to_policy_device and collector.policy_device is not None
    output = collector._wrapped_policy(carrier.to(collector.policy_device) if moves else carrier)
    if output is not carrier:
        output = output.select(*collector._policy_output_keys, strict=False) if moves else output
        carrier.update(_on_the_cpu(collector, output), keys_to_update=collector._policy_output_keys)
    return carrier


def renumber(collector: Collector, step: TensorDictBase, carrier: TensorDictBase) -> TensorDictBase:
    """Give the carrier the step's trajectory ids, and new ones where an episode has ended."""
    if collector.track_traj_ids:
        collector._carrier = carrier.set("collector", step.get("collector").copy())
        collector._update_traj_ids(step)
    return carrier


def as_rollout(
    collector: Collector, steps: TensorDictBase | Sequence[TensorDictBase]
) -> TensorDictBase:
    """Take the steps, which may be stacked already, and give what ``rollout()`` would."""
    buffer = collector._final_rollout if collector._use_buffers else None
    unwanted = collector._compact_next_keys or ()
    if isinstance(steps, TensorDictBase):
        result = steps.exclude(*unwanted) if unwanted else steps
        result = result if buffer is None else copy_into(buffer, result)
    else:
        kept = [step.exclude(*unwanted) for step in steps]
        if buffer is None:
            result = TensorDict.maybe_dense_stack(kept, dim=-1)
        else:
            result = TensorDict.stack(kept, -1, out=buffer)
    if buffer is None:  # which would have its device and names already
        if collector.storing_device is not None:
            result = result.to(collector.storing_device)
        if collector.replay_buffer is None:
            result.refine_names(..., "time")
    return collector._maybe_set_truncated(result)
