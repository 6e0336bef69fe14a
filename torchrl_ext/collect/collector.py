"""A TorchRL collector for Gymnasium's vector environments.

This file has its interface and its saved state. ``vector_rollouts`` has the loop.
"""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeAlias, TypedDict, cast

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from numpy.typing import ArrayLike
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, set_exploration_type

from torchrl_ext.collect.actions import Actions
from torchrl_ext.collect.actor import Actor
from torchrl_ext.collect.arrays import Arrays, Tensors, to_array
from torchrl_ext.collect.backlog import Backlog, BacklogState
from torchrl_ext.collect.buffer import RolloutBuffer
from torchrl_ext.collect.engine import FastCollector
from torchrl_ext.collect.normalizers import Normalizers
from torchrl_ext.collect.options import STOCK_DEFAULTS, optional_bool, with_options
from torchrl_ext.collect.spaces import unsupported
from torchrl_ext.collect.vector_env import ONLY_RESET, EnvStepper, EpisodesProgress
from torchrl_ext.collect.vector_rollouts import columns_of, fill, to_rollout, zero_rollout
from torchrl_ext.common.findings import warn
from torchrl_ext.common.networks import heads
from torchrl_ext.common.numbers import check_format, whole_number
from torchrl_ext.common.saving import Resumable
from torchrl_ext.host.collectors import LocalCollector
from torchrl_ext.host.processes import next_seed

FORMAT_VERSION = 2  # 1 had no normalisers
LONG_BACKLOG = 1024  # steps; identical environments take many thousands of episodes to drift so far

EnvSource: TypeAlias = VectorEnv | EnvBase | Callable[..., VectorEnv | EnvBase]


class _Progress(TypedDict):
    """What ``ResumeHook`` saves, so these keys cannot change."""

    episodes: EpisodesProgress
    lead: BacklogState
    carried: Tensors
    has_advantage: bool


