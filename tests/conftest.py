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


def pytest_configure():
    """An S3 client that tests/s3.py has not set up finds no credentials, and asks no host for any."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
