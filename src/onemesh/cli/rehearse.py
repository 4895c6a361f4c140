"""`onemesh rehearse`."""

import math
import os
import sys
from pathlib import Path

import click

from onemesh.cli._mesh import mesh_option, mesh_variables
from onemesh.cli._report import finish, json_option
from onemesh.cli._spread import may_spread
from onemesh.cli._target import SECONDS, SETTINGS, in_sandbox, takes_script
from onemesh.job.comm import mesh_shape
from onemesh.job.launcher import Script
from onemesh.job.launcher.options import Options
from onemesh.tools.limits import MAX_GPUS
from onemesh.tools.spread import Spread


@click.command("rehearse", context_settings=SETTINGS)
@click.option(
    "-n",
    "ranks",
    type=click.IntRange(1, MAX_GPUS),
    metavar="N",
    help="Start N ranks, as torchrun would. Default: one process, as python would; with --spread, G or 2.",
)
@click.option(
    "--gpus", type=click.IntRange(1, MAX_GPUS), metavar="G", help="The number of virtual GPUs. Default: N."
)
@click.option("--timeout", metavar="S", type=SECONDS, help="End a job in which no rank works for so long.")
@mesh_option
@json_option
@may_spread
@in_sandbox
@takes_script
def command(
    script: Script,
    ranks: int | None,
    gpus: int | None,
    timeout: float | None,
    mesh: str | None,
    json_path: Path | None,
    spread: Spread | None,
    write: tuple[str, ...],
) -> None:
    """Run any PyTorch script, unchanged, on virtual GPUs.

    Exits with 0 if it ends well with no finding, 1 with a finding, and 2 if it cannot be rehearsed.
    """
    from onemesh.tools.rehearsal.rehearsing import rehearse

    if spread and ranks is None:
        ranks = gpus or max(
            math.prod(mesh_shape.parse(mesh or os.environ.get(mesh_shape.VARIABLE)).values()), 2
        )
    Options(ranks or 1, timeout=timeout)  # checks them before torch loads
    env = mesh_variables(mesh, ranks)
    verdict, outcome = rehearse(
        script, ranks, gpus or ranks or 1, timeout=timeout, env=env, write=write, spread=spread
    )
    if outcome.interrupted:
        sys.exit(outcome.code or 130)  # a script may end well when it is asked to
    # The launcher's traceback would mislead after a limit of ours, which is no fault of the script, and for
    # ranks that are out of step, of which it sees only a broken connection.
    if outcome.report and verdict.code == 1 and verdict.findings[0].kind != "out-of-step":
        click.echo(f"{outcome.report.rstrip()}\n", err=True)
    finish(verdict.report(), json_path, err=True)
