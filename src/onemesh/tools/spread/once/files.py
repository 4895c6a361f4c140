"""Rank 0 makes each change to a file, and all ranks see its disk."""

import contextlib
import functools
import io
import os
import re
import secrets
import shutil
import socket
import stat
import sys
import tempfile
from typing import Any

from onemesh._torch.patches import Patches
from onemesh.errors import UnavailableError, UnimplementedError
from onemesh.tools.sandbox.interception import FUNCTIONS, OPEN, Call, Effect, Handler, open_flags
from onemesh.tools.sandbox.listing import DirEntries, DirEntry
from onemesh.tools.spread.once import callers, opened
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.copies import Copies, Offer, stand_in
from onemesh.tools.spread.once.entropy import pid
from onemesh.tools.spread.once.lead import Lead

_ELSEWHERE = ("subprocess:", "sqlite3:", "torch:distributed.")
_CHANGES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_MAKES = (Effect.OPEN, Effect.WRITE, Effect.CREATE)
_MACHINES = re.compile(r"/(proc|sys)/|/dev/(null|stdout|stderr|tty|fd/[12])$")
_LIBRARY = re.compile(r"/.*?/(site|dist)-packages/")


def install(lead: Lead, undo: Patches) -> None:
    files = _Files(lead)
    handlers: dict[str, Handler] = {
        signature: functools.partial(files.handle, effect)
        for effect, signatures in FUNCTIONS.items()
        for signature in signatures
        if not signature.startswith(_ELSEWHERE)
    }
    handlers["os:fstat(fd)"] = functools.partial(files.handle, Effect.STAT)  # it may be a stand-in's
    handlers |= {OPEN: files.open, "os:read(fd)": files.read_input}
    handlers["torch:PyTorchFileWriter.write_end_of_file(self)"] = files.finish
    handlers["tempfile:_RandomNameSequence.__next__(self)"] = files.temporary_name
    for module in ("format", "_format_impl"):  # else `np.save` would write past `Written`
        handlers[f"numpy.lib.{module}:isfileobj(f)"] = lambda call: (
            not isinstance(getattr(call.get("f"), "raw", None), opened.Written) and call.run()
        )
    callers.intercept(handlers)


