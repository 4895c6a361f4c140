"""`to_global`, `to_local` and `add_methods`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, overload

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from onemesh._torch import dtensor
from onemesh._util.callsite import user_frame
from onemesh._util.wording import by_rank
from onemesh.errors import PlacementError
from onemesh.global_tensor import modules
from onemesh.global_tensor.core import GlobalTensor, convert, copy_as
from onemesh.global_tensor.layouts import Box, Shape, layout_of
from onemesh.global_tensor.meshes import agree, check_placement, is_known, mesh_of
from onemesh.global_tensor.placements import Placement, rank
from onemesh.global_tensor.sbp import Sbp, broadcast, parse, show, split
from onemesh.tensor import leaves, redistribute
from onemesh.tensor.sharded import is_sharded

M = TypeVar("M", bound=nn.Module)


@overload
def to_global(x: M, placement: Placement | None = None, sbp: Any = None) -> M: ...
@overload
def to_global(x: torch.Tensor, placement: Placement | None = None, sbp: Any = None) -> GlobalTensor: ...
def to_global(x: Any, placement: Placement | None = None, sbp: Any = None) -> Any:
    """Make a tensor or module global, or change its layout. Differentiable.

    Every rank of the job makes this call, whether or not the placement holds it.

    Args:
        x: A local tensor is this rank's piece, of any size, and is copied. Under `broadcast` the first
            rank's data wins. A tensor of a Run's batch keeps its value, and a global tensor is converted. A
            local module is the whole model, as the first rank built it, and keeps its shapes; its parameters
            are replaced, so make its optimizer afterwards. A global module's are converted in place. A
            module's scalars are always broadcast.
        placement: From `om.placement`. A global tensor keeps its own by default.
        sbp: `split(d)`, `broadcast` or `partial_sum`, or a list with one for each dim of the placement.
            A global tensor keeps its own by default.

    Returns:
        A global tensor (`x` itself if nothing changes), or the same module.

    Example:
        ```py
        p = om.placement("cuda", [0, 1])
        x = om.to_global(torch.randn(4, 8), p, om.sbp.split(0))  # 8 rows in all
        y = om.to_global(x, sbp=om.sbp.broadcast)
        ```
    """
    if isinstance(x, nn.Module):
        return modules.replace_tensors(x, functools.partial(_all_to_global, where=placement, sbp=sbp))
    if is_sharded(x := redistribute.resolve(x)):
        x = _from_sharded(x, _target("", x, placement, sbp)[0])
    if not isinstance(x, GlobalTensor):
        return _all_to_global({"": x}, placement, sbp)[0]
    # Comparing arguments takes a round among all ranks, which would cost more than many conversions do.
    source, frame = x._layout, user_frame()
    site = (frame and (frame.f_code, frame.f_lineno), source.sbp)
    if site in source.mesh.checked and (placement is None or is_known(placement)):
        return _from_global("", x, *_target("", x, placement, sbp))
    result = _all_to_global({"": x}, placement, sbp)[0]
    source.mesh.checked.add(site)
    return result


to_consistent = to_global


def to_local(x: torch.Tensor, *, grad_sbp: Any = None) -> torch.Tensor:
    """This rank's piece of a global tensor, sharing its memory. Differentiable; calls no other rank.

    A split dim is cut as by `torch.chunk`: 5 rows on 4 ranks are 2, 2, 1 and 0. Outside the placement
    the piece is empty. A local tensor is returned as it is.

    Args:
        x: Any tensor.
        grad_sbp: How the pieces' gradients make up the gradient of `x`. By default, all ranks are taken
            to use a broadcast tensor alike. Pass `partial_sum` if each uses it on data of its own.
    """
    if isinstance(x, GlobalTensor):
        return x.to_local(grad_sbp=grad_sbp)
    if not isinstance(x, torch.Tensor):
        raise PlacementError(
            f"to_local needs a tensor, but got {type(x).__name__}", hint="call it on each tensor"
        )
    return x.to_local() if isinstance(x, DTensor) else x


def add_methods() -> None:
    """Add OneFlow's methods to torch's classes, for the rest of the process.

    `torch.Tensor` and `nn.Module` get `to_global` and `to_consistent`. `torch.Tensor` also gets
    `to_local`, `is_global` and `is_local`. Global tensors have all of these anyway.
    """
    for kind in (torch.Tensor, nn.Module):
        kind.to_global = kind.to_consistent = to_global  # type: ignore[union-attr]
    for name, value in {"to_local": to_local, "is_global": False, "is_local": True}.items():
        setattr(torch.Tensor, name, value)


def _from_sharded(x: Any, where: Placement) -> GlobalTensor:
    """A batch's tensor as a global one. Its shards are the pieces, if all ranks hold them in their order."""
    layout, mine = x._layout, x._local
    ranks = list(range(layout.axis.size))
    direct = layout.axis.group.members is None and layout.held.in_order and not is_sharded(mine)
    direct = direct and len(where.shape) == 1 and list(where.members) == ranks
    if x.requires_grad and torch.is_grad_enabled():
        found = leaves.walk_graph([mine], everything=True)
        trains = found.axes or any(isinstance(leaf, nn.Parameter) for leaf in found.leaves)
        if trains or not direct:
            raise PlacementError(
                "to_global cannot pass a gradient back into a model or a step that ran on a Run's batch",
                hint="pass `x.detach()`; or make the batch global first, and that model too",
            )
    if direct:
        return _all_to_global({"": mine}, where, split(layout.dim))[0]
    return _all_to_global({"": redistribute.whole(x)}, where, [broadcast] * len(where.shape))[0]


