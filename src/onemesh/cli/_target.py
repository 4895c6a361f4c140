"""The `script.py [args]` or `-m module [args]` that ends a command line, and the limits on that line."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

from onemesh.errors import InvalidArgumentError
from onemesh.job.launcher import Script

# All that follows the script is the script's, options included.
SETTINGS = {"allow_interspersed_args": False}
MOST_STEPS, SECONDS = 10_000, click.FloatRange(0, 10**6, min_open=True)
_LONGEST, _MOST_WRITES, _LARGEST_SCRIPT = 4096, 64, 16 << 20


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
        _require_small(target[0], module, options)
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
        from onemesh.tools.sandbox.job import shortfall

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


def _require_small(name: str, module: bool, options: dict[str, Any]) -> None:
    for value in (name, *options.values()):
        for text in map(str, value if isinstance(value, tuple) else [value]):
            if len(text) > _LONGEST:
                raise InvalidArgumentError(
                    f"a script's name or an option's value may have {_LONGEST} characters, "
                    f"but {text[:20]!r}... has {len(text)}"
                )
    if module or not os.path.exists(name) or os.path.isdir(name):
        return
    if not os.path.isfile(name):
        raise InvalidArgumentError(
            f"expected a script, but {name} is a pipe or a device", hint="save it as a file"
        )
    if (size := os.path.getsize(name)) > _LARGEST_SCRIPT:
        raise InvalidArgumentError(
            f"a script may have {_LARGEST_SCRIPT >> 20} MiB, but {name} has {size} bytes",
            hint="give the Python file that trains; its data belong in files of their own",
        )
