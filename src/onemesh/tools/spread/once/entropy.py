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
from onemesh.tools.sandbox.interception import Call, intercept
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.callers import Scope


class _Pid:
    """The pid that the script is `shown`, which is rank 0's, and this rank's `real` one."""

    shown = real = 0


pid = _Pid()


def install(job: Job, patches: Patches, seed: int | None) -> None:
    """Seed the default generators, and those that would seed themselves from the system, as NumPy's do."""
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
        return lambda call: call.run() if callers.state.forked or callers.is_internal() else value

    def seed_python(call: Call) -> Any:
        return call.run(a=source.seed()) if call.get("a") is None else call.run()

    def seed_torch(call: Call) -> int:
        call.get("self").manual_seed(drawn := source.seed())
        return drawn

    def describe_process(call: Call) -> Any:
        return call.run(pid=pid.real) if call.get("pid") == pid.shown else call.run()

    callers.intercept(
        {
            ("os:urandom(size)", "os:getrandom(size)"): source.random_bytes,
            "os:getpid()": constant(pid.shown),
            "os:cpu_count()": constant(cores),
            "socket:gethostname()": constant(host),
            "psutil:Process.__init__(self, pid)": describe_process,
        }
    )
    intercept({("random:seed(a)", "random:Random.seed(self, a)"): seed_python})
    intercept({"torch._C:Generator.seed(self)": seed_torch})
    patches.set(np.random.bit_generator, randbits=lambda bits: source.seed())


class _Source:
    """Counts the draws of each call site, so that one that a single rank makes shifts no other."""

    def __init__(self, secret: bytes, seed: int) -> None:
        self._secret, self._seed = secret, seed
        self._counts = collections.Counter[Any]()
        self._sample = self._in_sample = 0

    def random_bytes(self, call: Call) -> Any:
        """They come from a secret of the job, and never from `--seed`, since they may become a password."""
        size = call.get("size")
        if callers.scope() is not Scope.SCRIPT or not isinstance(size, int) or size < 0:
            return call.run()
        self._counts[site := callers.call_site()] += 1
        return hashlib.shake_256(self._secret + repr((site, self._counts[site])).encode()).digest(size)

    def seed(self) -> int:
        """A generator that the script has not seeded would get another seed on each rank. It gets this."""
        if callers.is_off():
            return secrets.randbits(63)
        if callers.state.forked or callers.reads_samples():
            # A loader seeds `random` for each sample, whichever rank reads it.
            sample = hash(random.getstate()[1])
            self._in_sample, self._sample = self._in_sample + 1 if sample == self._sample else 0, sample
            return key(self._seed, sample, self._in_sample)
        functions = tuple(name for name, _ in callers.call_site())  # no lines, which an edit would shift
        self._counts[functions] += 1
        return key(self._seed, functions, self._counts[functions])
