"""Give every simulator inside an environment a recorder, in whatever process it runs.

A ``Recording`` goes down through the wrappers, and branches at each batch of environments. In a
worker process it starts another ``Recording``, which stays there as long as the worker lives.
"""

import math
import uuid
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple, cast

from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from tensordict import TensorDictBase
from torchrl.envs import (
    AsyncEnvPool,
    EnvBase,
    FrameSkipTransform,
    ParallelEnv,
    SerialEnv,
    ThreadingAsyncEnvPool,
    TransformedEnv,
)

from torchrl_ext.common.findings import Refusal
from torchrl_ext.common.interceptors import Interceptors
from torchrl_ext.common.origins import derives_from
from torchrl_ext.episodes.mailbox import Mailbox, Outbox
from torchrl_ext.episodes.recorders import (
    GymRecorder,
    RecorderSettings,
    TorchRLRecorder,
    VectorRecorder,
)
from torchrl_ext.host.environments import AnyEnv, inside, wrappers
from torchrl_ext.host.steps import members
from torchrl_ext.host.workers import call_in_workers

_IN_THIS_WORKER: dict[str, "Recording"] = {}  # by the name that its parent process knows it by


class Coverage(NamedTuple):
    """What is being recorded."""

    num_envs: int
    caveats: list[str]
    """Warnings, for simulators that keep the task's own return to themselves."""


def combined(parts: Iterable[Coverage]) -> Coverage:
    """Add up what is being recorded in several environments."""
    num_envs, caveats = 0, []
    for part in parts:
        num_envs += part.num_envs
        caveats += part.caveats
    return Coverage(num_envs, caveats)


class Recording:
    """The recorders of one environment, which put its finished episodes in ``box``.

    Args:
        env: An environment of TorchRL or Gymnasium, single or batched.
        box: Where the episodes go.
        midway: Whether the episodes under way have made steps already, and so do not count.
        repeats: The steps of ``env`` that wrappers outside it make for one transition.

    Attributes:
        interceptors: Those of this process. Closing them ends the recording here.
        coverage: What is being recorded, here and in workers.
    """

    def __init__(self, env: AnyEnv, box: Mailbox | Outbox, midway: bool, repeats: int = 1) -> None:
        self._env, self._box, self._midway = env, box, midway
        self._abandons: list[Callable[[], object]] = []
        self.interceptors = Interceptors()
        self.coverage = self._record(env, repeats)

    def abandon(self) -> None:
        """Leave out the episodes that are under way."""
        for abandon in self._abandons:
            abandon()

    def abandon_on_restarts(self) -> None:
        """Call this for the environment that a collector holds, whose resets tell their cause."""
        if isinstance(self._env, EnvBase):
            self.interceptors.add(self._env, "reset", self._reset_torchrl)
            self.interceptors.add(self._env, "set_seed", self._restart)  # it resets a GymWrapper
        else:
            self.interceptors.add(self._env, "reset", self._reset_vector)

    def _restart(self, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        self.abandon()
        return method(*args, **kwargs)

    def _reset_torchrl(
        self,
        reset: Callable[..., object],
        tensordict: TensorDictBase | None = None,
        **kwargs: object,
    ) -> object:
        """A reset that follows the end of an episode is given the done flags."""
        keys = cast(EnvBase, self._env).done_keys
        if tensordict is None or not tensordict.select(*keys, strict=False).any():
            self.abandon()
        return reset(tensordict, **kwargs)

    def _reset_vector(
        self, reset: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """A reset that follows the end of an episode has a mask."""
        if "reset_mask" not in cast(Mapping[str, object], kwargs.get("options") or {}):
            self.abandon()
        return reset(*args, **kwargs)

    def _record(self, env: AnyEnv, repeats: int) -> Coverage:
        layers = wrappers(env)
        *outer, core = layers
        repeats *= math.prod(map(_frame_skip, outer))
        if isinstance(core, (SerialEnv, ParallelEnv)) and core.is_closed:
            core.start()
        if isinstance(core, (SerialEnv, SyncVectorEnv, ThreadingAsyncEnvPool)):
            return combined([self._record(part, repeats) for part in inside(core)])
        if isinstance(core, (ParallelEnv, AsyncVectorEnv)):
            name, outbox = uuid.uuid4().hex, self._box.for_workers()
            self._abandons.append(partial(call_in_workers, core, partial(_abandon_here, name)))
            record = partial(_record_here, name, outbox, self._midway, repeats)
            return combined(call_in_workers(core, record))
        recorder = _recorder(
            layers, RecorderSettings(self._box.put, repeats, self._midway), self.interceptors
        )
        self._abandons.append(recorder.abandon)
        return Coverage(recorder.num_envs, _caveats(core))


def _record_here(name: str, outbox: Outbox, midway: bool, repeats: int, env: AnyEnv) -> Coverage:
    _IN_THIS_WORKER[name] = Recording(env, outbox, midway, repeats)
    return _IN_THIS_WORKER[name].coverage


def _abandon_here(name: str, env: AnyEnv) -> None:
    _IN_THIS_WORKER[name].abandon()


def _frame_skip(wrapper: AnyEnv) -> int:
    """The steps that a TorchRL wrapper makes of its inner environment for one of its own."""
    if not isinstance(wrapper, TransformedEnv):
        return int(vars(wrapper).get("wrapper_frame_skip", 1))
    transforms = members(wrapper.transform)
    return math.prod(skip.frame_skip for skip in transforms if isinstance(skip, FrameSkipTransform))


def _recorder(
    layers: list[AnyEnv], settings: RecorderSettings, interceptors: Interceptors
) -> GymRecorder | VectorRecorder | TorchRLRecorder:
    simulator = layers[-1]
    if isinstance(simulator, AsyncEnvPool):
        raise Refusal(
            "EpisodeStatsHook cannot reach the worker processes of a running AsyncEnvPool",
            fix="Use a ParallelEnv or the threading backend. Of an AsyncBatchedCollector, read "
            "neither env nor a rollout before train(), since that starts its pool.",
        )
    if isinstance(simulator, VectorEnv):
        return VectorRecorder(simulator, settings, interceptors)
    if isinstance(simulator, Env):
        outermost = next(layer for layer in layers if isinstance(layer, Env))
        return GymRecorder(outermost, settings, interceptors)
    return TorchRLRecorder(layers[0], simulator, settings, interceptors)


def _caveats(simulator: AnyEnv) -> list[str]:
    """ALE's vector environment gives no score beside its rewards, and hides its settings."""
    if not (isinstance(simulator, VectorEnv) and derives_from(simulator, "ale_py")):
        return []
    arguments = simulator.spec.kwargs if simulator.spec else {}
    caveats = []
    if arguments.get("reward_clipping", True):
        caveats.append(
            "EpisodeStatsHook logs sums of clipped rewards, and not the game's score, because "
            "ALE's vector environment clips inside by default. For the score, build it with "
            "gymnasium.make_vec(..., reward_clipping=False), and clip outside it with "
            "gymnasium.wrappers.vector.ClipReward(env, -1, 1)."
        )
    if arguments.get("episodic_life"):
        caveats.append(
            "EpisodeStatsHook logs the return of each life, and not the game's score, because "
            "ALE's vector environment has episodic_life=True."
        )
    return caveats
