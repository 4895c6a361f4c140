"""`onemesh check`."""

from pathlib import Path

import click

from onemesh.cli._mesh import mesh_option, mesh_variables
from onemesh.cli._report import finish, json_option
from onemesh.cli._spread import may_spread
from onemesh.cli._target import MOST_STEPS, SETTINGS, in_sandbox, takes_script
from onemesh.errors import Error
from onemesh.job.launcher import Script
from onemesh.tools.limits import MAX_GPUS
from onemesh.tools.spread import Spread


@click.command("check", context_settings=SETTINGS)
@click.option(
    "-n",
    type=click.IntRange(2, MAX_GPUS),
    metavar="N",
    help="Ranks to compare with one.  [default: one per GPU, else 3 with om.Run or --spread, else 2]",
)
@click.option(
    "--steps",
    type=click.IntRange(1, MOST_STEPS),
    metavar="S",
    default=5,
    help="Optimizer steps.  [default: 5]",
)
@click.option("--devices", metavar="0,1|cpu", help="The GPUs to use.  [default: all]")
@click.option("--strict", is_flag=True, hidden=True, expose_value=False)  # every check is strict
@mesh_option
@json_option
@may_spread
@in_sandbox
@takes_script
def command(
    script: Script,
    n: int | None,
    steps: int,
    devices: str | None,
    json_path: Path | None,
    mesh: str | None,
    spread: Spread | None,
    write: tuple[str, ...],
) -> None:
    """Run a script on one rank and on N, and name the line at which they part.

    It takes scripts with om.Run, and those for DDP, FSDP2, Accelerate, Lightning and the Trainer; with
    --spread, those for one device. Exits with 0 if the ranks give one rank's gradients, 1 with a finding, and
    2 if they could not be compared.
    """
    from onemesh.tools.check import pipeline, reporting
    from onemesh.tools.check.runner import Request

    try:
        request = Request(script, n, steps, devices, mesh_variables(mesh, n), spread, write, _say)
        report = pipeline.check(request)
    except Error as error:
        report = reporting.refusal(error, n or 0)
    finish(report, json_path, err=report.details["verdict"] == "error")


def _say(text: str) -> None:
    click.echo(f"onemesh check: {text}", err=True)
