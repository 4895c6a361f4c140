"""The sandbox's handler of file functions: it resolves each path in the overlay, and makes the call there."""

import contextlib
import functools
import os
import shutil
import stat
import urllib.parse
from pathlib import Path
from typing import Any

from onemesh.tools.sandbox import file_functions
from onemesh.tools.sandbox.file_functions import FUNCTIONS, OPEN, DirEntries, DirEntry, Effect, open_flags
from onemesh.tools.sandbox.interception import Call, Handlers, intercept, lifted
from onemesh.tools.sandbox.overlay import Entry, Overlay
from onemesh.tools.sandbox.permits import is_under

_ON_LINKS = ("os:lstat", "os:readlink", "os:lchown")
_ON_NAMES = (Effect.CREATE, Effect.REMOVE, Effect.RENAME, Effect.LINK)
_CHANGES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_WAL = b"\x02"  # at byte 18 of a database: even its readers write


def install(overlay: Overlay) -> None:
    """Make this process see the files through `overlay`."""
    redirection = _Redirection(overlay)

    def handle(effect: Effect, call: Call) -> Any:
        with lifted():
            return redirection.handle(effect, call)

    handlers: Handlers = {
        signatures: functools.partial(handle, effect) for effect, signatures in FUNCTIONS.items()
    }
    handlers[OPEN] = lambda call: call.run(opener=file_functions.opener_of(call))
    handlers["os:getcwd()", "os:getcwdb()"] = redirection.getcwd
    intercept(handlers)


