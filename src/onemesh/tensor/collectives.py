"""The differentiable collectives that move shards between ranks.

The gradient of a shard is its own. The gradient of a replicated tensor is a *partial sum*: the true one is
the sum over the ranks. So the backward of an all-reduce is an all-reduce, that of an all-gather is a
reduce-scatter, and slicing one's shard from a replicated tensor needs no collective at all.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from onemesh._torch import autograd, compiler, dispatch_modes, graphs
from onemesh._util.callsite import here, place
from onemesh._util.seeds import key
from onemesh._util.wording import by_rank
from onemesh.errors import RankError, UnimplementedError
from onemesh.job.monitor.hints import LONE_READ, READ
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.owners import Held, Numbers, Placement

Tensor = torch.Tensor
T = TypeVar("T")

_SMALL = 1024  # elements, which travel with the mark of their call
_HALF = (torch.float16, torch.bfloat16)
_BACKWARD = "backward through all ranks' rows"
_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


def all_reduce_object(axis: Axis, value: T, merge: Callable[[list[T]], T], about: object = None) -> T:
    """All-reduce a Python object with `merge`, on the host.

    The call site and `about` travel with it. If they differ, as when one rank alone reads a tensor, all ranks
    raise.
    """
    if axis.size == 1:
        return merge([value])
    if compiler.is_tracing():
        raise NotImplementedError("the ranks must tell each other sizes that depend on values")
    context.require_all_ranks()
    line = None if autograd.in_backward() else here()
    mark = line and (line[0].rpartition("/")[2], line[1]), about, context.mark

    def merge_alike(found: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        marks, values = zip(*found, strict=True)
        return (marks[0], merge(list(values))) if None not in marks and len(set(marks)) == 1 else (None, None)

    agreed, result = axis.group.fold((mark, value), merge_alike, READ)
    if agreed is None:
        where = place(*line) if line else "backward"
        lines, marks = zip(*axis.group.exchange((where, context.mark), READ), strict=True)
        if len(set(marks)) > 1 and len(set(lines)) == 1 and context.other_batches:
            raise context.other_batches(axis.group)
        found = f"are at {by_rank(lines)}" if len(set(lines)) > 1 else "have other tensors at hand"
        raise RankError(f"all ranks must read a sharded tensor together, but they {found}", hint=LONE_READ)
    return result


def exchange(axis: Axis, value: T) -> list[T]:
    """All ranks' values in rank order, with the check of `all_reduce_object`."""
    return recomputed_to_here(
        all_reduce_object(axis, [value], lambda lists: [one for each in lists for one in each])
    )


def recomputed_to_here(result: T) -> T:
    """Return `result`, and save a tensor, so that `checkpoint` recomputes up to here on every rank.

    It stops at the last saved tensor, and would else leave some ranks alone in the collective before this
    call.
    """
    if autograd.packs_saved_tensors() and torch.is_grad_enabled() and not compiler.is_tracing():
        with dispatch_modes.uncounted():
            _ANCHOR.exp()
    return result


def index(numbers: Numbers, like: Tensor) -> Tensor:
    """Indices on the device of `like`."""
    return torch.from_numpy(numbers).to(like.device, non_blocking=True)


def take(whole: Tensor, dim: int, held: Held) -> Tensor:
    """This rank's shard of `whole`: a view, if its indices follow each other."""
    if held.start is not None:
        return whole.narrow(dim, held.start, held.count)
    return whole.index_select(dim, index(held.indices, whole))


def _in_place_order(shards: Tensor, dim: int, held: Held) -> Tensor:
    """All shards end to end, put in the order of the whole."""
    return shards if held.in_order else shards.index_select(dim, index(np.argsort(held.order()), shards))


def _in_rank_order(whole: Tensor, dim: int, held: Held) -> list[Tensor]:
    """Each rank's shard of `whole`."""
    ordered = whole if held.in_order else whole.index_select(dim, index(held.order(), whole))
    return list(ordered.split_with_sizes(held.counts, dim))


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    return [size if at == dim else each for at, each in enumerate(shape)]


def _bytes(x: Tensor) -> Tensor:
    """A flat view as uint8, since the back ends know only some dtypes."""
    flat = x.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


