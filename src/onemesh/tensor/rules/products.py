"""Matrix products. A sharded dim that is summed over gives terms, which the ranks add up."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from onemesh.tensor import collectives, redistribute
from onemesh.tensor.owners import Kind, Placement
from onemesh.tensor.plans import Labels, Operand, Plan, fixed, match
from onemesh.tensor.rules.table import Answer, Function, composite, rule
from onemesh.tensor.sharded import from_local, is_sharded

Tensor = torch.Tensor


def balanced(plan: Plan | None, x: Operand) -> Plan | None:
    """Before a costly function, even out a slice that leaves ranks idle, such as `batch.chunk(4)[0]`."""
    if plan is None or x.placement is None or x.owners.kind is not Kind.SLICED or x.axis.base is not x.axis:
        return plan
    if x.axis.held(x.owners).everyone or x.owners.size < x.axis.size:
        return plan

    def even(one: Placement | None) -> Placement | None:
        return Placement(one.dim, x.axis.even(one.owners.size)) if one and one.owners is x.owners else one

    inputs = {operand: even(one) for operand, one in plan.inputs.items()}
    return dataclasses.replace(plan, inputs=inputs, outputs=list(map(even, plan.outputs)))


def _summed(operands: dict[Any, Labels], result: Labels) -> Plan | None:
    """Sizes of 1 do not broadcast along a dim that is summed over."""
    sizes: dict[Any, set[int]] = {}
    for x, labels in operands.items():
        for label, size in zip(labels[::-1], x.shape[::-1] if isinstance(x, Operand) else (), strict=False):
            sizes.setdefault(label, set()).add(size)
    if any(len(found) > 1 for label, found in sizes.items() if label not in result):
        return None
    return match(operands, result, sums=True)


@rule("linear")
def linear(func: Function, /, input: Operand, weight: Operand, bias: Operand | None = None) -> Answer:
    """[..., in] x [out, in] -> [..., out]. With `in` sharded, the bias is added after the all-reduce."""
    batch = list(range(input.ndim - 1))
    if weight.ndim != 2:
        return None
    plan = _summed({input: [*batch, "in"], weight: ["out", "in"], bias: [*batch, "out"]}, [*batch, "out"])
    return _then_bias if plan and plan.sums and bias else balanced(plan, input)


def _then_bias(func: Function, /, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    result: Tensor = func(input, weight)
    return result + bias.to(result.dtype)


def _labels(a: Operand, b: Operand) -> tuple[dict[Any, Labels], list[Any]]:
    batch = list(range(max(a.ndim, b.ndim, 2) - 2))
    rows, columns = ["i"] * (a.ndim > 1), ["j"] * (b.ndim > 1)
    return {a: [*batch, *rows, "k"], b: [*batch, "k", *columns]}, [*batch, *rows, *columns]


@rule("matmul __matmul__ linalg_matmul mm bmm mv dot")
def matmul(func: Function, a: Operand, b: Operand, /) -> Plan | None:
    """[..., i, k] x [..., k, j] -> [..., i, j]. A sharded `k` ends in an all-reduce."""
    if func.__name__ == "bmm" and a.shape[0] != b.shape[0]:
        return None
    return balanced(_summed(*_labels(a, b)), a) if a.ndim and b.ndim else None


@rule("addmm baddbmm addmv")
def addmm(func: Function, input: Operand, a: Operand, b: Operand, /, beta: Any = 1, alpha: Any = 1) -> Answer:
    operands, result = _labels(a, b)
    plan = _summed({**operands, input: result}, result)
    return _then_add if plan and plan.sums else balanced(plan, a)


def _then_add(
    func: Function, input: Tensor, a: Tensor, b: Tensor, /, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product.add(input.to(product.dtype), alpha=beta) if beta else product


@rule("outer")
def outer(func: Function, a: Operand, b: Operand, /) -> Plan | None:
    """[i] x [j] -> [i, j], sharded on whichever is."""
    return match({a: "i", b: "j"}, "ij")


@rule("einsum")
def einsum(func: Function, equation: str, /, *given: Any, path: Any = None) -> Plan | None:
    operands: Sequence[Operand] = given[0] if isinstance(given[0], list | tuple) else given
    terms, arrow, result = equation.replace(" ", "").partition("->")
    pairs = list(zip(operands, terms.split(","), strict=True))
    hidden = max((x.ndim - len(term) + 3 for x, term in pairs if "..." in term), default=0)

    def spelled(term: str, dims: int) -> list[Any]:
        front, dots, back = term.partition("...")
        return [*front, *(range(hidden - dims, hidden) if dots else ()), *back]

    if not arrow:
        result = "..." + "".join(
            sorted(letter for letter in set(terms) - set(",.") if terms.count(letter) == 1)
        )
    labels: dict[Any, Labels] = {x: spelled(term, x.ndim - len(term) + 3) for x, term in pairs}
    return _summed(labels, spelled(result, hidden))


@rule("tensordot")
def tensordot(func: Function, a: Operand, b: Operand, dims_a: Any, dims_b: Any, /) -> Plan | None:
    left = [f"a{dim}" for dim in range(a.ndim)]
    paired = {b.wrap(theirs): left[ours] for ours, theirs in zip(dims_a, dims_b, strict=True)}
    right = [paired.get(dim, f"b{dim}") for dim in range(b.ndim)]
    return _summed({a: left, b: right}, [name for name in left + right if name not in paired.values()])


@rule("bilinear")
def bilinear(func: Function, /, input1: Operand, input2: Operand, *args: Any, **kwargs: Any) -> Plan | None:
    batch = list(range(input1.ndim - 1))
    return match({input1: [*batch, "!a"], input2: [*batch, "!b"]}, batch)


@rule("cdist")
def cdist(func: Function, a: Operand, b: Operand, /, *args: Any) -> Plan | None:
    batch = list(range(max(a.ndim, b.ndim) - 2))
    mode = args[1] if args[1:] else None
    # By default torch picks its method by the sizes, and the two round differently.
    chosen = mode or (1 if max(a.shape[-2], b.shape[-2]) > 25 else 2)
    plan = match({a: [*batch, "i", "!k"], b: [*batch, "j", "!k"]}, [*batch, "i", "j"])
    return plan and dataclasses.replace(plan, func=lambda x, y, p=2.0, _=None: func(x, y, p, chosen))


@rule("linalg_inv linalg_cholesky linalg_det linalg_slogdet inverse det logdet linalg_matrix_exp matrix_exp")
def of_matrices(func: Function, x: Operand, /, *args: Any, **kwargs: Any) -> Plan | None:
    """[..., i, j], sharded on a batch dim only."""
    batch = list(range(x.ndim - 2))
    return match({x: [*batch, *fixed("i", "j")]}, batch)


@rule("linalg_solve_triangular")
def solve_triangular(
    func: Function, /, input: Operand, B: Operand, *, left: bool = True, **kwargs: Any
) -> Plan | None:
    """[..., n, n] and [..., n, k] -> [..., n, k], sharded on a batch dim or `k`. Not `left`, it is [k, n]."""
    batch = list(range(max(input.ndim, B.ndim) - 2))
    sides = [*batch, "!n", "k"] if left else [*batch, "k", "!n"]
    return match({input: [*batch, "!n", "!n"], B: sides}, sides)


@composite("_grouped_mm transformers::grouped_mm_fallback")
def grouped(func: Function, x: Any, weights: Tensor, /, offs: Tensor | None = None, **options: Any) -> Any:
    """Tokens, sorted by expert. `offs` are the ends of the experts' stretches among all ranks' tokens."""
    if not is_sharded(x) or offs is None or (x.ndim, x._layout.dim, weights.ndim) != (2, 0, 3):
        return NotImplemented
    axis, held, local = x._layout.axis, x._layout.held, x._local
    weights, offs = redistribute.local_as(weights, axis, None), redistribute.whole(offs)
    if held.count:
        ends = torch.searchsorted(collectives.index(held.indices, offs), offs.long()).to(offs.dtype)
        result = func(local, weights, offs=ends, **options)
    else:
        trains, dtype = x.requires_grad or weights.requires_grad, options.get("out_dtype") or x.dtype
        like = torch.empty(0, dtype=dtype, device="meta", requires_grad=trains)
        (result,) = redistribute.zeros_after([local, weights], [like], [[0, weights.shape[2]]])
    redistribute.note_idle(held, result)
    return from_local(result, axis, x._layout.placement)
