"""Where the stores listen, and what they are trusted with. Names are made up, and lead to loopback."""

import base64
import concurrent.futures
import os
import pickle
import socket
import types

import jobs
import psutil
import pytest
from ranks import error_of
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousStateError

from onemesh._torch import elastic
from onemesh.job.comm import bootstrap
from onemesh.job.comm import store as stores
from onemesh.job.environment import Identity
from onemesh.job.launcher.options import Options
from onemesh.job.launcher.rendezvous import Machines


@pytest.fixture
def names(monkeypatch):
    """`own` is this machine's name as Debian maps it. The look-up fails while `failures` has entries."""
    failures, real = [], socket.getaddrinfo

    def look_up(host, *args, **kwargs):
        if host == "own" and failures:
            raise socket.gaierror(socket.EAI_AGAIN, failures.pop())
        return real("127.0.1.1" if host == "own" else host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "GLOO_SOCKET_IFNAME"})
    interfaces(monkeypatch, None, lo="127.0.0.1")
    return failures


def interfaces(monkeypatch, default, **addresses):
    links = {name: [types.SimpleNamespace(family=socket.AF_INET, address=a)] for name, a in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: links)
    monkeypatch.setattr(stores, "_default_interface", lambda: default)


def listening():
    return {link.laddr for link in psutil.Process().net_connections() if link.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("host", ["own", "0.0.0.0"])
def test_a_name_without_a_network_address_stands_for_one_interface(names, monkeypatch, host):
    interfaces(monkeypatch, "eth0", lo="127.0.0.1", eth0="192.0.2.1", ib0="192.0.2.9")
    assert (stores.locate(host), stores.locate("localhost")) == ("192.0.2.1", "localhost")
    assert stores.is_loopback(stores.locate(host, alone=True))
    interfaces(monkeypatch, None, lo="127.0.0.1", eth0="192.0.2.1", ib0="192.0.2.9")
    assert "has several: 192.0.2.1, 192.0.2.9" in error_of(lambda: stores.locate(host))
    os.environ["GLOO_SOCKET_IFNAME"] = "ib0"
    assert stores.locate(host) == "192.0.2.9"


def test_the_rendezvous_is_hosted_at_one_address_though_the_first_look_ups_fail(names):
    names += ["not yet"] * 2
    machines = Machines(Options(1, timeout=20), ("own", port := jobs.free_port()))
    try:
        before = listening()
        address, ranks_port = machines.meet().master
        assert listening() - before == {("127.0.0.1", port), (address, ranks_port)}
        assert address == "127.0.0.1"
        assert not names
    finally:
        machines.close()


def test_rank_0_listens_at_its_own_address_behind_a_service_though_the_first_look_ups_fail(
    names, monkeypatch
):
    def listen(host, port, real=stores.listen):
        if host == "service":
            raise OSError(99, "Cannot assign requested address")
        return real(host, port)

    def locate(host, alone, real=stores.locate):
        return real(host, alone) and "service"

    names += ["not yet"] * 2
    monkeypatch.setattr(stores, "listen", listen)
    monkeypatch.setattr(stores, "locate", locate)
    monkeypatch.setattr(stores, "own_address", lambda host: "127.0.0.3")
    os.environ.update(MASTER_ADDR="own", MASTER_PORT=str(jobs.free_port()))
    store = bootstrap.open_store(Identity(0, 2, 0, 2, "torchrun"), 20)
    assert {ip for ip, port in listening() if port == store.port} == {"127.0.0.3"}


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("here", [1, 2])
def test_localhost_is_blamed_where_the_job_has_several_machines(names, rank, here):
    me = Identity(rank, 2, rank % here, here, "srun")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1] if rank else jobs.free_port()
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
        said = error_of(lambda: bootstrap.meet(bootstrap.open_store(me, 0.1), me, 0.1))
    assert ("on each machine means that machine itself" in said) == (here == 1)


def test_the_rendezvous_keeps_json_and_reads_no_pickle(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    store = stores.serve(stores.listen("127.0.0.1"))
    handler = elastic.make_handler(store, "0", True, (1, 1), 20, 1)
    try:
        assert handler.next_rendezvous().world_size == 1
    finally:
        handler.leave()
    assert base64.b64decode(store.get("torch.rendezvous.0")).startswith(b'{"round": 0')
    store.set("torch.rendezvous.1", base64.b64encode(pickle.dumps(Marker())).decode())
    with pytest.raises(RendezvousStateError):
        elastic.make_handler(store, "1", True, (1, 1), 20, 1).next_rendezvous()
    assert not (tmp_path / "ran").exists()


def test_a_spare_that_comes_first_does_not_take_the_hosts_place():
    store = stores.serve(stores.listen("127.0.0.1"))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        spare = pool.submit(elastic.make_handler, store.clone(), "0", False, (1, 1), 20, 1)
        assert not concurrent.futures.wait([spare], 0.3).done
        host = elastic.make_handler(store, "0", True, (1, 1), 20, 1)
        assert host.next_rendezvous().rank == 0
        host.shutdown()
        with pytest.raises(RendezvousClosedError):
            spare.result().next_rendezvous()
