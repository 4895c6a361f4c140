"""Keep a script that is being checked away from the user's checkpoints."""

import contextlib
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from onemesh._torch import patches
from onemesh._torch.patches import Original
from onemesh.keys import key
from onemesh.run import Run


def install(undo: contextlib.ExitStack, scratch: Path) -> None:
    """Start from scratch, skip the Run's saves, and send those of torch and safetensors to `scratch`."""
    scratch.mkdir(exist_ok=True)
    skipped: set[str] = set()

    def twin(path: Any) -> Path:
        return scratch / str(key(os.path.abspath(path)))

    def skip(at: int) -> Original:
        def replacement(original: Original, run: Run, *args: Any, **kwargs: Any) -> None:
            skipped.add(os.path.abspath(kwargs["path"] if "path" in kwargs else args[at]))

        return replacement

    def load_unless_skipped(at: int) -> Original:
        def replacement(original: Original, run: Run, *args: Any, **kwargs: Any) -> Any:
            path = os.path.abspath(kwargs["path"] if "path" in kwargs else args[at])
            return None if path in skipped else original(run, *args, **kwargs)

        return replacement

    def write(original: Original, data: Any, f: Any = None, *args: Any, **kwargs: Any) -> Any:
        f = kwargs.pop("filename", f)
        return original(data, twin(f) if isinstance(f, str | os.PathLike) else f, *args, **kwargs)

    def read(original: Original, f: Any, *args: Any, **kwargs: Any) -> Any:
        written = isinstance(f, str | os.PathLike) and twin(f).exists()
        return original(twin(f) if written else f, *args, **kwargs)

    replacements: list[tuple[Any, str, Original]] = [
        (Run, "save", skip(0)),
        (Run, "save_weights", skip(1)),
        (Run, "load", load_unless_skipped(0)),
        (Run, "load_weights", load_unless_skipped(1)),
        (Run, "resume", lambda *args, **kwargs: False),
        (torch, "save", write),
        (torch, "load", read),
        (safetensors.torch, "save_file", write),
        (safetensors.torch, "load_file", read),
    ]
    for holder, name, replacement in replacements:
        undo.enter_context(patches.function(holder, name, replacement))
