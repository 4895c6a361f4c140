"""`onemesh inspect`: show what a checkpoint holds."""

from pathlib import Path

import click

from onemesh.cli._report import finish, json_option
from onemesh.cli._target import HELP
from onemesh.tools.report import Finding, Report


@click.command("inspect", context_settings=HELP)
@click.argument("path", type=click.Path())
@click.option("--verify", is_flag=True, help="Read every byte of every checkpoint and check its checksum.")
@click.option("--tensors", is_flag=True, help="List each tensor, with its dtype and shape.")
@json_option
def command(path: str, verify: bool, tensors: bool, json_path: Path | None) -> None:
    """Show what a checkpoint holds.

    PATH is a checkpoint, a folder of checkpoints, or weights in safetensors, on a disk or at a URL.
    Exits with 0 if no damage was found, 1 if some was, and 2 if there is nothing to show.
    """
    from onemesh.state.checkpoint.summary import describe

    text, damage = describe(path, check_bytes=verify, list_tensors=tensors)
    findings = [Finding("damaged", each, hint="resume from a checkpoint that is complete") for each in damage]
    finish(Report(int(bool(damage)), text, findings), json_path)
