"""Two launchers as two machines: in network namespaces where that is allowed, else on loopback."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import time

import jobs
import pytest
import torch
from jobs import Job, line_of

from onemesh.job.comm import versions

_NETWORK, _HOST_NAME = 0x40000000, 0x04000000


class Pair:
    """Two machines that reach each other and nothing else. `host` is the first one's address."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.holders = folder, stack, []
        self.host, self.port = "127.0.0.1", jobs.free_port()
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            self._wire()

    def _wire(self):
        holders = []
        for name in ("first", "second"):
            command = ["unshare", "--net", "--uts", "sh", "-c", f"hostname {name} && echo && cat"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            holder = self.stack.enter_context(subprocess.Popen(command, **pipes))
            self.stack.callback(holder.kill)
            if not holder.stdout.readline():
                return
            holders.append(holder.pid)
        self.ip(holders[0], f"link add wire type veth peer name wire netns {holders[1]}")
        for number, pid in enumerate(holders, 1):
            for line in (f"addr add 10.9.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                self.ip(pid, line)
        self.holders, self.host = holders, "10.9.0.1"

    def ip(self, pid, line):
        subprocess.run(
            ["nsenter", "-t", str(pid), "-n", "ip", *line.split()], check=True, capture_output=True
        )

    def start(self, index, *options, nodes=2, before=lambda: None):
        def enter():
            for name, kind in (("net", _NETWORK), ("uts", _HOST_NAME)) if self.holders else ():
                assert (
                    ctypes.CDLL(None).setns(os.open(f"/proc/{self.holders[index]}/ns/{name}", 0), kind) == 0
                )
            before()

        meeting = ("--nodes", nodes, "--rendezvous", f"{self.host}:{self.port}")
        home = {"HOME": str(self.folder / f"home {index}")}  # so the machines share no secret
        job = self.stack.enter_context(
            Job(self.folder, "run", "-n", 2, *meeting, *options, "train.py", before=enter, env=home)
        )
        if index == 0 and not self.holders:  # on one machine, the launcher that is first holds the rendezvous
            jobs.wait_until(job.listens)
        return job

    def on(self, name):
        return f" on {name}" if self.holders else ""


@pytest.fixture
def pair(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Pair(tmp_path, stack)


def test_two_machines_give_one_ranks_weights(pair, tmp_path):
    script = """
        run = om.Run()
        model = run.model(torch.nn.Linear(3, 1).double())
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        rows = torch.utils.data.TensorDataset(torch.randn(23, 3).double())
        for _, (x,) in run.loader(rows, batch_size=6, shuffle=True).steps(20):
            opt.zero_grad()
            run.backward(model(x).sin().mean())
            opt.step()
        print(run.rank, run.local_rank)
        if run.is_main: torch.save(model.state_dict(), f"{run.world_size}.pt")
    """
    jobs.run(tmp_path, script, n=1)
    first, second = pair.start(0), pair.start(1)
    assert (first.wait().code, second.wait().code) == (0, 0), first.err
    assert sorted(first.out.splitlines()) == ["0 0", "1 1"]
    assert sorted(second.out.splitlines()) == ["2 0", "3 1"]
    assert first.err == second.err == ""
    torch.testing.assert_close(
        torch.load(tmp_path / "4.pt"), torch.load(tmp_path / "1.pt"), rtol=1e-9, atol=0
    )


def test_an_error_on_the_second_machine_is_reported_on_the_first_and_restarts_both(pair, tmp_path):
    jobs.write(tmp_path, "run = om.Run()\nassert RANK != 3, 'bad disk'\nrun.barrier()")
    first, second = pair.start(0, "--restarts", 1), pair.start(1, "--restarts", 1)
    assert (first.wait().code, second.wait().code) == (1, 1)
    assert first.err.startswith(
        f"onemesh: rank 3{pair.on('second')} failed at {line_of(tmp_path, 'bad disk')}"
    )
    assert first.err.count("AssertionError: bad disk") == 2
    assert first.err.count("starting again") == 1
    assert first.err == second.err
    assert first.processes() == second.processes() == []


def test_the_machine_with_another_version_is_named(pair, tmp_path):
    jobs.write(tmp_path, "print('ran')")
    older = {**versions.mine(), "torch": "2.11.0"}
    first, second = pair.start(0), pair.start(1, before=lambda: setattr(versions, "mine", lambda: older))
    name = "second" if pair.holders else socket.gethostname()
    for job in (first, second):
        assert (job.wait().code, job.out) == (2, "")
        assert f"torch is 2.11.0 on {name} (ranks 2-3) and {torch.__version__} on" in job.err


def test_a_machine_that_never_comes_is_an_error_within_the_timeout(pair, tmp_path):
    jobs.write(tmp_path, "print('ran')")
    started, first = time.time(), pair.start(0, "--timeout", 2)
    assert (first.wait().code, first.out) == (2, "")
    assert first.err.startswith("onemesh: HangError: the job needs 2 machines, but 1 (")
    assert len(first.err.splitlines()) == 2
    assert first.ended_at - started < 2 + 4


@pytest.mark.parametrize("listens", [False, True], ids=["nothing listens", "another program listens"])
def test_a_wrong_address_is_an_error_within_the_timeout(tmp_path, listens):
    jobs.write(tmp_path, "print('ran')")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listens:
            held.listen()
        where, started = f"127.0.0.1:{held.getsockname()[1]}", time.time()
        with Job(tmp_path, "run", "--nodes", 2, "--rendezvous", where, "--timeout", 2, "train.py") as job:
            assert (job.wait().code, job.out) == (2, "")
    said = f"what listens at {where} is not" if listens else f"nothing answered at {where} within 2 s"
    assert job.err.startswith(f"onemesh: UnavailableError: {said}")
    assert len(job.err.splitlines()) == 2
    assert job.ended_at - started < 2 + 4


def test_machines_that_differ_in_their_number_are_told(pair, tmp_path):
    jobs.write(tmp_path, "print('ran')")
    first, second = pair.start(0), pair.start(1, nodes=3)
    assert second.wait().code == 2
    assert "has --nodes 2, but this machine has 3" in second.err
    os.killpg(first.pid, signal.SIGINT)
    assert (first.wait().code, first.err) == (130, "onemesh: interrupted\n")


ENDLESS = "run = om.Run()\nprint('up')\nwhile True: run.barrier(); time.sleep(0.05)"


def test_the_loss_of_the_first_machine_ends_the_second_with_one_report(pair, tmp_path):
    jobs.write(tmp_path, ENDLESS)
    first, second = pair.start(0), pair.start(1)
    jobs.wait_until(lambda: second.out)
    os.killpg(first.pid, signal.SIGKILL)
    assert second.wait().code == 1
    assert second.err.startswith(f"onemesh: lost the machine at {pair.host}:{pair.port}")
    assert len(second.err.splitlines()) == 2
    assert second.processes() == []


def test_a_silent_network_ends_both_machines(pair, tmp_path):
    jobs.write(tmp_path, ENDLESS)
    first, second = pair.start(0, "--timeout", 4), pair.start(1, "--timeout", 4)
    jobs.wait_until(lambda: second.out)
    time.sleep(0.5)
    if pair.holders:
        pair.ip(pair.holders[1], "link set wire down")
    else:
        os.killpg(second.pid, signal.SIGSTOP)
    assert first.wait().code == 1
    assert f"ranks 2-3{pair.on('second')}: not answering" in first.err
    if not pair.holders:
        os.killpg(second.pid, signal.SIGCONT)
    assert second.wait().code == 1
    assert first.processes() == second.processes() == []
