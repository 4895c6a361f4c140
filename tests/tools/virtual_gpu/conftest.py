import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Each `virtual_gpus` block searches all objects for earlier tensors, except the frozen ones."""
    gc.freeze()
    yield
    gc.unfreeze()
