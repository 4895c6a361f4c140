"""The class of global tensors, and its differentiable changes of layout.

A gradient has its tensor's layout, except that every term of a partial sum gets the whole gradient.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onemesh._torch import dtensor, operators, wrappers
from onemesh.errors import PlacementError
from onemesh.global_tensor import mixing, network, picture
from onemesh.global_tensor.layouts import Layout, layout_of, whole_layout
from onemesh.global_tensor.memory import Memory
from onemesh.global_tensor.meshes import Mesh, is_known, mesh_of
from onemesh.global_tensor.placements import Placement, placement
from onemesh.global_tensor.sbp import Sbp, parse, partial_sum, show, summed


class LateBound:
    """Functions that the class calls, but that live in files which import it. `__init__.py` sets them."""

    to_global: Callable[..., "GlobalTensor"]
    handler: Callable[[operators.Op], Callable[..., Any]]


class _Absent:
    """Takes away an inherited attribute."""

    def __get__(self, instance: object, owner: object = None) -> Any:
        raise AttributeError("global tensors cannot be traced")


class GlobalTensor(DTensor):
    """A tensor whose value is laid out over ranks. `om.to_global` and the factories make one.

    Shapes, operators and autograd speak of the whole value. All ranks run the same operators, and
    those outside the placement only keep track of shapes. It is a subclass of `DTensor`, so other
    DTensors, such as FSDP's, stay as they are.
    """

    __slots__ = ("_layout", "_memory")
    _layout: Layout
    _memory: Memory | None

    @property
    def placement(self) -> Placement:
        """The ranks that hold this tensor."""
        return self._layout.mesh.placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        """How it lies along each dim of its placement."""
        return self._layout.sbp

    is_global = is_consistent = True
    is_local = False

    # For checkpoints and averages, which work on pieces and may not import this package.
    def _around(self, piece: torch.Tensor) -> "GlobalTensor":
        return wrap(piece, layout_of(self._layout.mesh, self.sbp, self._layout.shape, piece.dtype))

    def _before_read(self) -> None:
        piece_of(self)

    def _after_write(self) -> None:
        mark_written(self)

    def picture(self) -> str:
        """A small table of which rank holds what. This calls no other rank."""
        return picture.draw(self._layout)

    def to_global(self, placement: Placement | None = None, sbp: Any = None) -> "GlobalTensor":
        """`om.to_global` of this tensor."""
        return LateBound.to_global(self, placement, sbp)

    to_consistent = to_global

    def to_local(self, *, grad_sbp: Any = None, grad_placements: Any = None) -> torch.Tensor:
        """`om.to_local` of this tensor. `grad_placements` is DTensor's name for `grad_sbp`."""
        layout, given = self._layout, grad_placements if grad_sbp is None else grad_sbp
        sbp = summed(layout.sbp) if given is None else parse(given, layout.mesh.ndim, len(layout.shape))
        if summed(sbp) != summed(layout.sbp):
            raise PlacementError(
                f"grad_sbp must split the same dims as the tensor's {show(layout.sbp)}, but is {show(sbp)}",
                hint=f"choose only between broadcast and {partial_sum}",
            )
        return _to_local(self, layout.contiguous(sbp))

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        """The whole value as a local tensor; an empty one outside the placement."""
        return convert(self, self._layout.mesh.whole).to_local(grad_placements=grad_placements)

    def redistribute(
        self, device_mesh: Any = None, placements: Any = None, *, forward_dtype: Any = None, **options: Any
    ) -> "GlobalTensor":
        """`to_global` in DTensor's words: within its mesh, only the members call. It always waits."""
        x: GlobalTensor = self if forward_dtype is None else self.to(forward_dtype)
        if device_mesh is not None and device_mesh != self.device_mesh:
            return x.to_global(placement(device_mesh.device_type, device_mesh.mesh.tolist()), placements)
        return convert(x, parse(placements, len(x.sbp), x.ndim))

    def numpy(self, *, force: bool = False) -> Any:
        """The whole value as an array, as in OneFlow: from any device, and without its graph."""
        return self._value("numpy()").numpy(force=True)

    def tolist(self) -> Any:
        """The whole value as nested lists."""
        return self._value("tolist()").tolist()

    def _value(self, what: str) -> torch.Tensor:
        require_member(self._layout, what)
        return self.detach().full_tensor()  # type: ignore[attr-defined, no-any-return]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """As `Tensor.to`. Another kind of device gives a placement of that kind on the same ranks."""
        x, device = self, kwargs.pop("device", None)
        if args and isinstance(args[0], torch.Tensor):
            device, args = args[0].device, (args[0].dtype, *args[1:])
        elif args and not isinstance(args[0], torch.dtype):
            device, args = args[0], args[1:]
        kwargs.update(zip(("dtype", "non_blocking", "copy"), args, strict=False))
        kind = x.placement.type
        if device is not None:
            kind = "cuda" if isinstance(device, int) else torch.device(device).type
        if kind == "meta":
            return torch.empty(x.shape, dtype=kwargs.get("dtype") or x.dtype, device="meta")
        if kind != x.placement.type:
            where = placement(kind, x.placement.ranks)
            x = convert(x, x.sbp, mesh_of(where)) if is_known(where) else x.to_global(where)
        return torch.Tensor.to(x, **kwargs) if kwargs else x

    def cpu(self, *args: Any, **kwargs: Any) -> Any:
        return self.to("cpu", **kwargs)

    def cuda(self, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self.to("cuda", **kwargs)

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, GlobalTensor):
            raise mixing.error("`.data =`", value, self)
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        rebind(self, piece_of(value), value._layout, memory_of(value))

    @property
    def grad(self) -> torch.Tensor | None:
        with wrappers.functions_off():
            grad = super().grad
        if grad is not None and not isinstance(grad, GlobalTensor):  # a few backward formulas make their own
            self.grad = grad = convert(_as_global(grad, self._layout.mesh), self.sbp)
        return grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        torch.Tensor.grad.__set__(self, value)  # type: ignore[union-attr]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """One rank may print alone, so this reads DTensor's local tensor without refreshing a view."""
        layout = self._layout
        if not layout.is_member:
            return f"GlobalTensor({picture.describe(layout)})"
        here = "" if layout.is_whole else f"rank {layout.mesh.job.rank} holds "
        return f"GlobalTensor({picture.describe(layout)}, {here}{self._local_tensor})"

    def __format__(self, format_spec: str) -> str:
        layout = self._layout
        if layout.shape or not (format_spec or (layout.is_member and layout.is_whole)):
            return object.__format__(self, format_spec)
        return format(self.item(), format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            raise RuntimeError("Only leaves of a graph support deepcopy: call `.detach()` first")
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not (self._layout.is_member and self._layout.is_whole):
            raise PlacementError(
                f"a rank can pickle only what it holds whole, not {picture.describe(self._layout)}",
                hint="save it with `run.save`, or call `.full_tensor()` on all ranks and pickle that",
            )
        return piece_of(self).__reduce_ex__(protocol)

    # With this, a compiler would take the tensor apart and trace it as a plain DTensor.
    __tensor_unflatten__ = _Absent()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_call_uncompiled if torch.compiler.is_dynamo_compiling() else _call)(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return LateBound.handler(func)(func, args, kwargs or {})


_HARMLESS = {GlobalTensor, int, float, bool, str, type(None)}


def _call(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    with wrappers.functions_off():
        if kwargs or len(args) != 1 or type(args[0]) is not GlobalTensor:
            values = (*args, *kwargs.values()) if kwargs else args
            if not _HARMLESS.issuperset(map(type, values)):
                mixing.check(func, values)
        return func(*args, **kwargs) if kwargs else func(*args)


# A compiler cannot trace our exchanges, so it must leave these calls as they are.
_call_uncompiled = torch.compiler.disable(_call)


def wrap(piece: torch.Tensor, layout: Layout, memory: Memory | None = None) -> GlobalTensor:
    """A global tensor from this rank's piece, outside autograd."""
    result: GlobalTensor = dtensor.new_dtensor(GlobalTensor, piece, layout.spec, requires_grad=False)
    result._layout, result._memory = layout, memory
    return result


def rebind(x: GlobalTensor, piece: torch.Tensor, layout: Layout, memory: Memory | None = None) -> None:
    """Give a tensor another piece and layout in place, for which DTensor has no public call."""
    x._local_tensor, x._spec, x._layout, x._memory = piece, layout.spec, layout, memory


def piece_of(x: GlobalTensor) -> torch.Tensor:
    """This rank's up-to-date piece. Unlike DTensor's `to_local`, this also works below autograd."""
    if x._memory is not None and x._memory.source is not None:
        x._memory.before_read()
    return x._local_tensor


def memory_of(x: GlobalTensor) -> Memory:
    """What `x` shares with its views."""
    if x._memory is None:
        x._memory = Memory()
    return x._memory


def mark_written(x: torch.Tensor) -> None:
    """Carry a write to the piece of `x` to its base and views. A plain tensor needs nothing."""
    if type(x) is GlobalTensor and x._memory is not None:
        x._memory.after_write()


def require_member(layout: Layout, what: str) -> None:
    """Raise on a rank that holds nothing of a tensor whose values it needs."""
    if not layout.is_member:
        rank, where = layout.mesh.job.rank, layout.mesh.placement
        raise PlacementError(
            f"{what} needs the tensor's values, but rank {rank} is not in {where}",
            hint="first move it to all ranks, with "
            f'`om.to_global(x, om.placement("{where.type}"), om.sbp.broadcast)`',
        )


def convert(x: GlobalTensor, sbp: tuple[Sbp, ...], mesh: Mesh | None = None) -> GlobalTensor:
    """`x` with this sbp and mesh; `x` itself if it has them. The ranks do not compare their arguments."""
    source = x._layout
    if sbp == source.sbp and mesh in (None, source.mesh):
        return x
    return copy_as(x, source, source.contiguous(sbp, mesh))


def copy_as(x: torch.Tensor, source: Layout, target: Layout) -> GlobalTensor:
    """A new tensor under `target`. `x` is a global tensor under `source`, or this rank's piece of one."""
    if torch.is_grad_enabled() and x.requires_grad:
        return _CopyAs.apply(x, source, target)  # type: ignore[no-any-return, no-untyped-call]
    piece = piece_of(x) if isinstance(x, GlobalTensor) else x
    return wrap(network.convert(piece, source, target, "to_global"), target)


def _to_local(x: GlobalTensor, grad_layout: Layout) -> torch.Tensor:
    if torch.is_grad_enabled() and x.requires_grad:
        return _ToLocal.apply(x, grad_layout)  # type: ignore[no-any-return, no-untyped-call]
    return piece_of(x)


def _as_global(grad: torch.Tensor, mesh: Mesh) -> GlobalTensor:
    """A plain gradient was made by one of torch's formulas, alike on all ranks, and so is broadcast."""
    if isinstance(grad, GlobalTensor):
        return grad
    grad = grad.detach().contiguous()
    layout = whole_layout(mesh, grad)
    return wrap(grad if layout.is_member else layout.empty_piece(), layout)


class _CopyAs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, source: Layout, target: Layout) -> GlobalTensor:
        ctx.source, ctx.target, ctx.was_global = source, target, isinstance(x, GlobalTensor)
        return copy_as(x, source, target)  # autograd is off here

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        grad, source, sbp = _as_global(grad, ctx.target.mesh), ctx.source, summed(ctx.source.sbp)
        if ctx.was_global:
            return convert(grad, sbp, source.mesh), None, None
        back = layout_of(source.mesh, sbp, source.shape, source.dtype, boxes=source.custom_boxes)
        return _to_local(copy_as(grad, grad._layout, back), back), None, None


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: GlobalTensor, grad_layout: Layout) -> torch.Tensor:
        ctx.layout = grad_layout
        return piece_of(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        # A copy, since autograd may pass one gradient to several leaves, and cannot see wrappers share it.
        return copy_as(grad, ctx.layout, ctx.layout), None