@with_options
class VectorCollector(LocalCollector, Resumable[_Progress]):
    """Collect what the stock collector would from a Gymnasium vector environment, faster.

    A rollout has the batch size ``[envs, time]``, on the CPU, with the keys of a ``GymWrapper``
    with ``RewardSum()``. Episode returns are therefore under ``"episode_reward"``. The last step of
    an episode has its true final observation, and a reset is never stored as a transition.

    Given a TorchRL environment, it returns a stock ``Collector`` that is as fast as
    :class:`FastCollectHook` makes one, and takes any of that collector's arguments. The rest of
    this text is about Gymnasium's vector environments.

    **Spaces.** It takes ``Box``, ``Discrete``, ``MultiDiscrete`` and ``MultiBinary``, and any
    ``Tuple`` or ``Dict`` of them. A ``Tuple`` of like spaces is stacked under one key, and the
    members of any other are under ``("observation", "0")`` and so on. The policy counts its choices
    from 0, and the collector adds the space's ``start``. Observations keep the environment's dtype.

    **The policy** is called once before the first rollout, which changes neither it nor the random
    state. That shows whether it takes and writes discrete values one-hot or as indices. If it has a
    recurrent state or reads ``"is_init"``, the rollout also has the keys of ``InitTracker`` and of
    its primers. A state without a primer starts from zeros, and a random primer does not give the
    stock collector's numbers. It cannot read other keys, such as ``"step_count"``. Random warm-up
    actions obey an observation that the policy names as its mask, that is called ``action_mask``,
    or that the policy is seen to obey on 64 made-up observations.

    **Resets.** The environment must give its ``metadata["autoreset_mode"]``, and in same-step mode
    ``info["final_obs"]``. In next-step mode, which is Gymnasium's default, a reset takes a step.
    The collector resets at once instead in a bare ``SyncVectorEnv`` or ``AsyncVectorEnv``, whatever
    wrappers their single environments have, in the native CartPole, and in ALE from 0.12.1. It
    cannot do so under a vector wrapper, in EnvPool or any other native environment, or with
    ``shared_memory=False``. There some environments get ahead, and ``on_policy`` matters.

    **Between rollouts** you may assign ``policy``, a supported option, ``frames_per_batch`` (which
    then counts one environment's steps, as in TorchRL), or an ``env`` with as many environments.
    New episodes start with a new ``env``, and after an error or a Ctrl-C within a step.

    Args:
        create_env_fn: A ``gymnasium.vector.VectorEnv`` with one reward for each step, a TorchRL
            environment, or a function that makes either. It is closed on shutdown. Leave EnvPool's
            ``batch_size`` unset.
        policy: A TensorDict module that reads observations and writes ``"action"``. It is used as
            it is, on its own device, so it always has the newest weights. None acts at random.
        frames_per_batch: The transitions in a rollout: a multiple of the number of environments.
        env: Another name for ``create_env_fn``.
        one_hot_observations: Whether the policy takes discrete observations one-hot or as
            indices. It is needed only if the policy takes both, and acts differently on them.
        on_policy: What becomes of the extra transitions of environments that get ahead. True drops
            them, so that every rollout comes from the current weights. False gives them in the
            next rollout. None leaves it to the trainer's hooks, and without those is like False
            until an ``"advantage"`` is written to a rollout. :meth:`stats` counts them.
        **options: The stock collector's. It follows ``total_frames``, ``init_random_frames``,
            ``exploration_type``, ``postproc``, ``split_trajs``, ``policy_factory``,
            ``create_env_kwargs`` and the two collect hooks. It takes any device as ``"cpu"`` and
            the rest at their defaults, and refuses other values.

    Examples:
        >>> import gymnasium
        >>> env = gymnasium.make_vec("CartPole-v1", 8, vectorization_mode="sync")
        >>> collector = VectorCollector(env, actor, frames_per_batch=1024, total_frames=102_400)
        >>> _ = collector.set_seed(0)
        >>> collector.next().batch_size
        torch.Size([8, 128])
    """

    _given_env: object

    def __new__(
        cls, create_env_fn: object = None, *args: object, **options: Any
    ) -> "VectorCollector":
        """Make the environment, to see whether it is one for the stock collector."""
        env = options.pop("env", create_env_fn)
        in_workers = options.get("num_collectors") or options.get("backend")
        if callable(env) and not (in_workers or isinstance(env, EnvBase)):
            env = env(**options.pop("create_env_kwargs", None) or {})
        if in_workers or isinstance(env, (EnvBase, list, tuple)):
            return cast(VectorCollector, _stock_collector(env, *args, **options))
        self = super().__new__(cls)
        self._given_env = env
        return self

    def __init__(
        self,
        create_env_fn: EnvSource | None = None,
        policy: TensorDictModuleBase | None = None,
        *,
        frames_per_batch: int,
        env: EnvSource | None = None,
        one_hot_observations: bool | None = None,
        on_policy: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if unknown := sorted(options.keys() - STOCK_DEFAULTS.keys()):
            raise TypeError(f"neither VectorCollector nor Collector takes the arguments {unknown}.")
        source: object = env or create_env_fn
        if callable(source):  # __new__ has called it already
            source, options["create_env_kwargs"] = self._given_env, None
        self.env = _as_vector_env(source)
        if policy is None:
            make_policy = options.pop("policy_factory", None) or self._random_policy
            policy = make_policy()
        for name, value in (STOCK_DEFAULTS | options | {"policy": policy}).items():
            setattr(self, name, value)
        self.on_policy = on_policy
        self.n_env = self.env.num_envs
        if whole_number("frames_per_batch", frames_per_batch) % self.n_env:
            raise ValueError(
                f"frames_per_batch={frames_per_batch} does not split among {self.n_env} "
                "environments. Make it a multiple of that."
            )
        self.frames_per_batch = frames_per_batch // self.n_env

        self._one_hot = optional_bool("one_hot_observations", one_hot_observations)
        self._normalizers = Normalizers(self.env)
        self._stepper = EnvStepper(self.env)
        self._actor = self._new_actor()
        self._backlog = Backlog(self.n_env)
        self._backlog_layout: object = None
        self._previous_rollout: Container[str] = ()
        self._dropped = 0
        if any(map(torch.nn.parameter.is_lazy, self.policy.parameters())):
            self._zero_rollout()  # an optimizer needs the shapes of the lazy layers

    @property
    def requested_frames_per_batch(self) -> int:
        """The transitions in a rollout, from all environments together."""
        return self.frames_per_batch * self.n_env

    def iterator(self) -> Iterator[TensorDictBase]:
        """Yield rollouts until there have been ``total_frames`` transitions."""
        while self._frames < self.total_frames:
            rollout = self.deliver(self.rollout())
            self._previous_rollout = rollout
            yield rollout

    def next(self) -> TensorDictBase | None:
        """The next rollout, or None after the last. It works after an interrupted call too."""
        return next(self.iterator(), None)

    def rollout(self) -> TensorDictBase:
        """Collect one rollout, without counting it as delivered or calling ``postproc``."""
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        self._follow_assignments()
        exploration = self.exploration_type or STOCK_DEFAULTS["exploration_type"]
        with torch.no_grad(), set_exploration_type(exploration):
            if not self._stepper.has_started:
                self.reset()
            if not self._actor.has_started:
                self._actor.start(self._stepper.observation)
            if self._stepper.spends_steps_on_resets:
                columns = self._collect_through_backlog()
            else:
                columns = self._collect(self.frames_per_batch)
        self._normalizers.fetch()
        return to_rollout(columns, self._actor)

    def reset(self, index: ArrayLike | None = None, **kwargs: Any) -> None:
        """Start new episodes in all environments, or in those at ``index``.

        ``kwargs`` go to the vector environment's ``reset``, if all are reset.
        """
        self._follow_assignments()
        if index is None or not self._stepper.has_started:
            chosen = np.ones(self.n_env, bool)
            self._stepper.reset(**kwargs)
            self._drop_backlog()
        else:
            chosen = np.zeros(self.n_env, bool)
            chosen[np.asarray(index)] = True
            self._stepper.cut_short(chosen)
        self._actor.recurrent_state.restart(chosen)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed torch, and environment ``i`` with ``seed + i``. New episodes start.

        EnvPool takes its seed only when it is built.
        """
        seed = whole_number("seed", seed, 0)
        torch.manual_seed(seed)
        self.env.reset(seed=seed)
        self._stepper.has_started = False
        return seed if static_seed else next_seed(seed)

    def stats(
        self, workers: Literal["aggregate", "per_worker", "both"] = "aggregate"
    ) -> dict[str, int | float | bool]:
        """The stock collector's counts, with ``waiting_frames`` and ``dropped_frames``.

        Those are the transitions that have been made and not delivered: the ones that a later
        rollout will hold, and the ones that none will. Waiting ones are dropped by ``reset`` and
        ``set_seed``, and when you assign another ``env``, or a policy that writes other keys.
        """
        waiting = int(self._backlog.counts.sum())
        return super().stats(workers) | {"waiting_frames": waiting, "dropped_frames": self._dropped}

    def fake_tensordict(self) -> TensorDictBase:
        """A rollout of zeros, made without touching the environment."""
        return self.postprocess(self._zero_rollout())

    def getattr_env(self, attr: str) -> object:
        """An attribute of the environment, or the spec for which ``SACTrainer`` asks it."""
        if attr == "full_action_spec_unbatched":
            return self._actor.actions.spec()
        return getattr(self.env, attr)

    def state_dict(self) -> OrderedDict[str, Any]:
        """The counts, the policy's state, and the statistics of Gymnasium's normalising wrappers.

        ``ResumeHook`` saves the running episodes too.
        """
        self._follow_assignments()
        return OrderedDict(
            format_version=FORMAT_VERSION,
            frames=self._frames,
            next_traj_id=self._stepper.next_id,
            policy_state_dict=self.policy.state_dict(),
            normalizers=self._normalizers.state(),
        )

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: bool) -> None:
        """Go on from the saved counts, with new episodes. ``kwargs`` go to the policy's own.

        It refuses a state whose normalisers are not the environment's. One of format 1 has no
        statistics, and loads with a warning if the environment has normalisers.
        """
        check_format(state_dict, "VectorCollector", FORMAT_VERSION)
        frames = whole_number("the saved frames", state_dict.get("frames"), 0)
        next_id = whole_number("the saved next_traj_id", state_dict.get("next_traj_id"), 0)
        self._follow_assignments()
        normalizers = state_dict.get("normalizers")
        self._normalizers.check(normalizers)

        self.policy.load_state_dict(state_dict["policy_state_dict"], **kwargs)
        self.update_policy_weights_()
        self._normalizers.load(normalizers or {})
        self.resume_counts(frames)
        self._stepper.next_id = next_id
        self._stepper.has_started = False
        self._backlog = Backlog(self.n_env)
        self._dropped = 0

    def progress(self) -> _Progress:
        """Where the running episodes stand, for ``ResumeHook``."""
        state = self._actor.recurrent_state.values
        return {
            "episodes": self._stepper.progress(),
            "lead": self._backlog.state(),
            "carried": {key: torch.from_numpy(array) for key, array in state.items()},
            "has_advantage": "advantage" in self._previous_rollout or bool(self.on_policy),
        }

    def go_on(self, progress: _Progress) -> None:
        """Take up the episodes that :meth:`progress` describes."""
        self._stepper.go_on(progress["episodes"])
        with torch.no_grad():
            self._actor.start(self._stepper.observation)
        state = {key: to_array(tensor) for key, tensor in progress["carried"].items()}
        self._actor.recurrent_state.values = state
        self._backlog.load(progress["lead"])
        self._backlog_layout = self._actor.layout
        self._previous_rollout = {"advantage"} if progress["has_advantage"] else ()

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        """Close the environment."""
        self.closed = True
        ignored = [] if raise_on_error else [Exception]
        if close_env:
            with suppress(*ignored):
                self.env.close()

    def _fallback_reasons(self) -> dict[str, str | None]:
        return {"the policy": self._actor.traced_policy.fallback_reason()}

    def _random_policy(self) -> TensorDictModuleBase:
        actions = Actions(self.env.single_action_space, self.env.num_envs)
        samplers = [
            TensorDictModule(action.spec.rand, [], [key]) for key, action in actions.items()
        ]
        return TensorDictSequential(*samplers)

    def _new_actor(self) -> Actor:
        if not isinstance(self.policy, TensorDictModuleBase):
            kind = type(self.policy).__name__
            raise unsupported(f"a policy that is no TensorDict module, got {kind}")
        return Actor(self.policy, self.env, self._one_hot)

    def _zero_rollout(self) -> TensorDictBase:
        return zero_rollout(self._new_actor(), self.n_env, self.frames_per_batch)

    def _follow_assignments(self) -> None:
        """Take up an ``env`` or a ``policy`` that has been assigned since the last call."""
        if self.env is not self._stepper.env:
            env = _as_vector_env(self.env)
            if env.num_envs != self.n_env:
                raise ValueError(
                    f"the collector runs {self.n_env} environments, and its new env has "
                    f"{env.num_envs}. Build a new collector for it."
                )
            self._actor, self._normalizers = self._new_actor(), Normalizers(env)
            self._stepper = EnvStepper(env, self._stepper.next_id)
        if self.policy is not self._actor.policy:
            old_actor, self._actor = self._actor, self._new_actor()
            if old_actor.recurrent_state.is_needed or self._actor.recurrent_state.is_needed:
                self._stepper.has_started = False  # one policy's state means nothing to another

    def _collect(self, length: int) -> Arrays:
        """Make so many steps in every environment, and return them as ``[envs, length]``."""
        buffer = RolloutBuffer([self.n_env], length)
        at_random = self._frames < self.init_random_frames
        try:
            fill(buffer, self._actor, self._stepper, at_random=at_random)
        except BaseException:  # Ctrl-C too
            self._stepper.abandon()
            self._dropped += self._transitions_in(buffer)
            raise
        finally:
            self.count_steps(self._transitions_in(buffer))
        return columns_of(buffer)

    def _transitions_in(self, buffer: RolloutBuffer) -> int:
        only_reset = buffer.columns.get(ONLY_RESET)
        resets = 0 if only_reset is None else int(only_reset.sum())
        return buffer.length * self.n_env - resets

    def _collect_through_backlog(self) -> Arrays:
        """Step until every environment has a rollout's worth of transitions, and return those."""
        self._review_backlog()
        while (missing := self.frames_per_batch - self._backlog.counts.min()) > 0:
            columns = self._collect(int(missing))
            only_reset = columns.pop(ONLY_RESET)
            self._backlog.add(columns, ~only_reset)
        return self._backlog.take(self.frames_per_batch)

    def _drop_backlog(self) -> None:
        self._dropped += int(self._backlog.counts.sum())
        self._backlog = Backlog(self.n_env)

    def _review_backlog(self) -> None:
        """Drop the transitions left from the last rollout if they are of no use to this one."""
        if self.on_policy is None and "advantage" in self._previous_rollout:
            self.on_policy = True
        longest = self._backlog.counts.max()
        old_layout, self._backlog_layout = self._backlog_layout, self._actor.layout
        if self.on_policy or old_layout != self._actor.layout:
            self._stepper.renumber(self._backlog.counts > 0)
            self._drop_backlog()
        elif longest > LONG_BACKLOG:
            warn(
                f"some environments are over {LONG_BACKLOG} steps ahead, since they reset less "
                "often than others. VectorCollector keeps their transitions, which takes ever more "
                "memory. Use a SyncVectorEnv or an AsyncVectorEnv with no wrapper around it."
            )
        elif longest and self.on_policy is None and _stores_log_probs(self.policy):
            warn(
                "this environment spends a step on each reset, so some transitions come a rollout "
                "late, with the log-probabilities of the weights that made them. If the algorithm "
                "is on-policy, give VectorCollector on_policy=True. Otherwise say on_policy=False."
            )


def _stores_log_probs(policy: torch.nn.Module) -> bool:
    return any(head.return_log_prob for head in heads(policy))


def _stock_collector(*args: object, **options: object) -> object:
    """Return TorchRL's collector for these arguments, sped up if it runs in this process."""
    options.pop("on_policy", None)  # none of a TorchRL environment's parts gets ahead
    if options.pop("one_hot_observations", None) is not None:
        raise ValueError(
            "a TorchRL environment has encoded its observations already. Leave out "
            "one_hot_observations, and choose with its categorical_action_encoding."
        )
    collector = Collector(*args, **options)
    if type(collector) is not Collector:
        return collector
    return FastCollector.of(collector, VectorCollector.__name__)


def _as_vector_env(env: object) -> VectorEnv:
    if not isinstance(env, VectorEnv):
        raise TypeError(
            "env must be a gymnasium.vector.VectorEnv, or from the start a TorchRL environment, "
            f"got {type(env).__name__}. Build one with gymnasium.make_vec(name, num_envs)."
        )
    return env
