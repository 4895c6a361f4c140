"""The copy-on-write view for fsspec's URLs. `s3://bucket/a` is `/s3:/bucket/a` in the upper layer."""

import contextlib
import contextvars
import datetime
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from onemesh.tools.sandbox.interception import intercept
from onemesh.tools.sandbox.overlay import Overlay, move
from onemesh.tools.sandbox.permits import is_under
from onemesh.tools.sandbox.services import refuse

_READS = {
    *("cat", "cat_file", "cat_ranges", "checksum", "du", "exists", "expand_path", "find", "get", "get_file"),
    *("glob", "info", "isdir", "isfile", "ls", "modified", "size", "sizes", "ukey", "walk"),
}
_OPENS = {"open", "_open"}
_WRITES = {
    *("copy", "cp_file", "makedirs", "mkdir", "mv", "pipe", "pipe_file", "put", "put_file", "rm", "rm_file"),
    *("rmdir", "touch"),
}
# Coroutines, and what only some back ends have.
_REFUSED = {
    *("_cp_file", "_makedirs", "_mkdir", "_mv_file", "_pipe_file", "_put_file", "_rm", "_rm_file", "_rmdir"),
    *("_touch", "open_async", "chmod", "merge", "mv_file", "setxattr", "setxattrs"),
}
_TAKEN = _READS | _OPENS | _WRITES | _REFUSED
# These keep nothing outside the process, or reach it through Python's files or another file system.
_LOCAL = {
    *("LocalFileSystem", "MemoryFileSystem", "DataFileSystem", "AbstractArchiveFileSystem", "DirFileSystem"),
    *("CachingFileSystem", "ReferenceFileSystem", "GenericFileSystem", "AsyncFileSystemWrapper", "_View"),
}

# Not a thread's variable: a back end goes on in the thread of its event loop.
_in_store = contextvars.ContextVar("in_store", default=False)


def install(overlay: Overlay) -> None:
    """Give the view to every remote file system. Each keeps its class, and so all else that it has."""

    def attribute(store: Any, name: str) -> Any:
        found = object.__getattribute__(store, name)
        if name not in _TAKEN or _in_store.get() or _is_local(store):
            return found
        return functools.update_wrapper(functools.partial(_call, overlay, store, name, found), found)

    AbstractFileSystem.__getattribute__ = attribute
    # It derives a back end's plain methods from its coroutines, and must see both as they are.
    intercept({"fsspec.asyn:mirror_sync_methods(obj)": lambda call: _unviewed(call.run)})


def _is_local(store: Any) -> bool:
    return any(kind.__name__ in _LOCAL for kind in type(store).__mro__)


def _unviewed(function: Callable[[], Any]) -> Any:
    """Call a function that must reach the store itself, and not the view."""
    token = _in_store.set(True)
    try:
        return function()
    finally:
        _in_store.reset(token)


