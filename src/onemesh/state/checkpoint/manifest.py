"""The manifest: what a checkpoint holds and where. docs/checkpoint-format.md is its specification."""

import datetime
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import xxhash

from onemesh.errors import CheckpointError
from onemesh.job.comm.versions import onemesh_version
from onemesh.state.checkpoint import encoding, strict_json
from onemesh.state.checkpoint.catalog import Catalog, CatalogV1
from onemesh.state.checkpoint.strict_json import count, text
from onemesh.state.checkpoint.version_2 import CatalogV2
from onemesh.state.storage.files import DamageError, Place

FORMAT = "onemesh-checkpoint"
VERSION = 2
NAME = "manifest.json"
KINDS = ("module", "optimizer", "object", "value")

_OPENING = b'{"checksum":"'
_SEAL = re.compile(re.escape(_OPENING) + rb'([0-9a-f]{16})",')
_EXAMINED = 1 << 20  # up to this size a damaged manifest is parsed, to say more of what is wrong


class NewerFormatError(CheckpointError):
    """A checkpoint is sound, but a later onemesh wrote it."""


UNREADABLE = (DamageError, NewerFormatError)
"""What `read` raises because of the file itself."""


class Entry(NamedTuple):
    """One member of the user's state."""

    kind: str
    type: str
    state: Any
    left_out: list[str]
    fingerprints: dict[str, str]


class Manifest(NamedTuple):
    """All that a checkpoint holds, but for the tensors' bytes.

    Attributes:
        not_finite: The weights that hold NaN or an infinity; None in version 1, which does not say.
        passed_over: The checkpoints beside it that a resume has passed over, and that `keep` spares.
    """

    version: int
    about: dict[str, str]
    entries: dict[str, Entry]
    not_finite: list[str] | None
    passed_over: list[str]
    catalog: Catalog


def seal(document: dict[str, Any]) -> bytes:
    """The document as JSON that begins with the checksum of all that follows."""
    rest = strict_json.dumps(document)[1:]
    return _OPENING + xxhash.xxh3_64_hexdigest(rest).encode() + b'",' + rest


def dumps(
    entries: dict[str, Entry], not_finite: list[str], catalog: dict[str, Any], passed_over: Iterable[str] = ()
) -> bytes:
    """The manifest's file. Refuses to write what `read` would refuse to read."""
    about = {
        "created": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "onemesh": onemesh_version(),
        "torch": str(torch.__version__),
    }
    data = seal(
        {
            "format": FORMAT,
            "version": VERSION,
            "about": about,
            "not_finite": not_finite,
            "passed_over": sorted(passed_over),
            "entries": {name: entry._asdict() for name, entry in entries.items()},
            **catalog,
        }
    )
    if len(data) > strict_json.MAX_BYTES:
        raise CheckpointError(
            f"the manifest would have {len(data)} bytes, over the limit of {strict_json.MAX_BYTES}",
            hint="keep long lists of numbers in tensors or NumPy arrays",
        )
    return data


def read(folder: Place) -> Manifest:
    """The manifest of the checkpoint in `folder`, checked in every field."""
    path = folder / NAME
    data = path.read_bytes(strict_json.MAX_BYTES)
    found = _SEAL.match(data)
    intact = found is not None and found[1].decode() == xxhash.xxh3_64_hexdigest(data[found.end() :])
    if not intact and len(data) > _EXAMINED:
        raise DamageError(f"{path} does not match its checksum")
    document = strict_json.parse(path, data)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise DamageError(f"{path} is not the manifest of a onemesh checkpoint")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        message = f"{path} has format version {version}, but this onemesh reads up to version {VERSION}"
        if intact:  # no damage: to fall back on an older checkpoint would throw good work away
            raise NewerFormatError(message, hint="upgrade onemesh")
        raise DamageError(f"{message}, and it does not match its checksum")
    with strict_json.validating(path, "manifest"):
        manifest = _build(folder, document)
    if not intact:
        raise DamageError(f"{path} does not match its checksum")
    return manifest


def _build(folder: Place, document: dict[str, Any]) -> Manifest:
    version = count(document["version"])
    if version < 1:
        raise ValueError("its version is 0")
    catalog = CatalogV1(document) if version == 1 else CatalogV2(folder, document)
    if not catalog.ranks:
        raise ValueError("it has no ranks")
    entries = {
        name: Entry(
            entry["kind"],
            text(entry["type"]),
            entry["state"],
            list(map(text, entry["left_out"])),
            {key: text(value) for key, value in entry.get("fingerprints", {}).items()},
        )
        for name, entry in document["entries"].items()
    }
    for name, entry in entries.items():
        state = encoding.decode_on_meta(entry.state, catalog.tensors)
        if entry.kind not in KINDS or not _is_well_formed(entry.kind, state):
            raise ValueError(f"entry {name!r} is no well-formed {entry.kind!r}")
    about = {key: text(value) for key, value in document["about"].items()}
    not_finite = None if version == 1 else list(map(text, document["not_finite"]))
    passed_over = list(map(text, document.get("passed_over", ())))
    return Manifest(version, about, entries, not_finite, passed_over, catalog)


def _is_well_formed(kind: str, state: Any) -> bool:
    if kind == "module":
        return type(state) is dict and all(isinstance(key, str) for key in state)
    if kind == "optimizer":
        names = {text(name) for group in state["param_groups"] for name in group["params"]}
        return type(state) is dict and type(state["state"]) is dict and names >= state["state"].keys()
    return True
