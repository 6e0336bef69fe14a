"""Tell whether a collector's policy runs on the very tensors that would be sent to it.

If it does, an ``UpdateWeights`` op has nothing to copy. The throttle skips such copies, and the
value hooks send the first weights only where they are needed.
"""

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn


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
