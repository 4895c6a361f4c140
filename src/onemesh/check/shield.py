"""Keep a script that is being checked away from the user's checkpoints."""

import contextlib
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from onemesh._torch import patches
from onemesh._torch.patches import Original
from onemesh.checkpoint import LoadedWeights, folder
from onemesh.keys import key
from onemesh.run import Run


def install(undo: contextlib.ExitStack, scratch: Path) -> None:
    """Start from scratch, skip the Run's saves, and send those of torch and safetensors to `scratch`."""
    scratch.mkdir(exist_ok=True)
    skipped: set[Path] = set()

    def twin(path: Any) -> Path:
        return scratch / str(key(os.path.abspath(path)))

    def save(original: Original, run: Run, path: Any, *args: Any, **kwargs: Any) -> Path:
        root = Path(os.path.abspath(path))
        first = root / folder.numbered_name(1)
        skipped.update((root, first))
        return first

    def save_weights(original: Original, run: Run, model: Any, path: Any, **options: Any) -> None:
        skipped.add(Path(os.path.abspath(path)))

    def load(original: Original, run: Run, path: Any, *args: Any, **kwargs: Any) -> None:
        if Path(os.path.abspath(path)) not in skipped:
            original(run, path, *args, **kwargs)

    def load_weights(original: Original, run: Run, model: Any, path: Any, **options: Any) -> Any:
        if Path(os.path.abspath(path)) in skipped:
            return LoadedWeights([], [])
        return original(run, model, path, **options)

    def write(original: Original, data: Any, f: Any = None, *args: Any, **kwargs: Any) -> Any:
        f = kwargs.pop("filename", f)
        return original(data, twin(f) if isinstance(f, str | os.PathLike) else f, *args, **kwargs)

    def read(original: Original, f: Any, *args: Any, **kwargs: Any) -> Any:
        written = isinstance(f, str | os.PathLike) and twin(f).exists()
        return original(twin(f) if written else f, *args, **kwargs)

    replacements: list[tuple[Any, str, Original]] = [
        (Run, "save", save),
        (Run, "save_weights", save_weights),
        (Run, "load", load),
        (Run, "load_weights", load_weights),
        (Run, "resume", lambda *args, **kwargs: False),
        (torch, "save", write),
        (torch, "load", read),
        (safetensors.torch, "save_file", write),
        (safetensors.torch, "load_file", read),
    ]
    for holder, name, replacement in replacements:
        undo.enter_context(patches.function(holder, name, replacement))
