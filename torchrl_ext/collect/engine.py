"""Make the rollouts of a stock collector, with its policy and its transforms on tapes."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs import set_exploration_type

from torchrl_ext.collect.entries import Entries, build, flatten, is_plain, stack
from torchrl_ext.collect.layers import Transformed, Untouched, given_to, layer_for, like, within
from torchrl_ext.collect.stage import Loop, Stage
from torchrl_ext.common.findings import warn
from torchrl_ext.host import collectors, steps
from torchrl_ext.loop.facts import CollectorProxy


class FastCollector(CollectorProxy, Collector):
    """A collector with the very attributes of ``original``, whose rollouts an engine makes."""

    __slots__ = ("engine", "original")
    engine: "Engine"

    @classmethod
    def of(cls, original: Collector, name: str) -> "FastCollector":
        view = collectors.view_of(original, cls)
        view.original, view.engine = original, Engine(original, name)
        return view

    def rollout(self) -> TensorDictBase:
        return self.engine.rollout(super().rollout)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """A saved or copied one is the original, since tapes cannot be."""
        return operator.getitem, ([self.original], 0)

    def __del__(self) -> None:
        """The original shuts itself down."""


class Engine:
    """Keeps nothing from one rollout to the next but tapes: all state stays the collector's."""

    def __init__(self, collector: Collector, name: str) -> None:
        self._collector, self._loop = collector, Loop(name)
        self._marks: list[object] = []
        self._acting: object = None
        self._told: set[str] = set()
        self._obstacle: str | None = "it was shut down before its first rollout"

    def reasons(self) -> dict[str, str | None]:
        """For each part, why it runs as TorchRL's own code, if it does."""
        # A collector that is shut down has deleted its environment, so the last rollout counts.
        if not (self._collector.closed or self._find_obstacle()):
            self._refresh()
        if self._obstacle:
            return {"the collector": self._obstacle}
        found, layers = {"the policy": self._policy.why_eager()}, list(within(self._layer))
        if not self._takes_apart:
            name = type(self._env).__name__
            return found | {"the environment": f"{name} steps in a way of its own"}
        if stages := [x for each in layers if isinstance(each, Transformed) for x in each.stages]:
            found["the transform"] = next(filter(None, map(Stage.why_eager, stages)), None)
        for each in layers:
            if isinstance(each, Untouched):
                name = type(each.env).__name__
                found["the environment"] = f"{name} is not a plain wrapper of Gymnasium's"
        return found

    @torch.no_grad()
    def rollout(self, stock: Callable[[], TensorDictBase]) -> TensorDictBase:
        """Make a rollout, or have ``stock`` make it."""
        collector, loop = self._collector, self._loop
        if reason := self._find_obstacle():
            if reason not in self._told:
                self._told.add(reason)
                warn(f"{loop.name}: the collector runs eagerly, because {reason}.")
            return stock()
        if collector.pre_collect_hook is not None:
            collector.pre_collect_hook()
            if collectors.own_rollout(collector):  # the hook may have changed any setting
                with collectors.without_pre_collect_hook(collector):
                    return stock()
        collectors.begin_rollout(collector)
        self._refresh()
        first = collectors.carrier_of(collector)
        whole = partial(build, batch=first.batch_size, device=first.device)
        carrier, made = loop.take(first), list[Entries]()
        random = collectors.acts_randomly(collector)
        try:
            with set_exploration_type(collector.exploration_type):
                for _ in range(collector.frames_per_batch):
                    if random:
                        carrier = loop.take(collector.env.rand_action(whole(carrier)))
                    else:
                        with self._lock:
                            [carrier] = self._policy(carrier)
                    step, carrier = self._step(carrier)
                    made.append(step)
        finally:
            collectors.leave_off(collector, whole(carrier).clone(), len(made))
        stacked = stack(made, first.batch_size) if loop.plain else None
        return collectors.as_rollout(collector, [*map(whole, made)] if stacked is None else stacked)

    def _step(self, data: Entries) -> tuple[Entries, Entries]:
        env, take = self._collector.env, self._loop.take
        if self._takes_apart and not steps.is_partial(data):
            step, carrier = self._finish(data, self._layer.step(data))
            if not any(np.count_nonzero(carrier.get(key, 0)) for key in self._flags):
                return step, carrier
            whole, following = given_to(env, step), env.maybe_reset(given_to(env, carrier))
        else:
            whole, following = env.step_and_maybe_reset(given_to(env, data))
            step = take(whole)
        return step, take(collectors.renumber(self._collector, whole, following))

    def _find_obstacle(self) -> str | None:
        """Say why the next rollout has to be the collector's own."""
        self._obstacle = collectors.own_rollout(self._collector)
        if self._obstacle is None:
            carrier = flatten(collectors.carrier_of(self._collector))
            if not (self._loop.plain and all(map(is_plain, carrier.values()))):
                self._obstacle = "its steps hold more than tensors of one shape"
        return self._obstacle

    def _refresh(self) -> None:
        """Start afresh with whatever part has been replaced since the last rollout."""
        collector, loop, env = self._collector, self._loop, self._collector.env
        policy, self._lock, keys = collectors.acting_policy(collector)
        if (id(policy), keys) != self._acting:
            self._acting, first = (id(policy), keys), collectors.carrier_of(collector)
            act = partial(collectors.act, collector)
            self._policy = Stage(lambda data: [act(data)], policy, "policy", first, loop)
        layer = layer_for(env, loop)
        self._takes_apart = not isinstance(layer, Untouched) and steps.steps_plainly(env)
        marks = [env.input_spec, *layer.marks]
        if len(marks) != len(self._marks) or any(map(operator.is_not, marks, self._marks)):
            self._env, self._layer, self._marks, self._flags = env, layer, marks, env.done_keys
            self._finish = Stage(partial(steps.finish, env), None, "step", like(env), loop)
