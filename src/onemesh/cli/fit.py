"""`onemesh fit`."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from onemesh.cli import _json
from onemesh.cli._mesh import mesh_option, mesh_variables
from onemesh.cli._spread import may_spread
from onemesh.cli._target import MOST_STEPS, SECONDS, SETTINGS, in_sandbox, takes_script
from onemesh.errors import InvalidArgumentError
from onemesh.job.launcher import Script
from onemesh.job.launcher.options import Options
from onemesh.tools.fit import gpus, report
from onemesh.tools.fit.answer import Answer, Question, Refusal
from onemesh.tools.limits import MAX_GPUS
from onemesh.tools.spread import Spread

_HIGHEST_PRICE = 10**6


@click.command("fit", context_settings=SETTINGS)
@click.option(
    "-n",
    "ranks",
    type=click.IntRange(1, 1 << 17),
    default=1,
    metavar="N",
    help="The number of GPUs, over all machines.  [default: 1]",
)
@click.option(
    "--gpu",
    default="h100",
    show_default=True,
    metavar="NAME|SIZE",
    help="A GPU's name, or a size such as 24GiB.",
)
@click.option(
    "--steps",
    type=click.IntRange(1, MOST_STEPS),
    default=2,
    metavar="K",
    help="Stop after so many optimizer steps.  [default: 2]",
)
@click.option(
    "--timeout",
    type=SECONDS,
    default=900,
    show_default=True,
    metavar="S",
    help="Give up on a run that takes longer.",
)
@click.option(
    "--gpus-per-node",
    "per_machine",
    type=click.IntRange(1, MAX_GPUS),
    default=gpus.PER_MACHINE,
    metavar="K",
    help=f"The GPUs of each machine.  [default: {gpus.PER_MACHINE}]",
)
@click.option("--network", metavar="RATE", help="One GPU's share of its machine's network, such as 400Gb/s.")
@click.option("--price", type=float, metavar="DOLLARS", help="For one GPU and hour.")
@click.option(
    "--total-steps", type=click.IntRange(1, 10**12), metavar="K", help="Tell the hours of so many steps."
)
@click.option("--search", is_flag=True, help="Also list the settings of om.Run or --spread that fit.")
@mesh_option
@may_spread
@_json.option("the answer")
@in_sandbox
@takes_script
def command(
    script: Script,
    ranks: int,
    gpu: str,
    steps: int,
    timeout: float,
    per_machine: int,
    network: str | None,
    price: float | None,
    total_steps: int | None,
    search: bool,
    mesh: str | None,
    spread: Spread | None,
    json_path: Path | None,
    write: tuple[str, ...],
) -> None:
    """Say whether a script fits N GPUs at its real size, and how long a step takes. It needs none.

    Exits with 0 if it fits, or a search finds how, 1 if it does not, and 2 if there is no answer.
    """
    from onemesh.tools.check.imports import preload
    from onemesh.tools.fit.job import fit

    Options(ranks, timeout=timeout)  # checks them before torch loads
    mesh_variables(mesh, ranks)
    if price is not None and not 0 <= price <= _HIGHEST_PRICE:
        raise InvalidArgumentError(
            f"--price takes the dollars for one GPU and hour, 0 to {_HIGHEST_PRICE:,}, but got {price}"
        )
    rate = None if network is None else gpus.bandwidth(network)
    question = Question(
        ranks, gpus.named(gpu), steps, timeout, mesh, write, spread, per_machine, rate, price, total_steps
    )
    os.environ["USE_HUB_KERNELS"] = "NO"  # transformers reads it at its import
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that all is cleaned up
    try:
        preload(script.source())
        answer = fit(script, question)
        if search and isinstance(answer, Answer) and answer.seen.choice is None:
            answer = Refusal(
                "--search tries the settings of `run.model`, but the script never calls it",
                "add --spread if it is a script for one device; else leave out --search, and try other "
                "settings through its own arguments",
            )
        content = answer.as_json()
        if isinstance(answer, Refusal):
            click.echo(f"{answer.report.rstrip()}\n\n{answer}".lstrip(), err=True)
        else:
            click.echo(report.describe(answer, question, hints=not search))
            content |= _search(script, question, answer) if search else {}
    except KeyboardInterrupt:
        sys.exit(130)
    _json.write(json_path, content)
    sys.exit(content["exit_code"])


def _search(script: Script, question: Question, given: Answer) -> dict[str, Any]:
    from onemesh.tools.fit.search import cost, search

    fitting = []
    click.echo("\nSearching:")
    with contextlib.closing(search(script, question, given)) as results:
        for layout, result in results:
            click.echo(f"  {report.describe_result(layout, result)}")
            if isinstance(result, Answer) and result.fits:
                fitting.append(result)
    fitting.sort(key=cost)
    click.echo(f"\n{report.describe_search(given, fitting)}")
    return {"options": list(map(report.option, fitting)), "exit_code": int(not (fitting or given.fits))}
