"""Take the gradient of any loss, with fixed random numbers, and leave no trace of it.

``check_loss`` runs the two losses themselves, and not a ``PrivateCopy`` as the loop check does. A
loss may reach the shared networks through something that is never copied, such as a trainer or a
Python module, and its copy would then have no network in common with the reference's.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.common.devices import CPU, random_state
from torchrl_ext.common.restore_state import SameState, same_random_state
from torchrl_ext.host.modules import members_of
from torchrl_ext.host.operators import DispatchMode, Operator
from torchrl_ext.loop_check.gradients import ParamGradients, gradients_of, total_of
from torchrl_ext.loop_check.record import Loss
from torchrl_ext.rules.objects import objects_in

_MAX_REWINDS = 100  # a rejection sampler would never end on the same numbers
_SATURATED = 3.5  # beyond it, the usual 1e-6 in log(1 - tanh(x)^2 + 1e-6) changes the gradient


class SameDraws(DispatchMode):
    """Starts every draw from one random state, so that the order of the draws does not matter.

    Args:
        rewind: Puts that state back.

    Attributes:
        saturated: Whether a tanh has saturated on a sample. There, correct formulas for the
            sample's log-probability round differently.
    """

    supports_higher_order_operators = True

    def __init__(self, rewind: Callable[[], None]) -> None:
        super().__init__()
        self.saturated = False
        self._rewind = rewind
        self._drawn_shapes: list[object] = []

    def __torch_dispatch__(
        self,
        op: Operator,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        is_a_draw = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        if is_a_draw and len(self._drawn_shapes) < _MAX_REWINDS:
            self._rewind()
        result = op(*args, **(kwargs or {}))
        if is_a_draw:
            self._drawn_shapes.append(getattr(result, "shape", None))
        if op is torch.ops.aten.tanh.default:
            value = cast(Tensor, args[0])
            is_a_sample = value.shape in self._drawn_shapes
            self.saturated |= is_a_sample and bool(value.abs().max() > _SATURATED)
        return result


class LossRunner:
    """Calls some losses, and puts back what that and the caller have changed in them.

    Attributes:
        saturated: Whether a tanh saturated on a sample in the last call.
    """

    def __init__(self, losses: Sequence[Loss]) -> None:
        self.saturated = False
        self._modules = nn.ModuleList(objects_in(losses, nn.Module))
        tensors = objects_in(losses, Tensor)
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ValueError(
                "a network has lazy layers without weights yet, so the two losses would each get "
                "their own. Call the network once before you build the losses."
            )
        self._params = {param: param for param in tensors if param.requires_grad and param.is_leaf}
        self._devices = {CPU, *(param.device for param in self._params)}

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Put back the parameters after the block, and everything that the losses' calls add."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(SameState(self._modules))
            for param in self._params:
                undo.callback(param.data.copy_, param.detach().clone())
            # A TorchRL loss adds its default value estimator when it is first called.
            for module in self._modules.modules():
                for members in members_of(module):
                    undo.callback(members.update, members.copy())
                    undo.callback(members.clear)
            yield

    def gradients(self, loss: Loss, batch: TensorDictBase) -> ParamGradients:
        """Return the gradient of the sum of the loss's terms. ``.grad`` is not written."""
        with (
            same_random_state(self._modules),
            SameState(self._modules),
            torch.enable_grad(),
            warnings.catch_warnings(),
        ):
            # A reference is never trained, so it needs no updater.
            warnings.filterwarnings("ignore", "No target network updater")
            torch.default_generator.manual_seed(0)
            draws = SameDraws(random_state(self._devices))
            with draws:
                terms = _terms_to_minimise(loss(batch.detach().clone()))
            self.saturated = draws.saturated
            return gradients_of(total_of(map(torch.mean, terms)), self._params)


def _terms_to_minimise(result: object) -> list[Tensor]:
    """There is no backward pass to show which they are, so their form must say it."""
    match result:
        case Tensor():
            return [result]
        case (Tensor() as term, Mapping()):  # as TD3's parts return it, with figures to log
            return [term]
        case Mapping():
            terms = [term for key, term in result.items() if key.startswith("loss")]
            if terms:
                return terms
    raise TypeError(
        f"a loss returned a {type(result).__name__} without a term to minimise. Return a tensor, "
        "a TensorDict or dict with keys that start with 'loss', or a pair of a tensor and a dict."
    )
