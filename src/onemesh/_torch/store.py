"""The store of a process group that a script made itself."""

import torch.distributed as dist


def default_store() -> dist.Store:
    """The store of the default process group."""
    store: dist.Store = dist.distributed_c10d._get_default_store()
    return store
