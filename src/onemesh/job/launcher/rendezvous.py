"""How the machines of a job meet, for each attempt."""

import contextlib
import datetime
import json
import os
import secrets
import socket
import time
from collections.abc import Sequence

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousError,
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStateError,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

from onemesh._torch.elastic import dynamic_rendezvous, leave
from onemesh.errors import HangError, InvalidArgumentError, UnavailableError
from onemesh.job.comm import secret
from onemesh.job.comm import store as stores
from onemesh.job.environment import LOOPBACK
from onemesh.job.launcher.options import Options
from onemesh.job.monitor.status import DEFAULT_TIMEOUT

_HINT = "every machine needs the same --rendezvous, which names one of them and a port that is open there"
_LOOPBACK_HINT = (
    "on each machine, this address means that machine itself. On several, give all a --rendezvous with a "
    "name or address that the others reach"
)
_ROLL_CALL = datetime.timedelta(seconds=10)
_LAST_CALL = 5.0  # seconds that the least number of machines wait for more


class OneMachine(RendezvousHandler):
    """A job on this machine alone. Each attempt gets a new store, on a free port of loopback.

    Attributes:
        again: Makes elastic's loop start the ranks anew.
        attempt: How many times the job has been started anew.
        name: A name for the job.
    """

    def __init__(self) -> None:
        self.again, self.attempt, self.name = False, -1, secrets.token_hex(8)
        self._server: dist.Store | None = None

    def next_rendezvous(self) -> RendezvousInfo:
        self.again, self.attempt = False, self.attempt + 1
        self._server = store = stores.serve(stores.listen(LOOPBACK))
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(LOOPBACK, store.port))

    def variables(self) -> dict[str, str]:
        """What keeps the ranks' own sockets on the right interface, and strangers out of their calls."""
        return {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", secret.VARIABLE: secret.new()}

    def has_newcomer(self) -> bool:
        """Whether a machine waits to join the running job."""
        return False

    def num_nodes_waiting(self) -> int:
        return int(self.again)

    def shutdown(self) -> bool:
        self._server = None
        return True

    def get_backend(self) -> str:
        return "onemesh"

    def get_run_id(self) -> str:
        return self.name

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        self.shutdown()


class Machines(OneMachine):
    """A job on several machines. The one that `--rendezvous` names holds the stores, and the first ranks.

    Each attempt is a rendezvous of its own, so that no machine has to outwait a lost one's traces.
    """

    def __init__(self, options: Options, address: tuple[str, int]) -> None:
        super().__init__()
        self._host, self._port = address
        self._address = self._host  # in numbers, once it is known, so that the name is looked up no more
        self._nodes = options.nodes
        self._timeout = min(options.timeout or DEFAULT_TIMEOUT, stores.FOREVER.total_seconds())
        self._hint = _LOOPBACK_HINT if stores.is_loopback(self._host) else _HINT
        self._store: dist.Store | None = None
        self._handler: DynamicRendezvousHandler | None = None
        self._is_host = False

    def next_rendezvous(self) -> RendezvousInfo:
        deadline = time.monotonic() + self._timeout
        store = self._store = self._store or self._open()
        self.again, ended = False, self.attempt
        try:
            while True:
                left = max(deadline - time.monotonic(), 0.1)
                try:
                    return stores.within(left + 3, lambda: self._meet(store, ended, left))  # noqa: B023
                except (RendezvousClosedError, RendezvousGracefulExitError):
                    # A spare waits for the next attempt.
                    ended, deadline = self.attempt, time.monotonic() + self._timeout
        except (RendezvousTimeoutError, TimeoutError):
            raise self._too_few(store) from None
        except RendezvousStateError:
            raise UnavailableError(
                f"the rendezvous at {self._host}:{self._port} holds what this onemesh did not write",
                hint="install the same onemesh on every machine, and keep other programs from that port",
            ) from None
        except (RendezvousError, dist.DistError):
            raise UnavailableError(
                f"the machine at {self._host}:{self._port} ended before this one could join the job",
                hint="its own output says why",
            ) from None

    def variables(self) -> dict[str, str]:
        interface = stores.interface_to(self._address)
        return {"GLOO_SOCKET_IFNAME": interface} if interface else {}

    def has_newcomer(self) -> bool:
        least, most = self._nodes
        return least < most and self._handler is not None and self._handler.num_nodes_waiting() > 0

    def shutdown(self) -> bool:
        if handler := self._handler:
            with contextlib.suppress(TimeoutError):  # its thread may be in a call to a store that is silent
                stores.within(0.5, lambda: leave(handler))
        self._store = self._handler = None
        return super().shutdown()

    def _host_or_find(self) -> socket.socket | None:
        """A listener at the rendezvous, or None if there is one already."""
        host = stores.locate(self._host)
        try:
            listener = stores.listen(host, self._port)
        except OSError:  # the address is another machine's, or another launcher here has taken it
            self._address = stores.knock(host, self._port, self._timeout)
            return None
        self._address = listener.getsockname()[0]
        return listener

    def _open(self) -> dist.Store:
        deadline = time.monotonic() + self._timeout
        listener = stores.persist(self._host_or_find, self._host, self._port, self._timeout, self._hint)
        if listener is None:
            store = stores.connect(self._address, self._port, deadline - time.monotonic(), _HINT)
        else:
            store, self._is_host = stores.serve(listener), True
            store.set("onemesh/job", json.dumps([self.name, self._nodes]))
        try:
            self.name, nodes = json.loads(
                stores.within(min(self._timeout, 10), lambda: store.get("onemesh/job"))
            )
        except (TimeoutError, dist.DistError):
            message = f"the store at {self._host}:{self._port} belongs to another program"
            raise UnavailableError(message, hint="choose another port") from None
        if tuple(nodes) != self._nodes:
            theirs, mine = (_span(*span) for span in (nodes, self._nodes))
            message = (
                f"the job at {self._host}:{self._port} has --nodes {theirs}, but this machine has {mine}"
            )
            raise InvalidArgumentError(message, hint="give all the same; two jobs need two ports")
        return store

    def _meet(self, store: dist.Store, ended: int, seconds: float) -> RendezvousInfo:
        if self._handler:
            leave(self._handler)
        if self._is_host:
            self.attempt = ended + 1
            store.set("onemesh/attempt", str(self.attempt))
            if self._handler:
                self._handler.shutdown()  # sends those that waited on to the new attempt
        else:
            while (attempt := int(store.get("onemesh/attempt"))) <= ended:
                time.sleep(0.05)
            self.attempt = attempt
        store.append(f"onemesh/came/{self.attempt}", f"{socket.gethostname()}\n")  # type: ignore[attr-defined]
        order = "0" if self._is_host else f"1 {socket.gethostname()} {os.getpid()} {secrets.token_hex(4)}"
        times = (seconds, min(_LAST_CALL, self._timeout / 2))
        self._handler = dynamic_rendezvous(store, str(self.attempt), order, self._nodes, times, self._serve)
        met = self._handler.next_rendezvous()
        # Elastic counts a machine that died while it waited, and would then wait for it without end.
        met.store.set(f"present/{met.rank}", "")
        try:
            met.store.wait([f"present/{rank}" for rank in range(met.world_size)], _ROLL_CALL)
        except dist.DistStoreError:
            raise RendezvousClosedError from None
        assert met.bootstrap_store_info is not None
        # Scripts write `tcp://{MASTER_ADDR}:...`, which an IPv6 address in numbers would break.
        host = self._host if ":" in self._address else self._address
        where = RendezvousStoreInfo(host, met.bootstrap_store_info.master_port)
        return RendezvousInfo(met.store, met.rank, met.world_size, where)

    def _serve(self) -> dist.TCPStore:
        self._server = store = stores.serve(stores.listen(self._address))
        return store

    def _too_few(self, store: dist.Store) -> HangError:
        came: Sequence[str] = []
        with contextlib.suppress(TimeoutError, RuntimeError):
            came = stores.within(1, lambda: store.get(f"onemesh/came/{self.attempt}")).decode().split()
        least, most = self._nodes
        where = f"{self._host}:{self._port}" + (f" ({self._address})" if self._address != self._host else "")
        if len(came) > most:
            return HangError(
                f"the job at {where} already has its {most} machines", hint="two jobs need two ports"
            )
        names = f" ({', '.join(came)})" if came else ""
        return HangError(
            f"the job needs {least} machines, but {len(came) or 'too few'}{names} came to {where} "
            f"within {self._timeout:g} s",
            hint=self._hint,
        )


def _span(least: int, most: int) -> str:
    return str(least) if least == most else f"{least}:{most}"
