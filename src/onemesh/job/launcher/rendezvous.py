"""How the machines of a job meet and number their ranks, before each attempt."""

import contextlib
import datetime
import itertools
import json
import secrets
import socket
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousError,
    RendezvousGracefulExitError,
    RendezvousStateError,
    RendezvousTimeoutError,
)

from onemesh._torch import elastic
from onemesh.errors import HangError, InvalidArgumentError, RankError, UnavailableError
from onemesh.job.comm import secret, versions
from onemesh.job.comm import store as stores
from onemesh.job.environment import LOOPBACK
from onemesh.job.launcher.options import Options
from onemesh.job.monitor.status import DEFAULT_TIMEOUT

_HINT = "every machine needs the same --rendezvous, which names one of them and a port that is open there"
_LOOPBACK_HINT = (
    "on each machine, this address means that machine itself. On several, give all a --rendezvous with a "
    "name or address that the others reach"
)
_ROLL_CALL = 10.0  # seconds for each machine that elastic has counted to show that it is alive
_LAST_CALL = 5.0  # seconds that the least number of machines wait for more


class Attempt(NamedTuple):
    """One start of a job's ranks.

    Attributes:
        master: The host and port of the ranks' store. Each attempt has a new one.
        ranks: Each machine's ranks.
        machine: This machine's index in `ranks`.
        store: A connection to the store that the launchers share; None if there is only one.
    """

    master: tuple[str, int]
    ranks: list[range]
    machine: int = 0
    store: dist.Store | None = None


