import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """The loop check asks the garbage collector who refers to a loss, which scans every object.

    Setting aside those of the imported libraries makes each short run here much cheaper.
    """
    gc.freeze()
    yield
    gc.unfreeze()
