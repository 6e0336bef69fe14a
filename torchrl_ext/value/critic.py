"""Values and next values of a rollout, from one pass of the critic."""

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


# The critic's inputs by top-level key: tensors, or TensorDicts for nested keys. Slicing these
# directly costs a fraction of slicing a TensorDict, which decides the speed on small rollouts.
Columns = dict[str, Any]


def critic_values(
    critic: TensorDictModuleBase,
    data: TensorDictBase,
    value_key: NestedKey,
    ends: Ends,
    chunk_rows: int | None,
) -> tuple[Tensor, Tensor]:
    """Return V(obs) and V(next obs), each with the rollout's batch dimensions in front."""
    if value_key not in critic.out_keys:
        raise KeyError(
            f"the critic writes {critic.out_keys}, not {value_key!r}. Name its output with the "
            "estimator's set_keys(value=...)."
        )
    if chunk_rows is None:
        chunk_rows = CPU_CHUNK_ROWS if ends.done.is_cpu else DEVICE_CHUNK_ROWS
    with evaluating(critic) as modules:
        for module in modules:
            if isinstance(module, BATCH_NORMS) and not module.track_running_stats:
                raise ValueError(
                    "the critic has a BatchNorm without running statistics, so a state's value "
                    "would depend on the other rows. Set track_running_stats=True or use LayerNorm."
                )
        if is_recurrent(critic):
            return _recurrent(critic, modules, data, value_key, ends, chunk_rows)
        now, later = _inputs(data, critic.in_keys, critic.in_keys)
        if any(isinstance(module, nn.RNNBase) for module in modules):
            # A bare torch RNN may run along any dimension, so its input must keep its shape.
            value, next_value = (
                critic(TensorDict(columns, data.batch_size).clone()).get(value_key)
                for columns in (now, later)
            )
            return value, next_value
        return _feed_forward(critic, now, later, data.batch_size, value_key, ends, chunk_rows)


def _inputs(
    data: TensorDictBase, keys: list[NestedKey], next_keys: list[NestedKey]
) -> tuple[Columns, Columns]:
    # An input that the rollout lacks may be optional: if not, the critic names it.
    keys = [key for key in keys if data.get(key, None) is not None]
    if not keys:
        raise KeyError(f"the rollout has none of the critic's inputs, {next_keys}.")
    next_keys = [key for key in next_keys if key in keys]
    for key in next_keys:
        if data.get(next_key(key), None) is None:
            raise KeyError(
                f"the rollout has no {next_key(key)!r}, so the value after a trajectory's last "
                "step cannot be known. Keep the next observation in the rollout (for a Collector, "
                "compact_obs=False)."
            )
    return _columns(data, keys), _columns(data.get("next"), next_keys)


def _columns(data: TensorDictBase, keys: list[NestedKey]) -> Columns:
    if all(isinstance(key, str) for key in keys):
        return {str(key): data.get(key) for key in keys}
    return dict(data.select(*keys).items())


def _differs(left: Any, right: Any) -> Tensor | bool:
    """Mark the rows in which two flat columns differ, or may differ."""
    if isinstance(left, Tensor) and left.shape == right.shape:
        differs = left != right
        return differs.any(tuple(range(1, left.ndim))) if left.ndim > 1 else differs
    if isinstance(left, Tensor) or is_non_tensor(left):
        return True
    rows: Tensor | bool = False
    for key, entry in left.items():
        rows = rows | _differs(entry, right.get(key))
    return rows


def _jumps(now: Columns, later: Columns, stride: int, rows: int, device: torch.device) -> Tensor:
    """Mark the flat rows whose next observation is not the observation ``stride`` rows on."""
    jumps = torch.ones(rows, dtype=torch.bool, device=device)
    if stride < rows:
        differs: Any = None
        for key, column in later.items():
            found = _differs(column[:-stride], now[key][stride:])
            differs = found if differs is None else differs | found
        jumps[:-stride] = False if differs is None else differs
    return jumps


def _flat(columns: Columns, ndim: int) -> Columns:
    return columns if ndim == 1 else {key: x.flatten(0, ndim - 1) for key, x in columns.items()}


