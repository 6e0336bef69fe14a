"""Carry what a policy writes for its next step, such as a recurrent state or a correlated noise.

This does for ``VectorCollector`` what ``InitTracker`` and the policy's primers do for the stock
collector.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, unravel_key
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import Compose, TensorDictPrimer, Transform
from torchrl.modules.utils import get_primers_from_module

from torchrl_ext.collect.arrays import Arrays, Tensors, any_set, to_array
from torchrl_ext.collect.spaces import unsupported
from torchrl_ext.common.rollouts import next_key, path_of


class RecurrentState:
    """The policy's inputs besides the observation.

    The value under a key ``k`` goes on as the policy's ``("next", k)``, or else as its ``k``. It
    starts each episode as its primer has it, or else as zeros.

    Args:
        policy: The collector's.
        observed: The keys of the observation.
        num_envs: The number of environments.

    Attributes:
        is_needed: Whether the policy reads anything but the observation.
        values: What the policy is given at its next step.
        bfloat16_keys: Those of the values that it takes as bfloat16. Here they are float32.
        unprimed: The keys that it reads, and for which it has no primer.
    """

    def __init__(
        self, policy: TensorDictModuleBase, observed: Iterable[NestedKey], num_envs: int
    ) -> None:
        observed = list(observed)
        given = _with_their_groups(observed)
        read = [key for key in map(unravel_key, policy.in_keys) if key not in given]
        # Ornstein-Uhlenbeck noise reads its flag without listing it.
        modules = (module for module in policy.modules() if getattr(module, "is_init_key", None))
        flags = [unravel_key(module.is_init_key) for module in modules]
        self.is_needed = bool(read or flags)
        if self.is_needed:
            flags.insert(0, "is_init")
        self._flags = [key for key in flags if key not in given]
        self._num_envs = num_envs
        primers = get_primers_from_module(policy, False) if read else None
        self._primers = list(_batched(primers, num_envs))
        self._zeros: Tensors = {}
        self.values: Arrays = {}
        self.bfloat16_keys: set[NestedKey] = set()
        self._add(self._initial_values())
        self._stored_under_next = set(self.values)

        self.unprimed = [key for key in read if key not in self.values]
        written = set(map(unravel_key, policy.out_keys)) - {"action"}
        for key in self.unprimed:
            if not written & {key, next_key(key)}:
                raise unsupported(
                    f"a policy that reads {key!r}. It gives the observations {observed}, "
                    "'is_init', and what the policy primes or writes for its next step"
                )

    def learn_unprimed(self, outputs: Tensors) -> list[NestedKey]:
        """Give zeros to the values without a primer, shaped as in the policy's first ``outputs``.

        Returns:
            The keys of those values.
        """
        private = [key for key in outputs if _is_private(key) and path_of(key)[0] != "next"]
        for key in [*self.values, *self.unprimed, *private]:
            written = outputs.get(next_key(key), outputs.get(key))
            if written is None:
                continue
            if key not in self.values:
                self._zeros[key] = torch.zeros_like(written, device="cpu")
                if next_key(key) in outputs:
                    self._stored_under_next.add(key)
            elif written.shape != self.values[key].shape:
                raise ValueError(
                    f"the policy's primer gives {key!r} the shape {self.values[key].shape}, "
                    f"and the policy writes {tuple(written.shape)}. Make them agree."
                )
        self._add(self._zeros)
        return list(self._zeros)

    def advance(self, outputs: Arrays, restarts: np.ndarray) -> Arrays:
        """Move on by a step.

        Args:
            outputs: What the policy wrote in this step.
            restarts: For each environment, whether its next step may be an episode's first.

        Returns:
            The outputs and the state, as a rollout holds them.
        """
        stored = self.values | outputs
        for key in self.values:
            following = stored.get(next_key(key), stored[key])
            if key in self._flags:
                following = np.zeros_like(following)
            if key in self._stored_under_next:
                stored[next_key(key)] = following
            self.values[key] = following
        if any_set(restarts):
            self.restart(restarts)
        return {key: array for key, array in stored.items() if not _is_private(key)}

    def restart(self, envs: np.ndarray) -> None:
        """Give their initial values to the environments where the mask ``envs`` is set."""
        for key, initial in self._initial_values().items():
            self.values[key] = self.values[key].copy()  # the last step may still hold it
            self.values[key][envs] = to_array(initial)[envs]

    def _add(self, tensors: Tensors) -> None:
        for key, tensor in tensors.items():
            self.values[key] = to_array(tensor)
            if tensor.dtype is torch.bfloat16:
                self.bfloat16_keys.add(key)

    def _initial_values(self) -> Tensors:
        """A random primer gives other values each time."""
        values = dict.fromkeys(self._flags, torch.ones(self._num_envs, 1, dtype=torch.bool))
        for primer in self._primers:
            values.update(primer(TensorDict(batch_size=[self._num_envs])).items(True, True))
        return values | self._zeros


def _is_private(key: NestedKey) -> bool:
    """Whether the stock collector leaves ``key`` out of its rollouts."""
    return any(name.startswith("_") for name in path_of(key))


def _with_their_groups(keys: list[NestedKey]) -> set[NestedKey]:
    paths = map(path_of, keys)
    return {unravel_key(path[: depth + 1]) for path in paths for depth in range(len(path))}


def _batched(primers: Transform | None, num_envs: int) -> Iterator[TensorDictPrimer]:
    """Yield a copy of each primer that gives a value for every environment."""
    if isinstance(primers, Compose):
        for member in primers:
            yield from _batched(member, num_envs)
    elif isinstance(primers, TensorDictPrimer):
        primer, specs = primers.clone(), primers.primers
        if specs.shape[:1] != (num_envs,) and primers.expand_specs is not False:
            primer.primers = specs.expand(num_envs, *specs.shape)
        yield primer
    elif primers is not None:
        raise unsupported(f"a policy whose primer is a {type(primers).__name__}")
