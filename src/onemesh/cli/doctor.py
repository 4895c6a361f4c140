"""`onemesh doctor`."""

from pathlib import Path

import click

from onemesh.cli._report import finish, json_option
from onemesh.cli._target import HELP
from onemesh.tools.report import Report

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command("doctor", context_settings=HELP)
@json_option
def command(json_path: Path | None) -> None:
    """Examine the installation and this machine. Exits with 1 if there is a problem."""
    from onemesh.tools.doctor import examine

    results, lines = examine(), []
    for result in results:
        text = result.message + (f"\ncure: {result.hint}" if result.hint else "")
        level = click.style(f"{result.level:8}", fg=_COLOURS[result.level])
        lines.append(f"{level} {result.kind:14} " + text.replace("\n", "\n" + " " * 24))
    problems = sum(result.level == "problem" for result in results)
    lines.append(f"{problems or 'No'} problem{'' if problems == 1 else 's'}.")
    finish(Report(1 if problems else 0, "\n".join(lines), results), json_path)
