"""Run a copy of the loss on rows of our choosing, and see what it computes on the way."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import cast

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor, nn
from torchrl.objectives import LossModule

from torchrl_ext.common.restore_state import SameState, same_random_state
from torchrl_ext.common.rollouts import next_key
from torchrl_ext.loop.estimators import ON_POLICY_LOSSES
from torchrl_ext.loop.recognise import is_known
from torchrl_ext.loop_check.private_copy import PrivateCopy
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.recording import Recording
from torchrl_ext.loop_check.rows import Key, leaves
from torchrl_ext.loop_check.stages import applies_if
from torchrl_ext.rules.objects import objects_in, shapes

_SHAKE = 0.02  # enough that no weight hides another by being 0
_ODD_SIZES = {19, 23, 29, 31, 37, 41, 43, 47}
Gradients = dict[Tensor, Tensor]
"""By the run's own parameters."""


class Probe:
    """A copy of the loss and the policy, with slightly shaken weights. Get it by ``record.once``.

    Every call draws the same random numbers, and leaves the run as it was.

    Attributes:
        copies: The copy of each of the loss's parameters and buffers.
    """

    def __init__(self, record: Record) -> None:
        applies_if(record.losses)
        self._record = record
        copy = PrivateCopy([record.loss, record.policy, *record.losses.values()])
        self.loss, self.policy, *self._parts = cast("list[LossModule]", copy.value)
        if is_known(record.loss):  # TorchRL's forward calls all of its parts
            self._parts = [self.loss.forward]
        self.modules = objects_in([self.loss, self.policy], nn.Module)
        self.generator = torch.Generator().manual_seed(0)
        self.copies: dict[Tensor, Tensor] = {}
        for tensor in record.tensors:
            copied = cast(Tensor, copy.copies.get(id(tensor), tensor))
            if copied.data_ptr() != tensor.data_ptr() and copied.is_contiguous():
                self.copies[tensor] = copied
        for param in record.weights:
            if param in self.copies:
                self.copies[param].data += _SHAKE * self.noise(param)
        self.trainable = [param for param in self.copies if param.requires_grad]

    def noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.generator).to(like)

    def terms(self, batch: TensorDictBase, recording: Recording | None = None) -> dict[str, Tensor]:
        """The entries of the loss's results that have a gradient."""
        batch = batch.clone().unlock_()
        if isinstance(self.loss, ON_POLICY_LOSSES) and self.loss.tensor_keys.advantage not in batch:
            keys = self.loss.tensor_keys  # its estimator needs whole trajectories
            reward = batch.get(next_key(keys.reward))
            batch.update({keys.advantage: reward, keys.value_target: reward})
        terms: dict[str, Tensor] = {}
        for index, part in enumerate(self._parts):
            with self.apart(), recording.during_call() if recording else contextlib.nullcontext():
                result = part(batch.copy())
            suffix = f" of part {index}" if index else ""
            terms |= {name + suffix: term for name, term in terms_of(result).items()}
        return terms

    def objective(self, batch: TensorDictBase, recording: Recording | None = None) -> Tensor:
        """What the loop minimises: the terms, as its backward passes were seen to weigh them."""
        terms, record = self.terms(batch, recording), self._record
        usual = {name: 1.0 for name in terms if "loss" in name}
        factors = record.coefficients or usual
        total = sum(
            (factors.get(name, 0) * term.sum() for name, term in terms.items()), torch.zeros(())
        )
        maximises = any(group.get("maximize") for group in record.groups.values())
        return -total if maximises else total

    def gradients(self, terms: Iterable[Tensor]) -> Gradients:
        """The gradient of the sum of ``terms``, as far as it reaches."""
        total = sum(map(Tensor.sum, terms), torch.zeros(()))
        found = derivatives(total, map(self.copies.__getitem__, self.trainable))
        return {
            param: gradient.to_dense()
            for param, gradient in zip(self.trainable, found, strict=True)
            if gradient is not None
        }

    def total(self, batch: TensorDictBase) -> Tensor:
        """The gradient of all terms, in one dimension."""
        return as_vector(self.gradients(self.terms(batch).values()), self.trainable)

    def depends_on(self, batch: TensorDictBase, other: TensorDictBase) -> bool:
        """Whether the gradient on ``other`` differs from that on ``batch``."""
        return differ(self.total(batch), self.total(other))

    def recorded(self, batch: TensorDictBase) -> Recording:
        """Call the loss, and return all that it computed."""
        recording = Recording(self.copies)
        recording.objective = self.objective(batch, recording)
        return recording

    def redrawn(self, batch: TensorDictBase) -> Recording:
        """Record a call with other random numbers than every other call gets."""
        with self.apart():
            for param in self.trainable:
                torch.randn(3, device=param.device)
            return self.recorded(batch)

    def moved(self, batch: TensorDictBase, keys: Sequence[Key], far: float = 0.5) -> TensorDictBase:
        """Give each row other values under ``keys``."""
        batch = batch.copy()
        for key in keys:
            entry = batch.get(key)
            if entry.is_floating_point():
                size = entry.nan_to_num().std().nan_to_num() + 0.1
                batch.set(key, entry.nan_to_num() + far * size * self.noise(entry))
            else:
                batch.set(key, entry.roll(1, 0))
        return batch

    @cached_property
    def odd_batch(self) -> TensorDictBase:
        """A minibatch whose length cannot be taken for any other dimension."""
        batch = self._record.minibatch
        sizes = set().union(*shapes([*self.copies, *leaves(batch).values()]))
        return resized(batch, min(_ODD_SIZES - sizes))

    @cached_property
    def on_odd_batch(self) -> Recording:
        """A call on that minibatch, with which others are compared."""
        return self.recorded(self.odd_batch)

    @contextlib.contextmanager
    def with_weights(
        self, params: Iterable[Tensor], values: Callable[[Tensor], Tensor]
    ) -> Iterator[None]:
        """Give the copies of ``params`` other values for a while."""
        saved = {self.copies[param]: self.copies[param].detach().clone() for param in params}
        for copied in saved:
            copied.data.copy_(values(copied))
        try:
            yield
        finally:
            for copied, old in saved.items():
                copied.data.copy_(old)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Put back the random state and the modules' own afterwards."""
        # TorchRL's losses with several critics call the original critic, with the copy's weights.
        original = [self._record.loss] if isinstance(self._record.loss, nn.Module) else []
        everything = nn.ModuleList([*self.modules, *original])
        with same_random_state(everything), SameState(everything), torch.enable_grad():
            yield


