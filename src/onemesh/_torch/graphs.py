"""Change the graphs that `torch.compile` hands to its back end, and read what it noted of their nodes."""

import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils._device
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

from onemesh._torch import dispatch
from onemesh._torch.patches import Patches
from onemesh._util.callsite import Line, is_library

Compiled = Callable[..., Any]
# Takes a graph, and a function that compiles it as it then is.
Editor = Callable[[fx.GraphModule, Callable[[], Compiled]], Compiled]


def _before_compiling(patches: Patches, prepare: Callable[[], object]) -> None:
    """Dynamo takes seconds to import, so this waits until it is used."""
    once = functools.cache(prepare)

    def first_use(original: Any, *args: Any, **kwargs: Any) -> Any:
        once()
        return original(*args, **kwargs)

    if "torch._dynamo.output_graph" in sys.modules:
        once()
    else:
        patches.wrap(torch, "compile", first_use)


def allow_autocast_switches(patches: Patches) -> None:
    """Keep a graph whole where code switches autocast without a `with`, as newer versions of torch do."""
    if torch.__version__ < "2.13":
        switches = [torch.set_autocast_enabled, torch.set_autocast_dtype, torch.clear_autocast_cache]
        _before_compiling(patches, lambda: torch.compiler.allow_in_graph(switches))


def stand_in_for(patches: Patches, functions: dict[str, Callable[..., Any]]) -> None:
    """Put Python functions in the place of `torch.zeros` and its kin. They must outlive the process's Runs.

    `torch.device`, TorchScript and dynamo each keep a list of torch's functions, and must know both.
    """
    torch.utils._device._device_constructors()
    originals = [getattr(torch, name) for name in functions]
    for name, function in functions.items():
        torch.jit._builtins._register_builtin(function, f"aten::{name}")
    patches.set(torch, **functions)
    _before_compiling(patches, lambda: torch.compiler.allow_in_graph(originals))


def edit_graphs(patches: Patches, editor: Editor) -> None:
    """Pass all graphs through `editor`."""

    def compile_graph(original: Any, output: Any, graph: fx.GraphModule, inputs: Any) -> Any:
        if output.export:
            return original(output, graph, inputs)
        return editor(graph, lambda: original(output, graph, inputs))

    def hook() -> None:
        from torch._dynamo import output_graph, reset_code_caches

        patches.wrap(output_graph.OutputGraph, "call_user_compiler", compile_graph)
        # Dynamo lists torch's functions once, by name, and may then have found a Run's stand-in.
        torch.compiler.allow_in_graph(torch._C._VariableFunctions.batch_norm)
        reset_code_caches()  # what was compiled under other rules
        patches.callback(reset_code_caches)

    _before_compiling(patches, hook)


def calls(graph: fx.GraphModule) -> Iterator[tuple[fx.Node, str]]:
    """Each call in a graph and in those inside it, in order, with its function's name."""
    for node in graph.graph.nodes:
        if node.op == "get_attr" and isinstance(inner := getattr(graph, node.target, None), fx.GraphModule):
            yield from calls(inner)
        elif node.op in ("call_function", "call_method"):
            yield node, getattr(node.target, "__name__", str(node.target))


def redirect(node: fx.Node, replacement: Callable[..., Any]) -> None:
    """Make a node call `replacement(its_function, ...)`."""
    target: Any = node.target

    def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, target)(*args, **kwargs)

    function = method if node.op == "call_method" else target

    def redirected(*args: Any, **kwargs: Any) -> Any:
        return replacement(function, *args, **kwargs)

    node.op, node.target = "call_function", redirected


def begin_with(graph: fx.GraphModule, function: Callable[[], None]) -> None:
    """Call `function` first, and finish editing. What it computes is kept for backward, never recomputed."""
    from torch.utils.checkpoint import CheckpointPolicy

    first = next(node for node in graph.graph.nodes if node.op != "placeholder")

    def begin() -> None:
        function()

    with graph.graph.inserting_before(first):
        node = graph.graph.call_function(fx.node.has_side_effect(begin))
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            module.recompile()


def origin(node: fx.Node) -> tuple[list[int], list[tuple[Line, str]]]:
    """The ids of the modules that a node ran in, and its lines with their functions; innermost first."""
    keys = [name.partition("@")[0] for name in node.meta.get("nn_module_stack", {})]
    frames = re.findall(r'File "(.*)", line (\d+), in (.*)', node.meta.get("stack_trace") or "")
    lines = [((name, int(line)), function) for name, line, function in frames]
    return [int(name) for name in reversed(keys) if name.isdigit()], lines[::-1]


def users_line(lines: Sequence[tuple[Line, str]]) -> tuple[Line | None, bool]:
    """The innermost of the user's lines, and whether one of torch's modules was called below it."""
    for depth, (line, _) in enumerate(lines):
        if not is_library(line[0]):
            return line, any(function == "forward" for _, function in lines[:depth])
    return None, True


def changed_inputs(graph: fx.GraphModule) -> set[int]:
    """The places of the inputs that a graph may write to."""
    values = (node.meta.get("example_value") for node in graph.graph.nodes if node.op == "placeholder")
    return {at for at, value in enumerate(values) if isinstance(value, torch.Tensor) and value._version}


class Tracing(TorchDispatchMode):
    """A block in which `handler(op, args, kwargs)` says what goes into the graph for each operator."""

    def __init__(self, handler: dispatch.Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        return self._handler(op, args, kwargs or {})
