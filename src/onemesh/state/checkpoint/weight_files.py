"""Find and read the headers of weights: one safetensors file, or a Hugging Face folder."""

import math
from dataclasses import dataclass, field
from typing import Any

from onemesh._util.wording import some
from onemesh.errors import CheckpointError, InvalidArgumentError, NotFoundError
from onemesh.state.checkpoint import folder, strict_json, tensor_io
from onemesh.state.checkpoint.grids import tiles
from onemesh.state.checkpoint.strict_json import text
from onemesh.state.checkpoint.tensor_io import Piece, Stored, torch_dtype
from onemesh.state.storage import files
from onemesh.state.storage.files import DamageError, Place

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
NOTE = "onemesh"
"""The key in a file's metadata under which `save_weights` lists tied and frozen weights."""

_DTYPES = {code: name for name, code in tensor_io.CODES.items()}
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


@dataclass
class Weights:
    """The tensors in some safetensors files of one folder. Tied keys share one `Stored`."""

    folder: Place
    tensors: dict[str, Stored] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    fingerprints: dict[str, str] = field(default_factory=dict)


def read(path: Place) -> Weights:
    """What the file, index or folder at `path` holds."""
    if (stat := path.stat()) is None:
        raise NotFoundError(
            f"{path} does not exist", hint="for a model on a hub, pass what `snapshot_download` returns"
        )
    path = _choose(path) if stat.kind == "folder" else path
    weights = Weights(path.parent)
    if path.suffix == ".json":
        places = _read_index(path)
        for name in dict.fromkeys(places.values()):
            found = _read_file(path.parent / name, weights)
            weights.tensors |= {key: stored for key, stored in found.items() if places.get(key) == name}
        if absent := [key for key in places if key not in weights.tensors]:
            raise CheckpointError(
                f"{path} lists weights that are not there: {some(absent)}, the first in {places[absent[0]]}"
            )
    else:
        weights.tensors = _read_file(path, weights)
    weights.tied = {key: kept for key, kept in weights.tied.items() if kept in weights.tensors}
    weights.tensors = {key: weights.tensors[kept] for key, kept in weights.tied.items()} | weights.tensors
    return weights


def _choose(path: Place) -> Place:
    """The file or index that stands for a folder's weights."""
    names = sorted(path.listdir())
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    singles = [name for name in names if name.endswith(".safetensors")]
    for name in (SINGLE, INDEX):  # the order of `from_pretrained`
        if name in names:
            return path / name
    if next(folder.checkpoints(path), None):
        raise InvalidArgumentError(
            f"{path} holds a checkpoint, not bare weights", hint='use `run.load(path, {"model": model})`'
        )
    if len(found := indexes or singles) == 1:
        return path / found[0]
    if found:
        raise InvalidArgumentError(
            f"{path} holds several sets of weights: {some(found)}", hint="name one file"
        )
    if pickles := [name for name in names if name.endswith(PICKLES)]:
        raise CheckpointError(
            f"{path} has no safetensors, only the pickle {some(pickles)}", hint=files.CONVERT_HINT
        )
    raise NotFoundError(f"{path} holds no safetensors file", hint=folder.suggestion(path))


def _read_index(path: Place) -> dict[str, str]:
    """The name of the file that holds each key."""
    document = strict_json.read(path, strict_json.INDEX)
    places = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(places, dict):
        raise CheckpointError(f"{path} is no index of weights: it has no 'weight_map'")
    for key, name in places.items():
        if not files.is_plain_name(name):
            raise CheckpointError(
                f"{path} points outside its folder, at {name!r:.200}"
                if name and isinstance(name, str)
                else f"{path} has {name!r:.60} for {key!r:.200}, where a file's name belongs"
            )
    return places


def read_header(path: Place) -> tuple[dict[str, Any], int]:
    """A safetensors file's header, once it is known to describe the file, and where its data begins."""
    size = path.size()
    head = path.read((0, min(size, 64)))
    begin = 8 + int.from_bytes(head[:8], "little")
    try:
        if begin > size:
            raise DamageError(f"it has {size} bytes, and begins with no header that fits")
        if begin - 8 > (limits := strict_json.HEADER).size:
            raise DamageError(f"its header has {begin - 8} bytes, over the limit of {limits.size}")
        table = strict_json.parse("its header", path.read((8, begin - 8)), limits)
        with strict_json.validating("its header", "table of tensors"):
            _check_table(table, size - begin)
    except DamageError as error:
        damage = CheckpointError(f"{path} is cut short, damaged or no safetensors file: {error.message}")
        raise files.wrong_format(path, head) or damage from None
    return table, begin


def _check_table(table: dict[str, Any], size: int) -> None:
    extents = []
    for key, item in table.items():
        if key == "__metadata__":
            list(map(text, (item or {}).values()))
            continue
        (first, end), shape = strict_json.counts(item["data_offsets"]), strict_json.counts(item["shape"])
        known = _DTYPES.get(item["dtype"])
        if known and end - first != math.prod(shape) * torch_dtype(known).itemsize:
            raise ValueError(f"{key!r} has {end - first} bytes, which does not fit its shape")
        extents += [(first, end - first)] if end != first else []
    if not tiles(extents, size):
        raise ValueError(f"they do not add up to the {size} bytes that follow")


def _read_file(path: Place, weights: Weights) -> dict[str, Stored]:
    """The tensors in one file. What its metadata says of tied and frozen ones is added to `weights`."""
    table, begin = read_header(path)
    metadata = table.pop("__metadata__", None) or {}
    # `safetensors.torch.save_model` notes tied weights as dropped key: kept key.
    weights.tied |= {key: kept for key, kept in metadata.items() if kept in table and key not in table}
    if NOTE in metadata:
        with strict_json.validating(path, "file of weights"):
            note = strict_json.parse(path, metadata[NOTE].encode(), strict_json.HEADER)
            weights.tied |= {key: text(kept) for key, kept in note["tied"].items()}
            weights.left_out += map(text, note["left_out"])
            weights.fingerprints |= {key: text(each) for key, each in note.get("fingerprints", {}).items()}
    found = {}
    for key, item in table.items():
        if item["dtype"] not in _DTYPES:
            raise CheckpointError(f"{key!r} in {path} has dtype {item['dtype']}, which onemesh cannot read")
        shape = tuple(item["shape"])
        piece = Piece(path.name, begin + item["data_offsets"][0], (0,) * len(shape), shape)
        found[key] = Stored(torch_dtype(_DTYPES[item["dtype"]]), shape, [piece] if all(shape) else [])
    return found
