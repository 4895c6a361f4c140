import os

# One thread keeps this process safe to fork ranks from, and keeps the ranks off each other's cores.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
import torch._dynamo  # an optimizer imports it; forked ranks inherit it for free


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        needed = marker.kwargs.get("count", marker.args[0] if marker.args else 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} real GPU(s)")