class _Files:
    def __init__(self, lead: Lead) -> None:
        self._lead, self._copies = lead, Copies(lead)
        opened.Stream.lead, opened.Written.lead, opened.Written.copies = lead, lead, self._copies
        self._start = os.getcwd()
        self._mark = secrets.token_hex(3)  # in the names of this rank's own temporary files
        self._written: dict[str, int] = {}  # when rank 0 wrote each path
        self._folders: set[str] = set()  # that the script has made
        self._is_apart = lead.job.rank != lead.job.identity.local_rank  # from rank 0's machine
        self._in_threads: set[str] = set()  # the paths that threads have changed, and their folders
        with callers.own():
            folder = lead.job.exchange(tempfile.gettempdir(), "onemesh spread")[0]
            tempfile.tempdir = folder if os.path.isdir(folder) else tempfile.tempdir

    def temporary_name(self, call: Call) -> str:
        """Alike on all ranks where the script asks, and else a name by which a rank knows its own."""
        is_own = not callers.state.forked and callers.scope() is not Scope.SCRIPT
        return self._mark * is_own + secrets.token_hex(4)

    def handle(self, effect: Effect, call: Call) -> Any:
        if (scope := callers.scope()) is Scope.OWN and (self._lead.leads or effect not in _MAKES):
            return call.run()
        given = call.get(call.parameters[-1])
        path = _text("." if given is None and effect is Effect.LIST else given)
        if path is None and not (isinstance(given, int) or effect is Effect.LOCK):  # a buffer
            return call.run()
        if path and path.startswith(mine := f"/proc/{pid.shown}/"):
            return call.run(**{call.parameters[-1]: path.replace(mine, "/proc/self/")})
        if path and effect in _MAKES and (scope is Scope.OWN or self._mark in path):
            self._make_folder(os.path.dirname(os.path.abspath(path)))
        if path and (self._is_own(path) or (scope is Scope.OWN and effect is not Effect.OPEN)):
            with callers.own():
                return call.run()
        if effect is Effect.OPEN and open_flags(call) & _CHANGES:
            return self._open_to_write(call, path or "", scope)
        if effect in (Effect.OPEN, Effect.READ, Effect.STAT, Effect.LIST):
            return self._look(effect, call, path, scope)
        return self._change(effect, call, path)

    def _make_folder(self, path: str) -> None:
        """A rank that writes for itself needs the script's folders on its own disk."""
        if path in self._folders and self._is_apart:
            with callers.own():
                os.makedirs(path, exist_ok=True)

    def _is_own(self, path: str) -> bool:
        return self._mark in path or bool(_MACHINES.match(path))

    def _is_own_fd(self, fd: int) -> bool:
        with callers.own():
            return fd < 3 or not _is_regular(fd) or self._is_own(os.readlink(f"/proc/self/fd/{fd}"))

    def _name(self, path: str | None) -> str | None:
        """The same on machines that start in different folders."""
        return path and os.path.abspath(path).removeprefix(self._start)

    def _look(self, effect: Effect, call: Call, path: str | None, scope: Scope) -> Any:
        name = self._name(path)
        is_shared = scope is Scope.SCRIPT or (scope is Scope.THREAD and name in self._in_threads)
        if not is_shared or (path and _LIBRARY.match(path)):
            if path and effect is Effect.OPEN:
                self._require_present(path)
            return call.run()
        if path and (effect is Effect.OPEN or not call.name.startswith("os:")):
            return self._open_to_read(call, path)
        act = functools.partial(_plain_result, call)
        value = self._lead.read(call.name, act, act, name)
        if call.name == "os:scandir":
            given = "." if call.get("path") is None else call.get("path")
            return DirEntries(_Entry(given, *entry) for entry in value)
        kind = os.stat_result if effect is Effect.STAT else call.name == "os:statvfs" and os.statvfs_result
        return kind(*value) if kind else value[:] if isinstance(value, list) else value

    def _require_present(self, path: str) -> None:
        if self._is_apart and (since := self._written.get(os.path.abspath(path))):
            with contextlib.suppress(OSError), callers.own():
                if os.stat(path).st_mtime_ns >= since:
                    return
            raise UnavailableError(
                f"a data set or a thread on {socket.gethostname()} reads {path}, which the script wrote "
                "to the disk of rank 0's machine",
                hint="write it to a folder that all machines share, or read it in the main thread",
            )

    def _open_to_read(self, call: Call, path: str) -> Any:
        is_fd, parameter, mine = call.name == "os:open", call.parameters[-1], []

        def act() -> Any:
            mine.append(call.run())
            if not (is_fd or os.path.exists(path)) or call.kwargs.get("dir_fd") is not None:
                return None
            found = os.stat(mine[0] if is_fd else path)
            busy = is_fd and any(_is_open(file, found) for file in list(opened.Written.open_ones))
            return self._copies.offer(os.path.abspath(path), found, busy)

        fields = self._lead.read(call.name, act, act, self._name(path))
        if mine:
            return mine[0]
        with callers.own():
            if fields is None:
                return call.run()
            if (offer := Offer(*fields)).busy:  # rank 0 may write on before this rank has read
                self._copies.fetch(offer, fd := stand_in())
                return fd
            if is_fd and not (stat.S_ISREG(offer.mode) or stat.S_ISDIR(offer.mode)):
                return os.open(os.devnull, os.O_RDONLY)
            found = self._copies.locate(path, offer)
            return call.run() if found == path else call.run(**{parameter: found})

    def _open_to_write(self, call: Call, path: str, scope: Scope) -> Any:
        appends, mine = open_flags(call) & os.O_APPEND, []
        if scope is Scope.OWN and not (appends and callers.is_loading() and not callers.reads_rows()):
            return call.run()
        if call.name == "pyarrow:OSFile":
            file = open(path, call.get("mode", 1)[0] + "b")  # noqa: SIM115
            return sys.modules["pyarrow"].PythonFile(file, "w")
        if call.name != "os:open":
            raise UnimplementedError(
                f"under onemesh spread, {call.name.replace(':', '.')} cannot map {path} to write to it",
                hint="map it to read, and write it with `torch.save` or `open`",
            )

        def act() -> Any:
            mine.append(call.run())
            found = os.fstat(mine[0])
            return found.st_size, found.st_mtime_ns

        if scope is Scope.SCRIPT or (scope is Scope.THREAD and not appends):
            size, changed = self._lead.change(call.name, act, lambda: (0, 0), self._note(path))
            self._written[os.path.abspath(path)] = changed
        else:
            size = 0
            if self._lead.leads:
                act()
        with callers.own():
            return mine[0] if mine else stand_in(size)

    def _note(self, path: str | None) -> str | None:
        name = self._name(path)
        if path and callers.scope() is Scope.THREAD:
            self._in_threads |= {name or "", self._name(os.path.dirname(os.path.abspath(path))) or ""}
        return name

    def _change(self, effect: Effect, call: Call, path: str | None) -> Any:
        follows, parameter = not self._lead.leads, call.parameters[-1]
        results = []

        def act() -> Any:
            results.append(call.run())
            is_file = path and effect in (Effect.WRITE, Effect.RENAME) and os.path.isfile(path)
            return results[0] if isinstance(results[0], int | bytes) else None, is_file and _changed(path)

        if effect is Effect.ENTER and callers.scope() is not Scope.SCRIPT:
            return call.run()
        if path and call.name == "os:mkdir":
            self._folders.add(os.path.abspath(path))
        value, changed = self._lead.change(call.name, act, lambda: (None, None), self._note(path))
        if changed and path:
            self._written[os.path.abspath(path)] = changed
        with callers.own():
            if follows and effect is Effect.ENTER:
                if path:
                    os.makedirs(path, exist_ok=True)
                call.run()
            elif follows and call.name.endswith(".__init__"):  # a writer, which the script goes on to use
                call.run(**{parameter: os.devnull})
            elif (
                follows and effect is Effect.RENAME and self._mark in (source := _text(call.get("src")) or "")
            ):
                (shutil.rmtree if os.path.isdir(source) else os.remove)(source)
        return results[0] if results else value

    def finish(self, call: Call) -> None:
        """Here `torch.save` raises what went wrong on its way."""
        if not self._lead.leads:
            call.run()
        if callers.scope() is Scope.SCRIPT:
            self._lead.read(call.name, call.run, lambda: None)
        elif self._lead.leads:
            call.run()

    def read_input(self, call: Call) -> Any:
        shared = call.get("fd") == 0 and callers.scope() is Scope.SCRIPT
        return self._lead.read(call.name, call.run) if shared else call.run()

    def open(self, call: Call) -> Any:
        file, mode, path = call.get("file"), call.get("mode") or "r", _text(call.get("file"))
        opener = call.get("opener") or (lambda path, flags: os.open(path, flags, 0o666))
        scope, writes = callers.scope(), isinstance(mode, str) and bool(set(mode) & set("wax+"))
        if scope is Scope.OWN and file != 0:
            return call.run() if self._lead.leads else call.run(opener=opener)
        is_temporary = scope is not Scope.SCRIPT and getattr(opener, "__module__", "") == "tempfile"
        if is_temporary or not (path or isinstance(file, int)):
            return call.run()
        if writes and (self._is_own(path) if path else self._is_own_fd(file)):
            with callers.own():
                return call.run()
        closefd = call.get("closefd") in (None, True)
        if writes:
            raw: io.FileIO = opened.Written(_fspath(file), mode.replace("t", ""), closefd, opener)
            opened.Written.open_ones.add(raw)  # type: ignore[arg-type]
            vars(raw)["reopen"] = path and "a" in mode and os.path.abspath(path)
        else:
            plain = call.run(opener=opener)
            if file != 0 and (not path or self._is_own(path) or _is_regular(plain.fileno())):
                return plain
            with plain:
                raw = opened.Stream(os.dup(plain.fileno()) if closefd else file, "r", closefd)
            raw.name = _fspath(file)
        text = {name: call.get(name) for name in ("encoding", "errors", "newline")}
        return opened.wrap(raw, mode, -1 if call.get("buffering") is None else call.get("buffering"), text)


