"""A folder that this job saves to: the claim on it, and which of its checkpoints stay."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from onemesh.errors import CheckpointError
from onemesh.state.checkpoint import folder, manifest, verify
from onemesh.state.checkpoint.folder import Draft
from onemesh.state.storage.claims import Claim, claim
from onemesh.state.storage.files import DamageError
from onemesh.state.storage.place import Item, Place


class _Facts(NamedTuple):
    manifest: Item | None
    sizes: dict[str, int]
    not_finite: list[str] | None


class Keeper:
    """Rank 0's hold on a folder.

    Attributes:
        spared: The checkpoints that a resume has passed over. Each manifest hands the names on to later jobs.
    """

    def __init__(self, root: Place, passed_over: set[Place], *, claims: bool = True) -> None:
        """`passed_over` has those that this job has found unfit, in any folder."""
        self._root, self._passed_over, self._claims = root, passed_over, claims
        self.spared: set[str] = set()
        self._claim: Claim | None = None
        self._renames: bool | None = None
        self._facts: dict[Place, _Facts] = {}

    def begin(self) -> Draft:
        """Start the next checkpoint, unless another job saves here."""
        folder.prepare(self._root)
        self._claim = claim(self._root) if self._claims else None
        if self._renames is None:
            self.spared = next((set(each.passed_over) for _, each in _manifests(self._root)), set())
            self._renames = folder.renames(self._root)
        self.spared |= {path.name for path in self._passed_over if path.parent == self._root}
        if self.spared:  # the number of one that was deleted by hand may be used again
            self.spared &= self._root.listing().keys()
        draft = folder.begin(self._root, self._renames)
        self._passed_over.discard(draft.final)
        self._facts.pop(draft.final, None)
        return draft

    def holds(self) -> bool:
        return self._claim is None or self._claim.holds()

    def commit(self, draft: Draft, names: list[str], contents: bytes) -> None:
        if not self.holds():
            raise CheckpointError(
                f"another job took {self._root} over while this one was silent",
                hint="give each job a folder of its own",
            )
        draft.commit(names, contents)

    def prune(self, keep: int) -> None:
        """Delete all that is older than the `keep` newest whole checkpoints, but the last finite one."""
        found = [path for path in folder.checkpoints(self._root) if path.name not in self.spared]
        fewest = math.inf  # weights that are not finite. A mask may be among them from the start
        for path in found if len(found) > keep else ():
            facts = self._facts_of(path)
            if facts is None:
                continue  # nothing shows that these files are ours
            flaws = len(facts.not_finite or ())
            if keep > 0 or flaws < fewest:
                whole = not verify.check_sizes(path, facts.sizes)
                if whole and facts.not_finite is not None:
                    fewest = min(fewest, flaws)
                if keep > 0 or whole:
                    keep -= whole and flaws <= fewest  # one that a better one has followed is a dead end
                    continue
            if (item := path.look()) and not item.is_link:
                draft = Draft.of(path, bool(self._renames))
                draft.hide()
                draft.discard(facts.sizes)
                del self._facts[path]

    def _facts_of(self, path: Place) -> _Facts | None:
        item = (path / manifest.NAME).look()
        if path not in self._facts or self._facts[path].manifest != item:
            try:
                contents = manifest.read(path)
            except (DamageError, manifest.NewerFormatError):
                return None
            self._facts[path] = _Facts(item, contents.catalog.sizes, contents.not_finite)
        return self._facts[path]


def last_finite(root: Place) -> Place | None:
    """The newest checkpoint that is not known to have weights that are not finite."""
    return next((path for path, each in _manifests(root) if not each.not_finite), None)


def _manifests(root: Place) -> Iterator[tuple[Place, manifest.Manifest]]:
    for path in folder.checkpoints(root):
        try:
            yield path, manifest.read(path)
        except (DamageError, manifest.NewerFormatError):
            continue
