"""The job's secret, with which ranks sign their messages."""

import contextlib
import os
import secrets
import stat
import tempfile
from pathlib import Path

from onemesh.errors import InvalidArgumentError

VARIABLE = "ONEMESH_SECRET"
_SHORTEST, _LONGEST = 16, 4096


def new() -> str:
    return secrets.token_hex(32)


def given() -> bytes | None:
    """The secret that the user or our launcher has set."""
    text = os.fsencode(os.environ.get(VARIABLE, "")).strip()
    if text and not _SHORTEST <= len(text) <= _LONGEST:
        raise InvalidArgumentError(
            f"{VARIABLE} must have {_SHORTEST} to {_LONGEST} characters, but has {len(text)}",
            hint="make one with `openssl rand -hex 32`",
        )
    return text or None


def stored() -> bytes | None:
    """The secret in the home folder, which a cluster's machines often share. The first job makes it."""
    with contextlib.suppress(OSError, RuntimeError):  # no home, or one that cannot be written
        path = Path.home() / ".cache" / "onemesh" / "secret"
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with (
                tempfile.NamedTemporaryFile("w", dir=path.parent) as draft,
                contextlib.suppress(FileExistsError),
            ):
                print(new(), file=draft, flush=True)
                os.link(draft.name, path)  # of the ranks that race, one wins, and none reads half a file
        about = path.stat()
        private = stat.S_ISREG(about.st_mode) and about.st_uid == os.geteuid() and not about.st_mode & 0o077
        if private and about.st_size <= _LONGEST and len(text := path.read_bytes().strip()) >= _SHORTEST:
            return text
    return None
