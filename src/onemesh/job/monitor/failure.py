"""Describe why a rank failed, from its exception or its exit code."""

import dataclasses
import re
import signal
import time
import traceback

from onemesh._util.callsite import Owner, is_library, owner, place
from onemesh.errors import Error
from onemesh.job.monitor.hints import CRASH, KILLED, hint_for
from onemesh.job.monitor.stacks import Frame, frames_of, read_dump, show, shows_all, user_place
from onemesh.job.monitor.status import Failure, Status

# With the heading, the hint and the count of other ranks, a report then fits 25 lines.
_LINES = 21
LOST_PEER = re.compile(
    r"(?s)(gloo|NCCL|Dist\w+Error).*(Connection (closed|reset) by (remote )?peer|Broken pipe|Socket closed"
    r"|remote process exited|ncclRemoteError|Failed to recv, got 0 bytes|Connection refused)"
)
# Variables that make a wrapper pass an exception on, where it would print it on every rank and exit.
RAISING = {"HYDRA_FULL_ERROR": "1"}


def from_exception(error: BaseException) -> Failure:
    """What a report shows of an exception."""
    frames = frames_of(error)
    where = user_place(frames)
    if isinstance(error, KeyboardInterrupt):
        return interruption(signal.SIGINT, where)
    if type(error).__name__ == "BdbQuit":
        cure = "`q`, or the end of the input, ends the job. PYTHONBREAKPOINT=0 turns breakpoints off."
        return Failure("", time.time(), where, hint=cure, verb="quit the debugger")
    if isinstance(error, SystemExit):
        code, text = (error.code, "") if isinstance(error.code, int) else (1, str(error.code))
        # A wrapper around the script's main function has caught the exception that matters.
        caught = error.__context__
        if error.code and not text and isinstance(caught, Exception) and _has_users(frames_of(caught)):
            return dataclasses.replace(from_exception(caught), code=code % 256 or 1)
        return Failure(text, time.time(), where, verb=f"exited with status {code}", code=code % 256 or 1)
    message, hint = _message(error), error.hint if isinstance(error, Error) else None
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        where = place(error.filename, error.lineno)
    if isinstance(error, Error) and not where:  # raised by an exit handler, for an earlier line
        where = error.where or ""
    if isinstance(error, Error) and not shows_all():  # the message says more than our own frames would
        frames = [frame for frame in frames if not is_library(frame.filename)]
    chain = _chain(error)
    for steps in map(frames_of, chain):
        # A package has caught it, and raised one of its own.
        if _has_users(steps) and owner(steps[0].filename) is Owner.PACKAGE:
            where = user_place(steps)
    before = []
    for earlier in reversed(chain if shows_all() or len(chain) < 3 else [chain[0], chain[-1]]):
        before += _traceback(frames_of(earlier), 4) + [f"  {line}" for line in _short(_message(earlier))]
        before.append("  That led to:")
    trace = before + _traceback(frames, _LINES - len(before) - len(message.splitlines()))
    lost = any(LOST_PEER.search(_message(link)) for link in (error, *chain))
    return Failure(message, time.time(), where, trace, hint or hint_for(message), lost_peer=lost)


def from_exit(status: Status, code: int, dump: str, output: str, peak_kib: int, starved: bool) -> Failure:
    """The failure of a rank that ended without an exception: by a signal, or by `os._exit`.

    Args:
        status: The last one that it sent.
        code: Its exit code; negative for a signal.
        dump: What faulthandler wrote.
        output: The last of its stderr.
        peak_kib: The most memory that it held.
        starved: Whether the kernel has killed for lack of memory meanwhile.
    """
    seen = f"It was last seen at {status.where}." if status.where else ""
    if code > 0:
        return Failure(seen, time.time(), verb=f"exited with status {code}", code=code, hint=hint_for(output))
    if -code in (status.leaving, signal.SIGINT) or (status.leaving and -code == signal.SIGTERM):
        return interruption(-code, "")  # its last known line may be long past
    failure = Failure(seen, time.time(), verb=f"died of {signal_name(-code)}", code=128 - code)
    if "Fatal Python error" in dump and (frames := read_dump(dump)):
        failure.where, failure.trace = user_place(frames), _traceback(frames, 17)
        failure.message = f"Fatal error: {signal.strsignal(-code)}"
        failure.hint = hint_for(f"{output}\n{failure.message}") or CRASH
    elif -code == signal.SIGKILL:
        cause = "The kernel killed a process" if starved else "That is also how the kernel ends a process"
        held = f"this one held {peak_kib >> 10} MiB at most"
        failure.message, failure.hint = f"{cause} for lack of memory; {held}. {seen}".strip(), KILLED
    return failure


def before_loss(error: BaseException) -> BaseException | None:
    """The exception that was being handled when the loss of a peer raised `error`."""
    chain = [error, *_chain(error)]
    lost = [index for index, link in enumerate(chain) if LOST_PEER.search(_message(link))]
    return chain[lost[-1] + 1] if lost and chain[lost[-1] + 1 :] else None


def interruption(number: int, where: str) -> Failure:
    """The failure of a rank that a signal asked to end."""
    verb = "got Ctrl-C" if number == signal.SIGINT else f"got {signal_name(number)}"
    return Failure("", time.time(), where, verb=verb, code=128 + number, interrupted=True)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _traceback(frames: list[Frame], lines: int) -> list[str]:
    return ["  Traceback (most recent call last):", *show(frames, lines - 1)] if frames else []


def _has_users(frames: list[Frame]) -> bool:
    return any(owner(frame.filename) is Owner.USER for frame in frames)


def _message(error: BaseException) -> str:
    if isinstance(error, Error):
        return f"{type(error).__name__}: {error.message}"
    text = "".join(traceback.format_exception_only(error)).rstrip()
    for member in getattr(error, "exceptions", ()) if "Group" in type(error).__name__ else ():
        text += f"\n  - {_message(member)} ({user_place(frames_of(member))})"
    return text


def _short(message: str) -> list[str]:
    return message.splitlines()[: None if shows_all() else 2]


def _chain(error: BaseException) -> list[BaseException]:
    """The exceptions that led to this one, the latest first."""
    chain = [error]
    while True:
        last = chain[-1]
        earlier = last.__cause__ or (None if last.__suppress_context__ else last.__context__)
        if earlier is None or any(earlier is link for link in chain):
            return chain[1:]
        chain.append(earlier)
