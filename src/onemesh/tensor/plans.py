"""What a rule returns: the placement that each argument needs, and those of the results.

This is DTensor's sharding propagation in small. It sees shapes and placements, and never values.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onemesh.tensor.axis import Axis
from onemesh.tensor.owners import Kind, Owners, Placement

Labels = Sequence[Hashable]

_WORTH_DEALING = 1 << 15  # elements; fewer are gathered, which takes one call and not two


@dataclass(eq=False, slots=True)
class Operand:
    """What a rule sees of a tensor. `placement` is None if it is replicated along `axis`."""

    number: int
    shape: tuple[int, ...]
    axis: Axis
    placement: Placement | None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def dim(self) -> int:
        """The sharded dim."""
        return self.sharded.dim

    @property
    def owners(self) -> Owners:
        return self.sharded.owners

    @property
    def sharded(self) -> Placement:
        if self.placement is None:
            raise ValueError("this rule is for another argument")
        return self.placement

    @property
    def has_lone_index(self) -> bool:
        """Whether this rank's shard has size 1 on a longer dim. torch then ignores that dim's stride."""
        return self.axis.held(self.owners).count == 1 < self.owners.size

    def wrap(self, dim: int, more: int = 0) -> int:
        """A dim that may be negative, as a positive one."""
        if isinstance(dim, bool):
            raise TypeError("a dim is an integer")
        return range(max(self.ndim + more, 1))[dim]

    def wrap_all(self, dims: Any) -> list[int]:
        """One dim or several; all of them for None or none."""
        if dims is None or (isinstance(dims, Sequence) and not dims):
            return list(range(self.ndim))
        return [self.wrap(dim) for dim in (dims if isinstance(dims, Sequence) else [dims])]

    def local_shape(self, shape: Sequence[int], placement: Placement) -> list[int]:
        count = self.axis.held(placement.owners).count
        return [count if dim == placement.dim else int(size) for dim, size in enumerate(shape)]


@dataclass(slots=True)
class Plan:
    """How to run one call on shards.

    Attributes:
        inputs: The placement that each operand needs. One that is not named is needed whole.
        outputs: That of each resulting tensor, or None if it is whole. The last one serves all further ones.
        func: What to call on the shards, if not the function itself.
        sums: Whether the results without a placement are terms, which the ranks add up.
        shortcut: What to try first on the tensors themselves. It may return NotImplemented.
        then: What to call with that sum and the first argument, for the result.
        restores: The placements to give the results afterwards, where their sizes allow.
        draws: If it draws random numbers: the dim of the draw that follows the sharded dim, if one does.
        needs_rows: Whether it cannot be trusted with an empty shard, and gets a made-up row instead.
    """

    inputs: Mapping[Operand, Placement | None]
    outputs: Sequence[Placement | None]
    func: Callable[..., Any] | None = None
    sums: bool = False
    shortcut: Callable[..., Any] | None = None
    then: Callable[..., Any] | None = None
    restores: Sequence[Placement | None] = ()
    draws: Sequence[int] | None = None
    needs_rows: bool = False
    axis: Any = None
    local: bool = False  # whether it calls no other rank
    direct: bool = False  # whether it only unwraps, calls and wraps
    layout: Any = None  # that of a direct plan's single result
    targets: list[Placement | None] = field(default_factory=list)


def same(x: Operand, func: Callable[..., Any] | None = None, to: Placement | None = None) -> Plan:
    """The plan that runs on the shard of `x` as it is. The result is placed as `x`, or as `to`."""
    return Plan({x: x.sharded}, [to or x.sharded], func)


def fixed(*names: Hashable) -> list[Hashable]:
    """Labels for dims that must not be sharded, such as the width in a layer norm. They begin with `!`."""
    return [f"!{name}" for name in names]


def _is_fixed(label: Hashable) -> bool:
    return isinstance(label, str) and label.startswith("!")


def match(
    operands: Mapping[Any, Labels],
    *results: Labels,
    sums: bool = False,
    writes: Operand | None = None,
    scaled: Hashable = None,
    deals: Sequence[Hashable] = (),
    **options: Any,
) -> Plan | None:
    """The plan for a function whose dims are named as in `einsum`: `match({a: "ik", b: "kj"}, "ij")`.

    Args:
        operands: The labels of each one's last dims. Sizes of 1 broadcast. What is no tensor is passed over.
        results: Those of each result.
        sums: Whether the function sums over the labels that a result lacks.
        writes: The operand that is changed in place, and so cannot move.
        scaled: A label whose dims may be multiples of each other, as query heads are of key heads.
        deals: The labels to shard, in this order, when the sharded dim must be seen whole.
    """
    labels = {
        x: list(names)[len(names) - x.ndim :] for x, names in operands.items() if isinstance(x, Operand)
    }
    sizes: dict[Hashable, set[int]] = {}
    for x, names in labels.items():
        if len(names) != x.ndim:
            return None
        for name, size in zip(names, x.shape, strict=True):
            sizes.setdefault(name, set()).add(size)
    twice = {name for names in labels.values() for name in names if names.count(name) > 1}
    free = {
        name: sorted(found - {1}) or [1]
        for name, found in sizes.items()
        if not (_is_fixed(name) or name in twice)
    }
    if any(
        found[1:] and (name != scaled or any(n % found[0] for n in found)) for name, found in free.items()
    ):
        return None
    kept = {name for name in free if all(name in names for names in results)}
    usable = set(free) if sums else kept

    def owners_of(x: Operand) -> Owners | None:
        """The map of the label along which `x` is sharded, if it can lead."""
        name, size = labels[x][x.dim], x.shape[x.dim]
        if name not in usable or size not in free[name]:
            return None
        return x.owners.factor(1, size // free[name][0]) if size else x.owners

    sharded = [x for x in ([writes] if writes else labels) if x.placement is not None]
    leads = [(labels[x][x.dim], owners, x) for x in sharded if (owners := owners_of(x)) is not None]
    restores: list[Placement | None] = []
    if leads:
        label, owners, _ = max(
            leads, key=lambda lead: (lead[0] in kept, lead[1].kind is not Kind.SLICED, lead[2].numel)
        )
    elif writes or not sharded or sharded[0].axis.base is not sharded[0].axis:
        return None
    elif sharded[0].axis.below_autograd:  # a result may stay where it is computed
        x = max(sharded, key=lambda x: x.numel)
        label = next((name for name in labels[x] if name in usable and free[name][0] >= x.axis.size), None)
        if label is None:
            return None
        owners = x.axis.even(free[label][0])
    else:
        x = max(sharded, key=lambda x: x.numel)
        old = labels[x][x.dim]
        restores = [
            Placement(list(names).index(old), x.owners) if old in names else None for names in results
        ]
        others = deals or (
            sorted(labels[x], key=lambda name: -max(sizes[name])) if x.numel >= _WORTH_DEALING else ()
        )
        label = next((name for name in others if name in kept and free[name][0] >= x.axis.size), None)
        if label is None or not (restores[0] if deals else all(restores)):
            return Plan({}, [None], restores=restores) if all(restores) else None
        owners = x.axis.even(free[label][0])

    def placed(x: Operand) -> Placement | None:
        size = x.shape[labels[x].index(label)] if label in labels[x] else None
        if size not in free[label]:
            return None
        return Placement(labels[x].index(label), owners.merged(1, size // owners.size if size else 1))

    widest = owners.merged(1, free[label][-1] // owners.size if owners.size else 1)
    outputs = [Placement(list(names).index(label), widest) if label in names else None for names in results]
    return Plan({x: placed(x) for x in labels}, outputs, sums=label not in kept, restores=restores, **options)


def along(x: Operand, dims: Any, *others: Any, keepdim: bool = True, **options: Any) -> Plan | None:
    """The plan for a function such as `cumsum` that needs `dims` whole, in `x` and in `others`."""
    chosen = x.wrap_all(dims)
    labels = [f"!{dim}" if dim in chosen else dim for dim in range(x.ndim)]
    result = [f"!new {label}" if _is_fixed(label) and options.get("shrinks") else label for label in labels]
    options.pop("shrinks", None)
    result = result if keepdim else [label for label in labels if not _is_fixed(label)]
    return match(
        dict.fromkeys((x, *(one for one in others if isinstance(one, Operand))), labels), result, **options
    )


def elementwise(operands: Sequence[Operand], writes: bool = False, **options: Any) -> Plan | None:
    """The plan for a function whose operands broadcast."""
    labels = range(max(x.ndim for x in operands))
    if not writes and (plan := _mask_by_queries(operands)):
        return plan
    return match(dict.fromkeys(operands, labels), labels, writes=operands[0] if writes else None, **options)


def _mask_by_queries(operands: Sequence[Operand]) -> Plan | None:
    """[queries, 1] with [1, keys] sharded -> [queries, keys] sharded by queries, as attention needs it."""
    sharded = [x for x in operands if x.placement]
    lead = sharded[0]
    size, by_keys = lead.owners.size, all(x.dim == x.ndim - 1 and x.shape[-2:-1] == (1,) for x in sharded)
    tall = [x for x in operands if x.shape[-2:-1] == (size,)]
    if not (
        by_keys and tall and size > 1 and (lead.axis.base is lead.axis or lead.owners.kind is Kind.JOINED)
    ):
        return None
    inputs = {x: Placement(x.ndim - 2, lead.owners) for x in tall}
    return Plan(inputs, [Placement(max(x.ndim for x in operands) - 2, lead.owners)])
