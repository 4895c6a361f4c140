"""Virtual GPUs during backward, where C++ makes the gradients and Python hooks read them."""

import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from onemesh._torch.patches import Patches
from onemesh.tools.virtual_gpu import moves
from onemesh.tools.virtual_gpu.device_rules import misplaced
from onemesh.tools.virtual_gpu.labels import HOST, Label, label_new, label_of, name_of, no_torch_function
from onemesh.tools.virtual_gpu.mode import mode_on, with_mode
from onemesh.tools.virtual_gpu.virtual_machine import machine


def _labels(values: Any) -> list[Label | None]:
    with no_torch_function():
        return [label_of(value) if isinstance(value, torch.Tensor) else None for value in values]


def _plain_label(value: Any) -> Label | None:
    """The engine lets a subclass's gradient be anywhere."""
    return label_of(value) if type(value) in (torch.Tensor, torch.nn.Parameter) else None


def _input_metadata(values: Any) -> list[tuple[Label | None, int]]:
    """What the engine keeps of each tensor that takes a gradient: its label and its number of dims."""
    with no_torch_function():
        return [
            (_plain_label(value), value.dim())
            if isinstance(value, torch.Tensor) and value.requires_grad
            else (None, 0)
            for value in values
        ]


def _validated(grads: Any, inputs: list[tuple[Label | None, int]], source: str | None) -> tuple[Any, ...]:
    """The engine's `validate_outputs`: it moves a 0-dim gradient to its tensor, and refuses any other.

    `source` starts the error's text. With None, all are moved.
    """
    validated = list(grads)
    with no_torch_function():
        for index, (grad, (label, dims)) in enumerate(zip(grads, inputs, strict=False)):
            found = _plain_label(grad)
            if label is None or found is None or found.place == label.place:
                continue
            if dims and source is not None:
                misplaced(
                    f"{source}invalid gradient at index {index} - "
                    f"expected device {name_of(label.place)} but got {name_of(found.place)}",
                    grad,
                    "a gradient must be where its tensor is; make it with torch.ones_like, or with device=",
                )
            validated[index] = moves.copy_to(grad, label)
    return tuple(validated)


def _run_engine(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """The engine runs hooks beneath the mode, and checks gradients without seeing their labels."""
    if args:
        args = (_validated(args[0], _input_metadata(outputs), ""), *args[1:])
    machine.emit_once("backward")
    thread = machine.thread
    before = thread.gpu, thread.guess, thread.result_place
    thread.result_place = None
    root = next((label for label in _labels(outputs) if label and label.place != HOST), None)
    if root is not None:  # CUDA runs backward in a thread of that GPU
        thread.gpu = thread.guess = root.place
    try:
        with mode_on():
            grads = original(outputs, *args, **kwargs)
    finally:
        thread.gpu, thread.guess, thread.result_place = before
    if grads:  # from autograd.grad, whose fourth argument is its inputs
        return _arrived(grads, _labels(args[3]))
    return grads


def _arrived(grads: Any, labels: list[Label | None]) -> tuple[Any, ...]:
    """Gradients with their tensors' labels. One that has crossed devices inside C++ gets a new storage."""
    with no_torch_function():
        for grad, label in zip(grads, labels, strict=False):
            label_new(grad, label)
    return _validated(grads, [(label, 0) for label in labels], None)


def _backward_of_function(original: Any, ctx: Any, *grads: Any) -> Any:
    """A custom Function gets its gradients from C++, without labels, and must return them on their GPUs."""
    result = original(ctx, *_arrived(grads, getattr(ctx, "_onemesh_labels", [])))
    several = isinstance(result, tuple)
    source = f"Function {type(ctx).__name__} returned an "
    checked = _validated(result if several else (result,), getattr(ctx, "_onemesh_inputs", []), source)
    return checked if several else checked[0]


def _make_optimizer(original: Any, *args: Any, **kwargs: Any) -> None:
    """A script that makes an optimizer means to train, so a rehearsal notes it if no backward follows."""
    machine.emit_once("optimizer")
    original(*args, **kwargs)


def _beneath(function: Any, tensor: torch.Tensor) -> Any:
    """`checkpoint` compares devices that it read beneath the mode in forward, and above it in backward."""
    with no_torch_function():
        return function(tensor)


def _saved_tensor_hooks(original: Any, hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
    """A hook that offloads activations is called from within an operator, beneath the mode."""
    if getattr(pack_hook, "__module__", None) != checkpoint.__name__:
        pack_hook = functools.partial(with_mode, pack_hook)
    original(hooks, pack_hook, unpack_hook)


def install(patches: Patches) -> None:
    """Reach into autograd, which has no public hook for all Functions or for a whole backward pass."""
    apply = vars(torch.autograd.Function)["apply"]

    def apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A custom Function passes no mode. Keep the labels that its backward will need."""
        result = apply.__get__(None, cls)(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        with no_torch_function():
            nodes = (output.grad_fn for output in outputs if isinstance(output, torch.Tensor))
            ctx = next((node for node in nodes if isinstance(node, cls._backward_cls)), None)
        if ctx is not None:
            ctx._onemesh_labels = _labels(outputs)
            if not cls.__module__.startswith("torch."):  # torch's own are right, whatever the labels say
                ctx._onemesh_inputs = _input_metadata(args)
        return result

    patches.set(torch.autograd.Function, apply=classmethod(apply_function))
    checks = checkpoint._allowed_determinism_checks_to_fns
    patches.put(checks, "default", functools.partial(_beneath, checks["default"]))
    patches.wrap(torch.autograd.graph.saved_tensors_hooks, "__init__", _saved_tensor_hooks)
    patches.wrap(torch.optim.Optimizer, "__init__", _make_optimizer)
    patches.wrap(BackwardCFunction, "apply", _backward_of_function)
    patches.wrap(torch.autograd, "_engine_run_backward", _run_engine)
