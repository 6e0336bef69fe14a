"""Measure which way an optimizer's steps go, and whether anything else moves the parameters."""

from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from torchrl_ext.loop_check.gradients import cosine


class StepMeasures(NamedTuple):
    """One step of an optimizer.

    Attributes:
        gradient_norm: That of all the gradients that it was made on.
        descent: Its cosine with the negative gradient.
        setback: The cosine between any change since the previous step, and the way back to where
            the parameters began.
    """

    gradient_norm: float
    descent: float
    setback: float


class StepLog:
    """Is told of each step ``before`` and ``after`` it, and keeps the results in ``steps``."""

    def __init__(self) -> None:
        self.steps: list[StepMeasures] = []
        # Each parameter's values before its first step, after its latest, and before this one.
        self._origins: dict[Tensor, Tensor] = {}
        self._latest: dict[Tensor, Tensor] = {}
        self._before: dict[Tensor, Tensor] = {}
        self._gradient = torch.zeros(0)

    def before(self, params: list[Tensor]) -> None:
        """These parameters, which all have a gradient, are about to be stepped."""
        self._before = _snapshot(params)
        self._gradient = _joined(_flat_copy(cast(Tensor, param.grad)) for param in params)
        self._origins = self._before | self._origins
        self._latest = self._before | self._latest

    def after(self) -> None:
        """The step has been made."""
        after = _snapshot(self._before)
        origin = self._stepped_part(self._origins)
        latest = self._stepped_part(self._latest)
        before = self._stepped_part(self._before)
        descent = cosine(before - self._stepped_part(after), self._gradient)
        setback = cosine(before - latest, origin - latest)
        self.steps.append(StepMeasures(float(self._gradient.norm()), descent, setback))
        self._latest |= after

    def _stepped_part(self, values: dict[Tensor, Tensor]) -> Tensor:
        """The values of this step's parameters, as one vector."""
        return _joined(values[param] for param in self._before)


def _snapshot(params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    return {param: _flat_copy(param) for param in params}


def _flat_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().flatten().to("cpu", copy=True)


def _joined(vectors: Iterable[Tensor]) -> Tensor:
    return torch.cat([torch.zeros(0), *vectors])
