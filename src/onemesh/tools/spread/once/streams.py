"""Standard input is rank 0's, and so is the output that is shown."""

import io
import os
import sys
from typing import Any

from onemesh._torch.patches import Patches
from onemesh.job.launcher.relay import MUTE, UNMUTE
from onemesh.tools.sandbox.interception import Call
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.lead import Lead


def install(lead: Lead, undo: Patches) -> None:
    terminals = lead.job.exchange([os.isatty(number) for number in range(3)], "onemesh spread")[0]

    def is_terminal(call: Call) -> Any:
        return terminals[call.get("fd")] if call.get("fd") in range(3) else call.run()

    def prompt(call: Call) -> Any:
        """At a terminal, `input` passes `sys.stdin` by."""
        typed = terminals[0] or call.name == "getpass:getpass"
        return lead.read(call.name, call.run) if typed and callers.scope() is Scope.SCRIPT else call.run()

    callers.intercept({"os:isatty(fd)": is_terminal, "builtins:input()": prompt, "getpass:getpass()": prompt})
    if sys.stdin is not None:
        undo.set(sys, stdin=open(0, closefd=False))  # noqa: SIM115  (`files.py` shares what it reads)
    if not lead.leads:
        for name, number in (("stdout", 1), ("stderr", 2)):
            getattr(sys, name).flush()
            os.write(number, MUTE.encode())
            undo.callback(os.write, number, UNMUTE.encode())
            stream = io.TextIOWrapper(
                _Output(number, "w", closefd=False), None, "backslashreplace", None, True
            )
            undo.set(sys, **{name: stream, f"__{name}__": stream})


class _Output(io.FileIO):
    """What a data set says of a sample is shown, since rank 0 does not read that one."""

    def write(self, data: Any, /) -> int:
        if not callers.reads_rows():
            return super().write(data)
        super().write(UNMUTE.encode() + bytes(data) + MUTE.encode())
        return len(data)

    def isatty(self) -> bool:
        return os.isatty(self.fileno())
