"""The values and next values of a rollout, from one pass of the critic.

Within a trajectory a step's next observation is the following step's observation, so its value is
already known. The rows at which that does not hold are found by comparing the two, and not from
done flags. Only their next observations are evaluated as well.
"""

import math
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import is_non_tensor
from torch import Tensor, nn
from torchrl.modules import TransformerModule, set_recurrent_mode

from torchrl_ext.common.networks import BATCH_NORMS, evaluating, is_recurrent, state_keys
from torchrl_ext.common.rollouts import next_key
from torchrl_ext.host.tensordicts import assemble
from torchrl_ext.sampling.boundaries import segments
from torchrl_ext.value.signals import Ends

# A CPU is fastest while a chunk's activations stay in its cache. Elsewhere chunks only cap memory.
CPU_CHUNK_ROWS = 4096
DEVICE_CHUNK_ROWS = 65536

Columns = dict[str, Any]
"""The critic's inputs by top-level key: tensors, TensorDicts for nested keys, or non-tensor data.

Slicing these directly costs a fraction of slicing a TensorDict, which shows on small rollouts.
"""


def critic_values(
    critic: TensorDictModuleBase,
    data: TensorDictBase,
    value_key: NestedKey,
    ends: Ends,
    chunk_rows: int | None,
) -> tuple[Tensor, Tensor]:
    """Run the critic in evaluation mode, and leave ``data`` as it is.

    Args:
        critic: It reads its inputs from ``data``, and from ``data["next"]``.
        data: A rollout.
        value_key: The critic's output.
        ends: The rollout's.
        chunk_rows: About how many rows the critic gets at a time, or None for the default.

    Returns:
        V(observation) and V(next observation), each with the rollout's batch dimensions in front.
    """
    if value_key not in critic.out_keys:
        raise KeyError(
            f"the critic writes {critic.out_keys}, not {value_key!r}. Name its output with the "
            "estimator's set_keys(value=...)."
        )
    if chunk_rows is None:
        chunk_rows = CPU_CHUNK_ROWS if ends.done.is_cpu else DEVICE_CHUNK_ROWS
    with evaluating(critic) as modules:
        has_rnn = False
        for module in modules:
            has_rnn |= isinstance(module, nn.RNNBase)
            if isinstance(module, BATCH_NORMS) and not module.track_running_stats:
                raise ValueError(
                    "the critic has a BatchNorm without running statistics, so a state's value "
                    "would depend on the other rows. Set track_running_stats=True or use LayerNorm."
                )
        if is_recurrent(critic):
            return _recurrent_values(critic, data, value_key, ends, chunk_rows)
        if not has_rnn:
            return _feed_forward_values(critic, data, value_key, ends, chunk_rows)
        # A bare torch RNN may run along any dimension, so its input must keep its shape.
        now, later = _inputs(data, critic.in_keys, critic.in_keys)
        value = critic(TensorDict(now, data.batch_size).clone()).get(value_key)
        return value, critic(TensorDict(later, data.batch_size).clone()).get(value_key)


def check_marks_starts(data: TensorDictBase) -> None:
    """Raise if a rollout does not tell a recurrent critic where episodes start."""
    if data.get("is_init", None) is None:
        raise KeyError(
            "the critic is recurrent, but the rollout has no 'is_init'. Add InitTracker() to the "
            "environment's transforms."
        )


def _feed_forward_values(
    critic: TensorDictModuleBase,
    data: TensorDictBase,
    value_key: NestedKey,
    ends: Ends,
    chunk_rows: int,
) -> tuple[Tensor, Tensor]:
    """Evaluate every observation, and then the next observations that are not among them."""
    steps = _FlatSteps(data, critic.in_keys, critic.in_keys, ends)
    rows = steps.count
    extra_rows = steps.discontinuities().nonzero().squeeze(1)
    total = rows + len(extra_rows)
    chunk_size = math.ceil(total / math.ceil(total / chunk_rows))  # so no chunk is tiny

    values = torch.empty(0)
    for start in range(0, total, chunk_size):
        stop = min(start + chunk_size, total)
        chunk = {}
        for key, column in steps.now.items():
            parts = [column[start:stop]] if start < rows else []
            if stop > rows:
                parts.append(steps.later[key][extra_rows[max(start - rows, 0) : stop - rows]])
            # Always a copy, so a critic that works in place cannot change the rollout.
            chunk[key] = torch.cat(parts) if len(parts) > 1 else parts[0].clone()
        output = critic(assemble(chunk, [stop - start])).get(value_key)
        if chunk_size == total:
            values = output
            break
        if not start:
            values = output.new_empty(total, *output.shape[1:])
        values[start:stop] = output

    value = values[:rows]
    # The last rows are always among the extra ones, so the slice is long enough.
    next_value = values[steps.stride : rows + steps.stride].index_copy(0, extra_rows, values[rows:])
    shape = (*data.batch_size, *values.shape[1:])
    return value.reshape(shape), next_value.reshape(shape)


