"""Warnings that are given once for each Run and line, whatever the number of ranks."""

import itertools
import os
import warnings

from onemesh._util.callsite import Line, here
from onemesh._util.seeds import key
from onemesh.errors import ExactnessWarning
from onemesh.job.comm.group import Job

_runs = itertools.count()


class Notices:
    """The warnings of one Run. A counter in the job's store lets only the first rank give each."""

    def __init__(self, job: Job) -> None:
        self._store, self._run = job.store, next(_runs)
        self._said: set[tuple[str, Line]] = set()

    def warn(
        self,
        topic: str,
        message: str,
        line: Line | None = None,
        category: type[Warning] = ExactnessWarning,
    ) -> None:
        """Warn of `topic` at `line` (default: the user's line that led here), unless that was done."""
        line = line or here() or ("onemesh", 0)
        if (topic, line) in self._said:
            return
        self._said.add((topic, line))
        name = key(self._run, topic, os.path.basename(line[0]), line[1])
        if self._store is None or self._store.add(f"onemesh/notice/{name}", 1) == 1:
            warnings.warn_explicit(message, category, *line)