class _Piece(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    requires_grad: bool


def _target(name: str, x: Any, where: Any, sbp: Any) -> tuple[Placement, Any]:
    """The placement and sbp that the arguments ask for, after the checks that need no other rank."""
    what = f"`{name}`" if name else "a tensor"
    if not isinstance(x, torch.Tensor):
        raise PlacementError(
            f"to_global needs a tensor or a module, but got {type(x).__name__}",
            hint="make a global tensor from data with `om.tensor(data, placement=…, sbp=…)`",
        )
    if isinstance(x, GlobalTensor):
        if where is None and sbp is None:
            raise PlacementError(
                "to_global needs a placement or an sbp", hint="pass `sbp=om.sbp.broadcast`, say"
            )
        where, sbp = x.placement if where is None else where, x.sbp if sbp is None else sbp
    elif isinstance(x, DTensor) or x.layout != torch.strided:
        raise PlacementError(
            f"to_global needs a dense tensor, local or made by onemesh, but {what} is a {type(x).__name__} "
            f"with {x.layout}",
            hint="call `.to_dense()` on a sparse tensor, and `.to_local()` on another library's DTensor",
        )
    elif nn.parameter.is_lazy(x) or (x.is_meta and isinstance(where, Placement) and rank() in where):
        raise PlacementError(
            f"to_global needs values, but {what} is lazy or on the meta device",
            hint="run a lazy module once first, or make the tensor with a factory such as `om.randn`",
        )
    elif where is None or sbp is None:
        missing = " and ".join(word for word, given in (("placement", where), ("sbp", sbp)) if given is None)
        raise PlacementError(
            f"to_global of a local tensor needs both placement and sbp, but got no {missing}",
            hint="pass `om.placement(…)` and `om.sbp.split(0)` if each rank has rows of its own, "
            "or `om.sbp.broadcast` for the first rank's data",
        )
    if name:
        modules.check_ties(name, x)
    return check_placement(where), sbp


def _parse(name: str, where: Placement, sbp: Any, ndim: int) -> tuple[Sbp, ...]:
    if name and ndim == 0:  # a module's scalars, such as BatchNorm's count of batches
        return (broadcast,) * len(where.shape)
    return parse(sbp, len(where.shape), ndim, f"`{name}`" if name else "a tensor")


def _all_to_global(tensors: dict[str, Any], where: Any, sbp: Any) -> list[GlobalTensor]:
    """Convert tensors after one round of checks among all ranks. A module's tensors have names."""
    dtensor.register_subclass(GlobalTensor)
    tensors = {name: redistribute.whole(x) for name, x in tensors.items()}  # a buffer may come of a batch
    targets: list[tuple[Placement, Any]] = []

    def prepare() -> tuple[dict[str, object], list[_Piece]]:
        kinds = []
        for name, x in tensors.items():
            targets.append(target := _target(name, x, where, sbp))
            if isinstance(x, GlobalTensor):
                _parse(name, *target, x.ndim)
                kinds.append(f"{name} global {tuple(x.shape)}")
            else:  # outside the placement it may have any number of dims
                parse(sbp, len(where.shape), None)
                kinds.append(f"{name} local")
        shared: dict[str, object] = {
            "placement": max((repr(target) for target, _ in targets), default=None),
            "sbp": show(tuple(sbp) if isinstance(sbp, list | tuple) else (sbp,)),
            "tensors": ", ".join(kinds).strip(),
        }
        wanted = torch.is_grad_enabled()
        return shared, [_Piece(tuple(x.shape), x.dtype, wanted and x.requires_grad) for x in tensors.values()]

    pieces = agree("to_global", prepare)
    return [
        _from_global(name, x, *target)
        if isinstance(x, GlobalTensor)
        else _from_local(name, x, *target, [pieces[member][index] for member in where.members])
        for index, ((name, x), target) in enumerate(zip(tensors.items(), targets, strict=True))
    ]


def _from_global(name: str, x: GlobalTensor, where: Placement, sbp: Any) -> GlobalTensor:
    return convert(x, _parse(name, where, sbp, len(x._layout.shape)), mesh_of(where))


def _from_local(name: str, x: torch.Tensor, where: Placement, sbp: Any, pieces: list[_Piece]) -> GlobalTensor:
    what, shapes = f"`{name}`" if name else "a global tensor", [piece.shape for piece in pieces]
    for quality, values, hint in (
        ("dtype", [piece.dtype for piece in pieces], "cast them to one dtype first"),
        ("number of dims", list(map(len, shapes)), "give a rank without rows a shape like (0, 8)"),
    ):
        if len(set(values)) > 1:
            found = _by_member(where, values)
            raise PlacementError(
                f"the pieces of {what} must have one {quality}, but it is {found}", hint=hint
            )
    entries = _parse(name, where, sbp, len(shapes[0]))
    # A module's code and attributes, such as `out_features`, take its tensors to be whole.
    given = (broadcast,) * len(entries) if name else entries
    shape, boxes = _assemble(where, given, shapes, what)
    source = layout_of(mesh_of(where), given, shape, pieces[0].dtype, boxes=boxes, first_wins=True)
    if not source.is_member:
        x = source.empty_piece() if x.is_meta else x.reshape(-1)[:0]
    x = x.to(source.mesh.device, source.dtype)
    # Backward exchanges gradients, so all ranks must record it or none.
    if any(piece.requires_grad for piece in pieces) != x.requires_grad:
        x = x.detach().requires_grad_(not x.requires_grad)
    return copy_as(x, source, source.contiguous(entries))


def _assemble(
    where: Placement, sbp: tuple[Sbp, ...], pieces: Sequence[Shape], what: str
) -> tuple[Shape, tuple[Box, ...]]:
    """The shape that the members' `pieces` make up together, and each one's box in it."""
    corners = [[0] * len(piece) for piece in pieces]

    def join(members: range, level: int) -> Shape:
        if level == len(sbp):
            return pieces[members[0]]
        step, dim = len(members) // where.shape[level], sbp[level].dim
        blocks = [members[start : start + step] for start in range(0, len(members), step)]
        shapes = [join(block, level + 1) for block in blocks]
        if len({shape if dim is None else shape[:dim] + shape[dim + 1 :] for shape in shapes}) > 1:
            rule = "have one shape" if dim is None else f"agree in all dims but {dim}"
            raise PlacementError(
                f"under {sbp[level]}, the pieces of {what} must {rule}, but they are "
                f"{_by_member(where, [list(piece) for piece in pieces])}",
                hint="pad the pieces to one size, or split the dim in which they differ",
            )
        if dim is None:
            return shapes[0]
        size = 0
        for block, shape in zip(blocks, shapes, strict=True):
            for member in block:
                corners[member][dim] += size
            size += shape[dim]
        return (*shapes[0][:dim], size, *shapes[0][dim + 1 :])

    return join(range(len(pieces)), 0), tuple(
        tuple((start, start + size) for start, size in zip(corner, piece, strict=True))
        for corner, piece in zip(corners, pieces, strict=True)
    )


def _by_member(where: Placement, values: Sequence[object]) -> str:
    """`8 on ranks 0-2; 7 on rank 5`, from one value per member."""
    known = dict(zip(where.members, values, strict=True))
    text = by_rank([known.get(rank, "-") for rank in range(max(known) + 1)])
    return "; ".join(group for group in text.split("; ") if not group.startswith("- on"))
