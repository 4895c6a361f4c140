"""Places behind a URL, through fsspec. A store that has answered once is waited for when it is away."""

import contextlib
import errno
import os
import posixpath
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import fsspec
from fsspec.registry import known_implementations

from onemesh.errors import CheckpointError, Error, InvalidArgumentError, UnavailableError
from onemesh.job.monitor import progress
from onemesh.state.logs.redaction import redact
from onemesh.state.storage.files import Chunks, DamageError, FileReader, Place, Stat
from onemesh.state.storage.ranges import RangeReader, Request

T = TypeVar("T")

_PATIENCE = "ONEMESH_STORAGE_PATIENCE"
_PART, _MOST_PARTS = 32 << 20, 9000  # S3 takes 10,000 parts to a file
# Here an upload is atomic, folders are only prefixes, and to make one might make a bucket.
_BUCKET_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss", "oci", "tos"}
_PERMANENT = (IsADirectoryError, NotADirectoryError, FileExistsError, ValueError, TypeError)
_PERMANENT_CODES = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)
_LINK = re.compile(r"(?s)(.*?)([A-Za-z][\w+.-]+)://(.*?)(::[A-Za-z][\w+.-]+(?::.*)?)?")

_answered: set[tuple[str, str]] = set()  # the protocols and buckets that this process has reached


