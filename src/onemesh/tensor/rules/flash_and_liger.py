"""The custom Functions of flash-attn and Liger, by the names of their classes and of their arguments.

A kernel gets its shards as plain tensors. One without a rule here gets gathered ones.
"""

from typing import Any

import numpy as np
import torch

from onemesh.tensor import collectives, lazy_tensors, redistribute
from onemesh.tensor.owners import Placement
from onemesh.tensor.plans import Operand, Plan, along, match
from onemesh.tensor.rules.table import Answer, Function, rule
from onemesh.tensor.sharded import from_local, is_sharded

Tensor = torch.Tensor


def _named(func: Any, args: Any) -> dict[str, Any]:
    return dict(func.parameters) | dict(zip(func.parameters, args, strict=False))


def _with(func: Any, args: Any, **changes: Any) -> list[Any]:
    return [changes.get(name, arg) for name, arg in zip(func.parameters, args, strict=False)]


@rule(
    "LigerRMSNormFunction LigerLayerNormFunction LigerFusedAddRMSNormFunction LigerFusedGateUpSiLUMulFunction"
)
def norm(func: Function, x: Operand, /, *args: Any) -> Plan | None:
    alike = [one for one in args if isinstance(one, Operand) and one.shape == x.shape]
    return along(x, [-1], *alike, needs_rows=True) if x.ndim > 1 else None


@rule("LigerSiLUMulFunction LigerGELUMulFunction")
def gated(func: Function, a: Operand, b: Operand, /, *args: Any) -> Plan | None:
    labels = range(a.ndim)
    return match({a: labels, b: labels}, labels, needs_rows=True)


@rule("LigerRopeFunction")
def rope(func: Function, q: Operand, k: Operand, cos: Operand, sin: Operand, /, *args: Any) -> Plan | None:
    labels, table = ["row", "head", "token", "!width"], ["row", "token", "!angle"]
    plan = match({q: labels, k: labels, cos: table, sin: table}, labels, scaled="head", needs_rows=True)
    if plan is None or any(isinstance(arg, Operand) for arg in args) or cos.ndim > 3:
        return None
    plan.outputs = [plan.inputs.get(q), plan.inputs.get(k)]
    return plan if plan.outputs == [q.placement, k.placement] else None  # it writes into them


@rule("ApplyRotaryEmb")
def rotary(func: Function, x: Operand, cos: Operand, sin: Operand, /, *args: Any) -> Plan | None:
    labels = ["row", "!token", "head", "!width"]
    plain = x.ndim == 4 and not any(isinstance(arg, Operand) for arg in args)
    return match({x: labels}, labels, writes=x, needs_rows=True) if plain else None


@rule("FlashAttnFunc FlashAttnKVPackedFunc FlashAttnQKVPackedFunc")
@rule("FlashAttnVarlenFunc FlashAttnVarlenKVPackedFunc FlashAttnVarlenQKVPackedFunc")
def flash_attention(func: Function, /, *args: Any) -> Answer:
    """Its dropout draws from the GPU's generator, which gives one device's masks only for the whole."""
    given, packed = _named(func, args), "Varlen" in func.__name__
    tensors = {given[name]: name for name in ("q", "k", "v", "kv", "qkv") if name in given}
    ends = [arg for name, arg in given.items() if name.startswith("cu_seqlens")]
    others = [arg for arg in args if isinstance(arg, Operand) and arg not in tensors and arg not in ends]
    if others or given.get("dropout_p") or given.get("return_softmax") or given.get("return_attn_probs"):
        return None
    if packed and all(x.placement and not x.dim for x in tensors):
        return _by_sequence
    front = ["!token"] if packed else ["row", "!token"]
    labels = {x: [*front, *["!pack"] * (len(name) > 1), "head", "!width"] for x, name in tensors.items()}
    labels = {x: [f"{one} {x.number}" if "!" in one else one for one in names] for x, names in labels.items()}
    first = next(iter(labels.values()))
    result = [*first[: len(front)], *first[-2:]]
    return match(labels, result, scaled="head", deals=["head", "row"], needs_rows=True)


def _by_sequence(func: Any, /, *args: Any) -> Any:
    """Sequences end to end, of which each rank holds some whole ones."""
    given = _named(func, args)
    names = [name for name in ("q", "k", "v", "kv", "qkv") if name in given]
    axis, changes, spans = given[names[0]]._layout.axis, dict[str, Tensor](), set()
    for name in names:
        held = given[name]._layout.held
        key = "cu_seqlens" + {"q": "_q", "qkv": ""}.get(name, "_k")
        ends, limits = _on_host(given[key]), np.cumsum([0, *held.counts])
        if ends is None or not (held.in_order and held.everyone and np.isin(limits, ends).all()):
            return NotImplemented
        places = np.searchsorted(ends, limits)
        spans.add(places.tobytes())
        mine = ends[places[axis.rank] : places[axis.rank + 1] + 1] - limits[axis.rank]
        changes[name] = given[name]._local
        changes[key] = collectives.index(mine.astype(np.int32), changes[name])
    if len(spans) > 1:
        return NotImplemented
    return from_local(func(*_with(func, args, **changes)), axis, given[names[0]]._layout.placement)


def _on_host(ends: Any) -> Any:
    """All layers get the same tensor, and only the first waits for it."""
    values, version = getattr(ends, "_on_host", (None, ...))
    if version is None or version != lazy_tensors.version_of(ends):
        values = lazy_tensors.values_of(redistribute.whole(ends))
        ends._on_host = values, lazy_tensors.version_of(ends)
    return collectives.recomputed_to_here(values)


@rule("LigerCrossEntropyFunction LigerFusedLinearCrossEntropyFunction")
def cross_entropy(func: Function, x: Operand, /, *args: Any) -> Answer:
    given = _named(func, (x, *args))
    classes = given.get("ce_weight" if "Linear" in func.__name__ else "weight")
    return _over_all_tokens if x.placement and (x.ndim, x.dim) == (2, 0) and classes is None else None


def _over_all_tokens(func: Any, x: Any, /, *args: Any) -> Any:
    """It gives a loss, and may add a z-loss, an accuracy and the predicted tokens."""
    given, layout = _named(func, (x, *args)), x._layout
    if not layout.held.everyone:
        return NotImplemented
    target = redistribute.local_as(given["target"], layout.axis, layout.placement)
    local = [
        redistribute.local_as(arg, layout.axis, None)
        if is_sharded(arg) and arg is not given["target"]
        else arg
        for arg in args
    ]
    found = func(*_with(func, (x._local, *local), target=target))
    count = (target != given["ignore_index"]).sum()

    def of_all(number: int, mine: Any) -> Any:
        if mine is None or mine.ndim:
            return mine if mine is None else from_local(mine, layout.axis, Placement(0, layout.owners))
        wide = mine.to(torch.promote_types(mine.dtype, torch.float32))
        if number < 2 and given["reduction"] == "sum":
            return redistribute.total(wide, layout.axis).to(mine.dtype)
        terms = torch.stack([wide.where(count > 0, 0) * count, count.to(wide.dtype)])
        total, tokens = redistribute.total(terms, layout.axis).unbind()
        return (total / tokens.detach().clamp(min=1)).to(mine.dtype)

    return tuple(map(of_all, range(len(found)), found)) if isinstance(found, tuple) else of_all(0, found)
