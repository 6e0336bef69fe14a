"""Find a loss's target networks by what they are, and not by their names.

A target network is a module that no optimizer trains, with the form of one that is trained, which
either moves, or starts equal to that one and is bootstrapped from.
"""

from collections import defaultdict
from collections.abc import Hashable

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.loop_check.probe import Probe
from torchrl_ext.loop_check.record import UPDATES, Record, lasting, note
from torchrl_ext.loop_check.rows import following, leaves
from torchrl_ext.loop_check.stages import applies_if
from torchrl_ext.rules.objects import has_values, shapes, tensors_of
from torchrl_ext.rules.parts import Pair, pair_up

_SAMPLED = 16  # numbers of each tensor that are noted at each update
_A_COPY = 0.05  # the relative distance within which a network counts as a copy of another


@lasting
@note("minibatch", 4 * UPDATES)
def _frames(record: Record, minibatch: TensorDictBase) -> dict[Tensor, Tensor]:
    return {
        tensor: tensor.detach().flatten()[:: tensor.numel() // _SAMPLED + 1].to("cpu", copy=True)
        for tensor in record.tensors
    }


def history(record: Record, tensors: list[Tensor]) -> Tensor:
    """Return a few numbers of ``tensors`` at each of the first updates: ``[updates, numbers]``."""
    applies_if(record.notes(_frames))
    rows = [torch.cat([frame[tensor] for tensor in tensors]) for frame in record.notes(_frames)]
    return torch.stack(rows).double()


@lasting
def read_ahead(record: Record) -> set[Tensor]:
    """The tensors of the networks that the loss runs on the next observation."""
    probe = record.once(Probe)
    batch, first = probe.odd_batch, probe.on_odd_batch
    elsewhere = probe.recorded(probe.moved(batch, following(record.observed(leaves(batch)))))
    changes, tensors = first.changes(elsewhere, len(batch)), set[Tensor]()
    for place in changes.keys() & first.outputs:
        if changes[place].any():
            tensors |= first.results[place].sources
    return tensors


@lasting
def target_pairs(record: Record) -> list[Pair]:
    """The tensors of the loss's target networks, with their sources. Get it by ``record.once``."""
    pairs = {pair.target: pair for pair in record.pairs}
    networks = networks_of(record)
    trained: dict[Hashable, list[nn.Module]] = defaultdict(list)
    frozen: dict[str, nn.Module] = {}
    for name, network in networks.items():
        if record.step_counts.keys() & params_of(network):
            trained[_form(network)].append(network)
        else:
            frozen[name] = network
    for name, target in frozen.items():
        is_part_of_another = pairs.keys() & params_of(target)
        if not is_part_of_another and (source := _source(record, target, trained[_form(target)])):
            pairs |= {pair.target: pair for pair in pair_up(name, source, target)}
    return list(pairs.values())


def networks_of(record: Record) -> dict[str, nn.Module]:
    """The loss's modules that hold a matrix, by their paths, the outermost first."""
    modules = {name: part for name, part in record.parts[1:] if isinstance(part, nn.Module)}
    # Without a matrix, as in LayerNorm, any two start equal.
    return {
        name: module
        for name, module in modules.items()
        if any(param.ndim > 1 for param in params_of(module))
    }


def params_of(network: nn.Module) -> list[Tensor]:
    """Return the parameters of ``network`` that hold numbers."""
    return list(filter(has_values, network.parameters()))


def _form(network: nn.Module) -> Hashable:
    tensors = tensors_of(network)
    return tuple(tensors), tuple(shapes(tensors.values()))


def _source(record: Record, target: nn.Module, candidates: list[nn.Module]) -> nn.Module | None:
    """The nearest of the trained ``candidates``, if ``target`` is a target network."""
    if not candidates:
        return None
    params = params_of(target)
    start = history(record, params)[0]

    def distance(network: nn.Module) -> float:
        return float((history(record, params_of(network))[0] - start).norm() / start.norm())

    source = min(candidates, key=distance)
    if record.moved(params):
        return source
    # A frozen copy that is not bootstrapped from, such as a reference policy, is meant to stay.
    is_unused = distance(source) > _A_COPY or not record.once(read_ahead).issuperset(params)
    return None if is_unused else source
