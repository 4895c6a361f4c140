"""torch elastic's agent loop and rendezvous, behind hooks of our own."""

import abc
import dataclasses
import datetime
import json
import os
import pickle
import signal
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.events import Event, EventSource
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousStateError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
    _NodeDesc,
    _RendezvousState,
)


class ElasticLoop(SimpleElasticAgent):
    """Elastic's loop: meet, number the ranks, start them, watch, and start again when the handler says so."""

    def __init__(self, handler: RendezvousHandler, n: int) -> None:
        # `poll` does the waiting. Whether to restart is decided once for all machines, not by each agent.
        super().__init__(
            WorkerSpec("rank", n, handler, entrypoint="rank", max_restarts=0, monitor_interval=1e-6)
        )

    @abc.abstractmethod
    def start(self, group: WorkerGroup) -> None:
        """Start this machine's ranks."""

    @abc.abstractmethod
    def poll(self) -> bool:
        """Watch the ranks for a moment. False once the job is over."""

    @abc.abstractmethod
    def stop(self) -> None:
        """End the ranks, if any run."""

    def drop_store(self) -> None:
        """Let go of the rendezvous' store, whose server lasts as long as anything holds it."""
        self.get_worker_group().store = self._store = None

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self.start(worker_group)
        return {}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        return RunResult(WorkerState.HEALTHY if self.poll() else WorkerState.FAILED)

    def _stop_workers(self, worker_group: WorkerGroup, *args: Any, **kwargs: Any) -> None:
        self.stop()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, *args: Any, **kwargs: Any) -> None:
        self.stop()

    def _construct_event(self, state: str, source: EventSource, *args: Any, **kwargs: Any) -> Event:
        # Elastic's own asks DNS for this machine's name at every event, which nobody reads.
        return Event(state, source)


class _JsonBackend(C10dRendezvousBackend):
    """Keeps the state as JSON. Elastic unpickles what it is given, and anyone may write to a store."""

    def get_state(self) -> tuple[bytes, Any] | None:
        found = super().get_state()
        return found and (_pickled(found[0]), found[1])

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, Any, bool] | None:
        fields = vars(pickle.loads(state))  # this process has just pickled it
        found = super().set_state(json.dumps({name: _plain(x) for name, x in fields.items()}).encode(), token)
        return found and (_pickled(found[0]), found[1], found[2])


def _plain(x: Any) -> Any:
    if isinstance(x, _NodeDesc):
        return ["node", *dataclasses.astuple(x)]
    if isinstance(x, datetime.datetime):
        return ["time", x.isoformat()]
    if isinstance(x, dict):
        return ["dict", *(["pair", _plain(key), _plain(value)] for key, value in x.items())]
    return ["set", *map(_plain, x)] if isinstance(x, set) else x


_MAKERS: dict[str, Callable[..., Any]] = {
    "node": _NodeDesc,
    "time": datetime.datetime.fromisoformat,
    "pair": lambda *pair: pair,
    "dict": lambda *pairs: dict(pairs),
    "set": lambda *members: set(members),
}


def _pickled(text: bytes) -> bytes:
    def made(x: Any) -> Any:
        return _MAKERS[x[0]](*map(made, x[1:])) if isinstance(x, list) else x

    state = _RendezvousState()
    try:
        fields = json.loads(text)
        vars(state).update({name: made(fields[name]) for name in vars(state)})
    except (ValueError, LookupError, TypeError, RecursionError):
        raise RendezvousStateError("its state was not written by this version of onemesh") from None
    return pickle.dumps(state)


def dynamic_rendezvous(
    store: dist.Store,
    name: str,
    order: str,
    nodes: tuple[int, int],
    seconds: tuple[float, float],
    serve: Callable[[], dist.TCPStore],
) -> DynamicRendezvousHandler:
    """Elastic's rendezvous for the least and most `nodes`, which waits `seconds` for the least and the rest.

    Machines are numbered by their `order`. The first calls `serve` for the ranks' store, where elastic's own
    would listen on every interface.
    """

    class Handler(DynamicRendezvousHandler):
        def _create_tcp_store_server(self, master_addr: str, master_port: int) -> dist.TCPStore:
            return serve()

    os.environ.pop("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", None)
    join, last_call = (datetime.timedelta(seconds=value) for value in seconds)
    backend = _JsonBackend(store, name)
    handler: DynamicRendezvousHandler = Handler.from_backend(
        name, store, backend, *nodes, local_addr=order, timeout=RendezvousTimeout(join, last_call)
    )
    return handler


def leave(handler: DynamicRendezvousHandler) -> None:
    """End a handler's thread, without closing the rendezvous for the other machines."""
    handler._stop_heartbeats()
