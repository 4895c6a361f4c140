"""Standard input is rank 0's, and so is the output that is shown."""

import io
import os
import sys
from typing import Any

from onemesh._torch.patches import Patches
from onemesh.job.launcher.relay import MUTE, UNMUTE
from onemesh.tools.sandbox.interception import Call
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.rank_zero import rank_zero


def install() -> None:
    terminals = rank_zero.job.exchange([os.isatty(fd) for fd in range(3)], "onemesh spread")[0]
    ask_rank_zero = callers.script_only(lambda call: rank_zero.read(call.name, call.run))

    def is_terminal(call: Call) -> Any:
        return terminals[call.get("fd")] if call.get("fd") in range(3) else call.run()

    callers.intercept(
        {
            "os:isatty(fd)": is_terminal,
            "os:read(fd)": lambda call: ask_rank_zero(call) if call.get("fd") == 0 else call.run(),
            "builtins:input()": ask_rank_zero if terminals[0] else Call.run,  # it then passes `sys.stdin` by
            "getpass:getpass()": ask_rank_zero,
        }
    )


def reopen(patches: Patches) -> None:
    """Python made the standard streams before `open` was intercepted, so they are made again."""
    if sys.stdin is not None:
        patches.set(sys, stdin=open(0, closefd=False))  # noqa: SIM115
    if not rank_zero.is_me:
        for name, fd in (("stdout", 1), ("stderr", 2)):
            getattr(sys, name).flush()
            os.write(fd, MUTE.encode())
            patches.callback(os.write, fd, UNMUTE.encode())
            raw = _Output(fd, "w", closefd=False)
            stream = io.TextIOWrapper(raw, errors="backslashreplace", line_buffering=True)
            patches.set(sys, **{name: stream, f"__{name}__": stream})


class _Output(io.FileIO):
    """The launcher drops this rank's output, except what a data set prints of samples that only it reads."""

    def write(self, data: Any, /) -> int:
        if not callers.reads_own_samples():
            return super().write(data)
        super().write(UNMUTE.encode() + bytes(data) + MUTE.encode())
        return len(data)

    def isatty(self) -> bool:
        return os.isatty(self.fileno())
