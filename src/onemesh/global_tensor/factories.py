"""Make a global tensor from its global shape. Each rank makes only its own piece."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh._torch import dtensor
from onemesh.errors import InvalidArgumentError, PlacementError
from onemesh.global_tensor import conversion, draws
from onemesh.global_tensor.core import GlobalTensor, wrap
from onemesh.global_tensor.layouts import Layout, layout_of
from onemesh.global_tensor.meshes import agree, check_placement, mesh_of
from onemesh.global_tensor.placements import Placement
from onemesh.global_tensor.sbp import broadcast, parse, show, summed
from onemesh.tensor import redistribute
from onemesh.tensor.random import noise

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
        return conversion.convert(whole, layout).clone().requires_grad_(requires_grad)
    source = layout.converted((broadcast,) * layout.mesh.ndim).holding._replace(first_wins=True)
    return conversion.from_pieces(whole.to(layout.mesh.device), source, layout).requires_grad_(requires_grad)


def zeros(
    *size: Size,
    placement: Placement | None = None,
    sbp: Any = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """Zeros of the global shape `size`. The other arguments are those of `om.tensor`."""
    return _constant("om.zeros", 0, size, placement, sbp, dtype, requires_grad)


def ones(
    *size: Size,
    placement: Placement | None = None,
    sbp: Any = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """Ones of the global shape `size`. The other arguments are those of `om.tensor`."""
    return _constant("om.ones", 1, size, placement, sbp, dtype, requires_grad)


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
    model = torch.arange(start, end, step, dtype=dtype, device="meta")
    layout = _agreed_layout(
        "om.arange", model.shape, model.dtype, placement, sbp, requires_grad, (start, step)
    )
    exact = torch.int64 if isinstance(start + step, int) else torch.float64

    def piece(dense: Layout) -> torch.Tensor:
        index = torch.arange(dense.piece_shape[0], dtype=exact, device=dense.mesh.device)
        return index.add_(dense.offsets[0]).mul_(step).add_(start).to(dense.dtype)

    return _filled(layout, piece, requires_grad)


def rand(
    *size: Size,
    placement: Placement | None = None,
    sbp: Any = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Uniform numbers in [0, 1), drawn as by `om.randn`."""
    if placement is None and sbp is None:
        return torch.rand(_shape(size), dtype=dtype, requires_grad=requires_grad, generator=generator)
    layout = _agreed_layout("om.rand", size, dtype, placement, sbp, requires_grad)
    return _drawn(layout, noise.uniform, generator, requires_grad)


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
    if placement is None and sbp is None:
        return torch.randn(_shape(size), dtype=dtype, requires_grad=requires_grad, generator=generator)
    layout = _agreed_layout("om.randn", size, dtype, placement, sbp, requires_grad)
    return _drawn(layout, noise.normal, generator, requires_grad)


def _shape(size: Sequence[Any]) -> tuple[int, ...]:
    given = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    if not all(hasattr(length, "__index__") and length >= 0 for length in given):
        raise InvalidArgumentError(
            f"a shape must be whole numbers from 0 up, but got {given!r}",
            hint="pass the layout by name, as in `om.zeros(4, 8, placement=p, sbp=s)`",
        )
    return tuple(map(int, given))


def _agreed_layout(
    kind: str,
    size: Sequence[Any],
    dtype: Any,
    where: Any,
    sbp: Any,
    requires_grad: bool,
    values: object = None,
) -> Layout:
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


def _constant(
    kind: str,
    value: int,
    size: Sequence[Any],
    where: Any,
    sbp: Any,
    dtype: Any,
    requires_grad: bool,
) -> torch.Tensor:
    if where is None and sbp is None:
        return torch.full(
            _shape(size), value, dtype=dtype or torch.get_default_dtype(), requires_grad=requires_grad
        )
    layout = _agreed_layout(kind, size, dtype, where, sbp, requires_grad)
    return _filled(layout, lambda dense: dense.nothing().fill_(value), requires_grad)


def _filled(layout: Layout, piece: Callable[[Layout], torch.Tensor], requires_grad: bool) -> torch.Tensor:
    dense = layout.converted(summed(layout.sbp))
    result = wrap(dense.nothing() if dense.box is None else piece(dense), dense)
    return conversion.convert(result, layout).requires_grad_(requires_grad)


def _drawn(layout: Layout, numbers: draws.Numbers, generator: Any, requires_grad: bool) -> torch.Tensor:
    if not layout.dtype.is_floating_point:
        raise InvalidArgumentError(
            f"random numbers need a floating dtype, but got {layout.dtype}", hint="draw floats, and cast them"
        )
    return conversion.convert(draws.draw(layout, numbers, generator), layout).requires_grad_(requires_grad)
