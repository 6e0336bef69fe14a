"""Run two ways of doing a step from the same start, and compare what they write.

``tape`` tries each quick call against torch's operator with this, and ``native`` its machine code.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from torchrl_ext.common.devices import random_state, sum_type
from torchrl_ext.common.trials import fault_of
from torchrl_ext.host.operators import InferenceMode

Calls = list[Callable[[], object]]
Comparison = Callable[[Tensor, Tensor], bool]

# Some ten times float32's rounding error: of a result itself, and of the terms that it adds up.
RELATIVE_TOLERANCE, TOLERANCE_OF_TERMS = 1e-5, 1e-6
# A factor on those, for long sums that are added in another order.
SLACK_OF_A_LONG_SUM = 100


class HasCalls(Protocol):
    """A step, or a part of one, with the calls that have torch do it."""

    @property
    def calls(self) -> Calls: ...


class Snapshot:
    """The bytes beneath some tensors, and the generators of some devices, as they are now.

    Attributes:
        bytes: How many it has copied.
    """

    def __init__(self, tensors: Iterable[Tensor], devices: Iterable[torch.device] = ()) -> None:
        self._spans = [(span, span.clone()) for span in map(_bytes_beneath, tensors)]
        self._devices = list(devices)
        self._restore_generators = random_state(self._devices)
        self.bytes = sum(span.numel() for span, _ in self._spans)

    def renew(self) -> None:
        """Take it again, into the memory that it has."""
        for span, saved in self._spans:
            saved.copy_(span)
        if self._devices:
            self._restore_generators = random_state(self._devices)

    def restore(self) -> None:
        """Put the memory and the generators back."""
        with InferenceMode(True):
            for span, saved in self._spans:
                span.copy_(saved)
        self._restore_generators()


def _bytes_beneath(tensor: Tensor) -> Tensor:
    """From its first element to its last. Unlike an expanded tensor, they can be written to."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    count = last + 1 if tensor.numel() else 0
    width = tensor.element_size()
    span = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    start = tensor.storage_offset() * width
    return span.set_(tensor.untyped_storage(), start, (count * width,), (1,))


def calls_of(steps: Iterable[HasCalls]) -> Calls:
    """The calls of some steps, in order."""
    return [call for step in steps for call in step.calls]


def run(calls: Calls) -> bool:
    """Make the calls as a replay does. It returns True, so that it can be a trial by itself."""
    with InferenceMode(True):  # the cheapest way through the dispatcher
        for call in calls:
            call()
    return True


def fault_against(
    quick: Calls, plain: Calls, written: list[Tensor], draws: bool, agree: Comparison
) -> str | None:
    """Say how ``quick`` differs from ``plain``, or return None if it does not.

    ``plain`` runs last, and its errors are raised, so the effect is that of ``plain`` alone.

    Args:
        quick: The calls on trial.
        plain: The calls that are known to be right.
        written: The tensors that both write.
        draws: Whether they draw random numbers. Another thread's draw between the two then makes
            them differ too.
        agree: Compares what ``quick`` wrote to a tensor with what ``plain`` did.
    """
    start = Snapshot(written, {tensor.device for tensor in written if draws})
    fault = fault_of(lambda: run(quick))
    got = [tensor.clone() for tensor in written]
    start.restore()
    run(plain)
    return fault or fault_of(lambda: all(map(agree, got, written)))


def is_same(got: Tensor, expected: Tensor) -> bool:
    """Whether they are equal, with NaNs in the same places."""
    return torch.equal(got, expected) or torch.allclose(got, expected, 0, 0, equal_nan=True)


def is_close(
    got: Tensor, expected: Tensor, terms: Sequence[Tensor] = (), slack: float = 1, floor: float = 0
) -> bool:
    """Whether they differ only in rounding.

    Args:
        got: The result on trial.
        expected: The right result.
        terms: What went into it. They may have cancelled, and left only their rounding.
        slack: A factor on the tolerances, for the result of many operations.
        floor: A difference that is allowed however small the numbers are.
    """
    if torch.equal(got, expected) or not expected.is_floating_point():
        return torch.equal(got, expected)
    # A tensor with more elements than the result has been summed, and so have its errors.
    scale = max(_largest(term) * max(term.numel() / got.numel(), 1) for term in (expected, *terms))
    absolute = max(slack * TOLERANCE_OF_TERMS * scale, floor)
    return torch.allclose(got, expected, slack * RELATIVE_TOLERANCE, absolute, equal_nan=True)


def is_repeated(got: Tensor, expected: Tensor) -> bool:
    """Whether they are as close as long sums come that are added in another order."""
    return is_close(got, expected, slack=SLACK_OF_A_LONG_SUM)


def _largest(tensor: Tensor) -> float:
    finite = tensor.detach().to(sum_type(tensor.device)).nan_to_num(0, 0, 0)
    return finite.abs().max().item()
