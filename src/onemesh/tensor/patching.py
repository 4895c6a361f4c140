"""Patch the places in torch that must know of sharded tensors, though none is passed as an argument."""

from typing import Any

import torch

from onemesh._torch import autograd, compiler, graphs
from onemesh._torch.patches import Patches
from onemesh.errors import UnimplementedError
from onemesh.tensor import (
    compiling,
    custom_functions,
    dispatch,
    factory_patches,
    gradients,
    lazy_tensors,
    leaves,
)
from onemesh.tensor import methods as methods  # it gives the class its behaviour
from onemesh.tensor.context import context
from onemesh.tensor.random import aten_kernels, attention
from onemesh.tensor.redistribute import whole
from onemesh.tensor.sharded import Sharded

_DATA: Any = torch.Tensor.data
_new_variable: Any = torch.autograd.Variable.__new__


def key_draws(patches: Patches, device: torch.device) -> None:
    """Make random numbers independent of the rank that draws them, until `patches` are closed."""
    aten_kernels.install(patches, device)
    graphs.edit_graphs(patches, compiling.edit, Sharded)
    if device.type == "cuda":
        attention.install(patches)


def install(patches: Patches) -> None:
    """Make autograd and the factories work with sharded tensors, until `patches` are closed."""
    factory_patches.install(patches)
    autograd.wrap_apply(patches, custom_functions.apply, custom_functions.refuse_alias)
    autograd.wrap_checkpoints(patches, custom_functions.begin_checkpoint)
    autograd.wrap_module_hooks(patches, gradients.hook_module)
    patches.wrap(torch.Tensor, "register_hook", compiler.except_while_tracing(_register_hook))
    patches.wrap(torch.Tensor, "retain_grad", _retain_grad)
    autograd.on_old_module_hooks(patches, _refuse_old_hook)
    patches.set(torch.Tensor, data=property(_DATA.__get__, _set_data))
    patches.set(torch.autograd.Variable, __new__=_variable)
    for undo in dispatch.forget, leaves.forget_all, lazy_tensors.draw_all:
        patches.callback(undo)


def _register_hook(original: Any, x: torch.Tensor, hook: Any) -> Any:
    """A hook on a replicated tensor must get the ranks' sum, and not this rank's partial gradient."""
    if x.is_leaf or gradients.is_torchs(hook) or not context.axes:
        return original(x, hook)
    return gradients.register_hook(x, hook)


def _retain_grad(original: Any, x: torch.Tensor) -> None:
    """A replicated tensor must retain the ranks' sum, and not this rank's partial gradient."""
    gradients.retain_grad(x)


def _refuse_old_hook(module: torch.nn.Module) -> None:
    """This deprecated hook sits on one autograd node, where the ranks' sum cannot be put in."""
    if context.axes:
        raise UnimplementedError(
            f"`register_backward_hook` would show a hook of {type(module).__name__} only this rank's share",
            hint="use `register_full_backward_hook`, or `register_hook` on the module's output",
        )


def _set_data(x: torch.Tensor, values: Any) -> None:
    """`plain.data = sharded` never reaches `__torch_function__`, and must gather."""
    _DATA.__set__(x, whole(values))


def _variable(kind: type, data: Any = None, requires_grad: bool = False, *args: Any, **kwargs: Any) -> Any:
    """`Variable(x)` never reaches `__torch_function__`, and would lose the shard."""
    if type(data) is Sharded:
        return data.detach().requires_grad_(requires_grad)
    return _new_variable(kind, data, requires_grad, *args, **kwargs)
