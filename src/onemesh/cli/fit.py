"""`onemesh fit`."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from onemesh.cli._mesh import mesh_option, mesh_variables
from onemesh.cli._report import finish, json_option
from onemesh.cli._spread import may_spread
from onemesh.cli._target import MOST_STEPS, SECONDS, SETTINGS, in_sandbox, takes_script
from onemesh.errors import InvalidArgumentError
from onemesh.job.launcher import Script
from onemesh.job.launcher.options import Options
from onemesh.tools.fit import describe, gpus
from onemesh.tools.fit.answer import Answer, Question, Refusal
from onemesh.tools.limits import MAX_GPUS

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
@json_option
@in_sandbox
@takes_script
def command(
    script: Script, gpu: str, network: str | None, search: bool, json_path: Path | None, **options: Any
) -> None:
    """Say whether a script fits N GPUs at its real size, and how long a step takes. It needs none.

    Exits with 0 if it fits, or a search finds how, 1 if it does not, and 2 if there is no answer.
    """
    from onemesh.tools.check.preloading import preload
    from onemesh.tools.fit.attempts import fit

    Options(options["ranks"], timeout=options["timeout"])  # checks them before torch loads
    mesh_variables(options["mesh"], options["ranks"])
    if (price := options["price"]) is not None and not 0 <= price <= _HIGHEST_PRICE:
        raise InvalidArgumentError(
            f"--price takes the dollars for one GPU and hour, 0 to {_HIGHEST_PRICE:,}, but got {price}"
        )
    rate = None if network is None else gpus.bandwidth(network)
    question = Question(gpu=gpus.named(gpu), network=rate, **options)
    os.environ["USE_HUB_KERNELS"] = "NO"  # transformers reads it at its import
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that all is cleaned up
    try:
        preload(script.source())
        answer, found = fit(script, question), None
        if search and isinstance(answer, Answer):
            if answer.script.searchable:
                found = _search(script, question, answer)
            else:
                answer = Refusal(
                    "--search tries the settings of `run.model`, but the script never calls it",
                    "add --spread if it is a script for one device; else leave out --search, and try other "
                    "settings through its own arguments",
                )
    except KeyboardInterrupt:
        sys.exit(130)
    finish(describe.report(answer, question, found), json_path, err=isinstance(answer, Refusal))


def _search(script: Script, question: Question, given: Answer) -> list[Answer]:
    """The answers that fit, the fastest first. Each layout is told on standard error as it ends."""
    from onemesh.tools.fit.search import cost, search

    fitting = []
    click.echo("Searching:", err=True)
    with contextlib.closing(search(script, question, given)) as results:
        for layout, result in results:
            click.echo(f"  {describe.progress(layout, result)}", err=True)
            if isinstance(result, Answer) and result.fits:
                fitting.append(result)
    return sorted(fitting, key=cost)
