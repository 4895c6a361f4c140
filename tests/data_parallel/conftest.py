from onemesh.pytest_plugin import virtual_gpus  # noqa: F401  (for a checkout that is not installed)
