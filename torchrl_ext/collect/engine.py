"""Make the rollouts of a stock collector, with its policy and its transforms traced.

This follows ``Collector.rollout`` step by step. ``layers`` steps the environment, and ``host`` has
the pieces of TorchRL's own loop that are called here.
"""

import operator
from collections.abc import Callable
from functools import partial

import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs import set_exploration_type

from torchrl_ext.collect.arrays import Arrays, any_set, fits_an_array, flatten, to_tensordict
from torchrl_ext.collect.buffer import RolloutBuffer
from torchrl_ext.collect.layers import StockLayer, for_env, layer_for
from torchrl_ext.collect.traced_function import StepMonitor, TracedFunction
from torchrl_ext.common.findings import warn
from torchrl_ext.host import collectors, steps
from torchrl_ext.loop.facts import CollectorProxy


class FastCollector(CollectorProxy, Collector):
    """A collector with the very attributes of ``original``, whose rollouts an engine makes.

    The two share one ``__dict__``, so that there is one state, and the user can go on using either.
    """

    __slots__ = ("engine", "original")
    engine: "Engine"

    @classmethod
    def of(cls, original: Collector, name: str) -> "FastCollector":
        """Return the proxy of ``original``. Its warnings start with ``name``."""
        proxy = collectors.view_of(original, cls)
        proxy.original = original
        proxy.engine = Engine(original, name)
        return proxy

    def rollout(self) -> TensorDictBase:
        return self.engine.rollout(super().rollout)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """A saved or copied one is the original, since tapes cannot be."""
        return operator.getitem, ([self.original], 0)

    def __del__(self) -> None:
        """The original shuts itself down."""


class Engine:
    """Keeps nothing from one rollout to the next but traces: all state stays the collector's.

    As in TorchRL, the *carrier* is what a step starts from: the observation, and any state.
    """

    def __init__(self, collector: Collector, name: str) -> None:
        self._collector = collector
        self._monitor = StepMonitor(name)
        self._policy_identity: object = None
        self._env_identity: list[object] = []
        self._reasons_given: set[str] = set()
        self._fallback_reason: str | None = "it was shut down before its first rollout"

    def fallback_reasons(self) -> dict[str, str | None]:
        """For each part of the collection, say why it runs as TorchRL's own code, or give None."""
        # A collector that is shut down has deleted its environment, so the last rollout counts.
        if not self._collector.closed:
            self._prepare()
        if self._fallback_reason:
            return {"the collector": self._fallback_reason}
        reasons = {"the policy": self._policy.fallback_reason()}
        if not self._steps_by_layers:
            reasons["the environment"] = f"{type(self._env).__name__} steps in a way of its own"
            return reasons
        for part, reason in self._layer.fallback_reasons():
            reasons[part] = reasons.get(part) or reason
        return reasons

    @torch.no_grad()
    def rollout(self, stock_rollout: Callable[[], TensorDictBase]) -> TensorDictBase:
        """Make a rollout, or have ``stock_rollout`` make it if this one has to be TorchRL's own."""
        collector = self._collector
        self._prepare()
        if reason := self._fallback_reason:
            if reason not in self._reasons_given:
                self._reasons_given.add(reason)
                warn(f"{self._monitor.name}: the collector runs eagerly, because {reason}.")
            return stock_rollout()
        if collector.pre_collect_hook is not None:
            collector.pre_collect_hook()
            self._prepare()  # the hook may have changed any setting
            if self._fallback_reason:
                with collectors.without_pre_collect_hook(collector):
                    return stock_rollout()
        collectors.begin_rollout(collector)
        with set_exploration_type(collector.exploration_type):
            return collectors.as_rollout(collector, self._collect())

    def _collect(self) -> TensorDictBase | list[TensorDictBase]:
        """Make a rollout's steps. Return them stacked, or as a list if they are not all alike."""
        collector, monitor = self._collector, self._monitor
        first = collectors.carrier_of(collector)
        as_tensordict = partial(to_tensordict, batch_size=first.batch_size, device=first.device)
        carrier = monitor.to_arrays(first)
        made: list[Arrays] = []
        at_random = collectors.acts_randomly(collector)
        try:
            for _ in range(collector.frames_per_batch):
                if at_random:
                    carrier = monitor.to_arrays(collector.env.rand_action(as_tensordict(carrier)))
                else:
                    with self._weights_lock:
                        [carrier] = self._policy(carrier)
                step, carrier = self._step(carrier)
                made.append(step)
        finally:
            collectors.leave_off(collector, as_tensordict(carrier).clone(), len(made))

        # Steps are written only now. As in TorchRL, each shares its next observation with the step
        # after it, where a policy may change that in place.
        buffer = RolloutBuffer(first.batch_size, len(made))
        for step in made:
            if not (monitor.only_tensors and buffer.fits(step)):
                return list(map(as_tensordict, made))
            buffer.append(step)
        return to_tensordict(buffer.columns, (*first.batch_size, len(made)))

    def _step(self, carrier: Arrays) -> tuple[Arrays, Arrays]:
        """Do ``env.step_and_maybe_reset``: return the whole step, and the next carrier."""
        env, monitor = self._env, self._monitor
        if self._steps_by_layers and not steps.is_partial(carrier):
            step, carrier = self._finish_step(carrier, self._layer.step(carrier))
            if not any(any_set(carrier[key]) for key in carrier.keys() & self._done_keys):
                return step, carrier
            whole_step = for_env(env, step)
            following = env.maybe_reset(for_env(env, carrier))
        else:
            whole_step, following = env.step_and_maybe_reset(for_env(env, carrier))
            step = monitor.to_arrays(whole_step)
        following = collectors.renumber(self._collector, whole_step, following)
        return step, monitor.to_arrays(following)

    def _prepare(self) -> None:
        """Decide whose the next rollout is, and trace anew any part that has been replaced."""
        collector = self._collector
        self._fallback_reason = collectors.why_stock_rollout(collector)
        if self._fallback_reason:
            return
        carrier = collectors.carrier_of(collector)
        if not (self._monitor.only_tensors and all(map(fits_an_array, flatten(carrier).values()))):
            self._fallback_reason = "its steps hold more than tensors of one shape"
            return
        self._follow_policy(carrier)
        self._follow_env()

    def _follow_policy(self, carrier: TensorDictBase) -> None:
        collector = self._collector
        policy, self._weights_lock, output_keys = collectors.acting_policy(collector)
        if (id(policy), output_keys) == self._policy_identity:
            return
        self._policy_identity = id(policy), output_keys

        def act(data: TensorDictBase) -> list[TensorDictBase]:
            return [collectors.act(collector, data)]

        self._policy = TracedFunction(
            act, policy, "policy", carrier.batch_size, carrier.device, self._monitor
        )

    def _follow_env(self) -> None:
        env = self._collector.env
        layer = layer_for(env, self._monitor)
        self._steps_by_layers = not isinstance(layer, StockLayer) and steps.steps_plainly(env)
        identity, old_identity = [env, env.input_spec, *layer.identity], self._env_identity
        if len(identity) == len(old_identity) and all(map(operator.is_, identity, old_identity)):
            return
        self._env_identity = identity
        self._env = env
        self._layer = layer
        self._done_keys = set(env.done_keys)
        self._finish_step = TracedFunction(
            partial(steps.finish, env), None, "step", env.batch_size, env.device, self._monitor
        )
