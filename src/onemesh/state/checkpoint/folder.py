"""A folder of numbered checkpoints: find them, add one atomically, and delete old ones.

Where folders can be renamed, a checkpoint is written and deleted under a hidden name. Elsewhere it has its
own name all along, and the hidden name is that of an empty file beside it: the mark. The manifest is written
last and deleted first, so a marked folder without one is unfinished, and not damaged.
"""

import contextlib
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from onemesh._util.wording import some
from onemesh.errors import CheckpointError, Error, InvalidArgumentError, NotFoundError
from onemesh.state.checkpoint import manifest
from onemesh.state.checkpoint.catalog import check_sizes
from onemesh.state.storage.claims import Claim, claim
from onemesh.state.storage.disk import PROBE
from onemesh.state.storage.files import HIDDEN_NAME, DamageError, Place, Stat, wrong_format

_NUMBERED = re.compile(r"checkpoint-([0-9]{6,})")
_DATA = re.compile(r"rank-[0-9]+\.safetensors")
_LOOKED_AT = 1000  # entries of a folder that may be a data set's


def checkpoints(path: Place) -> Iterator[Place]:
    """The checkpoint that `path` is, or those under it, newest first, each found on demand."""
    stat, is_numbered = path.stat(), _NUMBERED.fullmatch(path.name)
    if stat is None and not is_numbered:
        return
    if stat is not None and stat.kind == "file":
        other = wrong_format(path, path.head())
        raise InvalidArgumentError(
            other.message if other else f"{path} is a file, but a checkpoint is a folder",
            hint=other.hint if other else "`run.load_weights` reads a safetensors file",
        )
    listing = path.listdir() if stat is not None and stat.kind == "folder" else None
    if stat is None or listing is None or (is_numbered and path.is_bucket and not listing):
        raise NotFoundError(f"the checkpoint {path} does not exist")
    marked, found = set(_marks(listing).values()), False
    for name in _numbered(listing).values():
        if _has_manifest(path / name) if name in marked else _is_checkpoint(path / name, listing[name]):
            found = True
            yield path / name
    if not found and (_has_our_files(path, listing) or (is_numbered and _is_checkpoint(path, stat))):
        yield path


def last_finite(root: Place) -> Place | None:
    """The newest checkpoint that is not known to have weights that are not finite."""
    return next((path for path, each in _manifests(root) if not each.not_finite), None)


def suggestion(path: Place) -> str | None:
    """For a folder without checkpoints, a sentence on what in it the user may have meant."""
    saved, weights = [], []
    with contextlib.suppress(OSError):
        listing = path.listdir()
        names = sorted(listing.keys() - _marks(listing).values())[:_LOOKED_AT]
        for name in (name for name in names if not name.startswith(".")):
            with contextlib.suppress(OSError, Error):
                inner = (path / name).listdir() if listing[name].kind == "folder" else {}
                if inner and any(checkpoints(path / name)):
                    saved.append(name)
                elif any(each.endswith(".safetensors") for each in (name, *inner)):
                    weights.append(name)
    if saved:
        return f"there are checkpoints in its subfolder {some(saved)}; name one, such as {path / saved[0]}"
    if weights:
        return f"it holds bare weights in {some(weights)}, which `run.load_weights` reads"
    return None


