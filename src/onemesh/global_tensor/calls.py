"""An operator's call as sharding rules see it: layouts in place of tensors."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from onemesh._torch import dtensor
from onemesh._torch.dtensor import Op
from onemesh.global_tensor.layouts import Layout
from onemesh.global_tensor.sbp import Sbp


class Operand:
    """One tensor among a call's arguments."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.shape, self.ndim, self.dtype = layout, layout.shape, len(layout.shape), layout.dtype


class Call:
    """A call whose tensors are `Operand`s. `call["weight"]` is an argument, by its name in the schema.

    Attributes:
        name: The operator's name without overload, and without the `_` of an in-place one.
        operands: All its tensors, in order.
        written: Those that it changes.
        results: Meta tensors like its results, or None for one that it leaves out.
    """

    def __init__(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], layouts: Sequence[Layout]
    ) -> None:
        self.op, self.name, self.mesh = op, base_name(op), layouts[0].mesh
        self.operands = [Operand(layout) for layout in layouts]
        self.args, self.kwargs = substitute(args, kwargs, self.operands)
        self.named = by_name(op, self.args, self.kwargs)
        self.written = [
            operand
            for argument in dtensor.schema(op).arguments
            if argument.alias_info and argument.alias_info.is_write
            for operand in self.operands_of(argument.name)
        ]
        self.results: list[Any] = []

    def __getitem__(self, name: str) -> Any:
        return self.named[name]

    def operands_of(self, name: str) -> list[Operand]:
        """The tensors in one argument."""
        value = self.named[name]
        return [
            each
            for each in (value if isinstance(value, list | tuple) else [value])
            if isinstance(each, Operand)
        ]

    def with_values(self, make: Callable[[Operand], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `make(operand)` for each tensor."""
        return substitute(self.args, self.kwargs, map(make, self.operands), Operand)


class Option(NamedTuple):
    """One way to run a call along one dim of a placement. Tensors that it does not name are broadcast."""

    inputs: dict[Operand, Sbp]
    outputs: Sbp | tuple[Sbp, ...]


Rule = Callable[[Call], Iterable[Option]]


@functools.cache
def base_name(op: Op) -> str:
    """`add` for `aten.add_.Tensor`. Operators outside aten keep their namespace."""
    name = dtensor.schema(op).name.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def _defaults(op: Op) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in dtensor.schema(op).arguments}


def by_name(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments by their names in the schema, in its order, defaults included."""
    defaults = _defaults(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def substitute(
    args: Sequence[Any], kwargs: dict[str, Any], values: Iterable[Any], kind: type = torch.Tensor
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with each instance of `kind` replaced by the next of `values`."""
    supply = iter(values)
    filled = _fill(args, supply, kind)
    return filled, dict(zip(kwargs, _fill(kwargs.values(), supply, kind), strict=True)) if kwargs else {}


def _fill(args: Iterable[Any], supply: Iterator[Any], kind: type) -> list[Any]:
    return [
        next(supply)
        if isinstance(arg, kind)
        else _fill(arg, supply, kind)
        if type(arg) in (list, tuple)
        else arg
        for arg in args
    ]
