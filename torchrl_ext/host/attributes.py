"""Tell which attributes of the libraries' objects are no state of theirs.

The fast path watches all the Python state that a traced call can reach. Caches and links to a
parent would make it watch far too much, or see a change on every call.
"""

from torch import nn
from torchrl.envs import Transform, VecNormV2

from torchrl_ext.common.origins import is_library_code

ENVIRONMENT = frozenset({"parent", "container", "_parent", "_container"})
"""The names by which a transform gets at its environment."""


def unread_attributes(value: object) -> frozenset[str]:
    """Return the attributes that cannot change what the libraries compute with ``value``."""
    if isinstance(value, nn.RNNBase):  # each call looks up its parameters again
        return frozenset({"_flat_weights", "_flat_weight_refs"})
    if isinstance(value, VecNormV2) and not _shares_statistics(value):
        return ENVIRONMENT | {"lock"}
    if isinstance(value, Transform):
        return ENVIRONMENT
    if _is_config(value):
        return frozenset({"_parent", "_flags_cache"})
    return frozenset(getattr(type(value), "_unread_in_a_trace", ()))


def interpolation_in(value: object) -> tuple[str, object] | None:
    """For a node of a Hydra config such as ``${gamma}``, return that text and the whole config."""
    if _is_config(value) and value._is_interpolation():  # type: ignore[attr-defined]
        return value._value(), value._get_parent()._get_root()  # type: ignore[attr-defined]
    return None


def _is_config(value: object) -> bool:
    return is_library_code(type(value), {"omegaconf"}) and "_parent" in vars(value)


def _shares_statistics(normalizer: VecNormV2) -> bool:
    means = getattr(normalizer, "_loc", None)
    return means is not None and any(mean.is_shared() for mean in means.values(True, True))
