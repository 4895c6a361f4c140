"""Keyed draws in the graphs of `torch.compile`, which would else make numbers of its own.

Each becomes two operators that the compiler cannot see into. One takes the next key, and is never recomputed.
The other draws for a key, as uncompiled code would, so backward may repeat it.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from onemesh._torch import compiler, graphs, operators
from onemesh.tensor.context import context
from onemesh.tensor.random import samplers, stream
from onemesh.tensor.sharded import HOLE, map_tensors, replacing, tensors_in

Tensor = torch.Tensor

_MAY_DRAW = re.compile(
    "dropout|attention_forward|product_attention|^_?rand|bernoulli|normal_?$|uniform|gumbel|exponential|cauchy|"
    "geometric|nomial|poisson$|rrelu|standard_gamma|dirichlet|fractional"
)
# A graph names its draws by their places here: what makes each, and its `stream.running.shards`.
_traced: list[tuple[Callable[[Sequence[Tensor], Sequence[int]], Tensor], Any]] = []


def next_key() -> Any:
    """`stream.next_key`; while a graph is traced, a tensor that will hold it."""
    if not compiler.is_tracing() or stream.running.key is not None:
        return stream.next_key()
    return _operators()[0]()


def draws(node: fx.Node, name: str) -> bool:
    """Whether a node may draw. A wrong yes costs the graph its place in the compiler's cache."""

    def argument(place: int, name: str, default: Any) -> Any:
        return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)

    if name == "scaled_dot_product_attention":
        return bool(argument(4, "dropout_p", 0))
    if "dropout" in name:
        return bool(argument(1, "p", 1)) and argument(2, "training", True) is not False
    return bool(_MAY_DRAW.search(name))


class _FusedDropoutError(Exception):
    """An attention kernel would draw inside, where no key reaches it."""


def keyed(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """In place of a node that `draws`."""
    if not compiler.is_tracing():
        return function(*args, **kwargs)
    try:
        with graphs.Tracing(_trace):
            return function(*args, **kwargs)
    except _FusedDropoutError:
        message = "compiled attention with dropout takes the math kernel, so that it is the same on any ranks"
        context.warn("attention", message)
        with sdpa_kernel(SDPBackend.MATH):
            return keyed(function, args, kwargs)


def _trace(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, given = operators.full_name(op), (*args, *kwargs.values())
    if torch.Tag.nondeterministic_seeded not in op.tags or any(isinstance(x, torch.Generator) for x in given):
        return op(*args, **kwargs)
    options = {name: value for name, value in kwargs.items() if name != "generator"}
    if "attention" in name:
        if operators.arguments(op, args, kwargs).get("dropout_p"):
            raise _FusedDropoutError
    elif composite := samplers.COMPOSITES.get(name) or samplers.FACTORIES.get(name):
        with graphs.Tracing(_trace):
            if (result := composite(*args, **options)) is not NotImplemented:
                return result
    elif name in samplers.FILLS or name == "bernoulli_.Tensor":
        x, rest = args[0], _outline(args[1:])
        empty = functools.partial(torch.empty, dtype=x.dtype, device=x.device)
        return x.copy_(
            _draw(lambda ts, size: op(empty(size), *replacing(ts, rest), **options), args[1:], x.shape)
        )
    elif name == "randperm":
        return _draw(lambda _, size: op(*size, **options), (), args)
    elif name in samplers.SAMPLERS:
        rest = _outline(args)
        return _draw(lambda tensors, _: op(*replacing(tensors, rest), **options), args, ())
    return op(*args, **kwargs)


def _outline(args: Any) -> Any:
    """Some arguments, with nothing of the tracer's in them."""
    kinds: dict[type, Any] = {torch.SymFloat: float, torch.SymInt: int}
    return map_tensors(lambda _: HOLE, [kinds[type(x)](x) if type(x) in kinds else x for x in args])


def _draw(
    make: Callable[[Sequence[Tensor], Sequence[int]], Tensor], args: Any, size: Sequence[int]
) -> Tensor:
    _traced.append((make, stream.shards_of_rules()))
    return _operators()[1](next_key(), len(_traced) - 1, list(tensors_in(args)), list(size))  # type: ignore[no-any-return]


@functools.cache
def _operators() -> tuple[Any, Any]:
    define = functools.partial(torch.library.custom_op, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])

    @define("onemesh::next_key")
    def take() -> Tensor:
        name = stream.next_key() if stream.is_keyed() else int(torch.randint(1 << 62, (), device="cpu"))
        return torch.tensor(name, device="cpu")

    @define("onemesh::draw")
    def draw(key: Tensor, number: int, tensors: Sequence[Tensor], size: Sequence[int]) -> Tensor:
        make, shards = _traced[number]
        with stream.reserved(int(key)), stream.within(shards):
            return make(tensors, size).contiguous()

    take.register_fake(lambda: torch.empty((), dtype=torch.int64, device="cpu"))
    draw.register_fake(lambda key, number, tensors, size: _traced[number][0](tensors, size).contiguous())
    graphs.in_order(take)
    return take, draw
