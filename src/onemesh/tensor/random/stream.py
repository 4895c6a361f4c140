"""The key of each draw, and where in the whole draw this rank's shard lies.

All ranks make the same draws in the same order, so a count can be the key. It is kept as the seed of torch's
CPU generator, which `checkpoint`, `fork_rng` and `manual_seed` already save, restore and set.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
import xxhash

from onemesh._torch import autograd, compiler
from onemesh._util.seeds import key
from onemesh.errors import UnimplementedError
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.owners import Kind, Numbers, Owners, Placement
from onemesh.tensor.random.noise import Piece

# A seed that begins with these 16 bits says that draws are keyed, also in a recomputation after the batch.
_TAG, _BITS = 0x6F6D, 48
_generator = torch.default_generator


class _Running(threading.local):
    """Of the draw that this thread is making.

    Attributes:
        shards: For each axis that shards it, outermost first: the axis, the owners, and the dims that follow.
        key: One that was reserved for it. While a graph is traced, that is a tensor.
        inside: Whether a sampler is at work, whose own draws are torch's.
    """

    shards: tuple[tuple[Axis, Owners, Sequence[int]], ...] = ()
    key: int | None = None
    inside = False


running = _Running()
# Whether the running code belongs to a step, in which all draws are keyed. None if draws are never keyed.
in_step: Callable[[], bool | None] = lambda: None  # noqa: E731
counts_on_cpu = True  # under `spread`, keys come from the generator of the draw's own device


def seed(name: int) -> None:
    """Begin the keys that `name` stands for."""
    _generator.manual_seed(_TAG << _BITS | name & ((1 << _BITS) - 1))


def position() -> int:
    """A number that is alike on ranks that have made the same keyed draws."""
    return _generator.initial_seed()


def is_keyed() -> bool:
    if running.inside:
        return False
    if compiler.is_tracing():
        return True
    state = running.key is not None or in_step()
    return state is not None and (state or position() >> _BITS == _TAG)


def next_key() -> int:
    """The key of one more draw."""
    if running.key is not None:
        return running.key
    last = position()
    if last >> _BITS != _TAG:  # the script has seeded the generator, or has restored a state from elsewhere
        last = xxhash.xxh3_64_intdigest(_generator.get_state().numpy().tobytes())
    seed(name := key(last))
    return name


@contextlib.contextmanager
def reserved(name: int | None) -> Iterator[None]:
    """A block whose draw has a key that `next_key` gave earlier."""
    before, running.key = running.key, name
    try:
        yield
    finally:
        running.key = before


def at(axis: Axis, placement: Placement, dims: Sequence[int]) -> contextlib.AbstractContextManager[None]:
    """A block whose draws are shards: their `dims` hold this rank's indices of `placement`.

    With no `dims`, as inside `local_map`, the dim of the placement must show in each draw.
    """
    return within([(axis, placement.owners, dims or _Unknown([placement.dim]))])


@contextlib.contextmanager
def within(shards: Sequence[tuple[Axis, Owners, Sequence[int]]]) -> Iterator[None]:
    """A block in which `running.shards` has these too."""
    before = running.shards
    running.shards = (*before, *shards)
    try:
        yield
    finally:
        running.shards = before


class _Unknown(list[int]):
    """The dim on which a foreign function's draws should have the rows."""


def shards_of_rules() -> list[tuple[Axis, Owners, Sequence[int]]]:
    """Without that of a `local_map` around the running code."""
    return [shard for shard in running.shards if not isinstance(shard[2], _Unknown)]


_foreign: dict[int, tuple[tuple[Axis, Owners, Sequence[int]], ...]] = {}  # by key, for a recomputation


def piece(shape: Sequence[int]) -> Piece:
    """Take the next key, and say where this rank's `shape` lies in the whole draw."""
    name, part = next_key(), context.part
    shards = running.shards or (_foreign.get(name, ()) if autograd.in_backward() else ())
    offsets: list[int | Numbers] = [0] * len(shape)
    if (
        not shards
        and part is not None
        and (dim := part.dim_of_whole_draw(shape, running.key is None)) is not None
    ):
        offsets[dim] = part.rows.start  # as for `weight.expand(len(x), -1)`
    for axis, owners, dims in reversed(shards):
        held = axis.held(owners)
        if isinstance(dims, _Unknown):
            _require_rows(name, shape, dims[0], held.count, shards)
        if not held.count:
            continue
        in_part = part is not None and axis is part.axis and part.strict
        for number, dim in enumerate(dims):
            inner = offsets[dim]
            if number:  # the keys of packed attention: whole here, but only a stretch of the uncut batch's
                if in_part and owners.kind is Kind.JOINED and shape[dim] == owners.size:
                    offsets[dim] = int(part.positions(owners, held.indices[:1] * 0, name)[0])
            elif held.start is not None and not in_part:
                offsets[dim] = inner + held.start
            else:
                indices = part.positions(owners, held.indices, name) if in_part else held.indices
                offsets[dim] = (
                    indices[inner : inner + shape[dim]] if isinstance(inner, int) else indices[inner]
                )
    return Piece.of(name, offsets)


def _require_rows(name: int, shape: Sequence[int], dim: int, count: int, shards: object) -> None:
    if len(shape) <= dim or (count and shape[dim] != count):
        raise UnimplementedError(
            f"a draw inside om.local_map must have this rank's {count} rows on dim {dim}, "
            f"but it is {list(shape)}",
            hint="draw outside the function, and pass it the numbers",
        )
    if len(_foreign) > 4096:
        del _foreign[next(iter(_foreign))]
    _foreign[name] = shards  # type: ignore[assignment]
