"""The options of `onemesh spread`, which `check`, `rehearse` and `fit` take after `--spread`."""

import functools
from collections.abc import Callable
from typing import Any

import click

from onemesh.errors import InvalidArgumentError
from onemesh.tools.spread import Spread

Command = Callable[..., None]


def spread_options(command: Command) -> Command:
    """Give a command a `spread` argument."""

    @click.option("--shard", is_flag=True, help="Divide the models' weights and optimizer state, too.")
    @click.option("--recompute", is_flag=True, help="Run each block again in backward, to save memory.")
    @click.option("--offload", is_flag=True, help="Shard, and keep the shards on the host.")
    @click.option(
        "--seed",
        type=click.IntRange(0, 2**32 - 1),
        metavar="S",
        help="Seed all that the script leaves unseeded.  [default: a new one in each run]",
    )
    @functools.wraps(command)
    def with_spread(shard: bool, recompute: bool, offload: bool, seed: int | None, **options: Any) -> None:
        command(spread=Spread(shard, recompute, offload, seed), **options)

    return with_spread


def may_spread(command: Command) -> Command:
    """Give a tool's command a `spread` argument, which is None without `--spread`."""

    @click.option("--spread", "wanted", is_flag=True, help="Run a script for one device as `spread` would.")
    @spread_options
    @functools.wraps(command)
    def with_flag(wanted: bool, spread: Spread, **options: Any) -> None:
        given = [name for name, value in vars(spread).items() if value is not None and value is not False]
        if given and not wanted:
            raise InvalidArgumentError(
                f"--{given[0]} is an option of --spread, which is missing",
                hint="add --spread for a script for one device; put a script's own options after its name",
            )
        command(spread=spread if wanted else None, **options)

    return with_flag
