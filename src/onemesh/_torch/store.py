"""The process groups that a script makes itself, and their store."""

import functools
import inspect
import itertools
import sys
from typing import Any

import torch.distributed as dist


def default_store() -> dist.Store:
    """The store of the default process group."""
    store: dist.Store = dist.distributed_c10d._get_default_store()
    return store


def keep_groups() -> None:
    """Hold each process group until it is destroyed and another has been made.

    Else DDP's reducer may drop the last reference. gloo's destructor then joins its threads while it holds
    the GIL, and a thread that is freeing the last collective's tensors waits for the GIL for ever.
    """
    c10d: Any = dist.distributed_c10d
    usual, kept = c10d._new_process_group_helper, list[dist.ProcessGroup]()

    @functools.wraps(usual)
    def make(*args: Any, **kwargs: Any) -> Any:
        made = usual(*args, **kwargs)
        if isinstance(made[0], dist.ProcessGroup):  # else this rank is no member, and has not waited
            kept[:] = [*(group for group in kept if group in c10d._world.pg_map), made[0]]
        return made

    c10d._new_process_group_helper = make


def meet_at(host: str, port: int, size: int) -> None:
    """Make every `init_process_group` of `size` ranks use the store at `host:port`, with keys of its own.

    Scripts often fix an address of their own. Under a launcher that holds the store nothing listens there,
    and they would wait for half an hour.
    """
    module: Any = sys.modules["torch.distributed.rendezvous"]  # the attribute of that name is a function
    usual, calls = inspect.unwrap(module._create_c10d_store), itertools.count()

    def create(
        their_host: str, their_port: int, rank: int, world_size: int, timeout: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if world_size != size:
            return usual(their_host, their_port, rank, world_size, timeout, *args, **kwargs)
        store, number = dist.TCPStore(host, port, size, is_master=False, timeout=timeout), next(calls)
        return dist.PrefixStore(f"onemesh/group/{number}", store) if number else store

    create.__wrapped__ = usual  # type: ignore[attr-defined]
    module._create_c10d_store = create
