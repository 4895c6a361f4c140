"""Virtual GPUs during backward, where C++ makes the gradients and Python hooks read them."""

import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from onemesh._torch.patches import Patches
from onemesh.tools.virtual_gpu import faults, moves
from onemesh.tools.virtual_gpu.labels import HOST, Label, fill, label_of, name_of, unseen
from onemesh.tools.virtual_gpu.machine import machine
from onemesh.tools.virtual_gpu.mode import watched, watching


def _labels(values: Any) -> list[Label | None]:
    with unseen():
        return [label_of(value) if isinstance(value, torch.Tensor) else None for value in values]


def _fill_each(grads: Any, labels: list[Label | None]) -> None:
    with unseen():
        for grad, label in zip(grads, labels, strict=False):
            fill(grad, label)


def _plain_label(value: Any) -> Label | None:
    """The engine lets a subclass's gradient be anywhere."""
    return label_of(value) if type(value) in (torch.Tensor, torch.nn.Parameter) else None


def _slots(values: Any) -> list[tuple[Label | None, int]]:
    """What the engine keeps of each tensor that takes a gradient: its place and its number of dims."""
    with unseen():
        return [
            (_plain_label(value), value.dim())
            if isinstance(value, torch.Tensor) and value.requires_grad
            else (None, 0)
            for value in values
        ]


def _delivered(grads: Any, slots: list[tuple[Label | None, int]], source: str | None) -> tuple[Any, ...]:
    """The engine's `validate_outputs`: it moves a 0-dim gradient to its tensor, and refuses any other.

    `source` starts the error's text. With None, all are moved.
    """
    delivered = list(grads)
    with unseen():
        for index, (grad, (label, dims)) in enumerate(zip(grads, slots, strict=False)):
            found = _plain_label(grad)
            if label is None or found is None or found.place == label.place:
                continue
            if dims and source is not None:
                faults.stray(
                    f"{source}invalid gradient at index {index} - "
                    f"expected device {name_of(label.place)} but got {name_of(found.place)}",
                    grad,
                    "a gradient must be where its tensor is; make it with torch.ones_like, or with device=",
                )
            delivered[index] = moves.copy_to(grad, label)
    return tuple(delivered)


def _run_engine(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (_delivered(args[0], _slots(outputs), ""), *args[1:])
    machine.tell_once("backward")
    thread = machine.thread
    before = thread.gpu, thread.guess, thread.making
    thread.making = None
    root = next((label for label in _labels(outputs) if label and label.place != HOST), None)
    if root is not None:  # CUDA runs backward in a thread of that GPU
        thread.gpu = thread.guess = root.place
    try:
        with watching():
            grads = original(outputs, *args, **kwargs)
    finally:
        thread.gpu, thread.guess, thread.making = before
    if grads:  # from autograd.grad, whose fourth argument is its inputs
        return _arrived(grads, _labels(args[3]))
    return grads


def _arrived(grads: Any, labels: list[Label | None]) -> tuple[Any, ...]:
    """C++ hands a gradient across devices, as through copy_, in the storage that it came in."""
    _fill_each(grads, labels)
    return _delivered(grads, [(label, 0) for label in labels], None)


def _backward_of_function(original: Any, ctx: Any, *grads: Any) -> Any:
    result = original(ctx, *_arrived(grads, getattr(ctx, "_onemesh_labels", [])))
    several = isinstance(result, tuple)
    source = f"Function {type(ctx).__name__} returned an "
    checked = _delivered(result if several else (result,), getattr(ctx, "_onemesh_inputs", []), source)
    return checked if several else checked[0]


def _make_optimizer(original: Any, *args: Any, **kwargs: Any) -> None:
    machine.tell_once("optimizer")  # so the script means to train
    original(*args, **kwargs)


def _beneath(function: Any, tensor: torch.Tensor) -> Any:
    with unseen():
        return function(tensor)


def _saved_tensor_hooks(original: Any, hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
    """A hook that offloads activations is called from within an operator, beneath the mode."""
    if getattr(pack_hook, "__module__", None) != checkpoint.__name__:
        pack_hook = functools.partial(watched, pack_hook)
    original(hooks, pack_hook, unpack_hook)


def install(patches: Patches) -> None:
    """Keep the mode on in backward, and put each gradient where its tensor is."""
    apply = vars(torch.autograd.Function)["apply"]

    def apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = apply.__get__(None, cls)(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        with unseen():
            nodes = (output.grad_fn for output in outputs if isinstance(output, torch.Tensor))
            ctx = next((node for node in nodes if isinstance(node, cls._backward_cls)), None)
        if ctx is not None:
            ctx._onemesh_labels = _labels(outputs)
            if not cls.__module__.startswith("torch."):  # torch's own are right, whatever the labels say
                ctx._onemesh_inputs = _slots(args)
        return result

    patches.set(torch.autograd.Function, apply=classmethod(apply_function))
    # It compares devices as a hook saw them, which is beneath the mode in forward and above it here.
    checks = checkpoint._allowed_determinism_checks_to_fns
    patches.put(checks, "default", functools.partial(_beneath, checks["default"]))
    patches.wrap(torch.autograd.graph.saved_tensors_hooks, "__init__", _saved_tensor_hooks)
    patches.wrap(torch.optim.Optimizer, "__init__", _make_optimizer)
    patches.wrap(BackwardCFunction, "apply", _backward_of_function)
    patches.wrap(torch.autograd, "_engine_run_backward", _run_engine)