class Draft(NamedTuple):
    """A checkpoint that is being written or deleted. `hidden` is its folder if it `renames`, or a mark."""

    final: Place
    hidden: Place
    renames: bool

    @property
    def folder(self) -> Place:
        """Where its files are."""
        return self.hidden if self.renames else self.final

    def hide(self) -> None:
        """Turn a checkpoint into a draft."""
        if self.renames:
            self.final.rename(self.hidden)
        else:
            self.hidden.write_bytes(b"")
            self.final.parent.sync_folder()

    def publish(self) -> None:
        """Turn a draft whose files are all stored into a checkpoint."""
        self.folder.sync_folder()
        if self.renames:
            self.hidden.rename(self.final)
            self.final.parent.sync_folder()
        else:
            with contextlib.suppress(OSError, Error):  # beside a manifest a mark means nothing
                self.final.parent.delete([self.hidden.name])

    def discard(self, names: Collection[str] | None = None) -> None:
        """Delete our files. If others' files are in the folder too, it stays, under its own name."""
        with contextlib.suppress(OSError, Error):  # the next save tries again
            if (stat := self.folder.stat()) and stat.is_link:
                return
            listing = self.folder.listdir()
            data = [name for name in listing if _DATA.fullmatch(name) and (names is None or name in names)]
            for ours in ([manifest.NAME], [*data, PROBE]):
                self.folder.delete([name for name in ours if name in listing])
            left = self.folder.listdir()
            if not left:
                self.folder.rmdir()
            elif all(name.startswith(".nfs") for name in left):  # files that a reader still has open
                return
            elif self.renames:
                self.hidden.rename(self.final)
            if not self.renames:
                self.final.parent.delete([self.hidden.name])


class _Summary(NamedTuple):
    """What `prune` remembers of a manifest, so that it need not read them all at each save."""

    stat: Stat | None
    sizes: dict[str, int]
    not_finite: list[str] | None


class SaveFolder:
    """A folder that this job saves to. Only rank 0 calls its methods, and claims it at the first `begin`.

    Attributes:
        spared: The checkpoints that a resume has passed over. Each manifest hands the names on to later jobs.
    """

    def __init__(self, root: Place, passed_over: set[Place], *, claims: bool = True) -> None:
        """`passed_over` has the checkpoints that this job finds unfit, in any folder."""
        self._root, self._passed_over, self._claims = root, passed_over, claims
        self.spared: set[str] = set()
        self._claim: Claim | None = None
        self._renames: bool | None = None
        self._summaries: dict[Place, _Summary] = {}

    def begin(self) -> Draft:
        """Start the next checkpoint, unless another job saves here."""
        root = self._root
        if root.is_file():
            raise InvalidArgumentError(f"{root} is a file, but checkpoints are saved under a folder")
        root.mkdir()
        self._claim = claim(root) if self._claims else None
        if self._renames is None:
            self.spared = next((set(each.passed_over) for _, each in _manifests(root)), set())
            self._renames = (root / "checkpoint-000000").can_rename_folder()
        listing = root.listdir()
        if _has_our_files(root, listing):
            hint = "save to the folder that holds the numbered checkpoints"
            raise InvalidArgumentError(f"{root} is itself a checkpoint", hint=hint)
        self.spared |= {path.name for path in self._passed_over if path.parent == root}
        self.spared &= listing.keys()  # the number of one that was deleted by hand may be used again
        listing = self._clear_leftovers(listing)
        # Not the number of a mark that could not be cleared away, either: it would hide later damage.
        final = root / f"checkpoint-{max(_numbered([*listing, *_marks(listing).values()]), default=0) + 1:06}"
        self._passed_over.discard(final)
        self._summaries.pop(final, None)
        draft = Draft(final, final.hidden(), self._renames)
        try:
            if not draft.renames:
                draft.hide()
            draft.folder.mkdir()
        except OSError:
            draft.discard()
            raise
        return draft

    def is_claimed(self) -> bool:
        """False once another job has taken the folder over."""
        return self._claim is None or self._claim.holds()

    def commit(self, draft: Draft, names: list[str], contents: bytes) -> None:
        """Add the manifest's `contents` to a draft whose data files, `names`, are stored, and publish it."""
        if not self.is_claimed():
            raise CheckpointError(
                f"another job took {self._root} over while this one was silent",
                hint="give each job a folder of its own",
            )
        listing = draft.folder.listdir()
        if absent := [name for name in names if name not in listing]:
            message = f"rank 0 does not see {some(absent)} in {draft.folder}"
            raise DamageError(message, hint="all ranks must see the same folder")
        (draft.folder / manifest.NAME).write_bytes(contents)
        draft.publish()

    def prune(self, keep: int) -> None:
        """Delete all that is older than the `keep` newest whole checkpoints, but the last finite one."""
        found = [path for path in checkpoints(self._root) if path.name not in self.spared]
        fewest = math.inf  # weights that are not finite. A mask may be among them from the start
        for path in found if len(found) > keep else ():
            summary = self._summary(path)
            if summary is None:
                continue  # nothing shows that these files are ours
            not_finite = len(summary.not_finite or ())
            if keep > 0 or not_finite < fewest:
                whole = not check_sizes(path, summary.sizes)
                if whole and summary.not_finite is not None:
                    fewest = min(fewest, not_finite)
                if keep > 0 or whole:
                    keep -= whole and not_finite <= fewest  # one that a better one has followed is a dead end
                    continue
            if (stat := path.stat()) and not stat.is_link:
                draft = Draft(path, path.hidden(), bool(self._renames))
                draft.hide()
                draft.discard(summary.sizes)
                del self._summaries[path]

    def _clear_leftovers(self, listing: dict[str, Stat]) -> dict[str, Stat]:
        """Delete the drafts of jobs that were killed, and return what the folder holds then."""
        root, leftovers = self._root, _drafts(listing)
        for hidden, name in leftovers.items():
            left = Draft(root / name, root / hidden, renames=listing[hidden].kind == "folder")
            if left.renames or not _has_manifest(left.final):
                left.discard()
            else:
                root.delete([hidden])
        return root.listdir() if leftovers else listing

    def _summary(self, path: Place) -> _Summary | None:
        stat = (path / manifest.NAME).stat()
        if path not in self._summaries or self._summaries[path].stat != stat:
            try:
                contents = manifest.read(path)
            except manifest.UNREADABLE:
                return None
            self._summaries[path] = _Summary(stat, contents.catalog.sizes, contents.not_finite)
        return self._summaries[path]


