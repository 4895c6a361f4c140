"""Find the other ranks under a launcher that is not ours: torchrun, srun, mpirun or Paddle's."""

import errno
import hashlib
import json
import os
import secrets
import socket
import time
from pathlib import Path

import torch.distributed as dist

from onemesh._util.wording import name_ranks
from onemesh.errors import HangError, UnavailableError
from onemesh.job.comm import store as stores
from onemesh.job.environment import LOOPBACK, Identity, address, mpi_job, split_address

_HINT = "check that rank 0 has started, and that MASTER_ADDR and MASTER_PORT lead to its machine"
_LONGEST_ADDRESS = 1024


def open_store(me: Identity, timeout: float) -> dist.Store:
    """The job's store: the launcher's where it has one, else one that rank 0 starts."""
    where, path, alone = address(me), None, _is_alone(me)
    hosts = me.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if where is None:
        path = _address_file(me)
        where = (LOOPBACK if alone else socket.gethostname(), 0) if hosts else _read_address(path, timeout)
    (name, port), hint, deadline = where, _loopback_hint(me) or _HINT, time.monotonic() + timeout
    text = f"{name}:{port}"
    if hosts:
        listener = stores.retry(lambda: _listen(stores.locate(name, alone), port), text, timeout, hint)
        host, store = listener.getsockname()[0], stores.serve(listener)
        if path:
            path.with_suffix(".new").write_text(f"[{host}]:{store.port}")
            path.with_suffix(".new").replace(path)
    else:
        host = stores.retry(
            lambda: stores.probe(stores.locate(name, alone), port, timeout), text, timeout, hint
        )
        store = stores.connect(host, port, deadline - time.monotonic(), hint)
    if interface := "lo" if alone and "LOCAL_WORLD_SIZE" in os.environ else stores.interface_to(host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return store


def meet(store: dist.Store, me: Identity, timeout: float) -> dist.Store:
    """Wait for all ranks, and return a part of `store` that no earlier attempt has written to.

    torchrun keeps one store for all attempts. So each rank shows a new token, and takes rank 0's list for
    this attempt's only when it finds that token in it.
    """
    token, deadline, pause = secrets.token_hex(8), time.monotonic() + timeout, 0.002
    keys = [f"onemesh/token/{rank}" for rank in range(me.size)]
    for key in [*keys, "onemesh/tokens"] if me.rank == 0 else ["onemesh/tokens"]:
        store.compare_set(key, "", "[]")  # reading a key that is not there would block
    store.set(keys[me.rank], token)
    agreed: set[str] = set()
    try:
        while True:
            if me.rank == 0:
                store.set("onemesh/tokens", json.dumps([value.decode() for value in store.multi_get(keys)]))
            tokens = json.loads(store.get("onemesh/tokens"))
            if token in tokens:
                fresh = dist.PrefixStore(f"onemesh/{tokens[0]}", store)
                if fresh.add("met", tokens[0] not in agreed) == me.size:
                    return fresh
                agreed.add(tokens[0])
            if time.monotonic() > deadline:
                missing = [rank for rank, other in enumerate(tokens or ["[]"]) if other == "[]"]
                raise HangError(
                    f"{name_ranks(missing) if missing else 'some'} of {me.size} did not reach om.Run() "
                    f"within {timeout:g} s",
                    hint=_loopback_hint(me) or "see the output of those ranks; every rank must make a Run",
                )
            time.sleep(pause)
            pause = min(1.5 * pause, 0.05 + me.size / 1000)
    finally:
        if me.rank == 0 and me.launcher == "mpirun":
            _address_file(me).unlink(missing_ok=True)


def _is_alone(me: Identity) -> bool:
    """Whether the launcher says that all ranks are on this machine. A pod's variables may not tell."""
    told = me.launcher in ("srun", "mpirun") or {"LOCAL_WORLD_SIZE", "PADDLE_LOCAL_SIZE"} & os.environ.keys()
    return bool(told) and me.local_size == me.size


def _loopback_hint(me: Identity) -> str | None:
    host = os.environ.get("MASTER_ADDR", "").strip()
    if _is_alone(me) or not stores.is_loopback(host):
        return None
    return (
        f"MASTER_ADDR is {host}, which on each machine means that machine itself. On several, set it on all, "
        "rank 0's too, to a name or address of rank 0's machine that the others reach"
    )


def _listen(host: str, port: int) -> socket.socket:
    """Rank 0's listener. An OSError that this lets through is worth another try."""
    try:
        try:
            return stores.listen(host, port)
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:
                raise
            # A router or a service maps the address to this machine.
            return stores.listen(stores.own_address(host), port)
    except socket.gaierror:  # a new pod's name takes a moment
        raise
    except OSError as error:
        raise UnavailableError(
            f"rank 0 cannot listen at {host}:{port} ({error.strerror})",
            hint="set MASTER_ADDR to rank 0's machine and MASTER_PORT to a port that is free there",
        ) from None


def _address_file(me: Identity) -> Path:
    """Where rank 0 leaves its address under mpirun: its session's folder, or one that all machines see."""
    local = os.environ.get("PMIX_SERVER_TMPDIR") if me.local_size == me.size else None
    job = hashlib.sha256(mpi_job(os.environ).encode()).hexdigest()[:16]
    return Path(local or ".", f".onemesh-{job}.address")


def _read_address(path: Path, timeout: float) -> tuple[str, int]:
    deadline = time.monotonic() + timeout
    while path.name not in os.listdir(path.parent):  # a listing, since NFS remembers that a file was missing
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"rank 0 did not leave its address in {path.parent.resolve()} within {timeout:g} s",
                hint="start mpirun in a folder that all share, or pass `-x MASTER_ADDR=<first host>`",
            )
        time.sleep(0.05)
    with path.open(errors="replace") as file:
        return split_address(file.read(_LONGEST_ADDRESS), str(path))
