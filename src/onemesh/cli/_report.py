"""`--json`, and how a command ends: with its report, as text or as JSON, and the report's exit status."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import click

from onemesh.errors import Error, NotFoundError
from onemesh.job.launcher import Script
from onemesh.tools.report import Report

_STDOUT = Path("-")
_LONGEST_NAME = 255  # bytes
_LARGEST_REPORT = 1 << 24  # bytes


def json_option(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the `json_path` argument that `finish` takes. With it, an error is a report too."""

    @click.option(
        "--json",
        "json_path",
        is_flag=False,
        flag_value=str(_STDOUT),
        type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
        callback=_require_writable,
        metavar="[FILE]",
        help="Print the report as JSON, or write it to FILE beside the text.",
    )
    @functools.wraps(command)
    def with_json(json_path: Path | None, **options: Any) -> None:
        if json_path == _STDOUT:
            click.get_current_context().with_resource(_stdout_to_stderr())
        try:
            command(json_path=json_path, **options)
        except Error as error:
            if json_path is None:
                raise
            finish(Report.of_error(error), json_path, err=True)

    return with_json


def finish(report: Report, json_path: Path | None, *, err: bool = False) -> NoReturn:
    """Print the report, to standard error if `err`, write it as JSON if that was asked for, and exit."""
    context = click.get_current_context()
    if json_path != _STDOUT:
        click.echo(report.text, err=err)
    if json_path:
        content = report.as_json(str(context.command.name)) | {"report": click.unstyle(report.text)}
        context.close()  # gives standard output back
        with click.open_file(str(json_path), "w", encoding="utf-8") as file:
            click.echo(json.dumps(content, indent=2), file)
    sys.exit(report.exit_code)


def mark_bare_json(command: click.Command, args: list[str]) -> list[str]:
    """Turn `--json train.py` into `--json=- train.py`, or click would take the script for the FILE."""
    if "--json" not in args[:-1]:
        return args
    at = args.index("--json")
    word, rest = args[at + 1], args[at + 2 :]
    before = command.make_context(None, args[:at], resilient_parsing=True).params
    awaited = any(isinstance(one, click.Argument) and not before.get(str(one.name)) for one in command.params)
    if awaited and not word.endswith(".json") and (not rest or _is_input(word, bool(before.get("module")))):
        return [*args[:at], f"--json={_STDOUT}", word, *rest]
    return args


def _is_input(word: str, module: bool) -> bool:
    """Whether a word names something to run or to read. An empty file or an earlier report does not."""
    if module:
        with contextlib.suppress(NotFoundError):
            return bool(Script(word, module=True))
    if not os.path.isfile(word):
        return word.endswith(".py") or "://" in word or os.path.isdir(word)
    with contextlib.suppress(OSError, ValueError, RecursionError), open(word, "rb") as file:
        if not (text := file.read(_LARGEST_REPORT)):
            return word.endswith(".py")
        return not (isinstance(content := json.loads(text), dict) and "exit_code" in content)
    return True


def _require_writable(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Checked before the run, so that a bad path costs none, and without emptying an earlier report."""
    if path is None or path == _STDOUT:
        return path
    if path.suffix == ".py":
        raise click.BadParameter(f"expected a file to write to, but got the script {path}")
    if len(os.fsencode(path.name)) > _LONGEST_NAME:
        raise click.BadParameter(f"a file's name may have {_LONGEST_NAME} bytes, but this one has more")
    if not os.access(path if os.path.exists(path) else f"{path.parent}/.", os.W_OK):
        raise click.BadParameter(f"cannot write {str(path)[:200]}")
    return path


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for the JSON, whatever this process and its children print."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
