"""The sizes of a mesh's axes, from what a user wrote. It needs no torch, so commands check it at once."""

import math
import os
from collections.abc import Mapping
from typing import NamedTuple

from onemesh.errors import InvalidArgumentError, require_integer
from onemesh.job.environment import MOST_RANKS

VARIABLE = "ONEMESH_MESH"
_LONGEST = 256
_EXAMPLE = "as in `replicate=2,shard=4,tensor=2`"


class Shape(NamedTuple):
    """The size of each axis, the outermost first."""

    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1

    @property
    def axes(self) -> dict[str, int]:
        """By name, with `context` only where it is in use."""
        return {name: size for name, size in self._asdict().items() if name != "context" or size > 1}

    def __str__(self) -> str:
        return _text(self.axes)


def parse(mesh: str | Mapping[str, int] | None) -> dict[str, int]:
    """The axes that a text or a dict names, with their sizes."""
    if mesh is None or isinstance(mesh, Mapping):
        pairs: list[tuple[str, object]] = list((mesh or {}).items())
    elif isinstance(mesh, str):
        if len(mesh) > _LONGEST:
            message = f"a mesh may have {_LONGEST} characters, but {mesh!r:.40} has {len(mesh)}"
            raise InvalidArgumentError(message, hint=_EXAMPLE)
        entries = [entry.partition("=") for entry in mesh.split(",") if entry.strip()]
        pairs = [(name.strip(), int(size) if size.strip().isdecimal() else size) for name, _, size in entries]
    else:
        raise InvalidArgumentError(f"a mesh is a text or a dict, not a {type(mesh).__name__}", hint=_EXAMPLE)
    named: dict[str, int] = {}
    for name, size in pairs:
        if name not in Shape._fields:
            raise InvalidArgumentError(
                f"a mesh has the axes replicate, shard, context and tensor, not {name!r:.80}", hint=_EXAMPLE
            )
        if name in named:
            raise InvalidArgumentError(f"the mesh {mesh!r} names the axis {name} twice", hint=_EXAMPLE)
        named[name] = require_integer(f"the size of the mesh's axis {name}", size, 1)
        if named[name] > MOST_RANKS:
            raise InvalidArgumentError(f"the size of the mesh's axis {name} must be at most {MOST_RANKS}")
    return named


def choose(mesh: str | Mapping[str, int] | None) -> dict[str, int]:
    """The axes that the environment names, else those that the script does."""
    own = parse(mesh)
    return parse(os.environ.get(VARIABLE)) or own


def fill(named: Mapping[str, int], ranks: int) -> Shape:
    """Give the ranks that are left over to the first unnamed of `shard` and `replicate`."""
    if ranks == 1:
        return Shape()
    product = math.prod(named.values())
    free = next((name for name in ("shard", "replicate") if name not in named), None)
    if ranks % product or (free is None and product != ranks):
        needed = f"a multiple of {product}" if free else product
        raise InvalidArgumentError(
            f"the mesh {_text(named)} needs {needed} ranks, but the job has {ranks}",
            hint="change the sizes or the ranks; leave out `shard` or `replicate` to give it the rest",
        )
    sizes = dict.fromkeys(Shape._fields, 1) | dict(named)
    return Shape(**sizes | ({free: ranks // product} if free else {}))


def _text(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items())
