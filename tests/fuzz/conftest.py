import pytest

from torchrl_ext.trace import traced
from torchrl_ext.trace.native import operators


@pytest.fixture(autouse=True)
def compiling_early(monkeypatch):
    """Have short runs on small tensors reach the machine code, and its vectors."""
    monkeypatch.setattr(traced, "COMPILE_AT", 2)
    monkeypatch.setattr(operators, "MIN_VECTORISED", operators.VECTOR_WIDTH)
