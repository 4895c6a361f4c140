"""A folder of numbered checkpoints, each of which comes and goes in one step.

Where folders can be renamed, a checkpoint is written and deleted under a hidden name. Elsewhere it has its
own name all along, and the hidden name is that of an empty file beside it. That mark says that a lack of the
manifest, which is written last and deleted first, is no damage.
"""

import contextlib
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from onemesh._util.wording import some
from onemesh.errors import Error, InvalidArgumentError, NotFoundError
from onemesh.state.checkpoint import manifest
from onemesh.state.storage import files
from onemesh.state.storage.disk import PROBE
from onemesh.state.storage.files import DamageError
from onemesh.state.storage.place import Item, Place

_NUMBERED = re.compile(r"checkpoint-([0-9]{6,})")
_UNFINISHED = re.compile(r"\.(checkpoint-[0-9]{6,})\.[0-9a-f]{8}\.partial")
_DATA = re.compile(r"rank-[0-9]+\.safetensors")
_LOOKED_AT = 1000  # entries of a folder that may be a data set's

Listing = Mapping[str, Item]


def _is_a_checkpoint_itself(folder: Place, listing: Listing) -> bool:
    # Programs that copy add to a file's name until it is complete: `.rank-0.safetensors.Ab12Cd`.
    if any(map(_DATA.search, listing)):
        return True
    return any(
        manifest.NAME in name
        and item.kind == "file"
        and manifest.FORMAT.encode() in (folder / name).opening(256)
        for name, item in listing.items()
    )


def _numbered(listing: Listing) -> dict[int, str]:
    found = map(_NUMBERED.fullmatch, listing)
    return dict(sorted(((int(match[1]), match[0]) for match in found if match), reverse=True))


def _is_checkpoint(path: Place, item: Item) -> bool:
    """Whole, damaged or half copied. Only a folder with nothing but other programs' files is none."""
    if item.kind != "folder":
        return item.is_link
    names = path.listing()
    if not names and path.appears_whole:  # a bucket with real folders may keep that of a deleted one
        return False
    ours = any(manifest.NAME in name or _DATA.search(name) for name in names)
    return ours or all(name.startswith(".") for name in names)


def _marks(listing: Listing) -> dict[str, str]:
    """For each mark, the name of the checkpoint that it stands beside."""
    found = (_UNFINISHED.fullmatch(name) for name, item in listing.items() if item.kind == "file")
    return {match[0]: match[1] for match in found if match}


def _has_manifest(path: Place) -> bool:
    try:
        manifest.read(path)
    except DamageError:
        return False
    except manifest.NewerFormatError:
        pass
    return True


def checkpoints(path: Place) -> Iterator[Place]:
    """The checkpoint that `path` is, or those under it, newest first, each found on demand."""
    item = path.look()
    if item is not None and item.kind == "file":
        other = files.impostor(path, path.opening())
        raise InvalidArgumentError(
            other.message if other else f"{path} is a file, but a checkpoint is a folder",
            hint=other.hint if other else "`run.load_weights` reads a safetensors file",
        )
    if item is None or item.kind != "folder":
        if item is not None or _NUMBERED.fullmatch(path.name):
            raise NotFoundError(f"the checkpoint {path} does not exist")
        return
    listing, found = path.listing(), False
    if not listing and path.appears_whole and _NUMBERED.fullmatch(path.name):
        raise NotFoundError(f"the checkpoint {path} does not exist")
    marked = set(_marks(listing).values())
    for name in _numbered(listing).values():
        if _has_manifest(path / name) if name in marked else _is_checkpoint(path / name, listing[name]):
            found = True
            yield path / name
    if not found and (
        _is_a_checkpoint_itself(path, listing)
        or (_NUMBERED.fullmatch(path.name) and _is_checkpoint(path, item))
    ):
        yield path


def elsewhere(path: Place) -> str | None:
    """For a folder without checkpoints, a sentence on what in it the user may have meant."""
    saved, weights = [], []
    with contextlib.suppress(OSError):
        listing = path.listing()
        drafts = set(_marks(listing).values())
        for name in sorted(listing.keys() - drafts)[:_LOOKED_AT]:
            with contextlib.suppress(OSError, Error):
                inner = (path / name).listing() if listing[name].kind == "folder" else {}
                if name.startswith("."):
                    continue
                if inner and list(islice(checkpoints(path / name), 1)):
                    saved.append(name)
                elif any(each.endswith(".safetensors") for each in (name, *inner)):
                    weights.append(name)
    if saved:
        return f"there are checkpoints in its subfolder {some(saved)}; name one, such as {path / saved[0]}"
    if weights:
        return f"it holds bare weights in {some(weights)}, which `run.load_weights` reads"
    return None


