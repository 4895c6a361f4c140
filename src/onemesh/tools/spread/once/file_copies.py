"""Give a rank the content of one of rank 0's files, where its own disk has another or none.

All functions here run under `callers.local()`.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import xxhash

from onemesh._util.seeds import key
from onemesh.errors import UnavailableError
from onemesh.job.launcher.fork_server import SCRATCH
from onemesh.tools.spread.once.rank_zero import rank_zero

_CHUNK = 8 << 20
_offered: set[int] = set()  # so that no other file can be asked for


class Offer(NamedTuple):
    """A file on rank 0, by its path or its descriptor. It is `busy` while the script has it open to write."""

    source: Any
    mode: int
    size: int
    changed: int
    busy: bool


def placeholder(size: int = 0) -> int:
    """The descriptor of a sparse file without a name, for a rank to have in place of rank 0's."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.truncate(size)
        return os.dup(file.fileno())


def install() -> None:
    """Have rank 0 answer requests for the files that it has offered."""
    rank_zero.channel.answers.update(content=_if_offered(_content), digest=_if_offered(_digest))


def make_offer(source: str | int, found: os.stat_result, busy: bool = False) -> tuple[Any, ...]:
    """On rank 0: the fields of an `Offer`."""
    _offered.add(hash(source))
    return source, found.st_mode, found.st_size, found.st_mtime_ns, busy


def locate(path: str, offer: Offer) -> str:
    """`path`, if this machine has rank 0's file there; else that of a copy, which its ranks share."""
    mine = None
    with contextlib.suppress(OSError):
        mine = os.stat(path)
    if not stat.S_ISREG(offer.mode):
        return path if mine else tempfile.gettempdir()
    if mine and (mine.st_size, mine.st_mtime_ns) == (offer.size, offer.changed):
        return path
    folder = f"{os.environ[SCRATCH]}/{key(offer.source)}"
    copy = f"{folder}/{key(offer)}{os.path.splitext(path)[1]}"
    os.makedirs(os.environ[SCRATCH], 0o700, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(copy):
            shutil.rmtree(folder, ignore_errors=True)
            os.mkdir(folder)
            if mine and mine.st_size == offer.size and _is_same(path, offer):
                os.symlink(os.path.abspath(path), copy)
            else:
                with open(f"{folder}/draft", "wb") as draft:
                    fetch(offer, draft.fileno())
                os.rename(draft.name, copy)
    return copy


def fetch(offer: Offer, fd: int) -> None:
    """Copy rank 0's file into an open one. Chunks of zeros stay holes."""
    os.ftruncate(fd, offer.size)
    end = 0
    for start, end, data in rank_zero.channel.ask("content", offer.source, offer.size) if offer.size else ():  # noqa: B007
        while data:
            written = os.pwrite(fd, data, start)
            start, data = start + written, data[written:]
    if end != offer.size:
        raise UnavailableError(
            f"{offer.source} was removed or cut short before {socket.gethostname()} had read it",
            hint="another thread or program changes it; wait for that before the script reads the file",
        )


def _is_same(path: str, offer: Offer) -> bool:
    return list(rank_zero.channel.ask("digest", offer.source, offer.size)) == list(_digest(path, offer.size))


def _if_offered(answer: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    return lambda source, size: answer(source, size) if hash(source) in _offered else iter(())


def _content(source: str | int, size: int) -> Iterator[tuple[int, int, bytes]]:
    for start, data in _chunks(source, size):
        yield start, start + len(data), b"" if data == bytes(len(data)) else data


def _digest(source: str, size: int) -> Iterator[bytes]:
    digest = xxhash.xxh3_128()
    for _, data in _chunks(source, size):
        digest.update(data)
    yield digest.digest()


def _chunks(source: str | int, size: int) -> Iterator[tuple[int, bytes]]:
    with open(source, "rb", 0, closefd=isinstance(source, str)) as file:
        start = 0
        while data := os.pread(file.fileno(), min(_CHUNK, size - start), start):
            yield start, data
            start += len(data)
