"""The networks suit their data, and treat each sample by itself."""

import torch
from torch import Tensor

from torchrl_ext.common.rollouts import key_name
from torchrl_ext.loop_check.experiments.actions import LARGE_WEIGHT
from torchrl_ext.loop_check.experiments.objective import (
    acting_params,
    signal_key,
    value_outputs,
)
from torchrl_ext.loop_check.experiments.order import RECURRENT
from torchrl_ext.loop_check.probe import Probe
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import following, leaves
from torchrl_ext.loop_check.stages import NETWORKS, Findings, applies_if
from torchrl_ext.rules.objects import objects_in

MIXES_ROWS = NETWORKS.fault(
    "network mixes rows",
    meaning="A network's output for one row depends on the other rows of the minibatch.",
    so="it computes one thing on a minibatch, and another when it acts.",
    fix="Take each mean, sum or softmax over the last dimension alone, with dim=-1, and reshape "
    "without moving the batch's dimension.",
)
INPUT_SCALE = NETWORKS.fault(
    "inputs badly scaled",
    meaning="The inputs of the first layer all stay below 0.01, or have a typical size above 40.",
    so="the network cannot tell states apart, or its units saturate.",
    fix="Bring observations to about unit size, once: with ToTensorImage for pixels, which divides "
    "by 255 itself, and otherwise with ObservationNorm or VecNormV2.",
)
OUT_OF_REACH = NETWORKS.fault(
    "critic cannot reach its targets",
    meaning="With any weights, the critic's output stays on one side of its targets.",
    so="it cannot learn the values.",
    fix="End the critic in a linear layer, with no ReLU, tanh or sigmoid after it.",
)

_TINY, _HUGE = (
    0.01,
    40,
)  # pixels that are scaled twice stay below the one, raw ones exceed the other
_DRAWS = 16  # of large weights; an unbounded output has one sign in all of them once in 65,000


@NETWORKS.experiment("samples are independent")
def independent(record: Record) -> Findings:
    """With other observations in all other rows, no network gives the first row another result."""
    applies_if(not objects_in(record.networks, *RECURRENT))
    probe, first = record.once(Probe), record.once(Probe).on_odd_batch
    batch = probe.odd_batch
    keys = record.inputs(leaves(batch))
    keys += sorted(leaves(batch).keys() & following(keys))
    applies_if(keys)
    other = probe.moved(batch, keys, far=2)
    for key in keys:
        other.get(key)[0] = batch.get(key)[0]
    for place, change in first.changes(probe.recorded(other), len(batch)).items():
        result = first.results[place]
        if change[0].abs().max() > 1e-4 * result.value.abs().max():
            # The loss may normalise over a minibatch, and so may a layer that keeps statistics.
            applies_if(result.layer is not None and not list(result.layer.buffers()))
            yield MIXES_ROWS(
                f"in {type(result.layer).__name__}, a row's output changes by "
                f"{change[0].abs().max():.2g} with the other rows of its minibatch"
            )
            return


@NETWORKS.experiment("inputs have a usable scale")
def input_scale(record: Record) -> Findings:
    """Look at what the first layer is given, after whatever the network itself does to it."""
    inputs = record.once(Probe).on_odd_batch.first_input
    applies_if(inputs is not None and inputs.numel())
    assert inputs is not None
    largest, typical = float(inputs.abs().max()), float(inputs.double().square().mean().sqrt())
    if 0 < largest < _TINY:
        yield INPUT_SCALE(
            f"the observations that the first layer gets are tiny, at most {largest:.2g}, as when "
            "pixels are divided by 255 twice"
        )
    if typical > _HUGE:
        yield INPUT_SCALE(
            f"the observations that the first layer gets are not normalised: they reach "
            f"{largest:.3g}, with a typical size of {typical:.3g}"
        )


@NETWORKS.experiment("critics can reach their targets")
def can_fit(record: Record) -> Findings:
    """With large random weights, a copy of the critic gives values on both sides of its targets."""
    probe, key = record.once(Probe), signal_key(record)
    places = [place for place, direction in record.once(value_outputs).items() if direction > 0]
    applies_if(places)
    wanted = float(record.drawn[key].double().nanmean())
    if key[0] == "next":  # a return has the sign of its rewards, and a few of them add up
        wanted *= 2
    place, batch = max(places), probe.odd_batch
    sources = set(record.once(Probe).on_odd_batch.results[place].sources & record.weights.keys())
    # Large weights in an actor may overflow its distribution.
    params = sorted(sources - record.once(acting_params) or sources, key=record.weights.__getitem__)
    values: list[Tensor] = []
    for _ in range(_DRAWS):
        with probe.with_weights(params, lambda param: LARGE_WEIGHT * probe.noise(param)):
            values.append(probe.recorded(batch).results[place].value)
        least, most = float(torch.stack(values).min()), float(torch.stack(values).max())
        if not (wanted < least or wanted > most):
            return
    # A limit shows as a value that comes again and again.
    limit = min(max(wanted, least), most)
    applies_if(((torch.stack(values) - limit).abs() < 1e-3).double().mean() > 0.2)
    yield OUT_OF_REACH(
        f"with any weights, the critic's output stays in the range of {least:.3g} to {most:.3g}, "
        f"as after a ReLU or a tanh, and {key_name(key)!r} asks for about {wanted:.3g}"
    )
