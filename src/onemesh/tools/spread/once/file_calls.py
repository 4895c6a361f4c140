"""Rank 0 makes each change to a file, and all ranks see its disk."""

import contextlib
import copy
import functools
import os
import re
import secrets
import shutil
import socket
import stat
import sys
import tempfile
from typing import Any

from onemesh.errors import UnavailableError, UnimplementedError
from onemesh.tools.sandbox import file_functions
from onemesh.tools.sandbox.file_functions import DirEntries, DirEntry, Effect, open_flags, path_text
from onemesh.tools.sandbox.interception import Call, Handlers
from onemesh.tools.spread.once import callers, file_copies
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.entropy import pid
from onemesh.tools.spread.once.file_copies import Offer, placeholder
from onemesh.tools.spread.once.file_objects import InputFile, OutputFile, buffered
from onemesh.tools.spread.once.rank_zero import rank_zero

_HANDLED_ELSEWHERE = ("subprocess:", "sqlite3:", "torch:distributed.")
_CHANGES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_MAKES = (Effect.OPEN, Effect.WRITE, Effect.CREATE)
_PER_PROCESS = re.compile(r"/(proc|sys)/|/dev/(null|stdout|stderr|tty|fd/[12])$")


def install() -> None:
    file_copies.install()
    files = _Files()
    handlers: Handlers = {
        signature: functools.partial(files.handle, effect)
        for effect, signatures in file_functions.FUNCTIONS.items()
        for signature in signatures
        if not signature.startswith(_HANDLED_ELSEWHERE)
    }
    handlers |= {
        file_functions.OPEN: files.open,
        "os:fstat(fd)": functools.partial(files.handle, Effect.STAT),  # it may be a placeholder's
        "tempfile:_RandomNameSequence.__next__(self)": files.temporary_name,
        "torch:PyTorchFileWriter.write_end_of_file(self)": _finish_archive,
        ("numpy.lib.format:isfileobj(f)", "numpy.lib._format_impl:isfileobj(f)"): _is_real_file,
    }
    callers.intercept(handlers)


