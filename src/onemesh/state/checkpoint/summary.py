"""Tables of what a checkpoint, a folder of them, or a set of weights holds, for `onemesh inspect`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from onemesh.errors import CheckpointError, NotFoundError
from onemesh.state.checkpoint import encoding, folder, manifest, weight_files
from onemesh.state.checkpoint.catalog import check_sizes
from onemesh.state.checkpoint.manifest import Manifest
from onemesh.state.checkpoint.tensor_io import Reader, Stored, dtype_name
from onemesh.state.logs.redaction import redact
from onemesh.state.storage import locations
from onemesh.state.storage.files import Place


def describe(
    given: str | os.PathLike[str], *, check_bytes: bool, list_tensors: bool
) -> tuple[str, list[str]]:
    """The text to print, and one message for each damage that was found. The text ends with those."""
    path = locations.resolve("onemesh inspect", given)
    try:
        path.require_store()
        if (stat := path.stat()) is None:
            raise NotFoundError(
                f"{path} does not exist", hint="pass the path that the script gave `run.save`"
            )
        paths = [] if stat.kind == "file" else list(folder.checkpoints(path))
        if not paths:
            return "\n".join(_weights(path)), []
        results = [(each, *_examine(each, check_bytes)) for each in paths]
    except NotFoundError:
        raise
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    rows, newest = [], list[str]()
    for each, contents, faults in results:
        if contents is None:
            rows.append([each.name, "", "", "", "unreadable"])
            continue
        status = "damaged" if faults else "verified" if check_bytes else "complete"
        status += ", not finite" if contents.not_finite else ""
        ranks, size = str(contents.catalog.ranks), decimal(sum(contents.catalog.sizes.values()))
        rows.append([each.name, contents.about.get("created", ""), ranks, size, status])
        if not (faults or newest):
            newest = list(_contents(each, contents, list_tensors))
    damage = [_printable(fault) for _, _, faults in results for fault in faults]
    overview = _table(["Checkpoint", "Saved", "Ranks", "Size", "Status"], rows)
    return "\n".join([overview, *newest, *damage]), damage


def _examine(path: Place, check_bytes: bool) -> tuple[Manifest | None, list[str]]:
    try:
        contents = manifest.read(path)
    except manifest.UNREADABLE as error:
        return None, [error.message]
    faults = check_sizes(path, contents.catalog.sizes)
    if check_bytes and not faults:
        with Reader(path) as reader:
            faults = contents.catalog.check_bytes(reader, contents.catalog.tensors)
    return contents, faults


def _contents(path: Place, contents: Manifest, list_tensors: bool) -> Iterator[str]:
    writer = f"onemesh {contents.about.get('onemesh', '?')} and torch {contents.about.get('torch', '?')}"
    yield _printable(f"{path.name}: format {contents.version}, written by {writer}")
    rows = []
    for name, entry in contents.entries.items():
        held = [contents.catalog.tensors[each] for each in dict.fromkeys(encoding.tensor_names(entry.state))]
        note = ", ".join(sorted({dtype_name(stored.dtype) for stored in held}))
        if entry.left_out:
            note += f" ({len(entry.left_out)} frozen left out)"
        if not held and entry.kind != "optimizer":
            note = repr(encoding.decode_on_meta(entry.state, {}))[:1000]
            note = redact(f"{name}={note}").removeprefix(f"{name}=")  # its name may say that it is a secret
            note = note if len(note) <= 60 else f"{note[:57]}..."
        size = decimal(sum(stored.nbytes() for stored in held)) if held else ""
        rows.append([name, entry.type, str(len(held) or ""), size, note])
    yield _table(["Name", "Type", "Tensors", "Size", "Holds"], rows)
    if list_tensors:
        yield _tensor_table(contents.catalog.tensors)


def _weights(path: Place) -> Iterator[str]:
    try:
        weights = weight_files.read(path)
    except NotFoundError as error:
        raise NotFoundError(f"{path} holds no checkpoint, and no safetensors file", hint=error.hint) from None
    stored = {name: each for name, each in weights.tensors.items() if name not in weights.tied}
    yield _tensor_table(stored)
    size = decimal(sum(each.nbytes() for each in stored.values()))
    yield f"{len(stored)} tensors, {size}. Headers and sizes are sound; bare weights have no checksums."


def _tensor_table(tensors: Mapping[str, Stored]) -> str:
    rows = (
        [name, dtype_name(each.dtype), str(each.shape), decimal(each.nbytes()), str(each.piece_count)]
        for name, each in tensors.items()
    )
    return _table(["Tensor", "Dtype", "Shape", "Size", "Pieces"], rows)


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    table = Table(box=box.SIMPLE_HEAD)
    for title in titles:
        numeric = title in ("Ranks", "Size", "Tensors", "Pieces")
        table.add_column(title, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_printable(cell)) for cell in row))  # as `Text`, a name is no markup
    console = Console(color_system=None)
    if not console.is_terminal:
        console.width = 1000  # a name broken over two lines cannot be found by grep
    with console.capture() as captured:
        console.print(table)
    return captured.get().removesuffix("\n")


def _printable(text: str) -> str:
    """Names come from files, and must not act as terminal codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
