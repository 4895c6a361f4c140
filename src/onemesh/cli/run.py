"""`onemesh run`."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import click

from onemesh.cli._mesh import mesh_option, mesh_variables
from onemesh.cli._target import SETTINGS, takes_script
from onemesh.errors import InvalidArgumentError
from onemesh.job.comm import secret
from onemesh.job.environment import identity, split_address
from onemesh.job.launcher import Script, run_job
from onemesh.job.launcher.options import Options
from onemesh.tools.spread import Spread, undivided

_OPTIONS = (
    click.option("-n", type=int, help="Ranks on this machine.  [default: one per GPU, else 1]"),
    click.option("--devices", metavar="0,1|cpu", help="The GPUs to use, or none."),
    click.option("--nodes", metavar="K|MIN:MAX", default="1", help="The number of machines."),
    click.option(
        "--rendezvous", metavar="HOST:PORT", help="Where the machines meet: one of them, and a free port."
    ),
    click.option("--restarts", metavar="R", default=0, help="How often a failed job starts again."),
    click.option("--timeout", metavar="S", type=float, help="End a job in which no rank works for so long."),
    click.option("--grace", metavar="S", default=30.0, show_default=True, help="Time to save after SIGTERM."),
    mesh_option,
)


def job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that `start` takes."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.command("run", context_settings=SETTINGS)
@job_options
@takes_script
def command(script: Script, **options: Any) -> None:
    """Run a script on several ranks, with one report if it fails."""
    start(script, **options)


def start(
    script: Script,
    n: int | None,
    devices: str | None,
    nodes: str,
    rendezvous: str | None,
    mesh: str | None,
    spread: Spread | None = None,
    **limits: Any,
) -> NoReturn:
    """Run the job, and exit with its status. `limits` are `restarts`, `timeout` and `grace`."""
    from onemesh.job.launcher import resources

    span = _parse_nodes(nodes)
    address = None if rendezvous is None else split_address(rendezvous, "--rendezvous")
    options: dict[str, Any] = {"nodes": span, "rendezvous": address, **limits}
    # What needs no torch is checked before it loads, which takes seconds.
    Options(1 if n is None else n, **options)
    resources.check(devices)
    mesh_variables(mesh, None)
    secret.given()
    if address is None:
        _warn_of_separate_jobs()
    if n is not None:
        os.environ.update(resources.thread_variables(n))  # NumPy's BLAS reads it only when it is loaded
    n, env = resources.choose_devices(n, devices, resources.count_gpus())
    env |= mesh_variables(mesh, n if span == (1, 1) else None)
    if mesh and n == 1 and span == (1, 1):
        click.echo("onemesh: one rank ignores --mesh; give the number of ranks with -n", err=True)
    if spread is not None:
        env |= spread.variables(span[1])
        options |= {"prepare": spread.stage, "preload": spread.imports()}
    elif n > 1 or span[1] > 1:
        options["prepare"] = functools.partial(undivided.watch, script.source())
    outcome = run_job(script, n, env=env, **options)
    if outcome.report:
        click.echo(outcome.report if spread is None else spread.reword(outcome.report), err=True)
    sys.exit(outcome.code)


def _warn_of_separate_jobs() -> None:
    with contextlib.suppress(InvalidArgumentError):  # the ranks get variables of our own
        me = identity()
        if me.size > 1 and me.rank == 0 and me.launcher in ("srun", "mpirun"):
            click.echo(
                f"onemesh: each of {me.launcher}'s {me.size} tasks starts a job of its own. For one job, "
                f"use `{me.launcher} python train.py`, or add --nodes and --rendezvous.",
                err=True,
            )


def _parse_nodes(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,20})(?::(\d{1,20}))?\s*", text)
    if not match:
        raise InvalidArgumentError(f"--nodes takes K or MIN:MAX, such as 2 or 2:4; not {text!r:.80}")
    return int(match[1]), int(match[2] or match[1])
