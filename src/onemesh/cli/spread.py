"""`onemesh spread`."""

from typing import Any

import click

from onemesh.cli._spread import spread_options
from onemesh.cli._target import SETTINGS, takes_script
from onemesh.cli.run import job_options, start
from onemesh.job.launcher import Script


@click.command("spread", context_settings=SETTINGS)
@job_options
@spread_options
@takes_script
def command(script: Script, **options: Any) -> None:
    """Train a script for one device on many, unchanged.

    The script sees one process with one device, and its batch size is the global one.
    """
    start(script, **options)
