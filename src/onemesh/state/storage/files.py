"""Files that are read with suspicion."""

import re

from onemesh.errors import CheckpointError

_NOT_PLAIN = re.compile(r"[/\\\0\ud800-\udfff]")
CONVERT_HINT = (
    "onemesh runs no pickle; if you trust the file, `torch.load` it and `run.save_weights` the model"
)


class DamageError(CheckpointError):
    """Files are damaged, or unfit to go on from. Only this makes `resume` try an older checkpoint."""


def is_plain_name(name: object) -> bool:
    """Whether `name` can only mean a file directly in a folder."""
    return isinstance(name, str) and name not in ("", ".", "..") and not _NOT_PLAIN.search(name)


def impostor(path: object, opening: bytes) -> DamageError | None:
    """The error for a file that does not parse, if its first bytes show what it is instead."""
    if opening.startswith(b"version https://git-lfs"):
        return DamageError(f"{path} is a Git LFS pointer, not the file itself", hint="run `git lfs pull`")
    pickled = opening[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05") and opening[8:9] != b"{"
    if pickled or opening.startswith(b"PK\x03\x04"):
        return DamageError(f"{path} is a pickle, as `torch.save` writes, not safetensors", hint=CONVERT_HINT)
    return None
