"""An aten operator's call as sharding strategies see it: with layouts in place of tensors."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from onemesh._torch import dtensor
from onemesh._torch.dtensor import Op
from onemesh.global_tensor.layouts import Layout


class Operand:
    """One tensor among a call's arguments. Two with the same layout are still different operands."""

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

    def __init__(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], layouts: list[Layout]) -> None:
        self.op, self.name, self.mesh = op, base_name(op), layouts[0].mesh
        self.operands = [Operand(layout) for layout in layouts]
        self.args, self.kwargs = substitute(args, kwargs, self.operands)
        self.named = by_name(op, self.args, self.kwargs)
        self.written = self.operands_of(*written_names(op))
        if self.name == "native_batch_norm" and self["training"]:  # its schema does not admit it
            self.written = self.operands_of("running_mean", "running_var")
        self.results: list[Any] = []

    def __getitem__(self, name: str) -> Any:
        return self.named[name]

    def operands_of(self, *names: str) -> list[Operand]:
        """The tensors in the arguments of these names, if the operator has them."""
        values = (each for name in names for each in as_list(self.named.get(name)))
        return [each for each in values if isinstance(each, Operand)]


@functools.cache
def base_name(op: Op) -> str:
    """`add` for `aten.add_.Tensor`. Operators outside aten keep their namespace."""
    name = dtensor.schema(op).name.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def written_names(op: Op) -> list[str]:
    """The arguments that the schema says `op` changes."""
    return [arg.name for arg in dtensor.schema(op).arguments if arg.alias_info and arg.alias_info.is_write]


@functools.cache
def _defaults(op: Op) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in dtensor.schema(op).arguments}


def by_name(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments by their names in the schema, in its order, defaults included."""
    defaults = _defaults(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def as_list(value: Any) -> Sequence[Any]:
    """`value` if it is a list or tuple, and `[value]` otherwise."""
    return value if isinstance(value, list | tuple) else [value]


def substitute(
    args: Sequence[Any], kwargs: dict[str, Any], values: Iterable[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with each tensor or `Operand` replaced by the next of `values`."""
    supply = iter(values)
    return _fill(args, supply), dict(zip(kwargs, _fill(kwargs.values(), supply), strict=True))


def _fill(args: Iterable[Any], supply: Iterator[Any]) -> list[Any]:
    filled = [*args]
    for index, arg in enumerate(filled):
        if type(arg) in (list, tuple):
            filled[index] = _fill(arg, supply)
        elif isinstance(arg, torch.Tensor | Operand):
            filled[index] = next(supply)
    return filled
