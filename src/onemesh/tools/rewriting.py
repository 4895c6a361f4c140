"""Compile the user's files with a tool's hooks in them: Python has no hook for a loop or a comparison."""

import importlib.machinery
import runpy
from collections.abc import Callable
from types import CodeType
from typing import Any

from onemesh._torch.patches import Original, Patches
from onemesh._util import callsite
from onemesh.job.launcher import script


def install(patches: Patches, rewritten: Callable[[Any, str], CodeType | None]) -> None:
    """Run `rewritten(source, path)` in place of each of the user's files for which it gives code."""

    def compile_script(source: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        """A script that is run, and not imported, passes no import hook."""
        return rewritten(source, path) or compile(source, path, *args, **kwargs)

    def get_code(original: Original, loader: Any, name: str) -> Any:
        """The user's modules get the hooks too, so their cached bytecode must not be read or written."""
        is_users = callsite.owner(loader.path) is callsite.Owner.USER
        return (is_users and rewritten(loader.get_data(loader.path), loader.path)) or original(loader, name)

    for runner in script, runpy:
        patches.set(runner, compile=compile_script)
    patches.wrap(importlib.machinery.SourceFileLoader, "get_code", get_code)
