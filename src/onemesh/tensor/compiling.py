"""`torch.compile` on sharded tensors.

Dynamo traces the script with whole shapes, as for one device. Its graph then runs through the rules while the
back end traces, which gives one graph on the shards, with the collectives in it. That happens at the
first call with each set of layouts.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from onemesh._torch import compiler, graphs
from onemesh.errors import Error
from onemesh.tensor import collectives, factory_patches, leaves
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.random import in_graphs
from onemesh.tensor.redistribute import resolve
from onemesh.tensor.sharded import (
    HOLE,
    Replicated,
    Sharded,
    axes_of,
    is_sharded,
    map_tensors,
    rewrap,
    unwrap,
    wrap,
)

Tensor = torch.Tensor

_MOST_LAYOUTS, _MOST_COUNTS = 16, 8
_CURE = "Its result is the same. To compile it all the same, use `om.local_map(torch.compile(...))`."


def edit(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    backend: graphs.Backend,
    finish: Callable[[], graphs.Compiled],
) -> graphs.Compiled:
    """Compile one of dynamo's graphs: with keyed draws, and on the shards if it takes sharded tensors."""
    has_shards, draws = any(type(x) is Sharded for x in inputs), False
    for node, name in list(graphs.calls(graph)):
        keyed = in_graphs.draws(node, name)
        if has_shards and name in factory_patches.NAMES and node.op == "call_function":
            graphs.redirect(node, factory_patches.create)
        if keyed:
            graphs.redirect(node, in_graphs.keyed)
        draws |= keyed
    if has_shards:
        return _Graph(graph, backend)
    if draws:
        graphs.recompile(graph)
    with graphs.keeping_effects() if draws else contextlib.nullcontext():
        return finish()


class _Graph:
    """A graph of dynamo's that takes sharded tensors. All ranks compile it, or all run it as it is."""

    def __init__(self, graph: fx.GraphModule, backend: graphs.Backend) -> None:
        self._backend, self._floats = backend, graphs.floats(graph)
        graphs.recompile(graph)
        self._forward, self._results = graph.forward, len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
        self._versions: dict[Any, _Version | None] = {}

    def __call__(self, *given: Any) -> Any:
        args: list[Any] = list(given)
        for at in self._floats:
            args[at] = np.float64(args[at].item())
        key, plain, strides, known = (
            [context.part and (context.part.axis, context.part.strict)],
            [],
            [],
            leaves.known,
        )
        for x in args:
            if type(x) is Sharded:
                x, layouts = unwrap(_ready(x, args))
                key.append(layouts)
                strides.append(x.stride())
            elif not isinstance(x, Tensor):
                key.append((x, type(x)))
                continue
            elif x.requires_grad and id(x) not in known:
                leaves.note(x)
            plain.append(x)
        name = tuple(key)
        version = self._versions[name] if name in self._versions else self._first(name, args, plain)
        return self._forward(*args) if version is None else version(plain, tuple(strides))

    def _first(self, name: Any, args: list[Any], plain: list[Tensor]) -> "_Version | None":
        layouts = [layout for x in args if type(x) is Sharded for layout in unwrap(x)[1]]
        if not all(layout.axis is not None and layout.held.everyone for layout in layouts):
            return None
        if len(self._versions) >= _MOST_LAYOUTS:
            why = f"has had {_MOST_LAYOUTS} shapes of batches, and runs further ones uncompiled"
            context.warn("compile", f"a compiled function {why}. {_CURE} Or pad to fewer lengths.")
            return None
        version = _Version(
            self._forward, self._backend, args, self._results + _MOST_COUNTS * bool(context.part)
        )
        fault = version.compile(plain, tuple(unwrap(x)[0].stride() for x in args if type(x) is Sharded))
        for axis in version.axes:
            fault = collectives.all_reduce_object(axis, fault, max)
        if fault and not version.refused:
            context.warn("compile", f"a compiled function runs uncompiled, since {fault}. {_CURE}")
        self._versions[name] = None if fault else version
        return self._versions[name]


def _ready(x: Any, others: Sequence[Any]) -> Tensor:
    """An argument with memory. In a microbatch its size is noted, since the graph has it as a literal."""
    if x._layout.axis is None and x._layout.lazy is not None:
        x._layout.lazy.decide(x, "", False, True, others)
    y: Any = resolve(x)
    if context.part is not None and is_sharded(y, context.part.axis):
        context.part.note(y._layout.owners.size)
    watched = x._layout.axis is None and (x._layout.copy or x._layout.reduction)
    return x if watched else y  # type: ignore[no-any-return]