@dataclass(frozen=True)
class Collective:
    """One collective along an axis. A `checked` one first makes sure that all ranks are at this call."""

    axis: Axis
    checked: bool = field(default=True, kw_only=True)

    def shape(self, shape: Sequence[int]) -> list[int]:
        """The shape of the result, for a local tensor of `shape`."""
        return list(shape)

    def adjoint(self) -> "Collective":
        """The call that backward makes."""
        raise NotImplementedError

    def of_shares(self, gradient: Tensor) -> Tensor | None:
        """The adjoint's result without a collective, given that all ranks' gradients are shares of one."""
        return None

    def _run(self, x: Tensor, kind: str) -> Tensor:
        raise NotImplementedError

    def run(self, x: Tensor, trains: bool = False) -> Tensor:
        """Make the call. Its result is a new tensor. `trains` says that it will get a gradient."""
        self.axis.base.alike = False
        if self.axis.size == 1:
            return x.clone()
        with dispatch_modes.uncounted():
            if autograd.in_backward():
                return self._run(x, _BACKWARD)
            checks = self.checked and not self.axis.below_autograd
            return self._run_checked(x, trains) if checks else self._run(x, READ)

    def _run_checked(self, x: Tensor, trains: bool) -> Tensor:
        """A rank that comes here alone must not pair with the next call of the others."""
        all_reduce_object(self.axis, None, lambda _: None, (type(self).__name__, str(x.dtype)))
        return self._run(x, READ)

    def __call__(self, x: Tensor) -> Tensor:
        """Make the call, and record it for autograd."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return recomputed_to_here(_run(self, x.detach(), False))
        context.collectives += self.axis.depth == 0
        return _Node.apply(x, self)  # type: ignore[no-any-return]

    def _all_to_all(self, pieces: list[Tensor], shapes: list[list[int]], kind: str) -> list[Tensor]:
        """Send each rank its piece, and get from each one of its shape."""
        size = pieces[0].element_size()
        sent, due = [piece.numel() * size for piece in pieces], [math.prod(shape) * size for shape in shapes]
        data = _bytes(torch.cat([piece.reshape(-1) for piece in pieces]))
        came = self.axis.group.all_to_all(data, sent, due, kind).view(pieces[0].dtype)
        flats = came.split_with_sizes([count // size for count in due])
        return [flat.view(shape) for flat, shape in zip(flats, shapes, strict=True)]


@dataclass(frozen=True)
class AllReduce(Collective):
    """Partial -> replicated: the sum over the ranks, or for booleans whether any is true."""

    def adjoint(self) -> Collective:
        return self

    def of_shares(self, gradient: Tensor) -> Tensor:
        return gradient if self.axis.share == 1 else gradient * (1 / self.axis.share)

    def _run(self, x: Tensor, kind: str) -> Tensor:
        wide = x.dtype if x.is_floating_point() or x.is_complex() else torch.int64
        total = x.to(wide, copy=True, memory_format=torch.contiguous_format)
        return self.axis.group.sum(total, kind).to(x.dtype)

    def _run_checked(self, x: Tensor, trains: bool) -> Tensor:
        if x.numel() > _SMALL:  # a deeper axis sums in each layer, and the ranks have met at the model
            return self._run(x, READ) if self.axis.depth else super()._run_checked(x, trains)
        if x.device.type == "cpu":
            values = (x.float() if x.dtype in _HALF else x.clone()).numpy(force=True)
            about = values.shape, values.dtype.char
            total = all_reduce_object(
                self.axis, values.tobytes(), functools.partial(_add, values.dtype), about
            )
            return torch.tensor(
                np.frombuffer(total, values.dtype).reshape(values.shape), dtype=x.dtype, device="cpu"
            )
        return self._run_marked(x) if trains and x.is_floating_point() else super()._run_checked(x, trains)

    def _run_marked(self, x: Tensor) -> Tensor:
        """On a GPU, with no wait on the host: a hash of the call site is summed too, and checked later."""
        context.require_all_ranks()
        line, axis = here(), self.axis
        mark = key(line and line[1], tuple(x.shape), context.mark) % 1021 + 1
        flat = x.reshape(-1).to(torch.promote_types(x.dtype, torch.float32))
        total = axis.group.sum(torch.nn.functional.pad(flat, (0, 1), value=mark), READ)
        agreed = total[-1] == mark * axis.size
        context.deferred.check(agreed, functools.partial(_require_agreed, line and place(*line)))
        return total[:-1].view(x.shape).where(agreed, math.nan).to(x.dtype)


def _add(dtype: np.dtype[Any], values: list[bytes]) -> bytes:
    with np.errstate(all="ignore"):
        return bytes(functools.reduce(np.add, (np.frombuffer(each, dtype) for each in values)).tobytes())


def _require_agreed(where: str | None, agreed: bool) -> None:
    if not agreed:
        raise RankError(
            "all ranks must read a sharded tensor together, but some were elsewhere",
            hint=LONE_READ,
            where=where,
        )


@dataclass(frozen=True)
class AllGather(Collective):
    """Sharded -> replicated. Uneven shards are padded for the call."""

    placement: Placement

    def shape(self, shape: Sequence[int]) -> list[int]:
        return _resized(shape, self.placement.dim, self.placement.owners.size)

    def adjoint(self) -> Collective:
        return ReduceScatter(self.axis, self.placement)

    def of_shares(self, gradient: Tensor) -> Tensor:
        mine = take(gradient, self.placement.dim, self.axis.held(self.placement.owners))
        return mine * (1 / self.axis.share)

    def _run(self, x: Tensor, kind: str) -> Tensor:
        held, group, shape = self.axis.held(self.placement.owners), self.axis.group, self.shape(x.shape)
        if not math.prod(shape):
            return x.new_empty(shape)
        if max(held.counts) < held.owners.size:
            return self._joined(x, lambda data: group.stack(data, kind))
        whole = x.clone(memory_format=torch.contiguous_format) if held.count else x.new_empty(shape)
        group.broadcast(_bytes(whole), kind, int(held.ranks[0]))
        return whole

    def _joined(self, x: Tensor, stack: Callable[[Tensor], Tensor]) -> Tensor:
        dim, held = self.placement.dim, self.axis.held(self.placement.owners)
        if missing := max(held.counts) - held.count:
            x = torch.cat([x, x.new_zeros(_resized(x.shape, dim, missing))], dim)
        everyone = stack(_bytes(x)).view(x.dtype).view(self.axis.size, *x.shape)
        shards = [shard.narrow(dim, 0, count) for shard, count in zip(everyone, held.counts, strict=True)]
        return _in_place_order(torch.cat(shards, dim), dim, held).contiguous()

    def _run_checked(self, x: Tensor, trains: bool) -> Tensor:
        about = tuple(map(int, self.shape(x.shape))), str(x.dtype)
        if x.device.type == "cpu" and 0 < math.prod(about[0]) <= 8 * _SMALL:

            def stack(data: Tensor) -> Tensor:
                return torch.frombuffer(
                    bytearray(all_reduce_object(self.axis, data.clone().numpy().tobytes(), b"".join, about)),
                    dtype=torch.uint8,
                )

            return self._joined(x, stack)
        all_reduce_object(self.axis, None, lambda _: None, about)
        return self._run(x, READ)


@dataclass(frozen=True)
class ReduceScatter(Collective):
    """Partial -> sharded: this rank's shard of the sum over the ranks."""

    placement: Placement

    def shape(self, shape: Sequence[int]) -> list[int]:
        return _resized(shape, self.placement.dim, self.axis.held(self.placement.owners).count)

    def adjoint(self) -> Collective:
        return AllGather(self.axis, self.placement)

    def _run(self, x: Tensor, kind: str) -> Tensor:
        pieces = _in_rank_order(x, self.placement.dim, self.axis.held(self.placement.owners))
        came = self._all_to_all(pieces, [self.shape(x.shape)] * self.axis.size, kind)
        return torch.stack(came).sum(0, dtype=x.dtype)


