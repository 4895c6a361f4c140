"""Make a global tensor from its global shape. Each rank makes only its own piece."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh._torch import dtensor
from onemesh.errors import InvalidArgumentError, PlacementError
from onemesh.global_tensor.core import GlobalTensor, convert, copy_as, piece_of, wrap
from onemesh.global_tensor.layouts import Layout, layout_of
from onemesh.global_tensor.meshes import agree, check_placement, mesh_of
from onemesh.global_tensor.placements import Placement
from onemesh.global_tensor.sbp import parse, show, summed
from onemesh.tensor import redistribute

Size = int | Sequence[int]


def tensor(
    data: Any,
    *,
    placement: Placement | None = None,
    sbp: Any = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """A global tensor with the whole value `data`, as the placement's first rank passes it.

    All factories are called by every rank of the job. Without `placement` and `sbp` they make a local tensor.

    Args:
        data: Numbers, nested lists, an array or a tensor, of one shape on all ranks. It is copied.
        placement: From `om.placement`.
        sbp: One sbp, or a list with one for each dim of the placement.
        dtype: By default, that which `torch.tensor` would choose.
        requires_grad: Whether the result is a leaf that gets a gradient.

    Example:
        ```py
        x = om.tensor([[1.0, 2.0], [3.0, 4.0]], placement=p, sbp=om.sbp.split(0))
        ```
    """
    whole = torch.as_tensor(data, dtype=dtype).detach()
    if placement is None and sbp is None:
        return whole.clone().requires_grad_(requires_grad)
    whole = redistribute.whole(whole)
    layout = _agreed_layout("om.tensor", whole.shape, whole.dtype, placement, sbp, requires_grad)
    if isinstance(whole, GlobalTensor):
        return convert(whole, layout.sbp, layout.mesh).clone().requires_grad_(requires_grad)
    source = layout_of(layout.mesh, layout.mesh.whole, layout.shape, layout.dtype, first_wins=True)
    return copy_as(whole.to(layout.mesh.device), source, layout).requires_grad_(requires_grad)


def zeros(
    *size: Size,
    placement: Placement | None = None,
    sbp: Any = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """Zeros of the global shape `size`. The other arguments are those of `om.tensor`."""
    return _make("zeros", size, placement, sbp, dtype, requires_grad)


def ones(
    *size: Size,
    placement: Placement | None = None,
    sbp: Any = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """Ones of the global shape `size`. The other arguments are those of `om.tensor`."""
    return _make("ones", size, placement, sbp, dtype, requires_grad)


def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    placement: Placement | None = None,
    sbp: Any = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """As `torch.arange`. The other arguments are those of `om.tensor`."""
    start, end = (0, start) if end is None else (start, end)
    if placement is None and sbp is None:
        return torch.arange(start, end, step, dtype=dtype, requires_grad=requires_grad)
    if step == 0 or not math.isfinite(end - start) or (end - start) * step < 0:
        raise InvalidArgumentError(
            f"arange cannot go from {start} to {end} in steps of {step}",
            hint="give a step towards a finite end",
        )
    meta = torch.arange(start, end, step, dtype=dtype, device="meta")
    layout = _agreed_layout("om.arange", meta.shape, meta.dtype, placement, sbp, requires_grad, (start, step))
    exact = torch.int64 if isinstance(start + step, int) else torch.float64

    def fill(x: GlobalTensor) -> None:
        index = torch.arange(len(piece := piece_of(x)), dtype=exact, device=piece.device)
        piece.copy_(index.add_(x._layout.offsets[0]).mul_(step).add_(start))

    return _filled(layout, fill, requires_grad)


def rand(
    *size: Size,
    placement: Placement | None = None,
    sbp: Any = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Uniform numbers in [0, 1), drawn as by `om.randn`."""
    return _make("rand", size, placement, sbp, dtype, requires_grad, generator=generator)


def randn(
    *size: Size,
    placement: Placement | None = None,
    sbp: Any = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Standard normal numbers of the global shape `size`.

    The value depends on the state of `generator` (default: torch's) on the placement's first rank, and not
    on the layout or the number of ranks. The other arguments are those of `om.tensor`.
    """
    return _make("randn", size, placement, sbp, dtype, requires_grad, generator=generator)


def _shape(size: Sequence[Any]) -> tuple[int, ...]:
    given = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    if not all(hasattr(length, "__index__") and length >= 0 for length in given):
        raise InvalidArgumentError(
            f"a shape must be whole numbers from 0 up, but got {given!r}",
            hint="pass the layout by name, as in `om.zeros(4, 8, placement=p, sbp=s)`",
        )
    return tuple(map(int, given))


def _agreed_layout(
    kind: str, size: Any, dtype: Any, where: Any, sbp: Any, requires_grad: bool, values: object = None
) -> Layout:
    """The layout that the arguments ask for, once all ranks of the job are seen to pass the same."""
    dtensor.register_subclass(GlobalTensor)
    dtype = dtype or torch.get_default_dtype()

    def prepare() -> tuple[dict[str, object], Any]:
        if where is None or sbp is None:
            raise PlacementError(
                f"{kind} needs both placement and sbp, but got no {'sbp' if sbp is None else 'placement'}",
                hint="pass both for a global tensor, or neither for a local one",
            )
        shape = _shape(size)
        entries = parse(sbp, len(check_placement(where).shape), len(shape))
        shared = {"placement": repr(where), "sbp": show(entries), "shape": shape, "dtype": dtype}
        return {**shared, "requires_grad": requires_grad, "start and step": values}, (entries, shape)

    entries, shape = agree(kind, prepare)[0]
    return layout_of(mesh_of(where), entries, shape, dtype)


_FILLS: dict[str, Callable[..., object]] = {
    "zeros": lambda x: piece_of(x).zero_(),
    "ones": lambda x: piece_of(x).fill_(1),
    "rand": torch.Tensor.uniform_,
    "randn": torch.Tensor.normal_,
}


def _make(
    name: str, size: Sequence[Any], where: Any, sbp: Any, dtype: Any, requires_grad: bool, **options: Any
) -> torch.Tensor:
    """The global counterpart of torch's factory of that `name`; without a layout, torch's own."""
    if where is None and sbp is None:
        factory: Callable[..., torch.Tensor] = getattr(torch, name)
        return factory(_shape(size), dtype=dtype, requires_grad=requires_grad, **options)
    layout = _agreed_layout(f"om.{name}", size, dtype, where, sbp, requires_grad)
    if "generator" in options and not layout.dtype.is_floating_point:
        raise InvalidArgumentError(
            f"random numbers need a floating dtype, but got {layout.dtype}", hint="draw floats, and cast them"
        )
    return _filled(layout, lambda x: _FILLS[name](x, **options), requires_grad)


def _filled(layout: Layout, fill: Callable[[GlobalTensor], object], requires_grad: bool) -> torch.Tensor:
    """A new leaf. `fill` writes values, not terms, so a partial sum is made afterwards."""
    plain = layout.contiguous(summed(layout.sbp))
    fill(x := wrap(plain.empty_piece(), plain))
    return convert(x, layout.sbp).requires_grad_(requires_grad)