def terms_of(result: object) -> dict[str, Tensor]:
    """Name the tensors with a gradient in what a loss returns. One that has no name is "loss"."""
    entries: dict[str, object] = {}
    if isinstance(result, tuple | list) and result:  # the loss, and then figures to log
        entries = {str(index): extra for index, extra in enumerate(result[1:], 1)}
        result = result[0]
    if isinstance(result, Mapping) or is_tensor_collection(result):
        entries |= cast("Mapping[str, object]", result).items()
    else:
        entries["loss"] = result
    return {
        str(name): term
        for name, term in entries.items()
        if isinstance(term, Tensor) and term.requires_grad
    }


def derivatives(scalar: Tensor, inputs: Iterable[Tensor]) -> Sequence[Tensor | None]:
    """The derivative of ``scalar`` by each input, or None where it does not depend on one."""
    inputs = list(inputs)
    if not (scalar.requires_grad and inputs):
        return [None] * len(inputs)
    return torch.autograd.grad(scalar, inputs, retain_graph=True, allow_unused=True)


def is_made_of(term: Tensor, terms: Iterable[Tensor]) -> bool:
    """Whether ``term`` is computed from any other of ``terms``, as their sum is."""
    others = [other for other in terms if other is not term]
    return any(factor is not None for factor in derivatives(term.sum(), others))


def resized(batch: TensorDictBase, size: int) -> TensorDictBase:
    """Cut or repeat a batch along its first dimension."""
    return batch[torch.arange(size) % len(batch)]


def as_vector(gradients: Gradients, params: Iterable[Tensor]) -> Tensor:
    """Put the gradients of ``params`` end to end, with zeros for those that have none."""
    parts = [gradients.get(param, torch.zeros_like(param)).flatten().cpu() for param in params]
    return torch.cat(parts)


def reached(gradients: Gradients) -> set[Tensor]:
    """Return the parameters whose gradient is not zero throughout."""
    return {param for param, gradient in gradients.items() if gradient.any()}


def differ(first: Tensor, second: Tensor) -> bool:
    """Whether two vectors differ by more than rounding, or cannot be compared."""
    return not (first - second).norm() <= 1e-4 * first.norm() + 1e-9
