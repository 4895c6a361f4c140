"""Keep a gathered copy and its shards in step, where a view or a kernel's pointer leads into the copy."""

import weakref
from typing import Any

import torch

from onemesh._torch import autograd, compiler
from onemesh.tensor import redistribute
from onemesh.tensor.context import context
from onemesh.tensor.sharded import Sharded, unwrap

Tensor = torch.Tensor


def shares_memory(a: Tensor, b: Tensor) -> bool:
    plain = type(a) is not Sharded and type(b) is not Sharded and a.layout == b.layout == torch.strided
    return plain and a.untyped_storage() is b.untyped_storage()


def strides_of(x: Tensor) -> tuple[int, ...]:
    """Those of a dense tensor with the shape of `x`, whose dims lie in the order of its shard's."""
    own, strides, step = unwrap(x)[0].stride(), [0] * x.ndim, 1
    for dim in sorted(range(x.ndim), key=lambda dim: (own[dim] or 1 << 62, -dim)):
        strides[dim], step = step, step * max(int(x.shape[dim]), 1)
    return tuple(strides)


def adjoins(shard: Tensor, dim: int, before: bool = True, after: bool = True) -> bool:
    """Whether a `dim` with one index or none would lie densely beside its neighbours if it had more.

    torch passes over such a dim, and so gives a view or the tensor itself where the whole would be copied.
    """
    sizes, strides = shard.shape, shard.stride()
    outer = next((strides[at] for at in range(dim - 1, -1, -1) if sizes[at] > 1), strides[dim])
    inner = next((strides[at] * sizes[at] for at in range(dim + 1, len(sizes)) if sizes[at] > 1), 1)
    return not (before and outer != strides[dim]) and not (after and inner != strides[dim])


def _version(x: Tensor) -> object:
    """A value that changes when `x` does. Under `inference_mode` nobody counts, so it always changes."""
    return object() if x.is_inference() else autograd.writes(x)


class GatheredCopy:
    """The all-gathered copy `whole` of the sharded tensor `source`. A write to either reaches the other."""

    def __init__(self, source: Tensor) -> None:
        self.source, trains = source, torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(trains):  # so that writes to it are counted
            self.whole = redistribute.whole(source)
        self._note()

    def _note(self) -> None:
        self._seen = _version(unwrap(self.source)[0]), autograd.writes(self.whole)

    def refresh(self) -> None:
        """Before a use of the copy: gather again if the shards have changed."""
        if _version(unwrap(self.source)[0]) != self._seen[0]:
            self.whole.copy_(redistribute.whole(self.source))
            self._note()

    def flush(self, trusted: bool = True) -> None:
        """After a use: write the copy back if it has changed, or if a kernel is not `trusted` to say so."""
        plain, layouts = unwrap(self.source)
        if autograd.writes(self.whole) != self._seen[1]:
            plain.copy_(redistribute.conform(self.whole, layouts))
            self._note()
        elif not (trusted or 0 in plain.stride() or compiler.is_tracing()):
            with torch.inference_mode(plain.is_inference()), torch.no_grad():
                plain.data.copy_(redistribute.conform(self.whole, layouts))


class Exposure:
    """A gathered copy whose `data_ptr` a kernel has got. Its writes reach the shard at that's next use.

    It lives on the shard's storage, so the address stays good, and views of the shard find it.
    """

    def __init__(self, x: Tensor, whole: Tensor) -> None:
        plain, self._layouts = unwrap(x)
        self._view = plain.dtype, plain.storage_offset(), plain.shape, plain.stride()
        self.whole = whole
        self._before: Tensor | None = plain.detach().clone()
        storage: Any = plain.untyped_storage()
        others = [one for one in getattr(storage, "exposures", ()) if one._before is not None]
        storage.exposures = [*others, self]
        context.exposed += 1
        self._end = weakref.finalize(self, _one_less)

    def is_of(self, x: Tensor) -> bool:
        plain = unwrap(x)[0]
        return self._before is not None and self._view[1:] == (
            plain.storage_offset(),
            plain.shape,
            plain.stride(),
        )

    @torch.no_grad()
    def collect(self, alias: Tensor) -> None:
        """Copy what was written into the shard. `alias` is any tensor on the shard's storage."""
        before, self._before = self._before, None
        if before is None:
            return
        self._end()
        plain, (dtype, offset, shape, strides) = unwrap(alias)[0], self._view
        shard = plain.new_empty(0, dtype=dtype).set_(plain.untyped_storage(), offset, shape, strides)
        now = redistribute.conform(self.whole, self._layouts)
        if 0 not in strides:  # only what has changed, since another pointer may lead to the rest
            shard.copy_(torch.where(now == before, shard, now))


def _one_less() -> None:
    context.exposed -= 1


_arrays: list[tuple[weakref.ref[Exposure], weakref.ref[Any]]] = []


def lend_array(x: Tensor, whole: Tensor) -> None:
    """NumPy has got `whole`. What it writes before the next use of `x`, or the next batch, is taken over."""
    _arrays.append((weakref.ref(Exposure(x, whole)), weakref.ref(unwrap(x)[0].untyped_storage())))


def collect_arrays() -> None:
    """Take over NumPy's writes at the end of a batch, since an open `Exposure` slows every operator."""
    while _arrays:
        found = _arrays.pop()
        exposure, storage = found[0](), found[1]()
        if exposure is not None and storage is not None:
            exposure.collect(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
            storage.exposures = [one for one in storage.exposures if one is not exposure]


def exposed(x: Tensor) -> Tensor:
    """A plain tensor with the values of `x`, whose memory a kernel may read and write."""
    layout = x._layout  # type: ignore[attr-defined]
    if layout.axis is None:
        plain = redistribute.resolve(x)
        if layout.copy is None:
            return plain
        Exposure(layout.copy.source, layout.copy.whole.detach())
        return plain
    for exposure in getattr(unwrap(x)[0].untyped_storage(), "exposures", ()):
        if exposure.is_of(x):
            return exposure.whole  # type: ignore[no-any-return]
    with torch.no_grad():
        whole = unwrap(x)[0].new_empty_strided(x.shape, strides_of(x)).copy_(redistribute.whole(x))
    return Exposure(x, whole).whole