class Draft(NamedTuple):
    """A checkpoint that is being written or deleted."""

    final: Place
    hidden: Place
    renames: bool

    @classmethod
    def of(cls, final: Place, renames: bool) -> "Draft":
        return cls(final, final.parent / _hidden_name(final.name), renames)

    @property
    def folder(self) -> Place:
        """Where its files are."""
        return self.hidden if self.renames else self.final

    def commit(self, names: Collection[str], contents: bytes) -> None:
        """Turn a draft whose data files are stored into a checkpoint."""
        listing = self.folder.listing()
        if absent := [name for name in names if name not in listing]:
            raise DamageError(
                f"rank 0 does not see {some(absent)} in {self.folder}",
                hint="all ranks must see the same folder",
            )
        (self.folder / manifest.NAME).write_small(contents)
        self.folder.sync_folder()
        if self.renames:
            self.hidden.move(self.final)
            self.final.parent.sync_folder()
        else:
            with contextlib.suppress(OSError, Error):  # beside a manifest it means nothing
                self.final.parent.delete([self.hidden.name])

    def hide(self) -> None:
        """Turn a checkpoint into a draft."""
        if self.renames:
            self.final.move(self.hidden)
        else:
            self.hidden.write_small(b"")
            self.final.parent.sync_folder()

    def discard(self, names: Collection[str] | None = None) -> None:
        """Delete our files. If others' files are in the folder too, it stays, under its own name."""
        with contextlib.suppress(OSError, Error):  # the next save tries again
            item = self.folder.look()
            if item is not None and item.is_link:
                return
            listing = self.folder.listing()
            data = [name for name in listing if _DATA.fullmatch(name) and (names is None or name in names)]
            for ours in ([manifest.NAME], [*data, PROBE]):
                self.folder.delete([name for name in ours if name in listing])
            left = self.folder.listing()
            if not left:
                self.folder.remove_folder()
            elif all(name.startswith(".nfs") for name in left):  # files that a reader still has open
                return
            elif self.renames:
                self.hidden.move(self.final)
            if not self.renames:
                self.final.parent.delete([self.hidden.name])


def _hidden_name(name: str) -> str:
    return f".{name}.{secrets.token_hex(4)}.partial"


def prepare(folder: Place) -> None:
    """Make the folder, unless something else is in its place."""
    item = folder.look()
    if item is not None and item.kind == "file":
        raise InvalidArgumentError(f"{folder} is a file, but checkpoints are saved under a folder")
    folder.make_folder()


def renames(folder: Place) -> bool:
    """Whether drafts in this folder have hidden names."""
    return folder.renames_folders((_hidden_name("checkpoint-000000"), _hidden_name("checkpoint-000000")))


def begin(folder: Place, renames: bool) -> Draft:
    """Start the next checkpoint, and clear away what killed jobs left."""
    listing = folder.listing()
    if _is_a_checkpoint_itself(folder, listing):
        raise InvalidArgumentError(
            f"{folder} is itself a checkpoint", hint="save to the folder that holds the numbered checkpoints"
        )
    leftovers = [found for found in map(_UNFINISHED.fullmatch, listing) if found]
    for found in leftovers:
        left = Draft(folder / found[1], folder / found[0], listing[found[0]].kind == "folder")
        if left.renames or not _has_manifest(left.final):
            left.discard()
        else:
            folder.delete([left.hidden.name])
    if leftovers:
        listing = folder.listing()
    # Nor the number of a mark that could not be cleared away, which would excuse later damage.
    number = max(_numbered({**listing, **dict.fromkeys(_marks(listing).values(), Item("folder"))}), default=0)
    draft = Draft.of(folder / f"checkpoint-{number + 1:06}", renames)
    try:
        if not renames:
            draft.hide()
        draft.folder.make_folder()
    except OSError:
        draft.discard()
        raise
    return draft
