"""Run a copy of the loss on rows of our choosing, and see what it computes on the way.

Most experiments on the loss have one form: call the copy on a minibatch, change one thing, call it
again, and compare. Every call draws the same random numbers, so any difference is due to the
change.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from typing import cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from torchrl_ext.common.networks import modules_of
from torchrl_ext.common.restore_state import SameState, same_random_state
from torchrl_ext.common.rollouts import Key, next_key
from torchrl_ext.common.tensors import shapes
from torchrl_ext.loop.estimators import ON_POLICY_LOSSES
from torchrl_ext.loop.recognise import is_built_in
from torchrl_ext.loop_check.forward_log import ForwardLog
from torchrl_ext.loop_check.gradients import (
    ParamGradients,
    as_vector,
    differ,
    gradients_of,
    terms_of,
    total_of,
)
from torchrl_ext.loop_check.preconditions import applies_if
from torchrl_ext.loop_check.private_copy import PrivateCopy
from torchrl_ext.loop_check.record import Record, once_per_record
from torchrl_ext.loop_check.rows import tensors_by_key
from torchrl_ext.rules.objects import objects_in

LARGE_WEIGHT = 30
"""The spread of random weights that drive a network against whatever limits its output."""

_SHAKE = 0.02  # enough that no weight hides another by being 0
_ODD_SIZES = {19, 23, 29, 31, 37, 41, 43, 47}  # primes, which no reshape of other sizes gives

Context = Callable[[], AbstractContextManager[object]]


class LossProbe:
    """A copy of the loss and the policy, with slightly shaken weights. Get it by :func:`probe_of`.

    Its calls leave the run, the random state and the copy itself as they were. Parameters and
    gradients are always named by the run's own tensors, and not by their copies.

    Attributes:
        loss: The copy of the loss.
        modules: All modules of the copies.
        copies: The copy of each of the loss's parameters and buffers.
        generator: The source of the experiments' own random numbers.
    """

    def __init__(self, record: Record) -> None:
        applies_if(record.losses)
        self._record = record
        copy = PrivateCopy([record.loss, record.policy, *record.losses.values()])
        self.loss, policy, *self._parts = cast("list[LossModule]", copy.value)
        if is_built_in(record.loss):  # TorchRL's forward calls all of its parts
            self._parts = [self.loss.forward]
        self.modules = objects_in([self.loss, policy], nn.Module)
        # TorchRL's losses with several critics call the original critic, with the copy's weights.
        self._stateful = nn.ModuleList([*self.modules, *modules_of(record.loss)[:1]])
        self.generator = torch.Generator().manual_seed(0)
        self.copies: dict[Tensor, Tensor] = {}
        for tensor in record.tensors:
            copied = cast(Tensor, copy.copies.get(id(tensor), tensor))
            # Experiments write to these, so none may be the run's own or an expanded view.
            if copied.data_ptr() != tensor.data_ptr() and copied.is_contiguous():
                self.copies[tensor] = copied
                if tensor in record.param_names:
                    copied.data += _SHAKE * self.noise(tensor)

    # Calls

    def terms(
        self, batch: TensorDictBase, context: Context = contextlib.nullcontext
    ) -> dict[str, Tensor]:
        """Call each part of the loss within ``context()``, and return its terms with a gradient."""
        batch = batch.clone().unlock_()
        if isinstance(self.loss, ON_POLICY_LOSSES) and self.loss.tensor_keys.advantage not in batch:
            # Its estimator needs whole trajectories, so the reward stands in for its results.
            keys = self.loss.tensor_keys
            reward = batch.get(next_key(keys.reward))
            batch.update({keys.advantage: reward, keys.value_target: reward})
        terms: dict[str, Tensor] = {}
        for index, part in enumerate(self._parts):
            with self.isolated(), context():
                result = part(batch.copy())
            suffix = f" of part {index}" if index else ""
            terms |= {name + suffix: term for name, term in terms_of(result).items()}
        return terms

    def objective(self, batch: TensorDictBase, context: Context = contextlib.nullcontext) -> Tensor:
        """Return what the loop minimises: the terms, as its backward passes weighted them."""
        terms = self.terms(batch, context)
        factors = self._record.coefficients or {name: 1.0 for name in terms if "loss" in name}
        total = total_of(factors.get(name, 0) * term.sum() for name, term in terms.items())
        return -total if self._record.maximises else total

    def logged(self, batch: TensorDictBase) -> ForwardLog:
        """Call the loss, and return all that it computed."""
        log = ForwardLog(self.copies)
        log.objective = self.objective(batch, log.logging)
        return log

    def logged_with_other_noise(self, batch: TensorDictBase) -> ForwardLog:
        """Log a call that gets other random numbers than every other call does."""
        with self.isolated():
            for param in self.copies:
                torch.randn(3, device=param.device)
            return self.logged(batch)

    @cached_property
    def odd_batch(self) -> TensorDictBase:
        """A minibatch whose length cannot be taken for any other dimension."""
        batch = self._record.minibatch
        sizes = set().union(*shapes([*self.copies, *tensors_by_key(batch).values()]))
        return resized(batch, min(_ODD_SIZES - sizes))

    @cached_property
    def log(self) -> ForwardLog:
        """The log of a call on :attr:`odd_batch`, with which others are compared."""
        return self.logged(self.odd_batch)

    def changes_on(self, other: TensorDictBase) -> dict[int, Tensor]:
        """Return how each result of :attr:`log` changes on a variant of :attr:`odd_batch`."""
        return self.log.changes(self.logged(other), len(other))

    # Gradients

    def gradients(self, *terms: Tensor) -> ParamGradients:
        """Return the gradient of the sum of ``terms``, as far as it reaches."""
        return gradients_of(total_of(terms), self.copies)

    def objective_gradient(self, batch: TensorDictBase, params: Iterable[Tensor]) -> Tensor:
        """Return the gradient of :meth:`objective` for ``params``, as one vector."""
        return as_vector(self.gradients(self.objective(batch)), params)

    def tells_apart(self, batch: TensorDictBase, other: TensorDictBase) -> bool:
        """Whether the gradient of all terms on ``other`` differs from that on ``batch``."""
        first = self.gradients(*self.terms(batch).values())
        second = self.gradients(*self.terms(other).values())
        return differ(as_vector(first, self.copies), as_vector(second, self.copies))

    # Changes

    def noise(self, like: Tensor) -> Tensor:
        """Return standard normal noise, with the shape, dtype and device of ``like``."""
        return torch.randn(like.shape, generator=self.generator).to(like)

    def perturbed(
        self, batch: TensorDictBase, keys: Iterable[Key], scale: float = 0.5
    ) -> TensorDictBase:
        """Return a shallow copy in which each row has other values under ``keys``.

        Floats get noise of ``scale`` times their spread. Others get the previous row's value.
        """
        batch = batch.copy()
        for key in keys:
            tensor = batch.get(key)
            if tensor.is_floating_point():
                tensor = tensor.nan_to_num()
                spread = tensor.std().nan_to_num() + 0.1
                batch.set(key, tensor + scale * spread * self.noise(tensor))
            else:
                batch.set(key, tensor.roll(1, 0))
        return batch

    @contextlib.contextmanager
    def with_params(
        self, params: Iterable[Tensor], values: Callable[[Tensor], Tensor]
    ) -> Iterator[None]:
        """Give the copy of each of ``params`` the value ``values(copy)`` within the block."""
        with contextlib.ExitStack() as undo:
            for param in params:
                copied = self.copies[param].data
                undo.callback(copied.copy_, copied.clone())
                copied.copy_(values(copied))
            yield

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Enable gradients, and put back the random state and the modules' own afterwards."""
        with same_random_state(self._stateful), SameState(self._stateful), torch.enable_grad():
            yield


@once_per_record
def probe_of(record: Record) -> LossProbe:
    """Return the probe that all experiments on ``record`` share."""
    return LossProbe(record)


def resized(batch: TensorDictBase, size: int) -> TensorDictBase:
    """Cut or repeat a batch along its first dimension."""
    return batch[torch.arange(size) % len(batch)]
