"""Find a loss's target networks by what they are, and not by their names.

TorchRL's losses declare theirs. In any other loss, a target network is a module that no optimizer
trains, with the form of one that is trained, which either moves, or starts equal to that one and
is bootstrapped from.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.common.tensors import params_of, shapes, tensors_of
from torchrl_ext.loop_check.notes import lasting, note
from torchrl_ext.loop_check.probe import probe_of
from torchrl_ext.loop_check.record import Record, once_per_record
from torchrl_ext.loop_check.rows import next_keys, tensors_by_key
from torchrl_ext.loop_check.settings import UPDATES
from torchrl_ext.rules.parts import Pair, pair_up

_SAMPLED = 16  # numbers of each tensor that are noted at each update
_COPY_DISTANCE = 0.05  # relative; within it, a network counts as a copy of another


@lasting
@note("minibatch", keep=4 * UPDATES)
def _snapshots(record: Record, minibatch: TensorDictBase) -> dict[Tensor, Tensor]:
    """A few evenly spread numbers of each of the loss's tensors."""
    return {
        tensor: tensor.detach().flatten()[:: tensor.numel() // _SAMPLED + 1].to("cpu", copy=True)
        for tensor in record.tensors
    }


def history(record: Record, tensors: Sequence[Tensor]) -> Tensor:
    """Return a few numbers of ``tensors`` at each of the first updates: ``[updates, numbers]``."""
    rows = [
        torch.cat([snapshot[tensor] for tensor in tensors])
        for snapshot in record.required_notes(_snapshots)
    ]
    return torch.stack(rows).double()


@lasting
@once_per_record
def bootstrapped_tensors(record: Record) -> set[Tensor]:
    """Return the tensors of the networks that the loss runs on the next observation."""
    probe = probe_of(record)
    keys = next_keys(record.observation_keys(tensors_by_key(probe.odd_batch)))
    changes = probe.changes_on(probe.perturbed(probe.odd_batch, keys))
    outputs = changes.keys() & probe.log.outputs
    return probe.log.sources_of(index for index in outputs if changes[index].any())


@lasting
@once_per_record
def target_pairs(record: Record) -> list[Pair]:
    """Return each tensor of the loss's target networks, with the one that it should follow."""
    pairs = {pair.target: pair for pair in record.pairs}
    trained: dict[Hashable, list[nn.Module]] = defaultdict(list)
    untrained: dict[str, nn.Module] = {}
    for name, network in networks_of(record).items():
        if record.step_counts.keys() & params_of(network):
            trained[_form(network)].append(network)
        else:
            untrained[name] = network
    for name, target in untrained.items():
        candidates = trained[_form(target)]
        is_part_of_another = pairs.keys() & params_of(target)
        if is_part_of_another or not candidates:
            continue
        distances = {network: _distance_at_first(record, target, network) for network in candidates}
        source = min(distances, key=distances.__getitem__)
        if _is_a_target(record, params_of(target), distances[source]):
            pairs |= {pair.target: pair for pair in pair_up(name, source, target)}
    return list(pairs.values())


def lagging_pairs(record: Record) -> dict[Tensor, Pair]:
    """Return, by their target, the :func:`target_pairs` that are a copy of a trained tensor."""
    return {pair.target: pair for pair in target_pairs(record) if pair.lags}


def networks_of(record: Record) -> dict[str, nn.Module]:
    """Return the loss's modules that hold a matrix, by their paths, the outermost first."""
    # Without a matrix, as in LayerNorm, any two modules start equal.
    return {
        name: part
        for name, part in record.parts[1:]
        if isinstance(part, nn.Module) and any(param.ndim > 1 for param in params_of(part))
    }


def _form(network: nn.Module) -> Hashable:
    tensors = tensors_of(network)
    return tuple(tensors), tuple(shapes(tensors.values()))


def _distance_at_first(record: Record, target: nn.Module, source: nn.Module) -> float:
    """The relative distance between two networks of one form, before the first update."""
    start = history(record, params_of(target))[0]
    return float((history(record, params_of(source))[0] - start).norm() / start.norm())


def _is_a_target(record: Record, params: list[Tensor], distance: float) -> bool:
    if record.moved(params):
        return True
    # A frozen copy that is not bootstrapped from, such as a reference policy, is meant to stay.
    return distance <= _COPY_DISTANCE and bootstrapped_tensors(record).issuperset(params)
