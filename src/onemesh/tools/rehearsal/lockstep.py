"""Check, inside a rank, that all ranks make the same collectives. Each appends its calls to one shared file.

A call that cannot pair is refused before gloo gets it. Ranks that wait in different groups are found by a
thread.
"""

import collections
import dataclasses
import json
import linecache
import os
import secrets
import sys
import threading
import time
from typing import Any

import psutil
import torch.distributed as dist

from onemesh._torch.collective_hooks import Call, is_registered, purpose_of
from onemesh._util import callsite
from onemesh.errors import RankError
from onemesh.job.monitor import stacks
from onemesh.tools.rehearsal.events import EventLog
from onemesh.tools.rehearsal.findings import Finding
from onemesh.tools.rehearsal.pairing import Calls, Entry
from onemesh.tools.virtual_gpu.blame import show

_TICK, _PATIENCE = 0.5, 4.0  # seconds; onemesh's own monitor is quicker, and so speaks first
_WAITS_IN = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/graph.py", "/onemesh/job/comm/")


class Lockstep:
    """Is told of this process's groups and collectives, and compares them with the other ranks'."""

    def __init__(self, events: EventLog) -> None:
        self._events, self._pid, self._worlds = events, 0, 0
        self._over = threading.Event()

    def close(self) -> None:
        self._over.set()
        if self._pid == os.getpid():
            with self._lock:
                self._pid = 0
                self._file.close()

    def group_made(self, group: Any, store: Any, default: bool) -> None:
        """Note a new process group. A default group begins a new world, whose calls are counted from 1."""
        if default:
            if self._pid != os.getpid():
                self._start()
            self._worlds += 1
            self._world = store.compare_set(
                f"onemesh/rehearsal/{self._worlds}", "", secrets.token_hex(8)
            ).decode()
            self._rank, self._ours = group.rank(), set[str]()
            self._counts = collections.Counter[str]()
            self._write({"pid": self._pid})
        elif self._pid == os.getpid() and _is_ours():
            self._ours.add(group.group_name)

    def admit(self, call: Call) -> None:
        """Write a call down, and raise if another rank has made a different one in its place."""
        if self._pid != os.getpid() or not is_registered(call.group):
            return
        members, channel = dist.get_process_group_ranks(call.group), call.group.group_name
        text, shared = _describe(call, members)
        if call.kind in ("send", "recv"):
            if call.peer is None:
                return
            members = [self._rank, members[call.peer]][:: 1 if call.kind == "send" else -1]
            channel = f"{channel} {members} {call.tag}"
        self._counts[channel] += 1
        purpose, ours = purpose_of(callsite.library_frames()), call.group.group_name in self._ours
        shared += purpose if purpose.startswith("FSDP") else ""  # blocks of one size would mix unnoticed
        number, where = self._counts[channel], show(callsite.own_line())
        entry = Entry(self._world, self._rank, channel, number, members, text, shared, purpose, where, ours)
        with self._lock:
            self._write(vars(entry))
            finding = self._calls.clash(entry.key)
        if finding:
            self._tell(finding)
            raise RankError(finding.message, hint=finding.hint, where="")

    def _start(self) -> None:
        self._pid, self._lock, self._calls = os.getpid(), threading.RLock(), Calls()
        self._file, self._offset = open(self._events.calls, "a+b", buffering=0), 0  # noqa: SIM115
        threading.Thread(target=self._watch, name="onemesh-lockstep", daemon=True).start()

    def _write(self, facts: dict[str, Any]) -> None:
        """Append, and then read: of two ranks that do so at once, at least one sees the other's line."""
        with self._lock:
            self._file.write(json.dumps({"world": self._world, "rank": self._rank, **facts}).encode() + b"\n")
            self._read()

    def _read(self) -> None:
        number = self._file.fileno()
        new = os.pread(number, os.fstat(number).st_size - self._offset, self._offset)
        for line in new.split(b"\n")[:-1]:
            self._offset += len(line) + 1
            self._calls.read(json.loads(line))

    def _tell(self, finding: Finding) -> None:
        self._events.write({"event": "stuck", **dataclasses.asdict(finding)})

    def _watch(self) -> None:
        main = threading.main_thread().ident or 0
        clock, used, since = time.pthread_getcpuclockid(main), 0.0, time.monotonic()
        while not self._over.wait(_TICK):
            before, used = used, time.clock_gettime(clock)
            if used - before > 0.002 or not _waits(stacks.positions(main)):
                since = time.monotonic()
            waits = time.monotonic() - since > _PATIENCE
            with self._lock:
                if not self._pid:
                    return
                if waits != ((self._world, self._rank) in self._calls.waiting):
                    self._write({"waits": waits})
                if not waits:
                    continue
                self._read()
                pids = self._calls.pids.items()
                ended = {rank for (world, rank), pid in pids if world == self._world and _has_ended(pid)}
                finding = self._calls.standstill(self._world, ended)
            if finding:
                self._tell(finding)
                print(f"onemesh: {finding.message}", file=sys.stderr, flush=True)
                os._exit(1)


def _describe(call: Call, members: list[int]) -> tuple[str, str]:
    """A call in words, and what of it all ranks must share."""
    if call.kind == "barrier":
        return call.kind, call.kind
    tensors = call.outputs if call.kind in ("scatter", "reduce_scatter", "recv") else call.inputs
    count, dtype = sum(tensor.numel() for tensor in tensors), tensors[0].dtype if tensors else None
    head = call.kind + (f" ({call.reduction})" if call.reduction else "")
    peer = ""
    if call.peer is not None:
        peer = f" {'to' if call.kind in ('send', 'reduce', 'gather') else 'from'} rank {members[call.peer]}"
    text = f"{head} of {count} {str(dtype).removeprefix('torch.')}{peer}"
    if call.kind in ("send", "recv"):
        return text, ""
    nbytes = None if call.uneven else sum(tensor.numel() * tensor.itemsize for tensor in tensors)
    return text, text if call.reduction else f"{head}{peer} {nbytes}"


def _is_ours() -> bool:
    """Whether onemesh, and not the script, is making a group."""
    modules = (frame.f_globals.get("__name__", "") for frame in callsite.library_frames())
    below = ("onemesh.tools.", "onemesh._torch.")
    return any(name.startswith("onemesh.") and not name.startswith(below) for name in modules)


def _waits(positions: list[stacks.Position]) -> bool:
    """Whether an idle thread is waiting for other ranks, and not for data or a clock."""
    for position in positions:
        filename = position.code.co_filename
        if any(part in filename for part in _WAITS_IN):
            return True
        if callsite.owner(filename):
            return "wait(" in linecache.getline(filename, position.line)
        if "/torch/" not in filename and "/onemesh/" not in filename:
            return False
    return False


def _has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True
