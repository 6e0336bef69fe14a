"""Fingerprint the rows of a batch, to find them again after it has been shuffled and cut up.

Rows are known by their contents, since adding an index would change the user's data. Both the
ratio check (``collected.py``) and the loop check's ``RowTable`` match rows by these fingerprints.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np
from torch import Tensor

# Fewer features can only make rows look alike, which hides a change and never invents one.
_MAX_FEATURES = 256


def spread_features(tensor: Tensor, rows: int) -> Tensor:
    """Reshape to ``[rows, features]``. Of more than 256 features, evenly spread ones are kept."""
    features = tensor.detach().reshape(rows, -1)
    stride = max(math.ceil(features.shape[1] / _MAX_FEATURES), 1)
    return features[:, ::stride]


def fingerprint_rows(tensors: Iterable[Tensor], rows: int, salt: int = 0) -> np.ndarray:
    """Return a hash of each row, as ``uint64`` of shape ``[rows]``.

    The hash is a random linear function of the row's float32 bits, modulo 2**64. So the sum of two
    fingerprints with different salts is a fingerprint of both parts together.

    Args:
        tensors: The parts of the rows, each of any shape that reshapes to ``[rows, features]``. Of
            a large one, evenly spread features are used.
        rows: The number of rows.
        salt: Chooses the function.
    """
    total = np.zeros(rows, dtype=np.uint64)
    for index, tensor in enumerate(tensors):
        bits = spread_features(tensor, rows).float().cpu().numpy().view(np.uint32)
        total += bits @ _coefficients(salt, index)[: bits.shape[1]]
    return total


@functools.cache
def _coefficients(*seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(2**64, size=_MAX_FEATURES, dtype=np.uint64)
