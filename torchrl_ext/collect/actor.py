"""Run a TensorDict policy on the observations of a Gymnasium vector environment.

The environment has no TorchRL specs. So the ``Actor`` learns what the policy takes and writes from
a first call, which changes neither the policy nor the random state.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from types import SimpleNamespace
from typing import cast

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.modules import set_exploration_modules_spec_from_env

from torchrl_ext.collect.actions import Actions
from torchrl_ext.collect.arrays import Arrays, Tensors, to_array, widen
from torchrl_ext.collect.encodings import NoEncodingFits, acts_alike, choose_encoding
from torchrl_ext.collect.masks import find_action_mask
from torchrl_ext.collect.observations import Encoding, Observations
from torchrl_ext.collect.recurrent_state import RecurrentState
from torchrl_ext.collect.traced_function import StepMonitor, TracedFunction
from torchrl_ext.common.restore_state import SameState, same_random_state
from torchrl_ext.common.rollouts import next_key


class Actor:
    """A policy that takes and returns arrays of the shape ``[envs, ...]``.

    Args:
        policy: The collector's.
        env: The environment that it acts in.
        one_hot: The user's ``one_hot_observations``.

    Attributes:
        has_started: Whether :meth:`start` has been called. The next two are set there.
        bfloat16_keys: The outputs that are held as float32, since NumPy lacks their type.
        layout: Equal for two actors whose steps can be in one rollout.
    """

    def __init__(self, policy: TensorDictModuleBase, env: VectorEnv, one_hot: bool | None) -> None:
        self.policy = policy
        self.observations = Observations(env.single_observation_space)
        self.actions = Actions(env.single_action_space, env.num_envs)
        self.monitor = StepMonitor("VectorCollector")
        self.traced_policy = TracedFunction(
            self._forward, policy, "policy", [env.num_envs], None, self.monitor
        )
        with same_random_state(policy):  # a primer may sample
            self.recurrent_state = RecurrentState(policy, self.observations.parts, env.num_envs)
        self.has_started = False
        self._num_envs = env.num_envs
        self._one_hot = one_hot
        self._first_param = next(policy.parameters(), torch.empty(0, dtype=torch.bool))

        # As the stock collector does, for a noise module that was built without a spec.
        specs = self.actions.spec()
        unbatched_env = SimpleNamespace(action_spec=specs.get("action", specs))
        set_exploration_modules_spec_from_env(policy, unbatched_env)

    def start(self, observation: Arrays) -> None:
        """Learn the encodings, the recurrent state and the shapes from the policy's output."""
        state = self.recurrent_state
        encodings = self.observations.possible_encodings(self._one_hot)
        trial = partial(self._trial, observation)
        try:
            self._encoding, outputs = choose_encoding(
                trial, encodings, self._num_envs, self.actions, observation
            )
        except NoEncodingFits as failure:
            raise ValueError(self._explain(failure.args, observation)) from failure.args[0]

        if state.is_needed:
            unprimed = state.learn_unprimed(outputs)
            without_them, outputs = outputs, trial(self._encoding, self._num_envs)
            if unprimed and not acts_alike(without_them, outputs, observation):
                raise ValueError(
                    f"the policy does not start {unprimed} from zeros, so their first values are "
                    "not known. Give the module that reads them a make_tensordict_primer()."
                )

        for key, action in self.actions.items():
            action.learn_encoding(outputs[key])
        self._first_outputs = outputs
        state_keys = {*state.values, *map(next_key, state.values)}
        self._zero_outputs = {
            key: np.zeros_like(to_array(tensor))
            for key, tensor in outputs.items()
            if key not in state_keys
        }
        self.bfloat16_keys = {key for key in outputs if outputs[key].dtype is torch.bfloat16}
        self.bfloat16_keys.update(map(next_key, self.bfloat16_keys & state.values.keys()))
        forms = {key: (tensor.shape, tensor.dtype) for key, tensor in outputs.items()}
        self.layout = self._encoding, forms
        self.has_started = True

    def encode(self, observation: Arrays) -> Arrays:
        """Return the observation as the policy takes it, and as a rollout holds it."""
        return self.observations.encode(observation, self._encoding)

    def act(self, encoded: Arrays) -> Arrays:
        """Return what the policy writes, given an observation from :meth:`encode`."""
        # Copies, so that a policy which works in place does not change what is stored.
        inputs = encoded | self.recurrent_state.values
        [outputs] = self.traced_policy({key: array.copy() for key, array in inputs.items()})
        return outputs

    def act_randomly(self, observation: Arrays) -> Arrays:
        """Return random actions for an observation that is not encoded yet.

        As in the stock collector, the policy's other outputs are zeros.
        """
        encoded = self.encode(observation)
        outputs = dict(self._zero_outputs)
        for key in encoded.keys() & outputs.keys():  # the policy writes these back
            if outputs[key].shape == encoded[key].shape:
                outputs[key] = encoded[key].astype(outputs[key].dtype)
        mask = observation[self._mask_key] if self._mask_key else None
        for key, action in self.actions.items():
            like = self._first_outputs[key]
            outputs[key] = to_array(action.sample(mask).to(like.dtype).reshape(like.shape))
        return outputs

    @contextmanager
    def without_side_effects(self) -> Iterator[None]:
        """Afterwards, put back the random state and whatever a call has changed in the policy."""
        with torch.no_grad(), same_random_state(self.policy), SameState(self.policy):
            yield

    def _call_policy(self, inputs: Tensors, rows: int) -> Tensors:
        """Call the policy on its own device. Return the recurrent state and all that it writes."""
        state = self.recurrent_state
        inputs = {key: tensor.to(self._first_param.device) for key, tensor in inputs.items()}
        for key in state.bfloat16_keys:
            inputs[key] = inputs[key].bfloat16()
        outputs = self.policy(TensorDict(inputs, [rows]))
        return {
            key: tensor
            for key, tensor in outputs.items(True, True)
            if key in state.values or tensor is not inputs.get(key)
        }

    def _forward(self, data: TensorDictBase) -> list[TensorDictBase]:
        """The function that is traced."""
        inputs = cast(Tensors, dict(data.items(True, True)))
        outputs = self._call_policy(inputs, self._num_envs)
        widened = {key: widen(tensor) for key, tensor in outputs.items()}
        return [TensorDict(widened, [self._num_envs])]

    def _trial(self, observation: Arrays, encoding: Encoding, rows: int) -> Tensors:
        """Call the policy on so many rows, which repeat the observation's if it has fewer."""
        arrays = self.observations.encode(observation, encoding) | self.recurrent_state.values
        inputs = {
            key: torch.from_numpy(array.take(range(rows), 0, mode="wrap"))
            for key, array in arrays.items()
        }
        with self.without_side_effects():
            outputs = self._call_policy(inputs, rows)
        self.actions.check(outputs, rows)
        return outputs

    @cached_property
    def _mask_key(self) -> NestedKey | None:
        def trial(observation: Arrays, rows: int) -> Tensors:
            return self._trial(observation, self._encoding, rows)

        return find_action_mask(self.policy, self.observations, self.actions, trial)

    def _explain(self, errors: tuple[Exception, ...], observation: Arrays) -> str:
        """Say why the policy cannot act, with the fix for the two usual causes."""
        causes = dict.fromkeys(f"{type(error).__name__}: {error}".rstrip(".") for error in errors)
        message = (
            "the policy cannot act on the environment's first observations. It failed with "
            + ", and in another encoding with ".join(causes)
        )
        has_doubles = any(array.dtype == np.float64 for array in observation.values())
        if has_doubles and self._first_param.dtype is torch.float32:
            message += (
                ". The observations are float64, and its weights float32. Cast them, as "
                "gymnasium.wrappers.DtypeObservation(env, numpy.float32) does"
            )
        if unprimed := self.recurrent_state.unprimed:
            message += (
                f". It was not given {unprimed}: if it needs first values, give the module that "
                "reads them a make_tensordict_primer()"
            )
        return message
