"""`onemesh rehearse`."""

import json
import sys
from typing import TextIO

import click

from onemesh.cli._target import SETTINGS, takes_script
from onemesh.launcher import Script


@click.command("rehearse", context_settings=SETTINGS)
@click.option(
    "-n",
    "ranks",
    type=click.IntRange(min=1),
    metavar="N",
    help="Start N ranks, as torchrun would. Default: one process, as python would.",
)
@click.option(
    "--gpus", type=click.IntRange(1, 64), metavar="G", help="The number of virtual GPUs. Default: N."
)
@click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False),
    metavar="FILE",
    help="Write the findings here too.",
)
@takes_script
def command(script: Script, ranks: int | None, gpus: int | None, json_path: str | None) -> None:
    """Run any PyTorch script, unchanged, on virtual GPUs.

    Exits with 0 if it ends well with no finding, 1 with a finding, and 2 if it cannot be rehearsed.
    """
    from onemesh.rehearsal.job import rehearse

    file = _open(json_path) if json_path else None  # now, so that a bad path costs no run
    verdict, outcome = rehearse(script, ranks, gpus or ranks or 1)
    if outcome.interrupted:
        sys.exit(outcome.code)
    # A finding that names its cause says more than the traceback, and a limit is not the script's failure.
    if outcome.report and verdict.code == 1:
        click.echo(f"{outcome.report.rstrip()}\n", err=True)
    click.echo(str(verdict), err=True)
    if file:
        with file:
            file.write(json.dumps(verdict.as_json(), indent=2) + "\n")
    sys.exit(verdict.code)


def _open(path: str) -> TextIO:
    try:
        return open(path, "w", encoding="utf-8")
    except OSError as error:
        raise click.BadParameter(f"cannot write {path}: {error.strerror}", param_hint="--json") from None
