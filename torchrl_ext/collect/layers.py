"""Step a TorchRL environment layer by layer, each in the quickest way that is known to be right.

The layers mirror the nesting of the environment. Transforms are traced, a ``SerialEnv`` is a loop
over its members, and Gymnasium's environments are stepped directly (``simulators``). Any other
layer runs TorchRL's own code, such as a ``ParallelEnv`` with all that is inside its workers.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol, cast

import numpy as np
from gymnasium import Env
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, SerialEnv, TransformedEnv

from torchrl_ext.collect.arrays import Arrays, flatten, to_arrays, to_tensordict
from torchrl_ext.collect.simulators import SimulatorLayer
from torchrl_ext.collect.traced_function import StepMonitor, TracedFunction
from torchrl_ext.host import steps

Reasons = Iterator[tuple[str, str | None]]


class Layer(Protocol):
    """Stands in for the ``_step`` of one environment."""

    identity: list[object]
    """What it was built from. It is right for as long as a new one would have the same objects."""

    def step(self, data: Arrays) -> Arrays:
        """Take the observation and the action, and return what goes under ``"next"``."""

    def fallback_reasons(self) -> Reasons:
        """Name each part in and below it, with the reason why that runs eagerly, or None."""


def layer_for(env: EnvBase, monitor: StepMonitor) -> Layer:
    """Return the quickest layer that does the step of ``env``."""
    if steps.has_plain_transform(env):
        return TransformLayer(env, monitor)
    members = steps.serial_members(env)
    wrappers = members or [env]
    simulators = list(map(steps.simulator_of, wrappers))
    if None not in simulators:
        return SimulatorLayer(env, wrappers, cast("list[Env]", simulators), monitor)
    layers = [layer_for(member, monitor) for member in members]
    if layers and not any(isinstance(layer, StockLayer) for layer in layers):
        return SerialLayer(env, layers, monitor)
    return StockLayer(env, monitor)


def for_env(env: EnvBase, arrays: Arrays) -> TensorDictBase:
    """Return a TensorDict over ``arrays``, with the batch size and the device of ``env``."""
    return to_tensordict(arrays, env.batch_size, env.device)


class StockLayer:
    """TorchRL's own step."""

    def __init__(self, env: EnvBase, monitor: StepMonitor) -> None:
        self.identity: list[object] = [env]
        self._env = env
        self._monitor = monitor

    def step(self, data: Arrays) -> Arrays:
        given = for_env(self._env, data)
        following = steps.bare_step(self._env, given)
        data.clear()  # the transforms see what the environment writes to its input
        data.update(self._monitor.to_arrays(given))
        return self._monitor.to_arrays(following)

    def fallback_reasons(self) -> Reasons:
        name = type(self._env).__name__
        yield "the environment", f"{name} is not a plain wrapper of Gymnasium's"


class TransformLayer:
    """One trace for any inverse transforms before the inner step, and one for all that follows."""

    def __init__(self, env: TransformedEnv, monitor: StepMonitor) -> None:
        self._env = env
        self._monitor = monitor
        self._inner = layer_for(env.base_env, monitor)
        transform = env.transform

        def invert(data: TensorDictBase) -> list[TensorDictBase]:
            return [transform.inv(data)]

        def finish(*arguments: TensorDictBase) -> list[TensorDictBase]:
            return [steps.transformed(env, *arguments)]

        settings = transform, "transform", env.batch_size, env.device, monitor
        self._finish = TracedFunction(finish, *settings)
        self._invert = TracedFunction(invert, *settings)
        self._has_inverse = steps.has_inverse(transform)
        self.identity = [env, env.output_spec, transform, self._has_inverse, *self._inner.identity]

    def step(self, data: Arrays) -> Arrays:
        [inner_data] = self._invert(data) if self._has_inverse else [dict(data)]
        if steps.is_partial(inner_data):
            env = self._env
            following = steps.partial_step(env, for_env(env, data), for_env(env, inner_data))
            return self._monitor.to_arrays(following)
        inner_following = self._inner.step(inner_data)
        # What the policy has written under "next", such as a recurrent state.
        presets: Arrays = {key: array for key, array in data.items() if key[:1] == ("next",)}
        [transformed] = self._finish(presets, inner_data, inner_following)
        return transformed

    def fallback_reasons(self) -> Reasons:
        yield "the transform", self._finish.fallback_reason()
        yield "the transform", self._invert.fallback_reason()
        yield from self._inner.fallback_reasons()


class SerialLayer:
    """Stacks the steps of a ``SerialEnv``'s members, as far as its specs name their keys."""

    def __init__(self, env: SerialEnv, members: Sequence[Layer], monitor: StepMonitor) -> None:
        self._env = env
        self._monitor = monitor
        self._members = members
        self._zeros: Arrays = {}
        self.identity = [env, env.output_spec]
        for member in members:
            self.identity += member.identity

    def step(self, data: Arrays) -> Arrays:
        if not self._monitor.only_tensors:
            return StockLayer(self._env, self._monitor).step(data)
        rows = [
            member.step({key: array[index, ...] for key, array in data.items()})
            for index, member in enumerate(self._members)
        ]
        if not self._zeros:
            for spec in self._env.output_spec.values():
                self._zeros |= to_arrays(flatten(spec.zero()))
        following = {}
        for key, zeros in self._zeros.items():
            values = [row[key] for row in rows] if key in rows[0] else zeros
            following[key] = np.array(values, zeros.dtype).reshape(zeros.shape)
        return following

    def fallback_reasons(self) -> Reasons:
        for member in self._members:
            yield from member.fallback_reasons()