def _call(overlay: Overlay, store: Any, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    view, mode = _View(store, overlay), kwargs.get("mode", args[1] if len(args) > 1 else "rb")
    reads = name in _READS or (name in (*_OPENS, "open_async") and mode in ("r", "rb", "rt"))
    if reads and (name in _REFUSED or not view.has_changes()):
        return original(*args, **kwargs)
    if name in _REFUSED:
        has_source = name in ("_cp_file", "_mv_file", "_put_file", "mv_file")
        target = args[has_source] if args else kwargs.get("path", "")
        for path in target if isinstance(target, list) else [target]:
            if not view.is_real(path):
                refuse(view.url(path))
        return original(*args, **kwargs)
    return getattr(view, name)(*args, **kwargs)


class _View(AbstractFileSystem):  # type: ignore[misc]
    """A store with the script's changes laid over it. fsspec derives all other methods from these."""

    cachable = False

    def __init__(self, store: Any, overlay: Overlay) -> None:
        super().__init__()
        self._store, self._upper, self._permits = store, overlay.upper, overlay.permits
        self._strip_protocol, self._parent = store._strip_protocol, store._parent
        self.protocol, self.root_marker = store.protocol, store.root_marker
        self._protocols = [store.protocol] if isinstance(store.protocol, str) else list(store.protocol)

    def url(self, path: str, protocol: str | None = None) -> str:
        return f"{protocol or self._protocols[0]}://{self._strip_protocol(path).split('://')[-1].strip('/')}"

    def has_changes(self) -> bool:
        return os.path.isdir(f"{self._upper.root}/{self._protocols[0]}:")

    def is_real(self, path: str) -> bool:
        allowed = any(is_under(self.url(path, protocol), self._permits.urls) for protocol in self._protocols)
        return allowed and not os.path.exists(self._copy(path))

    def info(self, path: str, **kwargs: Any) -> Any:
        if os.path.exists(copy := self._copy(path)):
            kind, size = ("directory", 0) if os.path.isdir(copy) else ("file", os.path.getsize(copy))
            name = self._strip_protocol(path)
            return {"name": name, "type": kind, "size": size, "mtime": os.path.getmtime(copy)}
        return self._read("info", path, **kwargs)

    def modified(self, path: str) -> Any:
        if os.path.exists(copy := self._copy(path)):
            return datetime.datetime.fromtimestamp(os.path.getmtime(copy), datetime.timezone.utc)
        return self._read("modified", path)

    def ls(self, path: str, detail: bool = False, **kwargs: Any) -> list[Any]:
        path, copy, found = self._strip_protocol(path), self._copy(path), {}
        if os.path.isfile(copy):
            return [self.info(path) if detail else path]
        with contextlib.suppress(*[FileNotFoundError] * os.path.isdir(copy)):
            found = {each["name"].rstrip("/"): each for each in self._read("ls", path, detail=True, **kwargs)}
        for name in self._upper.hidden(self._key(path)):
            found.pop(os.path.join(path, name), None)
        for name in os.listdir(copy) if os.path.isdir(copy) else ():
            found[os.path.join(path, name)] = self.info(os.path.join(path, name))
        return [found[name] if detail else name for name in sorted(found)]

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any) -> Any:
        if os.path.exists(self._copy(path)):
            return super().cat_file(path, start, end)
        return self._read("cat_file", path, start=start, end=end, **kwargs)

    def _open(self, path: str, mode: str = "rb", **kwargs: Any) -> Any:
        copy, kwargs = self._copy(path), {name: value for name, value in kwargs.items() if value is not None}
        if mode == "rb" and os.path.exists(copy):
            return open(copy, "rb")
        if mode == "rb":
            return self._read("_open", path, mode=mode, **kwargs)
        if self.is_real(path):
            return self._ask("_open", path, mode=mode, **kwargs)
        if "x" in mode and self.exists(path):
            raise FileExistsError(path)
        upload = _Upload(self, path, copy, self._upper.folder)
        if "a" in mode and self.exists(path):
            with self._open(path) as old:
                shutil.copyfileobj(old, upload)
        return upload

    def touch(self, path: str, truncate: bool = True, **kwargs: Any) -> Any:
        if self.is_real(path):  # not through `open`: s3fs closes an empty file with a `touch`
            return self._ask("touch", path, truncate=truncate, **kwargs)
        return super().touch(path, truncate) if truncate or not self.exists(path) else None

    def cp_file(self, path1: str, path2: str, **kwargs: Any) -> None:
        if not self.isdir(path1):
            with self.open(path1) as old, self.open(path2, "wb") as new:
                shutil.copyfileobj(old, new)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if self.is_real(path):
            self._ask("makedirs", path, exist_ok=exist_ok)
        else:
            os.makedirs(self._copy(path), exist_ok=True)

    def mkdir(self, path: str, create_parents: bool = True, **kwargs: Any) -> None:
        self.makedirs(path, exist_ok=True)

    def rmdir(self, path: str) -> None:
        if self.is_real(path):
            self._ask("rmdir", path)
        elif self.exists(path) and self.ls(path):
            raise OSError(f"{self.url(path)} is not empty")
        else:
            self.rm_file(path)

    def rm_file(self, path: str) -> None:
        if self.is_real(path):
            with contextlib.suppress(FileNotFoundError):
                self._ask("rm_file", path)
            return
        os.makedirs(f"{self._upper.root}/{self._protocols[0]}:", exist_ok=True)
        self._upper.hide(self._key(path))
        with contextlib.suppress(FileNotFoundError):
            (shutil.rmtree if os.path.isdir(self._copy(path)) else os.unlink)(self._copy(path))
            # In a bucket, a folder goes with its last file.
            if "/" in (parent := self._parent(path)).strip("/") and not self.ls(parent):
                self.rm_file(parent)

    def _key(self, path: str) -> str:
        return "/" + self.url(path).replace("://", ":/").rstrip("/")

    def _copy(self, path: str) -> str:
        return self._upper.root + self._key(path)

    def _read(self, name: str, path: str, **kwargs: Any) -> Any:
        """Ask the store, unless the script has deleted the path or a folder above it."""
        names = self._key(path).split("/")
        paths = ("/".join(names[: end + 1]) for end in range(2, len(names)))
        if any(os.path.exists(self._upper.whiteout(each)) for each in paths):
            raise FileNotFoundError(path)
        return self._ask(name, path, **kwargs)

    def _ask(self, name: str, path: str, **kwargs: Any) -> Any:
        return _unviewed(lambda: getattr(self._store, name)(path, **kwargs))


class _Upload(AbstractBufferedFile):  # type: ignore[misc]
    """Like an object in a bucket, it shows only once it is whole."""

    def __init__(self, view: _View, path: str, copy: str, drafts: str) -> None:
        super().__init__(view, path, "wb")
        self._copy, self._draft = copy, tempfile.NamedTemporaryFile(dir=drafts, delete=False)  # noqa: SIM115

    def _upload_chunk(self, final: bool = False) -> None:
        self._draft.write(self.buffer.getbuffer())
        if final:
            self._draft.close()
            os.makedirs(os.path.dirname(self._copy), exist_ok=True)
            move(self._draft.name, self._copy)
