"""Arguments in, exit code out. Each public module here holds one `command`; none imports torch at its top."""

import importlib
import pkgutil
import sys

import click

from onemesh.cli._report import mark_bare_json
from onemesh.cli._target import HELP
from onemesh.errors import Error
from onemesh.tools.report import Report


class _Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, args = super().resolve_command(ctx, args)
        return name, command, mark_bare_json(command, args) if command else args


@click.group(cls=_Commands, context_settings=HELP)
@click.version_option(package_name="onemesh")
def onemesh() -> None:
    """Write for one device, run on many, get the same answer."""


def main() -> None:
    """Run the command that `sys.argv` names."""
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            onemesh.add_command(importlib.import_module(f"{__name__}.{module.name}").command)
    arguments = ["doctor", *sys.argv[2:]] if sys.argv[1:2] == ["--doctor"] else sys.argv[1:]
    try:
        onemesh(arguments, prog_name="onemesh")
    except Error as error:
        click.echo(Report.of_error(error).text, err=True)
        sys.exit(2)
