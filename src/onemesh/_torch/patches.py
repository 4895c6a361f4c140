"""The one way to put our own code in place of torch's, and to put torch's back."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from onemesh._torch import compiler

Original = Callable[..., Any]
Replacement = Callable[..., Any]

_ABSENT = object()


def operator(name: str) -> Any:
    """The aten operator of a name such as `random_.from`."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


class Patches(contextlib.ExitStack):
    """Changes that `close()` undoes, last first."""

    def set(self, owner: Any, **values: Any) -> None:
        """Set attributes, whether or not `owner` has them."""
        for name, value in values.items():
            self.callback(_put_back, owner, name, vars(owner).get(name, _ABSENT))
            setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, replacement: Replacement) -> None:
        """Make `owner.name(...)` call `replacement(original, ...)`."""
        original, active = getattr(owner, name), [True]

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs) if active else original(*args, **kwargs)

        def undo(before: Any) -> None:
            active.clear()  # for whoever has imported or wrapped it meanwhile
            if vars(owner).get(name) is wrapped:
                _put_back(owner, name, before)

        self.callback(undo, vars(owner).get(name, _ABSENT))
        setattr(owner, name, wrapped)

    def put(self, mapping: Any, key: Any, value: Any) -> None:
        """Set an item; None removes it."""

        def assign(item: Any) -> None:
            if item is None:
                mapping.pop(key, None)
            else:
                mapping[key] = item

        self.callback(assign, mapping.get(key))
        assign(value)

    def library_kernels(self, namespace: str, key: str, kernels: Mapping[Any, Any], **options: Any) -> None:
        """Put kernels in the place of torch's, under a dispatch key."""
        library = torch.library.Library(namespace, "IMPL")
        self.callback(library._destroy)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being overridden
            for name, kernel in kernels.items():
                library.impl(name, kernel, key, allow_override=True, **options)

    def kernels(self, replacements: Mapping[str, Replacement], backends: list[str]) -> None:
        """Make each named aten operator call `replacement(original, ...)`, also where C++ calls it."""
        for backend in backends:
            kernels = {
                name: _kernel(torch.library.get_kernel(operator(name), backend), replacement)
                for name, replacement in replacements.items()
                if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", backend)
            }
            self.library_kernels("aten", backend, kernels, with_keyset=True)

    def dtensor_operators(self, operators: Iterable[Any], replacement: Replacement) -> None:
        """Offer each call on a DTensor to `replacement(op, args, kwargs)`; NotImplemented declines it."""
        from torch.distributed.tensor import DTensor

        handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
        before = dict(handlers)

        def handle(op: Any, args: Any, kwargs: Any) -> Any:
            result = replacement(op, args, kwargs)
            if result is not NotImplemented:
                return result
            if op in before:
                return before[op](op, args, kwargs)
            current = handlers.pop(op)
            try:
                return op(*args, **kwargs)
            finally:
                handlers[op] = current

        def undo(op: Any) -> None:
            if handlers.get(op) is handle:
                del handlers[op]
                if op in before:
                    handlers[op] = before[op]

        for op in operators:
            handlers[op] = handle
            self.callback(undo, op)


def _put_back(owner: Any, name: str, before: Any) -> None:
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)


def _kernel(original: Any, replacement: Replacement) -> Replacement:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(functools.partial(original.call_boxed, keys), *args, **kwargs)

    return compiler.uncompiled(kernel)