class _Redirection:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._renamed: dict[str, str] = {}  # the new name of each lower file that was opened after a rename

    def getcwd(self, call: Call) -> Any:
        path = call.run()
        return _like(path, self._overlay.seen_as(os.fsdecode(path)))

    def handle(self, effect: Effect, call: Call) -> Any:
        names = call.parameters[-2:] if effect in (Effect.RENAME, Effect.LINK) else call.parameters[-1:]
        given = [call.get(name) for name in names]
        if self._reads_a_package(effect, call, given[0]):
            return call.run()
        if call.name == "sqlite3:connect":
            return self._connect(call)
        if effect is Effect.LOCK:
            return self._lock(call)
        if effect is Effect.LIST and given == [None]:
            given = ["."]
        try:
            entries = [self._find(effect, call, name, path) for name, path in zip(names, given, strict=True)]
            if None in entries:
                return call.run()
            return self._redirect(effect, call, given[-1], *filter(None, entries))
        except OSError as error:
            if call.name.startswith("os:") and error.filename is not None:
                given = [call.get("src"), *given] if call.name == "os:symlink" else given
                shown = [os.fspath(path) if isinstance(path, os.PathLike) else path for path in given]
                error.filename = shown[0]
                if len(shown) > 1:
                    error.filename2 = shown[1]
            if call.name == "os:access":
                return False
            raise

    def _reads_a_package(self, effect: Effect, call: Call, path: Any) -> bool:
        """Imports make many thousands of calls, which need no resolving while no package is changed."""
        if not (
            isinstance(path, str) and "/.." not in path and (found := file_functions.INSTALLED.match(path))
        ):
            return False
        opens = call.name == "os:open" and not open_flags(call) & (_CHANGES | os.O_CREAT)
        reads = opens or effect in (Effect.READ, Effect.STAT, Effect.LIST)
        return reads and not os.access(self._overlay.upper.root + os.path.dirname(found[0]), os.F_OK)

    def _find(self, effect: Effect, call: Call, name: str, path: Any) -> Entry | None:
        """The entry for the argument `name`; None for what the overlay leaves alone, such as a buffer."""
        if type(path) is int and effect in (Effect.LIST, Effect.UPDATE):
            return self._find_open(path, effect is Effect.LIST)
        if not (text := file_functions.path_text(path)):
            return None
        follow = call.kwargs.get("follow_symlinks", True) and call.name not in _ON_LINKS
        if call.name == "os:open":
            follow = not call.get("flags", 1) & (os.O_NOFOLLOW | os.O_EXCL)
        follow = effect not in _ON_NAMES and (follow or text.endswith("/"))
        dir_fd = call.kwargs.get(f"{name}_dir_fd", call.kwargs.get("dir_fd"))
        entry = self._overlay.find(text, follow, dir_fd)
        if text.endswith("/") and entry.mode and not entry.is_folder and effect is not Effect.CREATE:
            return Entry(entry.path, f"{entry.source}/", orphan=True)
        return entry

    def _find_open(self, fd: int, to_list: bool) -> Entry | None:
        """The entry behind a descriptor. One that is open for reading is enough to change a file's mode."""
        found, where = os.fstat(fd), os.readlink(f"/proc/self/fd/{fd}")
        is_ours = where.startswith(f"{self._overlay.permits.scratch}/")
        wanted = stat.S_ISDIR(found.st_mode) if to_list else not is_ours
        if not (wanted and where.startswith("/") and found.st_nlink):  # a pipe, or a deleted file
            return None
        return self._overlay.find(self._renamed.get(where) or self._overlay.seen_as(where))

    def _redirect(self, effect: Effect, call: Call, given: Any, entry: Entry, *others: Entry) -> Any:
        overlay, path = self._overlay, entry.source
        match effect:
            case Effect.REMOVE:
                return overlay.remove(entry, call.name == "os:rmdir")
            case Effect.RENAME:
                return overlay.rename(entry, others[0])
            case Effect.LINK:
                return self._link(entry, others[0])
            case Effect.LIST:
                is_plain = not (entry.upper or overlay.holds_scratch(entry)) and _is_same(given, path)
                return call.run() if is_plain else self._list(call, given, entry)
            case Effect.STAT if entry.upper and stat.S_ISDIR(entry.lower) and entry.is_folder:
                return _merged(os.stat(path), os.stat(overlay.upper.root + entry.path))
            case Effect.CREATE if call.name == "os:mkdir" and overlay.restore(entry):
                return None
            case Effect.CREATE if not entry.mode:
                path = overlay.writable(entry)
            case Effect.UPDATE if isinstance(given, int):
                function = getattr(os, call.name.removeprefix("os:").removeprefix("f"))
                return function(overlay.writable(entry), *call.args[1:], **call.kwargs)
            case Effect.UPDATE:
                path = overlay.writable(entry)
            case Effect.WRITE:
                path = self._to_write(entry, keep=False)
            case Effect.OPEN:
                path = self._to_open(entry, open_flags(call))
        return call.run(**{call.parameters[-1]: _like(given, path)})

    def _to_open(self, entry: Entry, flags: int) -> str:
        creates = flags & os.O_CREAT and not entry.mode
        changes = flags & _CHANGES
        if not (creates or changes) or (entry.mode and flags & os.O_CREAT and flags & os.O_EXCL):
            if stat.S_ISLNK(entry.upper) and stat.S_ISREG(entry.mode):
                self._renamed[entry.source] = entry.path
            return entry.source
        return self._to_write(entry, keep=not flags & os.O_TRUNC)

    def _to_write(self, entry: Entry, keep: bool) -> str:
        is_stream = entry.mode and not (entry.is_folder or stat.S_ISREG(entry.mode))
        return entry.source if is_stream else self._overlay.writable(entry, keep)

    def _list(self, call: Call, given: Any, folder: Entry) -> Any:
        names = self._overlay.names(folder)
        if isinstance(given, int):
            entries = (DirEntry(name, name, f"{folder.path}/{name}") for name in names)
        else:
            names = [_like(os.fspath(given), name) for name in names]
            paths = ((name, os.path.join(given, name)) for name in names)
            entries = (DirEntry(name, path, f"{folder.path}/{os.fsdecode(name)}") for name, path in paths)
        return names if call.name == "os:listdir" else DirEntries(entries)

    def _link(self, old: Entry, new: Entry) -> None:
        """Link to a copy. A write through a link to the user's file would change that."""
        if new.mode or new.orphan or not old.mode or old.is_folder:
            return os.link(old.source, new.source, follow_symlinks=False)  # to raise its error
        source, target = self._overlay.writable(old), self._overlay.writable(new)
        scratch = [self._overlay.permits.scratch]
        if is_under(source, scratch) == is_under(target, scratch):
            with contextlib.suppress(OSError):  # between folders, the first Landlock allows none
                return os.link(source, target, follow_symlinks=False)
        shutil.copy2(source, target, follow_symlinks=False)

    def _lock(self, call: Call) -> Any:
        """Lock the upper layer's folder. A lock on the user's would keep a real job from saving there."""
        fd = call.get("fd")
        if isinstance(fd, int) and stat.S_ISDIR(os.fstat(fd).st_mode):
            folder = self._overlay.find(self._overlay.seen_as(where := os.readlink(f"/proc/self/fd/{fd}")))
            if folder.is_folder and (copy := self._overlay.writable(folder)) != where:
                other = os.open(copy, os.O_RDONLY)
                os.dup2(other, fd, os.get_inheritable(fd))
                os.close(other)
        return call.run()

    def _connect(self, call: Call) -> Any:
        """Open a copy of an SQLite database and its journals, unless it is only read."""
        name = os.fsdecode(call.get("database"))
        url = urllib.parse.urlsplit(name) if name.startswith("file:") and call.get("uri", 7) else None
        path, options = (urllib.parse.unquote(url.path), url.query.split("&")) if url else (name, [])
        if path in ("", ":memory:") or "mode=memory" in options:
            return call.run()
        entry = self._overlay.find(path)
        path = entry.source
        if "immutable=1" not in options and ("mode=ro" not in options or _is_wal(entry)):
            for journal in (self._overlay.find(entry.path + end) for end in ("-wal", "-journal")):
                if journal.mode and not entry.upper:
                    self._overlay.writable(journal)
            path = self._overlay.writable(entry)
        return call.run(database=f"file:{urllib.parse.quote(path)}?{url.query}" if url else path)


def _is_wal(database: Entry) -> bool:
    if not stat.S_ISREG(database.mode):
        return False
    with open(database.source, "rb") as file:
        return file.read(19)[18:] == _WAL


def _is_same(given: Any, path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(given, path)
    return False


def _like(given: Any, path: str) -> Any:
    """`path` in the type that the script has used: `Path`, bytes or a string."""
    if isinstance(given, Path):
        return Path(path)
    return os.fsencode(path) if isinstance(os.fspath(given), bytes) else path


def _merged(lower: os.stat_result, upper: os.stat_result) -> os.stat_result:
    """A folder in both layers keeps its device, inode and owner, and shows its new mode and times."""
    reduced: Any = upper.__reduce__()
    return os.stat_result((upper[0], *lower[1:6], *upper[6:]), reduced[1][1])
