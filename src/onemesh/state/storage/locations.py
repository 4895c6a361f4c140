"""Turn the path or URL that a script passes into a `Place`. A tool that runs the script may redirect it."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from onemesh.errors import InvalidArgumentError
from onemesh.state.logs.redaction import redact
from onemesh.state.storage.disk import Disk
from onemesh.state.storage.files import Place

Redirect = Callable[[str, Path], Path]
"""Takes the name of a call and its path. A URL is given as a path that does not exist: `/s3:/bucket/a`."""

_redirects: list[Redirect] = []


def resolve(kind: str, path: str | os.PathLike[str]) -> Place:
    """The place for a call such as `run.save`. It is absolute, so that a later `chdir` cannot move it."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise InvalidArgumentError(
            f"{kind} needs a path or a URL, but got {type(path).__name__} {path!r:.60}"
        )
    text = re.sub("^(file|local)://", "", text)
    if "://" in text:
        from onemesh.state.storage.remote import Remote

        remote = Remote.parse(text)
        stand_in = Path("/", remote.address)
        return remote if (sent := _redirect(kind, stand_in)) == stand_in else Disk(sent)
    if re.match(r"[a-z][a-z0-9]+:/", text) and not os.path.isdir(text.partition("/")[0]):
        raise InvalidArgumentError(
            f"{kind} got {redact(text)}, which is a URL that has lost a slash, as in a `pathlib.Path`",
            hint=f"pass it as a string: {redact(text.replace(':/', '://', 1))!r}",
        )
    try:
        local = Path(text).expanduser().absolute()
    except RuntimeError:
        raise InvalidArgumentError(
            f"{kind} got {text}, but {text.partition('/')[0]} is no user's home folder",
            hint=f"for your own write ~/{text[1:]}, and for a folder of that name ./{text}",
        ) from None
    return Disk(_redirect(kind, local))


def _redirect(kind: str, path: Path) -> Path:
    return _redirects[-1](kind, path) if _redirects else path


@contextlib.contextmanager
def redirected(redirect: Redirect) -> Iterator[None]:
    """A block in which `resolve` gives the path that `redirect` returns."""
    _redirects.append(redirect)
    try:
        yield
    finally:
        _redirects.pop()
