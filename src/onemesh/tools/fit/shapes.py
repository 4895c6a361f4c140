"""What an operator would return, and its FLOPs, from torch's meta kernels: those behind its fake tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import flop_counter
from torch.utils._pytree import tree_leaves, tree_map_only

from onemesh.tools.fit import hollow
from onemesh.tools.virtual_gpu.labels import tensors_in

# They return views, though their schemas do not say so.
_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift", "wait_tensor"})
_META = torch.device("meta")


@dataclass(frozen=True, slots=True)
class Outline:
    """A tensor that is yet to be made."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int

    def make(self) -> torch.Tensor:
        return hollow.make(self.shape, self.stride, self.dtype, self.nbytes)


class Plan(NamedTuple):
    """An operator's result with outlines in place of its tensors, those outlines, and its FLOPs."""

    result: Any
    outlines: list[Outline]
    flops: int


class Traits(NamedTuple):
    """What an operator's schema and tags say.

    Attributes:
        name: Without the namespace and the overload.
        reads: False if it only makes a view, or asks for a size.
        composite: It has no kernel, and calls other operators.
        written: The position and name of each argument that it writes.
        in_place: It returns what it writes, or nothing, and changes no shape.
        like: It takes only sizes and dtypes from its tensors.
        dynamic: The shape of its result may depend on values.
        scalar: It returns a Python number that depends on values.
    """

    name: str
    namespace: str
    reads: bool
    composite: bool
    written: tuple[tuple[int, str], ...]
    in_place: bool
    like: bool
    dynamic: bool
    scalar: bool


@functools.cache
def traits(operator: Any) -> Traits:
    """An operator's traits."""
    schema, tags = operator._schema, operator.tags
    name = schema.name.partition("::")[2]
    written = [
        (at, arg) for at, arg in enumerate(schema.arguments) if arg.alias_info and arg.alias_info.is_write
    ]
    scalar = torch.Tag.data_dependent_output in tags
    makes = any("Tensor" in str(result.type) for result in schema.returns)
    viewing = operator.is_view or name in _VIEWS or torch.Tag.inplace_view in tags or name == "set_"
    keys = ("CompositeImplicitAutograd", "CPU", "CompositeExplicitAutograd")
    kernels = [
        torch._C._dispatch_has_kernel(operator.name()) and operator.has_kernel_for_dispatch_key(key)
        for key in (getattr(torch._C.DispatchKey, key) for key in keys)
    ]
    return Traits(
        name,
        operator.namespace,
        reads=bool(makes or written or scalar) and not viewing,
        composite=kernels == [True, False, False],
        written=tuple((at, arg.name) for at, arg in written),
        in_place=bool(written)
        and not any(arg.is_out for _, arg in written)
        and (not schema.returns or (len(schema.returns) == 1 and name.endswith("_"))),
        like=name.endswith("_like") or name.startswith("new_"),
        dynamic=torch.Tag.dynamic_output_shape in tags,
        scalar=scalar,
    )


def written_by(of: Traits, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that a call writes."""
    return tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in of.written)


def outline(tensor: torch.Tensor) -> Outline:
    """The outline of a dense tensor."""
    shape, stride = tuple(tensor.shape), tensor.stride()
    return Outline(shape, stride, tensor.dtype, hollow.span(shape, stride, tensor.dtype))


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    return None if isinstance(value, torch._C.Generator) else (type(value), value)


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
    if isinstance(value, (list, tuple)):
        return [_on_meta(member) for member in value]
    if isinstance(value, torch._C.Generator):
        return None
    return _META if isinstance(value, torch.device) else value


def _grouped_flops(first: Any, second: Any, *args: Any, out_val: Any, **kwargs: Any) -> int:
    if first.dim() == second.dim() == 2:  # the groups divide the summed dim
        return int(2 * first.numel() * second.shape[-1])
    return int(2 * out_val.numel() * first.shape[-1])


def _unmasked(operator: Any, args: Any, kwargs: Any) -> float:
    """The share of its scores that attention computes. torch's counter takes no notice of `is_causal`."""
    given = dict(zip((arg.name for arg in operator._schema.arguments), args, strict=False)) | kwargs
    if not given.get("is_causal"):
        return 1
    queries, keys = given["query"].shape[-2], given["key"].shape[-2]
    return float(queries / keys / 2 if queries <= keys else 1 - keys / queries / 2)


def _grouped(first: Any, second: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """torch's meta kernel takes only bfloat16, though CUDA's has a path for other dtypes."""
    groups = [] if first.dim() != second.dim() else [len(offs if first.dim() == 2 else first)]
    return first.new_empty(*groups, first.shape[-2], second.shape[-1], dtype=out_dtype)


_FLOPS: dict[Any, Callable[..., Any]] = {torch.ops.aten._grouped_mm: _grouped_flops}
_FLOPS |= flop_counter.flop_registry
_WITHOUT_META: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.batch_norm_update_stats.default: lambda x, *_: tuple(
        x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32)) for _ in range(2)
    ),
    torch.ops.aten._grouped_mm.default: _grouped,
    torch.ops.aten._ctc_loss_backward.Tensor: lambda gradient, scores, *_: torch.empty_like(scores),
}
_plans: dict[Any, Plan] = {}


def plan(operator: Any, args: Any, kwargs: Any) -> Plan:
    """The plan of a call. All layers of a model make the same calls, so each is worked out once."""
    key = (operator, _key(args), tuple(kwargs), _key(list(kwargs.values())), torch.get_default_dtype())
    found = _plans.get(key)
    if found is None:
        args, kwargs = _on_meta(args), {name: _on_meta(value) for name, value in kwargs.items()}
        if any(arg.name == "device" and arg.kwarg_only for arg in operator._schema.arguments):
            kwargs["device"] = _META
            kwargs.pop("pin_memory", None)
        result = _WITHOUT_META.get(operator, operator)(*args, **kwargs)
        if any(t.layout != torch.strided for t in tensors_in([result])):
            raise NotImplementedError("its result is sparse")
        count = _FLOPS.get(operator.overloadpacket)
        flops = int(count(*args, **kwargs, out_val=result)) if count else 0
        flops = int(flops * _unmasked(operator, args, kwargs))
        result = tree_map_only(torch.Tensor, outline, result)
        outlines = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Outline)]
        found = _plans[key] = Plan(result, outlines, flops)
    return found