class _Files:
    """The handlers of file functions, and what this rank knows of the script's files."""

    def __init__(self) -> None:
        job = rank_zero.job
        self._start = os.getcwd()
        self._is_remote = job.rank != job.identity.local_rank  # on another machine than rank 0
        self._mark = secrets.token_hex(3)  # in the names of this rank's own temporary files
        self._written: dict[str, int] = {}  # when rank 0 wrote each path
        self._folders: set[str] = set()  # that the script has made
        self._in_threads: set[str | None] = set()  # the paths that threads have changed, and their folders
        with callers.local():
            folder = job.exchange(tempfile.gettempdir(), "onemesh spread")[0]
            tempfile.tempdir = folder if os.path.isdir(folder) else tempfile.tempdir

    def temporary_name(self, call: Call) -> str:
        """Alike on all ranks where the script asks, and else a name by which a rank knows its own."""
        is_local = not callers.state.forked and callers.scope() is not Scope.SCRIPT
        return self._mark * is_local + secrets.token_hex(4)

    def open(self, call: Call) -> Any:
        """The built-in `open`. Its `os.open` comes to `handle`; this chooses the kind of file object."""
        file, mode, opener = call.get("file"), call.get("mode") or "r", file_functions.opener_of(call)
        scope, writes = callers.scope(), isinstance(mode, str) and bool(set(mode) & set("wax+"))
        if scope is Scope.LOCAL and file != 0:
            return call.run() if rank_zero.is_me else call.run(opener=opener)
        is_temporary = scope is not Scope.SCRIPT and getattr(opener, "__module__", "") == "tempfile"
        if is_temporary or not ((path := path_text(file)) or isinstance(file, int)):
            return call.run()
        name, closefd = os.fspath(file) if path else file, call.get("closefd") in (None, True)
        if not writes:
            plain = call.run(opener=opener)
            if file != 0 and (not path or self._is_local(path) or _is_regular(plain.fileno())):
                return plain
            with plain:
                stream = InputFile(os.dup(plain.fileno()) if closefd else file, "r", closefd)
            stream.name = name
            return buffered(stream, call)
        if self._is_local(path) if path else self._is_local_fd(file):
            with callers.local():
                return call.run()
        return buffered(OutputFile(name, mode.replace("t", ""), closefd, opener), call)

    def handle(self, effect: Effect, call: Call) -> Any:
        """Any function of the table."""
        if (scope := callers.scope()) is Scope.LOCAL and (rank_zero.is_me or effect not in _MAKES):
            return call.run()
        given = call.get(call.parameters[-1])
        path = path_text("." if given is None and effect is Effect.LIST else given)
        if path is None and not (isinstance(given, int) or effect is Effect.LOCK):  # a buffer
            return call.run()
        if path and path.startswith(mine := f"/proc/{pid.shown}/"):
            return _run_at(call, path.replace(mine, "/proc/self/"))
        if path and effect in _MAKES and (scope is Scope.LOCAL or self._mark in path):
            self._make_folder(os.path.dirname(os.path.abspath(path)))
        if path and (self._is_local(path) or (scope is Scope.LOCAL and effect is not Effect.OPEN)):
            with callers.local():
                return call.run()
        if effect is Effect.OPEN and open_flags(call) & _CHANGES:
            return self._open_to_write(call, path or "", scope)
        if effect in (Effect.OPEN, Effect.READ, Effect.STAT, Effect.LIST):
            return self._read(effect, call, path, scope)
        return self._change(effect, call, path, scope)

    def _read(self, effect: Effect, call: Call, path: str | None, scope: Scope) -> Any:
        """A call that changes nothing. A thread sees its own machine, except for what threads have made."""
        name = self._name(path)
        is_shared = scope is Scope.SCRIPT or (scope is Scope.THREAD and name in self._in_threads)
        if not is_shared or (path and file_functions.INSTALLED.match(path)):
            if path and effect is Effect.OPEN:
                self._require_present(path)
            return call.run()
        if path and (effect is Effect.OPEN or not call.name.startswith("os:")):
            return self._open_to_read(call, path)
        if call.name == "os:scandir":
            return _scandir(call, name)
        if effect is Effect.STAT or call.name == "os:statvfs":
            kind = os.stat_result if effect is Effect.STAT else os.statvfs_result
            pack, unpack = (lambda result: result.__reduce__()[1]), (lambda parts: kind(*parts))
            return rank_zero.read(call.name, call.run, call.run, name, pack, unpack)
        # The script may sort a list before the channel's thread has sent it.
        return rank_zero.read(call.name, call.run, call.run, name, pack=copy.copy)

    def _open_to_read(self, call: Call, path: str) -> Any:
        """Each rank opens the file itself, or a copy of rank 0's where its own disk has another."""
        is_fd = call.name == "os:open"

        def offer(result: Any) -> Any:
            if not (is_fd or os.path.exists(path)) or call.kwargs.get("dir_fd") is not None:
                return None
            found = os.stat(result if is_fd else path)
            return file_copies.make_offer(os.path.abspath(path), found, is_fd and OutputFile.is_open(found))

        def open_copy(fields: Any) -> Any:
            if fields is None:
                return call.run()
            if (offer := Offer(*fields)).busy:  # rank 0 may write on before this rank has read
                file_copies.fetch(offer, fd := placeholder())
                return fd
            if is_fd and not (stat.S_ISREG(offer.mode) or stat.S_ISDIR(offer.mode)):
                return os.open(os.devnull, os.O_RDONLY)
            found = file_copies.locate(path, offer)
            return call.run() if found == path else _run_at(call, found)

        return rank_zero.read(call.name, call.run, call.run, self._name(path), offer, open_copy)

    def _open_to_write(self, call: Call, path: str, scope: Scope) -> Any:
        """Rank 0 opens the file, and the others a placeholder of the same size."""
        appends = open_flags(call) & os.O_APPEND
        if scope is Scope.LOCAL and not (
            appends and callers.is_loading() and not callers.reads_own_samples()
        ):
            return call.run()
        if call.name == "pyarrow:OSFile":
            file = open(path, call.get("mode", 1)[0] + "b")  # noqa: SIM115
            return sys.modules["pyarrow"].PythonFile(file, "w")
        if call.name != "os:open":
            raise UnimplementedError(
                f"under onemesh spread, {call.name.replace(':', '.')} cannot map {path} to write to it",
                hint="map it to read, and write it with `torch.save` or `open`",
            )
        if not (scope is Scope.SCRIPT or (scope is Scope.THREAD and not appends)):
            with callers.local():
                return call.run() if rank_zero.is_me else placeholder()

        def pack(fd: int) -> tuple[int, int]:
            found = os.fstat(fd)
            return found.st_size, found.st_mtime_ns

        def unpack(found: tuple[int, int] = (0, 0)) -> int:
            size, self._written[os.path.abspath(path)] = found
            return placeholder(size)

        return rank_zero.change(call.name, call.run, unpack, self._note(path, scope), pack, unpack)

    def _change(self, effect: Effect, call: Call, path: str | None, scope: Scope) -> Any:
        """Rank 0 makes the call. The others do only what their own process needs of it."""
        if effect is Effect.ENTER and scope is not Scope.SCRIPT:
            return call.run()
        if path and call.name == "os:mkdir":
            self._folders.add(os.path.abspath(path))

        def pack(result: Any) -> tuple[Any, int]:
            is_file = effect in (Effect.WRITE, Effect.RENAME) and path and os.path.isfile(path)
            changed = os.stat(path).st_mtime_ns if path and is_file else 0
            return result if isinstance(result, int | bytes) else None, changed

        def unpack(outcome: tuple[Any, int] = (None, 0)) -> Any:
            result, changed = outcome
            if changed and path:
                self._written[os.path.abspath(path)] = changed
            if effect is Effect.ENTER:
                if path:
                    os.makedirs(path, exist_ok=True)
                call.run()
            elif call.name.endswith(".__init__"):  # a writer, which the script goes on to use
                _run_at(call, os.devnull)
            elif effect is Effect.RENAME and self._mark in (source := path_text(call.get("src")) or ""):
                (shutil.rmtree if os.path.isdir(source) else os.remove)(source)
            return result

        return rank_zero.change(call.name, call.run, unpack, self._note(path, scope), pack, unpack)

    def _is_local(self, path: str) -> bool:
        """Whether each rank has a file of its own at this path."""
        return self._mark in path or bool(_PER_PROCESS.match(path))

    def _is_local_fd(self, fd: int) -> bool:
        with callers.local():
            return fd < 3 or not _is_regular(fd) or self._is_local(os.readlink(f"/proc/self/fd/{fd}"))

    def _name(self, path: str | None) -> str | None:
        """A name for a path that is the same on machines that start in different folders."""
        return path and os.path.abspath(path).removeprefix(self._start)

    def _note(self, path: str | None, scope: Scope) -> str | None:
        """`_name` of a path that is about to be changed."""
        if path and scope is Scope.THREAD:
            self._in_threads |= {self._name(path), self._name(os.path.dirname(os.path.abspath(path)))}
        return self._name(path)

    def _make_folder(self, path: str) -> None:
        """A rank that writes for itself needs the script's folders on its own disk."""
        if path in self._folders and self._is_remote:
            with callers.local():
                os.makedirs(path, exist_ok=True)

    def _require_present(self, path: str) -> None:
        """Refuse a rank's own reading of a file whose newest version is only on rank 0's machine."""
        if self._is_remote and (since := self._written.get(os.path.abspath(path))):
            with contextlib.suppress(OSError), callers.local():
                if os.stat(path).st_mtime_ns >= since:
                    return
            raise UnavailableError(
                f"a data set or a thread on {socket.gethostname()} reads {path}, which the script wrote "
                "to the disk of rank 0's machine",
                hint="write it to a folder that all machines share, or read it in the main thread",
            )