class _Entry(DirEntry):
    """Knows its kind, as `os.DirEntry` does, and so costs no call to rank 0."""

    def __init__(self, folder: Any, name: Any, is_link: bool, is_dir: bool, is_file: bool) -> None:
        path = name if isinstance(folder, int) else os.path.join(folder, name)
        super().__init__(name, path, f"/proc/self/fd/{folder}/{name}" if isinstance(folder, int) else path)
        self._is_link, self._is_dir, self._is_file = is_link, is_dir, is_file

    def is_symlink(self) -> bool:
        return self._is_link

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is_dir and (follow_symlinks or not self._is_link)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is_file and (follow_symlinks or not self._is_link)


def _plain_result(call: Call) -> Any:
    value = call.run()
    if call.name == "os:scandir":
        with value:
            return [(entry.name, entry.is_symlink(), entry.is_dir(), entry.is_file()) for entry in value]
    return value.__reduce__()[1] if isinstance(value, os.stat_result | os.statvfs_result) else value


def _text(path: Any) -> str | None:
    return os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else None


def _fspath(file: Any) -> Any:
    return file if isinstance(file, int) else os.fspath(file)


def _changed(path: Any) -> int:
    return os.stat(path).st_mtime_ns


def _is_regular(fd: int) -> bool:
    with callers.own():
        return stat.S_ISREG(os.fstat(fd).st_mode)


def _is_open(file: io.FileIO, found: os.stat_result) -> bool:
    return not file.closed and os.path.samestat(os.fstat(io.FileIO.fileno(file)), found)