class OneMachine:
    """A job on this machine alone, which listens only on loopback.

    Attributes:
        name: A random name for the job.
        attempt: The number of the current attempt, from 0.
    """

    def __init__(self, n: int) -> None:
        self.name, self.attempt = secrets.token_hex(8), -1
        self._n = n
        self._ranks_store: dist.Store | None = None

    def meet(self) -> Attempt:
        """Begin the next attempt."""
        self.attempt += 1
        return Attempt((LOOPBACK, self._serve_ranks(LOOPBACK)), [range(self._n)])

    def variables(self) -> dict[str, str]:
        """Defaults that keep the ranks' sockets on the right interface, and strangers out of their calls."""
        return {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", secret.VARIABLE: secret.new()}

    def has_newcomer(self) -> bool:
        """Whether a machine waits to join the running job."""
        return False

    def close(self) -> None:
        self._ranks_store = None

    def _serve_ranks(self, address: str) -> int:
        self._ranks_store = store = stores.serve(stores.listen(address))
        return store.port


class Machines(OneMachine):
    """A job on several machines. The host, which `--rendezvous` names, has the stores and the first ranks.

    Each attempt is an elastic rendezvous of its own, so that none waits for a lost machine's entry to expire.
    """

    def __init__(self, options: Options, address: tuple[str, int]) -> None:
        super().__init__(options.n)
        self._host, self._port = address
        self._address = self._host  # in numbers, once it is known, so that the name is looked up no more
        self._nodes = options.nodes
        self._timeout = min(options.timeout or DEFAULT_TIMEOUT, stores.FOREVER.total_seconds())
        self._hint = _LOOPBACK_HINT if stores.is_loopback(self._host) else _HINT
        self._store: dist.TCPStore | None = None
        self._handler: elastic.Handler | None = None
        self._is_host = False

    def meet(self) -> Attempt:
        deadline = time.monotonic() + self._timeout
        store = self._store = self._store or self._open()
        try:
            while True:
                left = max(deadline - time.monotonic(), 0.1)
                try:
                    return stores.with_timeout(left + 3, self._join_next, store, left)
                except (RendezvousClosedError, RendezvousGracefulExitError):
                    deadline = time.monotonic() + self._timeout  # a spare waits for the next attempt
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
        if least < most and self._handler:
            with contextlib.suppress(TimeoutError):
                return stores.with_timeout(1, self._handler.num_nodes_waiting) > 0
        return False

    def close(self) -> None:
        if self._handler:
            with contextlib.suppress(TimeoutError):  # its thread may be in a call to a store that is silent
                stores.with_timeout(0.5, self._handler.leave)
        self._store = self._handler = None
        super().close()

    def _listen_or_find(self) -> socket.socket | None:
        """A listener at the rendezvous, or None if there is one already."""
        host = stores.locate(self._host)
        try:
            listener = stores.listen(host, self._port)
        except OSError:  # the address is another machine's, or another launcher here has taken it
            self._address = stores.probe(host, self._port, self._timeout)
            return None
        self._address = listener.getsockname()[0]
        return listener

    def _open(self) -> dist.TCPStore:
        """Serve the launchers' store, or connect to it and check that it is this job's."""
        deadline, where = time.monotonic() + self._timeout, f"{self._host}:{self._port}"
        if listener := stores.retry(self._listen_or_find, where, self._timeout, self._hint):
            store, self._is_host = stores.serve(listener), True
            store.set("onemesh/job", json.dumps([self.name, self._nodes]))
            return store
        store = stores.connect(self._address, self._port, deadline - time.monotonic(), _HINT)
        try:
            self.name, nodes = json.loads(
                stores.with_timeout(min(self._timeout, 10), store.get, "onemesh/job")
            )
        except (TimeoutError, dist.DistError):
            message = f"the store at {where} belongs to another program"
            raise UnavailableError(message, hint="choose another port") from None
        if tuple(nodes) != self._nodes:
            raise InvalidArgumentError(
                f"the job at {where} has --nodes {_span(*nodes)}, but this machine has {_span(*self._nodes)}",
                hint="give all the same; two jobs need two ports",
            )
        return store

    def _join_next(self, store: dist.TCPStore, seconds: float) -> Attempt:
        """Take part in the rendezvous that the host opens next."""
        if self._handler:
            self._handler.leave()
        if self._is_host:
            self.attempt += 1
            store.set("onemesh/attempt", str(self.attempt))
            if self._handler:
                self._handler.shutdown()  # sends those that waited on to the new attempt
        else:
            while (number := int(store.get("onemesh/attempt"))) <= self.attempt:
                time.sleep(0.05)
            self.attempt = number
        store.append(f"onemesh/came/{self.attempt}", f"{socket.gethostname()}\n")  # type: ignore[attr-defined]
        self._handler = elastic.make_handler(
            store, str(self.attempt), self._is_host, self._nodes, seconds, min(_LAST_CALL, self._timeout / 2)
        )
        met = self._handler.next_rendezvous()
        return self._call_roll(met.store, met.rank, met.world_size)

    def _call_roll(self, store: dist.Store, index: int, count: int) -> Attempt:
        """All-gather each machine's name, number of ranks and versions, and the port of the ranks' store.

        Elastic also counts a machine that died while it waited. If one does not answer, all meet again.
        """

        def all_gather(name: str, value: object, seconds: float) -> list[Any]:
            keys = [f"{name}/{machine}" for machine in range(count)]
            store.set(keys[index], json.dumps(value))
            store.wait(keys, datetime.timedelta(seconds=seconds))
            return list(map(json.loads, store.multi_get(keys)))

        mine = (
            socket.gethostname(),
            self._n,
            versions.mine(),
            self._is_host and self._serve_ranks(self._address),
        )
        try:
            hosts, sizes, installed, ports = zip(*all_gather("machine", mine, _ROLL_CALL), strict=True)
        except dist.DistStoreError:
            raise RendezvousClosedError from None
        ranks = list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
        try:
            versions.refuse(versions.differences(list(zip(hosts, ranks, installed, strict=True))))
        except RankError:
            with contextlib.suppress(dist.DistError):  # the store ends with the host, so all must have read
                all_gather("read", None, 2)
            raise
        # Scripts write `tcp://{MASTER_ADDR}:...`, which an IPv6 address in numbers would break.
        master = self._host if ":" in self._address else self._address, ports[0]
        return Attempt(master, ranks, index, store.clone() if count > 1 else None)  # type: ignore[attr-defined]

    def _too_few(self, store: dist.Store) -> HangError:
        came: Sequence[str] = []
        with contextlib.suppress(TimeoutError, RuntimeError):
            came = stores.with_timeout(1, store.get, f"onemesh/came/{self.attempt}").decode().split()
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
