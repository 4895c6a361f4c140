"""How a command ends: with its report, as text or as JSON, and the report's exit status."""

import json
import sys
from pathlib import Path
from typing import NoReturn

import click

from onemesh.cli import _json
from onemesh.tools.report import Report

json_option = _json.option("the report")


def finish(report: Report, json_path: Path | None, *, err: bool = False) -> NoReturn:
    """Print the report, to standard error if `err`, write it as JSON if that was asked for, and exit."""
    click.echo(report.text, err=err)
    if json_path:
        content = report.as_json(str(click.get_current_context().command.name))
        json_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    sys.exit(report.exit_code)