def _recurrent_values(
    critic: TensorDictModuleBase,
    data: TensorDictBase,
    value_key: NestedKey,
    ends: Ends,
    chunk_rows: int,
) -> tuple[Tensor, Tensor]:
    """Run each trajectory from its stored first state, with its last next observation appended.

    So the bootstrap has the memory of the current weights. The stored next state will not do: it
    comes from older weights, or is all zeros if the collector never ran the critic.
    """
    if any(getattr(module, "bidirectional", False) for module in critic.modules()):
        raise ValueError(
            "the critic has a bidirectional RNN, so its values would depend on later steps. "
            "Build it with bidirectional=False."
        )
    check_marks_starts(data)
    unobserved = {"is_init", *state_keys(critic)}
    observed = [key for key in critic.in_keys if key not in unobserved]
    steps = _FlatSteps(data, critic.in_keys, observed, ends)
    rows, device = steps.count, ends.done.device

    # in_time[i] is the flat row of the i-th step, when each environment is read along time.
    in_time = torch.arange(rows, device=device).view(data.batch_size).movedim(ends.time_dim, -1)
    is_last = steps.discontinuities() | ends.done.reshape(rows, -1).all(1)
    is_last[in_time[..., -1]] = True
    in_time = in_time.flatten()
    starts, lengths = segments(is_last[in_time])
    spans = lengths + 1  # with the appended observation
    if any(isinstance(module, TransformerModule) for module in critic.modules()):
        # No value after a termination is read, and a transformer may have no position left for it.
        terminated = ends.terminated.reshape(rows, -1).all(1)[in_time[starts + lengths - 1]]
        spans = torch.where(terminated, lengths, spans)
    # Trajectories of like length share a chunk, so little of it is padding.
    spans, longest_first = spans.sort(descending=True, stable=True)
    starts, lengths = starts[longest_first], lengths[longest_first]

    inputs, next_inputs = TensorDict(steps.now, [rows]), TensorDict(steps.later, [rows])
    rows_done, values_done = [], []
    first = 0
    while first < len(starts):
        time = torch.arange(int(spans[first]), device=device)
        chunk = slice(first, first + max(1, chunk_rows // len(time)))
        length = lengths[chunk, None]
        # [trajectories, time]. A shorter trajectory repeats its last step as padding.
        index = in_time[starts[chunk, None] + time.minimum(length - 1)]
        sequences = inputs[index]
        sequences["is_init"][:, 1:] = False
        is_appended, is_real = time == length, time < length
        sequences[is_appended] = next_inputs[index[is_appended]]
        with set_recurrent_mode(True):
            output = critic(sequences).get(value_key)
        shifted = torch.cat([output[:, 1:], torch.zeros_like(output[:, :1])], 1)
        rows_done.append(index[is_real])
        values_done.append(torch.stack([output[is_real], shifted[is_real]]))
        first = chunk.stop

    in_row_order = torch.cat(values_done, 1)[:, torch.cat(rows_done).argsort()]
    value, next_value = in_row_order.unflatten(1, data.batch_size)
    return value, next_value


class _FlatSteps:
    """The critic's inputs, with the rollout's batch dimensions flattened into one.

    Attributes:
        now: Those of ``keys`` at each step.
        later: Those of ``next_keys`` after each step.
        count: The number of rows.
        stride: How many rows lie between one step of an environment and its next.
    """

    def __init__(
        self, data: TensorDictBase, keys: list[NestedKey], next_keys: list[NestedKey], ends: Ends
    ) -> None:
        now, later = _inputs(data, keys, next_keys)
        self.now = _flattened(now, data.batch_dims)
        self.later = _flattened(later, data.batch_dims)
        self.count = data.batch_size.numel()
        self.stride = math.prod(data.batch_size[ends.time_dim + 1 :])
        self._device = ends.done.device

    def discontinuities(self) -> Tensor:
        """Mark the rows whose next observation is not the observation ``stride`` rows on."""
        marks = torch.zeros(self.count, dtype=torch.bool, device=self._device)
        marks[-self.stride :] = True
        if self.stride < self.count:
            followed = marks[: -self.stride]
            for key, column in self.later.items():
                followed |= _differs(column[: -self.stride], self.now[key][self.stride :])
        return marks


def _inputs(
    data: TensorDictBase, keys: list[NestedKey], next_keys: list[NestedKey]
) -> tuple[Columns, Columns]:
    """Return the rollout's ``keys``, and its ``next_keys`` from under ``"next"``."""
    # An input that the rollout lacks may be optional. If it is not, the critic names it.
    keys = [key for key in keys if data.get(key, None) is not None]
    if not keys:
        raise KeyError(f"the rollout has none of the critic's inputs, {next_keys}.")
    next_keys = [key for key in next_keys if key in keys]
    for key in map(next_key, next_keys):
        if data.get(key, None) is None:
            raise KeyError(
                f"the rollout has no {key!r}, so the value after a trajectory's last step cannot "
                "be known. Keep the next observation in the rollout (for a Collector, "
                "compact_obs=False)."
            )
    return _columns(data, keys), _columns(data.get("next"), next_keys)


def _columns(data: TensorDictBase, keys: list[NestedKey]) -> Columns:
    if all(isinstance(key, str) for key in keys):  # the usual case, without the cost of select
        return {str(key): data.get(key) for key in keys}
    return dict(data.select(*keys).items())


def _flattened(columns: Columns, batch_dims: int) -> Columns:
    if batch_dims == 1:
        return columns
    return {key: column.flatten(0, batch_dims - 1) for key, column in columns.items()}


def _differs(left: Any, right: Any) -> Tensor | bool:
    """Mark the rows in which two flat columns differ. True means that any of them may."""
    if isinstance(left, Tensor):
        if left.shape != right.shape:
            return True
        # Torch's any takes up to ten times as long as amax.
        return (left != right).reshape(len(left), -1).view(torch.uint8).amax(1).bool()
    if is_non_tensor(left):
        return True
    marks: Tensor | bool = False
    for key, column in left.items():
        marks = marks | _differs(column, right.get(key))
    return marks
