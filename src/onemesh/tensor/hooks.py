"""The places in torch that must know of sharded tensors, though none is passed to them as an argument."""

from typing import Any

import torch

from onemesh._torch import autograd, compiler, graphs
from onemesh._torch.patches import Patches
from onemesh.tensor import compiling, custom_functions, dispatch, factories, fills, gradients, leaves
from onemesh.tensor import methods as methods  # it gives the class its behaviour
from onemesh.tensor.context import context
from onemesh.tensor.random import attention, kernels
from onemesh.tensor.sharded import Sharded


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
    autograd.wrap_module_hooks(patches, gradients.hook_module)
    patches.wrap(torch.Tensor, "register_hook", compiler.except_while_tracing(_register_hook))
    patches.wrap(torch.Tensor, "retain_grad", lambda original, x: gradients.retain_grad(x))
    for undo in dispatch.forget, leaves.forget_all, fills.draw_all:
        patches.callback(undo)


def _register_hook(original: Any, x: torch.Tensor, hook: Any) -> Any:
    if x.is_leaf or gradients.is_torchs(hook) or not context.axes:
        return original(x, hook)
    return gradients.register_hook(x, hook)
