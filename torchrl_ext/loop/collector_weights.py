"""Compare a collector's policy with the learner's networks, by their memory or by their values.

A policy that runs on the very tensors that would be sent to it needs no copy. The throttle skips
such copies, and the value hooks send the first weights only where they are needed. A policy with
other values than the learner's is what the ratio check and the loop check report.
"""

from collections.abc import Sequence

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from torchrl_ext.common.networks import modules_of_kind
from torchrl_ext.common.tensors import digest, params_of, shapes


def weight_tensors(weights: object) -> list[Tensor] | None:
    """List the parameters and buffers of a module or a TensorDict. None for anything else."""
    if isinstance(weights, TensorDictBase):  # first, since a TensorDictParams is a module too
        return [leaf for leaf in weights.values(True, True) if isinstance(leaf, Tensor)]
    if isinstance(weights, nn.Module):
        return weight_tensors(TensorDict.from_module(weights))
    return None


def shared_pairs(sent: list[Tensor], policy: object) -> list[tuple[Tensor, Tensor]] | None:
    """Match tensors with those of a policy by their memory.

    Args:
        sent: What a weight copy would send. None may be a lazy parameter.
        policy: The collector's policy.

    Returns:
        Each sent tensor with the policy's tensor that has its memory. None if any has no such one.
    """
    by_address = {tensor.data_ptr(): tensor for tensor in weight_tensors(policy) or ()}
    if any(tensor.data_ptr() not in by_address for tensor in sent):
        return None
    return [(tensor, by_address[tensor.data_ptr()]) for tensor in sent]


def outdated_params(policy: object, networks: Sequence[nn.Module]) -> set[Tensor]:
    """Return the policy's parameters that lie in a copy of a learner's network, with other values.

    A module is a copy if its parameters have the shapes of that network's. One of another form is
    a behaviour policy or a teacher, and is not meant to follow the learner.

    Args:
        policy: The collector's. One that is no torch module has none.
        networks: The learner's networks, with their current values.
    """
    forms = [shapes(network.parameters()) for network in networks]
    current = set(map(digest, params_of(nn.ModuleList(networks))))
    copied: set[Tensor] = set()
    for module in modules_of_kind(policy, TensorDictModuleBase):
        if shapes(module.parameters()) in forms:
            copied.update(params_of(module))
    return {param for param in copied if digest(param) not in current}
