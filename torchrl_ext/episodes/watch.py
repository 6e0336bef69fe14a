"""Follow the episodes of a collector, wherever it runs its environments. No trainer is needed.

Each kind of collector has its own way in. One with workers is asked to start a recording in each.
An ``AsyncBatchedCollector`` builds its environments later, so its factories are wrapped. Any other
has its environment in this process.
"""

import operator
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from gymnasium.vector import VectorEnv
from torchrl.collectors import AsyncBatchedCollector, BaseCollector, Collector, MultiCollector
from torchrl.envs import EnvBase

from torchrl_ext.common.findings import Refusal, warn
from torchrl_ext.episodes.mailbox import Episode, Mailbox, Outbox
from torchrl_ext.episodes.recording import Coverage, Recording, combined
from torchrl_ext.host.workers import (
    RayCalls,
    call_in_workers,
    env_factories,
    has_started,
    is_on_ray,
)

# A Ray worker may be on another machine, so it has a mailbox of its own for each watch, by name.
_ON_THIS_RAY_WORKER: dict[str, Mailbox] = {}

_ORDER = operator.attrgetter("end", "length")


class Watch:
    """Records every episode that ``collector`` plays from now until ``close``.

    Build it while the collector is idle. ``resumed`` says that the collector's counts come from a
    checkpoint, and so are no sign that its episodes are under way.

    Attributes:
        num_envs: The environments that are recorded, in all processes together.
    """

    def __init__(self, collector: BaseCollector, resumed: bool = False) -> None:
        check_reachable(collector)
        has_frames = isinstance(collector, BaseCollector) and collector.stats().get("frames", 0) > 0
        midway = has_started(collector) or (has_frames and not resumed)
        self.collector = collector
        self._mailbox = Mailbox()
        self._name = uuid.uuid4().hex
        self._undo = ExitStack()
        self._undo.callback(self._mailbox.close)
        self._ray: RayCalls[list[Episode]] | None = None
        if is_on_ray(collector):
            calls = RayCalls[Coverage](collector)
            calls.send(partial(_record_on_ray, self._name, midway))
            coverage = combined(calls.answers(wait=True))
            self._ray = RayCalls(collector)
        else:
            coverage = _record(self._mailbox, midway, self._undo, collector)
        self.num_envs = coverage.num_envs
        for caveat in dict.fromkeys(coverage.caveats):
            warn(caveat)

    def take(self, wait: bool = True) -> list[Episode]:
        """Return the episodes that have ended since the last call, the earliest first.

        Without ``wait``, those of a Ray worker that is collecting come with a later call.
        """
        episodes = self._mailbox.take()
        if self._ray is not None:
            if wait or not self._ray.pending:
                self._ray.send(partial(_take_on_ray, self._name))
            for answer in self._ray.answers(wait):
                episodes += answer
        return sorted(episodes, key=_ORDER)

    def close(self) -> None:
        """Leave the environments of this process as they were. Workers may be busy, or dead."""
        self._undo.close()


def check_reachable(collector: BaseCollector) -> None:
    """Refuse a collector that gives no way to its environments."""
    # A Collector has let go of its environment once it is shut down, as when explain comes late.
    reachable = (Collector, MultiCollector, AsyncBatchedCollector)
    if isinstance(collector, reachable) or is_on_ray(collector):
        return
    if not isinstance(getattr(collector, "env", None), (EnvBase, VectorEnv)):
        raise Refusal(
            f"EpisodeStatsHook cannot reach the environments of a {type(collector).__name__}",
            so="it could not tell their own rewards from changed ones",
            fix="Use a Collector, a MultiCollector or a RayCollector. Or remove the hook, make "
            "RewardSum() the first transform, and log its 'episode_reward'.",
        )


def _record(
    box: Mailbox | Outbox, midway: bool, undo: ExitStack, collector: BaseCollector
) -> Coverage:
    """Start recording. ``undo`` gets what ends that, which is not done in a worker."""
    if isinstance(collector, MultiCollector):
        record = partial(_record, box.for_workers(), midway, ExitStack())
        return combined(call_in_workers(collector, record))
    if isinstance(collector, AsyncBatchedCollector) and not midway:
        factories = env_factories(collector)
        factories[:] = [partial(_build_recorded, box.for_workers(), build) for build in factories]
        return Coverage(len(factories), [])
    follower = _Follower(collector, box, midway)
    undo.callback(follower.close)
    return follower.recording.coverage


class _Follower:
    """Keeps recording the environment of a collector in this process, also if it gets another.

    It is the collector's ``pre_collect_hook``, and calls the user's first.
    """

    def __init__(self, collector: BaseCollector, box: Mailbox | Outbox, midway: bool) -> None:
        self._collector, self._box = collector, box
        self._record(midway)
        self._users_hook = getattr(collector, "pre_collect_hook", None)
        collector.pre_collect_hook = self

    def __call__(self) -> None:
        if self._users_hook is not None:
            self._users_hook()
        if self._collector.env is not self._env:
            self.recording.interceptors.close()
            self._record(midway=True)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the collector has the user's hook alone."""
        return operator.getitem, ([self._users_hook], 0)

    def close(self) -> None:
        self.recording.interceptors.close()
        if self._collector.pre_collect_hook is self:
            self._collector.pre_collect_hook = self._users_hook

    def _record(self, midway: bool) -> None:
        self._env = self._collector.env
        self.recording = Recording(self._env, self._box, midway)
        self.recording.abandon_on_restarts()
        if isinstance(self._env, EnvBase) and isinstance(self._box, Mailbox):
            self.recording.interceptors.add(
                self._env, "rollout", partial(self._evaluate, self._box)
            )

    def _evaluate(
        self, mailbox: Mailbox, rollout: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """Leave out what ``env.rollout`` plays, as when a user evaluates on this environment."""
        collected = mailbox.take()
        try:
            return rollout(*args, **kwargs)
        finally:
            self.recording.abandon()
            mailbox.take()
            for episode in collected:
                mailbox.put(episode)


def _build_recorded(outbox: Outbox, build: Callable[..., EnvBase], **kwargs: object) -> EnvBase:
    env = build(**kwargs)
    Recording(env, outbox, midway=False).abandon_on_restarts()
    return env


def _record_on_ray(name: str, midway: bool, collector: BaseCollector) -> Coverage:
    _ON_THIS_RAY_WORKER[name] = Mailbox()
    return _record(_ON_THIS_RAY_WORKER[name], midway, ExitStack(), collector)


def _take_on_ray(name: str, collector: BaseCollector) -> list[Episode]:
    return _ON_THIS_RAY_WORKER[name].take()
