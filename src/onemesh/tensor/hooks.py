"""The places in torch that must know of sharded tensors, though none is passed to them as an argument."""

from typing import Any

import torch

from onemesh._torch import autograd, compiler, graphs
from onemesh._torch.patches import Patches
from onemesh.errors import UnimplementedError
from onemesh.tensor import compiling, custom_functions, dispatch, factories, fills, gradients, leaves
from onemesh.tensor import methods as methods  # it gives the class its behaviour
from onemesh.tensor.context import context
from onemesh.tensor.random import attention, kernels
from onemesh.tensor.redistribute import whole
from onemesh.tensor.sharded import Sharded

_DATA: Any = torch.Tensor.data
_new_variable: Any = torch.autograd.Variable.__new__


def key_draws(patches: Patches, device: torch.device) -> None:
    """Until `patches` are closed."""
    kernels.install(patches, device)
    graphs.edit_graphs(patches, compiling.edit, Sharded)
    if device.type == "cuda":
        attention.install(patches)


def install(patches: Patches) -> None:
    """Until `patches` are closed."""
    factories.install(patches)
    autograd.wrap_apply(patches, custom_functions.apply)
    autograd.wrap_checkpoints(patches, custom_functions.begin_checkpoint)
    autograd.wrap_module_hooks(patches, gradients.hook_module)
    patches.wrap(torch.Tensor, "register_hook", compiler.except_while_tracing(_register_hook))
    patches.wrap(torch.Tensor, "retain_grad", lambda original, x: gradients.retain_grad(x))
    autograd.on_old_module_hooks(patches, _refuse_old_hook)
    patches.set(torch.Tensor, data=property(_DATA.__get__, _set_data))
    patches.set(torch.autograd.Variable, __new__=_variable)
    for undo in dispatch.forget, leaves.forget_all, fills.draw_all:
        patches.callback(undo)


def _register_hook(original: Any, x: torch.Tensor, hook: Any) -> Any:
    if x.is_leaf or gradients.is_torchs(hook) or not context.axes:
        return original(x, hook)
    return gradients.register_hook(x, hook)


def _refuse_old_hook(module: torch.nn.Module) -> None:
    if context.axes:
        raise UnimplementedError(
            f"`register_backward_hook` would show a hook of {type(module).__name__} only this rank's share",
            hint="use `register_full_backward_hook`, or `register_hook` on the module's output",
        )


def _set_data(x: torch.Tensor, values: Any) -> None:
    _DATA.__set__(x, whole(values))


def _variable(kind: type, data: Any = None, requires_grad: bool = False, *args: Any, **kwargs: Any) -> Any:
    if type(data) is Sharded:
        return data.detach().requires_grad_(requires_grad)
    return _new_variable(kind, data, requires_grad, *args, **kwargs)
