"""What should vary does: the members of an ensemble, the environments, and the random state."""

import pickle
import random
from itertools import groupby

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.common.rollouts import MASK
from torchrl_ext.host.environments import generator_of
from torchrl_ext.loop_check.acting import near
from torchrl_ext.loop_check.record import Record, note
from torchrl_ext.loop_check.stages import VARIETY, Findings, applies_if
from torchrl_ext.rules.objects import digest

IDENTICAL = VARIETY.fault(
    "identical twins",
    meaning="Two trained networks, or the members of an ensemble, have equal weights.",
    so="they stay equal for ever, and count as one.",
    fix="Build and initialise each critic or head by itself, with random weights, and not as a "
    "copy of another or from a constant.",
)
SHARED_SEED = VARIETY.fault(
    "environments share a seed",
    meaning="Parallel environments begin with the same observation, though resets are random.",
    so="they give much the same episodes, as if there were only one.",
    fix="Seed each environment differently, as collector.set_seed does.",
)
RESEEDED_ENV = VARIETY.fault(
    "every reset has the same seed",
    meaning="The environment is seeded again, with one seed, at each reset.",
    so="each episode has the same start and the same luck.",
    fix="Pass a seed to the first reset only.",
)
RESEEDED = VARIETY.fault(
    "random state repeats",
    meaning="The generator of torch, NumPy or Python comes back to an earlier state.",
    so="the same noise and the same samples come again and again.",
    fix="Seed once, before the loop. To seed an evaluation, put it in torch.random.fork_rng().",
)


@VARIETY.experiment("networks and their members differ")
def members_differ(record: Record) -> Findings:
    """No two trained matrices are equal, nor all the members that one of them stacks."""
    matrices = [
        param
        for param in record.moved(record.step_counts.keys() & record.weights.keys())
        if param.ndim > 1
    ]
    applies_if(matrices)
    seen: dict[tuple[float, ...], Tensor] = {}
    for param in sorted(matrices, key=record.weights.__getitem__):
        twin, name = seen.setdefault(digest(param), param), record.weights[param]
        if twin.data_ptr() != param.data_ptr() and twin.equal(param):
            yield IDENTICAL(f"after {record.age}, {name} is still equal to {record.weights[twin]}")
        if len(param) > 1 and param[0].numel() > 1 and (param == param[:1]).all():
            yield IDENTICAL(
                f"after {record.age}, the {len(param)} critics or units in {name} are still equal"
            )


@VARIETY.experiment("environments have their own seeds")
def independent(record: Record) -> Findings:
    """If resets are random, parallel environments do not all begin alike."""
    rows = record.collected
    observations = record.observations(rows)[0]
    starts, later = observations[rows.first_step], observations[1:][rows.before_reset[:-1]]
    applies_if(len(starts) > 1 and MASK not in rows)
    is_random = len(later.unique(dim=0)) > 1 and not near(later, starts[:1]).all(-1).any()
    if is_random and near(starts, starts[:1]).all():
        yield SHARED_SEED(
            f"all {len(starts)} began with an identical observation, though resets are random"
        )


@note("rollout", 64)
def _generators(record: Record, rollout: TensorDictBase) -> tuple[object, int | None]:
    applies_if(record.simulators)
    return generator_of(record.simulators[-1])


def _random_states(record: Record) -> list[tuple[int, int, int]]:
    return []


@note("rollout", 1)
@note("minibatch", 1)
def _see_random_state(record: Record, batch: TensorDictBase) -> None:
    """Rollouts and minibatches share one list, since their order matters."""
    states = record.once(_random_states)
    if len(states) < 256:
        numpy = pickle.dumps(np.random.get_state())
        states.append(
            (hash(torch.get_rng_state().numpy().tobytes()), hash(numpy), hash(random.getstate()))
        )


@VARIETY.experiment("the random state moves on")
def seeded_once(record: Record) -> Findings:
    """No generator comes back to a state that it has left."""
    histories = zip(*record.once(_random_states), strict=True)
    for library, history in zip(("torch", "NumPy", "Python"), histories, strict=False):
        visits = [state for state, _ in groupby(history)]
        if (returns := len(visits) - len(set(visits))) >= 2:
            yield RESEEDED(
                f"{library}'s generator came back to an earlier state {returns} times, as if it "
                "were seeded again inside the loop"
            )
    seeds = {id(made): seed for made, seed in record.notes(_generators) if seed is not None}
    if len(seeds) >= 3 and len(set(seeds.values())) == 1:
        generator, seed = record.notes(_generators)[-1]
        fresh = np.random.default_rng(seed).bit_generator.state
        if isinstance(generator, np.random.Generator) and generator.bit_generator.state != fresh:
            yield RESEEDED_ENV(f"it was seeded with {seed} {len(seeds)} times or more")