@dataclass(frozen=True)
class AllToAll(Collective):
    """Sharded -> sharded on another dim, or by other owners."""

    source: Placement
    target: Placement

    def shape(self, shape: Sequence[int]) -> list[int]:
        whole = _resized(shape, self.source.dim, self.source.owners.size)
        return _resized(whole, self.target.dim, self.axis.held(self.target.owners).count)

    def adjoint(self) -> Collective:
        return AllToAll(self.axis, self.target, self.source)

    def _run(self, x: Tensor, kind: str) -> Tensor:
        dim, size, shape = self.source.dim, self.axis.size, self.shape(x.shape)
        old, new = self.axis.held(self.source.owners), self.axis.held(self.target.owners)
        if dim != self.target.dim:
            shapes = [_resized(shape, dim, count) for count in old.counts]
            came = self._all_to_all(_in_rank_order(x, self.target.dim, new), shapes, kind)
            return _in_place_order(torch.cat(came, dim), dim, old)
        takers, givers = new.ranks_at(old.indices), old.ranks_at(new.indices)
        sent = x.index_select(dim, index(np.argsort(takers, kind="stable"), x))
        pieces = sent.split_with_sizes(np.bincount(takers, minlength=size).tolist(), dim)
        shapes = [_resized(shape, dim, count) for count in np.bincount(givers, minlength=size).tolist()]
        mine = torch.cat(self._all_to_all(list(pieces), shapes, kind), dim)
        return mine.index_select(dim, index(np.argsort(np.argsort(givers, kind="stable")), x))

    def _run_checked(self, x: Tensor, trains: bool) -> Tensor:
        if x.device.type == "cpu" or not trains:
            return super()._run_checked(x, trains)
        context.require_all_ranks()  # its result is sharded, so a checked call comes before any read
        return self._run(x, READ)


