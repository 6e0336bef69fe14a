"""Record a recurrent layer as one step, since its shapes depend on where episodes start.

On a minibatch of sequences, TorchRL's ``GRUModule`` and ``LSTMModule`` split each sequence at its
``"is_init"`` flags, and pad the segments. A tape could not repeat that on other flags. So while a
call is recorded, such a module's result is computed by ``_run_segments``, which has fixed shapes
outside, and which each replay calls as Python.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeGuard, cast

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import GRUModule

from torchrl_ext.common.origins import overridden
from torchrl_ext.host.fingerprints import can_bypass
from torchrl_ext.host.modules import RECURRENT_METHODS, module_hooks
from torchrl_ext.trace.fallbacks import as_one_step
from torchrl_ext.trace.nested import tensors_in
from torchrl_ext.trace.record import Record, Uses, memory_of
from torchrl_ext.trace.recorder import off_the_record

# How far our results may be from TorchRL's. Packed and padded sequences take other kernels.
_RTOL, _ATOL = 1e-3, 1e-4


@contextmanager
def recorded_whole(modules: Sequence[object], record: Record) -> Iterator[None]:
    """Within it, ``record`` takes each known recurrent layer among ``modules`` as one step."""
    with ExitStack() as hooks:
        for module in filter(_is_known, modules):
            # After a Ctrl-C no forward hook runs, so the pause also ends with this block.
            interception = _Interception(record, hooks.enter_context(ExitStack()))
            hooks.enter_context(module.register_forward_pre_hook(interception.before))
            hooks.enter_context(module.register_forward_hook(interception.after, always_call=True))
        yield


def _layer(module: nn.Module) -> nn.RNNBase:
    return cast(nn.RNNBase, module.gru if type(module) is GRUModule else module.lstm)


def _is_known(value: object) -> TypeGuard[nn.Module]:
    """Whether it is TorchRL's own recurrent module, with settings that ``_run_segments`` has."""
    if type(value) not in RECURRENT_METHODS:
        return False
    module = cast(nn.Module, value)
    layer = _layer(module)
    return (
        type(layer) in (nn.GRU, nn.LSTM)
        and module.recurrent_backend in ("auto", "pad")
        and not (layer.dropout or layer.bidirectional or layer.proj_size)
        and not (module_hooks(module) or module_hooks(layer))
        and can_bypass(module, *RECURRENT_METHODS[type(module)])
        and not overridden(layer, "forward")
    )


class _Interception:
    """The hooks around one module. It runs off the record on a copy, only to check our results."""

    def __init__(self, record: Record, pause: ExitStack) -> None:
        self._record = record
        self._data: TensorDictBase | None = None
        self._pause = pause
        self._latest: _Run | None = None

    def before(self, module: GRUModule, args: tuple[object, ...]) -> TensorDictBase | None:
        data, *_ = *args, None
        if not (module.recurrent_mode and isinstance(data, TensorDictBase) and data.ndim):
            return None  # a single step has fixed shapes
        self._data = data
        self._pause.enter_context(off_the_record())
        return data.copy()

    def after(
        self, module: GRUModule, args: object, expected: TensorDictBase | None
    ) -> TensorDictBase | None:
        """``expected`` is None if the module has raised."""
        self._pause.close()
        data, self._data = self._data, None
        if data is None or expected is None:
            return expected
        keys = module.out_keys
        for key, value in zip(keys, self._results(module, data), strict=False):
            data.set(key, value.reshape(expected.get(key).shape).clone())
        with off_the_record():
            if not all(torch.allclose(data[key], expected[key], _RTOL, _ATOL) for key in keys):
                self._record.problem = f"its {type(module).__name__} computes in an unknown way"
                data.update(expected)
        return data

    def _results(self, module: GRUModule, data: TensorDictBase) -> list[Tensor]:
        """An actor and a critic that share the module, and give it the same, share one step."""
        read = tensors_in(
            [[data.get(key, None) for key in module.in_keys], _layer(module).all_weights]
        )
        form = [torch.is_grad_enabled(), data.shape, *((id(x), x.requires_grad) for x in read)]
        changed = memory_of(Uses(self._record.steps).changes)
        is_intact = changed.isdisjoint(id(tensor.untyped_storage()) for tensor in read)
        if self._latest is None or self._latest.form != form or not is_intact:
            self._latest = _Run(read, form, _as_one_step(self._record, module, data))
        return self._latest.results


class _Run(NamedTuple):
    """One run of a layer. It holds what it has read, so that no other tensor gets their ids."""

    read: list[Tensor]
    form: list[object]
    results: list[Tensor]


def _as_one_step(record: Record, module: GRUModule, data: TensorDictBase) -> list[Tensor]:
    layer, rows = _layer(module), data.numel()
    state_count = len(module.out_keys) - 1  # all but the output
    state_shape = rows, layer.num_layers, layer.hidden_size
    inputs = data.get(module.in_keys[0]).reshape(rows, -1)
    states = [
        data.get(key, inputs.new_zeros(state_shape)).reshape(state_shape)
        for key in module.in_keys[1 : 1 + state_count]
    ]
    params = chain.from_iterable(layer.all_weights)
    starts = data["is_init"].reshape(-1, data.shape[-1])

    def run(starts: Tensor, inputs: Tensor, *rest: Tensor) -> list[Tensor]:
        return _run_segments(layer, starts, inputs, rest[:state_count], rest[state_count:])

    return as_one_step(record, run, starts, inputs, *states, *params)


def _run_segments(
    layer: nn.RNNBase,
    starts: Tensor,
    inputs: Tensor,
    states: Sequence[Tensor],
    params: Sequence[Tensor],
) -> list[Tensor]:
    """Run the layer on each segment of an episode, as one packed sequence.

    Args:
        layer: It gives the settings.
        starts: Where episodes start, of shape ``[sequences, time]``.
        inputs: Of shape ``[rows, features]``, with ``rows = sequences * time``.
        states: One for a GRU and two for an LSTM, of shape ``[rows, layers, hidden]``. Only a
            segment's first row is read.
        params: The layer's parameters, in torch's order.

    Returns:
        The outputs by row, and then the states. As in TorchRL, those are zero but in the last row
        of each segment.
    """
    flags = starts.numpy(force=True).astype(bool)
    flags[:, 0] = True
    firsts = np.flatnonzero(flags)
    lengths = np.diff(firsts, append=flags.size)
    longest_first = np.argsort(-lengths, kind="stable")
    firsts, lengths = firsts[longest_first], lengths[longest_first]
    times = np.arange(lengths[0])[:, None]
    is_running = times < lengths
    packed_rows = (firsts + times)[is_running]

    def index(rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows).to(inputs.device)

    first_rows, last_rows = index(firsts), index(firsts + lengths - 1)
    initial = [state.index_select(0, first_rows).transpose(0, 1).contiguous() for state in states]
    packed = inputs.index_select(0, index(packed_rows))
    batch_sizes = torch.from_numpy(is_running.sum(1))
    kernel: Callable[..., Sequence[Tensor]]
    if isinstance(layer, nn.LSTM):
        kernel = partial(torch.lstm, packed, batch_sizes, initial)
    else:
        kernel = partial(torch.gru, packed, batch_sizes, *initial)
    outputs, *finals = kernel(
        list(params),
        has_biases=layer.bias,
        num_layers=layer.num_layers,
        dropout=0.0,
        train=True,
        bidirectional=False,
    )
    blank = torch.zeros_like(states[0])
    placed = [blank.index_copy(0, last_rows, final.transpose(0, 1)) for final in finals]
    return [outputs.index_select(0, index(packed_rows.argsort())), *placed]
