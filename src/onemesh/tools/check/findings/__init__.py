"""What the check looks for. Each file here holds one topic: its diagnoses, their words and their cures.

A diagnosis reads the traces and yields each `Finding`, or a `Note` for what must not fail the check. If the
traces lack what it needs, a `hook` in the same file records that in each rank. docs/architecture.md has an
example.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from onemesh.tools.check.probe import Probe
from onemesh.tools.check.runner import Check
from onemesh.tools.check.trace import Kind, Trace
from onemesh.tools.report import Finding

F = TypeVar("F")
# A diagnosis may ask what earlier ones have found. Those before `coverage` may explain why the script failed,
# and the others get only a script that has run. The files that are not listed follow.
_ORDER = ("decisions", "drift", "data_order", "coverage", "first_difference", "wrong_gradient")


class _Registry(Generic[F]):
    """A decorator that lists functions by the kinds of script that they are for."""

    def __init__(self) -> None:
        self._entries: list[tuple[int, tuple[Kind, ...], F]] = []

    def __call__(self, *kinds: Kind) -> Callable[[F], F]:
        def register(function: F) -> F:
            file = function.__module__.rpartition(".")[2]
            self._entries.append((_ORDER.index(file) if file in _ORDER else len(_ORDER), kinds, function))
            return function

        return register

    def of(self, kind: Kind) -> list[F]:
        """The functions for a kind of script, in the order of their files and lines."""
        for module in pkgutil.iter_modules(__path__):
            importlib.import_module(f"{__name__}.{module.name}")
        return [function for _, kinds, function in sorted(self._entries, key=lambda e: e[0]) if kind in kinds]


diagnosis = _Registry[Callable[[Check], Iterable[Finding]]]()
hook = _Registry[Callable[[Probe], None]]()


def install_hooks(probe: Probe) -> None:
    """Install those that the files here have for this kind of script."""
    for install in hook.of(probe.plan.kind):
        install(probe)


class Cure(str):
    """A hint, with other words for some frameworks: `Cure("all-reduce it", lightning="pass `sync_dist`")`."""

    variants: dict[str, str]

    def __new__(cls, text: str, **variants: str) -> "Cure":
        cure = super().__new__(cls, text)
        cure.variants = variants
        return cure


def framework(trace: Trace) -> str:
    """The outermost one that the script uses: trainer, lightning, fabric, accelerate, fsdp or ddp."""
    sharded = any(parameter.sharded for step in trace.steps[:1] for parameter in step.parameters)
    known = (name for name in ("trainer", "lightning", "fabric", "accelerate") if name in trace.seen)
    return next(known, "fsdp" if sharded else "ddp")
