"""For the `meta` device torch drops some values before any operator runs, where no public hook sees them."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._device import DeviceContext

from onemesh._torch.patches import Original, Patches

_FROM_DATA = torch.tensor, torch.as_tensor, torch.asarray
# They return at once if `tensor.is_meta`.
_SKIPPING = {
    function.__code__: function
    for function in (nn.init._no_grad_trunc_normal_, nn.init.dirac_, nn.init.orthogonal_, nn.init.sparse_)
}


def on_entering(patches: Patches, entered: Callable[[], None]) -> None:
    """torch has no hook on `with torch.device("meta")` or `set_default_device`. This calls `entered`."""

    def made(original: Original, context: DeviceContext, device: Any) -> None:
        original(context, device)
        if context.device.type == "meta":
            entered()

    patches.wrap(DeviceContext, "__init__", made)  # C++ enters it without `__enter__`


def show_data(patches: Patches) -> None:
    """On `meta`, `torch.tensor([1, 2])` drops its data before any operator runs. This makes it on the CPU."""

    def call(
        original: Original, context: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _FROM_DATA and args and not isinstance(args[0], torch.Tensor):
            options = dict(kwargs or {})
            if str(options.pop("device", None) or context.device) == "meta":
                trained = options.pop("requires_grad", False)
                try:
                    return func(*args, **options, device="cpu").to("meta").requires_grad_(trained)
                except RuntimeError:  # a list of meta tensors
                    pass
        return original(context, func, types, args, kwargs)

    patches.wrap(DeviceContext, "__torch_function__", call)


class _IsMeta(property):
    __name__ = "is_meta"  # by which a `__torch_function__` knows it


def on_skipped_init(patches: Patches, skipped: Callable[[Callable[..., Any], dict[str, Any]], None]) -> None:
    """Some functions of `nn.init` return at once for a meta tensor, so no operator tells of them.

    `skipped(function, arguments)` is called as they ask `is_meta`. Wrapping them would miss a script that has
    imported them by name.
    """
    real: Any = torch._C.TensorBase.is_meta

    def is_meta(tensor: torch.Tensor) -> Any:
        answer, caller = real.__get__(tensor), sys._getframe(1)
        if answer and (function := _SKIPPING.get(code := caller.f_code)):
            skipped(function, {name: caller.f_locals[name] for name in code.co_varnames[: code.co_argcount]})
        return answer

    patches.set(torch.Tensor, is_meta=_IsMeta(is_meta))
