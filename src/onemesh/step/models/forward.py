"""Hooks around a placed model's forward: autocast, and the batch that its inputs came from.

They find the active Run themselves, so a copy of a model keeps them. In a pickle they become no-ops.
"""

import contextlib
import threading
from typing import Any

import torch
from torch import nn

from onemesh._torch import autograd, compiler
from onemesh._torch.patches import Patches
from onemesh._util import pytree
from onemesh.job.devices import HALF_DTYPES, Precision
from onemesh.step.current import step as steps
from onemesh.tensor.random import stream

_HALF = tuple(HALF_DTYPES.values())


class _Running(threading.local):
    """This thread's forwards, each with the contexts that its pre-hook has entered."""

    def __init__(self) -> None:
        self.calls: list[tuple[nn.Module, contextlib.ExitStack]] = []


_running = _Running()
_traced: list[Any] = []  # how autocast stood outside the models of the graph that is being compiled


def attach(module: nn.Module, patches: Patches) -> None:
    """Hook `module`, for as long as the Run is open."""
    patches.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
    patches.enter_context(module.register_forward_hook(after, always_call=True))


class _Hook:
    def __deepcopy__(self, memo: object) -> "_Hook":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A saved model must open without onemesh. This function takes any arguments and returns None,
        # and unlike a built-in it does not break a compiled graph.
        return getattr, (contextlib.nullcontext, "__exit__")


class _Before(_Hook):
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if (step := steps.active) is None:
            return
        if torch.compiler.is_dynamo_compiling():
            if step.precision is not Precision.FP32:
                _traced.append(_set_autocast(step, True, HALF_DTYPES[step.precision]))
            return
        _running.calls.append((module, contexts := contextlib.ExitStack()))
        if step.precision is not Precision.FP32:
            contexts.enter_context(step.device.precision_context(step.precision))
        if autograd.in_backward() or threading.get_ident() != step.current.thread:
            return
        if step.exact and step.batch is None and step.current.names and not stream.is_keyed():
            contexts.enter_context(step.keys.without_batch())
        elif not step.exact and (batch := step.current.batch_of((*args, *kwargs.values()))) is not step.batch:
            contexts.enter_context(step.current.using(batch))


class _After(_Hook):
    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if (step := steps.active) is None:
            return None
        if not torch.compiler.is_dynamo_compiling():
            if not _running.calls or _running.calls[-1][0] is not module:  # an earlier pre-hook has raised
                return None
            with _running.calls.pop()[1]:
                if not step.exact and step.batch is not None:
                    step.passes.note_forward(output, step.batch)
        elif step.precision is not Precision.FP32:
            _set_autocast(step, *_traced.pop())
            torch.clear_autocast_cache()
        return None if step.precision is Precision.FP32 else _widen(output)


compiler.only_inline(_Before.__call__, _After.__call__)

# Models that 0.1.0 pickled ask for these two names.
before, after = _Before(), _After()


def _set_autocast(step: steps.Step, enabled: bool, dtype: torch.dtype) -> tuple[bool, torch.dtype]:
    """Returns how it stood. Dynamo can trace this, but not a context that two hooks enter and leave."""
    kind = step.device.device.type
    before = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    torch.set_autocast_enabled(kind, enabled)
    torch.set_autocast_dtype(kind, dtype)
    return before


def _widen(output: Any) -> Any:
    """Half-precision tensors as float32. Caches go back into the model, and stay as they are."""
    if isinstance(output, torch.Tensor):
        return output.float() if output.dtype in _HALF else output
    members = pytree.children(output) or {}
    wide = {
        name: member if "cache" in str(name) or "past" in str(name) else _widen(member)
        for name, member in members.items()
    }
    unchanged = all(wide[name] is member for name, member in members.items())
    return output if unchanged else pytree.rebuild(output, wide)
