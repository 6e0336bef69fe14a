"""The networks suit their data, and treat each sample by itself."""

import torch
from torch import Tensor

from torchrl_ext.common.rollouts import key_name
from torchrl_ext.loop_check.actor_and_critic import actor_params, critic_outputs, signal_key
from torchrl_ext.loop_check.experiments.order import RECURRENT
from torchrl_ext.loop_check.preconditions import applies_if, required
from torchrl_ext.loop_check.probe import LARGE_WEIGHT, probe_of
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import fraction, next_keys, tensors_by_key
from torchrl_ext.loop_check.stages import NETWORKS, Findings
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

_TINY = 0.01  # pixels that are divided by 255 twice stay below it
_HUGE = 40  # raw pixels are typically larger
_DRAWS = 16  # of large weights; an unbounded output has one sign in all of them once in 65,000


@NETWORKS.experiment("samples are independent")
def samples_are_independent(record: Record) -> Findings:
    """Give the copy other observations in all rows but the first.

    No network should give the first row another result. If one does, it takes a mean, a sum or a
    softmax over the batch, or a reshape has mixed the rows.
    """
    applies_if(not objects_in(record.networks, *RECURRENT))
    probe = probe_of(record)
    batch = probe.odd_batch
    keys = record.inputs(tensors_by_key(batch))
    keys += sorted(tensors_by_key(batch).keys() & next_keys(keys))
    applies_if(keys)
    other = probe.perturbed(batch, keys, scale=2)
    for key in keys:
        other.get(key)[0] = batch.get(key)[0]
    for index, change in probe.changes_on(other).items():
        result = probe.log.results[index]
        largest = change[0].abs().max()
        if largest > 1e-4 * result.value.abs().max():
            # The loss may normalise over a minibatch, and so may a layer that keeps statistics.
            layer = required(result.layer)
            applies_if(not list(layer.buffers()))
            yield MIXES_ROWS(
                f"in {type(layer).__name__}, a row's output changes by {largest:.2g} with the "
                "other rows of its minibatch"
            )
            return


@NETWORKS.experiment("inputs have a usable scale")
def inputs_have_a_usable_scale(record: Record) -> Findings:
    """Look at what the copy's first layer is given, after any scaling within the network.

    It should be of about unit size. If it is far from that, observations are scaled twice, or not
    at all.
    """
    inputs = required(probe_of(record).log.first_input)
    applies_if(inputs.numel())
    largest = float(inputs.abs().max())
    typical = float(inputs.double().square().mean().sqrt())
    if 0 < largest < _TINY:
        yield INPUT_SCALE(
            f"the observations that the first layer gets are tiny, at most {largest:.2g}, as when "
            "pixels are divided by 255 twice"
        )
    if typical > _HUGE:
        yield INPUT_SCALE(
            "the observations that the first layer gets are not normalised: they reach "
            f"{largest:.3g}, with a typical size of {typical:.3g}"
        )


@NETWORKS.experiment("critics can reach their targets")
def critics_can_reach_their_targets(record: Record) -> Findings:
    """Give the copy's critic large random weights, again and again.

    Its values should fall on both sides of the mean target. If they pile up at a limit short of
    it, the critic ends in an activation that keeps it from ever getting there.
    """
    probe, key = probe_of(record), signal_key(record)
    outputs = [index for index, direction in critic_outputs(record).items() if direction > 0]
    output = required(max(outputs, default=None))
    wanted = float(record.drawn[key].double().nanmean())
    if key[0] == "next":  # a return has the sign of its rewards, and a few of them add up
        wanted *= 2
    sources = probe.log.sources_of([output]) & record.param_names.keys()
    # Large weights in an actor may overflow its distribution. In DQN, the critic is the actor.
    params = sorted(sources - actor_params(record) or sources, key=record.param_names.__getitem__)

    draws: list[Tensor] = []
    for _ in range(_DRAWS):
        with probe.with_params(params, lambda param: LARGE_WEIGHT * probe.noise(param)):
            draws.append(probe.logged(probe.odd_batch).results[output].value)
        values = torch.stack(draws)
        least, most = float(values.min()), float(values.max())
        if not (wanted < least or wanted > most):  # also if any of them is NaN
            return
    limit = min(max(wanted, least), most)
    applies_if(fraction((values - limit).abs() < 1e-3) > 0.2)
    yield OUT_OF_REACH(
        f"with any weights, the critic's output stays in the range of {least:.3g} to {most:.3g}, "
        f"as after a ReLU or a tanh, and {key_name(key)!r} asks for about {wanted:.3g}"
    )
