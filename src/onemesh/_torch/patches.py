"""Ways to put our own code in place of torch's. Each is a context manager that puts torch's back."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onemesh._torch import compiler

Original = Callable[..., Any]
Replacement = Callable[..., Any]


def operator(name: str) -> Any:
    """The aten operator of a name such as `random_.from`."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@contextlib.contextmanager
def function(holder: Any, name: str, replacement: Replacement) -> Iterator[None]:
    """Make `holder.name(...)` call `replacement(original, ...)`."""
    original, active = getattr(holder, name), True
    uncompiled = compiler.uncompiled(replacement)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return uncompiled(original, *args, **kwargs) if active else original(*args, **kwargs)

    setattr(holder, name, patched)
    try:
        yield
    finally:
        active = False  # for whoever has imported or wrapped it meanwhile
        if getattr(holder, name) is patched:
            setattr(holder, name, original)


@contextlib.contextmanager
def kernels(replacements: dict[str, Replacement], backends: list[str]) -> Iterator[None]:
    """Make each named aten operator call `replacement(original, ...)`, also where C++ calls it."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being overridden
            for backend in backends:
                for name, replacement in replacements.items():
                    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", backend):
                        continue  # this build of torch has nothing to replace
                    kernel = _kernel(torch.library.get_kernel(operator(name), backend), replacement)
                    library.impl(
                        name, compiler.uncompiled(kernel), backend, with_keyset=True, allow_override=True
                    )
        yield
    finally:
        library._destroy()


def _kernel(original: Any, replacement: Replacement) -> Replacement:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(functools.partial(original.call_boxed, keys), *args, **kwargs)

    return kernel


@contextlib.contextmanager
def dtensor_operators(names: list[str], replacement: Replacement) -> Iterator[None]:
    """Offer each named operator on a DTensor to `replacement(op, ...)`, which may return NotImplemented."""
    from torch.distributed.tensor import DTensor

    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    before: dict[Any, Any] = {op: handlers.get(op) for op in map(operator, names)}

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        result = replacement(op, *args, **kwargs)
        if result is not NotImplemented:
            return result
        if before[op] is not None:
            return before[op](op, args, kwargs)
        current = handlers.pop(op)
        try:
            return op(*args, **kwargs)
        finally:
            handlers[op] = current

    handlers.update(dict.fromkeys(before, handle))
    try:
        yield
    finally:
        for op, handler in before.items():
            if handlers.get(op) is handle:
                del handlers[op]
                if handler is not None:
                    handlers[op] = handler
