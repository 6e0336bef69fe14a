"""Rules on the optimizers: each trainable parameter is stepped, once, at the scheduled rate."""

from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from torchrl_ext.common.numbers import some
from torchrl_ext.loop.recognise import is_built_in
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.objects import objects_in
from torchrl_ext.rules.parts import listed_twice
from torchrl_ext.rules.rule import Cause, rule
from torchrl_ext.rules.setup import callables_of

_OPTIMIZE_ALL = (
    "Build the optimizer from loss.parameters(), after the loss: some losses copy their networks, "
    "and SAC's has a temperature. To freeze a parameter, call requires_grad_(False)."
)


def _left_out(loop: Forecast, *, certainly: bool) -> Iterator[Cause]:
    """Yield a cause for each network of the loss that has trainable parameters in no optimizer.

    ``certainly`` selects the networks that are left out whole and that the user's code cannot
    train, or else the others. Only TorchRL's losses are known to use all their parameters.
    """
    setup = loop.setup
    user_updates = loop.user_code("optimizer")
    if (
        user_updates
        or loop.facts.remote_learner
        or not setup.optimizers
        or not is_built_in(setup.loss)
    ):
        return
    networks: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, param in setup.loss.named_parameters():
        if param.requires_grad:
            networks[name.partition(".")[0]][name] = param
    for network, params in networks.items():
        missing = [name for name, param in params.items() if param not in setup.groups]
        never_trained = len(missing) == len(params) and not setup.user_can_reach(params.values())
        if missing and never_trained == certainly:
            yield Cause(
                f"{len(missing)} of the {len(params)} trainable tensors of the loss's {network} "
                f"are not among an optimizer's parameters ({some(missing)})",
                _OPTIMIZE_ALL,
            )


@rule("weights in no optimizer", "wrong", "any", so="that network is never trained.")
def network_left_out(loop: Forecast) -> Iterator[Cause]:
    """A whole network of a TorchRL loss is in no optimizer, such as SAC's Q networks or its
    temperature.
    """
    return _left_out(loop, certainly=True)


@rule("weights in no optimizer", "unusual", "any", so="they stay as they are.")
def layers_left_out(loop: Forecast) -> Iterator[Cause]:
    """Only some layers of a network are in no optimizer, or an op of yours may train it."""
    return _left_out(loop, certainly=False)


@rule(
    "weights stepped twice",
    "wrong",
    "any",
    so="each update steps them twice, as if with a higher learning rate.",
)
def stepped_twice(loop: Forecast) -> Iterator[Cause]:
    """An optimizer lists a parameter twice."""
    for optimizer in loop.setup.optimizers:
        if names := loop.setup.names_of(listed_twice(optimizer)):
            yield Cause(
                f"{len(names)} trainable tensors are duplicates in the optimizer ({some(names)})",
                "Build the optimizer from loss.parameters(), which lists shared weights once.",
            )


@rule("scheduler of another optimizer", "wrong", "any", so="the learning rate never changes.")
def idle_scheduler(loop: Forecast) -> Iterator[Cause]:
    """A learning-rate scheduler drives an optimizer that nothing steps."""
    optimizers = loop.setup.optimizers
    ops = [op for op in loop.facts.ops if op.stage != "setup"]
    for scheduler in objects_in(callables_of(ops), LRScheduler):
        scheduled = scheduler.optimizer
        has_been_stepped = bool(scheduled.state)
        if optimizers and scheduled not in optimizers and not has_been_stepped:
            yield Cause(
                f"the {type(scheduler).__name__} schedules an {type(scheduled).__name__} that "
                "nothing steps",
                "Build the scheduler on trainer.optimizer.",
            )
