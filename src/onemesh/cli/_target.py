"""The `script.py [args]` or `-m module [args]` that ends a command line, and the limits on that line."""

import functools
from collections.abc import Callable
from typing import Any

import click

from onemesh.errors import InvalidArgumentError
from onemesh.job.launcher import Script

# All that follows the script is the script's, options included.
# click keeps the names that a command's first context had, and that may be one without a parent.
HELP = {"help_option_names": ["-h", "--help"]}
SETTINGS = {"allow_interspersed_args": False, **HELP}
MOST_STEPS, SECONDS = 10_000, click.FloatRange(0, 10**6, min_open=True)
_LONGEST, _MOST_WRITES = 4096, 64


def takes_script(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a `script` argument. It must be the last decorator, and the command have `SETTINGS`."""

    @click.option("-m", "module", is_flag=True, help="Run a module, as `python -m` does, not a script.")
    @click.argument("target", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGS]...")
    @functools.wraps(command)
    def with_script(module: bool, target: tuple[str, ...], **options: Any) -> None:
        if not target:
            raise InvalidArgumentError(
                "there is nothing to run",
                hint="end the command with `script.py [args]` or `-m module [args]`",
            )
        command(script=Script(target[0], target[1:], module), **options)

    return with_script


def in_sandbox(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a `write` argument, and have it say first what its sandbox cannot promise."""

    @click.option(
        "--write",
        multiple=True,
        metavar="PATH",
        help="Let the script change this folder or URL for real. It may be given several times.",
    )
    @functools.wraps(command)
    def with_sandbox(**options: Any) -> None:
        from onemesh.tools.sandbox.sandboxed_job import shortfall

        for value in options.values():
            for given in value if isinstance(value, tuple) else [value]:
                if isinstance(given, str) and len(given) > _LONGEST:
                    raise InvalidArgumentError(
                        f"an option's value may have {_LONGEST} characters, "
                        f"but {given[:20]!r}... has {len(given)}"
                    )
        if len(write := options["write"]) > _MOST_WRITES:
            raise InvalidArgumentError(
                f"--write may be given {_MOST_WRITES} times, but came {len(write)} times",
                hint="name a folder that holds several of them",
            )
        if not all(write):
            raise InvalidArgumentError("--write takes a folder or a URL, but got an empty text")
        if text := shortfall():
            click.echo(f"onemesh: {text}", err=True)
        command(**options)

    return with_sandbox