@dataclass(frozen=True)
class Remote(Place):
    """A URL. `before` and `after` are the other links of a chain, such as `zip://a::s3://b/c.zip`."""

    path: str
    protocol: str
    before: str = ""
    after: str = ""

    @classmethod
    def parse(cls, url: str) -> "Remote":
        """The place that a URL names, if a back end for it is installed."""
        found = _LINK.fullmatch(url)
        if found is None or not found[3].strip("/"):
            raise InvalidArgumentError(f"a URL must be like s3://bucket/folder, but is {redact(url)!r}")
        place = cls(re.sub("//+", "/", found[3]).rstrip("/"), found[2], found[1], found[4] or "")
        try:
            fsspec.get_filesystem_class(place.protocol)
        except ImportError as error:
            package = known_implementations[place.protocol]["class"].partition(".")[0]
            raise UnavailableError(
                f"{place} needs a back end for fsspec that is not installed: {error}",
                hint=None if package == "fsspec" else f"pip install {package}",
            ) from None
        except ValueError:
            raise InvalidArgumentError(
                f"fsspec knows no protocol {place.protocol!r}, which {place} has",
                hint="s3://, gs:// and abfs:// are the usual ones; others come with their own package",
            ) from None
        return place

    def __str__(self) -> str:
        return redact(self.address)

    @property
    def address(self) -> str:
        return f"{self.before}{self.protocol}://{self.path}{self.after}"

    @property
    def is_bucket(self) -> bool:
        return self.protocol in _BUCKET_STORES

    @property
    def _store(self) -> tuple[str, str]:
        return self.protocol, self.path.partition("/")[0]

    def require_store(self, again: bool = True) -> None:
        _patience()
        if self._store in _answered and not again:
            return
        # A missing bucket looks like a missing folder, which `resume` would take for "no checkpoint yet".
        if self.stat() is None and self.is_bucket:
            bucket = replace(self, path=self._store[1])

            def look(fs: Any, path: str) -> Any:
                try:
                    fs.info(path)
                except Exception as error:
                    if not _is_denial(error):  # credentials may be good for one prefix only
                        raise

            try:
                bucket._call("read", look)
            except FileNotFoundError:
                raise CheckpointError(
                    f"the bucket of {self} does not exist",
                    hint="check its name and the endpoint, or make it: onemesh makes no buckets",
                ) from None

    def stat(self) -> Stat | None:
        try:
            return _stat(self._call("read", lambda fs, path: fs.info(path)))
        except FileNotFoundError:
            return None

    def listdir(self) -> dict[str, Stat]:
        def items(fs: Any, path: str) -> dict[str, Stat]:
            found = {each["name"].rstrip("/"): _stat(each) for each in fs.ls(path, detail=True)}
            found.pop(path.rstrip("/"), None)  # a file lists itself, and so does a folder that a console made
            return {posixpath.basename(name): item for name, item in found.items()}

        try:
            return self._call("list", items)
        except FileNotFoundError:
            return {}

    def reader(self) -> FileReader:
        return RangeReader(self._fetch)

    def write(self, chunks: Chunks, size: int) -> None:
        def own_chunks() -> Iterator[bytes | memoryview]:
            try:
                yield from chunks()
            except Error:
                raise
            except Exception as error:  # no fault of the store, so not to be waited out
                raise CheckpointError(f"cannot write {self}: {_reason(error)}") from error

        def upload(fs: Any, path: str) -> None:
            part = max(_PART, (size // _MOST_PARTS >> 20) + 1 << 20)
            file, done = fs.open(path, "wb", block_size=part), 0
            try:
                # A back end sends all it has once that fills a part, and R2 takes only parts of one size.
                for chunk in own_chunks():
                    rest = memoryview(chunk)
                    while piece := rest[: part - done % part]:
                        file.write(piece)
                        rest, done = rest[len(piece) :], done + len(piece)
            except BaseException:
                with contextlib.suppress(Exception):
                    file.closed = True  # to close it would publish the half that was written
                    file.discard()
                raise
            file.close()

        self._call("write", upload)

    def rename(self, target: Place) -> None:
        self._call("rename", lambda fs, path: fs.mv(path, fsspec.url_to_fs(target.address)[1]))

    def delete(self, names: Collection[str]) -> None:
        def delete(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # not `rm`, which takes `*` and `[` for a pattern
                file = replace(self, path=posixpath.join(self.path, name))
                file._call("delete", lambda fs, path: fs.rm_file(path))

        if len(names) > 8 and self.is_bucket:  # a checkpoint has a file for each rank
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(delete, names))
        else:
            for name in names:
                delete(name)

    def mkdir(self) -> None:
        if not self.is_bucket:
            self._call("make", lambda fs, path: fs.makedirs(path, exist_ok=True))

    def rmdir(self) -> None:
        def remove(fs: Any, path: str) -> None:
            # A bucket may have real folders. gcsfs removes one with `rmdir`, and adlfs only as a file.
            for method in (fs.rmdir, fs.rm_file):
                with contextlib.suppress(Exception):  # if it stays, it counts for nothing
                    fs.invalidate_cache()
                    if fs.isdir(path):
                        method(path)

        if not self.is_bucket:
            with contextlib.suppress(FileNotFoundError):
                self._call("delete", lambda fs, path: fs.rmdir(path))
        elif "/" in self.path:  # never the bucket itself
            self._call("delete", remove)

    def _fetch(self, requests: Sequence[Request]) -> list[bytes]:
        def fetch(fs: Any, path: str) -> list[bytes]:
            names, starts, ends = zip(*requests, strict=True)
            paths = [posixpath.join(path, name) for name in names]
            found: list[bytes] = fs.cat_ranges(paths, list(starts), list(ends), on_error="return")
            for (name, start, end), data in zip(requests, found, strict=True):
                if isinstance(data, BaseException) or len(data) != end - start:
                    # Only the file itself shows whether this is damage, or a request that failed.
                    if (size := (self / name).size()) < end:
                        raise DamageError(f"{self / name} is cut short at byte {size}")
                    if isinstance(data, BaseException):
                        raise data
                    raise ValueError(f"{len(data)} bytes of {name} came, but {end - start} were asked for")
            return found

        return self._call("read", fetch)

    def _call(self, verb: str, work: Callable[[Any, str], T]) -> T:
        """`work(file system, path)`, retried while the store is away.

        The back end's errors become a `CheckpointError`, except for `FileNotFoundError`.
        """
        store, since, pause = self._store, None, 0.25
        while True:
            try:
                fs, path = fsspec.url_to_fs(self.address)
                fs.invalidate_cache()  # other ranks and jobs write here too
                result = work(fs, path)
            except Error:
                raise
            except FileNotFoundError:
                _answered.add(store)
                raise
            except Exception as error:
                since = since or time.monotonic()
                permanent = isinstance(error, (*_PERMANENT, NotImplementedError, ImportError))
                if permanent or _is_denial(error) or getattr(error, "errno", None) in _PERMANENT_CODES:
                    raise self._failure(verb, error) from None
                if store not in _answered or time.monotonic() - since > _patience():
                    _answered.discard(store)  # so the cleaning up does not wait as long again
                    raise self._failure(verb, error) from None
                if pause == 0.25:
                    note = (
                        f"cannot {verb} {self} ({_reason(error)}); trying again for up to {_patience():g} s"
                    )
                    print(f"onemesh: {note}", file=sys.stderr, flush=True)
                progress.made()
                time.sleep(pause)
                pause = min(2 * pause, 10)
            else:
                _answered.add(store)
                return result

    def _failure(self, verb: str, error: Exception) -> CheckpointError:
        source = (
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL and ~/.aws"
            if self.protocol in ("s3", "s3a")
            else f"where fsspec's back end for {self.protocol}:// looks"
        )
        denied = _is_denial(error)
        return CheckpointError(
            f"cannot {verb} {self}: {'access is denied: ' if denied else ''}{_reason(error)}",
            hint=f"check the credentials and {'their rights' if denied else 'the endpoint'} on every "
            f"machine; they come from {source}"
            + (". Earlier saves are untouched" if verb == "write" else ""),
        )


def _patience() -> float:
    text = os.environ.get(_PATIENCE) or "300"
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise InvalidArgumentError(f"{_PATIENCE} must be a number of seconds, but is {text!r}")


def _is_denial(error: BaseException) -> bool:
    """s3fs raises PermissionError, gcsfs a bare OSError, and the clouds' libraries errors with a status."""
    statuses = [getattr(error, name, None) for name in ("code", "status", "status_code")]
    return (
        isinstance(error, PermissionError)
        or (isinstance(error, OSError) and str(error).startswith("Forbidden"))
        or any(status in (401, 403) for status in statuses)
        or (error.__cause__ is not None and _is_denial(error.__cause__))
    )


def _stat(details: dict[str, Any]) -> Stat:
    if details["type"] == "directory":
        return Stat("folder")
    return Stat("file", details["size"] or 0)


def _reason(error: Exception) -> str:
    return redact(f"{type(error).__name__}: {error}").removeprefix("PermissionError: ")
