"""Keep `torch.compile` out of our own functions."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._compile import _disable_dynamo

P = ParamSpec("P")
T = TypeVar("T")


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, which costs nothing, and imports nothing, outside compiled code."""
    disabled = _disable_dynamo(lambda *args, **kwargs: function(*args, **kwargs))

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` wrapped, or `module` itself."""
    if type(module).__name__ == "OptimizedModule":
        return module.get_submodule("_orig_mod")
    return module


def is_tracing() -> bool:
    """Whether `torch.compile` is running this code on stand-ins for tensors."""
    return torch._guards.TracingContext.try_get() is not None


def except_while_tracing(replacement: Callable[..., T]) -> Callable[..., T]:
    """For `Patches.wrap`: a replacement that `torch.compile` skips, so its graph has the original."""
    hidden = uncompiled(replacement)

    def call(original: Callable[..., T], *args: object, **kwargs: object) -> T:
        if torch.compiler.is_dynamo_compiling() or is_tracing():
            return original(*args, **kwargs)
        return hidden(original, *args, **kwargs)

    return call


def only_inline(*functions: Callable[..., object]) -> None:
    """Let `torch.compile` trace these into their caller's graph, but never into one of their own."""
    skip = eval_frame._FrameAction.SKIP
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def pass_through(function: Callable[..., object]) -> None:
    """As `only_inline`, but what the function calls may be compiled."""
    actions = eval_frame._FrameAction
    eval_frame.set_code_exec_strategy(
        function.__code__, eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    )
