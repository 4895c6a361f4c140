"""Stand-ins for `torch.zeros`, `torch.randn` and their kin, which get no tensor and so meet no rule."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from onemesh._torch import compiler, functions, graphs
from onemesh._torch.patches import Patches
from onemesh._util.callsite import is_library
from onemesh.tensor import lazy_tensors
from onemesh.tensor.context import context

Function = Callable[..., Any]

_DRAWS = "rand", "randn", "randint"
NAMES = "zeros", "ones", "empty", "full", "arange", *_DRAWS


def is_scripts(depth: int) -> bool:
    """Whether the caller is a script's step. torch's own buffers, and a module's, must stay plain."""
    code = sys._getframe(depth + 1).f_code
    ours = not is_library(code.co_filename) or f"{os.sep}distributions{os.sep}" in code.co_filename
    return ours and code.co_name != "__init__"


def create(original: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """What a factory gives, for a caller whose tensors may be sharded."""
    name = original.__name__
    if name == "arange":
        result = original(*args, **kwargs)
        if len(args) == 1 and result.dtype == torch.int64 and not kwargs.get("out"):
            lazy_tensors.mark_arange(result)
        return result
    front = args[:-1] if name == "randint" else ()
    sizes, rest = lazy_tensors.read_size(name, args[len(front) :], kwargs)
    if sizes is None or any(isinstance(arg, torch.Tensor) for arg in (*front, *rest)):
        return original(*args, **kwargs)

    def make(shape: Any) -> Any:
        return original(*front, shape, *rest, **options)

    options = kwargs
    result = lazy_tensors.by_size(sizes, make, kwargs, name in _DRAWS)
    if type(result) is not torch.Tensor:  # the defaults may have changed by the time that it is made
        options = kwargs | {"dtype": result.dtype, "device": result.device}
    return result


def _stand_in(original: Function) -> Function:
    @functools.wraps(original)
    def factory(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not context.sizes or not is_scripts(1) or compiler.is_tracing():
            return original(*args, **kwargs)
        return create(original, args, kwargs)

    factory.__module__, factory.__qualname__ = "torch", original.__name__
    compiler.only_inline(factory)
    return factory


@functools.cache
def _stand_ins() -> dict[str, Function]:
    return {name: _stand_in(getattr(functions.NATIVE_FUNCTIONS, name)) for name in NAMES}


def install(patches: Patches) -> None:
    """Factories get no tensor, so only a patch lets a batch-sized result be sharded."""
    graphs.stand_in_for(patches, _stand_ins())
