"""`onemesh inspect`: show what a checkpoint holds."""

import contextlib
import io
import sys
from pathlib import Path

import click

from onemesh.cli._report import finish, json_option
from onemesh.tools.report import Finding, Report


class _Captured(io.StringIO):
    """Holds what is meant for standard output. If that is a terminal, tables get its width and colours."""

    def __init__(self) -> None:
        super().__init__()
        self._is_terminal = sys.stdout.isatty()

    def isatty(self) -> bool:
        return self._is_terminal


@click.command("inspect")
@click.argument("path", type=click.Path())
@click.option("--verify", is_flag=True, help="Read every byte of every checkpoint and check its checksum.")
@click.option("--tensors", is_flag=True, help="List each tensor, with its dtype and shape.")
@json_option
def command(path: str, verify: bool, tensors: bool, json_path: Path | None) -> None:
    """Show what a checkpoint holds.

    PATH is a checkpoint, a folder of checkpoints, or weights in safetensors, on a disk or at a URL.
    Exits with 0 if no damage was found, 1 if some was, and 2 if there is nothing to show.
    """
    from onemesh.state.checkpoint.summary import show

    with contextlib.redirect_stdout(_Captured()) as output:
        is_sound = show(path, check_bytes=verify, list_tensors=tensors)
    hint = "the report's last lines name each file; resume from a checkpoint that is complete"
    findings = [] if is_sound else [Finding("damaged", f"{path} holds a damaged checkpoint", hint=hint)]
    finish(Report(int(not is_sound), output.getvalue().removesuffix("\n"), findings), json_path)
