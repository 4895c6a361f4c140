"""Run the steps of a call such as `run.save` on all ranks, so that an error on one is raised on all."""

import contextlib
import errno
import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from onemesh._util.callsite import warn_here
from onemesh._util.wording import name_ranks
from onemesh.errors import CheckpointError, CheckpointWarning, Error, InvalidArgumentError
from onemesh.job.comm.agreement import require_same
from onemesh.job.comm.group import Job
from onemesh.state.storage import locations
from onemesh.state.storage.disk import Disk
from onemesh.state.storage.files import Place

T = TypeVar("T")
_Failures = dict[str, tuple[Error, list[int]]]
"""By message, an error and the ranks that had it."""

_HINTS = {
    errno.ENOSPC: "free some disk space; earlier saves are untouched",
    errno.EDQUOT: "free some of your disk quota; earlier saves are untouched",
    errno.ENOENT: "all ranks must see the same folder",
}
_DISTINCT = 8  # errors that are passed on. Only the first is raised, with all ranks that had it


@dataclass(frozen=True)
class AllRanks:
    """The ranks of `job` in the call that `kind` names. Each method but `warn` is a collective."""

    job: Job
    kind: str

    def run(self, work: Callable[[], T]) -> T:
        """Do `work` on every rank, and return this rank's result."""
        return self._run(work, lambda result: {})[0]

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, and return its result on every rank."""
        result: T = self._run(lambda: {} if self.job.rank else {0: work()}, dict)[1][0]
        return result

    def union(self, work: Callable[[], Iterable[T]]) -> list[T]:
        """Do `work` on every rank, and return the items of all results: each once, rank 0's first."""
        return list(self._run(work, dict.fromkeys)[1])

    def compare(
        self, work: Callable[[], T], digests: Callable[[T], Mapping[Any, Hashable]]
    ) -> tuple[T, list[Any]]:
        """As `run`, and also return the keys for which the `digests` of the ranks' results differ."""
        result, pairs = self._run(work, lambda result: dict.fromkeys(digests(result).items()))
        return result, [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]

    def resolve(self, path: str | os.PathLike[str]) -> Place:
        """Where `path` leads, once all ranks name the same and have reached its store."""

        def name(place: Place) -> str:
            return os.path.normpath(path) if isinstance(place, Disk) else str(place)

        place, differs = self.compare(lambda: locations.resolve(self.kind, path), lambda it: {0: name(it)})
        if differs:
            hint = "make a name that holds the time or a random part on one rank, and `run.broadcast` it"
            rule = f"pass the same path to {self.kind}, but it is"
            require_same(self.job.exchange(name(place), self.kind), rule, hint, InvalidArgumentError)
        if not isinstance(place, Disk):
            self.run(lambda: place.require_store(again=self.job.rank == 0))
        return place

    def warn(self, message: str, *, always: bool = False) -> None:
        """Warn on rank 0. With `always`, a script that silences all warnings shows this one too."""
        if self.job.rank:
            return
        with warnings.catch_warnings() if always else contextlib.nullcontext():
            if always:
                warnings.simplefilter("always")
            warn_here(message, CheckpointWarning)

    def _run(self, work: Callable[[], T], share: Callable[[T], dict[Any, Any]]) -> tuple[T, dict[Any, Any]]:
        """This rank's result, and the union of all ranks' `share(result)`."""
        shared, failures, cause = {}, {}, None
        try:
            shared = share(result := work())
        except Error as caught:
            failures, cause = {caught.message: (caught, [self.job.rank])}, caught.__cause__
        except Exception as caught:
            hint = _HINTS.get(caught.errno or 0) if isinstance(caught, OSError) else None
            error = CheckpointError(f"{self.kind} failed: {type(caught).__name__}: {caught}", hint=hint)
            failures, cause = {error.message: (error, [self.job.rank])}, caught
        shared, failures = self.job.fold((shared, failures), _merge, self.kind)
        if not failures:
            return result, shared
        first, ranks = next(iter(failures.values()))
        message = first.message if len(ranks) == self.job.size else f"on {name_ranks(ranks)}: {first.message}"
        raise type(first)(message, hint=first.hint, rank=ranks[0], where=first.where) from cause


def _merge(outcomes: list[tuple[dict[Any, Any], _Failures]]) -> tuple[dict[Any, Any], _Failures]:
    failures: _Failures = {}
    for _, found in outcomes:
        for message, (error, ranks) in found.items():
            if message in failures or len(failures) < _DISTINCT:
                failures.setdefault(message, (error, []))[1].extend(ranks)
    return {key: value for shared, _ in outcomes for key, value in shared.items()}, failures


def reason(error: Exception) -> tuple[str, str | None]:
    """The message and the hint of any exception, to put into another error."""
    return (error.message, error.hint) if isinstance(error, Error) else (repr(error), None)
