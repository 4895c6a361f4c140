"""The store of a script's own process groups, and the two patches that a rank of our launcher makes."""

import itertools
import os
import sys
from typing import Any

import torch.distributed as dist

from onemesh._torch.patches import Original, Patches

_patches = Patches()
# By process id: a forked child must never free its parent's groups, whose threads it does not have.
_kept: dict[int, list[dist.ProcessGroup]] = {}


def default_store() -> dist.Store:
    """The store of the default process group. torch has no public way to a store that it made itself."""
    store: dist.Store = dist.distributed_c10d._get_default_store()
    return store


def patch_for_launcher(host: str, port: int, size: int) -> None:
    """Prepare torch.distributed in one of `size` ranks, whose launcher serves the store at `host:port`."""
    calls = itertools.count()

    def use_launchers_store(
        original: Original,
        name: str,
        its_port: int,
        rank: int,
        ranks: int,
        timeout: Any,
        *args: Any,
        **kw: Any,
    ) -> Any:
        """Scripts often give `init_process_group` a fixed address. Nothing listens there when a launcher
        serves the store, so they would wait for half an hour. Each call gets keys of its own."""
        if ranks != size:
            return original(name, its_port, rank, ranks, timeout, *args, **kw)
        store, number = dist.TCPStore(host, port, size, is_master=False, timeout=timeout), next(calls)
        return dist.PrefixStore(f"onemesh/group/{number}", store) if number else store

    c10d, rendezvous = dist.distributed_c10d, sys.modules["torch.distributed.rendezvous"]
    _patches.close()  # those of a rank that has launched this one
    _patches.wrap(rendezvous, "_create_c10d_store", use_launchers_store)
    _patches.wrap(c10d, "_new_process_group_helper", _keep_group)


def _keep_group(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Holds each process group until it is destroyed and another is made. If DDP's reducer dropped the last
    reference, gloo's destructor would hold the GIL and join a thread that needs the GIL to free tensors."""
    made = original(*args, **kwargs)
    if isinstance(made[0], dist.ProcessGroup):  # else this rank is no member, and has not waited
        alive, kept = dist.distributed_c10d._world.pg_map, _kept.get(os.getpid(), [])
        _kept[os.getpid()] = [*(group for group in kept if group in alive), made[0]]
    return made
