"""What an operator would return, from its meta kernel, and its FLOPs, from torch's `flop_counter`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import flop_counter

from onemesh._torch import operators
from onemesh.tools.fit.fake_tensors import TensorMeta
from onemesh.tools.virtual_gpu.labels import tensors_in

aten = torch.ops.aten

# They return views, though their schemas do not say so.
_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift", "wait_tensor", "set_"})
_META = torch.device("meta")


class Traits(NamedTuple):
    """What an operator's schema and tags say.

    Attributes:
        name: Without the namespace and the overload.
        reads: False if it only makes a view, or asks for a size.
        composite: It has no kernel, and calls other operators.
        written: The position and name of each argument that it writes.
        in_place: It returns what it writes, or nothing, and changes no shape.
        returns: It has a result.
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
    returns: bool
    like: bool
    dynamic: bool
    scalar: bool


@functools.cache
def traits_of(operator: Any) -> Traits:
    schema, tags = operators.schema(operator), operator.tags
    name = schema.name.partition("::")[2]
    arguments = enumerate(schema.arguments)
    written = {at: arg for at, arg in arguments if arg.alias_info and arg.alias_info.is_write}
    scalar = torch.Tag.data_dependent_output in tags
    makes = any("Tensor" in str(result.type) for result in schema.returns)
    viewing = operator.is_view or name in _VIEWS or torch.Tag.inplace_view in tags
    returns_self = not schema.returns or (len(schema.returns) == 1 and name.endswith("_"))
    keys = ("CompositeImplicitAutograd", "CPU", "CompositeExplicitAutograd")
    composite = operators.is_registered(operator) and [
        key for key in keys if operator.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, key))
    ] == ["CompositeImplicitAutograd"]
    return Traits(
        name,
        operator.namespace,
        reads=bool(makes or written or scalar) and not viewing,
        composite=composite,
        written=tuple((at, arg.name) for at, arg in written.items()),
        in_place=bool(written) and returns_self and not any(arg.is_out for arg in written.values()),
        returns=bool(schema.returns),
        like=name.endswith("_like") or name.startswith("new_"),
        dynamic=torch.Tag.dynamic_output_shape in tags,
        scalar=scalar,
    )


class Plan(NamedTuple):
    """An operator's result on the meta device, the tensors in that result, and its FLOPs."""

    result: Any
    tensors: list[TensorMeta]
    flops: int


def _grouped_mm(first: Any, second: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """torch's meta kernel takes only bfloat16, though CUDA's has a path for other dtypes."""
    groups = [] if first.dim() != second.dim() else [len(offs if first.dim() == 2 else first)]
    return first.new_empty(*groups, first.shape[-2], second.shape[-1], dtype=out_dtype)


def _grouped_mm_flops(first: Any, second: Any, *args: Any, out_val: Any, **kwargs: Any) -> int:
    if first.dim() == second.dim() == 2:  # the groups divide the summed dim
        return int(2 * first.numel() * second.shape[-1])
    return int(2 * out_val.numel() * first.shape[-1])


_FLOPS: dict[Any, Callable[..., Any]] = {aten._grouped_mm: _grouped_mm_flops, **flop_counter.flop_registry}
_OWN_META_KERNELS: dict[Any, Callable[..., Any]] = {
    aten.batch_norm_update_stats.default: lambda x, *_: tuple(
        x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32)) for _ in range(2)
    ),
    aten._grouped_mm.default: _grouped_mm,
    aten._ctc_loss_backward.Tensor: lambda gradient, scores, *_: torch.empty_like(scores),
}
_plans: dict[Any, Plan] = {}


def plan_of(operator: Any, args: Any, kwargs: Any) -> Plan:
    """The plan of a call. All layers of a model make the same calls, so each is worked out once."""
    key = (operator, _key(args), tuple(kwargs), _key(list(kwargs.values())), torch.get_default_dtype())
    if (plan := _plans.get(key)) is None:
        named = {name: _on_meta(value) for name, value in kwargs.items()}
        plan = _plans[key] = _run_on_meta(operator, _on_meta(args), named)
    return plan


def _run_on_meta(operator: Any, args: Any, kwargs: Any) -> Plan:
    arguments = operators.schema(operator).arguments
    if any(arg.name == "device" and arg.kwarg_only for arg in arguments):
        kwargs["device"] = _META
        kwargs.pop("pin_memory", None)
    result = _OWN_META_KERNELS.get(operator, operator)(*args, **kwargs)
    tensors = tensors_in([result])
    if any(tensor.layout != torch.strided for tensor in tensors):
        raise NotImplementedError("its result is sparse")
    count = _FLOPS.get(operator.overloadpacket)
    flops: float = int(count(*args, **kwargs, out_val=result)) if count else 0
    given = operators.arguments(operator, args, kwargs)
    if given.get("is_causal"):  # torch's counter takes no notice of it
        queries, keys = given["query"].shape[-2], given["key"].shape[-2]
        flops *= queries / keys / 2 if queries <= keys else 1 - keys / queries / 2
    return Plan(result, list(map(TensorMeta.of, tensors)), int(flops))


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
