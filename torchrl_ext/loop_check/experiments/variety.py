"""What should vary does: the members of an ensemble, the environments, and the random state."""

import pickle
import random
from itertools import groupby

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.common.rollouts import MASK
from torchrl_ext.common.tensors import digest
from torchrl_ext.host.environments import generator_of
from torchrl_ext.loop_check.notes import note
from torchrl_ext.loop_check.preconditions import applies_if
from torchrl_ext.loop_check.record import Record
from torchrl_ext.loop_check.rows import near
from torchrl_ext.loop_check.stages import VARIETY, Findings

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

_LIBRARIES = ("torch", "NumPy", "Python")
_RANDOM_STATES = 256  # that are noted


@VARIETY.experiment("networks and their members differ")
def members_differ(record: Record) -> Findings:
    """Compare the trained matrices with each other, and the slices of each along its first axis.

    None should be equal after some updates. Twin critics, or a layer's units, that start equal get
    equal gradients for ever.
    """
    trained = record.moved(record.step_counts.keys() & record.param_names.keys())
    matrices = [param for param in record.param_names if param in trained and param.ndim > 1]
    applies_if(matrices)
    seen: dict[tuple[float, ...], Tensor] = {}
    for param in sorted(matrices, key=record.param_names.__getitem__):
        name = record.param_names[param]
        first = seen.setdefault(digest(param), param)
        if first.data_ptr() != param.data_ptr() and first.equal(param):
            yield IDENTICAL(
                f"after {record.age}, {name} is still equal to {record.param_names[first]}"
            )
        if 1 < len(param) < param.numel() and (param == param[:1]).all():
            yield IDENTICAL(
                f"after {record.age}, the {len(param)} critics or units in {name} are still equal"
            )


@VARIETY.experiment("environments have their own seeds")
def environments_have_their_own_seeds(record: Record) -> Findings:
    """Compare the first observations of parallel environments, with each other and with later ones.

    If later episodes start elsewhere, resets are random, and the first should differ too. If they
    do not, all environments were given one seed.
    """
    rows = record.collected
    observations, _ = record.observations(rows)
    starts = observations[rows.first_step]
    later_starts = observations[rows.before_reset.roll(1)]
    applies_if(len(starts) > 1 and MASK not in rows)  # padded, a line is an episode
    comes_again = near(later_starts, starts[:1]).all(-1).any()
    is_random = len(later_starts.unique(dim=0)) > 1 and not comes_again
    if is_random and near(starts, starts[:1]).all():
        yield SHARED_SEED(
            f"all {len(starts)} began with an identical observation, though resets are random"
        )


@VARIETY.experiment("the random state moves on")
def random_state_moves_on(record: Record) -> Findings:
    """Follow the global generators from batch to batch, and the environment's over the rollouts.

    None should come back to a state that it has left. If one does, the loop seeds it again.
    """
    histories = zip(*record.notes(_random_states), strict=True)
    for library, history in zip(_LIBRARIES, histories, strict=False):
        visits = [state for state, _ in groupby(history)]
        if (returns := len(visits) - len(set(visits))) >= 2:
            yield RESEEDED(
                f"{library}'s generator came back to an earlier state {returns} times, as if it "
                "were seeded again inside the loop"
            )
    # Gymnasium makes a new generator for each seed that it is given.
    generators = record.notes(_env_generators)
    seeds = {id(generator): seed for generator, seed in generators if seed is not None}
    if len(seeds) >= 3 and len(set(seeds.values())) == 1:
        generator, seed = generators[-1]
        # An environment that never draws from it is not random, whatever the seed.
        unused = np.random.default_rng(seed).bit_generator.state
        if isinstance(generator, np.random.Generator) and generator.bit_generator.state != unused:
            yield RESEEDED_ENV(f"it was seeded with {seed} {len(seeds)} times or more")


@note("rollout", keep=_RANDOM_STATES)
@note("minibatch", keep=_RANDOM_STATES)
def _random_states(record: Record, batch: TensorDictBase) -> tuple[int, int, int]:
    """A hash of the state of each of the ``_LIBRARIES``. Both moments add to one list, in order."""
    torch_state = torch.get_rng_state().numpy().tobytes()
    return hash(torch_state), hash(pickle.dumps(np.random.get_state())), hash(random.getstate())


@note("rollout", keep=64)
def _env_generators(record: Record, rollout: TensorDictBase) -> tuple[object, int | None]:
    """The innermost environment's generator, and its seed."""
    applies_if(record.simulators)
    return generator_of(record.simulators[-1])
