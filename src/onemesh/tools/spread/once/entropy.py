"""Seeds, random bytes and the process's identity, alike on all ranks. None of it waits for another rank."""

import collections
import hashlib
import os
import random
import secrets
import socket
from typing import Any

import numpy as np
import torch

from onemesh._torch.patches import Patches
from onemesh._util.seeds import key
from onemesh.job.comm.agreement import require_same
from onemesh.job.comm.group import Job
from onemesh.step.current.generators import seed_host
from onemesh.tools.sandbox.interception import Call, intercept, intercept_method
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.callers import Scope


class _Identity:
    """Rank 0's pid is the script's."""

    shown = real = 0


pid = _Identity()


def install(job: Job, undo: Patches, seed: int | None) -> int:
    """Seed the default generators, and return the seed."""
    facts = secrets.token_bytes(32), secrets.randbits(32), os.getpid(), socket.gethostname(), os.cpu_count()
    everyones = job.exchange((hash("onemesh"), facts if job.rank == 0 else None), "onemesh spread")
    require_same(
        [hashed for hashed, _ in everyones],
        "hash strings alike, or their sets would be in different orders",
        "set PYTHONHASHSEED to the same number on all machines, or on none",
        shown=False,
    )
    secret, fresh, pid.shown, host, cores = everyones[0][1] or facts
    pid.real, seed = os.getpid(), fresh if seed is None else seed
    seed_host(seed)
    torch.manual_seed(seed)
    source = _Source(secret, seed)

    def constant(value: Any) -> Any:
        return lambda call: call.run() if callers.state.forked or callers.is_inner() else value

    def seed_python(call: Call) -> Any:
        return call.run(a=source.seed()) if call.get("a") is None else call.run()

    def seed_torch(call: Call) -> int:
        call.get("self").manual_seed(drawn := source.seed())
        return drawn

    def watch(call: Call) -> Any:
        return call.run(pid=pid.real) if call.get("pid") == pid.shown else call.run()

    callers.intercept(
        {
            "os:urandom(size)": source.random_bytes,
            "os:getrandom(size)": source.random_bytes,
            "os:getpid()": constant(pid.shown),
            "os:cpu_count()": constant(cores),
            "socket:gethostname()": constant(host),
            "psutil:Process.__init__(self, pid)": watch,
        }
    )
    intercept({"random:seed(a)": seed_python, "random:Random.seed(self, a)": seed_python})
    intercept_method(type(torch.default_generator), "torch:Generator.seed(self)", seed_torch)
    undo.set(np.random.bit_generator, randbits=lambda bits: source.seed())
    return seed


class _Source:
    """Counts the draws of each place in the code, so that one that a single rank makes shifts no other."""

    def __init__(self, secret: bytes, seed: int) -> None:
        self._secret, self._seed = secret, seed
        self._counts = collections.Counter[Any]()
        self._sample = self._in_sample = 0

    def random_bytes(self, call: Call) -> Any:
        """They come from the job's secret, and never from `--seed`."""
        size = call.get("size")
        if callers.scope() is not Scope.SCRIPT or not isinstance(size, int) or size < 0:
            return call.run()
        self._counts[site := callers.site()] += 1
        return hashlib.shake_256(self._secret + repr((site, self._counts[site])).encode()).digest(size)

    def seed(self) -> int:
        """For a generator that the script has not seeded."""
        if callers.state.fixed is Scope.OWN and not callers.state.forked:
            return secrets.randbits(63)
        if (
            callers.state.forked or callers.reads_rows()
        ):  # a loader seeds `random` for each sample, whichever rank reads it
            sample = hash(random.getstate()[1])
            self._in_sample, self._sample = self._in_sample + 1 if sample == self._sample else 0, sample
            return key(self._seed, sample, self._in_sample)
        self._counts[functions := tuple(name for name, _ in callers.site())] += 1  # new lines change nothing
        return key(self._seed, functions, self._counts[functions])
