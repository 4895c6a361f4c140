"""Change the graphs that `torch.compile` hands to its back end."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils._device
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

from onemesh._torch import dispatch_modes
from onemesh._torch.patches import Patches

Compiled = Callable[..., Any]
Backend = Callable[[fx.GraphModule, Sequence[Any]], Compiled]
# Takes a graph, its inputs, the back end, and a function that has dynamo compile the graph as it then is.
Editor = Callable[[fx.GraphModule, Sequence[Any], Backend, Callable[[], Compiled]], Compiled]

_ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv


def _before_compiling(patches: Patches, prepare: Callable[[], object]) -> None:
    """Call `prepare` before the first `torch.compile`, since importing dynamo now would take seconds."""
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
    """Factories such as `torch.zeros` get no tensor, so only a patch lets their results be sharded.

    `torch.device`, TorchScript and dynamo each keep a list of torch's functions, and must know both.
    """
    torch.utils._device._device_constructors()
    originals = [getattr(torch, name) for name in functions]
    for name, function in functions.items():
        torch.jit._builtins._register_builtin(function, f"aten::{name}")
    patches.set(torch, **functions)
    _before_compiling(patches, lambda: torch.compiler.allow_in_graph(originals))


def edit_graphs(patches: Patches, editor: Editor, wrapper: type[torch.Tensor]) -> None:
    """Pass all of dynamo's graphs through `editor`, and have it trace each `wrapper` as a plain tensor."""

    def compile_graph(original: Any, output: Any, graph: fx.GraphModule, inputs: Any) -> Any:
        """A script names its own back end, so only here do we see each graph before it is compiled."""
        if output.export:
            return original(output, graph, inputs)
        return editor(graph, inputs, output.compiler_fn, lambda: original(output, graph, inputs))

    def hook() -> None:
        """Dynamo would take a sharded tensor for a fake one, since it has no inner tensor to show."""
        from torch._dynamo import output_graph, reset_code_caches
        from torch._dynamo.variables import builder

        patches.wrap(output_graph.OutputGraph, "call_user_compiler", compile_graph)
        patches.wrap(builder, "wrap_to_fake_tensor_and_record", functools.partial(_as_plain, wrapper))
        patches.wrap(builder, "is_fake", lambda original, x: type(x) is not wrapper and original(x))
        reset_code_caches()  # what was compiled under other rules
        patches.callback(reset_code_caches)

    _before_compiling(patches, hook)


def _as_plain(wrapper: Any, original: Any, x: Any, tx: Any, *, source: Any, **options: Any) -> Any:
    """Dynamo traces a sharded tensor as a plain one with the global shape, so the script's code is whole."""
    from torch._dynamo import guards
    from torch._dynamo.source import AttrSource

    if type(x) is not wrapper:
        return original(x, tx, source=source, **options)
    guards.install_guard(AttrSource(source, "requires_grad").make_guard(guards.GuardBuilder.EQUALS_MATCH))
    with FakeTensorMode(), torch.inference_mode(False), torch.enable_grad():
        plain = torch.empty(tuple(map(int, x.shape)), dtype=x.dtype, device=x.device)
        plain = plain.requires_grad_(x.requires_grad) if x.is_leaf else plain.requires_grad_().clone()
    vars(plain).update({name: value for name, value in vars(x).items() if name.startswith("_dynamo")})
    return original(plain, tx, source=source, **options)


def calls(graph: fx.GraphModule) -> Iterator[tuple[fx.Node, str]]:
    """Each call in a graph and in those inside it, in order, with its function's name."""
    for node in graph.graph.nodes:
        if node.op == "get_attr" and isinstance(inner := getattr(graph, node.target, None), fx.GraphModule):
            yield from calls(inner)
        elif node.op in ("call_function", "call_method"):
            yield node, getattr(node.target, "__name__", str(node.target))


def redirect(node: fx.Node, replacement: Callable[..., Any]) -> None:
    """Make a node call `replacement(its_function, args, kwargs)`."""
    target: Any = node.target

    def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, target)(*args, **kwargs)

    function = method if node.op == "call_method" else target

    def redirected(*args: Any, **kwargs: Any) -> Any:
        return replacement(function, args, kwargs)

    node.op, node.target = "call_function", redirected


def recompile(graph: fx.GraphModule) -> None:
    """Regenerate a graph's code after `redirect`."""
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            module.recompile()


def floats(graph: fx.GraphModule) -> list[int]:
    """The places of the Python floats whose values must be known. Dynamo passes them as tensors.

    One that only meets tensors in arithmetic, as a temperature does, stays a tensor, and so may change.
    """
    places = []
    for at, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        items = [
            user for user in node.users if node.meta["grapharg"].pass_arg_as_tensor and user.target == "item"
        ]
        users = [user for item in items for user in item.users]
        values = [user.meta.get("example_value") for user in users]
        if not all(
            u.target in _ARITHMETIC and torch.is_tensor(x) for u, x in zip(users, values, strict=True)
        ):
            places.append(at)
            continue
        for user, x in dict(zip(users, values, strict=True)).items():
            redirect(user, lambda function, args, _, dtype=x.dtype: function(*args).to(dtype))
        for item in items:
            item.replace_all_uses_with(node)
            graph.graph.erase_node(item)
    return places


def compile_function(
    backend: Backend, function: Callable[..., Any], inputs: Sequence[torch.Tensor], results: int
) -> Any:
    """`function`, of plain tensors like `inputs` and with so many `results`, compiled by the back end."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(
        shape_env=ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    )
    examples, graph = [mode.from_tensor(x, static_shapes=True) for x in inputs], fx.Graph()

    def on_shards(*tensors: torch.Tensor) -> Any:
        return function(*tensors)

    nodes = [graph.placeholder(f"x{number}") for number in range(len(inputs))]
    for node, example in zip(nodes, examples, strict=True):
        node.meta["example_value"] = example
    call = graph.call_function(on_shards, tuple(nodes))
    graph.output(tuple(graph.call_function(operator.getitem, (call, at)) for at in range(results)))
    mode.allow_non_fake_inputs = True
    with torch._guards.tracing(torch._guards.TracingContext(mode)), keeping_effects():
        return backend(fx.GraphModule(torch.nn.Module(), graph), examples)


def node_of(result: torch.Tensor) -> Any:
    """The autograd node of the compiled graph that gave `result`, or None."""
    node = (result if result._base is None else result._base).grad_fn
    return node if type(node).__name__ == "CompiledFunctionBackward" else None


def in_order(custom: Any) -> None:
    """Make compiled graphs run each call of a custom operator, once, and in the order of the script."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(custom._opoverload, effects._EffectType.ORDERED)


def keeping_effects() -> Any:
    """A block whose graphs recompute no operator of `in_order` in backward, not even under `checkpoint`."""
    from torch._functorch import config

    earlier: Any = config.joint_custom_pass

    def keep(joint: fx.GraphModule, inputs: Any) -> Any:
        for node in joint.graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
            for each in (node, *node.users) if "recompute" in node.meta else ():
                del each.meta["recompute"]
        return joint if earlier is None else earlier(joint, inputs)

    return config.patch(joint_custom_pass=keep)


class Tracing(dispatch_modes.Mode):
    """A block in which `handler(op, args, kwargs)` says what goes into the graph for each operator."""

    def __init__(self, handler: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        return self._handler(op, args, kwargs or {})
