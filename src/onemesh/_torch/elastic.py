"""torch elastic's rendezvous, made to unpickle nothing from a peer and to open no listener of its own.

Elastic has an option for neither.
"""

import dataclasses
import datetime
import json
import os
import pickle
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousStateError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
    _NodeDesc,
    _RendezvousState,
)

_FROM_JSON: dict[str, Callable[..., Any]] = {
    "node": _NodeDesc,
    "time": datetime.datetime.fromisoformat,
    "pair": lambda *pair: pair,
    "dict": lambda *pairs: dict(pairs),
    "set": lambda *members: set(members),
}


class Handler(DynamicRendezvousHandler):
    """One machine's part in one rendezvous."""

    def leave(self) -> None:
        """End the keep-alive thread. The public `shutdown` would also close the rendezvous for the others."""
        self._stop_heartbeats()

    def _create_tcp_store_server(self, master_addr: str, master_port: int) -> Any:
        return self._store  # elastic's own would listen on every interface


def make_handler(
    store: dist.TCPStore, name: str, is_host: bool, nodes: tuple[int, int], join: float, last_call: float
) -> Handler:
    """A handler in whose rendezvous the store's host is machine 0. On the others, it waits for the host.

    Args:
        store: Where the machines meet.
        name: That of the rendezvous.
        is_host: Whether this machine serves `store`.
        nodes: The least and the most machines.
        join: Seconds to wait for the least.
        last_call: Seconds to wait for the rest.
    """
    os.environ.pop("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", None)
    backend = _JsonBackend(store, name)
    while not is_host and backend.get_state() is None:  # else spares could take all places before the host
        time.sleep(0.05)
    order = "0" if is_host else f"1 {socket.gethostname()} {os.getpid()} {secrets.token_hex(4)}"
    timeout = RendezvousTimeout(datetime.timedelta(seconds=join), datetime.timedelta(seconds=last_call))
    handler: Handler = Handler.from_backend(name, store, backend, *nodes, local_addr=order, timeout=timeout)
    return handler


class _JsonBackend(C10dRendezvousBackend):
    """Keeps the state as JSON. Elastic unpickles what it is given, and anyone may write to a store."""

    def get_state(self) -> tuple[bytes, Any] | None:
        found = super().get_state()
        return found and (_to_pickle(found[0]), found[1])

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, Any, bool] | None:
        fields = vars(pickle.loads(state))  # this process has just pickled it
        found = super().set_state(json.dumps({k: _to_json(x) for k, x in fields.items()}).encode(), token)
        return found and (_to_pickle(found[0]), found[1], found[2])


def _to_json(x: Any) -> Any:
    if isinstance(x, _NodeDesc):
        return ["node", *dataclasses.astuple(x)]
    if isinstance(x, datetime.datetime):
        return ["time", x.isoformat()]
    if isinstance(x, dict):
        return ["dict", *(["pair", _to_json(key), _to_json(value)] for key, value in x.items())]
    return ["set", *map(_to_json, x)] if isinstance(x, set) else x


def _to_pickle(text: bytes) -> bytes:
    def build(x: Any) -> Any:
        return _FROM_JSON[x[0]](*map(build, x[1:])) if isinstance(x, list) else x

    state = _RendezvousState()
    try:
        fields = json.loads(text)
        vars(state).update({name: build(fields[name]) for name in vars(state)})
    except (ValueError, LookupError, TypeError, RecursionError):
        raise RendezvousStateError("its state was not written by this version of onemesh") from None
    return pickle.dumps(state)
