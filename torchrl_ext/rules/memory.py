"""Rules on recurrent networks, which need their steps in time order and their starting state."""

from collections.abc import Iterator

from torch import nn
from torchrl.modules import TransformerModule
from torchrl.objectives import LossModule

from torchrl_ext.common.networks import is_recurrent, modules_of_kind, state_keys
from torchrl_ext.rules.forecast import Forecast
from torchrl_ext.rules.rule import EPOCH_HOOK, Cause, rule

_ROLES = ("actor", "critic", "value", "qvalue", "local_value")


def _networks_with_memory(loop: Forecast) -> dict[str, nn.Module]:
    """The loss's networks that carry a state from step to step, by their role.

    Only a ``LossModule`` is known to run them in recurrent mode, along the minibatch's last
    dimension. Reading ``"is_init"`` is no sign of memory, since it may be a mere feature.
    """
    if not isinstance(loop.loss, LossModule):
        return {}
    return {
        role: network
        for role in _ROLES
        if _has_memory(network := getattr(loop.loss, f"{role}_network", nn.Identity()))
    }


def _has_memory(network: nn.Module) -> bool:
    return bool(state_keys(network) or modules_of_kind(network, nn.RNNBase, TransformerModule))


@rule(
    "recurrent network on shuffled rows",
    "wrong",
    "any",
    so="each step takes its memory from an unrelated one.",
)
def memory_on_shuffled_rows(loop: Forecast) -> Iterator[Cause]:
    """An RNN gets single steps in no order, or a bare torch RNN gets several segments of
    trajectories end to end.
    """
    for role, network in _networks_with_memory(loop).items():
        if is_recurrent(network):
            if loop.minibatches.shuffle_steps:
                sampler = type(loop.minibatches.sampler).__name__
                yield Cause(
                    f"the {role} network is recurrent, and {sampler} shuffles single steps",
                    "Keep steps in time order: give the buffer sampler=TrajectorySampler("
                    "slice_len=...), or PPOTrainer.from_env a sub_traj_len.",
                )
        elif loop.value.has_segments:
            yield Cause(
                f"the {role} network has an RNN that does not read 'is_init', and runs from one "
                "segment of a flat minibatch into the next",
                "Use TorchRL's LSTMModule or GRUModule.",
            )


@rule(
    "memory lost in slices",
    "wrong",
    "on-policy",
    so="the loss sees other outputs than the rollout had.",
    fixed_by_hook=True,
    spoils="minibatches",
)
def memory_in_slices(loop: Forecast) -> Iterator[Cause]:
    """A network starts each slice of a trajectory without its memory. A ``TransformerModule``
    stores none, so that is refused.
    """
    if loop.minibatches.slice_len is None:
        return
    networks = _networks_with_memory(loop)
    slices = f"each slice of {loop.minibatches.slice_len} steps"
    for role, network in networks.items():
        if modules_of_kind(network, TransformerModule):
            yield Cause(
                f"the {role} network's TransformerModule stores no state, and starts {slices} "
                "with an empty memory",
                "Keep trajectories whole: use a TrajectorySampler without slice_len.",
            )
    collected = getattr(loop.facts.policy, "out_keys", [])
    not_collected = set(state_keys(networks.get("critic")).values()) - set(collected)
    # A value hook stores the states of a critic that the collector does not run.
    if not_collected and not loop.has_value_hook:
        evidence = f"the collector does not run the critic, which starts {slices} from zeros"
        yield Cause(evidence, EPOCH_HOOK)
