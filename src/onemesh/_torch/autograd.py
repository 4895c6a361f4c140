"""What autograd knows and does not tell: the order of its nodes, views, writes, and whether it is running."""

import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from onemesh._torch import compiler
from onemesh._torch.patches import Patches

# The type of the node that gives a leaf, its `variable`, a gradient.
LEAF_NODE = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
# The base of the nodes that custom Functions make.
CUSTOM_NODE = torch.autograd.function.BackwardCFunction


def clock() -> int:
    """The number that this thread's next autograd node will get."""
    return int(torch._C._autograd._get_sequence_nr())


# What `clock` said when a node was made. It is asked of many nodes in each step, so it has no Python frame.
birth: Callable[[Any], int] = operator.methodcaller("_sequence_nr")


def backward_id() -> int:
    """The number of the backward pass that is running, or -1."""
    return int(torch._C._current_graph_task_id())


def running_node() -> Any:
    """The node whose backward is running, or None."""
    return torch._C._current_autograd_node()


def in_backward() -> bool:
    """Whether autograd's engine called this code."""
    return backward_id() != -1


def ready_engine() -> None:
    """Make autograd safe to use from several threads at once.

    After a fork, its first use destroys and rebuilds the engine, with no lock. Two threads would both do so.
    """
    torch.autograd._is_checkpoint_valid()


def packs_saved_tensors() -> bool:
    """Whether hooks take the tensors that are saved for backward, as inside `checkpoint`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def unpacked() -> Any:
    """A block whose saved tensors `checkpoint` does not count."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)


def wrap_checkpoints(patches: Patches, replacement: Callable[..., Any]) -> None:
    """`checkpoint` saves its arguments for the recomputation, and must save the shards, with their graphs.

    A checkpoint that is not reentrant then begins with `replacement(original, function, *args, **kwargs)`.
    `args` are its settings, and then the function's arguments.
    """
    patches.wrap(torch.utils.checkpoint, "_checkpoint_without_reentrant_generator", replacement)


def sets_up_context(kind: Any) -> bool:
    """Whether a custom Function's `forward` takes no `ctx`."""
    return bool(torch.autograd.function._is_setup_context_defined(kind.setup_context))


def wrap_apply(patches: Patches, replacement: Callable[..., Any], bypassed: Callable[[Any], None]) -> None:
    """A custom Function's `apply` never reaches `__torch_function__`, and would record no shard's graph.

    Each then calls `replacement(original, kind, args, kwargs)`. In torch 2.16 `Function.apply` is C++ itself,
    so an alias that was taken earlier passes that by. Modules' aliases are bound anew, and any other
    calls `bypassed(kind)`.
    """
    base = torch.autograd.function._SingleLevelFunction

    def original(kind: Any, *args: Any, **kwargs: Any) -> Any:
        return super(base, kind).apply(*args, **kwargs)

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, kind, args, kwargs)

    def node_made(node: Any) -> None:
        """Only the making of its node shows a call through an alias of torch 2.16's own `apply`."""
        if sys._getframe(1).f_code is not original.__code__:
            bypassed(node._forward_cls)

    compiler.only_inline(apply, node_made)
    if isinstance(vars(torch.autograd.Function).get("apply"), classmethod):
        patches.set(base, apply=classmethod(apply))
        return
    patches.set(torch.autograd.Function, apply=classmethod(apply))
    patches.set(CUSTOM_NODE, __init__=node_made)
    for module in [one for one in list(sys.modules.values()) if type(one) is types.ModuleType]:
        for name, value in list(vars(module).items()):
            if type(value) is types.BuiltinMethodType and value.__name__ == "apply":
                kind: Any = value.__self__
                if isinstance(kind, torch.autograd.function.FunctionMeta):
                    patches.put(vars(module), name, types.MethodType(apply, kind))


def wrap_module_hooks(patches: Patches, replacement: Callable[..., Any]) -> None:
    """A module's backward hooks must see one device's gradients, and torch has no hook on their making.

    `replacement(original, hook, register, args)` then puts them on a module's inputs or outputs.
    """
    patches.wrap(torch.utils.hooks.BackwardHook, "_apply_on_tensors", replacement)


def on_old_module_hooks(patches: Patches, listener: Callable[[Any], None]) -> None:
    """Call `listener(module)` after each forward of a module that `register_backward_hook` has hooked."""

    def hooked(original: Callable[..., None], module: Any, *args: Any) -> None:
        """Only here does torch show that a module has a hook from the deprecated `register_backward_hook`."""
        listener(module)
        original(module, *args)

    patches.wrap(torch.nn.Module, "_maybe_warn_non_full_backward_hook", hooked)


def wrap_engine(patches: Patches, replacement: Callable[..., Any]) -> None:
    """A plain `loss.backward()` must start from this rank's share, and end with summed gradients.

    `backward` and `grad` then call `replacement(engine, *its arguments)`.
    """
    patches.wrap(torch.autograd, "_engine_run_backward", replacement)


_HOOKS = operator.attrgetter("_backward_hooks"), operator.attrgetter("_post_accumulate_grad_hooks")


def hooks_of(leaves: list[torch.Tensor]) -> list[dict[int, Any]]:
    """The dicts from which the engine reads the hooks of some leaves, if they hold any."""
    return [hooks for kind in _HOOKS for hooks in filter(None, map(kind, leaves))]


def gradient_hooks(leaf: torch.Tensor) -> dict[int, Any]:
    """What `register_hook` gave a leaf."""
    return _HOOKS[0](leaf) or {}


def accumulation_hooks(leaf: torch.Tensor) -> dict[int, Any]:
    """What `register_post_accumulate_grad_hook` gave it."""
    return _HOOKS[1](leaf) or {}


def is_view(tensor: torch.Tensor) -> bool:
    """Whether autograd knows a tensor, or the shard inside it, as a view of another."""
    return is_view(tensor._local) if hasattr(tensor, "_local") else tensor._is_view()


def writes(tensor: torch.Tensor) -> int:
    """How often a tensor was changed in place."""
    return tensor._version


def in_custom_forward() -> bool:
    """Whether a custom Function's `forward` called this code, as that of a reentrant checkpoint does."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