def _scandir(call: Call, name: str | None) -> DirEntries:
    """Each entry comes with its kind, so that `os.walk` needs no further call to rank 0."""

    def scan() -> list[tuple[Any, bool, bool, bool]]:
        with call.run() as entries:
            return [(entry.name, entry.is_symlink(), entry.is_dir(), entry.is_file()) for entry in entries]

    def entry(name: Any, *kinds: bool) -> DirEntry:
        if isinstance(folder, int):
            return DirEntry(name, name, f"/proc/self/fd/{folder}/{name}", kinds)
        return DirEntry(name, path := os.path.join(folder, name), path, kinds)

    folder = "." if call.get("path") is None else call.get("path")
    return DirEntries(entry(*fields) for fields in rank_zero.read(call.name, scan, scan, name))


def _finish_archive(call: Call) -> None:
    """Here `torch.save` raises what went wrong on its way, such as a full disk. All ranks get that error."""
    is_script = callers.scope() is Scope.SCRIPT
    if not (is_script and rank_zero.is_me):
        call.run()
    if is_script:
        rank_zero.read(call.name, call.run, alone=lambda: None)


def _is_real_file(call: Call) -> Any:
    """`np.save` writes straight to the descriptor of a real file, which would pass `OutputFile` by."""
    return not isinstance(getattr(call.get("f"), "raw", None), OutputFile) and call.run()


def _run_at(call: Call, path: str) -> Any:
    return call.run(**{call.parameters[-1]: path})


def _is_regular(fd: int) -> bool:
    with callers.local():
        return stat.S_ISREG(os.fstat(fd).st_mode)
