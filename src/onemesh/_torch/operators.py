"""The dispatcher's operators: their schemas, overloads and composite kernels, none of which is public."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket

from onemesh._torch.patches import Patches, operator

Op = OpOverload


def schema(op: Op) -> torch.FunctionSchema:
    """An operator's argument names, defaults and aliasing."""
    return op._schema


def is_registered(op: Op) -> bool:
    """False for TorchScript's own operators, which the dispatcher does not know."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def overloads(name: str) -> list[Op]:
    """The aten operators of that name, without TorchScript's."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    names = packet.overloads() if type(packet) is OpOverloadPacket else []
    return [op for each in names if is_registered(op := getattr(packet, each))]


def qualified_name(func: object) -> str | None:
    """`aten::add` for that operator or any of its overloads; None for what is no operator."""
    packet = func.overloadpacket if isinstance(func, OpOverload) else func
    return str(packet).replace(".", "::", 1) if isinstance(packet, OpOverloadPacket) else None


def full_name(op: Any) -> str:
    """An operator's name with its overload, such as `random_.from`."""
    return str(op.name()).removeprefix("aten::")


class Operator(NamedTuple):
    """What a schema says.

    Attributes:
        name: Without its overload and its mark of working in place; of aten's, without the namespace.
        arguments: The default of each, in order.
        positional: How many of them are not keyword-only.
        written: The arguments whose values it changes.
        reshapes: Whether it changes a tensor's shape in place.
    """

    name: str
    arguments: dict[str, Any]
    positional: int
    written: tuple[str, ...]
    pointwise: bool
    view: bool
    reshapes: bool
    draws: bool
    composite: bool


@functools.cache
def describe(op: Any) -> Operator:
    signature, tags = schema(op), op.tags
    name, reshapes = signature.name.removeprefix("aten::"), torch.Tag.inplace_view in tags
    written = (each.name for each in signature.arguments if each.alias_info and each.alias_info.is_write)
    return Operator(
        name if name.endswith("__") else name.removesuffix("_"),
        {each.name: each.default_value for each in signature.arguments},
        sum(not each.kwarg_only for each in signature.arguments),
        () if reshapes else tuple(written),
        torch.Tag.pointwise in tags,
        op.is_view or reshapes,
        reshapes,
        torch.Tag.nondeterministic_seeded in tags,
        op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU),
    )


def arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a call gives, by name."""
    return dict(zip(describe(op).arguments, args, strict=False)) | kwargs


def tags(name: str) -> set[torch.Tag]:
    """Those of the overloads of an aten operator that give tensors."""
    giving = [op for op in overloads(name) if all(str(one.type) == "Tensor" for one in schema(op).returns)]
    return {tag for op in giving for tag in op.tags}


def place_of(name: str, argument: str) -> int:
    """Where an aten operator takes an argument."""
    packet = getattr(torch.ops.aten, name)
    op = getattr(packet, "default" if "default" in packet.overloads() else "Tensor")
    return list(describe(op).arguments).index(argument)


def decompose(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run a composite operator's C++ code. `op.decompose` would prefer a Python decomposition."""
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def change_argument(patches: Patches, name: str, argument: str, change: Callable[[Any, Any], Any]) -> None:
    """Make a composite operator take `change(value, first argument)` in place of the value of `argument`.
    The check turns dropout off in this way, since RNNs and attention call it from C++.
    """
    op = operator(name)
    place = list(describe(op).arguments).index(argument)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if place < len(args):  # the dispatcher leaves out what has its default
            args = (*args[:place], change(args[place], args[0]), *args[place + 1 :])
        return decompose(op, *args, **kwargs)

    for key in ("AutogradCPU", "AutogradCUDA"):
        patches.library_kernels("aten", key, {name: kernel})
