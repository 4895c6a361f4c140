"""Serve a `TCPStore` at one address only, and connect to one without hanging."""

import contextlib
import datetime
import functools
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch.distributed as dist

from onemesh.errors import UnavailableError
from onemesh.job.environment import LOOPBACK

T = TypeVar("T")

# The monitor ends a job that stalls, so torch's own timeouts must not. It is below 2**31 ms, poll's limit.
FOREVER = datetime.timedelta(days=20)


def is_loopback(host: str) -> bool:
    """Whether `host` can mean no other machine. A machine's own name does not count, whatever it maps to."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def locate(host: str, alone: bool = False) -> str:
    """The address at which to serve or find a store that the user has put at `host`. Usually that is `host`.

    Debian maps a machine's own name to loopback, and `0.0.0.0` would be every interface. Both then stand for
    the address that gloo is to use, or for loopback if the job is `alone` on this machine.
    """
    address = ipaddress.ip_address(_resolve(host, 0)[1][0])
    if is_loopback(host) or not (address.is_loopback or address.is_unspecified):
        return host
    if alone:
        return str(address) if address.is_loopback else LOOPBACK
    links = {
        name: link.address
        for name, each in psutil.net_if_addrs().items()
        for link in reversed(each)
        if link.family == socket.AF_INET
    }
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0] or _default_interface()
    found = [links[chosen]] if chosen in links else [each for each in links.values() if not is_loopback(each)]
    if len(found) > 1:
        raise UnavailableError(
            f"{host} names no network address here, and this machine has several: {', '.join(found)}",
            hint="name the one that the other machines reach, or set GLOO_SOCKET_IFNAME to its interface",
        )
    return found[0] if found else LOOPBACK


def listen(host: str, port: int = 0) -> socket.socket:
    """A socket that listens at `host` alone, where torch would listen on every interface."""
    family, where = _resolve(host, port)
    return socket.create_server(where, family=family, backlog=4096)


def serve(listener: socket.socket) -> dist.TCPStore:
    """A store that takes over `listener`, and lasts as long as the returned object."""
    host, port = listener.getsockname()[:2]
    return dist.TCPStore(
        host, port, None, True, FOREVER, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def retry(attempt: Callable[[], T], where: str, timeout: float, hint: str) -> T:
    """Repeat an `attempt` at the address `where` while it raises OSError. A name may not resolve at first."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while True:
        try:
            return attempt()
        except OSError as error:
            if time.monotonic() + pause > deadline:
                message = f"nothing answered at {where} within {timeout:g} s ({error.strerror or error})"
                raise UnavailableError(message, hint=hint) from None
        time.sleep(pause)
        pause = min(2 * pause, 0.5)


def probe(host: str, port: int, timeout: float) -> str:
    """The address at which something listens, or OSError. torch's attempts would print C++ stacks."""
    with socket.create_connection((host, port), min(timeout, 5)) as connection:
        return str(connection.getpeername()[0])


def connect(host: str, port: int, timeout: float, hint: str) -> dist.TCPStore:
    """A client of the store that listens at `host:port`."""
    limit = max(timeout, 2)
    client = functools.partial(dist.TCPStore, host, port, timeout=datetime.timedelta(seconds=limit + 5))
    try:
        store = with_timeout(limit, client)
    except (TimeoutError, RuntimeError):
        raise UnavailableError(f"what listens at {host}:{port} is not this job's store", hint=hint) from None
    store.set_timeout(FOREVER)
    return store


def with_timeout(seconds: float, work: Callable[..., T], *args: Any) -> T:
    """`work(*args)`, or TimeoutError. A store's calls block for good when its host falls silent."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work(*args))
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="onemesh-store", daemon=True)
    thread.start()
    thread.join(seconds)
    if errors:
        raise errors[0]
    if not results:
        raise TimeoutError
    return results[0]


def own_address(host: str) -> str:
    """This machine's address on the way to `host`."""
    family, where = _resolve(host, 9)
    with socket.socket(family, socket.SOCK_DGRAM) as unused:
        unused.connect(where)  # asks the routing table; nothing is sent
        return str(unused.getsockname()[0])


def interface_to(host: str) -> str | None:
    """The network interface that leads to `host`. gloo would go by this machine's name, often to loopback."""
    try:
        mine = own_address(host)
    except OSError:
        return None
    if is_loopback(mine):
        return "lo"
    found = (name for name, links in psutil.net_if_addrs().items() if mine in {a.address for a in links})
    return next(found, None)


def _default_interface() -> str | None:
    with contextlib.suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        return next((name for name, destination, *_ in routes if destination == "00000000"), None)
    return None


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """The host's first address, of IPv4 if it has one."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, _, _, _, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, where