class _Node(torch.autograd.Function):
    """The autograd node of any `Collective`."""

    takes_shards = True

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Collective) -> Tensor:
        ctx.call, ctx.axes = call, (call.axis.base,)
        if not call.axis.depth and autograd.packs_saved_tensors():
            ctx.save_for_backward(_ANCHOR.detach())
        return _run(call, x, True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        # This starts a recomputation that is due, at one place on all ranks, whatever each has saved.
        _ = ctx.saved_tensors
        call: Collective = ctx.call
        if compiler.is_tracing():
            return _run(_Backward(call.axis, call), gradient, False), None
        return _backward(call, gradient), None


def _backward(call: Collective, gradient: Tensor) -> Tensor:
    axis = call.axis.base
    if context.partial is None:
        raise UnimplementedError(
            "a gradient must pass through all ranks' rows, but no `om.Run` has started this backward",
            hint="call `backward` or `torch.autograd.grad` before the Run is closed",
        )
    if axis.alike and (known := call.of_shares(gradient)) is not None:
        axis.alike = False
        return known
    return call.adjoint()(gradient)


def true_gradient(partial: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Partial -> replicated, for a gradient: its sum along `axes`."""
    for axis in axes:
        call = AllReduce(axis)
        if compiler.is_tracing():
            partial = _run(_IfPartial(axis, true_gradient), partial, False)
        else:
            partial = call.of_shares(partial) if axis.alike else call(partial)
    return partial


def share_of(gradient: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Replicated -> partial, for a gradient: this rank's share of it along `axes`."""
    if compiler.is_tracing():
        return functools.reduce(lambda x, axis: _run(_IfPartial(axis, share_of), x, False), axes, gradient)
    share = math.prod(axis.share for axis in axes)
    return gradient if share == 1 else gradient * share


@dataclass(frozen=True)
class _Backward(Collective):
    """A collective's adjoint in a compiled backward. Only at run time is it known whether it is needed."""

    call: Collective

    def shape(self, shape: Sequence[int]) -> list[int]:
        return self.call.adjoint().shape(shape)

    def run(self, x: Tensor, trains: bool = False) -> Tensor:
        return _backward(self.call, x)


@dataclass(frozen=True)
class _IfPartial(Collective):
    """`true_gradient` or `share_of` in a compiled backward, done only if the pass is partial there."""

    function: Callable[[Tensor, Sequence[Axis]], Tensor]

    def run(self, x: Tensor, trains: bool = False) -> Tensor:
        return self.function(x, [self.axis] if self.axis in (context.partial or ()) else [])


# A compiled graph names its calls by their places in this list.
_traced: list[tuple[Collective, bool]] = []


def _run(call: Collective, x: Tensor, trains: bool) -> Tensor:
    if not compiler.is_tracing():
        return call.run(x, trains)
    if (call, trains) not in _traced:
        _traced.append((call, trains))
    return _operator()(x, _traced.index((call, trains)))  # type: ignore[no-any-return]


@functools.cache
def _operator() -> Any:
    """The custom operator through which a compiled graph makes its collectives, in the script's order."""

    @torch.library.custom_op("onemesh::collective", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
    def collective(x: Tensor, number: int) -> Tensor:
        call, trains = _traced[number]
        result = call.run(x, trains).contiguous()
        return result.clone() if result.untyped_storage() is x.untyped_storage() else result

    collective.register_fake(lambda x, number: x.new_empty(_traced[number][0].shape(x.shape)))
    graphs.in_order(collective)
    return collective
