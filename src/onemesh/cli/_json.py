"""The `--json FILE` of a command."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

_LONGEST_NAME = 255


def option(what: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a `json_path` argument."""
    return click.option(
        "--json",
        "json_path",
        type=click.Path(dir_okay=False, path_type=Path),
        callback=_check_writable,
        metavar="FILE",
        help=f"Write {what} here too.",
    )


def write(path: Path | None, content: Any) -> None:
    """Write the file, if one was asked for."""
    if path:
        path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _check_writable(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Before the run, so that a bad path costs none, and without emptying an earlier result."""
    if path and path.suffix == ".py":
        raise click.BadParameter(f"expected a file to write to, but got the script {path}")
    if path and len(os.fsencode(path.name)) > _LONGEST_NAME:
        raise click.BadParameter(f"a file's name may have {_LONGEST_NAME} bytes, but this one has more")
    if path and not os.access(path if os.path.exists(path) else f"{path.parent}/.", os.W_OK):
        raise click.BadParameter(f"cannot write {str(path)[:200]}")
    return path
