"""The settings that a resumed run has to share with the saved one.

A save that is loaded into another program would go on as a mixture of the two, and nothing would
say so. These settings are saved as text, and compared before a load. Their names are in users'
saves: one that is renamed is no longer compared.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from gymnasium import Env
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torchrl.envs import TransformedEnv

from torchrl_ext.common.networks import modules_of
from torchrl_ext.host.workers import in_each_process
from torchrl_ext.loop.facts import Facts
from torchrl_ext.loop.recognise import estimator_in, updater_of
from torchrl_ext.loop.replay import is_remote
from torchrl_ext.resume.attributes import argument_names

Setting = tuple[str, object]

_OF_THE_TRAINER = ("seed", "frame_skip", "num_epochs", "optim_steps_per_batch", "clip_norm")
_OF_AN_OPTIMIZER = {"lr", "betas", "eps", "weight_decay", "momentum"}
_MAY_CHANGE = {"annealing_num_steps"}  # programs work it out from total_frames, which may grow
# A process that is given no seed draws one of 64 bits, and so has another each time.
_LEAST_DRAWN_SEED = 2**32


def settings_of(facts: Facts) -> dict[str, str]:
    """Return the settings by name, as text.

    Call it on a trainer that has not been loaded, before a schedule has moved any.
    """
    settings = chain(
        _of_the_trainer(facts),
        _of_the_optimizers(facts),
        _of_the_modules(facts),
        _of_the_targets_and_buffer(facts),
        *in_each_process(facts.collector, _of_environments),
    )
    values = defaultdict(list)
    for name, value in settings:
        values[name].append(str(value))
    # Several parts of one class, as in a batch of environments, mostly agree.
    return {name: " and ".join(dict.fromkeys(texts)) for name, texts in values.items()}


def _of_the_trainer(facts: Facts) -> Iterator[Setting]:
    yield from ((name, getattr(facts.trainer, name)) for name in _OF_THE_TRAINER)
    yield "frames_per_batch", facts.requested_rows
    yield "init_random_frames", facts.warm_up
    yield "loss", type(facts.loss).__name__
    yield "hooks", sorted(type(module).__name__ for module in facts.modules.values())
    if torch.initial_seed() < _LEAST_DRAWN_SEED:
        yield "torch.manual_seed", torch.initial_seed()


def _of_the_optimizers(facts: Facts) -> Iterator[Setting]:
    for holder in (facts.trainer, facts.stepper, *facts.modules.values()):
        for value in getattr(holder, "__dict__", {}).values():
            if isinstance(value, torch.optim.Optimizer):
                for name in sorted(_OF_AN_OPTIMIZER & value.defaults.keys()):
                    yield f"optimizer.{name}", value.defaults[name]


def _of_the_modules(facts: Facts) -> Iterator[Setting]:
    """Those of the loss and its networks, the postproc, the estimators and the exploration."""
    modules: list[nn.Module | None] = [*modules_of(facts.loss), *modules_of(facts.postproc)]
    modules += [estimator_in(op.function) for op in facts.estimator_ops]
    modules.append(getattr(facts.trainer, "greedy_module", None))
    for module in modules:
        if module is None:
            continue
        yield from _arguments(module, module.named_buffers(recurse=False))
        for name, param in module.named_parameters(recurse=False):
            if not nn.parameter.is_lazy(param):
                yield f"the shape of {name}", tuple(param.shape)


def _of_the_targets_and_buffer(facts: Facts) -> Iterator[Setting]:
    buffer = facts.buffer
    parts = [*map(updater_of, facts.target_ops)]
    if buffer is not None and not is_remote(buffer):
        yield "batch_size", facts.batch_size
        parts += [buffer.storage, buffer.sampler, *modules_of(buffer.transform)]
    yield from chain(*map(_arguments, parts))


def _of_environments(parts: Sequence[object]) -> list[Setting]:
    found: list[Setting] = []
    for part in parts:
        if isinstance(part, TransformedEnv):
            found += chain(*map(_arguments, modules_of(part.transform)))
        elif isinstance(part, (Env, VectorEnv)):
            found += _arguments(part)
            found.append(("env", getattr(part.unwrapped.spec, "id", type(part.unwrapped).__name__)))
    return found


def _arguments(part: object, buffers: Iterable[tuple[str, Tensor]] = ()) -> Iterator[Setting]:
    """The numbers and flags that a library's object was built with."""
    names = argument_names(part)
    scalars = {name: buffer.item() for name, buffer in buffers if not buffer.ndim}
    for attribute, value in (vars(part) | scalars).items():
        if attribute in names.keys() - _MAY_CHANGE and isinstance(value, (int, float)):
            # Eight digits would show that a buffer holds 0.99 as a float32.
            shown = f"{value:.7g}" if isinstance(value, float) else value
            yield f"{type(part).__name__}.{names[attribute]}", shown
