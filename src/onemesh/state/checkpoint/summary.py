"""Tables of what a checkpoint, a folder of them, or a set of weights holds."""

import os
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from onemesh.errors import CheckpointError, NotFoundError
from onemesh.state.checkpoint import folder, manifest, values, verify, weight_files
from onemesh.state.checkpoint.manifest import Manifest
from onemesh.state.checkpoint.pieces import Stored
from onemesh.state.checkpoint.tensor_io import Reader
from onemesh.state.logs.secrecy import hide
from onemesh.state.storage import locations
from onemesh.state.storage.files import DamageError
from onemesh.state.storage.place import Place


def show(given: str | os.PathLike[str], *, check_bytes: bool, list_tensors: bool) -> bool:
    """Print the tables, and return whether no damage was found."""
    console, path = Console(highlight=False), locations.resolve("onemesh inspect", given)
    if not console.is_terminal:
        console.width = 1000  # a name broken over two lines cannot be found by grep
    try:
        path.require_store()
        if path.look() is None:
            raise NotFoundError(
                f"{path} does not exist", hint="pass the path that the script gave `run.save`"
            )
        found = [] if path.is_a("file") else list(folder.checkpoints(path))
        if not found:
            _show_weights(console, path)
            return True
        results = [(each, *_examine(each, check_bytes)) for each in found]
    except OSError as error:
        if isinstance(error, NotFoundError):
            raise
        raise CheckpointError(f"cannot read {path}: {error}") from None
    rows = []
    for each, contents, faults in results:
        status = "damaged" if faults else "verified" if check_bytes else "complete"
        if contents is None:
            rows.append([each.name, "", "", "", "unreadable"])
        else:
            status += ", not finite" if contents.not_finite else ""
            ranks, size = str(contents.catalog.ranks), decimal(sum(contents.catalog.sizes.values()))
            rows.append([each.name, contents.about.get("created", ""), ranks, size, status])
    console.print(_table(["Checkpoint", "Saved", "Ranks", "Size", "Status"], rows))
    for each, contents, faults in results:
        if contents is not None and not faults:
            _show_contents(console, each, contents, list_tensors)
            break
    for _, _, faults in results:
        for fault in faults:
            console.print(_text(fault), soft_wrap=True, style="red")
    return not any(faults for _, _, faults in results)


def _examine(path: Place, check_bytes: bool) -> tuple[Manifest | None, list[str]]:
    try:
        contents = manifest.read(path)
    except (DamageError, manifest.NewerFormatError) as error:
        return None, [error.message]
    faults = verify.check_sizes(path, contents.catalog.sizes)
    if check_bytes and not faults:
        with Reader(path) as reader:
            faults = verify.check_bytes(reader, contents.catalog, contents.catalog.tensors)
    return contents, faults


def _show_contents(console: Console, path: Place, contents: Manifest, list_tensors: bool) -> None:
    writer = f"onemesh {contents.about.get('onemesh', '?')} and torch {contents.about.get('torch', '?')}"
    console.print(_text(f"{path.name}: format {contents.version}, written by {writer}"), soft_wrap=True)
    rows = []
    for name, entry in contents.entries.items():
        held = [contents.catalog.tensors[each] for each in dict.fromkeys(values.tensor_names(entry.state))]
        note = ", ".join(sorted({values.dtype_name(stored.dtype) for stored in held}))
        if entry.left_out:
            note += f" ({len(entry.left_out)} frozen left out)"
        if not held and entry.kind != "optimizer":
            note = repr(values.decode(entry.state, None, lambda name, live: live))[:1000]
            note = hide(f"{name}={note}").removeprefix(f"{name}=")  # its name may say that it is a secret
            note = note if len(note) <= 60 else f"{note[:57]}..."
        size = decimal(sum(stored.nbytes() for stored in held)) if held else ""
        rows.append([name, entry.type, str(len(held) or ""), size, note])
    console.print(_table(["Name", "Type", "Tensors", "Size", "Holds"], rows))
    if list_tensors:
        console.print(_tensor_table(contents.catalog.tensors))


def _show_weights(console: Console, path: Place) -> None:
    try:
        weights = weight_files.read(path)
    except NotFoundError as error:
        raise NotFoundError(f"{path} holds no checkpoint, and no safetensors file", hint=error.hint) from None
    stored = {name: each for name, each in weights.tensors.items() if name not in weights.tied}
    console.print(_tensor_table(stored))
    size = decimal(sum(each.nbytes() for each in stored.values()))
    console.print(
        f"{len(stored)} tensors, {size}. Headers and sizes are sound; bare weights have no checksums."
    )


def _tensor_table(tensors: Mapping[str, Stored]) -> Table:
    rows = (
        [name, values.dtype_name(each.dtype), str(each.shape), decimal(each.nbytes()), str(len(each.pieces))]
        for name, each in tensors.items()
    )
    return _table(["Tensor", "Dtype", "Shape", "Size", "Pieces"], rows)


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for title in titles:
        numeric = title in ("Ranks", "Size", "Tensors", "Pieces")
        table.add_column(title, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(text: str) -> Text:
    """Names come from files, and must act neither as markup nor as terminal codes."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text))