def _numbered(names: Iterable[str]) -> dict[int, str]:
    """By number, highest first, those of `names` that are a checkpoint's."""
    found = map(_NUMBERED.fullmatch, names)
    return dict(sorted(((int(match[1]), match[0]) for match in found if match), reverse=True))


def _drafts(names: Iterable[str]) -> dict[str, str]:
    """For each hidden name of a checkpoint, its own."""
    found = map(HIDDEN_NAME.fullmatch, names)
    return {match[0]: match[1] for match in found if match and _NUMBERED.fullmatch(match[1])}


def _marks(listing: Mapping[str, Stat]) -> dict[str, str]:
    return _drafts(name for name, stat in listing.items() if stat.kind == "file")


def _is_checkpoint(path: Place, stat: Stat) -> bool:
    """Whether a numbered name is ours: whole, damaged or half copied, but not other programs' files only."""
    if stat.kind != "folder":
        return stat.is_link
    names = path.listdir()
    if not names and path.is_bucket:  # a bucket with real folders may keep that of a deleted one
        return False
    ours = any(manifest.NAME in name or _DATA.search(name) for name in names)
    return ours or all(name.startswith(".") for name in names)


def _has_our_files(folder: Place, listing: Mapping[str, Stat]) -> bool:
    """Whether a folder of any name is a checkpoint itself."""
    # Programs that copy add to a file's name until it is complete: `.rank-0.safetensors.Ab12Cd`.
    if any(map(_DATA.search, listing)):
        return True
    manifests = (name for name, stat in listing.items() if manifest.NAME in name and stat.kind == "file")
    return any(manifest.FORMAT.encode() in (folder / name).head(256) for name in manifests)


def _has_manifest(path: Place) -> bool:
    try:
        manifest.read(path)
    except manifest.UNREADABLE as error:
        return isinstance(error, manifest.NewerFormatError)
    return True


def _manifests(root: Place) -> Iterator[tuple[Place, manifest.Manifest]]:
    for path in checkpoints(root):
        with contextlib.suppress(*manifest.UNREADABLE):
            yield path, manifest.read(path)