class _Version:
    """The compiled graph for one set of layouts."""

    def __init__(
        self, forward: graphs.Compiled, backend: graphs.Backend, args: Sequence[Any], results: int
    ) -> None:
        self._forward, self._backend, self._results = forward, backend, results
        self._inputs: list[Any] = [
            unwrap(resolve(x))[1] if isinstance(x, Tensor) else _Constant(x) for x in args
        ]
        found = {axis for one in self._inputs if type(one) is tuple for axis in axes_of(one)}
        self.axes: list[Axis] = sorted(found, key=lambda axis: axis.depth)
        self._compiled: dict[Any, graphs.Compiled] = {}
        # What the last run of `_on_shards` has seen.
        self._outputs: list[Any] = []
        self._collectives, self._doubt, self._fault = 0, None, ""
        self.refused = False  # whether the fault is the script's, which the uncompiled graph will raise

    def compile(self, plain: Sequence[Tensor], strides: Any) -> str:
        """Compile for these strides. Returns why that cannot be done, or an empty string."""
        kind = plain[0].device.type  # a graph that fails may leave these switched
        autocast = torch.autocast(kind, enabled=torch.is_autocast_enabled(kind))
        try:
            with autocast, torch.set_grad_enabled(torch.is_grad_enabled()):
                self._compiled[strides] = graphs.compile_function(
                    self._backend, self._on_shards, plain, self._results
                )
        except Exception:
            if not self._fault:
                raise
        return self._fault

    def _on_shards(self, *plain: Tensor) -> tuple[Any, ...]:
        if not compiler.is_tracing():  # the back end is `eager`
            self._collectives = 0
            return self._run(plain)
        before, context.irregular = (context.irregular, context.collectives), False
        try:
            results = self._run(plain)
            if context.irregular:
                raise NotImplementedError("some ranks hold nothing of a tensor in it")
            self._collectives = context.collectives - before[1]
            return results
        except Exception as error:
            reason = str(error) if type(error) is NotImplementedError else "its rules need values of tensors"
            self._fault, self.refused = reason or "of an operator in it", isinstance(error, Error)
            raise
        finally:
            context.irregular, context.collectives = before

    def _run(self, plain: Sequence[Tensor]) -> tuple[Any, ...]:
        """The plain tensors of the results, and after them the counts that their reductions hold, or None."""
        tensors = iter(plain)
        args = [rewrap(next(tensors), one) if type(one) is tuple else one.value for one in self._inputs]
        results = [_ready(x, ()) if type(x) is Sharded else x for x in self._forward(*args)]
        if any(type(one) is tuple and unwrap(x)[1] != one for x, one in zip(args, self._inputs, strict=True)):
            raise NotImplementedError("it changes the shape of an argument")
        counts: list[Tensor] = []
        self._outputs = [_outline(x, counts) for x in results]
        self._doubt = context.part and context.part.doubt
        found = *(unwrap(x)[0] for x in results if isinstance(x, Tensor)), *counts
        if len(found) > self._results:
            raise NotImplementedError("its results are means over many counts")
        return *found, *[None] * (self._results - len(found))

    def __call__(self, plain: Sequence[Tensor], strides: Any) -> list[Any]:
        if strides not in self._compiled:
            self.compile(plain, strides)
        found = self._compiled[strides](*plain)
        context.collectives += self._collectives
        if self._doubt:
            context.part.doubt = dataclasses.replace(self._doubt, part=context.part)
        tensors = iter(found)
        results = [one.value if type(one) is _Constant else next(tensors) for one in self._outputs]
        for at, (x, one) in enumerate(zip(results, self._outputs, strict=True)):
            if type(one) is tuple:
                results[at] = rewrap(x, one)
            elif type(one) is not _Constant:
                results[at] = wrap(
                    x,
                    Replicated(x.shape, reduction=_with_tensors(one, lambda _: next(tensors), context.part)),
                )
            if type(one) is not _Constant and x.requires_grad and (node := graphs.node_of(x)) is not None:
                own = axes_of(one) if type(one) is tuple else []
                node.axes = tuple({*getattr(node, "axes", ()), *(set(self.axes) - set(own))})
        return results


@dataclasses.dataclass
class _Constant:
    value: Any


def _outline(x: Any, counts: list[Tensor]) -> Any:
    """What is needed to wrap a result again after a run: its layouts, or its `Reduction`."""
    if not isinstance(x, Tensor):
        return _Constant(x)
    layouts = unwrap(x)[1]
    if not layouts or layouts[0].axis is not None:
        return layouts
    if layouts[0].copy is not None:
        raise NotImplementedError("it returns a view of a gathered tensor")
    return _with_tensors(layouts[0].reduction, lambda count: counts.append(unwrap(count)[0]) or HOLE, None)  # type: ignore[func-returns-value]


def _with_tensors(reduction: Any, replace: Callable[[Tensor], Tensor], part: Any) -> Any:
    members = {field.name: getattr(reduction, field.name) for field in dataclasses.fields(reduction)}
    return type(reduction)(**map_tensors(replace, members) | {"part": part})
