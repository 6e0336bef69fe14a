"""Stop a run at a number that is NaN or infinite, before it is stored, trained on or saved.

One such reward makes every parameter NaN within an update, and the next saves would then replace
the good checkpoints. The checks run on every rollout, so they first look at a tensor's sum alone.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.trainers import Trainer

from torchrl_ext.common.networks import modules_of
from torchrl_ext.common.rollouts import DONE, next_key, path_of, real_rows
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.n_step import keys_read

_BEFORE_N_STEP = next_key("original_reward")  # only this shows which step spoilt an n-step return
_FEW_NUMBERS = 64  # Python adds up so many in less time than torch takes to start a reduction


def is_finite(tensor: Tensor) -> bool:
    """A quick test by the sum. It may say no for finite numbers, if their sum overflows."""
    if tensor.numel() <= _FEW_NUMBERS:
        return math.isfinite(sum(tensor.reshape(-1).tolist()))
    return math.isfinite(tensor.sum().item())


def check_finite(
    data: TensorDictBase,
    keys: Iterable[NestedKey],
    where: str,
    unread: Callable[[NestedKey], Tensor | None] = lambda key: None,
) -> None:
    """Raise for the first of ``keys`` whose tensor is not finite, and name its earliest such row.

    Args:
        data: A rollout or a minibatch. Keys that it lacks are passed over.
        keys: Those to check, in the order of their causes.
        where: What the error calls ``data``.
        unread: Gives, for a key, the mask of the rows that may hold anything. Its shape is
            ``data.batch_size``.
    """
    for key in keys:
        tensor = data.get(key, None)
        if not isinstance(tensor, Tensor) or is_finite(tensor):
            continue
        rows = tensor.reshape(*data.batch_size, -1)
        bad = ~rows.isfinite()
        ignored = unread(key)
        if ignored is not None:
            bad[ignored] = False
        if places := bad.nonzero().tolist():
            place = min(places, key=lambda index: index[:-1][::-1])  # time is the last dimension
            raise ValueError(
                f"{key!r} is {rows[tuple(place)].item()} at row {place[:-1]} of {where}. One such "
                "number makes the weights NaN, so the run stops before it trains on it or saves "
                "it. Check what computes it. An op at 'batch_process' can replace it."
            )


def check_params(loss: object) -> None:
    """Raise if a trained parameter of ``loss`` is not finite. A plain function has none."""
    if not isinstance(loss, nn.Module):
        return
    for name, param in loss.named_parameters():
        is_trained = param.requires_grad and not (param.is_meta or nn.parameter.is_lazy(param))
        if is_trained and not param.isfinite().all():
            raise RuntimeError(
                f"the weight {name!r} is not finite, so the run has stopped learning, and is not "
                "saved. Go back to its last checkpoint, and lower the learning rate or clip the "
                "gradients."
            )


class RolloutCheck:
    """Checks the rewards of a rollout, and the observations that a network reads.

    Others are left alone, since an environment's diagnostics may well be NaN.
    """

    def __init__(self, facts: Facts) -> None:
        self._rewards = [_BEFORE_N_STEP, *map(next_key, keys_read(facts.loss, "reward"))]
        self._network_inputs = _network_inputs(facts)
        self._keys: list[NestedKey] = []  # found in the first rollout

    def __call__(self, rollout: TensorDictBase, where: str = "a rollout") -> None:
        """Raise if ``rollout`` is not finite. ``where`` is what the error calls it."""
        if not self._keys:
            self._keys = self._find_keys(rollout)
        check_finite(rollout, self._keys, where, partial(self._unread, rollout))

    def check_collected(self, trainer: Trainer, rollout: TensorDictBase | None) -> None:
        """The same as an op of the trainer, which has no rollout if its collector stores them."""
        if rollout is not None:
            self(rollout, f"the rollout up to frame {trainer.collected_frames:,}")

    def _find_keys(self, rollout: TensorDictBase) -> list[NestedKey]:
        observations = [
            key
            for key, tensor in rollout.get("next", rollout).items(True, True)
            if path_of(key)[0] in self._network_inputs and tensor.is_floating_point()
        ]
        # A bad observation is a step's next one first, unless it comes from a reset.
        keys = [*self._rewards, *map(next_key, observations), *observations]
        return [key for key in keys if isinstance(rollout.get(key, None), Tensor)]

    def _unread(self, rollout: TensorDictBase, key: NestedKey) -> Tensor:
        """Padding, and the observation after an episode's end, which TorchRL may set to NaN."""

        def by_row(flags: Tensor) -> Tensor:
            return flags.reshape(*rollout.batch_size, -1).any(-1)

        has_ended = by_row(rollout.get(DONE))
        if "steps_to_next_obs" in rollout:  # the end may lie at the far side of an n-step window
            has_ended = has_ended | by_row(rollout.get("steps_to_next_obs") > 1)
        is_next_observation = path_of(key)[0] == "next" and key not in self._rewards
        unread = has_ended & is_next_observation
        real = real_rows(rollout)
        return unread if real is None else unread | ~real


def _network_inputs(facts: Facts) -> set[str]:
    """The top-level keys that the policy and the loss's networks read."""
    # A loss keeps the networks that it has made functional outside its modules.
    holders = [facts.policy, facts.loss, *getattr(facts.loss, "__dict__", {}).values()]
    inputs: set[str] = set()
    for network in chain.from_iterable(map(modules_of, holders)):
        # A loss makes up its in_keys on demand, which can build a value estimator.
        if isinstance(network, TensorDictModuleBase) and not isinstance(network, LossModule):
            inputs.update(path_of(key)[0] for key in getattr(network, "in_keys", ()))
    return inputs
