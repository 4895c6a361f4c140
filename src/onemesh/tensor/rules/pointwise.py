"""Functions that compute each element from the elements at its place, and those that only convert."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from onemesh._torch import operators
from onemesh.tensor import aliases, lazy_tensors, leaves, microbatch
from onemesh.tensor.owners import Kind
from onemesh.tensor.plans import Operand, Plan, elementwise, same
from onemesh.tensor.rules.table import Answer, Function, composite, plain_name, python_rule, rule, writes
from onemesh.tensor.sharded import is_sharded

# torch tags most of them. These have no tag, since they are aliases or are made of others.
_UNTAGGED = frozenset(
    """absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh clip complex conj copy divide fill fix
    floor_divide greater greater_equal hardswish heaviside imag isclose isreal leaky_relu less less_equal
    log_sigmoid masked_fill multiply negative not_equal polar real resolve_conj resolve_neg subtract zero
    zeta _dirichlet_grad""".split()  # noqa: SIM905
)
_NOT_SPECIAL = ("special_logsumexp", "special_softmax", "special_log_softmax")


@functools.cache
def is_pointwise(name: str) -> bool:
    bare = plain_name(name).removesuffix("_")
    if bare in _UNTAGGED or (bare.startswith("special_") and bare not in _NOT_SPECIAL):
        return True
    tags = operators.tags(bare)
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def operands_in(args: Any, kwargs: dict[str, Any]) -> list[Operand]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Operand)]


def each(func: Function, /, *args: Any, **kwargs: Any) -> Plan | None:
    """The rule of all elementwise functions: the operands broadcast, and are sharded alike."""
    operands, name = operands_in(args, kwargs), plain_name(func.__name__).removesuffix("_")
    plan = elementwise(operands, writes(func) or bool(kwargs.get("inplace")))
    numbers = any(
        isinstance(one, int | float) and not isinstance(one, bool) for one in (*args, *kwargs.values())
    )
    if plan and plan.outputs[0] and numbers and operands[0].axis.base is not operands[0].axis:
        plan.func = microbatch.observing(func, name, plan.outputs[0].owners.kind is Kind.ITEM)
    return plan


for _activation in F.relu, F.silu:
    python_rule(_activation)(each)


@rule(
    """to type type_as cpu cuda float double half bfloat16 int long short char byte bool cfloat cdouble
    clone detach detach_ pin_memory share_memory_ positive"""
)
def convert(func: Function, /, *args: Any, **kwargs: Any) -> Plan:
    """Any other tensor among the arguments gives only its dtype and device."""
    operands = operands_in(args, kwargs)
    return Plan({x: x.placement for x in operands}, [operands[0].placement])


@rule("contiguous")
def contiguous(func: Function, x: Operand, /, **options: Any) -> Plan:
    """A shard of size 1 may look dense where the whole is not, and must then be copied like the whole."""
    if options or not x.has_lone_index:
        return same(x)
    dense = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    return same(x, lambda shard: shard.contiguous() if aliases.adjoins(shard, x.dim) else dense(shard))


@rule("zeros_like ones_like full_like empty_like")
def like(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Answer:
    """`zeros_like(x)` and its kin are sharded as `x` is."""
    if kwargs.get("layout") not in (None, torch.strided) or operands_in(args, kwargs):
        return None
    if kwargs.get("requires_grad"):
        return as_leaf
    if input.owners.kind is Kind.PICKED and func.__name__ != "full_like" and not kwargs:
        return _undecided
    return Plan({input: input.placement}, [input.placement])


def as_leaf(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A new tensor with `requires_grad=True`."""
    leaves.add(result := func(*args, **kwargs | {"requires_grad": False}).requires_grad_())
    return result


def _undecided(func: Function, /, input: Any) -> Any:
    """Picked items are often put back in the rows' order through such a tensor, in the rows' layout."""
    name = f"new_{func.__name__.removesuffix('_like')}"
    return lazy_tensors.beside(input, input.shape, lambda plain, shape: getattr(plain, name)(shape))


@composite("new_zeros new_ones new_empty new_full")
def new(func: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`x.new_zeros(size)` and its kin are lazy, and sharded if their first use suggests so."""
    sizes, rest = lazy_tensors.read_size(func.__name__, args, kwargs)
    if sizes is None or not is_sharded(x):
        return NotImplemented if not is_sharded(x) else func(lazy_tensors.plain_of(x), *args, **kwargs)
    return lazy_tensors.beside(x, sizes, lambda plain, shape: func(plain, shape, *rest, **kwargs), kwargs)


@composite("new new_tensor new_empty_strided")
def new_whole(func: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if func.__name__ == "new" and args and all(type(size) is int for size in args):
        return x.new_empty(args, **kwargs)
    return func(lazy_tensors.plain_of(x), *args, **kwargs) if is_sharded(x) else NotImplemented


@rule("bucketize isin")
def looked_up(func: Function, /, input: Operand, *args: Any, **kwargs: Any) -> Plan:
    """The second argument is a table, which each element of the first is looked up in."""
    return Plan({input: input.sharded}, [input.sharded])


@rule("prelu")
def prelu(func: Function, /, input: Operand, weight: Operand) -> Plan | None:
    return None if input.dim == 1 and weight.numel > 1 else Plan({input: input.sharded}, [input.sharded])


@composite("broadcast_tensors")
def broadcast(func: Function, /, tensors: Any) -> Any:
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x if x.shape == shape else x.expand(shape) for x in tensors)


@composite("result_type is_same_size")
def of_outlines(func: Function, /, *args: Any) -> Any:
    """These read only shapes and dtypes."""
    return func(*(torch.empty(x.shape, dtype=x.dtype, device="meta") if is_sharded(x) else x for x in args))


@composite("equal allclose")
def compare(func: Function, a: Any, b: Any, /, *args: Any, **kwargs: Any) -> Any:
    if func.__name__ == "equal":
        return a.shape == b.shape and bool((a == b).all())
    return bool(torch.isclose(a, b, *args, **kwargs).all())
