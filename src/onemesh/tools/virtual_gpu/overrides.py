"""Code of ours inside the dispatcher, for the calls that C++ makes and no torch function shows."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from onemesh._torch.patches import Patches
from onemesh.tools.virtual_gpu.labels import HOST, label_of, unseen
from onemesh.tools.virtual_gpu.machine import machine


def on_gpu(*tensors: torch.Tensor) -> bool:
    """Whether a kernel runs for a GPU: by its operands' labels, or else by the call that led to it."""
    with unseen():
        label = next(filter(None, map(label_of, tensors)), None)
    place = machine.thread.making if label is None else label.place
    return (machine.thread.guess if place is None else place) != HOST


def decompose(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run torch's own code for an operator that is made of others."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def compose(operator: Any, replacement: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `replacement`, or torch's own code if that returns NotImplemented."""
    result = replacement(*args, **kwargs)
    return decompose(operator, *args, **kwargs) if result is NotImplemented else result


def composites(patches: Patches, replacements: Mapping[Any, Callable[..., Any]]) -> None:
    """Replace operators that are made of others: after autocast, and before autograd."""
    kernels = {op: functools.partial(compose, op, replacement) for op, replacement in replacements.items()}
    patches.library_kernels("aten", "AutogradCPU", kernels)