def _feed_forward(
    critic: TensorDictModuleBase,
    now: Columns,
    later: Columns,
    batch: torch.Size,
    value_key: NestedKey,
    ends: Ends,
    chunk_rows: int,
) -> tuple[Tensor, Tensor]:
    """Evaluate every observation, then only the next observations that are not among them."""
    now, later = _flat(now, len(batch)), _flat(later, len(batch))
    rows, stride = batch.numel(), math.prod(batch[ends.time_dim + 1 :])
    extra = _jumps(now, later, stride, rows, ends.done.device).nonzero().squeeze(1)
    total = rows + extra.shape[0]
    size = math.ceil(total / math.ceil(total / chunk_rows))
    values = None
    for start in range(0, total, size):
        stop = min(start + size, total)
        chunk = {}
        for key, column in now.items():
            parts = [column[start:stop]] if start < rows else []
            if stop > rows:
                parts.append(later[key][extra[max(start - rows, 0) : stop - rows]])
            # Always a copy, so a critic that works in place cannot change the rollout.
            chunk[key] = torch.cat(parts) if len(parts) > 1 else parts[0].clone()
        out = critic(assemble(chunk, [stop - start])).get(value_key)
        if size == total:
            values = out
            break
        if values is None:
            values = out.new_empty(total, *out.shape[1:])
        values[start:stop] = out
    assert values is not None
    value = values[:rows]
    next_value = value.roll(-stride, 0).index_copy_(0, extra, values[rows:])
    shape = (*batch, *values.shape[1:])
    return value.reshape(shape), next_value.reshape(shape)


def check_marks_starts(data: TensorDictBase) -> None:
    """Raise if a rollout does not tell a recurrent critic where episodes start."""
    if data.get("is_init", None) is None:
        raise KeyError(
            "the critic is recurrent, but the rollout has no 'is_init'. Add InitTracker() to the "
            "environment's transforms."
        )


def _recurrent(
    critic: TensorDictModuleBase,
    modules: list[nn.Module],
    data: TensorDictBase,
    value_key: NestedKey,
    ends: Ends,
    chunk_rows: int,
) -> tuple[Tensor, Tensor]:
    """Run each trajectory from its stored first state, with its last next observation appended.

    So the bootstrap has the memory of the current weights. The stored next state will not do: it
    comes from older weights, or is all zeros if the collector never ran the critic.
    """
    if any(getattr(module, "bidirectional", False) for module in modules):
        raise ValueError(
            "the critic has a bidirectional RNN, so its values would depend on later steps. "
            "Build it with bidirectional=False."
        )
    check_marks_starts(data)
    states = state_keys(critic)
    observed = [key for key in critic.in_keys if key != "is_init" and key not in states]
    batch, time_dim, device = data.batch_size, ends.time_dim, ends.done.device
    rows, stride = batch.numel(), math.prod(batch[time_dim + 1 :])
    now, later = (_flat(x, len(batch)) for x in _inputs(data, critic.in_keys, observed))

    last = _jumps(now, later, stride, rows, device) | ends.done.reshape(rows, -1).all(1)
    # order[i] is the flat row of the i-th step, when each row of the batch is read along time.
    order = torch.arange(rows, device=device).view(batch).movedim(time_dim, -1)
    last[order[..., -1]] = True
    order = order.flatten()
    starts, lengths = segments(last[order])
    spans = lengths + 1
    if any(isinstance(module, TransformerModule) for module in modules):
        # No value after a termination is read, and a transformer may have no position left for it.
        terminated = ends.terminated.reshape(rows, -1).all(1)[order[starts + lengths - 1]]
        spans = torch.where(terminated, lengths, spans)
    # Trajectories of like length share a chunk, so little of it is padding.
    spans, longest_first = spans.sort(descending=True, stable=True)
    starts, lengths = starts[longest_first], lengths[longest_first]

    inputs, next_inputs = TensorDict(now, [rows]), TensorDict(later, [rows])
    places, pairs, first = [], [], 0
    while first < len(starts):
        steps = torch.arange(int(spans[first]), device=device)
        chunk = slice(first, first + max(1, chunk_rows // len(steps)))
        length = lengths[chunk, None]
        index = order[starts[chunk, None] + steps.minimum(length - 1)]
        sequences = inputs[index]
        sequences["is_init"][:, 1:] = False
        appended = steps == length
        sequences[appended] = next_inputs[index[appended]]
        with set_recurrent_mode(True):
            out = critic(sequences).get(value_key)
        real = steps < length
        following = torch.cat([out[:, 1:], torch.zeros_like(out[:, :1])], 1)
        places.append(index[real])
        pairs.append(torch.stack([out[real], following[real]]))
        first = chunk.stop
    value, next_value = torch.cat(pairs, 1)[:, torch.cat(places).argsort()].unflatten(1, batch)
    return value, next_value
