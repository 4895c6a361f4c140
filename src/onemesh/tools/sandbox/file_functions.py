"""The Python functions that reach files. The sandbox and `spread` each intercept this one table."""

import contextlib
import enum
import os
import re
from collections.abc import Iterable
from typing import Any

from onemesh.tools.sandbox.interception import Call

OPEN = "io:open(file, mode, buffering, encoding, errors, newline, closefd, opener)"
INSTALLED = re.compile(r"/.*?/(site|dist)-packages/")  # matches the path of an installed package's file


class Effect(enum.Enum):
    """What a function does to the last parameter that `FUNCTIONS` names for it, or to the last two."""

    READ = "reads a file"
    STAT = "reads a file's mode, size and times"
    LIST = "lists a folder"
    ENTER = "makes a folder a working directory"
    LOCK = "locks an open file"
    OPEN = "reads or writes a file, as its other arguments say"
    WRITE = "replaces a file's content"
    UPDATE = "changes a file's length, mode, owner, times or attributes"
    CREATE = "makes a folder, a pipe or a symbolic link"
    REMOVE = "removes a file or an empty folder"
    RENAME = "renames a file or a folder"
    LINK = "makes a hard link"


# pathlib, shutil, tempfile and NumPy call these, and `open` does with `opener_of`. Other libraries need an
# entry only for a function that hands a path to compiled code.
FUNCTIONS = {
    Effect.READ: (
        *("os:access(path)", "os:readlink(path)", "os:statvfs(path)", "os:pathconf(path)"),
        *("os:getxattr(path)", "os:listxattr(path)"),
        "torch:PyTorchFileReader.__init__(self, file)",
        "torch:jit.load(f)",
        "safetensors:safe_open(filename)",
        "tokenizers:Tokenizer.from_file(path)",
        "pyarrow.parquet:read_table(source)",
        "cv2:imread(filename)",
    ),
    Effect.STAT: ("os:stat(path)", "os:lstat(path)"),
    Effect.LIST: ("os:listdir(path)", "os:scandir(path)"),
    Effect.ENTER: (
        "os:chdir(path)",
        "subprocess:Popen.__init__(self, args, bufsize, executable, stdin, stdout, stderr, preexec_fn, "
        "close_fds, shell, cwd)",
    ),
    Effect.LOCK: ("fcntl:flock(fd)", "fcntl:lockf(fd)"),
    Effect.OPEN: (
        "os:open(path)",
        "sqlite3:connect(database)",
        "torch:from_file(filename)",
        "torch:UntypedStorage.from_file(filename)",
        "torch:distributed.FileStore.__init__(self, file_name)",
        "pyarrow:memory_map(path)",
        "pyarrow:OSFile(path)",  # under pandas' Parquet and Feather
    ),
    Effect.WRITE: (
        "torch:PyTorchFileWriter.__init__(self, file)",  # under torch.save, torch.export and torch.package
        "torch:ScriptModule.save(self, filename)",
        "torch:ScriptFunction.save(self, filename)",
        "torch:profiler.profile.export_chrome_trace(self, path)",
        "safetensors:serialize_file(tensor_dict, filename)",
        "tokenizers:Tokenizer.save(self, path)",
        "pyarrow.parquet:write_table(table, where)",
        "pyarrow.feather:write_feather(df, dest)",
        "pyarrow.csv:write_csv(data, output_file)",
        "cv2:imwrite(filename)",
        "huggingface_hub.file_download:xet_get(incomplete_path)",
    ),
    Effect.UPDATE: (
        *(f"os:{name}(path)" for name in ("chmod", "chown", "lchown", "utime", "truncate")),
        *("os:setxattr(path)", "os:removexattr(path)", "os:fchmod(fd)", "os:fchown(fd)"),
    ),
    Effect.CREATE: ("os:mkdir(path)", "os:mkfifo(path)", "os:mknod(path)", "os:symlink(src, dst)"),
    Effect.REMOVE: ("os:remove(path)", "os:unlink(path)", "os:rmdir(path)"),
    Effect.RENAME: ("os:rename(src, dst)", "os:replace(src, dst)"),
    Effect.LINK: ("os:link(src, dst)",),
}


def open_flags(call: Call) -> int:
    """The flags of `os.open` that correspond to a call of `Effect.OPEN`."""
    if call.name == "os:open":
        return int(call.get("flags", 1))
    if call.name.startswith("pyarrow:"):
        writes = call.get("mode", 1) not in (None, "r", "rb")
    else:
        writes = "FileStore" in call.name or call.get("shared", 1)
    return os.O_RDWR | os.O_CREAT if writes else os.O_RDONLY


def opener_of(call: Call) -> Any:
    """An `opener` that leads a call of `open` through `os.open`. The file keeps the name it was given."""
    return call.get("opener") or (lambda path, flags: os.open(path, flags, 0o666))


def path_text(path: Any) -> str | None:
    """A path as a string; None for a descriptor or a buffer."""
    return os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else None


class DirEntry:
    """Stands in for `os.DirEntry`, which Python code cannot make.

    Args:
        location: The path by which to ask about it. After `os.scandir(fd)`, `path` is only a name.
        kinds: The results of `os.path.islink`, `isdir` and `isfile`, if they are known already.
    """

    def __init__(self, name: Any, path: Any, location: Any, kinds: Iterable[bool] = ()) -> None:
        self.name, self.path, self._location = name, path, location
        self._kinds = dict(zip(("islink", "isdir", "isfile"), kinds, strict=False))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._location, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._location).st_ino

    def is_junction(self) -> bool:
        return False

    def is_symlink(self) -> bool:
        return self._is("islink")

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is("isdir") and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is("isfile") and (follow_symlinks or not self.is_symlink())

    def _is(self, kind: str) -> bool:
        return self._kinds[kind] if self._kinds else getattr(os.path, kind)(self._location)


class DirEntries(contextlib.ExitStack):
    """Stands in for the result of `os.scandir`: an iterator that is also a context manager."""

    def __init__(self, entries: Iterable[DirEntry]) -> None:
        super().__init__()
        self._entries = iter(entries)

    def __iter__(self) -> "DirEntries":
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)
